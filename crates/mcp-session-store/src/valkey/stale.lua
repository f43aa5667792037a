-- Returns some of the sessions whose time in the sorted set KEYS[1] is ARGV[1] or less. They get the time
-- ARGV[2], so that no other node is given them too, and they come up again unless they are rewritten.
local sessions = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', ARGV[1], 'LIMIT', 0, 1024)
for _, session in ipairs(sessions) do redis.call('ZADD', KEYS[1], ARGV[2], session) end
return sessions
