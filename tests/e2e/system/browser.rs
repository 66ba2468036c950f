//! Chromium, driven through `chromedriver`.

use std::fs;
use std::path::Path;

use http::Method;
use serde_json::{Value, json};

use super::Service;
use crate::harness::{Client, Proxy, Reply, eventually};

pub const ENTER: &str = "\u{e007}";
pub const TAB: &str = "\u{e004}";

pub struct Browser {
    driver: Service,
    session: String,
}

impl Browser {
    pub async fn open(proxy: &Proxy) -> Self {
        let url = format!("http://{}/", proxy.admin.client.address);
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

    pub async fn call(&self, path: &str, body: Value) -> Value {
        let request = Client::new(self.driver.address)
            .request(Method::POST, &format!("/session{}{path}", self.session));
        let reply = Reply::to(request.json(&body)).await;
        assert_eq!(reply.status, 200, "{reply:?}");
        serde_json::from_slice::<Value>(&reply.body).unwrap()["value"].take()
    }

    pub async fn run(&self, script: &str, arguments: Value) -> Value {
        self.call(
            "/execute/sync",
            json!({"script": script, "args": arguments}),
        )
        .await
    }

    pub async fn devtools(&self, command: &str, parameters: Value) {
        self.call(
            "/goog/cdp/execute",
            json!({"cmd": command, "params": parameters}),
        )
        .await;
    }

    /// A property of each element that matches.
    pub async fn read(&self, selector: &str, property: &str) -> Vec<Value> {
        let script =
            "return [...document.querySelectorAll(arguments[0])].map(it => it[arguments[1]])";
        let found = self.run(script, json!([selector, property])).await;
        found.as_array().unwrap().clone()
    }

    /// Waits until one element that matches has every phrase.
    pub async fn says(&self, selector: &str, phrases: &[&str]) {
        eventually(&format!("{selector} to say {phrases:?}"), async || {
            let has_all =
                |text: &Value| phrases.iter().all(|it| text.as_str().unwrap().contains(it));
            self.read(selector, "innerText").await.iter().any(has_all)
        })
        .await;
    }

    pub async fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|it| json!({"type": it, "value": key})));
        let keyboard = json!({"type": "key", "id": "keys", "actions": Vec::from_iter(strokes)});
        self.call("/actions", json!({"actions": [keyboard]})).await;
    }

    /// By axe-core's rules for WCAG 2.2 AA, in both colour schemes.
    pub async fn assert_accessible(&self) {
        let axe =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("page/node_modules/axe-core/axe.min.js");
        let axe = fs::read_to_string(axe).expect("run `npm ci` in host-shim/page");
        self.run(&axe, json!([])).await;
        let audit = "const { violations, passes } = await axe.run({ runOnly: arguments[0] });
            const faults = violations.flatMap(it => it.nodes.map(node => node.html + node.failureSummary));
            return [faults, passes.some(it => it.id === 'color-contrast')]";
        for scheme in ["dark", "light"] {
            let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
            self.devtools("Emulation.setEmulatedMedia", media).await;
            let rules = json!([["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"]]);
            assert_eq!(self.run(audit, rules).await, json!([[], true]), "{scheme}");
        }
    }

    pub async fn shows(&self, selector: &str, expected: &[&str]) {
        let what = format!("{selector} to show {expected:?}");
        eventually(&what, async || {
            self.read(selector, "innerText").await == expected
        })
        .await;
    }

    /// With the mouse, as the element may be drawn anew at any time.
    pub async fn click(&self, selector: &str) {
        let script =
            "const it = document.querySelector(arguments[0]); it.scrollIntoView({block: 'center'});
            const box = it.getBoundingClientRect(); return [box.x + 9, box.y + 9].map(Math.round)";
        let at = self.run(script, json!([selector])).await;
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
