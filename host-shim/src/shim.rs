//! The native half of Warmpath. It watches the replicas, serves them to Envoy by EDS, and tells
//! the filters what it has learned. They route on without it.
//!
//! All decisions are in [`warmpath_control`]. These modules only drive it. `shared` holds the
//! control and passes its outputs on. `link`, `handle`, `eds` and `admin` serve callers. `tasks` runs what
//! calls out: polls, probes and subscriptions, `peering`, `spans` and `lookups`.

mod admin;
mod eds;
mod grpc;
mod handle;
mod link;
mod lookups;
mod metrics;
mod peering;
mod secrets;
mod shared;
mod socket;
mod spans;
mod tasks;

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::task::JoinSet;
pub use warmpath_control::decision::{Decision, Round};
use warmpath_control::problems::Part;
use warmpath_control::{Control, Options};
use warmpath_core::model::messages::SILENCE;

pub use self::admin::{
    MAX_BODY_BYTES as MAX_ADMIN_BODY_BYTES, TOKEN_VARIABLE as ADMIN_TOKEN_VARIABLE,
};
pub use self::handle::ShimHandle;
use self::shared::Shared;
pub use self::shared::{now, random};
pub use self::socket::{LINK_TOKEN_VARIABLE, LinkAddress, LinkSocket};

/// Where this proxy runs.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Locality {
    /// The node that this proxy runs on. Replicas on the same node are preferred.
    #[arg(long, value_name = "NAME", env = "WARMPATH_NODE")]
    pub node: Option<String>,
    /// The zone that this proxy runs in. Replicas in the same zone are preferred next.
    #[arg(long, value_name = "NAME", env = "WARMPATH_ZONE")]
    pub zone: Option<String>,
}

/// A running shim. Dropping it stops it.
pub struct Shim {
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
}

impl Shim {
    /// Serves filters and EDS on `link`, and operators on `admin`. The shim starts out of service.
    pub fn start(
        link: Option<LinkSocket>,
        admin: TcpListener,
        Locality { node, zone }: Locality,
    ) -> Self {
        let (shared, work) = Shared::new(Control::new(Options {
            locality: warmpath_control::Locality { node, zone },
            run_id: random() as u64,
            ..Options::default()
        }));
        let mut tasks = JoinSet::new();
        if let Some(link) = link {
            tasks.spawn(link.serve(link::routes(&shared).merge(eds::routes(&shared))));
        }
        tasks.spawn(admin::serve(admin, shared.clone()));
        tasks.spawn(tasks::run(shared.clone(), work));
        tasks.spawn(secrets::watch(shared.clone()));
        tasks.spawn(shared.clone().keep_time());
        Self {
            shared,
            _tasks: tasks,
        }
    }

    /// For workers in this process.
    pub fn handle(&self) -> ShimHandle {
        ShimHandle {
            shared: self.shared.clone(),
            runtime: tokio::runtime::Handle::current(),
        }
    }

    /// Waits until so many filters are connected, or for as long as a filter may be silent.
    pub async fn gather(&self, filters: usize) {
        let gathered = self
            .shared
            .wait_until(|control| control.filters() >= filters);
        let _ = tokio::time::timeout(SILENCE, gathered).await;
    }

    /// The longest that any request waits, under the live settings too.
    pub fn longest_wait(&self) -> Duration {
        let control = self.shared.lock();
        let waits = control
            .pools()
            .map(|pool| pool.config().admission.longest_wait());
        waits.max().unwrap_or_default()
    }

    /// Says why a changed document was rejected, or with `None` that it was not.
    pub fn set_config_problem(&self, problem: Option<String>) {
        self.shared.lock().problems.set(Part::Config, problem);
    }

    /// Sets whether `/ready` may succeed.
    pub fn set_in_service(&self, in_service: bool) {
        self.shared
            .update(|control, _| control.is_in_service = in_service);
    }
}
