//! What a component read of `files/` when it started, which is part of its spec.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Container, PodSpec};

use crate::k8s::pod::Flags;
use crate::util::files::{self, Tree};
use crate::util::layout::host::FILES;

/// Every file by its path. A file with no content is not kept: a copy reads the host's current one.
pub type Files = BTreeMap<String, Option<ByteString>>;

const MAX_KEPT_BYTES: usize = 1 << 20;
/// Marks of PEM, PEM in base64, and encryption keys. Keys are never kept, so going back restores no old key.
const KEY_MARKERS: [&str; 3] = ["-----BEGIN", "LS0tLS1CRUdJT", "EncryptionConfiguration"];
/// A running API server reloads the files of these flags.
const RELOADED_FLAGS: [&str; 2] = ["--authentication-config", "--authorization-config"];

/// The files as they were at `started`. A file that has changed since is taken from `kept`.
pub fn read_by(
    main: &Container,
    folder: &Path,
    started: SystemTime,
    kept: &Files,
) -> Result<Files> {
    let mut found = select(&files::read_tree(folder, |_| true)?, serde_json::to_string(main)?);
    for (path, content) in &mut found {
        let changed = Duration::from_secs(folder.join(path).metadata()?.ctime().unsigned_abs());
        if SystemTime::UNIX_EPOCH + changed > started {
            *content = kept.get(path).cloned().flatten();
        }
    }
    Ok(found)
}

fn select(tree: &Tree, mentions: String) -> Files {
    let named = named_in(tree, mentions);
    let content = |path: &String, bytes: &Vec<u8>| {
        let holds_keys =
            || KEY_MARKERS.iter().any(|mark| String::from_utf8_lossy(bytes).contains(mark));
        let is_kept = named.contains(path) && bytes.len() <= MAX_KEPT_BYTES && !holds_keys();
        is_kept.then(|| ByteString(bytes.clone()))
    };
    tree.iter().map(|(path, bytes)| (path.clone(), content(path, bytes))).collect()
}

/// The files that are named in `mentions`, directly or through another named file.
pub fn named_in(tree: &Tree, mut mentions: String) -> BTreeSet<String> {
    let mut named = BTreeSet::new();
    let name = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
    while let Some((path, bytes)) =
        tree.iter().find(|(path, _)| !named.contains(*path) && mentions.contains(&name(path)))
    {
        named.insert(path.clone());
        mentions += &String::from_utf8_lossy(bytes);
    }
    named
}

/// The files that a static pod reads: those that it mounts and names, and all of a subfolder that it mounts.
pub fn read_by_pod(tree: &Tree, pod: &PodSpec) -> BTreeSet<String> {
    let named = named_in(tree, serde_json::to_string(pod).unwrap_or_default());
    let mounts = || pod.volumes.iter().flatten().filter_map(|volume| volume.host_path.as_ref());
    let is_read = |file: &&String| {
        let path = Path::new(FILES).join(file);
        let mut holding = mounts().filter(|mount| path.starts_with(&mount.path));
        holding.any(|mount| named.contains(*file) || !Path::new(FILES).starts_with(&mount.path))
    };
    tree.keys().filter(is_read).cloned().collect()
}

/// Drops the content of files that the server may have reloaded, so that a copy reads the host's.
pub fn follow_reloads(files: &mut Files, main: &Container) {
    for (path, content) in files {
        let names_file =
            |flag| main.flag(flag).is_some_and(|value| Path::new(value).ends_with(path));
        content.take_if(|_| RELOADED_FLAGS.into_iter().any(names_file));
    }
}

/// The first kept file that has since changed on the host.
pub fn first_changed<'a>(kept: &'a Files, folder: &Path) -> Option<&'a str> {
    let differs = |path: &str, was: &ByteString| {
        !files::read(folder.join(path)).is_ok_and(|now| now == was.0)
    };
    let changed =
        kept.iter().find(|(path, was)| was.as_ref().is_some_and(|was| differs(path, was)));
    changed.map(|(path, _)| path.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn main(flags: &[&str]) -> Container {
        Container {
            args: Some(flags.iter().map(|&it| it.into()).collect()),
            ..Container::default()
        }
    }

    fn with_content(files: &Files) -> Vec<&str> {
        files.iter().filter(|(_, it)| it.is_some()).map(|(path, _)| path.as_str()).collect()
    }

    #[test]
    fn a_static_pod_reads_what_it_mounts_and_names_and_all_of_a_subfolder() {
        let tree = ["a.conf", "ca.crt", "web/b", "web/c"].map(|file| (file.into(), vec![])).into();
        let read = |mounted: &str| {
            let container = serde_json::json!({"name": "x", "args": ["/in/a.conf", "/tls/ca.crt"]});
            let volume = serde_json::json!({"name": "x", "hostPath": {"path": mounted}});
            let pod = serde_json::json!({"containers": [container], "volumes": [volume]});
            Vec::from_iter(read_by_pod(&tree, &serde_json::from_value(pod).unwrap()))
        };
        assert_eq!(read("/etc/kubernetes/tls"), [""; 0]);
        assert_eq!(read("/etc/kubernetes/files/a.conf"), ["a.conf"]);
        assert_eq!(read("/etc/kubernetes/files/web/"), ["web/b", "web/c"]);
        assert_eq!(read("/etc/kubernetes/files")[..2], ["a.conf", "ca.crt"]);
    }

    #[test]
    fn what_is_named_is_kept_as_it_was_at_the_start_but_never_a_key() {
        let dir = tempfile::tempdir().unwrap();
        let write = |path, text| files::write(dir.path().join(path), text, files::PUBLIC).unwrap();
        write("admission.yaml", "path: pods/security.yaml, ca: ca.crt");
        write("pods/security.yaml", "strict");
        write("ca.crt", "-----BEGIN CERTIFICATE-----");
        write("users.yaml", "anonymous");
        write("unused.yaml", "");
        let main =
            main(&["--admission=/f/admission.yaml", "--authentication-config=/f/users.yaml"]);
        let mut kept = read_by(&main, dir.path(), SystemTime::now(), &Files::new()).unwrap();
        assert_eq!(with_content(&kept), ["admission.yaml", "pods/security.yaml", "users.yaml"]);
        assert_eq!((kept.len(), first_changed(&kept, dir.path())), (5, None));

        write("pods/security.yaml", "broken");
        assert_eq!(read_by(&main, dir.path(), SystemTime::UNIX_EPOCH, &kept).unwrap(), kept);
        assert_eq!(first_changed(&kept, dir.path()), Some("pods/security.yaml"));
        follow_reloads(&mut kept, &main);
        assert_eq!(with_content(&kept), ["admission.yaml", "pods/security.yaml"]);
    }
}
