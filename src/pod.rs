//! Reading and changing pods: their main container, and its flags.

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};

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

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

/// The value of the last `--name=value` or `--name value`. A flag that stands alone is `true`.
pub fn find_flag<'a>(words: impl IntoIterator<Item = &'a String>, name: &str) -> Option<&'a str> {
    let (mut words, mut found) = (words.into_iter().peekable(), None);
    while let Some(word) = words.next() {
        match word.strip_prefix(name) {
            Some("") => {
                found = Some(
                    words.next_if(|next| !next.starts_with('-')).map_or("true", String::as_str),
                )
            }
            Some(rest) => found = rest.strip_prefix('=').or(found),
            None => {}
        }
    }
    found
}

/// The flags of a container, wherever in `command` and `args` they stand.
pub trait Flags {
    fn flag(&self, name: &str) -> Option<&str>;
    fn set_flag(&mut self, name: &str, value: impl std::fmt::Display);
}

impl Flags for Container {
    fn flag(&self, name: &str) -> Option<&str> {
        find_flag(self.command.iter().chain(&self.args).flatten(), name)
    }

    fn set_flag(&mut self, name: &str, value: impl std::fmt::Display) {
        let mut follows_name = false;
        for words in [&mut self.command, &mut self.args].into_iter().flatten() {
            words.retain(|word| {
                let is_value =
                    std::mem::replace(&mut follows_name, word == name) && !word.starts_with('-');
                !is_value && word.split('=').next() != Some(name)
            });
        }
        let last = if self.args.is_some() || self.command.is_none() {
            &mut self.args
        } else {
            &mut self.command
        };
        last.get_or_insert_default().push(format!("{name}={value}"));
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
