//! The fields of Envoy's xDS messages that the shim uses, with the tags of Envoy's v3 API.
//!
//! The crate with all of Envoy's messages takes longer to compile than any other dependency.

use std::collections::HashMap;

use prost::Message;
use prost_types::{Any, Struct};

#[derive(Message)]
pub struct DiscoveryRequest {
    #[prost(string, repeated, tag = "3")]
    pub resource_names: Vec<String>,
    #[prost(string, tag = "5")]
    pub response_nonce: String,
    #[prost(message, optional, tag = "6")]
    pub error_detail: Option<tonic_types::Status>,
}

#[derive(Message)]
pub struct DiscoveryResponse {
    #[prost(string, tag = "1")]
    pub version_info: String,
    #[prost(message, repeated, tag = "2")]
    pub resources: Vec<Any>,
    #[prost(string, tag = "4")]
    pub type_url: String,
    #[prost(string, tag = "5")]
    pub nonce: String,
}

#[derive(Message)]
pub struct ClusterLoadAssignment {
    #[prost(string, tag = "1")]
    pub cluster_name: String,
    #[prost(message, repeated, tag = "2")]
    pub endpoints: Vec<LocalityLbEndpoints>,
}

#[derive(Message)]
pub struct LocalityLbEndpoints {
    #[prost(message, repeated, tag = "2")]
    pub lb_endpoints: Vec<LbEndpoint>,
    #[prost(uint32, tag = "5")]
    pub priority: u32,
}

#[derive(Message)]
pub struct LbEndpoint {
    #[prost(message, required, tag = "1")]
    pub endpoint: Endpoint,
    #[prost(message, optional, tag = "3")]
    pub metadata: Option<Metadata>,
}

#[derive(Message)]
pub struct Endpoint {
    #[prost(message, required, tag = "1")]
    pub address: Address,
    #[prost(string, tag = "3")]
    pub hostname: String,
}

#[derive(Message)]
pub struct Address {
    #[prost(message, required, tag = "1")]
    pub socket_address: SocketAddress,
}

#[derive(Message)]
pub struct SocketAddress {
    #[prost(string, tag = "2")]
    pub address: String,
    #[prost(uint32, required, tag = "3")]
    pub port_value: u32,
}

#[derive(Message)]
pub struct Metadata {
    #[prost(map = "string, message", tag = "1")]
    pub filter_metadata: HashMap<String, Struct>,
}
