//! Open-loop replay: each request leaves at its time, however many are still unanswered.
//!
//! Latency counts from that time, not from when the request really left, so neither a slow server
//! nor a slow generator can hide a queue.

mod client;
mod pacer;
mod progress;
mod reply;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::task::JoinSet;

use crate::{Error, Report, Workload, error::check_factor, report::Tally};
use client::Client;
use progress::Progress;
pub(crate) use reply::{Answer, Failure};

/// Where and how to replay a workload.
#[derive(Clone, Debug)]
pub struct ReplayOptions {
    /// The server's base URL, with or without `/v1`.
    pub url: String,
    /// Sent as a bearer token. Default: none.
    pub api_key: Option<String>,
    /// Further headers for every request, as names and values.
    pub headers: Vec<(String, String)>,
    /// Default: the first that `/v1/models` lists.
    pub model: Option<String>,
    /// Whether to stream. Unstreamed replies give no first-token time. Default true.
    pub stream: bool,
    /// Whether to send `ignore_eos`, which makes answers reach their length. Default true.
    pub ignore_eos: bool,
    /// Multiplies the arrival rate. Default 1.
    pub speed: f64,
    /// The simulated fleet's time scale: compresses arrivals and stretches results. Default 1.
    pub time_scale: f64,
    /// How long one request may take, in real time. Default ten minutes.
    pub timeout: Duration,
    /// Whether to show progress on standard error. Default false.
    pub progress: bool,
}

impl ReplayOptions {
    /// The defaults, for a server at `url`.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            api_key: None,
            headers: Vec::new(),
            model: None,
            stream: true,
            ignore_eos: true,
            speed: 1.0,
            time_scale: 1.0,
            timeout: Duration::from_secs(600),
            progress: false,
        }
    }
}

/// What became of one request.
pub(crate) struct Outcome {
    pub due: Instant,
    pub sent: Instant,
    pub ended: Instant,
    pub result: Result<Answer, Failure>,
}

/// Sends every request as a chat completion, and waits for the last answer.
///
/// Fails only if the run cannot start. Dropping the future cancels the requests in flight.
pub async fn replay(workload: &Workload, options: &ReplayOptions) -> Result<Report, Error> {
    check_factor("speed", options.speed)?;
    check_factor("time scale", options.time_scale)?;
    if options.timeout.is_zero() {
        return Err(Error::InvalidSetting(
            "the timeout must be above zero".to_owned(),
        ));
    }
    let client = Arc::new(Client::connect(options).await?);
    let encoder = Arc::clone(&client);
    let pace = options.speed * options.time_scale;
    let mut departures = pacer::start(workload.clone(), pace, move |r| encoder.encode(r));

    let mut progress = Progress::new(workload.requests().len(), options.progress);
    let mut tally = Tally::new(options.time_scale);
    let mut in_flight = JoinSet::new();
    let mut all_sent = false;
    while !(all_sent && in_flight.is_empty()) {
        tokio::select! {
            departure = departures.recv(), if !all_sent => match departure {
                Some((due, body)) => {
                    in_flight.spawn(attempt(Arc::clone(&client), due, body));
                }
                None => all_sent = true,
            },
            Some(outcome) = in_flight.join_next() => {
                tally.record(outcome.expect("a request's task neither panics nor is cancelled"));
            }
            () = progress.due() => progress.show(&tally, in_flight.len()),
        }
    }
    Ok(tally.into_report())
}

async fn attempt(client: Arc<Client>, due: Instant, body: Vec<u8>) -> Outcome {
    let sent = Instant::now();
    let result = client.complete(body).await;
    Outcome {
        due,
        sent,
        ended: Instant::now(),
        result,
    }
}
