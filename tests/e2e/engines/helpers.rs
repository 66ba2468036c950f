//! What the tests of engines share: a proxy in front of fake engines, and checks on its routing.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::harness::{
    ANSWERED_BY, CHAT, FakeEngine, Proxy, Reply, chat, eventually, eventually_always,
};

pub fn chat_with(model: &str) -> Value {
    let mut body = chat("hello");
    body["model"] = model.into();
    body
}

/// The URL of the engine that answered.
pub fn answered_by(reply: &Reply) -> Option<String> {
    Some(reply.headers.get(ANSWERED_BY)?.to_str().unwrap().into())
}

/// Waits until requests for `model` reach exactly these engines, in a pool that takes them in turn.
pub async fn reaches(up: &Proxy, model: &str, engines: &[&FakeEngine]) {
    let expected = BTreeSet::from_iter(engines.iter().map(|engine| Some(engine.url())));
    eventually(&format!("{model} on {expected:?}"), async || {
        let mut seen = BTreeSet::new();
        for _ in 0..12 {
            seen.insert(answered_by(&up.client.post(CHAT, &chat_with(model)).await));
        }
        seen == expected
    })
    .await;
}

pub async fn is_not_found(up: &Proxy, model: &str) {
    eventually_always(&format!("a 404 for {model}"), async || {
        let request = up.client.labelled_json(CHAT, chat_with(model).to_string());
        Reply::to(request.header("x-warmpath-no-queue", "1"))
            .await
            .status
            == 404
    })
    .await;
}

/// A proxy that takes `engines` in turn, with any other `settings`.
pub async fn in_front_of(engines: &[&FakeEngine], mut settings: Value) -> Proxy {
    settings["replicas"] = engines.iter().map(|engine| engine.url()).collect();
    settings["policy"] = "round-robin".into();
    Proxy::start(settings).await
}
