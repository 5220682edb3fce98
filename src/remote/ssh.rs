//! The system's OpenSSH client, with one shared connection for each machine.
//!
//! No option here concerns host keys or identities, so the user's `ssh_config` alone decides those.
//!
//! The `openssh` crate would override their check of host keys. The connection reads our pipe, and so
//! ends even if this program is killed.

use std::cell::{Cell, OnceCell};
use std::fs::Permissions;
use std::io::{self, IsTerminal};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::timeout;

use crate::config::hosts::check_target;
use crate::util::error::{Hint, Problem, problem, refuse};
use crate::util::text::{join, printable};

/// Each command prints this line first. What comes before it is from the user's login scripts.
pub const MARK: &str = "bootkube-begins";

/// A bastion's sshd begins to drop new connections once ten are logging in.
const LOGINS_AT_ONCE: usize = 8;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
const PROMPT_TIMEOUT: Duration = Duration::from_secs(300);

const MASTER_OPTIONS: [&str; 6] = [
    "-oControlMaster=yes",
    "-oControlPersist=no",
    "-oClearAllForwardings=yes",
    "-oRemoteCommand=none",
    // A connection that is cut without a word fails within 30 s.
    "-oServerAliveInterval=5",
    "-oServerAliveCountMax=6",
];

/// What ssh says of a machine that is off or out of reach, directly or from a bastion.
const SILENCES: [&str; 5] =
    ["timed out", "No route to host", "Connection refused", "is unreachable", "Could not resolve"];

/// Marks the error of a machine that has not answered, as against one that has refused the login.
#[derive(Debug, thiserror::Error)]
#[error("cannot log in")]
pub struct Silent;

pub struct Ssh {
    config: Option<PathBuf>,
    sockets: OnceCell<TempDir>,
    logins: Cell<usize>,
    logging_in: Semaphore,
    terminal: Mutex<()>,
}

/// An open connection. Its remote end reads this process's pipe, and so ends even if this is killed.
pub struct Login {
    pub target: String,
    socket: PathBuf,
    _master: Child,
    /// Closed once the connection has ended.
    open: watch::Receiver<()>,
}

impl Ssh {
    pub fn new(config: Option<PathBuf>) -> Self {
        let logging_in = Semaphore::new(LOGINS_AT_ONCE);
        Self {
            config,
            logging_in,
            sockets: OnceCell::new(),
            logins: Cell::new(0),
            terminal: Mutex::new(()),
        }
    }

    /// All machines are first tried with no prompt. Those that need an answer then ask, one at a time.
    pub async fn log_in(&self, target: &str) -> Result<Login> {
        check_target(target)?;
        let quietly = async {
            let _turn = self.logging_in.acquire().await?;
            self.connect(target, &["-oBatchMode=yes"], LOGIN_TIMEOUT).await
        };
        match quietly.await {
            Err(error) if !error.is::<Silent>() && io::stdin().is_terminal() => {
                let _turn = self.terminal.lock().await;
                self.connect(target, &[], PROMPT_TIMEOUT).await
            }
            outcome => outcome,
        }
    }

    async fn connect(&self, target: &str, options: &[&str], limit: Duration) -> Result<Login> {
        let socket = self.new_socket()?;
        let mut ssh = client();
        ssh.args(self.config.iter().flat_map(|file| ["-F".as_ref(), file.as_os_str()]));
        ssh.args(MASTER_OPTIONS).args(options).arg("-S").arg(&socket);
        ssh.args(["--", target, &format!("echo; echo {MARK}; exec cat")]);
        let mut master = ssh.spawn().context("cannot run ssh").hint("install OpenSSH's client")?;
        let (stdout, mut stderr) =
            master.stdout.as_mut().zip(master.stderr.take()).context("ssh has no pipes")?;
        match timeout(limit, skip_to_mark(&mut BufReader::new(stdout))).await {
            Ok(Ok(true)) => {
                let (while_open, open) = watch::channel(());
                tokio::spawn(async move {
                    // A full pipe would stall the connection.
                    let _ = tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await;
                    drop(while_open);
                });
                Ok(Login { target: target.into(), socket, _master: master, open })
            }
            Ok(_) => {
                let mut said = Vec::new();
                let _ = timeout(LOGIN_TIMEOUT, stderr.read_to_end(&mut said)).await;
                Err(explain(target, &String::from_utf8_lossy(&said)))
            }
            Err(_) => Err(explain(target, "it has timed out")),
        }
    }

    fn new_socket(&self) -> Result<PathBuf> {
        if self.sockets.get().is_none() {
            // Each machine takes several descriptors, and the usual limit is 1,024.
            let maximum = getrlimit(Resource::Nofile).maximum;
            let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
            // $TMPDIR may be longer than a socket's path can be.
            let mut folder = tempfile::Builder::new();
            let folder = folder.prefix("bootkube-ssh-").permissions(Permissions::from_mode(0o700));
            let _ = self.sockets.set(folder.tempdir_in("/tmp")?);
        }
        let folder = self.sockets.get().context("there is no folder for ssh's sockets")?;
        Ok(folder.path().join(self.logins.replace(self.logins.get() + 1).to_string()))
    }
}

impl Login {
    /// Starts a line in the user's login shell, with all three streams piped.
    pub fn spawn(&self, line: &str) -> Result<Child> {
        self.shared().args(["--", "shared", line]).spawn().context("cannot run ssh")
    }

    pub async fn forward(&self, port: u16) -> Result<u16> {
        let local = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let ends = format!("127.0.0.1:{local}:127.0.0.1:{port}");
        let asked = self.shared().args(["-O", "forward", "-L", &ends, "shared"]).output().await?;
        if !asked.status.success() {
            let said = printable(String::from_utf8_lossy(&asked.stderr).trim());
            refuse!("cannot open a tunnel to {}: {said}", self.target; "run the command again");
        }
        Ok(local)
    }

    pub async fn ended(&self) {
        let _ = self.open.clone().changed().await;
    }

    /// If the connection has ended, this fails rather than open another.
    fn shared(&self) -> Command {
        let mut ssh = client();
        ssh.args(["-F", "/dev/null", "-oProxyCommand=false", "-S"]).arg(&self.socket);
        ssh
    }
}

fn client() -> Command {
    let mut ssh = Command::new("ssh");
    ssh.arg("-T")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    ssh
}

/// False if the output has ended with no [`MARK`].
pub async fn skip_to_mark(output: &mut (impl AsyncBufRead + Unpin)) -> io::Result<bool> {
    let mut line = Vec::new();
    while output.read_until(b'\n', &mut line).await? > 0 {
        if line.trim_ascii_end() == MARK.as_bytes() {
            return Ok(true);
        }
        line.clear();
    }
    Ok(false)
}

fn explain(target: &str, said: &str) -> anyhow::Error {
    if said.contains("HOST IDENTIFICATION HAS CHANGED") {
        return problem!(
            "cannot log in: its host key has changed";
            "if you have reinstalled it, remove the old key with `ssh-keygen -R`, and run `ssh {target}` once"
        );
    }
    let last: Vec<_> =
        said.lines().map(str::trim).filter(|line| !line.is_empty()).rev().take(3).collect();
    let cause = format!("{Silent}: {}", printable(&join(last.into_iter().rev(), " ")));
    if SILENCES.iter().any(|silence| said.contains(silence)) {
        let hint = "check that it is on, and that this machine can reach it".into();
        return anyhow::Error::new(Silent).context(Problem { cause, hint });
    }
    problem!("{cause}"; "make `ssh {target}` work from here, and run the command again")
}
