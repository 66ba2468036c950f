//! `warmpath status`

use anyhow::Result;
use serde_json::Value;

use super::admin_client::AdminClient;
use super::terminal::{self, Sheet, share};

#[derive(clap::Args)]
pub struct Args {
    /// Print /state as it is.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: AdminClient,
}

pub async fn run(Args { json, admin }: &Args) -> Result<()> {
    let state = admin.call(admin.read("/state")?).await?;
    let is_ready = state["ready"].as_bool().ok_or_else(|| admin.absent())?;
    if *json {
        return Ok(terminal::print(format!("{state:#}\n").as_bytes())?);
    }
    let mut sheet = Sheet::default();
    let readiness = if is_ready { "Ready" } else { "Not ready" };
    sheet.line(format!(
        "{readiness}. Filters attached: {}. Requests waiting: {}.",
        state["filters"], state["waiting"]
    ));
    for problem in state["problems"]
        .as_object()
        .into_iter()
        .flat_map(|all| all.values())
    {
        sheet.line(format!("Problem: {}", text(problem)));
    }
    for pool in items(&state["pools"]) {
        describe_pool(pool, &mut sheet);
        describe_replicas(pool, &mut sheet);
        describe_admission(pool, &mut sheet);
    }
    Ok(sheet.print()?)
}

fn describe_pool(pool: &Value, sheet: &mut Sheet) {
    let mode = if pool["observe_only"] == true {
        ", only observing"
    } else {
        ""
    };
    sheet.line("");
    sheet.line(format!(
        "Pool {}, policy {}{mode}",
        text(&pool["name"]),
        text(&pool["policy"])
    ));
    let (peers, trial) = (&pool["peers"], &pool["trial"]);
    if peers.is_object() {
        sheet.line(format!("Other proxies: {}", peers["count"]));
    }
    if trial.is_object() {
        sheet.line(format!(
            "Observed requests: {}. Envoy agreed on {}, and missed {} cached tokens.",
            trial["requests"],
            share(number(&trial["agreements"]), number(&trial["requests"])),
            trial["forgone_cached_tokens"],
        ));
    }
    for problem in
        items(&pool["problems"]).chain(Some(&peers["problem"]).filter(|it| it.is_string()))
    {
        sheet.line(format!("Problem: {}", text(problem)));
    }
}

fn describe_replicas(pool: &Value, sheet: &mut Sheet) {
    sheet.row([
        "REPLICA", "STATE", "RUNNING", "OTHERS'", "PREFILL", "PINNED", "CACHED", "TOKENS/S",
        "MODELS",
    ]);
    for replica in items(&pool["replicas"]) {
        let (load, cache) = (&replica["load"], number(&replica["cache_tokens"]));
        let rank = replica["rank"].as_u64().map(|rank| format!("@{rank}"));
        let models = Vec::from_iter(items(&replica["models"]).map(text)).join(", ");
        sheet.row([
            text(&replica["id"]) + &rank.unwrap_or_default(),
            text(&replica["state"]),
            text(&load["requests"]),
            text(&load["foreign_requests"]),
            text(&load["active_prefill_tokens"]),
            share(number(&load["pinned_tokens"]), cache),
            share(number(&replica["indexed_tokens"]), cache),
            number(&replica["prefill_tokens_per_second"]).to_string(),
            replica["problem"]
                .as_str()
                .map_or(models, |problem| format!("({problem})")),
        ]);
    }
}

fn describe_admission(pool: &Value, sheet: &mut Sheet) {
    if items(&pool["classes"]).count() > 1 {
        sheet.line("");
        sheet.row(["CLASS", "PROFILE", "WAITING", "UNCACHED TOKENS"]);
        for class in items(&pool["classes"]) {
            sheet.row(
                ["name", "profile", "requests", "uncached_tokens"].map(|key| text(&class[key])),
            );
        }
    }
    if items(&pool["gates"]).count() > 0 {
        sheet.line("");
        sheet.row(["GATE", "CLASS", "BUDGET", "ROOM", "PROBLEM"]);
        for gate in items(&pool["gates"]) {
            let [name, class, room, problem] =
                ["name", "policy_class", "room", "problem"].map(|key| text(&gate[key]));
            sheet.row([
                name,
                class,
                share(number(&gate["budget"]), 1.0),
                room,
                problem,
            ]);
        }
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(0.0)
}

fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
