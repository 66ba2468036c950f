-- One tenant's account, as a sorted set: `id:cost` by expiry, and `total` at minus their sum.
-- It goes by the server's clock, so the shims' clocks need not agree.
-- Returns the milliseconds until the entry would fit, or 0 when done, then the account's total, and
-- the milliseconds until its last entry expires.
---@diagnostic disable: undefined-global
local key, action, id = KEYS[1], ARGV[1], ARGV[2]
local cost, limit = assert(tonumber(ARGV[3])), assert(tonumber(ARGV[4]))
local lifetime, used = assert(tonumber(ARGV[5])), assert(tonumber(ARGV[6]))
local max_windows = assert(tonumber(ARGV[7]))
local entry = id .. ":" .. ARGV[3]
-- Stands for a cancelled entry, in case a call that timed out arrives after all.
local tombstone = id .. ":0"

---@param member string
---@return number
local function cost_of(member)
  return tonumber(string.match(member, "%d+$")) or 0
end

local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

---@param account string
---@param total number
local function store_total(account, total)
  if total > 0 then
    redis.call("ZADD", account, -total, "total")
  else
    redis.call("ZREM", account, "total")
  end
end

---@param account string
---@return number
local function expire(account)
  local total = -(tonumber(redis.call("ZSCORE", account, "total")) or 0)
  for _, expired in ipairs(redis.call("ZRANGEBYSCORE", account, "(0", now)) do
    total = total - cost_of(expired)
  end
  redis.call("ZREMRANGEBYSCORE", account, "(0", now)
  return total
end

---@param member string
---@param millis number
local function put(member, millis)
  redis.call("ZADD", key, now + millis, member)
  redis.call("PEXPIRE", key, math.max(millis, redis.call("PTTL", key)))
end

-- What a second account holds counts against the limit too.
if KEYS[2] and action == "take" then
  local shared = expire(KEYS[2])
  store_total(KEYS[2], shared)
  limit = limit - shared
end

local total = expire(key)
local expiry = redis.call("ZSCORE", key, entry)
local with_it = expiry and total or total + cost
local wait = 0
if action == "settle" or action == "cancel" then
  if expiry then
    redis.call("ZREM", key, entry)
    if used > 0 then
      redis.call("ZADD", key, expiry, id .. ":" .. ARGV[6])
    end
    total = total - cost + used
  end
  if action == "cancel" then
    put(tombstone, lifetime)
  end
elseif action == "charge" then
  put(entry, math.floor(lifetime * math.min(math.max(with_it / limit, 1), max_windows)))
  total = with_it
elseif cost > 0 and redis.call("ZSCORE", key, tombstone) then
  wait = lifetime
elseif action == "renew" or with_it <= limit then
  put(entry, lifetime)
  total = with_it
else
  local oldest = redis.call("ZRANGEBYSCORE", key, "(0", "+inf", "WITHSCORES", "LIMIT", 0, 100)
  local excess, index = with_it - limit, 1
  wait = lifetime
  while excess > 0 and oldest[index] do
    excess, wait = excess - cost_of(oldest[index]), oldest[index + 1] - now
    index = index + 2
  end
end

store_total(key, total)
local last = redis.call("ZRANGE", key, -1, -1, "WITHSCORES")
return { wait, math.max(total, 0), total > 0 and math.max(last[2] - now, 0) or 0 }
