//! Releases each request's body at its arrival time.
//!
//! One thread writes bodies ahead of need. Another sleeps until each is due: Tokio's timer is a
//! millisecond coarse, and a time scale of 20 would report that as 20 ms of latency.

use std::{sync::mpsc::sync_channel, thread, time::Instant};

use tokio::sync::mpsc;

use crate::{Request, Workload};

/// How many bodies are kept ready. This covers a burst, and bounds the memory for their text.
const LOOKAHEAD: usize = 256;

/// A request that is due.
pub(super) struct DueRequest {
    /// Its place in the workload.
    pub index: usize,
    pub due: Instant,
    pub body: Vec<u8>,
}

/// Yields each request when it is due. The threads end once the receiver is dropped.
pub(super) fn start(
    workload: Workload,
    pace: f64,
    encode: impl Fn(&Request) -> Vec<u8> + Send + 'static,
) -> mpsc::UnboundedReceiver<DueRequest> {
    let (sender, receiver) = mpsc::unbounded_channel();
    thread::spawn(move || {
        let (prepared, ready) = sync_channel(LOOKAHEAD);
        let prepare = move |request: &Request| prepared.send((request.arrival, encode(request)));
        let requests = workload.requests();
        let (early, later) = requests.split_at(requests.len().min(LOOKAHEAD));
        // Sending fails only when the run has been abandoned, which ends each loop.
        let _ = early.iter().try_for_each(&prepare);

        thread::scope(|scope| {
            scope.spawn(move || later.iter().try_for_each(prepare));
            let origin = Instant::now();
            let _ = ready
                .into_iter()
                .zip(0..)
                .try_for_each(|((arrival, body), index)| {
                    let due = origin + arrival.div_f64(pace);
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    sender.send(DueRequest { index, due, body })
                });
        });
    });
    receiver
}
