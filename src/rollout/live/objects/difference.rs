//! One thing that differs, as `diff` prints it.

use std::fmt::Write;

use similar::TextDiff;

use crate::k8s::mask::Mask;
use crate::util::text::printable;

pub struct Difference {
    /// The name in the cluster. `source` is the place in the assets.
    pub subject: String,
    pub source: String,
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Assets,
    /// A hand edit. The text says where it was made.
    Edit(String),
    Missing,
    /// No longer in the assets, and made by bootkube.
    Leftover,
    /// No longer in the assets, and somebody else's.
    Disowned,
    /// No longer in the assets, but neither to be deleted nor changed.
    Spared,
    /// No longer in its chart.
    Dropped,
    /// No longer in the assets. What becomes of it is not known.
    Removed,
    /// A listed machine that is no host yet. It may be a member's, reinstalled.
    Blank {
        replaces: Option<String>,
    },
    /// A host that has left the list.
    Unlisted,
    /// A hand edit on this worker, which holds up no other host.
    WorkerEdit(String),
}

impl Difference {
    pub fn is_edit(&self) -> bool {
        matches!(self.origin, Origin::Edit(_))
    }

    /// Whether only `--prune` resolves it.
    pub fn is_left_over(&self) -> bool {
        matches!(
            self.origin,
            Origin::Leftover | Origin::Disowned | Origin::Spared | Origin::Unlisted
        )
    }

    pub fn text(&self) -> String {
        let Self { subject, source, .. } = self;
        let origin = match &self.origin {
            Origin::Assets => "changed in the assets".into(),
            Origin::Edit(place) => format!("edited {place}; only --force overwrites that"),
            Origin::Missing => "deleted in the cluster".into(),
            Origin::Leftover => "no longer in the assets; only --prune deletes it".into(),
            Origin::Disowned => {
                "no longer in the assets; it is not bootkube's, so --prune keeps it, and gives up only the fields that the assets set".into()
            }
            Origin::Dropped => "no longer in its chart, so Helm deletes it".into(),
            Origin::Removed => "no longer in the assets".into(),
            Origin::Blank { replaces: None } => "to be installed".into(),
            Origin::Blank { replaces: Some(old) } => format!("to be installed again; the old member {old} goes"),
            Origin::Unlisted => "no longer in the list; only --prune drains, removes and resets it".into(),
            Origin::WorkerEdit(_) => "edited on that host, which is left as it is; only --force overwrites that".into(),
            Origin::Spared => {
                "no longer in the assets; --prune leaves it to you, and forgets it".into()
            }
        };
        let mut text = format!("# {subject}: {origin}\n--- {subject}\n+++ {source}\n");
        match Mask::both(source, &self.old, &self.new) {
            Some([old, new]) => {
                // Two large files that have little in common would take minutes.
                let diff = TextDiff::configure()
                    .timeout(std::time::Duration::from_secs(1))
                    .diff_lines(&old, &new);
                let _ = write!(text, "{}", diff.unified_diff().missing_newline_hint(false));
            }
            None => text += "# Its content is not shown, as it may be secret.\n",
        }
        printable(&text)
    }
}
