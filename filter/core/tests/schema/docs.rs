//! The schema, beside the docs and the examples.

use std::fs;
use std::path::{Path, PathBuf};

use crate::rig::{SCHEMA, declared_keys, parse, validate, yaml};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// The files in `directory` and in its subdirectories.
fn files(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| match path.is_dir() {
            true => files(&path),
            false => vec![path],
        })
        .collect()
}

/// The texts of the files under `directory` that end in `extension`.
fn texts(directory: &str, extension: &str) -> Vec<String> {
    let texts: Vec<String> = files(&in_repository(directory))
        .into_iter()
        .filter(|path| path.extension().is_some_and(|own| own == extension))
        .map(|path| fs::read_to_string(path).unwrap())
        .collect();
    assert!(!texts.is_empty(), "{directory}");
    texts
}

#[test]
fn the_committed_file_is_current() {
    let committed = fs::read_to_string(in_repository("docs/warmpath.schema.json")).unwrap();
    assert!(
        committed == format!("{:#}\n", *SCHEMA),
        "run `cargo run -- schema > docs/warmpath.schema.json`"
    );
}

#[test]
fn the_examples_are_valid() {
    for example in texts("examples/configs", "yaml") {
        assert_eq!(validate(&yaml(&example)), Ok(()), "{example}");
    }
}

#[test]
fn the_documents_in_the_docs_are_valid() {
    let pages = texts("docs", "md").concat();
    let blocks = pages.split("```yaml\n").skip(1);
    let mut checked = 0;
    for block in blocks.filter_map(|rest| rest.split("```").next()) {
        let document = yaml(block);
        // Many leave the replicas to the command line.
        let mut whole = document.clone();
        if let Some(keys) = whole.as_object_mut() {
            keys.entry("discovery").or_insert("api".into());
        }
        if parse(&whole).is_ok() {
            assert_eq!(validate(&document), Ok(()), "{block}");
            checked += 1;
        }
    }
    assert!(checked > 0);
}

#[test]
fn every_key_has_a_tooltip_of_one_line() {
    for (name, key) in declared_keys() {
        let description = key["description"].as_str().unwrap_or_default();
        assert_eq!(description.lines().count(), 1, "{name}");
    }
}

#[test]
fn every_top_level_key_is_named_in_the_docs() {
    let pages = texts("docs", "md").concat();
    // As code, since some keys are also plain words.
    let is_named = |key: &&String| {
        ["`", ":", "."]
            .iter()
            .any(|end| pages.contains(&format!("`{key}{end}")))
    };
    let keys = SCHEMA["properties"].as_object().unwrap().keys();
    let missing = Vec::from_iter(keys.filter(|key| !is_named(key)));
    assert!(missing.is_empty(), "no page names {missing:?}");
}
