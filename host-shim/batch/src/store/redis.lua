-- The batch store. KEYS[1] is the prefix of all keys, ARGV[1] names a call, and the rest are its arguments.
--
-- A collection is a hash of values and a sorted set of their names. The value of a content is its
-- length, and its bytes are in pages, since a string holds only 512 MB.
---@diagnostic disable: undefined-global

local prefix = KEYS[1]
-- A little under 64 KiB, so that a page and its header fill one allocation.
local PAGE_BYTES = 65000
local calls = {}

local function page(name, offset)
  return prefix .. 'page:' .. name .. ':' .. math.floor(offset / PAGE_BYTES)
end

local function set(collection, name, value, growth)
  redis.call('HSET', prefix .. collection, name, value)
  redis.call('ZADD', prefix .. collection .. ':names', 0, name)
  redis.call('INCRBY', prefix .. 'used', growth)
end

local function holds_lease(job, token)
  return redis.call('GET', prefix .. 'lease:' .. job) == token
end

function calls.get(collection, name)
  return redis.call('HGET', prefix .. collection, name)
end

function calls.replace(collection, name, old, new, record_bytes)
  if (calls.get(collection, name) or '') ~= old then
    return 0
  end
  set(collection, name, new, old == '' and record_bytes or 0)
  return 1
end

function calls.remove(collection, name, record_bytes)
  local value = calls.get(collection, name)
  if not value then
    return
  end
  -- A full server lets a script go on once it has deleted something.
  redis.call('HDEL', prefix .. collection, name)
  redis.call('ZREM', prefix .. collection .. ':names', name)
  if collection == 'contents' then
    for offset = 0, tonumber(value), PAGE_BYTES do
      redis.call('DEL', page(name, offset))
    end
  end
  redis.call('DECRBY', prefix .. 'used', collection == 'contents' and value or record_bytes)
end

function calls.list(collection, start)
  return redis.call('ZRANGEBYLEX', prefix .. collection .. ':names', '[' .. start, '(' .. start .. '\255')
end

function calls.read(name, first, length)
  local offset = tonumber(first)
  local last = math.min(offset + tonumber(length), tonumber(calls.get('contents', name) or 0))
  local parts = {}
  while offset < last do
    local start = offset % PAGE_BYTES
    local wanted = math.min(last - offset, PAGE_BYTES - start)
    parts[#parts + 1] = redis.call('GETRANGE', page(name, offset), start, start + wanted - 1)
    if #parts[#parts] < wanted then
      break
    end
    offset = offset + wanted
  end
  return table.concat(parts)
end

function calls.append(name, first, bytes, job, token)
  local offset, length = tonumber(first), tonumber(calls.get('contents', name) or 0)
  if job ~= '' and not holds_lease(job, token) then
    return 'lease lost'
  elseif length < offset then
    return 'too short'
  end
  local written = 0
  while written < #bytes do
    local key, start = page(name, offset + written), (offset + written) % PAGE_BYTES
    local part = string.sub(bytes, written + 1, written + PAGE_BYTES - start)
    -- Redis doubles a string that grows, so each page is made at its full size.
    if redis.call('EXISTS', key) == 0 then
      redis.call('SETRANGE', key, PAGE_BYTES - 1, '\0')
    end
    redis.call('SETRANGE', key, start, part)
    written = written + #part
  end
  -- A call that was given up on may arrive after later ones, so a content never shrinks.
  local growth = math.max(offset + written - length, 0)
  set('contents', name, length + growth, growth)
  return 'written'
end

function calls.used()
  return tonumber(redis.call('GET', prefix .. 'used') or 0)
end

function calls.take_lease(job, token, millis)
  return redis.call('SET', prefix .. 'lease:' .. job, token, 'NX', 'PX', millis) and 1 or 0
end

function calls.renew_lease(job, token, millis)
  return holds_lease(job, token) and redis.call('PEXPIRE', prefix .. 'lease:' .. job, millis) or 0
end

return calls[ARGV[1]](unpack(ARGV, 2))
