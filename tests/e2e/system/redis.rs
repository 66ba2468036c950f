//! Budgets and quotas in a real Redis.

use std::net::SocketAddr;
use std::process::Command;

use futures::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::Service;
use crate::harness::{
    ANY_PORT, Deployment, FakeFleet, Pending, Proxy, Reply, eventually, gate, quick_fleet,
};

pub async fn start() -> Service {
    let redis = Service::prepare();
    let arguments = format!("--bind 127.0.0.1 --port {}", redis.address.port());
    redis.run("redis-server", &arguments).await
}

pub fn call(redis: &Service, arguments: &[&str]) -> String {
    let mut client = Command::new("redis-cli");
    let output = client
        .args(["-p", &redis.address.port().to_string()])
        .args(arguments)
        .output();
    String::from_utf8(output.unwrap().stdout)
        .unwrap()
        .trim()
        .into()
}

fn document(replicas: Vec<String>, redis: &Service, kind: &str, mut params: Value) -> Value {
    params["address"] = redis.address.to_string().into();
    json!({"replicas": replicas, "gate": gate(kind, params), "trust_hints": true, "redis": {"timeout": "2s"}})
}

fn wait_on_refuse(mut document: Value) -> Value {
    document["gate"] = gate("wait-on-refuse", json!({"gate": document["gate"]}));
    document
}

#[tokio::test]
async fn a_key_holds_the_budget() {
    let (mut redis, fleet) = (start().await, quick_fleet(1).await);
    let up = Proxy::start(wait_on_refuse(document(
        fleet.urls(),
        &redis,
        "redis",
        json!({}),
    )))
    .await;
    up.admin.gate_shows("budget", 1.0).await;
    for (value, budget) in [
        ("-3", 0.0),
        ("abc", 1.0),
        ("NaN", 0.0),
        ("0.25", 0.25),
        ("0", 0.0),
    ] {
        call(&redis, &["SET", "dispatch-gate-budget", value]);
        up.admin.gate_shows("budget", budget).await;
    }
    up.admin.holds_back(up.client.named("hasty")).await;
    let line = up
        .admin
        .enqueue([(); 3].map(|()| up.client.named("held")))
        .await;
    call(&redis, &["SET", "dispatch-gate-budget", "0.0001"]);
    for request in line {
        assert_eq!(request.reply().await.status, 200);
    }
    redis.kill();
    up.admin.gate_shows("source_available", false).await;
    up.admin.gate_shows("budget", 0.0).await;
    redis.restart().await;
    up.admin.gate_shows("budget", 1.0).await;
}

#[tokio::test]
async fn two_shims_share_one_quota_exactly() {
    let (redis, fleet) = (start().await, quick_fleet(2).await);
    let params = json!({"limit": 25, "window": "1h"});
    let mut document = document(fleet.urls(), &redis, "redis-quota", params);
    document["redis"]["timeout"] = "20s".into();
    let proxies = [
        Proxy::start(document.clone()).await,
        Proxy::start(document).await,
    ];
    let tenants = ["alice", "a:b *\"{x}", &"long".repeat(500)];
    let ask = |index: usize| {
        Reply::to(
            proxies[index % 2]
                .client
                .named("hi")
                .header("userid", tenants[index % 3]),
        )
    };
    let replies = join_all((0..180).map(ask)).await;
    for tenant in 0..3 {
        let own = || replies.iter().skip(tenant).step_by(3);
        assert_eq!(own().filter(|reply| reply.status == 200).count(), 25);
        own()
            .filter(|reply| reply.status != 200)
            .for_each(|reply| reply.assert_openai_error(429, "quota_exhausted"));
    }
    assert_eq!(call(&redis, &["DBSIZE"]), "3");
    let key = "quota:userid:a%3Ab%20%2A%22%7Bx%7D:v1-requests-3600000ms";
    assert_eq!(call(&redis, &["ZSCORE", key, "total"]), "-25");
}

/// Leases `rate` to the pool until the year 2100. `changes` are further fields and their values.
fn lease(redis: &Service, rate: &str, changes: &str) {
    let command = format!(
        "HSET lease api_version llm-d.ai/v1alpha1 pool_id default decision_id 1 \
         valid_until_unix_ms 4102444800000 max_admission_rps {rate} {changes}"
    );
    call(redis, &Vec::from_iter(command.split_whitespace()));
}

#[tokio::test]
async fn two_shims_share_one_leased_bucket_exactly() {
    let (redis, fleet) = (start().await, quick_fleet(1).await);
    // The bucket holds ten tokens, and gains no other during the test.
    lease(&redis, "0.0001", "");
    let params = json!({"control_key": "lease", "burst_seconds": 105_000});
    let mut document = document(fleet.urls(), &redis, "redis-leased-rate", params);
    document["redis"]["timeout"] = "20s".into();
    let proxies = [
        Proxy::start(document.clone()).await,
        Proxy::start(document).await,
    ];
    let ask = |index: usize| Reply::to(proxies[index % 2].client.named("hi"));
    let replies = join_all((0..30).map(ask)).await;
    let refused = Vec::from_iter(replies.iter().filter(|reply| reply.status != 200));
    assert_eq!(refused.len(), 20);
    for reply in refused {
        reply.assert_openai_error(429, "gate_closed");
    }
    assert_eq!(call(&redis, &["HKEYS", "lease:state"]), "tokens\nlast_ms");
}

#[tokio::test]
async fn requests_wait_until_a_valid_rate_is_leased() {
    let (mut redis, fleet) = (start().await, quick_fleet(1).await);
    let document = document(
        fleet.urls(),
        &redis,
        "redis-leased-rate",
        json!({"control_key": "lease"}),
    );
    let up = Proxy::start(wait_on_refuse(document)).await;
    let problem_is = async |problem: &str| {
        let problem = format!("the lease in lease {problem}");
        up.admin.gate_shows("problem", problem).await;
    };
    problem_is("is missing").await;
    let line = [(); 3].map(|()| Pending::send(up.client.named("held")));
    for (rate, changes, problem) in [
        ("nan", "", "has an invalid max_admission_rps"),
        ("50", "pool_id other", "is not for the pool_id default"),
        ("-1", "", "has an invalid max_admission_rps"),
        ("50", "valid_until_unix_ms 1000", "has expired"),
        (
            "50",
            "valid_until_unix_ms soon",
            "has an invalid valid_until_unix_ms",
        ),
    ] {
        lease(&redis, rate, changes);
        problem_is(problem).await;
    }
    lease(&redis, "0", "");
    up.admin.gate_shows("source_available", true).await;
    up.admin.gate_shows("budget", 0.0).await;
    up.admin
        .state_shows("three waiters", |state| state["waiting"] == 3)
        .await;

    redis.kill();
    up.admin.gate_shows("source_available", false).await;
    redis.restart().await;
    call(
        &redis,
        &["HSET", "lease:state", "tokens", "nan", "last_ms", "never"],
    );
    lease(&redis, "2", "");
    for request in line {
        assert_eq!(request.reply().await.status, 200);
    }
    up.admin.gate_shows("budget", 1.0).await;
}

#[tokio::test]
async fn a_window_slides_and_unused_tokens_come_back() {
    let (redis, fleet) = (start().await, quick_fleet(1).await);
    let sliding = document(
        fleet.urls(),
        &redis,
        "redis-quota",
        json!({"limit": 2, "window": "300ms"}),
    );
    let up = Proxy::start(wait_on_refuse(sliding)).await;
    let ask = |_| Reply::to(up.client.named("hi").header("userid", "alice"));
    assert!(
        join_all((0..7).map(ask))
            .await
            .iter()
            .all(|reply| reply.status == 200)
    );
    eventually("the key to expire", async || {
        call(&redis, &["DBSIZE"]) == "0"
    })
    .await;

    let up = Proxy::start(document(
        fleet.urls(),
        &redis,
        "token-quota",
        json!({"limit": 5000, "window": "1h"}),
    ))
    .await;
    let body = json!({"model": "sim", "prompt": "a b c"});
    let reply = Reply::to(up.client.named_with("hi", &body).header("userid", "alice")).await;
    let total = format!("-{}", reply.json()["usage"]["total_tokens"]);
    let key = "quota:userid:alice:v1-tokens-3600000ms";
    eventually("the refund", async || {
        call(&redis, &["ZSCORE", key, "total"]) == total
    })
    .await;
}

#[tokio::test]
async fn a_slot_outlives_its_lease_while_it_runs_but_not_a_killed_shim() {
    let (redis, mut engines) = (start().await, FakeFleet::start(1));
    let params = json!({"mode": "concurrency", "limit": 1, "window": "2s"});
    let document = wait_on_refuse(document(engines.urls(), &redis, "redis-quota", params));
    let doomed = Deployment::new().await;
    let (_envoy, shim) = doomed.start(document.clone()).await;
    let other = Proxy::start(document).await;
    let _long = engines
        .run(doomed.client.named("long").header("userid", "alice"))
        .await;
    let held = other.client.named("held").header("userid", "alice");
    let longer_than_the_lease = held
        .try_clone()
        .unwrap()
        .header("x-warmpath-queue-timeout-ms", "5000");
    Reply::to(longer_than_the_lease)
        .await
        .assert_openai_error(429, "queue_timeout");

    let line = vec![Pending::send(held)];
    engines
        .run(other.client.named("bob").header("userid", "bob"))
        .await
        .finish()
        .await;
    shim.process.signal(Signal::KILL);
    assert_eq!(engines.answer_all(line).await, ["held"]);
    eventually("the slots to be free", async || {
        call(&redis, &["DBSIZE"]) == "0"
    })
    .await;

    let _shim = doomed.shim().await;
    eventually("the new shim to hold the slot", async || {
        call(&redis, &["DBSIZE"]) == "1"
    })
    .await;
}

#[tokio::test]
async fn traffic_outlives_a_redis_that_dies_or_hangs() {
    let (mut redis, fleet) = (start().await, quick_fleet(2).await);
    let mut document = document(
        fleet.urls(),
        &redis,
        "redis-quota",
        json!({"mode": "concurrency", "limit": 3, "window": "2s"}),
    );
    document["trust_hints"] = false.into();
    let up = Proxy::start(wait_on_refuse(document)).await;
    let outage = async || {
        up.admin.gate_shows("source_available", false).await;
        up.admin
            .state_shows("all to wait", |state| state["waiting"] == 8)
            .await;
    };
    let recovery = async || {
        let before = up.admin.metric("warmpath_requests_total").await;
        eventually("traffic", async || {
            up.admin.metric("warmpath_requests_total").await > before + 16
        })
        .await;
    };
    let events = async {
        recovery().await;
        redis.kill();
        outage().await;
        redis.restart().await;
        recovery().await;
        redis.signal(Signal::STOP);
        outage().await;
        // The queue learns the cause only once its first request's call to Redis has timed out.
        eventually("the gate to be named", async || {
            let hasty = up.client.named("hasty").header("x-warmpath-no-queue", "1");
            let reply = Reply::to(hasty).await;
            assert_eq!(reply.status, 429);
            reply.json()["error"]["code"] == "gate_error"
        })
        .await;
        redis.signal(Signal::CONT);
        recovery().await;
    };
    assert_eq!(up.client.under_load(events).await.1, 0);
    up.admin.idle().await;
    assert!(up.admin.metric("warmpath_gate_decisions_total").await > 0);
    eventually("the slots to be free", async || {
        call(&redis, &["DBSIZE"]) == "0"
    })
    .await;
}

#[tokio::test]
async fn what_is_refused_while_redis_stalls_costs_nothing() {
    let (redis, mut engines) = (start().await, FakeFleet::start(1));
    let params = json!({"limit": 5000, "window": "1h"});
    let mut document = document(engines.urls(), &redis, "token-quota", params);
    document["redis"]["timeout"] = "1s".into();
    let up = Proxy::start(document).await;
    let ask = || {
        let body = json!({"model": "sim", "prompt": [1], "max_tokens": 999});
        up.client.named_with("hi", &body).header("userid", "alice")
    };
    let running = engines.run(ask()).await;

    redis.signal(Signal::STOP);
    for reply in join_all((0..8).map(|_| Reply::to(ask()))).await {
        reply.assert_openai_error(429, "gate_error");
    }
    up.admin.gate_shows("source_available", false).await;
    running
        .call
        .answer(r#"{"usage": {"prompt_tokens": 1, "completion_tokens": 15}}"#);
    running.client.reply().await;
    up.admin.idle().await;
    redis.signal(Signal::CONT);

    let key = "quota:userid:alice:v1-tokens-3600000ms";
    eventually("only the answered request to count", async || {
        call(&redis, &["ZSCORE", key, "total"]) == "-16"
    })
    .await;
}

#[tokio::test]
async fn an_overdraft_in_redis_counts_for_longer() {
    let (redis, mut engines) = (start().await, FakeFleet::start(1));
    let params = json!({"limit": 10_000, "window": "1h"});
    let up = Proxy::start(document(engines.urls(), &redis, "token-quota", params)).await;
    let ask = || up.client.named("hi").header("userid", "alice");
    let running = engines.run(ask()).await;
    running
        .call
        .answer(r#"{"usage": {"prompt_tokens": 1, "completion_tokens": 35999}}"#);
    let key = "quota:userid:alice:v1-tokens-3600000ms";
    eventually("the charge", async || {
        call(&redis, &["ZSCORE", key, "total"]) == "-36000"
    })
    .await;
    let refused = Reply::to(ask()).await;
    let seconds: u32 = refused.headers["retry-after"]
        .to_str()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(seconds.div_ceil(360), 36, "{seconds}");
}

/// The keys are as release 0.1.0 writes them: for a named tenant, and for all untrusted clients.
#[tokio::test]
async fn the_counts_of_the_first_release_still_count() {
    let (redis, fleet) = (start().await, quick_fleet(1).await);
    for (tenant, trust_hints) in [("alice", true), ("", false)] {
        let key = format!("quota:userid:{tenant}:v1-requests-3600000ms");
        let entries = "-3 total 1 a.1.1:1 9000000000000 a.1.2:1 9000000000000 a.1.3:1";
        call(
            &redis,
            &Vec::from_iter(["ZADD", &key].into_iter().chain(entries.split(' '))),
        );
        let params = json!({"limit": 3, "window": "1h"});
        let mut document = document(fleet.urls(), &redis, "redis-quota", params);
        document["trust_hints"] = trust_hints.into();
        let up = Proxy::start(document).await;
        let ask = || Reply::to(up.client.named("hi").header("userid", "alice"));
        assert_eq!(ask().await.status, 200, "one entry has expired");
        ask().await.assert_openai_error(429, "quota_exhausted");
    }
}

#[tokio::test]
async fn each_of_two_quotas_on_one_key_holds() {
    let (redis, fleet) = (start().await, quick_fleet(1).await);
    let quotas = [1000, 1].map(|limit| {
        let params = json!({"address": redis.address, "limit": limit, "window": "1h"});
        gate("redis-quota", params)
    });
    let both = gate("composite", json!({"gates": quotas}));
    let document = json!({"replicas": fleet.urls(), "gate": both, "redis": {"timeout": "5s"}});
    let up = Proxy::start(document).await;
    up.client.ask("first").await;
    let second = Reply::to(up.client.named("second")).await;
    second.assert_openai_error(429, "quota_exhausted");
}

/// An address whose new connections go to the server that `target` names, as a Service's do.
async fn front(target: watch::Receiver<SocketAddr>) -> String {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let target = *target.borrow();
            tokio::spawn(async move {
                copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await
            });
        }
    });
    address
}

#[tokio::test]
async fn quotas_and_peers_leave_a_server_that_has_become_a_replica() {
    let (old, new, fleet) = (start().await, start().await, quick_fleet(1).await);
    let (fail_over, target) = watch::channel(old.address);
    let address = front(target).await;
    let mut document = document(fleet.urls(), &old, "redis-quota", json!({"limit": 1000}));
    document["gate"]["gate_params"]["address"] = json!(address);
    document["peers"] = json!({"address": address});
    let up = Proxy::start(document).await;
    let ask = || Reply::to(up.client.named("hi").header("userid", "alice"));
    assert_eq!(ask().await.status, 200);

    call(
        &old,
        &["REPLICAOF", "127.0.0.1", &new.address.port().to_string()],
    );
    up.admin
        .state_shows("that the server takes no writes", |state| {
            let problem = state["pools"][0]["gates"][0]["problem"].to_string();
            problem.contains("read only replica")
        })
        .await;
    ask().await.assert_openai_error(429, "gate_error");

    fail_over.send_replace(new.address);
    up.admin.gate_shows("source_available", true).await;
    assert_eq!(ask().await.status, 200);
    eventually("the peers' stream on the new server", async || {
        !call(&new, &["KEYS", "*:peers:*"]).is_empty()
    })
    .await;
}

#[tokio::test]
async fn a_server_may_ask_for_tls_and_a_password() {
    let (redis, fleet) = (Service::prepare(), quick_fleet(1).await);
    let arguments = format!(
        "--bind 127.0.0.1 --port 0 --tls-port {} --tls-cert-file cert.pem --tls-key-file key.pem \
         --tls-auth-clients no --user default off --user shim on >right ~quota:* +@all",
        redis.address.port()
    );
    let redis = redis.run("redis-server", &arguments).await;
    let mut document = document(fleet.urls(), &redis, "redis-quota", json!({"limit": 9}));
    let password = redis.scratch.write("password", "wrong");
    document["redis"] =
        json!({"tls": true, "username": "shim", "password": {"file": password}, "timeout": "5s"});
    document["ca_file"] = redis.scratch.path("ca.pem").into();
    let up = Proxy::start(document).await;
    let ask = || Reply::to(up.client.named("hi").header("userid", "alice"));
    ask().await.assert_openai_error(429, "gate_error");
    redis.scratch.write("password", "right\n");
    up.admin.gate_shows("source_available", true).await;
    assert_eq!(ask().await.status, 200);
}
