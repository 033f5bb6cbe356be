//! Archives that are absurd: each is refused, and nothing of it is stored.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_sparse_member_is_judged_by_its_declared_size() {
    let desk = Desk::new().await;
    desk.python(
        "write('huge', sparse_header('hole', 2**60), TAR_END)
write('large', sparse_header('hole', 900 << 30), TAR_END)
write('many', *[sparse_header(str(n), 100 << 20) for n in range(1000)], TAR_END)",
    );
    desk.sh("truncate -s 900G hole; tar -S --format=pax -cf pax hole");
    assert!(desk.refusal("huge").await.contains("1 TiB at most"));
    for name in ["large", "many", "pax"] {
        assert!(desk.refusal(name).await.contains("--max-unpacked"), "{name}");
    }
    let stream = || Archive::stream("pipe", fs::File::open(desk.path("large")).unwrap());
    assert!(desk.unpack(stream, options()).await.unwrap_err().contains("--max-unpacked"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compressed_bomb_is_refused_before_any_of_it_is_stored() {
    let desk = Desk::new().await;
    desk.python(
        "for name, compress in COMPRESSORS.items():
    zeros = compress(bytes(1 << 20))
    first = compress(tar_header('small') + tar_header('bomb', 16 << 30))
    write(name, first, zeros * (16 << 10), compress(TAR_END))
member = zstd(tar_header('part', 1 << 20) + bytes(1 << 20))
write('parts', member * 100_000, zstd(TAR_END))
data = bytes(1 << 20)
packed = bz2.compress(data)
write_zip('zip', [Member(b'%d' % n, data, 12, packed) for n in range(600)])",
    );
    for name in ["gz", "xz", "bz2", "zst", "parts", "zip"] {
        assert!(desk.refusal(name).await.contains("--max-unpacked"), "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_users_limit_replaces_the_default_for_files_pipes_and_links() {
    let desk = Desk::new().await;
    desk.sh("head -c 100000 /dev/zero > a; tar -czf a.tgz a; zip -q a.zip a
             for n in 1 2 3; do ln a $n; done; tar -cf links.tar a 1 2 3");
    let file = |name| Archive::from(desk.path(name));
    let stream = |name| Archive::stream(name, fs::File::open(desk.path(name)).unwrap());
    let ways: [&dyn Fn(&'static str) -> Archive; 2] = [&file, &stream];
    for (name, way) in ["a.tgz", "a.zip"].into_iter().flat_map(|name| ways.map(|way| (name, way))) {
        let within = |bytes| desk.unpack(move || way(name).max_unpacked_bytes(bytes), options());
        assert!(within(99_000).await.unwrap_err().contains("--max-unpacked"));
        assert_eq!(within(102_000).await.unwrap().0.bytes, 100_000);
    }
    let links = |bytes| file("links.tar").max_unpacked_bytes(bytes);
    assert_eq!(desk.unpack(|| links(410_000), options()).await.unwrap().0.files, 4);
    let report = desk.client.import([links(390_000)], "/links", options()).await.unwrap();
    assert_failures(&report, &["its links would be stored as"]);
    assert_eq!(report.files, 1);
    let packed = pack([links(390_000)], desk.path("links"), PutOptions::default()).await;
    assert!(packed.unwrap_err().to_string().contains("its links would be stored as"));

    // More than the default allows. It is left out only to keep the test short.
    desk.sh("truncate -s 2G hole; echo 1 > b; tar -Scf sparse hole b");
    let no_hole = options().filter(Filter::new([""; 0], ["hole"]).unwrap());
    let raised = desk.unpack(|| file("sparse").max_unpacked_bytes(3 << 30), no_hole).await;
    assert_eq!(raised.unwrap().1, "b=1");
}

#[tokio::test(flavor = "multi_thread")]
async fn overlapping_members_and_absurd_names_are_refused() {
    let desk = Desk::new().await;
    desk.python(
        "write_zip('overlap', [Member(b'%d' % n, shares_last=n > 0) for n in range(3)])
write('names', gzip.compress(tar_header('n' * 900_000)) * 5000, gzip.compress(TAR_END))
write('deep', zstd(b''.join(tar_header(str(n) + '/d' * 2000) for n in range(500)) + TAR_END))
write('long', tar_header('n' * 60_000), TAR_END)",
    );
    for (name, expected) in [
        ("overlap", "overlaps"),
        ("names", "has 900000 bytes"),
        ("deep", "--max-unpacked"),
        ("long", "longer than 4096 bytes"),
    ] {
        let message = desk.refusal(name).await;
        assert!(message.contains(expected) && message.len() < 1000, "{name}: {message:.2000}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_huge_window_is_refused_unless_it_is_allowed() {
    let desk = Desk::new().await;
    desk.python(
        "def xz(data):
    # The block's header is patched, which spares the compressor a window of 1 GiB.
    out = bytearray(lzma.compress(data))
    out[16] = 36
    out[20:24] = struct.pack('<I', zlib.crc32(out[12:20]))
    return bytes(out)
tar = tar_header('a') + TAR_END
write('xz', xz(tar))
write('zst', zstd(tar, '--long=30'))
write_zip('xz.zip', [Member(b'a', b'1', 95, xz(b'1'))])
write_zip('zst.zip', [Member(b'a', b'1', 93, zstd(b'1', '--long=30'))])
properties = struct.pack('<4BBI', 9, 4, 5, 0, 0x5d, 1 << 30)
packed = properties + lzma.compress(b'1', lzma.FORMAT_ALONE)[13:]
write_zip('lzma.zip', [Member(b'a', b'1', 14, packed, flags=2)])",
    );
    for name in ["xz", "zst", "xz.zip", "zst.zip", "lzma.zip"] {
        assert!(desk.refusal(name).await.contains("--max-window"), "{name}");
        let allowed = || Archive::from(desk.path(name)).max_window_bytes(1 << 30);
        assert_eq!(desk.unpack(allowed, options()).await.unwrap().0.files, 1, "{name}");
    }
}
