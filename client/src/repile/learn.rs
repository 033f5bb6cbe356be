//! Finding the files that are read together. No I/O.
//!
//! The reads carry no marks: nothing says where one group's *visit* ends, which of several
//! interleaved readers made a read, or that it was a stray. What gives a group away is that the
//! same files are near each other at every visit, while their other neighbours change.
//!
//! 1. **How near?** For a sample of files, compare what surrounds two of a file's reads, at each
//!    distance, with what surrounds two unrelated reads. The distance at which they share most
//!    beyond chance is about the span of a visit.
//! 2. **Who?** Take a file that has no group yet, and count what lies within that distance of its
//!    reads. Those that are there nearly every time are its group.
//! 3. **The rest** were read too rarely to tell. They keep the order they were read in, unless the
//!    reads are random.
//!
//! Pairs of files are never counted, which would take memory for every read times its neighbours.
//! This takes 8 bytes for each read and about 30 for each file, and step 2 runs about once for each
//! group.

use std::{cmp::Reverse, ops::Range};

use crate::order::derive;

/// Neighbours further apart than this many reads are not looked for.
const MAX_DISTANCE: usize = 2048;
const SAMPLED_PAIRS: u64 = 1024;
/// The most reads of one file that are looked at.
const MAX_VISITS: usize = 24;
/// Files that only follow each other form groups of this many. A guess that reaches past the true
/// group then still pays.
const RUN_FILES: u32 = 24;
const NONE: u32 = u32::MAX;

/// Where each file belongs.
pub(super) struct Learned {
    /// By file number: its group, and its place in the group. Groups that follow each other in
    /// the reads have neighbouring numbers.
    places: Vec<(u32, u32)>,
    /// The groups below this number were seen together more than once.
    pub groups: u32,
}

impl Learned {
    pub fn place(&self, file: u32) -> Option<(u32, u32)> {
        Some(self.places[file as usize]).filter(|(group, _)| *group != NONE)
    }
}

#[derive(Debug, PartialEq)]
enum Pattern {
    /// Visits span about this many reads.
    Groups(usize),
    /// Long stretches recur, or too few files recur to tell.
    Sequence,
    Random,
}

/// The reads, and for each file the positions at which it was read.
struct Index<'a> {
    reads: &'a [u32],
    positions: Vec<u32>,
    starts: Vec<u32>,
}

impl<'a> Index<'a> {
    fn new(reads: &'a [u32], files: usize) -> Self {
        let mut starts = vec![0; files + 1];
        reads.iter().for_each(|&file| starts[file as usize] += 1);
        (1..=files).for_each(|file| starts[file] += starts[file - 1]);
        let mut positions = vec![0; reads.len()];
        for (position, &file) in reads.iter().enumerate().rev() {
            starts[file as usize] -= 1;
            positions[starts[file as usize] as usize] = position as u32;
        }
        Self { reads, positions, starts }
    }

    fn files(&self) -> usize {
        self.starts.len() - 1
    }

    fn visits(&self, file: u32) -> &[u32] {
        &self.positions
            [self.starts[file as usize] as usize..self.starts[file as usize + 1] as usize]
    }

    fn around(&self, position: usize, distance: usize) -> Range<usize> {
        position.saturating_sub(distance)..(position + distance + 1).min(self.reads.len())
    }

    /// For each distance up to `most`, the mean number of files within it of both reads of a pair.
    fn shared(&self, pairs: &[(usize, usize)], most: usize) -> Vec<f64> {
        let outwards = |centre: usize| {
            let sides = move |by: usize| [(centre.wrapping_sub(by), by), (centre + by, by)];
            (1..=most).flat_map(sides).filter_map(|(at, by)| Some((*self.reads.get(at)?, by)))
        };
        let mut distances = vec![0_u16; self.files()];
        let mut shared = vec![0.0; most + 1];
        for &(first, second) in pairs {
            for (file, by) in outwards(first).rev() {
                distances[file as usize] = by as u16;
            }
            for (file, by) in outwards(second) {
                let other = std::mem::take(&mut distances[file as usize]) as usize;
                if other > 0 {
                    shared[by.max(other)] += 1.0 / pairs.len() as f64;
                }
            }
            outwards(first).for_each(|(file, _)| distances[file as usize] = 0);
        }
        (1..=most).for_each(|by| shared[by] += shared[by - 1]);
        shared
    }

    fn pattern(&self) -> Pattern {
        let distinct = (0..self.files() as u32).filter(|&f| !self.visits(f).is_empty()).count();
        // Beyond this, everything is near everything else.
        let most = (distinct / 8).min(MAX_DISTANCE);
        let pick = |key: u64, draw: u64, len: usize| (derive(key, draw) % len as u64) as usize;
        let are_apart = |&(first, second): &(usize, usize)| first.abs_diff(second) > 2 * most;
        let repeats = (0..16 * SAMPLED_PAIRS).map(|draw| {
            let first = pick(0, draw, self.reads.len());
            let visits = self.visits(self.reads[first]);
            (first, visits[pick(1, draw, visits.len())] as usize)
        });
        let repeats: Vec<_> = repeats.filter(are_apart).take(SAMPLED_PAIRS as usize).collect();
        // Not any other read: within one pass over the data, two reads share less than chance.
        let further = |&(first, second): &(usize, usize)| {
            let by = 2 * most + 1;
            Some((first, if second > first { second + by } else { second.checked_sub(by)? }))
        };
        let unrelated = repeats.iter().filter_map(further);
        let unrelated: Vec<_> = unrelated.filter(|pair| pair.1 < self.reads.len()).collect();
        if most == 0 || unrelated.len() < 16 {
            return Pattern::Sequence;
        }

        let (shared, chance) = (self.shared(&repeats, most), self.shared(&unrelated, most));
        let excess = |by: usize| shared[by] - chance[by];
        // Dividing by the root puts the peak just short of a visit's span, whether the files of a
        // group come in one order or in any.
        let sharpness = |by: &usize| excess(*by) / (*by as f64).sqrt();
        let clear = (1..=most).filter(|&by| excess(by) > 0.25 + chance[by] / 6.0);
        match clear.max_by(|a, b| sharpness(a).total_cmp(&sharpness(b))) {
            Some(_) if excess(most) > most as f64 / 2.0 => Pattern::Sequence,
            Some(peak) => Pattern::Groups(peak + peak.div_ceil(3)),
            // One pass, where the only files to recur are strays.
            None if self.reads.len() < distinct + distinct / 4 => Pattern::Sequence,
            None => Pattern::Random,
        }
    }
}

/// Counts the visits of one file at which each other file was near.
struct NeighbourCounts {
    /// By file number: its count, and the last visit that added to it.
    counts: Vec<(u8, u8)>,
    met: Vec<u32>,
}

impl NeighbourCounts {
    /// The files that are read with `seed`.
    fn mates(&mut self, index: &Index, seed: u32, distance: usize) -> Vec<u32> {
        let all = index.visits(seed);
        let (mut visits, mut seen_up_to) = (0, 0);
        for &position in all.iter().step_by(all.len().div_ceil(MAX_VISITS)) {
            // A second read within one visit would vouch for every neighbour twice.
            if (position as usize) < seen_up_to {
                continue;
            }
            let around = index.around(position as usize, distance);
            (visits, seen_up_to) = (visits + 1, around.end);
            for &file in &index.reads[around] {
                let (count, last_visit) = &mut self.counts[file as usize];
                if *count == 0 {
                    self.met.push(file);
                }
                *count += u8::from(std::mem::replace(last_visit, visits) != visits);
            }
        }
        let counted = self.met.drain(..).map(|f| (f, std::mem::take(&mut self.counts[f as usize])));
        let mut mates: Vec<_> = counted
            .map(|(file, (count, _))| (file, usize::from(count)))
            .filter(|&(file, count)| file != seed && count >= 2 && count * 2 >= visits.into())
            // A file that is read everywhere belongs nowhere.
            .filter(|&(file, count)| {
                count * all.len() * 3 >= index.visits(file).len() * usize::from(visits)
            })
            .collect();
        // The best count is the number of the seed's reads that were not strays.
        let best = mates.iter().map(|(_, count)| *count).max().unwrap_or(0);
        mates.retain(|(_, count)| count * 10 > best * 7);
        mates.into_iter().map(|(file, _)| file).collect()
    }
}

/// Learns from `reads`, which are numbers below `files`.
pub(super) fn learn(reads: &[u32], files: usize) -> Learned {
    let mut learned = Learned { places: vec![(NONE, 0); files], groups: 0 };
    if reads.is_empty() {
        return learned;
    }
    let index = Index::new(reads, files);
    match index.pattern() {
        Pattern::Random => return learned,
        Pattern::Groups(distance) => find_groups(&index, distance, &mut learned),
        Pattern::Sequence => {}
    }
    follow_the_rest(&index, &mut learned);
    learned
}

fn find_groups(index: &Index, distance: usize, learned: &mut Learned) {
    let mut neighbours = NeighbourCounts { counts: vec![(0, 0); index.files()], met: Vec::new() };
    let mut place = 0;
    for (position, &seed) in index.reads.iter().enumerate() {
        let visits = index.visits(seed);
        if visits.len() < 2 || visits[0] as usize != position || learned.place(seed).is_some() {
            continue;
        }
        let mates = neighbours.mates(index, seed, distance);
        let (mut known, mut new) = (Vec::new(), vec![seed]);
        for &mate in &mates {
            match learned.place(mate) {
                Some((group, _)) => known.push(group),
                None => new.push(mate),
            }
        }
        // A file that an earlier seed overlooked joins the group that its mates are in.
        known.sort_unstable();
        let most_common = known.chunk_by(|a, b| a == b).max_by_key(|run| run.len());
        let group = match most_common {
            Some(run) if run.len() * 2 > mates.len() => run[0],
            _ if new.len() > 1 => learned.groups,
            _ => continue,
        };
        learned.groups = learned.groups.max(group + 1);
        // In the order of one visit, in case the group is always read in that order.
        let nearest = |file: &u32| {
            let visits = index.visits(*file);
            visits.get(visits.partition_point(|&at| at as usize + distance < position)).copied()
        };
        new.sort_by_key(nearest);
        for file in new {
            learned.places[file as usize] = (group, place);
            place += 1;
        }
    }
}

/// Lines up the files that have no group, each at the read that has most others like it nearby.
fn follow_the_rest(index: &Index, learned: &mut Learned) {
    let is_loose = |file: &&u32| learned.place(**file).is_none();
    let company =
        |at: &&u32| index.reads[index.around(**at as usize, 8)].iter().filter(is_loose).count();
    let loose = (0..index.files() as u32).filter(|file| is_loose(&file));
    let best_read = |file| index.visits(file).iter().max_by_key(|at| (company(at), Reverse(**at)));
    let mut positions: Vec<u32> = loose.filter_map(best_read).copied().collect();
    positions.sort_unstable();
    for (position, turn) in positions.into_iter().zip(0..) {
        let file = index.reads[position as usize];
        learned.places[file as usize] = (learned.groups + turn / RUN_FILES, turn);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[derive(Clone, Copy, Debug)]
    struct Workload {
        groups: u32,
        size: u32,
        passes: usize,
        readers: usize,
        is_shuffled: bool,
    }

    const PLAIN: Workload =
        Workload { groups: 200, size: 50, passes: 3, readers: 1, is_shuffled: true };

    /// File `n` is in group `n % groups`. One read in ten is a stray.
    fn reads(Workload { groups, size, passes, readers, is_shuffled }: Workload) -> Vec<u32> {
        let mut random = fastrand::Rng::with_seed(5);
        let mut visits = Vec::new();
        for _ in 0..passes {
            let mut pass: Vec<_> = (0..groups).collect();
            random.shuffle(&mut pass);
            visits.extend(pass);
        }
        let (mut reads, mut open) = (Vec::new(), vec![Vec::new(); readers]);
        while !visits.is_empty() || open.iter().any(|files| !files.is_empty()) {
            let files = &mut open[random.usize(..readers)];
            if files.is_empty() {
                files.extend(
                    visits.pop().iter().flat_map(|g| (0..size).map(move |n| n * groups + g)),
                );
                if is_shuffled {
                    random.shuffle(files);
                }
            }
            let is_stray = random.u32(..10) == 0;
            reads.extend(if is_stray { Some(random.u32(..groups * size)) } else { files.pop() });
        }
        reads
    }

    /// The share of files whose learned group and true group are each mostly the other.
    fn accuracy(workload: Workload) -> f64 {
        let files = workload.groups * workload.size;
        let learned = learn(&reads(workload), files as usize);
        let (mut sizes, mut both) = (HashMap::new(), HashMap::new());
        for (file, (group, _)) in (0..files).filter_map(|f| Some((f, learned.place(f)?))) {
            *sizes.entry(group).or_insert(0) += 1;
            *both.entry((group, file % workload.groups)).or_insert(0) += 1;
        }
        both.retain(|(group, _), count| *count * 2 > sizes[group].max(workload.size));
        f64::from(both.values().sum::<u32>()) / f64::from(files)
    }

    #[test]
    fn groups_are_found_whatever_their_size_order_and_interleaving() {
        let workloads = [
            PLAIN,
            Workload { passes: 2, ..PLAIN },
            Workload { passes: 30, groups: 60, ..PLAIN },
            Workload { is_shuffled: false, ..PLAIN },
            Workload { readers: 8, passes: 5, groups: 400, ..PLAIN },
            Workload { size: 4, groups: 2000, ..PLAIN },
            Workload { size: 300, groups: 100, passes: 4, ..PLAIN },
        ];
        let found = workloads.map(accuracy);
        assert!(found.iter().all(|share| *share > 0.93), "{found:.3?}");
    }

    #[test]
    fn random_reads_teach_nothing() {
        let mut random = fastrand::Rng::with_seed(6);
        for (files, reads) in [(300, 5000), (5000, 5000), (5000, 40_000)] {
            let reads: Vec<_> = (0..reads).map(|_| random.u32(..files)).collect();
            let learned = learn(&reads, files as usize);
            assert!((0..files).all(|file| learned.place(file).is_none()), "{files} files");
        }
    }

    #[test]
    fn a_sequence_keeps_its_order_whether_or_not_it_is_repeated() {
        let mut order: Vec<u32> = (0..3000).collect();
        fastrand::Rng::with_seed(7).shuffle(&mut order);
        for reads in [order.clone(), order.repeat(3), order[..1].to_vec()] {
            let learned = learn(&reads, 3001);
            let once = &reads[..reads.len().min(3000)];
            let places: Vec<_> = once.iter().map(|&file| learned.place(file).unwrap()).collect();
            // The very first reads have less company than their repeats, and may come last.
            assert!(places.iter().skip(8).is_sorted() && learned.place(3000).is_none());
        }
    }
}
