//! Archives that are truncated, damaged, or no archives.

use super::*;

/// The messages of an import that must not succeed.
async fn complaints(desk: &Desk, archive: &str, target: &str) -> String {
    match desk.client.import([desk.path(archive)], target, options()).await {
        Ok(report) => failures(&report).join("\n"),
        Err(error) => error.to_string(),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_anywhere_is_an_error_that_keeps_whole_files_and_a_good_copy_completes_them() {
    let desk = Desk::new().await;
    (0..3).for_each(|n| desk.write(&format!("src/{n}"), contents(n, 1000)));
    desk.sh("tar -C src -b1 -cf tar 0 1 2; gzip -k tar; xz -0k tar; zstd -q tar; bzip2 -k tar
             head -c 3072 tar | gzip > recompressed");
    // Each member is a header and two blocks. Two more blocks end the archive.
    let plain =
        [(300, 0), (512, 0), (1511, 0), (1536, 1), (2000, 1), (3072, 2), (4608, 3), (5120, 3)];
    let mut cuts = plain.map(|(len, kept)| ("tar", len, Some(kept))).to_vec();
    let len = |name| desk.path(name).metadata().unwrap().len() as usize;
    for name in ["tar.gz", "tar.xz", "tar.zst", "tar.bz2"] {
        cuts.extend([(name, len(name) / 2, None), (name, len(name) - 1, Some(3))]);
    }
    cuts.push(("recompressed", len("recompressed"), Some(2)));
    for (name, len, kept) in cuts {
        let target = format!("/ds/{name}-{len}");
        desk.write("cut", &fs::read(desk.path(name)).unwrap()[..len]);
        let message = complaints(&desk, "cut", &target).await;
        assert!(message.contains("cut\": the archive is truncated"), "{target}: {message}");
        let report = desk.import(&["tar"], &target, options()).await;
        assert_failures(&report, &[]);
        assert!(kept.is_none_or(|kept| kept == report.already_there), "{target}: {report:?}");
        desk.assert_stored(&target, "src").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_in_a_large_file_leaves_none_of_it_and_does_not_stop_the_next_archive() {
    let desk = Desk::new().await;
    desk.write("large", contents(1, 2 * LARGE));
    desk.write("other", contents(2, LARGE));
    desk.sh("echo a > a; tar -cf whole a large; head -c -100000 whole > cut; tar -cf next other");
    assert_failures(&desk.import(&["cut", "next"], "/ds", options()).await, &["truncated"]);
    assert!(desk.stored("/ds").await.keys().eq(["a", "other"]));
    assert_failures(&desk.import(&["whole"], "/ds", options()).await, &[]);
    let stored = desk.stored("/ds").await;
    assert!(stored["large"] == contents(1, 2 * LARGE) && stored["other"] == contents(2, LARGE));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_member_of_a_zip_is_named_and_the_others_are_stored() {
    let desk = Desk::new().await;
    desk.write("large", [contents(1, LARGE), b"intact".to_vec()].concat());
    desk.sh("echo intact > small; echo s > secret; echo g > good
             zip -q0 a.zip large small; zip -qP word a.zip secret; zip -q a.zip good
             LC_ALL=C sed -i s/intact/broken/g a.zip");
    let report = desk.import(&["a.zip"], "/ds", options()).await;
    assert_failures(&report, &["\"large\" in", "\"small\" in", "it is encrypted"]);
    assert_eq!(desk.listing("/ds").await, "good=g");
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_kept_of_a_compressed_tar_that_fails_its_checksum() {
    let desk = Desk::new().await;
    desk.write("large", contents(1, LARGE));
    desk.sh("echo intact > a; echo s > same; echo o > other; ln -s same link
             tar -cf other.tar other same; tar -cf a.tar a large same link");
    // Without compression, a changed byte harms nothing but its file and the checksum.
    desk.python(
        "good = gzip.compress(open('a.tar', 'rb').read(), 0)
write('bad', good.replace(b'intact', b'broken'))
write('trailed', good, b'something else')",
    );
    let report = desk.import(&["other.tar", "bad"], "/ds", options()).await;
    assert_failures(&report, &["the archive is damaged"]);
    assert_eq!((report.files, desk.listing("/ds").await.as_str()), (2, "other=o same=s"));

    // What follows sound data takes nothing from it.
    assert_failures(&desk.import(&["trailed"], "/ds", options()).await, &["other bytes follow"]);
    let whole = desk.stored("/ds").await;
    assert!(whole.keys().eq(["a", "large", "link", "other", "same"]) && whole["a"] == b"intact\n");

    let replacing = desk.client.import([desk.path("bad")], "/ds", overwriting()).await;
    assert!(replacing.unwrap_err().to_string().contains("the archive is damaged"));
    assert!(desk.stored("/ds").await == whole);

    // A pipe cannot be checked first, so the file that it replaced is missing, and never wrong.
    let pipe = Archive::stream("pipe", fs::File::open(desk.path("bad")).unwrap());
    let report = desk.client.import([pipe], "/ds", overwriting()).await.unwrap();
    assert_failures(&report, &["the archive is damaged"]);
    assert!(desk.stored("/ds").await.keys().eq(["large", "link", "other", "same"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_be_read_at_all_is_refused_before_a_dataset_is_made() {
    let desk = Desk::new().await;
    desk.sh("seq 1000 > text; gzip -k text; touch empty; mkdir dir; zip -q inner.zip text
             zip -q0 outer.zip inner.zip text; head -c -2000 outer.zip > cut.zip");
    for (name, expected) in [
        ("text", "not a zip or a tar"),
        ("text.gz", "not a tar archive"),
        ("empty", "it is empty"),
        ("dir", "store it with `put`"),
        ("missing", "No such file"),
        ("cut.zip", "truncated"),
    ] {
        let message = complaints(&desk, name, "/ds").await;
        assert!(message.contains(name) && message.contains(expected), "{message}");
        assert_eq!(desk.client.stat("/ds").await.unwrap_err().kind(), ErrorKind::NotFound);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_kept_of_a_tar_with_a_hole_or_a_tail_of_zeros() {
    let desk = Desk::new().await;
    (10..30).for_each(|n| desk.write(&format!("src/{n}"), contents(n, 3584)));
    desk.sh("tar -C src --sort=name -cf tail $(seq 10 29); cp tail hole
             truncate -s 18000 tail; truncate -r hole tail
             dd if=/dev/zero of=hole bs=4096 seek=3 count=4 conv=notrunc");
    for name in ["tail", "hole"] {
        assert!(complaints(&desk, name, "/ds").await.contains("blocks of zeros"), "{name}");
        assert_eq!(desk.client.usage("/").await.unwrap().files, 0, "{name}");
    }
}
