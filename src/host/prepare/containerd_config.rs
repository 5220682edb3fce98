//! Edits containerd's configuration in place, in whichever version it is written.

use anyhow::{Context, Result, anyhow};
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

use crate::host::runtime::PLUGIN_DIR;

#[derive(Default, PartialEq)]
pub struct Changes {
    /// Turn it on.
    pub cri: bool,
    pub systemd_cgroups: Option<bool>,
    /// Look in [`PLUGIN_DIR`].
    pub plugin_dir: bool,
    /// Unless the file names one.
    pub pause_image: Option<String>,
    pub keep_oom_scores: bool,
    pub withhold_devices: bool,
    /// The default runtime's name, if containerd has told it.
    pub handler: Option<String>,
}

struct Editor {
    config: DocumentMut,
    made: Vec<String>,
}

/// Returns the new text, and a few words on each change.
pub fn edit(text: &str, changes: &Changes) -> Result<(String, Vec<String>)> {
    // The parser's own words would quote a line, which may hold a registry's password.
    let config = text.parse::<DocumentMut>().map_err(|error| anyhow!("{}", error.message()))?;
    let mut editor = Editor { config, made: Vec::new() };
    if changes.cri {
        editor.turn_cri_on();
    }
    let (runtime, pause) = editor.sections();
    let under = |path: &[&'static str]| [&runtime[..], path].concat();
    if changes.plugin_dir {
        editor.look_for_plugins(&under(&["cni"]))?;
    }
    if let Some(image) = changes.pause_image.as_ref().filter(|_| editor.get(&pause).is_none()) {
        editor.set(&pause, image)?;
    }
    if changes.keep_oom_scores {
        editor.set(&under(&["restrict_oom_score_adj"]), true)?;
    }

    let name = changes.handler.as_deref().unwrap_or("runc");
    let handler =
        |path: &[&'static str]| [&under(&["containerd", "runtimes"]), &[name][..], path].concat();
    // A handler's entry replaces the built-in one whole.
    let is_entry_needed = changes.systemd_cgroups.is_some() || changes.withhold_devices;
    if is_entry_needed && editor.get(&handler(&["runtime_type"])).is_none() {
        editor.set(&handler(&["runtime_type"]), "io.containerd.runc.v2")?;
    }
    if changes.withhold_devices {
        editor.set(&handler(&["privileged_without_host_devices"]), true)?;
    }
    if let Some(systemd) = changes.systemd_cgroups {
        editor.set(&handler(&["options", "SystemdCgroup"]), systemd)?;
    }
    Ok((editor.config.to_string(), editor.made))
}

impl Editor {
    fn turn_cri_on(&mut self) {
        if let Some(off) = self.config.get_mut("disabled_plugins").and_then(Item::as_array_mut) {
            off.retain(|name| !name.as_str().is_some_and(|it| it.split('.').any(|it| it == "cri")));
            self.made.push("CRI is on".into());
        }
    }

    /// The table of the runtime's settings, and the key of the pause image.
    fn sections(&mut self) -> (Vec<&'static str>, Vec<&'static str>) {
        // A file that names no version is of the first, unless it is too empty to tell.
        let is_set = |item: &Item| item.as_array().is_none_or(|list| !list.is_empty());
        let names_plugins = ["plugins", "disabled_plugins", "required_plugins"]
            .iter()
            .any(|key| self.config.get(key).is_some_and(is_set));
        if !names_plugins {
            self.config.entry("version").or_insert(toml_edit::value(2));
        }
        let plugin = match self.get(&["version"]).and_then(Item::as_integer).unwrap_or(1) {
            ..=1 => "cri",
            2 => "io.containerd.grpc.v1.cri",
            _ => {
                let pause = ["plugins", "io.containerd.cri.v1.images", "pinned_images", "sandbox"];
                return (vec!["plugins", "io.containerd.cri.v1.runtime"], pause.into());
            }
        };
        (vec!["plugins", plugin], vec!["plugins", plugin, "sandbox_image"])
    }

    /// containerd refuses a file that has both the list and the single folder.
    fn look_for_plugins(&mut self, cni: &[&str]) -> Result<()> {
        let list = [cni, &["bin_dirs"]].concat();
        match self.get(&list).and_then(Item::as_array).filter(|dirs| !dirs.is_empty()) {
            Some(dirs) => {
                let others = dirs.iter().filter_map(Value::as_str).filter(|&it| it != PLUGIN_DIR);
                let dirs: Array = [PLUGIN_DIR].into_iter().chain(others).collect();
                self.set(&list, dirs)
            }
            None => self.set(&[cni, &["bin_dir"]].concat(), PLUGIN_DIR),
        }
    }

    fn get(&self, path: &[&str]) -> Option<&Item> {
        path.iter().try_fold(self.config.as_item(), |item, key| item.get(key))
    }

    fn set(&mut self, path: &[&str], value: impl Into<Value>) -> Result<()> {
        let (key, parents) = path.split_last().context("a setting has a name")?;
        let mut table: &mut dyn TableLike = self.config.as_table_mut();
        for parent in parents {
            let mut empty = Table::new();
            empty.set_implicit(true);
            if !table.contains_key(parent) {
                table.insert(parent, empty.into());
            }
            let child = table.get_mut(parent).and_then(Item::as_table_like_mut);
            table = child.with_context(|| format!("{parent} is not a table"))?;
        }
        let value = value.into();
        self.made.push(format!("{key} = {value}"));
        *table.entry(key).or_insert(Item::None) = value.into();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CRI: &str = "io.containerd.grpc.v1.cri";
    const RUNC: [&str; 5] = ["containerd", "runtimes", "runc", "options", "SystemdCgroup"];

    /// Returns the text, and a way to read a plugin's setting from it.
    fn edited(text: &str) -> (String, impl Fn(&str, &[&str]) -> String + use<>) {
        let changes = Changes {
            cri: true,
            systemd_cgroups: Some(true),
            plugin_dir: true,
            pause_image: Some("ours/\"pause\"".into()),
            ..Changes::default()
        };
        let text = edit(text, &changes).unwrap().0;
        assert_eq!(edit(&text, &changes).unwrap().0, text, "a second edit changes nothing");
        let read = Editor { config: text.parse().unwrap(), made: Vec::new() };
        let setting = move |plugin: &str, path: &[&str]| {
            let found = read.get(&[&["plugins", plugin], path].concat()).unwrap();
            found.as_str().map_or_else(|| found.to_string().trim().to_owned(), String::from)
        };
        (text, setting)
    }

    #[test]
    fn the_operators_settings_and_comments_stay() {
        let (text, setting) = edited(&format!(
            "version = 2\n[plugins.'{CRI}']\n# ours\nsandbox_image = 'theirs'\n\
             [plugins.'{CRI}'.cni]\nbin_dir = '/usr/lib/cni'\nconf_dir = '/etc/cni/net.d'\n"
        ));
        assert!(text.contains("# ours\n"));
        assert_eq!(setting(CRI, &["sandbox_image"]), "theirs");
        assert_eq!(setting(CRI, &["cni", "conf_dir"]), "/etc/cni/net.d");
        assert_eq!(setting(CRI, &["cni", "bin_dir"]), "/opt/cni/bin");
        assert_eq!(setting(CRI, &RUNC), "true");
    }

    #[test]
    fn no_file_and_dockers_file_become_version_2_with_cri_on() {
        for present in ["", "# Docker's\r\ndisabled_plugins = [\"cri\"]\r\n"] {
            let (text, setting) = edited(present);
            assert!(text.contains("version = 2") && !text.contains("[\"cri\"]"), "{text}");
            assert_eq!(setting(CRI, &["sandbox_image"]), "ours/\"pause\"");
            assert_eq!(
                setting(CRI, &[&RUNC[..3], &["runtime_type"]].concat()),
                "io.containerd.runc.v2"
            );
        }
    }

    #[test]
    fn each_version_gets_its_own_keys() {
        let (_, first) = edited("plugins = { cri = { cni = { bin_dir = '/usr/libexec/cni/' } } }");
        assert_eq!(first("cri", &["cni", "bin_dir"]), "/opt/cni/bin");
        assert_eq!(first("cri", &RUNC), "true");

        let runtime = "io.containerd.cri.v1.runtime";
        let (_, third) =
            edited(&format!("version = 3\n[plugins.'{runtime}'.cni]\nbin_dirs = ['/usr/lib/cni']"));
        assert_eq!(third(runtime, &["cni", "bin_dirs"]), r#"["/opt/cni/bin", "/usr/lib/cni"]"#);
        assert_eq!(
            third("io.containerd.cri.v1.images", &["pinned_images", "sandbox"]),
            "ours/\"pause\""
        );
    }

    #[test]
    fn a_broken_file_is_refused_without_being_quoted() {
        let error = edit("password = hunter2", &Changes::default()).unwrap_err();
        assert!(!format!("{error:?}").contains("hunter2"));
    }
}
