-- Adds a request, replacing any earlier incarnation. Returns 0 if the gateway is not a member.
if not me then return 0 end
-- A long backlog of submissions leaves the gateway no time for a heartbeat.
redis.call('ZADD', key('leases', 'all'), now + args.lease_ms, me.id)
local old = load(args.id)
if old and old.incarnation >= args.incarnation then return 1 end
if old then delete(old) end

local request = {
  id = args.id, gateway = me.id, arrived = now - args.age_ms,
  incarnation = args.incarnation, length = args.length, hash = args.hash,
  prompt_length = args.prompt_length, final_length = args.final_length,
  speculation = args.speculation, k = 0, target = {}, draft = {},
}
redis.call('HSET', key('spec', args.id), 'spec', args.spec, 'marks', cmsgpack.pack(args.marks))
redis.call('SET', key('tokens', args.id), args.tokens)
redis.call('ZADD', key('held', me.id), args.incarnation, args.id)
offer(request, 'target', request.arrived)
save(request)
return 1
