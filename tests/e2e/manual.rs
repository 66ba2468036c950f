//! What must hold for every page of the manual. `guides` runs the examples.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use warmpath_core::config::parse_document;

use crate::harness::Scratch;
use crate::harness::markdown::{Page, files, in_repository};

fn pages_in(directory: &str) -> Vec<Page> {
    let paths = files(&in_repository(directory), "md");
    paths.into_iter().map(Page::read).collect()
}

/// The pages whose examples are whole, unlike the reference's.
fn guides_and_tutorial() -> Vec<Page> {
    let mut pages = pages_in("docs/how-to");
    pages.extend(["README.md", "docs/tutorial.md"].map(|path| Page::read(in_repository(path))));
    pages
}

#[test]
fn every_guide_has_a_test() {
    let sources = ["tests/e2e", "examples/own-policy"].map(in_repository);
    let sources = sources.iter().flat_map(|directory| files(directory, "rs"));
    let code = String::from_iter(sources.map(|path| fs::read_to_string(path).unwrap()));
    for page in pages_in("docs/how-to") {
        let name = page.path.file_name().unwrap().display();
        assert!(
            code.contains(&format!("how-to/{name}\"")),
            "no test reads {name}; add one to tests/e2e/guides.rs"
        );
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages_in("") {
        for link in page.links() {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.path.clone(),
                _ => page.path.parent().unwrap().join(file),
            };
            let has_anchor = || {
                Page::read(target.clone())
                    .anchors()
                    .any(|own| own == anchor)
            };
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", page.path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links: {broken:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let index = Page::read(in_repository("docs/README.md"));
    let listed = BTreeSet::from_iter(index.links().map(|link| in_repository("docs").join(link)));
    let mut unlisted = files(&in_repository("docs"), "md");
    unlisted.retain(|path| *path != index.path && !listed.contains(path));
    assert!(unlisted.is_empty(), "docs/README.md lacks {unlisted:#?}");
}

/// Mark any other YAML as `yaml no_check`.
#[tokio::test]
async fn every_configuration_passes_check_without_a_warning() {
    let scratch = Scratch::new();
    for page in guides_and_tutorial() {
        for block in page.blocks.iter().filter(|block| block.info == "yaml") {
            let document = parse_document(block.text.as_bytes()).unwrap();
            let sources = ["replicas", "discovery", "pools"];
            // A configuration for `simulate` needs no replicas, but `check` asks for some.
            let source = match sources.iter().all(|key| document[key].is_null()) {
                true => "discovery: api\n",
                false => "",
            };
            scratch.write("file", block.text.clone() + source);
            let checked = scratch.run(&["check", "file"]).await;
            let outcome = (checked.code, &*checked.stderr);
            assert_eq!(outcome, (Some(0), ""), "{:?}\n{}", page.path, block.text);
        }
    }
}

/// This covers the commands that no test can run, too.
#[tokio::test]
async fn every_command_has_the_flags_that_a_guide_gives_it() {
    let mut used = BTreeMap::<String, BTreeSet<String>>::new();
    for block in guides_and_tutorial().iter().flat_map(|page| &page.blocks) {
        let start = match &*block.info {
            "console" => "$ warmpath ",
            _ => "warmpath ",
        };
        for line in block.text.replace("\\\n", "").lines() {
            let Some(command) = line.strip_prefix(start) else {
                continue;
            };
            let mut words = command.split_whitespace().take_while(|word| *word != "|");
            let flags = used.entry(words.next().unwrap().into()).or_default();
            flags.extend(
                words
                    .filter(|word| word.starts_with("--"))
                    .map(String::from),
            );
        }
    }
    assert!(used["up"].contains("--config"));
    let scratch = Scratch::new();
    for (name, flags) in used {
        let help = scratch.run(&[&name, "--help"]).await;
        assert_eq!(help.code, Some(0), "warmpath {name}: {help:?}");
        let known = BTreeSet::from_iter(help.stdout.split_whitespace());
        for flag in flags {
            assert!(known.contains(&*flag), "warmpath {name} has no {flag}");
        }
    }
}
