//! Follows the InferenceObjectives and InferenceModelRewrites that are attached to a pool.
//!
//! They are optional: a kind that the cluster lacks, or that the shim may not list, has no objects.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::select_all;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::Config as Filter;
use kube::{Api, Client};
use warmpath_control::discovery::Update;
use warmpath_control::{PoolEvent, Rewrite};

use super::specs::{self, OBJECTIVE, Pool, REWRITE};
use super::watch::Watch;

/// llm-d's group, and the older one of the Gateway API Inference Extension.
const GROUPS: [&str; 2] = ["llm-d.ai", "inference.networking.x-k8s.io"];
const VERSION: &str = "v1alpha2";

pub struct Attached {
    watches: Vec<(ApiResource, Watch<DynamicObject>)>,
    /// What was last published.
    objectives: Option<BTreeMap<String, i32>>,
    rewrites: Option<Vec<Rewrite>>,
    has_warned: bool,
}

impl Attached {
    pub fn start(client: &Client) -> Self {
        let watch = |kind, group| {
            let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(group, VERSION, kind));
            let api = Api::default_namespaced_with(client.clone(), &kind);
            (kind.clone(), Watch::start(api, kind, Filter::default()))
        };
        let kinds = [OBJECTIVE, REWRITE].into_iter();
        let watches = kinds.flat_map(|kind| GROUPS.map(|group| watch(kind, group)));
        Self {
            watches: watches.collect(),
            objectives: None,
            rewrites: None,
            has_warned: false,
        }
    }

    /// Waits until each kind has been listed, or has failed to be.
    pub async fn tried(&mut self) {
        for (_, watch) in &mut self.watches {
            watch.changed().await;
        }
    }

    pub async fn changed(&mut self) {
        let watches = self.watches.iter_mut();
        select_all(watches.map(|(_, watch)| watch.changed().boxed())).await;
    }

    /// Hands over whatever has changed for `pool`, and returns a problem if there is one.
    pub fn publish(&mut self, pool: &Pool, handle: impl Fn(PoolEvent)) -> Option<String> {
        let mut problems = self.review(pool.name);
        if let Some(objects) = self.objects(OBJECTIVE) {
            let objectives = specs::objectives(pool, &objects, &mut problems);
            if self.objectives.replace(objectives.clone()).as_ref() != Some(&objectives) {
                handle(PoolEvent::Discovered(Update::Objectives(objectives)));
            }
        }
        if let Some(objects) = self.objects(REWRITE) {
            let rewrites = specs::rewrites(pool, &objects, &mut problems);
            if self.rewrites.replace(rewrites.clone()).as_ref() != Some(&rewrites) {
                handle(PoolEvent::Rewrites(rewrites));
            }
        }
        problems.into_iter().next()
    }

    /// The watches' problems. A missing permission is only logged, unless it was taken away.
    fn review(&mut self, pool: &str) -> Vec<String> {
        let mut problems = Vec::new();
        for (ApiResource { plural, group, .. }, watch) in &self.watches {
            let status = watch.status();
            if status.is_forbidden() && !status.is_listed {
                if !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!(
                        "to follow the objectives and model rewrites of {pool}, the shim must be allowed to list and watch {plural}.{group}; see examples/kubernetes/rbac.yaml"
                    );
                }
            } else if !status.is_undefined() {
                let problem = |cause| format!("cannot read {plural}.{group}: {cause}");
                problems.extend(status.problem.map(problem));
            }
        }
        problems
    }

    /// The objects of a kind, in the order of [`GROUPS`]. `None` while some may be missing.
    fn objects(&self, kind: &str) -> Option<Vec<Arc<DynamicObject>>> {
        let mut objects = Vec::new();
        for (_, watch) in self.watches.iter().filter(|(of, _)| of.kind == kind) {
            let status = watch.status();
            let has_none = status.is_forbidden() || status.is_undefined();
            objects.extend(watch.objects().or(has_none.then(Vec::new))?);
        }
        Some(objects)
    }
}
