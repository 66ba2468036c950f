//! Moves one pool's updates between the control and the Redis streams that its proxies share.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::Notify;
use warmpath_control::{Pool, PoolEvent};

use super::shared::{PoolHandle, random};
use crate::peers::{Channel, Connection, Cursor};

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// `alarm` rings when there is something to write.
pub async fn run(pool: &PoolHandle, channel: &Channel, cold_table: Option<u64>, alarm: &Notify) {
    pool.wait_until(|pool| pool.membership().is_some()).await;
    if pool.shared.lock().cold_table() != cold_table {
        // Another Envoy has started, and the job that replaces this one must read the history.
        return;
    }
    let reads_history = pool.shared.update(|control, now| {
        let reads_history = control
            .pool(&pool.name)
            .is_some_and(Pool::needs_peer_history);
        let sender = random() as u64;
        control.handle(&pool.name, PoolEvent::PeersJoined { sender }, now);
        reads_history
    });
    let mut cursor = None;
    loop {
        let exchange = async {
            // A read blocks its connection.
            let (mut reader, writer) = tokio::try_join!(channel.connect(), channel.connect())?;
            let cursor = match &mut cursor {
                Some(cursor) => cursor,
                unset => unset.insert(reader.cursor(reads_history).await?),
            };
            tokio::select! {
                failure = read(pool, reader, cursor) => failure,
                failure = write(pool, writer, alarm) => failure,
            }
        };
        let Err(error) = exchange.await;
        pool.handle(PoolEvent::PeersLost(Some(channel.describe(&error))));
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

async fn read(
    pool: &PoolHandle,
    mut connection: Connection<'_>,
    cursor: &mut Cursor,
) -> Result<Infallible> {
    loop {
        pool.handle(PoolEvent::PeersRead(connection.read(cursor).await?));
        pool.wait_until(|pool| !pool.is_delivering_peer_updates())
            .await;
    }
}

/// What comes up during one write goes out in the next.
async fn write(
    pool: &PoolHandle,
    mut connection: Connection<'_>,
    alarm: &Notify,
) -> Result<Infallible> {
    loop {
        let updates = pool
            .shared
            .update(|control, now| control.take_peer_updates(&pool.name, now));
        if let Some((choices, loads)) = updates {
            connection.write(choices, loads).await?;
            pool.handle(PoolEvent::PeersWritten);
        }
        alarm.notified().await;
    }
}
