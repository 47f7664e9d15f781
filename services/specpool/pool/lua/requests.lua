-- A request has one lane for each role. A lane's `holder` is the worker that has the request's KV, `sent` is how
-- many tokens the holder knows, `due` is set while the request is queued, and `busy` while it is in a batch.
-- These functions change the table that they are given; the caller saves it.

local function load(id)
  local packed = redis.call('GET', key('request', id))
  return packed and cmsgpack.unpack(packed)
end

local function save(request)
  redis.call('SET', key('request', request.id), cmsgpack.pack(request))
end

local function queue_of(request, role)
  local holder = request[role].holder
  return holder and key('ready', holder) or key('open', role)
end

local function withdraw(request, role)
  redis.call('ZREM', queue_of(request, role), request.id)
  request[role].due = nil
end

-- Makes the request claimable from `due` on: by its holder, or by any worker of the role if it has none.
local function offer(request, role, due)
  local lane = request[role]
  lane.due, lane.busy = due, nil
  redis.call('ZADD', queue_of(request, role), due, request.id)
  if not lane.holder then
    for _, worker in ipairs(redis.call('SMEMBERS', key('role', role))) do ring(worker) end
  elseif due <= now then
    ring(lane.holder)
  end
end

-- Tells a worker to free what it has of a request.
local function dismiss(worker, id)
  redis.call('RPUSH', key('dropped', worker), id)
  ring(worker)
end

local function unhold(request, role)
  local lane = request[role]
  withdraw(request, role)
  if lane.holder then redis.call('SREM', key('held', lane.holder), request.id) end
  lane.holder, lane.sent, lane.busy = nil, nil, nil
end

-- Takes the request from its holder. Work that was owed goes back in the open queue, in order of arrival.
local function release(request, role)
  local due, busy = request[role].due, request[role].busy
  unhold(request, role)
  if due or busy then offer(request, role, due and due > now and due or request.arrived) end
end

local function retire(request, role)
  if request[role].holder then dismiss(request[role].holder, request.id) end
  unhold(request, role)
end

local function delete(request)
  retire(request, 'target')
  retire(request, 'draft')
  redis.call('SREM', key('held', request.gateway), request.id)
  redis.call('DEL', key('request', request.id), key('spec', request.id), key('tokens', request.id))
end

-- Returns whether a draft worker can be expected to answer.
local function ask_for_draft(request)
  if request.undraftable or redis.call('EXISTS', key('role', 'draft')) == 0 then return false end
  if not request.draft.busy and not request.draft.due then offer(request, 'draft', now) end
  return true
end
