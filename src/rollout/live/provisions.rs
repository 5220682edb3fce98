//! Where the hosts of one `diff` or `apply` get their programs, by the config and the flags.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::Result;

use crate::assets::Assets;
use crate::config::mirror::Mirror;
use crate::config::programs::{HostProgram, ProgramRelease, Supply, go_architecture, releases};
use crate::host::prepare::Sources;
use crate::host::site::SiteFile;
use crate::util::layout::host::SENT_SITE;
use crate::util::say;
use crate::util::wait::{off_thread, telling};

pub struct Provisions {
    /// Its mirror is as the hosts see it.
    pub supply: Supply,
    /// The file or folder that this machine sends to the listed hosts.
    pub site: Option<SiteFile>,
    verified: RefCell<BTreeSet<String>>,
}

impl Provisions {
    pub fn of(assets: &Assets, local_mirror: Option<String>, flags: &Sources) -> Result<Self> {
        let of_config = Supply { mirror: local_mirror, ..Supply::default() };
        let mut supply =
            assets.downloads.supply.clone().overlaid(&of_config).overlaid(&flags.supply()?);
        let site = match Mirror::parse(supply.mirror.as_deref())? {
            Mirror::Local(path) if !assets.hosts.is_empty() => Some(SiteFile::open(&path)?),
            _ => None,
        };
        supply.mirror = site.as_ref().map(|_| SENT_SITE.into()).or(supply.mirror);
        Ok(Self { supply, site, verified: RefCell::default() })
    }

    /// All that a new host may lack.
    pub fn releases(&self, assets: &Assets) -> Vec<ProgramRelease> {
        let kubelet = ProgramRelease::new(HostProgram::Kubelet, &assets.facts.version);
        releases(&self.supply.wanted()).chain([kubelet]).collect()
    }

    /// Refuses a file that is damaged, or lacks what the assets need on machines of that architecture.
    pub async fn verify(&self, assets: &Assets, architecture: &str) -> Result<()> {
        let architecture = go_architecture(architecture).to_owned();
        let Some(site) =
            self.site.clone().filter(|_| !self.verified.borrow().contains(&architecture))
        else {
            return Ok(());
        };
        say::step(format_args!("checking {}", site.name));
        let programs: Vec<_> =
            self.releases(assets).iter().map(|release| release.path(&architecture)).collect();
        let (images, done) = (assets.offline_images(), architecture.clone());
        let verify = off_thread(move || site.verify(&[&*architecture].into(), &images, &programs));
        telling(|| "still checking the air-gap file".into(), verify).await?;
        self.verified.borrow_mut().insert(done);
        Ok(())
    }
}
