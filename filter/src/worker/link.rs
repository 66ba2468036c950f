//! The worker's stream to the shim.

use prost::Message;
use proxy_wasm::hostcalls;
use warmpath_core::Time;
use warmpath_core::link::session::Step;
use warmpath_core::model::messages::{self, Hello, ToFilter, ToFilterKind, ToShim, ToShimKind};

use super::Worker;
use crate::host;

/// The gRPC statuses with which the shim turns a filter away: a wrong version, a wrong token.
const REJECTIONS: [u32; 2] = [9, 16];

impl Worker {
    pub fn receive(&mut self, message: &[u8]) {
        let Ok(ToFilter {
            kind: Some(message),
        }) = ToFilter::decode(message)
        else {
            return;
        };
        let now = host::now();
        if let ToFilterKind::Acknowledged(reports) = message {
            self.session.acknowledged(reports, now);
            self.failures.acknowledged(reports);
            self.shim_expected_until = Time::default();
            self.was_rejected = false;
            self.review_link(now);
        }
        match message {
            ToFilterKind::Membership(membership) if self.was_rejected => {
                self.router().adopt(membership, now)
            }
            message => self.router().receive(message, now),
        }
        self.catch_up();
    }

    pub fn link_closed(&mut self, stream: u32, status: u32) {
        if REJECTIONS.contains(&status) && !std::mem::replace(&mut self.was_rejected, true) {
            log::error!("the shim rejects this filter: {}", host::grpc_message());
        }
        let now = host::now();
        self.session.closed(stream, now);
        self.review_link(now);
    }

    /// Envoy is dropping this configuration, whose requests have all ended.
    pub fn retire(&mut self) {
        self.failures.announce_all();
        if let Some(stream) = self.session.handle() {
            let _ = hostcalls::cancel_grpc_stream(stream);
        }
    }

    pub(super) fn is_linked(&self, now: Time) -> bool {
        self.session.is_answering(now) || now < self.shim_expected_until
    }

    pub(super) fn review_link(&mut self, now: Time) {
        // Making the router starts the wait for the first contact.
        self.router();
        let is_linked = self.is_linked(now);
        self.router().set_linked(is_linked);
        if !is_linked {
            self.failures.announce_all();
        }
    }

    pub(super) fn speak(&mut self, has_news: bool, now: Time) {
        match self.session.poll(has_news, now) {
            Some(Step::Connect) => self.connect(now),
            Some(Step::Report(stream)) => {
                let report = self.router().take_report(now);
                self.failures.report_sent();
                self.send(stream, ToShimKind::Report(report), now);
            }
            Some(Step::Abandon(stream)) => {
                log::warn!("the shim is silent; routing on its last word");
                let _ = hostcalls::cancel_grpc_stream(stream);
            }
            None => {}
        }
    }

    fn connect(&mut self, now: Time) {
        let cluster = &self.config.envoy.shim_cluster;
        let Ok(stream) =
            hostcalls::open_grpc_stream(cluster, messages::SERVICE, messages::METHOD, Vec::new())
        else {
            return;
        };
        self.session.opened(stream, now);
        self.failures.stream_opened();
        let hello = Hello {
            version: messages::VERSION,
            table: self.router().table(),
            configuration: self.document.clone(),
            configured_at: self.configured_at.as_nanos(),
            memberships: self.router().greet(now),
        };
        self.send(stream, ToShimKind::Hello(hello), now);
        // Its acknowledgement tells this worker that the shim is there.
        self.speak(true, now);
    }

    fn send(&mut self, stream: u32, message: ToShimKind, now: Time) {
        let message = ToShim {
            kind: Some(message),
        }
        .encode_to_vec();
        if hostcalls::send_grpc_stream_message(stream, Some(&message), false).is_err() {
            self.session.closed(stream, now);
        }
    }
}
