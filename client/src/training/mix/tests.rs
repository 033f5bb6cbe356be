use std::collections::HashMap;

use fastrand::Rng;

use super::*;
use crate::{
    Epoch,
    training::{Planner, Tail},
};

fn weight(random: &mut Rng) -> f64 {
    [1.0, f64::from(random.u8(1..9)), random.f64().powi(4) + 1e-4][random.usize(..3)]
}

fn sources(random: &mut Rng, count: usize) -> Vec<MixSource> {
    (0..count)
        .map(|at| MixSource::new(at.to_string(), random.usize(1..60), weight(random)))
        .collect()
}

/// Checks that each round of a source's samples has each of them once.
fn assert_whole_rounds(samples: &[usize], len: usize, seed: u64) {
    for round in samples.chunks(len) {
        let distinct: HashSet<_> = round.iter().filter(|&&sample| sample < len).collect();
        assert_eq!(distinct.len(), round.len(), "seed {seed}");
    }
}

#[test]
fn each_count_stays_near_its_share_and_no_source_repeats_before_it_runs_out() {
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let count = [1, 2, 3, 5, 8, 100][seed as usize % 6];
        let mix = Mix::new(sources(&mut random, count)).unwrap();
        let mut given = vec![Vec::new(); count];
        for position in 0..1000 {
            let (source, sample) = mix.get(Some(seed), position);
            given[source].push(sample);
            let now = mix.sources_at(position + 1);
            assert!(now.iter().map(|own| own.drawn as usize).eq(given.iter().map(Vec::len)));
        }
        for position in (0..1000).chain([1 << 40]) {
            for (source, count) in mix.sources.iter().zip(mix.counts(position)) {
                let due = position as f64 * source.weight / mix.total_weight;
                assert!((count as f64 - due).abs() < 1.7, "seed {seed}");
            }
        }
        given
            .iter()
            .zip(&mix.sources)
            .for_each(|(all, own)| assert_whole_rounds(all, own.len, seed));
    }
}

#[test]
fn weights_that_change_at_any_time_keep_the_counts_and_the_rounds() {
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(2..=5);
        let mut all = sources(&mut random, count);
        let (mut given, mut due) = (vec![Vec::new(); count], vec![0.0; count]);
        for _ in 0..30 {
            all.iter_mut().for_each(|source| source.weight = weight(&mut random));
            let (mix, most) = (Mix::new(all).unwrap(), [4, 50][random.usize(..2)]);
            let draws = random.u64(..most);
            for position in 0..draws {
                let (source, sample) = mix.get(Some(seed), position);
                given[source].push(sample);
                for (at, own) in mix.sources.iter().enumerate() {
                    due[at] += own.weight / mix.total_weight;
                    assert!((given[at].len() as f64 - due[at]).abs() < 2.0, "seed {seed}");
                }
            }
            all = mix.sources_at(draws);
        }
        given.iter().zip(&all).for_each(|(given, own)| assert_whole_rounds(given, own.len, seed));
    }
}

#[test]
fn sources_that_come_go_or_swap_places_carry_on_with_their_own_shuffles() {
    for seed in 0..50 {
        let mut random = Rng::with_seed(seed);
        let (mut all, mut given) = (sources(&mut random, 3), HashMap::<_, Vec<_>>::new());
        for round in 0..8 {
            all.push(MixSource::new(format!("new {round}"), random.usize(1..40), 1.0));
            all[0].weight = 0.0;
            random.shuffle(&mut all);
            let mix = Mix::new(all).unwrap();
            for position in 0..70 {
                let (source, sample) = mix.get(Some(seed), position);
                assert!(mix.sources[source].weight > 0.0);
                given.entry(mix.sources[source].name.clone()).or_default().push(sample);
            }
            all = mix.sources_at(70);
        }
        for MixSource { name, len, .. } in all {
            let alone = Mix::new(vec![MixSource::new(&name, len, 1.0)]).unwrap();
            let given = given.remove(&name).unwrap_or_default();
            let expected = (0..given.len() as u64).map(|at| alone.get(Some(seed), at).1);
            assert!(expected.eq(given.iter().copied()), "seed {seed}");
        }
    }
}

#[test]
fn a_small_source_comes_again_in_a_new_order() {
    let mix = Mix::new(vec![MixSource::new("a", 20, 1.0)]).unwrap();
    let round = |seed, start| (start..start + 20).map(|at| mix.get(seed, at).1).collect::<Vec<_>>();
    assert!(round(Some(0), 0) != round(Some(0), 20) && round(Some(0), 0) != round(Some(1), 0));
    assert!(round(None, 20).into_iter().eq(0..20));
}

#[test]
fn a_step_has_the_same_samples_on_any_number_of_ranks_and_no_rank_is_left_with_one_source() {
    for seed in 0..40 {
        let mut random = Rng::with_seed(seed);
        let mut all = sources(&mut random, 2);
        all[1].weight = all[0].weight;
        let (first_len, mix, start) = (all[0].len, Mix::new(all).unwrap(), random.u64(..1000));
        for world in [1, 2, 3, 12] {
            let planner = Planner::new(360, 12 / world).tail(Tail::Even).mix(mix.clone(), start);
            let epoch = Epoch::new(0).seed(seed).start_at(24);
            let mut steps = vec![Vec::new(); 28];
            for rank in 0..world {
                let batches: Vec<_> = planner.steps(&epoch.rank(rank, world)).unwrap().collect();
                let samples = batches.iter().flat_map(|batch| &batch.samples);
                let sources: HashSet<_> = samples.map(|&sample| sample < first_len).collect();
                assert_eq!(sources.len(), 2, "seed {seed}");
                for (step, batch) in steps.iter_mut().zip(batches) {
                    step.extend(batch.positions.into_iter().zip(batch.samples));
                }
            }
            steps.iter_mut().for_each(|step| step.sort_unstable());
            let expected =
                (0..336).map(|at| (24 + at as usize, mix.get_joined(Some(seed), start + at)));
            assert!(steps.concat().into_iter().eq(expected), "seed {seed}");
        }
    }
}
