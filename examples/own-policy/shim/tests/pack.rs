//! The example's own binary, through a real Envoy.

use std::process::Stdio;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use warmpath_fleet::{Fleet, ReplicaConfig};

#[tokio::test]
async fn replicas_are_filled_one_after_another() {
    let fleet = Fleet::start(3, ReplicaConfig::default()).await.unwrap();
    let config = tempfile::NamedTempFile::new().unwrap();
    let document =
        json!({"replicas": fleet.urls(), "policy": "pack", "policy_params": {"depth": 3}});
    std::fs::write(&config, document.to_string()).unwrap();
    let mut up = Command::new(env!("CARGO_BIN_EXE_own-warmpath"))
        .args([
            "up",
            "--listen",
            "127.0.0.1:0",
            "--admin",
            "127.0.0.1:0",
            "--config",
        ])
        .arg(config.path())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut log = BufReader::new(up.stderr.take().unwrap()).lines();
    let url = loop {
        let line = log.next_line().await.unwrap().expect("it stopped");
        eprintln!("{line}");
        if let Some((_, rest)) = line.split_once("listening on ") {
            break format!("{}/v1/completions", rest.split(';').next().unwrap());
        }
    };

    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let endless = json!({"model": "sim", "prompt": "hello", "stream": true, "max_tokens": 30_000});
    let mut streams = Vec::new();
    for _ in 0..5 {
        streams.push(
            client
                .post(&url)
                .json(&endless)
                .send()
                .await
                .unwrap()
                .error_for_status()
                .unwrap(),
        );
    }
    let served_by = streams
        .iter()
        .map(|stream| stream.headers()["x-simulated-replica"].to_str().unwrap());
    assert_eq!(
        Vec::from_iter(served_by),
        [0, 0, 0, 1, 1].map(|index| format!("replica-{index}"))
    );
}
