-- Takes one part of a write to the session in KEYS[1]. It returns -1 if the write is fenced, -2 if it is
-- stored, and otherwise how many of its bytes are staged.
--
-- The session's bytes are in the fields `first` to `pieces`. Staged parts follow, up to `staged_to`.
local key = KEYS[1]
local node, token, sequence, edit, bytes, keep_for, release, offset, is_last = unpack(ARGV)
local FENCED, STORED = -1, -2

local owner, stored_token, last, first, pieces, staged_to, staged_bytes = unpack(
  redis.pcall('HMGET', key, 'owner', 'token', 'sequence', 'first', 'pieces', 'staged_to', 'staged_bytes'))
last, first, pieces = tonumber(last) or 0, tonumber(first) or 1, tonumber(pieces) or 0
staged_to, staged_bytes, offset = tonumber(staged_to), tonumber(staged_bytes) or 0, tonumber(offset)

local function remove_pieces(from, to)
  -- Lua's stack limits how many arguments a command can have.
  for start = from, to, 1000 do
    local fields = {}
    for number = start, math.min(start + 999, to) do fields[#fields + 1] = number end
    redis.call('HDEL', key, unpack(fields))
  end
end

if not owner and redis.call('EXISTS', key) == 0 then
  if edit == 'delete' then return STORED end
  if token ~= '0' or sequence ~= '1' then return FENCED end
elseif stored_token ~= token or (owner ~= node and owner ~= 'released by ' .. node) then
  return FENCED
elseif tonumber(sequence) <= last then
  return STORED
elseif owner ~= node or tonumber(sequence) > last + 1 then
  return FENCED
end

if edit == 'delete' then
  redis.call('UNLINK', key)
  return STORED
end

local newest = pieces
if offset > 0 then
  if offset ~= staged_bytes then return staged_bytes end
  newest = staged_to
elseif edit == 'replace' and is_last == '1' and owner then
  -- The key must go on existing: while its slot migrates, a script cannot make it again.
  remove_pieces(first, staged_to or pieces)
  if first > 1 then redis.call('HDEL', key, 'first', 'layout') end
  first, pieces, newest = 1, 0, 0
elseif staged_to then
  -- They are from a write that was never finished.
  remove_pieces(pieces + 1, staged_to)
end

local fields = { 'token', token }
local function set(field, value)
  fields[#fields + 1] = field
  fields[#fields + 1] = value
end

if edit ~= 'keep' then
  newest = newest + 1
  set(newest, bytes)
end
if is_last == '1' then
  set('owner', release == '1' and 'released by ' .. node or node)
  set('sequence', sequence)
  set('pieces', newest)
  if edit == 'replace' and pieces > 0 then
    set('first', pieces + 1)
    set('layout', 2)
  end
else
  set('owner', node)
  set('staged_to', newest)
  set('staged_bytes', offset + #bytes)
end
redis.call('HSET', key, unpack(fields))
if keep_for ~= '' then redis.call('PEXPIRE', key, keep_for) end
if is_last ~= '1' then return offset + #bytes end

if edit == 'replace' then remove_pieces(first, pieces) end
if staged_to then redis.call('HDEL', key, 'staged_to', 'staged_bytes') end
return STORED
