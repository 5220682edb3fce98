//! Gives containerd the images of an air-gap file, and pins them.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::{SiteFile, SiteIndex, blob_path};
use crate::config::programs::this_architecture;
use crate::host::cri::NAMESPACE;
use crate::host::images::HostImages;
use crate::host::program;
use crate::host::store::Store;
use crate::util::error::{Hint, refuse};
use crate::util::layout::host::SENT_SITE;
use crate::util::wait::{off_thread, telling};
use crate::util::{files, say};

/// The ids of the last two files, the newer first.
const RECORD: &str = "sites";

pub fn last_imported() -> Option<String> {
    imported().into_iter().next()
}

fn imported() -> Vec<String> {
    Store::host().load(RECORD).ok().flatten().unwrap_or_default()
}

/// An image that this host has already, with the same digest, is left out.
pub async fn import(site: &SiteFile, socket: &str) -> Result<()> {
    let Some(index) = site.index.clone() else { return Ok(()) };
    let images = HostImages::at(socket).await?;
    let present = images
        .list()
        .await
        .context("only containerd can take images from a file")
        .hint("load them by hand, and give a --mirror with programs alone")?;
    let has = |name: &str, digest: &str| {
        present.iter().any(|it| it.name == name && it.digest() == digest)
    };
    let mut new = SiteIndex::clone(&index);
    new.images.retain(|name, image| {
        image.blobs.contains_key(this_architecture()) && !has(name, &image.digest)
    });
    if !new.images.is_empty() {
        say::step(format_args!("importing {} images from {}", new.images.len(), site.name));
        let (site, socket) = (site.clone(), socket.to_owned());
        telling(
            || "still importing the images".into(),
            off_thread(move || feed_ctr(&site, &new, &socket)),
        )
        .await?;
    }
    let mut ids = imported();
    ids.insert(0, index.id());
    ids.dedup();
    ids.truncate(2);
    images.pin_site(&index.images, &index.id(), ids.get(1).map(String::as_str)).await?;
    Store::host().change(move |store| store.save(RECORD, &ids)).await?;
    // What was sent would otherwise take its space twice.
    if site.name == SENT_SITE { files::remove(format!("{SENT_SITE}/blobs")) } else { Ok(()) }
}

fn feed_ctr(site: &SiteFile, new: &SiteIndex, socket: &str) -> Result<()> {
    let ctr = program::find("ctr")
        .context("this host has no ctr")
        .hint("install it: it comes with containerd")?;
    let errors = tempfile::tempfile()?;
    let mut command = Command::new(ctr);
    command.args(["--address", socket, "--namespace", NAMESPACE, "images", "import", "-"]);
    let mut ctr =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(errors.try_clone()?).spawn()?;
    let blobs: BTreeSet<_> = new
        .blobs(this_architecture())
        .map(|(_, digest)| blob_path(digest))
        .filter(|path| site.has(path))
        .collect();
    let written =
        site.write_archive(blobs, &new.layout(), ctr.stdin.take().context("ctr has no input")?);
    if !ctr.wait()?.success() {
        let said = std::io::read_to_string(super::ReadAt(&errors, 0))?;
        refuse!("cannot import the images of {}: {}", site.name, said.lines().last().unwrap_or("ctr has failed"); "check this host's free space, and run the command again");
    }
    written
}
