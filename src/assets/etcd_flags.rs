//! Our flags for etcd that 3.5 takes only under an experimental name, and 3.7 only under another.

use k8s_openapi::api::core::v1::Container;

use crate::config::image_numbers;
use crate::k8s::pod;

pub const CORRUPTION_CHECK: &str = "--experimental-initial-corrupt-check=true";
pub const WATCH_PROGRESS: &str = "--experimental-watch-progress-notify-interval=5s";

/// Our flag; the name and value of its successor; and what a user's value holds if it sets the same.
const SUCCESSORS: [[&str; 4]; 2] = [
    [CORRUPTION_CHECK, "--feature-gates", "InitialCorruptCheck=true", "InitialCorruptCheck"],
    [WATCH_PROGRESS, "--watch-progress-notify-interval", "5s", ""],
];

/// Spells them for the container's image. Ours gives way to the user's, as etcd refuses both at once.
pub fn fix_up(etcd: &mut Container) {
    let needs_new_names = etcd.image.as_deref().and_then(image_numbers) >= Some([3, 7, 0]);
    for [ours, name, value, setting] in SUCCESSORS {
        let is_given = pod::flags(etcd.command.iter().chain(&etcd.args).flatten())
            .any(|(flag, given)| flag == name && given.contains(setting));
        let Some(words) = &mut etcd.command else { return };
        match words.iter().position(|word| word == ours) {
            Some(at) if is_given => drop(words.remove(at)),
            Some(at) if needs_new_names => words[at] = format!("{name}={value}"),
            _ => {}
        }
    }
}
