//! `warmpath record`

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::Method;
use reqwest::Response;
use serde_json::Value;

use super::admin_client::AdminClient;
use crate::system::files;
use crate::system::signals::StopSignals;
use crate::telemetry::recording::Line;

/// The limits of a trace that `simulate` and `bench` can read.
const MAX_REQUESTS: u32 = 1_000_000;
const MAX_BYTES: usize = 500 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The file to write the trace to. It must not exist yet.
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Stop after this long, such as 10m [default: stop on Ctrl-C]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Stop after this many requests.
    #[arg(long, value_name = "N", default_value_t = MAX_REQUESTS, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_REQUESTS)))]
    requests: u32,
    /// Record only this pool's requests [default: those of every pool]
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    #[command(flatten)]
    admin: AdminClient,
}

pub async fn run(args: &Args) -> Result<()> {
    let mut signals = StopSignals::new()?;
    let request = args.admin.request(Method::POST, "/v1/recordings")?;
    let request = request.query(&[("pool", &args.pool)]);
    let response = args.admin.open(request).await?;
    let name = args.out.display();
    let mut file = File::create_new(&args.out).with_context(|| format!("cannot create {name}"))?;
    eprintln!("Recording to {name}. Ctrl-C stops it.");

    let mut lines = Vec::new();
    let ended = tokio::select! {
        ended = copy(response, &mut file, &mut lines, args.requests as usize) => ended,
        () = tokio::time::sleep(args.duration.unwrap_or(Duration::MAX)) => Ok(()),
        () = signals.next() => Ok(()),
    };
    if lines.is_empty() {
        fs::remove_file(&args.out)?;
        ended?;
        bail!("no request with a prompt was served during the recording, so {name} is not written");
    }
    let count = lines.len();
    rewrite_in_order(&args.out, lines).with_context(|| format!("cannot sort {name}"))?;
    ended.with_context(|| format!("{name} holds the first {count} requests"))?;
    println!("Recorded requests: {count}. Try: warmpath simulate --trace {name}");
    println!("If the clients are agents that wait for each answer, add --users with their number.");
    Ok(())
}

/// Writes each line as it arrives, so that even a recording that is killed leaves a trace.
async fn copy(
    mut response: Response,
    file: &mut File,
    lines: &mut Vec<Line>,
    limit: usize,
) -> Result<()> {
    let (mut pending, mut written) = (Vec::new(), 0);
    while let Ok(Some(chunk)) = response.chunk().await {
        pending.extend(chunk);
        while let Some(end) = memchr::memchr(b'\n', &pending) {
            let text = &Vec::from_iter(pending.drain(..=end));
            let Ok(line) = serde_json::from_slice(text) else {
                let reply: Value = serde_json::from_slice(text).unwrap_or_default();
                let message = reply["error"]["message"].as_str();
                bail!("{}", message.unwrap_or("the shim's answer is not a trace"));
            };
            written += text.len();
            ensure!(written <= MAX_BYTES, "a trace holds at most 500 MiB");
            file.write_all(text)?;
            lines.push(line);
            if lines.len() == limit {
                return Ok(());
            }
        }
    }
    bail!("the connection to the shim was lost")
}

/// The shim reports requests as they end, but a trace lists them as they arrived.
fn rewrite_in_order(path: &Path, mut lines: Vec<Line>) -> Result<()> {
    lines.sort_by_key(|line| line.timestamp);
    let mut text = Vec::new();
    for line in lines {
        serde_json::to_writer(&mut text, &line)?;
        text.push(b'\n');
    }
    files::replace(path, &text, fs::metadata(path)?.permissions())
}
