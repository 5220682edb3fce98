//! Our etcd flags that 3.5 takes only under an experimental name, and 3.7 only under a new one.

use k8s_openapi::api::core::v1::Container;

use crate::config::image_numbers;
use crate::k8s::pod;

pub const CORRUPTION_CHECK: &str = "--experimental-initial-corrupt-check=true";
pub const WATCH_PROGRESS: &str = "--experimental-watch-progress-notify-interval=5s";

/// Our flag; its successor's name and value; and the text by which a user's value sets the same thing.
const SUCCESSORS: [[&str; 4]; 2] = [
    [CORRUPTION_CHECK, "--feature-gates", "InitialCorruptCheck=true", "InitialCorruptCheck"],
    [WATCH_PROGRESS, "--watch-progress-notify-interval", "5s", ""],
];

/// Renames our flags to suit the image. If the user sets the successor, drops ours: etcd refuses both.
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
