//! One worker's table of aliases: the document's, with the admin API's and the pools' rewrites.

use std::collections::BTreeMap;
use std::rc::Rc;

use prost::Message;

use crate::config::{Alias, LiveAliases, WILDCARD};
use crate::model::messages::AliasUpdate;
use crate::shared::store::{self, Store};

/// Stands in a key of shared data where a pool's name would. No pool can have this one.
pub(super) const SCOPE: &str = "@aliases";

/// An alias, with the name or pattern that it is listed under.
#[derive(Debug)]
pub(crate) struct Rule {
    /// Empty if a request has brought the rule itself.
    pub name: String,
    pub alias: Alias,
}

type Rules = BTreeMap<String, Rc<Rule>>;

#[derive(Default)]
pub(crate) struct Aliases {
    document: BTreeMap<String, Alias>,
    live: AliasUpdate,
    exact: Rules,
    /// By the text before the `*`.
    patterns: Rules,
    /// By pool, the rewrites for single names and the one for all others.
    rewrites: BTreeMap<String, (Rules, Option<Rc<Rule>>)>,
}

impl Aliases {
    pub fn new(document: &BTreeMap<String, Alias>, store: &dyn Store) -> Self {
        let mut aliases = Self {
            document: document.clone(),
            ..Self::default()
        };
        aliases.index();
        aliases.load(store);
        aliases
    }

    pub fn is_empty(&self) -> bool {
        self.exact.is_empty() && self.patterns.is_empty() && self.rewrites.is_empty()
    }

    pub fn live(&self) -> &AliasUpdate {
        &self.live
    }

    /// Takes an update from the shim, and stores it for workers that start while the shim is away.
    pub fn adopt(&mut self, update: &AliasUpdate, store: &dyn Store) {
        store::update(store, &key(), |stored| match AliasUpdate::decode(stored) {
            Ok(newer) if newer.version >= update.version => (stored.to_vec(), ()),
            _ => (update.encode_to_vec(), ()),
        });
        self.load(store);
    }

    /// Takes the update that any worker has stored.
    pub fn load(&mut self, store: &dyn Store) {
        let stored = AliasUpdate::decode(&*store.get(&key()).bytes).unwrap_or_default();
        if stored.version > self.live.version {
            self.live = stored;
            self.index();
        }
    }

    /// The rule for `name`. `pool` is the one that the request's route names, and `has_model` says
    /// whether a pool other than the given one has a model of that name.
    pub fn find(
        &self,
        name: &str,
        pool: Option<&str>,
        has_model: impl Fn(Option<&str>) -> bool,
    ) -> Option<&Rc<Rule>> {
        let pattern = || {
            // Of two patterns that match, the longer sorts later.
            let mut patterns = self.patterns.iter().rev();
            let (_, rule) = patterns.find(|(start, _)| name.starts_with(start.as_str()))?;
            (!has_model(None)).then_some(rule)
        };
        let catch_all = || {
            let mut rewrites = self.rewrites_for(pool);
            rewrites.find_map(|(own, (_, rule))| rule.as_ref().filter(|_| !has_model(Some(own))))
        };
        let rewrite = || {
            self.rewrites_for(pool)
                .find_map(|(_, (exact, _))| exact.get(name))
        };
        (self.exact.get(name).or_else(rewrite))
            .or_else(pattern)
            .or_else(catch_all)
    }

    /// The names that are no patterns, for requests on the routes of `pool`.
    pub fn names(&self, pool: Option<&str>) -> impl Iterator<Item = &String> {
        let rewritten = self
            .rewrites_for(pool)
            .flat_map(|(_, (exact, _))| exact.keys());
        self.exact.keys().chain(rewritten)
    }

    fn rewrites_for(
        &self,
        pool: Option<&str>,
    ) -> impl Iterator<Item = (&String, &(Rules, Option<Rc<Rule>>))> {
        let rewrites = self.rewrites.iter();
        rewrites.filter(move |(own, _)| pool.is_none_or(|pool| pool == *own))
    }

    fn index(&mut self) {
        let live: LiveAliases = serde_json::from_str(&self.live.json).unwrap_or_default();
        let rule = |name: &str, alias| {
            let name = name.into();
            Rc::new(Rule { name, alias })
        };
        (self.exact, self.patterns, self.rewrites) = Default::default();
        for (name, alias) in self.document.clone().into_iter().chain(live.overrides) {
            match name.strip_suffix(WILDCARD) {
                Some(start) => self.patterns.insert(start.into(), rule(&name, alias)),
                None => self.exact.insert(name.clone(), rule(&name, alias)),
            };
        }
        for (pool, rewrites) in live.rewrites {
            let exact = rewrites.exact.into_iter();
            let exact = exact.map(|(name, alias)| (name.clone(), rule(&name, alias)));
            let catch_all = rewrites.catch_all.map(|alias| rule(WILDCARD, alias));
            self.rewrites.insert(pool, (exact.collect(), catch_all));
        }
    }
}

fn key() -> String {
    store::key(SCOPE, "live")
}
