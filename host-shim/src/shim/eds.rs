//! Envoy's endpoint discovery service: all pools' replicas, and the re-entry listener below them.
//!
//! The filter always names the host, so every cluster that asks gets the same ones.

mod messages;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use prost::Message;
use prost_types::{Any, Struct};
use tonic::Streaming;
use warmpath_control::Assignment;
use warmpath_core::config::ReplicaUrl;

use self::messages::*;
use super::grpc::{self, Outbox};
use super::shared::{Shared, random};

const METHOD: &str = "/envoy.service.endpoint.v3.EndpointDiscoveryService/StreamEndpoints";
const RESOURCE_TYPE: &str = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment";

pub fn routes(shared: &Arc<Shared>) -> Router {
    grpc::route(METHOD, shared, serve)
}

async fn serve(
    shared: Arc<Shared>,
    mut inbox: Streaming<DiscoveryRequest>,
    outbox: Outbox<DiscoveryResponse>,
) {
    let stream = random() as u64;
    shared.update(|control, now| control.accept_hosts(stream, 0, now));
    exchange(&shared, stream, &mut inbox, &outbox).await;
    shared.update(|control, now| control.close_eds(stream, now));
}

async fn exchange(
    shared: &Shared,
    stream: u64,
    inbox: &mut Streaming<DiscoveryRequest>,
    outbox: &Outbox<DiscoveryResponse>,
) -> Option<()> {
    let mut hosts = shared.hosts.subscribe();
    let mut clusters = Vec::new();
    let mut sent = 0;
    loop {
        tokio::select! {
            request = inbox.message() => {
                let request = request.ok()??;
                match (request.error_detail, request.response_nonce.parse()) {
                    (Some(error), _) => tracing::error!("Envoy rejects the replicas: {}", error.message),
                    // A nonce may be left from a stream to an earlier shim.
                    (None, Ok(version)) if version <= sent => shared.update(|control, now| control.accept_hosts(stream, version, now)),
                    _ => {}
                }
                if request.resource_names != clusters {
                    clusters = request.resource_names;
                    sent = 0;
                }
            }
            Ok(()) = hosts.changed() => {}
        }
        let assignment = hosts.borrow_and_update().clone();
        if assignment.version > sent && !clusters.is_empty() {
            sent = assignment.version;
            outbox
                .send(Ok(response(&assignment, &clusters)))
                .await
                .ok()?;
        }
    }
}

fn response(assignment: &Assignment, clusters: &[String]) -> DiscoveryResponse {
    let resources = clusters.iter().map(|name| {
        let replicas = assignment.hosts.iter();
        let replicas = LocalityLbEndpoints {
            priority: 0,
            lb_endpoints: Vec::from_iter(replicas.map(|(it, url)| endpoint(*it, Some(url)))),
        };
        let reentry = LocalityLbEndpoints {
            priority: 1,
            lb_endpoints: Vec::from_iter(assignment.reentry.iter().map(|it| endpoint(*it, None))),
        };
        let cluster = ClusterLoadAssignment {
            cluster_name: name.clone(),
            endpoints: vec![replicas, reentry],
        };
        Any {
            type_url: RESOURCE_TYPE.into(),
            value: cluster.encode_to_vec(),
        }
    });
    DiscoveryResponse {
        version_info: assignment.version.to_string(),
        nonce: assignment.version.to_string(),
        type_url: RESOURCE_TYPE.into(),
        resources: resources.collect(),
    }
}

fn endpoint(address: SocketAddr, url: Option<&ReplicaUrl>) -> LbEndpoint {
    let socket_address = SocketAddress {
        address: address.ip().to_string(),
        port_value: address.port().into(),
    };
    // Envoy makes this the Host header, and with TLS also the server name, which has no port.
    let hostname = match url {
        Some(url) if url.is_tls() && url.tls_ip().is_none() => url.host().into(),
        Some(url) => url.authority(),
        None => String::new(),
    };
    let address = Address { socket_address };
    LbEndpoint {
        endpoint: Endpoint { address, hostname },
        metadata: url.filter(|url| url.is_tls()).map(tls_metadata),
    }
}

/// The metadata by which the cluster's `transport_socket_matches` recognise an https replica.
fn tls_metadata(url: &ReplicaUrl) -> Metadata {
    let ip = url
        .tls_ip()
        .map(|ip| ("tls_ip".into(), ip.to_string().into()));
    let fields = ip
        .into_iter()
        .chain([("tls".into(), true.into())])
        .collect();
    Metadata {
        filter_metadata: [("envoy.transport_socket_match".into(), Struct { fields })].into(),
    }
}
