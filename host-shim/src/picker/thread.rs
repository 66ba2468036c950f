//! A thread of the picker. Like one of Envoy's, it keeps an old configuration's worker until that
//! worker's last request has ended.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinSet, LocalSet, spawn_local};

use super::driver::{Driver, Settings};
use super::health;
use super::server::{Connection, Server};
use super::shared_data::SharedData;
use crate::shim::ShimHandle;

pub struct Thread(mpsc::UnboundedSender<Connection>);

impl Thread {
    /// It runs until `settings` has no sender, or a worker panics. Also returns a wait for that.
    pub fn spawn(
        settings: watch::Receiver<Arc<Settings>>,
        data: SharedData,
        shim: ShimHandle,
    ) -> io::Result<(Self, impl Future<Output = ()> + use<>)> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let (sender, connections) = mpsc::unbounded_channel();
        let (alive, ended) = oneshot::channel::<()>();
        std::thread::Builder::new()
            .name("picker".into())
            .spawn(move || {
                let _alive = alive;
                LocalSet::new().block_on(&runtime, run(settings, connections, data, shim));
            })?;
        Ok((Self(sender), async { _ = ended.await }))
    }

    pub fn serve(&self, connection: Connection) {
        let _ = self.0.send(connection);
    }
}

async fn run(
    mut settings: watch::Receiver<Arc<Settings>>,
    mut connections: mpsc::UnboundedReceiver<Connection>,
    data: SharedData,
    shim: ShimHandle,
) {
    let start = |settings: &Settings, drivers: &mut JoinSet<()>| {
        let (driver, task) = Driver::new(settings, data.clone(), shim.clone());
        drivers.spawn_local(task);
        driver
    };
    let mut drivers = JoinSet::new();
    let server = Rc::new(Server {
        driver: start(&settings.borrow_and_update(), &mut drivers).into(),
        health: health::routes(shim.clone()),
    });
    loop {
        tokio::select! {
            Some(connection) = connections.recv() => drop(spawn_local(server.clone().serve(connection))),
            changed = settings.changed() => {
                if changed.is_err() {
                    return;
                }
                let driver = start(&settings.borrow_and_update(), &mut drivers);
                server.driver.replace(driver).is_replaced.set(true);
            }
            Some(ended) = drivers.join_next() => {
                if ended.is_err() {
                    return;
                }
            }
        }
    }
}
