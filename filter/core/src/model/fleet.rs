//! A pool's replicas as the shim last described them, arranged for lookup by slot and by model.

use std::collections::BTreeMap;
use std::time::Duration;

use hashbrown::{HashMap, HashSet};

use super::ids::{Slot, adapter_id};
use super::messages::{
    Adapters, CacheReading, Engine, ForeignLoad, LoadReport, Member, Membership, ModelCard,
    Nearness, Readings, TierCosts,
};
use super::time::Time;

/// The most replicas in one pool.
pub const MAX_REPLICAS: usize = 4096;
/// The cache size assumed for a replica that reports none.
pub const DEFAULT_CACHE_TOKENS: u64 = 500_000;
/// Typical of English prose and code, and used until a model's own ratio is learned.
pub const DEFAULT_BYTES_PER_TOKEN: f64 = 4.0;

/// The alias that matches every unknown model name without a colon.
pub const ANY_NAME: &str = "*";
/// The alias for unknown names with a colon, which SGLang would read as `base:adapter`.
pub const ANY_TAGGED_NAME: &str = "*:*";

/// An engine's load report is ignored once it is older than this.
const FRESH: Duration = Duration::from_secs(5);

/// The model that `name` is an alias of.
pub(crate) fn model_of_alias<'a>(
    aliases: &'a BTreeMap<String, String>,
    name: &str,
) -> Option<&'a String> {
    aliases
        .get(name)
        .or_else(|| aliases.get(wildcard_for(name)))
}

fn wildcard_for(name: &str) -> &'static str {
    match name.contains(':') {
        true => ANY_TAGGED_NAME,
        false => ANY_NAME,
    }
}

/// How well a pool fits a model, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ModelFit {
    /// The pool has only other models.
    None,
    /// The pool's models are not known yet.
    Blank,
    /// The pool's replicas accept any name.
    Open,
    /// The pool has the model under another name.
    Alias,
    /// The pool declares the model, or had replicas of it.
    Known,
    /// The pool has replicas of the model now.
    Serving,
}

/// A pool's members and their readings.
#[derive(Debug, Default)]
pub struct Fleet {
    membership: Membership,
    /// For each slot, the index of its member in `membership`.
    positions: Vec<Option<usize>>,
    /// The members in service. This list and those below are sorted by slot, so that replicas on
    /// one ledger page are adjacent.
    everyone: Vec<Slot>,
    /// The replicas for a name that nothing else matches. `None` if such a model does not exist.
    serving_any: Option<Vec<Slot>>,
    serving: HashMap<String, Vec<Slot>>,
    /// By model, the replicas that may read `model:adapter` as SGLang does.
    serving_adapters: HashMap<String, Vec<Slot>>,
    serving_alias: HashMap<String, Vec<Slot>>,
    /// Only the shim can tell that a frozen replica has recovered, so without it they are tried
    /// again.
    is_shim_silent: bool,
    readings: Readings,
    has_request_limits: bool,
    has_near_members: bool,
    has_stages: bool,
    has_donors: bool,
}

impl Fleet {
    /// `None` until the shim has sent a membership.
    pub fn membership(&self) -> Option<&Membership> {
        (self.membership.version > 0).then_some(&self.membership)
    }

    /// Adopts a membership, unless a newer one is known. Returns whether it was adopted.
    pub fn adopt(&mut self, mut membership: Membership) -> bool {
        if membership.version <= self.membership.version {
            return false;
        }
        membership
            .members
            .retain(|member| (member.slot as usize) < MAX_REPLICAS);
        membership
            .members
            .sort_unstable_by_key(|member| member.slot);
        membership.members.dedup_by_key(|member| member.slot);
        membership.dropped_models.sort_unstable();
        let members = &membership.members;

        let slots = Vec::from_iter(members.iter().map(|member| member.id().slot));
        self.positions = (0..slots.last().map_or(0, |last| last + 1))
            .map(|slot| slots.binary_search(&slot).ok())
            .collect();
        self.has_request_limits = members
            .iter()
            .any(|member| member.max_ongoing_requests.is_some());
        self.has_near_members = members
            .iter()
            .any(|member| member.nearness() > Nearness::Far);
        self.has_donors = members.iter().any(|member| member.p2p_port.is_some());
        self.has_stages = members.iter().any(Member::is_staged);
        (self.membership, self.is_shim_silent) = (membership, false);
        self.index();
        true
    }

    /// Takes what the engines have reported.
    pub fn set_readings(&mut self, readings: Readings) {
        self.readings = readings;
        self.set_shim_silent(false);
    }

    /// Drops the readings that go stale without a live shim.
    pub fn forget_stale_readings(&mut self) {
        self.readings.foreign.clear();
        self.readings.coldness.clear();
        self.readings.caches.clear();
        (self.readings.round_micros, self.readings.batch) = (0, None);
        self.set_shim_silent(true);
    }

    /// The member in `slot`.
    pub fn member(&self, slot: Slot) -> Option<&Member> {
        let position = (*self.positions.get(usize::from(slot))?)?;
        self.membership.members.get(position)
    }

    pub(crate) fn has_request_limits(&self) -> bool {
        self.has_request_limits
    }

    pub(crate) fn has_near_members(&self) -> bool {
        self.has_near_members
    }

    pub(crate) fn has_stages(&self) -> bool {
        self.has_stages
    }

    pub(crate) fn has_donors(&self) -> bool {
        self.has_donors
    }

    /// Whether the pool is disaggregated, and some replica of `model` has this `quality`.
    pub fn any_stage(&self, model: Option<&str>, quality: impl Fn(&Member) -> bool) -> bool {
        self.has_stages
            && self
                .slots(model)
                .iter()
                .filter_map(|slot| self.member(*slot))
                .any(quality)
    }

    /// Whether disaggregated SGLang serves `model`.
    pub fn bootstraps(&self, model: Option<&str>) -> bool {
        self.any_stage(model, |member| member.bootstraps)
    }

    /// The load that the engine in `slot` has reported, unless that is stale.
    pub fn report(&self, slot: Slot, now: Time) -> Option<LoadReport> {
        let report = self.readings.reports.get(&slot.into())?;
        (Duration::from_nanos(now.as_nanos().saturating_sub(report.as_of_nanos)) <= FRESH)
            .then_some(*report)
    }

    pub(crate) fn is_unavailable(&self) -> bool {
        self.membership.is_unavailable
    }

    /// Whether every replica serves every model, so that a request's model does not matter.
    pub fn is_uniform(&self) -> bool {
        let serves_all = |card: &ModelCard| self.serving.get(&card.id) == Some(&self.everyone);
        !self.everyone.is_empty()
            && self.membership.adapters.is_empty()
            && self.membership.catalog.iter().all(serves_all)
    }

    /// The number of replicas in service.
    pub fn size(&self) -> usize {
        self.everyone.len()
    }

    /// The replicas that may take a request for `model`, or `None` if the model does not exist.
    pub fn serving(&self, model: Option<&str>) -> Option<&[Slot]> {
        let Some(model) = model else {
            return Some(&self.everyone);
        };
        match self.listing(model).or_else(|| self.aliased(model)) {
            Some(slots) => Some(slots),
            None if self.membership.accepts_unloaded_adapters => Some(&self.everyone),
            None => self.serving_any.as_deref(),
        }
    }

    /// Like [`Self::serving`], but empty for a model that does not exist.
    pub fn slots(&self, model: Option<&str>) -> &[Slot] {
        self.serving(model).unwrap_or_default()
    }

    /// The `slots` whose addresses are in `subset`.
    pub fn within(&self, slots: &[Slot], subset: &str) -> Vec<Slot> {
        let named: HashSet<&str> = subset.split(',').collect();
        let is_named = |member: &Member| {
            let ip = member
                .address
                .rsplit_once(':')
                .map(|(ip, _)| ip.trim_matches(['[', ']']));
            named.contains(&*member.address) || ip.is_some_and(|ip| named.contains(ip))
        };
        slots
            .iter()
            .copied()
            .filter(|slot| self.member(*slot).is_some_and(is_named))
            .collect()
    }

    /// A replica at this `ip:port`.
    pub fn at(&self, address: &str) -> Option<Slot> {
        let mut members = self.membership.members.iter();
        Some(members.rfind(|member| member.address == address)?.id().slot)
    }

    pub(crate) fn fit(&self, model: Option<&str>) -> ModelFit {
        let listing = model.map_or(Some(&*self.everyone), |model| self.listing(model));
        match (listing, self.serving(model)) {
            (Some([_, ..]), _) if !self.is_unavailable() => ModelFit::Serving,
            (Some(_), _) => ModelFit::Known,
            _ if model.is_some_and(|model| self.aliased(model).is_some()) => ModelFit::Alias,
            (None, Some([_, ..])) => ModelFit::Open,
            (None, Some([])) => ModelFit::Blank,
            (None, None) => ModelFit::None,
        }
    }

    /// The id of the adapter that `model` names. `None` for a base model.
    pub fn adapter(&self, model: &str) -> Option<u64> {
        if self.membership.adapters.contains_key(model) {
            return Some(adapter_id(model));
        }
        if self.serving.contains_key(model) || self.serving_alias.contains_key(model) {
            return None;
        }
        match model
            .split_once(':')
            .filter(|(base, _)| self.serving_adapters.contains_key(*base))
        {
            Some((_, adapter)) => Some(adapter_id(adapter)),
            None => self
                .membership
                .accepts_unloaded_adapters
                .then(|| adapter_id(model)),
        }
    }

    /// The most tokens in a prompt and its output. An adapter has the context of its base.
    pub(crate) fn context_length(&self, model: &str) -> Option<u32> {
        let base = self
            .membership
            .adapters
            .get(model)
            .map_or(model, |base| base);
        self.membership.context_lengths.get(base).copied()
    }

    pub(crate) fn adapters(&self, slot: Slot) -> Option<&Adapters> {
        self.readings.adapters.get(&slot.into())
    }

    pub(crate) fn coldness(&self, slot: Slot) -> f64 {
        self.readings
            .coldness
            .get(&slot.into())
            .copied()
            .unwrap_or(0.0)
    }

    /// The time between this proxy's turns to grant, if it takes turns with others.
    pub fn round(&self) -> Option<Duration> {
        Some(Duration::from_micros(self.readings.round_micros)).filter(|round| !round.is_zero())
    }

    pub(crate) fn cache(&self, slot: Slot) -> Option<&CacheReading> {
        self.readings.caches.get(&slot.into())
    }

    pub(crate) fn tier_costs(&self, slot: Slot) -> TierCosts {
        let learned = self.readings.tier_costs.get(&slot.into());
        learned.copied().unwrap_or_default()
    }

    /// Whether the pool has batch work, so that the shim needs to know how fast replies come.
    pub(crate) fn has_batch_work(&self) -> bool {
        self.readings.batch.is_some()
    }

    /// Whether batch work has the replica in `slot` to itself.
    pub fn is_dedicated(&self, slot: Slot) -> bool {
        let batch = self.readings.batch.as_ref();
        batch.is_some_and(|batch| batch.dedicated.binary_search(&slot.into()).is_ok())
    }

    /// The load in `slot` that did not come through this proxy.
    pub fn foreign_load(&self, slot: Slot) -> ForeignLoad {
        self.readings
            .foreign
            .get(&u32::from(slot))
            .copied()
            .unwrap_or_default()
    }

    pub(crate) fn bytes_per_token(&self, model: Option<&str>) -> f64 {
        let learned = &self.readings.bytes_per_token;
        let ratio = match model {
            Some(model) => learned
                .get(model)
                .or_else(|| learned.get(model_of_alias(&self.membership.aliases, model)?)),
            None => learned.values().next(),
        };
        ratio
            .copied()
            .filter(|ratio| *ratio >= 0.5)
            .unwrap_or(DEFAULT_BYTES_PER_TOKEN)
    }

    /// The replicas of a model that the pool knows by name.
    fn listing(&self, model: &str) -> Option<&[Slot]> {
        let Membership {
            adapters,
            accepts_unloaded_adapters,
            ..
        } = &self.membership;
        if *accepts_unloaded_adapters && let Some(base) = adapters.get(model) {
            return Some(self.serving.get(base).unwrap_or(&self.everyone));
        }
        let base = || self.serving_adapters.get(model.split_once(':')?.0);
        self.serving.get(model).or_else(base).map(Vec::as_slice)
    }

    /// The replicas that accept `name` as an alias of their model.
    fn aliased(&self, name: &str) -> Option<&[Slot]> {
        let slots = self.serving_alias.get(name);
        let slots = slots.or_else(|| self.serving_alias.get(wildcard_for(name)))?;
        let dropped = &self.membership.dropped_models;
        let is_dropped = dropped.binary_search_by_key(&name, String::as_str).is_ok();
        (!is_dropped).then_some(slots)
    }

    fn set_shim_silent(&mut self, is_silent: bool) {
        if std::mem::replace(&mut self.is_shim_silent, is_silent) != is_silent {
            self.index();
        }
    }

    /// Rebuilds the lists of the replicas that serve each name.
    fn index(&mut self) {
        let Membership {
            members,
            models,
            aliases,
            dropped_models,
            ..
        } = &self.membership;
        let offered = |mut members: Vec<&Member>| -> Vec<Slot> {
            let tries_frozen =
                self.is_shim_silent && !members.iter().any(|member| member.is_in_service());
            members.retain(|member| !member.paused && (!member.frozen || tries_frozen));
            let mut slots = Vec::from_iter(members.iter().map(|member| member.id().slot));
            slots.sort_unstable();
            slots.dedup();
            slots
        };
        let open = Vec::from_iter(members.iter().filter(|member| member.serves_any_model));
        let by_name = |names: Vec<&String>, of: fn(&Member) -> &Vec<String>| {
            let mut lists: HashMap<String, Vec<&Member>> = names
                .into_iter()
                .map(|name| (name.clone(), Vec::new()))
                .collect();
            for member in members {
                for name in of(member) {
                    lists.entry_ref(name).or_default().push(member);
                }
            }
            lists.values_mut().for_each(|list| list.extend(&open));
            lists
        };
        let listed = by_name(models.iter().collect(), |member| &member.models);
        let aliased = by_name(aliases.keys().collect(), |member| &member.aliases);

        // Other engines would answer `llama3:70b` with their `llama3`, or look for a model of that
        // name.
        let reads_adapters = |member: &&Member| {
            matches!(
                member.engine(),
                Engine::Sglang | Engine::Vllm | Engine::Unknown
            )
        };
        self.serving_adapters = listed
            .iter()
            .filter(|(_, list)| list.is_empty() || list.iter().any(reads_adapters))
            .map(|(name, list)| {
                let list = list.iter().copied().filter(reads_adapters);
                (name.clone(), offered(list.collect()))
            })
            .collect();
        let is_blank = listed.is_empty() && dropped_models.is_empty();
        self.serving_any = (is_blank || !open.is_empty()).then(|| offered(open.clone()));
        self.everyone = offered(members.iter().collect());
        [self.serving, self.serving_alias] = [listed, aliased].map(|lists| {
            let lists = lists.into_iter();
            lists.map(|(name, list)| (name, offered(list))).collect()
        });
    }
}
