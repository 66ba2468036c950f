//! The aliases in force, the live ones among them, and how each target has served its requests.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Value, json};
use warmpath_core::Time;
use warmpath_core::config::{
    Alias, Config, ConfigError, Discovery, LiveAliases, MAX_ALIASES, PoolConfig, Rewrites, WILDCARD,
};
use warmpath_core::model::messages::{
    AliasFallback, AliasUpdate, RequestOutcome, RequestRecord, TargetId,
};
use warmpath_core::model::{FallbackCause, Fleet};

use crate::event::Rewrite;
use crate::histogram::Histogram;
use crate::pool::Pool;

/// The most rules that are named as left out.
const MAX_PROBLEMS: usize = 20;

/// The proxy's aliases.
#[derive(Debug, Default)]
pub struct Aliases {
    /// What the filters should have.
    pub(crate) update: AliasUpdate,
    /// For every target in force, so that no request can add a series.
    pub(crate) totals: BTreeMap<TargetId, Totals>,
    config: Option<Arc<Config>>,
    live: LiveAliases,
    in_force: Vec<Entry>,
    /// The names whose last change in the document has had no effect.
    hidden_edits: BTreeSet<String>,
    /// The sum of the memberships' versions when the problem was last looked for, and that problem.
    checked: Option<(u64, Option<String>)>,
}

/// An alias in force.
#[derive(Debug)]
struct Entry {
    name: String,
    source: Source,
    alias: Alias,
    /// By label, since the alias last changed, so that its sides are compared over the same time.
    recent: BTreeMap<String, Totals>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Source {
    Config,
    Api,
    Rewrite,
}

/// Sums over the requests of one target.
#[derive(Clone, Debug)]
pub(crate) struct Totals {
    pub outcomes: BTreeMap<&'static str, u64>,
    pub fallbacks: BTreeMap<&'static str, u64>,
    pub first_tokens: Histogram,
    pub durations: Histogram,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

impl Default for Totals {
    fn default() -> Self {
        Self {
            outcomes: RequestOutcome::NAMES.map(|name| (name, 0)).into(),
            fallbacks: FallbackCause::ALL.map(|cause| (cause.name(), 0)).into(),
            first_tokens: Histogram::of_latencies(),
            durations: Histogram::of_latencies(),
            prompt_tokens: 0,
            cached_tokens: 0,
            output_tokens: 0,
        }
    }
}

impl Totals {
    fn add(&mut self, request: &RequestRecord) {
        let outcome = request.outcome();
        *self.outcomes.entry(outcome.name()).or_default() += 1;
        if let Some(first_token) = request.first_token() {
            self.first_tokens.observe(first_token.as_secs_f64());
        }
        // A target that fails fast must not look quick.
        if outcome == RequestOutcome::Answered {
            let duration = request.elapsed(request.ended_nanos());
            self.durations.observe(duration.as_secs_f64());
            self.prompt_tokens += u64::from(request.prompt_tokens);
            self.cached_tokens += u64::from(request.cached_tokens());
            self.output_tokens += u64::from(request.output_tokens);
        }
    }
}

impl Aliases {
    /// Sets an alias in place of the document's, from its value as a document would have it.
    pub fn set(&mut self, name: &str, written: &Value, now: Time) -> Result<Alias, ConfigError> {
        let pools = self.config.as_ref().map_or(&[][..], |config| &config.pools);
        let alias = Alias::read(name, written, pools)?;
        let overrides = &mut self.live.overrides;
        if overrides.len() >= MAX_ALIASES && !overrides.contains_key(name) {
            let message = format!("the API has set {MAX_ALIASES} aliases, which is the limit");
            return Err(ConfigError::Syntax(message));
        }
        if overrides.insert(name.into(), alias.clone()).as_ref() != Some(&alias) {
            tracing::info!("the alias {name} is set to {}", json!(alias));
            self.publish(now);
        }
        Ok(alias)
    }

    /// Removes an alias that [`Self::set`] has set, and returns whether there was one.
    pub fn remove(&mut self, name: &str, now: Time) -> bool {
        let was_set = self.live.overrides.remove(name).is_some();
        if was_set {
            tracing::info!("the admin API has removed its alias {name}");
            self.publish(now);
        }
        was_set
    }

    /// Each alias in force, with its targets' figures since it last changed.
    pub fn status(&self) -> Vec<Value> {
        let entries = self.in_force.iter().map(|entry| {
            let Entry { name, alias, .. } = entry;
            let targets = alias.all().enumerate().map(|(place, target)| {
                let label = target.label(name);
                let totals = &entry.recent[&label];
                json!({
                    "target": label,
                    "weight": (place < alias.targets.len()).then(|| target.weight()),
                    "requests": totals.outcomes,
                    "fallbacks": totals.fallbacks,
                    "first_token_seconds": totals.first_tokens.mean(),
                    "request_seconds": totals.durations.mean(),
                    "prompt_tokens": totals.prompt_tokens,
                    "predicted_cached_tokens": totals.cached_tokens,
                    "output_tokens": totals.output_tokens,
                })
            });
            let targets = Vec::from_iter(targets);
            json!({"name": name, "source": entry.source, "alias": alias, "targets": targets})
        });
        entries.collect()
    }

    /// Takes a new document. A pool's rewrites go when its source changes.
    pub(crate) fn configure(&mut self, config: Arc<Config>, now: Time) {
        let before = self.config.replace(config.clone());
        let is_edited = |name: &&String| {
            (before.as_ref()).is_some_and(|it| it.aliases.get(*name) != config.aliases.get(*name))
        };
        let edited = self.live.overrides.keys().filter(is_edited);
        self.hidden_edits.extend(edited.cloned());
        self.drop_stray_rewrites(before.as_deref(), now);
    }

    /// Takes what a filter has kept, if this shim knows nothing newer.
    pub(crate) fn inherit(&mut self, kept: &AliasUpdate, now: Time) {
        if kept.version > self.update.version {
            self.update = kept.clone();
            self.live = serde_json::from_str(&kept.json).unwrap_or_default();
            self.drop_stray_rewrites(None, now);
        }
    }

    /// Replaces a pool's rewrites, and returns why some are left out.
    pub(crate) fn set_rewrites(
        &mut self,
        pool: &PoolConfig,
        rules: &[Rewrite],
        now: Time,
    ) -> Vec<String> {
        // A driver may still be at work when the pool gets another source.
        if !has_rewrites(pool) {
            return Vec::new();
        }
        let mut rewrites = Rewrites::default();
        let problems = rules.iter().filter_map(|rule| {
            let error = add_rule(&mut rewrites, pool, rule).err()?;
            let name: String = (rule
                .models
                .first()
                .map_or(WILDCARD, |name| name)
                .escape_debug())
            .take(64)
            .collect();
            Some(format!("the rewrite of `{name}` is left out: {error}"))
        });
        let mut problems = Vec::from_iter(problems);
        problems.truncate(MAX_PROBLEMS);
        let new = Some(rewrites).filter(|rewrites| *rewrites != Rewrites::default());
        if self.live.rewrites.get(&pool.name) != new.as_ref() {
            self.live.rewrites.remove(&pool.name);
            self.live
                .rewrites
                .extend(new.map(|new| (pool.name.clone(), new)));
            self.publish(now);
        }
        problems
    }

    /// What is wrong with the aliases, if anything is.
    pub(crate) fn problem(&mut self, pools: &BTreeMap<String, Pool>) -> Option<String> {
        let versions = pools.values().filter_map(Pool::membership);
        let version = versions.fold(0, |sum: u64, it| sum.wrapping_add(it.version));
        if self
            .checked
            .as_ref()
            .is_none_or(|(known, _)| *known != version)
        {
            let problem = self.missing_target(pools).or_else(|| self.hidden_edit());
            self.checked = Some((version, problem));
        }
        self.checked.as_ref()?.1.clone()
    }

    fn hidden_edit(&mut self) -> Option<String> {
        let (overrides, config) = (&self.live.overrides, self.config.as_ref()?);
        self.hidden_edits.retain(|name| {
            (overrides.get(name)).is_some_and(|live| Some(live) != config.aliases.get(name))
        });
        let name = self.hidden_edits.first()?;
        Some(format!(
            "the file's change to the alias {name} has no effect, because the admin API has set it; DELETE /v1/aliases/{name} ends that"
        ))
    }

    /// Describes the first target whose model none of its pools takes. Its requests go to the other
    /// targets, so nothing else would show a misspelt name.
    fn missing_target(&self, pools: &BTreeMap<String, Pool>) -> Option<String> {
        // The filter's view knows the other names that engines take, but is costly to build.
        let mut fleets = HashMap::new();
        let mut may_take = |pool: &Pool, model: &str| {
            pool.membership().is_none_or(|membership| {
                let fleet = fleets.entry(pool.config.name.clone()).or_insert_with(|| {
                    let mut fleet = Fleet::default();
                    fleet.adopt(membership.clone());
                    fleet
                });
                fleet.serving(Some(model)).is_some()
            })
        };
        let targets = (self.in_force.iter())
            .flat_map(|entry| entry.alias.all().map(move |target| (&entry.name, target)));
        for (name, target) in targets.filter(|(_, target)| target.weight() > 0) {
            let Some(model) = &target.model else { continue };
            let mut own = (pools.values())
                .filter(|pool| (target.pool.as_ref()).is_none_or(|it| *it == pool.config.name));
            if !own.clone().any(|pool| pool.models.contains(model))
                && !own.any(|pool| may_take(pool, model))
            {
                let target = target.label(name);
                return Some(format!(
                    "the alias {name} has the target {target}, which no replica serves"
                ));
            }
        }
        None
    }

    pub(crate) fn add_request(&mut self, request: &RequestRecord) {
        if let Some(target) = &request.alias {
            self.each_total(target, |totals| totals.add(request));
        }
    }

    pub(crate) fn add_fallbacks(&mut self, fallbacks: &[AliasFallback]) {
        for fallback in fallbacks {
            self.each_total(&fallback.target, |totals| {
                if let Some(count) = totals.fallbacks.get_mut(&*fallback.cause) {
                    *count += 1;
                }
            });
        }
    }

    fn each_total(&mut self, id: &TargetId, change: impl Fn(&mut Totals)) {
        let first = self.in_force.partition_point(|entry| entry.name < id.alias);
        let entries = self.in_force[first..].iter_mut();
        let entries = entries.take_while(|entry| entry.name == id.alias);
        let recent = entries.filter_map(|entry| entry.recent.get_mut(&id.target));
        recent.chain(self.totals.get_mut(id)).for_each(change);
    }

    fn drop_stray_rewrites(&mut self, before: Option<&Config>, now: Time) {
        let find = |config: Option<&Config>, name: &str| {
            let pool = config?.pools.iter().find(|pool| pool.name == name)?;
            has_rewrites(pool).then(|| pool.discovery.clone())
        };
        let is_stray = |name: &String, _: &mut Rewrites| {
            let source = find(self.config.as_deref(), name);
            source.is_none() || (before.is_some() && source != find(before, name))
        };
        match self.live.rewrites.extract_if(.., is_stray).count() {
            0 => self.index(),
            _ => self.publish(now),
        }
    }

    fn publish(&mut self, now: Time) {
        self.update = AliasUpdate {
            // From the clock, so that it also exceeds the versions of earlier shims.
            version: self.update.version.saturating_add(1).max(now.as_nanos()),
            json: json!(self.live).to_string(),
        };
        self.index();
    }

    /// Lists the aliases in force, in order of name. What has not changed keeps its figures.
    fn index(&mut self) {
        self.checked = None;
        let document = self.config.iter().flat_map(|config| &config.aliases);
        let document = document.map(|(name, alias)| (&**name, (Source::Config, alias)));
        let overrides = self.live.overrides.iter();
        let overrides = overrides.map(|(name, alias)| (&**name, (Source::Api, alias)));
        let own = BTreeMap::from_iter(document.chain(overrides));
        let rewrites = self.live.rewrites.values().flat_map(|rewrites| {
            let exact = rewrites.exact.iter().map(|(name, alias)| (&**name, alias));
            let exact = exact.filter(|(name, _)| !own.contains_key(name));
            exact.chain(rewrites.catch_all.iter().map(|alias| (WILDCARD, alias)))
        });
        let mut all =
            Vec::from_iter(rewrites.map(|(name, alias)| (name, (Source::Rewrite, alias))));
        all.extend(own);
        all.sort_by_key(|(name, _)| *name);

        let entries = std::mem::take(&mut self.in_force);
        let mut totals = std::mem::take(&mut self.totals);
        for (name, (source, alias)) in all {
            let labels = || alias.all().map(|target| target.label(name));
            for target in labels() {
                let alias = name.into();
                let id = TargetId { alias, target };
                let kept = totals.remove(&id);
                self.totals.entry(id).or_insert(kept.unwrap_or_default());
            }
            let same = entries
                .iter()
                .find(|it| it.name == name && it.alias == *alias);
            let fresh = || labels().map(|label| (label, Totals::default())).collect();
            self.in_force.push(Entry {
                name: name.into(),
                source,
                alias: alias.clone(),
                recent: same.map_or_else(fresh, |same| same.recent.clone()),
            });
        }
    }
}

fn has_rewrites(pool: &PoolConfig) -> bool {
    matches!(&pool.discovery, Some(Discovery::Kubernetes(it)) if it.inference_pool.is_some())
}

/// The first rule for a name wins.
fn add_rule(rewrites: &mut Rewrites, pool: &PoolConfig, rule: &Rewrite) -> Result<(), ConfigError> {
    let alias = Alias::of_rewrite(pool, &rule.targets)?;
    (rule.models.iter()).try_for_each(|name| Alias::check_name(name))?;
    if rewrites.exact.len() + rule.models.len() > MAX_ALIASES {
        let message = format!("a pool's rewrites may have {MAX_ALIASES} names");
        return Err(ConfigError::Syntax(message));
    }
    for name in &rule.models {
        (rewrites.exact.entry(name.clone())).or_insert_with(|| alias.clone());
    }
    if rule.models.is_empty() {
        rewrites.catch_all.get_or_insert(alias);
    }
    Ok(())
}
