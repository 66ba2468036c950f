//! Takes requests back from replicas that fail or hang before the client has had anything.
//!
//! Envoy's router retries only before it passes on a reply's headers. So the filter holds those
//! until the first token, and marks the reply if that never comes. The `custom_response` filter
//! in front of this one then drops the reply, and starts the stream again with the same body.

use std::time::Duration;

use hashbrown::HashMap;
use proxy_wasm::hostcalls;
use warmpath_core::inspect::reply::Fault;
use warmpath_core::shared::store::Store;
use warmpath_core::{Attempt, Dialect, Refusal, RequestId, Retry, Time};

use super::Worker;
use crate::host::{self, SharedData};

/// The longest that a reply's headers are held: half of the idle time-out of common load balancers.
const LONGEST_HOLD: Duration = Duration::from_secs(30);
const KEY_NAME: &str = "warmpath/attempt-key";

#[derive(Default)]
pub struct Retries {
    /// The requests that may be sent again, and whose replicas have shown no output.
    unanswered: HashMap<RequestId, Reply>,
    marked: HashMap<RequestId, Retry>,
    key: Option<[u8; 16]>,
    /// Spares each reply a look at the clock.
    ticked_at: Time,
}

/// Where the headers of a request's reply are.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reply {
    Awaited,
    Held {
        until: Time,
    },
    /// With the client.
    Passed,
}

impl Worker {
    /// The whole of a request is in, and it is one that may be sent twice.
    pub fn allow_retry(&mut self, id: RequestId) {
        self.retries.unanswered.insert(id, Reply::Awaited);
    }

    /// Tells whether to hold the headers that have come. `is_refusal` holds them even if no other
    /// replica is there, as the request may come back to the same one. So does a prefill leg, which
    /// may yet be refused.
    pub fn hold_reply(&mut self, id: RequestId, is_refusal: bool) -> bool {
        let is_worth_it = is_refusal || self.legs.is_open(id) || self.router().can_move(id);
        let Some(reply) = self.retries.unanswered.get_mut(&id) else {
            return false;
        };
        *reply = match is_worth_it {
            true => Reply::Held {
                until: self.retries.ticked_at.max(self.configured_at) + LONGEST_HOLD,
            },
            false => Reply::Passed,
        };
        is_worth_it
    }

    /// Whether the reply's headers are still held.
    pub fn holds_reply(&self, id: RequestId) -> bool {
        matches!(self.retries.unanswered.get(&id), Some(Reply::Held { .. }))
    }

    /// The headers go to the client, though no token has come.
    pub fn pass_reply(&mut self, id: RequestId) {
        self.retries.unanswered.insert(id, Reply::Passed);
    }

    /// The request stays with its replica.
    pub fn forbid_retry(&mut self, id: RequestId) {
        self.retries.unanswered.remove(&id);
    }

    /// Marks the current request's reply, whose headers have yet to leave, if `fault` calls for
    /// another attempt.
    pub fn retry_reply(&mut self, id: RequestId, fault: Fault) -> bool {
        let is_marked = self.mark(id, fault);
        if is_marked {
            host::set_response_header(Attempt::RETRY_HEADER, "true");
        }
        is_marked
    }

    /// From the root context: takes a request back, unless its client has had the reply's headers.
    pub fn take_back(&mut self, id: RequestId, fault: Fault) -> bool {
        let reply = self.retries.unanswered.get(&id).copied();
        if reply.is_none() || hostcalls::set_effective_context(id as u32).is_err() {
            return false;
        }
        let is_taken = match reply {
            Some(Reply::Held { .. }) if self.retry_reply(id, fault) => {
                hostcalls::resume_http_response().is_ok()
            }
            Some(Reply::Awaited) if self.mark(id, fault) => {
                // Without the filter that acts on the mark, this is the client's cue to try again.
                let refusal = Refusal::NoReplica;
                let mut headers = refusal.headers();
                headers.push((Attempt::RETRY_HEADER, "true".into()));
                host::reply(
                    refusal.status(),
                    &headers,
                    &refusal.body(Dialect::default()),
                );
                true
            }
            _ => false,
        };
        let _ = hostcalls::set_effective_context(self.root_id);
        is_taken
    }

    /// Whether the request's reply has been marked.
    pub fn is_marked(&self, id: RequestId) -> bool {
        !self.retries.marked.is_empty() && self.retries.marked.contains_key(&id)
    }

    /// The request's stream is over. Returns its retry, if Envoy is about to start it again.
    pub fn take_retry(&mut self, id: RequestId) -> Option<Retry> {
        self.forbid_retry(id);
        let retry = self.is_marked(id).then(|| self.retries.marked.remove(&id));
        let retry = retry.flatten().filter(|_| host::is_being_recreated())?;
        self.legs.disown(id, true);
        Some(retry)
    }

    /// Moves the requests of frozen replicas, and passes on the headers that were held too long.
    pub(super) fn review_unanswered(&mut self, now: Time) {
        self.retries.ticked_at = now;
        let unanswered = self.retries.unanswered.iter();
        for (id, reply) in Vec::from_iter(unanswered.map(|(id, reply)| (*id, *reply))) {
            let router = self.router();
            let is_stuck = router.is_on_a_frozen_replica(id) && router.can_move(id);
            let is_late = matches!(reply, Reply::Held { until } if until <= now);
            if !(is_stuck || is_late) || (is_stuck && self.take_back(id, Fault::Hung)) {
                continue;
            }
            if hostcalls::set_effective_context(id as u32).is_ok() {
                if is_stuck && reply == Reply::Passed {
                    // Only its client can send it again now.
                    self.forbid_retry(id);
                    let _ = hostcalls::reset_http_response();
                } else if is_late {
                    self.pass_reply(id);
                    let _ = hostcalls::resume_http_response();
                }
            }
            let _ = hostcalls::set_effective_context(self.root_id);
        }
    }

    /// The value of the header that holds `attempt`.
    pub fn sign(&mut self, attempt: &Attempt) -> String {
        attempt.sign(self.key())
    }

    /// The attempt in a header, unless a client has made it up.
    pub fn verify(&mut self, header: &[u8]) -> Option<Attempt> {
        Attempt::verify(header, self.key())
    }

    /// The same for all workers, and for the modules that follow this one.
    fn key(&mut self) -> &[u8; 16] {
        self.retries.key.get_or_insert_with(|| {
            let drawn = host::random();
            let _ = SharedData.swap(KEY_NAME, &drawn, None);
            SharedData.get(KEY_NAME).bytes.try_into().unwrap_or(drawn)
        })
    }

    fn mark(&mut self, id: RequestId, fault: Fault) -> bool {
        // The filter on the re-entry listener has had its own say on this reply.
        let is_relayed =
            host::upstream_address().as_deref() == self.reentry_suffix.strip_prefix(',');
        let retry = match is_relayed && fault != Fault::Hung {
            true => None,
            false => self.router().retry(id, fault, host::now()),
        };
        let is_possible = self.retries.unanswered.remove(&id).is_some_and(|reply| reply != Reply::Passed)
            // Envoy has not kept a longer upload.
            && host::request_bytes() <= self.config.max_body_bytes as u64
            // Its prefill leg is spent, and only a new decision makes another.
            && (self.config.envoy.eds || !self.legs.decode_urls.contains_key(&id));
        let retry = retry.filter(|_| is_possible);
        self.retries.marked.extend(retry.map(|retry| (id, retry)));
        retry.is_some()
    }
}
