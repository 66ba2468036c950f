//! Finds which user owns a TCP socket on this machine, by the netlink query that `ss` uses.

use std::io::ErrorKind;
use std::net::SocketAddr;

use anyhow::{Result, bail};
use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

/// The user that a connection to `address` would reach.
pub fn listening_user(address: SocketAddr) -> Result<Option<u32>> {
    calling_user(address, SocketAddr::new(address.ip(), 0))
}

/// The user whose socket at `own` is connected to `other`, while a process still holds the socket.
pub fn calling_user(own: SocketAddr, other: SocketAddr) -> Result<Option<u32>> {
    let source_address = own.ip().to_canonical();
    let is_ipv4 = source_address.is_ipv4();
    let mut request = NetlinkMessage::from(SockDiagMessage::InetRequest(InetRequest {
        family: if is_ipv4 { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: ExtensionFlags::empty(),
        states: StateFlags::all(),
        socket_id: SocketId {
            source_address,
            source_port: own.port(),
            destination_address: other.ip().to_canonical(),
            destination_port: other.port(),
            interface_id: 0,
            cookie: [0xff; 8],
        },
    }));
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);

    let socket = Socket::new(NETLINK_SOCK_DIAG)?;
    // The kernel has answered by the time that this returns.
    socket.send(&bytes, 0)?;
    let (reply, _) = socket.recv_from_full()?;
    match NetlinkMessage::deserialize(&reply)?.payload {
        NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) => {
            let found = found.header;
            // A closed socket has no inode, and appears to be root's. If there is no such
            // connection, the kernel answers with whatever listens on that port.
            let is_match = found.inode != 0 && found.socket_id.destination_port == other.port();
            Ok(is_match.then_some(found.uid))
        }
        NetlinkPayload::Error(error) if error.to_io().kind() == ErrorKind::NotFound => Ok(None),
        NetlinkPayload::Error(error) => Err(error.to_io().into()),
        _ => bail!("the kernel's answer names no socket"),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_a_socket_that_a_process_holds_has_a_user() {
        let own = Some(rustix::process::geteuid().as_raw());
        for (listen, dial) in [
            ("127.0.0.1:0", "127.0.0.1"),
            ("[::1]:0", "::1"),
            ("[::]:0", "127.0.0.1"),
        ] {
            let listener = TcpListener::bind(listen).unwrap();
            let port = listener.local_addr().unwrap().port();
            let dialled = SocketAddr::new(dial.parse().unwrap(), port);
            assert_eq!(listening_user(dialled).unwrap(), own, "{listen}");

            let client = TcpStream::connect(dialled).unwrap();
            let (accepted, caller) = listener.accept().unwrap();
            let server = accepted.local_addr().unwrap();
            assert_eq!(calling_user(caller, server).unwrap(), own, "{listen}");
            drop(client);
            assert_eq!(calling_user(caller, server).unwrap(), None, "{listen}");
            assert_eq!(calling_user(server, server).unwrap(), None, "{listen}");
        }
    }
}
