//! The layers that `docs/architecture.md` describes: imports point one way, between folders and within them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// From the bottom up. The first two import nothing.
const LAYERS: [&str; 15] = [
    "base",
    "sys",
    "access",
    "config",
    "store",
    "partition",
    "transfer",
    "protocol",
    "observe",
    "shard",
    "tls",
    "host",
    "disk",
    "net",
    "runtime",
];

type Module = Vec<String>;

/// Each module's source, without its comments and its tests.
fn read_modules(directory: &Path, module: &[String], sources: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = [module, &[name.to_owned()][..usize::from(name != "mod")]].concat();
        if path.is_dir() {
            read_modules(&path, &module, sources);
        } else if name != "tests" {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            sources.insert(module, code.filter(|line| !line.trim_start().starts_with("//")).collect());
        }
    }
}

/// The modules that `source` names by a path, and its own children.
fn imports_of(module: &Module, source: &str, all: &BTreeMap<Module, String>) -> BTreeSet<Module> {
    let source = source.replace("pub(in crate::", "pub(in ");
    let paths = source.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
    let resolve = |path: &str| {
        let mut target = path.contains("::").then(|| module.clone())?;
        for part in path.split("::") {
            match part {
                "crate" => target.clear(),
                "super" => _ = target.pop(),
                "self" => {}
                _ if all.contains_key(&[&target[..], &[part.to_owned()]].concat()) => {
                    target.push(part.into())
                }
                _ => break,
            }
        }
        // `use super::{a, b}` names children.
        (target != *module && !target.is_empty() && !path.ends_with("super::")).then_some(target)
    };
    let children =
        all.keys().filter(|other| other.split_last().is_some_and(|(_, parent)| parent == &module[..]));
    paths.filter_map(resolve).chain(children.cloned()).collect()
}

#[test]
fn imports_follow_the_layers_and_make_no_circle() {
    let mut sources = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut sources);
    sources.retain(|module, _| LAYERS.contains(&module[0].as_str()));
    let mut files: BTreeSet<(Module, Module)> = BTreeSet::new();
    for (module, source) in &sources {
        files.extend(imports_of(module, source, &sources).into_iter().map(|target| (module.clone(), target)));
    }
    let layer = |module: &Module| LAYERS.iter().position(|&layer| layer == module[0]).unwrap().max(1);
    for (from, to) in &files {
        assert!(from[0] == to[0] || layer(from) > layer(to), "{from:?} imports {to:?}");
    }
    // The same imports, between the neighbouring folders or files in which their two ends lie.
    let between_neighbours = files.iter().filter_map(|(from, to)| {
        let depth = from.iter().zip(to).position(|(from, to)| from != to)?;
        Some((from[..=depth].to_vec(), to[..=depth].to_vec()))
    });
    for mut imports in [between_neighbours.collect(), files.clone()] {
        assert!(imports.len() > 100, "imports are not being found");
        // An import that nothing leads to, or that leads nowhere further, is part of no circle.
        while let Some(loose) = imports.iter().find(|(from, to)| {
            !imports.iter().any(|(other, _)| other == to) || !imports.iter().any(|(_, other)| other == from)
        }) {
            imports.remove(&loose.clone());
        }
        assert!(imports.is_empty(), "a circle among {imports:?}");
    }
}
