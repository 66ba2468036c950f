//! The HTTP requests that a worker makes itself. No gateway carries them, so they go straight to a replica.

use std::cell::RefCell;
use std::net::SocketAddr;

use hashbrown::HashMap;
use reqwest::RequestBuilder;
use warmpath_core::config::ReplicaUrl;
use warmpath_core::exchange::{Call, DESTINATION_HEADER, MAX_CALL_REPLY_BYTES};

use crate::engine;
use crate::shim::ShimHandle;
use crate::system::net;

/// Replicas come and go, so the clients are dropped when there are this many.
const MAX_CLIENTS: usize = 4096;

pub struct Caller {
    shim: ShimHandle,
    ca_file: Option<String>,
    clients: RefCell<HashMap<(SocketAddr, String), reqwest::Client>>,
}

impl Caller {
    pub fn new(shim: ShimHandle, ca_file: Option<String>) -> Self {
        Self {
            shim,
            ca_file,
            clients: RefCell::default(),
        }
    }

    /// `None` if the call is malformed, or is not for a replica.
    pub fn prepare(&self, call: &Call) -> Option<RequestBuilder> {
        let header = |wanted| {
            let (_, value) = call.headers.iter().find(|(name, _)| name == wanted)?;
            Some(value.as_str())
        };
        let address = header(DESTINATION_HEADER)?.parse().ok()?;
        let origin = self.shim.origin_at(address)?;
        // Anything else would become a part of the URL's host.
        let path = header(":path").filter(|path| path.starts_with('/'))?;
        let mut request = self
            .client(address, &origin)?
            .request(header(":method")?.parse().ok()?, format!("{origin}{path}"))
            .body(call.body.clone());
        for (name, value) in &call.headers {
            if !name.starts_with(':') && name != "host" {
                request = request.header(name, value);
            }
        }
        Some(match call.timeout.is_zero() {
            true => request,
            false => request.timeout(call.timeout),
        })
    }

    fn client(&self, address: SocketAddr, origin: &ReplicaUrl) -> Option<reqwest::Client> {
        let (mut clients, key) = (self.clients.borrow_mut(), (address, origin.to_string()));
        if let Some(client) = clients.get(&key) {
            return Some(client.clone());
        } else if clients.len() == MAX_CLIENTS {
            clients.clear();
        }
        let builder = engine::client_builder(origin, address, self.ca_file.as_deref());
        let client = builder.ok()?.build().ok()?;
        clients.insert(key, client.clone());
        Some(client)
    }
}

/// The reply's status and body. The status is 0 if there was no whole reply.
pub async fn send(request: RequestBuilder) -> (u16, Vec<u8>) {
    let exchange = async {
        let reply = request.send().await?;
        let status = reply.status().as_u16();
        let body = net::read_body(reply, MAX_CALL_REPLY_BYTES).await?;
        reqwest::Result::Ok((status, body))
    };
    exchange.await.unwrap_or_default()
}
