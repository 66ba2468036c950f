//! What the requests of one worker thread share: the router, and the stream to the shim.

mod body;
mod forward;
mod link;
mod prefill;
mod retries;

use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use proxy_wasm::hostcalls;
use warmpath_core::config::Config;
use warmpath_core::inspect::Inspector;
use warmpath_core::link::session::Session;
use warmpath_core::model::BookingHolder;
use warmpath_core::{Dialect, End, Outcome, RequestId, Router, Time};

use self::retries::Retries;
use crate::annotations;
use crate::failures::Failures;
use crate::host::{self, SharedData};
use crate::legs::Legs;

pub const DESTINATION_HEADER: &str = "x-gateway-destination-endpoint";
/// A destination that is no host, for which Envoy balances by itself.
const ANYWHERE: &str = "0.0.0.0:0";
pub const RANK_HEADER: &str = "x-data-parallel-rank";
const PREFILLER_HEADER: &str = "x-prefiller-host-port";
const DECODE_URL_HEADER: &str = "x-sgl-decode-url";
/// A new worker expects the shim for this long. Giving up sooner would let its first waiters past
/// their thresholds and limits.
const FIRST_CONTACT: Duration = Duration::from_secs(1);

pub struct Worker {
    pub config: Config,
    pub inspector: Inspector,
    root_id: u32,
    document: Vec<u8>,
    configured_at: Time,
    /// Ends every destination list, so that Envoy's retry comes back to the filter.
    reentry_suffix: String,
    /// Made on first use: Envoy also configures throwaway VMs, which must write no shared data.
    router: Option<Router>,
    /// The shared queue on which other workers have this one end a booking.
    mailbox: u32,
    failures: Failures,
    legs: Legs,
    retries: Retries,
    session: Session<u32>,
    shim_expected_until: Time,
    was_rejected: bool,
    /// The paused requests, with the dialect in which to refuse each.
    held: HashMap<RequestId, Dialect>,
    /// The uploads of which Envoy has buffered a part, with more to come.
    paused_midway: HashSet<RequestId>,
}

impl Worker {
    pub fn new(root_id: u32, config: Config, document: Vec<u8>) -> Self {
        Self {
            reentry_suffix: format!(",{}", config.envoy.reentry_address),
            config,
            inspector: Inspector::default(),
            root_id,
            document,
            configured_at: host::now(),
            router: None,
            mailbox: 0,
            failures: Failures::default(),
            legs: Legs::default(),
            retries: Retries::default(),
            session: Session::default(),
            shim_expected_until: Time::default(),
            was_rejected: false,
            held: HashMap::new(),
            paused_midway: HashSet::new(),
        }
    }

    pub fn router(&mut self) -> &mut Router {
        self.router.get_or_insert_with(|| {
            let now = host::now();
            let mut router = Router::new(&self.config, SharedData, now.as_nanos(), now);
            router.set_linked(true);
            self.shim_expected_until = now + FIRST_CONTACT;
            let name = format!("warmpath/{}/{:?}", router.table(), router.owner());
            self.mailbox = hostcalls::register_shared_queue(&name).unwrap_or_default();
            router.set_mailbox(self.mailbox);
            router
        })
    }

    /// Acts on the current request's outcome, and tells whether it goes upstream.
    pub fn carry_out(
        &mut self,
        id: RequestId,
        outcome: Outcome,
        dialect: impl FnOnce() -> Dialect,
    ) -> bool {
        match outcome {
            Outcome::Forward(forward) => {
                self.direct(id, forward);
                self.see_off(id);
                return true;
            }
            Outcome::Hold => drop(self.held.insert(id, dialect())),
            Outcome::Refuse(refusal) => {
                self.router().close_span(id, Some(&refusal), host::now);
                let mut headers = refusal.headers();
                headers.extend(annotations::label_refusal(
                    self.config.annotations,
                    &refusal,
                ));
                host::reply(refusal.status(), &headers, &refusal.body(dialect()));
            }
        }
        false
    }

    /// Lets the current request, which the router observes, go wherever Envoy sends it.
    pub fn let_pass(&mut self, id: RequestId) {
        host::set_request_header(DESTINATION_HEADER, ANYWHERE);
        self.see_off(id);
    }

    /// Whether the router has yet to release a request that it held.
    pub fn holds(&self, id: RequestId) -> bool {
        self.held.contains_key(&id)
    }

    pub fn set_paused_midway(&mut self, id: RequestId, is_midway: bool) {
        if is_midway {
            self.paused_midway.insert(id);
        } else if !self.paused_midway.is_empty() {
            self.paused_midway.remove(&id);
        }
    }

    /// Lets the current request go on. An upload does so with its next piece, since Envoy would
    /// go on buffering one that is resumed midway, and lose or repeat a part.
    pub fn resume(&self, id: RequestId) {
        if !self.paused_midway.contains(&id) {
            let _ = hostcalls::resume_http_request();
        }
    }

    /// Has the booking of a failed attempt ended, now that its request is back as `id`.
    pub fn void(&mut self, failed: BookingHolder, id: RequestId) {
        if self.holds(id) && self.is_linked(host::now()) {
            self.failures.withhold(failed);
        } else {
            Failures::announce(failed);
        }
    }

    pub fn finish(&mut self, id: RequestId, end: End) {
        self.held.remove(&id);
        self.set_paused_midway(id, false);
        self.legs
            .disown(id, matches!(end, End::Failed | End::Declined));
        self.router().finish(id, end, host::now());
        self.catch_up();
    }

    /// The current request's reply has begun.
    pub fn reply_began(&mut self, id: RequestId) {
        let wanted = self.config.annotations;
        let is_envoys_pick = !self.config.envoy.eds || self.router().is_observed(id);
        let host = (is_envoys_pick || wanted.are_wanted())
            .then(host::upstream_address)
            .flatten();
        if let Some(address) = host.as_ref().filter(|_| is_envoys_pick) {
            self.router().served_by(id, address, host::now());
        }
        if wanted.are_wanted() {
            if host.as_deref() == self.reentry_suffix.strip_prefix(',') {
                annotations::relay(wanted);
            } else if let Some(label) = self.router().label(id) {
                annotations::label_reply(wanted, label);
            }
        }
        // As SGLang's router does, if clients may know of replicas.
        if let Some(url) = self.legs.decode_urls.remove(&id)
            && wanted.response_headers
        {
            host::set_response_header(DECODE_URL_HEADER, &url);
        }
    }

    /// Resumes or answers the requests that the router released, and sends the news that cannot wait.
    ///
    /// This moves the effective context, so it comes last in a callback.
    pub fn catch_up(&mut self) {
        self.router()
            .take_mail()
            .into_iter()
            .for_each(Failures::announce);
        for (id, outcome) in self.router().take_released() {
            let dialect = self.held.remove(&id).unwrap_or_default();
            if hostcalls::set_effective_context(id as u32).is_ok()
                && self.carry_out(id, outcome, || dialect)
            {
                self.resume(id);
            }
            let _ = hostcalls::set_effective_context(self.root_id);
        }
        if self.legs.has_unsent() {
            // Rings the root context.
            let _ = hostcalls::enqueue_shared_queue(self.mailbox, Some(&[0]));
        }
        if self.session.handle().is_some() && self.router().has_urgent_news() {
            self.speak(true, host::now());
        }
    }

    pub fn tick(&mut self) {
        let now = host::now();
        self.review_link(now);
        self.router().tick(now);
        self.review_unanswered(now);
        let has_news = self.router().has_news();
        self.speak(has_news, now);
        self.catch_up();
    }

    pub fn read_mail(&mut self) {
        while let Ok(Some(note)) = hostcalls::dequeue_shared_queue(self.mailbox) {
            if let Some(holder) = BookingHolder::from_bytes(&note) {
                self.legs.disown(holder.request, true);
                self.router().void(holder, host::now());
            }
        }
        for id in self.legs.send() {
            self.prefill_ended(id, 0, 0);
        }
        self.catch_up();
    }

    /// The last that is done for a request that goes upstream.
    fn see_off(&mut self, id: RequestId) {
        self.router().close_span(id, None, host::now);
        // The tokens of a compressed reply could not be counted.
        if self.router().has_token_quota(id) {
            host::remove_request_header("accept-encoding");
        }
        if self.config.annotations.access_log
            && let Some(label) = self.router().label(id)
        {
            annotations::log(label);
        }
        if warmpath_core::inspect::route::is_waiting_route(&host::route_name()) {
            host::forget_route();
        }
    }
}
