//! `warmpath record`

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::Method;
use reqwest::Response;
use serde_json::Value;

use super::StopSignals;
use super::admin_client::AdminClient;
use crate::telemetry::recording::Line;

/// `simulate` and `bench` read no more.
const MAX_REQUESTS: u32 = 1_000_000;
const MAX_BYTES: usize = 500 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the trace. It must not exist yet.
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Stop after this long [default: on Ctrl-C]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Stop after so many requests.
    #[arg(long, value_name = "N", default_value_t = MAX_REQUESTS, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_REQUESTS)))]
    requests: u32,
    /// Only this pool's requests.
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    #[command(flatten)]
    admin: AdminClient,
}

pub async fn run(args: &Args) -> Result<()> {
    let mut signals = StopSignals::new()?;
    let request = args.admin.request(Method::POST, "/v1/recordings")?;
    let response = args
        .admin
        .open(request.query(&[("pool", &args.pool)]))
        .await?;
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
        bail!("no request with a prompt was served meanwhile, so {name} is not written");
    }
    let count = lines.len();
    rewrite_in_order(&args.out, lines).with_context(|| format!("cannot sort {name}"))?;
    ended.with_context(|| format!("{name} holds the first {count} requests"))?;
    println!("Recorded requests: {count}. Try: warmpath simulate --trace {name}");
    Ok(())
}

/// Writes each line as it comes, so that a recording that is killed has them.
async fn copy(
    mut response: Response,
    file: &mut File,
    lines: &mut Vec<Line>,
    limit: usize,
) -> Result<()> {
    let (mut pending, mut written) = (Vec::new(), 0);
    while let Ok(Some(chunk)) = response.chunk().await {
        pending.extend(chunk);
        let whole = pending
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(0, |last| last + 1);
        for text in pending
            .drain(..whole)
            .as_slice()
            .split_inclusive(|byte| *byte == b'\n')
        {
            let line = serde_json::from_slice(text).map_err(|_| {
                let reply: Value = serde_json::from_slice(text).unwrap_or_default();
                anyhow!(
                    "{}",
                    reply["error"]["message"]
                        .as_str()
                        .unwrap_or("the shim sends no trace")
                )
            })?;
            written += text.len();
            ensure!(written <= MAX_BYTES, "a trace holds at most 500 MiB");
            file.write_all(text)?;
            lines.push(line);
            if lines.len() == limit {
                return Ok(());
            }
        }
    }
    bail!("the shim has gone")
}

/// Requests are reported as they end, and a trace lists them as they arrived.
fn rewrite_in_order(path: &Path, mut lines: Vec<Line>) -> Result<()> {
    lines.sort_by_key(|line| line.timestamp);
    let path = std::path::absolute(path)?;
    let draft = tempfile::NamedTempFile::new_in(path.parent().context("it has no directory")?)?;
    let mut writer = BufWriter::new(draft.as_file());
    for line in lines {
        serde_json::to_writer(&mut writer, &line)?;
        writer.write_all(b"\n")?;
    }
    writer
        .into_inner()
        .map_err(|error| error.into_error())?
        .set_permissions(fs::metadata(&path)?.permissions())?;
    Ok(draft.persist(path).map(drop)?)
}
