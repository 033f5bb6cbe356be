use super::*;
use crate::{
    format::salvage::tests::{BLOCK, block_of, files},
    ids::DatasetId,
    stored::Code,
};

const CLUSTER: ClusterId = ClusterId(1);

/// A stripe of blocks of unlike lengths, and the file of each member.
fn stripe_of(data: usize, code: &str) -> (Stripe, Vec<Vec<u8>>) {
    let code: Code = code.parse().unwrap();
    let dataset_name = "ds".to_owned().try_into().unwrap();
    let mut stripe = Stripe { dataset: DatasetId(2), dataset_name, code, shards: Vec::new() };
    let block = |n: usize| block_of(&[files(n as u64, &[n * 700 % 1900, 5]), files(9, &[n])]).0;
    let mut members: Vec<_> = (0..data).map(block).collect();
    for (file, id) in members.iter().zip(0..) {
        stripe.shards.push(Shard { block: BlockId(id), ..Shard::of_data(BLOCK, file).unwrap() });
    }
    let all: Vec<_> = (0..data).collect();
    for member in data..data + usize::from(code.parity) {
        let mut sum = vec![0; members.iter().map(Vec::len).max().unwrap()];
        for (file, weight) in members.iter().zip(weights(member, &all)) {
            add_weighted(&mut sum, file, weight, false);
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

/// The weights are part of the format, and come from a library.
#[test]
fn the_weights_are_those_that_the_format_specifies() {
    assert_eq!(weights(4, &[0, 1, 2, 3]), [27, 28, 18, 20]);
    assert_eq!(weights(5, &[0, 1, 2, 3]), [28, 27, 20, 18]);
    assert_eq!([weights(2, &[0, 1]), weights(3, &[0, 1])], [[3, 2], [2, 3]]);
    let mut sum = [0];
    add_weighted(&mut sum, &[0x80], 2, true);
    assert_eq!(sum, [0x1d]);
}

#[test]
fn any_members_up_to_the_parity_can_be_lost_and_one_more_cannot() {
    for (data, code) in [(4, "4+2"), (1, "4+2"), (2, "2+1"), (5, "6+4"), (16, "16+2")] {
        let (stripe, members) = stripe_of(data, code);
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
    let (stripe, sound) = stripe_of(4, "4+2");
    for source in 1..6 {
        let mut members = sound.clone();
        match source % 2 {
            0 => members[source].truncate(600),
            _ => members[source][600] ^= 1,
        }
        assert_eq!(rebuild(&stripe, &members, 0, &[0]).unwrap(), sound[0]);
        let other = source % 5 + 1;
        assert!(rebuild(&stripe, &members, 0, &[0, other]).is_err());
    }
}

#[test]
fn every_range_of_a_member_decodes_from_every_choice() {
    let (stripe, members) = stripe_of(3, "3+2");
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
    let (stripe, members) = stripe_of(2, "2+1");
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
