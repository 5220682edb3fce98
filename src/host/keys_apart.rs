//! Each component's own copy of the `tls` folder, which lacks the keys that it has no use for.
//!
//! Mounting single files would not do, as a pod would never see one that is replaced.

use anyhow::Result;

use crate::assets;
use crate::config::flags::{API_SERVER, ETCD, MANAGER, SCHEDULER};
use crate::pki::readers::{folder, is_for};
use crate::util::files::{self, Tree};

/// Updates the copies from this host's `tls` folder.
pub fn refresh() -> Result<()> {
    let tls = super::read_tls()?;
    [API_SERVER, MANAGER, SCHEDULER, ETCD]
        .into_iter()
        .try_for_each(|program| copy(&tls, program, &folder(program)))
}

fn copy(tls: &Tree, program: &str, folder: &str) -> Result<()> {
    // In reverse order, a key is written before its certificate.
    for (file, bytes) in tls.iter().rev().filter(|(file, _)| is_for(program, file)) {
        files::write(format!("{folder}/{file}"), bytes, assets::mode(file, bytes))?;
    }
    let gone = files::read_tree(folder, |file| !tls.contains_key(file))?;
    gone.keys().try_for_each(|file| files::remove(format!("{folder}/{file}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::revision::tests::sample;

    #[test]
    fn the_scheduler_gets_no_key_but_its_own_and_the_operators() {
        let private = sample().private.unwrap();
        let mut policy = private.policy().unwrap();
        let mut tls = private.tls;
        policy.subjects.add_host("a", &[]);
        policy.issue(&mut tls, crate::pki::Renew::Due, std::time::SystemTime::now()).unwrap();
        tls.extend(["mine.key", "etcd/ca-spare.key"].map(|it| (it.into(), Vec::new())));
        let dir = tempfile::tempdir().unwrap();
        let copied = |tls: &Tree| {
            copy(tls, SCHEDULER, dir.path().to_str().unwrap()).unwrap();
            let is_secret = |file: &str| file.ends_with(".key") || file.ends_with(".yaml");
            files::read_tree(dir.path(), is_secret).unwrap().into_keys().collect::<Vec<_>>()
        };
        assert_eq!(copied(&tls), ["mine.key", "scheduler.key"]);
        tls.remove("mine.key");
        assert_eq!(copied(&tls), ["scheduler.key"]);
    }
}
