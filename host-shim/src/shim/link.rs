//! The shim's end of each filter's gRPC stream.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tonic::{Status, Streaming};
use warmpath_core::config::Config;
use warmpath_core::model::messages::{
    self, Readings, SILENCE, ToFilter, ToFilterKind, ToShim, ToShimKind,
};

use super::claims::Claims;
use super::grpc::{self, Outbox};
use super::state::Publication;
use super::{Shared, lookups, now};

pub fn routes(shared: &Arc<Shared>) -> Router {
    grpc::route(
        &format!("/{}/{}", messages::SERVICE, messages::METHOD),
        shared,
        serve,
    )
}

async fn serve(shared: Arc<Shared>, mut inbox: Streaming<ToShim>, outbox: Outbox<ToFilter>) {
    let Ok(Ok(Some(ToShim {
        kind: Some(ToShimKind::Hello(hello)),
    }))) = timeout(SILENCE, inbox.message()).await
    else {
        return;
    };
    let config = match (Config::parse(&hello.configuration), hello.version) {
        (Ok(config), messages::VERSION) => config,
        (config, version) => {
            let cause = match &config {
                Err(error) if version == messages::VERSION => format!(
                    "the filter's configuration is beyond the shim ({error}); run the shim of the filter's release"
                ),
                _ => format!(
                    "the filter speaks link version {version}, and the shim version {}; it routes as without a shim until you load the module from `warmpath wasm`",
                    messages::VERSION
                ),
            };
            shared.change(|state| state.turn_away(&hello, config.ok(), cause.clone(), now()));
            return turn_away(&shared, cause, &outbox).await;
        }
    };
    let stream = shared.state().next_stream();
    let (mailbox, mut mail) = mpsc::unbounded_channel();
    shared.mailboxes().insert(stream, mailbox);
    shared.change(|state| state.attach(stream, &hello, config, now()));
    drop(hello);
    shared.cached.notify_one();
    converse(&shared, stream, &mut inbox, &mut mail, &outbox).await;
    shared.mailboxes().remove(&stream);
    shared.commands.detach(stream);
    shared.change(|state| state.detach(stream, now()));
}

/// The filter calls again at once, so it is kept for a while, and told its replicas meanwhile.
async fn turn_away(shared: &Shared, cause: String, outbox: &Outbox<ToFilter>) {
    let (mut published, mut told) = (shared.published.subscribe(), Told::default());
    published.mark_changed();
    let tell = async {
        while published.changed().await.is_ok() {
            let news = told.memberships(&published.borrow_and_update());
            for kind in news {
                let _ = outbox.send(Ok(ToFilter { kind: Some(kind) })).await;
            }
        }
    };
    let _ = timeout(SILENCE / 2, tell).await;
    let _ = timeout(
        SILENCE,
        outbox.send(Err(Status::failed_precondition(cause))),
    )
    .await;
}

/// Runs until the filter leaves or falls silent.
async fn converse(
    shared: &Arc<Shared>,
    stream: u64,
    inbox: &mut Streaming<ToShim>,
    mail: &mut mpsc::UnboundedReceiver<ToFilterKind>,
    outbox: &Outbox<ToFilter>,
) -> Option<()> {
    let mut published = shared.published.subscribe();
    published.mark_changed();
    let mut told = Told::default();
    let mut claims = Claims::default();
    let mut heard = Instant::now();
    let mut reports = 0;
    loop {
        let replies = tokio::select! {
            // After a stall of its own, the shim must read before it judges the filter's silence.
            biased;
            message = inbox.message() => {
                heard = Instant::now();
                let Some(ToShimKind::Report(mut report)) = message.ok()??.kind else { continue };
                let results = std::mem::take(&mut report.commands);
                for (pool, news) in &mut report.pools {
                    for lookup in news.lookups.drain(..) {
                        tokio::spawn(lookups::answer(shared.clone(), stream, pool.clone(), lookup));
                    }
                    for served in news.served.drain(..) {
                        let _ = shared.served.0.send(Arc::new((pool.clone(), served)));
                    }
                }
                claims.follow(shared, stream, &report);
                shared.schedule(|state| state.report(stream, report, now()));
                results.into_iter().for_each(|result| shared.commands.conclude(result));
                reports += 1;
                // In one write with the verdicts that this report brought about.
                let mut replies: Vec<_> = std::iter::from_fn(|| mail.try_recv().ok()).collect();
                replies.push(ToFilterKind::Acknowledged(reports));
                replies
            }
            Some(message) = mail.recv() => vec![message],
            Ok(()) = published.changed() => told.news(&published.borrow_and_update()),
            () = sleep_until(heard + 2 * SILENCE) => return None,
        };
        for reply in replies {
            timeout(SILENCE, outbox.send(Ok(ToFilter { kind: Some(reply) })))
                .await
                .ok()?
                .ok()?;
        }
    }
}

/// What one filter has been sent, by pool.
#[derive(Default)]
struct Told {
    memberships: HashMap<String, u64>,
    readings: HashMap<String, Readings>,
}

impl Told {
    fn news(&mut self, publication: &Publication) -> Vec<ToFilterKind> {
        let mut news = Vec::new();
        for readings in &publication.readings {
            if self
                .readings
                .insert(readings.pool.clone(), readings.clone())
                .as_ref()
                != Some(readings)
            {
                news.push(ToFilterKind::Readings(readings.clone()));
            }
        }
        // After the readings, so that a new replica is known to be cold when it joins.
        news.extend(self.memberships(publication));
        news
    }

    fn memberships(&mut self, publication: &Publication) -> Vec<ToFilterKind> {
        let mut news = Vec::new();
        for membership in &publication.memberships {
            if self
                .memberships
                .insert(membership.pool.clone(), membership.version)
                != Some(membership.version)
            {
                news.push(ToFilterKind::Membership(membership.clone()));
            }
        }

        news
    }
}
