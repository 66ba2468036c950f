//! Proxies in front of the same replicas exchange updates through two Redis streams for each pool.
//!
//! `choices` says where prompts were sent, and is kept so that a new proxy can catch up. `loads`
//! says what each proxy has in flight. No request ever waits for either. An entry has two fields:
//! `format`, and `bulletin`, which holds a [`PeerUpdate`].

mod key;

use std::time::Duration;

use anyhow::Result;
use prost::Message;
use redis::RedisResult;
use redis::aio::MultiplexedConnection;
use redis::streams::{StreamId, StreamMaxlen, StreamReadOptions, StreamReadReply};
use tokio::time::Instant;
use warmpath_control::peers::{Batch, ENCRYPTED, PLAIN, PeerUpdate};
use warmpath_core::config::{Peers, PoolConfig, Redis};

pub use self::key::Key;
use crate::system::net;

/// A read returns after this long, even if nothing has arrived.
const READ_TIMEOUT: Duration = Duration::from_millis(250);
const READ_ENTRIES: usize = 128;
/// Only proxies that are already reading have a use for loads, so few are kept.
const KEPT_LOADS: usize = 1000;
/// About what Redis adds to an entry.
const ENTRY_OVERHEAD_BYTES: f64 = 48.0;
/// The streams expire this long after the last proxy has stopped writing.
const LIFETIME: Duration = Duration::from_secs(3600);
/// The key is read again this often, so that a rotated file takes effect.
const KEY_LIFETIME: Duration = Duration::from_secs(1);

/// Where one pool's streams are.
#[derive(Clone, Debug, PartialEq)]
pub struct Channel {
    peers: Peers,
    redis: Redis,
    ca_file: Option<String>,
    /// The Redis keys of the choices and of the loads.
    keys: [String; 2],
}

/// How far the streams have been read.
pub struct Cursor([String; 2]);

pub struct Connection<'a> {
    channel: &'a Channel,
    redis: MultiplexedConnection,
    key: Key,
    key_read_at: Instant,
    /// The moving average of the bytes in an entry of choices.
    typical_size: Option<f64>,
}

impl Channel {
    /// `None` for a pool that has no peers.
    pub fn of(pool: &PoolConfig, ca_file: Option<&str>) -> Option<Self> {
        let peers = pool.peers.clone()?;
        let key = |stream| format!("{}:peers:{{{}}}:{stream}", peers.key_prefix, pool.name);
        Some(Self {
            keys: ["choices", "loads"].map(key),
            peers,
            redis: pool.redis.clone(),
            ca_file: ca_file.map(Into::into),
        })
    }

    pub fn describe(&self, error: &anyhow::Error) -> String {
        format!("Redis at {}: {error}", self.peers.address)
    }

    pub async fn connect(&self) -> Result<Connection<'_>> {
        let (address, ca_file) = (&self.peers.address, self.ca_file.as_deref());
        Ok(Connection {
            channel: self,
            key: Key::load(self.peers.key.as_ref())?,
            key_read_at: Instant::now(),
            redis: net::redis_connection(address, &self.redis, ca_file, READ_TIMEOUT).await?,
            typical_size: None,
        })
    }
}

impl Connection<'_> {
    /// A cursor at the present, or with `from_the_start` at the oldest choice that is kept.
    pub async fn cursor(&mut self, from_the_start: bool) -> RedisResult<Cursor> {
        let (seconds, micros): (u64, u64) = redis::cmd("TIME").query_async(&mut self.redis).await?;
        let present = format!("{}-0", seconds * 1000 + micros / 1000);
        let choices = if from_the_start { "0-0" } else { &present };
        Ok(Cursor([choices.to_owned(), present]))
    }

    pub async fn read(&mut self, Cursor(ids): &mut Cursor) -> Result<Batch> {
        self.refresh_key()?;
        let keys = &self.channel.keys;
        // Before 7.2, Redis ends a blocked read with only the stream that was written first. So the
        // first read only waits, and the second gets the choices together with their loads.
        let wait = StreamReadOptions::default().count(1);
        let wait = wait.block(READ_TIMEOUT.as_millis() as usize);
        let read = StreamReadOptions::default().count(READ_ENTRIES);
        let mut reads = redis::pipe();
        reads.xread_options(keys, ids, &wait).ignore();
        reads.xread_options(keys, ids, &read);
        let (reply,): (Option<StreamReadReply>,) = reads.query_async(&mut self.redis).await?;
        let (streams, mut batch) = (reply.unwrap_or_default().keys, Batch::default());
        for (key, last) in keys.iter().zip(ids) {
            for stream in streams.iter().filter(|stream| stream.key == *key) {
                batch.has_more |= stream.ids.len() == READ_ENTRIES;
                for entry in &stream.ids {
                    last.clone_from(&entry.id);
                    match decode(entry, key, &self.key) {
                        Ok(update) => batch.updates.extend(update),
                        Err(format) => batch.foreign_format = Some(format),
                    }
                }
            }
        }
        let mut key_ids = batch.updates.iter().filter_map(|it| it.key_id);
        batch.has_foreign_key = key_ids.any(|id| id != self.key.id);
        Ok(batch)
    }

    /// Writes in one transaction, so that no reader sees the loads without the choices.
    pub async fn write(
        &mut self,
        choices: Option<PeerUpdate>,
        mut loads: PeerUpdate,
    ) -> Result<()> {
        self.refresh_key()?;
        loads.key_id = Some(self.key.id);
        let [choices_key, loads_key] = &self.channel.keys;
        let mut transaction = redis::pipe();
        let mut add = |key, kept, format: &str, update: &[u8]| {
            let fields = [("format", format.as_bytes()), ("bulletin", update)];
            transaction.xadd_maxlen(key, StreamMaxlen::Approx(kept), "*", &fields);
        };
        if let Some(choices) = choices {
            let bytes = self.key.encrypt(choices_key, choices.encode_to_vec());
            let size = bytes.len() as f64 + ENTRY_OVERHEAD_BYTES;
            let typical = self.typical_size.get_or_insert(size);
            *typical += (size - *typical) / 256.0;
            // `history` is in bytes, but Redis trims only by count.
            let kept = self.channel.peers.history.as_u64() as f64 / *typical;
            add(choices_key, kept.ceil() as usize, ENCRYPTED, &bytes);
        }
        add(loads_key, KEPT_LOADS, PLAIN, &loads.encode_to_vec());
        for key in &self.channel.keys {
            transaction.expire(key, LIFETIME.as_secs().cast_signed());
        }
        Ok(transaction.atomic().exec_async(&mut self.redis).await?)
    }

    fn refresh_key(&mut self) -> Result<()> {
        if self.key_read_at.elapsed() >= KEY_LIFETIME {
            self.key = Key::load(self.channel.peers.key.as_ref())?;
            self.key_read_at = Instant::now();
        }
        Ok(())
    }
}

/// `None` for an entry that was encrypted with another key, as old entries are after a rotation.
/// The error is the `format` of an entry that cannot be read.
fn decode(entry: &StreamId, stream: &str, key: &Key) -> Result<Option<PeerUpdate>, String> {
    let format: String = entry.get("format").unwrap_or_else(|| "none".into());
    let update = match (&*format, entry.get::<Vec<u8>>("bulletin")) {
        (PLAIN, Some(bytes)) => PeerUpdate::decode(&*bytes).ok(),
        (ENCRYPTED, Some(mut bytes)) => match key.decrypt(stream, &mut bytes) {
            Some(bytes) => PeerUpdate::decode(bytes).ok(),
            None => return Ok(None),
        },
        _ => None,
    };
    update.map(Some).ok_or_else(|| format!("{format:.16}"))
}
