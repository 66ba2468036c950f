//! `warmpath check`, which reads files and contacts nothing.

mod kinds;
mod shipped;

use crate::harness::{SHIPPED_YAML, Scratch, check, edited};

/// The shipped YAML with its first `old` replaced.
fn mutated(old: &str, new: &str) -> String {
    edited(SHIPPED_YAML, old, new)
}

#[tokio::test]
async fn a_document_loads_the_same_however_it_was_saved() {
    let yaml = "replicas:\n  - http://gpu-1:8000\n  - url: https://gpu-2\npolicy: round-robin\n";
    let json = "{\n\t\"replicas\": [\"http:\\/\\/gpu-1:8000\", {\"url\": \"https://gpu-2\"}],\n\t\"policy\": \"round-robin\"\n}";
    for (text, kind, policy) in [
        (yaml, "a configuration", "round-robin"),
        (json, "a configuration", "round-robin"),
        (SHIPPED_YAML, "an Envoy configuration", "eta"),
    ] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
        let saved: [Vec<u8>; 4] = [
            text.into(),
            windows.clone().into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ];
        for content in saved {
            let outcome = check(content).await;
            assert_eq!((outcome.code, &*outcome.stderr), (Some(0), ""));
            assert_eq!(
                outcome.stdout,
                format!("file: {kind}\nvalid: 2 replicas, policy {policy}\n")
            );
        }
    }
}

#[tokio::test]
async fn what_cannot_work_exits_2_with_its_cause() {
    let cases = [
        (String::new(), "replicas: none given"),
        (
            "replicas: [{ur: x}]".into(),
            "replicas[0].ur: unknown key `ur`; did you mean `url`",
        ),
        (
            "static_resources: {}".into(),
            "no static listener has a wasm filter",
        ),
        (
            mutated("  replicas:\n", "  replica:\n"),
            "did you mean `replicas`",
        ),
        (
            mutated("iteration: true", "iteration: false"),
            "requests would hang",
        ),
        (
            mutated("- name: \"warmpath-shim\"", "- name: other"),
            "cannot reach the shim",
        ),
    ];
    for (content, cause) in cases {
        check(content).await.assert_stops_with(&["file", cause]);
    }
    check(b"\xff\x00\xfe")
        .await
        .assert_stops_with(&["save it as UTF-8"]);
    let absent = Scratch::new().run(&["check", "absent"]).await;
    absent.assert_stops_with(&["cannot read absent"]);
}

#[tokio::test]
async fn each_setting_that_hurts_llm_traffic_draws_its_warning() {
    #[rustfmt::skip]
    let cases = [
        ("FAIL_RELOAD", "FAIL_CLOSED", "set failure_policy"),
        ("- remove: x-gateway-destination-endpoint", "", "clients choose a replica"),
        ("timeout: 0s\n", "\n", "answers are cut off after 15 s"),
        ("timeout: 0s\n", "timeout: 599s\n", "answers are cut off after 599 s"),
        (" idle_timeout: 1800s", " idle_timeout: 300s", "unstreamed answers are cut off after 300 s; set idle_timeout"),
        ("idle_timeout: 482s", "idle_timeout: 62s", "waiting requests are cut off after 62 s"),
        ("name: warmpath-waiting", "name: other", "end its name with -waiting"),
        (" idle_timeout: 1800s", " idle_timeout: 0s", "nothing ends a stuck request"),
        ("request_body_buffer_limit: 35651584", "", "refuses bodies over 131072 bytes"),
        ("retry_on: connect-failure", "retry_on: connect-failure,5xx", "5xx replays work"),
        ("retry_on: connect-failure,retriable-status-codes", "", "set retry_policy"),
        ("[429]", "[429, 503]", "a retry on 503 replays work"),
        ("header_name: x-warmpath-retry", "header_name: other", "is not sent to another"),
        ("use_remote_address: true", "", "are one tenant"),
        ("disabled: true", "disabled: false", "its first attempt's status"),
        ("num_retries: 1", "num_retries: 3", "set num_retries: 1"),
        ("warmpath-reentry\n                          match: {", "other-waiting\n                          match: {", "no listener on 127.0.0.1:9191"),
        ("port_value: 9191", "port_value: 9192", "belongs on 127.0.0.1:9191"),
        ("{header: x-gateway-destination-endpoint}", "{header: other}", "ignores the filter's choice"),
        ("cluster_name: \"warmpath-shim\"\n                  retry", "cluster_name: other\n                  retry", "must come from the shim"),
        ("initial_fetch_timeout: 1s", "", "starts slowly"),
        ("max_connections: 100000, ", "", "only 1024 for max_connections"),
        ("max_pending_requests: 100000, ", "", "only 1024 for max_pending_requests"),
        ("max_requests: 100000, ", "max_requests: 10, ", "only 10 for max_requests"),
        (", max_retries: 100000", "", "only 3 for max_retries"),
        ("accept_http_10: true", "", "which nginx sends, gets 426"),
        ("default_host_for_http_10: warmpath", "", "without a Host header"),
        ("ignore_http_11_upgrade:", "#", "an upgrade to TLS gets 403"),
        ("max_request_headers_kb: 128", "", "headers over 60 KiB get 431"),
        ("max_request_headers_kb: 256", "", "listener warmpath-reentry: headers over 60 KiB"),
        ("{max_headers_count: 1000}", "{}", "more than 100 headers get 431"),
        ("count: 1000}", "count: 1000, headers_with_underscores_action: REJECT_REQUEST}", "session_id header gets 400"),
        ("bytes_to_release: 67108864, ", "", "keeps the memory of its largest burst"),
        ("- name: warmpath-relay\n      type", "- name: other\n      type", "a stream is lost when its replica dies"),
        ("{idle_timeout: 4s}", "{}", "set idle_timeout: 4s"),
    ];
    let without_tls = mutated("transport_socket_matches:", "metadata:")
        .replace("http://127.0.0.1:8000", "https://127.0.0.1:8000");
    let own_filter = "http_filters: [{name: warmpath, typed_config: {config: {vm_config: {}, \
        failure_policy: FAIL_RELOAD, allow_on_headers_stop_iteration: true, \
        configuration: {value: 'replicas: [http://gpu-1]'}}}}]";
    let whole_files = [
        (
            SHIPPED_YAML
                .replace("domains: [\"*\"]", "domains: [a]")
                .replace("[warmpath.retry]", "[b]"),
            "add warmpath.retry",
        ),
        (without_tls, "https replicas need the"),
        (
            mutated("http://127.0.0.1:8000", "https://[::1]"),
            "at ::1 need their own entry",
        ),
        (
            mutated("http_filters: *filters", own_filter),
            "differs from the first",
        ),
    ];
    let cases = cases.map(|(old, new, warning)| (mutated(old, new), warning));
    for (content, warning) in cases.into_iter().chain(whole_files) {
        check(content).await.assert_warns_of(warning);
    }
}

#[tokio::test]
async fn a_relay_that_lacks_a_part_is_an_error() {
    for (old, cause) in [
        (
            "cluster: warmpath-relay, timeout",
            "put the route warmpath-relayed",
        ),
        (
            "name: warmpath-relay-leg",
            "needs a route named warmpath-relay-leg",
        ),
        ("v3.InternalListener", "bootstrap_extensions"),
    ] {
        let new = old.replace("relay", "other").replace("Internal", "Other");
        check(mutated(old, &new)).await.assert_stops_with(&[cause]);
    }
}
