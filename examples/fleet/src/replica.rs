//! A replica: a handle on a supervisor task that stops and restarts one server on one address.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpSocket},
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
};

use crate::{Fault, ReplicaConfig, Stats, process::Process, server};

/// A simulated vLLM server. Dropping it stops it.
#[derive(Debug)]
pub struct Replica {
    addr: SocketAddr,
    process: watch::Receiver<Arc<Process>>,
    supervisor: JoinHandle<()>,
}

impl Replica {
    /// Starts serving on the current Tokio runtime.
    ///
    /// Fails if the address is taken, or with [`io::ErrorKind::InvalidInput`] for a bad setting.
    pub async fn start(config: ReplicaConfig) -> io::Result<Self> {
        let (sender, commands) = mpsc::unbounded_channel();
        let listener = server::listen(server::bind(config.addr)?)?;
        let addr = listener.local_addr()?;
        let first = Process::new(ReplicaConfig { addr, ..config }, sender).await?;
        let (current, process) = watch::channel(first);
        let supervisor = tokio::spawn(
            Supervisor {
                addr,
                current,
                commands,
            }
            .run(listener),
        );
        Ok(Self {
            addr,
            process,
            supervisor,
        })
    }

    /// What its replies carry in `x-simulated-replica`.
    pub fn name(&self) -> String {
        self.process.borrow().config.name.clone()
    }

    /// The address that it listens on.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }

    /// Its base URL, without `/v1` or a final slash.
    pub fn url(&self) -> String {
        format!("http://{}", self.addr)
    }

    /// Its load and totals.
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
        let command = Command {
            restart_after,
            done,
        };
        self.process
            .borrow()
            .supervisor
            .send(command)
            .map_err(io::Error::other)?;
        outcome.await.map_err(io::Error::other)?
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.supervisor.abort();
    }
}

/// An order to stop, and perhaps to start again.
#[derive(Debug)]
pub(crate) struct Command {
    pub restart_after: Option<Duration>,
    pub done: oneshot::Sender<io::Result<()>>,
}

struct Supervisor {
    addr: SocketAddr,
    current: watch::Sender<Arc<Process>>,
    commands: mpsc::UnboundedReceiver<Command>,
}

impl Supervisor {
    async fn run(mut self, mut listener: TcpListener) {
        loop {
            let process = Arc::clone(&self.current.borrow());
            let command = server::serve(listener, process, self.commands.recv()).await;
            match self.stay_down(command).await {
                Some(next) => listener = next,
                None => return,
            }
        }
    }

    /// Obeys commands until one of them brings the replica back.
    async fn stay_down(&mut self, mut command: Option<Command>) -> Option<TcpListener> {
        // Holding the port keeps the kernel from lending it to someone else meanwhile.
        let mut held = server::bind(self.addr).ok();
        loop {
            let Command {
                restart_after,
                done,
            } = command?;
            let mut outcome = Ok(());
            if let Some(delay) = restart_after {
                tokio::time::sleep(delay).await;
                let socket = held.take().map_or_else(|| server::bind(self.addr), Ok);
                match self.renew(socket).await {
                    Ok(listener) => {
                        let _ = done.send(Ok(()));
                        return Some(listener);
                    }
                    Err(error) => outcome = Err(error),
                }
            }
            let _ = done.send(outcome);
            command = self.commands.recv().await;
        }
    }

    async fn renew(&self, socket: io::Result<TcpSocket>) -> io::Result<TcpListener> {
        let listener = server::listen(socket?)?;
        let old = Arc::clone(&self.current.borrow());
        let process = Process::new(old.config.clone(), old.supervisor.clone()).await?;
        self.current.send_replace(process);
        Ok(listener)
    }
}
