//! The ready endpoints of a Service, or the ready pods of an InferencePool.
//!
//! After a broken watch it lists again. A list replaces the targets only once it is whole.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::{EndpointPort, EndpointSlice};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::watch;
use warmpath_core::config::{Kubernetes, Port};

use super::{Report, Update};

const ROLE_LABEL: &str = "llm-d.ai/role";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// A watch whose connection died unseen is noticed after this many seconds.
const WATCH_SECONDS: u32 = 60;
const RELIST_DELAY: Duration = Duration::from_secs(1);

pub async fn follow(config: &Kubernetes, report: Report<'_>) -> Result<()> {
    let access = match &config.kubeconfig {
        Some(path) => {
            kube::Config::from_custom_kubeconfig(
                Kubeconfig::read_from(path)?,
                &KubeConfigOptions::default(),
            )
            .await?
        }
        None => kube::Config::infer().await?,
    };
    let cluster = Cluster {
        namespace: config
            .namespace
            .as_ref()
            .unwrap_or(&access.default_namespace)
            .clone(),
        client: Client::try_from(access)?,
        config,
        report,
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
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct InferencePool {
    selector: Selector,
    target_ports: Vec<TargetPort>,
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct Selector {
    match_labels: BTreeMap<String, String>,
}

#[derive(Clone, Deserialize, PartialEq)]
struct TargetPort {
    number: u16,
}

impl Cluster<'_> {
    async fn follow_service(&self, service: &str) {
        let slices = Api::<EndpointSlice>::namespaced(self.client.clone(), &self.namespace);
        let labels =
            watcher::Config::default().labels(&format!("kubernetes.io/service-name={service}"));
        self.watch(slices, (), labels, |slices| {
            self.publish(self.endpoints(slices))
        })
        .await;
    }

    async fn follow_inference_pool(&self, name: &str) {
        let kind = GroupVersionKind::gvk("inference.networking.k8s.io", "v1", "InferencePool");
        let kind = ApiResource::from_gvk(&kind);
        let pools =
            Api::<DynamicObject>::namespaced_with(self.client.clone(), &self.namespace, &kind);
        let named = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let (latest, mut specs) = watch::channel(None);
        let follow_spec = self.watch(pools, kind, named, |pools| {
            let spec = pools
                .first()
                .context("it does not exist")
                .and_then(|pool| Ok(InferencePool::deserialize(&pool.data["spec"])?));
            match spec {
                Ok(spec) => drop(latest.send_replace(Some(spec))),
                Err(error) => (self.report)(Update::Trouble(Some(format!(
                    "cannot read the InferencePool {name}: {error}"
                )))),
            }
        });
        let follow_pods = async {
            loop {
                let spec = specs.borrow_and_update().clone();
                tokio::select! {
                    () = self.follow_pods(spec) => {}
                    _ = specs.changed() => {}
                }
            }
        };
        tokio::join!(follow_spec, follow_pods);
    }

    async fn follow_pods(&self, spec: Option<InferencePool>) {
        let Some(spec) = spec else {
            return std::future::pending().await;
        };
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace);
        let labels = watcher::Config::default()
            .labels_from(&spec.selector.match_labels.into_iter().collect());
        self.watch(pods, (), labels, |pods| {
            let targets = pods.iter().flat_map(|pod| {
                spec.target_ports
                    .iter()
                    .filter_map(|port| self.pod(pod, port.number))
            });
            self.publish(Ok(targets.collect()));
        })
        .await;
    }

    /// Calls `changed` with all the objects after each change, for ever.
    async fn watch<K>(
        &self,
        api: Api<K>,
        kind: K::DynamicType,
        filter: watcher::Config,
        changed: impl Fn(&[Arc<K>]),
    ) where
        K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
        K::DynamicType: Clone + Eq + std::hash::Hash,
    {
        let mut writer = Writer::new(kind);
        loop {
            // In a rollout changes come in bursts, and each costs a pass over all objects.
            let events = watcher(api.clone(), filter.clone().timeout(WATCH_SECONDS));
            let mut bursts = events.try_ready_chunks(256).boxed();
            while let Some(burst) = bursts.next().await {
                let events = match burst {
                    Ok(events) => events,
                    Err(error) => {
                        (self.report)(Update::Trouble(Some(error.1.to_string())));
                        break;
                    }
                };
                events
                    .iter()
                    .for_each(|event| writer.apply_watcher_event(event));
                if events
                    .iter()
                    .any(|event| !matches!(event, Event::Init | Event::InitApply(_)))
                {
                    changed(&writer.as_reader().state());
                }
            }
            tokio::time::sleep(RELIST_DELAY).await;
        }
    }

    fn publish(&self, targets: Result<Vec<Value>>) {
        (self.report)(Update::Trouble(
            targets.as_ref().err().map(ToString::to_string),
        ));
        if let Ok(mut targets) = targets {
            targets.sort_by(|a, b| a["url"].as_str().cmp(&b["url"].as_str()));
            // An endpoint is in two slices while it moves between them.
            targets.dedup_by(|a, b| a["url"] == b["url"]);
            (self.report)(Update::Targets(targets.into()));
        }
    }

    fn endpoints(&self, slices: &[Arc<EndpointSlice>]) -> Result<Vec<Value>> {
        // A Service of both families lists each pod in each.
        let has_ipv4 = slices.iter().any(|slice| slice.address_type == "IPv4");
        let family = if has_ipv4 { "IPv4" } else { "IPv6" };
        let mut targets = Vec::new();
        for slice in slices.iter().filter(|slice| slice.address_type == family) {
            for endpoint in &slice.endpoints {
                if endpoint
                    .conditions
                    .as_ref()
                    .and_then(|conditions| conditions.ready)
                    == Some(false)
                {
                    continue;
                }
                let port = self.port(slice.ports.as_deref().unwrap_or_default())?;
                let pod = endpoint
                    .target_ref
                    .as_ref()
                    .and_then(|pod| pod.name.as_deref());
                let place = [endpoint.node_name.as_ref(), endpoint.zone.as_ref(), None];
                targets.extend(
                    endpoint
                        .addresses
                        .first()
                        .and_then(|ip| self.target(ip, port, pod, place)),
                );
            }
        }
        Ok(targets)
    }

    fn port(&self, ports: &[EndpointPort]) -> Result<u16> {
        let named = |name: &str| ports.iter().find(|port| port.name.as_deref() == Some(name));
        let port = match (&self.config.port, ports) {
            (Some(Port::Number(number)), _) => return Ok(*number),
            (Some(Port::Name(name)), _) => named(name),
            (None, [only]) => Some(only),
            (None, _) => named("http"),
        };
        port.and_then(|port| port.port?.try_into().ok())
            .context("cannot tell the Service's port; set `port` to its name or number")
    }

    fn pod(&self, pod: &Pod, port: u16) -> Option<Value> {
        let status = pod
            .status
            .as_ref()
            .filter(|_| pod.metadata.deletion_timestamp.is_none())?;
        let mut conditions = status.conditions.iter().flatten();
        conditions.find(|condition| condition.type_ == "Ready" && condition.status == "True")?;
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
        let place = [
            node,
            pod.labels().get(ZONE_LABEL),
            pod.labels().get(ROLE_LABEL),
        ];
        self.target(
            status.pod_ip.as_ref()?,
            port,
            pod.metadata.name.as_deref(),
            place,
        )
    }

    fn target(
        &self,
        ip: &str,
        port: u16,
        pod: Option<&str>,
        place: [Option<&String>; 3],
    ) -> Option<Value> {
        let address = SocketAddr::new(ip.parse::<IpAddr>().ok()?, port);
        let server_name = &self.config.server_name;
        let scheme = if server_name.is_some() {
            "https"
        } else {
            "http"
        };
        let [node, zone, role] = place.map(|label| label.filter(|label| !label.is_empty()));
        Some(json!({
            "url": format!("{scheme}://{address}"),
            "id": pod.map(|pod| format!("{pod}:{port}")),
            "server_name": server_name, "node": node, "zone": zone, "role": role,
        }))
    }
}
