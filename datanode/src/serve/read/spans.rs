//! Reading many spans of a file with few system calls: neighbours, or nearly, become one `preadv`.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    ops::Range,
};

use phdfs_common::read_ahead::announce;

use super::Reach;

/// Reading and dropping this many bytes costs less than another system call.
const MAX_GAP_BYTES: u64 = 8 << 10;

fn is_near(a: &Range<u64>, b: &Range<u64>) -> bool {
    (a.end..=a.end + MAX_GAP_BYTES).contains(&b.start)
}

/// Tells the kernel that the spans are about to be read.
pub(in crate::serve) fn announce_spans(file: &File, spans: &[Range<u64>]) {
    for near in spans.chunk_by(is_near) {
        announce(file, near[0].start..near[near.len() - 1].end);
    }
}

/// Fills `output` with the spans of `file`, laid end to end.
pub(in crate::serve) fn read_spans(
    file: &File,
    spans: &[Range<u64>],
    mut output: &mut [u8],
    scratch: &mut Vec<u8>,
    reach: Reach,
) -> io::Result<()> {
    let len = |span: &Range<u64>| (span.end - span.start) as usize;
    for run in spans.chunk_by(is_near) {
        if let [span] = run {
            let wanted;
            (wanted, output) = output.split_at_mut(len(span));
            read_all_at(
                file,
                &mut [IoSliceMut::new(wanted)][..usize::from(!span.is_empty())],
                span.start,
                reach,
            )?;
            continue;
        }
        let gap_bytes = run.windows(2).map(|pair| len(&(pair[0].end..pair[1].start))).sum();
        if scratch.len() < gap_bytes {
            scratch.resize(gap_bytes, 0);
        }
        let mut gaps = &mut scratch[..];
        let mut slices = Vec::new();
        let mut end = run[0].start;
        for touching in run.chunk_by(|a, b| a.end == b.start) {
            let whole = touching[0].start..touching[touching.len() - 1].end;
            let (gap, wanted);
            (gap, gaps) = gaps.split_at_mut(len(&(end..whole.start)));
            (wanted, output) = output.split_at_mut(len(&whole));
            slices.extend([gap, wanted].into_iter().filter(|s| !s.is_empty()).map(IoSliceMut::new));
            end = whole.end;
        }
        read_all_at(file, &mut slices, run[0].start, reach)?;
    }
    Ok(())
}

fn read_all_at(
    file: &File,
    mut slices: &mut [IoSliceMut],
    mut offset: u64,
    reach: Reach,
) -> io::Result<()> {
    while !slices.is_empty() {
        // rustix passes on as many slices as the system takes in one call.
        let read = rustix::io::retry_on_intr(|| match reach {
            Reach::Disk => rustix::io::preadv(file, slices, offset),
            Reach::Memory => {
                rustix::io::preadv2(file, slices, offset, rustix::io::ReadWriteFlags::NOWAIT)
            }
        })?;
        if read == 0 {
            return Err(io::Error::other("the file is cut short"));
        }
        IoSliceMut::advance_slices(&mut slices, read);
        offset += read as u64;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn spans_that_touch_skip_repeat_or_go_back_read_as_if_each_were_read_alone() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..200_000).map(|_| random.u8(..)).collect();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        // The first round makes one run of more slices than a system call takes.
        for steps in [&[1][..], &[0, 0, 3, -5, 9000]] {
            let mut end = 0i64;
            let mut span = |_| {
                let start = (end + steps[random.usize(..steps.len())]).rem_euclid(199_000);
                end = start + random.i64(0..50);
                start as u64..end as u64
            };
            let spans: Vec<_> = (0..3000).map(&mut span).collect();
            let parts = spans.iter().map(|span| &bytes[span.start as usize..span.end as usize]);
            let expected = parts.collect::<Vec<_>>().concat();
            let mut output = vec![0; expected.len()];
            read_spans(&file, &spans, &mut output, &mut Vec::new(), Reach::Disk).unwrap();
            assert_eq!(output, expected);
        }
    }
}
