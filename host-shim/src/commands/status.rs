//! `warmpath status`

use anyhow::Result;
use serde_json::Value;

use super::admin_client::AdminClient;
use super::terminal::{self, Page, share};

#[derive(clap::Args)]
pub struct Args {
    /// Print the whole state as JSON, as /state serves it.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: AdminClient,
}

pub async fn run(Args { json, admin }: &Args) -> Result<()> {
    let request = admin.anonymous(http::Method::GET, "/state")?;
    let state = admin.call(request).await?;
    let is_ready = state["ready"].as_bool().ok_or_else(|| admin.no_shim())?;
    if *json {
        return terminal::print_json(&state);
    }
    let mut page = Page::default();
    let readiness = match state["health"].as_str() {
        Some("outage") => "Outage",
        _ if !is_ready => "Not ready",
        Some("degraded") => "Degraded",
        _ => "Ready",
    };
    page.line(format!(
        "{readiness}. Filters attached: {}. Requests waiting: {}.",
        state["filters"], state["waiting"]
    ));
    for alarm in items(&state["alarms"]) {
        let label = match alarm["severity"].as_str() {
            Some("critical") => "Alarm",
            Some("warning") => "Problem",
            _ => "Note",
        };
        let is_ambiguous = items(&state["pools"]).count() > 1;
        let pool = alarm["pool"].as_str().filter(|_| is_ambiguous);
        let pool = pool
            .map(|name| format!("pool {name}: "))
            .unwrap_or_default();
        page.line(format!("{label}: {pool}{}", text(&alarm["message"])));
    }
    for pool in items(&state["pools"]) {
        describe_pool(pool, &mut page);
        describe_replicas(pool, &mut page);
        describe_admission(pool, &mut page);
    }
    describe_tenants(&state, &mut page);
    page.print()
}

fn describe_tenants(state: &Value, page: &mut Page) {
    if items(&state["tenants"]).count() == 0 {
        return;
    }
    page.line("");
    page.row([
        "TENANT",
        "ANSWERED",
        "FAILED",
        "REFUSED",
        "PROMPT",
        "CACHED",
        "OUTPUT",
        "MEAN WAIT",
        "LEFT",
    ]);
    for tenant in items(&state["tenants"]) {
        let left = items(&tenant["quotas"]).map(|quota| match quota["is_spent"] == true {
            true => format!("{} spent", text(&quota["name"])),
            false => format!("{} {}", text(&quota["name"]), quota["remaining"]),
        });
        let left = Some(Vec::from_iter(left).join(", ")).filter(|it| !it.is_empty());
        let ended = |outcome: &str| number(&tenant["requests"][outcome]);
        let wait = tenant["wait_seconds"].as_f64().map(terminal::seconds);
        page.row([
            text(&tenant["name"]),
            text(&tenant["requests"]["answered"]),
            (ended("failed") + ended("declined")).to_string(),
            text(&tenant["requests"]["refused"]),
            text(&tenant["prompt_tokens"]),
            share(
                number(&tenant["cached_tokens"]),
                number(&tenant["prompt_tokens"]),
            ),
            text(&tenant["output_tokens"]),
            wait.unwrap_or("-".into()),
            left.unwrap_or("-".into()),
        ]);
    }
}

fn describe_pool(pool: &Value, page: &mut Page) {
    let mode = (pool["observe_only"] == true).then_some(", only observing");
    let (name, policy) = (text(&pool["name"]), text(&pool["policy"]));
    page.line("");
    let is_present = |replica: &&Value| replica["is_removed"] != true;
    page.line(format!(
        "Pool {name}, policy {policy}{}: {} of {} serving",
        mode.unwrap_or_default(),
        pool["serving"],
        items(&pool["replicas"]).filter(is_present).count(),
    ));
    let (peers, trial) = (&pool["peers"], &pool["trial"]);
    if peers.is_object() {
        page.line(format!("Other proxies: {}", peers["count"]));
    }
    if trial.is_object() {
        page.line(format!(
            "Observed requests: {}. Envoy agreed on {}, and missed {} cached tokens.",
            trial["requests"],
            share(number(&trial["agreements"]), number(&trial["requests"])),
            trial["forgone_cached_tokens"],
        ));
    }
    let conversations = &pool["conversations"];
    let working_set = number(&conversations["working_set_replicas"]);
    if working_set > 0.0 {
        page.line(format!(
            "Conversations need the caches of {working_set:.1} replicas, and keep their room for {:.0} s. Parked requests: {}.",
            number(&conversations["ttl_seconds"]),
            conversations["parked"],
        ));
    }
}

fn describe_replicas(pool: &Value, page: &mut Page) {
    page.row([
        "REPLICA",
        "STATE",
        "RUNNING",
        "OTHERS'",
        "PREFILL",
        "PINNED",
        "CACHED",
        "PREFILL/S",
        "MODELS",
    ]);
    for replica in items(&pool["replicas"]) {
        let (load, cache) = (&replica["load"], number(&replica["cache_tokens"]));
        let rank = replica["rank"].as_u64().map(|rank| format!("@{rank}"));
        let models = Vec::from_iter(items(&replica["models"]).map(text)).join(", ");
        let problem = replica["problem"].as_str();
        let is_guess = |key: &str| items(&replica["guesses"]).any(|it| it == key);
        let doubt = if is_guess("cache_tokens") { "?" } else { "" };
        page.row([
            text(&replica["id"]) + &rank.unwrap_or_default(),
            text(&replica["state"]),
            text(&load["requests"]),
            text(&load["foreign_requests"]),
            text(&load["active_prefill_tokens"]),
            share(number(&load["pinned_tokens"]), cache) + doubt,
            share(
                number(&replica["indexed_tokens"]),
                cache.max(number(&replica["host_cache_tokens"])),
            ) + doubt,
            match is_guess("prefill_tokens_per_second") || replica["reachable"] == false {
                true => "-".into(),
                false => number(&replica["prefill_tokens_per_second"]).to_string(),
            },
            problem.map_or(models, |problem| format!("({problem})")),
        ]);
    }
}

fn describe_admission(pool: &Value, page: &mut Page) {
    if items(&pool["classes"]).count() > 1 {
        page.line("");
        page.row(["CLASS", "PROFILE", "WAITING", "UNCACHED TOKENS"]);
        for class in items(&pool["classes"]) {
            page.row(
                ["name", "profile", "requests", "uncached_tokens"].map(|key| text(&class[key])),
            );
        }
    }
    if items(&pool["gates"]).count() > 0 {
        page.line("");
        page.row(["GATE", "CLASS", "BUDGET", "ROOM", "PROBLEM"]);
        for gate in items(&pool["gates"]) {
            let [name, class, room, problem] =
                ["name", "policy_class", "room", "problem"].map(|key| text(&gate[key]));
            let budget = match gate["spent_by"].as_u64() {
                Some(tenants @ 1..) => format!("spent by {tenants}"),
                _ => share(number(&gate["budget"]), 1.0),
            };
            page.row([name, class, budget, room, problem]);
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
