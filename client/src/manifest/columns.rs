//! Tables of numbers and lists of paths that take little space, and can be read at any row.
//!
//! ```text
//! sections:  the length u32 of each, then the bytes of each
//! columns:   rows u32, (base u64, scale u64, bits u8) of each column, the rows, 16 zero bytes
//! paths:     sections: columns (end of the middle, prefix, suffix) | the middles
//! ```
//!
//! A number is `base + scale × cell`, and a row is its cells' bits end to end, so reading one costs
//! one cache miss. Every 32nd path is whole in its *middle*. The others have only what lies between
//! a prefix and a suffix that they share with it.

use bytes::{Buf, BufMut, Bytes};
use phdfs_common::buffers::prefetch;

const WINDOW_BYTES: usize = size_of::<u128>();
const PATHS_PER_RUN: usize = 32;

pub(super) fn join_sections<const N: usize>(sections: [&[u8]; N]) -> Vec<u8> {
    let lens = sections.iter().flat_map(|section| (section.len() as u32).to_le_bytes());
    let mut bytes: Vec<_> = lens.collect();
    sections.iter().for_each(|section| bytes.extend_from_slice(section));
    bytes
}

/// Takes the sections off the front of `bytes`.
pub(super) fn split_sections<const N: usize>(bytes: &mut Bytes) -> Option<[Bytes; N]> {
    let mut lens = (bytes.len() >= 4 * N).then(|| bytes.split_to(4 * N))?;
    let lens = [(); N].map(|()| lens.get_u32_le() as usize);
    (lens.iter().sum::<usize>() <= bytes.len()).then(|| lens.map(|len| bytes.split_to(len)))
}

#[derive(Clone, Copy, Default)]
struct Column {
    base: u64,
    scale: u64,
    mask: u64,
    first_bit: usize,
}

pub(super) struct Columns<const N: usize> {
    columns: [Column; N],
    row_bits: usize,
    len: usize,
    rows: Bytes,
}

fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

impl<const N: usize> Columns<N> {
    pub fn encode(rows: &[[u64; N]]) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.put_u32_le(rows.len() as u32);
        let columns: [_; N] = std::array::from_fn(|column| {
            let values = rows.iter().map(|row| row[column]);
            let (base, most) =
                (values.clone().min().unwrap_or(0), values.clone().max().unwrap_or(0));
            // Times are often whole seconds.
            let divide =
                |scale, value| if scale == 1 { 1 } else { common_divisor(value - base, scale) };
            let scale = values.fold(0, divide).max(1);
            let bits = u64::BITS - ((most - base) / scale).leading_zeros();
            bytes.put_u64_le(base);
            bytes.put_u64_le(scale);
            bytes.put_u8(bits as u8);
            (base, scale, bits)
        });
        let (mut window, mut filled) = (0u128, 0);
        for row in rows {
            for (value, &(base, scale, bits)) in row.iter().zip(&columns) {
                let cell = if scale == 1 { value - base } else { (value - base) / scale };
                (window, filled) = (window | u128::from(cell) << filled, filled + bits);
                if filled >= u64::BITS {
                    bytes.put_u64_le(window as u64);
                    (window, filled) = (window >> u64::BITS, filled - u64::BITS);
                }
            }
        }
        bytes.put_uint_le(window as u64, filled.div_ceil(8) as usize);
        bytes.put_bytes(0, WINDOW_BYTES);
        bytes
    }

    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let (len, mut columns, mut row_bits) =
            (bytes.try_get_u32_le().ok()? as usize, [Column::default(); N], 0);
        for column in &mut columns {
            let (base, scale) = (bytes.try_get_u64_le().ok()?, bytes.try_get_u64_le().ok()?);
            let bits = bytes.try_get_u8().ok().filter(|&bits| bits <= 64)?;
            *column =
                Column { base, scale, mask: ((1u128 << bits) - 1) as u64, first_bit: row_bits };
            row_bits += usize::from(bits);
        }
        let is_whole = bytes.len() == (len * row_bits).div_ceil(8) + WINDOW_BYTES;
        is_whole.then_some(Self { columns, row_bits, len, rows: bytes })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn cell(&self, row: usize, column: usize) -> u64 {
        debug_assert!(row < self.len);
        let Column { base, scale, mask, first_bit } = self.columns[column];
        let bit = row * self.row_bits + first_bit;
        let cell = ((&self.rows[bit / 8..]).get_u128_le() >> (bit % 8)) as u64 & mask;
        base.wrapping_add(cell.wrapping_mul(scale))
    }

    #[inline]
    pub fn row(&self, row: usize) -> [u64; N] {
        std::array::from_fn(|column| self.cell(row, column))
    }

    #[inline]
    pub fn prefetch(&self, row: usize) {
        for edge in [row * self.row_bits / 8, (row + 1) * self.row_bits / 8 + WINDOW_BYTES - 1] {
            prefetch(&self.rows[edge..=edge]);
        }
    }
}

#[derive(Default)]
pub(super) struct PathsBuilder {
    rows: Vec<[u64; 3]>,
    middles: Vec<u8>,
    whole: Vec<u8>,
}

impl PathsBuilder {
    pub fn push(&mut self, path: &str) {
        let (path, mut prefix, mut suffix) = (path.as_bytes(), 0, 0);
        if self.rows.len().is_multiple_of(PATHS_PER_RUN) {
            path.clone_into(&mut self.whole);
        } else {
            let is_same = |(a, b): &(&u8, &u8)| a == b;
            prefix = path.iter().zip(&self.whole).take_while(is_same).count();
            suffix = path[prefix..]
                .iter()
                .rev()
                .zip(self.whole.iter().rev())
                .take_while(is_same)
                .count();
        }
        self.middles.extend_from_slice(&path[prefix..path.len() - suffix]);
        self.rows.push([self.middles.len(), prefix, suffix].map(|number| number as u64));
    }

    pub fn encode(&self) -> Vec<u8> {
        join_sections([&Columns::encode(&self.rows), &self.middles])
    }
}

pub(super) struct Paths {
    rows: Columns<3>,
    middles: Bytes,
}

impl Paths {
    pub fn decode(mut bytes: Bytes) -> Option<Self> {
        let [rows, middles] = split_sections(&mut bytes)?;
        Some(Self { rows: Columns::decode(rows)?, middles })
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    fn middle(&self, row: usize) -> &[u8] {
        let end = |row| self.rows.cell(row, 0) as usize;
        &self.middles[row.checked_sub(1).map_or(0, end)..end(row)]
    }

    /// A path's bytes, in three parts.
    fn parts(&self, row: usize) -> [&[u8]; 3] {
        let whole = self.middle(row - row % PATHS_PER_RUN);
        let [prefix, suffix] = [1, 2].map(|column| self.rows.cell(row, column) as usize);
        [&whole[..prefix], self.middle(row), &whole[whole.len() - suffix..]]
    }

    pub fn get(&self, row: usize) -> String {
        String::from_utf8(self.parts(row).concat()).expect("it was a string, and has a checksum")
    }

    /// Prefetches what says where a path's parts are.
    pub fn prefetch_places(&self, row: usize) {
        self.rows.prefetch(row);
        self.rows.prefetch(row - row % PATHS_PER_RUN);
    }

    pub fn prefetch_parts(&self, row: usize) {
        prefetch(self.middle(row));
        prefetch(self.middle(row - row % PATHS_PER_RUN));
    }

    /// The number of paths before `path`, if they are in bytewise order.
    pub fn count_before(&self, path: &str) -> usize {
        let is_before = |row| self.parts(row).into_iter().flatten().lt(path.as_bytes());
        super::partition_point(self.len(), is_before)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn numbers_come_back(rows in vec(any::<[u64; 3]>(), 0..40), shifts in [0..64u32, 0..64u32], scale in 1..1000u64) {
            let narrow = |[a, b, c]: [u64; 3]| [a >> shifts[0], (b >> shifts[1]) / scale * scale, 7, c];
            let rows: Vec<_> = rows.into_iter().map(narrow).collect();
            let columns = Columns::<4>::decode(Columns::encode(&rows).into()).unwrap();
            prop_assert_eq!((0..columns.len()).map(|row| columns.row(row)).collect::<Vec<_>>(), rows);
        }

        #[test]
        fn paths_come_back_and_are_found(mut all in vec("[aéè/]{0,6}", 0..80), other in "[aé]{0,4}") {
            all.sort();
            let mut builder = PathsBuilder::default();
            all.iter().for_each(|path| builder.push(path));
            let paths = Paths::decode(builder.encode().into()).unwrap();
            prop_assert_eq!(paths.count_before(&other), all.partition_point(|path| *path < other));
            prop_assert_eq!((0..paths.len()).map(|row| paths.get(row)).collect::<Vec<_>>(), all);
        }
    }
}
