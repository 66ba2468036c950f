//! A replica: a handle on a supervisor task that stops and restarts one server on one address.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;

use crate::config::{Fault, ReplicaConfig};
use crate::process::{Process, Stats, StopCommand};
use crate::server::{self, Server};

/// A simulated vLLM server. Dropping it stops it.
#[derive(Debug)]
pub struct Replica {
    process: watch::Receiver<Arc<Process>>,
    _supervisor: JoinSet<()>,
}

impl Replica {
    /// Starts serving on the current Tokio runtime.
    ///
    /// Fails if the address is taken, or with [`io::ErrorKind::InvalidInput`] for a bad setting.
    pub async fn start(config: ReplicaConfig) -> io::Result<Self> {
        let (sender, commands) = mpsc::unbounded_channel();
        let server = Server::start(server::bind(config.addr)?, config, sender).await?;
        let (current, process) = watch::channel(server.process.clone());
        Ok(Self {
            process,
            _supervisor: JoinSet::from_iter([supervise(server, current, commands)]),
        })
    }

    /// The name that replies carry in `x-simulated-replica`.
    pub fn name(&self) -> String {
        self.process.borrow().config.name.clone()
    }

    /// The address that the replica listens on.
    pub fn addr(&self) -> SocketAddr {
        self.process.borrow().config.addr
    }

    /// The base URL, without `/v1` or a final slash.
    pub fn url(&self) -> String {
        format!("http://{}", self.addr())
    }

    /// The present load, and the totals since the last start.
    pub fn stats(&self) -> Stats {
        self.process.borrow().stats()
    }

    /// Sets a fault, or with `None` clears it.
    pub fn set_fault(&self, fault: impl Into<Option<Fault>>) {
        self.process.borrow().fault.send_replace(fault.into());
    }

    /// Closes the listener and every connection. New connections are refused.
    pub async fn stop(&self) {
        // This fails only if the runtime is shutting down, which stops the replica too.
        let _ = self.command(None).await;
    }

    /// Stops if need be, then starts on the same address with no cache, totals or fault.
    pub async fn restart(&self) -> io::Result<()> {
        self.command(Some(Duration::ZERO)).await
    }

    async fn command(&self, restart_after: Option<Duration>) -> io::Result<()> {
        let (done, outcome) = oneshot::channel();
        let supervisor = self.process.borrow().supervisor.clone();
        let sent = supervisor.send(StopCommand {
            restart_after,
            done,
        });
        sent.map_err(io::Error::other)?;
        outcome.await.map_err(io::Error::other)?
    }
}

async fn supervise(
    first: Server,
    current: watch::Sender<Arc<Process>>,
    mut commands: mpsc::UnboundedReceiver<StopCommand>,
) {
    let config = first.process.config.clone();
    let sender = first.process.supervisor.clone();
    let (mut running, mut held_port) = (Some(first), None);
    loop {
        let command = match running.take() {
            Some(server) => server.serve_until(commands.recv()).await,
            None => commands.recv().await,
        };
        let Some(command) = command else { return };
        // Holding the port keeps the kernel from giving it to another process meanwhile.
        held_port = held_port.or_else(|| server::bind(config.addr).ok());
        let restart = async {
            if let Some(delay) = command.restart_after {
                tokio::time::sleep(delay).await;
                let socket = held_port
                    .take()
                    .map_or_else(|| server::bind(config.addr), Ok)?;
                let server = Server::start(socket, config.clone(), sender.clone()).await?;
                current.send_replace(running.insert(server).process.clone());
            }
            Ok(())
        };
        let outcome = restart.await;
        let _ = command.done.send(outcome);
    }
}
