-- Claims on the requests in the sorted set KEYS[1]. ARGV[1] names a call, and the rest are its arguments.
--
-- They are kept where llm-d-async keeps its own, so either consumer takes over from the other.
---@diagnostic disable: undefined-global

local queue = KEYS[1]
local messages, owners, expiries = queue .. ':claimed', queue .. ':claim-owners', queue .. ':claims-idx'
local now = tonumber(redis.call('TIME')[1])
local calls = {}

-- A field of one of a message's two parts, if the message has it.
local function field(message, part, name)
  local found, value = pcall(function() return cjson.decode(message)[part][name] end)
  return found and value or nil
end

local function payload_bytes(message)
  local key = string.find(message, 'payload_ref', 1, true) and field(message, 'internal', 'payload_ref')
  local length = type(key) == 'string' and redis.pcall('STRLEN', key)
  return type(length) == 'number' and length or 0
end

-- It only deletes, and a full server lets a script go on once it has deleted something.
function calls.release(claim)
  redis.call('HDEL', messages, claim)
  redis.call('HDEL', owners, claim)
  redis.call('ZREM', expiries, claim)
end

function calls.claim(token, max_requests, max_bytes, seconds)
  for _, claim in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now, 'LIMIT', 0, max_requests)) do
    local message = redis.call('HGET', messages, claim)
    calls.release(claim)
    if message then
      redis.call('ZADD', queue, tonumber(field(message, 'data', 'deadline')) or now, message)
    end
  end
  local claims, bytes = {}, 0
  while #claims < tonumber(max_requests) and bytes < tonumber(max_bytes) do
    local message = redis.call('ZPOPMIN', queue)[1]
    if not message then
      break
    end
    -- No id is used twice, so only the holder of a claim can end it.
    local claim, apart = token .. ':' .. #claims, payload_bytes(message)
    redis.call('HSET', messages, claim, message)
    redis.call('ZADD', expiries, now + tonumber(seconds), claim)
    claims[#claims + 1] = {claim, message, apart}
    bytes = bytes + #message + apart
  end
  return claims
end

function calls.renew(claim, id, request_token, seconds)
  if redis.call('ZREM', expiries, claim) == 0 then
    return 'lost'
  end
  redis.call('ZADD', expiries, now + tonumber(seconds), claim)
  return redis.pcall('GET', 'request-cancel:' .. id) == request_token and 'cancelled' or 'held'
end

function calls.payload(key)
  local payload = redis.pcall('GET', key)
  return type(payload) == 'string' and payload
end

-- Returns 0 if the list cannot take the result.
function calls.finish(claim, list, result, lifetime, payload_key)
  if redis.call('HEXISTS', messages, claim) == 0 then
    return 1
  end
  calls.release(claim)
  if string.find(payload_key, 'request-payload:', 1, true) == 1 then
    redis.call('DEL', payload_key)
  end
  if type(redis.pcall('LPUSH', list, result)) ~= 'number' then
    return 0
  end
  if tonumber(lifetime) > 0 then
    redis.call('EXPIRE', list, lifetime)
  end
  return 1
end

return calls[ARGV[1]](unpack(ARGV, 2))
