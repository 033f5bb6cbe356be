//! Which files an opened directory brings.
//!
//! These are its own, and the other files of their samples: with the fields `images/{}.jpg` and
//! `labels/{}.txt`, opening `images/train` brings the labels in `labels/train`.

use crate::{Error, Fields, Result, manifest::Manifest, paths::is_within};

/// Whether `manifest` lists nothing but what is at and below `top`.
pub(super) fn is_all_within(manifest: &Manifest, top: &str) -> bool {
    // Files are sorted, so those below one directory are a run.
    let ends = manifest.len().checked_sub(1).into_iter().flat_map(|last| [0, last]);
    let dirs = manifest.dirs().map(|(path, _)| path);
    ends.map(|file| manifest.path(file)).chain(dirs).all(|path| is_within(path, top))
}

/// The manifest of what is at and below `top`, and of the rest of its samples under `fields`, with
/// the numbers that its files have in `whole`. There is none if nothing is at `top`.
pub(super) fn narrow(
    whole: &Manifest,
    top: &str,
    fields: Option<&Fields>,
) -> Result<Option<(Manifest, Vec<usize>)>> {
    let samples = fields
        .filter(|fields| !fields.dirs_beside(top).is_empty())
        .map(|fields| fields.unchecked_samples(whole.len(), |file| whole.path(file)))
        .unwrap_or_default();
    let files = samples.widen(whole.len(), |file| is_within(whole.path(file), top));
    if files.is_empty() && !whole.dirs().any(|(path, _)| path == top) {
        return Ok(None);
    }
    let dirs = whole.dirs().filter(|(path, _)| is_within(path, top));
    let rows = files
        .iter()
        .map(|&file| (whole.path(file), whole.file(file), whole.pieces(file).collect()));
    let manifest = Manifest::of_lists(dirs, rows).map_err(|cause| Error::local(top, cause))?;
    Ok(Some((manifest, files)))
}
