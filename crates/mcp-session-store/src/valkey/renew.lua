-- Extends a node's lease. KEYS[1] is the hash of all leases. For each node it has when the lease ends, and
-- how often another node has revoked it. The hash has no expiry, so that a full server does not evict it.
--
-- It returns the time, when the lease would have ended (0 if there was none), when it ends now, and the
-- count of revocations.
local leases, node, term = KEYS[1], ARGV[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local WEEK = 7 * 24 * 3600 * 1000

local earlier, revoked = unpack(redis.call('HMGET', leases, node, node .. ' revoked'))
redis.call('HSET', leases, node, now + term)
if not earlier then
  -- A node that starts clears away the leases of those that crashed long ago.
  local fields = redis.call('HGETALL', leases)
  for at = 1, #fields, 2 do
    local other, ends = fields[at], tonumber(fields[at + 1]) or 0
    if #other == #node and ends + WEEK < now then redis.call('HDEL', leases, other, other .. ' revoked') end
  end
end
return { now, tonumber(earlier) or 0, now + term, tonumber(revoked) or 0 }
