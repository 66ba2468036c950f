//! Sends the filters' spans to the collector.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::sleep;
use warmpath_control::problems::Part;
use warmpath_core::config::Tracing;
use warmpath_core::model::messages::Span;

use super::shared::Shared;
use crate::telemetry::otlp::{Exporter, Failure};

const BATCH_SPANS: usize = 512;
const INTERVAL: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The pauses before a batch is sent again. There are few, so that one batch does not hold up the rest.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_max_times(4)
    .with_jitter();
/// The longest pause that a collector can ask for.
const MAX_DELAY: Duration = Duration::from_secs(60);

pub async fn export(shared: &Shared, settings: &Tracing, ca_file: Option<&str>) {
    loop {
        let Err(error) = keep_exporting(shared, settings, ca_file).await;
        shared
            .lock()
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
        let batch = shared.lock().spans.take(BATCH_SPANS);
        if !batch.is_empty() {
            let dropped = deliver(shared, &exporter, &settings.endpoint, &batch).await;
            let spans = &mut shared.lock().spans;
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
        shared.lock().problems.set(Part::Tracing, problem);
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
