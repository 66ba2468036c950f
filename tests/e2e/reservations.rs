//! Choosing, reserving and broadcasting on the admin address.

use http::{Method, StatusCode};
use serde_json::{Value, json};

use crate::harness::{
    CHAT, FakeFleet, Pending, Port, Proxy, Reply, chat, eventually, quick_fleet, text,
};

const RESERVATION: &str = "x-warmpath-reservation";
const RESERVE: &str = "/v1/reservations";

#[tokio::test]
async fn a_reservation_holds_its_slot_and_is_spent_once() {
    let mut engines = FakeFleet::start(1);
    let replica = json!({"url": engines.urls()[0], "id": "a", "node": "n", "zone": "z", "metadata": {"gpu": "H100"}});
    let document = json!({"replicas": [replica], "max_ongoing_requests": 1});
    let up = Proxy::with_workers(document, 4).await;
    let Proxy { client, admin, .. } = &up;
    let reserve = async |query: &str| {
        admin
            .client
            .post(&format!("{RESERVE}{query}"), &chat("hello"))
            .await
            .json()
    };
    let spend = |reservation: &Value| {
        client
            .named("reserved")
            .header(RESERVATION, reservation["token"].as_str().unwrap())
    };

    let reservation = reserve("").await;
    let mut described = replica.clone();
    described["address"] = json!(engines[0].address);
    described["rank"] = json!(null);
    assert_eq!(reservation["replica"], described);
    admin
        .metric_becomes("warmpath_reserved_slots_active", 1)
        .await;
    let line = admin.enqueue([client.named("waiter")]).await;

    let racers = [(); 8].map(|()| Pending::send(spend(&reservation)));
    let call = engines.next_call().await;
    assert_eq!(call.name(), "reserved");
    admin
        .metric_becomes(
            r#"warmpath_refusals_total{reason="invalid_reservation"}"#,
            7,
        )
        .await;
    engines.assert_no_call();
    call.answer("done");
    let mut statuses =
        futures::future::join_all(racers.map(async |racer| racer.reply().await.status)).await;
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 410, 410, 410, 410, 410, 410, 410]);
    engines.answer_all(line).await;

    // The second reservation waits until the first has expired.
    let (expired, released) = (reserve("?ttl=200ms").await, reserve("?ttl=10m").await);
    let gave_up = admin
        .enqueue([admin.client.labelled_json(RESERVE, "")])
        .await;
    drop(gave_up);
    admin.waiting_becomes(0).await;
    let path = format!("{RESERVE}/{}", released["token"].as_str().unwrap());
    for status in [204, 410] {
        assert_eq!(
            Reply::to(admin.client.request(Method::DELETE, &path))
                .await
                .status,
            status
        );
    }
    for reservation in [&expired, &released, &json!({"token": "nonsense"})] {
        Reply::to(spend(reservation))
            .await
            .assert_openai_error(410, "invalid_reservation");
    }
    admin.idle().await;
    for (query, code) in [
        ("?ttl=1h", "invalid_request"),
        ("?tll=1s", "invalid_request"),
        ("?pool=other", "no_pool"),
    ] {
        assert_eq!(reserve(query).await["error"]["code"], code);
    }
}

#[tokio::test]
async fn a_pick_follows_the_prefix_and_a_broadcast_flush_is_noticed() {
    let fleet = quick_fleet(3).await;
    let Proxy { client, admin, .. } = &Proxy::start(json!({"replicas": fleet.urls()})).await;
    for seed in 0..3 {
        let home = client.ask(&text(seed, 500)).await;
        let picked = admin
            .client
            .post(&format!("/v1/pick?path={CHAT}"), &chat(&text(seed, 600)))
            .await;
        assert_eq!(picked.json()["replica"]["url"], fleet[home].url());
    }
    let mut unknown = chat("hello");
    unknown["model"] = "other".into();
    admin
        .client
        .post("/v1/pick", &unknown)
        .await
        .assert_openai_error(404, "model_not_found");
    admin.idle().await;

    eventually("indexed tokens", async || {
        admin.metric("warmpath_replica_indexed_tokens").await > 0
    })
    .await;
    let flushed = admin
        .client
        .post("/v1/pools/default/broadcast/reset_prefix_cache", &json!({}))
        .await;
    assert_eq!(flushed.status, 200);
    admin
        .metric_becomes("warmpath_replica_indexed_tokens", 0)
        .await;
}

#[tokio::test]
async fn a_broadcast_ignores_the_limits_counts_as_load_and_reports_each_replica() {
    let mut engines = FakeFleet::start(2);
    let dead = Port::reserve();
    let replicas = [engines.urls(), vec![dead.url()]].concat();
    let Proxy { client, admin, .. } =
        &Proxy::start(json!({"replicas": replicas, "max_ongoing_requests": 1})).await;
    let _running = [
        engines.run(client.named("a")).await,
        engines.run(client.named("b")).await,
    ];

    let path = "/v1/load_lora_adapter?name=a%2Fb";
    let broadcast = Pending::send(
        admin
            .client
            .labelled_json(&format!("/v1/pools/default/broadcast{path}"), "{}"),
    );
    let calls = [engines.next_call().await, engines.next_call().await];
    admin.column_becomes("load/requests", [2, 2, 0]).await;
    for mut call in calls {
        assert_eq!(
            (call.body().await, call.request.uri().to_string()),
            ("{}".into(), path.into())
        );
        let answer = [
            (StatusCode::OK, r#"{"loaded": true}"#),
            (StatusCode::NOT_FOUND, "no such path"),
        ][call.replica];
        call.answer(answer);
    }
    let reply = broadcast.reply().await;
    let results = reply.json()["results"].take();
    assert_eq!(
        (reply.status, &results[0]["body"]["loaded"]),
        (207, &json!(true))
    );
    assert_eq!(
        (&results[1]["status"], &results[1]["body"]),
        (&json!(404), &json!("no such path"))
    );
    assert!(results[2]["error"].as_str().unwrap().contains("refused"));
    admin.column_becomes("load/requests", [1, 1, 0]).await;
}
