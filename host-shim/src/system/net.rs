//! Listening sockets, with errors that name the flag to change, and clients of other servers.

mod clients;
mod owner;

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};

pub use self::clients::{
    CONNECT_TIMEOUT, grpc_call, grpc_channel, http_client, read_body, read_ca_file,
    read_whole_body, redis_connection,
};
pub use self::owner::{calling_user, listening_user};

/// Raises the limit on open files, which Envoy inherits. The usual limit is 1,024, and each
/// stream takes two.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Parses `HOST:PORT`. Among a name's addresses, IPv4 is preferred.
pub fn parse_address(text: &str) -> Result<SocketAddr> {
    let addresses = text.to_socket_addrs().ok();
    let addresses = addresses.context("write HOST:PORT, such as 127.0.0.1:8080")?;
    let preferred = addresses.min_by_key(SocketAddr::is_ipv6);
    preferred.context("the name has no address")
}

pub fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    bind(address)
        .and_then(|socket| {
            // Connections inherit this. Without it, lingering ones would block a restart.
            socket.set_reuseaddr(true)?;
            socket.listen(1024)
        })
        .map_err(|error| explain(&error, address, flag))
}

/// A port that is reserved for Envoy, which can bind it while this is held.
///
/// Envoy would silently share a port with another Envoy, so the shim binds it first to find out.
pub struct HeldPort {
    pub address: SocketAddr,
    _socket: TcpSocket,
}

impl HeldPort {
    pub fn new(address: SocketAddr, flag: &str) -> Result<Self> {
        let reserve = || {
            let socket = bind(address)?;
            socket.set_reuseport(true)?;
            Ok(Self {
                address: socket.local_addr()?,
                _socket: socket,
            })
        };
        reserve().map_err(|error| explain(&error, address, flag))
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let attempt = |reuse| {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4()?,
            SocketAddr::V6(_) => TcpSocket::new_v6()?,
        };
        socket.set_reuseaddr(reuse)?;
        socket.bind(address)?;
        Ok(socket)
    };
    // A restart needs reuse while old connections linger. It comes second, since it also lets two
    // processes bind a port on which neither listens yet.
    attempt(false).or_else(|_: io::Error| attempt(true))
}

fn explain(error: &io::Error, address: SocketAddr, flag: &str) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!(
            "{address} is already in use; stop what listens there, or choose another {flag}"
        ),
        _ => anyhow!("cannot listen on {address}: {error}; choose another {flag}"),
    }
}
