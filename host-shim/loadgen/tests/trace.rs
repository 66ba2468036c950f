//! Traces load the same however they were saved, or fail with the place and the cause.

use warmpath_loadgen::{MOONCAKE_BLOCK_SIZE, Workload};

const FIRST: &str =
    r#"{"timestamp": 1000, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}"#;
const SECOND: &str =
    r#"{"timestamp": 3500, "input_length": 512, "output_length": 9, "hash_ids": [0]}"#;

fn read(bytes: impl AsRef<[u8]>) -> Result<Workload, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace.jsonl");
    std::fs::write(&path, bytes).unwrap();
    Workload::read_trace(&path, MOONCAKE_BLOCK_SIZE).map_err(|error| error.to_string())
}

#[test]
fn ids_become_segments_and_time_starts_at_zero() {
    let workload = read(format!("{FIRST}\n{SECOND}\n")).unwrap();
    let requests = workload.requests().iter();
    let seen: Vec<_> = requests
        .map(|r| (r.arrival.as_millis(), r.runs().collect(), r.output_tokens))
        .collect();
    assert_eq!(
        seen,
        [(0, vec![(0, 512), (1, 88)], 5), (2500, vec![(0, 512)], 9)]
    );
}

#[test]
fn the_way_a_trace_was_saved_changes_nothing() {
    let plain = format!("{FIRST}\n{SECOND}\n");
    let marked = format!("\u{feff}{plain}");
    for variant in [
        marked.clone().into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        plain.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        plain.replace('\n', "\r\n \r\n").into_bytes(),
        plain.replace('\n', "\r").into_bytes(),
        plain
            .replace("512", "\"512\"")
            .replace("[0]", "[\"0\"]")
            .into_bytes(),
        format!("{SECOND}\n{FIRST}").into_bytes(),
        plain.replace('{', r#"{"user": "é", "#).into_bytes(),
        plain
            .replace("00,", "00.0,")
            .replace("1]", "1.0]")
            .into_bytes(),
    ] {
        assert_eq!(
            read(&variant),
            Ok(read(&plain).unwrap()),
            "{}",
            variant.escape_ascii()
        );
    }
}

#[test]
fn a_partial_block_without_an_id_is_shared_with_nothing() {
    let line = FIRST.replace("[0, 1]", "[-7]");
    let workload = read(format!("{line}\n{line}")).unwrap();
    let [a, b] = [0, 1].map(|index| workload.requests()[index].runs().collect::<Vec<_>>());
    assert!(a[0] == b[0] && a[1].0 != b[1].0 && a[1].1 == 88);
}

#[test]
fn errors_name_the_file_the_line_and_the_cause() {
    for (from, to, cause) in [
        ("}", "", "expected one JSON object a line"),
        ("timestamp", "time", "`timestamp` is missing"),
        ("3500", "-1", "`timestamp` is -1"),
        ("512", "\"N/A\"", "`input_length` is \"N/A\""),
        ("512", "1e12", "from 1 to 2000000"),
        ("9", "9.5", "`output_length` is 9.5"),
        ("[0]", "[null]", "`hash_ids` is [null]"),
        ("[0]", "[0, 1, 2]", "--trace-block-size"),
    ] {
        let error = read(format!("{FIRST}\n\n{}", SECOND.replace(from, to))).unwrap_err();
        assert!(
            error.contains("trace.jsonl:3: ") && error.contains(cause),
            "{error}"
        );
    }
    assert!(
        read("\n")
            .unwrap_err()
            .ends_with("trace.jsonl: the trace holds no requests")
    );
    assert!(read([0x1f, 0x8b, 8]).unwrap_err().contains("gzip"));
}
