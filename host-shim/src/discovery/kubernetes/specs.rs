//! Reads InferenceObjectives and InferenceModelRewrites.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use warmpath_control::Rewrite;
use warmpath_core::config::{Alias, DEFAULT_POOL, PoolConfig};

pub const POOL_GROUP: &str = "inference.networking.k8s.io";
pub const POOL_KIND: &str = "InferencePool";
pub const OBJECTIVE: &str = "InferenceObjective";
pub const REWRITE: &str = "InferenceModelRewrite";
/// They are all sent to the filters with each change of the replicas.
const MAX_OBJECTIVES: usize = 1024;

/// What a resource can know an InferencePool by.
pub struct Pool<'a> {
    pub name: &'a str,
    pub labels: BTreeMap<String, String>,
}

/// The part of a spec that says which pools it is for.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Attachment {
    pool_ref: Option<PoolRef>,
    pool_refs: Vec<PoolRef>,
    pool_selector: Option<LabelSelector>,
}

#[derive(Deserialize)]
struct PoolRef {
    group: Option<String>,
    kind: Option<String>,
    name: String,
}

#[derive(Deserialize)]
struct ObjectiveSpec {
    priority: Option<i32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RewriteSpec {
    rules: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rule {
    matches: Vec<Match>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Match {
    model: ModelMatch,
}

#[derive(Deserialize)]
struct ModelMatch {
    /// Read only so that a type that is added later is not taken for this one.
    #[serde(rename = "type")]
    _type: Option<MatchType>,
    value: String,
}

#[derive(Deserialize)]
enum MatchType {
    Exact,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Target {
    model_rewrite: String,
    weight: Option<u32>,
}

/// The priorities by name. Of two objects with one name, the first counts.
pub fn objectives(
    pool: &Pool,
    objects: &[Arc<DynamicObject>],
    problems: &mut Vec<String>,
) -> BTreeMap<String, i32> {
    let mut priorities = BTreeMap::new();
    for (object, spec) in read::<ObjectiveSpec>(pool, objects, OBJECTIVE, problems) {
        let priority = spec.priority.unwrap_or(0);
        priorities.entry(object.name_any()).or_insert(priority);
    }
    if priorities.len() > MAX_OBJECTIVES {
        problems.push(format!(
            "only the first {MAX_OBJECTIVES} InferenceObjectives by name are followed"
        ));
    }
    priorities.into_iter().take(MAX_OBJECTIVES).collect()
}

/// The rules, with those of the oldest object first.
pub fn rewrites(
    pool: &Pool,
    objects: &[Arc<DynamicObject>],
    problems: &mut Vec<String>,
) -> Vec<Rewrite> {
    let mut specs = read::<RewriteSpec>(pool, objects, REWRITE, problems);
    specs.sort_by_key(|(object, _)| (object.creation_timestamp(), object.name_any()));
    let rules = specs.into_iter().flat_map(|(_, spec)| spec.rules);
    rules.map(rewrite).collect()
}

fn rewrite(rule: Rule) -> Rewrite {
    let target = |target: Target| (target.model_rewrite, target.weight.unwrap_or(1));
    Rewrite {
        models: rule.matches.into_iter().map(|it| it.model.value).collect(),
        targets: rule.targets.into_iter().map(target).collect(),
    }
}

/// Fails if a shim would skip an object of `kind` with this spec. Any other kind passes.
pub fn check_spec(kind: &str, spec: &Value) -> Result<()> {
    fn parse<T: DeserializeOwned>(spec: &Value) -> Result<T> {
        serde_path_to_error::deserialize(spec).map_err(|it| anyhow!("spec.{it}"))
    }
    if ![OBJECTIVE, REWRITE].contains(&kind) {
        return Ok(());
    }
    ensure!(spec.is_object(), "spec: must be a map");
    let to: Attachment = parse(spec)?;
    ensure!(
        to.pool_ref.is_some() || !to.pool_refs.is_empty() || to.pool_selector.is_some(),
        "spec.poolRef: missing; name the InferencePool that it is for"
    );
    if kind == OBJECTIVE {
        return parse::<ObjectiveSpec>(spec).map(drop);
    }
    let rules = parse::<RewriteSpec>(spec)?.rules.into_iter().map(rewrite);
    for (index, rule) in rules.enumerate() {
        let mut pool = PoolConfig::default();
        pool.name = DEFAULT_POOL.into();
        let names = rule.models.iter().try_for_each(|it| Alias::check_name(it));
        let alias = names.and_then(|()| Alias::of_rewrite(&pool, &rule.targets));
        alias.with_context(|| format!("spec.rules[{index}]"))?;
    }
    Ok(())
}

/// The objects that are attached to `pool`, with their specs. One that cannot be read is skipped.
fn read<'a, Spec: DeserializeOwned>(
    pool: &Pool,
    objects: &'a [Arc<DynamicObject>],
    kind: &str,
    problems: &mut Vec<String>,
) -> Vec<(&'a DynamicObject, Spec)> {
    let mut specs = Vec::new();
    for object in objects {
        let spec = &object.data["spec"];
        let is_attached = Attachment::deserialize(spec).is_ok_and(|it| it.includes(pool));
        if !is_attached || object.metadata.deletion_timestamp.is_some() {
            continue;
        }
        match Spec::deserialize(spec) {
            Ok(spec) => specs.push((&**object, spec)),
            Err(error) => problems.push(format!(
                "the {kind} {} is skipped: {error}",
                object.name_any()
            )),
        }
    }
    specs
}

impl Attachment {
    fn includes(self, pool: &Pool) -> bool {
        let names_it = |named: PoolRef| {
            named.name == pool.name
                && named.group.is_none_or(|group| group == POOL_GROUP)
                && named.kind.is_none_or(|kind| kind == POOL_KIND)
        };
        let selector = self.pool_selector.map(Selector::try_from);
        let selects_it = |it: Selector| !it.selects_all() && it.matches(&pool.labels);
        self.pool_refs
            .into_iter()
            .chain(self.pool_ref)
            .any(names_it)
            || selector.and_then(Result::ok).is_some_and(selects_it)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pool() -> Pool<'static> {
        let labels = [("tier".into(), "gold".into())].into();
        Pool {
            name: "llm",
            labels,
        }
    }

    /// An object for the pool `llm`, unless `spec` says otherwise.
    fn object(name: &str, year: u32, mut spec: Value) -> Arc<DynamicObject> {
        let mut keys = spec.as_object().unwrap().keys();
        if !keys.any(|key| key.starts_with("pool")) {
            spec["poolRef"] = json!({"name": "llm"});
        }
        let metadata =
            json!({"name": name, "creationTimestamp": format!("{year}-01-01T00:00:00Z")});
        Arc::new(serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
    }

    #[test]
    fn an_objective_counts_if_it_names_or_selects_the_pool() {
        let older_group = json!({"name": "llm", "group": "inference.networking.x-k8s.io"});
        for (spec, counts) in [
            (
                json!({"poolRef": {"name": "llm", "group": POOL_GROUP, "kind": POOL_KIND}}),
                true,
            ),
            (
                json!({"poolRefs": [{"name": "other"}, {"name": "llm"}]}),
                true,
            ),
            (
                json!({"poolSelector": {"matchLabels": {"tier": "gold"}}}),
                true,
            ),
            (json!({"poolRef": {"name": "other"}}), false),
            (json!({"poolRef": older_group}), false),
            (
                json!({"poolRef": {"name": "llm", "kind": "Service"}}),
                false,
            ),
            (
                json!({"poolSelector": {"matchLabels": {"tier": "lead"}}}),
                false,
            ),
            (json!({"poolSelector": {}}), false),
        ] {
            let found = objectives(&pool(), &[object("a", 2020, spec.clone())], &mut Vec::new());
            assert_eq!(found.get("a"), counts.then_some(&0), "{spec}");
        }
    }

    #[test]
    fn objectives_beyond_the_limit_are_left_out_with_a_problem() {
        let numbered = |number| object(&format!("{number:04}"), 2020, json!({}));
        let objects = Vec::from_iter((0..=MAX_OBJECTIVES).rev().map(numbered));
        let mut problems = Vec::new();
        let found = objectives(&pool(), &objects, &mut problems);
        assert_eq!(found.keys().next_back().unwrap(), "1023");
        assert!(problems[0].contains("only the first 1024"), "{problems:?}");
    }

    #[test]
    fn the_oldest_rewrite_comes_first_and_an_unreadable_one_is_named() {
        let rule = |model: Value, targets: Value| json!({"rules": [{"matches": [{"model": model}], "targets": targets}]});
        let even = json!([{"modelRewrite": "a"}, {"modelRewrite": "b"}]);
        let objects = [
            object(
                "all",
                2022,
                json!({"rules": [{"targets": [{"modelRewrite": "c", "weight": 7}]}]}),
            ),
            object(
                "odd",
                2020,
                rule(json!({"type": "Prefix", "value": "co"}), even.clone()),
            ),
            object(
                "old",
                2021,
                rule(json!({"type": "Exact", "value": "coder"}), even),
            ),
        ];
        let mut problems = Vec::new();
        let expected = [
            Rewrite {
                models: vec!["coder".into()],
                targets: vec![("a".into(), 1), ("b".into(), 1)],
            },
            Rewrite {
                models: Vec::new(),
                targets: vec![("c".into(), 7)],
            },
        ];
        assert_eq!(rewrites(&pool(), &objects, &mut problems), expected);
        assert!(
            problems[0].contains("odd is skipped: unknown variant `Prefix`"),
            "{problems:?}"
        );
    }
}
