-- One tenant's account, as a sorted set: `id:cost` by expiry, and `total` at minus their sum.
-- It goes by the server's clock, so the shims' clocks need not agree.
-- Returns 0 when done, or else the milliseconds until the entry would fit.
---@diagnostic disable: undefined-global
local key, action, id = KEYS[1], ARGV[1], ARGV[2]
local cost, limit = assert(tonumber(ARGV[3])), assert(tonumber(ARGV[4]))
local lifetime, used = assert(tonumber(ARGV[5])), assert(tonumber(ARGV[6]))
local entry = id .. ":" .. ARGV[3]

---@param member string
---@return number
local function cost_of(member)
  return tonumber(string.match(member, "%d+$")) or 0
end

local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local total = -(tonumber(redis.call("ZSCORE", key, "total")) or 0)
for _, expired in ipairs(redis.call("ZRANGEBYSCORE", key, "(0", now)) do
  total = total - cost_of(expired)
end
redis.call("ZREMRANGEBYSCORE", key, "(0", now)

local expiry = redis.call("ZSCORE", key, entry)
local wait = 0
if action == "settle" then
  if expiry then
    redis.call("ZREM", key, entry)
    if used > 0 then
      redis.call("ZADD", key, expiry, id .. ":" .. ARGV[6])
    end
    total = total - cost + used
  end
elseif action == "renew" or expiry or total + cost <= limit then
  if not expiry then
    total = total + cost
  end
  redis.call("ZADD", key, now + lifetime, entry)
  redis.call("PEXPIRE", key, math.max(lifetime, redis.call("PTTL", key)))
else
  local oldest = redis.call("ZRANGEBYSCORE", key, "(0", "+inf", "WITHSCORES", "LIMIT", 0, 100)
  local excess, index = total + cost - limit, 1
  wait = lifetime
  while excess > 0 and oldest[index] do
    excess, wait = excess - cost_of(oldest[index]), oldest[index + 1] - now
    index = index + 2
  end
end

if total > 0 then
  redis.call("ZADD", key, -total, "total")
else
  redis.call("ZREM", key, "total")
end
return wait
