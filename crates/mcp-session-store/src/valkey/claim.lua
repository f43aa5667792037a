-- Claims the session in KEYS[1], and reads about `limit` bytes of it.
--
-- It returns the owner (empty if the session is absent) and a stamp, which changes with every claim and
-- write. If the owner is this node, then follow the token, the last sequence, the number of the first piece
-- that it read, the number to go on from (0 at the end), and the pieces.
--
-- Given the session's present stamp, it goes on reading at `from`, or takes the session from its owner.
local key = KEYS[1]
local node, known_stamp, from, limit = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local ABSENT = { '', '', 0, 0, 0, 0, {} }

if redis.call('TYPE', key).ok ~= 'hash' then return ABSENT end
local owner, token, sequence, claims, first, last, layout = unpack(
  redis.call('HMGET', key, 'owner', 'token', 'sequence', 'claims', 'first', 'pieces', 'layout'))
token, sequence, claims = tonumber(token) or 0, tonumber(sequence) or 0, tonumber(claims) or 0

local function stamp()
  return table.concat({ owner or '', token, sequence, claims }, ' ')
end

local is_known = stamp() == known_stamp
local is_owned = owner and #owner == #node and owner:match('^%x+$')
if is_owned and owner ~= node and not is_known then return { owner, stamp(), 0, 0, 0, 0, {} } end

if sequence == 0 then
  -- Its first write was never finished.
  redis.call('UNLINK', key)
  return ABSENT
end
if owner ~= node or not is_known then
  if owner ~= node then token = token + 1 end
  owner, claims, from = node, claims + 1, tonumber(first) or 1
  redis.call('HSET', key, 'owner', owner, 'token', token, 'claims', claims)
end

-- A node refuses a session that starts with a format number that it does not know.
if (tonumber(layout) or 1) > 2 then return { node, stamp(), token, sequence, 0, 0, { string.char(layout) } } end

local pieces, bytes = {}, 0
for number = from, tonumber(last) or 0 do
  if #pieces > 0 and bytes >= limit then return { node, stamp(), token, sequence, from, number, pieces } end
  local piece = redis.call('HGET', key, number)
  -- With a piece missing, the rest could pass for a whole session.
  if not piece then return { node, stamp(), token, sequence, 0, 0, {} } end
  pieces[#pieces + 1] = piece
  bytes = bytes + #piece
end
return { node, stamp(), token, sequence, from, 0, pieces }
