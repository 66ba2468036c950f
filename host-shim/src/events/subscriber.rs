//! Subscribes to one rank's events over ZeroMQ, and asks the engine to replay any that it missed.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use tokio::time::{sleep, timeout};
use warmpath_control::engine::EventSource;
use warmpath_control::kv_events::{CacheUpdate, Feed};
use warmpath_core::Time;
use zeromq::{DealerSocket, Socket, SocketEvent, SocketRecv, SocketSend, SubSocket, ZmqMessage};

use super::prompt_hasher::PromptHasher;
use super::vocab_fetcher::VocabFetcher;
use super::wire::decode;
use crate::engine::{Access, Client};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
/// Batches that arrive within this time are reported together.
const REPORT_DELAY: Duration = Duration::from_millis(5);
const END_OF_REPLAY: u64 = u64::MAX;

/// A subscriber's settings. The subscriber restarts when they change.
#[derive(Clone, Debug, PartialEq)]
pub struct Subscription {
    pub(crate) source: EventSource,
    pub(crate) rank: Option<u32>,
    /// When the engine last lost its cache, as far as polls have shown.
    pub(crate) cleared_at: Time,
    pub(crate) access: Access,
    pub(crate) address: SocketAddr,
    pub(crate) model: String,
    pub(crate) is_sglang: bool,
}

struct Subscriber<'a> {
    subscription: &'a Subscription,
    feed: Feed,
    hasher: PromptHasher,
    /// Why the last stored blocks could not be turned back into text.
    vocab_problem: Option<String>,
    now: fn() -> Time,
}

/// Reports updates for ever, and reconnects after any failure.
pub async fn follow(
    subscription: &Subscription,
    hasher: PromptHasher,
    now: fn() -> Time,
    report: &(dyn Fn(CacheUpdate) + Sync),
) {
    let mut subscriber = Subscriber {
        subscription,
        feed: Feed::new(subscription.rank, subscription.cleared_at),
        hasher,
        vocab_problem: None,
        now,
    };
    loop {
        let Err(error) = subscriber.listen(report).await;
        let mut update = subscriber.feed.take_update();
        update.watermarks.is_exact = false;
        update.problem = Some(format!("{}: {error:#}", subscription.source.endpoint));
        report(update);
        sleep(RECONNECT_PAUSE).await;
    }
}

impl Subscriber<'_> {
    async fn listen(&mut self, report: impl Fn(CacheUpdate)) -> Result<Infallible> {
        let source = &self.subscription.source;
        let client = Client::new(&self.subscription.access, self.subscription.address)?;
        let mut socket = SubSocket::new();
        let mut monitor = socket.monitor();
        socket.subscribe(&source.topic).await?;
        let connected = timeout(CALL_TIMEOUT, socket.connect(&source.endpoint)).await;
        connected.context("cannot connect")??;
        self.replay().await;
        let mut due = Some((self.now)());
        loop {
            let now = (self.now)();
            if due.is_some_and(|due| due <= now) {
                report(self.take_update(&client, now).await);
                due = self.feed.next_due().map(|due| due.max(now + REPORT_DELAY));
            }
            tokio::select! {
                message = socket.recv() => {
                    self.receive(&message?).await;
                    let soon = (self.now)() + REPORT_DELAY;
                    due = Some(due.map_or(soon, |due| due.min(soon)));
                }
                event = monitor.next() => if matches!(event, None | Some(SocketEvent::Disconnected(_))) {
                    bail!("the engine has closed the connection");
                },
                () = sleep(due.map_or(Duration::ZERO, |due| due.since(now))), if due.is_some() => {}
            }
        }
    }

    async fn receive(&mut self, message: &ZmqMessage) {
        let Some((sequence, payload)) = split(message) else {
            return self.feed.skip();
        };
        if !self.feed.try_apply(sequence, decode(payload), (self.now)()) {
            self.replay().await;
            self.feed.apply(sequence, decode(payload), (self.now)());
        }
    }

    /// Fetches the missed batches. If that fails, the feed sees a gap and resets itself.
    async fn replay(&mut self) -> Option<()> {
        let endpoint = self.subscription.source.replay_endpoint.as_ref()?;
        let mut socket = DealerSocket::new();
        in_time(socket.connect(endpoint)).await?;
        let mut request = ZmqMessage::from(Vec::new());
        request.push_back(self.feed.next_sequence().to_be_bytes().to_vec().into());
        in_time(socket.send(request)).await?;
        loop {
            let message = in_time(socket.recv()).await?;
            let (sequence, payload) = split(&message).filter(|it| it.0 != END_OF_REPLAY)?;
            self.feed.replay(sequence, decode(payload), (self.now)());
        }
    }

    async fn take_update(&mut self, client: &Client, now: Time) -> CacheUpdate {
        let (chains, model) = (self.feed.take_chains(now), &self.subscription.model);
        if !chains.is_empty() {
            let fetcher = VocabFetcher { client, model };
            let error = self.hasher.vocab.fill(&fetcher, &chains).await.err();
            self.vocab_problem = error.map(|it| format!("cannot detokenize stored blocks: {it:#}"));
        }
        let mut update = self.feed.take_update();
        update.problem = self.vocab_problem.clone();
        // Otherwise an engine whose events are all skipped would seem never to evict anything.
        if update.totals.skipped > 0 && update.blocks == 0 {
            update.watermarks.is_exact = false;
            update.problem = Some("the events are in an unknown or outdated format".into());
        }
        for chain in &chains {
            self.hasher.read(chain, &mut update);
        }
        update
    }
}

async fn in_time<T, E>(call: impl Future<Output = Result<T, E>>) -> Option<T> {
    timeout(CALL_TIMEOUT, call).await.ok()?.ok()
}

/// The sequence number and the payload. They are the last two frames, with or without a topic.
fn split(message: &ZmqMessage) -> Option<(u64, &[u8])> {
    let mut frames = message.iter().rev();
    let (payload, sequence) = (frames.next()?, frames.next()?);
    Some((u64::from_be_bytes((**sequence).try_into().ok()?), payload))
}
