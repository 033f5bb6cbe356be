use super::*;

/// Takes up to `most` batches of an epoch of `steps`, as a loader does. Gives the epoch and step
/// of each.
fn run(
    position: &mut Position,
    steps: usize,
    most: usize,
    has_gradients: bool,
) -> Vec<(u64, usize)> {
    let outer = position.latest().map(|pass| pass.id);
    let pass = position.begin(outer, has_gradients);
    let taken: Vec<_> = (pass.start.cursor.position..steps).take(most).collect();
    for &step in &taken {
        position.hand_over(pass.id, Cursor::new(step + 1, Vec::new()), step + 1 == steps);
    }
    if taken.len() < most {
        position.finish(pass.id);
    }
    position.close(pass.id, outer);
    taken.into_iter().map(|step| (pass.start.epoch, step)).collect()
}

fn for_seeds(check: impl Fn(&mut fastrand::Rng)) {
    for seed in 0..300 {
        let run = std::panic::AssertUnwindSafe(|| check(&mut fastrand::Rng::with_seed(seed)));
        assert!(std::panic::catch_unwind(run).is_ok(), "with the seed {seed}");
    }
}

#[test]
fn a_job_that_is_killed_and_resumed_anywhere_takes_each_step_once() {
    for_seeds(|random| {
        let (steps, calls_set_epoch) = (random.usize(1..6), random.bool());
        let (mut position, mut taken) = (Position::default(), Vec::new());
        while position.place().epoch < 4 {
            let mut resumed = Position::default();
            resumed.load(position.place(), position.is_stepping());
            if calls_set_epoch {
                resumed.set_epoch(resumed.epoch());
            }
            taken.extend(run(&mut resumed, steps, random.usize(1..8), true));
            position = resumed;
        }
        let all = (0..4).flat_map(|epoch| (0..steps).map(move |step| (epoch, step)));
        assert_eq!(taken, all.collect::<Vec<_>>());
    });
}

#[test]
fn looks_and_evaluations_between_passes_change_no_step_of_training() {
    for_seeds(|random| {
        let (steps, mut plain, mut busy) =
            (random.usize(3..7), Position::default(), Position::default());
        for epoch in 0..5 {
            if random.bool() {
                run(&mut busy, steps, 1, true);
            }
            if epoch > 0 && random.bool() {
                assert_eq!(run(&mut busy, steps, usize::MAX, false).len(), steps);
            }
            let most = random.usize(2..9);
            let taken = run(&mut plain, steps, most, true);
            assert_eq!(taken[0], (epoch, 0));
            assert_eq!(run(&mut busy, steps, most, true), taken);
            assert_eq!(busy.place(), plain.place());
            assert!(busy.passes.len() <= 2);
        }
    });
}

#[test]
fn a_look_or_a_twin_inside_a_pass_leaves_the_saved_place_alone() {
    for_seeds(|random| {
        let mut position = Position::default();
        let pass = position.begin(None, true);
        for step in 1..=random.usize(2..9) {
            position.hand_over(pass.id, Cursor::new(step, Vec::new()), false);
        }
        let place = position.place();
        for _ in 0..3 {
            if random.bool() {
                run(&mut position, 20, 1, true);
            } else {
                let twin = position.begin(None, true);
                assert!(twin.twin > 0);
                position.hand_over(twin.id, Cursor::new(17, Vec::new()), false);
                position.finish(twin.id);
            }
            assert_eq!((position.place(), position.epoch()), (place.clone(), 0));
        }
    });
}
