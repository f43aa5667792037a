-- Applies one write to each of KEYS, and returns 1 for each that is stored and 0 for each that is fenced.
-- ARGV is this node, then for each write: token, sequence, edit, bytes, milliseconds to keep, release.
local node, verdicts = ARGV[1], {}

local function write(key, token, sequence, edit, bytes, keep_for, release)
  local owner, stored_token, last, pieces = unpack(redis.pcall('HMGET', key, 'owner', 'token', 'sequence', 'pieces'))
  last, pieces = tonumber(last) or 0, tonumber(pieces) or 0
  if redis.call('EXISTS', key) == 0 then
    if edit == 'delete' then return 1 end
    if token ~= '0' or sequence ~= '1' then return 0 end
  elseif stored_token ~= token or (owner ~= node and owner ~= 'released by ' .. node) then
    return 0
  elseif tonumber(sequence) <= last then
    return 1
  elseif owner ~= node or tonumber(sequence) > last + 1 then
    return 0
  end

  if edit == 'delete' or edit == 'replace' then
    if keep_for == '' then keep_for = redis.call('PTTL', key) end
    redis.call('UNLINK', key)
    if edit == 'delete' then return 1 end
    pieces = 0
  end
  if edit ~= 'keep' then
    pieces = pieces + 1
    redis.call('HSET', key, pieces, bytes)
  end
  owner = release == '1' and 'released by ' .. node or node
  redis.call('HSET', key, 'owner', owner, 'token', token, 'sequence', sequence, 'pieces', pieces)
  if keep_for ~= '' then redis.call('PEXPIRE', key, keep_for) end
  return 1
end

for i, key in ipairs(KEYS) do
  verdicts[i] = write(key, unpack(ARGV, 6 * i - 4, 6 * i + 1))
end
return verdicts
