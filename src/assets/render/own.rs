//! The user's own manifests and files, which are copied as they are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::config::Settings;
use crate::k8s::manifest::Manifest;
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, Tree};
use crate::util::layout::asset;

/// A user's file may replace a rendered one in `files/`. A manifest may not, as that would be an accident.
pub fn read(settings: &Settings, rendered: &Tree) -> Result<Tree> {
    let mut tree = Tree::new();
    let mut origins = BTreeMap::<_, &PathBuf>::new();
    let lists = [(asset::MANIFESTS, &settings.manifests), (asset::FILES, &settings.files)];
    for (folder, sources) in lists {
        for source in sources {
            check_apart(source, settings)?;
            for (path, bytes) in files::nested(folder, read_one(folder, source)?) {
                if folder == asset::MANIFESTS && rendered.contains_key(&path) {
                    refuse!(
                        "{} would replace the rendered {path}", source.display();
                        "rename your file; to change ours, use a patch"
                    );
                }
                if let Some(first) = origins.insert(path.clone(), source)
                    && first != source
                {
                    refuse!(
                        "{} and {} would both give {path}", first.display(), source.display();
                        "rename one, or name the folder above both"
                    );
                }
                tree.insert(path, bytes);
            }
        }
    }
    Ok(tree)
}

/// The user's file that [`read`] copied to `files/NAME`.
pub fn original(settings: &Settings, name: &str) -> PathBuf {
    let mut candidates = settings.files.iter().map(|source| match source.is_dir() {
        true => source.join(name),
        false => source.clone(),
    });
    candidates.find(|path| path.ends_with(name) && path.is_file()).unwrap_or_else(|| name.into())
}

/// Reads one file under its own name, or all the files of a folder.
fn read_one(folder: &str, source: &Path) -> Result<Tree> {
    let is_wanted = |path: &str| folder != asset::MANIFESTS || Manifest::is_manifest(path);
    if source.is_dir() {
        return files::read_tree(source, is_wanted);
    }
    let bytes = files::read(source)
        .hint(format_args!("give `{folder}` files and folders, relative to the config file"))?;
    let name = source.file_name().unwrap_or_default().to_string_lossy();
    if !is_wanted(&name) || files::is_litter(source) {
        refuse!(
            "{} would be skipped because of its name", source.display();
            "rename it: no name starts with . or # or ends in ~, and a manifest's ends in .yaml, .yml or .json"
        );
    }
    Ok([(name.into(), bytes)].into())
}

/// Refuses a source that overlaps render's output: render would copy keys, or remove the user's original.
fn check_apart(source: &Path, settings: &Settings) -> Result<()> {
    let mut written = settings.secrets_dir.iter().chain([&settings.asset_dir]);
    match written.find(|folder| files::overlap(source, folder)) {
        Some(folder) => refuse!(
            "{} overlaps {}, which render writes", source.display(), folder.display();
            "keep your manifests and files in folders of their own"
        ),
        None => Ok(()),
    }
}
