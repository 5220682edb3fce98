//! Leads from an error about a generated file to the patches that changed that file.

use super::patches::{self, Patched};
use crate::config::Settings;
use crate::util::error::{Problems, describe, hint_of, problem};
use crate::util::text;

/// The words of hints that suit only a hand edit of the file.
const FOR_HAND_EDITS: [&str; 2] = ["correct line", "run `bootkube render` again"];

pub fn on_patches(error: anyhow::Error, settings: &Settings, patched: &[Patched]) -> anyhow::Error {
    let error = match error.downcast::<Problems>() {
        Ok(Problems(all)) => {
            let all = all.into_iter().map(|one| on_patches(one, settings, patched));
            return Problems(all.collect()).into();
        }
        Err(single) => single,
    };
    let cause = describe(&error);
    let hint = hint_of(&error).unwrap_or_default();
    let is_involved = |Patched { after, .. }: &&Patched| {
        let name = after.file.rsplit('/').next().unwrap_or_default();
        // For an object that a patch has deleted, only the hint names the file.
        cause.contains(&after.file) || (after.object.is_null() && hint.contains(name))
    };
    let involved = patched.iter().filter(is_involved);
    let places = involved.map(|patch| patches::place(settings, patch.index, &[]));
    let Some(places) = text::some_of(places) else { return error };
    if hint.is_empty() || FOR_HAND_EDITS.iter().any(|words| hint.contains(words)) {
        problem!("{cause}"; "correct the patch at {places}")
    } else {
        problem!("{cause}"; "{hint}; that file is generated, and patched at {places}")
    }
}
