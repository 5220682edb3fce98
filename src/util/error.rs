//! Errors that carry a hint on what to do.

use std::fmt;

/// A failure, with what the reader can do about it.
#[derive(Debug)]
pub struct Problem {
    pub cause: String,
    pub hint: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Problem {}

/// Makes an error from a cause and a hint: `problem!("{file} is empty"; "delete {file}")`.
macro_rules! problem {
    ($cause:literal $(, $c:expr)*; $hint:literal $(, $h:expr)* $(,)?) => {
        anyhow::Error::new($crate::util::error::Problem {
            cause: format!($cause $(, $c)*),
            hint: format!($hint $(, $h)*),
        })
    };
}

/// Returns a [`problem!`].
macro_rules! refuse {
    ($($problem:tt)*) => { return Err($crate::util::error::problem!($($problem)*)) };
}

pub(crate) use {problem, refuse};

pub trait Hint<T> {
    /// Gives the error a hint, unless it has a more specific one already.
    fn hint(self, hint: impl fmt::Display) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> Hint<T> for Result<T, E> {
    fn hint(self, hint: impl fmt::Display) -> anyhow::Result<T> {
        self.map_err(Into::into).map_err(|error| match hint_of(&error) {
            Some(_) => error,
            // Adding the hint as context keeps the original error open to downcasting.
            None => {
                let cause = describe(&error);
                error.context(Problem { cause, hint: hint.to_string() })
            }
        })
    }
}

pub fn hint_of(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<Problem>().map(|problem| problem.hint.as_str())
}

/// The chain of causes on one line. Some crates repeat a cause in its wrapper; it is given once.
pub fn describe(error: &anyhow::Error) -> String {
    let mut line = String::new();
    for cause in error.chain() {
        let refusal = match cause.downcast_ref::<kube::Error>() {
            Some(kube::Error::Api(status)) => Some(status.message.clone()),
            _ => None,
        };
        let text = refusal.clone().unwrap_or_else(|| cause.to_string());
        if !line.contains(&text) {
            line += &text;
            line += ": ";
        }
        if refusal.is_some() {
            break;
        }
    }
    line.trim_end_matches(": ").to_owned()
}

/// Independent failures, collected so that the user can fix them all in one go.
#[derive(Debug, Default)]
pub struct Problems(pub Vec<anyhow::Error>);

impl Problems {
    pub fn check<T>(&mut self, result: anyhow::Result<T>) -> Option<T> {
        result.map_err(|error| self.add(error)).ok()
    }

    /// Several problems stay several, each with its hint.
    fn add(&mut self, mut error: anyhow::Error) {
        let is_bare = error.chain().count() == 1;
        match error.downcast_mut::<Self>().filter(|_| is_bare) {
            Some(several) => self.0.append(&mut several.0),
            None => self.0.push(error),
        }
    }

    /// The values, or else every error.
    pub fn all<T>(results: impl IntoIterator<Item = anyhow::Result<T>>) -> anyhow::Result<Vec<T>> {
        let mut problems = Self::default();
        let values = results.into_iter().filter_map(|result| problems.check(result)).collect();
        problems.finish().map(|()| values)
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        match self.0.len() {
            0 => Ok(()),
            1 => Err(self.0.remove(0)),
            _ => Err(self.into()),
        }
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(describe).collect::<Vec<_>>().join("; "))
    }
}

impl std::error::Error for Problems {}

/// The choice that `word` is most likely a typo of.
pub fn nearest<'a>(word: &str, choices: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let likeness =
        |choice: &str| strsim::jaro_winkler(&word.to_lowercase(), &choice.to_lowercase());
    choices.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}
