//! vLLM's cache events: a publisher, and a socket that replays what it has published.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use tokio::sync::{Mutex, mpsc};
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use crate::engine::CacheEvent;
use crate::process::unix_time;

const TOPIC: &str = "kv";
const REPLAYED_BATCHES: usize = 10_000;

/// One life's sockets, on ports of their own.
pub(crate) struct Publisher {
    endpoint: String,
    replay_endpoint: String,
    sockets: Mutex<Option<(PubSocket, RouterSocket)>>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Event<'a> {
    BlockStored {
        block_hashes: &'a [u64],
        parent_block_hash: Option<u64>,
        token_ids: &'a [u32],
        block_size: u32,
        medium: &'a str,
        extra_keys: [Option<[&'a str; 1]>; 1],
    },
    BlockRemoved {
        block_hashes: [u64; 1],
        medium: &'a str,
    },
    AllBlocksCleared,
}

impl Publisher {
    /// As both engines' `--kv-events-config` has them.
    pub fn settings(&self) -> serde_json::Value {
        serde_json::json!({
            "enable_kv_cache_events": true,
            "publisher": "zmq",
            "endpoint": self.endpoint,
            "replay_endpoint": self.replay_endpoint,
            "topic": TOPIC,
        })
    }

    pub async fn bind(host: IpAddr) -> io::Result<Arc<Self>> {
        let any_port = format!("tcp://{}", SocketAddr::new(host, 0));
        let (mut live, mut replay) = (PubSocket::new(), RouterSocket::new());
        Ok(Arc::new(Self {
            endpoint: live
                .bind(&any_port)
                .await
                .map_err(io::Error::other)?
                .to_string(),
            replay_endpoint: replay
                .bind(&any_port)
                .await
                .map_err(io::Error::other)?
                .to_string(),
            sockets: Mutex::new(Some((live, replay))),
        }))
    }

    /// The sockets close when this is dropped.
    pub async fn serve(&self, mut batches: mpsc::UnboundedReceiver<Vec<CacheEvent>>) -> Option<()> {
        let (mut live, mut replay) = self.sockets.lock().await.take()?;
        let (mut kept, mut next) = (VecDeque::new(), 0_u64);
        loop {
            tokio::select! {
                batch = batches.recv() => {
                    let payload = Bytes::from(encode(&batch?));
                    let _ = live.send(message(&[], next, payload.clone())).await;
                    kept.push_back((next, payload));
                    kept.drain(..kept.len().saturating_sub(REPLAYED_BATCHES));
                    next += 1;
                }
                request = replay.recv() => {
                    let frames = request.map(ZmqMessage::into_vec).unwrap_or_default();
                    let [caller, _, start] = &frames[..] else { continue };
                    let start = (**start).try_into().map_or(0, u64::from_be_bytes);
                    let missed = kept.iter().filter(|(sequence, _)| *sequence >= start).cloned();
                    for (sequence, payload) in missed.chain([(u64::MAX, Bytes::new())]) {
                        let _ = replay.send(message(&[caller.clone(), Bytes::new()], sequence, payload)).await;
                    }
                }
            }
        }
    }
}

impl std::fmt::Debug for Publisher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.endpoint)
    }
}

fn message(envelope: &[Bytes], sequence: u64, payload: Bytes) -> ZmqMessage {
    let frames = [
        TOPIC.into(),
        sequence.to_be_bytes().to_vec().into(),
        payload,
    ];
    [envelope, &frames]
        .concat()
        .try_into()
        .expect("it has frames")
}

/// A batch as vLLM publishes it, with an event for each block that is removed.
pub fn encode(events: &[CacheEvent]) -> Vec<u8> {
    let events = events.iter().map(|event| match event {
        CacheEvent::Stored { prompt, blocks } => {
            let size = prompt.block_size().get();
            let tokens = blocks.start * size as usize..blocks.end * size as usize;
            Event::BlockStored {
                block_hashes: &prompt.blocks()[blocks.clone()],
                parent_block_hash: blocks
                    .start
                    .checked_sub(1)
                    .map(|parent| prompt.blocks()[parent]),
                token_ids: prompt.ids().get(tokens).unwrap_or_default(),
                block_size: size,
                medium: "GPU",
                extra_keys: [prompt
                    .salt()
                    .filter(|_| blocks.start == 0)
                    .map(|salt| [salt])],
            }
        }
        CacheEvent::Removed(hash) => Event::BlockRemoved {
            block_hashes: [*hash],
            medium: "GPU",
        },
        CacheEvent::Cleared => Event::AllBlocksCleared,
    });
    let batch = (unix_time().as_secs_f64(), Vec::from_iter(events), 0);
    rmp_serde::to_vec_named(&batch).expect("events can be encoded")
}
