//! Giving the ranks of one step equal work. Each keeps its number of samples, so that the mean of
//! the ranks' gradients is still the mean over the samples.

use std::{cmp::Reverse, collections::BinaryHeap, ops::Range};

use super::pool::Pool;

/// Bounds the work for a step. Few steps gain anything after a dozen swaps.
const MAX_SWAPS: usize = 64;

/// A sample at its position in the epoch.
#[derive(Clone, Copy)]
pub(super) struct Assigned {
    pub sample: usize,
    pub position: usize,
    pub size: f64,
}

/// Deals the step again, largest sample first, each to the least loaded rank that has room.
pub(super) fn regroup(batches: &mut [Vec<Assigned>]) {
    let room: Vec<_> = batches.iter().map(Vec::len).collect();
    let mut slots: Vec<_> = batches.iter_mut().flat_map(|batch| batch.drain(..)).collect();
    slots.sort_by(|a, b| b.size.total_cmp(&a.size));
    // Floats that are not negative sort as their bits do.
    let mut open: BinaryHeap<_> =
        (0..room.len()).filter(|&rank| room[rank] > 0).map(|rank| Reverse((0, rank))).collect();
    for slot in slots {
        let Some(Reverse((load, rank))) = open.pop() else { break };
        batches[rank].push(slot);
        if batches[rank].len() < room[rank] {
            open.push(Reverse(((f64::from_bits(load) + slot.size).to_bits(), rank)));
        }
    }
}

/// Draws a step's samples in rounds of one for each rank. The ranks take turns to open a round with
/// a random sample, and each other takes the one that brings it nearest to finishing at that time.
pub(super) fn draw(pool: &mut Pool, positions: Range<usize>, speeds: &[f64]) -> Vec<Vec<Assigned>> {
    let world = speeds.len();
    let (mut batches, mut loads) = (vec![Vec::new(); world], vec![0.0; world]);
    for round in positions.clone().step_by(world) {
        let ranks = world.min(positions.end - round);
        let mut time = None;
        for rank in (0..ranks).map(|turn| (round / world + turn) % ranks) {
            let drawn = match time {
                Some(time) => pool.nearest(time * speeds[rank] - loads[rank]),
                None => pool.random(),
            };
            let Some((sample, size)) = drawn else { break };
            loads[rank] += size;
            time.get_or_insert(loads[rank] / speeds[rank]);
            batches[rank].push(Assigned { sample, position: round + rank, size });
        }
    }
    batches
}

/// Swaps samples between the rank that would finish last and another, while that ends the step sooner.
pub(super) fn even_out(batches: &mut [Vec<Assigned>], speeds: &[f64]) {
    let settle = |batch: &mut Vec<Assigned>| {
        batch.sort_by(|a, b| a.size.total_cmp(&b.size));
        batch.iter().map(|slot| slot.size).sum::<f64>()
    };
    let mut loads: Vec<_> = batches.iter_mut().map(settle).collect();
    let mut ranks: Vec<_> = (0..batches.len()).collect();
    for _ in 0..MAX_SWAPS {
        ranks.sort_by(|&a, &b| (loads[a] / speeds[a]).total_cmp(&(loads[b] / speeds[b])));
        let Some((&last, others)) = ranks.split_last() else { return };
        let best_swap = |&other: &usize| {
            let time_after = |moved: f64| {
                ((loads[last] - moved) / speeds[last]).max((loads[other] + moved) / speeds[other])
            };
            let ideal = (loads[last] * speeds[other] - loads[other] * speeds[last])
                / (speeds[last] + speeds[other]);
            let (from, to) = (&batches[last], &batches[other]);
            let swaps = from.iter().enumerate().flat_map(|(given, slot)| {
                let near = to.partition_point(|taken| taken.size < slot.size - ideal);
                (near.saturating_sub(1)..to.len().min(near + 1))
                    .map(move |taken| (time_after(slot.size - to[taken].size), given, taken))
            });
            let (time, given, taken) = swaps.min_by(|a, b| a.0.total_cmp(&b.0))?;
            (time < time_after(0.0)).then_some((other, given, taken))
        };
        let Some((other, given, taken)) = others.iter().find_map(best_swap) else { return };
        (batches[last][given], batches[other][taken]) =
            (batches[other][taken], batches[last][given]);
        for rank in [last, other] {
            loads[rank] = settle(&mut batches[rank]);
        }
    }
}
