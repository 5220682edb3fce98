//! Sends a machine what it lacks of an air-gap file.

use std::collections::BTreeSet;
use std::io;

use anyhow::Result;
use tokio_util::io::SyncIoBridge;

use super::Machines;
use crate::config::programs::{ProgramRelease, go_architecture};
use crate::host::cri::NAMESPACE;
use crate::host::site::SiteFile;
use crate::util::layout::host::SENT_SITE;
use crate::util::say;
use crate::util::wait::off_thread;

const PIPE_SIZE: usize = 256 << 10;

impl Machines {
    pub async fn send_site(
        &self,
        target: &str,
        site: &SiteFile,
        releases: &[ProgramRelease],
    ) -> Result<()> {
        let root = self.root(target).await?;
        let list = format!(
            "uname -m; PATH=$PATH:/usr/local/bin:/opt/bin ctr --namespace {NAMESPACE} --connect-timeout 2s content ls --quiet 2>/dev/null || true"
        );
        let listed = root.output(&list, &b""[..]).await?;
        let mut lines = listed.lines();
        let architecture = go_architecture(lines.next().unwrap_or_default()).to_owned();
        let present: BTreeSet<_> = lines.map(String::from).collect();
        let programs: Vec<_> = releases.iter().map(|release| release.path(&architecture)).collect();

        say::step_of(target, format_args!("sending what it lacks of {}", site.name));
        let (reader, writer) = tokio::io::duplex(PIPE_SIZE);
        let (site, writer) = (site.clone(), SyncIoBridge::new(writer));
        let pack = off_thread(move || site.write_part(&architecture, &programs, &present, writer));
        let unpack = format!(
            "rm -rf {SENT_SITE}; mkdir -m 700 {SENT_SITE}; tar -xmf - -C {SENT_SITE}; cat >/dev/null"
        );
        let (packed, unpacked) = tokio::join!(pack, root.output(&unpack, reader));
        // If the machine has stopped reading, its own error says why.
        let is_cut = packed.as_ref().is_err_and(|it| {
            it.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe)
        });
        if is_cut { unpacked.map(drop).and(packed) } else { packed.and(unpacked.map(drop)) }
    }
}
