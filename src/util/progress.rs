//! The progress of several hosts at once: a line for each on a terminal, and plain lines elsewhere.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

#[derive(Default)]
struct Board {
    all: MultiProgress,
    lines: BTreeMap<String, ProgressBar>,
}

thread_local! {
    static BOARD: RefCell<Option<Board>> = const { RefCell::new(None) };
}

fn is_redrawn() -> bool {
    io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb")
}

/// How often a line that counts something is worth showing.
pub fn interval() -> Duration {
    static INTERVAL: LazyLock<Duration> =
        LazyLock::new(|| Duration::from_millis(if is_redrawn() { 200 } else { 5000 }));
    *INTERVAL
}

/// Replaces the line of `host`. Returns false if there is no terminal on which to do that.
pub(super) fn show(host: &str, message: impl Display) -> bool {
    if !is_redrawn() {
        return false;
    }
    BOARD.with_borrow_mut(|board| {
        let Board { all, lines } = board.get_or_insert_default();
        let style =
            ProgressStyle::with_template("{wide_msg}").unwrap_or(ProgressStyle::default_spinner());
        let new = || all.add(ProgressBar::no_length().with_style(style));
        lines.entry(host.into()).or_insert_with(new).set_message(message.to_string());
    });
    true
}

/// Lets `print` write above the hosts' lines.
pub(super) fn above(print: impl FnOnce()) {
    BOARD.with_borrow(|board| match board {
        Some(board) => board.all.suspend(print),
        None => print(),
    });
}

/// Leaves the lines as they are, so that later output goes below them.
pub fn end() {
    BOARD.take().iter().flat_map(|board| board.lines.values()).for_each(ProgressBar::abandon);
}
