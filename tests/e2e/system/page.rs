//! The live page in a real browser.

use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::browser::{Browser, ENTER, TAB};
use crate::harness::{
    BatchClient, CHAT, FakeEngine, FakeFleet, Proxy, Reply, Scratch, chat, eventually, gate,
    quick_fleet, tenant, text,
};

const HOSTILE: &str = "<img src=x onerror=alert(1)>";
const NAMES: &str = "#replicas tbody td:first-child";

#[tokio::test]
async fn the_page_follows_the_fleet_and_shows_each_decisions_estimates() {
    let fleet = quick_fleet(3).await;
    let urls = fleet.urls();
    let up = Proxy::start(json!({
        "replicas": [{"url": urls[0], "id": "gpu-0"}, {"url": urls[1], "id": HOSTILE}],
        "aliases": {HOSTILE: {"targets": [{"model": "sim", "weight": 3}, "new"], "fallbacks": ["old"]}},
        "gate": gate("local-max-concurrency", json!({"limit": 4})),
        "pools": [{"name": "other", "replicas": [{"url": urls[2], "id": "gpu-2"}], "routes": ["/v1/embeddings"]}],
    }))
    .await;
    let browser = Browser::open(&up).await;
    browser.shows("#health", &["Degraded"]).await;
    browser.says("#alarms li", &[HOSTILE, "target new"]).await;
    browser.shows(NAMES, &["gpu-0", HOSTILE]).await;
    browser
        .shows("#aliases td:first-child", &[HOSTILE; 3])
        .await;
    browser
        .shows("#aliases td:nth-child(3)", &["75%", "25%", "fallback"])
        .await;
    browser.shows("#queues td:nth-child(2)", &["0"]).await;
    browser.shows("#gates td:nth-child(3)", &["100%"]).await;

    let home = ["gpu-0", HOSTILE][up.client.ask(&text(1, 2000)).await];
    up.client.post(CHAT, &chat(&text(1, 2100))).await.replica();
    browser
        .shows("#decisions .badge", &["prefix", "balance"])
        .await;
    browser
        .shows("#candidates tr.chosen td:first-child", &[home])
        .await;
    let cached = browser
        .read("#candidates td:nth-child(2)", "innerText")
        .await;
    assert!(cached[0] != "0" && cached[1] == "0", "{cached:?}");
    browser.click("#decisions tbody tr:last-child button").await;
    browser
        .shows("#candidates td:nth-child(2)", &["0", "0"])
        .await;
    browser.click("#follow-decision").await;

    eventually("a figure and a line for each series", async || {
        drop(up.client.hold(&text(1, 2000)).await);
        up.client.ask(&text(1, 2000)).await;
        let lines = browser.read(".plot path:not(.grid)", "outerHTML").await;
        let figures = browser.read(".legend b", "innerText").await;
        figures.len() == 10
            && !figures.contains(&json!("–"))
            && lines.iter().all(|line| line.to_string().contains('L'))
    })
    .await;
    fleet[0].stop().await;
    browser
        .shows("#replicas .badge", &["dead", "serving"])
        .await;
    assert_eq!(browser.read("img", "src").await, [Value::Null; 0]);
    assert!(
        !browser.read("body", "innerText").await[0]
            .to_string()
            .contains(&text(1, 2)[1..])
    );

    // The menu, the address and the page agree, and each pool shows the other's trouble.
    browser
        .run("document.querySelector('#pool').focus()", json!([]))
        .await;
    browser.press("o").await;
    browser.shows(NAMES, &["gpu-2"]).await;
    browser
        .says("#alarms li", &["Pool default", "1 of 2 serving"])
        .await;
    browser.call("/back", json!({})).await;
    browser.shows(NAMES, &["gpu-0", HOSTILE]).await;
    assert_eq!(browser.read("#pool", "value").await, ["default"]);
    assert_eq!(
        browser.call("/se/log", json!({"type": "browser"})).await,
        json!([])
    );
    drop(up);
    browser
        .shows("#health", &["The shim does not answer"])
        .await;
    browser.says("#age", &["These figures are", "s old"]).await;
}

#[tokio::test]
async fn an_outage_and_a_wrong_name_show_with_their_causes() {
    let engine = FakeEngine::serving("vllm", &["sim"]);
    engine.on_request(|call| call.answer(StatusCode::UNAUTHORIZED));
    let up = Proxy::start(json!({"replicas": [engine.url()]})).await;
    let browser = Browser::open(&up).await;
    up.client.post(CHAT, &json!({"model": "smi"})).await;
    browser
        .says("#errors tr", &["model_not_found", "refused"])
        .await;
    browser.says("#requests tr", &["smi", "refused 404"]).await;
    for _ in 0..3 {
        up.client.post(CHAT, &chat("hello")).await;
    }
    browser.shows("#health", &["Outage"]).await;
    browser.says("#alarms li", &["0 of 1 serving", "401"]).await;
    browser
        .says("#replicas tr", &["failing", "401", "size unknown"])
        .await;
    browser.says("#errors tr", &["status_401", "\t3\t"]).await;
    browser.assert_accessible().await;

    let targets = json!({"replicas": [engine.url()], "is_available": false});
    up.admin.put("/v1/pools/default/targets", &targets).await;
    browser.says("#alarms li", &["is_available: false"]).await;
}

#[tokio::test]
async fn the_token_opens_who_waits_for_what_on_a_phone_and_with_only_a_keyboard() {
    let mut fleet = FakeFleet::start(1);
    let tenants = json!({"team": tenant("t", json!({})), "small": tenant("s", json!({"requests_per_day": 1}))});
    let document = fleet.one_at_a_time(json!({"max_queued_requests": 1, "tenants": tenants}));
    let up = Proxy::start_with(document, 2, &[("WARMPATH_ADMIN_TOKEN", "secret")]).await;
    let request = |id: &str, key: &str| {
        up.client
            .named(id)
            .header("x-request-id", id)
            .bearer_auth(key)
    };
    fleet.relay(request("first", "s")).await;
    assert_eq!(Reply::to(request("spent", "s")).await.status, 429);
    let _running = fleet.run(request("running", "t")).await;
    let _line = up.admin.enqueue([request("patient", "t")]).await;
    assert_eq!(Reply::to(request("late", "t")).await.status, 429);

    let browser = Browser::open(&up).await;
    // The operator's own browser needs no token.
    let elsewhere = json!({"headers": {"x-forwarded-for": "192.0.2.1"}});
    browser.devtools("Network.enable", json!({})).await;
    browser
        .devtools("Network.setExtraHTTPHeaders", elsewhere)
        .await;
    browser.says("#login", &["Admin token"]).await;
    let phone = json!({"width": 360, "height": 740, "deviceScaleFactor": 2, "mobile": true});
    browser
        .devtools("Emulation.setDeviceMetricsOverride", phone)
        .await;
    browser.says("#errors tr", &["queue_full"]).await;
    browser.says("#tenants tr", &["small", "spent"]).await;
    let tab_to = async |selector: &str| {
        eventually(&format!("Tab to reach {selector}"), async || {
            browser.press(TAB).await;
            !browser
                .read(&format!("{selector}:focus"), "id")
                .await
                .is_empty()
        })
        .await;
    };
    tab_to("#token").await;
    browser.press(&format!("wrong{ENTER}")).await;
    browser
        .says("#login-reason", &["not this shim's token"])
        .await;
    browser.press(&format!("secret{ENTER}")).await;
    browser
        .says("#waiters tr", &["patient", "team", "(full)"])
        .await;

    tab_to("#waiters td button").await;
    browser.press(ENTER).await;
    browser.says("#story", &["patient"]).await;
    tab_to("#search").await;
    browser.press("spent").await;
    browser
        .says("#story", &["spent", "429", "requests_per_day"])
        .await;
    browser.press(&"\u{e003}".repeat(5)).await;
    tab_to("#requests td button").await;
    browser.press(ENTER).await;
    // The list goes on under the focus.
    Reply::to(up.client.request(Method::POST, CHAT)).await;
    browser.says("#requests tr", &["refused 401"]).await;
    assert_eq!(
        browser.read("#requests .chosen :focus", "tagName").await,
        ["BUTTON"]
    );

    let too_wide = "return [...document.querySelectorAll('html, .scroll')]
        .filter(it => it.scrollWidth > 360 || it.scrollWidth > it.clientWidth).map(it => it.outerHTML)";
    assert_eq!(browser.run(too_wide, json!([])).await, json!([]));
    browser.assert_accessible().await;
}

#[tokio::test]
async fn among_200_replicas_trouble_comes_first_and_a_name_can_be_found_and_copied() {
    let fleet = quick_fleet(200).await;
    let name = |index| format!("vllm-llama-3-70b-instruct-decode-7f9c6d5b8d-{index:05}");
    let urls = fleet.urls().into_iter().enumerate();
    let replicas = Vec::from_iter(urls.map(|(index, url)| json!({"url": url, "id": name(index)})));
    let up = Proxy::start(json!({"replicas": replicas})).await;
    let browser = Browser::open(&up).await;
    browser
        .says("#replicas tfoot", &["All 200", "200 serving"])
        .await;
    let select = "const it = document.querySelectorAll(arguments[0])[137];
        getSelection().selectAllChildren(it); return it.scrollWidth <= it.clientWidth";
    assert_eq!(browser.run(select, json!([NAMES])).await, true);

    fleet[137].stop().await;
    let first = "#replicas tbody tr:first-child";
    browser
        .says(first, &[&name(137), "dead", "Connection refused"])
        .await;
    browser.says("#summary", &["199 of 200 serving"]).await;
    let selected = browser.run("return `${getSelection()}`", json!([])).await;
    assert_eq!(selected, name(137));

    for expected in [0, 199] {
        browser.click("#replicas th button").await;
        browser.says(first, &[&name(expected)]).await;
    }
    browser.click("#filter").await;
    browser.press("-00042").await;
    browser.shows(NAMES, &[&name(42)]).await;
    browser.says("#replicas tfoot", &["1 of 200"]).await;
}

#[tokio::test]
async fn conversations_and_batch_jobs_have_their_sections() {
    let (mut fleet, scratch) = (FakeFleet::start(1), Scratch::new());
    let directory = scratch.path("batches");
    let tenants = json!({"team": tenant(BatchClient::KEY, json!({}))});
    let document = json!({"replicas": fleet.urls(), "cache_tokens": 200_000, "tenants": tenants});
    let up = Proxy::up_with(document, |it| it.args(["--batch-dir", &directory])).await;
    let browser = Browser::open(&up).await;
    browser
        .says("#replicas tr", &["serving", "0% filled"])
        .await;
    let turn = |tokens| {
        let request = up.client.named_with("turn", &chat(&"one ".repeat(tokens)));
        request.bearer_auth(BatchClient::KEY)
    };
    // The second turn shows that conversations return.
    let _turns = (fleet.run(turn(50_000)).await, fleet.run(turn(51_000)).await);
    browser.shows("#conversations td:first-child", &["1"]).await;

    let job = BatchClient(up.client.clone()).submit(3, 0).await;
    let id = job.rsplit('/').next().unwrap();
    browser.says("#batches tr", &[id, "0 of 3"]).await;
}
