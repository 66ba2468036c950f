//! Warmpath as the endpoint picker of a gateway that loads no wasm. It makes no decisions: it is a
//! second host of the core's workers, which it runs on threads of its own beside the shim.
//!
//! Each module uses only those above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | `messages` | Envoy's ext_proc messages |
//! | `http_message`, `path`, `stream` | From a gateway's messages to the core's events, and back |
//! | `shared_data`, `calls`, `host` | The services that a worker needs |
//! | `driver` | Passes events to a worker, and carries out what it asks for |
//! | `health`, `tls`, `server` | gRPC on one connection |
//! | `thread` | One thread's connections, and its worker for each configuration |

mod calls;
mod driver;
mod health;
mod host;
mod http_message;
mod messages;
mod path;
mod server;
mod shared_data;
mod stream;
mod thread;
mod tls;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use axum::serve::Listener;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use warmpath_core::config::Config;

use self::driver::Settings;
use self::server::Connection;
use self::shared_data::SharedData;
use self::thread::Thread;
pub use self::tls::Tls;
use crate::preflight;
use crate::shim::{Locality, Shim, now};

/// The settings of a picker that are not in its configuration.
pub struct Launch {
    pub listener: TcpListener,
    pub health: TcpListener,
    pub admin: TcpListener,
    pub tls: Option<Tls>,
    pub workers: u32,
    pub locality: Locality,
}

/// A running picker.
pub struct Picker {
    pub shim: Shim,
    settings: watch::Sender<Arc<Settings>>,
    tls: watch::Sender<Option<Tls>>,
    /// Each open connection has a receiver.
    is_draining: watch::Sender<bool>,
    acceptor: JoinSet<()>,
    /// None of these ends by itself.
    tasks: JoinSet<()>,
}

impl Picker {
    /// Returns once it takes requests.
    pub async fn start(document: Value, mut launch: Launch) -> Result<Self> {
        let settings = watch::Sender::new(settings(document)?);
        let shim = Shim::start(None, launch.admin, launch.locality);
        let (data, mut tasks) = (SharedData::default(), JoinSet::new());
        let mut threads = Vec::new();
        for _ in 0..launch.workers {
            let (thread, ended) = Thread::spawn(settings.subscribe(), data.clone(), shim.handle())
                .context("cannot start a worker's thread")?;
            threads.push(thread);
            tasks.spawn(ended);
        }
        tasks.spawn(health::serve(launch.health, shim.handle()));
        // Until a worker is attached, its gates act as in an outage.
        shim.gather(threads.len()).await;

        let (tls, current_tls) = watch::channel(launch.tls);
        let is_draining = watch::Sender::new(false);
        let (mut acceptor, draining) = (JoinSet::new(), is_draining.subscribe());
        acceptor.spawn(async move {
            for thread in threads.iter().cycle() {
                let (socket, _) = Listener::accept(&mut launch.listener).await;
                if let Ok(socket) = socket.into_std() {
                    thread.serve(Connection {
                        socket,
                        tls: current_tls.borrow().clone(),
                        is_draining: draining.clone(),
                    });
                }
            }
        });
        shim.set_in_service(true);
        Ok(Self {
            shim,
            settings,
            tls,
            is_draining,
            acceptor,
            tasks,
        })
    }

    /// New requests follow `document`, unless it is invalid. Returns whether it differs from the old one.
    pub fn reconfigure(&self, document: Value) -> Result<bool> {
        let settings = settings(document)?;
        let differs = settings.document != self.settings.borrow().document;
        if differs {
            self.settings.send_replace(settings);
        }
        Ok(differs)
    }

    /// New connections get this certificate.
    pub fn set_tls(&self, tls: Tls) {
        self.tls.send_replace(Some(tls));
    }

    /// Returns if a part has stopped, without which requests would hang.
    pub async fn failed(&mut self) -> anyhow::Error {
        self.tasks.join_next().await;
        anyhow!("a worker of the picker has stopped")
    }

    /// Takes no more requests, and waits for those in flight.
    pub async fn drain(&mut self) {
        self.shim.set_in_service(false);
        self.acceptor.shutdown().await;
        self.is_draining.send_replace(true);
        self.is_draining.closed().await;
    }
}

fn settings(mut document: Value) -> Result<Arc<Settings>> {
    // The user's own keys are checked before any is replaced.
    preflight::check_services(&Config::from_document(&document)?)?;
    // The gateway has its own list of hosts, and none of Warmpath's listeners.
    document["envoy"] = json!({"eds": false});
    document["continue_streams"] = false.into();
    Ok(Arc::new(Settings {
        config: Config::from_document(&document)?,
        document: document.to_string().into(),
        configured_at: now(),
    }))
}
