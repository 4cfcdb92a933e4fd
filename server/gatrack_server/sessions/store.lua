-- Every change to a stored session, each one atomic. KEYS are the session's hash, the sorted set of
-- its owner's sessions by time of expiry, and a hash of their sizes with the total. ARGV are a JSON
-- request, the session's info and its snapshot.
local session, owned, sizes = KEYS[1], KEYS[2], KEYS[3]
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

local function weigh(key, bytes)
  local before = tonumber(redis.call("HGET", sizes, key) or 0)
  if bytes > 0 then
    redis.call("HSET", sizes, key, bytes)
  else
    redis.call("HDEL", sizes, key)
  end
  if bytes ~= before and redis.call("HINCRBY", sizes, "total", bytes - before) == 0 then
    redis.call("DEL", sizes)
  end
end

local function expired()
  return redis.call("ZRANGEBYSCORE", owned, "-inf", now)
end

local function list()
  prolong()
  for _, key in ipairs(expired()) do
    weigh(key, 0)
  end
  weigh(session, redis.call("HSTRLEN", session, "snapshot"))
  redis.call("ZREMRANGEBYSCORE", owned, "-inf", now)
  redis.call("ZADD", owned, now + request.expires_ms, session)
  local left_ms = math.max(request.longest_ms, redis.call("PTTL", owned))
  redis.call("PEXPIRE", owned, left_ms)
  redis.call("PEXPIRE", sizes, left_ms)
end

-- Half of the store's memory is kept in equal parts for the tokens. It only reads, so that a full
-- store still refuses the write that follows.
local function is_over_share()
  if request.owners == 1 then
    return false
  end
  local memory = redis.pcall("INFO", "memory")
  local most = type(memory) == "string" and tonumber(memory:match("maxmemory:(%d+)")) or 0
  if most == 0 then
    return false
  end
  local kept, own = most / (2 * request.owners), tonumber(redis.call("HGET", sizes, "total") or 0)
  for _, key in ipairs(expired()) do
    own = own - tonumber(redis.call("HGET", sizes, key) or 0)
  end
  local used = tonumber(memory:match("used_memory:(%d+)"))
  return own > 0 and own + #snapshot > kept and used + #snapshot > most / 2 + kept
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
    if is_over_share() then
      return { "over its share" }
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
weigh(session, 0)
redis.call("HSET", session, "ended", 1)
redis.call("PEXPIRE", session, request.longest_ms + 60000)
return { "ok" }
