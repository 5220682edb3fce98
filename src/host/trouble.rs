//! Why a static pod is not doing its work, as far as this host can tell with no API.

use super::{logs, systemd};
use crate::util::error::problem;

pub fn of_static_pod(pod: &str, container: &str, file: &str) -> anyhow::Error {
    let indented =
        |lines: Vec<String>| lines.iter().map(|line| format!("\n    {line}")).collect::<String>();
    // A program that the runtime cannot start leaves empty logs, and the kubelet has the cause.
    match logs::last_words(pod, container).filter(|words| !words.lines.is_empty()) {
        Some(logs::LastWords { restarts, lines, .. }) => {
            let state = if restarts == 0 {
                "is not ready".into()
            } else {
                format!("was restarted {restarts} times")
            };
            problem!("container {container} {state}; its last lines:{}", indented(lines); "correct {file}, and run the command again")
        }
        None => problem!(
            "container {container} has not started; the kubelet's last errors:{}", indented(systemd::last_lines(systemd::KUBELET));
            "see `journalctl -u kubelet`, and check the image and the command in {file}"
        ),
    }
}
