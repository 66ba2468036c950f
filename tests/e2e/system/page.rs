//! The live page in Chromium, through `chromedriver`.

use http::Method;
use serde_json::{Value, json};

use super::Service;
use crate::harness::{CHAT, Client, Proxy, Reply, chat, eventually, gate, quick_fleet, text};

const HOSTILE: &str = "<img src=x onerror=alert(1)>";

struct Browser {
    driver: Service,
    session: String,
}

impl Browser {
    async fn open(url: &str) -> Self {
        let driver = Service::prepare();
        let port = format!("--port={}", driver.address.port());
        let mut browser = Self {
            driver: driver.run("chromedriver", &port).await,
            session: String::new(),
        };
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            // With a pipe, the browser ends with its driver.
            "--remote-debugging-pipe",
            "--window-size=1280,1400",
        ];
        flags.extend(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        let wanted = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let session = browser
            .call("", json!({"capabilities": {"alwaysMatch": wanted}}))
            .await;
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser.call("/url", json!({"url": url})).await;
        browser
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        let request = Client::new(self.driver.address)
            .request(Method::POST, &format!("/session{}{path}", self.session));
        let reply = Reply::to(request.json(&body)).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        serde_json::from_slice::<Value>(&reply.body).unwrap()["value"].take()
    }

    /// A property of each element that matches.
    async fn read(&self, selector: &str, property: &str) -> Vec<Value> {
        let script =
            "return [...document.querySelectorAll(arguments[0])].map(it => it[arguments[1]])";
        let found = self
            .call(
                "/execute/sync",
                json!({"script": script, "args": [selector, property]}),
            )
            .await;
        found.as_array().unwrap().clone()
    }

    async fn shows(&self, selector: &str, expected: &[&str]) {
        let what = format!("{selector} to show {expected:?}");
        eventually(&what, async || {
            self.read(selector, "innerText").await == expected
        })
        .await;
    }

    /// With the mouse, as the element may be drawn anew at any time.
    async fn click(&self, selector: &str) {
        let script =
            "const it = document.querySelector(arguments[0]); it.scrollIntoView({block: 'center'});
            const box = it.getBoundingClientRect(); return [box.x + 9, box.y + 9].map(Math.round)";
        let at = self
            .call(
                "/execute/sync",
                json!({"script": script, "args": [selector]}),
            )
            .await;
        let steps = json!([
            {"type": "pointerMove", "x": at[0], "y": at[1]},
            {"type": "pointerDown", "button": 0},
            {"type": "pointerUp", "button": 0},
        ]);
        self.call(
            "/actions",
            json!({"actions": [{"type": "pointer", "id": "mouse", "actions": steps}]}),
        )
        .await;
    }
}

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
    let browser = Browser::open(&format!("http://{}/", up.admin.client.address)).await;
    browser.shows("#readiness", &["Ready"]).await;
    browser
        .shows("#replicas td:first-child", &["gpu-0", HOSTILE])
        .await;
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
    browser.click("#decisions tbody tr:last-child").await;
    browser
        .shows("#candidates td:nth-child(2)", &["0", "0"])
        .await;
    browser.click("#follow").await;

    eventually("a figure and a line for each series", async || {
        drop(up.client.hold(&text(1, 2000)).await);
        let lines = browser.read(".plot path:not(.grid)", "outerHTML").await;
        let figures = browser.read(".legend b", "innerText").await;
        figures.len() == 6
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

    browser
        .call(
            "/url",
            json!({"url": format!("http://{}/#other", up.admin.client.address)}),
        )
        .await;
    browser.shows("#replicas td:first-child", &["gpu-2"]).await;
    assert_eq!(
        browser.call("/se/log", json!({"type": "browser"})).await,
        json!([])
    );
    drop(up);
    browser
        .shows("#readiness", &["The shim does not answer"])
        .await;
}
