-- A token bucket whose rate a controller leases. Both hashes have llm-d-async's fields, so that its
-- processors and Warmpath's shims share one bucket. It goes by the server's clock.
-- Returns what is wrong with the lease, if anything, and 0 or the milliseconds to wait.
---@diagnostic disable: undefined-global
local control, state, action, pool = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local burst, credit = assert(tonumber(ARGV[3])), assert(tonumber(ARGV[4]))
-- The controller may lease another rate at any moment.
local CLOSED_WAIT, MAX_WAIT = 100, 60000
-- Redis takes whole numbers up to here in the form in which Lua writes them.
local MAX_LIFETIME = 1e12

---@param text string
---@return number?
local function finite(text)
  local number = tonumber(text)
  return number and math.abs(number) < math.huge and number or nil
end

local fields = { "api_version", "pool_id", "max_admission_rps", "valid_until_unix_ms", "decision_id" }
local lease = redis.call("HMGET", control, unpack(fields))
for index, field in ipairs(fields) do
  if not lease[index] or lease[index] == "" then
    return { redis.call("EXISTS", control) == 0 and "is missing" or "has no " .. field, CLOSED_WAIT }
  end
end

local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local rate, expiry = finite(lease[3]), finite(lease[4])
local problem = (lease[1] ~= "llm-d.ai/v1alpha1" and "has an api_version other than llm-d.ai/v1alpha1")
  or (lease[2] ~= pool and "is not for the pool_id " .. pool)
  or (not (rate and rate >= 0 and rate * burst < math.huge) and "has an invalid max_admission_rps")
  or (not (expiry and expiry % 1 == 0) and "has an invalid valid_until_unix_ms")
  or (expiry <= now and "has expired")
if problem or rate == 0 then
  return { problem or "", CLOSED_WAIT }
end

if action == "check" then
  -- A write that changes nothing, and fails where a real one would.
  redis.call("HDEL", state, "")
  return { "", 0 }
end

local capacity = math.max(rate * burst, 1)
local bucket = redis.call("HMGET", state, "tokens", "last_ms")
local tokens, filled = finite(bucket[1]), finite(bucket[2])
if not (tokens and filled) then
  tokens, filled = capacity, now
end
-- If the clock steps back, the same time must not fill the bucket twice.
tokens = math.min(tokens + math.max(now - filled, 0) / 1000 * rate, capacity)
filled = math.max(filled, now)

local wait = 0
if action == "refund" then
  tokens = math.min(tokens + 1, capacity)
elseif tokens + credit >= 1 then
  tokens = tokens - 1
else
  wait = math.min(math.ceil((1 - tokens - credit) / rate * 1000), MAX_WAIT)
end

redis.call("HSET", state, "tokens", tostring(tokens), "last_ms", tostring(filled))
redis.call("PEXPIRE", state, math.min(expiry - now + 1000, MAX_LIFETIME))
return { "", wait }
