//! Which of the names that its engines take a pool may take too, and never answer with the wrong model.

use std::collections::BTreeMap;

use warmpath_core::model::ANY_NAME;
use warmpath_core::model::messages::Member;

use super::Pool;
use crate::shim::replica::{Contact, is_unchecked, is_wildcard};

impl Pool {
    /// Tells each pool whether a request for an unknown name may be meant for another pool's model.
    pub fn compare_models(pools: &mut BTreeMap<String, Self>) {
        let is_chosen_by_model = |pool: &Self| pool.config.routes.is_empty();
        let rivals = pools.values().filter(|pool| is_chosen_by_model(pool));
        let bases = Vec::from_iter(rivals.map(|pool| pool.models.only_base()));
        let differ = bases
            .windows(2)
            .any(|pair| pair[0].is_none() || pair[0] != pair[1]);
        for pool in pools.values_mut() {
            let has_rival = differ && is_chosen_by_model(pool);
            pool.is_stale |= std::mem::replace(&mut pool.has_rival, has_rival) != has_rival;
        }
    }

    /// The pool's aliases. Of its own, each member keeps those that it may be sent.
    pub(super) fn settle_aliases(&self, members: &mut [Member]) -> BTreeMap<String, String> {
        let has_one_model = !self.has_rival && self.models.only_base().is_some();
        let (unheard, heard): (Vec<_>, Vec<_>) = self
            .present()
            .partition(|replica| replica.contact == Contact::NotYet);
        // An unknown name may be that of a model or an adapter on a replica that checks names.
        let checks_no_name = self.models.adapters().is_empty()
            && heard
                .iter()
                .all(|replica| replica.aliases().any(|(alias, _)| alias == ANY_NAME));
        let mut aliases = self.models.aliases();
        aliases.retain(|alias, model| {
            (has_one_model || !is_unchecked(alias))
                && (checks_no_name || !is_wildcard(alias))
                && !self.escapes_profile(alias, model)
        });
        for member in members {
            // A request for any name waits until a new replica has said what it serves.
            member.aliases.retain(|alias| {
                aliases.contains_key(alias) && (unheard.is_empty() || !is_wildcard(alias))
            });
        }
        aliases
    }

    /// A request's classes go by the name that it gives, which must not lead round its model's limits.
    fn escapes_profile(&self, alias: &str, model: &str) -> bool {
        let profiles = self.config.admission.classes.profiles();
        let names = Vec::from_iter(profiles.iter().filter_map(|it| it.model.as_deref()));
        match is_wildcard(alias) {
            true => !names.is_empty(),
            false => names.contains(&model) && !names.contains(&alias),
        }
    }
}
