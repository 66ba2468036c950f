//! `warmpath explain`

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use http::{HeaderName, HeaderValue, Method};
use serde::Deserialize;
use serde_json::Value;
use warmpath_control::reasons::meaning;

use super::admin_client::AdminClient;
use super::story;
use super::terminal::{self, Page};
use crate::shim::{Decision, MAX_ADMIN_BODY_BYTES, Round};
use crate::system::files::read_limited;

const COLUMNS: [&str; 9] = [
    "  REPLICA",
    "CACHED",
    "HOST",
    "DISK",
    "PULL",
    "RUNNING",
    "BACKLOG",
    "FIRST TOKEN",
    "SCORE",
];
/// These are shown only if a slower tier has some of the prompt.
const TIER_COLUMNS: Range<usize> = 2..5;

#[derive(clap::Args)]
pub struct Args {
    /// A file with the request's JSON body, or - to read the body from standard input.
    #[arg(required_unless_present = "id")]
    request: Option<PathBuf>,
    /// Tell what became of the request whose reply had this x-request-id.
    #[arg(long = "request", value_name = "ID", conflicts_with_all = ["request", "path", "headers", "pool"])]
    id: Option<String>,
    /// The request's path, such as /v1/chat/completions [default: guessed from the body]
    #[arg(long)]
    path: Option<String>,
    /// A header of the request, such as 'x-session-id: 7'. Can be repeated.
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE", value_parser = parse_header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The pool to ask [default: the one that the path and the model select]
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Print the answer as JSON.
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
    let Some(file) = &args.request else {
        return story::run(&args.id.unwrap_or_default(), args.json, &args.admin).await;
    };
    let (body, keys) = read_request(file).with_context(|| file.display().to_string())?;
    let path = args.path.as_deref().unwrap_or(likely_path(&keys));
    let request = args.admin.private_request(Method::POST, "/v1/explain")?;
    let request = request.headers(args.headers.into_iter().collect());
    let request = request.query(&[("path", Some(path)), ("pool", args.pool.as_deref())]);
    let answer = args.admin.call(request.body(body)).await?;
    if args.json {
        return terminal::print_json(&answer);
    }
    let answer: Answer = serde_json::from_value(answer).map_err(|_| args.admin.no_shim())?;
    answer.describe(path).print()
}

/// The body as text, and parsed.
fn read_request(path: &Path) -> Result<(String, Value)> {
    let bytes = match path.to_str() {
        Some("-") => read_limited(io::stdin(), MAX_ADMIN_BODY_BYTES)?,
        _ => read_limited(File::open(path)?, MAX_ADMIN_BODY_BYTES)?,
    };
    ensure!(
        bytes.len() <= MAX_ADMIN_BODY_BYTES,
        "the body is over 32 MiB"
    );
    let text = warmpath_core::config::decode_text(&bytes)?;
    let keys: Value = serde_json::from_str(&text).context("this is not a request's JSON body")?;
    ensure!(keys.is_object(), "the body must be one JSON object");
    Ok((text, keys))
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
    fn describe(&self, path: &str) -> Page {
        let (decision, mut page) = (&self.decision, Page::default());
        let why = format!("{} ({})", meaning(&decision.reason), decision.reason);
        if !self.shut_gates.is_empty() {
            let gates = self.shut_gates.join(", ");
            page.line(format!("It would first meet a closed gate: {gates}."));
        }
        page.line(match (&self.refusal, &decision.replica) {
            (Some(message), _) => format!("It would be refused ({}): {message}", decision.reason),
            (None, Some(replica)) if decision.course == "wait" => {
                format!(
                    "It would wait: {why}. With the present load, it would then go to {replica}."
                )
            }
            (None, Some(replica)) => format!("It would go to {replica}: {why}."),
            (None, None) => format!("It would wait: {why}."),
        });
        if self.observe_only {
            page.line("The pool is in observe-only mode, so Envoy would choose the replica.");
        }
        let prompt = match (decision.prompt_tokens, decision.popular_tokens) {
            (0, _) => "no prompt".into(),
            (tokens, 0) => format!("about {tokens} prompt tokens"),
            (tokens, popular) => {
                format!("about {tokens} prompt tokens, the first {popular} popular")
            }
        };
        if self.refusal.is_none() {
            page.line(format!(
                "As {path}: {prompt}; pool {}, class {}.",
                decision.pool, decision.policy_class
            ));
        }
        for round in &decision.rounds {
            describe_round(round, &mut page);
        }
        page
    }
}

fn describe_round(round: &Round, page: &mut Page) {
    let mut group = Vec::from_iter(round.bucket.iter().map(|name| format!("bucket {name}")));
    group.extend((round.stage != "plain").then(|| round.stage.clone()));
    group.push(format!("policy {}", round.policy));
    page.line("");
    page.line(format!("By {}:", group.join(", ")));
    let mut candidates = round.candidates.iter();
    let has_tiers = candidates.any(|it| it.host_tokens + it.disk_tokens + it.pulled_tokens > 0);
    let shown = |row: [String; 9]| {
        let cells = row.into_iter().enumerate();
        let cells = cells.filter(move |(column, _)| has_tiers || !TIER_COLUMNS.contains(column));
        cells.map(|(_, cell)| cell)
    };
    page.row(shown(COLUMNS.map(String::from)));
    for candidate in &round.candidates {
        let score = candidate.score.map(|score| format!("{score:.3}"));
        let mark = if candidate.is_chosen { '*' } else { ' ' };
        let pull = |donor| format!("{} from {donor}", candidate.pulled_tokens);
        page.row(shown([
            format!("{mark} {}", candidate.replica),
            candidate.cached_tokens.to_string(),
            candidate.host_tokens.to_string(),
            candidate.disk_tokens.to_string(),
            candidate.donor.as_ref().map_or("-".into(), pull),
            candidate.requests.to_string(),
            candidate.backlog_tokens.to_string(),
            terminal::seconds(candidate.first_token_seconds),
            candidate.obstacle.clone().or(score).unwrap_or("-".into()),
        ]));
    }
}
