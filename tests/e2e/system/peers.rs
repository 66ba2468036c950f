//! Several proxies before one fleet, with a real Redis between them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::Service;
use super::redis::{call, start};
use crate::harness::{
    CHAT, Guide, Proxy, Reply, Scratch, chat, eventually, quick_fleet, served_by, slow_fleet,
    tenant, text,
};

const CHOICES: &str = "warmpath:peers:{default}:choices";
const HEARD: &str = "warmpath_peer_placements_total";

fn document(replicas: Vec<String>, redis: &Service) -> Value {
    json!({"replicas": replicas, "peers": {"address": redis.address}, "redis": {"timeout": "2s"}})
}

/// Two proxies that have met. The second lists the replicas backwards, and so has other slots for them.
async fn pair(document: Value) -> [Proxy; 2] {
    pair_with(document, Proxy::start).await
}

async fn pair_with(mut document: Value, second: impl AsyncFnOnce(Value) -> Proxy) -> [Proxy; 2] {
    let first = Proxy::start(document.clone()).await;
    document["replicas"].as_array_mut().unwrap().reverse();
    let proxies = [first, second(document).await];
    meet(&proxies, 1).await;
    proxies
}

async fn meet(proxies: &[Proxy], others: u64) {
    for proxy in proxies {
        proxy.admin.metric_becomes("warmpath_peers{", others).await;
        proxy
            .admin
            .metric_becomes("warmpath_peers_connected", others.min(1))
            .await;
    }
}

/// A figure of the replica that `proxy` would choose for `prompt`.
async fn explained(proxy: &Proxy, prompt: &str, figure: &str) -> u64 {
    let answer = proxy
        .admin
        .client
        .post("/v1/explain", &chat(prompt))
        .await
        .json();
    answer["rounds"][0]["candidates"][0][figure]
        .as_u64()
        .unwrap()
}

/// The tokens of `prompt` that `proxy` believes its choice of replica to have cached.
async fn believed(proxy: &Proxy, prompt: &str) -> u64 {
    explained(proxy, prompt, "cached_tokens").await
}

async fn assert_a_conversation_crosses(from: &Proxy, to: &Proxy, seed: usize) {
    let home = from.client.ask(&text(seed, 1000)).await;
    eventually("the placement and its end", async || {
        let prompt = text(seed, 1100);
        believed(to, &prompt).await > 900 && explained(to, &prompt, "requests").await == 0
    })
    .await;
    assert_eq!(to.client.ask(&text(seed, 1100)).await, home);
}

#[tokio::test]
async fn a_conversation_finds_its_replica_through_any_proxy_and_a_new_one_starts_warm() {
    let (redis, fleet) = (start().await, quick_fleet(4).await);
    let document = document(fleet.urls(), &redis);
    let proxies = pair_with(document.clone(), Proxy::up).await;
    for seed in 0..8 {
        assert_a_conversation_crosses(&proxies[seed % 2], &proxies[1 - seed % 2], seed).await;
    }
    let mut homes = Vec::new();
    for seed in 0..8 {
        homes.push(proxies[0].client.ask(&text(seed, 1200)).await);
    }
    // A changed setting must not make the proxy read the stream's history again.
    proxies[1].admin.metric_becomes(HEARD, 16).await;
    let mut changed = document.clone();
    (changed["peers"]["history"], changed["policy"]) = ("8MiB".into(), "kv-cost".into());
    proxies[1].edit(changed);
    proxies[0].admin.metric_becomes("warmpath_peers{", 2).await;
    meet(&proxies, 1).await;
    assert_a_conversation_crosses(&proxies[0], &proxies[1], 100).await;
    assert_eq!(proxies[1].admin.metric(HEARD).await, 17);
    drop(proxies);

    // A restart empties the replica's cache, although Redis still says what it was sent.
    let restarted = homes[0];
    fleet[restarted].restart().await.unwrap();
    let late = Proxy::start(document).await;
    for (seed, home) in homes.into_iter().enumerate() {
        let is_warm = believed(&late, &text(seed, 1300)).await > 1000;
        assert_eq!(is_warm, home != restarted, "conversation {seed}");
        if is_warm {
            assert_eq!(late.client.ask(&text(seed, 1300)).await, home);
        }
    }
    let stored = call(&redis, &["--no-raw", "XRANGE", CHOICES, "-", "+"]);
    assert!(stored.contains("\"format\"") && !stored.contains(&text(0, 2)[1..]));
    assert!(call(&redis, &["TTL", CHOICES]).parse::<i64>().unwrap() > 0);
}

#[tokio::test]
async fn each_proxy_weighs_the_others_load_until_that_one_goes() {
    let (redis, fleet) = (start().await, slow_fleet(2).await);
    let mut document = document(fleet.urls(), &redis);
    // The engines are not read again, so only Redis can tell of the load.
    (document["policy"], document["poll_interval"]) = ("least-request".into(), "10m".into());
    let [first, second] = pair(document).await;
    let stream = first.client.hold("hello").await;
    let busy = served_by(stream.headers());
    second
        .admin
        .metric_becomes("warmpath_replica_foreign_requests", 1)
        .await;
    second.client.reaches(&[1 - busy]).await;
    assert_eq!(
        first
            .admin
            .metric("warmpath_replica_requests_in_flight")
            .await,
        1
    );

    first.process.signal(Signal::STOP);
    second.admin.metric_becomes("warmpath_peers{", 0).await;
    second.admin.idle().await;
}

#[tokio::test]
async fn a_peers_prompt_stands_in_its_replicas_line() {
    let (redis, fleet) = (start().await, slow_fleet(1).await);
    let [first, second] = pair(document(fleet.urls(), &redis)).await;
    // This prompt is long enough to wait for its proxy's turn, and takes ten seconds to prefill.
    let prompt = text(1, 100_000);
    let backlog = async {
        second.admin.metric_becomes(HEARD, 1).await;
        eventually("the backlog", async || {
            explained(&second, "hi", "backlog_tokens").await > 10_000
        })
        .await
    };
    tokio::select! {
        () = backlog => {}
        _ = first.client.ask(&prompt) => panic!("its prefill was never seen"),
    }
    let waits = "warmpath_queue_wait_seconds_count";
    first.admin.metric_becomes(waits, 1).await;
}

#[tokio::test]
async fn the_bytes_in_a_token_are_learned_from_all_proxies_prompts() {
    let (redis, fleet) = (start().await, quick_fleet(1).await);
    let proxies = pair(document(fleet.urls(), &redis)).await;
    for seed in 0..20 {
        proxies[seed % 2].client.ask(&text(seed, 500)).await;
    }
    for proxy in &proxies {
        eventually("about six bytes a token", async || {
            let state = proxy.admin.state().await;
            let learned = state["pools"][0]["bytes_per_token"]["sim"].as_f64();
            learned.is_some_and(|ratio| (5.5..6.5).contains(&ratio))
        })
        .await;
    }
}

#[tokio::test]
async fn a_session_keeps_its_replica_through_any_proxy() {
    let (redis, fleet) = (start().await, quick_fleet(4).await);
    let mut document = document(fleet.urls(), &redis);
    document["policy"] = "session-aware".into();
    let [first, second] = pair(document).await;
    for session in ["a", "b", "c", "d"] {
        let ask = |client: &crate::harness::Client, path| {
            Reply::to(
                client
                    .labelled_json(path, chat("hi").to_string())
                    .header("x-session-id", session),
            )
        };
        let home = ask(&first.client, CHAT).await.replica();
        eventually("the session", async || {
            ask(&second.admin.client, "/v1/explain").await.json()["reason"] == "session"
        })
        .await;
        assert_eq!(ask(&second.client, CHAT).await.replica(), home);
    }
}

#[tokio::test]
async fn each_carries_on_alone_without_redis_and_skips_what_it_cannot_read() {
    let (mut redis, mut guide) = (start().await, Guide::read("how-to/several-proxies.md"));
    guide.addresses.insert(6379, redis.address);
    guide.settings["redis"] = json!({"timeout": "2s"});
    guide.follow().await;
    let urls = [8001, 8002].map(|port| format!("http://{}", guide.addresses[&port]));
    let document = document(urls.into(), &redis);
    let proxies = &guide.proxies;
    let (first, second) = (&proxies[0], &proxies[1]);
    for (signal, seed) in [(Signal::STOP, 10), (Signal::KILL, 20)] {
        redis.signal(signal);
        assert_a_conversation_crosses(first, first, seed).await;
        meet(proxies, 0).await;
        assert_a_conversation_crosses(second, second, seed + 1).await;
        if signal == Signal::STOP {
            redis.signal(Signal::CONT);
        } else {
            Proxy::start(document.clone())
                .await
                .client
                .ask("a new proxy needs no Redis")
                .await;
            redis.restart().await;
        }
        meet(proxies, 1).await;
        assert_a_conversation_crosses(first, second, seed + 2).await;
    }

    call(
        &redis,
        &["XADD", CHOICES, "*", "format", "3", "bulletin", "\x01"],
    );
    let says_so = |state: &Value| {
        state["pools"][0]["peers"]["problem"]
            .to_string()
            .contains("this release reads 1")
    };
    first.admin.state_shows("the foreign format", says_so).await;
    assert_a_conversation_crosses(second, first, 30).await;
}

/// The choices that release 0.1.0 wrote for `old_prompt`, and for the session `old`.
const RELEASED: [&[u8]; 2] = [
    b"\t\xba\x08\xd8\xa8o\xab;I\x12#\x12!\n\x16http://127.0.0.1:16392\x11\xf1fO\xdd\"\xce\xdaA\
      \x1a?\n=\n8\x118\x19\xe7\xa6\xc5\xdc\xf6\x18\x18\xd3\x01\" \x0ef\x9bur\xdb\xefK\
      !\xdbm\xa1h\xfa\xf5j\x01e\x15\xdb\xd1\x98\x9a\xcc3S\x85*\xb7f\x8f\xa6\
      *\x08\x84\x02\x84\x04\x84\x06\xcc\x06\x10\xd3\x01",
    b"\tk\xa1mA\xb7\x93F \x12#\x12!\n\x16http://127.0.0.1:16392\x11\xf1fO\xdd\"\xce\xdaA\
      \x1a\x1a\n\r\n\t\x11h\x81\x1e\xe3\xc8\xdc\xf6\x18\x10\x02\x12\t\x11n\xd1\xe6\x8e\xaa\x18h\xaf",
];
/// In those, the hash of the prompt's first block and that of the session.
const GUESSES: [&[u8]; 2] = [b"\x0ef\x9bur\xdb\xefK", b"n\xd1\xe6\x8e\xaa\x18h\xaf"];

fn old_prompt() -> String {
    "an old prompt ".repeat(60)
}

fn connect(redis: &Service) -> redis::Connection {
    let client = redis::Client::open(format!("redis://{}", redis.address));
    client.unwrap().get_connection().unwrap()
}

fn in_the_old_session(client: &crate::harness::Client, path: &str) -> reqwest::RequestBuilder {
    let request = client.labelled_json(path, chat("hi").to_string());
    request.header("x-session-id", "old")
}

#[tokio::test]
async fn a_stream_of_the_first_release_is_read_whole() {
    let (redis, fleet) = (start().await, quick_fleet(3).await);
    let url = fleet[2].url();
    let length = url.len() as u8;
    // A later entry of the map of engines replaces the recorded one.
    let engine = [
        &[0x12, length + 4, 0x12, length + 2, 0x0a, length],
        url.as_bytes(),
    ]
    .concat();
    for bulletin in RELEASED {
        let mut add = redis::cmd("XADD");
        add.arg(&[CHOICES, "*", "format", "1", "bulletin"]);
        add.arg([bulletin, &engine].concat());
        add.exec(&mut connect(&redis)).unwrap();
    }
    let mut document = document(fleet.urls(), &redis);
    let by_prefix = Proxy::start(document.clone()).await;
    assert!(believed(&by_prefix, &old_prompt()).await > 150);
    assert_eq!(by_prefix.client.ask(&old_prompt()).await, 2);

    document["policy"] = "session-aware".into();
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
    let explained = Reply::to(in_the_old_session(&admin.client, "/v1/explain")).await;
    assert_eq!(explained.json()["reason"], "session");
    let reply = Reply::to(in_the_old_session(client, CHAT)).await;
    assert_eq!(reply.replica(), 2);
}

#[tokio::test]
async fn a_reader_of_redis_cannot_test_a_guess() {
    let (redis, fleet) = (start().await, quick_fleet(1).await);
    let mut document = document(fleet.urls(), &redis);
    let by_prefix = Proxy::start(document.clone()).await;
    document["policy"] = "session-aware".into();
    let proxies = [by_prefix, Proxy::start(document).await];
    meet(&proxies, 1).await;
    proxies[0].client.ask(&old_prompt()).await;
    Reply::to(in_the_old_session(&proxies[1].client, CHAT)).await;
    for proxy in &proxies {
        proxy.admin.metric_becomes(HEARD, 1).await;
    }
    let mut range = redis::cmd("XRANGE");
    let entries: Vec<(String, Vec<Vec<u8>>)> = range
        .arg(&[CHOICES, "-", "+"])
        .query(&mut connect(&redis))
        .unwrap();
    let stored = Vec::from_iter(entries.into_iter().flat_map(|(_, fields)| fields.concat()));
    assert!(!stored.is_empty());
    assert!(!stored.windows(8).any(|bytes| GUESSES.contains(&bytes)));
}

#[tokio::test]
async fn proxies_with_different_keys_say_so_and_share_prompts_once_they_agree() {
    let (redis, fleet) = (start().await, quick_fleet(2).await);
    let machines = Scratch::new();
    let mut document = document(fleet.urls(), &redis);
    let home = machines.path("first");
    let first = Proxy::start_with(document.clone(), 2, &[("XDG_STATE_HOME", &*home)]).await;
    document["peers"]["key"] = json!({"file": machines.write("key", "the key of another fleet")});
    let proxies = [first, Proxy::start(document).await];
    meet(&proxies, 1).await;
    let problem_becomes = async |is_there| {
        let holds = |state: &Value| {
            let problem = state["pools"][0]["peers"]["problem"].to_string();
            problem.contains("same peers.key") == is_there
        };
        for proxy in &proxies {
            proxy.admin.state_shows("the keys", holds).await;
        }
    };
    proxies[0].client.ask(&text(0, 1000)).await;
    problem_becomes(true).await;
    assert_eq!(proxies[1].admin.metric(HEARD).await, 0);

    let made = machines.path("first/warmpath/peers.key");
    assert_eq!(fs::metadata(&made).unwrap().mode() & 0o777, 0o600);
    machines.write("key", fs::read(made).unwrap());
    problem_becomes(false).await;
    assert_a_conversation_crosses(&proxies[0], &proxies[1], 1).await;
    assert_a_conversation_crosses(&proxies[1], &proxies[0], 2).await;
}

#[tokio::test]
async fn a_teams_limits_are_counted_over_all_proxies_and_stop_nobody_while_redis_is_down() {
    let (fleet, mut redis) = (quick_fleet(2).await, start().await);
    let mut document = document(fleet.urls(), &redis);
    document["tenants"] = json!({"team": tenant("t", json!({"requests_per_minute": 3}))});
    let proxies = pair(document).await;
    let ask = async |index: usize| {
        let request = proxies[index]
            .client
            .labelled_json(CHAT, chat("hello").to_string());
        Reply::to(request.bearer_auth("t")).await
    };
    for (index, remaining) in [(0, "2"), (1, "1"), (0, "0")] {
        assert_eq!(
            ask(index).await.header("x-ratelimit-remaining-requests"),
            remaining
        );
    }
    ask(1).await.assert_openai_error(429, "quota_exhausted");
    redis.kill();
    eventually("a request to pass", async || ask(1).await.status == 200).await;
}
