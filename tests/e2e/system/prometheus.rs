//! Gates on a real Prometheus that scrapes the simulated fleet.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::routing::{get, post};
use http::HeaderMap;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use warmpath_fleet::Fleet;

use super::Service;
use crate::harness::{
    ANY_PORT, Client, Proxy, Reply, Scratch, eventually, gate, quick_fleet, slow_fleet,
};

/// This name would end a query's selector if it were not quoted.
const POOL: &str = "a\"} or vector(1) #\\\né";
/// The password `test`, as bcrypt has it.
const HASH: &str = "$2b$12$hNf2lSsxfm0.i4a.1kVpSOVyBCfIB51VRjgBUyv6kdnyTlgWj81Ay";

async fn serve(routes: axum::Router) -> String {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async { axum::serve(listener, routes).await });
    address
}

/// Scrapes `fleet`, and a stand-in for the endpoint picker that counts one pod.
async fn start(fleet: &Fleet, web: Value) -> Service {
    let picker =
        serve(axum::Router::new().route("/metrics", get("inference_pool_ready_pods 1\n"))).await;
    let engines = Vec::from_iter(fleet.iter().map(|replica| replica.addr().to_string()));
    let targets = json!([
        {"targets": engines, "labels": {"inference_pool": POOL}},
        {"targets": [picker], "labels": {"name": POOL}},
    ]);
    scrape(targets, web).await
}

async fn scrape(targets: Value, web: Value) -> Service {
    let config = json!({"scrape_configs": [{"job_name": "fleet", "scrape_interval": "500ms", "static_configs": targets}]});
    let prometheus = Service::prepare();
    prometheus.scratch.write("config.json", config.to_string());
    prometheus.scratch.write("web.json", web.to_string());
    let arguments = format!(
        "--config.file config.json --web.config.file web.json --storage.tsdb.path data --web.listen-address {}",
        prometheus.address
    );
    prometheus.run("prometheus", &arguments).await
}

async fn proxy(fleet: &Fleet, prometheus: &Service, max_concurrency: u32) -> Proxy {
    let budget = gate(
        "prometheus-budget",
        json!({"pool": POOL, "max_concurrency": max_concurrency, "baseline": 0.25}),
    );
    let document =
        json!({"replicas": fleet.urls(), "gate": gate("wait-on-refuse", json!({"gate": budget}))});
    let url = format!("http://{}", prometheus.address);
    let flags = [
        "--workers",
        "2",
        "--prometheus-url",
        &url,
        "--prometheus-cache-ttl",
        "100ms",
    ];
    Proxy::up_with(document, |command| command.args(flags)).await
}

#[tokio::test]
async fn a_gate_closes_and_reopens_with_the_load() {
    let fleet = slow_fleet(1).await;
    let prometheus = start(&fleet, json!({})).await;
    let up = proxy(&fleet, &prometheus, 4).await;
    up.admin.gate_shows("budget", 0.75).await;
    up.client.ask("open").await;

    let direct = Client::new(fleet[0].addr());
    let mut streams = Vec::new();
    for _ in 0..3 {
        streams.push(direct.hold("load").await);
    }
    up.admin.gate_shows("value", 0.25).await;
    let line = up
        .admin
        .enqueue([(); 3].map(|()| up.client.named("held")))
        .await;
    up.admin.gate_shows("decisions/gate_closed", 3).await;
    streams.pop();
    for request in line {
        assert_eq!(request.reply().await.status, 200);
    }
    streams.clear();
    up.admin.idle().await;
}

#[tokio::test]
async fn the_pickers_metrics_are_read_under_their_present_names_and_their_older_ones() {
    let present = |pool| {
        format!(
            "llm_d_epp_flow_control_pool_saturation{{inference_pool=\"{pool}\",stage=\"effective\"}} 0.875\n\
             llm_d_epp_flow_control_queue_size{{inference_pool=\"{pool}\",priority=\"0\"}} 25\n\
             llm_d_epp_ready_endpoints{{name=\"{pool}\"}} 2\n\
             llm_d_epp_average_queue_size{{name=\"{pool}\"}} 3\n"
        )
    };
    let older = |pool| {
        format!(
            "inference_extension_flow_control_pool_saturation{{inference_pool=\"{pool}\"}} 0.875\n\
             inference_extension_flow_control_queue_size{{inference_pool=\"{pool}\"}} 25\n\
             inference_pool_ready_pods{{name=\"{pool}\"}} 2\n\
             inference_pool_average_queue_size{{name=\"{pool}\"}} 3\n"
        )
    };
    let no_flow_control = "llm_d_epp_per_endpoint_queue_size{name=\"stock\"} 50\n";
    let page = present("new") + &older("old") + &present("both") + &older("both") + no_flow_control;
    let mut pickers = Vec::new();
    for _ in 0..2 {
        pickers.push(serve(axum::Router::new().route("/metrics", get(page.clone()))).await);
    }
    let prometheus = scrape(json!([{"targets": pickers}]), json!({})).await;

    let (mut gates, mut expected) = (Vec::new(), Vec::new());
    for pool in ["new", "old", "both"] {
        gates.push(gate("prometheus-saturation", json!({"pool": pool})));
        gates.push(gate("prometheus-budget", json!({"pool": pool})));
        gates.push(gate("prometheus-binary", json!({"model_name": pool})));
        expected.extend([Some(0.125), Some(0.75), Some(0.0)]);
    }
    gates.push(gate("prometheus-budget", json!({"pool": "stock"})));
    gates.push(gate("prometheus-saturation", json!({"pool": "stock"})));
    expected.extend([Some(0.5), None]);
    let fleet = quick_fleet(1).await;
    let up = Proxy::start(json!({
        "replicas": fleet.urls(),
        "prometheus": {"url": format!("http://{}", prometheus.address), "cache_ttl": "200ms"},
        "gate": gate("composite", json!({"gates": gates})),
    }))
    .await;
    up.admin
        .state_shows(
            "each gate's reading, or the metric that it lacks",
            |state| {
                let gates = state["pools"][0]["gates"].as_array().unwrap();
                let values = Vec::from_iter(gates.iter().map(|gate| gate["value"].as_f64()));
                let problem = gates[10]["problem"].to_string();
                values == expected && problem.contains("no samples for 1 - (llm_d_epp_flow_control")
            },
        )
        .await;
    Reply::to(up.client.named("hi"))
        .await
        .assert_openai_error(429, "gate_closed");
}

#[tokio::test]
async fn a_pool_is_ready_only_by_the_endpoints_of_one_namespace() {
    let page = "llm_d_epp_ready_endpoints{name=\"new\"} 2\n\
                inference_pool_ready_pods{name=\"old\",namespace=\"a\"} 1\n\
                llm_d_epp_ready_endpoints{name=\"twice\",namespace=\"a\"} 0\n\
                llm_d_epp_ready_endpoints{name=\"twice\",namespace=\"b\"} 5\n";
    let picker = serve(axum::Router::new().route("/metrics", get(page))).await;
    let prometheus = scrape(json!([{"targets": [picker]}]), json!({})).await;
    let (params, expected): (Vec<_>, Vec<_>) = [
        (json!({"pool": "new", "min_ready_endpoints": 2}), Some(1.0)),
        (json!({"pool": "new", "min_ready_endpoints": 3}), Some(0.0)),
        (json!({"pool": "old"}), Some(1.0)),
        (json!({"pool": "twice", "namespace": "a"}), Some(0.0)),
        (json!({"pool": "twice"}), None),
        (json!({"pool": POOL}), None),
    ]
    .into_iter()
    .unzip();
    let gates = Vec::from_iter(
        params
            .into_iter()
            .map(|params| gate("inference-pool-ready", params)),
    );
    let fleet = quick_fleet(1).await;
    let up = Proxy::start(json!({
        "replicas": fleet.urls(),
        "prometheus": {"url": format!("http://{}", prometheus.address), "cache_ttl": "200ms"},
        "gate": gate("composite", json!({"gates": gates})),
    }))
    .await;
    let has_readings = |state: &Value| {
        let gates = state["pools"][0]["gates"].as_array().unwrap();
        Vec::from_iter(gates.iter().map(|gate| gate["value"].as_f64())) == expected
    };
    up.admin
        .state_shows("each gate's reading", has_readings)
        .await;
}

#[tokio::test]
async fn traffic_outlives_a_prometheus_that_dies_or_hangs() {
    let fleet = quick_fleet(1).await;
    let mut prometheus = start(&fleet, json!({})).await;
    let up = proxy(&fleet, &prometheus, 100).await;
    let source_becomes = async |is_available: bool| {
        up.admin
            .metric_becomes("warmpath_gate_metric_source_available", is_available.into())
            .await;
        up.admin
            .waiting_becomes(if is_available { 0 } else { 8 })
            .await;
    };
    let events = async {
        source_becomes(true).await;
        prometheus.kill();
        source_becomes(false).await;
        prometheus.restart().await;
        source_becomes(true).await;
        prometheus.signal(Signal::STOP);
        source_becomes(false).await;
        prometheus.signal(Signal::CONT);
        source_becomes(true).await;
    };
    let (whole, broken) = up.client.under_load(events).await;
    assert!(whole >= 16 && broken == 0, "{whole} whole, {broken} broken");
    up.admin.idle().await;
}

#[tokio::test]
async fn a_server_may_ask_for_tls_and_a_password() {
    let fleet = quick_fleet(1).await;
    let web = json!({"tls_server_config": {"cert_file": "cert.pem", "key_file": "key.pem"}, "basic_auth_users": {"shim": HASH}});
    let prometheus = start(&fleet, web).await;
    let password = prometheus.scratch.write("password", "wrong");
    let up = Proxy::start(json!({
        "replicas": fleet.urls(),
        "ca_file": prometheus.scratch.path("ca.pem"),
        "prometheus": {
            "url": format!("https://{}", prometheus.address), "cache_ttl": "100ms", "timeout": "20s",
            "username": "shim", "password": {"file": password},
        },
        "gate": gate("prometheus-query", json!({"query": "vector(0.5)"})),
    }))
    .await;
    up.admin
        .state_shows("a 401", |state| {
            state["pools"][0]["gates"][0]["problem"]
                .to_string()
                .contains("401")
        })
        .await;
    Reply::to(up.client.named("hi"))
        .await
        .assert_openai_error(429, "gate_closed");
    prometheus.scratch.write("password", "test");
    up.admin.gate_shows("budget", 0.5).await;
}

/// Both Google's token service and its Prometheus are stand-ins. With a key in
/// `GOOGLE_APPLICATION_CREDENTIALS`, no other source of credentials is tried.
#[tokio::test]
async fn a_managed_prometheus_gets_a_token_that_is_renewed() {
    let issued = Arc::new(AtomicUsize::new(0));
    let counter = issued.clone();
    let token = async move |form: String| {
        assert!(
            form.contains("grant-type%3Ajwt-bearer&assertion="),
            "{form}"
        );
        let number = counter.fetch_add(1, Ordering::Relaxed);
        // The first has as good as expired.
        let lifetime = if number == 0 { 1 } else { 3600 };
        axum::Json(json!({"access_token": format!("token-{number}"), "expires_in": lifetime}))
    };
    let queries = Arc::new(AtomicUsize::new(0));
    let counter = queries.clone();
    let query = async move |headers: HeaderMap| {
        counter.fetch_add(1, Ordering::Relaxed);
        let queue = if headers["authorization"] == "Bearer token-1" {
            "0"
        } else {
            "5"
        };
        axum::Json(json!({"data": {"resultType": "vector", "result": [{"value": [0, queue]}]}}))
    };
    let google = serve(
        axum::Router::new()
            .route("/token", post(token))
            .route("/api/v1/query", post(query)),
    )
    .await;

    let key = Command::new("openssl")
        .args(["genpkey", "-algorithm", "RSA"])
        .output()
        .unwrap()
        .stdout;
    let account = json!({
        "type": "service_account", "project_id": "p", "client_email": "shim@p.invalid",
        "private_key": String::from_utf8(key).unwrap(), "token_uri": format!("http://{google}/token"),
    });
    let (scratch, fleet) = (Scratch::new(), quick_fleet(1).await);
    let account = scratch.write("account.json", account.to_string());
    let document = json!({
        "replicas": fleet.urls(),
        "prometheus": {"gcp_project": "p", "url": format!("http://{google}"), "timeout": "20s"},
        "gate": gate("prometheus-binary", json!({"model_name": "sim", "fallback": 0})),
    });
    let up = Proxy::start_with(
        document,
        2,
        &[("GOOGLE_APPLICATION_CREDENTIALS", &*account)],
    )
    .await;
    up.admin.gate_shows("budget", 1.0).await;
    eventually("more queries", async || queries.load(Ordering::Relaxed) > 5).await;
    assert_eq!(issued.load(Ordering::Relaxed), 2);
}
