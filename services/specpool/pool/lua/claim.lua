-- Hands a worker its due requests, and as many open ones as fit the room that it states.
if not me then return false end
local role = me.role
redis.call('DEL', key('bell', me.id))
local dropped = redis.call('LRANGE', key('dropped', me.id), 0, -1)
if dropped[1] then redis.call('DEL', key('dropped', me.id)) end

local chosen = {}
for _, id in ipairs(redis.call('ZRANGE', key('ready', me.id), '-inf', now, 'BYSCORE')) do
  local request = load(id)
  if request then table.insert(chosen, request) else redis.call('ZREM', key('ready', me.id), id) end
end

local seats, blocks, tokens, full = args.requests, args.kv_blocks, args.prefill_tokens, 0
for _, id in ipairs(redis.call('ZRANGE', key('open', role), '-inf', now, 'BYSCORE', 'LIMIT', 0, seats + 1)) do
  local request = load(id)
  if request then
    -- A request that is too long for this worker is handed over to be refused, so that it cannot block the queue.
    local needed = request.length < args.max_length and math.ceil(request.length / args.block_tokens) or 0
    if seats <= 0 or tokens <= 0 or needed > blocks then
      full = 1
      break
    end
    seats, blocks, tokens = seats - 1, blocks - needed, tokens - request.length
    table.insert(chosen, request)
  else
    redis.call('ZREM', key('open', role), id)
  end
end

local wants_turn = chosen[1] ~= nil or args.wants_turn
local turn = redis.call('GET', key('turn', me.device))
local waits = wants_turn and turn and turn ~= me.id
redis.call('HSET', key('member', me.id), 'waits', waits and 1 or 0, 'full', full)

if waits then
  return cmsgpack.pack({dropped, {}, false, redis.call('PTTL', key('turn', me.device))})
elseif not wants_turn then
  pass_turn(me)
  local wait_ms = args.lease_ms
  for _, queue in ipairs({key('ready', me.id), key('open', role)}) do
    local due = redis.call('ZRANGE', queue, now + 1, '+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')[2]
    if due then wait_ms = math.min(wait_ms, due - now) end
  end
  return cmsgpack.pack({dropped, {}, false, wait_ms})
end

redis.call('SET', key('turn', me.device), me.id, 'PX', args.turn_ms)
redis.call('LREM', key('device', me.device), 0, me.id)
redis.call('RPUSH', key('device', me.device), me.id)

local claims = {}
for _, request in ipairs(chosen) do
  local lane = request[role]
  local sent, spec = lane.sent or 0, ''
  withdraw(request, role)
  if not lane.holder then
    lane.holder, spec = me.id, redis.call('GET', key('spec', request.id))
    redis.call('SADD', key('held', me.id), request.id)
    -- The draft prefills while the target does.
    if role == 'target' and (request.speculation or args.pool_k) > 0 then ask_for_draft(request) end
  end
  if role == 'target' and request.awaits_draft then
    request.awaits_draft, request.draft_is_late = nil, true
  end
  lane.sent, lane.busy = request.length, true
  save(request)
  local fresh = sent < request.length and redis.call('GETRANGE', key('tokens', request.id), 4 * sent, -1) or ''
  table.insert(claims, {
    request.id, request.incarnation, request.length, request.hash, request.arrived,
    spec, fresh, request.k, role == 'target' and request.proposal or '',
  })
end
return cmsgpack.pack({dropped, claims, true, 0})
