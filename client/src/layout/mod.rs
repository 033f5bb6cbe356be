//! The order in which files are packed. No I/O.
//!
//! Files first form *units* that stay side by side in every layout: a sample's files, or without
//! fields those that differ only in their last extension. A layout then orders the units, and says
//! which runs of them are *groups*, likely to be read together.

mod groups;

use std::{cmp::Ordering, fmt, ops::Range, sync::Arc};

pub use groups::Groups;
use phdfs_common::{checksum::crc32c, path::split_name, stored::LayoutRecord};

use crate::{
    Fields, Result,
    order::{Permutation, derive},
    paths::natural_order,
};

/// A user's own idea of which files are read together.
pub trait Grouping: Send + Sync {
    /// The group of the file at `path`, below the dataset. Files with none are packed by directory.
    /// A sample goes with the first of its files that has a group.
    fn group(&self, path: &str) -> Option<String>;

    /// Fails if the grouping names a file that does not exist. It is asked before any packing.
    fn check(&self, _is_known: &dyn Fn(&str) -> bool) -> Result<()> {
        Ok(())
    }
}

impl<F: Fn(&str) -> Option<String> + Send + Sync> Grouping for F {
    fn group(&self, path: &str) -> Option<String> {
        self(path)
    }
}

/// Which files share a pile.
#[derive(Clone, Default)]
#[non_exhaustive]
pub enum Layout {
    /// Each directory stays together, in natural order. Best for reading by directory.
    #[default]
    Dir,
    /// Each pile is a miniature of the dataset, with every directory in proportion. Best for
    /// [`Shuffle::Piles`](crate::Shuffle::Piles).
    Mixed {
        /// Decides which samples meet.
        seed: u64,
    },
    /// Each of the user's groups stays together.
    Groups(Arc<dyn Grouping>),
}

impl Layout {
    pub(crate) fn record(&self) -> LayoutRecord {
        match self {
            Self::Dir => LayoutRecord::Dir,
            Self::Mixed { .. } => LayoutRecord::Mixed,
            Self::Groups(_) => LayoutRecord::Groups,
        }
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.record().fmt(f)
    }
}

/// A file's turn to be packed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placed {
    /// Its number among the files that were arranged.
    pub file: u32,
    /// It starts a group.
    pub starts_group: bool,
    /// The lengths of the runs that start here and are best kept in one pile: a directory or
    /// user's group, and a unit. 0 where none starts.
    pub runs: [u32; 2],
}

/// Keeps files in the order and the groups in which they were packed before. Each comes as its
/// group, its entry in the group's pile, and its number.
pub(crate) fn in_packed_order<G: Ord>(mut files: Vec<(G, u32, u32)>) -> Vec<Placed> {
    files.sort_unstable();
    let mut placed = Vec::with_capacity(files.len());
    for group in files.chunk_by(|a, b| a.0 == b.0) {
        let start = placed.len();
        placed.extend(group.iter().map(|member| Placed { file: member.2, ..Placed::default() }));
        (placed[start].starts_group, placed[start].runs[0]) = (true, group.len() as u32);
    }
    placed
}

struct Unit<'a> {
    dir: &'a str,
    name: &'a str,
    /// Positions in a list of file numbers.
    files: Range<u32>,
    is_sample: bool,
}

/// Orders `files` files, whose paths below the dataset `path` gives.
pub fn arrange<'a>(
    files: usize,
    path: impl Fn(usize) -> &'a str,
    fields: Option<&Fields>,
    layout: &Layout,
) -> Result<Vec<Placed>> {
    let (mut units, members) = units(files, &path, fields)?;
    units.sort_unstable_by(|a, b| {
        let dirs = if a.dir == b.dir { Ordering::Equal } else { natural_order(a.dir, b.dir) };
        dirs.then_with(|| natural_order(a.name, b.name)).then(a.files.start.cmp(&b.files.start))
    });
    let files_of = |unit: &Unit| &members[unit.files.start as usize..unit.files.end as usize];
    let mut placed = Vec::with_capacity(files);
    // With `samples_are_groups`, reading one file at first prefetches only the rest of its sample.
    let mut place = |run: &mut dyn Iterator<Item = &Unit>, samples_are_groups: bool| {
        let start = placed.len();
        for unit in run {
            let first = placed.len();
            placed.extend(files_of(unit).iter().map(|&file| Placed { file, ..Placed::default() }));
            placed[first].runs[1] = unit.files.len() as u32;
            placed[first].starts_group = first == start || (unit.is_sample && samples_are_groups);
        }
        placed[start].runs[0] = (placed.len() - start) as u32;
    };
    match layout {
        Layout::Dir => {
            units.chunk_by(|a, b| a.dir == b.dir).for_each(|dir| place(&mut dir.iter(), true))
        }
        Layout::Mixed { seed } => {
            interleave(&units, *seed).for_each(|unit| place(&mut [unit].into_iter(), true));
        }
        Layout::Groups(grouping) => {
            let group =
                |unit| files_of(unit).iter().find_map(|&f| grouping.group(path(f as usize)));
            let (mut grouped, mut others) = (Vec::new(), Vec::new());
            for unit in &units {
                match group(unit) {
                    Some(name) => grouped.push((name, unit)),
                    None => others.push(unit),
                }
            }
            grouped.sort_by(|a, b| natural_order(&a.0, &b.0));
            for group in grouped.chunk_by(|a, b| a.0 == b.0) {
                place(&mut group.iter().map(|(_, unit)| *unit), false);
            }
            for dir in others.chunk_by(|a, b| a.dir == b.dir) {
                place(&mut dir.iter().copied(), true);
            }
        }
    }
    Ok(placed)
}

/// A path's directory, and its name without the last extension.
pub(crate) fn stem(path: &str) -> (&str, &str) {
    let (dir, name) = split_name(path);
    (dir, name.rsplit_once('.').map_or(name, |(stem, _)| stem))
}

fn units<'a>(
    files: usize,
    path: &impl Fn(usize) -> &'a str,
    fields: Option<&Fields>,
) -> Result<(Vec<Unit<'a>>, Vec<u32>)> {
    let stem = |file: u32| stem(path(file as usize));
    let (mut units, mut members) = (Vec::new(), Vec::<u32>::with_capacity(files));
    let mut is_loose = vec![true; files];
    if let Some(fields) = fields {
        let samples = fields.samples(files, path)?;
        for (key, sample) in samples.iter() {
            let start = members.len() as u32;
            members.extend(sample.iter().map(|member| member.file));
            let (dir, name) = stem(sample[0].file);
            // The directory of a list of frames is the sample itself; its class is the one above.
            let is_own_dir = fields.get(sample[0].field as usize).is_list()
                && split_name(dir).1 == split_name(key).1;
            let (dir, name) = if is_own_dir { split_name(dir) } else { (dir, name) };
            units.push(Unit { dir, name, files: start..members.len() as u32, is_sample: true });
        }
        members.iter().for_each(|&file| is_loose[file as usize] = false);
    }
    let loose = (0..files as u32).filter(|&file| is_loose[file as usize]);
    let mut loose: Vec<_> = loose.map(|file| (stem(file), file)).collect();
    loose.sort_unstable_by(|a, b| {
        a.0.cmp(&b.0).then_with(|| natural_order(path(a.1 as usize), path(b.1 as usize)))
    });
    for run in loose.chunk_by(|a, b| a.0 == b.0) {
        let (start, (dir, name)) = (members.len() as u32, run[0].0);
        members.extend(run.iter().map(|(_, file)| file));
        units.push(Unit { dir, name, files: start..members.len() as u32, is_sample: false });
    }
    Ok((units, members))
}

/// Spreads each directory's units evenly over the whole sequence, in a seeded order. Any stretch
/// then holds every directory in proportion, more exactly than a plain shuffle would.
fn interleave<'a, 'b>(units: &'a [Unit<'b>], seed: u64) -> impl Iterator<Item = &'a Unit<'b>> {
    let mut spread = Vec::with_capacity(units.len());
    for dir in units.chunk_by(|a, b| a.dir == b.dir) {
        let key = derive(seed, crc32c(dir[0].dir.as_bytes()).into());
        let shuffled = Permutation::new(dir.len(), key);
        let stride = u64::MAX / dir.len() as u64;
        spread.extend((0..dir.len()).map(|slot| {
            let place = slot as u64 * stride + derive(!key, slot as u64) % stride;
            (place, &dir[shuffled.get(slot)])
        }));
    }
    spread.sort_by_key(|(place, _)| *place);
    spread.into_iter().map(|(_, unit)| unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The paths in packing order, with `|` before each group.
    fn arranged(paths: &[&str], fields: Option<&Fields>, layout: Layout) -> String {
        let placed = arrange(paths.len(), |file| paths[file], fields, &layout).unwrap();
        let show = |p: &Placed| {
            format!("{}{}", ["", "|"][p.starts_group as usize], paths[p.file as usize])
        };
        placed.iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn dir_keeps_directories_whole_in_natural_order() {
        let paths =
            ["d10/a", "d2/f10.jpg", "d2/sub/x", "d2/f2.txt", "d2/f2.k.png", "d2/f2.jpg", "d2/z"];
        assert_eq!(
            arranged(&paths, None, Layout::Dir),
            "|d2/f2.jpg d2/f2.txt d2/f2.k.png d2/f10.jpg d2/z |d2/sub/x |d10/a"
        );
    }

    #[test]
    fn a_sample_stays_together_in_every_layout() {
        let fields = Fields::parse(["image=i/{}.jpg", "label=l/{}.txt"]).unwrap();
        let paths = ["i/1.jpg", "i/2.jpg", "i/3.jpg", "l/1.txt", "l/2.txt", "l/3.txt"];
        let odd = |path: &str| (path == "l/1.txt" || path == "i/3.jpg").then(|| "odd".to_owned());
        assert_eq!(
            arranged(&paths, Some(&fields), Layout::Groups(Arc::new(odd))),
            "|i/1.jpg l/1.txt i/3.jpg l/3.txt |i/2.jpg l/2.txt"
        );
        for layout in [Layout::Dir, Layout::Mixed { seed: 3 }] {
            let order = arranged(&paths, Some(&fields), layout);
            assert!((1..=3).all(|n| order.contains(&format!("|i/{n}.jpg l/{n}.txt"))), "{order}");
        }
    }

    #[test]
    fn every_stretch_of_mixed_holds_each_directory_in_proportion() {
        let paths: Vec<_> =
            (0..1000).map(|n| format!("{}/{n}", ["rare", "common"][(n >= 100) as usize])).collect();
        let placed = arrange(1000, |file| &paths[file], None, &Layout::Mixed { seed: 1 }).unwrap();
        for stretch in placed.chunks(50) {
            assert_eq!(stretch.iter().filter(|p| p.file < 100).count(), 5);
        }
    }
}
