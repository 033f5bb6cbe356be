use super::*;
use crate::limits::{MAX_DATA_SHARDS, MAX_PARITY_SHARDS, MAX_PILE_DATA_BYTES, MAX_READ_BYTES};

fn span_from(
    coder: &Coder,
    members: &[Vec<u8>],
    member: usize,
    span: Range<u64>,
    sources: &[usize],
) -> Vec<u8> {
    let mut sum = vec![0; (span.end - span.start) as usize];
    for (share, &source) in coder.shares(member, span, sources).iter().zip(sources) {
        let part = |span: &Range<u64>| &members[source][span.start as usize..span.end as usize];
        share.add_all_to(&mut sum, &share.spans.iter().map(part).collect::<Vec<_>>().concat());
    }
    sum
}

/// Random data blocks of these lengths, and their parity.
fn encoded(ends: &[u64], parity: usize) -> (Coder, Vec<Vec<u8>>) {
    let (coder, mut random) = (Coder::new(ends.into()), fastrand::Rng::with_seed(1));
    let mut members: Vec<_> = ends.iter().map(|&end| vec![0; end as usize]).collect();
    members.iter_mut().for_each(|member| random.fill(member));
    let data: Vec<_> = (0..ends.len()).collect();
    for member in ends.len()..ends.len() + parity {
        members.push(span_from(&coder, &members, member, 0..coder.end, &data));
    }
    (coder, members)
}

/// The blocks' worth of bytes that it takes to give a span.
fn cost(coder: &Coder, member: usize, span: Range<u64>, sources: &[usize]) -> f64 {
    let shares = coder.shares(member, span.clone(), sources);
    shares.iter().map(Share::bytes).sum::<usize>() as f64 / (span.end - span.start) as f64
}

/// The format as the manual words it, with the weights that it lists. Those come from a library.
#[test]
fn parity_is_what_the_format_specifies() {
    assert_eq!(mul(0x80, 2), 0x1d);
    assert_eq!(weights(2, 3)[2..], [[3, 2], [2, 3]]);
    for (end, row_bytes) in [(20_479, 512), (40_000, 512), (524_288, 1024)] {
        let (_, members) = encoded(&[end, 9000, end - 1, 5], 2);
        let sum = |weights: [u8; 4], offset: &dyn Fn(usize) -> usize| {
            let term = |n: usize| mul(weights[n], *members[n].get(offset(n)).unwrap_or(&0));
            (0..4).map(term).fold(0, |a, b| a ^ b)
        };
        let segments = 4096..end as usize - (end as usize - 4096) % (32 * row_bytes);
        for at in 0..end as usize {
            assert_eq!(members[4][at], sum([27, 28, 18, 20], &|_| at));
            let second = [28, 27, 20, 18];
            let expected = match segments.contains(&at).then(|| at - 4096) {
                None => sum(second, &|_| at),
                Some(inside) => {
                    let row = inside / row_bytes % 32;
                    let in_row = |other: usize| at + other * row_bytes - row * row_bytes;
                    let piggyback = if row >= 16 { members[4][in_row(31 - row)] } else { 0 };
                    sum(second, &|n| in_row(row ^ [1, 3, 7, 15][n])) ^ piggyback
                }
            };
            assert_eq!(members[5][at], expected, "at {at} of {end}");
        }
    }
    let segment_bytes = |end| Coder::new(vec![end]).segment_bytes;
    assert_eq!(
        [(64 << 20) - 1, 64 << 20, 128 << 20].map(segment_bytes),
        [2 << 20, 4 << 20, 4 << 20]
    );
}

#[test]
fn any_span_comes_from_any_sources_under_every_code() {
    let mut random = fastrand::Rng::with_seed(2);
    for data in 1..=usize::from(MAX_DATA_SHARDS) {
        let ends: Vec<_> = (0..data).map(|block| 60_000 - 3001 * block as u64).collect();
        let (coder, members) = encoded(&ends, MAX_PARITY_SHARDS.into());
        for (member, bytes) in members.iter().enumerate() {
            let mut others: Vec<_> = (0..members.len()).filter(|&at| at != member).collect();
            random.shuffle(&mut others);
            for sources in coder.helpers(member).into_iter().chain([others[..data].to_vec()]) {
                let start = random.usize(..bytes.len());
                for span in [0..bytes.len(), start..random.usize(start..=bytes.len())] {
                    let wanted = span.start as u64..span.end as u64;
                    let found = span_from(&coder, &members, member, wanted, &sources);
                    assert!(found == bytes[span], "{member} of {data} from {sources:?}");
                }
            }
        }
    }
}

/// The widest code has every pair of groups, alike and unlike.
#[test]
fn any_two_of_sixteen_data_blocks_come_from_the_first_two_parities() {
    let (coder, members) = encoded(&[FIRST_SEGMENT + MIN_SEGMENT_BYTES; 16], 2);
    for (a, b) in (0..16).flat_map(|a| (0..a).map(move |b| (a, b))) {
        let sources = Vec::from_iter((0..18).filter(|&at| at != a && at != b));
        assert!(span_from(&coder, &members, a, 0..coder.end, &sources) == members[a]);
    }
}

#[test]
fn helpers_give_half_their_bytes_unless_their_groups_are_alike() {
    let segment = FIRST_SEGMENT..FIRST_SEGMENT + MAX_SEGMENT_BYTES;
    for (data, member, expected) in
        [(4, 0, 2.5), (4, 3, 2.5), (4, 4, 2.5), (6, 0, 4.0), (6, 3, 3.5)]
    {
        let coder = Coder::new(vec![64 << 20; data]);
        assert_eq!(
            cost(&coder, member, segment.clone(), &coder.helpers(member).unwrap()),
            expected
        );
        assert_eq!(coder.helpers(data + 1), None);
    }
}

#[test]
fn a_short_span_takes_only_the_same_span_of_others_unless_it_needs_the_zigzag() {
    let coder = Coder::new(vec![64 << 20; 4]);
    let mut most = 0f64;
    for start in (0..2 * MAX_SEGMENT_BYTES).step_by(50_001) {
        let span = start..start + 4096;
        for member in 0..4 {
            let without = |lost| Vec::from_iter((0..6).filter(|&at| at != member && at != lost));
            for share in coder.shares(member, span.clone(), &without(5)) {
                assert_eq!(share.spans, std::slice::from_ref(&span));
            }
            for lost in (0..5).filter(|&lost| lost != member) {
                most = most.max(cost(&coder, member, span.clone(), &without(lost)));
            }
        }
    }
    assert_eq!(most, 14.0);
}

#[test]
fn one_read_can_carry_a_sources_share_in_the_longest_entry() {
    assert!(u64::from(MAX_PILE_DATA_BYTES) <= MAX_SEGMENT_BYTES);
    let (coder, sources) = (Coder::new(vec![128 << 20; 16]), Vec::from_iter(4..20));
    for start in (0..2 * MAX_SEGMENT_BYTES).step_by(300_001) {
        let shares = coder.shares(0, start..start + u64::from(MAX_PILE_DATA_BYTES), &sources);
        assert!(shares.iter().all(|share| share.bytes() <= MAX_READ_BYTES));
    }
}
