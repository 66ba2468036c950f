//! Many requests, and many at once.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::net::SocketAddr;

use futures::{StreamExt, stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::harness::{
    CHAT, FakeFleet, Proxy, RawHttp, chat, endless_chat, eventually, quick_fleet, text,
};

/// How far a client gets.
#[derive(Clone, Copy, PartialEq)]
enum Leaves {
    InHeaders,
    InBody,
    AfterSending,
    BeforeFirstToken,
    InStream,
    AtTheEnd,
}

fn on_the_wire(body: &serde_json::Value) -> (String, String) {
    let body = body.to_string();
    let head = RawHttp::post(CHAT, &[&format!("content-length: {}", body.len())]);
    (head, body)
}

async fn visit(address: SocketAddr, number: usize) {
    use Leaves::*;
    let mut random = fastrand::Rng::with_seed(number as u64);
    let leaves = match number % 3 {
        0 => [InHeaders, InBody, AfterSending, BeforeFirstToken, InStream][random.usize(..5)],
        _ => AtTheEnd,
    };
    let prompt = text(random.usize(..50), 60) + &text(number, 20);
    let mut body = if leaves == AtTheEnd {
        chat(&prompt)
    } else {
        endless_chat(&prompt)
    };
    let is_streamed = matches!(leaves, BeforeFirstToken | InStream) || random.bool();
    body["stream"] = is_streamed.into();
    let (head, body) = on_the_wire(&body);
    let sent = match leaves {
        InHeaders => random.usize(1..head.len()),
        InBody => head.len() + random.usize(..body.len()),
        _ => head.len() + body.len(),
    };

    let mut wire = RawHttp::connect(address).await;
    wire.send(&(head + &body)[..sent]).await;
    if matches!(leaves, BeforeFirstToken | InStream | AtTheEnd) {
        assert_eq!(wire.reply().await.status, 200, "request {number}");
    }
    match leaves {
        InStream => wire.read_past("data:").await,
        AtTheEnd if is_streamed => wire.read_past("[DONE]").await,
        _ => {}
    }
    if random.bool() {
        wire.reset();
    }
}

#[tokio::test]
async fn every_counter_is_zero_after_ten_thousand_requests_of_which_a_third_are_abandoned() {
    const BOOKED: [&str; 3] = ["pinned_tokens", "prefill_tokens", "requests"];
    let fleet = quick_fleet(4).await;
    let up = Proxy::start(json!({"replicas": fleet.urls()})).await;
    let is_over = Cell::new(false);
    let load = async {
        let visits = stream::iter(0..10_000);
        visits
            .for_each_concurrent(64, |number| visit(up.client.address, number))
            .await;
        is_over.set(true);
    };
    let watch = async {
        let mut seen = BTreeSet::new();
        while !is_over.get() && seen.len() < 3 {
            seen.extend(up.admin.busy_counters().await);
            seen.retain(|name| BOOKED.contains(&name.as_str()));
        }
        seen
    };
    let ((), seen) = tokio::join!(load, watch);
    assert_eq!(Vec::from_iter(seen), BOOKED);

    up.admin.idle().await;
    let stats = || fleet.iter().map(|replica| replica.stats());
    eventually("idle engines", async || {
        stats().all(|stats| stats.running + stats.waiting == 0)
    })
    .await;
    assert!(stats().map(|stats| stats.aborted).sum::<u64>() > 1000);
    // Until the shim polls the idle engines, their last requests may count as foreign load.
    up.admin.idle().await;
}

#[tokio::test]
async fn five_thousand_streams_are_open_at_once() {
    const STREAMS: usize = 5000;
    const BATCH: usize = 100;
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let needed = 2 * STREAMS as u64 + 2000;
    assert!(
        maximum.is_none_or(|files| files >= needed),
        "raise `ulimit -Hn` to {needed}"
    );
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();

    let mut engines = FakeFleet::start(2);
    let up = Proxy::start(json!({"replicas": engines.urls(), "policy": "least-request"})).await;
    let (head, body) = on_the_wire(&endless_chat("hello"));
    let (mut wires, mut streams) = (Vec::new(), Vec::new());
    while wires.len() < STREAMS {
        for _ in 0..BATCH {
            let mut wire = RawHttp::connect(up.client.address).await;
            wire.send(format!("{head}{body}")).await;
            wires.push(wire);
        }
        for _ in 0..BATCH {
            let mut call = engines.next_call().await;
            call.body().await;
            streams.push(call.stream());
        }
    }
    up.admin
        .metric_becomes("warmpath_replica_requests_in_flight", STREAMS as u64)
        .await;

    streams
        .drain(..)
        .for_each(|stream| stream.send("data: 1\n\ndata: [DONE]\n\n"));
    for wire in &mut wires {
        assert_eq!(wire.reply().await.status, 200);
        wire.read_past("[DONE]").await;
    }
    up.admin.idle().await;
}

#[tokio::test]
async fn every_counter_is_zero_after_a_storm_of_waiters_of_which_a_third_are_abandoned() {
    let fleet = quick_fleet(2).await;
    let document = json!({"replicas": fleet.urls(), "max_ongoing_requests": 2});
    let up = Proxy::start(document).await;
    stream::iter(0..1500)
        .for_each_concurrent(64, |number| visit(up.client.address, number))
        .await;
    up.admin.idle().await;
    assert!(up.admin.metric("warmpath_queue_wait_seconds_count").await > 500);
}
