//! Writes all that hosts would download to one file.
//!
//! It is first gathered in a folder beside that file, from which a run that was cut short goes on.

mod draft;
mod pull;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};

use self::draft::Draft;
use self::pull::Puller;
use crate::assets::Assets;
use crate::config::images::ImageName;
use crate::config::mirror::Mirror;
use crate::config::programs::{HostProgram, ProgramRelease, Supply, releases};
use crate::host::prepare::Depot;
use crate::host::site::{INDEX, SiteFile, SiteIndex, blob_path};
use crate::util::error::Hint;
use crate::util::files;
use crate::util::format::FORMAT;
use crate::util::hashing::sha256_of;
use crate::util::wait::{off_thread, telling};
use crate::util::{progress, say};

const IMAGES_AT_ONCE: usize = 4;

pub struct SiteOrder<'a> {
    pub assets: &'a Assets,
    /// Its mirror is where the programs come from.
    pub supply: Supply,
    pub architectures: BTreeSet<String>,
    /// Beside those of the assets.
    pub more_images: &'a [String],
}

impl SiteOrder<'_> {
    pub async fn write(&self, output: &Path) -> Result<SiteIndex> {
        let folder = &output.with_added_extension("partial");
        files::create_folder(folder)
            .with_context(|| format!("cannot write {}", folder.display()))
            .hint("choose an --output in a folder that you may write to")?;
        let mut index = SiteIndex {
            format: FORMAT,
            architectures: self.architectures.clone(),
            ..SiteIndex::default()
        };
        let puller = &Puller::new(&self.assets.downloads, folder, &self.architectures);
        let names = self.assets.images().into_iter().chain(self.more_images.iter().cloned());
        let names: BTreeSet<_> = names.map(|name| ImageName::parse(&name).to_string()).collect();
        let find = async |name: String| puller.find(ImageName::parse(&name)).await;
        let images = stream::iter(names).map(find).buffer_unordered(IMAGES_AT_ONCE).try_collect();
        let images: Vec<_> = images.await?;
        let layers: BTreeMap<_, _> = images.iter().flat_map(|it| it.layers.clone()).collect();
        let draft = Draft::open(folder, &layers)
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        let pulls = stream::iter(&images).map(|image| puller.pull(image, &draft));
        let pulls = pulls.buffer_unordered(IMAGES_AT_ONCE).try_collect::<()>();
        (index.programs, ()) = tokio::try_join!(self.fetch_programs(folder), pulls)?;
        index.images = images.into_iter().map(|it| (it.name.to_string(), it.image)).collect();
        progress::end();

        let blobs: BTreeSet<_> = self
            .architectures
            .iter()
            .flat_map(|it| index.blobs(it))
            .filter(|(_, digest)| !layers.contains_key(*digest))
            .map(|(_, digest)| blob_path(digest))
            .collect();
        let paths: Vec<_> = index.programs.keys().cloned().chain(blobs).collect();
        // The index comes last, so that a file that is cut off has none.
        let mut lists = index.layout();
        lists.insert(INDEX.into(), serde_json::to_vec_pretty(&index)?);
        let (gathered, file) = (SiteFile::open(folder)?, output.to_owned());
        say::step(format_args!("writing {}", output.display()));
        let write = off_thread(move || {
            draft.finish(&file, |out| gathered.write_archive(paths, &lists, out))
        });
        telling(|| format!("still writing {}", output.display()), write).await?;
        files::remove(folder).map(|()| index)
    }

    /// Returns the SHA-256 of each, by its path.
    async fn fetch_programs(&self, folder: &Path) -> Result<BTreeMap<String, String>> {
        let depot = Depot::open(&Mirror::parse(self.supply.mirror.as_deref())?).await?;
        let kubelet = ProgramRelease::new(HostProgram::Kubelet, &self.assets.facts.version);
        let mut sums = BTreeMap::new();
        for release in releases(&self.supply.wanted()).chain([kubelet]) {
            for architecture in &self.architectures {
                let path = release.path(architecture);
                let (file, expected) =
                    (folder.join(&path), self.supply.checksums(&release, architecture));
                let sum = match sha256_of(&file).ok().filter(|found| expected.contains(found)) {
                    Some(found) => found,
                    None => {
                        files::create_folder(files::folder_of(&file))?;
                        depot
                            .fetch(&release, architecture, &self.supply, &mut File::create(&file)?)
                            .await?
                    }
                };
                sums.insert(path, sum);
            }
        }
        Ok(sums)
    }
}
