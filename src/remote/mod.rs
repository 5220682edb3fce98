//! Other machines, over SSH. That only puts bootkube on a machine and takes it off.

mod binary;
mod delivery;
mod errand;
mod ssh;
mod sudo;
mod survey;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;
use futures::future::join_all;
use tokio::sync::SetOnce;

pub use self::errand::{Errand, HostCheck, Readying};
pub use self::ssh::Silent;
use self::ssh::Ssh;
use self::sudo::{Root, SudoPassword};
pub use self::survey::{Installed, Survey};
use crate::util::error::{Problem, describe, hint_of, problem};

#[derive(clap::Args, Default)]
#[command(about = None, long_about = None)]
pub struct SshOptions {
    /// Have ssh read this file in place of ~/.ssh/config
    #[arg(long, value_name = "FILE")]
    pub ssh_config: Option<PathBuf>,
}

/// The machines that one command has logged in to. Each has one connection, which ends with this value.
pub struct Machines {
    ssh: Ssh,
    password: SudoPassword,
    binaries: Vec<PathBuf>,
    /// By SSH target. A failure is kept too, so that nobody is asked or waited for twice.
    roots: RefCell<BTreeMap<String, Result<Rc<Root>, Refusal>>>,
    warnings: RefCell<BTreeSet<String>>,
    /// The machine that carries the tunnel to the API.
    tunnelled: SetOnce<Rc<Root>>,
}

/// Why a login has failed.
#[derive(Clone)]
struct Refusal {
    cause: String,
    hint: String,
    is_silence: bool,
}

impl Machines {
    /// `binaries` are the user's builds of bootkube, to send in place of this program.
    pub fn new(options: SshOptions, binaries: Vec<PathBuf>) -> Self {
        let (ssh, password) = (Ssh::new(options.ssh_config), SudoPassword::default());
        Self {
            ssh,
            password,
            binaries,
            roots: RefCell::default(),
            warnings: RefCell::default(),
            tunnelled: SetOnce::new(),
        }
    }

    /// Returns a port on this machine's loopback that leads to `port` on the target's.
    pub async fn tunnel(&self, target: &str, port: u16) -> Result<u16> {
        let root = self.root(target).await?;
        let _ = self.tunnelled.set(root.clone());
        root.login.forward(port).await
    }

    /// Ends `work` if the tunnel is cut, as it would else wait for an API that cannot come back.
    pub async fn unless_cut<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let cut = async {
            let login = &self.tunnelled.wait().await.login;
            login.ended().await;
            problem!("the SSH connection to {} has ended", login.target; "run the command again: it goes on where it stopped")
        };
        tokio::select! {
            outcome = work => outcome,
            error = cut => Err(error),
        }
    }

    /// Deletes the programs that were sent. One that is left is harmless, and the next run replaces it.
    pub async fn tidy(&self) {
        let roots: Vec<_> = self.roots.borrow().values().flatten().cloned().collect();
        join_all(roots.iter().map(|root| binary::remove(root))).await;
    }

    async fn root(&self, target: &str) -> Result<Rc<Root>> {
        let known = self.roots.borrow().get(target).cloned();
        let root = match known {
            Some(root) => root,
            None => {
                let log_in =
                    async { Root::of(self.ssh.log_in(target).await?, &self.password).await };
                let root = log_in.await.map(Rc::new).map_err(|error| Refusal {
                    cause: format!("{target}: {}", describe(&error)),
                    hint: hint_of(&error).unwrap_or("run the command again").into(),
                    is_silence: error.is::<Silent>(),
                });
                self.roots.borrow_mut().insert(target.into(), root.clone());
                root
            }
        };
        root.map_err(|Refusal { cause, hint, is_silence }| match is_silence {
            true => anyhow::Error::new(Silent).context(Problem { cause, hint }),
            false => Problem { cause, hint }.into(),
        })
    }
}
