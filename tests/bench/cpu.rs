//! Each router's own CPU time, with replicas that answer at once and prompts that never repeat.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::Json;
use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use futures::future::try_join_all;
use serde_json::json;
use tokio::net::TcpListener;
use warmpath_loadgen::Segment;

use crate::routers::{MODEL, Router, Running};

const REPLICAS: usize = 8;
const CONNECTIONS: usize = 8;
const PROMPT_KILOBYTES: [usize; 3] = [2, 48, 512];
const WARM_UP: Duration = Duration::from_secs(1);
/// Stands where each prompt's serial number goes.
const SERIAL: &str = "################";

#[derive(clap::Args)]
pub struct Args {
    /// Each router is measured this many times, in turn, and the median counts.
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// The length of one measurement.
    #[arg(long, default_value_t = 4)]
    seconds: u64,
}

pub async fn run(args: Args) -> Result<()> {
    let replicas = try_join_all((0..REPLICAS).map(|_| instant_replica())).await?;
    println!(
        "CPU µs a request  {:>14} {:>14}  ratio",
        Router::Sglang.name(),
        Router::Warmpath.name()
    );
    for kilobytes in PROMPT_KILOBYTES {
        let body = chat_body(kilobytes << 10);
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..args.rounds {
            for (router, samples) in [Router::Sglang, Router::Warmpath]
                .into_iter()
                .zip(&mut samples)
            {
                let running = router.start(&replicas, 1.0).await?;
                drive(&running, &body, WARM_UP).await?;
                let before = running.cpu_time()?;
                let requests = drive(&running, &body, Duration::from_secs(args.seconds)).await?;
                samples.push((running.cpu_time()? - before).as_secs_f64() * 1e6 / requests as f64);
            }
        }
        eprintln!("  rounds: {samples:.0?}");
        let [peer, ours] = samples.map(|mut samples| {
            samples.sort_by(f64::total_cmp);
            samples[samples.len() / 2]
        });
        println!(
            "{kilobytes:>14} KB  {peer:>14.0} {ours:>14.0}  {:.2}",
            ours / peer
        );
    }
    Ok(())
}

/// Prose with the newlines and quotes that JSON must escape.
fn chat_body(prompt_bytes: usize) -> String {
    let mut prompt = SERIAL.to_owned();
    Segment {
        id: 1,
        tokens: prompt_bytes as u32 / 3,
    }
    .write_text(&mut prompt);
    prompt.truncate(prompt_bytes);
    json!({"model": MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": 8})
        .to_string()
}

/// Keeps every connection busy for `length`, and returns the number of requests.
async fn drive(router: &Running, body: &str, length: Duration) -> Result<u64> {
    static SERIALS: AtomicU64 = AtomicU64::new(0);
    let (head, tail) = body
        .split_once(SERIAL)
        .expect("the body has a place for it");
    let client = reqwest::Client::builder().no_proxy().build()?;
    let url = format!("{}/v1/chat/completions", router.url);
    let deadline = Instant::now() + length;
    let connection = |_| async {
        let mut requests = 0;
        while Instant::now() < deadline {
            // Scrambled, so that prompts differ from their first bytes.
            let serial = SERIALS
                .fetch_add(1, Ordering::Relaxed)
                .wrapping_mul(0x9E37_79B9_7F4A_7C15);
            let request = client.post(&url).header("content-type", "application/json");
            request
                .body(format!("{head}{serial:016x}{tail}"))
                .send()
                .await?
                .error_for_status()?
                .bytes()
                .await?;
            requests += 1;
        }
        anyhow::Ok(requests)
    };
    Ok(try_join_all((0..CONNECTIONS).map(connection))
        .await?
        .into_iter()
        .sum())
}

async fn instant_replica() -> Result<String> {
    let answer = |_: Bytes| async {
        let choice = json!({"index": 0, "message": {"role": "assistant", "content": "Yes."}, "finish_reason": "stop"});
        let usage = json!({"prompt_tokens": 500, "completion_tokens": 2, "total_tokens": 502});
        Json(
            json!({"id": "1", "object": "chat.completion", "created": 0, "model": MODEL, "choices": [choice], "usage": usage}),
        )
    };
    let routes = axum::Router::new()
        .route("/v1/chat/completions", post(answer))
        .route(
            "/v1/models",
            get(|| async {
                Json(json!({"object": "list", "data": [{"id": MODEL, "object": "model"}]}))
            }),
        )
        .route("/health", get(|| async {}))
        .layer(DefaultBodyLimit::disable());
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(url)
}
