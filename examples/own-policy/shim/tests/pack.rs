//! The example's own binary, through a real Envoy.

use std::process::Stdio;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use warmpath_fleet::{Fleet, ReplicaConfig};

const GUIDE: &str = include_str!("../../../../docs/how-to/own-policy.md");

/// The guide's code blocks in `language`.
fn guide_blocks(language: &str) -> impl Iterator<Item = &'static str> {
    let blocks = GUIDE.split("```").skip(1).step_by(2);
    blocks.filter_map(move |block| Some(block.strip_prefix(language)?.split_once('\n')?.1))
}

#[test]
fn the_guide_shows_the_examples_code() {
    let code = |text: &str| {
        let lines = text.lines().map(str::trim);
        String::from_iter(lines.filter(|line| !line.starts_with("//")))
    };
    let source =
        code(include_str!("../../module/src/lib.rs")) + &code(include_str!("../src/main.rs"));
    assert_ne!(guide_blocks("rust").count(), 0);
    for block in guide_blocks("rust") {
        assert!(source.contains(&code(block)), "{block}");
    }
}

#[tokio::test]
async fn replicas_are_filled_one_after_another() {
    let fleet = Fleet::start(3, ReplicaConfig::default()).await.unwrap();
    let config = tempfile::NamedTempFile::new().unwrap();
    let mut document = guide_blocks("yaml").next().unwrap().to_owned();
    for (port, url) in (8001..).zip(fleet.urls()) {
        document = document.replace(&format!("http://127.0.0.1:{port}\n"), &format!("{url}\n"));
    }
    assert!(!document.contains(":800"), "the guide lists other replicas");
    std::fs::write(&config, document).unwrap();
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
