//! Follows one rank's events over ZeroMQ, and asks for those that it missed.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use tokio::time::{sleep, timeout};
use warmpath_core::Time;
use zeromq::{DealerSocket, Socket, SocketEvent, SocketRecv, SocketSend, SubSocket, ZmqMessage};

use super::{CacheUpdate, Feed, PromptHasher, decode};
use crate::engine::{Access, Client, EventSource};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);
/// Batches that come within this are reported together.
const REPORT_DELAY: Duration = Duration::from_millis(5);
const END_OF_REPLAY: u64 = u64::MAX;

/// All that a subscriber goes by. It starts afresh when this changes.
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
    reader: PromptHasher,
    /// Why the last stores could not be read as text.
    illegible: Option<String>,
    now: fn() -> Time,
    report: &'a (dyn Fn(CacheUpdate) + Sync),
}

/// Reports news for ever.
pub async fn follow(
    subscription: &Subscription,
    reader: PromptHasher,
    now: fn() -> Time,
    report: &(dyn Fn(CacheUpdate) + Sync),
) {
    let feed = Feed::new(subscription.rank, subscription.cleared_at);
    let mut subscriber = Subscriber {
        subscription,
        feed,
        reader,
        illegible: None,
        now,
        report,
    };
    loop {
        let Err(error) = subscriber.listen().await;
        let mut news = subscriber.feed.take_update();
        news.watermarks.is_exact = false;
        news.problem = Some(format!("{}: {error:#}", subscription.source.endpoint));
        report(news);
        sleep(RECONNECT_PAUSE).await;
    }
}

impl Subscriber<'_> {
    async fn listen(&mut self) -> Result<Infallible> {
        let Subscription {
            source,
            access,
            address,
            ..
        } = self.subscription;
        let engine = Client::new(access, *address)?;
        let mut socket = SubSocket::new();
        let mut monitor = socket.monitor();
        socket.subscribe(&source.topic).await?;
        timeout(CALL_TIMEOUT, socket.connect(&source.endpoint))
            .await
            .context("no connection")??;
        self.replay().await;
        let mut due = Some((self.now)());
        loop {
            let now = (self.now)();
            if due.is_some_and(|due| due <= now) {
                self.tell(&engine, now).await;
                due = self.feed.next_due().map(|due| due.max(now + REPORT_DELAY));
            }
            tokio::select! {
                message = socket.recv() => {
                    self.take(&message?).await;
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

    async fn take(&mut self, message: &ZmqMessage) {
        let Some((sequence, payload)) = split(message) else {
            return self.feed.skip();
        };
        if !self.feed.try_apply(sequence, decode(payload), (self.now)()) {
            self.replay().await;
            self.feed.apply(sequence, decode(payload), (self.now)());
        }
    }

    /// What it fails to bring stays a gap.
    async fn replay(&mut self) -> Option<()> {
        let mut socket = DealerSocket::new();
        timeout(
            CALL_TIMEOUT,
            socket.connect(self.subscription.source.replay_endpoint.as_ref()?),
        )
        .await
        .ok()?
        .ok()?;
        let mut request = ZmqMessage::from(Vec::new());
        request.push_back(self.feed.next_sequence().to_be_bytes().to_vec().into());
        timeout(CALL_TIMEOUT, socket.send(request))
            .await
            .ok()?
            .ok()?;
        loop {
            let message = timeout(CALL_TIMEOUT, socket.recv()).await.ok()?.ok()?;
            let (sequence, payload) =
                split(&message).filter(|(sequence, _)| *sequence != END_OF_REPLAY)?;
            self.feed.replay(sequence, decode(payload), (self.now)());
        }
    }

    async fn tell(&mut self, engine: &Client, now: Time) {
        let chains = self.feed.take_chains(now);
        if !chains.is_empty() {
            let learned = self
                .reader
                .vocab_cache
                .learn(engine, &self.reader.model, &chains)
                .await;
            self.illegible = learned
                .err()
                .map(|error| format!("stores are not read as text: {error:#}"));
        }
        let mut news = CacheUpdate {
            problem: self.illegible.clone(),
            ..self.feed.take_update()
        };
        chains
            .iter()
            .for_each(|chain| self.reader.read(chain, &mut news));
        (self.report)(news);
    }
}

/// The last two frames, whether or not a topic comes before them.
fn split(message: &ZmqMessage) -> Option<(u64, &[u8])> {
    let sequence = message.get(message.len().checked_sub(2)?)?;
    Some((
        u64::from_be_bytes((**sequence).try_into().ok()?),
        message.get(message.len() - 1)?,
    ))
}
