//! The shim's end of each filter's gRPC stream.

use std::collections::HashMap;
use std::sync::Arc;

use axum::Router;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::{Status, Streaming};
use warmpath_core::config::Config;
use warmpath_core::link::{self, Down, DownKind, Hello, Readings, SILENCE, Up, UpKind};

use super::claims::Claims;
use super::grpc::{self, Outbox};
use super::state::Publication;
use super::{Shared, lookups, now};

pub fn routes(shared: &Arc<Shared>) -> Router {
    grpc::route(
        &format!("/{}/{}", link::SERVICE, link::METHOD),
        shared,
        serve,
    )
}

async fn serve(shared: Arc<Shared>, mut inbox: Streaming<Up>, outbox: Outbox<Down>) {
    let Ok(Ok(Some(Up {
        kind: Some(UpKind::Hello(hello)),
    }))) = timeout(SILENCE, inbox.message()).await
    else {
        return;
    };
    let config = match vet(&hello) {
        Ok(config) => config,
        Err(cause) => {
            tracing::error!("{cause}");
            // The filter retries as soon as it is turned away, so the pause keeps the log readable.
            sleep(SILENCE / 2).await;
            let _ = outbox.send(Err(Status::failed_precondition(cause))).await;
            return;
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
    shared.errands.detach(stream);
    shared.change(|state| state.detach(stream, now()));
}

fn vet(hello: &Hello) -> Result<Config, String> {
    if hello.version != link::VERSION {
        return Err(format!(
            "a filter speaks link version {}, and this shim version {}; load the module from `warmpath wasm`",
            hello.version,
            link::VERSION
        ));
    }
    Config::parse(&hello.configuration)
        .map_err(|error| format!("a filter's configuration is beyond this shim ({error}); run the shim of the filter's release"))
}

/// Runs until the filter leaves or falls silent.
async fn converse(
    shared: &Arc<Shared>,
    stream: u64,
    inbox: &mut Streaming<Up>,
    mail: &mut mpsc::UnboundedReceiver<DownKind>,
    outbox: &Outbox<Down>,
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
                let Some(UpKind::Report(mut report)) = message.ok()??.kind else { continue };
                let results = std::mem::take(&mut report.errands);
                for (pool, news) in &mut report.pools {
                    for lookup in news.lookups.drain(..) {
                        tokio::spawn(lookups::answer(shared.clone(), stream, pool.clone(), lookup));
                    }
                }
                claims.follow(shared, stream, &report);
                shared.schedule(|state| state.report(stream, report, now()));
                results.into_iter().for_each(|result| shared.errands.conclude(result));
                reports += 1;
                // In one write with the verdicts that this report brought about.
                let mut replies: Vec<_> = std::iter::from_fn(|| mail.try_recv().ok()).collect();
                replies.push(DownKind::Acknowledged(reports));
                replies
            }
            Some(message) = mail.recv() => vec![message],
            Ok(()) = published.changed() => told.news(&published.borrow_and_update()),
            () = sleep_until(heard + 2 * SILENCE) => return None,
        };
        for reply in replies {
            timeout(SILENCE, outbox.send(Ok(Down { kind: Some(reply) })))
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
    fn news(&mut self, publication: &Publication) -> Vec<DownKind> {
        let mut news = Vec::new();
        for readings in &publication.readings {
            if self
                .readings
                .insert(readings.pool.clone(), readings.clone())
                .as_ref()
                != Some(readings)
            {
                news.push(DownKind::Readings(readings.clone()));
            }
        }
        // After the readings, so that a new replica is known to be cold when it joins.
        for membership in &publication.memberships {
            if self
                .memberships
                .insert(membership.pool.clone(), membership.version)
                != Some(membership.version)
            {
                news.push(DownKind::Membership(membership.clone()));
            }
        }

        news
    }
}
