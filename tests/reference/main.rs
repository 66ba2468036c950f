//! Generates the manual's tables of keys, flags, metrics and error codes from the code, and fails
//! if a committed page differs. To rewrite the pages, run:
//!
//! ```sh
//! UPDATE_EXPECT=1 cargo test --workspace --test reference
//! ```
//!
//! Each page starts with an introduction that is written by hand, and ends with the generated part.

mod commands;
mod configuration;
mod errors;
mod markdown;
mod metrics;

use std::fs;
use std::path::Path;

/// Separates a page's introduction from its generated part.
const MARKER: &str = "<!-- The rest of this page is generated from the code by tests/reference. Do not edit it here. -->\n";

fn check_page(name: &str, generated: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../docs/reference")
        .join(name);
    let committed = fs::read_to_string(&path).unwrap();
    let (introduction, _) = committed.split_once(MARKER).expect(MARKER);
    expect_test::expect_file![path].assert_eq(&format!("{introduction}{MARKER}{generated}"));
}

#[test]
fn the_page_of_configuration_keys_is_current() {
    check_page("configuration.md", &configuration::render());
}

#[test]
fn the_page_of_commands_is_current() {
    check_page("commands.md", &commands::render());
}

#[test]
fn the_page_of_metrics_is_current() {
    check_page("metrics.md", &metrics::render());
}

#[test]
fn the_page_of_error_codes_is_current() {
    check_page("errors.md", &errors::render());
}
