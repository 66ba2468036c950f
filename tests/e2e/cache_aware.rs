//! The policy `cache-aware` on SGLang's loads, and through a remote indexer.

use std::sync::Arc;

use axum::extract::Request;
use prost::Message;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc};
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use crate::harness::{ANY_PORT, FakeFleet, Pending, Proxy, Reply, eventually_always};

#[derive(Message)]
struct Query {
    #[prost(sfixed64, repeated, tag = "1")]
    hashes: Vec<i64>,
}

#[derive(Message)]
struct Answer {
    #[prost(message, repeated, tag = "1")]
    matches: Vec<Match>,
}

#[derive(Message)]
struct Match {
    #[prost(string, tag = "1")]
    worker_address: String,
    #[prost(uint32, tag = "2")]
    matched_prefix_blocks: u32,
}

/// Checks each query against SGLang's vector, and gives the answers that it is sent.
async fn indexer() -> (String, mpsc::UnboundedSender<Result<Answer, Status>>) {
    let (answers, script) = mpsc::unbounded_channel();
    let script = Arc::new(Mutex::new(script));
    let service = tower::service_fn(move |query: tonic::Request<Query>| {
        let script = script.clone();
        async move {
            assert_eq!(
                query.into_inner().hashes,
                [
                    -833_562_546_983_597_260,
                    5_235_534_134_963_072_243,
                    -903_040_393_732_143_712
                ]
            );
            let answer: Result<Answer, Status> = script.lock().await.recv().await.unwrap();
            answer.map(tonic::Response::new)
        }
    });
    let handler = async |request: Request| {
        tonic::server::Grpc::new(ProstCodec::default())
            .unary(service, request)
            .await
    };
    let routes = axum::Router::new().route(
        "/kv_indexer.v1.KVIndexer/MatchExternalKvPrefix",
        axum::routing::post(handler),
    );
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, routes).await });
    (endpoint, answers)
}

/// Plays the engine that tokenises a chat.
async fn tokenised(up: &Proxy, engines: &mut FakeFleet) -> Pending {
    let pending = Pending::send(up.client.named("hello"));
    let mut call = engines.next_call().await;
    assert_eq!(call.request.uri(), "/tokenize");
    assert_eq!(
        call.json().await,
        json!({"model": "sim", "messages": [{"role": "user", "content": "hello"}]})
    );
    call.answer(axum::Json(
        json!({"tokens": [7, 300, 70000, 42, 128_000, 9, 11, 65536, 5]}),
    ));
    pending
}

#[tokio::test]
async fn a_chat_hits_through_the_indexer_and_an_outage_is_a_miss() {
    let (mut engines, (endpoint, answers)) = (FakeFleet::start(4), indexer().await);
    (0..4).for_each(|replica| engines[replica].set_page("/server_info", json!({"page_size": 4})));
    let params = json!({"cache_affinity_min_matched_tokens": 6, "indexer": {"endpoint": endpoint, "timeout": "2s"}});
    let up = Proxy::start(
        json!({"replicas": engines.urls(), "policy": "cache-aware", "policy_params": params}),
    )
    .await;
    for holder in [3, 1, 3] {
        // The indexer spells the URL differently, which SGLang's own router would take for a miss.
        let found = Match {
            worker_address: engines.urls()[holder].to_uppercase() + "/",
            matched_prefix_blocks: 2,
        };
        answers
            .send(Ok(Answer {
                matches: vec![found],
            }))
            .unwrap();
        let pending = tokenised(&up, &mut engines).await;
        let call = engines.next_call().await;
        assert_eq!(call.replica, holder);
        call.answer("done");
        assert_eq!(pending.reply().await.status, 200);
    }
    up.admin
        .metric_becomes("warmpath_predicted_cached_tokens_total", 18)
        .await;

    answers.send(Err(Status::new(Code::Internal, ""))).unwrap();
    tokenised(&up, &mut engines)
        .await
        .reply()
        .await
        .assert_openai_error(500, "indexer_failed");
    answers
        .send(Err(Status::new(Code::Unavailable, "")))
        .unwrap();
    // The indexer does not answer the second query at all.
    for _ in 0..2 {
        let pending = tokenised(&up, &mut engines).await;
        assert_eq!(engines.answer_all(vec![pending]).await, ["hello"]);
    }
    up.admin.idle().await;
}

#[tokio::test]
async fn caps_go_by_sglangs_loads_and_a_stale_one_stops_nothing() {
    let mut engines = FakeFleet::start(1);
    let load = json!({
        "num_running_reqs": 1, "num_waiting_reqs": 1, "num_waiting_uncached_tokens": 5000, "num_used_tokens": 1,
        "num_total_tokens": 2, "max_total_num_tokens": 9000, "max_running_requests": 8,
    });
    engines[0].set_page("/server_info", json!({"page_size": 1}));
    engines[0].set_page("/v1/loads", json!({"loads": [load]}));
    let admission = json!({"max_pending_prefill_tokens": 5000});
    let up = Proxy::start(
        json!({"replicas": engines.urls(), "policy": "cache-aware", "admission": admission}),
    )
    .await;
    let status = async |engines: &mut FakeFleet| {
        let serve = async {
            loop {
                engines.next_call().await.answer("done");
            }
        };
        tokio::select! {
            reply = Reply::to(up.client.named("hi")) => reply.status,
            never = serve => never,
        }
    };
    eventually_always("refusals", async || status(&mut engines).await == 503).await;
    engines[0].set_page("/v1/loads", "broken");
    eventually_always("answers", async || status(&mut engines).await == 200).await;
}
