//! Whether stored files already lie as a layout wants them. No I/O.

use std::ops::Range;

use phdfs_common::{ids::PileId, limits::MAX_PILE_ENTRIES, path::InnerPath, stored::FilePiece};

use crate::{
    Fields, Layout, PutOptions, Result, fields::Member, layout::arrange, manifest::Manifest,
    paths::is_within,
};

/// Judges the files below `top`. The directory layout accepts any order of whole samples.
pub(super) fn is_in_place(
    manifest: &Manifest,
    top: &InnerPath,
    fields: Option<&Fields>,
    options: &PutOptions,
) -> Result<bool> {
    let (layout, pile_bytes) = (&options.layout, options.write.pile_bytes as u64);
    let is_below = |file: usize| is_within(manifest.path(file), top.as_str());
    if let Some(fields) = fields {
        let ours = fields.samples(manifest.len(), |file| manifest.path(file))?.having(is_below);
        if !ours.iter().all(|(_, members)| is_together(manifest, members, pile_bytes)) {
            return Ok(false);
        }
    }
    if let Layout::Dir = layout {
        return Ok(true);
    }
    let files: Vec<_> = (0..manifest.len()).filter(|&file| is_below(file)).collect();
    let placed = arrange(files.len(), |at| manifest.path(files[at]), fields, layout)?;
    let mut pieces = placed.iter().flat_map(|p| manifest.pieces(files[p.file as usize]));
    let mut next = None;
    Ok(pieces.all(|piece| {
        let (pile, entries) = span(&piece);
        let expected = next.replace((pile, entries.end));
        entries.start == 0 || expected == Some((pile, entries.start))
    }))
}

/// The entries that a piece added to its pile: its own, and its dictionary if that is just before
/// it.
fn span(piece: &FilePiece) -> (PileId, Range<u32>) {
    let own = piece.stored.entry;
    let first =
        piece.dictionary().map(|own| own.entry).filter(|&entry| own.checked_sub(1) == Some(entry));
    (piece.stored.pile, first.unwrap_or(own)..own + 1)
}

/// Whether the files are side by side in each pile they are in, and in one pile if they fit.
fn is_together(manifest: &Manifest, members: &[Member], pile_bytes: u64) -> bool {
    let files = members.iter().map(|member| member.file as usize);
    let fits = files.clone().map(|file| manifest.size(file)).sum::<u64>() <= pile_bytes
        && members.len() <= MAX_PILE_ENTRIES as usize;
    let mut spots: Vec<_> =
        files.flat_map(|file| manifest.pieces(file)).map(|piece| span(&piece)).collect();
    spots.sort_unstable_by_key(|(pile, entries)| (*pile, entries.end));
    spots
        .windows(2)
        .all(|two| if two[0].0 == two[1].0 { two[0].1.end == two[1].1.start } else { !fits })
}
