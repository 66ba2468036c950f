//! The ready endpoints of a Service, or the ready pods of an InferencePool.

mod targets;
mod watch;

use std::pin::pin;

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, PartialObjectMeta};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher;
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::Value;
use warmpath_core::config::Kubernetes;

use self::targets::InferencePool;
use self::watch::{View, views};
use super::{Report, Update};

pub async fn follow(config: &Kubernetes, report: Report<'_>) -> Result<()> {
    let mut access = match &config.kubeconfig {
        Some(path) => {
            kube::Config::from_custom_kubeconfig(
                Kubeconfig::read_from(path)?,
                &KubeConfigOptions::default(),
            )
            .await?
        }
        None => kube::Config::infer().await?,
    };
    // It would ask an overloaded server fifteen times more, at first within milliseconds, and unseen.
    access.default_retry = false;
    let mut cluster = Cluster {
        namespace: config
            .namespace
            .as_ref()
            .unwrap_or(&access.default_namespace)
            .clone(),
        client: Client::try_from(access)?,
        config,
        report,
        published: None,
    };
    if let Some(service) = &config.service {
        cluster.follow_service(service).await;
    } else if let Some(pool) = &config.inference_pool {
        cluster.follow_inference_pool(pool).await;
    }
    Ok(())
}

struct Cluster<'a> {
    client: Client,
    namespace: String,
    config: &'a Kubernetes,
    report: Report<'a>,
    /// The last trouble and targets. Most changes to pods change neither.
    published: Option<(Option<String>, Option<Vec<Value>>)>,
}

impl Cluster<'_> {
    async fn follow_service(&mut self, service: &str) {
        let api = Api::<EndpointSlice>::namespaced(self.client.clone(), &self.namespace);
        let labels =
            watcher::Config::default().labels(&format!("kubernetes.io/service-name={service}"));
        let mut slice_views = pin!(views(api, (), labels));
        // A slice has none of its pods' labels. The Service's selector would take another permission.
        let api = Api::<PartialObjectMeta<Pod>>::namespaced(self.client.clone(), &self.namespace);
        let mut pod_views = pin!(views(api, (), watcher::Config::default()));

        let (mut slices, mut pods) = (View::default(), View::default());
        loop {
            tokio::select! {
                Some(view) = slice_views.next() => slices = view,
                Some(view) = pod_views.next() => {
                    if view.is_forbidden && !pods.is_forbidden {
                        tracing::warn!("the pods of {service} have no roles until the shim may list and watch pods");
                    }
                    pods = view;
                }
            }
            // Until its pod has been read, an engine that only prefills would be sent whole requests.
            let has_pods = pods.objects.is_some() || pods.is_forbidden || pods.failures > 1;
            let listed = slices.objects.as_ref().filter(|_| has_pods).map(|slices| {
                let pods = pods.objects.as_deref().unwrap_or_default();
                targets::of_service(self.config, slices, pods)
            });
            let (targets, skipped) = listed.unzip();
            let of_pods = pods.trouble.clone().filter(|_| !pods.is_forbidden);
            let trouble = slices.trouble.clone().or(of_pods).or(skipped.flatten());
            self.publish(trouble, targets);
        }
    }

    async fn follow_inference_pool(&mut self, name: &str) {
        let kind = GroupVersionKind::gvk("inference.networking.k8s.io", "v1", "InferencePool");
        let kind = ApiResource::from_gvk(&kind);
        let api =
            Api::<DynamicObject>::namespaced_with(self.client.clone(), &self.namespace, &kind);
        let named = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let mut pool_views = pin!(views(api, kind, named));
        let mut pod_views = futures::stream::pending().boxed();

        // While the pool cannot be read, its last selector is followed.
        let (mut spec, mut trouble, mut pods) = (None, None, View::default());
        loop {
            tokio::select! {
                Some(view) = pool_views.next() => match read_spec(view) {
                    Ok(read) => {
                        trouble = None;
                        if spec.as_ref() != Some(&read) {
                            let api = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
                            let labels = read.selector.match_labels.clone().into_iter().collect();
                            let labels = watcher::Config::default().labels_from(&labels);
                            pod_views = views(api, (), labels).boxed();
                            (spec, pods) = (Some(read), View::default());
                        }
                    }
                    Err(error) => trouble = Some(format!("cannot read the InferencePool {name}: {error}")),
                },
                Some(view) = pod_views.next() => pods = view,
            }
            let listed = spec.as_ref().zip(pods.objects.as_ref());
            let targets = listed.map(|(spec, pods)| targets::of_pool(self.config, spec, pods));
            self.publish(trouble.clone().or(pods.trouble.clone()), targets);
        }
    }

    fn publish(&mut self, trouble: Option<String>, targets: Option<Vec<Value>>) {
        let (known_trouble, known_targets) = self.published.take().unzip();
        if known_trouble.as_ref() != Some(&trouble) {
            (self.report)(Update::Trouble(trouble.clone()));
        }
        if let Some(new) = &targets
            && known_targets.as_ref() != Some(&targets)
        {
            (self.report)(Update::Targets(new.clone().into()));
        }
        self.published = Some((trouble, targets));
    }
}

fn read_spec(pools: View<DynamicObject>) -> Result<InferencePool> {
    if let Some(trouble) = pools.trouble {
        anyhow::bail!(trouble);
    }
    let pools = pools.objects.unwrap_or_default();
    let pool = pools.first().context("it does not exist")?;
    Ok(InferencePool::deserialize(&pool.data["spec"])?)
}
