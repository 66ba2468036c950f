//! A shuffled batch of questions about shared documents: as a job for Warmpath, and in file order
//! through each peer, from a client that keeps a fixed number of requests open.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};
use warmpath_fleet::Fleet;

use crate::first_token::{REPLICAS, replica_config};
use crate::routers::{MODEL, Options, Router, Running, SCRATCH};

const CHAT: &str = "/v1/chat/completions";
const QUESTION_TOKENS: usize = 40;
/// The request that showed Warmpath to be up was interactive, so it keeps replicas free for this long.
pub const UNTIL_IDLE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    /// By default, the documents are three times as large as the fleet's caches.
    #[arg(long, default_value_t = 512)]
    documents: usize,
    #[arg(long, default_value_t = 6000)]
    document_tokens: usize,
    /// For each document.
    #[arg(long, default_value_t = 8)]
    questions: usize,
    #[arg(long, default_value_t = 64)]
    answer_tokens: u32,
    /// For each replica.
    #[arg(long, default_value_t = 131_072)]
    cache_tokens: u32,
    /// These get the requests in file order.
    #[arg(long, value_delimiter = ',', default_value = "sglang,vllm,smg")]
    peers: Vec<Router>,
    /// Each peer runs once with each of these numbers of open requests.
    #[arg(long, value_delimiter = ',', default_value = "64,256")]
    concurrency: Vec<usize>,
    /// How many times faster than real time the fleet runs.
    #[arg(long, default_value_t = 4.0)]
    time_scale: f64,
}

pub async fn run(args: Args) -> Result<()> {
    let (bodies, client) = (args.bodies(), Client::builder().no_proxy().build()?);
    println!("| Router | Open requests | Time | Cache hit rate |\n|---|--:|--:|--:|");
    let ours = {
        let (fleet, store) = (args.fleet().await?, tempfile::tempdir_in(SCRATCH)?);
        let flags = format!("--batch-dir {}", store.path().display());
        let options = Options {
            flags: &flags,
            ..Options::default()
        };
        let running = Router::Warmpath
            .start_with(options, &fleet.urls(), args.time_scale)
            .await?;
        tokio::time::sleep(UNTIL_IDLE).await;
        let elapsed = run_job(&client, &running, &bodies).await?;
        args.report("Warmpath, as a job", "", elapsed, &fleet)
    };
    let mut best = f64::INFINITY;
    for peer in &args.peers {
        for open in &args.concurrency {
            let fleet = args.fleet().await?;
            let running = peer.start(&fleet.urls(), args.time_scale).await?;
            let (url, start) = (format!("{}{CHAT}", running.url), Instant::now());
            let calls = stream::iter(&bodies).map(|body| call(client.post(&url).json(body)));
            let replies = calls.buffer_unordered(*open).map_ok(drop);
            replies.try_collect::<()>().await?;
            best = best.min(args.report(peer.name(), &open.to_string(), start.elapsed(), &fleet));
        }
    }
    println!("\nWarmpath's time over the best peer's: {:.2}", ours / best);
    Ok(())
}

impl Args {
    fn bodies(&self) -> Vec<Value> {
        let (mut random, mut bodies) = (fastrand::Rng::with_seed(1), Vec::new());
        // The simulated tokenizer makes one token of each word.
        let mut text = |tokens| {
            let letter = |at| if at % 6 == 0 { ' ' } else { random.lowercase() };
            String::from_iter((0..6 * tokens).map(letter))
        };
        for _ in 0..self.documents {
            let document = text(self.document_tokens);
            for _ in 0..self.questions {
                let message =
                    json!({"role": "user", "content": document.clone() + &text(QUESTION_TOKENS)});
                bodies.push(json!({"model": MODEL, "messages": [message], "max_tokens": self.answer_tokens}));
            }
        }
        random.shuffle(&mut bodies);
        bodies
    }

    async fn fleet(&self) -> Result<Fleet> {
        let mut config = replica_config(self.time_scale);
        config.engine.cache_tokens = self.cache_tokens;
        config.engine.max_model_len = config.engine.max_model_len.min(self.cache_tokens);
        Ok(Fleet::start(REPLICAS, config).await?)
    }

    /// Prints a row, and returns its seconds on the fleet's clock.
    fn report(&self, name: &str, open: &str, elapsed: Duration, fleet: &Fleet) -> f64 {
        let seconds = elapsed.as_secs_f64() * self.time_scale;
        let stats = || fleet.iter().map(|replica| replica.stats());
        let cached: u64 = stats().map(|it| it.cached_tokens).sum();
        let all: u64 = stats().map(|it| it.prompt_tokens).sum();
        println!(
            "| {name} | {open} | {seconds:.0} s | {:.1}% |",
            100.0 * cached as f64 / all as f64
        );
        seconds
    }
}

/// The time from the upload's start until the results have been downloaded.
pub async fn run_job(client: &Client, running: &Running, bodies: &[Value]) -> Result<Duration> {
    let part = "--edge\r\ncontent-disposition: form-data; name=";
    let mut form = format!("{part}purpose\r\n\r\nbatch\r\n{part}file; filename=in.jsonl\r\n\r\n");
    for (index, body) in bodies.iter().enumerate() {
        let line =
            json!({"custom_id": index.to_string(), "method": "POST", "url": CHAT, "body": body});
        form += &format!("{line}\n");
    }
    let (url, start) = (&running.url, Instant::now());
    let upload = client
        .post(format!("{url}/v1/files"))
        .body(form + "\r\n--edge--\r\n");
    let file = call(upload.header("content-type", "multipart/form-data; boundary=edge")).await?;
    let asked = json!({"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"});
    let mut batch = call(client.post(format!("{url}/v1/batches")).json(&asked)).await?;
    let path = format!(
        "{url}/v1/batches/{}",
        batch["id"].as_str().context("no id")?
    );
    while batch["status"] == "validating" || batch["status"] == "in_progress" {
        tokio::time::sleep(POLL_INTERVAL).await;
        batch = call(client.get(&path)).await?;
    }
    let output = batch["output_file_id"]
        .as_str()
        .with_context(|| batch.to_string())?;
    let output = client
        .get(format!("{url}/v1/files/{output}/content"))
        .send()
        .await?;
    ensure!(
        output.text().await?.lines().count() == bodies.len(),
        "lines have failed: {batch}"
    );
    Ok(start.elapsed())
}

async fn call(request: RequestBuilder) -> Result<Value> {
    Ok(request.send().await?.error_for_status()?.json().await?)
}
