//! Files as Windows saves them. Documents are under `check`, and traces under the load generator.

use serde_json::json;

use crate::harness::{ANY_PORT, Authority, FakeFleet, Proxy, Scratch, eventually, quick_fleet};

/// As PowerShell's `>` writes it.
fn utf16(text: &str) -> Vec<u8> {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[tokio::test]
async fn a_secret_is_the_same_however_it_was_saved() {
    let saved: [Vec<u8>; 4] = [
        "key".into(),
        "\nkey \n\n".into(),
        "\u{feff}key\r\n".into(),
        utf16("key\n"),
    ];
    let (engines, scratch) = (FakeFleet::start(saved.len()), Scratch::new());
    let replicas = saved.iter().enumerate().map(|(index, content)| {
        let file = scratch.write(&format!("key-{index}"), content);
        json!({"url": engines.urls()[index], "api_key": {"file": file}})
    });
    let _up = Proxy::start(json!({"replicas": Vec::from_iter(replicas)})).await;
    for replica in 0..saved.len() {
        eventually("a poll", async || !engines[replica].polls().is_empty()).await;
        assert_eq!(
            engines[replica].polls()[0].headers["authorization"],
            "Bearer key"
        );
    }
}

#[tokio::test]
async fn a_secret_that_is_no_text_is_named_but_not_shown() {
    let (engines, scratch) = (FakeFleet::start(1), Scratch::new());
    scratch.write("key", b"hunter\xe9");
    let document = json!({"replicas": engines.urls(), "api_key": {"file": "key"}});
    scratch.write("document", document.to_string());
    let arguments = ["up", "--config", "document", "--listen", ANY_PORT];
    let outcome = scratch.run(&arguments).await;
    outcome.assert_stops_with(&["api_key file key", "save it as UTF-8"]);
    assert!(!outcome.stderr.contains("hunter"));
}

#[tokio::test]
async fn a_target_that_is_commented_out_leaves_the_others() {
    let (fleet, scratch) = (quick_fleet(3).await, Scratch::new());
    let urls = fleet.urls();
    let list = format!("{}\n# {}\n\n{}", urls[0], urls[1], urls[2]);
    let path = scratch.write("targets", utf16(&list));
    let up = Proxy::start(json!({"discovery": {"file": path}, "policy": "round-robin"})).await;
    up.client.reaches(&[0, 2]).await;
}

#[tokio::test]
async fn a_ca_file_of_which_a_certificate_would_be_lost_is_explained() {
    let (engines, scratch) = (FakeFleet::start(1), Scratch::new());
    let [first, second] = ["first", "second"].map(|name| Authority::new(name).0.pem());
    let document = json!({"replicas": engines.urls(), "ca_file": "ca.pem"});
    scratch.write("document", document.to_string());
    let (marked, joined) = (
        format!("\u{feff}{first}{second}"),
        first.trim().to_owned() + &second,
    );
    for (content, cause) in [
        (marked.into_bytes(), "byte-order mark"),
        (joined.into_bytes(), "a line of its own"),
        (utf16(&first), "UTF-16"),
        (Vec::new(), "no PEM certificate"),
    ] {
        scratch.write("ca.pem", content);
        let arguments = [
            "up", "--config", "document", "--listen", ANY_PORT, "--admin", ANY_PORT,
        ];
        let outcome = scratch.run(&arguments).await;
        outcome.assert_stops_with(&["ca_file ca.pem", cause]);
    }
}
