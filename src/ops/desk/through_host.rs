//! Has a listed control-plane host run a command that works only on such a host.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tempfile::NamedTempFile;

use super::Site;
use crate::assets::Assets;
use crate::host::LocalHost;
use crate::ops::backup::{BackupAccess, StoredBackup};
use crate::remote::{Errand, Machines, SshOptions};
use crate::util::error::{Hint, Problems, problem, refuse};
use crate::util::layout::asset;
use crate::util::{files, progress};

/// Where the host keeps a backup until it is sent. It may be too large for /run.
const BACKUP_ON_HOST: &str = "/var/lib/bootkube/backup-to-send.tar.gz";

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ThroughHost {
    /// Work over SSH, on a control-plane host of these assets' `hosts` [default: assets, unless this is such a host]
    #[arg(long, value_name = "DIR")]
    asset_dir: Option<PathBuf>,
    #[command(flatten)]
    ssh: SshOptions,
}

impl ThroughHost {
    pub fn is_wanted(&self) -> bool {
        let has_list = Path::new(asset::USUAL_DIR).join(asset::HOSTS).exists();
        self.asset_dir.is_some() || (has_list && LocalHost::load_control_plane().is_err())
    }

    /// Runs on the first host to answer, but never on the node `except`.
    pub async fn run(
        self,
        errand: Errand,
        except: Option<&str>,
        output: &mut impl Write,
    ) -> Result<()> {
        let dir = self.asset_dir.unwrap_or(asset::USUAL_DIR.into());
        let (assets, machines) = (&Assets::read(&dir)?, &Machines::new(self.ssh, Vec::new()));
        if assets.hosts.is_empty() {
            refuse!("{} lists no hosts", dir.display(); "run the command on a control-plane host, or add `hosts` to the config");
        }
        let site = Site { assets, machines };
        let ask = async |ssh: &str| match machines.survey(ssh).await?.installed {
            Some(it)
                if it.is_finished && site.is_cluster(&it.cluster) && Some(&*it.name) != except =>
            {
                Ok(ssh.to_owned())
            }
            _ => Err(
                problem!("{ssh} is not a host that can do this"; "list a control-plane host that is up"),
            ),
        };
        let mut answers: FuturesUnordered<_> =
            site.control_plane().map(|host| ask(&host.ssh)).collect();
        let mut failures = Problems::default();
        while let Some(answer) = answers.next().await {
            if let Some(ssh) = failures.check(answer) {
                let outcome = machines.run(&ssh, &errand, output).await;
                progress::end();
                return outcome;
            }
        }
        failures.finish()
    }

    /// The file appears only once it has been read back whole.
    pub async fn fetch_backup(self, path: &Path) -> Result<()> {
        let folder = files::folder_of(path);
        let staged = files::create_folder(folder).and_then(|()| NamedTempFile::new_in(folder));
        let mut staged = staged
            .with_context(|| format!("cannot write {}", path.display()))
            .hint("choose a folder that you may write to")?;
        let errand = Errand {
            result: Some(BACKUP_ON_HOST),
            ..Errand::of(["backup", "--output", BACKUP_ON_HOST])
        };
        self.run(errand, None, &mut staged).await?;
        StoredBackup::open(staged.path(), &BackupAccess::default()).await?.read(&mut io::sink())?;
        staged.as_file().sync_all()?;
        files::rename(staged.into_temp_path().keep()?, path)
    }
}
