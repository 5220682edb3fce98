//! The changes that assets would take back without having seen them.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::rollout::live::Difference;
use crate::rollout::live::applied::item::Items;
use crate::rollout::live::applied::{Applied, Desk};
use crate::util::error::refuse;
use crate::util::text::{join, printable, some_of};

pub struct Stale {
    /// The items, by who changed them.
    by_author: BTreeMap<String, Vec<String>>,
    cure: &'static str,
}

impl Stale {
    pub fn among<'a>(
        differences: impl Iterator<Item = &'a Difference>,
        wanted: &Items,
        applied: &Applied,
        desk: &Desk,
    ) -> Self {
        let mut by_author = BTreeMap::<_, Vec<_>>::new();
        for Difference { subject, .. } in differences {
            if let Some(author) = applied.unseen_change(subject, wanted.get(subject), desk) {
                by_author.entry(author.to_owned()).or_default().push(subject.clone());
            }
        }
        Self { by_author, cure: desk.cure() }
    }

    /// For the end of a diff.
    pub fn text(&self) -> String {
        match self.lines("#   ") {
            Some(lines) => format!(
                "# These assets are stale. They would take back changes that they have never seen:\n{lines}\n# To keep those, {}.\n",
                self.cure
            ),
            None => String::new(),
        }
    }

    pub fn check(&self) -> Result<()> {
        match self.lines("  ") {
            Some(lines) => refuse!(
                "this would take back changes that these assets have never seen, so nothing was changed:\n{lines}";
                "{}; or give --force to take them back", self.cure
            ),
            None => Ok(()),
        }
    }

    fn lines(&self, indent: &str) -> Option<String> {
        let line =
            |(author, items)| Some(format!("{indent}{}: by {author}", some_of::<&String>(items)?));
        let lines = join(self.by_author.iter().filter_map(line), "\n");
        (!lines.is_empty()).then(|| printable(&lines))
    }
}
