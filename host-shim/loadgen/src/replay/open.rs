//! An open loop: each request is sent at its scheduled time, however many are still unanswered.

use std::sync::Arc;
use std::time::Instant;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::task::JoinSet;

use super::body::Texts;
use super::client::Client;
use super::options::ReplayOptions;
use super::pacer::{self, DueRequest};
use super::progress::Progress;
use crate::{Error, Report, Sample, Workload};

/// Sends every request as a chat completion, and waits for the last reply.
///
/// Fails only if the run cannot start. Dropping the future cancels the requests in flight.
pub async fn replay(workload: &Workload, options: &ReplayOptions) -> Result<Report, Error> {
    let samples = replay_each(workload, options).await?;
    Ok(Report::of(&samples, options.time_scale))
}

/// Like [`replay`], but returns a sample for each request, in the order that they ended.
pub async fn replay_each(
    workload: &Workload,
    options: &ReplayOptions,
) -> Result<Vec<Sample>, Error> {
    replay_among(workload, options, &[]).await
}

/// Like [`replay_each`], but each request goes at random to `options.url` or one of `others`.
pub async fn replay_among(
    workload: &Workload,
    options: &ReplayOptions,
    others: &[String],
) -> Result<Vec<Sample>, Error> {
    let clients = Client::connect_each(options, others).await?;
    let clients = Vec::from_iter(clients.into_iter().map(Arc::new));
    let encoder = clients[0].clone();
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    let pace = options.speed * options.time_scale;
    let mut due_requests = pacer::start(workload.clone(), pace, move |request| {
        encoder.encode(request, &mut Texts::default())
    });

    let mut progress = Progress::new(workload.requests().len());
    let mut samples = Vec::with_capacity(workload.requests().len());
    let mut in_flight = JoinSet::new();
    let mut all_sent = false;
    while !(all_sent && in_flight.is_empty()) {
        tokio::select! {
            request = due_requests.recv(), if !all_sent => match request {
                Some(request) => {
                    let arrival = workload.requests()[request.index].arrival.as_secs_f64() / options.speed;
                    let client = &clients[rng.random_range(0..clients.len())];
                    in_flight.spawn(send(Arc::clone(client), request, arrival, options.time_scale));
                }
                None => all_sent = true,
            },
            Some(sample) = in_flight.join_next() => {
                samples.push(sample.expect("a request's task neither panics nor is cancelled"));
            }
            () = progress.due(), if options.progress => {
                let (done, total) = (samples.len(), workload.requests().len());
                let failed = samples.iter().filter(|it| it.result.is_err()).count();
                let in_flight = in_flight.len();
                progress.show(done, format!("{done}/{total} done, {in_flight} in flight, {failed} failed"));
            }
        }
    }
    Ok(samples)
}

async fn send(
    client: Arc<Client>,
    DueRequest { due, body, .. }: DueRequest,
    arrival: f64,
    time_scale: f64,
) -> Sample {
    let since_due = |at: Instant| at.duration_since(due).as_secs_f64() * time_scale;
    let lateness = since_due(Instant::now());
    let reply = client.complete(body).await;
    let first_token = reply.as_ref().ok().and_then(|reply| reply.first_token);
    Sample {
        arrival,
        lateness,
        first_token: first_token.map(since_due),
        end_to_end: since_due(Instant::now()),
        result: reply.map(|reply| reply.tokens),
    }
}
