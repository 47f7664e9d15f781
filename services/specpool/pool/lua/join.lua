-- Registers a member. Joining again gives up everything held before, which is how a member recovers from any doubt.
if me then remove_member(me) end
redis.call('HSET', key('member', args.member), 'role', args.role, 'device', args.device, 'status', args.status)
redis.call('SADD', key('role', args.role), args.member)
redis.call('ZADD', key('leases', 'all'), now + args.lease_ms, args.member)
if args.role ~= 'gateway' then redis.call('LPUSH', key('device', args.device), args.member) end
return 1
