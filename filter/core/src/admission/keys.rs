//! Checks a client's API key where no engine would: when Warmpath lists the models itself, and on
//! the routes that vLLM leaves open.
//!
//! Without `tenants`, only the engines know their keys. So the driver asks some for their models
//! with the client's key.

use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use serde_json::{Map, Value};
use xxhash_rust::xxh64::xxh64;

use super::pools::{PoolId, Pools};
use crate::inspect::route::Kind;
use crate::model::messages::{Engine, Member, ModelCard};
use crate::model::{Refusal, Request, Slot, Time};
use crate::placement::balancer::Balancer;

/// The most replicas of one pool that are asked for one list.
const MAX_PROBES: usize = 8;
/// How long a key that an engine took is good for routes on which vLLM checks none.
const ACCEPTED_FOR: Duration = Duration::from_secs(10);
const MAX_ACCEPTED: usize = 4096;

/// The calls that tell whether engines take one request's key.
#[derive(Debug)]
pub struct KeyCheck {
    /// Each is to get `GET /v1/models` with the client's key.
    pub probes: Vec<Probe>,
    /// Stands for the key, the pool and the model, if the request is to go to an engine.
    accepted_as: Option<u64>,
}

/// One call of a [`KeyCheck`].
#[derive(Debug)]
pub struct Probe {
    /// The replica's `ip:port`.
    pub address: String,
    /// Its `Host` header.
    pub host: String,
    /// Its answer, once that has come. 0 if the call failed.
    pub status: Option<u16>,
    pool: PoolId,
    slot: Slot,
}

/// What becomes of a request whose key was checked.
#[derive(Debug, PartialEq, Eq)]
pub enum KeyVerdict {
    /// It is routed.
    Route,
    /// This JSON answers it.
    Answer(String),
    /// It is refused.
    Refuse(Refusal),
}

/// Plans the checks of keys and judges their answers.
#[derive(Default)]
pub struct KeyChecker {
    /// When an engine last took each [key](KeyCheck::accepted_as).
    accepted: HashMap<u64, Time>,
}

impl Probe {
    fn of(pool: PoolId, member: &Member) -> Self {
        Self {
            address: member.address.clone(),
            host: match member.host.is_empty() {
                true => member.address.clone(),
                false => member.host.clone(),
            },
            status: None,
            pool,
            slot: member.id().slot,
        }
    }

    fn accepts(&self) -> bool {
        matches!(self.status, Some(200..300))
    }

    fn refuses(&self) -> bool {
        matches!(self.status, Some(401 | 403))
    }

    /// A server that lists no models has nothing against the key either.
    fn has_no_objection(&self) -> bool {
        self.accepts() || matches!(self.status, Some(404 | 405 | 501))
    }
}

impl KeyChecker {
    /// The check that a request on a route of this `kind` must pass, unless its engine will check
    /// the key itself. `key` gives all of the client's credentials.
    pub fn check(
        &self,
        pools: &Pools,
        request: &Request,
        kind: Kind,
        key: impl FnOnce() -> Vec<u8>,
        now: Time,
    ) -> Option<KeyCheck> {
        match kind {
            _ if !request.tried.is_empty() => None,
            Kind::Models => check_for_models(pools, request, now),
            Kind::Keyless if request.tenant.is_none() => {
                self.check_for_engine(pools, request, &key(), now)
            }
            _ => None,
        }
    }

    /// What the answers to a check say. `None` while more are needed.
    pub fn judge(
        &mut self,
        pools: &Pools,
        check: &KeyCheck,
        request: &mut Request,
        now: Time,
    ) -> Option<KeyVerdict> {
        let probes = &check.probes;
        let is_complete = probes.iter().all(|probe| probe.status.is_some());
        let Some(accepted_as) = check.accepted_as else {
            return is_complete.then(|| list_models(pools, probes, request));
        };
        if probes.iter().any(Probe::refuses) {
            return Some(KeyVerdict::Refuse(Refusal::InvalidKey));
        }
        if !probes.iter().any(Probe::has_no_objection) {
            return is_complete.then_some(KeyVerdict::Refuse(Refusal::NoReplica));
        }
        let accepted = &mut self.accepted;
        if accepted.len() >= MAX_ACCEPTED {
            accepted.clear();
        }
        accepted.insert(accepted_as, now);
        Some(KeyVerdict::Route)
    }

    fn check_for_engine(
        &self,
        pools: &Pools,
        request: &Request,
        key: &[u8],
        now: Time,
    ) -> Option<KeyCheck> {
        let index = pools.pool_for(request, now)?;
        let (pool, model) = (&pools[index].balancer, request.model.as_deref());
        let scope = [&pool.config.name, model.unwrap_or_default()];
        let seed = scope
            .iter()
            .fold(0, |seed, part| xxh64(part.as_bytes(), seed));
        let accepted_as = xxh64(key, seed);
        let is_fresh = |at: &Time| (*at..*at + ACCEPTED_FOR).contains(&now);
        if self.accepted.get(&accepted_as).is_some_and(is_fresh)
            || pool.refusal_for(model).is_some()
        {
            return None;
        }
        let members = members_to_ask(pool, pool.fleet.slots(model), now);
        let may_be_vllm =
            |member: &&Member| matches!(member.engine(), Engine::Vllm | Engine::Unknown);
        if !members.is_empty() && !members.iter().any(may_be_vllm) {
            return None;
        }
        // Two, so that one which has just died fails no request.
        let probes = Vec::from_iter(
            members
                .iter()
                .take(2)
                .map(|member| Probe::of(index, member)),
        );
        (!probes.is_empty() || has_key(pool)).then_some(KeyCheck {
            probes,
            accepted_as: Some(accepted_as),
        })
    }
}

fn check_for_models(pools: &Pools, request: &Request, now: Time) -> Option<KeyCheck> {
    let reachable = || pools.reachable(request.pool.as_deref());
    reachable().find_map(|(_, pool)| pool.fleet.membership())?;
    let replica_can_answer = match request.model.as_deref() {
        Some(model) if pools.alias(model, request.pool.as_deref()).is_some() => false,
        Some(model) => reachable().any(|(_, pool)| !pool.fleet.slots(Some(model)).is_empty()),
        None => !pools.needs_model(request.pool.as_deref()),
    };
    if replica_can_answer && request.restricted_tenant().is_none() {
        return None;
    }
    let unchecked = reachable().filter(|_| request.tenant.is_none());
    let probes = unchecked.flat_map(|(index, pool)| {
        let mut covered = HashSet::new();
        let mut members = members_to_ask(pool, pool.fleet.slots(None), now);
        members.retain(|member| {
            // The empty name stands for the pool, so that one which lists nothing is asked too.
            let before = covered.len();
            covered.extend(member.models.iter().map(String::as_str).chain([""]));
            covered.len() > before
        });
        let members = members.into_iter().take(MAX_PROBES);
        members.map(move |member| Probe::of(index, member))
    });
    Some(KeyCheck {
        probes: probes.collect(),
        accepted_as: None,
    })
}

fn list_models(pools: &Pools, probes: &[Probe], request: &mut Request) -> KeyVerdict {
    let reachable = || pools.reachable(request.pool.as_deref());
    let asked = request.model.take();
    let tenant = request.tenant.as_deref();
    let admits =
        &|index, slots: &[Slot]| tenant.is_some() || is_accepted(pools, probes, index, slots);
    let mut listed = HashSet::new();
    let cards = reachable().flat_map(|(index, pool)| {
        let catalog = pool.fleet.membership().into_iter().flat_map(|m| &m.catalog);
        catalog.filter(move |card| admits(index, pool.fleet.slots(Some(&card.id))))
    });
    let cards: Vec<&ModelCard> = cards.filter(|card| listed.insert(&card.id)).collect();
    let is_admitted = !cards.is_empty() || reachable().any(|(index, _)| admits(index, &[]));
    let route_pool = request.pool.as_deref();
    let names = pools.aliases.names(route_pool).chain(&asked);
    let aliases = names.filter(|name| listed.insert(*name));
    let aliases =
        Vec::from_iter(aliases.filter_map(|it| alias_card(pools, admits, it, route_pool)));
    let mut cards = Vec::from_iter(cards.into_iter().chain(&aliases));
    cards.retain(|card| tenant.is_none_or(|tenant| tenant.may_use(&card.id)));
    match &asked {
        // An engine says why, in its own words, and the same for every name.
        _ if !is_admitted => KeyVerdict::Route,
        Some(model) => match cards.iter().find(|card| card.id == *model) {
            Some(card) => KeyVerdict::Answer(card.json.clone()),
            None => KeyVerdict::Refuse(Refusal::UnknownModel(model.clone())),
        },
        None => {
            let cards = Vec::from_iter(cards.iter().map(|card| &*card.json)).join(",");
            KeyVerdict::Answer(format!(r#"{{"object":"list","data":[{cards}]}}"#))
        }
    }
}

/// The entry of the first of an alias's targets that the key is good for, under the alias's `name`.
fn alias_card(
    pools: &Pools,
    admits: &dyn Fn(PoolId, &[Slot]) -> bool,
    name: &str,
    route_pool: Option<&str>,
) -> Option<ModelCard> {
    let card = pools
        .alias(name, route_pool)?
        .alias
        .all()
        .find_map(|target| {
            let model = target.model.as_deref().unwrap_or(name);
            let mut reachable = pools.reachable(target.pool.as_deref().or(route_pool));
            reachable.find_map(|(index, Balancer { fleet, .. })| {
                let card = fleet
                    .membership()?
                    .catalog
                    .iter()
                    .find(|card| card.id == model)?;
                admits(index, fleet.slots(Some(model))).then_some(card)
            })
        })?;
    let mut fields: Map<String, Value> = serde_json::from_str(&card.json).ok()?;
    fields.insert("id".into(), name.into());
    Some(ModelCard {
        id: name.into(),
        json: Value::Object(fields).to_string(),
    })
}

/// Whether the key is good for the replicas in `slots`: by their own answers, or else by those of
/// the pools with the same `api_key`.
fn is_accepted(pools: &Pools, probes: &[Probe], index: PoolId, slots: &[Slot]) -> bool {
    let key_of = |pool: PoolId| &pools[pool].config().api_key;
    let answer_of = |is_asked: &dyn Fn(&Probe) -> bool| {
        let asked = || probes.iter().filter(|probe| is_asked(probe));
        let refuses = asked().any(Probe::refuses);
        (refuses || asked().any(Probe::accepts)).then_some(!refuses)
    };
    answer_of(&|probe| probe.pool == index && slots.contains(&probe.slot))
        .or_else(|| answer_of(&|probe| key_of(probe.pool) == key_of(index)))
        .unwrap_or_else(|| {
            probes.iter().all(Probe::has_no_objection) && !has_key(&pools[index].balancer)
        })
}

/// Whether the document says that its engines want a key.
fn has_key(pool: &Balancer) -> bool {
    let replicas = &pool.config.replicas;
    pool.config.api_key.is_some() || replicas.iter().any(|replica| replica.api_key.is_some())
}

/// The replicas in `slots` that answer, or else all. The order rotates with the time.
fn members_to_ask<'a>(pool: &'a Balancer, slots: &[Slot], now: Time) -> Vec<&'a Member> {
    let mut members = Vec::from_iter(slots.iter().filter_map(|slot| pool.fleet.member(*slot)));
    let answers = |member: &&Member| member.reachable && !member.frozen && !member.paused;
    if members.iter().any(answers) {
        members.retain(answers);
    }
    // The ranks behind one address share its key.
    members.dedup_by_key(|member| &member.address);
    let turn = (now.as_nanos() / 1_000_000).checked_rem(members.len() as u64);
    members.rotate_left(turn.unwrap_or(0) as usize);
    members
}
