//! What a burst of large bodies does to the small requests beside it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::body::Bytes;
use futures::future::join_all;
use serde_json::{Value, json};

use crate::instant::{self, chat_body, drive};
use crate::median;
use crate::routers::{Options, Router, Running};

const SMALL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// How many large bodies are sent at once.
    #[arg(long, default_value_t = 300)]
    bodies: usize,
    /// The size of each.
    #[arg(long, default_value_t = 10)]
    megabytes: usize,
    /// Warmpath is compared with these.
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "picker,buffering,sglang")]
    peers: Vec<Router>,
}

pub async fn run(args: Args) -> Result<()> {
    let replicas = instant::fleet().await?;
    let body = chat_body(args.megabytes * 1_000_000);
    // With room for all bodies, so that every router does the same work.
    let roomy = json!({"max_queued_bytes": 2 * args.bodies * body.len()});
    let mut metered = roomy.clone();
    metered["gate"] = json!({"gate_type": "token-quota", "gate_params": {"limit": 1_000_000_000_000_u64, "window": "1h"}});
    let own = [
        ("Warmpath", Value::Null),
        ("Warmpath, with room for all", roomy.clone()),
        ("The same, with a quota", metered),
    ];
    let own = own.map(|(name, settings)| (name, Router::Warmpath, settings));
    let peers = args.peers.iter().map(|it| (it.name(), *it, roomy.clone()));
    println!(
        "| | Small requests: median, ms | Longest | Failed | Large: answered | CPU, ms a MB | The same, sent in turn |\n|---{}|",
        "|--:".repeat(6)
    );
    for (name, router, settings) in own.into_iter().chain(peers) {
        let options = Options {
            settings,
            ..Options::default()
        };
        let running = router.start_with(options, &replicas, 1.0).await?;
        let start = running.cpu_time()?;
        let in_turn = drive(&running, &[&body], 1, |sent| sent < 30).await?;
        let middle = running.cpu_time()?;
        let (answered, small) = burst(&running, body.clone().into(), args.bodies).await?;
        let per_megabyte = |time: Duration, bodies: usize| {
            time.as_secs_f64() * 1e3 / (bodies * args.megabytes) as f64
        };
        let millis = Vec::from_iter(small.iter().map(|(time, _)| time.as_secs_f64() * 1e3));
        println!(
            "| {name} | {:.0} | {:.0} | {} | {answered} | {:.2} | {:.2} |",
            median(millis.clone()),
            millis.into_iter().fold(0.0, f64::max),
            small.iter().filter(|(_, is_answered)| !is_answered).count(),
            per_megabyte(running.cpu_time()? - middle, args.bodies),
            per_megabyte(middle - start, in_turn as usize),
        );
    }
    Ok(())
}

/// Returns how many large bodies were answered, and each small request's time and success.
async fn burst(
    router: &Running,
    body: Bytes,
    count: usize,
) -> Result<(usize, Vec<(Duration, bool)>)> {
    let url = format!("{}/v1/chat/completions", router.url);
    let is_answered = |client: &reqwest::Client, body: Bytes| {
        let request = client.post(&url).header("content-type", "application/json");
        let sent = request.body(body).send();
        async { sent.await.is_ok_and(|reply| reply.status().is_success()) }
    };
    let (client, is_over) = (instant::client()?, Cell::new(false));
    let large = async {
        let sends = (0..count).map(|_| tokio::spawn(is_answered(&client, body.clone())));
        let results = join_all(sends).await;
        is_over.set(true);
        results.into_iter().flatten().filter(|it| *it).count()
    };
    let (own_client, question) = (instant::client()?, Bytes::from(chat_body(2 << 10)));
    let small = async {
        let mut results = Vec::new();
        loop {
            let sent = Instant::now();
            let was_answered = is_answered(&own_client, question.clone()).await;
            results.push((sent.elapsed(), was_answered));
            if is_over.get() {
                return results;
            }
            tokio::time::sleep(SMALL_INTERVAL).await;
        }
    };
    Ok(tokio::join!(large, small))
}
