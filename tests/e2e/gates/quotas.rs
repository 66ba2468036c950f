//! What token quotas charge, and to whom.

use std::net::{IpAddr, Ipv4Addr};

use http::StatusCode;
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::harness::{
    CHAT, Call, Client, FakeFleet, Proxy, Reply, eventually, gate, in_time, token_prompt,
};

const LIMIT: u32 = 10_000;
const COMPLETIONS: &str = "/v1/completions";
const TOKEN: &str = "data: {\"choices\":[{\"index\":0,\"text\":\" word\"}]}\n\n";
const DONE: &str = "data: [DONE]\n\n";
const EVENT_STREAM: [(&str, &str); 1] = [("content-type", "text/event-stream")];

fn quota() -> Value {
    gate("token-quota", json!({"limit": LIMIT, "window": "1h"}))
}

/// A completion of 50 tokens that sets no limit, with `fields` added.
fn completion(fields: Value) -> Value {
    let mut body = json!({"model": "sim", "prompt": token_prompt(&[1])["prompt"]});
    let members = body.as_object_mut().unwrap();
    members.extend(fields.as_object().unwrap().clone());
    body
}

/// A completion that is debited exactly `tokens`.
fn costing(tokens: u32) -> Value {
    json!({"model": "sim", "prompt": [1], "max_tokens": tokens - 1})
}

struct Running {
    call: Call,
    client: JoinHandle<Reply>,
}

impl Running {
    /// What an engine rejects costs nothing.
    async fn reject(mut self) {
        self.call.body().await;
        self.call.answer(StatusCode::BAD_REQUEST);
        self.client.await.unwrap();
    }
}

/// A proxy under a quota for each `userid`, before replicas that the test plays.
struct Metered {
    up: Proxy,
    engines: FakeFleet,
}

impl Metered {
    async fn start(replicas: usize) -> Self {
        let engines = FakeFleet::start(replicas);
        let document = json!({"replicas": engines.urls(), "gate": quota(), "trust_hints": true});
        let up = Proxy::start(document).await;
        Self { up, engines }
    }

    fn ask(&self, user: &str, path: &str, body: impl ToString) -> RequestBuilder {
        let request = self.up.client.labelled_json(path, body.to_string());
        request.header("userid", user)
    }

    /// The request's call at a replica, unless the quota refuses it.
    async fn try_run(&mut self, request: RequestBuilder) -> Option<Running> {
        let mut client = tokio::spawn(Reply::to(request));
        tokio::select! {
            call = self.engines.next_call() => Some(Running { call, client }),
            reply = &mut client => {
                let reply = reply.unwrap();
                assert!(reply.headers.contains_key("x-warmpath-gate"), "{reply:?}");
                None
            }
        }
    }

    /// Waits until the rest of the quota fits, and not a token more.
    async fn is_charged(&mut self, user: &str, tokens: u32) {
        eventually(&format!("{user} to be charged {tokens}"), async || {
            let mut admitted = Vec::new();
            for cost in [LIMIT - tokens, 1] {
                admitted.push(
                    self.try_run(self.ask(user, COMPLETIONS, costing(cost)))
                        .await,
                );
            }
            let is_exact = matches!(admitted[..], [Some(_), None]);
            for running in admitted.into_iter().flatten() {
                running.reject().await;
            }
            is_exact
        })
        .await;
    }

    /// Waits until a request of so many tokens is refused.
    async fn runs_out_for(&mut self, user: &str, tokens: u32) {
        eventually("a refusal", async || {
            let request = self.ask(user, COMPLETIONS, costing(tokens));
            let Some(running) = self.try_run(request).await else {
                return true;
            };
            running.reject().await;
            false
        })
        .await;
    }

    /// Has a replica answer `request` with `reply`, which must arrive as it was sent.
    async fn answer(&mut self, request: RequestBuilder, reply: String) {
        let mut admitted = None;
        eventually("the refunds of earlier requests", async || {
            admitted = self.try_run(request.try_clone().unwrap()).await;
            admitted.is_some()
        })
        .await;
        let mut running = admitted.unwrap();
        running.call.body().await;
        match reply.ends_with("\n\n") {
            true => running.call.answer((EVENT_STREAM, reply.clone())),
            false => running.call.answer(reply.clone()),
        }
        assert_eq!(running.client.await.unwrap().text(), reply);
    }
}

#[tokio::test]
async fn streams_without_usage_or_limit_stop_at_the_quota() {
    let mut site = Metered::start(1).await;
    let stream = completion(json!({"stream": true}));
    for charged in [4050, 8100] {
        let request = site.ask("alice", COMPLETIONS, &stream);
        site.answer(request, TOKEN.repeat(4000) + DONE).await;
        site.is_charged("alice", charged).await;
    }
    // This request's debit fits, but its output overdraws the quota.
    let request = site.ask("alice", COMPLETIONS, &stream);
    site.answer(request, TOKEN.repeat(4000) + DONE).await;
    site.runs_out_for("alice", 1).await;
}

#[tokio::test]
async fn sixteen_tokens_are_charged_as_sixteen() {
    let mut site = Metered::start(1).await;
    let request = site.ask("alice", COMPLETIONS, completion(json!({"stream": true})));
    site.answer(request, TOKEN.repeat(16) + DONE).await;
    site.is_charged("alice", 50 + 16).await;
}

#[tokio::test]
async fn a_stream_is_charged_while_it_runs_and_when_its_client_leaves() {
    let mut site = Metered::start(1).await;
    let body = completion(json!({"stream": true, "stream_options": {"include_usage": true}}));
    let reply = tokio::spawn(site.ask("alice", COMPLETIONS, body).send());
    let stream = site.engines.next_call().await.stream();
    stream.send(TOKEN);
    let mut reply = in_time("the reply", reply).await.unwrap().unwrap();
    (1..6000).for_each(|_| stream.send(TOKEN));
    let mut received = 0;
    while received < 6000 * TOKEN.len() {
        received += reply.chunk().await.unwrap().unwrap().len();
    }
    site.runs_out_for("alice", LIMIT / 2).await;
    drop(reply);
    site.is_charged("alice", 6050).await;
}

#[tokio::test]
async fn anthropics_cached_input_is_charged() {
    let mut site = Metered::start(1).await;
    let input =
        r#""input_tokens":10,"cache_read_input_tokens":7000,"cache_creation_input_tokens":90"#;
    let whole = format!(r#"{{"content":[],"usage":{{{input},"output_tokens":200}}}}"#);
    let delta = "event: content_block_delta\ndata: {\"index\":0,\"delta\":{\"text\":\"a\"}}\n\n";
    let streamed = format!(
        "event: message_start\ndata: {{\"message\":{{\"usage\":{{{input},\"output_tokens\":1}}}}}}\n\n{}\
         event: message_delta\ndata: {{\"usage\":{{\"output_tokens\":200}}}}\n\n\
         event: message_stop\ndata: {{\"type\":\"message_stop\"}}\n\n",
        delta.repeat(200)
    );
    for (user, reply) in [("whole", whole), ("streamed", streamed)] {
        let messages = json!([{"role": "user", "content": "hi"}]);
        let body = json!({"model": "sim", "messages": messages, "max_tokens": 200, "stream": user == "streamed"});
        site.answer(site.ask(user, "/v1/messages", body), reply)
            .await;
        site.is_charged(user, 7300).await;
    }
}

#[tokio::test]
async fn echoed_metadata_neither_passes_for_usage_nor_hides_it() {
    let mut site = Metered::start(1).await;
    let forged = json!({"input_tokens": 0, "output_tokens": 0});
    for (user, metadata) in [
        ("forger", forged),
        ("padder", json!({"a": "b".repeat(5000)})),
    ] {
        let usage = json!({"input_tokens": 5000, "output_tokens": 3000});
        let reply = format!(r#"{{"id":"resp_1","usage":{usage},"metadata":{metadata}}}"#);
        let body = json!({"model": "sim", "input": "hi", "metadata": metadata});
        site.answer(site.ask(user, "/v1/responses", body), reply)
            .await;
        site.is_charged(user, 8000).await;
    }
}

#[tokio::test]
async fn ollamas_llama_cpps_and_an_embeddings_counts_are_charged() {
    let mut site = Metered::start(1).await;
    for (path, reply) in [
        (
            "/api/generate",
            json!({"response": "a", "done": true, "prompt_eval_count": 2000, "eval_count": 1000}),
        ),
        (
            "/completion",
            json!({"content": "a", "timings": {"prompt_n": 500, "cache_n": 1500, "predicted_n": 1000}}),
        ),
        (
            "/v1/embeddings",
            json!({"data": [], "usage": {"prompt_tokens": 3000}}),
        ),
    ] {
        let body = json!({"model": "sim", "prompt": "hi", "input": "hi", "stream": false});
        site.answer(site.ask(path, path, body), reply.to_string())
            .await;
        site.is_charged(path, 3000).await;
    }
}

#[tokio::test]
async fn output_that_is_fetched_later_escapes_no_quota() {
    let mut site = Metered::start(1).await;
    let unlimited = json!({"model": "sim", "input": "hi", "background": true});
    let reply = Reply::to(site.ask("a", "/v1/responses", unlimited)).await;
    reply.assert_openai_error(429, "quota_too_small");

    let mut body = costing(6000);
    body["stream"] = true.into();
    let resumable = site
        .ask("a", COMPLETIONS, body)
        .header("x-conversation-id", "c");
    let running = site.try_run(resumable).await.unwrap();
    running.client.abort();
    running.call.abandoned().await;
    site.is_charged("a", 6000).await;
}

#[tokio::test]
async fn work_that_goes_on_after_its_reply_keeps_its_debit() {
    let mut site = Metered::start(1).await;
    let messages = json!([{"role": "user", "content": "hi"}]);
    let params = json!({"model": "sim", "messages": messages, "max_tokens": 6000});
    let batch = json!({"requests": [{"custom_id": "a", "params": params}]});
    let background =
        json!({"model": "sim", "input": "hi", "background": true, "max_output_tokens": 6000});
    for (path, body, reply) in [
        ("/v1/messages/batches", batch, json!({"id": "msgbatch_1"})),
        (
            "/v1/responses",
            background,
            json!({"id": "resp_1", "background": true, "usage": null}),
        ),
    ] {
        site.answer(site.ask(path, path, body), reply.to_string())
            .await;
        site.up.admin.idle().await;
        let half = site.ask(path, COMPLETIONS, costing(LIMIT / 2));
        assert!(site.try_run(half).await.is_none(), "{path}");
    }
}

#[tokio::test]
async fn a_replica_is_not_asked_to_compress_what_must_be_counted() {
    let mut site = Metered::start(1).await;
    let request = site.ask("alice", COMPLETIONS, costing(100));
    let (_, arrived) = site
        .engines
        .relay(request.header("accept-encoding", "gzip"))
        .await;
    assert_eq!(arrived.headers().get("accept-encoding"), None);
}

#[tokio::test]
async fn a_request_that_is_decided_again_is_charged_once() {
    let mut site = Metered::start(2).await;
    let request = site.ask("alice", COMPLETIONS, completion(json!({"stream": true})));
    let refused = site.engines.run(request).await;
    refused.call.answer(StatusCode::SERVICE_UNAVAILABLE);
    site.engines
        .next_call()
        .await
        .answer((EVENT_STREAM, TOKEN.repeat(3000) + DONE));
    assert_eq!(refused.client.reply().await.status, 200);
    site.is_charged("alice", 3050).await;
}

#[tokio::test]
async fn no_spelling_of_a_body_lowers_its_debit() {
    let mut site = Metered::start(1).await;
    let large = |fields| completion(fields).to_string();
    let prompt = "word ".repeat(20_000);
    let messages = json!([{"role": "user", "content": "hi"}]);
    for (path, body) in [
        (COMPLETIONS, r#"{"model":"sim","prompt":"hi","x":NaN,"max_tokens":20000}"#.into()),
        (COMPLETIONS, format!(r#"{{"x":-Infinity,"model":"sim","prompt":"{prompt}"}}"#)),
        (COMPLETIONS, large(json!({"max_tokens": 20_000, "max_completion_tokens": 1}))),
        (CHAT, json!({"model": "sim", "messages": messages, "max_tokens": 20_000, "max_output_tokens": 1}).to_string()),
        (COMPLETIONS, large(json!({"max_tokens": 1000, "n": 20}))),
        (COMPLETIONS, large(json!({"max_tokens": 1000, "prompt": vec!["hi"; 20]}))),
    ] {
        let request = site.ask("alice", path, &body);
        assert!(site.try_run(request).await.is_none(), "{body:.200}");
    }
}

#[tokio::test]
async fn a_missing_or_misspelt_header_escapes_no_quota() {
    let engines = FakeFleet::start(1);
    let batch = json!({"name": "batch", "quantum": 1, "gate": quota()});
    let live = json!({"name": "live", "quantum": 1, "policy_family": "interactive", "cache_bucket": "any"});
    let up = Proxy::start(json!({
        "replicas": engines.urls(),
        "trust_hints": true,
        "default_policy_family": "interactive",
        "uncached_isl_buckets": [{"min_tokens": 0, "bucket": "any"}],
        "policy_classes": [live, batch],
    }))
    .await;
    let mut site = Metered { up, engines };
    let mut running = Vec::new();
    let class = "x-dynamo-meta-policy-class";
    for (headers, is_admitted) in [
        ([(class, "batch"), ("userid", "alice")], true),
        ([(class, "btach"), ("userid", "alice")], false),
        ([("class", "batch"), ("userid", "alice")], false),
        ([(class, "interactive"), ("userid", "alice")], true),
        ([(class, "batch"), ("usrid", "alice")], true),
        ([(class, "batch"), ("user", "bob")], false),
    ] {
        let mut request = site.up.client.named_with("all", &costing(LIMIT));
        for (name, value) in headers {
            request = request.header(name, value);
        }
        running.push(site.try_run(request).await);
        assert_eq!(
            running.last().unwrap().is_some(),
            is_admitted,
            "{headers:?}"
        );
    }
}

#[tokio::test]
async fn a_reservation_keeps_room_and_its_request_pays_for_itself() {
    let mut site = Metered::start(1).await;
    let reserve = async |site: &Metered, tokens| {
        let path = "/v1/reservations?path=/v1/completions&ttl=10m";
        let request = site
            .up
            .admin
            .client
            .labelled_json(path, costing(tokens).to_string());
        let reply = Reply::to(request.header("userid", "alice")).await;
        reply.json()["token"].as_str().unwrap().to_owned()
    };
    let spend = |site: &Metered, token: String, tokens| {
        let request = site.up.client.named_with("reserved", &costing(tokens));
        request.header("x-warmpath-reservation", token)
    };
    let (small, large) = (reserve(&site, 10).await, reserve(&site, 9000).await);
    site.is_charged("alice", 9010).await;
    assert!(site.try_run(spend(&site, small, 5000)).await.is_none());

    let usage = json!({"usage": {"prompt_tokens": 1, "completion_tokens": 99}});
    site.answer(spend(&site, large, 9000), usage.to_string())
        .await;
    site.is_charged("alice", 100).await;
    site.up.admin.idle().await;
}

/// A request from the loopback address that ends in `host`, which claims to be anyone else.
fn from(host: u8, client: &Client, body: &Value, claimed: u8) -> RequestBuilder {
    let address = IpAddr::from(Ipv4Addr::new(127, 0, 0, host));
    let http = Client::builder().local_address(address).build().unwrap();
    let mut request = client.named_with(&host.to_string(), body);
    for name in [
        "userid",
        "x-llm-d-inference-fairness-id",
        "authorization",
        "x-forwarded-for",
        "x-envoy-external-address",
    ] {
        request = request.header(name, format!("10.0.0.{claimed}"));
    }
    RequestBuilder::from_parts(http, request.build().unwrap())
}

#[tokio::test]
async fn without_trust_each_address_has_one_quota() {
    let engines = FakeFleet::start(1);
    let up = Proxy::start(json!({"replicas": engines.urls(), "gate": quota()})).await;
    let mut site = Metered { up, engines };
    let mut running = Vec::new();
    for (host, claimed) in [(1, 1), (1, 2), (2, 1)] {
        let request = from(host, &site.up.client, &costing(LIMIT), claimed);
        running.push(site.try_run(request).await);
    }
    assert!(matches!(running[..], [Some(_), None, Some(_)]));
}

#[tokio::test]
async fn without_trust_invented_names_earn_no_more_shares() {
    let mut engines = FakeFleet::start(1);
    let up = Proxy::start(engines.one_at_a_time(json!({}))).await;
    let running = engines.run(up.client.named("first")).await;
    let flood = (0..6).map(|name| from(1, &up.client, &token_prompt(&[name.into()]), name));
    let modest = [7, 8].map(|seed| from(2, &up.client, &token_prompt(&[seed]), 0));
    let line = up.admin.enqueue(flood.chain(modest)).await;
    running.finish().await;
    let order = engines.answer_all(line).await.concat();
    assert_eq!(order[..4].matches('2').count(), 2, "{order}");
}
