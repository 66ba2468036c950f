//! The models of a pool, and the other names that it takes for them. A model whose replicas have
//! left is remembered, so that its requests wait for the next replica.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use warmpath_core::config::PoolConfig;
use warmpath_core::model::ANY_NAME;
use warmpath_core::model::messages::{Membership, ModelCard};

use crate::engine::Model;
use crate::replica::{Contact, is_unchecked, is_wildcard};
use crate::replicas::Replicas;

/// Beyond this many names, those that no replica serves any more are forgotten.
const MAX_REMEMBERED: usize = 10_000;

#[derive(Debug, Default)]
pub struct Models {
    /// Whether another pool, which requests also choose by their model, has other models.
    pub has_rival: bool,
    by_name: BTreeMap<String, Entry>,
}

#[derive(Debug, Default)]
struct Entry {
    status: Status,
    /// Set for an adapter, and empty if its base is unknown.
    base: Option<String>,
    /// Its entry in `/v1/models`. Not the latest, since engines put the time of the call in each.
    card: Option<String>,
    /// The other names that its replicas take, or took before they left.
    aliases: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Status {
    /// A replica lists it, but is configured not to serve it.
    #[default]
    Unserved,
    /// It is declared, or a replica has it, even one that is down.
    Served,
    /// Its last replicas still had it when they left the pool.
    Left,
    Dropped,
}

impl Entry {
    fn exists(&self) -> bool {
        matches!(self.status, Status::Served | Status::Left)
    }
}

impl Models {
    pub fn inherit(membership: &Membership) -> Self {
        let mut models = Self::default();
        for name in &membership.models {
            let entry = models.entry(name);
            (entry.status, entry.base) = (Status::Left, membership.adapters.get(name).cloned());
        }
        for name in &membership.dropped_models {
            models.entry(name).status = Status::Dropped;
        }
        for (alias, name) in &membership.aliases {
            models.entry(name).aliases.insert(alias.clone());
        }
        for card in &membership.catalog {
            models.entry(&card.id).card = Some(card.json.clone());
        }
        models
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.existing().map(|(name, _)| name)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.by_name.get(name).is_some_and(Entry::exists)
    }

    /// The pool's base model, if it has exactly one.
    pub fn only_base(&self) -> Option<&String> {
        let mut bases = self.existing().filter(|(_, entry)| entry.base.is_none());
        let (name, _) = bases.next()?;
        bases.next().is_none().then_some(name)
    }

    /// Takes a replica's list. If that `is_new`, its entries replace the older ones.
    pub fn describe(&mut self, listed: &[Model], is_new: bool) {
        for model in listed {
            let entry = self.entry(&model.id);
            entry.base = model.parent.clone().or(entry.base.take());
            if is_new || entry.card.is_none() {
                entry.card.clone_from(&model.card);
            }
        }
    }

    /// Brings each model's status up to date.
    pub fn review(&mut self, config: &PoolConfig, replicas: &Replicas) {
        let mut served = BTreeSet::from_iter(&config.models);
        let (mut leaving, mut answering) = (BTreeSet::new(), BTreeSet::new());
        let mut aliases: BTreeMap<&String, BTreeSet<&String>> = BTreeMap::new();
        for replica in replicas.iter() {
            let models = replica.models().unwrap_or_default();
            let names = models.iter().chain(&replica.config.adapters);
            if replica.removed_at.is_some() {
                leaving.extend(names);
                continue;
            }
            served.extend(names);
            for adapter in &replica.config.adapters {
                self.entry(adapter).base.get_or_insert_default();
            }
            if replica.is_reachable() {
                answering.extend(models);
            }
            for model in models {
                aliases.entry(model).or_default();
            }
            for (alias, model) in replica.aliases() {
                aliases.entry(model).or_default().insert(alias);
            }
        }

        if self.by_name.len() > MAX_REMEMBERED {
            self.by_name.retain(|name, _| served.contains(name));
        }
        for name in &served {
            self.entry(name).status = Status::Served;
        }
        for (model, aliases) in aliases {
            self.entry(model).aliases = aliases.into_iter().cloned().collect();
        }
        let unserved = self
            .by_name
            .iter_mut()
            .filter(|(name, _)| !served.contains(name));
        for (name, entry) in unserved.filter(|(_, entry)| entry.exists()) {
            entry.status = match &entry.base {
                // Engines load such adapters on demand.
                Some(_) if config.accept_unloaded_adapters => Status::Left,
                // An adapter goes with the engine that had loaded it.
                Some(base) if answering.contains(base) => Status::Dropped,
                _ if entry.status == Status::Left || leaving.contains(name) => Status::Left,
                _ => Status::Dropped,
            };
        }
    }

    pub fn adapters(&self) -> BTreeMap<String, String> {
        let known = self.existing();
        let bases = known.filter_map(|(name, entry)| Some((name.clone(), entry.base.clone()?)));
        bases.collect()
    }

    /// The other names that the pool may take without ever answering with the wrong model.
    pub fn safe_aliases(
        &self,
        config: &PoolConfig,
        replicas: &Replicas,
    ) -> BTreeMap<String, String> {
        let has_one_model = !self.has_rival && self.only_base().is_some();
        // An unknown name may be that of a model or an adapter on a replica that checks names.
        let mut polled = replicas
            .present()
            .filter(|replica| replica.health.contact != Contact::NotYet);
        let checks_no_name = self.existing().all(|(_, entry)| entry.base.is_none())
            && polled.all(|replica| replica.aliases().any(|(alias, _)| alias == ANY_NAME));
        // A request's classes go by the name that it gives, which must not lead round its model's limits.
        let profiles = config.admission.classes.profiles().iter();
        let profiled = Vec::from_iter(profiles.filter_map(|profile| profile.model.as_ref()));
        let mut aliases = self.aliases();
        aliases.retain(|alias, model| match is_wildcard(alias) {
            _ if is_unchecked(alias) && !has_one_model => false,
            true => checks_no_name && profiled.is_empty(),
            false => !profiled.contains(&&*model) || profiled.contains(&alias),
        });
        aliases
    }

    /// The model of each alias, but for aliases that are a model's own name or that two models share.
    fn aliases(&self) -> BTreeMap<String, String> {
        let mut all: BTreeMap<&String, Option<&String>> = BTreeMap::new();
        for (name, entry) in self.existing() {
            for alias in &entry.aliases {
                all.entry(alias)
                    .and_modify(|model| *model = None)
                    .or_insert(Some(name));
            }
        }
        all.retain(|alias, _| !self.contains(alias));
        let unique =
            |(alias, model): (&String, Option<&String>)| Some((alias.clone(), model?.clone()));
        all.into_iter().filter_map(unique).collect()
    }

    /// The models that every replica has dropped. Adapters come and go by the thousand, so they
    /// are named only where that matters.
    pub fn dropped(&self, with_adapters: bool) -> impl Iterator<Item = &String> {
        let is_dropped = move |entry: &Entry| {
            entry.status == Status::Dropped && (with_adapters || entry.base.is_none())
        };
        let dropped = self
            .by_name
            .iter()
            .filter(move |(_, entry)| is_dropped(entry));
        dropped.map(|(name, _)| name)
    }

    /// The `max_model_len` of each base model that lists one, as those of vLLM and SGLang do.
    pub fn context_lengths(&self) -> BTreeMap<String, u32> {
        let bases = self.existing().filter(|(_, entry)| entry.base.is_none());
        let lengths = bases.filter_map(|(name, entry)| {
            let card: Value = serde_json::from_str(entry.card.as_ref()?).ok()?;
            Some((
                name.clone(),
                card["max_model_len"].as_u64()?.try_into().ok()?,
            ))
        });
        lengths.filter(|(_, length)| *length > 0).collect()
    }

    pub fn card(&self, id: &str) -> ModelCard {
        let own = self.by_name.get(id).and_then(|entry| entry.card.clone());
        let plain = || {
            json!({"id": id, "object": "model", "created": 0, "owned_by": "warmpath"}).to_string()
        };
        ModelCard {
            id: id.into(),
            json: own.unwrap_or_else(plain),
        }
    }

    fn existing(&self) -> impl Iterator<Item = (&String, &Entry)> {
        self.by_name.iter().filter(|(_, entry)| entry.exists())
    }

    fn entry(&mut self, name: &str) -> &mut Entry {
        self.by_name.entry(name.into()).or_default()
    }
}
