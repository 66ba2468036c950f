//! Chooses the jobs that this proxy runs, and holds their leases.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::catalog::Catalog;
use crate::host::random_token;
use crate::job::{self, Shared};
use crate::records::Name;
use crate::store::{Collection, Error, LEASE_DURATION, Lease, Result};

/// How often the store is searched for jobs that another proxy has made or left.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);
/// Each running job keeps a list of its lines in memory.
const MAX_RUNNING: usize = 64;
/// So that one key's jobs cannot keep all others from starting.
const MAX_RUNNING_PER_OWNER: usize = 4;

pub struct Runner {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
    running: HashMap<Name, AbortHandle>,
}

impl Runner {
    pub fn new(shared: Shared) -> Self {
        Self {
            shared: Arc::new(shared),
            tasks: JoinSet::new(),
            running: HashMap::new(),
        }
    }

    pub async fn run(mut self) -> Infallible {
        let catalog = self.shared.catalog.clone();
        loop {
            if let Err(error) = self.start_jobs().await {
                catalog.report(error);
            }
            catalog.host.set_problem(catalog.recent_failure());
            let _ = timeout(POLL_INTERVAL, catalog.new_job.notified()).await;
        }
    }

    async fn start_jobs(&mut self) -> Result<()> {
        while self.tasks.try_join_next().is_some() {}
        self.running.retain(|_, task| !task.is_finished());
        let catalog = &self.shared.catalog;
        catalog.check_format().await?;
        let names = catalog.names(Collection::Jobs, None).await?;
        for name in due_first(&names) {
            if self.running.len() >= MAX_RUNNING || self.running.contains_key(name) {
                continue;
            }
            let lease = Lease {
                job: name.as_str().into(),
                token: random_token(),
            };
            if catalog.store.take_lease(&lease).await? {
                let task = run_leased(self.shared.clone(), name.clone(), lease);
                self.running.insert(name.clone(), self.tasks.spawn(task));
            }
        }
        Ok(())
    }
}

/// Each owner's first jobs, by deadline. All jobs have a day, so the oldest is due first.
fn due_first(names: &[Name]) -> Vec<&Name> {
    let by_owner = names.chunk_by(|a, b| a.owner() == b.owner());
    let mut due = Vec::from_iter(by_owner.flat_map(|own| own.iter().take(MAX_RUNNING_PER_OWNER)));
    due.sort_by_key(|name| name.id());
    due
}

async fn run_leased(shared: Arc<Shared>, name: Name, lease: Lease) {
    let catalog = &shared.catalog;
    let ended = tokio::select! {
        ended = job::run(&shared, &name, &lease) => ended,
        lost = keep(catalog, &lease) => Err(lost),
    };
    if let Err(error) = ended {
        catalog.report(error);
        // The job starts again after this, here or on another proxy.
        sleep(LEASE_DURATION).await;
    }
}

/// Renews a lease until it is lost.
async fn keep(catalog: &Catalog, lease: &Lease) -> Error {
    loop {
        sleep(RENEWAL_INTERVAL).await;
        if let Err(error) = catalog.retry(|| catalog.store.renew_lease(lease)).await {
            return error;
        }
    }
}

pub async fn keep_sweeping(catalog: &Catalog) -> Infallible {
    loop {
        if catalog.check_format().await.is_ok()
            && let Err(error) = catalog.sweep().await
        {
            tracing::warn!("expired batch files were not removed: {error}");
        }
        sleep(SWEEP_INTERVAL).await;
    }
}
