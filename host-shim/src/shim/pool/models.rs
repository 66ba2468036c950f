//! Every model that a pool declares or has served, so that one with no replica is still no 404.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use warmpath_core::link::{Membership, ModelCard};

use crate::engine::Model;

/// Beyond this many names, those that no replica serves any more are forgotten.
const MAX_REMEMBERED: usize = 10_000;

#[derive(Debug, Default)]
pub struct Models(BTreeMap<String, Facts>);

#[derive(Debug, Default)]
struct Facts {
    /// False for one that a replica lists but is configured not to serve.
    is_known: bool,
    /// Set for an adapter, and empty if its base is unknown.
    base: Option<String>,
    /// The first that was seen, since engines put the time of the call in each.
    card: Option<String>,
}

impl Models {
    pub(super) fn inherit(membership: &Membership) -> Self {
        let facts = |name| Facts {
            is_known: true,
            base: membership.adapters.get(name).cloned(),
            card: None,
        };
        let mut models = Self(
            membership
                .models
                .iter()
                .map(|name| (name.clone(), facts(name)))
                .collect(),
        );
        for card in &membership.catalog {
            models.facts(&card.id).card = Some(card.json.clone());
        }
        models
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0
            .iter()
            .filter(|(_, facts)| facts.is_known)
            .map(|(name, _)| name)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.names().next().is_none()
    }

    pub(super) fn describe(&mut self, listed: &[Model]) {
        for model in listed {
            let facts = self.facts(&model.id);
            facts.base = model.parent.clone().or(facts.base.take());
            facts.card = facts.card.take().or_else(|| model.card.clone());
        }
    }

    pub(super) fn remember(&mut self, served: &BTreeSet<&String>, adapters: &BTreeSet<&String>) {
        if self.0.len() > MAX_REMEMBERED {
            self.0.retain(|name, _| served.contains(name));
        }
        served
            .iter()
            .for_each(|name| self.facts(name).is_known = true);
        for name in adapters {
            let facts = self.facts(name);
            facts.is_known = true;
            facts.base.get_or_insert_default();
        }
    }

    pub(super) fn adapters(&self) -> BTreeMap<String, String> {
        let known = self.0.iter().filter(|(_, facts)| facts.is_known);
        let bases = known.filter_map(|(name, facts)| Some((name.clone(), facts.base.clone()?)));
        bases.collect()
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

    fn facts(&mut self, name: &str) -> &mut Facts {
        self.0.entry(name.into()).or_default()
    }
}
