//! A long prompt waits in a real Envoy until a replica's cache has room for it.

use serde_json::json;

use crate::harness::{CHAT, FakeFleet, Pending, Proxy, Reply, chat};

#[tokio::test]
async fn a_new_conversation_is_parked_until_the_one_that_fills_the_cache_has_left() {
    let mut engines = FakeFleet::start(1);
    let document = json!({"replicas": engines.urls(), "cache_tokens": 200_000});
    let Proxy { client, admin, .. } = &Proxy::start(document).await;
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
    admin.column_becomes("conversations/count", [1]).await;
    let impatient = || ask("two ", 100_000).header("x-stainless-timeout", "1");
    let refused = Reply::to(impatient()).await;
    refused.assert_openai_error(503, "cache_full");
    assert_eq!(refused.headers["retry-after"], "1");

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
