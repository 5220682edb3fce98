//! The one place that prints: data to stdout, everything else to stderr.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use clap::builder::styling::{AnsiColor, Style};

use crate::util::error::{Problems, describe, hint_of, refuse};
use crate::util::progress;

static FIRST_STEP: LazyLock<Instant> = LazyLock::new(Instant::now);

thread_local! {
    static LAST_SAID: Cell<Option<tokio::time::Instant>> = const { Cell::new(None) };
    static OVERHEARD: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub fn data(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        // The reader has seen enough, as with `| head`.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    data(serde_json::to_string_pretty(value)? + "\n")
}

/// Lays out rows in columns.
pub fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> String {
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|i| rows.iter().map(|row| row[i].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

pub fn note(message: impl Display) {
    LAST_SAID.set(Some(tokio::time::Instant::now()));
    if OVERHEARD
        .with_borrow_mut(|said| said.as_mut().map(|said| *said += &format!("{message}\n")))
        .is_some()
    {
        return;
    }
    // With stderr gone there is nowhere left to complain.
    progress::above(|| drop(writeln!(io::stderr(), "{message}")));
}

pub fn last_said() -> Option<tokio::time::Instant> {
    LAST_SAID.get()
}

/// Returns what `work` says, instead of printing it.
pub fn overhear<T>(work: impl FnOnce() -> T) -> (T, String) {
    LAST_SAID.take();
    OVERHEARD.set(Some(String::new()));
    (work(), OVERHEARD.take().unwrap_or_default())
}

pub fn step(message: impl Display) {
    labelled(Style::new().dimmed(), &elapsed(), message);
}

/// A step of one of several hosts that are at work together.
pub fn step_of(host: &str, message: impl Display) {
    if progress::show(host, format_args!("{} {host}: {message}", elapsed())) {
        LAST_SAID.set(Some(tokio::time::Instant::now()));
    } else {
        step(format_args!("{host}: {message}"));
    }
}

fn elapsed() -> String {
    format!("[{:5.1}s]", FIRST_STEP.elapsed().as_secs_f32())
}

pub fn warning(message: impl Display) {
    labelled(AnsiColor::Yellow.on_default().bold(), "warning:", message);
}

pub fn error(error: &anyhow::Error) {
    progress::end();
    if let Some(problems) = error.downcast_ref::<Problems>() {
        return problems.0.iter().for_each(self::error);
    }
    labelled(AnsiColor::Red.on_default().bold(), "error:", describe(error));
    if let Some(hint) = hint_of(error) {
        labelled(AnsiColor::Cyan.on_default().bold(), "hint:", hint);
    }
}

/// Asks the user whether to go on, unless `yes` is set.
pub async fn confirm(yes: bool, what: &str) -> Result<()> {
    if yes {
        return Ok(());
    }
    if !io::stdin().is_terminal() {
        refuse!("there is no terminal at which to confirm. {what}"; "give --yes");
    }
    note(format_args!("{what}\nType yes to go on:"));
    // Unlike the runtime's own threads, a plain thread is not waited for after an interrupt.
    let (sender, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| sender.send(io::stdin().lines().next()));
    match answer.await?.transpose()?.unwrap_or_default().trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => bail!("nothing was changed"),
    }
}

fn labelled(style: Style, label: &str, message: impl Display) {
    let coloured = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let style = if coloured { style } else { Style::new() };
    note(format_args!("{style}{label}{style:#} {message}"));
}
