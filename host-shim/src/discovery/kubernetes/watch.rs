//! The objects of one kind, as they change. After a broken watch they are listed again, and a list
//! replaces them only once it is whole.

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{Stream, StreamExt, future, stream};
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Error, Event, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

/// A watch whose connection died unseen is noticed after this many seconds.
const WATCH_SECONDS: u32 = 60;
/// For each page of a list.
const LIST_TIMEOUT: Duration = Duration::from_secs(15);
/// Jitter makes each pause up to twice as long.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(500))
    .with_max_delay(Duration::from_secs(8))
    .with_jitter()
    .without_max_times();
/// A watch that lasted this long ends the backoff.
const STEADY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct View<K> {
    /// As they were last known. `None` before the first list.
    pub objects: Option<Vec<Arc<K>>>,
    /// Why they may be out of date.
    pub trouble: Option<String>,
    /// Whether that is a missing permission.
    pub is_forbidden: bool,
    /// Since the last whole list.
    pub failures: u32,
}

impl<K> Default for View<K> {
    fn default() -> Self {
        Self {
            objects: None,
            trouble: None,
            is_forbidden: false,
            failures: 0,
        }
    }
}

/// A view after each change, for ever.
pub fn views<K>(
    api: Api<K>,
    kind: K::DynamicType,
    filter: watcher::Config,
) -> impl Stream<Item = View<K>> + Send
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    K::DynamicType: Clone + Eq + Hash + Send + Sync,
{
    let (latest, views) = watch::channel(View::default());
    let follow = async move {
        let (mut store, mut pauses) = (Writer::new(kind), BACKOFF.build());
        loop {
            let began = Instant::now();
            let error = list_and_watch(&api, &filter, &mut store, &latest).await;
            let code = error.as_ref().and_then(status);
            // The server has only forgotten where the watch stood, which is routine.
            if code != Some(410) {
                latest.send_modify(|view| {
                    let silent = || "the API server does not answer a list".into();
                    view.trouble = Some(error.map_or_else(silent, |error| error.to_string()));
                    (view.is_forbidden, view.failures) = (code == Some(403), view.failures + 1);
                });
            }
            if began.elapsed() >= STEADY {
                pauses = BACKOFF.build();
            }
            sleep(pauses.next().unwrap_or(STEADY)).await;
        }
    };
    let follow = stream::once(follow).filter_map(|()| future::ready(None));
    let views = stream::unfold(views, |mut views| async move {
        views.changed().await.ok()?;
        let view = views.borrow_and_update().clone();
        Some((view, views))
    });
    stream::select(follow, views)
}

/// Returns the error that ended it, or `None` for a list that timed out.
async fn list_and_watch<K>(
    api: &Api<K>,
    filter: &watcher::Config,
    store: &mut Writer<K>,
    latest: &watch::Sender<View<K>>,
) -> Option<Error>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    K::DynamicType: Clone + Eq + Hash,
{
    let events = watcher(api.clone(), filter.clone().timeout(WATCH_SECONDS))
        // They are most of an object's metadata.
        .modify(|object| object.meta_mut().managed_fields = None);
    // Asked for more after an error, the watcher would call the server again at once.
    let events = stream::unfold(Some(events.boxed()), |events| async move {
        let mut events = events?;
        let event = events.next().await?;
        let rest = event.is_ok().then_some(events);
        Some((event, rest))
    });
    // In a rollout changes come in bursts, and each costs a pass over all objects.
    let mut bursts = events.ready_chunks(256).boxed();
    let mut is_listing = true;
    loop {
        let burst = match is_listing {
            true => timeout(LIST_TIMEOUT, bursts.next()).await.ok()??,
            false => bursts.next().await?,
        };
        let (mut has_changed, mut failure) = (false, None);
        for event in burst {
            match event {
                Ok(event) => {
                    store.apply_watcher_event(&event);
                    is_listing = matches!(event, Event::Init | Event::InitApply(_));
                    has_changed |= !is_listing;
                }
                Err(error) => failure = Some(error),
            }
        }
        if has_changed {
            latest.send_replace(View {
                objects: Some(store.as_reader().state()),
                ..View::default()
            });
        }
        if failure.is_some() {
            return failure;
        }
    }
}

fn status(error: &Error) -> Option<u16> {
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
    use std::pin::pin;
    use std::sync::Mutex;

    use k8s_openapi::api::core::v1::Pod;
    use kube::Client;
    use kube::client::Body;
    use serde_json::json;

    use super::*;

    type Lists = Arc<Mutex<Vec<Instant>>>;

    /// A server that gives the nth list the status `answer(n)`, or no answer. Its watches are silent.
    fn pods(answer: fn(usize) -> Option<u16>) -> (impl Stream<Item = View<Pod>>, Lists) {
        let lists = Lists::default();
        let noted = lists.clone();
        let server = tower::service_fn(move |request: http::Request<Body>| {
            let is_list = !request.uri().to_string().contains("watch=true");
            let mut lists = noted.lock().unwrap();
            let status = answer(lists.len()).filter(|_| is_list);
            lists.extend(is_list.then(Instant::now));
            async move {
                let Some(status) = status else {
                    return future::pending::<Result<_, Infallible>>().await;
                };
                let body = json!({"code": status, "metadata": {"resourceVersion": "1"}, "items": [{"metadata": {"name": "a"}}]});
                let body = Body::from(body.to_string().into_bytes());
                Ok(http::Response::builder().status(status).body(body).unwrap())
            }
        });
        let api = Api::default_namespaced(Client::new(server, "default"));
        (views(api, (), watcher::Config::default()), lists)
    }

    #[tokio::test(start_paused = true)]
    async fn a_list_that_hangs_is_reported_and_made_again() {
        let (views, _) = pods(|list| (list > 0).then_some(200));
        let mut views = pin!(views);
        let mut next = async || timeout(STEADY, views.next()).await.unwrap().unwrap();
        assert!(next().await.trouble.unwrap().contains("does not answer"));
        let view = next().await;
        assert_eq!((view.objects.unwrap().len(), view.trouble), (1, None));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_server_is_asked_less_and_less_often() {
        let (views, lists) = pods(|_| Some(500));
        views.take(12).count().await;
        let lists = lists.lock().unwrap();
        let pauses = Vec::from_iter(lists.windows(2).map(|pair| (pair[1] - pair[0]).as_secs()));
        assert!(pauses[0] <= 1, "{pauses:?}");
        let is_long = |pause| (8..=16).contains(pause);
        assert!(pauses[4..].iter().all(is_long), "{pauses:?}");
    }
}
