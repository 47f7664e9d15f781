-- Applies what a worker's batch came to, and ends its turn.
local function holds(request)
  return me and request[me.role].holder == me.id
end

local apply = {}

-- Compare-and-append. It is safe from anyone, lease or no lease: equal prefixes have equally valid continuations.
function apply.commit(request, update)
  if request.finished or request.length ~= update.length or request.hash ~= update.hash then
    if holds(request) then release(request, 'target') end
    return false
  end
  redis.call('APPEND', key('tokens', request.id), update.tokens)
  redis.call('RPUSH', key('inbox', request.gateway), update.event)
  request.length, request.hash, request.k = request.length + #update.tokens / 4, update.new_hash, update.k

  local held = holds(request)
  if held and update.finished then
    unhold(request, 'target')
  elseif held then
    request.target.sent = request.length
  else
    retire(request, 'target')
  end

  if update.finished then
    request.finished = true
    retire(request, 'draft')
  else
    -- After one late draft the target stops waiting, until a draft arrives again.
    request.awaits_draft = update.k > 0 and ask_for_draft(request) and not request.draft_is_late or nil
    offer(request, 'target', request.awaits_draft and now + update.draft_wait_ms or now)
  end
  return held
end

local function stop_waiting(request)
  if request.awaits_draft then
    request.awaits_draft = nil
    offer(request, 'target', now)
  end
end

-- An empty proposal reports a finished prefill.
function apply.propose(request, update)
  if not holds(request) then return false end
  request.draft.busy, request.draft_is_late = nil, nil
  if update.proposal ~= '' then request.proposal = update.proposal end
  if update.length == request.length then
    stop_waiting(request)
  elseif request.k > 0 then
    offer(request, 'draft', now)
  end
  return true
end

function apply.decline(request)
  if not holds(request) then return false end
  unhold(request, 'draft')
  request.undraftable = true
  stop_waiting(request)
  return true
end

function apply.again(request)
  if not holds(request) then return false end
  offer(request, me.role, now)
  return true
end

function apply.release(request)
  if holds(request) then release(request, me.role) end
  return true
end

for _, update in ipairs(args.updates) do
  local request = load(update.id)
  local current = request and request.incarnation == update.incarnation
  local kept = current and apply[update.kind](request, update)
  if current then save(request) end
  if me and not kept and not (request and holds(request)) then dismiss(me.id, update.id) end
end

if me then
  redis.call('HSET', key('member', me.id), 'status', args.status)
  pass_turn(me)
  -- The batch may have made room, so look at the open queue again even if it did not fit before.
  if args.updates[1] and has_due(key('open', me.role)) then ring(me.id) end
end
return 1
