use super::*;

fn log_normal(samples: usize, random: &mut fastrand::Rng) -> Sizes {
    let mut normal = || {
        let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
        radius * (std::f64::consts::TAU * random.f64()).cos()
    };
    Sizes::new((0..samples).map(|_| normal().exp())).unwrap()
}

/// The samples by step and then by rank.
fn run(planner: &Planner, epoch: Epoch, world: usize, from: &Cursor) -> Vec<Vec<Vec<usize>>> {
    let mut steps = Vec::new();
    for rank in 0..world {
        let batches = planner.resume(&epoch.rank(rank, world), from.clone()).unwrap();
        steps.resize(batches.global_len(), Vec::new());
        assert_eq!(batches.len(), batches.clone().count());
        batches.zip(&mut steps).for_each(|(batch, step)| step.push(batch.samples));
    }
    steps
}

fn sorted(steps: &[Vec<Vec<usize>>]) -> Vec<usize> {
    let mut samples = steps.concat().concat();
    samples.sort_unstable();
    samples
}

fn balances(planner: Planner, sizes: &Sizes) -> [Planner; 3] {
    let with = |balance| planner.clone().balance(balance, sizes.clone());
    [with(Balance::Regroup), with(Balance::Nearest { speeds: Vec::new() }), planner]
}

#[test]
fn each_tail_keeps_its_promise_for_any_shape_and_balance() {
    let mut random = fastrand::Rng::with_seed(1);
    for samples in 0..60 {
        let (world, batch) = (random.usize(1..6), random.usize(1..5));
        let epoch = Epoch::new(random.u64(..));
        for planner in balances(Planner::new(samples, batch), &log_normal(samples, &mut random)) {
            let run = |tail| run(&planner.clone().tail(tail), epoch, world, &Cursor::default());

            let exact = run(Tail::Exact);
            assert!(sorted(&exact).into_iter().eq(0..samples));
            assert!(exact.concat().iter().all(|own| (1..=batch).contains(&own.len())));
            assert!(batch == 1 || samples < world || exact.iter().all(|step| step.len() == world));

            let even = run(Tail::Even);
            assert!(sorted(&even).into_iter().eq(0..samples));
            assert!(even.iter().all(|step| step.len() == world));
            let sizes = usize::from(samples >= world)..=batch.max(2);
            assert!(even.concat().iter().all(|own| sizes.contains(&own.len())));
            assert!(batch == 1 || samples < world || even == exact);

            let padded = run(Tail::Pad);
            assert!(padded.iter().all(|step| step.len() == world));
            assert!(padded.iter().all(|step| step.iter().all(|own| own.len() == step[0].len())));
            let mut all = sorted(&padded);
            assert_eq!(all.len(), samples.next_multiple_of(world));
            all.dedup();
            assert_eq!(all.len(), samples);

            let dropped = run(Tail::Drop);
            assert_eq!(dropped[..], padded[..samples / (world * batch)]);
        }
    }
}

#[test]
fn padding_repeats_the_first_samples_and_can_be_put_last() {
    let (planner, epoch) = (Planner::new(4, 2), Epoch::new(0).shuffle(Shuffle::None));
    assert_eq!(run(&planner, epoch, 3, &Cursor::default()), [[[0, 3], [1, 0], [2, 1]]]);
    let planner = planner.padding_last(true);
    assert_eq!(run(&planner, epoch, 3, &Cursor::default()), [[[0, 1], [2, 3], [0, 1]]]);
}

#[test]
fn unshuffled_batches_that_will_be_joined_keep_their_order() {
    let planner = Planner::new(11, 2).tail(Tail::Exact).padding_last(true);
    let steps = run(&planner, Epoch::new(0).shuffle(Shuffle::None), 3, &Cursor::default());
    assert!(steps.into_iter().flatten().flatten().eq(0..11));
}

#[test]
fn resuming_again_and_again_on_other_ranks_leaves_no_gap_and_no_repeat() {
    let mut random = fastrand::Rng::with_seed(2);
    for samples in (0..200).step_by(7) {
        let epoch = Epoch::new(random.u64(..));
        let planner = Planner::new(samples, 1).tail(Tail::Exact);
        for mut planner in balances(planner, &log_normal(samples, &mut random)) {
            let (mut cursor, mut taken) = (Cursor::default(), Vec::new());
            while cursor.position < samples {
                let world = random.usize(1..5);
                planner.batch_size = random.usize(1..5);
                if let Some((Balance::Nearest { speeds }, _)) = &mut planner.balance {
                    *speeds = (0..world).map(|_| 1.0 + random.f64()).collect();
                }
                let steps = run(&planner, epoch, world, &cursor);
                let stop = random.usize(..=steps.len());
                let last_rank = planner.resume(&epoch.rank(world - 1, world), cursor).unwrap();
                cursor = last_rank.cursor_after(stop);
                assert_eq!(run(&planner, epoch, world, &cursor), steps[stop..]);
                taken.extend_from_slice(&steps[..stop]);
            }
            assert!(sorted(&taken).into_iter().eq(0..samples));
        }
    }
}

#[test]
fn steps_hold_the_same_samples_on_any_ranks_and_after_regrouping() {
    let sizes = log_normal(120, &mut fastrand::Rng::with_seed(3));
    let steps = |planner: Planner, world| {
        let steps = run(&planner, Epoch::new(5), world, &Cursor::default());
        steps.chunks(1).map(sorted).collect::<Vec<_>>()
    };
    let on_four = steps(Planner::new(120, 3), 4);
    assert_eq!(on_four, steps(Planner::new(120, 6), 2));
    assert_eq!(on_four, steps(Planner::new(120, 4).balance(Balance::Regroup, sizes), 3));
}

/// The mean over steps of the last rank's time, over the time that a perfect split would take.
fn imbalance(planner: &Planner, sizes: &Sizes, speeds: &[f64]) -> f64 {
    let steps = run(planner, Epoch::new(0), speeds.len(), &Cursor::default());
    let of_step = |step: &Vec<Vec<usize>>| {
        let loads = step.iter().map(|own| own.iter().map(|&s| sizes.as_slice()[s]).sum::<f64>());
        let slowest =
            loads.clone().zip(speeds).map(|(load, speed)| load / speed).fold(0.0, f64::max);
        slowest / (loads.sum::<f64>() / speeds.iter().sum::<f64>())
    };
    steps.iter().map(of_step).sum::<f64>() / steps.len() as f64
}

#[test]
fn balancing_evens_out_log_normal_sizes() {
    let sizes = log_normal(12_800, &mut fastrand::Rng::with_seed(4));
    let [regrouped, nearest, plain] = balances(Planner::new(12_800, 16), &sizes);
    let speeds = [1.0, 1.0, 1.0, 1.0, 1.5, 1.5, 2.0, 2.0];
    let unequal = plain.clone().balance(Balance::Nearest { speeds: speeds.into() }, sizes.clone());
    let found = [&plain, &regrouped, &nearest].map(|planner| imbalance(planner, &sizes, &[1.0; 8]));
    assert!(found[0] > 1.45 && found[1] <= 1.05 && found[2] <= 1.01, "{found:?}");
    let found = imbalance(&unequal, &sizes, &speeds);
    assert!(found <= 1.02, "{found}");
}

#[test]
fn bad_settings_are_named() {
    let sizes = Sizes::new([1.0; 4]).unwrap();
    let nearest = |speeds| Planner::new(4, 1).balance(Balance::Nearest { speeds }, sizes.clone());
    let epoch = Epoch::new(0).rank(0, 2);
    for (planner, epoch, start) in [
        (Planner::new(4, 0), epoch, "invalid batch size 0"),
        (Planner::new(4, 1), epoch.rank(2, 2), "invalid rank 2"),
        (Planner::new(4, 1), epoch.start_at(5), "invalid position 5"),
        (Planner::new(4, 1), epoch.shuffle(Shuffle::PILES), "invalid shuffle"),
        (Planner::new(5, 1).balance(Balance::Regroup, sizes.clone()), epoch, "invalid sizes"),
        (nearest(vec![1.0]), epoch, "invalid speeds"),
        (nearest(vec![1.0, 0.0]), epoch, "invalid speeds"),
        (nearest(Vec::new()), epoch.start_at(2), "invalid position 2"),
        (nearest(Vec::new()), epoch.shuffle(Shuffle::None), "invalid shuffle `none`"),
    ] {
        let message = planner.steps(&epoch).err().unwrap().to_string();
        assert!(message.starts_with(start), "{message}");
    }
    assert!(Sizes::new([f64::NAN]).is_err() && Sizes::new([-1.0]).is_err());
}

#[test]
fn absurd_sizes_are_refused_before_anything_is_allocated() {
    let refusal = |samples, batch, world| {
        let steps = Planner::new(samples, batch).steps(&Epoch::new(0).rank(0, world));
        steps.err().map(|error| error.to_string())
    };
    assert!(refusal(10, 1 << 31, 1 << 31).unwrap().contains("at most 1048576 ranks"));
    assert!(refusal(1 << 60, 1 << 40, 1).unwrap().contains("1 to 16777216 samples"));
    assert!(refusal(10, usize::MAX, 2).unwrap().contains("batch size"));
    assert_eq!(refusal(10, 1 << 40, MAX_WORLD_SIZE), None);
}
