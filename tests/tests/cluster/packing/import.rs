//! Archives of every kind that are sound, and what they may hold.

use std::{fs::File, time::UNIX_EPOCH};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn every_format_gives_the_tree_it_was_made_from_whatever_its_name() {
    let desk = Desk::new().await;
    desk.write_awkward_tree();
    let halves = |tool| format!("{{ head -c 3000 gnu | {tool}; tail -c +3001 gnu | {tool}; }} >");
    let recipes = [
        ("gnu", "tar -C src --format=gnu . -cf".to_owned()),
        ("pax", "tar -C src --format=pax --pax-option=comment=global . -cf".into()),
        ("labelled", "tar -C src -V label -g snar . -cf".into()),
        ("gz", halves("gzip")),
        ("xz", halves("xz -0")),
        ("bz2", halves("bzip2")),
        ("zst", halves("zstd --long=28")),
        ("pzst", "pzstd -qc gnu >".into()),
        ("padded", "{ gzip -c gnu; head -c 999 /dev/zero; } >".into()),
        ("joined", "{ tar -C src -cz BZh; tar -C src -cz --exclude BZh .; } >".into()),
        ("magic", "tar -C src BZh . -cf".into()),
        ("zip", "(cd src; zip -qr ../a.zip .); mv a.zip".into()),
        ("zip64", "(cd src; zip -qr -fz ../a.zip .); mv a.zip".into()),
        ("piped", "(cd src; zip -qr - .) | cat >".into()),
    ];
    for (name, recipe) in recipes {
        desk.sh(&format!("{recipe} {name}"));
        let stream = Archive::stream("stream", File::open(desk.path(name)).unwrap());
        for (way, archive) in [("file", desk.path(name).into()), ("stream", stream)] {
            let target = format!("/ds/{name}/{way}");
            let report = desk.client.import([archive], &target, options()).await.unwrap();
            assert_eq!(failures(&report), [""; 0], "{target}");
            desk.assert_stored(&target, "src").await;
            let stored = desk.client.stat(&format!("{target}/BZh")).await.unwrap();
            let mtime = desk.path("src/BZh").metadata().unwrap().modified().unwrap();
            let [own, stored_mtime] =
                [mtime, stored.mtime].map(|t| t.duration_since(UNIX_EPOCH).unwrap());
            assert_eq!((stored.mode, stored_mtime.as_secs()), (0o751, own.as_secs()), "{target}");
            assert!(name != "pax" || own == stored_mtime);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn old_formats_and_sparse_files_are_read() {
    let desk = Desk::new().await;
    desk.sh("mkdir -p src/d; cd src/d; truncate -s 5M holes void; echo text > plain
             for at in 1 9 20 33 47 60 75; do echo $at | dd of=holes bs=64K seek=$at conv=notrunc; done");
    let pax = |version| format!("-S --format=pax --sparse-version={version}");
    let formats = ["--format=v7", "--format=ustar", "-S", &pax("0.0"), &pax("0.1"), &pax("1.0")];
    for (number, format) in formats.iter().enumerate() {
        desk.sh(&format!("tar {format} -C src -cf a.tar d"));
        assert_eq!(desk.path("a.tar").metadata().unwrap().len() < 1 << 20, number > 1, "{format}");
        let target = format!("/ds/{number}");
        assert_failures(&desk.import(&["a.tar"], &target, options()).await, &[]);
        desk.assert_stored(&target, "src").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn links_to_files_become_copies_and_all_others_are_named() {
    let desk = Desk::new().await;
    desk.write("src/m/large", contents(1, LARGE));
    desk.sh("cd src; echo text > m/file; touch m/empty; ln m/file m/hard; ln m/large z-large
             ln -s m/file a-forward; ln -s ../a-forward m/chain; ln -s m/empty z-empty
             cp -rL . ../expected; echo text > ../expected/through
             ln -s m dir; ln -s dir/../dir/chain through; ln -s ../src/m/file up; ln -s /m/file absolute
             ln -s gone dangling; ln -s loop loop
             tar --sort=name -cf ../a.tar .; zip -qry ../a.zip .");
    for (archive, target) in [("a.tar", "/ds/tar"), ("a.zip", "/ds/zip")] {
        for (files, already_there) in [(9, 0), (0, 9)] {
            let report = desk.import(&[archive], target, options()).await;
            assert_eq!((report.files, report.already_there), (files, already_there));
            let messages = [
                "\"m\", which is a directory",
                "\"../src/m/file\", which leads outside",
                "\"/m/file\", which leads outside",
                "\"gone\", which is not in the archive",
                "\"loop\", which leads into a loop",
            ];
            assert_failures(&report, &messages);
            assert!(failures(&report).iter().any(|f| f.starts_with("\"dangling\" in ")));
            desk.assert_stored(target, "expected").await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_last_member_of_a_name_wins_as_with_tar_on_every_run() {
    let desk = Desk::new().await;
    desk.write("src/large", contents(1, LARGE));
    desk.write("newer", contents(2, LARGE));
    desk.sh("cd src; echo old > f; ln f hard; ln -s f soft; ln -s f was-link; echo x > was-file
             tar -cf ../first.tar large f hard was-file; cp ../first.tar ../a.tar
             tar -rf ../a.tar soft was-link; rm f was-*; mv ../newer large
             echo middle > f; tar -rf ../a.tar f; echo new > f; echo own > was-link; ln -s f was-file
             tar -rf ../a.tar f f large was-link was-file
             mkdir ../expected; tar -C ../expected -xf ../a.tar");
    assert_eq!(desk.sh("cd expected; cat f hard soft was-*"), "new\nold\nnew\nnew\nown\n");
    // As if a run had been interrupted.
    assert_failures(&desk.import(&["first.tar"], "/resumed", options()).await, &[]);
    for target in ["/fresh", "/resumed"] {
        for options in [options(), options(), overwriting()] {
            assert_failures(&desk.import(&["a.tar"], target, options).await, &[]);
            desk.assert_stored(target, "expected").await;
        }
    }
    assert_eq!(desk.import(&["a.tar"], "/fresh", options()).await.files, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_from_elsewhere_is_replaced_only_when_asked() {
    let desk = Desk::new().await;
    for shard in 0..2 {
        desk.write("large", contents(shard, LARGE));
        desk.sh(&format!(
            "echo {shard} | tee 0.cls > own{shard}; echo s > same
                          tar -cf {shard}.tar 0.cls own{shard} same large"
        ));
    }
    let shards = ["0.tar", "1.tar"];
    for _ in 0..2 {
        let report = desk.import(&shards, "/ds", options()).await;
        assert_failures(&report, &["1.tar\": /ds/0.cls is already stored", "/ds/large is already"]);
        assert!(desk.stored("/ds").await["large"] == contents(0, LARGE));
    }
    assert_failures(&desk.import(&shards, "/ds", overwriting()).await, &[]);
    assert!(desk.stored("/ds").await["large"] == contents(1, LARGE));
    desk.client.remove("/ds/large").await.unwrap();
    assert_eq!(desk.listing("/ds").await, "0.cls=1 own0=0 own1=1 same=s");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_member_leaves_the_target_and_litter_is_counted() {
    let desk = Desk::new().await;
    desk.sh(
        r"mkdir -p __MACOSX/d d; touch up abs in d/{._a,.DS_Store,a._b} __MACOSX/d/a $'caf\xe9'
              mkfifo pipe
              tar -Pcf a.tar --xform 's,^up,../up,;s,^abs,/etc/abs,;s,^in,d/../../in,' \
                  up abs in d __MACOSX pipe caf*",
    );
    let report = desk.import(&["a.tar"], "/ds/top", options()).await;
    assert_failures(&report, &["\"../up\" in", "\"d/../../in\" in", "device or pipe", "not UTF-8"]);
    assert_eq!((report.files, report.litter), (2, 3));
    assert_eq!(desk.listing("/ds").await, "top/ top/d/ top/d/a._b top/etc/ top/etc/abs");
}

#[tokio::test(flavor = "multi_thread")]
async fn put_and_import_filter_alike_and_what_is_excluded_never_fails() {
    let desk = Desk::new().await;
    desk.sh(r"mkdir -p src/{a/b,a/cache,docs,hollow,kept/hollow}; cd src
              touch 1.jpg a/b/{2.jpg,2.txt} a/cache/3.jpg docs/readme kept/4.txt $'docs/caf\xe9'
              ln -s gone a/cache/dangling.jpg; ln -s gone docs/dangling; mkfifo a/pipe
              tar -cf ../a.tar .");
    let options = options().filter(Filter::new(["*.jpg", "/kept"], ["cache/"]).unwrap());
    let put = desk.client.put(desk.path("src"), "/put/in", options.clone()).await.unwrap();
    let imported = desk.import(&["a.tar"], "/imported/in", options).await;
    for (report, target, excluded) in [(put, "/put/in", 6), (imported, "/imported/in", 7)] {
        assert_failures(&report, &[]);
        assert_eq!(report.excluded, excluded);
        assert_eq!(
            desk.listing(target).await,
            "1.jpg a/ a/b/ a/b/2.jpg kept/ kept/4.txt kept/hollow/"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn long_names_with_newlines_are_kept_whole() {
    let desk = Desk::new().await;
    desk.sh(r"mkdir src; cd src; long=$(printf %0120d 0)
              echo 1 > $long$'\n'a; echo 2 > $long$'\n\n'b; ln -s $long$'\n'a link");
    for format in ["pax", "gnu"] {
        desk.sh(&format!("tar --format={format} -C src -cf a.tar ."));
        let target = format!("/ds/{format}");
        assert_failures(&desk.import(&["a.tar"], &target, options()).await, &[]);
        desk.assert_stored(&target, "src").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn deflate64_is_read_and_an_unknown_method_is_not_called_damage() {
    let desk = Desk::new().await;
    // Deflate with no match of the greatest length is also Deflate64.
    desk.sh("mkdir src; seq 30000 > src/a; zip -qj a.zip src/a");
    let mut zip = fs::read(desk.path("a.zip")).unwrap();
    let index = zip.windows(4).rposition(|bytes| bytes == b"PK\x01\x02").unwrap();
    assert_eq!((zip[8], zip[index + 10]), (8, 8));
    for (method, expected) in [(9, &[][..]), (98, &["cannot be unpacked"])] {
        (zip[8], zip[index + 10]) = (method, method);
        desk.write("a.zip", &zip);
        let report = desk.import(&["a.zip", "a.zip"], "/ds", options()).await;
        assert_failures(&report, &expected.repeat(2));
        desk.assert_stored("/ds", "src").await;
    }
}
