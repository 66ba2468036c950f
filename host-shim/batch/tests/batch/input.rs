//! Input files as people save them, and files that cannot run.

use serde_json::{Value, json};

use crate::rig::{Site, column, line, lines, numbered};

async fn errors_of(content: impl AsRef<[u8]>) -> Vec<Value> {
    let site = Site::start();
    let client = site.client("alice");
    let batch = client.ended(&client.submit(content).await).await;
    assert_eq!(batch["status"], "failed");
    assert!(site.proxy.prompts().is_empty());
    batch["errors"]["data"].as_array().unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn a_file_runs_the_same_however_it_was_saved() {
    // The long prompt spans several reads and writes.
    let prompts = ["größer 😀".repeat(50_000), "b".into(), "c".into()];
    let clean = line("1", &prompts[0]) + &line("2", "b") + &line("3", "c");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        let text = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        Vec::from_iter(text.encode_utf16().flat_map(bytes))
    };
    let site = Site::start();
    let client = site.client("alice");
    for saved in [
        clean.trim_end().into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into(),
        format!("\n \n{}\n", clean.replace('\n', " \n\t\r\n\n")).into(),
        clean.replace('\n', "\n\u{feff}").into(),
        clean.replace('\n', "\r").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        let batch = client.ended(&client.submit(saved).await).await;
        assert_eq!(batch["request_counts"]["total"], 3, "{batch}");
        let output = client.results(&batch, "output").await;
        assert!(column(&output, "/response/body/text") == prompts);
    }
}

#[tokio::test(start_paused = true)]
async fn each_bad_line_is_named_by_its_number() {
    let changed = |id, from, to| line(id, "hi").replace(from, to);
    let text = [
        line("a", "hi"),
        "\n".into(),
        "{\"custom_id\": \"b\",\n".into(),
        line("a", "again"),
        changed("c", "\"c\"", "7"),
        changed("d", "POST", "GET"),
        changed("e", "completions", "embeddings"),
        changed("f", "\"body\"", "\"payload\""),
        changed("g", "\"model\"", "\"stream\":true,\"model\""),
        "[\"h\", \"POST\", \"/v1/completions\", {}]\n".into(),
    ];
    let crlf = text.concat().replace('\n', "\r\n");
    let errors = errors_of([crlf.as_bytes(), b"{\"custom_id\": \"caf\xe9\"}"].concat()).await;
    let found = Vec::from_iter(errors.iter().map(|it| json!([it["line"], it["code"]])));
    let expected = json!([
        [3, "invalid_json_line"],
        [4, "duplicate_custom_id"],
        [5, "invalid_custom_id"],
        [6, "invalid_method"],
        [7, "mismatched_url"],
        [8, "invalid_body"],
        [9, "invalid_body"],
        [10, "invalid_json_line"],
        [11, "invalid_json_line"],
    ]);
    assert_eq!(json!(found), expected);
    assert_eq!(
        errors[1]["message"],
        "Line 4: This `custom_id` is also on line 1."
    );
}

#[tokio::test(start_paused = true)]
async fn a_file_beyond_a_limit_fails_as_a_whole() {
    for empty in ["", "\r\n\n"] {
        assert_eq!(column(&errors_of(empty).await, "/code"), ["empty_file"]);
    }
    assert_eq!(errors_of("x\n".repeat(500)).await.len(), 100);
    assert_eq!(
        column(&errors_of("x".repeat(33 << 20)).await, "/code"),
        ["line_too_long"]
    );
    let errors = errors_of(lines(&numbered(50_001))).await;
    assert_eq!(column(&errors, "/code"), ["too_many_requests"]);
    assert_eq!(errors[0]["line"], 50_001);
}
