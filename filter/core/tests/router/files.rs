//! Files as people save them, and the errors for those that cannot be read.

use serde_json::json;
use warmpath_core::config::{Targets, parse_document};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn a_list_of_urls_may_have_comments_anywhere() {
    let expected = Targets::read(&json!(["http://a", "http://b"]));
    for text in [
        "http://a\n# http://c\nhttp://b\n",
        "# fleet\r\nhttp://a # one\r\n\r\n  http://b\t# two",
        "http://a\r#\rhttp://b\r",
        // Two files, joined.
        "\u{feff}http://a\n\u{feff}http://b\n",
    ] {
        for bytes in [text.into(), utf16(&format!("\u{feff}{text}"))] {
            let document = parse_document(&bytes).unwrap();
            assert_eq!(Targets::read(&document), expected, "{text}");
        }
    }
}

#[test]
fn an_error_names_the_line_and_what_cannot_be_seen_in_it() {
    let not_text = "line 2 is not text in a known encoding; save it as UTF-8";
    let cases: [(Vec<u8>, &str); 9] = [
        (b"a: 1\n# caf\xe9\n".into(), not_text),
        // As `>>` appends in PowerShell.
        ([b"a: 1\n", &*utf16("b: 2\r\n")].concat(), not_text),
        ([&*utf16("\u{feff}a: 1\n"), b"b"].concat(), not_text),
        (utf16("a: 1\n"), "line 1 is not text"),
        (
            "# \u{a0}\na: 1\nb:\u{a0}2\n".into(),
            "line 3 has a no-break space",
        ),
        (
            "a:\n\u{a0}\u{a0}- 1\n".into(),
            "line 2 has a no-break space",
        ),
        (
            "{\n  // why\n  \"a\":[1]}".into(),
            "line 2 is not a YAML comment; start it with #",
        ),
        (
            "a: 1\na: 2\n".into(),
            "duplicate mapping key `a` is not allowed",
        ),
        (
            "a: 1\n---\nb: 2\n".into(),
            "only single YAML document expected",
        ),
    ];
    for (bytes, cause) in cases {
        let error = parse_document(&bytes).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
