//! The erasure code: which bytes of other members add up to a span of one member.
//!
//! It is Reed-Solomon over GF(2⁸), with the second parity block changed so that little more than half
//! as much is read to rebuild a whole block. Blocks are cut into *segments* of 32 *rows*, and two known
//! constructions are applied to each segment:
//!
//! - **Zigzag** (Tamo, Wang and Bruck). The second parity sums each data block's rows in another order:
//!   reversed, in [groups](group) of 2, 4, 8 or 16. Half of the rows of the others then give one half of
//!   a data block through the first parity, and its other half through the second.
//! - **Piggyback** (Rashmi, Shah and Ramchandran). The first parity's first 16 rows are added to the
//!   second's last 16. So the last 16 rows of the others give all of the first parity.
//!
//! Any members can still be lost, as many as there are parity blocks:
//!
//! 1. The first 16 rows owe nothing to the last 16. Once they are decoded, the piggyback can be taken off.
//! 2. A reversal R undoes itself, and 1 + 1 = 0 in this field, so (R + 1)² = 0: R is the identity plus a
//!    nilpotent. Reversals also commute. So the determinant of the equations for the lost blocks is that of
//!    plain Reed-Solomon, which is not 0, plus a nilpotent, and such a sum has an inverse.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use rustfs_erasure_codec::galois_8::{ReedSolomon, div, mul, mul_slice_xor};

/// The parity block, counted from 0, that is not plain Reed-Solomon. A short span costs more by way of it.
pub const ZIGZAG_PARITY: usize = 1;
/// Segments start past the header, and on a page.
pub(super) const FIRST_SEGMENT: u64 = 4096;
/// A multiple of every segment's size. The longest entry fits in it, so decoding one takes at most twice
/// this from a source.
pub(super) const MAX_SEGMENT_BYTES: u64 = 4 << 20;
const MIN_SEGMENT_BYTES: u64 = 16 << 10;
/// Segments are made so small that a stripe has this many, since what is left over saves nothing.
const MIN_SEGMENTS: u64 = 16;
const ROWS: usize = 32;
/// Data blocks have groups of 2, 4, 8 and 16 rows in turn.
const DATA_GROUPINGS: usize = 4;
/// One more row stands for the bytes before and after the segments, which are plain Reed-Solomon.
const PLAIN_ROW: usize = ROWS;
const MAX_REMEMBERED_SOLUTIONS: usize = 1024;

/// The code of one stripe.
pub struct Coder {
    data_ends: Vec<u64>,
    /// That of the parity blocks.
    end: u64,
    segment_bytes: u64,
}

/// What one source adds to a span of another member.
pub struct Share {
    /// The source's bytes that it takes: in order, apart, and within the source.
    pub spans: Vec<Range<u64>>,
    parts: Vec<Part>,
}

/// Bytes of a source, and where in the sum they go.
struct Part {
    from: Range<u64>,
    to: usize,
    weight: u8,
}

/// A row of a source, times a weight.
struct Term {
    source: usize,
    row: usize,
    weight: u8,
}

/// The terms of each row of a member.
type Solution = Vec<Vec<Term>>;

impl Coder {
    /// The code for data blocks of these lengths. Each counts as zeros past its end.
    pub fn new(data_ends: Vec<u64>) -> Self {
        let end = data_ends.iter().copied().max().unwrap_or(0);
        let most = (end / MIN_SEGMENTS).clamp(MIN_SEGMENT_BYTES, MAX_SEGMENT_BYTES);
        Self { data_ends, end, segment_bytes: 1 << most.ilog2() }
    }

    /// The sources from which the least has to be read to rebuild all of `member`, if it has such. They
    /// are one more than the data blocks.
    pub fn helpers(&self, member: usize) -> Option<Vec<usize>> {
        let data = self.data_ends.len();
        let others = (0..=data + ZIGZAG_PARITY).filter(|&other| other != member);
        group(data, member).map(|_| others.collect())
    }

    /// The share of each of `sources` in a span of `member`. They are its [helpers](Self::helpers), or
    /// any other members, as many as there are data blocks.
    pub fn shares(&self, member: usize, span: Range<u64>, sources: &[usize]) -> Vec<Share> {
        let solution = solution(self.data_ends.len(), member, sources);
        let row_bytes = self.segment_bytes / ROWS as u64;
        let mut parts: Vec<_> = sources.iter().map(|_| Vec::new()).collect();
        let mut start = span.start;
        while start < span.end {
            let (row, row_end) = self.row_at(start);
            let (to, len) = ((start - span.start) as usize, row_end.min(span.end) - start);
            for term in &solution[row] {
                let from = start + term.row as u64 * row_bytes - row as u64 * row_bytes;
                let end = self.data_ends.get(sources[term.source]).unwrap_or(&self.end);
                let from = from..(from + len).min(*end);
                parts[term.source].extend((!from.is_empty()).then_some(Part {
                    from,
                    to,
                    weight: term.weight,
                }));
            }
            start += len;
        }
        parts.into_iter().map(Share::new).collect()
    }

    /// The row that has an offset, and where it ends.
    fn row_at(&self, offset: u64) -> (usize, u64) {
        let Some(offset) = offset.checked_sub(FIRST_SEGMENT) else {
            return (PLAIN_ROW, FIRST_SEGMENT);
        };
        let segments = self.end.saturating_sub(FIRST_SEGMENT) / self.segment_bytes;
        if offset / self.segment_bytes >= segments {
            return (PLAIN_ROW, u64::MAX);
        }
        let row_bytes = self.segment_bytes / ROWS as u64;
        let rows_before = offset / row_bytes;
        (rows_before as usize % ROWS, FIRST_SEGMENT + (rows_before + 1) * row_bytes)
    }
}

impl Share {
    fn new(mut parts: Vec<Part>) -> Self {
        parts.sort_unstable_by_key(|part| part.from.start);
        let mut spans = Vec::<Range<u64>>::new();
        for Part { from, .. } in &parts {
            match spans.last_mut().filter(|last| from.start <= last.end) {
                Some(last) => last.end = last.end.max(from.end),
                None => spans.push(from.clone()),
            }
        }
        Self { spans, parts }
    }

    /// The bytes of all its spans.
    pub fn bytes(&self) -> usize {
        self.spans.iter().map(|span| (span.end - span.start) as usize).sum()
    }

    /// Adds what the source's bytes from `offset` on contribute to `sum`. That starts as zeros, and is
    /// complete once it has had each byte of each share's spans.
    pub fn add_to(&self, sum: &mut [u8], input: &[u8], offset: u64) {
        for Part { from, to, weight } in &self.parts {
            let (start, end) = (from.start.max(offset), from.end.min(offset + input.len() as u64));
            if start < end {
                let input = &input[(start - offset) as usize..(end - offset) as usize];
                let sum = &mut sum[to + (start - from.start) as usize..][..input.len()];
                mul_slice_xor(*weight, input, sum);
            }
        }
    }

    /// The same for all its spans, which `input` has end to end.
    pub fn add_all_to(&self, sum: &mut [u8], mut input: &[u8]) {
        for span in &self.spans {
            let bytes;
            (bytes, input) = input.split_at((span.end - span.start) as usize);
            self.add_to(sum, bytes, span.start);
        }
    }
}

/// The rows of a segment fall into groups of this size for a member. Reversing each group pairs every
/// row with another, and the member's helpers give one row of each pair.
fn group(data: usize, member: usize) -> Option<usize> {
    match member.checked_sub(data) {
        None => Some(2 << (member % DATA_GROUPINGS)),
        Some(parity) => (parity == 0).then_some(ROWS),
    }
}

/// Whether a row is the one of its pair that helpers give. Reversing groups of any other size keeps such
/// rows among themselves, as each size flips one bit of the row's Gray code. They lie in long runs.
fn is_given(row: usize, group: usize) -> bool {
    (row ^ row >> 1) & (group / 2) != 0
}

fn solution(data: usize, member: usize, sources: &[usize]) -> Arc<Solution> {
    type Known = HashMap<(usize, usize, Vec<usize>), Arc<Solution>>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    let key = (data, member, sources.to_vec());
    if let Some(known) = KNOWN.lock().get(&key) {
        return known.clone();
    }
    let (solved, mut known) = (Arc::new(solve(data, member, sources)), KNOWN.lock());
    if known.len() == MAX_REMEMBERED_SOLUTIONS {
        known.clear();
    }
    known.entry(key).or_insert(solved).clone()
}

/// Gaussian elimination. An equation has the weight of each row of the data blocks, and then that of
/// each row that is read, in a sum that is zero.
fn solve(data: usize, member: usize, sources: &[usize]) -> Solution {
    // Helpers give half of their rows. One with the member's own groups gives all, since the half that
    // it would give is not the half that the second parity sums.
    let halved_by = group(data, member).filter(|_| sources.len() > data);
    let is_read = |&(source, row): &(usize, usize)| {
        let halved_by = halved_by.filter(|&size| group(data, sources[source]) != Some(size));
        row == PLAIN_ROW || halved_by.is_none_or(|size| is_given(row, size))
    };
    let rows = (0..sources.len()).flat_map(|source| (0..=PLAIN_ROW).map(move |row| (source, row)));
    let (read, unknowns): (Vec<_>, _) = (rows.filter(is_read).collect(), data * (PLAIN_ROW + 1));
    let weights = weights(data, sources.iter().fold(member, |a, &b| a.max(b)));
    let reduced = |member, row, pivots: &[(usize, Vec<u8>)]| {
        let mut equation = definition(&weights, member, row);
        equation.resize(unknowns + read.len(), 0);
        for (pivot, other) in pivots {
            if equation[*pivot] != 0 {
                mul_slice_xor(equation[*pivot], other, &mut equation);
            }
        }
        let pivot = equation[..unknowns].iter().position(|&weight| weight != 0);
        (equation, pivot)
    };
    let mut pivots = Vec::new();
    for (number, &(source, row)) in read.iter().enumerate() {
        if let (mut equation, Some(pivot)) = reduced(sources[source], row, &pivots) {
            equation[unknowns + number] = 1;
            let scale = div(1, equation[pivot]);
            pivots.push((pivot, equation.into_iter().map(|weight| mul(weight, scale)).collect()));
        }
    }
    let terms = |row| {
        let (equation, pivot) = reduced(member, row, &pivots);
        assert!(pivot.is_none(), "the sources are distinct members of a valid stripe");
        let weighted = read.iter().zip(&equation[unknowns..]).filter(|(_, weight)| **weight != 0);
        weighted.map(|(&(source, row), &weight)| Term { source, row, weight }).collect()
    };
    (0..=PLAIN_ROW).map(terms).collect()
}

/// A row of a member, as the weight of each row of each data block.
fn definition(weights: &[Vec<u8>], member: usize, row: usize) -> Vec<u8> {
    let data = weights[0].len();
    let mut sum = vec![0; data * (PLAIN_ROW + 1)];
    let is_zigzag = member == data + ZIGZAG_PARITY && row != PLAIN_ROW;
    for (block, rows) in sum.chunks_mut(PLAIN_ROW + 1).enumerate() {
        let reversal = group(data, block).filter(|_| is_zigzag).map_or(0, |group| group - 1);
        rows[row ^ reversal] = weights[member][block];
        if is_zigzag && is_given(row, ROWS) {
            rows[row ^ (ROWS - 1)] = weights[data][block];
        }
    }
    sum
}

/// The Reed-Solomon weight of each data block in each member, up to the `last`. They are what an
/// identity matrix is encoded to, and do not depend on how many parity blocks follow.
fn weights(data: usize, last: usize) -> Vec<Vec<u8>> {
    let unit = |member| (0..data).map(|block| u8::from(block == member)).collect();
    let mut members: Vec<Vec<u8>> = (0..=last.max(data)).map(unit).collect();
    let encoded = ReedSolomon::new(data, members.len() - data)
        .and_then(|library| library.encode(&mut members));
    encoded.map(|()| members).expect("a valid stripe is within the library's limits")
}

#[cfg(test)]
mod tests;
