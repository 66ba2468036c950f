//! Reads a crate's modules, and resolves the paths in them. Test code is left out.

use std::collections::BTreeMap;

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, Type, UseTree, Visibility};

/// Such as `["crate", "model", "Time"]`.
pub type Path = Vec<String>;

/// A crate's modules, by their paths from `crate`.
#[derive(Default)]
pub struct Crate(pub BTreeMap<Path, Module>);

#[derive(Default)]
pub struct Module {
    /// What `use` brings into scope, by name.
    imports: Vec<(String, Path)>,
    /// Every path that the module mentions, as written. Re-exporting a child's item is no mention.
    pub mentions: Vec<Path>,
    /// The types that the module has an `impl` without a trait for.
    pub impls: Vec<Path>,
}

impl Crate {
    /// `read` returns the text of a file, given its path from `src`.
    pub fn load(read: &dyn Fn(&str) -> String) -> Self {
        let mut source = Self::default();
        source.add(vec!["crate".into()], parse(&read("lib.rs")), read);
        source
    }

    fn add(&mut self, path: Path, items: Vec<Item>, read: &dyn Fn(&str) -> String) {
        let mut module = Module::default();
        for item in items.into_iter().filter(|item| !is_test(item)) {
            match item {
                Item::Mod(child) => {
                    let path = [&path[..], &[child.ident.to_string()]].concat();
                    let items = match child.content {
                        Some((_, items)) => items,
                        None => parse(&read(&(path[1..].join("/") + ".rs"))),
                    };
                    self.add(path, items, read);
                }
                Item::Use(item) => {
                    for (name, target) in flatten(&item.tree, &[]) {
                        let is_private = matches!(item.vis, Visibility::Inherited);
                        if is_private || matches!(&*target[0], "crate" | "super") {
                            module.mentions.push(target.clone());
                        }
                        module.imports.push((name, target));
                    }
                }
                item => {
                    if let Item::Impl(block) = &item
                        && let (None, Type::Path(name)) = (&block.trait_, &*block.self_ty)
                    {
                        let segments = name.path.segments.iter().map(|it| it.ident.to_string());
                        module.impls.push(segments.collect());
                    }
                    scan(item.to_token_stream(), &mut module.mentions);
                }
            }
        }
        self.0.insert(path, module);
    }

    /// The module that defines what `path` names in the module `from`, and its name there.
    /// `None` for a module, and for an item of another crate.
    pub fn resolve(&self, from: &[String], path: &[String]) -> Option<(Path, String)> {
        let (first, rest) = path.split_first()?;
        let child = [from, &path[..1]].concat();
        let mut imports = self.0.get(from)?.imports.iter();
        match &**first {
            "crate" => self.resolve(&path[..1], rest),
            "super" => self.resolve(&from[..from.len() - 1], rest),
            "self" => self.resolve(from, rest),
            _ if !rest.is_empty() && self.0.contains_key(&child) => self.resolve(&child, rest),
            _ => match imports.find(|(name, _)| name == first) {
                // Such as `use anyhow::anyhow`.
                Some((_, target)) if target[0] == *first => None,
                Some((_, target)) => self.resolve(from, &[target, rest].concat()),
                None if self.0.contains_key(&child) => None,
                None => Some((from.into(), first.clone())),
            },
        }
    }
}

fn parse(text: &str) -> Vec<Item> {
    syn::parse_file(text).unwrap().items
}

fn is_test(item: &Item) -> bool {
    let tokens = item.to_token_stream().into_iter().map(|it| it.to_string());
    let mut attributes = tokens.take_while(|token| token.starts_with(['#', '[']));
    attributes.any(|attribute| attribute.replace(' ', "") == "[cfg(test)]")
}

/// The names that a `use` brings into scope, each with its path.
fn flatten(tree: &UseTree, prefix: &[String]) -> Vec<(String, Path)> {
    let path = |last: String| match &*last {
        "self" if !prefix.is_empty() => prefix.to_vec(),
        _ => [prefix, &[last]].concat(),
    };
    let named = |path: Path| vec![(path[path.len() - 1].clone(), path)];
    match tree {
        UseTree::Path(it) => flatten(&it.tree, &path(it.ident.to_string())),
        UseTree::Group(it) => Vec::from_iter(it.items.iter().flat_map(|it| flatten(it, prefix))),
        UseTree::Rename(it) => vec![(it.rename.to_string(), path(it.ident.to_string()))],
        UseTree::Name(it) => named(path(it.ident.to_string())),
        UseTree::Glob(_) => named(path("*".into())),
    }
}

/// Collects the paths among `tokens`. Unlike a syntax tree, tokens include the inside of macros.
fn scan(tokens: TokenStream, paths: &mut Vec<Path>) {
    let (mut path, mut marks) = (Path::new(), String::new());
    for token in tokens {
        match token {
            TokenTree::Punct(mark) => {
                marks.push(mark.as_char());
                continue;
            }
            TokenTree::Ident(name) if marks == "::" => path.push(name.to_string()),
            // A field or a method.
            TokenTree::Ident(_) if marks.ends_with('.') && !marks.ends_with("..") => {}
            TokenTree::Ident(name) => {
                paths.push(std::mem::replace(&mut path, vec![name.to_string()]));
            }
            TokenTree::Group(group) => scan(group.stream(), paths),
            TokenTree::Literal(_) => {}
        }
        marks.clear();
    }
    paths.push(path);
}
