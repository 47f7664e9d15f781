-- Returns the id and incarnation of each request that the pool has for this gateway.
local found, listed = {}, redis.call('ZRANGE', key('held', args.member), 0, -1, 'WITHSCORES')
for index = 1, #listed, 2 do
  if redis.call('EXISTS', key('request', listed[index])) == 1 then
    table.insert(found, {listed[index], tonumber(listed[index + 1])})
  end
end
return cmsgpack.pack(found)
