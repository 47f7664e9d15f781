-- Registers a member. Joining again gives up everything held before, which is how a member recovers from any doubt.
-- Refuses a target whose model differs from a live target's, and returns that one's status.
if me then remove_member(me) end
remove_expired()
for _, id in ipairs(args.role == 'target' and redis.call('SMEMBERS', key('role', 'target')) or {}) do
  local other = redis.call('HMGET', key('member', id), 'model_id', 'status')
  if other[1] and other[1] ~= args.model_id then return other[2] end
end
redis.call('HSET', key('member', args.member),
  'role', args.role, 'device', args.device, 'status', args.status, 'model_id', args.model_id or '')
redis.call('SADD', key('role', args.role), args.member)
redis.call('ZADD', key('leases', 'all'), now + args.lease_ms, args.member)
if args.role ~= 'gateway' then redis.call('LPUSH', key('device', args.device), args.member) end
return false
