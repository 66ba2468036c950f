//! The worker's link to the shim: connecting, reporting, and noticing that the shim is gone.

use std::rc::Rc;
use std::time::Duration;

use prost::Message;

use super::host::Host;
use crate::config::Config;
use crate::lifecycle::Router;
use crate::link::session::{Session, Step};
use crate::model::messages::{
    self, Hello, Report, RequestOutcome, RequestRecord, ToFilterKind, ToShim, ToShimKind,
};
use crate::model::{BookingHolder, Time};

/// A new worker counts as linked for this long. Otherwise its first waiters would bypass the shim's
/// thresholds and limits.
const FIRST_CONTACT: Duration = Duration::from_secs(1);
/// The gRPC statuses with which the shim rejects a filter: a wrong version, a wrong token.
const REJECTIONS: [u32; 2] = [9, 16];
/// The most records that are kept for a shim that is away. Slow and failed requests have twice the room.
const MAX_UNREPORTED: usize = 5000;

pub struct ShimLink {
    host: Rc<dyn Host>,
    cluster: String,
    document: Vec<u8>,
    configured_at: Time,
    session: Session<u32>,
    first_contact_until: Time,
    was_rejected: bool,
    reports_sent: u64,
    /// The bookings to cancel later, each with the number of reports sent before its request's ticket.
    deferred: Vec<(u64, BookingHolder)>,
    /// How many links have been opened.
    links: u64,
    requests: Vec<RequestRecord>,
    dropped_requests: u64,
}

impl ShimLink {
    pub fn new(
        host: Rc<dyn Host>,
        config: &Config,
        document: Vec<u8>,
        configured_at: Time,
    ) -> Self {
        Self {
            first_contact_until: host.now() + FIRST_CONTACT,
            host,
            cluster: config.envoy.shim_cluster.clone(),
            document,
            configured_at,
            session: Session::default(),
            was_rejected: false,
            reports_sent: 0,
            deferred: Vec::new(),
            links: 0,
            requests: Vec::new(),
            dropped_requests: 0,
        }
    }

    /// Tells the open link from earlier ones, whose shims may have gone.
    pub fn link_number(&self) -> Option<u64> {
        self.is_open().then_some(self.links)
    }

    /// Adds a record to the next report, and returns whether there was room. The end of a request that
    /// `was_reported` as open always has room, or the shim would show it for ever.
    pub fn report_request(&mut self, record: RequestRecord, was_reported: bool) -> bool {
        let is_notable = record.outcome() != RequestOutcome::Answered || record.is_slow();
        let has_room = was_reported || self.requests.len() < MAX_UNREPORTED << u8::from(is_notable);
        match has_room {
            true => self.requests.push(record),
            false => self.dropped_requests += u64::from(record.ended_nanos.is_some()),
        }
        has_room
    }

    /// Asks the worker that holds a booking to cancel it. If the booking's request `is_queued` again, the
    /// shim must have its ticket first, or the shim would give the freed slot to a later arrival.
    pub fn cancel_booking(&mut self, holder: BookingHolder, is_queued: bool) {
        match is_queued && self.is_linked(self.host.now()) {
            true => self.deferred.push((self.reports_sent, holder)),
            false => self.host.enqueue(holder.mailbox as u32, holder.as_bytes()),
        }
    }

    pub fn receive(&mut self, router: &mut Router, message: ToFilterKind) {
        let now = self.host.now();
        if let ToFilterKind::Acknowledged(reports) = message {
            self.session.acknowledged(reports, now);
            self.cancel_deferred(reports);
            self.first_contact_until = Time::default();
            self.was_rejected = false;
            self.check(router);
        }
        match message {
            ToFilterKind::Membership(membership) if self.was_rejected => {
                router.adopt(membership, now)
            }
            message => router.receive(message, now),
        }
    }

    pub fn closed(&mut self, link: u32, status: u32, reason: &str) {
        if REJECTIONS.contains(&status) && !std::mem::replace(&mut self.was_rejected, true) {
            log::error!("the shim rejects this filter: {reason}");
        }
        self.session.closed(link, self.host.now());
    }

    /// The worker's last request may have ended only now, so a last report goes out first.
    pub fn shut_down(&mut self, router: &mut Router) {
        self.cancel_deferred(u64::MAX);
        if let Some(link) = self.session.handle() {
            self.report(link, router);
            self.host.close_link(link);
        }
    }

    /// Tells the router whether the shim is answering.
    pub fn check(&mut self, router: &mut Router) {
        let is_linked = self.is_linked(self.host.now());
        router.set_linked(is_linked);
        if !is_linked {
            self.cancel_deferred(u64::MAX);
        }
    }

    pub fn is_open(&self) -> bool {
        self.session.handle().is_some()
    }

    /// Connects, reports or gives up on the shim, if one of these is due.
    pub fn poll(&mut self, router: &mut Router, has_report: bool) {
        let now = self.host.now();
        match self
            .session
            .poll(has_report || !self.requests.is_empty(), now)
        {
            Some(Step::Connect) => self.connect(router),
            Some(Step::Report(link)) => self.report(link, router),
            Some(Step::Abandon(link)) => {
                log::warn!("the shim is silent; routing continues with the last known replicas");
                self.host.close_link(link);
            }
            None => {}
        }
    }

    fn report(&mut self, link: u32, router: &mut Router) {
        self.reports_sent += 1;
        let report = Report {
            requests: std::mem::take(&mut self.requests),
            dropped_requests: std::mem::take(&mut self.dropped_requests),
            ..router.take_report(self.host.now())
        };
        self.send(link, ToShimKind::Report(report));
    }

    fn is_linked(&self, now: Time) -> bool {
        self.session.is_answering(now) || now < self.first_contact_until
    }

    fn cancel_deferred(&mut self, acknowledged: u64) {
        let is_due = |(before, _): &mut (u64, BookingHolder)| *before < acknowledged;
        for (_, holder) in self.deferred.extract_if(.., is_due) {
            self.host.enqueue(holder.mailbox as u32, holder.as_bytes());
        }
    }

    fn connect(&mut self, router: &mut Router) {
        let Some(link) = self.host.open_link(&self.cluster) else {
            return;
        };
        self.session.opened(link, self.host.now());
        // A new link counts its reports from zero, and its first report has every ticket.
        (self.reports_sent, self.links) = (0, self.links + 1);
        self.deferred.iter_mut().for_each(|(before, _)| *before = 0);
        let hello = Hello {
            version: messages::VERSION,
            table: router.table(),
            configuration: self.document.clone(),
            configured_at: self.configured_at.as_nanos(),
            memberships: router.greet(self.host.now()),
            aliases: router.live_aliases(),
        };
        self.send(link, ToShimKind::Hello(hello));
        // The acknowledgement of this report shows that the shim is there.
        self.poll(router, true);
    }

    fn send(&mut self, link: u32, kind: ToShimKind) {
        if !self
            .host
            .send_on_link(link, &ToShim { kind: Some(kind) }.encode_to_vec())
        {
            self.session.closed(link, self.host.now());
        }
    }
}
