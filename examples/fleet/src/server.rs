//! The listener. It owns its connections, so that stopping cuts them as a crash would.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpSocket},
    task::JoinSet,
};

use crate::{api, process::Process};

/// Room for thousands of streams that open at once. The kernel may cap it lower.
const BACKLOG: u32 = 8192;

/// How long to wait after a failed accept, which usually means no file descriptors are left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Takes an address. Connections to it are refused until [`listen`].
pub(crate) fn bind(addr: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if addr.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(addr).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot listen on {addr}: {error}"))
    })?;
    Ok(socket)
}

pub(crate) fn listen(socket: TcpSocket) -> io::Result<TcpListener> {
    socket.listen(BACKLOG)
}

/// Serves until `stop` resolves, then closes the listener and every connection.
pub(crate) async fn serve<T>(
    listener: TcpListener,
    process: Arc<Process>,
    stop: impl Future<Output = T>,
) -> T {
    let mut tasks = JoinSet::new();
    let driver = Arc::clone(&process.driver);
    tasks.spawn(async move { driver.keep_time().await });
    if let Some(publisher) = process.publisher.clone() {
        let batches = process.driver.subscribe();
        tasks.spawn(async move { _ = publisher.serve(batches).await });
    }
    let reason = tokio::select! {
        reason = stop => reason,
        never = accept(listener, api::router(process), &mut tasks) => match never {},
    };
    tasks.shutdown().await;
    reason
}

async fn accept(
    listener: TcpListener,
    router: axum::Router,
    tasks: &mut JoinSet<()>,
) -> std::convert::Infallible {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        let service = TowerToHyperService::new(router.clone());
        tasks.spawn(async move {
            // A connection fails when its client leaves or a fault cuts it; neither is news.
            let _ = stream.set_nodelay(true);
            let http = auto::Builder::new(TokioExecutor::new());
            let _ = http.serve_connection(TokioIo::new(stream), service).await;
        });
    }
}
