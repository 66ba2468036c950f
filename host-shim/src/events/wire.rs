//! vLLM's and SGLang's batches of events, in MessagePack: as maps, or as the older arrays.

use rmp::decode::read_array_len;
pub use warmpath_control::kv_events::{Batch, Event, Namespace, Store, Tier};

use super::packed::{Packed, take_fields};

/// A larger batch is skipped.
pub const MAX_BATCH_BYTES: usize = 64 << 20;
/// So is one with more events.
const MAX_BATCH_EVENTS: u32 = 1 << 20;
/// In the order of vLLM's array for a stored event. The last two are SGLang's, and known only by name.
const FIELDS: [&str; 13] = [
    "type",
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "cache_salt",
    "request_cache_salt",
];

/// `None` if `payload` is no batch.
pub fn decode(mut payload: &[u8]) -> Option<Batch> {
    if payload.len() > MAX_BATCH_BYTES {
        return None;
    }
    let input = &mut payload;
    let length = read_array_len(input).ok().filter(|length| *length >= 2)?;
    let timestamp = Packed::take(input)?.number()?;
    let count = read_array_len(input)
        .ok()
        .filter(|count| *count <= MAX_BATCH_EVENTS)?;
    let events = (0..count).map(|_| take_fields(input, FIELDS).map(event));
    let events = events.collect::<Option<_>>()?;
    let rank = if length > 2 {
        Packed::take(input)?.integer()
    } else {
        None
    };
    Some(Batch {
        timestamp,
        events,
        rank,
    })
}

fn event((is_map, fields): (bool, [Option<Packed<'_>>; FIELDS.len()])) -> Option<Event> {
    let [
        kind,
        hashes,
        parent,
        tokens,
        block_size,
        lora_id,
        medium,
        lora_name,
        extra_keys,
        group,
        layers,
        salt,
        clients_salt,
    ] = fields;
    // The filter hashes the salt as the client gave it.
    let salt = clients_salt.or(salt).filter(|_| is_map);
    let hashes = || hashes?.elements()?.map(hash).collect::<Option<_>>();
    let index = |group: Option<Packed<'_>>| group.and_then(Packed::integer).unwrap_or(0);
    Some(match kind?.text()? {
        "AllBlocksCleared" => Event::Cleared,
        "BlockRemoved" => {
            let (medium, group) = if is_map {
                (medium, group)
            } else {
                (fields[2], fields[3])
            };
            Event::Removed {
                hashes: hashes()?,
                tier: medium.and_then(tier),
                group: index(group),
            }
        }
        "BlockStored" => Event::Stored(Store {
            hashes: hashes()?,
            parent: parent.map_or(Some(None), |parent| hash(parent).map(Some))?,
            tokens: tokens.and_then(Packed::integers).unwrap_or_default().into(),
            block_size: block_size?.integer()?,
            tier: medium.map_or(Some(Tier::Gpu), tier)?,
            group: index(group),
            is_full_attention: layers
                .and_then(Packed::text)
                .is_none_or(|kind| kind.contains("full") || kind == "mla_attention"),
            namespace: namespace(
                lora_name.and_then(Packed::text),
                lora_id.is_some(),
                extra_keys,
                salt,
            ),
        }),
        _ => return None,
    })
}

/// vLLM's are unsigned or whole digests, and SGLang's are signed.
fn hash(value: Packed<'_>) -> Option<u64> {
    let number = value.integer::<i128>().map(|number| number as u64);
    number.or_else(|| value.bytes()?.last_chunk().copied().map(u64::from_be_bytes))
}

fn tier(medium: Packed<'_>) -> Option<Tier> {
    match medium.text()? {
        "GPU" => Some(Tier::Gpu),
        "CPU" | "CPU_PINNED" => Some(Tier::Host),
        "DISK" | "STORAGE" | "EXTERNAL" => Some(Tier::Disk),
        _ => None,
    }
}

/// In vLLM, the first block's extra keys are the adapter's name, then any images, then the salt.
fn namespace(
    adapter: Option<&str>,
    has_adapter: bool,
    extra_keys: Option<Packed<'_>>,
    own_salt: Option<Packed<'_>>,
) -> Namespace {
    let first = extra_keys.and_then(|blocks| blocks.elements()?.next()?.elements());
    let mut keys = first
        .into_iter()
        .flatten()
        .map(Packed::text)
        .skip(adapter.iter().len());
    let salt = own_salt.map(Packed::text).or_else(|| keys.next());
    Namespace {
        is_opaque: salt == Some(None)
            || keys.next().is_some()
            || (has_adapter && adapter.is_none()),
        adapter: adapter.map(Into::into),
        salt: salt.flatten().map(Into::into),
    }
}
