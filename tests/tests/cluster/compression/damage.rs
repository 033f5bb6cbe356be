//! Damaged frames and dictionaries, and records that do not fit their frames.

use std::{fs, os::unix::fs::FileExt, path::Path};

use phdfs_client::{ErrorKind, Progress, extract_blocks};
use phdfs_common::{
    format::Block,
    stored::{Change, Commit, Compression, Condition, Content, FileRecord, NewFile, Piece},
    wire::namenode::Describe,
};

use super::*;

/// Flips a bit in the middle of an entry.
fn rot(block: &Path, piece: Piece) {
    let file = fs::File::options().read(true).write(true).open(block).unwrap();
    let piles = Block(&file).directory().unwrap().piles;
    let pile = piles.iter().find(|pile| pile.shape.id == piece.pile).unwrap();
    let entry = Block(&file).table(pile).unwrap().entries()[piece.entry as usize];
    let (at, mut byte) = (pile.offset + u64::from(entry.offset + entry.len / 2), [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 1], at).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn another_replica_stands_in_for_a_damaged_frame_or_dictionary() {
    let (cluster, files) = (Cluster::start(2).await, small_files(0..300));
    let client = cluster.client().await;
    write(&client, &files, compressing()).await;
    let piece = first_piece(&client, "/ds/small/0/00003").await;
    let blocks = [0, 1].map(|datanode| cluster.block_files(datanode).remove(0));
    rot(&blocks[0], piece.dictionary().unwrap());
    rot(&blocks[1], piece.stored);
    let out = cluster.dir().join("out");
    assert_eq!(extract_blocks(&blocks, &out).unwrap().into_result().unwrap().files, 300);
    assert!(files.iter().all(|(path, own)| fs::read(out.join(path)).unwrap() == *own));
    assert_stored(&cluster, "/ds", &files).await;
    let is_sound = async || client.verify("/ds", Progress::default()).await.unwrap().is_sound();
    wait_until("both replicas are repaired", is_sound).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_dictionary_fails_only_its_own_pile_and_names_each_file() {
    let (cluster, files) = (Cluster::start(1).await, small_files(0..5000));
    let client = cluster.client().await;
    write(&client, &files, compressing().pile_bytes(200 << 10)).await;
    let (first, last) = ("small/0/00000", "small/2/04997");
    let piece = first_piece(&client, &format!("/ds/{first}")).await;
    let block = cluster.block_files(0).remove(0);
    rot(&block, piece.dictionary().unwrap());

    let dataset = cluster.client().await.open("/ds").await.unwrap();
    let error = dataset.read(first).await.unwrap_err();
    let said = format!("cannot read /ds/{first}: its compression dictionary cannot be read");
    assert!(error.kind() == ErrorKind::Corrupt && error.to_string().contains(&said), "{error}");
    // Read together with a file of another pile, it gets that one's copy.
    let both = dataset.read_many([first, last]).unwrap().collect().await.unwrap();
    assert_eq!(both, [&files[first], &files[last]]);

    let lost = client.verify("/ds", Progress::default()).await.unwrap().lost;
    assert!(lost.contains(&format!("/ds/{first}")) && !lost.contains(&format!("/ds/{last}")));
    let report = extract_blocks(&[block], &cluster.dir().join("out")).unwrap();
    assert_eq!((report.failures.len(), report.files as usize), (lost.len(), 5000 - lost.len()));
    assert!(report.failures[0].to_string().contains("its dictionary cannot be read"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_block_that_lost_its_end_still_unpacks() {
    let (cluster, files) = (Cluster::start(1).await, small_files(0..300));
    write(&cluster.client().await, &files, compressing()).await;
    let (bytes, cut) = (fs::read(&cluster.block_files(0)[0]).unwrap(), cluster.dir().join("1.blk"));
    // The footer, the directory and the pile's own shape.
    fs::write(&cut, &bytes[..bytes.len() - 96]).unwrap();
    let out = cluster.dir().join("out");
    assert_eq!(extract_blocks(&[cut], &out).unwrap().files, 300);
    assert!(files.iter().all(|(path, own)| fs::read(out.join(path)).unwrap() == *own));
}

/// Gives the stored bytes of `piece` the name `/ds/claimed`, with what `piece` says of them.
async fn claim(client: &Client, like: &FileRecord, piece: FilePiece) -> phdfs_client::Result<()> {
    let namenodes = &client.connection().namenodes;
    let describe = Describe { dataset: "ds".to_owned().try_into().unwrap() };
    let dataset = namenodes.call(describe).await?.record.current.dataset;
    let content = Content::piled(&[piece], 0..1, None, None);
    let record = FileRecord { size: piece.size().into(), crc: piece.crc(), content, ..*like };
    let path = "claimed".to_owned().try_into().unwrap();
    let files = vec![NewFile { path, record, condition: Condition::Overwrite }];
    let commit = Commit { dataset, block: None, dirs: Vec::new(), files };
    namenodes.submit(Change::Commit(commit)).await.map(drop)
}

#[tokio::test(flavor = "multi_thread")]
async fn frames_that_do_not_fit_their_record_are_an_error_that_says_why() {
    let cluster = Cluster::start(1).await;
    let (client, mut files) = (cluster.client().await, small_files(0..300));
    files.extend([("zeros".into(), vec![0; 4 << 20]), ("noise".into(), contents(999, 500))]);
    write(&client, &files, compressing()).await;
    let like = client.stored_file("/ds/zeros").await.unwrap().record();
    let (zeros, small) = (like.piece(0).unwrap(), first_piece(&client, "/ds/small/0/00000").await);
    let with = |piece: FilePiece, change: &dyn Fn(&mut Compression)| {
        let mut compression = piece.compression.unwrap();
        change(&mut compression);
        FilePiece { compression: Some(compression), ..piece }
    };
    let noise = FilePiece { stored: first_piece(&client, "/ds/noise").await.stored, ..small };
    for (piece, range, why) in [
        (with(zeros, &|own| own.size = 100), 0..100, "for at most 100 bytes"),
        (with(zeros, &|own| own.size = 200_000), 0..10, "table of frames"),
        (with(small, &|own| own.size = 200_000), 0..10, "table of frames"),
        (with(small, &|own| own.size = 401), 0..401, "400 of the stated 401"),
        (with(small, &|own| own.crc ^= 1), 0..10, "the original's checksum"),
        (with(small, &|own| own.dictionary = None), 0..400, "Dictionary mismatch"),
        (with(small, &|own| own.dictionary.as_mut().unwrap().id ^= 1), 0..9, "not the dictionary"),
        (noise, 0..400, "Unknown frame"),
    ] {
        claim(&client, &like, piece).await.unwrap();
        let error = client.read_range("/ds/claimed", range).await.unwrap_err();
        let said = error.to_string();
        assert!(said.contains("/ds/claimed") && said.contains(why), "{why}: {said}");
        assert_eq!(error.kind(), ErrorKind::Corrupt);
    }
    for (piece, why) in [
        (with(zeros, &|own| own.size = u32::MAX), "larger than a pile"),
        (with(zeros, &|own| own.size = 0), "is empty"),
        (with(small, &|own| own.dictionary.as_mut().unwrap().len = 1 << 20), "dictionary is too"),
    ] {
        let said = claim(&client, &like, piece).await.unwrap_err().to_string();
        assert!(said.contains(why), "{why}: {said}");
    }
    client.remove_all("/ds/claimed").await.unwrap();
    assert_stored(&cluster, "/ds", &files).await;
}
