//! The flag that `apply`, `upgrade` and `rotate` share.

#[derive(clap::Args, Clone, Copy)]
#[command(about = None, long_about = None)]
pub struct BackupFirst {
    /// Take no backup before an upgrade or a rotation, as when backups are failing
    #[arg(long)]
    no_backup: bool,
}

impl BackupFirst {
    pub fn backs_up(self) -> bool {
        !self.no_backup
    }
}
