//! `warmpath explain`

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use http::{HeaderName, HeaderValue, Method};
use serde::Deserialize;
use serde_json::Value;

use super::admin_client::AdminClient;
use super::terminal::{self, Sheet};
use crate::shim::{Decision, MAX_ADMIN_BODY_BYTES, Round};

#[derive(clap::Args)]
pub struct Args {
    /// A request's JSON body, or - to read it from standard input.
    request: PathBuf,
    /// The path that it would be sent to [default: by its keys]
    #[arg(long)]
    path: Option<String>,
    /// A header that it would have, such as 'x-session-id: 7'. Repeat it for each.
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// Its pool [default: by its path and model]
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Print the shim's answer as it is.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    admin: AdminClient,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(flatten)]
    decision: Decision,
    shut_gates: Vec<String>,
    refusal: Option<String>,
    observe_only: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let (body, keys) = args
        .read()
        .with_context(|| args.request.display().to_string())?;
    let path = args.path.as_deref().unwrap_or(likely_path(&keys));
    let request = args.admin.private_request(Method::POST, "/v1/explain")?;
    let request = request.query(&[("path", Some(path)), ("pool", args.pool.as_deref())]);
    let answer = args
        .admin
        .call(
            request
                .headers(args.headers.into_iter().collect())
                .body(body),
        )
        .await?;
    if args.json {
        return Ok(terminal::print(format!("{answer:#}\n").as_bytes())?);
    }
    let answer: Answer = serde_json::from_value(answer).map_err(|_| args.admin.absent())?;
    Ok(answer.describe(path).print()?)
}

impl Args {
    fn read(&self) -> Result<(String, Value)> {
        let source: Box<dyn Read> = match self.request.to_str() {
            Some("-") => Box::new(io::stdin()),
            _ => Box::new(File::open(&self.request)?),
        };
        let mut bytes = Vec::new();
        source
            .take(MAX_ADMIN_BODY_BYTES as u64 + 1)
            .read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() <= MAX_ADMIN_BODY_BYTES,
            "it is larger than the limit of 32 MiB"
        );
        let text = warmpath_core::config::decode_text(&bytes)?;
        let keys: Value = serde_json::from_str(&text).context("it is not a request's JSON body")?;
        ensure!(
            keys.is_object(),
            "it must be one JSON object, as a client would send it"
        );
        Ok((text, keys))
    }
}

fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("write NAME: VALUE")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

fn likely_path(body: &Value) -> &'static str {
    match ["messages", "system", "input"].map(|key| !body[key].is_null()) {
        [true, true, _] => "/v1/messages",
        [true, ..] => "/v1/chat/completions",
        [.., true] => "/v1/responses",
        _ => "/v1/completions",
    }
}

impl Answer {
    fn describe(&self, path: &str) -> Sheet {
        let (decision, mut sheet) = (&self.decision, Sheet::default());
        let why = format!("{} ({})", meaning(&decision.reason), decision.reason);
        if !self.shut_gates.is_empty() {
            sheet.line(format!(
                "It would first meet a shut gate: {}.",
                self.shut_gates.join(", ")
            ));
        }
        sheet.line(match (&self.refusal, &decision.replica) {
            (Some(message), _) => format!("It would be refused ({}): {message}", decision.reason),
            (None, Some(replica)) if decision.course == "wait" => {
                format!("It would wait: {why}. As things stand, it would then go to {replica}.")
            }
            (None, Some(replica)) => format!("It would go to {replica}: {why}."),
            (None, None) => format!("It would wait: {why}."),
        });
        if self.observe_only {
            sheet.line("The pool only observes, so Envoy would balance it all the same.");
        }
        let prompt = match (decision.prompt_tokens, decision.popular_tokens) {
            (0, _) => "no prompt".into(),
            (tokens, 0) => format!("about {tokens} prompt tokens"),
            (tokens, popular) => {
                format!("about {tokens} prompt tokens, the first {popular} popular")
            }
        };
        if self.refusal.is_none() {
            sheet.line(format!(
                "As {path}: {prompt}; pool {}, class {}.",
                decision.pool, decision.policy_class
            ));
        }
        decision
            .rounds
            .iter()
            .for_each(|round| describe_round(round, &mut sheet));
        sheet
    }
}

fn describe_round(round: &Round, sheet: &mut Sheet) {
    let bucket = round
        .bucket
        .as_ref()
        .map(|bucket| format!("bucket {bucket}"));
    let stage = (round.stage != "plain").then(|| round.stage.clone());
    let group = bucket
        .into_iter()
        .chain(stage)
        .chain([format!("policy {}", round.policy)]);
    sheet.line("");
    sheet.line(format!("By {}:", Vec::from_iter(group).join(", ")));
    sheet.row([
        "  REPLICA",
        "CACHED",
        "RUNNING",
        "BACKLOG",
        "FIRST TOKEN",
        "SCORE",
    ]);
    for candidate in &round.candidates {
        let score = candidate.score.map(|score| format!("{score:.3}"));
        sheet.row([
            format!(
                "{} {}",
                if candidate.is_chosen { '*' } else { ' ' },
                candidate.replica
            ),
            candidate.cached_tokens.to_string(),
            candidate.requests.to_string(),
            candidate.backlog_tokens.to_string(),
            terminal::seconds(candidate.first_token_seconds),
            candidate.obstacle.clone().or(score).unwrap_or("-".into()),
        ]);
    }
}

fn meaning(reason: &str) -> &'static str {
    match reason {
        "pinned" => "a hint names it, or it holds the response that this follows",
        "session" => "the session is bound to it",
        "only" => "there is no other",
        "adapter" => "it has the adapter loaded",
        "prefix" => "no other holds more of the prompt",
        "locality" => "it is nearer than others",
        "balance" => "the policy takes it for its load, or in turn",
        "fleet_unknown" => "the filter has yet to hear of the replicas",
        "empty" => "no replica serves its model now",
        "full" => "every replica is at its limit, or backed off",
        "busy" => "every replica has enough prefill ahead of it",
        "behind" => "others are waiting, or it is another proxy's turn",
        "warm" => "the replica that holds its prefix is worth waiting for",
        _ => "see the manual",
    }
}
