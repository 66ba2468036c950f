//! The state as `/state` shows it.

use std::collections::BTreeMap;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use warmpath_core::Time;
use warmpath_core::config::classes::Class;
use warmpath_core::config::gate::{Check, Limit};
use warmpath_core::config::{Admission, Discovery};
use warmpath_core::model::ClassId;
use warmpath_core::model::messages::{Engine, Explanation, GateReason, TierCosts, Trial};

use crate::alarms;
use crate::control::Control;
use crate::decision::Decision;
use crate::guesses;
use crate::pool::Pool;
use crate::queue::Usage;
use crate::quotas::{Quotas, Standing};
use crate::replica::Replica;

/// The body of `/state`.
pub fn state(control: &Control, now: Time) -> impl Serialize {
    View(control, now)
}

/// A filter's explanation with the replicas' names, and the gates that are shut for the request's class.
pub fn explain(pool: &Pool, explanation: Explanation) -> (Decision, Vec<&str>) {
    let decision = Decision::new(explanation, &pool.config.name, &pool.replicas);
    let Admission { classes, gates, .. } = &pool.config.admission;
    let is_shut = |check: &&Check| {
        let class = check.class.and_then(|id| classes.class(id));
        pool.scheduler().room(check) == Some(0)
            && class.is_none_or(|class| class.name == decision.policy_class)
    };
    let shut = gates.checks().iter().filter(is_shut);
    let shut = shut.map(|check| &*check.name).collect();
    (decision, shut)
}

/// A part of the state at one moment.
struct View<T>(T, Time);

impl Serialize for View<&Control> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (&Self(control, now), mut map) = (self, serializer.serialize_map(None)?);
        map.serialize_entry("ready", &control.is_ready())?;
        let alarms = alarms::all(control, now);
        map.serialize_entry("health", alarms::health(&alarms))?;
        map.serialize_entry("alarms", &alarms)?;
        map.serialize_entry("filters", &control.filters())?;
        map.serialize_entry("waiting", &control.link.waiting())?;
        map.serialize_entry(
            "pools",
            &Vec::from_iter(control.pools().map(|pool| View((control, pool), now))),
        )?;
        if let Some(aliases) = Some(control.aliases.status()).filter(|all| !all.is_empty()) {
            map.serialize_entry("aliases", &aliases)?;
        }
        if control.config().is_some_and(|it| it.tenants.is_some()) {
            map.serialize_entry("tenants", &tenants(control))?;
        }
        if !control.batch_jobs.is_empty() {
            map.serialize_entry("batch_jobs", &control.batch_jobs)?;
        }
        if !control.problems.0.is_empty() {
            map.serialize_entry("problems", &control.problems.0)?;
        }
        map.end()
    }
}

impl Serialize for View<(&Control, &Pool)> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (&Self((control, pool), now), mut map) = (self, serializer.serialize_map(None)?);
        let Pool {
            config,
            deployment,
            peers,
            ..
        } = pool;
        map.serialize_entry("name", &config.name)?;
        map.serialize_entry("policy", config.policy.name())?;
        map.serialize_entry("is_available", &deployment.is_available())?;
        map.serialize_entry("serving", &alarms::serving(pool, now).0)?;
        map.serialize_entry("observe_only", &config.observe_only)?;
        if let Some(trial) = trial(pool) {
            let trial = json!({
                "requests": trial.requests,
                "agreements": trial.agreements,
                "forgone_cached_tokens": trial.forgone_cached_tokens,
            });
            map.serialize_entry("trial", &trial)?;
        }
        if config.peers.is_some() {
            let peers = json!({
                "is_connected": peers.is_connected,
                "count": peers.count(),
                "placements": peers.placements,
                "problem": peers.problem,
            });
            map.serialize_entry("peers", &peers)?;
        }
        map.serialize_entry("discovery", &config.discovery.as_ref().map(Discovery::kind))?;
        let problems = [deployment.problems(), guesses::of_pool(pool)].concat();
        map.serialize_entry("problems", &problems)?;
        map.serialize_entry("live_settings", &deployment.settings())?;
        map.serialize_entry("reservations", &pool.reservations())?;
        let ttl = pool.scheduler.conversations().ttl();
        let conversations = json!({
            "parked": pool.scheduler.parked(),
            "ttl_seconds": ttl.map(|ttl| ttl.as_secs_f64()),
            "working_set_replicas": pool.autoscaler.working_set,
        });
        map.serialize_entry("conversations", &conversations)?;
        let spare = pool.scheduler.spare();
        if spare.was_used {
            let running = pool.replicas().filter_map(|it| spare.load(it.id.slot));
            let batch_work = json!({
                "running": running.map(|load| load.requests).sum::<u32>(),
                "dedicated_replicas": spare.dedicated().count(),
                "evictions": spare.evictions,
            });
            map.serialize_entry("batch_work", &batch_work)?;
        }
        map.serialize_entry("average_load", &pool.autoscaler.load.averages())?;
        map.serialize_entry("recommended_replicas", &pool.autoscaler.recommended)?;
        map.serialize_entry("models", &Vec::from_iter(pool.models.names()))?;
        map.serialize_entry("bytes_per_token", &pool.readings.token_ratios.learned)?;
        let replicas = pool.replicas().map(|replica| View((pool, replica), now));
        map.serialize_entry("replicas", &Vec::from_iter(replicas))?;
        map.serialize_entry("classes", &Vec::from_iter(classes(pool)))?;
        map.serialize_entry("gates", &Vec::from_iter(gates(pool, &control.quotas)))?;
        map.end()
    }
}

impl Serialize for View<(&Pool, &Replica)> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (&Self((pool, replica), now), mut map) = (self, serializer.serialize_map(None)?);
        let Replica { config, booked, .. } = replica;
        map.serialize_entry("id", &config.name())?;
        map.serialize_entry("url", &config.url)?;
        if let Some(rank) = &replica.rank {
            map.serialize_entry("rank", rank)?;
        }
        if let Some(events) = &replica.events {
            map.serialize_entry("events", events)?;
        }
        map.serialize_entry("address", &replica.address)?;
        map.serialize_entry("engine", &engine_name(replica.engine))?;
        let state = replica.state(pool.config.warm_up, now);
        map.serialize_entry("state", &state)?;
        let problem = replica.problem(state, now);
        let texts = [
            ("node", &config.node),
            ("zone", &config.zone),
            ("role", &config.role),
            ("problem", &problem),
        ];
        for (key, text) in texts.iter().filter(|(_, text)| text.is_some()) {
            map.serialize_entry(key, text)?;
        }
        if let Some(adapters) = Some(replica.adapter_names()).filter(|names| !names.is_empty()) {
            map.serialize_entry("adapters", &adapters)?;
        }
        if replica.removed_at.is_some() {
            map.serialize_entry("is_removed", &true)?;
        }
        map.serialize_entry("reachable", &is_up(replica))?;
        map.serialize_entry("models", &replica.models())?;
        map.serialize_entry("cache_tokens", &replica.cache_tokens())?;
        if let Some(tokens) = replica.host_cache_tokens() {
            map.serialize_entry("host_cache_tokens", &tokens)?;
        }
        if let Some(TierCosts { host, disk, peer }) = replica.tier_costs() {
            let costs = json!({"host": host, "disk": disk, "peer": peer});
            map.serialize_entry("tier_costs", &costs)?;
        }
        map.serialize_entry("indexed_tokens", &booked.indexed_tokens)?;
        if let Some(held) = pool.scheduler.conversations().occupancy(replica.id.slot) {
            map.serialize_entry("conversations", &held)?;
        }
        map.serialize_entry("prefill_tokens_per_second", &booked.prefill_rate.round())?;
        map.serialize_entry("guesses", &guesses::of_replica(replica))?;
        map.serialize_entry("stage", &replica.stage())?;
        let load = BTreeMap::from([
            ("requests", booked.requests),
            ("prefill_tokens", booked.prefill_tokens),
            ("active_prefill_tokens", booked.active_prefill_tokens),
            ("pinned_tokens", booked.pinned_tokens),
            ("foreign_requests", replica.outside.total().requests.into()),
        ]);
        map.serialize_entry("load", &load)?;
        map.end()
    }
}

fn tenants(control: &Control) -> Vec<Value> {
    let mut open = BTreeMap::<_, [u64; 2]>::new();
    for record in control.requests.open() {
        open.entry(record.tenant()).or_default()[usize::from(record.waits_for.is_some())] += 1;
    }
    let mut quotas = BTreeMap::<_, Vec<Value>>::new();
    for (quota, standing) in tenant_quotas(control) {
        quotas.entry(standing.tenant).or_default().push(json!({
            "name": quota,
            "limit": standing.limit,
            "remaining": standing.remaining,
            "is_spent": standing.is_spent,
        }));
    }
    let tenants = control.config().and_then(|config| config.tenants.as_ref());
    let tenants = tenants.into_iter().flat_map(|tenants| tenants.iter());
    let entries = tenants
        .zip(control.tenants.0.values())
        .map(|(tenant, totals)| {
            let [running, waiting] = open.get(&*tenant.name).copied().unwrap_or_default();
            json!({
                "name": tenant.name,
                "priority": tenant.priority.unwrap_or(0),
                "share": tenant.share,
                "running": running,
                "waiting": waiting,
                "requests": totals.outcomes,
                "refusals": totals.refusals,
                "prompt_tokens": totals.prompt_tokens,
                "cached_tokens": totals.cached_tokens,
                "output_tokens": totals.output_tokens,
                "wait_seconds": totals.waits.mean(),
                "first_token_seconds": totals.first_tokens.mean(),
                "quotas": quotas.remove(&*tenant.name).unwrap_or_default(),
            })
        });
    entries.collect()
}

/// Each limit in `tenants` by its name, with how its tenant stands.
pub(crate) fn tenant_quotas(control: &Control) -> Vec<(&str, Standing<'_>)> {
    // Every pool has the same limits, and they share their accounts.
    let pool = control.config().and_then(|config| config.pools.first());
    let checks = pool
        .into_iter()
        .flat_map(|pool| pool.admission.gates.checks());
    let mut all = Vec::new();
    for check in checks {
        let Some(limits) = check.quota().and_then(|it| it.tenant_limits.as_ref()) else {
            continue;
        };
        let used = control
            .quotas
            .balances
            .of("", check.id, control.quotas.now());
        let used = BTreeMap::from_iter(used.map(|standing| (standing.tenant, standing)));
        all.extend(limits.iter().map(|(tenant, &limit)| {
            let unused = Standing {
                tenant,
                remaining: limit,
                limit,
                is_spent: false,
            };
            let known = used.get(&**tenant).filter(|it| it.limit == limit);
            (&*check.name, known.copied().unwrap_or(unused))
        }));
    }
    all
}

fn engine_name(engine: Engine) -> Option<&'static str> {
    match engine {
        Engine::Unknown => None,
        Engine::Vllm => Some("vllm"),
        Engine::Sglang => Some("sglang"),
        Engine::LlamaCpp => Some("llama.cpp"),
        Engine::Ollama => Some("ollama"),
        Engine::TensorRtLlm => Some("tensorrt-llm"),
    }
}

pub(crate) fn is_up(replica: &Replica) -> bool {
    replica.is_reachable() && !replica.health.hangs.is_frozen()
}

/// What was seen while the pool only observed, if it has.
pub(crate) fn trial(pool: &Pool) -> Option<Trial> {
    Some(pool.journal.trial).filter(|trial| pool.config.observe_only || *trial != Trial::default())
}

/// What waits in one policy class.
#[derive(Serialize)]
pub(crate) struct ClassStatus<'a> {
    pub name: &'a str,
    /// The model whose profile the class belongs to.
    pub profile: Option<&'a str>,
    #[serde(flatten)]
    pub usage: Usage,
    #[serde(skip)]
    pub id: ClassId,
    #[serde(skip)]
    pub rules: &'a Class,
}

pub(crate) fn classes(pool: &Pool) -> impl Iterator<Item = ClassStatus<'_>> {
    let profiles = pool.config.admission.classes.profiles().iter().zip(0..);
    profiles.flat_map(move |(model, profile)| {
        let is_shown =
            |(rules, _): &(&Class, _)| !rules.is_added || pool.scheduler.spare().was_used;
        model
            .classes
            .iter()
            .zip(0..)
            .filter(is_shown)
            .map(move |(rules, class)| {
                let id = ClassId { profile, class };
                let (name, profile, usage) = (
                    &rules.name,
                    model.model.as_deref(),
                    pool.scheduler.usage(id),
                );
                ClassStatus {
                    name,
                    profile,
                    usage,
                    id,
                    rules,
                }
            })
    })
}

#[derive(Serialize)]
pub(crate) struct GateStatus<'a> {
    pub name: &'a str,
    gate_type: &'static str,
    /// The class that the gate guards, if not the whole pool.
    pub policy_class: Option<&'a str>,
    pub profile: Option<&'a str>,
    queries: Vec<String>,
    closes_at: String,
    in_an_outage: String,
    /// For a quota, that of the tenant with the least left.
    pub budget: f64,
    /// For a quota, how many tenants have spent it.
    pub spent_by: Option<usize>,
    /// How many more requests the gate admits now.
    pub room: Option<u64>,
    /// The last good reading of spare capacity.
    pub value: Option<f64>,
    pub threshold: Option<f64>,
    pub source_available: Option<bool>,
    problem: Option<&'a String>,
    /// The requests that the gate has stopped, by reason.
    pub decisions: BTreeMap<&'static str, u64>,
    #[serde(skip)]
    pub inference_pool: Option<&'a str>,
}

pub(crate) fn gates<'a>(
    pool: &'a Pool,
    quotas: &'a Quotas,
) -> impl Iterator<Item = GateStatus<'a>> {
    let checks = pool.config.admission.gates.checks().iter();
    checks.map(|check| gate(pool, check, quotas))
}

fn gate<'a>(pool: &'a Pool, check: &'a Check, quotas: &Quotas) -> GateStatus<'a> {
    let standings = || {
        quotas
            .balances
            .of(&pool.config.name, check.id, quotas.now())
    };
    let classes = &pool.config.admission.classes;
    let (source, meter) = (pool.gates.sources.get(&check.id), check.meter());
    let reading = source.map(|source| source.reading.as_ref());
    let room = pool.scheduler().room(check);
    let count = |reason| {
        pool.gates
            .decisions
            .get(&(check.id, reason))
            .copied()
            .unwrap_or(0)
    };
    let profile = check
        .class
        .and_then(|id| classes.profiles().get(usize::from(id.profile)));
    GateStatus {
        name: &check.name,
        gate_type: check.kind,
        policy_class: check.class.and_then(|id| Some(&*classes.class(id)?.name)),
        profile: profile.and_then(|profile| profile.model.as_deref()),
        queries: check.queries(),
        closes_at: check.closes_at(),
        in_an_outage: check.in_an_outage(),
        budget: match &check.limit {
            Limit::Meter(meter) => meter.budget(reading.and_then(Result::ok).copied()),
            Limit::Concurrency(limit) => room.unwrap_or(0) as f64 / *limit as f64,
            Limit::Quota(quota) if quota.leased_rate.is_some() => {
                reading.and_then(Result::ok).copied().unwrap_or(0.0)
            }
            Limit::Quota(_) => standings().map(Standing::budget).fold(1.0, f64::min),
        },
        spent_by: (check.quota().filter(|quota| quota.leased_rate.is_none()))
            .map(|_| standings().filter(|it| it.is_spent).count()),
        room,
        value: meter.and(source).and_then(|source| source.value),
        threshold: meter.map(|meter| meter.threshold),
        source_available: reading
            .map(|reading| reading.is_ok())
            .or(meter.map(|_| false)),
        problem: reading.and_then(Result::err),
        decisions: BTreeMap::from([
            ("gate_closed", count(GateReason::GateClosed)),
            (
                "quota_exhausted",
                count(GateReason::QuotaExhausted) + count(GateReason::TooLarge),
            ),
            ("dropped", count(GateReason::Dropped)),
            ("error", count(GateReason::Error)),
        ]),
        inference_pool: meter.and_then(|meter| meter.inference_pool.as_deref()),
    }
}
