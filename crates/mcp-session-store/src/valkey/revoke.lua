-- Revokes a node's lease if it has ended, and returns 1 if so. KEYS[1] is the hash of all leases.
local leases, node, term = KEYS[1], ARGV[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local ends = tonumber(redis.call('HGET', leases, node))
if not ends then
  -- The server may have lost the lease of a node that lives, so the node gets a term to renew it.
  redis.call('HSET', leases, node, now + term)
  return 0
end
if now < ends then return 0 end
redis.call('HINCRBY', leases, node .. ' revoked', 1)
return 1
