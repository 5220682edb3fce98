//! Raises and lowers a component's temporary copy on this host.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};

use super::{Spec, copy};
use crate::config::Component;
use crate::host::Host;
use crate::host::containers::Containers;
use crate::host::process::Process;
use crate::host::store::Store;
use crate::util::files::{self, PRIVATE};
use crate::util::yaml;

pub struct Cover<'a> {
    pub host: &'a Host,
    pub component: Component,
}

impl Cover<'_> {
    pub fn is_raised(&self) -> bool {
        self.manifest().exists()
    }

    /// Its process, which is there from a little after raising until a little after lowering.
    pub async fn process(&self, containers: &Containers) -> Option<Process> {
        let all = containers.named(self.component.name()).await.ok()?;
        all.into_iter().find(|process| process.has_variable(copy::VARIABLE))
    }

    /// Has the kubelet run the copy, unless it runs this very one already.
    pub fn raise(&self, store: &Store, running: Option<Process>) -> Result<()> {
        let spec = Spec::load(store, self.component)?
            .context("this host has no spec to make a copy from")?;
        let mut copy = copy::derive(self.component, &spec, Some(self.host.node.address))?;
        // The two may be on different disks, of which a power cut has spared one.
        let has_mounts = copy.folders.iter().all(|folder| folder.exists());
        if has_mounts
            && fs::read_to_string(self.manifest())
                .is_ok_and(|present| present.contains(&copy.fingerprint))
        {
            return Ok(());
        }
        files::remove(copy::mounts_folder(self.component))?;
        copy.files
            .iter()
            .try_for_each(|file| files::write(&file.path, &file.bytes, file.mode).map(drop))?;
        copy.folders.iter().try_for_each(fs::create_dir_all)?;
        // The time makes it a new pod to the kubelet, free of the last one's back-off.
        let raised = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let annotations =
            [("bootkube.io/spec".into(), copy.fingerprint), ("bootkube.io/raised".into(), raised)];
        copy.pod.metadata.annotations = Some(annotations.into());
        let replaced = running.filter(|_| self.is_raised());
        files::write(self.manifest(), yaml::to_string(&copy.pod)?, PRIVATE)?;
        // A kubelet stops no pod until it has reached the API.
        replaced.into_iter().for_each(Process::terminate);
        Ok(())
    }

    pub fn lower(&self) -> Result<()> {
        files::remove(self.manifest())?;
        files::remove(copy::mounts_folder(self.component))
    }

    fn manifest(&self) -> PathBuf {
        self.host.static_pod_dir.join(format!("{}.yaml", self.component.temporary_name()))
    }
}
