//! The priorities under `nvext.agent_hints`.

use warmpath_core::model::Api;
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::inspect;

fn priorities(nvext: &str) -> (Option<i32>, Option<u32>) {
    let body = format!(r#"{{"nvext": {nvext}, "model": "m"}}"#);
    let inspection = inspect(Api::Chat, body).unwrap();
    assert_eq!(inspection.model.as_deref(), Some("m"));
    (inspection.priority, inspection.strict_priority)
}

#[test]
fn a_priority_counts_only_as_a_whole_number_in_its_range() {
    for (value, expected) in [
        ("7", (Some(7), Some(7))),
        ("7.0", (Some(7), Some(7))),
        ("-2147483648", (Some(i32::MIN), None)),
        ("4294967295", (None, Some(u32::MAX))),
        ("4294967296", (None, None)),
        ("1e999", (None, None)),
        ("1.5", (None, None)),
        ("\"7\"", (None, None)),
        ("[7]", (None, None)),
        ("null", (None, None)),
    ] {
        let hints = format!(r#"{{"priority": {value}, "osl": [1], "strict_priority": {value}}}"#);
        let nvext = format!(r#"{{"other": {{}}, "agent_hints": {hints}}}"#);
        assert_eq!(priorities(&nvext), expected, "{value}");
    }
}

#[test]
fn a_priority_anywhere_else_is_ignored() {
    for nvext in [
        "null",
        r#"{"priority": 1}"#,
        r#"{"agent_hints": [{"priority": 1}]}"#,
        r#"{"agent_hints": {"priority": 1}, "agent_hints": {}}"#,
    ] {
        assert_eq!(priorities(nvext), (None, None), "{nvext}");
    }
}
