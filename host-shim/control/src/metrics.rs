//! The table of all metrics. `/metrics` and the manual's reference are both made from it.
//!
//! Labels hold only configured names and refusal codes, so clients cannot add series.

use std::collections::BTreeMap;

use warmpath_core::Time;
use warmpath_core::model::messages::{RequestOutcome, VERSION};

use self::Kind::{Counter, Gauge};
use self::Read::{OfClass, OfGate, OfPool, OfProxy, OfReplica, OfTarget, OfTenant};
use crate::aliases::Totals;
use crate::control::Control;
use crate::histogram::Histogram;
use crate::pool::Pool;
use crate::problems::PARTS;
use crate::replica::{Replica, State};
use crate::status::{self, ClassStatus, GateStatus, trial};
use crate::tenants;

/// Every metric's name starts with this and an underscore.
pub const PREFIX: &str = "warmpath";

/// These refusals are exported from zero, or `rate` would miss the first burst of each.
const ALARMING_REFUSALS: [&str; 7] = [
    "cache_full",
    "fleet_unknown",
    "no_replica",
    "queue_bytes_full",
    "queue_full",
    "queue_timeout",
    "replica_backpressure",
];

/// Every metric that the shim exports.
#[rustfmt::skip]
pub static METRICS: &[Metric] = &[
    metric("ready", Gauge, OfProxy(|c| c.is_ready().into()),
        "1 while the proxy can route requests, as /ready says."),
    metric("filters", Gauge, OfProxy(|c| c.filters().into()),
        "Filter instances that are connected to the shim."),
    metric("waiting_requests", Gauge, OfProxy(|c| c.link.waiting().into()),
        "Requests that the filters hold back."),
    metric("shared_data_retries", Counter, OfProxy(|c| c.shared_data_retries.into()),
        "Writes to Envoy's shared data that were repeated because another worker wrote first."),
    metric("spans_exported", Counter, OfProxy(|c| c.spans.exported.into()),
        "Trace spans that the collector accepted."),
    metric("spans_dropped", Counter, OfProxy(|c| c.spans.dropped.into()),
        "Trace spans that the collector did not accept, or that found a buffer full."),
    metric("long_poll_host_transmission_counter", Counter, OfProxy(|c| c.board.transmissions.into()),
        "Snapshots of targets or settings that this controller sent to its followers."),
    metric("build_info", Gauge, OfProxy(|_| by(env!("CARGO_PKG_VERSION"), by(VERSION, 1_u64))),
        "Always 1. The labels give the shim's release and the version of its link to the filters.").by(&["version", "link_version"]),
    metric("problems", Gauge, OfProxy(|c| each(PARTS.map(|part| (part, c.problems.0.contains_key(part))))),
        "1 while a part has a problem, which /state describes: link (a filter is rejected), config (the watched file is rejected), tracing (spans cannot be exported), secrets (a secret cannot be read), batch (batch jobs are held up) or aliases (a target does not exist, or a change is overridden).").by(&["part"]),
    metric("refusals", Counter, OfProxy(refusals),
        "Requests that Warmpath answered itself with an error. The reason is the error's code.").by(&["reason"]),
    metric("request_outcomes", Counter, OfProxy(|c| each(RequestOutcome::NAMES.into_iter().zip(c.outcomes.totals))),
        "Clients' requests that have ended, each counted once, without the health checks and lists that were answered. The outcome is answered, failed (by the engine), declined (by the engine, as with a 400), refused (by Warmpath) or cancelled.").by(&["outcome"]),
    metric("request_records_dropped", Counter, OfProxy(|c| c.requests.dropped.into()),
        "Requests that the outcomes, the tenants' figures and the stories lack, because they ended while the shim was away."),
    metric("tenant_quota_remaining", Gauge, OfProxy(remaining_quotas),
        "What the tenant has left of one of its limits, such as tokens_per_day, as of its last request.").by(&["tenant", "quota"]),

    metric("tenant_requests", Counter, OfTenant(|t| each(t.outcomes.clone())),
        "The tenant's requests that have ended. The outcome is answered, failed, declined, refused or cancelled.").by(&["outcome"]),
    metric("tenant_refusals", Counter, OfTenant(|t| each(t.refusals.clone())),
        "The tenant's requests that Warmpath refused. The reason is the error's code.").by(&["reason"]),
    metric("tenant_prompt_tokens", Counter, OfTenant(|t| t.prompt_tokens.into()),
        "Prompt tokens of the tenant's requests that had output: as the reply's usage has them, or else estimated."),
    metric("tenant_cached_tokens", Counter, OfTenant(|t| t.cached_tokens.into()),
        "The cached part of those tokens: as the reply's usage has it, or else predicted."),
    metric("tenant_output_tokens", Counter, OfTenant(|t| t.output_tokens.into()),
        "Tokens generated for the tenant: as the reply's usage has them, or else a stream's events."),
    metric("tenant_wait_seconds", Kind::Histogram, OfTenant(|t| Value::Histogram(t.waits.clone())),
        "Seconds that each of the tenant's requests waited in the proxy for its first replica."),
    metric("tenant_first_token_seconds", Kind::Histogram, OfTenant(|t| Value::Histogram(t.first_tokens.clone())),
        "Seconds from the arrival of each of the tenant's streamed requests to its first token."),

    metric("requests", Counter, OfReplica(|r, _| r.traffic().requests.into()),
        "Requests sent to the replica."),
    metric("prompt_tokens", Counter, OfReplica(|r, _| r.traffic().prompt_tokens.into()),
        "Estimated prompt tokens of the requests sent to the replica."),
    metric("predicted_cached_tokens", Counter, OfReplica(|r, _| r.traffic().cached_tokens.into()),
        "Prompt tokens that Warmpath predicted the replica had cached."),
    metric("pulled_tokens", Counter, OfReplica(|r, _| r.traffic().pulled_tokens.into()),
        "Prompt tokens that the replica was told to pull from its peers."),
    metric("engine_queried_tokens", Counter, OfReplica(|r, _| r.stats.cache_use.queried_tokens.into()),
        "Tokens that the engine looked up in its prefix cache, whoever sent them."),
    metric("engine_cached_tokens", Counter, OfReplica(|r, _| r.stats.cache_use.cached_tokens.into()),
        "Tokens that the engine found in its prefix cache, whoever sent them."),
    metric("reentries", Counter, OfReplica(|r, _| r.traffic().reentries.into()),
        "Requests that were retried because the replica refused the connection or the work, or failed them."),
    metric("continued_streams", Counter, OfReplica(|r, _| r.traffic().continued_streams.into()),
        "Streams that broke on the replica, or were moved off it, and went on to another."),
    metric("cut_streams", Counter, OfReplica(|r, _| r.traffic().cut_streams.into()),
        "Streams that broke on the replica and could not be continued, so that their clients got an error."),
    metric("replica_failures", Counter, OfReplica(|r, _| r.traffic().failures.into()),
        "Requests that the replica failed with a 5xx status or a reset."),
    metric("replica_ailing", Gauge, OfReplica(|_, state| (state == State::Ailing).into()),
        "1 while the replica is avoided because it fails requests or seems hung."),
    metric("replica_draining", Gauge, OfReplica(|_, state| matches!(state, State::Draining | State::Drained | State::Sleeping).into()),
        "1 while the replica is draining, drained or asleep."),
    metric("request_router_queue_len", Gauge, OfReplica(|r, _| (r.booked.requests + u64::from(r.outside.total().requests)).into()),
        "Requests on the replica, whether or not they came through this proxy."),
    metric("replica_restarts", Counter, OfReplica(|r, _| r.restarts.into()),
        "Restarts of the replica's engine that the shim noticed."),
    metric("replica_up", Gauge, OfReplica(|r, _| status::is_up(r).into()),
        "1 while the replica answers the shim's polls and is not frozen."),
    metric("replica_requests_in_flight", Gauge, OfReplica(|r, _| r.booked.requests.into()),
        "Requests on the replica that came through this proxy."),
    metric("replica_foreign_requests", Gauge, OfReplica(|r, _| r.outside.total().requests.into()),
        "Requests on the replica that did not come through this proxy."),
    metric("replica_prefill_tokens", Gauge, OfReplica(|r, _| r.booked.prefill_tokens.into()),
        "Uncached prompt tokens of the replica's streamed requests that await their first token."),
    metric("replica_active_prefill_tokens", Gauge, OfReplica(|r, _| r.booked.active_prefill_tokens.into()),
        "Uncached prompt tokens of the replica's requests that have no output yet, streamed or not. Busy thresholds are compared with this."),
    metric("replica_pinned_tokens", Gauge, OfReplica(|r, _| r.booked.pinned_tokens.into()),
        "Tokens of KV cache that this proxy's requests in flight hold on the replica."),
    metric("replica_indexed_tokens", Gauge, OfReplica(|r, _| r.booked.indexed_tokens.into()),
        "Tokens that Warmpath believes are in the replica's prefix cache."),
    metric("replica_cache_tokens", Gauge, OfReplica(|r, _| r.cache_tokens().into()),
        "The size of the replica's KV cache, in tokens."),
    metric("replica_prefill_tokens_per_second", Gauge, OfReplica(|r, _| (r.booked.prefill_rate.round() as u64).into()),
        "The replica's prefill speed, as learned from its first tokens."),
    metric("kv_events_exact", Gauge, OfReplica(|r, _| r.events.as_ref().map(|e| e.is_exact).into()),
        "1 while the prefix index follows the engine's cache events with none missing."),
    metric("kv_events_blocks", Gauge, OfReplica(|r, _| r.events.as_ref().map(|e| e.blocks).into()),
        "Blocks that the engine holds, according to its cache events."),
    metric("kv_events_stored_blocks", Counter, OfReplica(|r, _| r.events.as_ref().map(|e| e.totals.stored).into()),
        "Blocks that the engine's cache events reported as stored."),
    metric("kv_events_removed_blocks", Counter, OfReplica(|r, _| r.events.as_ref().map(|e| e.totals.removed).into()),
        "Blocks that the engine's cache events reported as removed."),
    metric("kv_events_skipped", Counter, OfReplica(|r, _| r.events.as_ref().map(|e| e.totals.skipped).into()),
        "Cache events and batches that were malformed, oversized or of an unknown kind."),
    metric("kv_events_duplicates", Counter, OfReplica(|r, _| r.events.as_ref().map(|e| e.totals.duplicates).into()),
        "Batches of cache events that arrived twice."),
    metric("kv_events_replayed", Counter, OfReplica(|r, _| r.events.as_ref().map(|e| e.totals.replayed).into()),
        "Batches of cache events that were missed and then replayed."),
    metric("kv_events_resets", Counter, OfReplica(|r, _| r.events.as_ref().map(|e| e.totals.resets).into()),
        "Times that the mirror of the engine's cache was cleared, after a restart or a gap that could not be replayed."),

    metric("pool_available", Gauge, OfPool(|p, _| p.deployment.is_available().into()),
        "0 while the pool's source says that the pool is unavailable."),
    metric("discovery_problems", Gauge, OfPool(|p, _| p.deployment.problems().len().into()),
        "Current problems with the pool's source or its last update, which /state describes."),
    metric("discovery_errors", Counter, OfPool(|p, _| p.deployment.errors.into()),
        "Failures of the pool's source, and malformed updates from it."),
    metric("recommended_replicas", Gauge, OfPool(|p, _| p.autoscaler.recommended.into()),
        "The number of replicas that the load calls for. Exported only with autoscaling."),
    metric("average_requests", Gauge, OfPool(|p, _| average_requests(p)),
        "Requests that are queued or running, averaged over the look-back window and summed over this proxy and its followers.").by(&["state"]),
    metric("parked_requests", Gauge, OfPool(|p, _| p.scheduler.parked().into()),
        "Long prompts that wait until a replica's cache has room for them."),
    metric("dedicated_replicas", Gauge, OfPool(|p, _| p.scheduler.spare().dedicated().count().into()),
        "Replicas that are set aside for batch work, and that interactive requests avoid."),
    metric("evictions", Counter, OfPool(|p, _| p.scheduler.spare().evictions.into()),
        "Running batch requests that were told to make room for interactive work."),
    metric("conversation_ttl_seconds", Gauge, OfPool(|p, _| p.scheduler.conversations().ttl().map_or(0.0, |ttl| ttl.as_secs_f64()).into()),
        "How long an idle conversation keeps its room in a cache, as learned from the pauses between turns."),
    metric("working_set_replicas", Gauge, OfPool(|p, _| p.autoscaler.working_set.into()),
        "How many replicas' caches the conversations that are running, expected back or parked would fill."),
    metric("observe_only", Gauge, OfPool(|p, _| p.config.observe_only.into()),
        "1 while the pool only observes, and leaves load balancing to Envoy."),
    metric("trial_requests", Counter, OfPool(|p, _| trial(p).map(|trial| trial.requests).into()),
        "Requests for which Warmpath chose a replica in observe-only mode, and left the routing to Envoy."),
    metric("trial_agreements", Counter, OfPool(|p, _| trial(p).map(|trial| trial.agreements).into()),
        "Requests in observe-only mode that Envoy sent to the replica that Warmpath chose."),
    metric("trial_forgone_cached_tokens", Counter, OfPool(|p, _| trial(p).map(|trial| trial.forgone_cached_tokens).into()),
        "Cached tokens that Warmpath's choices would have added in observe-only mode, judged on the caches as Envoy left them."),
    metric("peers", Gauge, OfPool(|p, _| p.config.peers.as_ref().map(|_| p.peers.count()).into()),
        "Other proxies that share the pool's replicas."),
    metric("peers_connected", Gauge, OfPool(|p, _| p.config.peers.as_ref().map(|_| p.peers.is_connected).into()),
        "1 while the Redis server through which the proxies talk answers."),
    metric("peer_placements", Counter, OfPool(|p, _| p.config.peers.as_ref().map(|_| p.peers.placements).into()),
        "Requests that other proxies routed and told this proxy about."),
    metric("num_router_requests", Counter, OfPool(|p, _| p.journal.routing_times.count.into()),
        "Requests that got a replica."),
    metric("deployment_queued_queries", Gauge, OfPool(|p, _| p.scheduler.queued().into()),
        "Requests that wait in the pool's queues."),
    metric("num_ongoing_requests_at_replicas", Gauge, OfPool(|p, _| p.replicas().map(|r| r.booked.requests).sum::<u64>().into()),
        "This proxy's requests in flight and reservations, on all of the pool's replicas."),
    metric("reserved_slots_active", Gauge, OfPool(|p, _| p.reservations().into()),
        "Reservations that are open."),
    metric("num_scheduling_tasks", Gauge, OfPool(|p, _| p.scheduler().open_grants().into()),
        "Waiting requests that the scheduler has let start, and whose filter has yet to confirm that."),
    metric("num_scheduling_tasks_in_backoff", Gauge, OfPool(|p, now| p.replicas().filter(|r| r.is_backed_off(now)).count().into()),
        "Replicas that get no requests for the moment because they refused work."),
    metric("request_router_fulfillment_time_ms", Kind::Histogram, OfPool(|p, _| Value::Histogram(p.journal.routing_times.clone())),
        "Milliseconds from a request's arrival until it got its first replica."),
    metric("first_token_seconds", Kind::Histogram, OfPool(|p, _| Value::Histogram(p.journal.first_tokens.clone())),
        "Seconds from a streamed request's arrival to its first token."),
    metric("unstreamed_reply_seconds", Kind::Histogram, OfPool(|p, _| Value::Histogram(p.journal.whole_replies.clone())),
        "Seconds from an unstreamed request's arrival to the end of its answer."),
    metric("serving_replicas", Gauge, OfPool(|p, now| crate::alarms::serving(p, now).0.into()),
        "Replicas that take requests, and do not fail them all."),
    metric("predicted_first_token_seconds", Kind::Histogram, OfPool(|p, _| Value::Histogram(p.journal.predictions.clone())),
        "Seconds from a streamed request's arrival to its first token, as predicted when the request was sent."),

    metric("queue_pending_requests", Gauge, OfClass(|_, c| c.usage.requests.into()),
        "Requests that wait in the class."),
    metric("queue_pending_isl_tokens", Gauge, OfClass(|_, c| c.usage.raw.into()),
        "Prompt tokens of the requests that wait in the class."),
    metric("queue_pending_cached_tokens", Gauge, OfClass(|_, c| c.usage.cached.into()),
        "Prompt tokens of the class's waiting requests that some replica had cached when they arrived."),
    metric("queue_pending_uncached_tokens", Gauge, OfClass(|_, c| c.usage.uncached.into()),
        "Prompt tokens of the class's waiting requests that no replica had cached when they arrived."),
    metric("queue_busy_threshold_tokens", Gauge, OfClass(busy_thresholds),
        "The active prefill tokens above which the replica is too busy for the class.").by(&["replica"]),
    metric("queue_rejections", Counter, OfClass(|p, c| each(p.scheduler.stats(c.id).rejections)),
        "Requests that met one of the class's queue limits, or declined to wait. The reason is the error's code.").by(&["reason"]),
    metric("queue_wait_seconds", Kind::Histogram, OfClass(|p, c| Value::Histogram(p.scheduler.stats(c.id).waits)),
        "Seconds from a waiting request's arrival until the scheduler let it start."),

    metric("dispatch_budget", Gauge, OfGate(|g| g.spent_by.map_or(g.budget, |_| 1.0).into()),
        "The share of the pool that the gate admits, from 0 to 1. A quota closes the pool to no one else, and has 1."),
    metric("gate_spent_quotas", Gauge, OfGate(|g| g.spent_by.into()),
        "How many tenants have spent the gate's quota."),
    metric("gate_room", Gauge, OfGate(|g| g.room.map(|room| room as f64).into()),
        "How many more requests the gate admits now."),
    metric("gate_metric_value", Gauge, OfGate(|g| by(g.inference_pool.unwrap_or_default(), g.value)),
        "The gate's last good reading of spare capacity.").by(&["inference_pool"]),
    metric("gate_metric_threshold", Gauge, OfGate(|g| by(g.inference_pool.unwrap_or_default(), g.threshold)),
        "The reading of spare capacity at which the gate closes.").by(&["inference_pool"]),
    metric("gate_metric_source_available", Gauge, OfGate(|g| by(g.inference_pool.unwrap_or_default(), g.source_available.map(f64::from))),
        "0 while the gate cannot read its source and uses its fallback. /state gives the cause.").by(&["inference_pool"]),
    metric("gate_decisions", Counter, OfGate(|g| each(g.decisions.clone())),
        "Requests that the gate held or refused, each counted once. The reason is gate_closed, quota_exhausted, dropped or error.").by(&["reason"]),

    metric("alias_requests", Counter, OfTarget(|t| each(t.outcomes.clone())),
        "Requests for the alias that ended at the target. The outcome is answered, failed (by the engine), declined (by the engine, as with a 400), refused (by Warmpath) or cancelled.").by(&["outcome"]),
    metric("alias_fallbacks", Counter, OfTarget(|t| each(t.fallbacks.clone())),
        "Requests that left the target for another. The reason is no_replica, wait or too_long.").by(&["reason"]),
    metric("alias_first_token_seconds", Kind::Histogram, OfTarget(|t| Value::Histogram(t.first_tokens.clone())),
        "Seconds from a streamed request's arrival to its first token from the target."),
    metric("alias_request_seconds", Kind::Histogram, OfTarget(|t| Value::Histogram(t.durations.clone())),
        "Seconds from the arrival to the end of each request that the target answered."),
    metric("alias_prompt_tokens", Counter, OfTarget(|t| t.prompt_tokens.into()),
        "Estimated prompt tokens of the requests that the target answered."),
    metric("alias_predicted_cached_tokens", Counter, OfTarget(|t| t.cached_tokens.into()),
        "Prompt tokens of the target's answered requests that Warmpath predicted to be cached."),
    metric("alias_output_tokens", Counter, OfTarget(|t| t.output_tokens.into()),
        "About how many tokens the target generated: a stream's events, or else the reply's usage."),
];

/// One family of series.
#[derive(Debug)]
pub struct Metric {
    /// Without the [`PREFIX`], and without a counter's `_total`.
    pub name: &'static str,
    /// Its type.
    pub kind: Kind,
    /// What it measures, in sentences that stand alone.
    pub help: &'static str,
    read: Read,
    /// The labels beyond those of its scope.
    own_labels: &'static [&'static str],
}

/// A metric's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "these are Prometheus's names")]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

impl Kind {
    /// As Prometheus spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Counter => "counter",
            Self::Gauge => "gauge",
            Self::Histogram => "histogram",
        }
    }
}

#[derive(Debug)]
#[expect(clippy::enum_variant_names, reason = "the table reads better so")]
enum Read {
    OfProxy(fn(&Control) -> Value),
    OfPool(fn(&Pool, Time) -> Value),
    OfReplica(fn(&Replica, State) -> Value),
    OfClass(fn(&Pool, &ClassStatus<'_>) -> Value),
    OfGate(fn(&GateStatus<'_>) -> Value),
    OfTarget(fn(&Totals) -> Value),
    OfTenant(fn(&tenants::Totals) -> Value),
}

/// A metric's current series, as a tree with one level for each label.
#[derive(Debug)]
pub enum Value {
    /// A whole number.
    Count(u64),
    /// Any other number.
    Number(f64),
    /// A histogram.
    Histogram(Histogram),
    /// The series under each value of the next label.
    ByLabel(Vec<(String, Value)>),
}

const fn metric(name: &'static str, kind: Kind, read: Read, help: &'static str) -> Metric {
    Metric {
        name,
        kind,
        help,
        read,
        own_labels: &[],
    }
}

impl Metric {
    const fn by(self, own_labels: &'static [&'static str]) -> Self {
        Self { own_labels, ..self }
    }

    /// The name of its series.
    pub fn full_name(&self) -> String {
        let suffix = if self.kind == Counter { "_total" } else { "" };
        format!("{PREFIX}_{}{suffix}", self.name)
    }

    /// What it describes: `proxy`, `pool`, `replica`, `class`, `gate`, `tenant` or `target of an alias`.
    pub fn scope(&self) -> &'static str {
        self.scope_and_labels().0
    }

    /// The names of its labels, in the order of the levels of its [`Value`].
    pub fn labels(&self) -> Vec<&'static str> {
        [self.scope_and_labels().1, self.own_labels].concat()
    }

    fn scope_and_labels(&self) -> (&'static str, &'static [&'static str]) {
        match self.read {
            OfProxy(_) => ("proxy", &[]),
            OfPool(_) => ("pool", &["pool"]),
            OfReplica(_) => ("replica", &["pool", "replica"]),
            OfClass(_) => ("class", &["pool", "profile", "policy_class"]),
            OfGate(_) => ("gate", &["pool", "profile", "policy_class", "gate"]),
            OfTenant(_) => ("tenant", &["tenant"]),
            OfTarget(_) => ("target of an alias", &["alias", "target"]),
        }
    }
}

/// The current value of each of [`METRICS`], in order.
pub fn collect(control: &Control, now: Time) -> Vec<Value> {
    let pools = Vec::from_iter(control.pools().map(|pool| {
        let row = |replica: &Replica| (replica.label(), replica.state(pool.config.warm_up, now));
        let replicas = Vec::from_iter(pool.replicas().map(|replica| (replica, row(replica))));
        (
            pool,
            replicas,
            Vec::from_iter(status::gates(pool, &control.quotas)),
        )
    }));
    let values = METRICS.iter().map(|metric| {
        let of_pools = |read: &dyn Fn(&PoolRows<'_>) -> Value| {
            each(pools.iter().map(|rows| (&rows.0.config.name, read(rows))))
        };
        match metric.read {
            OfProxy(read) => read(control),
            OfTenant(read) => each(control.tenants.0.iter().map(|(name, it)| (name, read(it)))),
            OfTarget(read) => of_targets(control, read),
            OfPool(read) => of_pools(&|(pool, ..)| read(pool, now)),
            OfReplica(read) => of_pools(&|(_, replicas, _)| {
                let replicas = replicas.iter();
                each(replicas.map(|(replica, (label, state))| (label, read(replica, *state))))
            }),
            OfClass(read) => of_pools(&|(pool, ..)| {
                each(status::classes(pool).map(|class| {
                    let value = by(class.name, read(pool, &class));
                    (class.profile.unwrap_or_default(), value)
                }))
            }),
            OfGate(read) => of_pools(&|(.., gates)| {
                each(gates.iter().map(|gate| {
                    let class = gate.policy_class.unwrap_or_default();
                    let value = by(class, by(gate.name, read(gate)));
                    (gate.profile.unwrap_or_default(), value)
                }))
            }),
        }
    });
    values.collect()
}

/// A pool, its replicas with their labels and states, and its gates.
type PoolRows<'a> = (
    &'a Pool,
    Vec<(&'a Replica, (String, State))>,
    Vec<GateStatus<'a>>,
);

fn remaining_quotas(control: &Control) -> Value {
    let quotas = status::tenant_quotas(control).into_iter();
    each(quotas.map(|(quota, it)| (it.tenant, by(quota, it.remaining))))
}

fn each(series: impl IntoIterator<Item = (impl ToString, impl Into<Value>)>) -> Value {
    let series = series.into_iter();
    Value::ByLabel(
        series
            .map(|(label, value)| (label.to_string(), value.into()))
            .collect(),
    )
}

fn by(label: impl ToString, value: impl Into<Value>) -> Value {
    each([(label, value)])
}

fn of_targets(control: &Control, read: fn(&Totals) -> Value) -> Value {
    let targets = control.aliases.totals.iter();
    each(targets.map(|(id, totals)| (&id.alias, by(&id.target, read(totals)))))
}

fn refusals(control: &Control) -> Value {
    let mut totals = BTreeMap::from(ALARMING_REFUSALS.map(|code| (code, 0)));
    totals.extend(
        control
            .refusals
            .iter()
            .map(|(code, total)| (&**code, *total)),
    );
    each(totals)
}

fn average_requests(pool: &Pool) -> Value {
    let load = pool.autoscaler.load.averages();
    each([("queued", load.queued), ("running", load.running)])
}

fn busy_thresholds(pool: &Pool, class: &ClassStatus<'_>) -> Value {
    each(pool.replicas().filter_map(|replica| {
        let batch_tokens = replica.config.max_num_batched_tokens.map(Into::into);
        let threshold = class.rules.threshold(batch_tokens)?;
        Some((replica.label(), threshold))
    }))
}

macro_rules! value_from {
    ($variant:ident as $target:ty: $($source:ty),+) => {$(
        impl From<$source> for Value {
            fn from(number: $source) -> Self {
                Self::$variant(number as $target)
            }
        }
    )+};
}

value_from!(Count as u64: bool, u32, u64, usize);
value_from!(Number as f64: f64);

/// `None` is no series at all.
impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::ByLabel(Vec::new()), Into::into)
    }
}
