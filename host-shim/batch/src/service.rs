//! The API, the runner and the queues over one store.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;

use crate::api;
use crate::catalog::Catalog;
use crate::host::{Host, mark_key};
use crate::job::Shared;
use crate::queue::Queue;
use crate::runner::{Runner, keep_sweeping};
use crate::store::{self, RedisServer, Store};
use crate::window::Window;

/// One proxy's batch jobs. Nothing runs until a future of it is polled, and dropping that future
/// at any point loses no result.
pub struct Service {
    catalog: Arc<Catalog>,
    window: Arc<Window>,
}

impl Service {
    /// `concurrency` limits the open requests. By default, the limit follows the fleet's size.
    pub fn new(store: Arc<dyn Store>, host: Arc<dyn Host>, concurrency: Option<usize>) -> Self {
        Self {
            window: Arc::new(Window::new(host.clone(), concurrency)),
            catalog: Arc::new(Catalog::new(store, host)),
        }
    }

    /// Fails for a store that was written in another format, or under another key.
    pub async fn check_format(&self) -> store::Result<()> {
        self.catalog.check_format().await
    }

    /// The key with which the filters must verify the lines' marks.
    pub fn mark_key(&self) -> [u8; 16] {
        mark_key(&*self.catalog.host)
    }

    /// The Files and Batch APIs. Each request should have a [`ClientAddress`](crate::ClientAddress).
    pub fn routes(&self) -> Router {
        api::routes(self.catalog.clone())
    }

    /// Runs the stored jobs, and removes what has expired.
    pub fn run_jobs(&self) -> impl Future<Output = Infallible> + Send + use<> {
        let catalog = self.catalog.clone();
        let runner = Runner::new(Shared {
            catalog: catalog.clone(),
            window: self.window.clone(),
            reading: Default::default(),
        });
        async move { tokio::join!(runner.run(), keep_sweeping(&catalog)).0 }
    }

    /// Consumes llm-d-async's requests from the sorted set with this `name`.
    pub fn consume(
        &self,
        server: Arc<dyn RedisServer>,
        name: String,
    ) -> impl Future<Output = Infallible> + Send + use<> {
        let catalog = self.catalog.clone();
        Arc::new(Queue {
            catalog,
            server,
            name,
        })
        .consume(self.window.clone())
    }
}
