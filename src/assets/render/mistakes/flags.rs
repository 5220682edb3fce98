//! Finds the flags, from `extra-arg` or a patch, that their program does not have.

use serde_json::Value;

use super::Mistake;
use super::fields::parts;
use super::programs::{ProgramBuild, file_of};
use super::table::{FLAGS, Known};
use crate::assets::render::patches::{self, Patched};
use crate::config::Cluster;
use crate::config::flags::{ETCD, PROGRAMS};
use crate::util::files::Tree;
use crate::util::text::{self, leading_name};

pub fn mistakes(cluster: &Cluster, tree: &Tree, patched: &[Patched]) -> Vec<Mistake> {
    let settings = &cluster.settings;
    let mut mistakes = Vec::new();
    for program in PROGRAMS {
        let extra = cluster.extra_args.iter().enumerate();
        let extra: Vec<_> = extra.filter(|(_, (name, _))| *name == program).collect();
        let file = file_of(program);
        let patched: Vec<_> = patched.iter().filter(|patch| patch.after.file == file).collect();
        if extra.is_empty() && patched.is_empty() {
            continue;
        }
        let build = ProgramBuild::of(cluster, tree, program);
        let known = build.known_by(&FLAGS);
        for (index, (_, word)) in extra {
            mistakes.extend(check(&known, program, word, || {
                let place = settings.source.place(&["extra-arg".into(), index.to_string()]);
                Some(place.unwrap_or_else(|| "--extra-arg".into()))
            }));
        }
        // Only a flag that is left after the last patch counts.
        for word in build.arguments().filter(|_| !patched.is_empty()) {
            mistakes.extend(check(&known, program, word, || {
                let mut newest_first = patched.iter().rev();
                newest_first.find_map(|patch| {
                    Some(patches::place(settings, patch.index, &path_of(word, &patch.change)?))
                })
            }));
        }
    }
    mistakes
}

/// `place` is `None` for a word that the user did not write there.
fn check(
    known: &Known,
    program: &str,
    word: &str,
    place: impl FnOnce() -> Option<String>,
) -> Option<Mistake> {
    let written = word.split('=').next()?;
    // A word with one dash may be a value, and a variable is known only on the host.
    if !written.starts_with("--") || written == "--" || written.contains("$(") {
        return None;
    }
    let name = leading_name(written);
    // Unlike etcd, Kubernetes reads `_` as `-`.
    let flag = if program == ETCD { name.to_owned() } else { name.replace('_', "-") };
    let (cause, hint) = if known.shape(program, &flag).is_none() {
        let cause = format!("{program} {} has no flag {name}", text::join(known.release, "."));
        (
            cause,
            known.advice(program, &flag).unwrap_or_else(|| {
                "remove it, or see docs/config.md if a vendor's build has it".into()
            }),
        )
    } else if name != written {
        (format!("{name} of {program} lacks the = before its value"), format!("write {name}=VALUE"))
    } else {
        return None;
    };
    Some(Mistake { place: place()?, cause, hint, doubt: known.doubt.clone() })
}

/// Where the text `word` is in `value`.
fn path_of(word: &str, value: &Value) -> Option<Vec<String>> {
    if value == word {
        return Some(Vec::new());
    }
    parts(value).find_map(|(step, part)| Some([vec![step], path_of(word, part)?].concat()))
}
