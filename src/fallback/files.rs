//! What a component read of `files/` when it started, which is part of its spec.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Container;

use crate::k8s::pod::Flags;
use crate::util::files::{self, Tree};

/// Every file by its path. One with no content is read from the host as it is then.
pub type Files = BTreeMap<String, Option<ByteString>>;

const LARGEST: usize = 1 << 20;
/// PEM, the same in base64, and the API server's keys. Going back must never bring old ones back.
const MARKS_OF_KEYS: [&str; 3] = ["-----BEGIN", "LS0tLS1CRUdJT", "EncryptionConfiguration"];
/// A running API server follows changes of these.
const RELOADED: [&str; 2] = ["--authentication-config", "--authorization-config"];

/// As they were at `started`, for which `kept` stands in if a file has changed since.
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
            || MARKS_OF_KEYS.iter().any(|it| String::from_utf8_lossy(bytes).contains(it));
        let is_kept = named.contains(path) && bytes.len() <= LARGEST && !holds_keys();
        is_kept.then(|| ByteString(bytes.clone()))
    };
    tree.iter().map(|(path, bytes)| (path.clone(), content(path, bytes))).collect()
}

/// Those whose name is in `mentions`, or in a file that is.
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

/// Leaves to the host those that the running server may have taken up since it started.
pub fn follow_reloads(files: &mut Files, main: &Container) {
    for (path, content) in files {
        let is_it = |flag| main.flag(flag).is_some_and(|it| Path::new(it).ends_with(path));
        content.take_if(|_| RELOADED.into_iter().any(is_it));
    }
}

/// The first that the host no longer has as it was kept.
pub fn first_changed<'a>(kept: &'a Files, folder: &Path) -> Option<&'a str> {
    let differs = |path: &str, was: &ByteString| {
        !files::read(folder.join(path)).is_ok_and(|now| now == was.0)
    };
    let mut all = kept.iter().map(|(path, content)| (path.as_str(), content));
    all.find(|(path, was)| was.as_ref().is_some_and(|was| differs(path, was))).map(|it| it.0)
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
