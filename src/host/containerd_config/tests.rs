use std::collections::BTreeMap;

use super::*;
use crate::util::files::{self, PUBLIC};

const CRI: &str = "plugins.'io.containerd.grpc.v1.cri'";
const RUNTIME: &str = "plugins.'io.containerd.cri.v1.runtime'";
const SYSTEMD: Setting =
    Setting::Runtime(&["containerd", "runtimes", "runc", "options", "SystemdCgroup"]);
const KIND: Setting = Setting::Runtime(&["containerd", "runtimes", "runc", "runtime_type"]);
const BIN_DIR: Setting = Setting::Runtime(&["cni", "bin_dir"]);
const BIN_DIRS: Setting = Setting::Runtime(&["cni", "bin_dirs"]);

/// Makes every change for a containerd of that version, and reads back each file that changed.
fn edited(version: &str, given: &[(&str, &str)]) -> BTreeMap<String, File> {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in given {
        files::write(dir.path().join(name), text, PUBLIC).unwrap();
    }
    let runtime = Runtime {
        name: "containerd".into(),
        version: version.into(),
        default_handler: "runc".into(),
        plugin_dirs: vec!["/usr/lib/cni".into()],
        ..Runtime::default()
    };
    let changes = ConfigChanges {
        systemd_cgroups: Some(true),
        plugin_dir: true,
        pause_image: Some("ours/\"pause\"".into()),
        ..ConfigChanges::default()
    };
    let main = dir.path().join("config.toml");
    let mut config = Config::read(&main).unwrap();
    config.let_cri_load().unwrap();
    config.change(&changes, &runtime).unwrap();
    let mut changed = Vec::new();
    for file in config.changed_files() {
        files::write(&file.path, file.text(), PUBLIC).unwrap();
        changed.push(file.path.clone());
    }
    let name = |file: &File| file.path.strip_prefix(&dir).unwrap().display().to_string();
    let read = Config::read(&main).unwrap().0.into_iter();
    read.filter(|file| changed.contains(&file.path)).map(|file| (name(&file), file)).collect()
}

fn edited_alone(version: &str, text: &str) -> File {
    edited(version, &[("config.toml", text)]).remove("config.toml").unwrap()
}

fn value(file: &File, setting: Setting) -> String {
    let found = file.get(setting).map(Item::to_string).unwrap_or_default();
    file.get(setting).and_then(Item::as_str).unwrap_or(found.trim()).to_owned()
}

#[test]
fn the_operators_settings_and_comments_stay() {
    let file = edited_alone(
        "1.7.24",
        &format!(
            "version = 2\n[{CRI}]\n# ours\nsandbox_image = 'theirs'\n\
             [{CRI}.cni]\nbin_dir = '/usr/lib/cni' # why\nconf_dir = '/etc/cni/net.d'\n"
        ),
    );
    assert!(file.text().contains("# ours\n") && file.text().contains("# why\n"));
    assert_eq!(value(&file, Setting::PauseImage), "theirs");
    assert_eq!(value(&file, Setting::Runtime(&["cni", "conf_dir"])), "/etc/cni/net.d");
    assert_eq!([value(&file, BIN_DIR), value(&file, SYSTEMD)], ["/opt/cni/bin", "true"]);
}

#[test]
fn an_empty_file_and_dockers_file_become_version_2_with_cri_on() {
    for present in ["", "# Docker's\r\ndisabled_plugins = [\"cri\"]\r\n"] {
        let file = edited_alone("1.7.24", present);
        let text = file.text();
        assert!(text.contains("version = 2") && !text.contains("[\"cri\"]"), "{text}");
        assert_eq!(value(&file, Setting::PauseImage), "ours/\"pause\"");
        assert_eq!(value(&file, KIND), "io.containerd.runc.v2");
    }
}

#[test]
fn a_main_file_with_no_version_takes_that_of_its_import() {
    let changed = edited("1.7.24", &[("config.toml", "imports = ['a']"), ("a", "version = 2")]);
    assert!(changed["config.toml"].text().contains("io.containerd.grpc.v1.cri"));
}

#[test]
fn each_version_of_the_file_gets_its_own_keys() {
    let first = edited_alone("1.6.0", "plugins = { cri = { cni = { bin_dir = '/usr/lib/cni' } } }");
    assert!(!first.text().contains("grpc"));
    assert_eq!([value(&first, BIN_DIR), value(&first, SYSTEMD)], ["/opt/cni/bin", "true"]);

    let third = edited_alone("2.0.5", "version = 3").text();
    assert!(third.contains("[plugins.\"io.containerd.cri.v1.runtime\".cni]\nbin_dir ="), "{third}");
    assert!(third.contains("[plugins.\"io.containerd.cri.v1.images\".pinned_images]\nsandbox ="));
}

#[test]
fn from_containerd_2_1_the_list_of_plugin_folders_replaces_the_single_one() {
    for present in ["bin_dir = '/usr/lib/cni'", "bin_dir = ''\nbin_dirs = ['/usr/lib/cni']"] {
        let file = edited_alone("v2.1.9", &format!("version = 3\n[{RUNTIME}.cni]\n{present}"));
        assert_eq!(value(&file, BIN_DIRS), r#"["/opt/cni/bin", "/usr/lib/cni"]"#);
        assert!(file.get(BIN_DIR).is_none());
    }
}

#[test]
fn the_obsolete_cgroup_key_and_a_disabled_cri_go_from_any_file() {
    let changed = edited(
        "1.7.24",
        &[
            (
                "config.toml",
                &format!("version = 2\nimports = ['off']\n[{CRI}]\nsystemd_cgroup = true"),
            ),
            ("off", "disabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.nri.v1.nri']"),
        ],
    );
    assert!(!changed["config.toml"].text().contains("systemd_cgroup"));
    assert!(!changed["off"].text().contains("v1.cri") && changed["off"].text().contains("v1.nri"));
}

#[test]
fn containerd_1_has_its_settings_put_in_the_last_import_with_a_cri_section() {
    let registry = format!("[{CRI}.registry]\nconfig_path = '/etc/containerd/certs.d'");
    let changed = edited(
        "1.7.24",
        &[
            ("config.toml", &format!("version = 2\nimports = ['conf.d/*.toml']\n{registry}")),
            ("conf.d/a.toml", &format!("imports = ['../config.toml']\n{registry}")),
            ("conf.d/b.toml", &registry),
            ("conf.d/c.toml", "oom_score = 0"),
            ("conf.d/d.toml.old", &registry),
        ],
    );
    assert_eq!(Vec::from_iter(changed.keys()), ["conf.d/b.toml"]);
    assert_eq!(value(&changed["conf.d/b.toml"], SYSTEMD), "true");
}

#[test]
fn containerd_2_has_each_setting_changed_in_the_last_file_that_has_it() {
    let runc = format!("[{CRI}.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'");
    let changed = edited(
        "2.1.9",
        &[
            ("config.toml", "version = 3\nimports = ['old.toml', 'other.toml']"),
            ("old.toml", &format!("version = 2\n{runc}\noptions.SystemdCgroup = false")),
            ("other.toml", &format!("version = 2\n[{CRI}]\nsandbox_image = 'theirs'")),
        ],
    );
    assert_eq!(Vec::from_iter(changed.keys()), ["config.toml", "old.toml"]);
    assert_eq!(value(&changed["old.toml"], SYSTEMD), "true");
    let main = &changed["config.toml"];
    assert!(main.get(BIN_DIRS).is_some());
    assert!(
        [SYSTEMD, KIND, Setting::PauseImage].iter().all(|&setting| main.get(setting).is_none())
    );
}

#[test]
fn a_broken_file_is_named_without_being_quoted() {
    let dir = tempfile::tempdir().unwrap();
    files::write(dir.path().join("config.toml"), "imports = ['auth.toml']", PUBLIC).unwrap();
    files::write(dir.path().join("auth.toml"), "password = hunter2", PUBLIC).unwrap();
    let error = format!("{:?}", Config::read(&dir.path().join("config.toml")).err().unwrap());
    assert!(error.contains("auth.toml") && !error.contains("hunter2"), "{error}");
}
