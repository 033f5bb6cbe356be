//! Zips that bend the format, and files that hold more than one archive.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_zip_whose_count_has_wrapped_is_read_to_its_end() {
    let desk = Desk::new().await;
    desk.python("write_zip('a.zip', [Member(b'%d' % n, b'%d' % n) for n in range(65_538)])");
    let ends = options().filter(Filter::new(["0", "2", "65537"], [""; 0]).unwrap());
    let (report, listing) = desk.unpack(|| desk.path("a.zip").into(), ends).await.unwrap();
    assert_failures(&report, &[]);
    assert_eq!((report.excluded, listing.as_str()), (65_535, "0=0 2=2 65537=65537"));
}

#[tokio::test(flavor = "multi_thread")]
async fn members_beyond_4_gib_are_found_though_offsets_and_sizes_have_wrapped() {
    let desk = Desk::new().await;
    desk.python(
        "members = [Member(b'a', b'1'), Member(b'h1', hole=3 << 30), Member(b'b', b'2'),
           Member(b'h2', hole=2 << 30), Member(b'c', b'3', 8, deflate(b'3')),
           Member(b'h3', hole=9 << 30), Member(b'd', b'4')]
write_zip('a.zip', members)",
    );
    let no_holes = options().filter(Filter::new([""; 0], ["h*"]).unwrap());
    let (report, listing) = desk.unpack(|| desk.path("a.zip").into(), no_holes).await.unwrap();
    assert_failures(&report, &[]);
    assert_eq!(listing, "a=1 b=2 c=3 d=4");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stub_or_marker_may_come_before_a_zip() {
    let desk = Desk::new().await;
    desk.sh(r"echo 1 > a; echo 2 > b; zip -q plain.zip a b; zip -q -fz 64.zip a b
              printf '#!/bin/sh\nexit\nPK\3\4\0\0\0\0' > stub; head -c 70000 /dev/zero >> stub
              cat stub plain.zip > stubbed; cat stub 64.zip > stubbed64
              cp stubbed adjusted.zip; zip -qA adjusted.zip
              { printf PK00; cat plain.zip; } > marked; { cat plain.zip; echo junk; } > trailed
              zip -q -s 1m spanned.zip a b");
    for name in ["stubbed", "stubbed64", "adjusted.zip", "marked", "trailed", "spanned.zip"] {
        assert_eq!(desk.listing_of(name).await, "a=1 b=2", "{name}");
        let stream = || Archive::stream(name, fs::File::open(desk.path(name)).unwrap());
        assert_eq!(desk.unpack(stream, options()).await.unwrap().1, "a=1 b=2", "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn lzma_xz_zstd_and_bzip2_members_are_unpacked() {
    let desk = Desk::new().await;
    desk.python(
        "import zipfile
write_zip('a.zip', [Member(b'xz', b'1' * 9, 95, lzma.compress(b'1' * 9)),
                    Member(b'zstd', b'23', 93, zstd(b'2') + zstd(b'3'))])
with zipfile.ZipFile('a.zip', 'a') as archive:
    archive.writestr('lzma', '4' * 9, zipfile.ZIP_LZMA)
    archive.writestr('lzma-empty', '', zipfile.ZIP_LZMA)
    archive.writestr('bzip2', '5' * 9, zipfile.ZIP_BZIP2)",
    );
    let expected = "bzip2=555555555 lzma=444444444 lzma-empty xz=111111111 zstd=23";
    assert_eq!(desk.listing_of("a.zip").await, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_zip_whose_index_does_not_cover_the_file_is_refused() {
    let desk = Desk::new().await;
    desk.sh("echo 1 > a; echo 2 > b; zip -q a.zip a; zip -q b.zip b; echo '#!/bin/sh' > stub
             cat a.zip b.zip > twins; zip -q a.zip b; cat a.zip b.zip > joined
             cat stub joined > stub-joined; head -c -30 joined > joined-cut
             tar -cf b.tar b; cat a.zip b.tar > with-tar; cat stub a.zip stub > wrapped
             { cat a.zip; echo 'Rar!'; } > with-rar; { echo 070701; cat a.zip; } > in-cpio
             head -c 150000 /dev/urandom > c; zip -q -s 64k split.zip c a
             cat split.z01 split.z02 split.zip > parts");
    assert!(desk.listing_of("split.z02").await.starts_with("a=1"));
    desk.sh("mv split.z01 lone.z01");
    desk.python(
        "a = open('a.zip', 'rb').read(); write('miscounted', a[:-14], b'\\1\\0\\1\\0', a[-10:])",
    );
    let joined =
        ["twins", "joined", "stub-joined", "joined-cut", "with-tar", "with-rar", "wrapped"];
    assert!(desk.refusal("in-cpio").await.contains("not a zip or a tar"));
    for name in joined.into_iter().chain(["lone.z01", "split.zip", "parts", "miscounted"]) {
        let message = desk.refusal(name).await;
        assert!(message.contains(name) && message.contains("truncated"), "{message}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_member_of_a_zip_is_dropped_without_being_named() {
    let desk = Desk::new().await;
    desk.python(&format!(
        r"write_zip('a.zip', [Member(b'd\\twice', b'old', system=WINDOWS), Member(b'same'),
    Member(b'./d/twice', b'new'), Member(b'same'), Member(b'full/', b'lost'),
    Member(b'large', bytes({LARGE}), packed=b'!' + bytes({LARGE} - 1)),
    Member(b'longer', b'a', 8, deflate(b'ab')), Member(b'shorter', b'ab', 8, deflate(b'a')),
    Member(b'z')])"
    ));
    let (report, listing) = desk.unpack(|| desk.path("a.zip").into(), options()).await.unwrap();
    let named = ["a later member", "has contents", "\"large\"", "\"longer\"", "\"shorter\""];
    assert_failures(&report, &named);
    assert_eq!(listing, "d/twice=new same=x z=x");
}

#[tokio::test(flavor = "multi_thread")]
async fn joined_tars_clash_as_separate_ones_do() {
    let desk = Desk::new().await;
    desk.sh("echo s > same; echo 1 > 0.cls; tar -c 0.cls same > joined
             echo 2 > 0.cls; tar -c --format=pax --pax-option=comment=g same 0.cls >> joined
             touch empty; tar -cf wiped empty same
             dd if=/dev/zero of=wiped bs=512 seek=0 count=1 conv=notrunc");
    let (report, listing) = desk.unpack(|| desk.path("joined").into(), options()).await.unwrap();
    assert_failures(&report, &["0.cls"]);
    assert_eq!(listing, "0.cls=1 same=s");
    assert_failures(&desk.import(&["joined"], "/last", overwriting()).await, &[]);
    assert_eq!(desk.listing("/last").await, "0.cls=2 same=s");
    assert!(desk.refusal("wiped").await.contains("header has been wiped"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_zips_index_is_checked_against_its_members() {
    let desk = Desk::new().await;
    desk.python(
        r"sealed = lambda data: data + struct.pack('<I', zlib.crc32(data))
write_zip('a.zip', [Member(b'dog1'), Member(b'emptied'), Member(b'unlisted'), Member(b'twice', sealed(b'a')),
                    Member(b'twice', sealed(b'b')), Member(b'z')])
members, *index = open('a.zip', 'rb').read().split(b'PK\1\2')
index[0] = index[0].replace(b'dog1', b'dog3')
index[1] = index[1][:12] + bytes(4) + index[1][16:20] + bytes(4) + index[1][24:]
size = 4 + len(index.pop(2))
a = b'PK\1\2'.join([members, *index])
write('a.zip', a[:-14], struct.pack('<HHI', 5, 5, struct.unpack('<I', a[-10:-6])[0] - size), a[-6:])",
    );
    let report = desk.import(&["a.zip"], "/ds", options()).await;
    assert_failures(&report, &["another name", "unlisted", "another checksum", "a later member"]);
    let stored = desk.stored("/ds").await;
    assert!(stored.keys().eq(["twice", "z"]) && stored["twice"][0] == b'b');
}
