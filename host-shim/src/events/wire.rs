//! Decodes vLLM's and SGLang's batches of cache events: `[timestamp, events, rank]` in MessagePack.

use std::fmt;

use rmp::decode::read_array_len;
use rmp_serde::Deserializer;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
pub use warmpath_control::kv_events::{Batch, Event, Namespace, Store, Tier};

/// A larger batch is skipped.
pub const MAX_BATCH_BYTES: usize = 64 << 20;
/// A batch with more events is skipped too.
const MAX_BATCH_EVENTS: u32 = 1 << 20;
/// With these two limits, only lists of integers take memory in proportion to the batch.
const MAX_DEPTH: usize = 7;
const MAX_LIST_ITEMS: usize = 11;

/// `None` if `payload` is not a batch.
pub fn decode(mut payload: &[u8]) -> Option<Batch> {
    if payload.len() > MAX_BATCH_BYTES {
        return None;
    }
    let length = read_array_len(&mut payload).ok()?;
    let timestamp = rmp_serde::from_read(&mut payload).ok()?;
    let count = read_array_len(&mut payload).ok()?;
    if length < 2 || count > MAX_BATCH_EVENTS {
        return None;
    }
    let mut rest = Deserializer::from_read_ref(payload);
    rest.set_max_depth(MAX_DEPTH);
    let mut next = || Value::deserialize(&mut rest).ok();
    let events = (0..count).map(|_| match next()? {
        Value::Event(event) => Some(Some(*event)),
        Value::List(fields) => Some(RawEvent::from_array(fields).parse()),
        _ => Some(None),
    });
    Some(Batch {
        timestamp,
        events: events.collect::<Option<_>>()?,
        rank: if length > 2 { next()?.integer() } else { None },
    })
}

/// The fields of all types of event.
#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct RawEvent<'a> {
    r#type: Value<'a>,
    block_hashes: Value<'a>,
    parent_block_hash: Option<Value<'a>>,
    token_ids: Value<'a>,
    block_size: Value<'a>,
    lora_id: Option<IgnoredAny>,
    lora_name: Value<'a>,
    medium: Option<Value<'a>>,
    extra_keys: Value<'a>,
    group_idx: Value<'a>,
    kv_cache_spec_kind: Value<'a>,
    cache_salt: Option<Value<'a>>,
    request_cache_salt: Option<Value<'a>>,
}

impl<'a> RawEvent<'a> {
    /// vLLM before June 2026, and SGLang before September 2026, send an event's fields by position.
    fn from_array(fields: Vec<Value<'a>>) -> Self {
        let mut fields = fields.into_iter();
        let mut next = || fields.next().filter(|field| !matches!(field, Value::Nil));
        let mut event = Self {
            r#type: next().unwrap_or_default(),
            block_hashes: next().unwrap_or_default(),
            ..Self::default()
        };
        if event.r#type.text() == Some("BlockStored") {
            event.parent_block_hash = next();
            event.token_ids = next().unwrap_or_default();
            event.block_size = next().unwrap_or_default();
            event.lora_id = next().map(|_| IgnoredAny);
            event.medium = next();
            event.lora_name = next().unwrap_or_default();
            event.extra_keys = next().unwrap_or_default();
        } else {
            event.medium = next();
        }
        event.group_idx = next().unwrap_or_default();
        event.kv_cache_spec_kind = next().unwrap_or_default();
        event
    }

    /// `None` if the event is malformed or of an unknown type.
    fn parse(self) -> Option<Event> {
        let group = self.group_idx.integer().unwrap_or(0);
        Some(match self.r#type.text()? {
            "AllBlocksCleared" => Event::Cleared,
            "BlockRemoved" => Event::Removed {
                hashes: self.block_hashes.into_integers()?,
                tier: self.medium.as_ref().and_then(tier),
                group,
            },
            "BlockStored" => Event::Stored(Store {
                namespace: self.namespace(),
                hashes: self.block_hashes.into_integers()?,
                parent: match self.parent_block_hash {
                    Some(parent) => Some(parent.integer()?),
                    None => None,
                },
                tokens: {
                    let ids = self.token_ids.into_integers().unwrap_or_default();
                    // An id beyond 32 bits becomes one that no vocabulary has.
                    ids.iter()
                        .map(|id| (*id).min(u32::MAX.into()) as u32)
                        .collect()
                },
                block_size: self.block_size.integer()?.try_into().ok()?,
                tier: self.medium.as_ref().map_or(Some(Tier::Gpu), tier)?,
                group,
                is_full_attention: (self.kv_cache_spec_kind.text())
                    .is_none_or(|kind| kind.contains("full") || kind == "mla_attention"),
            }),
            _ => return None,
        })
    }

    /// SGLang has fields for the salt. In vLLM, the first block's extra keys are the adapter's
    /// name, then any images, then the salt.
    fn namespace(&self) -> Namespace {
        let adapter = self.lora_name.text();
        let keys = self
            .extra_keys
            .items()
            .iter()
            .take(1)
            .flat_map(Value::items);
        let mut keys = keys.skip(adapter.iter().len());
        // The filter hashes the salt as the client sent it.
        let salt = self
            .request_cache_salt
            .as_ref()
            .or(self.cache_salt.as_ref());
        let salt = salt.or_else(|| keys.next()).map(Value::text);
        let has_unnamed_adapter = self.lora_id.is_some() && adapter.is_none();
        Namespace {
            is_opaque: salt == Some(None) || keys.next().is_some() || has_unnamed_adapter,
            adapter: adapter.map(Into::into),
            salt: salt.flatten().map(Into::into),
        }
    }
}

fn tier(medium: &Value<'_>) -> Option<Tier> {
    match medium.text()? {
        "GPU" => Some(Tier::Gpu),
        "CPU" | "CPU_PINNED" => Some(Tier::Host),
        "DISK" | "STORAGE" | "EXTERNAL" => Some(Tier::Disk),
        _ => None,
    }
}

/// A value of any type, so that a field of the wrong type spoils only its event and not the batch.
#[derive(Default)]
enum Value<'a> {
    /// Also a block hash in any of its forms: unsigned, signed, or the last 8 bytes of a digest.
    Integer(u64),
    Text(&'a str),
    /// A list of only integers, at 8 bytes for each token.
    Integers(Vec<u64>),
    /// The start of any other list.
    List(Vec<Value<'a>>),
    Event(Box<Event>),
    #[default]
    Nil,
    Other,
}

impl Value<'_> {
    fn integer(&self) -> Option<u64> {
        let Self::Integer(integer) = self else {
            return None;
        };
        Some(*integer)
    }

    fn text(&self) -> Option<&str> {
        let Self::Text(text) = self else { return None };
        Some(text)
    }

    fn into_integers(self) -> Option<Vec<u64>> {
        let Self::Integers(integers) = self else {
            return None;
        };
        Some(integers)
    }

    fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            Self::Integers(integers) if !integers.is_empty() => &[Self::Other],
            _ => &[],
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Value<'a> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

impl<'de> Visitor<'de> for ValueVisitor {
    type Value = Value<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value<'de>, E> {
        Ok(Value::Nil)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Value<'de>, E> {
        Ok(Value::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Value<'de>, E> {
        Ok(Value::Other)
    }

    fn visit_u64<E>(self, integer: u64) -> Result<Value<'de>, E> {
        Ok(Value::Integer(integer))
    }

    fn visit_i64<E>(self, integer: i64) -> Result<Value<'de>, E> {
        Ok(Value::Integer(integer.cast_unsigned()))
    }

    fn visit_bytes<E>(self, digest: &[u8]) -> Result<Value<'de>, E> {
        let hash = digest.last_chunk().copied().map(u64::from_be_bytes);
        Ok(hash.map_or(Value::Other, Value::Integer))
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Value<'de>, E> {
        Ok(Value::Text(text))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Value<'de>, A::Error> {
        let event = RawEvent::deserialize(MapAccessDeserializer::new(map))?.parse();
        Ok(event.map_or(Value::Other, |event| Value::Event(event.into())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value<'de>, A::Error> {
        // The length is only a claim, so it must not size a large allocation.
        let mut integers = Vec::with_capacity(list.size_hint().unwrap_or(0).min(4096));
        let other = loop {
            match list.next_element()? {
                Some(Value::Integer(integer)) => integers.push(integer),
                Some(other) => break other,
                None => return Ok(Value::Integers(integers)),
            }
        };
        let items = integers.into_iter().map(Value::Integer).chain([other]);
        let mut items = Vec::from_iter(items.take(MAX_LIST_ITEMS));
        while let Some(item) = list.next_element()? {
            items.extend((items.len() < MAX_LIST_ITEMS).then_some(item));
        }
        Ok(Value::List(items))
    }
}
