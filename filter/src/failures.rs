//! Telling the worker that booked an attempt that it failed.
//!
//! That worker then frees the replica's slot. If the request now waits, the shim must have its
//! ticket first, or it would give the slot to a later arrival.

use proxy_wasm::hostcalls;
use warmpath_core::model::BookingHolder;

/// The failed attempts of waiters whose tickets the shim has yet to acknowledge.
#[derive(Default)]
pub struct Failures {
    /// Each with the number of reports that went out before its ticket.
    withheld: Vec<(u64, BookingHolder)>,
    reports_sent: u64,
}

impl Failures {
    pub fn announce(holder: BookingHolder) {
        let _ = hostcalls::enqueue_shared_queue(holder.mailbox as u32, Some(holder.as_bytes()));
    }

    /// Keeps the news back until the next report is acknowledged.
    pub fn withhold(&mut self, holder: BookingHolder) {
        self.withheld.push((self.reports_sent, holder));
    }

    pub fn report_sent(&mut self) {
        self.reports_sent += 1;
    }

    /// The shim has read this many reports.
    pub fn acknowledged(&mut self, reports: u64) {
        let due = self
            .withheld
            .extract_if(.., |(before, _)| *before < reports);
        due.for_each(|(_, holder)| Self::announce(holder));
    }

    /// No acknowledgement can be counted on.
    pub fn announce_all(&mut self) {
        self.acknowledged(u64::MAX);
    }

    /// A new stream counts its reports from zero, and its first brings every ticket.
    pub fn stream_opened(&mut self) {
        self.reports_sent = 0;
        self.withheld.iter_mut().for_each(|(before, _)| *before = 0);
    }
}
