//! Holds the manual to the product: its commands, config files, links and map of the code.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::support::{Run, Sandbox, files};

fn root() -> PathBuf {
    env!("CARGO_MANIFEST_DIR").into()
}

fn pages() -> BTreeMap<String, String> {
    let docs = files(&root().join("docs")).into_iter();
    let readme = ("README.md".into(), std::fs::read_to_string(root().join("README.md")).unwrap());
    docs.map(|(name, text)| (format!("docs/{name}"), text)).chain([readme]).collect()
}

/// The fenced blocks of one language, in all pages.
fn blocks(language: &str) -> Vec<String> {
    let pages = pages();
    let opening = format!("```{language}\n");
    let starts = pages.values().flat_map(|page| page.split(&opening).skip(1));
    starts.map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

#[test]
fn every_call_in_it_has_flags_that_exist() {
    let sandbox = Sandbox::new();
    let sessions = blocks("console").concat();
    let typed = sessions.lines().filter(|line| line.trim_start().starts_with("$ "));
    let script = blocks("sh").concat().replace("\\\n", "");
    let is_prefix = |word: &&str| ["$", "sudo", "hack/lab", "exec", "2"].contains(word);
    let mut calls = 0;
    for line in script.lines().chain(typed) {
        let mut words = line.split_whitespace().skip_while(is_prefix);
        if words.next() == Some("bootkube") {
            let own = words.take_while(|&word| word != "--" && !word.starts_with(['#', '>', '|']));
            // The flags before it are checked, and nothing runs.
            let arguments = own.filter(|&word| word != "\"$@\"").chain(["--help"]);
            let run = Run::of(sandbox.command().args(arguments));
            assert_eq!(run.code, Some(0), "{line}\n{}", run.stderr);
            calls += 1;
        }
    }
    assert!(calls > 30, "only {calls} calls were found");
}

#[test]
fn every_config_file_in_it_renders_or_gets_as_far_as_helm() {
    let configs = blocks("yaml");
    assert!(configs.len() > 5);
    for config in configs {
        let sandbox = Sandbox::new();
        sandbox.write("c.yaml", &config);
        for named in ["net/Chart.yaml", "k8s/app.yaml", "oidc-ca.crt"] {
            sandbox.write(named, "");
        }
        sandbox.write("docker.json", r#"{"auths": {"registry.example.com": {"auth": "YTpi"}}}"#);
        sandbox
            .openssl("req -x509 -newkey ed25519 -nodes -subj /CN=corp -keyout key -out corp-ca.crt")
            .ok();
        sandbox.write("audit-policy.yaml", include_str!("../../templates/files/audit-policy.yaml"));
        let run = Run::of(sandbox.command().env("PATH", "").args(["render", "--config", "c.yaml"]));
        if config.contains("charts:") {
            run.fails_with(&["`helm`, which is not in PATH"]);
        } else {
            run.ok();
        }
    }
}

#[test]
fn every_link_in_it_leads_somewhere() {
    for (page, text) in pages() {
        let targets = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let here = root().join(&page);
            let there = if file.is_empty() { here } else { here.with_file_name(file) };
            let is_found = there.exists() && (anchor.is_empty() || has_heading(&there, anchor));
            assert!(is_found, "{page} links to {target}");
        }
    }
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let text = std::fs::read_to_string(page).unwrap();
    let mut headings = text.lines().filter(|line| line.starts_with('#'));
    headings.any(|it| it.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-") == anchor)
}

#[test]
fn a_module_imports_only_from_the_rows_below_it() {
    let pages = pages();
    let table = pages["docs/architecture.md"].split("| Modules in `src/`").nth(1).unwrap();
    let mut rows = BTreeMap::new();
    for (number, line) in table.lines().skip(2).enumerate() {
        let names = line.split('|').nth(1).unwrap().split('`').skip(1).step_by(2);
        rows.extend(names.map(|name| (name, number)));
    }
    for (path, code) in files(&root().join("src")) {
        let module = path.split(['/', '.']).next().unwrap();
        if module == "main" {
            continue;
        }
        let own = rows.get(module).unwrap_or_else(|| panic!("the table lacks {module}"));
        for import in imports(code.split("#[cfg(test)]").next().unwrap()) {
            assert!(import == module || rows[import] > *own, "{path} imports {import}");
        }
    }
}

/// The modules that follow `crate::`, alone or in braces.
fn imports(code: &str) -> BTreeSet<&str> {
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').collect(),
        None => vec![rest],
    });
    paths
        .filter_map(|path| path.trim().split(|c: char| !c.is_ascii_alphanumeric()).next())
        .collect()
}

#[test]
fn no_two_types_have_one_name() {
    // These are clap's, one in the module of each command.
    let of_commands = ["Args", "Command"];
    let definition =
        regex::Regex::new(r"(?m)^(?:pub\S* )?(?:struct|enum|trait|type) (\w+)").unwrap();
    let mut places = BTreeMap::new();
    for (path, code) in files(&root().join("src")) {
        let names = definition.captures_iter(&code).map(|found| found[1].to_owned());
        for name in
            names.filter(|name| !path.starts_with("sim/") && !of_commands.contains(&&**name))
        {
            assert_eq!(places.insert(name.clone(), path.clone()), None, "{name} is in {path} too");
        }
    }
}
