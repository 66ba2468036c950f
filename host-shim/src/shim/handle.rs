//! The shim, as the workers and batch jobs in its own process see it.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use warmpath_control::Control;
use warmpath_core::config::ReplicaUrl;
use warmpath_core::model::messages::{ToFilter, ToShim};

use super::link;
use super::shared::Shared;

/// How many messages a worker may fall behind before the shim waits for it.
const BACKLOG: usize = 64;

#[derive(Clone)]
pub struct ShimHandle {
    pub(super) shared: Arc<Shared>,
    /// The shim's own threads, so that its work never holds a request up.
    pub(super) runtime: Handle,
}

impl ShimHandle {
    /// Opens a link with no socket under it. It closes when the sender is dropped.
    pub fn open_link(
        &self,
    ) -> (
        mpsc::UnboundedSender<ToShim>,
        mpsc::Receiver<Result<ToFilter, Status>>,
    ) {
        let (sender, inbox) = mpsc::unbounded_channel();
        let (outbox, receiver) = mpsc::channel(BACKLOG);
        let inbox = UnboundedReceiverStream::new(inbox).map(Ok);
        self.runtime
            .spawn(link::serve(self.shared.clone(), inbox, outbox));
        (sender, receiver)
    }

    pub fn read<T>(&self, read: impl FnOnce(&Control) -> T) -> T {
        read(&self.shared.lock())
    }

    pub fn update(&self, change: impl FnOnce(&mut Control)) {
        self.shared.update(|control, _| change(control));
    }

    pub async fn wait_until(&self, condition: impl Fn(&Control) -> bool) {
        self.shared.wait_until(condition).await;
    }

    pub fn is_ready(&self) -> bool {
        self.shared.lock().is_ready()
    }

    /// The URL by which the replica at `address` knows itself.
    pub fn origin_at(&self, address: SocketAddr) -> Option<ReplicaUrl> {
        let control = self.shared.lock();
        let origin = control.pools().find_map(|pool| pool.origin_at(address));
        origin.cloned()
    }
}
