//! What the namenode says has changed between two versions, against their listings.

use super::*;
use crate::recent_changes::changed_ranges;

#[test]
fn all_that_differs_between_two_versions_is_in_their_changed_ranges() {
    let mut spared = 0;
    for seed in seeds(24) {
        println!("seed {seed}");
        let (mut world, mut seen) = (World::new(seed), BTreeMap::new());
        for _ in 0..150 {
            let _ = world.step();
            let Some(row) = datasets::find(&world.memory, &label("ds")).unwrap() else { continue };
            let Version { dataset, number, stamp, .. } = row.record.current;
            let now: BTreeMap<_, _> = world.list(dataset, number, 100).into_iter().collect();
            seen.retain(|&(id, _, _), _| id == dataset);
            seen.insert((dataset, number, stamp), now.clone());
            let (&(_, base, stamp), then) = world.random.choice(&seen).unwrap();
            let call =
                |stamp| manifest::ChangedRanges { dataset, base: (base, stamp), version: number };
            let ask = |stamp| changed_ranges(&world.memory, &world.recent, call(stamp)).unwrap();
            assert_eq!(ask(!stamp), None, "a version of another history");
            // What a dataset's first command wrote is not known.
            let Some(ranges) = ask(stamp) else { continue };
            for path in now.keys().chain(then.keys()) {
                let is_covered = ranges.iter().any(|(first, last)| (first..=last).contains(&path));
                assert!(is_covered || now.get(path) == then.get(path), "{path} in {ranges:?}");
                spared += usize::from(!is_covered);
            }
        }
    }
    assert!(spared > 1000, "{spared}");
}
