//! Checks the shape of each product crate:
//!
//! - No modules import one another in a cycle. This holds among siblings at every depth, where a
//!   module counts together with all that is inside it, and between a parent and its children.
//! - Where a crate lists its modules in order, each uses only those before it.
//! - No type has its own methods in more than three files.

mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use self::source::{Crate, Path};

const MAX_FILES_WITH_METHODS: usize = 3;

/// These directories and their subdirectories hold the product's crates.
const ROOTS: [&str; 3] = ["filter", "host-shim", "examples/fleet"];

/// The order of a crate's top-level modules, if it has one.
fn order(directory: &str) -> &str {
    match directory {
        "filter/core" => {
            "model shared inspect policy config placement admission link telemetry lifecycle exchange"
        }
        "host-shim" => {
            "system engine events discovery gates peers telemetry preflight shim batch envoy proxy picker commands"
        }
        "host-shim/batch" => {
            "host store records catalog lines order input delivery results window job runner queue api service"
        }
        "host-shim/loadgen" => "error workload report closed_loop replay cli",
        "examples/fleet" => "engine tokenizer config process api server replica fleet cli",
        _ => "",
    }
}

/// Imports from one module to a sibling, a parent or a child, each with an example.
type Imports = BTreeMap<(Path, Path), String>;

fn imports(source: &Crate) -> Imports {
    let mut imports = Imports::new();
    for (from, module) in &source.0 {
        for path in &module.mentions {
            let Some((to, name)) = source.resolve(from, path).filter(|(to, _)| to != from) else {
                continue;
            };
            let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            let cut = |path: &Path| path[..path.len().min(shared + 1)].to_vec();
            let example = format!("{} uses {}::{name}", from.join("::"), to.join("::"));
            imports.entry((cut(from), cut(&to))).or_insert(example);
        }
    }
    imports
}

/// Whether `from` reaches `to` through imports among one module and its children.
fn reaches(imports: &Imports, from: &Path, to: &Path) -> bool {
    let depth = from.len().max(to.len());
    let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
    while let Some(module) = next.pop() {
        let own = imports
            .keys()
            .filter(|(a, b)| a == module && a.len().max(b.len()) == depth);
        next.extend(own.map(|(_, used)| used).filter(|used| seen.insert(*used)));
    }
    seen.contains(to)
}

fn violations(source: &Crate, order: &str) -> Vec<String> {
    let (imports, mut found) = (imports(source), Vec::new());
    let place = |module: &Path| match &module[..] {
        [_, name] => order.split(' ').position(|listed| listed == name),
        _ => None,
    };
    for ((from, to), example) in &imports {
        if reaches(&imports, to, from) {
            found.push(format!("cycle: {example}"));
        }
        if place(from)
            .zip(place(to))
            .is_some_and(|(from, to)| from < to)
        {
            found.push(format!("wrong order: {example}"));
        }
    }
    let mut files = BTreeMap::<_, BTreeSet<_>>::new();
    for (path, module) in &source.0 {
        if path.len() == 2 && !order.is_empty() && place(path).is_none() {
            found.push(format!("not in the order: {}", path[1]));
        }
        for name in module
            .impls
            .iter()
            .filter_map(|it| source.resolve(path, it))
        {
            files.entry(name).or_default().insert(path);
        }
    }
    for ((_, name), files) in files {
        if files.len() > MAX_FILES_WITH_METHODS {
            found.push(format!("{name} has methods in {} files", files.len()));
        }
    }
    found
}

#[test]
fn every_product_crate_keeps_the_rules() {
    let workspace = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
    let mut directories = Vec::from(ROOTS.map(String::from));
    for root in ROOTS {
        for entry in fs::read_dir(format!("{workspace}/{root}")).unwrap() {
            directories.push(format!("{root}/{}", entry.unwrap().file_name().display()));
        }
    }
    directories.retain(|it| fs::metadata(format!("{workspace}/{it}/src/lib.rs")).is_ok());
    assert!(directories.contains(&"filter/core".into()));

    let mut found = Vec::new();
    for directory in directories {
        let source = Crate::load(&|file| {
            let path = format!("{workspace}/{directory}/src/{file}");
            fs::read_to_string(&path).expect(&path)
        });
        let violations = violations(&source, order(&directory)).into_iter();
        found.extend(violations.map(|violation| format!("{directory}: {violation}")));
    }
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

fn check(text: &str, order: &str) -> Vec<String> {
    violations(&Crate::load(&|_| text.into()), order)
}

#[test]
fn a_cycle_is_found_through_reexports_macros_and_nested_modules() {
    let text = "
        pub use self::a::A;
        mod a { pub struct A; fn f() { m!(super::b::inner::g()); } }
        mod b { pub mod inner { use crate::{A as Renamed}; pub fn g() {} } }";
    let expected = [
        "cycle: crate::a uses crate::b::inner::g",
        "cycle: crate::b::inner uses crate::a::A",
    ];
    assert_eq!(check(text, ""), expected);
}

#[test]
fn a_child_may_not_use_a_parent_that_uses_it() {
    let child = "pub struct P; mod child { use super::P; pub fn f() {} } pub use child::f;";
    assert_eq!(check(&format!("mod p {{ {child} }}"), "").len(), 0);
    let text = format!("mod p {{ {child} fn g() {{ f() }} }}");
    assert_eq!(check(&text, "").len(), 2);
}

#[test]
fn only_tests_may_use_a_later_module() {
    let text = "mod a { use crate::b::B; } mod b { pub struct B; }";
    assert_eq!(check(text, "b a").len(), 0);
    assert_eq!(
        check(text, "a b"),
        ["wrong order: crate::a uses crate::b::B"]
    );
    assert_eq!(check(text, "b"), ["not in the order: a"]);
    assert_eq!(
        check(&text.replace("use", "#[cfg(test)] use"), "a b").len(),
        0
    );
}

#[test]
fn methods_in_a_fourth_file_are_found() {
    let three = "pub struct T; impl T {} mod a { impl super::T {} } mod b { impl crate::T {} }";
    let with = |last| check(&format!("{three} mod c {{ use super::T; {last} }}"), "");
    assert_eq!(with("impl Drop for T {}").len(), 0);
    assert_eq!(with("impl T {}"), ["T has methods in 4 files"]);
}
