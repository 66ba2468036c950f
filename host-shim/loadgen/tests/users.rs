//! The users of a closed loop, driven on virtual time.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use serde_json::{Value, json};
use warmpath_loadgen::{
    Attempt, ClosedLoop, Conversations, Failure, Latency, MOONCAKE_BLOCK_SIZE, Report, Request,
    Tokens, Users,
};

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn read(files: &[(&str, String)]) -> Result<Conversations, String> {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(directory.path().join(name), text).unwrap();
    }
    let path = match files {
        [(name, _)] => directory.path().join(name),
        _ => directory.path().to_owned(),
    };
    Conversations::read(&path, MOONCAKE_BLOCK_SIZE).map_err(|error| error.to_string())
}

/// A request whose blocks of 100 tokens have the ids from `first` on.
fn turn(first: u32, tokens: u32, think_time: u32) -> Value {
    let ids = Vec::from_iter(first..first + tokens / 100);
    json!({"in": tokens, "out": 50, "hash_ids": ids, "think_time": think_time})
}

fn document(tool_tokens: u32, requests: &[Value]) -> String {
    json!({"block_size": 100, "tool_tokens": tool_tokens, "system_tokens": 100, "requests": requests}).to_string()
}

/// One user, with no warm-up.
fn alone(conversations: Conversations, duration: u64) -> ClosedLoop {
    let mut settings = ClosedLoop::new(conversations, 1, seconds(duration));
    settings.warm_up = Duration::ZERO;
    settings
}

fn replaying(requests: &[Value], duration: u64) -> ClosedLoop {
    alone(
        read(&[("a.json", document(200, requests))]).unwrap(),
        duration,
    )
}

/// Runs against a server that ends each try after `takes` seconds.
fn run(
    settings: &ClosedLoop,
    takes: u64,
    answer: impl Fn(usize) -> Result<Tokens, Failure>,
) -> (Vec<Attempt>, Report) {
    let mut users = Users::new(settings).unwrap();
    let (mut attempts, mut ends) = (Vec::new(), BTreeMap::new());
    loop {
        let end = ends.keys().next().map(|(at, _)| *at);
        let Some(now) = users.next_deadline().into_iter().chain(end).min() else {
            return (attempts, settings.report(&users.finish(), 1.0));
        };
        if let Some(attempt) = users.poll(now) {
            ends.insert((now + seconds(takes), attempts.len()), attempt.turn);
            attempts.push(attempt);
        } else if let Some(((_, index), turn)) = ends.pop_first() {
            users.end(turn, now, answer(index));
        }
    }
}

fn answered(settings: &ClosedLoop) -> Vec<Attempt> {
    run(settings, 2, |_| Ok(Tokens::default())).0
}

/// The tries of the first conversation that is replayed from its start, and their times within it.
fn second_session(attempts: &[Attempt]) -> Vec<(u64, &Attempt)> {
    let session = |attempt: &Attempt| attempt.agent.session;
    let mut sessions = attempts.chunk_by(|a, b| session(a) == session(b));
    let attempts = sessions.nth(1).unwrap();
    let time =
        |attempt: &Attempt| (attempt.request.arrival - attempts[0].request.arrival).as_secs();
    attempts.iter().map(|it| (time(it), it)).collect()
}

fn timeline(attempts: &[Attempt]) -> Vec<(u64, u32, u32)> {
    let row = |(time, it): (u64, &Attempt)| (time, it.agent.agent, it.request.prompt_tokens());
    second_session(attempts).into_iter().map(row).collect()
}

/// The tokens at the start of `next` that `earlier` and its reply have left in a cache.
fn shared(earlier: &Attempt, next: &Request) -> u32 {
    let reply = (earlier.reply.id, earlier.reply.tokens);
    let mut tokens = 0;
    for (a, b) in earlier.request.runs().chain([reply]).zip(next.runs()) {
        tokens += if a.0 == b.0 { a.1.min(b.1) } else { 0 };
        if a != b {
            break;
        }
    }
    tokens
}

#[test]
fn each_turn_follows_the_previous_answer_by_its_pause() {
    let mut settings = replaying(
        &[turn(1, 1000, 0), turn(1, 1200, 7), turn(1, 1400, 500)],
        2000,
    );
    assert_eq!(
        timeline(&answered(&settings)),
        [(0, 0, 1000), (9, 0, 1200), (71, 0, 1400)]
    );
    settings.max_pause = Duration::MAX;
    assert_eq!(timeline(&answered(&settings))[2].0, 511);
}

#[test]
fn a_subagent_runs_during_its_parents_pause() {
    let mut first = turn(1, 1000, 0);
    (first["t"], first["api_time"]) = (100.into(), 10.into());
    let subagent =
        json!({"type": "subagent", "t": 115, "requests": [turn(50, 300, 0), turn(50, 500, 40)]});
    let attempts = answered(&replaying(&[first, subagent, turn(1, 1200, 20)], 500));
    assert_eq!(
        timeline(&attempts),
        [(0, 0, 1000), (7, 1, 300), (22, 0, 1200), (49, 1, 500)]
    );
}

#[test]
fn prompts_share_what_their_ids_do_and_a_reply_that_fits() {
    let mut rewound = turn(1, 1500, 1);
    rewound["hash_ids"] = (1..=6).chain(31..=39).collect();
    let requests = [
        turn(1, 1030, 0),
        turn(1, 1230, 1),
        turn(1, 1260, 1),
        rewound,
        turn(70, 900, 1),
    ];
    let attempts = answered(&replaying(&requests, 100));
    let session = second_session(&attempts);
    let shares = session
        .windows(2)
        .map(|pair| shared(pair[0].1, &pair[1].1.request));
    assert_eq!(Vec::from_iter(shares), [1080, 1230, 600, 0]);
}

#[test]
fn conversations_share_only_the_opening_of_their_tool_set() {
    let file = |tools| document(tools, &[turn(1, 1000, 1)]);
    let files = [
        ("a.json", file(200)),
        ("b.JSON", file(200)),
        ("c.json", file(400)),
        ("notes.txt", "-".into()),
    ];
    let attempts = answered(&alone(read(&files).unwrap(), 30));
    let pairs = attempts.iter().enumerate().flat_map(|(index, later)| {
        attempts[..index]
            .iter()
            .map(|earlier| shared(earlier, &later.request))
    });
    assert_eq!(
        HashSet::from_iter(pairs),
        HashSet::<u32>::from([0, 300, 500])
    );
}

#[test]
fn a_conversation_ends_before_its_first_turn_beyond_the_context() {
    let mut settings = replaying(&[turn(1, 1000, 1), turn(1, 3000, 1), turn(50, 800, 1)], 100);
    settings.context = 2000;
    assert_eq!(timeline(&answered(&settings)), [(0, 0, 1000)]);
    settings.context = 1000;
    let error = Users::new(&settings).err().unwrap().to_string();
    assert!(error.contains("context of 1000 tokens"), "{error}");
}

#[test]
fn a_5xx_is_retried_ten_times_and_a_429_never() {
    let settings = replaying(&[turn(1, 1000, 60)], 70);
    let refused = |status, after: Option<u64>| {
        let (attempts, report) = run(&settings, 0, |_| {
            Err(Failure::http(status, "", after.map(seconds)))
        });
        let first_turn = attempts.iter().filter(|it| it.turn == attempts[0].turn);
        let times = Vec::from_iter(first_turn.map(|it| it.request.arrival.as_secs_f64()));
        assert!(report.failed() > 0);
        times
    };
    assert_eq!(refused(429, Some(1)), [0.0]);
    assert_eq!(
        refused(503, Some(3)),
        Vec::from_iter((0..=10).map(|tries| f64::from(3 * tries)))
    );
    assert_eq!(
        refused(503, None)[..7],
        [0.0, 0.5, 1.5, 3.5, 7.5, 15.5, 23.5]
    );
}

#[test]
fn a_wait_counts_from_the_first_try() {
    let answer = |index| match index {
        0 | 1 => Err(Failure::http(503, "", Some(seconds(10)))),
        _ => Ok(Tokens::default()),
    };
    let (_, report) = run(&replaying(&[turn(1, 1000, 60)], 50), 2, answer);
    let turns = report.turns.as_ref().unwrap();
    assert_eq!((report.requests, report.failed(), turns.retries), (1, 0, 2));
    assert_eq!(
        (report.first_token.unwrap().max, turns.per_second),
        (26.0, 0.02)
    );
}

#[test]
fn a_turn_that_waits_through_the_whole_run_is_reported() {
    let mut settings = replaying(&[turn(1, 40_000, 0)], 400);
    settings.warm_up = seconds(100);
    let (_, report) = run(&settings, 1000, |_| Ok(Tokens::default()));
    let turns = report.turns.unwrap();
    assert_eq!((turns.per_second, turns.unfinished), (0.0, 1));
    assert_eq!(report.first_token.unwrap().max, 400.0);
    let [size] = &turns.first_token_by_prompt[..] else {
        panic!("{turns:?}")
    };
    assert_eq!(
        (&*size.label(), size.count, size.first_token.p50),
        ("32k to 64k", 1, 400.0)
    );
}

#[test]
fn the_warm_up_is_left_out() {
    let mut settings = replaying(&[turn(1, 1000, 8)], 100);
    settings.warm_up = seconds(50);
    let (attempts, report) = run(&settings, 2, |_| Ok(Tokens::default()));
    assert_eq!((attempts.len(), report.requests), (10, 5));
    assert_eq!(report.turns.unwrap().per_second, 0.1);
}

#[test]
fn session_headers_name_the_session_and_the_subagent() {
    let subagent = json!({"requests": [turn(50, 300, 0)]});
    let mut settings = replaying(&[turn(1, 1000, 1), subagent], 20);
    assert!(answered(&settings).iter().all(|it| it.headers.is_empty()));
    settings.session_headers = true;
    let attempts = answered(&settings);
    let [main, subagent, next] = [0, 1, 2].map(|index| &attempts[index].headers);
    assert_eq!((main.len(), main[0].0), (1, "x-claude-code-session-id"));
    assert_eq!(
        (&subagent[0], subagent[1].0),
        (&main[0], "x-claude-code-agent-id")
    );
    assert_ne!(next, main);
}

#[test]
fn generated_agents_have_the_shape_of_real_ones() {
    let mut settings = ClosedLoop::new(Conversations::coding_agents(1), 100, seconds(7200));
    settings.max_pause = seconds(100);
    let (mut latest, mut figures) = (BTreeMap::new(), [const { Vec::new() }; 4]);
    let attempts = answered(&settings);
    for attempt in &attempts {
        if let Some(previous) = latest.insert(attempt.agent, attempt) {
            let request = &attempt.request;
            let reused = shared(previous, request).min(previous.request.prompt_tokens());
            let pause = (request.arrival - previous.request.arrival).as_secs() as u32 - 2;
            let values = [
                request.prompt_tokens(),
                request.output_tokens,
                request.prompt_tokens() - reused,
                pause,
            ];
            for (all, value) in figures.iter_mut().zip(values) {
                all.push(f64::from(value));
            }
        }
    }
    let [prompt, output, new, pause] = figures.map(|all| Latency::of(all).unwrap());
    for (figure, median) in [
        (prompt, 105_000.0),
        (output, 215.0),
        (new, 700.0),
        (pause, 10.0),
    ] {
        assert!((0.85..1.15).contains(&(figure.p50 / median)), "{figure:?}");
    }
    assert!(new.p99 > 10_000.0 && pause.p90 > 60.0, "{new:?} {pause:?}");
    assert!(latest.keys().any(|id| id.agent > 0));
    assert_eq!(Conversations::coding_agents(1), settings.conversations);
}

/// A line of a recording, for a request that took two seconds.
fn recorded(second: u32, ids: impl IntoIterator<Item = u32>) -> String {
    let ids = Vec::from_iter(ids);
    let tokens = 512 * ids.len() + 100;
    json!({"timestamp": second * 1000, "input_length": tokens, "output_length": 50, "hash_ids": ids, "duration_ms": 2000}).to_string()
}

#[test]
fn a_recordings_conversations_are_found_beyond_their_shared_opening() {
    let prompt = |own: u32, blocks: u32| (1..=4).chain(own..own + blocks);
    let lines = [
        recorded(0, prompt(100, 3)),
        recorded(1, prompt(200, 4)),
        recorded(3, prompt(300, 0)),
        recorded(12, prompt(100, 5)),
        recorded(20, prompt(200, 6)),
        recorded(15, prompt(100, 5).chain([150])),
        recorded(19, prompt(100, 7)),
    ];
    let attempts = answered(&alone(read(&[("trace", lines.join("\n"))]).unwrap(), 200));
    let sessions = Vec::from_iter(attempts.chunk_by(|a, b| a.agent.session == b.agent.session));
    let mut found = Vec::from_iter(sessions[1..4].iter().map(|session| {
        let row = |it: &Attempt| {
            let time = it.request.arrival - session[0].request.arrival;
            (
                time.as_secs(),
                it.agent.agent,
                it.request.prompt_tokens() / 512,
            )
        };
        Vec::from_iter(session.iter().map(row))
    }));
    found.sort();
    let expected: [&[_]; 3] = [
        &[(0, 0, 4)],
        &[(0, 0, 7), (12, 0, 9), (15, 0, 10), (19, 1, 11)],
        &[(0, 0, 8), (19, 0, 10)],
    ];
    assert_eq!(found, expected);
    assert_eq!(shared(&sessions[1][0], &sessions[2][0].request), 4 * 512);
    assert_eq!(shared(&sessions[1][0], &sessions[4][0].request), 4 * 512);
}

#[test]
fn errors_name_the_file_the_request_and_the_cause() {
    let subagent = json!({"requests": [turn(50, 300, 0)]});
    let good = document(200, &[turn(1, 1000, 0), subagent]);
    for (from, to, cause) in [
        ("]}", "]", "a.json: expected a conversation in JSON"),
        ("block_size", "size", "`block_size` is missing"),
        ("1000", "0", "requests[0]: `in` is 0"),
        (
            "300",
            "100",
            "requests[1]: requests[0]: `hash_ids` has 3 ids",
        ),
        ("\"out\"", "\"output\"", "`out` is missing"),
    ] {
        let error = read(&[("a.json", good.replace(from, to))]).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    assert!(read(&[]).unwrap_err().contains("no .json file"));
    let error = read(&[("trace", recorded(0, [1]).replace("2000", "-1"))]).unwrap_err();
    assert!(error.contains("trace:1: `duration_ms` is -1"), "{error}");
}
