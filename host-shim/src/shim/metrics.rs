//! A snapshot in the OpenMetrics text format. Labels hold only configured names and
//! refusal codes, so clients cannot add series.

mod gates;

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::pool::{EventRecord, Standing};
use super::problems::Part;
use super::snapshot::{ClassSnapshot, PoolSnapshot, ReplicaSnapshot, Snapshot};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// These are exported from zero, or `rate` would miss the first burst of each.
const ALARMING_REFUSALS: [&str; 6] = [
    "fleet_unknown",
    "no_replica",
    "queue_bytes_full",
    "queue_full",
    "queue_timeout",
    "replica_backpressure",
];

type Metric<T, V = u64> = (&'static str, MetricType, &'static str, fn(&T) -> V);

#[rustfmt::skip]
const REPLICA_METRICS: &[Metric<ReplicaSnapshot>] = &[
    ("requests", Counter, "Requests sent to the replica.", |r| r.traffic.requests),
    ("prompt_tokens", Counter, "Their estimated prompt tokens.", |r| r.traffic.prompt_tokens),
    ("predicted_cached_tokens", Counter, "Prompt tokens predicted to be cached.", |r| r.traffic.cached_tokens),
    ("engine_queried_tokens", Counter, "Tokens that the engine has looked up in its prefix cache.", |r| r.cache_use.queried_tokens),
    ("engine_cached_tokens", Counter, "Those that it found.", |r| r.cache_use.cached_tokens),
    ("reentries", Counter, "Requests decided again after the replica refused them.", |r| r.traffic.reentries),
    ("replica_failures", Counter, "Requests that the replica failed, with a 5xx or a reset.", |r| r.traffic.failures),
    ("replica_ailing", Gauge, "Whether the replica is passed over for failing or hanging.", |r| (r.state == Standing::Ailing).into()),
    ("replica_draining", Gauge, "Whether the replica was taken out of service.", |r| matches!(r.state, Standing::Draining | Standing::Drained | Standing::Sleeping).into()),
    ("request_router_queue_len", Gauge, "Requests on the replica, through this proxy or past it.", |r| r.load.requests + r.load.foreign_requests),
    ("replica_restarts", Counter, "Engine restarts noticed.", |r| r.restarts),
    ("replica_up", Gauge, "Whether the replica answers the shim.", |r| r.reachable.into()),
    ("replica_requests_in_flight", Gauge, "Requests booked on the replica.", |r| r.load.requests),
    ("replica_foreign_requests", Gauge, "Requests on the replica that bypassed this proxy.", |r| r.load.foreign_requests),
    ("replica_prefill_tokens", Gauge, "Uncached tokens of streams awaiting a first token.", |r| r.load.prefill_tokens),
    ("replica_active_prefill_tokens", Gauge, "Uncached tokens of requests with no output yet.", |r| r.load.active_prefill_tokens),
    ("replica_pinned_tokens", Gauge, "Cache pinned by the requests in flight.", |r| r.load.pinned_tokens),
    ("replica_indexed_tokens", Gauge, "Tokens believed to be in the replica's cache.", |r| r.indexed_tokens),
    ("replica_cache_tokens", Gauge, "The size of the replica's cache.", |r| r.cache_tokens),
    ("replica_prefill_tokens_per_second", Gauge, "The replica's learned speed.", |r| r.prefill_tokens_per_second as u64),
];

#[rustfmt::skip]
const EVENT_METRICS: &[Metric<EventRecord>] = &[
    ("kv_events_exact", Gauge, "Whether the index follows the engine's cache events.", |e| e.is_exact.into()),
    ("kv_events_blocks", Gauge, "Blocks that the engine is known to hold.", |e| e.blocks as u64),
    ("kv_events_stored_blocks", Counter, "Blocks that it has stored.", |e| e.totals.stored),
    ("kv_events_removed_blocks", Counter, "Blocks that it has removed.", |e| e.totals.removed),
    ("kv_events_skipped", Counter, "Events and batches that were malformed, oversized or unknown.", |e| e.totals.skipped),
    ("kv_events_duplicates", Counter, "Batches that came twice.", |e| e.totals.duplicates),
    ("kv_events_replayed", Counter, "Batches that were missed and then replayed.", |e| e.totals.replayed),
    ("kv_events_resets", Counter, "Gaps that could not be replayed, and restarts.", |e| e.totals.resets),
];

#[rustfmt::skip]
const POOL_METRICS: &[Metric<PoolSnapshot, Option<u64>>] = &[
    ("pool_available", Gauge, "Whether the pool's source calls it available.", |p| Some(p.is_available.into())),
    ("discovery_problems", Gauge, "What is wrong with the source or its last word; see /state.", |p| Some(p.problems.len() as u64)),
    ("discovery_errors", Counter, "Failures of the source, and malformed updates.", |p| Some(p.source_errors)),
    ("recommended_replicas", Gauge, "The replicas that the load calls for.", |p| p.recommended_replicas.map(Into::into)),
    ("observe_only", Gauge, "Whether the pool leaves the balancing to Envoy.", |p| Some(p.observe_only.into())),
    ("trial_requests", Counter, "Requests that were decided but left to Envoy.", |p| Some(p.trial.as_ref()?.requests)),
    ("trial_agreements", Counter, "Those that Envoy sent to the chosen replica.", |p| Some(p.trial.as_ref()?.agreements)),
    ("trial_forgone_cached_tokens", Counter, "Cached tokens that the choices would have added.", |p| Some(p.trial.as_ref()?.forgone_cached_tokens)),
    ("peers", Gauge, "Other proxies that share the pool's replicas.", |p| Some(p.peers.as_ref()?.count)),
    ("peers_connected", Gauge, "Whether the Redis of the peers answers.", |p| Some(p.peers.as_ref()?.is_connected.into())),
    ("peer_placements", Counter, "Requests of other proxies that were heard of.", |p| Some(p.peers.as_ref()?.placements)),
    ("num_router_requests", Counter, "Requests that got a replica.", |p| Some(p.fulfilled.0)),
    ("deployment_queued_queries", Gauge, "Requests that wait.", |p| Some(p.classes.iter().map(|c| c.requests).sum())),
    ("num_ongoing_requests_at_replicas", Gauge, "Requests in flight, and reservations.", |p| Some(p.replicas.iter().map(|r| r.load.requests).sum())),
    ("reserved_slots_active", Gauge, "Open reservations.", |p| Some(p.reservations)),
    ("num_scheduling_tasks", Gauge, "Grants that no filter has answered yet.", |p| Some(p.open_grants)),
    ("num_scheduling_tasks_in_backoff", Gauge, "Replicas that are backed off.", |p| Some(p.replicas.iter().filter(|r| r.is_backed_off).count() as u64)),
];

type PoolHistogram = (&'static str, &'static str, fn(&PoolSnapshot) -> &Histogram);

#[rustfmt::skip]
const POOL_HISTOGRAMS: &[PoolHistogram] = &[
    ("request_router_fulfillment_time_ms", "The time from a request's arrival to its first replica.", |p| &p.fulfilled.1),
    ("first_token_seconds", "The time from a stream's arrival to its first token.", |p| &p.first_tokens),
    ("predicted_first_token_seconds", "The same, as it was predicted when the stream was sent.", |p| &p.predictions),
];

#[rustfmt::skip]
const PROXY_METRICS: &[Metric<Snapshot>] = &[
    ("ready", Gauge, "Whether requests can be routed.", |s| s.ready.into()),
    ("filters", Gauge, "Filter instances attached to the shim.", |s| s.filters as u64),
    ("waiting_requests", Gauge, "Requests that the filters hold.", |s| s.waiting),
    ("shared_data_retries", Counter, "Writes to shared data that were made again because another worker wrote first.", |s| s.shared_data_retries),
    ("spans_exported", Counter, "Spans that the collector took.", |s| s.spans.0),
    ("spans_dropped", Counter, "Spans that it did not, or for which there was no room.", |s| s.spans.1),
    ("long_poll_host_transmission_counter", Counter, "Snapshots sent to followers.", |s| s.transmissions),
];

type ClassMetric = (&'static str, &'static str, fn(&ClassSnapshot) -> u64);

#[rustfmt::skip]
const CLASS_METRICS: &[ClassMetric] = &[
    ("queue_pending_requests", "Requests that wait in the class.", |c| c.requests),
    ("queue_pending_isl_tokens", "Their prompt tokens.", |c| c.raw_tokens),
    ("queue_pending_cached_tokens", "The part that was cached on arrival.", |c| c.cached_tokens),
    ("queue_pending_uncached_tokens", "The part that was not.", |c| c.uncached_tokens),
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
        for &(name, kind, help, value) in PROXY_METRICS {
            let mut metric = encoder.encode_descriptor(name, help, None, kind)?;
            match kind {
                Counter => metric.encode_counter::<NoLabelSet, _, u64>(&value(self), None)?,
                _ => metric.encode_gauge(&value(self))?,
            }
        }
        let link_version = warmpath_core::model::messages::VERSION.to_string();
        let build = vec![
            ("version", env!("CARGO_PKG_VERSION")),
            ("link_version", &link_version),
        ];
        family(
            &mut encoder,
            ("build_info", Gauge, "The shim's release."),
            [(build, 1)].into_iter(),
        )?;
        let problems = Part::ALL.map(|part| {
            (
                vec![("part", part.name())],
                self.problems.contains_key(part.name()).into(),
            )
        });
        let help = "Whether something is wrong with that part; see /state.";
        family(
            &mut encoder,
            ("problems", Gauge, help),
            problems.into_iter(),
        )?;
        let mut refusals = BTreeMap::from(ALARMING_REFUSALS.map(|reason| (reason, 0)));
        refusals.extend(
            self.refusals
                .iter()
                .map(|(reason, count)| (&**reason, *count)),
        );
        let refusals = refusals
            .into_iter()
            .map(|(reason, count)| (vec![("reason", reason)], count));
        family(
            &mut encoder,
            (
                "refusals",
                Counter,
                "Requests that Warmpath answered itself.",
            ),
            refusals,
        )?;

        let replicas = self.pools.iter().flat_map(|pool| {
            pool.replicas.iter().map(|replica| {
                (
                    vec![("pool", &*pool.name), ("replica", &*replica.label)],
                    replica,
                )
            })
        });
        for &(name, kind, help, value) in REPLICA_METRICS {
            let series = replicas
                .clone()
                .map(|(labels, replica)| (labels, value(replica)));
            family(&mut encoder, (name, kind, help), series)?;
        }
        for &(name, kind, help, value) in EVENT_METRICS {
            let series = replicas
                .clone()
                .filter_map(|(labels, replica)| Some((labels, value(replica.events.as_ref()?))));
            family(&mut encoder, (name, kind, help), series)?;
        }
        encode_pools(self, &mut encoder)?;
        gates::encode(self, &mut encoder)?;
        encode_classes(self, &mut encoder)
    }
}

fn encode_pools(snapshot: &Snapshot, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let pools = snapshot
        .pools
        .iter()
        .map(|pool| (vec![("pool", &*pool.name)], pool));
    for &(name, kind, help, value) in POOL_METRICS {
        let series = pools
            .clone()
            .filter_map(|(labels, pool)| Some((labels, value(pool)?)));
        family(encoder, (name, kind, help), series)?;
    }

    let help = "Requests over the look-back window, here and at followers.";
    let mut averages = encoder.encode_descriptor("average_requests", help, None, Gauge)?;
    for (labels, pool) in pools.clone() {
        let load = pool.average_load;
        for (state, average) in [("queued", load.queued), ("running", load.running)] {
            let labels = [&*labels, &[("state", state)]].concat();
            averages.encode_family(&labels)?.encode_gauge(&average)?;
        }
    }

    for &(name, help, histogram) in POOL_HISTOGRAMS {
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
        for (labels, pool) in pools.clone() {
            histogram(pool).encode(family.encode_family(&labels)?)?;
        }
    }
    Ok(())
}

fn encode_classes(snapshot: &Snapshot, encoder: &mut DescriptorEncoder<'_>) -> fmt::Result {
    let classes = snapshot.pools.iter().flat_map(|pool| {
        pool.classes.iter().map(move |class| {
            let labels = vec![
                ("pool", &*pool.name),
                ("profile", class.profile.as_deref().unwrap_or_default()),
                ("policy_class", &*class.name),
            ];
            (labels, class)
        })
    });
    for &(name, help, value) in CLASS_METRICS {
        let series = classes
            .clone()
            .map(|(labels, class)| (labels, value(class)));
        family(encoder, (name, Gauge, help), series)?;
    }

    let help = "The active prefill above which the replica is busy for the class.";
    let thresholds = classes.clone().flat_map(|(labels, class)| {
        let thresholds = class.thresholds.iter();
        thresholds.map(move |(url, tokens)| ([&*labels, &[("replica", &**url)]].concat(), *tokens))
    });
    family(
        encoder,
        ("queue_busy_threshold_tokens", Gauge, help),
        thresholds,
    )?;

    let help = "Requests that met a limit of the class, or declined to wait in it.";
    let rejections = classes.clone().flat_map(|(labels, class)| {
        let totals = class.record.rejections.iter();
        totals.map(move |(code, total)| ([&*labels, &[("reason", &**code)]].concat(), *total))
    });
    family(encoder, ("queue_rejections", Counter, help), rejections)?;

    let help = "The time from a waiter's arrival to its grant.";
    let mut waits =
        encoder.encode_descriptor("queue_wait_seconds", help, None, MetricType::Histogram)?;
    for (labels, class) in classes {
        class.record.waits.encode(waits.encode_family(&labels)?)?;
    }
    Ok(())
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
            Counter => one.encode_counter::<NoLabelSet, _, u64>(&value, None)?,
            _ => one.encode_gauge(&value)?,
        }
    }
    Ok(())
}
