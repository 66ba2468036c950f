//! The results as Markdown.

use std::collections::BTreeMap;

use warmpath_loadgen::{Latency, PromptSize, Report, Turns};

/// One router's run with one number of users.
pub struct Outcome {
    pub router: &'static str,
    pub report: Report,
}

/// The runs with one number of users.
pub struct Round {
    pub users: usize,
    pub warmpath: Outcome,
    pub peers: Vec<Outcome>,
}

impl Outcome {
    fn turns(&self) -> &Turns {
        let turns = self.report.turns.as_ref();
        turns.expect("the report is of a closed loop")
    }

    fn first_token(&self, figure: fn(Latency) -> f64) -> Option<f64> {
        self.report.first_token.map(figure)
    }
}

impl Round {
    fn outcomes(&self) -> impl Iterator<Item = &Outcome> {
        std::iter::once(&self.warmpath).chain(&self.peers)
    }
}

pub fn print(rounds: &[Round]) {
    throughput(rounds);
    first_token(rounds);
    by_prompt_size(rounds);
    ratios(rounds);
}

/// Begins a table.
pub fn heading(title: &str, columns: &[impl AsRef<str>]) {
    println!("\n### {title}\n");
    row(columns);
    println!("{}|", "|---".repeat(columns.len()));
}

pub fn row(cells: &[impl AsRef<str>]) {
    let cells = Vec::from_iter(cells.iter().map(AsRef::as_ref));
    println!("| {} |", cells.join(" | "));
}

fn number(value: Option<f64>, decimals: usize) -> String {
    value.map_or("–".into(), |value| format!("{value:.decimals$}"))
}

fn throughput(rounds: &[Round]) {
    let mut columns = vec!["Users".to_owned()];
    let routers = rounds.iter().take(1).flat_map(Round::outcomes);
    columns.extend(routers.map(|outcome| outcome.router.to_owned()));
    heading("Turns a second (hit rate)", &columns);
    for round in rounds {
        let mut cells = vec![round.users.to_string()];
        cells.extend(round.outcomes().map(|outcome| {
            let percent = number(outcome.report.hit_rate.map(|rate| 100.0 * rate), 0);
            format!("{:.2} ({percent}%)", outcome.turns().per_second)
        }));
        row(&cells);
    }
}

fn first_token(rounds: &[Round]) {
    let columns = [
        "Users",
        "Router",
        "Median",
        "Mean",
        "p99",
        "Longest",
        "Turns",
        "Refusals, retried",
        "Failed turns",
        "Unfinished",
    ];
    heading("Seconds to the first token", &columns);
    for round in rounds {
        for outcome in round.outcomes() {
            let errors = outcome.report.errors.iter();
            let causes = errors.map(|(cause, failures)| format!("{} ({cause})", failures.count));
            let failed = causes.reduce(|a, b| format!("{a}, {b}"));
            row(&[
                round.users.to_string(),
                outcome.router.to_owned(),
                number(outcome.first_token(|it| it.p50), 2),
                number(outcome.first_token(|it| it.mean), 2),
                number(outcome.first_token(|it| it.p99), 1),
                number(outcome.first_token(|it| it.max), 1),
                outcome.report.requests.to_string(),
                outcome.turns().retries.to_string(),
                failed.unwrap_or("0".into()),
                outcome.turns().unfinished.to_string(),
            ]);
        }
    }
}

fn by_prompt_size(rounds: &[Round]) {
    let outcomes = rounds.iter().flat_map(Round::outcomes);
    let sizes = outcomes.flat_map(|outcome| &outcome.turns().first_token_by_prompt);
    let key = |size: &PromptSize| size.below.unwrap_or(u32::MAX);
    let labels = BTreeMap::from_iter(sizes.map(|size| (key(size), size.label())));
    let mut columns = vec!["Users".to_owned(), "Router".to_owned()];
    columns.extend(labels.values().cloned());
    let title = "Seconds to the first token by prompt size: median, mean, p99 (turns)";
    heading(title, &columns);
    for round in rounds {
        for outcome in round.outcomes() {
            let mut cells = vec![round.users.to_string(), outcome.router.to_owned()];
            cells.extend(labels.keys().map(|below| {
                let mut sizes = outcome.turns().first_token_by_prompt.iter();
                let size = sizes.find(|size| key(size) == *below);
                size.map_or("–".into(), |size| {
                    let Latency { p50, mean, p99, .. } = size.first_token;
                    format!("{p50:.1}, {mean:.1}, {p99:.0} ({})", size.count)
                })
            }));
            row(&cells);
        }
    }
}

/// Each figure is set against the peer that is best by that figure.
fn ratios(rounds: &[Round]) {
    let columns = [
        "Users",
        "Turns, over its own peak",
        "Turns",
        "Median first token",
        "Mean first token",
        "p99 first token",
    ];
    heading("Warmpath over the best peer", &columns);
    let rate = |outcome: &Outcome| outcome.turns().per_second;
    let own_rates = rounds.iter().map(|round| rate(&round.warmpath));
    let peak = own_rates.reduce(f64::max);
    let ratio = |own: Option<f64>, other: Option<f64>| {
        number(own.zip(other).map(|(own, other)| own / other), 2)
    };
    for round in rounds {
        let latency = |figure| {
            let peers = round.peers.iter();
            let best = peers.filter_map(|peer| peer.first_token(figure));
            ratio(round.warmpath.first_token(figure), best.reduce(f64::min))
        };
        let own = Some(rate(&round.warmpath));
        row(&[
            round.users.to_string(),
            ratio(own, peak),
            ratio(own, round.peers.iter().map(rate).reduce(f64::max)),
            latency(|it| it.p50),
            latency(|it| it.mean),
            latency(|it| it.p99),
        ]);
    }
}
