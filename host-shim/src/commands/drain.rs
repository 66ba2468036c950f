//! `warmpath drain` and `warmpath resume`

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::net;
use crate::shim::ADMIN_TOKEN_VARIABLE;

/// By then every filter has heard of the change, and has reported what it booked before.
const SETTLING: Duration = Duration::from_millis(300);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Target {
    /// The replica's URL or id.
    replica: String,
    /// Only in this pool.
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// The shim's admin address. Its token, if it has one, is read from WARMPATH_ADMIN_TOKEN.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9190", value_parser = net::parse_address)]
    admin: SocketAddr,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Wait this long for its requests to end, and fail if they do not.
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
}

pub async fn drain(Args { target, wait }: &Args) -> Result<()> {
    let started = Instant::now();
    target.call("drain").await?;
    loop {
        sleep(SETTLING).await;
        match (target.call("drain").await?, wait) {
            (0, _) => println!("{} is drained", target.replica),
            (left, None) => println!("{} is draining; requests in flight: {left}", target.replica),
            (left, Some(wait)) => {
                ensure!(
                    started.elapsed() < *wait,
                    "{} is still draining; requests in flight: {left}",
                    target.replica
                );
                continue;
            }
        }
        return Ok(());
    }
}

pub async fn resume(target: &Target) -> Result<()> {
    target.call("resume").await?;
    sleep(SETTLING).await;
    println!("{} takes requests again", target.replica);
    Ok(())
}

impl Target {
    /// Returns the requests in flight on the replica.
    async fn call(&self, route: &str) -> Result<u64> {
        let url = format!("http://{}/v1/{route}", self.admin);
        let client = net::http_client(&url, None)?
            .timeout(CALL_TIMEOUT)
            .build()?;
        let mut request = client
            .post(url)
            .json(&json!({"replica": self.replica, "pool": self.pool}));
        if let Ok(token) = std::env::var(ADMIN_TOKEN_VARIABLE) {
            request = request.bearer_auth(token.trim());
        }
        let reply: Option<Value> = async { request.send().await.ok()?.json().await.ok() }.await;
        let reply = reply.unwrap_or_default();
        if let Some(message) = reply["error"]["message"].as_str() {
            bail!("{message}");
        }
        reply["requests"].as_u64().with_context(|| {
            format!(
                "no shim answers on {}; name its address with --admin",
                self.admin
            )
        })
    }
}
