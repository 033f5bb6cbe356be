//! `epoch`.

use crate::harness::*;

fn list(dev: &Dev, args: &[&str]) -> Vec<String> {
    dev.run(&[&["epoch", "/ds", "--list"], args].concat()).ok().lines()
}

#[test]
fn an_epoch_is_a_seeded_permutation_that_ranks_share_out() {
    let dev = Dev::start(1);
    write_tree(&dev.path("src"), (0..100).map(|n| (format!("{}/{n}", n % 7), contents(n, 10))));
    dev.run(&["put", "src", "/ds", "--pile-by", "mixed", "--seed", "3"]).ok();
    let mut sorted: Vec<_> = (0..100).map(|n| format!("/ds/{}/{n}", n % 7)).collect();
    sorted.sort();
    assert_eq!(list(&dev, &["--shuffle", "none"]), sorted);

    for shuffle in ["global", "piles"] {
        let list = |args: &[&str]| list(&dev, &[&["--shuffle", shuffle], args].concat());
        let mut all = list(&["--seed", "7"]);
        assert_eq!(all, list(&["--seed", "7", "--epoch", "0", "--batch-size", "8"]));
        assert_ne!(all, list(&["--seed", "8"]));
        assert_ne!(all, list(&["--seed", "7", "--epoch", "1"]));
        let share = list(&["--seed", "7", "--rank", "2", "--world-size", "3"]);
        assert!(share.iter().eq(all.iter().skip(2).step_by(3)));
        all.sort();
        assert_eq!(all, sorted);
    }

    let args = ["epoch", "/ds", "--json", "--rank", "0", "--world-size", "3", "--batch-size", "8"];
    let read = dev.run(&args).ok().json();
    let counts = ["files", "bytes", "fetched_bytes", "batches"].map(|key| read[key].as_u64());
    assert_eq!(counts, [34, 340, 340, 5].map(Some));
    assert!(read["seconds"].as_f64().unwrap() > 0.0);

    dev.run(&["epoch", "/ds", "--rank", "3", "--world-size", "3"]).fails_with("rank");
    dev.run(&["epoch", "/ds", "--rank", "1"]).fails_with("--world-size");
    dev.run(&["epoch", "/ds", "--shuffle", "random"]).fails_with("use global, piles, none");
    dev.run(&["epoch", "/ds", "--batch-size", "0"]).fails_with("--batch-size");
    dev.run(&["mkdir", "/empty"]).ok();
    assert_eq!(dev.run(&["epoch", "/empty", "--json"]).ok().json()["files"], 0);
}

#[test]
fn an_epoch_keeps_a_samples_files_together_whatever_their_size() {
    let dev = Dev::start(1);
    let large = (10 << 20) + 1;
    let sizes = [("x/a.jpg", large), ("y/a.txt", 0), ("x/b.jpg", 5), ("y/b.txt", 1), ("README", 9)];
    write_tree(&dev.path("src"), sizes.map(|(path, size)| (path, contents(1, size))));
    dev.run(&["put", "src", "/ds", "--field", "image=x/{}.jpg", "--field", "label=y/{}.txt"]).ok();
    let in_order = ["/ds/x/a.jpg", "/ds/y/a.txt", "/ds/x/b.jpg", "/ds/y/b.txt"];
    assert_eq!(list(&dev, &["--shuffle", "none"]), in_order);
    let read = dev.run(&["epoch", "/ds", "--json"]).ok().json();
    let counts = ["samples", "files", "bytes"].map(|key| read[key].as_u64());
    assert_eq!(counts, [2, 4, large as u64 + 6].map(Some));

    dev.run(&["rm", "/ds/y/a.txt"]).ok();
    dev.run(&["epoch", "/ds"]).fails_with(r#"sample "a" has no file for its field "label""#);
    assert_eq!(list(&dev, &["--drop-incomplete"]), in_order[2..]);
}
