//! Blocks that are damaged on every replica, and readers who only say that one is.

use std::{collections::BTreeSet, fs, path::PathBuf};

use phdfs_client::{Client, Config, Epoch, ErrorKind, NewUser, Progress, Right, WriteOptions};
use phdfs_common::{
    ids::{BlockId, PileId},
    transport::{Credentials, Dialer, Role, TlsFiles},
    wire::datanode::{EntryRead, Read, ReadReply, Request},
};
use phdfs_tests::{Cluster, contents, wait_until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    epochs::{read_epoch, store},
    faults::{damage, wait_until_healthy},
};

fn replicas(cluster: &Cluster) -> Vec<PathBuf> {
    (0..cluster.datanodes.len()).flat_map(|datanode| cluster.block_files(datanode)).collect()
}

fn holders(cluster: &Cluster) -> Vec<usize> {
    (0..cluster.datanodes.len()).filter(|&n| !cluster.block_files(n).is_empty()).collect()
}

type Harm = fn(&mut Vec<u8>);

/// Harms every replica while the datanodes are down, so that they have nothing of it in memory.
async fn harm_all(cluster: &mut Cluster, harm: impl Fn(&mut Vec<u8>)) {
    for datanode in 0..cluster.datanodes.len() {
        cluster.stop_datanode(datanode).await;
    }
    for replica in replicas(cluster) {
        let mut bytes = fs::read(&replica).unwrap();
        harm(&mut bytes);
        fs::write(replica, bytes).unwrap();
    }
    cluster.start_all().await;
}

fn cut(bytes: &mut Vec<u8>, lost: usize) {
    bytes.truncate(bytes.len() - lost);
}

/// The numbers of those of the `files` from [`store`] that read back right. None may read wrong.
async fn readable(client: &Client, dataset: &str, files: u64) -> BTreeSet<u64> {
    let mut sound = BTreeSet::new();
    for n in 0..files {
        if let Ok(bytes) = client.read(&format!("{dataset}/{}/{n}", n % 7)).await {
            assert!(bytes == contents(n, 1000), "file {n}");
            sound.insert(n);
        }
    }
    sound
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sound_files_of_a_block_that_cannot_be_mended_keep_their_replication() {
    let mut cluster = Cluster::start(5).await;
    let client = cluster.client().await;
    store(&client, 40).await;
    let old = holders(&cluster);
    // File 0 is sound nowhere, and each of the next three on one datanode only.
    for (&datanode, sound) in old.iter().zip(1..) {
        for n in (0..4).filter(|&n| n != sound) {
            damage(&cluster.block_files(datanode)[0], &contents(n, 1000));
        }
    }
    let is_safe = async || {
        let found = client.verify("/ds", Progress::default()).await.unwrap();
        assert_eq!(found.lost, ["/ds/0/0"]);
        found.at_risk.is_empty()
    };
    assert!(!is_safe().await);
    let has_only_one_flaw = |replica: &PathBuf| {
        let bytes = fs::read(replica).unwrap();
        (1..4).all(|n| bytes[512 + n * 1000..][..1000] == contents(n as u64, 1000))
    };
    wait_until("each has all that is sound", async || {
        replicas(&cluster).iter().all(has_only_one_flaw)
    })
    .await;

    cluster.stop_datanode(old[0]).await;
    wait_until("the lost replica is made again", async || cluster.replicas() == 4).await;
    let leaving = format!("datanode-{}", old[1] + 1);
    client.decommission(&leaving).await.unwrap();
    client.wait_for_decommission(&leaving, Progress::default()).await.unwrap();
    assert_eq!(cluster.replicas(), 5);
    assert!(is_safe().await);
    assert!(!client.check("/").await.unwrap().is_healthy());

    cluster.stop_datanode(old[1]).await;
    cluster.stop_datanode(old[2]).await;
    assert_eq!(readable(&cluster.client().await, "/ds", 40).await, (1..40).collect());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_header_directory_or_end_that_is_lost_on_every_replica_costs_no_file() {
    let mut cluster = Cluster::start(2).await;
    let admin = cluster.client().await;
    let alice = NewUser::new("alice", cluster.dir().join("authority"), cluster.dir().join("alice"));
    let alice = Config::load(admin.add_user(alice).await.unwrap()).unwrap();
    let alice = alice.manifest_dir(cluster.dir().join("manifests"));
    // With 10 files the block has one pile, whose id goes with the last 100 bytes.
    let harms: [(usize, Harm); 5] = [
        (10, |bytes| cut(bytes, 100)),
        (20, |bytes| cut(bytes, 100)),
        (40, |bytes| cut(bytes, 100)),
        (40, |bytes| bytes[..512].fill(0)),
        (40, |bytes| *bytes.iter_mut().nth_back(50).unwrap() ^= 1),
    ];
    for (files, harm) in harms {
        store(&admin, files).await;
        admin.set_right("/ds", "alice", Some(Right::Read)).await.unwrap();
        let sound = fs::read(&replicas(&cluster)[0]).unwrap();
        harm_all(&mut cluster, harm).await;
        let reader = Client::connect(alice.clone()).await.unwrap();
        assert_eq!(readable(&reader, "/ds", files as u64).await.len(), files);

        let is_sound = async || admin.verify("/", Progress::default()).await.unwrap().is_sound();
        wait_until("the replicas are mended", is_sound).await;
        // The other has lost the end of its last name.
        if files > 10 {
            assert!(replicas(&cluster).iter().all(|replica| fs::read(replica).unwrap() == sound));
        }
        admin.remove_all("/ds").await.unwrap();
        wait_until("the block is deleted", async || cluster.replicas() == 0).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_piles_before_a_cut_are_read_with_no_namenode_and_copied() {
    let mut cluster = Cluster::start(2).await;
    let client = cluster.client().await;
    let options = WriteOptions::default().replication(1);
    client.writer("/ds", options).await.unwrap().finish().await.unwrap().into_result().unwrap();
    store(&client, 40).await;
    harm_all(&mut cluster, |bytes| cut(bytes, 3000)).await;
    let dataset = client.open("/ds").await.unwrap();
    cluster.stop_namenode(0).await;
    for n in 0..32 {
        assert!(dataset.read(&format!("{}/{n}", n % 7)).await.unwrap() == contents(n, 1000));
    }

    cluster.start_all().await;
    let first = holders(&cluster)[0];
    client.set_replication("/ds", 2).await.unwrap();
    wait_until("it is copied", async || cluster.replicas() == 2).await;
    let found = async || client.verify("/ds", Progress::default()).await.unwrap();
    wait_until("the copy counts", async || found().await.at_risk.is_empty()).await;
    assert_eq!(found().await.lost.len(), 8);
    cluster.stop_datanode(first).await;
    let dataset = client.open("/ds").await.unwrap();
    assert!(dataset.read("3/31").await.unwrap() == contents(31, 1000));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pile_without_its_id_is_never_served_in_place_of_another() {
    let mut cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    // Files that end in their own CRC32C all have the same one.
    let file = |n| {
        let body = contents(n, 4092);
        [&body[..], &phdfs_common::checksum::crc32c(&body).to_le_bytes()].concat()
    };
    let mut writer = client.writer("/ds", WriteOptions::default().pile_bytes(4096)).await.unwrap();
    for n in 0..2 {
        writer.add(&n.to_string(), file(n)).await.unwrap();
    }
    writer.finish().await.unwrap().into_result().unwrap();
    harm_all(&mut cluster, |bytes| bytes.truncate(512 + 4096 + 20)).await;
    assert_eq!(client.read("/ds/1").await.unwrap_err().kind(), ErrorKind::Corrupt);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_block_of_which_nothing_is_left_is_reported_as_damaged_and_not_waited_for() {
    let mut cluster = Cluster::start(1).await;
    let alice = NewUser::new("alice", cluster.dir().join("authority"), cluster.dir().join("alice"));
    let alice = Config::load(cluster.client().await.add_user(alice).await.unwrap()).unwrap();
    let alice = Client::connect(alice.manifest_dir(cluster.dir().join("manifests"))).await.unwrap();
    alice.write("/ds/file", "contents").await.unwrap();
    harm_all(&mut cluster, |bytes| bytes.fill(0)).await;
    assert_eq!(alice.read("/ds/file").await.unwrap_err().kind(), ErrorKind::Corrupt);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recovery_takes_in_blocks_that_have_lost_their_end_or_header() {
    let mut cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    // Two blocks: one of many piles, and one of a single pile.
    store(&client, 266).await;
    cluster.stop_namenode(0).await;
    fs::remove_dir_all(&cluster.namenodes[0].config.data_dir).unwrap();
    let harm =
        |bytes: &mut Vec<u8>| if bytes.len() < 100_000 { cut(bytes, 100) } else { bytes[400] ^= 1 };
    harm_all(&mut cluster, harm).await;

    let client = cluster.client().await;
    let recovered = client.recover(Progress::default()).await.unwrap();
    assert_eq!((recovered.blocks, recovered.failures.len(), recovered.unfinished), (2, 2, None));
    let unnamed = client.open("/ds/lost+found").await.unwrap();
    let last = unnamed.epoch(&Epoch::new(0)).unwrap().next().await.unwrap().unwrap();
    assert!(unnamed.len() == 1 && *last.data() == contents(265, 1000));
    client.remove_all("/ds/lost+found").await.unwrap();
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 265);
    wait_until_healthy(&client).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn false_reports_of_damage_cause_only_so_many_scrubs_and_silence_nobody_else() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let options = WriteOptions::default().pile_bytes(4096).block_bytes(4096);
    let mut writer = client.writer("/ds", options).await.unwrap();
    for n in 0..100 {
        writer.add(&n.to_string(), contents(n, 4096)).await.unwrap();
    }
    writer.finish().await.unwrap().into_result().unwrap();
    let (listen, files) = (cluster.datanodes[0].config.listen, replicas(&cluster));
    let id =
        |file: &PathBuf| file.file_stem().unwrap().to_str().unwrap().parse::<BlockId>().unwrap();
    let tls = TlsFiles::in_dir(&cluster.dir().join("datanode-1"));
    let (liar, address) = (Dialer::new(Credentials::load(&tls).unwrap()), listen.to_string());
    let lie = async || {
        for block in files.iter().map(id) {
            let entries = vec![EntryRead { block, pile: PileId(1), entry: 0, len: 1, range: None }];
            let read = Read { slot: None, entries, ..Default::default() };
            let (read, report) = (Request::Read(read), Request::Suspect(block));
            let reply = liar.call::<_, ReadReply>(Role::Datanode, &address, &read).await;
            assert_eq!(reply.unwrap().unwrap().failures.len(), 1);
            liar.call::<_, ()>(Role::Datanode, &address, &report).await.unwrap().unwrap();
        }
    };
    let scrubs = async || {
        let mut socket = TcpStream::connect(listen).await.unwrap();
        socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").await.unwrap();
        let mut text = String::new();
        socket.read_to_string(&mut text).await.unwrap();
        let count = text.lines().find_map(|line| line.strip_prefix("phdfs_scrubs_total "));
        count.unwrap().parse::<f64>().unwrap()
    };
    lie().await;
    wait_until("the first reports are checked", async || scrubs().await >= 64.0).await;
    lie().await;

    let is_hit = |file: &&PathBuf| fs::read(file).unwrap()[512..].starts_with(&contents(7, 4096));
    damage(files.iter().find(is_hit).unwrap(), &contents(7, 4096));
    client.read("/ds/7").await.unwrap_err();
    wait_until("the damage is known", async || !client.check("/").await.unwrap().is_healthy())
        .await;
    assert_eq!(scrubs().await, 65.0);
}
