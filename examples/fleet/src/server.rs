//! A replica's HTTP server. It owns its connections, so that stopping cuts them as a crash would.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::api;
use crate::config::ReplicaConfig;
use crate::process::{Process, StopCommand};

/// Room for thousands of streams that open at once. The kernel may cap it lower.
const BACKLOG: u32 = 8192;
/// How long to wait after a failed accept, which usually means no file descriptors are left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Reserves an address. Connections to it are refused until a [`Server`] starts on the socket.
pub(crate) fn bind(addr: SocketAddr) -> io::Result<TcpSocket> {
    let socket = match addr {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(addr).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot listen on {addr}: {error}"))
    })?;
    Ok(socket)
}

pub(crate) struct Server {
    pub process: Arc<Process>,
    listener: TcpListener,
    /// The engine's tasks, and one task for each connection.
    tasks: JoinSet<()>,
}

impl Server {
    pub async fn start(
        socket: TcpSocket,
        mut config: ReplicaConfig,
        supervisor: mpsc::UnboundedSender<StopCommand>,
    ) -> io::Result<Self> {
        let (listener, mut tasks) = (socket.listen(BACKLOG)?, JoinSet::new());
        config.addr = listener.local_addr()?;
        Ok(Self {
            process: Arc::new(Process::start(config, supervisor, &mut tasks).await?),
            listener,
            tasks,
        })
    }

    /// Serves until `stop` resolves, then closes the listener and every connection.
    pub async fn serve_until<T>(mut self, stop: impl Future<Output = T>) -> T {
        let reason = tokio::select! {
            reason = stop => reason,
            never = accept(self.listener, api::router(self.process), &mut self.tasks) => never,
        };
        self.tasks.shutdown().await;
        reason
    }
}

async fn accept(listener: TcpListener, router: axum::Router, tasks: &mut JoinSet<()>) -> ! {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        let service = TowerToHyperService::new(router.clone());
        tasks.spawn(async move {
            // Errors are expected here: the client left, or a fault cut the connection.
            let _ = stream.set_nodelay(true);
            let http = auto::Builder::new(TokioExecutor::new());
            let _ = http.serve_connection(TokioIo::new(stream), service).await;
        });
    }
}
