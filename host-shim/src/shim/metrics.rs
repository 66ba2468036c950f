//! A snapshot in the OpenMetrics text format. Labels hold only pool names, replica URLs and
//! refusal codes, so clients cannot add series.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use super::snapshot::{ReplicaSnapshot, Snapshot};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type ReplicaMetric = (
    &'static str,
    MetricType,
    &'static str,
    fn(&ReplicaSnapshot) -> u64,
);

#[rustfmt::skip]
const REPLICA_METRICS: &[ReplicaMetric] = &[
    ("requests", Counter, "Requests sent to the replica.", |r| r.traffic.requests),
    ("prompt_tokens", Counter, "Their estimated prompt tokens.", |r| r.traffic.prompt_tokens),
    ("predicted_cached_tokens", Counter, "Prompt tokens predicted to be cached.", |r| r.traffic.cached_tokens),
    ("connection_failures", Counter, "Requests routed anew after a failed connection.", |r| r.traffic.connection_failures),
    ("replica_restarts", Counter, "Engine restarts noticed.", |r| r.restarts),
    ("replica_up", Gauge, "Whether the replica answers the shim.", |r| r.reachable.into()),
    ("replica_requests_in_flight", Gauge, "Requests booked on the replica.", |r| r.load.requests),
    ("replica_foreign_requests", Gauge, "Requests on the replica that bypassed this proxy.", |r| r.load.foreign_requests),
    ("replica_prefill_tokens", Gauge, "Uncached tokens of streams awaiting a first token.", |r| r.load.prefill_tokens),
    ("replica_pinned_tokens", Gauge, "Cache pinned by the requests in flight.", |r| r.load.pinned_tokens),
    ("replica_indexed_tokens", Gauge, "Tokens believed to be in the replica's cache.", |r| r.indexed_tokens),
    ("replica_cache_tokens", Gauge, "The size of the replica's cache.", |r| r.cache_tokens),
    ("replica_prefill_tokens_per_second", Gauge, "The replica's learned speed.", |r| r.prefill_tokens_per_second as u64),
];

pub fn render(snapshot: Snapshot) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("warmpath");
    registry.register_collector(Box::new(snapshot));
    let mut output = String::new();
    text::encode(&mut output, &registry)?;
    Ok(output)
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let gauges = [
            (
                "ready",
                "Whether requests can be routed.",
                u64::from(self.ready),
            ),
            (
                "filters",
                "Filter instances attached to the shim.",
                self.filters as u64,
            ),
            (
                "waiting_requests",
                "Requests that the filters hold.",
                self.waiting,
            ),
        ];
        for (name, help, value) in gauges {
            encoder
                .encode_descriptor(name, help, None, Gauge)?
                .encode_gauge(&value)?;
        }
        let refusals = self
            .refusals
            .iter()
            .map(|(reason, count)| (vec![("reason", &**reason)], *count));
        family(
            &mut encoder,
            (
                "refusals",
                Counter,
                "Requests that Warmpath answered itself.",
            ),
            refusals,
        )?;

        for &(name, kind, help, value) in REPLICA_METRICS {
            let series = self.pools.iter().flat_map(|pool| {
                let labelled = move |replica| {
                    (
                        vec![("pool", &*pool.name), ("replica", url(replica))],
                        value(replica),
                    )
                };
                pool.replicas.iter().map(labelled)
            });
            family(&mut encoder, (name, kind, help), series)?;
        }
        Ok(())
    }
}

fn url(replica: &ReplicaSnapshot) -> &str {
    &replica.url
}

fn family<'a>(
    encoder: &mut DescriptorEncoder<'_>,
    (name, kind, help): (&str, MetricType, &str),
    series: impl Iterator<Item = (Vec<(&'a str, &'a str)>, u64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    for (labels, value) in series {
        let mut one = family.encode_family(&labels)?;
        match kind {
            Counter => {
                one.encode_counter::<prometheus_client::encoding::NoLabelSet, _, u64>(&value, None)?
            }
            _ => one.encode_gauge(&value)?,
        }
    }
    Ok(())
}
