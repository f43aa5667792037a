-- Claims each of KEYS. For each it returns the owner (empty if the session is absent) and, if that is
-- this node, the token, the last sequence and the pieces.
-- ARGV is this node, the prefix of leases' keys, and 1 if a lapsed lease may be taken over.
local node, leases, may_take_over, claims = ARGV[1], ARGV[2], ARGV[3] == '1', {}

local function claim(key)
  if redis.call('TYPE', key).ok ~= 'hash' then return { '', 0, 0, {} } end
  local owner, token, sequence, count = unpack(redis.call('HMGET', key, 'owner', 'token', 'sequence', 'pieces'))
  token = tonumber(token) or 0
  if owner ~= node then
    local is_owned = owner and #owner == #node and owner:match('^%x+$')
    if is_owned and (not may_take_over or redis.call('EXISTS', leases .. owner) == 1) then
      return { owner, 0, 0, {} }
    end
    token = token + 1
    redis.call('HSET', key, 'owner', node, 'token', token)
  end
  local pieces = {}
  for i = 1, tonumber(count) or 0 do
    pieces[i] = redis.call('HGET', key, i)
    -- With a piece missing, the rest could pass for a whole session.
    if not pieces[i] then pieces = {} break end
  end
  return { node, token, tonumber(sequence) or 0, pieces }
end

for i, key in ipairs(KEYS) do claims[i] = claim(key) end
return claims
