//! Flags of the user's own for a component.

use anyhow::Result;

use super::flags::{KUBELET, PROGRAMS};
use crate::util::error::{nearest, refuse};

#[derive(Debug)]
pub struct ExtraArgs(Vec<(String, String)>);

impl ExtraArgs {
    pub fn parse(given: &[String]) -> Result<Self> {
        given.iter().map(|text| parse_one(text)).collect::<Result<_>>().map(Self)
    }

    /// Our flags for `program`, less those that the user replaces, and then the user's.
    pub fn merge(&self, program: &str, mut flags: Vec<String>) -> Vec<String> {
        let extra = || self.0.iter().filter(|(name, _)| name == program).map(|(_, flag)| flag);
        flags.retain(|ours| !extra().any(|theirs| flag_name(theirs) == flag_name(ours)));
        let is_pod = program != KUBELET;
        flags.extend(extra().map(|flag| if is_pod { escape_dollars(flag) } else { flag.clone() }));
        flags
    }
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
