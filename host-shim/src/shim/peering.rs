//! The task that keeps one pool in touch with the other proxies of its fleet.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use warmpath_core::model::messages::{PeerActivity, SILENCE, Task};

use super::commands::Command;
use super::pool::Pool;
use super::{Shared, now, random};
use crate::peers::{Channel, Connection, Cursor, ENCRYPTED, PLAIN};

/// All loads go out this often, which also tells the others that this proxy lives.
const HEARTBEAT: Duration = Duration::from_millis(500);
/// The others' counts of requests are published no more often. Their prefill goes to a filter at once.
const PUBLISH_PAUSE: Duration = Duration::from_millis(25);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// A proxy with another key is reported until it has been silent for this long.
const FOREIGN_KEY_LINGER: Duration = Duration::from_secs(3);
const FOREIGN_KEY: &str =
    "a peer has another key, so only load is shared with it; give every proxy the same peers.key";

struct Peering {
    shared: Arc<Shared>,
    pool: String,
}

/// The index in a `cold_table` is new, and learns once all that Redis has kept.
pub async fn run(shared: Arc<Shared>, pool: String, channel: Channel, cold_table: Option<u64>) {
    let peering = Peering { shared, pool };
    while peering
        .with_pool(|pool| pool.drawn.is_none())
        .unwrap_or(true)
    {
        sleep(PUBLISH_PAUSE).await;
    }
    let _ = peering.with_pool(|pool| pool.peers.sender = random() as u64);
    let is_new =
        |pool: &mut Pool| std::mem::replace(&mut pool.peers.read_up_for, cold_table) != cold_table;
    let (reads_up, mut cursor) = (peering.with_pool(is_new).unwrap_or(false), None);
    loop {
        let Err(error) = peering.stay_in_touch(&channel, &mut cursor, reads_up).await;
        let _ = peering.with_pool(|pool| pool.lose_peers(Some(channel.describe(&error)), now()));
        sleep(RETRY_DELAY).await;
    }
}

impl Peering {
    fn with_pool<T>(&self, work: impl FnOnce(&mut Pool) -> T) -> Result<T> {
        let mut state = self.shared.state();
        // This task is stopped only at its next pause.
        let pool = state
            .pools
            .get_mut(&self.pool)
            .filter(|pool| pool.config.peers.is_some());
        pool.map(work).context("the pool has no peers any more")
    }

    async fn stay_in_touch(
        &self,
        channel: &Channel,
        cursor: &mut Option<Cursor>,
        reads_up: bool,
    ) -> Result<Infallible> {
        // A read blocks its connection.
        let (mut reader, writer) = tokio::try_join!(channel.connect(), channel.connect())?;
        let cursor = match cursor {
            Some(cursor) => cursor,
            None => cursor.insert(reader.cursor(reads_up).await?),
        };
        tokio::select! {
            failure = self.listen(reader, cursor) => failure,
            failure = self.speak(writer) => failure,
        }
    }

    /// What comes up during one write goes out in the next.
    async fn speak(&self, mut connection: Connection<'_>) -> Result<Infallible> {
        let news = self.with_pool(|pool| pool.peers.news.clone())?;
        let mut next_beat = Instant::now();
        loop {
            let is_whole = Instant::now() >= next_beat;
            if is_whole {
                next_beat = Instant::now() + HEARTBEAT;
            }
            if let Some((choices, loads)) =
                self.with_pool(|pool| pool.take_peer_updates(is_whole))?
            {
                connection.write(choices, loads).await?;
                self.with_pool(|pool| {
                    if !std::mem::replace(&mut pool.peers.is_connected, true) {
                        pool.peers.problem = None;
                    }
                })?;
            }
            let _ = timeout_at(next_beat, news.notified()).await;
        }
    }

    async fn listen(
        &self,
        mut connection: Connection<'_>,
        cursor: &mut Cursor,
    ) -> Result<Infallible> {
        let (mut published, mut foreign_key_at) = (Instant::now(), None);
        loop {
            let batch = connection.read(cursor).await?;
            if batch.has_foreign_key && foreign_key_at.replace(Instant::now()).is_none() {
                tracing::warn!("pool {}: {FOREIGN_KEY}", self.pool);
            }
            let is_mended = foreign_key_at
                .take_if(|at| at.elapsed() > FOREIGN_KEY_LINGER)
                .is_some();
            let news = self.with_pool(|pool| {
                if batch.has_foreign_key || is_mended {
                    pool.peers.problem = (!is_mended).then(|| FOREIGN_KEY.into());
                }
                if let Some(format) = batch.foreign_format {
                    let problem = format!("a peer writes format {format:?}, which is skipped; this release reads {PLAIN} and {ENCRYPTED}");
                    pool.peers.problem = Some(problem);
                }
                pool.hear_peers(batch.updates.into_iter(), now())
            })?;
            if published.elapsed() >= PUBLISH_PAUSE {
                published = Instant::now();
                self.shared.changed.notify_one();
            }
            if let Some(news) = news {
                self.deliver(news).await;
            }
            if !batch.has_more {
                self.with_pool(|pool| pool.peers.reading_up_until = None)?;
            }
        }
    }

    /// Returns once a filter has it, which keeps the reading at Envoy's pace.
    async fn deliver(&self, news: PeerActivity) {
        loop {
            if let Some(command) =
                Command::send(&self.shared, Task::ApplyPeerActivity(news.clone()))
            {
                // One that went unanswered may have been entered, and must not count twice.
                let result = timeout(SILENCE, command.result()).await.ok().flatten();
                if result.is_none_or(|result| result.refusal.is_none()) {
                    return;
                }
            }
            sleep(PUBLISH_PAUSE).await;
        }
    }
}
