//! Replays against the simulated fleet.

use std::time::Duration;

use clap::Parser;
use warmpath_fleet::{Fault, Replica, ReplicaConfig};
use warmpath_loadgen::{
    ClosedLoop, Conversations, Error, Length, MOONCAKE_BLOCK_SIZE, ReplayOptions, Report, Shape,
    Table, TurnSample, Workload, cli, replay, replay_users,
};

const TIME_SCALE: f64 = 1000.0;

async fn start(api_key: Option<&str>) -> (Replica, ReplayOptions) {
    let api_key = api_key.map(str::to_owned);
    let config = ReplicaConfig {
        time_scale: TIME_SCALE,
        api_key,
        ..ReplicaConfig::default()
    };
    let replica = Replica::start(config).await.unwrap();
    let options = ReplayOptions {
        time_scale: TIME_SCALE,
        ..ReplayOptions::new(replica.url())
    };
    (replica, options)
}

fn chat(requests: usize) -> Workload {
    Workload::generate(Shape::Chat, 10.0, Length::Requests(requests), 1).unwrap()
}

fn causes(report: &Report) -> Vec<(&str, u64)> {
    report
        .errors
        .iter()
        .map(|(cause, failures)| (cause.as_str(), failures.count))
        .collect()
}

#[tokio::test]
async fn the_fleet_counts_exactly_the_stated_tokens() {
    let (replica, options) = start(None).await;
    let workload = chat(20);
    let report = replay(&workload, &options).await.unwrap();
    assert_eq!((report.requests, report.failed()), (20, 0));

    let (mut prompt_tokens, mut output_tokens) = (0, 0);
    for request in workload.requests() {
        let template = 3 * request.messages.len() as u64 + 2;
        prompt_tokens += u64::from(request.prompt_tokens()) + template;
        output_tokens += u64::from(request.output_tokens);
    }
    assert_eq!(
        (report.prompt_tokens, report.output_tokens),
        (prompt_tokens, output_tokens)
    );
    let cached_tokens = replica.stats().cached_tokens;
    assert!(cached_tokens > 0);
    assert_eq!(
        report.hit_rate,
        Some(cached_tokens as f64 / prompt_tokens as f64)
    );
    assert!(report.first_token.unwrap().mean <= report.end_to_end.unwrap().mean);
}

#[tokio::test]
async fn requests_keep_leaving_while_none_is_answered() {
    let (replica, options) = start(None).await;
    replica.set_fault(Fault::Hang);
    // More than are prepared ahead.
    let mut request = chat(1).requests()[0].clone();
    request.messages.truncate(1);
    request.output_tokens = 1;
    let workload = Workload::new(vec![request; 300]);
    let release = async {
        while replica.stats().received < 300 {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        replica.set_fault(None);
    };
    let run = async { tokio::join!(replay(&workload, &options), release).0 };
    let report = tokio::time::timeout(Duration::from_secs(60), run)
        .await
        .unwrap()
        .unwrap();
    assert_eq!((report.requests, report.failed()), (300, 0));
}

#[tokio::test]
async fn unstreamed_replies_have_no_first_token_time() {
    let (_replica, options) = start(None).await;
    let report = replay(
        &chat(3),
        &ReplayOptions {
            stream: false,
            ..options
        },
    )
    .await
    .unwrap();
    assert!(report.first_token.is_none() && report.end_to_end.is_some());
    assert!(report.hit_rate.is_some());
}

#[tokio::test]
async fn failures_are_counted_by_cause() {
    let (replica, options) = start(None).await;
    for (fault, timeout, cause) in [
        (Fault::Status(503), options.timeout, "HTTP 503"),
        (
            Fault::Disconnect { after_tokens: 2 },
            options.timeout,
            "cut off",
        ),
        (Fault::Hang, Duration::from_millis(20), "timeout"),
    ] {
        replica.set_fault(fault);
        let report = replay(
            &chat(3),
            &ReplayOptions {
                timeout,
                ..options.clone()
            },
        )
        .await
        .unwrap();
        assert_eq!(causes(&report), [(cause, 3)]);
        assert_eq!(report.end_to_end, None);
    }
}

#[tokio::test]
async fn a_run_that_cannot_start_says_why() {
    let (replica, options) = start(Some("secret")).await;
    let error = async |options| replay(&chat(1), &options).await.unwrap_err();
    assert!(matches!(
        error(options.clone()).await,
        Error::Unauthorized { status: 401, .. }
    ));

    let options = ReplayOptions {
        api_key: Some("secret".into()),
        ..options
    };
    assert_eq!(replay(&chat(1), &options).await.unwrap().failed(), 0);
    let elsewhere = ReplayOptions {
        url: replica.url() + "/elsewhere",
        ..options.clone()
    };
    assert!(matches!(error(elsewhere).await, Error::NoModel { .. }));
    let stopped = ReplayOptions {
        speed: 0.0,
        ..options.clone()
    };
    assert!(
        error(stopped)
            .await
            .to_string()
            .starts_with("the speed is 0;")
    );

    replica.stop().await;
    let message = error(options).await.to_string();
    assert!(
        message.starts_with("cannot reach") && message.contains("refused"),
        "{message}"
    );
}

#[tokio::test]
async fn a_table_lines_reports_up() {
    let (replica, options) = start(None).await;
    let healthy = replay(&chat(2), &options).await.unwrap();
    replica.set_fault(Fault::Status(429));
    let busy = replay(&chat(2), &options).await.unwrap();
    let table = Table::new([("healthy", &healthy), ("busy", &busy)]).to_string();
    let lines: Vec<_> = table.lines().collect();
    assert!(
        lines.iter().all(|line| line.len() == lines[0].len()),
        "{table}"
    );
    assert_eq!(
        lines[3].split_whitespace().collect::<Vec<_>>(),
        ["HTTP", "429", "-", "2"]
    );
}

/// One user's turns, from a run that is long enough for `is_enough`, however slow the machine is.
async fn turns(
    options: &ReplayOptions,
    is_enough: impl Fn(&[TurnSample]) -> bool,
) -> Vec<TurnSample> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let requests =
        r#"{"in": 1000, "out": 200, "hash_ids": [1]}, {"in": 1300, "out": 1, "hash_ids": [1]}"#;
    std::fs::write(
        &file,
        format!(r#"{{"block_size": 1000, "requests": [{requests}]}}"#),
    )
    .unwrap();
    let conversations = Conversations::read(file.path(), MOONCAKE_BLOCK_SIZE).unwrap();
    let mut users = ClosedLoop::new(conversations, 1, Duration::from_secs(200));
    users.warm_up = Duration::ZERO;
    for seed in 0..8 {
        (users.seed, users.duration) = (seed, users.duration * 2);
        let turns = replay_users(&users, options, &[]).await.unwrap();
        if is_enough(&turns) {
            return turns;
        }
    }
    panic!("no run was long enough");
}

#[tokio::test]
async fn a_user_quotes_the_servers_reply_and_finds_it_cached() {
    let (_replica, options) = start(None).await;
    let second_turn = |turns: &[TurnSample]| {
        let mut answered = turns.iter().filter_map(|turn| turn.result.clone()?.ok());
        answered.find(|tokens| tokens.output == 200)?;
        answered.find(|tokens| tokens.output == 1)
    };
    let turns = turns(&options, |turns| second_turn(turns).is_some()).await;
    // The first prompt, its template, and the reply up to the last whole block.
    assert_eq!(second_turn(&turns).unwrap().cached, Some(1200));
}

#[tokio::test]
async fn a_user_retries_a_5xx_and_gives_up_on_a_server_without_headers() {
    let (replica, options) = start(None).await;
    for (fault, cause, retries) in [
        (Fault::Status(503), "HTTP 503", 10),
        (Fault::Status(429), "HTTP 429", 0),
        (Fault::Hang, "timeout", 0),
    ] {
        replica.set_fault(fault);
        let retries_of_failure = |turns: &[TurnSample]| {
            let has_failed = |turn: &&TurnSample| matches!(&turn.result, Some(Err(failure)) if failure.cause == cause);
            turns.iter().find(has_failed).map(|turn| turn.retries)
        };
        let turns = turns(&options, |turns| retries_of_failure(turns).is_some()).await;
        assert_eq!(retries_of_failure(&turns), Some(retries));
    }
}

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: cli::Args,
}

#[tokio::test]
async fn the_command_writes_json_that_reads_back() {
    let (replica, _) = start(None).await;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("report.json");
    let line = format!(
        "bench -q --url {}/v1 --requests 3 --time-scale 1000 --json",
        replica.url()
    );
    let command = Command::parse_from(line.split(' ').chain(path.to_str()));
    cli::run(command.args).await.unwrap();
    let report: Report = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!((report.requests, report.failed()), (3, 0));
}
