//! The proxies of one fleet hear of each other through two Redis streams for each pool.
//!
//! `choices` says where prompts were sent, and is kept so that a new proxy can read up. `loads` says
//! what each proxy has in flight now. No request ever waits for either.

mod key;

use std::time::Duration;

use anyhow::Result;
use prost::Message;
use redis::RedisResult;
use redis::aio::MultiplexedConnection;
use redis::streams::{StreamId, StreamReadReply};
use tokio::time::Instant;
pub use warmpath_control::peers::{Batch, PeerUpdate};
use warmpath_core::config::{Peers, PoolConfig, Redis};

pub use self::key::Key;
use crate::system::net;

/// The format of a bulletin as it is. A new field needs no new format.
pub const PLAIN: &str = "1";
/// The format of one that is [encrypted](Key::encrypt), as all with choices are written.
pub const ENCRYPTED: &str = "2";
/// A read returns after this long, even with nothing.
const READ_TIMEOUT: Duration = Duration::from_millis(250);
const READ_ENTRIES: usize = 128;
/// Loads are of use only to those who are reading already.
const KEPT_LOADS: u64 = 1000;
/// About what Redis adds to an entry.
const ENTRY_OVERHEAD_BYTES: f64 = 48.0;
/// The streams of a fleet that has no proxy left go after this long.
const LIFETIME: Duration = Duration::from_secs(3600);
/// The key is read again this often, so that a rotated file takes effect.
const KEY_LIFETIME: Duration = Duration::from_secs(1);

/// Where one pool's streams are.
#[derive(Clone, Debug, PartialEq)]
pub struct Channel {
    peers: Peers,
    redis: Redis,
    ca_file: Option<String>,
    /// Of the choices, and of the loads.
    keys: [String; 2],
}

/// How far the streams have been read.
pub struct Cursor([String; 2]);

pub struct Connection<'a> {
    channel: &'a Channel,
    redis: MultiplexedConnection,
    key: Key,
    key_read_at: Instant,
    /// Of an entry of choices, in bytes.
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
    /// At the present, or with `from_the_start` at the oldest choice that is kept.
    pub async fn cursor(&mut self, from_the_start: bool) -> RedisResult<Cursor> {
        let (seconds, micros): (u64, u64) = redis::cmd("TIME").query_async(&mut self.redis).await?;
        let present = format!("{}-0", seconds * 1000 + micros / 1000);
        Ok(Cursor([
            if from_the_start {
                "0-0".into()
            } else {
                present.clone()
            },
            present,
        ]))
    }

    pub async fn read(&mut self, Cursor(ids): &mut Cursor) -> Result<Batch> {
        self.refresh_key()?;
        let keys = &self.channel.keys;
        // Before 7.2, Redis ends a blocked read with only the stream that was written first. So that
        // one only waits, and a second has the choices together with the loads that count them.
        let mut reads = redis::pipe();
        let wait = READ_TIMEOUT.as_millis() as u64;
        reads
            .cmd("XREAD")
            .arg("COUNT")
            .arg(1)
            .arg("BLOCK")
            .arg(wait);
        reads.arg("STREAMS").arg(&keys[..]).arg(&ids[..]).ignore();
        reads.cmd("XREAD").arg("COUNT").arg(READ_ENTRIES);
        reads.arg("STREAMS").arg(&keys[..]).arg(&ids[..]);
        let (reply,): (Option<StreamReadReply>,) = reads.query_async(&mut self.redis).await?;
        let (streams, mut batch) = (reply.unwrap_or_default().keys, Batch::default());
        for (key, last) in keys.iter().zip(ids) {
            for stream in streams.iter().filter(|stream| stream.key == *key) {
                batch.has_more |= stream.ids.len() == READ_ENTRIES;
                for entry in &stream.ids {
                    last.clone_from(&entry.id);
                    match open(entry, key, &self.key) {
                        Ok(bulletin) => batch.updates.extend(bulletin),
                        Err(format) => batch.foreign_format = Some(format),
                    }
                }
            }
        }
        let mut key_ids = batch.updates.iter().filter_map(|it| it.key_id);
        batch.has_foreign_key = key_ids.any(|id| id != self.key.id);
        Ok(batch)
    }

    /// In one transaction, so that no reader has the loads without the choices.
    pub async fn write(
        &mut self,
        choices: Option<PeerUpdate>,
        mut loads: PeerUpdate,
    ) -> Result<()> {
        self.refresh_key()?;
        loads.key_id = Some(self.key.id);
        let choices = choices.map(|choices| {
            let bytes = self
                .key
                .encrypt(&self.channel.keys[0], choices.encode_to_vec());
            let size = bytes.len() as f64 + ENTRY_OVERHEAD_BYTES;
            let typical = self.typical_size.get_or_insert(size);
            *typical += (size - *typical) / 256.0;
            // Redis trims by count alone.
            (
                (self.channel.peers.history.as_u64() as f64 / *typical).ceil() as u64,
                ENCRYPTED,
                bytes,
            )
        });
        let entries = [choices, Some((KEPT_LOADS, PLAIN, loads.encode_to_vec()))];
        let mut transaction = redis::pipe();
        for (key, entry) in self.channel.keys.iter().zip(entries) {
            if let Some((kept, format, bytes)) = entry {
                transaction
                    .cmd("XADD")
                    .arg(key)
                    .arg(&["MAXLEN", "~"])
                    .arg(kept)
                    .arg("*");
                transaction
                    .arg("format")
                    .arg(format)
                    .arg("bulletin")
                    .arg(bytes);
            }
            transaction.cmd("EXPIRE").arg(key).arg(LIFETIME.as_secs());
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

/// `None` for an entry under another key, as history is after a rotation. Fails with the entry's format.
fn open(entry: &StreamId, stream: &str, key: &Key) -> Result<Option<PeerUpdate>, String> {
    let format: String = entry.get("format").unwrap_or_else(|| "none".into());
    let bulletin = match (&*format, entry.get::<Vec<u8>>("bulletin")) {
        (PLAIN, Some(bytes)) => PeerUpdate::decode(&*bytes).ok(),
        (ENCRYPTED, Some(mut bytes)) => match key.decrypt(stream, &mut bytes) {
            Some(bytes) => PeerUpdate::decode(bytes).ok(),
            None => return Ok(None),
        },
        _ => None,
    };
    bulletin
        .map(Some)
        .ok_or_else(|| format.chars().take(16).collect())
}
