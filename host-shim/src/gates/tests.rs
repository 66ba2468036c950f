//! Sources, against stand-ins on loopback. Numbers are those of llm-d's worked examples.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::routing::{get, post};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use warmpath_core::config::gate::Scrape;
use warmpath_core::config::{Config, PoolConfig};

use super::*;

/// The answers that a stand-in has yet to give.
type Script = Arc<Mutex<std::vec::IntoIter<String>>>;

fn pool(kind: &str, params: &Value, url: &str) -> PoolConfig {
    let params: Value = serde_json::from_str(&params.to_string().replace("URL", url)).unwrap();
    let gate = json!({"gate_type": kind, "gate_params": params});
    let document = json!({"replicas": ["http://r"], "gate": gate, "prometheus": {"url": url, "timeout": "1m"}});
    Config::from_document(&document).unwrap().pools.remove(0)
}

/// The first budget of a gate whose source gives `answers`, all of them, and whether it had a reading.
async fn budget(kind: &str, params: Value, answers: &[String]) -> (f64, bool) {
    let script = Script::new(Mutex::new(Vec::from(answers).into_iter()));
    let answer = async |State(script): State<Script>| script.lock().unwrap().next().unwrap();
    let routes = axum::Router::new()
        .route("/api/v1/query", post(answer))
        .route("/metrics", get(answer));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let pool = pool(
        kind,
        &params,
        &format!("http://{}", listener.local_addr().unwrap()),
    );
    let check = &pool.admission.gates.checks()[0];
    let (report, mut readings) = mpsc::unbounded_channel();
    let (services, servers) = (Services::of(&pool, None), Servers::default());
    let reading = tokio::select! {
        _ = axum::serve(listener, routes.with_state(script.clone())) => None,
        () = services.watch(&check.limit, &servers, |reading| report.send(reading).unwrap()) => None,
        reading = readings.recv() => reading,
    };
    assert_eq!(script.lock().unwrap().len(), 0, "not all were asked for");
    let reading = reading.unwrap().ok();
    (check.meter().unwrap().budget(reading), reading.is_some())
}

fn vector(samples: &[&str]) -> String {
    let series = Vec::from_iter(
        samples
            .iter()
            .map(|sample| json!({"metric": {}, "value": [1.5, sample]})),
    );
    json!({"status": "success", "data": {"resultType": "vector", "result": series}}).to_string()
}

fn error() -> String {
    json!({"status": "error", "error": "it failed"}).to_string()
}

#[tokio::test]
async fn examples_4_to_8_the_cascade_takes_the_first_answer() {
    let params = json!({"pool": "p", "max_concurrency": 64, "baseline": 0.25, "fallback": 0.25});
    for (answers, expected) in [
        (vec![vector(&["1"])], (0.75, true)),
        (vec![vector(&[]), vector(&["0.75"])], (0.5, true)),
        (vec![error(), error(), vector(&["0.25"])], (0.0, true)),
        (vec![vector(&["NaN"])], (0.25, false)),
        (vec![vector(&[]); 3], (0.25, false)),
    ] {
        assert_eq!(
            budget("prometheus-budget", params.clone(), &answers).await,
            expected
        );
    }
    assert_eq!(
        budget("prometheus-saturation", json!({"pool": "p"}), &[error()]).await,
        (1.0, false)
    );
}

#[tokio::test]
async fn example_9_a_query_and_answers_that_are_no_reading() {
    let scalar = json!({"data": {"resultType": "scalar", "result": [1, "0.5"]}}).to_string();
    for (answer, expected) in [
        (vector(&["1.5"]), (1.0, true)),
        (vector(&["-0.5"]), (0.0, true)),
        (vector(&["0.25", "0.75"]), (0.25, true)),
        (vector(&["0.75", "0.25"]), (0.25, true)),
        (scalar, (0.0, false)),
        (vector(&["+Inf"]), (0.0, false)),
        (vector(&["much"]), (0.0, false)),
        (String::new(), (0.0, false)),
        ("<html>".into(), (0.0, false)),
        (
            vector(&["1"]) + &" ".repeat(services::MAX_REPLY_BYTES),
            (0.0, false),
        ),
    ] {
        assert_eq!(
            budget("prometheus-query", json!({"query": "q"}), &[answer]).await,
            expected
        );
    }
    let mean = json!({"query": "q", "reduce": "mean"});
    assert_eq!(
        budget("prometheus-query", mean, &[vector(&["0.25", "0.75"])]).await,
        (0.5, true)
    );
}

#[tokio::test]
async fn examples_10_and_11_a_scrape() {
    let params = json!({
        "url": "URL/metrics", "metric": "load", "max_count_per_pod": 16, "baseline": 0.125,
        "pods_url": "URL/metrics", "pods_metric": "pods",
    });
    for (pods, expected) in [(3, (0.375, true)), (0, (0.0, false))] {
        let pages = ["load 24".into(), format!("pods {pods}\n")];
        assert_eq!(
            budget("endpoint-scrape", params.clone(), &pages).await,
            expected
        );
    }
    let plain = json!({"url": "URL/metrics", "metric": "load", "fallback": 0.5});
    for (page, expected) in [
        ("load 7", (0.0, true)),
        ("load +Inf", (0.0, true)),
        ("load NaN", (0.5, false)),
        ("other 0", (0.5, false)),
    ] {
        assert_eq!(
            budget("endpoint-scrape", plain.clone(), &[page.into()]).await,
            expected
        );
    }
}

#[tokio::test]
async fn a_scraped_budget_is_the_least_of_its_series() {
    let params = json!({"url": "URL/metrics", "metric": "free", "value_type": "budget", "max_count_per_pod": 8, "baseline": 0.25});
    for (page, expected) in [
        ("free{pod=\"a\"} 8\nfree{pod=\"b\"} 4", (0.25, true)),
        ("free 99", (0.75, true)),
        ("free -1", (0.0, true)),
        ("free NaN", (0.0, false)),
        ("<html>", (0.0, false)),
    ] {
        assert_eq!(
            budget("endpoint-scrape", params.clone(), &[page.into()]).await,
            expected
        );
    }
}

#[tokio::test]
async fn readiness_follows_fail_open_only_without_an_answer() {
    for (answer, fail_open, expected) in [
        (vector(&["1"]), false, (1.0, true)),
        (vector(&["0"]), true, (0.0, true)),
        (vector(&[]), false, (0.0, false)),
        (vector(&["NaN"]), false, (0.0, false)),
        (error(), true, (1.0, false)),
    ] {
        let params = json!({"pool": "p", "fail_open": fail_open});
        assert_eq!(
            budget("inference-pool-ready", params, &[answer]).await,
            expected
        );
    }
}

#[test]
fn a_page_may_be_in_any_of_the_formats_dialects() {
    let labels = [
        ("pool".into(), "a\"}".into()),
        ("absent".into(), String::new()),
    ];
    let scrape = Scrape {
        url: String::new(),
        metric: "load".into(),
        labels: labels.into(),
    };
    let page = "\u{feff}load{pool=\"a\\\"}\"} 1 1700000000\r\n\
        load{x=\"\\\\\", pool=\"a\\\"}\",} 2e0 # {trace=\"t\"} 9\n\
        load{pool=\"b\"} 3\nload{} 4\nload_total{pool=\"a\\\"}\"} 5\n# EOF";
    assert_eq!(scrape::samples(page, &scrape).unwrap(), [1.0, 2.0]);
    for malformed in [
        "load{pool=\"a",
        "load{pool} 1",
        "# TYPE load summary\nload 1",
    ] {
        assert!(scrape::samples(malformed, &scrape).is_err(), "{malformed}");
    }
}

#[tokio::test(start_paused = true)]
async fn example_13_an_error_stands_as_long_as_an_answer() {
    let (start, fetches, latest) = (Instant::now(), Cell::new(0), RefCell::new(Ok(0.0)));
    let fetch = || async {
        fetches.set(fetches.get() + 1);
        ensure!(start.elapsed() >= Duration::from_secs(1));
        Ok(0.5)
    };
    let observe = async {
        sleep(Duration::from_millis(4999)).await;
        assert!(latest.borrow().is_err());
        sleep(Duration::from_millis(2)).await;
    };
    tokio::select! {
        _ = poll(Duration::from_secs(5), fetch, |reading| *latest.borrow_mut() = reading) => {}
        () = observe => {}
    }
    assert_eq!((latest.into_inner(), fetches.get()), (Ok(0.5), 2));
}

#[test]
fn example_17_a_budget_in_redis() {
    let budgets = ["", "abc", "-3", "0.25", "7"].map(|text| redis::parse_budget(text.as_bytes()));
    assert_eq!(budgets, [1.0, 1.0, 0.0, 0.25, 1.0]);
    assert!(redis::parse_budget(b"NaN").is_nan());
    let pool = pool("redis", &json!({"address": "r:1"}), "http://unused");
    assert_eq!(
        pool.admission.gates.checks()[0]
            .meter()
            .unwrap()
            .budget(None),
        0.0
    );
}

#[tokio::test]
async fn example_19_the_binary_gate() {
    for (answer, expected) in [
        (vector(&["0"]), (1.0, true)),
        (vector(&["0", "0.01"]), (0.0, true)),
        (vector(&["NaN"]), (0.0, true)),
        (error(), (1.0, false)),
    ] {
        assert_eq!(
            budget("prometheus-binary", json!({"model_name": "m"}), &[answer]).await,
            expected
        );
    }
}
