//! `repile`, `compact`, `dataset info`, and the warning of `epoch`.

use crate::harness::*;

/// `/ds` with three classes, each in a pile and block of its own.
fn three_classes() -> Dev {
    let dev = Dev::start(1);
    for class in 0..3 {
        let files = (0..40).map(|n| (n.to_string(), contents(class * 40 + n, 300)));
        write_tree(&dev.path(&format!("src/{class}")), files);
        dev.run(&["put", &format!("src/{class}"), &format!("/ds/{class}")]).ok();
    }
    dev
}

#[test]
fn a_layout_that_starves_batches_is_warned_of_until_it_is_mixed() {
    let dev = three_classes();
    let epoch = |shuffle| {
        let args = ["epoch", "/ds", "--batch-size", "20", "--shuffle", shuffle];
        dev.run(&args).ok().stderr.clone()
    };
    assert!(epoch("piles:1").contains("about 1.0 classes"), "{}", epoch("piles:1"));
    assert_eq!(epoch("global") + &epoch("piles") + &epoch("none"), "");

    let text = dev.run(&["repile", "/ds", "--pile-by", "mixed", "--dry-run"]).ok().text();
    assert!(text.starts_with("Would move 120 files"), "{text}");
    assert_eq!(dev.run(&["dataset", "info", "/ds", "--json"]).ok().json()["layout"], "dir");
    assert_eq!(
        dev.run(&["repile", "/ds", "--pile-by", "mixed", "--json"]).ok().json()["files"],
        120
    );
    assert_eq!(epoch("piles:1"), "");
    let text = dev.run(&["dataset", "info", "/ds"]).ok().text();
    assert!(text.contains("layout     mixed") && text.contains("< 1 KiB"), "{text}");
    dev.run(&["get", "/ds", "copy"]).ok();
    assert_same_tree(&dev.path("src"), &dev.path("copy"));
}

#[test]
fn a_trace_named_in_the_config_or_a_table_of_groups_guides_a_repile() {
    let dev = three_classes();
    let config = std::fs::read_to_string(dev.path("cluster/client.toml")).unwrap();
    let config = format!("trace = 'reads.trace'\n{config}");
    std::fs::write(dev.path("cluster/traced.toml"), config).unwrap();
    for n in ["3", "7"] {
        let paths = [0, 1, 2].map(|class| format!("/ds/{class}/{n}"));
        let [a, b, c] = paths.each_ref().map(String::as_str);
        dev.run(&["--config", "cluster/traced.toml", "cat", a, b, c]).ok();
    }
    let run = dev.run(&["repile", "/ds", "--trace", "cluster/reads.trace", "--dry-run", "--json"]);
    let row = run.ok().json();
    let counts = ["reads", "sequenced_files", "requests_before", "requests_after"];
    assert_eq!(counts.map(|key| row[key].as_u64()), [6, 6, 6, 2].map(Some), "{row}");
    assert!(run.stderr.contains("6 files showed no group"), "{}", run.stderr);
    dev.run(&["repile", "/ds", "--trace", "missing"]).fails_with("missing");

    write_tree(&dev.path(""), [("good.csv", "path,group\n0/1,a\n2/1,a\n")]);
    write_tree(&dev.path(""), [("bad.csv", "path,group\n0/1,a\n9/9,a\n")]);
    dev.run(&["repile", "/ds", "--groups", "bad.csv"]).fails_with("9/9");
    dev.run(&["repile", "/ds", "--groups", "good.csv"]).ok();
    assert_eq!(dev.run(&["dataset", "info", "/ds", "--json"]).ok().json()["layout"], "groups");
}

#[test]
fn compaction_removes_the_dead_bytes_that_info_shows() {
    let dev = three_classes();
    dev.run(&["rm", "/ds/0/0", "/ds/1/0"]).ok();
    let info = || {
        let row = dev.run(&["dataset", "info", "/ds", "--json"]).ok().json();
        ["files", "piles", "dead_bytes"].map(|key| row[key].as_u64().unwrap())
    };
    assert_eq!(info(), [118, 3, 600]);
    let row = dev.run(&["compact", "/ds", "--drop-idle-pins", "--json"]).ok().json();
    assert_eq!(
        ["files", "blocks", "dead_bytes"].map(|key| row[key].as_u64()),
        [118, 3, 600].map(Some)
    );
    assert_eq!(info(), [118, 1, 0]);
    dev.run(&["compact", "/ds/0"]).fails_with("whole dataset");
    dev.run(&["dataset", "info", "/nowhere"]).fails_with("does not exist");
}

#[test]
fn info_keeps_the_layout_asked_for_and_counts_a_sample_with_two_matches_as_incomplete() {
    let dev = Dev::start(1);
    write_tree(&dev.path(""), [("first/a.jpg", "1"), ("first/b.jpg", "2"), ("second/a.png", "3")]);
    dev.run(&["put", "first", "/ds", "--pile-by", "mixed", "--field", "image={}.jpg|{}.png"]).ok();
    dev.run(&["put", "second", "/ds"]).ok();
    dev.run(&["epoch", "/ds", "--drop-incomplete"]).fails_with("two files");
    let info = || dev.run(&["dataset", "info", "/ds", "--json"]).ok().json();
    assert_eq!(["samples", "incomplete_samples"].map(|key| info()[key].as_u64()), [Some(1); 2]);
    assert_eq!(info()["layout"], "mixed");
    dev.run(&["put", "second", "/ds", "--pile-by", "dir"]).ok();
    assert_eq!(info()["layout"], "dir");
}
