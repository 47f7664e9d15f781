-- Members are gateways and workers. One lease covers a member and every request that it holds.
-- Workers that share a device take turns on it; the turn has a shorter lease of its own.

local function load_member(id)
  local fields = redis.call('HMGET', key('member', id), 'role', 'device', 'waits')
  return fields[1] and {id = id, role = fields[1], device = fields[2], waits = fields[3] == '1'}
end

local function has_due(queue)
  return redis.call('ZRANGE', queue, '-inf', now, 'BYSCORE', 'LIMIT', 0, 1)[1] ~= nil
end

-- Ends the worker's turn, if it has one, in favour of whoever has work and has gone longest without a turn.
local function pass_turn(worker)
  if redis.call('GET', key('turn', worker.device)) ~= worker.id then return end
  redis.call('DEL', key('turn', worker.device))
  for _, id in ipairs(redis.call('LRANGE', key('device', worker.device), 0, -1)) do
    if id ~= worker.id then
      local other = load_member(id)
      if other and (other.waits or has_due(key('ready', id))) then
        redis.call('SET', key('turn', worker.device), id, 'PX', args.turn_ms)
        return ring(id)
      end
    end
  end
end

local function remove_member(member)
  redis.call('SREM', key('role', member.role), member.id)
  for _, id in ipairs(redis.call('ZRANGE', key('held', member.id), 0, -1)) do
    local request = load(id)
    if request and member.role == 'gateway' then
      delete(request)
    elseif request then
      local forget = request[member.role].heir == member.id and disinherit or release
      forget(request, member.role)
      save(request)
    end
  end
  pass_turn(member)
  redis.call('LREM', key('device', member.device), 0, member.id)
  redis.call('ZREM', key('leases', 'all'), member.id)
  for _, kind in ipairs({'member', 'held', 'ready', 'dropped', 'bell', 'inbox'}) do
    redis.call('DEL', key(kind, member.id))
  end
end

local function remove_expired()
  for _, id in ipairs(redis.call('ZRANGE', key('leases', 'all'), '-inf', now, 'BYSCORE')) do
    local member = load_member(id)
    if member then remove_member(member) else redis.call('ZREM', key('leases', 'all'), id) end
  end
end

local me = load_member(args.member)
