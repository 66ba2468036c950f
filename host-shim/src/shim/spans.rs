//! The spans that wait for the collector, and the task that sends them there.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::sleep;
use warmpath_core::config::Tracing;
use warmpath_core::model::messages::Span;

use super::Shared;
use super::problems::Part;
use crate::telemetry::otlp::{Exporter, Failure};

const MAX_WAITING: usize = 50_000;
const BATCH_SPANS: usize = 512;
const INTERVAL: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The pauses before a batch is sent again. They end, so that it does not hold up the rest.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_times(4)
    .with_jitter();
/// The longest pause that a collector can ask for.
const MAX_DELAY: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Spans {
    waiting: VecDeque<Span>,
    pub exported: u64,
    pub dropped: u64,
}

impl Spans {
    pub fn add(&mut self, spans: Vec<Span>, dropped: u64) {
        let room = MAX_WAITING - self.waiting.len();
        self.dropped += dropped + spans.len().saturating_sub(room) as u64;
        self.waiting.extend(spans.into_iter().take(room));
    }

    fn take_batch(&mut self) -> Vec<Span> {
        self.waiting
            .drain(..self.waiting.len().min(BATCH_SPANS))
            .collect()
    }
}

pub async fn export(shared: Arc<Shared>, (settings, ca_file): (Tracing, Option<String>)) {
    loop {
        let Err(error) = keep_exporting(&shared, &settings, ca_file.as_deref()).await;
        shared
            .state()
            .problems
            .set(Part::Tracing, Some(format!("{error:#}")));
        sleep(RETRY_DELAY).await;
    }
}

async fn keep_exporting(
    shared: &Shared,
    settings: &Tracing,
    ca_file: Option<&str>,
) -> Result<Infallible> {
    let exporter = Exporter::new(settings, ca_file)?;
    loop {
        let batch = shared.state().spans.take_batch();
        if !batch.is_empty() {
            let dropped = deliver(shared, &exporter, &settings.endpoint, &batch).await;
            let spans = &mut shared.state().spans;
            spans.dropped += dropped;
            spans.exported += batch.len() as u64 - dropped;
        }
        if batch.len() < BATCH_SPANS {
            sleep(INTERVAL).await;
        }
    }
}

/// Returns how many of the spans were lost.
async fn deliver(shared: &Shared, exporter: &Exporter<'_>, endpoint: &str, batch: &[Span]) -> u64 {
    let (all, mut pauses) = (batch.len() as u64, BACKOFF.build());
    loop {
        let failure = exporter.export(batch).await.err();
        let describe = |it: &Failure| format!("cannot export spans to {endpoint}: {}", it.cause());
        let problem = failure.as_ref().map(describe);
        shared.state().problems.set(Part::Tracing, problem);
        match (failure, pauses.next()) {
            (None, _) => return 0,
            (Some(Failure::Final { spans, .. }), _) => return spans.unwrap_or(all).min(all),
            (Some(Failure::Transient { .. }), None) => return all,
            (Some(Failure::Transient { delay, .. }), Some(pause)) => {
                sleep(delay.min(MAX_DELAY).max(pause)).await;
            }
        }
    }
}
