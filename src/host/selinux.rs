//! SELinux labels for the programs that bootkube installs. Errors show only when systemd runs the program.

use std::path::Path;

use super::program;

/// Gives a file the label that the policy has for its path.
pub fn restore_label(path: &Path) {
    label("restorecon", &[], path);
}

/// Older policies give /opt a label that systemd may not execute.
pub fn label_as_program(path: &Path) {
    label("chcon", &["--type=bin_t"], path);
}

fn label(tool: &str, flags: &[&str], path: &Path) {
    if Path::new("/sys/fs/selinux/enforce").exists() {
        let _ = program::run(tool, &[flags, &[&path.to_string_lossy()]].concat());
    }
}
