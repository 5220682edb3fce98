//! Reading and changing pods: their main container, and its flags.

use std::borrow::Cow;

use k8s_openapi::api::core::v1::{Container, HTTPGetAction, Pod, PodSpec};

/// The container of that name, or else the first.
pub fn main_container<'a>(spec: &'a PodSpec, name: &str) -> Option<&'a Container> {
    spec.containers.get(main_index(spec, name))
}

pub fn main_container_mut<'a>(spec: &'a mut PodSpec, name: &str) -> Option<&'a mut Container> {
    let index = main_index(spec, name);
    spec.containers.get_mut(index)
}

fn main_index(spec: &PodSpec, name: &str) -> usize {
    spec.containers.iter().position(|container| container.name == name).unwrap_or(0)
}

/// The images of a pod's containers, its init containers included.
pub fn images(pod: &PodSpec) -> impl Iterator<Item = &String> {
    pod.containers
        .iter()
        .chain(pod.init_containers.iter().flatten())
        .flat_map(|container| &container.image)
}

pub fn is_ready(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none() && has_condition(pod, "Ready")
}

pub fn has_ended(pod: &Pod) -> bool {
    matches!(phase(pod), Some("Succeeded" | "Failed"))
}

pub fn phase(pod: &Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

pub fn has_condition(pod: &Pod, name: &str) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == name && condition.status == "True")
}

pub fn http_probes(container: &Container) -> impl Iterator<Item = &HTTPGetAction> {
    let probes = [&container.startup_probe, &container.readiness_probe, &container.liveness_probe];
    probes.into_iter().filter_map(|probe| probe.as_ref()?.http_get.as_ref())
}

pub fn http_probes_mut(container: &mut Container) -> impl Iterator<Item = &mut HTTPGetAction> {
    let Container { startup_probe, readiness_probe, liveness_probe, .. } = container;
    let probes = [startup_probe, readiness_probe, liveness_probe];
    probes.into_iter().filter_map(|probe| probe.as_mut()?.http_get.as_mut())
}

/// Each `--name=value` or `--name value`. A flag that stands alone is `true`.
pub fn flags<'a>(
    words: impl IntoIterator<Item = &'a String>,
) -> impl Iterator<Item = (Cow<'a, str>, &'a str)> {
    let mut words = words.into_iter().peekable();
    std::iter::from_fn(move || {
        let (word, name) = words.find_map(|word| Some((word, flag_name(word)?)))?;
        let value = match word.split_once('=') {
            Some((_, value)) => value,
            None => words.next_if(|next| !next.starts_with('-')).map_or("true", String::as_str),
        };
        Some((name, value))
    })
}

/// Normalises a flag's name: Kubernetes reads `_` as `-`, and etcd accepts `-name` for `--name`.
fn flag_name(word: &str) -> Option<Cow<'_, str>> {
    let written = word.split('=').next()?;
    let name = written.strip_prefix('-')?.trim_start_matches('-');
    let is_usual = written.len() == name.len() + 2 && !name.contains('_');
    Some(if is_usual { written.into() } else { format!("--{}", name.replace('_', "-")).into() })
}

/// The value of the last flag of that name.
pub fn find_flag<'a>(words: impl IntoIterator<Item = &'a String>, name: &str) -> Option<&'a str> {
    flags(words).filter(|(found, _)| found == name).last().map(|(_, value)| value)
}

/// The flags of a container, wherever in `command` and `args` they stand.
pub trait Flags {
    fn flag(&self, name: &str) -> Option<&str>;
    fn set_flag(&mut self, name: &str, value: impl std::fmt::Display);
    fn remove_flag(&mut self, name: &str);
}

impl Flags for Container {
    fn flag(&self, name: &str) -> Option<&str> {
        find_flag(self.command.iter().chain(&self.args).flatten(), name)
    }

    fn set_flag(&mut self, name: &str, value: impl std::fmt::Display) {
        self.remove_flag(name);
        let last = if self.args.is_some() || self.command.is_none() {
            &mut self.args
        } else {
            &mut self.command
        };
        last.get_or_insert_default().push(format!("{name}={value}"));
    }

    fn remove_flag(&mut self, name: &str) {
        let mut follows_name = false;
        for words in [&mut self.command, &mut self.args].into_iter().flatten() {
            words.retain(|word| {
                let is_flag = flag_name(word).is_some_and(|found| found == name);
                let is_value = follows_name && !word.starts_with('-');
                follows_name = is_flag && !word.contains('=');
                !is_flag && !is_value
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn container(command: &str, args: &str) -> Container {
        let words = |text: &str| Some(text.split(' ').map(String::from).collect());
        Container { command: words(command), args: words(args), ..Container::default() }
    }

    #[test]
    fn a_flag_is_found_in_any_spelling_and_the_last_one_wins() {
        let found = container("run --a=1 --ab=2 --on --b", "3 --a 4");
        assert_eq!(
            ["--a", "--b", "--on", "--c"].map(|name| found.flag(name)),
            [Some("4"), Some("3"), Some("true"), None]
        );
    }

    #[test]
    fn setting_a_flag_removes_every_spelling_of_it() {
        let mut changed = container("run --a=1 --ab=2 --a", "3 --a --on");
        changed.set_flag("--a", 5);
        assert_eq!(changed, container("run --ab=2", "--on --a=5"));
    }
}
