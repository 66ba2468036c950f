//! Takes tokens from a bucket in Redis, whose rate a controller leases. A Lua script does the work.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use redis::Script;
use warmpath_control::quotas::{Action, Entry};
use warmpath_core::config::gate::LeasedRate;

use super::redis::Server;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("leased_rate.lua")));

/// `None` if the action is done, or else how soon it is worth asking again.
pub async fn apply(
    server: &Server,
    rate: &LeasedRate,
    entry: &Entry,
    action: Action,
) -> Result<Option<Duration>> {
    match action {
        // Without a valid lease the gate is simply closed. `budget` reports why.
        Action::Take => {
            let (_, millis) = run(server, rate, "take", entry.limit - entry.cost).await?;
            Ok((millis > 0).then(|| Duration::from_millis(millis)))
        }
        // A refund that was sent twice would exceed the rate, so a failed one is dropped.
        Action::Settle(0) => {
            let _ = run(server, rate, "refund", 0).await;
            Ok(None)
        }
        _ => Ok(None),
    }
}

/// 1 while a rate above 0 is leased, and 0 during a pause.
pub async fn budget(server: &Server, rate: &LeasedRate) -> Result<f64> {
    let (problem, millis) = run(server, rate, "check", 0).await?;
    ensure!(
        problem.is_empty(),
        "the lease in {} {problem}",
        rate.control_key
    );
    Ok(if millis == 0 { 1.0 } else { 0.0 })
}

async fn run(
    server: &Server,
    rate: &LeasedRate,
    action: &str,
    credit: u64,
) -> Result<(String, u64)> {
    let mut script = SCRIPT.key(&rate.control_key);
    script.key(&rate.state_key);
    script.arg((action, &rate.pool_id, rate.burst_seconds, credit));
    server
        .call(|mut connection| async move { script.invoke_async(&mut connection).await })
        .await
}
