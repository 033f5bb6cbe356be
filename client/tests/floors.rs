//! The client's modules form no circle: each uses only those that `lib.rs` declares above it.

use std::{collections::HashMap, fs, path::Path};

use regex::Regex;

/// The code of a file, or of all files below a directory, without comments.
fn code_of(path: &Path) -> String {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.map(|entry| code_of(&entry.expect("an entry").path())).collect();
    }
    let text = fs::read_to_string(path).expect("a source file");
    text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The first name of each path in `text`, which starts with one path or a `{list}` of them.
fn first_names(text: &str) -> Vec<&str> {
    let name_at = |at: usize| {
        let mut words = text[at..].trim_start().split(|c: char| !c.is_alphanumeric() && c != '_');
        words.next().filter(|name| !name.is_empty())
    };
    if !text.starts_with('{') {
        return Vec::from_iter(name_at(0));
    }
    let (mut names, mut depth) = (Vec::new(), 0);
    for (at, c) in text.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (c, depth) {
            (_, 0) => break,
            ('{' | ',', 1) => names.extend(name_at(at + 1)),
            _ => {}
        }
    }
    names
}

/// Each use of a module that is not declared above its user.
fn upward_uses(lib: &str, code_of_module: impl Fn(&str) -> String) -> Vec<String> {
    let regex = |pattern| Regex::new(pattern).expect("a valid pattern");
    let declared = regex(r"(?m)^(?:pub )?mod (\w+);");
    let modules: Vec<_> =
        declared.captures_iter(lib).map(|found| found.extract::<1>().1[0]).collect();
    let mut homes: HashMap<_, _> = modules.iter().map(|&module| (module, module)).collect();
    for found in regex(r"(?m)^pub use (\w+)::([^;]+);").captures_iter(lib) {
        let (_, [module, names]) = found.extract();
        homes.extend(first_names(names).into_iter().map(|name| (name, module)));
    }
    let mut uses = Vec::new();
    for (position, module) in modules.iter().enumerate() {
        let code = code_of_module(module);
        for name in code.split("crate::").skip(1).flat_map(first_names) {
            if homes.get(name).is_some_and(|home| modules[position + 1..].contains(home)) {
                uses.push(format!("{module} uses {name}"));
            }
        }
    }
    uses
}

#[test]
fn no_module_uses_one_from_a_higher_floor() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let code_of_module = |module: &str| {
        let paths = [src.join(module), src.join(format!("{module}.rs"))];
        let code: String = paths.iter().filter(|p| p.exists()).map(|p| code_of(p)).collect();
        assert!(!code.is_empty(), "{module} has no source");
        code
    };
    assert_eq!(upward_uses(&code_of(&src.join("lib.rs")), code_of_module), [""; 0]);
}

#[test]
fn an_upward_use_is_found_by_path_and_through_a_reexport() {
    let lib = "mod low;\npub mod high;\npub use high::{Door, Roof};\npub use low::Cellar;";
    let code = "use crate::{Cellar, low::{Door, x}, Roof};\nfn f() { crate::high::g() }";
    assert_eq!(upward_uses(lib, |_| code.into()), ["low uses Roof", "low uses high"]);
}
