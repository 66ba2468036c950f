//! The models of a pool, as its engines list them now. One whose replicas have left is remembered,
//! so that its requests wait for the next replica.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use warmpath_core::model::messages::{Membership, ModelCard};

use crate::engine::Model;
use crate::shim::replica::{Contact, Replica};

/// Beyond this many names, those that no replica serves any more are forgotten.
const MAX_REMEMBERED: usize = 10_000;

#[derive(Debug, Default)]
pub struct Models(BTreeMap<String, Facts>);

#[derive(Debug, Default)]
struct Facts {
    status: Status,
    /// Set for an adapter, and empty if its base is unknown.
    base: Option<String>,
    /// Not the latest, since engines put the time of the call in each.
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

impl Facts {
    fn exists(&self) -> bool {
        matches!(self.status, Status::Served | Status::Left)
    }
}

impl Models {
    pub(super) fn inherit(membership: &Membership) -> Self {
        let mut models = Self::default();
        for name in &membership.models {
            let facts = models.facts(name);
            (facts.status, facts.base) = (Status::Left, membership.adapters.get(name).cloned());
        }
        for name in &membership.dropped_models {
            models.facts(name).status = Status::Dropped;
        }
        for (alias, name) in &membership.aliases {
            models.facts(name).aliases.insert(alias.clone());
        }
        for card in &membership.catalog {
            models.facts(&card.id).card = Some(card.json.clone());
        }
        models
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.existing().map(|(name, _)| name)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.names().next().is_none()
    }

    /// Its base model, if it has exactly one.
    pub(super) fn only_base(&self) -> Option<&String> {
        let mut bases = self.existing().filter(|(_, facts)| facts.base.is_none());
        let (name, _) = bases.next()?;
        bases.next().is_none().then_some(name)
    }

    /// Takes a replica's list. If that `is_new`, its entries replace the older ones.
    pub(super) fn describe(&mut self, listed: &[Model], is_new: bool) {
        for model in listed {
            let facts = self.facts(&model.id);
            facts.base = model.parent.clone().or(facts.base.take());
            if is_new || facts.card.is_none() {
                facts.card.clone_from(&model.card);
            }
        }
    }

    /// Brings each model's status up to date. With `keeps_adapters`, engines load those on demand.
    pub(super) fn review<'a>(
        &mut self,
        replicas: impl Iterator<Item = &'a Replica>,
        declared: &'a [String],
        keeps_adapters: bool,
    ) {
        let mut served = BTreeSet::from_iter(declared);
        let (mut leaving, mut answering) = (BTreeSet::new(), BTreeSet::new());
        let mut aliases: BTreeMap<&String, BTreeSet<&String>> = BTreeMap::new();
        for replica in replicas {
            let models = replica.models().unwrap_or_default();
            let names = models.iter().chain(&replica.config.adapters);
            if replica.removed_at.is_some() {
                leaving.extend(names);
                continue;
            }
            served.extend(names);
            for adapter in &replica.config.adapters {
                self.facts(adapter).base.get_or_insert_default();
            }
            if replica.contact == Contact::Reachable {
                answering.extend(models);
            }
            for model in models {
                aliases.entry(model).or_default();
            }
            for (alias, model) in replica.aliases() {
                aliases.entry(model).or_default().insert(alias);
            }
        }

        if self.0.len() > MAX_REMEMBERED {
            self.0.retain(|name, _| served.contains(name));
        }
        for name in &served {
            self.facts(name).status = Status::Served;
        }
        for (model, aliases) in aliases {
            self.facts(model).aliases = aliases.into_iter().cloned().collect();
        }
        let unserved = self.0.iter_mut().filter(|(name, _)| !served.contains(name));
        for (name, facts) in unserved.filter(|(_, facts)| facts.exists()) {
            facts.status = match &facts.base {
                Some(_) if keeps_adapters => Status::Left,
                // An adapter goes with the engine that had loaded it.
                Some(base) if answering.contains(base) => Status::Dropped,
                _ if facts.status == Status::Left || leaving.contains(name) => Status::Left,
                _ => Status::Dropped,
            };
        }
    }

    pub(super) fn adapters(&self) -> BTreeMap<String, String> {
        let known = self.existing();
        let bases = known.filter_map(|(name, facts)| Some((name.clone(), facts.base.clone()?)));
        bases.collect()
    }

    /// Each with its model. One that is a model's own name, or that two models share, is left out.
    pub(super) fn aliases(&self) -> BTreeMap<String, String> {
        let mut all: BTreeMap<&String, Option<&String>> = BTreeMap::new();
        for (name, facts) in self.existing() {
            for alias in &facts.aliases {
                all.entry(alias)
                    .and_modify(|model| *model = None)
                    .or_insert(Some(name));
            }
        }
        all.retain(|alias, _| !self.0.get(*alias).is_some_and(Facts::exists));
        let unique =
            |(alias, model): (&String, Option<&String>)| Some((alias.clone(), model?.clone()));
        all.into_iter().filter_map(unique).collect()
    }

    /// Adapters come and go by the thousand, so they are named only where that matters.
    pub(super) fn dropped(&self, with_adapters: bool) -> impl Iterator<Item = &String> {
        let is_dropped = move |facts: &Facts| {
            facts.status == Status::Dropped && (with_adapters || facts.base.is_none())
        };
        let dropped = self.0.iter().filter(move |(_, facts)| is_dropped(facts));
        dropped.map(|(name, _)| name)
    }

    pub(super) fn card(&self, id: &str) -> ModelCard {
        let own = self.0.get(id).and_then(|facts| facts.card.clone());
        let plain = || {
            json!({"id": id, "object": "model", "created": 0, "owned_by": "warmpath"}).to_string()
        };
        ModelCard {
            id: id.into(),
            json: own.unwrap_or_else(plain),
        }
    }

    fn existing(&self) -> impl Iterator<Item = (&String, &Facts)> {
        self.0.iter().filter(|(_, facts)| facts.exists())
    }

    fn facts(&mut self, name: &str) -> &mut Facts {
        self.0.entry(name.into()).or_default()
    }
}
