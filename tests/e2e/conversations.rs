//! A long prompt waits in a real Envoy until a replica's cache has room for it.

use serde_json::{Value, json};

use crate::harness::{CHAT, FakeFleet, Pending, Proxy, Reply, chat, eventually};

#[tokio::test]
async fn a_new_conversation_is_parked_until_the_one_that_fills_the_cache_has_left() {
    let mut engines = FakeFleet::start(1);
    let document = json!({"replicas": engines.urls(), "cache_tokens": 200_000});
    let Proxy { client, admin, .. } = &Proxy::with_workers(document, 1).await;
    // Four bytes count as a token.
    let ask = |word: &str, tokens: usize| {
        let mut body = chat(&word.repeat(tokens));
        body["max_tokens"] = 30_000.into();
        client.labelled_json(CHAT, body.to_string())
    };
    admin
        .column_becomes("prefill_tokens_per_second", [10_000.0])
        .await;

    // The second turn shows that conversations return.
    let first = engines.run(ask("one ", 150_000)).await;
    let second = engines.run(ask("one ", 151_000)).await;
    let is_known = |state: &Value| state["pools"][0]["replicas"][0]["conversations"]["count"] == 1;
    admin.state_shows("the conversation", is_known).await;
    // A try that overtakes the news of the room reaches the engine, and is cancelled there.
    eventually("a refusal", async || {
        let impatient = ask("two ", 100_000).header("x-stainless-timeout", "1");
        let refused = tokio::select! {
            biased;
            _ = engines.next_call() => return false,
            reply = Reply::to(impatient) => reply,
        };
        refused.assert_openai_error(503, "cache_full");
        assert_eq!(refused.headers["retry-after"], "1");
        true
    })
    .await;

    let parked = Pending::send(ask("two ", 100_000));
    admin.metric_becomes("warmpath_parked_requests", 1).await;
    engines.relay(client.named("a short question")).await;
    engines.assert_no_call();

    first.finish().await;
    second.finish().await;
    engines.next_call().await.answer("done");
    assert_eq!(parked.reply().await.status, 200);
    admin.idle().await;
}
