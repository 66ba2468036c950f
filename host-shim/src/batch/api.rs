//! Where the Files and Batch APIs are served, and how each place knows a client's address.

use std::net::SocketAddr;

use anyhow::Result;
use axum::Router;
use axum::extract::{ConnectInfo, Request};
use axum::middleware::map_request;
use tokio::net::{TcpListener, UnixListener};
use warmpath_batch::ClientAddress;

use crate::system::net;

/// Envoy writes the client's `ip:port` in this header, over any value of the client's.
pub const CLIENT_ADDRESS_HEADER: &str = "x-warmpath-client-address";

pub enum ApiListener {
    /// A private socket, which only this proxy's Envoy calls.
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl ApiListener {
    pub(super) fn bind(address: SocketAddr) -> Result<Self> {
        let listener = net::listen(address, "--batch-listen")?;
        tracing::info!("batch API on http://{}", listener.local_addr()?);
        Ok(Self::Tcp(listener))
    }

    pub(super) async fn serve(self, routes: Router) {
        // `serve` retries failed accepts and never returns.
        let _ = match self {
            Self::Unix(listener) => {
                axum::serve(listener, routes.layer(map_request(note_forwarded))).await
            }
            Self::Tcp(listener) => {
                let routes = routes.layer(map_request(note_peer));
                axum::serve(
                    listener,
                    routes.into_make_service_with_connect_info::<SocketAddr>(),
                )
                .await
            }
        };
    }
}

async fn note_forwarded(mut request: Request) -> Request {
    let header = request.headers().get(CLIENT_ADDRESS_HEADER);
    if let Some(address) = header.and_then(|it| it.to_str().ok()).map(String::from) {
        request.extensions_mut().insert(ClientAddress(address));
    }
    request
}

async fn note_peer(ConnectInfo(peer): ConnectInfo<SocketAddr>, mut request: Request) -> Request {
    request
        .extensions_mut()
        .insert(ClientAddress(peer.to_string()));
    request
}
