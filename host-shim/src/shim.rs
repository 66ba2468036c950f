//! The native half of Warmpath. It watches the replicas, serves them to Envoy by EDS, and tells
//! the filters what it has learned. They route on without it.
//!
//! [`State`] holds its knowledge and does no I/O. Its parts are `pool` (with `replica`, `queue`, `load`,
//! `autoscaler`, `journal` and `token_ratio`), `endpoints`, `locality` and `problems`.
//! `link`, `eds` and `admin` serve those who call, and `claims`, `commands` and `lookups` ride on the link.
//! `tasks`, `peering`, `secrets` and `spans` call out. `snapshot`, `metrics`, `decision` and `board` show the state.

mod admin;
mod autoscaler;
mod board;
mod claims;
mod commands;
mod decision;
mod eds;
mod endpoints;
mod grpc;
mod journal;
mod link;
mod load;
mod locality;
mod lookups;
mod metrics;
mod peering;
mod pool;
mod problems;
mod queue;
mod replica;
mod secrets;
mod snapshot;
mod socket;
mod spans;
mod state;
mod tasks;
mod token_ratio;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::net::TcpListener;
use tokio::sync::{Notify, broadcast, mpsc, watch};
use tokio::task::JoinSet;
use warmpath_core::Time;
use warmpath_core::model::messages::{SILENCE, ServedRequest, ToFilterKind};

pub use self::admin::{
    MAX_BODY_BYTES as MAX_ADMIN_BODY_BYTES, TOKEN_VARIABLE as ADMIN_TOKEN_VARIABLE,
};
use self::board::Board;
use self::commands::Commands;
pub use self::decision::{Decision, Round};
pub use self::locality::Locality;
use self::lookups::Lookups;
use self::problems::Part;
pub use self::socket::{LINK_TOKEN_VARIABLE, LinkAddress, LinkSocket};
use self::state::{Publication, State};
use self::tasks::Tasks;
use crate::events::VocabCaches;
use crate::gates::Quotas;

/// How often readings go out and load is sampled. Changes of membership go out at once.
const PUBLISH_INTERVAL: Duration = Duration::from_millis(250);
/// Changes that come together are published together.
const PUBLISH_PAUSE: Duration = Duration::from_millis(5);

const CACHE_PAUSE: Duration = Duration::from_millis(10);
/// How many requests a recording may fall behind.
const RECORDING_BACKLOG: usize = 16_384;

/// A running shim. Dropping it stops it.
pub struct Shim {
    shared: Arc<Shared>,
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Notify,
    /// Rings when a scheduler's next deadline may have moved.
    rescheduled: Notify,
    /// Each filter's verdicts, by stream. A ticket has one at a time, which bounds them.
    mailboxes: Mutex<HashMap<u64, mpsc::UnboundedSender<ToFilterKind>>>,
    published: watch::Sender<Arc<Publication>>,
    /// What followers are told.
    board: watch::Sender<Board>,
    commands: Commands,
    quotas: Quotas,
    lookups: Lookups,
    vocab_caches: VocabCaches,
    served: ServedRequests,
    /// Rings when there is news of the engines' caches.
    cached: Notify,
    /// False while the process's owner wants no traffic.
    in_service: AtomicBool,
}

/// For recordings, each with its pool.
struct ServedRequests(broadcast::Sender<Arc<(String, ServedRequest)>>);

impl Default for ServedRequests {
    fn default() -> Self {
        Self(broadcast::Sender::new(RECORDING_BACKLOG))
    }
}

impl Shim {
    /// Serves filters and EDS on `link`, and operators on `admin`. It starts out of service.
    pub fn start(link: LinkSocket, admin: TcpListener, locality: Locality) -> Self {
        let shared = Arc::new(Shared::default());
        shared.state().locality = locality;
        let mut tasks = JoinSet::new();
        tasks.spawn(link.serve(link::routes(&shared).merge(eds::routes(&shared))));
        tasks.spawn(admin::serve(admin, shared.clone()));
        tasks.spawn(publish(shared.clone()));
        tasks.spawn(secrets::watch(shared.clone()));
        tasks.spawn(keep_time(shared.clone()));
        tasks.spawn(relay_caches(shared.clone()));
        Self {
            shared,
            _tasks: tasks,
        }
    }

    /// Waits until so many filters are attached, or for as long as one may be silent.
    pub async fn gather(&self, filters: usize) {
        let gathered = async {
            while self.shared.state().filters.len() < filters {
                tokio::time::sleep(PUBLISH_PAUSE).await;
            }
        };
        let _ = tokio::time::timeout(SILENCE, gathered).await;
    }

    /// The longest that any request waits, under the live settings too.
    pub fn longest_wait(&self) -> Duration {
        let state = self.shared.state();
        let waits = state
            .pools
            .values()
            .map(|pool| pool.config.admission.longest_wait());
        waits.max().unwrap_or_default()
    }

    /// Says why a changed document was rejected, or with `None` that it was not.
    pub fn set_config_problem(&self, problem: Option<String>) {
        self.shared.state().problems.set(Part::Config, problem);
    }

    /// Sets whether `/ready` may succeed.
    pub fn set_in_service(&self, in_service: bool) {
        self.shared.in_service.store(in_service, Ordering::Relaxed);
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        crate::system::lock(&self.state)
    }

    /// Changes the state in a way that Envoy or the filters may need to hear of.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = self.schedule(change);
        self.changed.notify_one();
        result
    }

    /// Changes the state in a way that may end a wait, and passes the verdicts on.
    fn schedule<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        self.deliver(&mut state);
        if state.has_tickets() {
            self.rescheduled.notify_one();
        }
        result
    }

    /// Under the state's lock, so that verdicts keep their order.
    fn deliver(&self, state: &mut State) {
        self.post(state.take_mail(now()));
    }

    fn post(&self, mail: Vec<(u64, ToFilterKind)>) {
        for (stream, message) in mail {
            if let Some(mailbox) = self.mailboxes().get(&stream) {
                let _ = mailbox.send(message);
            }
        }
    }

    fn mailboxes(&self) -> MutexGuard<'_, HashMap<u64, mpsc::UnboundedSender<ToFilterKind>>> {
        crate::system::lock(&self.mailboxes)
    }

    fn is_ready(&self) -> bool {
        self.in_service.load(Ordering::Relaxed) && self.state().is_routing()
    }
}

fn now() -> Time {
    Time::after_origin(
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default(),
    )
}

/// Wakes the schedulers when a window opens, or a backoff or a wait for a warm replica ends.
async fn keep_time(shared: Arc<Shared>) {
    loop {
        let delay = {
            let (mut state, now) = (shared.state(), now());
            state.advance(now);
            shared.deliver(&mut state);
            state
                .next_deadline(now)
                .map_or(Duration::MAX, |deadline| deadline.since(now))
        };
        let _ = tokio::time::timeout(delay, shared.rescheduled.notified()).await;
    }
}

/// However many engines there are, the filters hear of their caches only so often.
async fn relay_caches(shared: Arc<Shared>) {
    loop {
        shared.cached.notified().await;
        let mail = shared.state().take_caches();
        shared.post(mail);
        tokio::time::sleep(CACHE_PAUSE).await;
    }
}

/// Keeps the tasks, the board and the publication in line with the state.
async fn publish(shared: Arc<Shared>) {
    let mut tasks = Tasks::default();
    loop {
        let publication = shared.schedule(|state| {
            let publication = state.publish(now());
            if state.take_revision() {
                tasks.follow(&shared, state);
                shared.board.send_if_modified(|board| state.post(board));
            }
            publication
        });
        if **shared.published.borrow() != publication {
            shared.published.send_replace(Arc::new(publication));
        }
        let _ = tokio::time::timeout(PUBLISH_INTERVAL, shared.changed.notified()).await;
        tokio::time::sleep(PUBLISH_PAUSE).await;
    }
}

/// From the operating system, so that it can serve as a secret.
fn random() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    u128::from_le_bytes(bytes)
}
