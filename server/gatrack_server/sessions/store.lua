-- Every change to a stored session, each one atomic. KEYS are the session's hash and the sorted set
-- of its owner's sessions, by time of expiry. ARGV are a JSON request, its info and its snapshot.
local session, owned = KEYS[1], KEYS[2]
local request, info, snapshot = cjson.decode(ARGV[1]), ARGV[2], ARGV[3]
local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function field(name)
  return redis.call("HGET", session, name)
end

local function number(name)
  return tonumber(field(name) or 0)
end

-- A full store lets a script finish once it has written. Sessions that exist begin with this, so
-- that only new ones are refused.
local function prolong()
  redis.call("PEXPIRE", session, request.expires_ms)
end

local function list()
  prolong()
  redis.call("ZREMRANGEBYSCORE", owned, "-inf", now)
  redis.call("ZADD", owned, now + request.expires_ms, session)
  redis.call("PEXPIRE", owned, math.max(request.longest_ms, redis.call("PTTL", owned)))
end

local function hold(epoch)
  redis.call("HSET", session, "owner", request.owner, "epoch", epoch, "claim", request.claim,
    "attempt", request.attempt, "attached_until", now + request.attached_ms)
end

local function fill()
  redis.call("HSET", session, "origin", request.origin, "progress", request.progress,
    "info", info, "snapshot", snapshot)
end

local exists = redis.call("EXISTS", session) == 1
if exists and (field("ended") or field("owner") ~= request.owner) then
  return { "ended" }
end

if request.action == "create" then
  if not exists then
    if redis.call("ZCOUNT", owned, now, "+inf") >= request.most_sessions then
      return { "too many" }
    end
    hold(0)
    fill()
    list()
  end
  return { "ok" }
end

if request.action == "write" then
  local epoch = number("epoch")
  if epoch > request.epoch then
    return { "superseded" }
  end
  -- The store may have lost the session, or gone back to an earlier copy of it.
  local current = exists and epoch == request.epoch and number("progress") >= request.progress
  if not current and snapshot == "" then
    return { "missing" }
  end
  prolong()
  hold(request.epoch)
  if not current then
    fill()
  end
  list()
  return { "ok" }
end

if not exists then
  return { "missing" }
end

if request.action == "peek" then
  local attached = number("attached_until") > now and 1 or 0
  return { "ok", field("origin"), field("info"), attached, redis.call("HSTRLEN", session, "snapshot") }
end

if request.action == "claim" then
  local same = request.claim ~= "" and field("claim") == request.claim
  if (request.resume and not same) or (same and request.attempt < number("attempt")) then
    return { "superseded" }
  end
  prolong()
  -- With the time in it, an epoch is not given out again by a store that has gone back.
  local before = number("epoch")
  hold(math.max(before + 1, now))
  list()
  return { "ok", before, number("epoch"), field("snapshot") }
end

if request.claim ~= "" and field("claim") ~= request.claim then
  return { "superseded" }
end

-- The mark that is left keeps a late write from bringing the session back.
redis.call("DEL", session)
redis.call("ZREM", owned, session)
redis.call("HSET", session, "ended", 1)
redis.call("PEXPIRE", session, request.longest_ms + 60000)
return { "ok" }
