-- Leaves this gateway's card, if one is given, and returns a few cards of each pool in the service.
if args.card ~= '' then
  redis.call('HSET', key('cards', args.pool), args.member, cmsgpack.pack({now + args.lease_ms, args.card}))
  redis.call('ZADD', key('pools'), now + args.lease_ms, args.pool)
  redis.call('PEXPIRE', key('cards', args.pool), args.lease_ms)
  redis.call('PEXPIRE', key('pools'), args.lease_ms)
end
redis.call('ZREMRANGEBYSCORE', key('pools'), '-inf', now)

local cards = {}
for _, pool in ipairs(redis.call('ZRANGE', key('pools'), 0, -1)) do
  local found = redis.call('HRANDFIELD', key('cards', pool), args.most, 'WITHVALUES')
  for index = 1, #found, 2 do
    local ends, card = unpack(cmsgpack.unpack(found[index + 1]))
    if now < ends then table.insert(cards, card) else redis.call('HDEL', key('cards', pool), found[index]) end
  end
end
return cards
