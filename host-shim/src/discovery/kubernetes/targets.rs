//! Turns Kubernetes objects into the entries of a list of replicas.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodCondition};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};
use kube::ResourceExt;
use kube::api::{Object, ObjectMeta, PartialObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};
use warmpath_core::config::{Kubernetes, Port};

const ROLE_LABEL: &str = "llm-d.ai/role";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// Annotations that list the ports on which a pod takes requests. The first one present counts.
const ACTIVE_PORTS: [&str; 2] = [
    "llm-d.ai/active-ports",
    "inference.networking.k8s.io/active-ports",
];
const DEFAULT_PORT_NAME: &str = "http";

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct InferencePool {
    pub selector: Selector,
    target_ports: Vec<TargetPort>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Selector {
    pub match_labels: BTreeMap<String, String>,
}

#[derive(Deserialize, PartialEq)]
struct TargetPort {
    number: u16,
}

/// The few fields of a pod that matter here. The whole type is slow to compile and to parse.
type PodSummary = Object<PodSpec, PodStatus>;

#[derive(Clone, Debug, Deserialize)]
pub struct PodSpec {
    #[serde(rename = "nodeName")]
    node: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct PodStatus {
    #[serde(rename = "podIP")]
    ip: Option<String>,
    conditions: Option<Vec<PodCondition>>,
}

/// What is known of a pod, from its own object or from an endpoint.
struct Host<'a> {
    ip: &'a str,
    name: Option<&'a String>,
    node: Option<&'a String>,
    zone: Option<&'a String>,
    metadata: Option<&'a ObjectMeta>,
}

/// Also returns a problem if a slice had to be left out.
pub fn of_service(
    config: &Kubernetes,
    slices: &[Arc<EndpointSlice>],
    pods: &[Arc<PartialObjectMeta<Pod>>],
) -> (Vec<Value>, Option<String>) {
    // A dual-stack Service lists each pod under both address families.
    let has_ipv4 = |it: &Arc<EndpointSlice>| it.address_type == "IPv4" && !it.endpoints.is_empty();
    let family = match slices.iter().any(has_ipv4) {
        true => "IPv4",
        false => "IPv6",
    };
    let slices = Vec::from_iter(slices.iter().filter(|it| it.address_type == family));
    let wanted = config.port.clone().unwrap_or_else(|| default_port(&slices));
    let pods = pods.iter().map(|pod| (&pod.metadata.name, &pod.metadata));
    let pods = HashMap::<_, _>::from_iter(pods);

    let (mut targets, mut skipped) = (BTreeMap::new(), BTreeSet::new());
    for slice in slices {
        let port = port_in(slice, &wanted);
        for endpoint in slice.endpoints.iter().filter(|it| is_ready(it)) {
            let (Some(port), Some(ip)) = (port, endpoint.addresses.first()) else {
                skipped.insert(slice.name_any());
                continue;
            };
            let pod = endpoint.target_ref.as_ref();
            let host = Host {
                ip,
                name: pod.and_then(|pod| pod.name.as_ref()),
                node: endpoint.node_name.as_ref(),
                zone: endpoint.zone.as_ref(),
                metadata: pod.and_then(|pod| pods.get(&pod.name).copied()),
            };
            // An endpoint is in two slices while it moves between them.
            targets.extend(host.target(config, port));
        }
    }
    let problem = skipped.first().map(|slice| {
        let cause = "lacks the Service's port; set `port` to its name or number";
        format!("the EndpointSlice {slice} is skipped, as it {cause}")
    });
    (targets.into_values().collect(), problem)
}

pub fn of_pool(config: &Kubernetes, pool: &InferencePool, pods: &[Arc<PodSummary>]) -> Vec<Value> {
    let hosts = pods.iter().filter_map(|pod| {
        let status = pod.status.as_ref()?;
        let mut conditions = status.conditions.iter().flatten();
        conditions.find(|condition| condition.type_ == "Ready" && condition.status == "True")?;
        Some(Host {
            ip: status.ip.as_ref()?,
            name: pod.metadata.name.as_ref(),
            node: pod.spec.node.as_ref(),
            zone: None,
            metadata: Some(&pod.metadata),
        })
    });
    let targets = hosts.flat_map(|host| {
        let ports = pool.target_ports.iter();
        ports.filter_map(move |port| host.target(config, port.number))
    });
    BTreeMap::from_iter(targets).into_values().collect()
}

/// With `publishNotReadyAddresses`, `ready` is always true, so the other two conditions count too.
fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions.as_ref().is_none_or(|it| {
        it.ready != Some(false) && it.serving != Some(false) && it.terminating != Some(true)
    })
}

/// Looks at all slices, because a slice whose pods lack the engine's port may list only a metrics
/// port.
fn default_port(slices: &[&Arc<EndpointSlice>]) -> Port {
    let ports = slices.iter().flat_map(|slice| slice.ports.iter().flatten());
    let names = Vec::from_iter(BTreeSet::from_iter(ports.map(name_of)));
    Port::Name(match names[..] {
        [only] => only.into(),
        _ => DEFAULT_PORT_NAME.into(),
    })
}

fn port_in(slice: &EndpointSlice, wanted: &Port) -> Option<u16> {
    match wanted {
        Port::Number(number) => Some(*number),
        Port::Name(name) => {
            let mut ports = slice.ports.iter().flatten();
            let named = ports.find(|it| name_of(it) == name);
            // A template may have put a number in quotes.
            named.map_or(name.parse().ok(), |it| it.port?.try_into().ok())
        }
    }
}

fn name_of(port: &EndpointPort) -> &str {
    port.name.as_deref().unwrap_or_default()
}

impl Host<'_> {
    /// `None` if the pod takes no requests on `port`.
    fn target(&self, config: &Kubernetes, port: u16) -> Option<(SocketAddr, Value)> {
        if self.metadata.is_some_and(|pod| !serves_on(pod, port)) {
            return None;
        }
        let address = SocketAddr::new(self.ip.parse::<IpAddr>().ok()?, port);
        let scheme = match config.server_name {
            Some(_) => "https",
            None => "http",
        };
        let label = |key| self.metadata?.labels.as_ref()?.get(key);
        let labels = [
            self.node,
            self.zone.or(label(ZONE_LABEL)),
            label(ROLE_LABEL),
        ];
        let [node, zone, role] = labels.map(|label| label.filter(|label| !label.is_empty()));
        let target = json!({
            "url": format!("{scheme}://{address}"),
            "id": self.name.map(|pod| format!("{pod}:{port}")),
            "server_name": config.server_name, "node": node, "zone": zone, "role": role,
        });
        Some((address, target))
    }
}

fn serves_on(pod: &ObjectMeta, port: u16) -> bool {
    let active = ACTIVE_PORTS
        .iter()
        .find_map(|key| pod.annotations.as_ref()?.get(*key));
    pod.deletion_timestamp.is_none()
        && active.is_none_or(|list| list.split(',').any(|it| it.trim().parse() == Ok(port)))
}
