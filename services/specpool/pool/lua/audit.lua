-- Returns the id and incarnation of each request that the pool has for this gateway.
local found = {}
for _, id in ipairs(redis.call('SMEMBERS', key('held', args.member))) do
  local request = load(id)
  if request then table.insert(found, {id, request.incarnation}) end
end
return found
