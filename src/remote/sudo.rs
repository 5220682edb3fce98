//! Runs scripts as root: by the login itself, or by sudo with or without a password.

use std::cell::Cell;
use std::io::Write;

use anyhow::{Context, Result};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::OnceCell;

use super::ssh::{Login, MARK, skip_to_mark};
use crate::host::program;
use crate::util::error::{Hint, describe, problem, refuse};
use crate::util::text::{printable, shell_quote};
use crate::util::wait::off_thread;

const PROMPT: &str = "The password for sudo on the hosts: ";

/// ssh's own exit status, when the connection fails.
const CUT_OFF: i32 = 255;

/// Asked for once, when the first machine needs it. The error is kept as text.
#[derive(Default)]
pub struct SudoPassword(OnceCell<Result<String, String>>);

/// A login, and its way to root.
pub struct Root {
    pub login: Login,
    /// The words before `sh`.
    prefix: &'static str,
    /// The start of each script's input, which sudo takes as the password.
    first_line: String,
    pub has_binary: Cell<bool>,
}

/// How a script has ended. `said` holds the lines of its error output that the caller has kept.
pub struct Ended {
    pub is_ok: bool,
    pub said: Vec<String>,
}

impl SudoPassword {
    async fn get(&self) -> Result<&String> {
        let ask = || match std::env::var_os("SUDO_ASKPASS") {
            Some(helper) => {
                Ok(program::run(helper, &[PROMPT])?.lines().next().unwrap_or_default().into())
            }
            None => {
                rpassword::prompt_password(PROMPT).context("there is no terminal at which to ask")
            }
        };
        let asked =
            self.0.get_or_init(async || off_thread(ask).await.map_err(|it| describe(&it))).await;
        asked.as_ref().map_err(|why| {
            problem!("sudo wants a password, but {why}"; "set SUDO_ASKPASS to a program that prints it, or allow sudo with no password")
        })
    }
}

impl Root {
    pub async fn of(login: Login, password: &SudoPassword) -> Result<Self> {
        let mut root =
            Self { login, prefix: "", first_line: String::new(), has_binary: Cell::new(false) };
        // -k ignores a password that sudo remembers, which could run out halfway.
        for prefix in ["", "sudo -k -n "] {
            root.prefix = prefix;
            let ended = root.try_it().await?;
            if ended.is_ok {
                return Ok(root);
            }
            if !prefix.is_empty()
                && !ended
                    .said
                    .iter()
                    .any(|line| line.contains("password") || line.contains("authentication"))
            {
                return Err(no_root(&ended));
            }
        }
        (root.prefix, root.first_line) =
            ("sudo -k -S -p '' ", format!("{}\n", password.get().await?));
        let ended = root.try_it().await?;
        if ended.is_ok { Ok(root) } else { Err(no_root(&ended)) }
    }

    async fn try_it(&self) -> Result<Ended> {
        self.run("test $(id -u) = 0", &b""[..], &mut std::io::sink(), |_| true).await
    }

    /// The output of a script that must succeed.
    pub async fn output(&self, script: &str, input: impl AsyncRead + Unpin) -> Result<String> {
        let mut output = Vec::new();
        let Ended { is_ok, said } = self.run(script, input, &mut output, |_| true).await?;
        if !is_ok {
            refuse!("{}: {}", self.login.target, said.join(" "); "correct that on the host, and run the command again");
        }
        Ok(String::from_utf8_lossy(&output).into())
    }

    /// `script` is one line, as not every login shell takes more. `keep` hears each line of its errors.
    pub async fn run(
        &self,
        script: &str,
        input: impl AsyncRead + Unpin,
        output: &mut impl Write,
        mut keep: impl FnMut(&str) -> bool,
    ) -> Result<Ended> {
        let script = shell_quote(&format!("echo; echo {MARK}; {script}"));
        let mut ssh = self.login.spawn(&format!("env LC_ALL=C {}sh -ec {script}", self.prefix))?;
        let pipes = ssh.stdin.take().zip(ssh.stdout.take()).zip(ssh.stderr.take());
        let ((mut stdin, stdout), stderr) = pipes.context("ssh has no pipes")?;
        let send = async move {
            // If the script stops reading, its exit status says why.
            let _ = tokio::io::copy(&mut self.first_line.as_bytes().chain(input), &mut stdin).await;
            let _ = stdin.shutdown().await;
            anyhow::Ok(())
        };
        let receive = async {
            let mut stdout = BufReader::new(stdout);
            skip_to_mark(&mut stdout).await?;
            while let bytes @ [_, ..] = stdout.fill_buf().await? {
                output.write_all(bytes)?;
                let length = bytes.len();
                stdout.consume(length);
            }
            Ok(())
        };
        let listen = async {
            let (mut lines, mut said) = (BufReader::new(stderr).split(b'\n'), Vec::new());
            while let Some(line) = lines.next_segment().await? {
                let line = printable(String::from_utf8_lossy(&line).trim_end());
                said.extend(keep(&line).then_some(line));
            }
            Ok(said)
        };
        let ((), (), said) = tokio::try_join!(send, receive, listen)?;
        match ssh.wait().await?.code() {
            None | Some(CUT_OFF) => None
                .context(format!("the connection to {} was cut", self.login.target))
                .hint("run the command again"),
            code => Ok(Ended { is_ok: code == Some(0), said }),
        }
    }
}

fn no_root(ended: &Ended) -> anyhow::Error {
    let said =
        ended.said.iter().find(|line| !line.is_empty() && !line.contains("unable to resolve host"));
    problem!(
        "cannot become root: {}", said.map_or("sudo has failed", String::as_str);
        "log in as root, or as a user who may run any command with sudo"
    )
}
