//! Keeps a copy of the Kubernetes objects of one kind.
//!
//! After any failure the objects are listed again, and the copy is replaced only by a complete
//! list. `kube`'s own backoff is not used: it starts over at each new attempt to list, and a watch
//! that it resumes gives no sign that the failure is over.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::StreamExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::{Store, store::Writer};
use kube::runtime::watcher::{self, Error, Event, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

/// A watch whose connection died silently is noticed after this many seconds.
const WATCH_SECONDS: u32 = 60;
/// The time-out for each page of a list.
const LIST_TIMEOUT: Duration = Duration::from_secs(15);
/// Jitter makes each pause up to twice as long.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(8))
    .with_jitter()
    .without_max_times();
/// A watch that lasted this long resets the backoff.
const STEADY: Duration = Duration::from_secs(30);

/// Dropping this stops the watch.
pub struct Watch<K: Resource<DynamicType: Eq + Hash> + 'static> {
    store: Store<K>,
    status: watch::Receiver<Status>,
    _task: JoinSet<()>,
}

#[derive(Clone, Default)]
pub struct Status {
    /// Whether a complete list has ever arrived.
    pub is_listed: bool,
    /// Why the objects may be out of date.
    pub problem: Option<String>,
    /// The problem's HTTP status.
    code: Option<u16>,
    /// Failures since the last complete list.
    pub failures: u32,
}

impl Status {
    /// Whether the problem is a missing permission.
    pub fn is_forbidden(&self) -> bool {
        self.code == Some(403)
    }

    /// Whether the problem is that the cluster has no such kind.
    pub fn is_undefined(&self) -> bool {
        self.code == Some(404)
    }
}

impl<K> Watch<K>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + Sync,
    K::DynamicType: Clone + Eq + Hash + Send + Sync,
{
    pub fn start(api: Api<K>, kind: K::DynamicType, filter: watcher::Config) -> Self {
        let (sender, status) = watch::channel(Status::default());
        let writer = Writer::new(kind);
        let store = writer.as_reader();
        // `kube` would log every failed attempt. The status says it once.
        let task = Self::run(api, filter, writer, sender).with_subscriber(Dispatch::none());
        Self {
            store,
            status,
            _task: JoinSet::from_iter([task]),
        }
    }

    /// Waits until the objects or the status have changed. A burst of changes wakes it only once.
    pub async fn changed(&mut self) {
        self.status.changed().await.expect("the task runs for ever");
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    /// The objects as last known. `None` before the first complete list.
    pub fn objects(&self) -> Option<Vec<Arc<K>>> {
        self.status().is_listed.then(|| self.store.state())
    }

    async fn run(
        api: Api<K>,
        filter: watcher::Config,
        mut store: Writer<K>,
        status: watch::Sender<Status>,
    ) {
        let mut pauses = BACKOFF.build();
        loop {
            let began = Instant::now();
            let mut events = watcher(api.clone(), filter.clone().timeout(WATCH_SECONDS))
                // Managed fields are most of an object's metadata.
                .modify(|object| object.meta_mut().managed_fields = None)
                .boxed();
            let mut limit = LIST_TIMEOUT;
            let (code, problem) = loop {
                let event = match timeout(limit, events.next()).await {
                    Ok(Some(Ok(event))) => event,
                    Ok(Some(Err(error))) => break (status_code(&error), error.to_string()),
                    _ => break (None, "the API server does not answer a list".into()),
                };
                store.apply_watcher_event(&event);
                limit = LIST_TIMEOUT;
                if !matches!(event, Event::Init | Event::InitApply(_)) {
                    limit = Duration::MAX;
                    status.send_replace(Status {
                        is_listed: true,
                        ..Status::default()
                    });
                }
            };
            // 410 is routine: the server has only forgotten where the watch stood.
            if code != Some(410) {
                status.send_modify(|status| {
                    (status.problem, status.code) = (Some(problem), code);
                    status.failures += 1;
                });
            }
            if began.elapsed() >= STEADY {
                pauses = BACKOFF.build();
            }
            drop(events);
            sleep(pauses.next().unwrap_or(STEADY)).await;
        }
    }
}

fn status_code(error: &Error) -> Option<u16> {
    match error {
        Error::InitialListFailed(kube::Error::Api(status))
        | Error::WatchStartFailed(kube::Error::Api(status))
        | Error::WatchError(status) => Some(status.code),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::Mutex;

    use kube::Client;
    use kube::api::{ApiResource, DynamicObject};
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    type Lists = Arc<Mutex<Vec<Instant>>>;

    /// A server that gives the nth list the status `answer(n)`, or no answer. Its watches are silent.
    fn pods(answer: fn(usize) -> Option<u16>) -> (Watch<DynamicObject>, Lists) {
        let lists = Lists::default();
        let noted = lists.clone();
        let server = tower::service_fn(move |request: http::Request<Body>| {
            let is_list = !request.uri().to_string().contains("watch=true");
            let mut lists = noted.lock().unwrap();
            let status = answer(lists.len()).filter(|_| is_list);
            lists.extend(is_list.then(Instant::now));
            async move {
                let Some(status) = status else {
                    return std::future::pending::<Result<_, Infallible>>().await;
                };
                let body = json!({"code": status, "metadata": {"resourceVersion": "1"}, "items": [{"metadata": {"name": "a"}}]});
                let body = Body::from(body.to_string().into_bytes());
                Ok(http::Response::builder().status(status).body(body).unwrap())
            }
        });
        let kind = ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&());
        let api = Api::default_namespaced_with(Client::new(server, "default"), &kind);
        (Watch::start(api, kind, watcher::Config::default()), lists)
    }

    #[tokio::test(start_paused = true)]
    async fn a_list_that_hangs_is_reported_and_made_again() {
        let (mut pods, _) = pods(|list| (list > 0).then_some(200));
        timeout(STEADY, pods.changed()).await.unwrap();
        assert!(pods.status().problem.unwrap().contains("does not answer"));
        timeout(STEADY, pods.changed()).await.unwrap();
        assert_eq!(
            (pods.objects().unwrap().len(), pods.status().problem),
            (1, None)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_server_is_asked_less_and_less_often() {
        let (mut pods, lists) = pods(|_| Some(500));
        while pods.status().failures < 12 {
            pods.changed().await;
        }
        let lists = lists.lock().unwrap();
        let pauses = Vec::from_iter(lists.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()));
        assert!(pauses[0] <= 1, "{pauses:?}");
        let is_long = |pause| (8..=16).contains(pause);
        assert!(pauses[4..].iter().all(is_long), "{pauses:?}");
    }
}
