//! The fields and flags that each release has. `hack/tables` makes the two text files.
//!
//! A line that is not indented starts a section: a program, or a type such as `apps/v1.Deployment`. Each of its
//! rows has a name, then a field's shape, and then, unless all releases have it, a range such as `1.33..`.
//! The section `releases` says whether each was read from `upstream` or from a `patched` build.
//!
//! The text is searched where it lies, so a command that checks nothing never loads it.

use crate::util::text;

pub static FIELDS: NameTable = NameTable(include_str!("fields.txt"));
pub static FLAGS: NameTable = NameTable(include_str!("flags.txt"));

/// The first two numbers of a version of Kubernetes or etcd.
pub type MinorRelease = [u32; 2];

pub struct NameTable(&'static str);

struct TableRow {
    name: &'static str,
    shape: &'static str,
    first: Option<MinorRelease>,
    last: Option<MinorRelease>,
}

/// What a table says of one release.
#[derive(Clone)]
pub struct Known {
    table: &'static NameTable,
    pub release: MinorRelease,
    /// Why the program that will run may differ from the table.
    pub doubt: Option<String>,
}

impl NameTable {
    /// Falls back on the nearest release that the table has.
    pub fn of(&'static self, wanted: MinorRelease) -> Known {
        let releases = self.rows("releases").filter_map(|row| Some((parse(row.name)?, row.shape)));
        let distance =
            |[major, minor]: MinorRelease| (major != wanted[0], minor.abs_diff(wanted[1]));
        let (release, origin) =
            releases.min_by_key(|&(release, _)| distance(release)).unwrap_or_default();
        let name = text::join(wanted, ".");
        let doubt = match origin {
            _ if release != wanted => Some(format!("bootkube has no table for {name}")),
            "upstream" => None,
            _ => Some(format!("bootkube knows {name} only from a patched build")),
        };
        Known { table: self, release, doubt }
    }

    fn rows(&self, section: &str) -> impl Iterator<Item = TableRow> + use<> {
        let (_, rest) = self.0.split_once(&format!("\n{section}\n")).unwrap_or_default();
        rest.lines().map_while(|line| line.strip_prefix(' ')).map(|line| {
            let mut words = line.split(' ').peekable();
            let name = words.next().unwrap_or_default();
            let shape = words.next_if(|word| !word.contains("..")).unwrap_or_default();
            let (first, last) =
                words.next().and_then(|range| range.split_once("..")).unwrap_or_default();
            TableRow { name, shape, first: parse(first), last: parse(last) }
        })
    }
}

impl Known {
    fn rows(&self, section: &str) -> impl Iterator<Item = TableRow> {
        self.table.rows(section).filter(|row| {
            row.first.is_none_or(|first| first <= self.release)
                && row.last.is_none_or(|last| self.release <= last)
        })
    }

    pub fn has_section(&self, section: &str) -> bool {
        self.rows(section).next().is_some()
    }

    /// The shape of a field, which is empty for a flag. `None` if the release lacks that name.
    pub fn shape(&self, section: &str, name: &str) -> Option<&'static str> {
        self.rows(section).find(|row| row.name == name).map(|row| row.shape)
    }

    /// The hint for a name that this release lacks. `None` if no release has it, or one like it.
    pub fn advice(&self, section: &str, name: &str) -> Option<String> {
        match self.table.rows(section).find(|row| row.name == name) {
            Some(TableRow { first: Some(first), .. }) if first > self.release => {
                Some(format!("remove it, or upgrade: it came with {}", text::join(first, ".")))
            }
            Some(TableRow { last: Some(last), .. }) => {
                Some(format!("remove it: {} was the last to have it", text::join(last, ".")))
            }
            _ => text::likely_meant(name, self.rows(section).map(|row| row.name))
                .map(|meant| format!("did you mean `{meant}`?")),
        }
    }
}

fn parse(release: &str) -> Option<MinorRelease> {
    let (major, minor) = release.split_once('.')?;
    Some([major.parse().ok()?, minor.parse().ok()?])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::flags::{ETCD, PROGRAMS};
    use crate::config::image_numbers;
    use crate::config::releases::RELEASES;

    #[test]
    fn the_tables_know_every_release_that_has_been_booted() {
        for booted in RELEASES.iter().filter(|release| release.booted.is_some()) {
            let kubernetes = [1, booted.minor.into()];
            assert_eq!(FIELDS.of(kubernetes).doubt, None);
            let [major, minor, _] = image_numbers(booted.etcd).unwrap();
            for program in PROGRAMS {
                let release = if program == ETCD { [major, minor] } else { kubernetes };
                let known = FLAGS.of(release);
                assert!(
                    known.release == release && known.has_section(program),
                    "{program} {release:?}"
                );
            }
        }
    }

    #[test]
    fn every_type_that_a_field_names_has_a_section() {
        let shapes = FIELDS.0.lines().filter_map(|line| line.strip_prefix(' ')?.split(' ').nth(1));
        for shape in shapes.filter(|shape| shape.contains('/')) {
            let section = shape.trim_start_matches(['[', ']', '{', '}']);
            assert!(FIELDS.0.contains(&format!("\n{section}\n")), "{section}");
        }
    }
}
