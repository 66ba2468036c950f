//! Follows the ready endpoints of a Service, or the ready pods of an InferencePool with its
//! objectives and model rewrites.

mod attached;
mod specs;
mod targets;
mod watch;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::watcher::Config as Filter;
use kube::{Api, Client, Config, ResourceExt};
use serde::Deserialize;
use serde_json::Value;
use warmpath_control::PoolEvent;
use warmpath_control::discovery::Update;
use warmpath_core::config::Kubernetes;

use self::attached::Attached;
pub use self::specs::check_spec;
use self::specs::{POOL_GROUP, POOL_KIND, Pool};
use self::targets::InferencePool;
use self::watch::Watch;

pub async fn follow(config: &Kubernetes, handle: impl Fn(PoolEvent)) -> Result<()> {
    let mut access = match &config.kubeconfig {
        Some(path) => {
            let file = Kubeconfig::read_from(path)?;
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        None => Config::infer().await?,
    };
    // The client's own retries would call an overloaded server 15 more times, without telling us.
    access.default_retry = false;
    access.default_namespace = config.namespace.clone().unwrap_or(access.default_namespace);
    let client = Client::try_from(access)?;

    let report = |update| handle(PoolEvent::Discovered(update));
    // Most changes to pods change neither the problem nor the targets.
    let (mut last_problem, mut last_targets) = (None, None);
    let publish = |problem: Option<String>, targets: Option<Vec<Value>>| {
        if last_problem.as_ref() != Some(&problem) {
            report(Update::Trouble(last_problem.insert(problem).clone()));
        }
        if let Some(targets) = targets.filter(|new| last_targets.as_ref() != Some(new)) {
            report(Update::Targets(last_targets.insert(targets).clone().into()));
        }
    };
    match (&config.service, &config.inference_pool) {
        (Some(service), _) => follow_service(client, config, service, publish).await,
        (_, Some(pool)) => follow_inference_pool(client, config, pool, publish, &handle).await,
        _ => Ok(()),
    }
}

async fn follow_service(
    client: Client,
    config: &Kubernetes,
    service: &str,
    mut publish: impl FnMut(Option<String>, Option<Vec<Value>>),
) -> Result<()> {
    let filter = Filter::default().labels(&format!("kubernetes.io/service-name={service}"));
    let mut slices = Watch::start(Api::default_namespaced(client.clone()), (), filter);
    // A slice lacks its pods' labels, so the metadata of all pods is watched too. Reading the
    // Service's selector, to watch fewer, would need another permission.
    let mut pods = Watch::start(Api::default_namespaced(client), (), Filter::default());
    let mut was_forbidden = false;
    loop {
        tokio::select! {
            () = slices.changed() => {}
            () = pods.changed() => {}
        }
        let of_pods = pods.status();
        if of_pods.is_forbidden() && !was_forbidden {
            tracing::warn!(
                "the pods of {service} have no roles until the shim may list and watch pods"
            );
        }
        was_forbidden = of_pods.is_forbidden();
        // Until its pod has been read, a prefill replica would be sent whole requests.
        let has_pods = of_pods.is_listed || of_pods.is_forbidden() || of_pods.failures > 1;
        let listed = slices.objects().filter(|_| has_pods).map(|slices| {
            targets::of_service(config, &slices, &pods.objects().unwrap_or_default())
        });
        let (targets, skipped) = listed.unzip();
        let pods_problem = of_pods.problem.filter(|_| !was_forbidden);
        publish(
            slices
                .status()
                .problem
                .or(pods_problem)
                .or(skipped.flatten()),
            targets,
        );
    }
}

async fn follow_inference_pool(
    client: Client,
    config: &Kubernetes,
    name: &str,
    mut publish: impl FnMut(Option<String>, Option<Vec<Value>>),
    handle: impl Fn(PoolEvent),
) -> Result<()> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(POOL_GROUP, "v1", POOL_KIND));
    let filter = Filter::default().fields(&format!("metadata.name={name}"));
    let mut pools = Watch::<DynamicObject>::start(
        Api::default_namespaced_with(client.clone(), &kind),
        kind,
        filter,
    );
    let mut attached = Attached::start(&client);
    // A proxy that had its replicas first would be ready, and refuse the names that are rewritten.
    attached.tried().await;
    pools.changed().await;
    // While the pool cannot be read, the pods of its last known selector are followed.
    let mut followed = None;
    loop {
        let object = pools.objects().unwrap_or_default().pop();
        let labels = object.map(|it| it.labels().clone()).unwrap_or_default();
        let of_attached = attached.publish(&Pool { name, labels }, &handle);
        let spec = read_spec(&pools);
        let problem = spec.as_ref().err();
        let problem = problem.map(|error| format!("cannot read the InferencePool {name}: {error}"));
        if let Ok(spec) = spec
            && followed.as_ref().is_none_or(|(known, _)| *known != spec)
        {
            let kind = ApiResource::erase::<Pod>(&());
            let api = Api::default_namespaced_with(client.clone(), &kind);
            let labels = spec.selector.match_labels.clone().into_iter().collect();
            followed = Some((
                spec,
                Watch::start(api, kind, Filter::default().labels_from(&labels)),
            ));
        }
        let Some((spec, pods)) = &mut followed else {
            publish(problem, None);
            pools.changed().await;
            continue;
        };
        let targets = pods.objects().map(|it| targets::of_pool(config, spec, &it));
        publish(problem.or(pods.status().problem).or(of_attached), targets);
        tokio::select! {
            () = pools.changed() => {}
            () = attached.changed() => {}
            () = pods.changed() => {}
        }
    }
}

fn read_spec(pools: &Watch<DynamicObject>) -> Result<InferencePool> {
    if let Some(problem) = pools.status().problem {
        bail!(problem);
    }
    let pool = pools.objects().unwrap_or_default().pop();
    let pool = pool.context("it does not exist")?;
    Ok(InferencePool::deserialize(&pool.data["spec"])?)
}
