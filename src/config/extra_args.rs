//! The user's `extra-arg` flags, and how they merge with ours.

use anyhow::Result;

use super::flags::{self, Form, KUBELET, PROGRAMS, Rule};
use crate::util::error::{nearest, refuse};

#[derive(Debug)]
pub struct ExtraArgs(Vec<(String, String)>);

impl ExtraArgs {
    pub fn parse(given: &[String]) -> Result<Self> {
        given.iter().map(|text| parse_one(text)).collect::<Result<_>>().map(Self)
    }

    /// Each program and flag, in the order given.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(program, flag)| (program.as_str(), flag.as_str()))
    }

    /// Our flags for `program`, less those that the user replaces, and then the user's.
    pub fn merge(&self, program: &str, mut ours: Vec<String>) -> Vec<String> {
        let given = self.0.iter().filter(|(name, _)| name == program).map(|(_, flag)| flag);
        let is_pod = program != KUBELET;
        let mut theirs: Vec<_> =
            given.map(|flag| if is_pod { escape_dollars(flag) } else { flag.clone() }).collect();
        let replaced: Vec<_> = theirs.iter().map(|flag| flag_name(flag)).collect();
        for (list, rule) in
            flags::rules(program).filter(|(flag, _)| replaced.contains(&flag.to_string()))
        {
            let (source, form) = match rule {
                Rule::Keeps(form) => (list, form),
                Rule::Inherits(source) => (source, Form::Commas),
                _ => continue,
            };
            let mut kept = items(&ours, source);
            kept.retain(|item| !is_negated(program, &theirs, list, item));
            theirs = with_items(&theirs, list, &kept, form);
        }
        ours.retain(|flag| !replaced.contains(&flag_name(flag)));
        [ours, theirs].concat()
    }
}

/// Returns `flags` with each of `ours` added to the flag `list`, unless that turns it off as `-ITEM`.
///
/// Ours come last: the first issuer signs tokens, and the first authorizer may deny a request.
fn with_items(flags: &[String], list: &str, ours: &[&str], form: Form) -> Vec<String> {
    let mut all = items(flags, list);
    for &item in ours {
        let off = format!("-{item}");
        if all.contains(&off.as_str()) {
            all.retain(|&given| given != off);
        } else if !all.contains(&item) {
            all.push(item);
        }
    }
    let values = match form {
        Form::Commas => vec![all.join(",")],
        Form::Repeated => all.into_iter().map(String::from).collect(),
    };
    let others = flags.iter().filter(|flag| flag_name(flag) != list).cloned();
    others.chain(values.iter().map(|value| format!("{list}={value}"))).collect()
}

/// Whether a flag such as `--disable-admission-plugins` turns this item of `list` off.
fn is_negated(program: &str, flags: &[String], list: &str, item: &str) -> bool {
    flags::rules(program).any(|(flag, rule)| {
        matches!(rule, Rule::Negates(other) if other == list) && items(flags, flag).contains(&item)
    })
}

fn items<'a>(flags: &'a [String], list: &str) -> Vec<&'a str> {
    let values = flags.iter().filter_map(|flag| flag.strip_prefix(list)?.strip_prefix('='));
    values
        .flat_map(|value| value.split(','))
        .map(str::trim)
        .filter(|item| !item.is_empty())
        .collect()
}

// A flag's value may be a secret, so errors show only its name.
fn parse_one(text: &str) -> Result<(String, String)> {
    let (program, flag) = text.split_once('=').unwrap_or((text, ""));
    let name = flag_name(flag);
    if !PROGRAMS.contains(&program) {
        refuse!(
            "--extra-arg names no component: {program:?}";
            "write COMPONENT=--flag=value, as in {}=--v=2; the components are {}",
            nearest(program, PROGRAMS).unwrap_or_default(), PROGRAMS.join(", ")
        );
    }
    if !name.starts_with("--") || name.len() == 2 || name.contains(char::is_whitespace) {
        let name = name.split_whitespace().next().unwrap_or("flag").trim_start_matches('-');
        refuse!("--extra-arg for {program} is not one flag"; "write {program}=--{name}=VALUE");
    }
    if flag.contains('\0') {
        refuse!("--extra-arg {program}={name} holds a NUL character"; "remove it");
    }
    // Components read `_` in a name as `-`, and the cross-checks know only the latter.
    Ok((program.to_owned(), format!("{name}{}", &flag[name.len()..])))
}

/// In a pod's command, a kubelet reads `$$` as `$`. `$(NAME)` is left for it to expand.
fn escape_dollars(flag: &str) -> String {
    flag.replace('$', "$$").replace("$$(", "$(")
}

fn flag_name(flag: &str) -> String {
    flag.split_once('=').map_or(flag, |(name, _)| name).replace('_', "-")
}
