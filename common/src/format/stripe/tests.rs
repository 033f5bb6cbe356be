use std::cell::Cell;

use super::*;
use crate::{
    format::salvage::tests::{BLOCK, block_of, files},
    ids::DatasetId,
    stored::Code,
};

const CLUSTER: ClusterId = ClusterId(1);

/// With this many, a block has two segments.
const SEGMENTED_BYTES: usize = 37_000;

/// A stripe of blocks of a little over `bytes`, all unlike, and the file of each member.
fn stripe_of(data: usize, code: &str, bytes: usize) -> (Stripe, Vec<Vec<u8>>) {
    let code: Code = code.parse().unwrap();
    let dataset_name = "ds".to_owned().try_into().unwrap();
    let mut stripe = Stripe { dataset: DatasetId(2), dataset_name, code, shards: Vec::new() };
    let block = |n: usize| block_of(&[files(n as u64, &[n * 700 % 1900, bytes]), files(9, &[n])]).0;
    let mut members: Vec<_> = (0..data).map(block).collect();
    for (file, id) in members.iter().zip(0..) {
        stripe.shards.push(Shard { block: BlockId(id), ..Shard::of_data(BLOCK, file).unwrap() });
    }
    let all: Vec<_> = (0..data).collect();
    let coder = Coder::new(members.iter().map(|file| file.len() as u64).collect());
    for member in data..data + usize::from(code.parity) {
        let mut sum = vec![0; members.iter().map(Vec::len).max().unwrap()];
        for (file, share) in members.iter().zip(coder.shares(member, 0..sum.len() as u64, &all)) {
            share.add_to(&mut sum, file, 0);
        }
        stripe.shards.push(Shard::of_parity(BlockId(member as u64), &sum));
        members.push(sum);
    }
    for (member, file) in members.iter_mut().enumerate() {
        file[..HEADER_BYTES].copy_from_slice(&stripe.header(CLUSTER, member));
        file.extend(if member < data { Vec::new() } else { stripe.tail() });
    }
    (stripe, members)
}

fn rebuild(
    stripe: &Stripe,
    members: &[Vec<u8>],
    member: usize,
    lost: &[usize],
) -> Result<Vec<u8>, FormatError> {
    let left = members.iter().enumerate().filter(|(at, _)| !lost.contains(at));
    let sources = left.map(|(at, file)| (at, file as &dyn ReadAt)).collect();
    stripe.rebuild(CLUSTER, member, sources, || Ok(Vec::new()))
}

#[test]
fn any_members_up_to_the_parity_can_be_lost_and_one_more_cannot() {
    for (data, code) in [(4, "4+2"), (1, "4+2"), (2, "2+1"), (5, "6+4"), (16, "16+2")] {
        let (stripe, members) = stripe_of(data, code, SEGMENTED_BYTES);
        let parity = u32::from(stripe.code.parity);
        for set in (1u32..1 << members.len()).filter(|set| set.count_ones() <= parity + 1) {
            let lost: Vec<_> = (0..members.len()).filter(|at| set >> at & 1 == 1).collect();
            for &member in &lost {
                match rebuild(&stripe, &members, member, &lost) {
                    Ok(file) => assert!(file == members[member] && set.count_ones() <= parity),
                    Err(FormatError::TooFewShards { .. }) => {
                        assert_eq!(set.count_ones(), parity + 1)
                    }
                    Err(other) => panic!("{code}, {lost:?}: {other}"),
                }
            }
        }
    }
}

#[test]
fn a_damaged_or_truncated_source_is_left_out_and_never_gives_wrong_bytes() {
    let (stripe, sound) = stripe_of(4, "4+2", SEGMENTED_BYTES);
    // Before the first segment, and in a row that helpers give.
    for (source, at) in (1..6).flat_map(|source| [(source, 600), (source, 5000)]) {
        let mut members = sound.clone();
        match source % 2 {
            0 => members[source].truncate(at),
            _ => members[source][at] ^= 1,
        }
        assert_eq!(rebuild(&stripe, &members, 0, &[0]).unwrap(), sound[0]);
        let other = source % 5 + 1;
        assert!(rebuild(&stripe, &members, 0, &[0, other]).is_err());
    }
}

#[test]
fn a_member_is_rebuilt_from_half_of_each_other_but_for_the_second_parity() {
    struct Counted<'a>(&'a [u8], &'a Cell<usize>);
    impl ReadAt for Counted<'_> {
        fn size(&self) -> io::Result<u64> {
            self.0.size()
        }

        fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
            self.1.update(|bytes| bytes + buffer.len());
            self.0.read_into(buffer, offset)
        }
    }
    let (stripe, members) = stripe_of(4, "4+2", 600_000);
    for (member, file) in members.iter().enumerate() {
        let bytes = Cell::new(0);
        let counted: Vec<_> = members.iter().map(|other| Counted(other, &bytes)).collect();
        let others = counted.iter().enumerate().filter(|&(at, _)| at != member);
        let sources = others.map(|(at, other)| (at, other as &dyn ReadAt)).collect();
        assert!(stripe.rebuild(CLUSTER, member, sources, || Ok(Vec::new())).unwrap() == *file);
        let (blocks, least) =
            (bytes.get() as f64 / file.len() as f64, if member == 5 { 4.0 } else { 2.5 });
        assert!((blocks - least).abs() < 0.1, "{blocks} blocks for member {member}");
    }
}

#[test]
fn every_range_of_a_member_decodes_from_every_choice() {
    let (stripe, members) = stripe_of(3, "3+2", SEGMENTED_BYTES);
    for (member, file) in members.iter().enumerate() {
        let others = members.iter().enumerate().filter(|&(at, _)| at != member);
        let sources: Vec<_> = others.map(|(at, file)| (at, file as &dyn ReadAt)).collect();
        assert_eq!(stripe.decode(CLUSTER, member, &sources).count(), 4);
        for decoded in stripe.decode(CLUSTER, member, &sources) {
            for start in (0..file.len()).step_by(97) {
                let mut part = vec![7; (file.len() - start).min(300)];
                decoded.read_into(&mut part, start as u64).unwrap();
                assert_eq!(part, file[start..][..part.len()], "member {member} from {start}");
            }
            assert!(decoded.read_into(&mut [0; 2], file.len() as u64 - 1).is_err());
        }
    }
}

#[test]
fn any_change_to_a_parity_block_is_noticed() {
    let (stripe, members) = stripe_of(2, "2+1", 5);
    let is_sound = |file: &Vec<u8>| {
        Stripe::of_block(file).is_ok_and(|found| found.as_ref() == Some(&stripe))
            && stripe.shards[2].is_in(file)
    };
    assert!(is_sound(&members[2]));
    assert_eq!(Stripe::of_block(&members[0]).unwrap(), None);
    for at in 0..members[2].len() {
        let mut file = members[2].clone();
        file[at] ^= 0x10;
        assert!(!is_sound(&file) && !is_sound(&members[2][..at].to_vec()), "byte {at}");
    }
}

#[test]
fn a_code_is_two_numbers_within_their_limits() {
    assert_eq!(" 6 + 3".parse::<Code>().unwrap(), Code { data: 6, parity: 3 });
    for text in ["4", "4+", "1+1", "17+2", "4+0", "4+5", "4+2+1", "4-2", "260+2"] {
        assert!(text.parse::<Code>().is_err(), "{text}");
    }
}
