//! Starts and stops a component's temporary copy on this host.
//!
//! The copy is staged under a name that the kubelet skips, so starting it needs no disk space.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use walkdir::WalkDir;

use super::Spec;
use super::copy::{self, Derived};
use crate::config::Component;
use crate::host::containers::Containers;
use crate::host::process::Process;
use crate::host::{LocalHost, static_pod};
use crate::util::files;

const FINGERPRINT: &str = "bootkube.io/spec";

#[derive(Clone, Copy)]
pub struct CopyPod<'a> {
    pub host: &'a LocalHost,
    pub component: Component,
}

impl CopyPod<'_> {
    pub fn is_started(&self) -> bool {
        self.manifest().exists()
    }

    /// The index of the spec that the started copy was made from.
    pub fn spec_index(&self, fallback_specs: &[Spec]) -> Option<usize> {
        let is_running = |spec| self.derive(spec).is_ok_and(|copy| holds(&self.manifest(), &copy));
        if self.is_started() { fallback_specs.iter().position(is_running) } else { None }
    }

    /// The uid of the copy's pod, while it is started.
    pub fn pod(&self) -> Option<String> {
        static_pod::read(&self.manifest()).ok()?.metadata.uid
    }

    /// The copy's process, which appears a little after the start and ends a little after the stop.
    pub async fn process(&self, containers: &Containers) -> Option<Process> {
        containers.in_pods(self.component.name(), |pod| self.is_copy(pod)).await.ok()?.pop()
    }

    /// The processes of the self-hosted component.
    pub async fn self_hosted(&self, containers: &Containers) -> Result<Vec<Process>> {
        containers.in_pods(self.component.name(), |pod| !self.is_copy(pod)).await
    }

    /// Whether two self-hosted pods run at once, as happens only if a DaemonSet is replaced.
    pub async fn is_doubled(&self, containers: &Containers) -> bool {
        let pods = containers.count_pods(self.component.name(), |pod| !self.is_copy(pod)).await;
        pods.is_ok_and(|count| count > 1)
    }

    /// Stages a copy of `spec`, unless a copy is started.
    pub fn stage(&self, spec: &Spec) -> Result<()> {
        if !self.is_started()
            && let Some(pod) = self.prepare(&self.staged(), spec)?
        {
            static_pod::create(&self.staged(), pod)?;
        }
        Ok(())
    }

    /// Has the kubelet run a copy of `spec`, unless it runs this very one already.
    pub async fn start_copy(&self, spec: &Spec) -> Result<()> {
        if !self.is_started() {
            // If staging fails, start the copy that was staged earlier: it is better than none.
            let staged = self.stage(spec);
            return self.start_staged().or_else(|error| staged.and(Err(error)));
        }
        match self.prepare(&self.manifest(), spec)? {
            Some(pod) => static_pod::replace(&self.manifest(), pod).await,
            None => Ok(()),
        }
    }

    /// Starts the copy that lies ready, which takes no spec.
    pub fn start_staged(&self) -> Result<()> {
        if self.is_started() { Ok(()) } else { files::rename(self.staged(), self.manifest()) }
    }

    pub fn stop_copy(&self) -> Result<()> {
        files::rename(self.manifest(), self.staged())?;
        // The next start needs a new uid, as the kubelet may still be cleaning up this pod.
        static_pod::renew(&self.staged())
    }

    pub fn remove(&self) -> Result<()> {
        [self.manifest(), self.staged(), copy::mounts_folder(self.component)]
            .iter()
            .try_for_each(files::remove)
    }

    /// Writes what a copy of `spec` mounts, and returns its pod unless `path` holds that pod already.
    fn prepare(&self, path: &Path, spec: &Spec) -> Result<Option<Pod>> {
        let mut copy = self.derive(spec)?;
        write_mounts(&copy, &copy::mounts_folder(self.component))?;
        let is_there = holds(path, &copy);
        copy.pod.metadata.annotations = Some([(FINGERPRINT.into(), copy.fingerprint)].into());
        Ok((!is_there).then_some(copy.pod))
    }

    fn is_copy(&self, pod: &str) -> bool {
        pod.starts_with(&self.component.temporary_name())
    }

    fn derive(&self, spec: &Spec) -> Result<Derived> {
        copy::derive(self.component, spec, Some(self.host.node.address))
    }

    fn manifest(&self) -> PathBuf {
        self.host.static_pod_dir.join(format!("{}.yaml", self.component.temporary_name()))
    }

    fn staged(&self) -> PathBuf {
        self.host.static_pod_dir.join(format!(".{}.yaml", self.component.temporary_name()))
    }
}

fn holds(path: &Path, copy: &Derived) -> bool {
    fs::read_to_string(path).is_ok_and(|present| present.contains(&copy.fingerprint))
}

/// Writes and removes only what differs.
fn write_mounts(copy: &Derived, root: &Path) -> Result<()> {
    let present =
        WalkDir::new(root).into_iter().flatten().filter(|entry| !entry.file_type().is_dir());
    for entry in present {
        let is_wanted = match entry.path_is_symlink() {
            true => copy.links.iter().any(|(path, _)| path == entry.path()),
            false => copy.files.iter().any(|file| file.path == entry.path()),
        };
        if !is_wanted {
            files::remove(entry.path())?;
        }
    }
    copy.folders.iter().try_for_each(fs::create_dir_all)?;
    for file in &copy.files {
        files::write(&file.path, &file.bytes, file.mode)?;
    }
    for (path, target) in copy.links.iter().filter(|(path, _)| !path.is_symlink()) {
        fs::create_dir_all(files::folder_of(path))?;
        symlink(target, path)?;
    }
    Ok(())
}
