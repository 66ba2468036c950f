//! Consumes a sorted set of llm-d-async's requests, and pushes their results to its lists.
//!
//! A request is claimed under a lease, and its result is pushed in the same step that ends the claim.
//! So a crash repeats the work, but never the result.

mod message;

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::{FromRedisValue, Script, ToRedisArgs};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::message::{Answer, Message, Request};
use crate::catalog::Catalog;
use crate::delivery::{deliver, marked_headers};
use crate::host::random_token;
use crate::store::{LEASE_DURATION, RedisServer, Result};
use crate::window::{Load, Window};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("queue/claims.lua")));

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How often a claim is renewed, and a cancellation noticed.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(3);
/// The most that one call claims, so that no call holds the server up.
const MAX_CLAIM: Load = Load {
    requests: 64,
    bytes: 1 << 20,
};

pub struct Queue {
    pub catalog: Arc<Catalog>,
    pub server: Arc<dyn RedisServer>,
    /// The sorted set's key.
    pub name: String,
}

/// A claim's id, the message, and the length of a payload that is stored apart from it.
type Claim = (String, Vec<u8>, usize);

impl Queue {
    pub async fn consume(self: Arc<Self>, window: Arc<Window>) -> Infallible {
        let (mut open, mut load, mut share) = (JoinSet::new(), Load::default(), None);
        loop {
            // A queue's requests have deadlines of their own, so it gets the largest share.
            let limit = share
                .get_or_insert_with(|| window.join(0, &self.name))
                .limit();
            let claims = self.claim(load, limit).await.unwrap_or_else(|error| {
                self.catalog.report(error);
                Vec::new()
            });
            let is_idle = claims.is_empty();
            for (claim, member, payload_bytes) in claims {
                let (queue, bytes) = (self.clone(), member.len() + payload_bytes);
                load.add(bytes);
                open.spawn(async move {
                    if let Err(error) = queue.serve(&claim, &member).await {
                        queue.catalog.report(error);
                    }
                    bytes
                });
            }
            if open.is_empty() {
                (share, load) = (None, Load::default());
                sleep(POLL_INTERVAL).await;
            } else if is_idle
                && let Ok(Some(Ok(bytes))) = timeout(POLL_INTERVAL, open.join_next()).await
            {
                load.remove(bytes);
            }
            while let Some(Ok(bytes)) = open.try_join_next() {
                load.remove(bytes);
            }
        }
    }

    async fn call<T: FromRedisValue>(&self, arguments: impl ToRedisArgs) -> Result<T> {
        self.server.call(&SCRIPT, &self.name, arguments).await
    }

    async fn claim(&self, load: Load, limit: Load) -> Result<Vec<Claim>> {
        if !load.is_below(limit) {
            return Ok(Vec::new());
        }
        let requests = (limit.requests - load.requests).min(MAX_CLAIM.requests);
        let bytes = (limit.bytes - load.bytes).min(MAX_CLAIM.bytes);
        let lease = LEASE_DURATION.as_secs();
        self.call(("claim", random_token(), requests, bytes, lease))
            .await
    }

    async fn serve(&self, claim: &str, member: &[u8]) -> Result<()> {
        let Some(message) = Message::parse(member) else {
            tracing::warn!(
                "a message in {} was dropped, as it is not a request with a data.id",
                self.name
            );
            return self.call(("release", claim)).await;
        };
        let answer = match self.renew(claim, &message).await? {
            State::Held => tokio::select! {
                answer = self.answer(&message) => Ok(answer?),
                state = self.keep(claim, &message) => Err(state?),
            },
            state => Err(state),
        };
        let answer = match answer {
            Ok(answer) => answer,
            Err(State::Cancelled) => Answer::error("CANCELLED", "The request was cancelled."),
            Err(_) => return Ok(()),
        };
        let (routing, result) = (&message.routing, message.result(answer));
        let (list, lifetime) = (message.result_list(), routing.result_ttl_seconds);
        let arguments = (
            "finish",
            claim,
            list,
            &result[..],
            lifetime,
            &routing.payload_ref,
        );
        if !self.catalog.retry(|| self.call::<bool>(arguments)).await? {
            tracing::warn!("a result was dropped, as the key {list:?} is not a list");
        }
        Ok(())
    }

    async fn renew(&self, claim: &str, message: &Message<'_>) -> Result<State> {
        let (token, lease) = (&message.routing.request_token, LEASE_DURATION.as_secs());
        let renew = || self.call::<String>(("renew", claim, &message.id, token, lease));
        Ok(match &*self.catalog.retry(renew).await? {
            "held" => State::Held,
            "cancelled" => State::Cancelled,
            _ => State::Lost,
        })
    }

    /// Renews a claim until it is lost or its request is cancelled.
    async fn keep(&self, claim: &str, message: &Message<'_>) -> Result<State> {
        loop {
            sleep(RENEWAL_INTERVAL).await;
            match self.renew(claim, message).await? {
                State::Held => {}
                state => return Ok(state),
            }
        }
    }

    async fn answer(&self, message: &Message<'_>) -> Result<Answer> {
        let host = &*self.catalog.host;
        let Request {
            path,
            deadline,
            sender,
            payload,
        } = match message.request(host) {
            Ok(request) => request,
            Err(cause) => return Ok(Answer::error("INVALID_REQUEST", cause)),
        };
        let too_late = || Answer::error("DEADLINE_EXCEEDED", "The request's deadline has passed.");
        let time_left = Duration::from_secs(deadline.saturating_sub(self.catalog.now()));
        if time_left.is_zero() {
            return Ok(too_late());
        }
        let payload = match &*message.routing.payload_ref {
            "" => payload,
            key => self.catalog.retry(|| self.call(("payload", key))).await?,
        };
        let Some(payload) = payload else {
            return Ok(Answer::error(
                "INVALID_REQUEST",
                "The request has no payload.",
            ));
        };
        let headers = marked_headers(host, sender, deadline);
        let delivery = deliver(&self.catalog, &path, &headers, payload.into());
        let outcome = timeout(time_left, delivery).await;
        Ok(outcome.map_or_else(|_| too_late(), Answer::of))
    }
}

/// What has become of a claim.
enum State {
    Held,
    Cancelled,
    /// It has expired, and the request is back in the queue.
    Lost,
}
