//! Counts quotas in Redis, by a Lua script.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use redis::Script;
use warmpath_control::quotas::{Action, Call, CallError, CallResult, Counted, Entry, MAX_WINDOWS};

use super::leased_rate;
use super::redis::{Server, Unanswered};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("quotas.lua")));

/// Applies a call's operations in order, and returns the result of the last.
pub async fn count(server: &Server, call: &Call) -> CallResult {
    let mut result = Ok(Counted::default());
    for (entry, action) in &call.operations {
        result = apply(server, entry, *action).await;
        if let Some(limit) = call.retry_for {
            let retries = async {
                while result.is_err() {
                    server.pause().await;
                    result = apply(server, entry, *action).await;
                }
            };
            let _ = tokio::time::timeout(limit, retries).await;
        }
    }
    result
}

async fn apply(server: &Server, entry: &Entry, action: Action) -> CallResult {
    let result = match &entry.leased_rate {
        Some(rate) => {
            let wait = leased_rate::apply(server, rate, entry, action).await;
            wait.map(|wait| Counted {
                wait,
                ..Counted::default()
            })
        }
        None => apply_to_account(server, entry, action).await,
    };
    result.map_err(|error| CallError {
        cause: format!("{error:#}"),
        is_unanswered: error.is::<Unanswered>(),
    })
}

async fn apply_to_account(server: &Server, entry: &Entry, action: Action) -> Result<Counted> {
    let (name, used) = match action {
        Action::Take => ("take", 0),
        Action::Renew => ("renew", 0),
        Action::Charge => ("charge", 0),
        Action::Settle(used) => ("settle", used),
        Action::Cancel => ("cancel", 0),
    };
    let lifetime = entry.lifetime.as_millis() as u64;
    let mut script = SCRIPT.key(&entry.account);
    script.key(&entry.shared_account);
    script.arg((
        name,
        &entry.id,
        entry.cost,
        entry.limit,
        lifetime,
        used,
        MAX_WINDOWS,
    ));
    let (wait, used, reset): (u64, u64, u64) = server
        .call(|mut connection| async move { script.invoke_async(&mut connection).await })
        .await?;
    Ok(Counted {
        wait: (wait > 0).then(|| Duration::from_millis(wait)),
        used,
        reset: Duration::from_millis(reset),
    })
}
