//! The tenant of a request whose headers are not trusted: the address that it came from.
//!
//! A client can invent any header, and also an API key, since only an engine could tell and the
//! request has not reached one. It picks its port as well, and the lower half of an IPv6 address.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::hint;
use crate::model::{CLIENT_ADDRESS, Headers, Request};

/// Where Envoy notes the client's address as it sends a request on.
const EXTERNAL_ADDRESS: &str = "x-envoy-external-address";

pub(super) fn of_client(headers: Headers<'_>, request: &Request) -> Option<String> {
    match request.tried.is_empty() {
        true => of_peer(&hint::<String>(headers, CLIENT_ADDRESS)?),
        // One that is decided again comes from Envoy itself.
        false => hint(headers, EXTERNAL_ADDRESS).map(name),
    }
}

pub(super) fn of_peer(peer: &str) -> Option<String> {
    let peer: SocketAddr = peer.parse().ok()?;
    // An address without a port is one that Envoy took from a header, such as `x-forwarded-for`.
    (peer.port() != 0).then(|| name(peer.ip()))
}

fn name(address: IpAddr) -> String {
    match address.to_canonical() {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).to_string(),
    }
}
