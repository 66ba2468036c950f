//! The Responses API, whose responses stay on the replica that made them.

use http::Method;
use serde_json::json;

use crate::harness::{FakeFleet, Pending, Proxy};

#[tokio::test]
async fn a_follow_up_a_retrieval_and_a_cancellation_reach_the_holder() {
    let mut engines = FakeFleet::start(3);
    let up = Proxy::start(json!({"replicas": engines.urls(), "policy": "round-robin"})).await;
    let post =
        |path: &str, body: serde_json::Value| up.client.labelled_json(path, body.to_string());
    for (id, is_streamed) in [("resp_whole", false), ("resp_stream", true)] {
        let pending = Pending::send(post(
            "/v1/responses",
            json!({"model": "sim", "input": "hi", "stream": is_streamed}),
        ));
        let call = engines.next_call().await;
        let holder = call.replica;
        if is_streamed {
            let stream = call.stream();
            stream.send("event: response.created\ndata: {\"response\": {\"id\": \"resp_");
            stream.send("stream\"}}\n\n");
        } else {
            call.answer(json!({"id": id, "object": "response"}).to_string());
        }
        assert_eq!(pending.reply().await.status, 200);

        let path = format!("/team/v1/responses/{id}");
        for request in [
            post(
                "/v1/responses",
                json!({"model": "sim", "input": "more", "previous_response_id": id}),
            ),
            up.client
                .request(Method::GET, &format!("{path}?stream=false")),
            up.client
                .request(Method::GET, &format!("{path}/input_items")),
            up.client.request(Method::POST, &format!("{path}/cancel")),
            post(&format!("{path}/cancel"), json!({})),
            up.client.request(Method::DELETE, &path),
        ] {
            assert_eq!(engines.relay(request).await.0, holder);
        }
    }
    engines
        .relay(up.client.request(Method::GET, "/v1/responses/resp_unknown"))
        .await;
    up.admin.idle().await;
}
