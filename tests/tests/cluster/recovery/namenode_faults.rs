//! A namenode whose log is damaged, whose disk is wiped, that falls behind, or that loses its majority.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    net::SocketAddr,
    os::unix::fs::{MetadataExt, chown},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures::future::join_all;
use phdfs_client::{Progress, WriteOptions};
use phdfs_common::{
    ids::RequestId,
    stored::Change,
    transport::{Credentials, Dialer, Role, TlsFiles},
    wire::{
        Refusal,
        change::Outcome,
        namenode::{Request, Submit},
    },
};
use phdfs_namenode::Namenode;
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    task::JoinSet,
};

use super::{files, lose_namenodes, restore_all};
use crate::faults::damage;

fn write_ahead_log(cluster: &Cluster) -> PathBuf {
    let entries = cluster.namenodes[0].config.data_dir.join("rocksdb").read_dir().unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|end| end == "log")).max().unwrap()
}

async fn get(address: SocketAddr, path: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
    let request = format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    socket.read_to_string(&mut answer).await.unwrap();
    answer.split_once("\r\n\r\n").unwrap().1.into()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_torn_log_starts_a_damaged_one_does_not_and_the_remedy_brings_back_every_file() {
    let mut cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    for file in 0..12 {
        client.write(&format!("/ds/file-{file:02}"), contents(file, 100)).await.unwrap();
    }
    cluster.stop_namenode(0).await;
    let log = write_ahead_log(&cluster);
    let sound = fs::read(&log).unwrap();

    damage(&log, b"file-06");
    let (config, backup) = (cluster.namenodes[0].config.clone(), cluster.dir().join("backup"));
    phdfs_namenode::salvage(&config, &backup).unwrap();
    let error = Namenode::start(config).await.err().unwrap().to_string();
    for words in ["is damaged", "admin namenode remove", "--namenode-config", "admin recover"] {
        assert!(error.contains(words), "{error}");
    }

    fs::write(&log, [&sound[..], &sound[..20]].concat()).unwrap();
    cluster.start_all().await;
    assert_eq!(files(&client, "/").await.len(), 12);

    restore_all(&mut cluster, &backup).await;
    cluster.start_all().await;
    assert!(!client.check("/").await.unwrap().is_healthy());
    assert!(client.recover(Progress::default()).await.unwrap().failures.is_empty());
    for file in 0..12 {
        let dir = if file < 6 { "/ds" } else { "/lost+found/ds" };
        assert!(
            client.read(&format!("{dir}/file-{file:02}")).await.unwrap() == contents(file, 100)
        );
    }
    assert!(client.check("/").await.unwrap().is_healthy());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wiped_namenode_is_neither_healthy_nor_ready_until_its_recovery_is_finished() {
    let mut cluster = Cluster::start(2).await;
    let (client, namenode) = (cluster.client().await, cluster.namenodes[0].config.listen);
    client.write("/ds/file", "x").await.unwrap();
    cluster.stop_all().await;
    lose_namenodes(&mut cluster).await;
    cluster.start_namenode(0).await;
    let health = client.check("/").await.unwrap();
    assert!(health.has_no_live_datanode && !health.is_healthy());
    let backup = cluster.dir().join("backup");
    let back_up = async || client.backup(&backup, Duration::ZERO).await;
    assert!(back_up().await.unwrap_err().to_string().contains("no datanode is live"));

    let assert_awaits_recovery = async || {
        let health = client.check("/").await.unwrap();
        assert!(health.lacks_files && !health.is_healthy());
        assert!(client.status().await.unwrap().awaits_recovery);
        assert!(back_up().await.unwrap_err().to_string().contains("phdfs admin recover"));
        assert!(!backup.exists());
        assert!(get(namenode, "/ready").await.contains("phdfs admin recover"));
        assert!(!get(namenode, "/").await.contains("Healthy"));
    };
    cluster.start_all().await;
    assert_awaits_recovery().await;
    cluster.stop_datanode(1).await;
    wait_until("it is dead", async || !client.status().await.unwrap().datanodes[1].is_live).await;
    assert!(client.recover(Progress::default()).await.unwrap().unfinished.is_some());
    assert_awaits_recovery().await;

    cluster.start_all().await;
    assert_eq!(client.recover(Progress::default()).await.unwrap().unfinished, None);
    assert!(client.check("/").await.unwrap().is_healthy());
    assert!(!client.status().await.unwrap().awaits_recovery);
    assert_eq!(get(namenode, "/ready").await, "ready\n");
    back_up().await.unwrap();
}

/// Passes UDP packets between `front` and `server`, and those to the server at a megabyte a second.
async fn slow_link(front: UdpSocket, server: SocketAddr) {
    let (front, mut packet) = (Arc::new(front), vec![0; 1 << 16]);
    let (mut backs, mut replies) = (HashMap::new(), JoinSet::new());
    let mut owed = Duration::ZERO;
    loop {
        let (len, caller) = front.recv_from(&mut packet).await.unwrap();
        let back = backs.entry(caller).or_insert_with(|| {
            let back = std::net::UdpSocket::bind((server.ip(), 0)).unwrap();
            back.set_nonblocking(true).unwrap();
            let back = Arc::new(UdpSocket::from_std(back).unwrap());
            let (front, own) = (front.clone(), back.clone());
            replies.spawn(async move {
                let mut packet = vec![0; 1 << 16];
                while let Ok(len) = own.recv(&mut packet).await {
                    let _ = front.send_to(&packet[..len], caller).await;
                }
            });
            back
        });
        let _ = back.send_to(&packet[..len], server).await;
        owed += Duration::from_micros(len as u64);
        if owed > Duration::from_millis(10) {
            tokio::time::sleep(std::mem::take(&mut owed)).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_catches_up_although_the_log_moves_far_on_while_it_is_sent_the_state() {
    let mut cluster = Cluster::start_with(3, 1, quick_timing()).await;
    let client = cluster.client().await;
    cluster.stop_namenode(2).await;
    let mut writer = client.writer("/ds", WriteOptions::default()).await.unwrap();
    for file in 0..8000 {
        writer.add(&format!("{file:0250}"), "").await.unwrap();
    }
    writer.finish().await.unwrap().into_result().unwrap();

    let config = &mut cluster.namenodes[2].config;
    let front = UdpSocket::bind(config.listen).await.unwrap();
    config.listen =
        std::net::UdpSocket::bind((config.listen.ip(), 0)).unwrap().local_addr().unwrap();
    let follower = config.listen;
    let mut link = JoinSet::new();
    link.spawn(slow_link(front, follower));

    let made = AtomicU64::new(0);
    // They pause for as long as they work, so a follower can replay them faster than they come.
    let steady_writes = async {
        loop {
            let began = Instant::now();
            let make_dir = async |_| {
                client.create_dir(&format!("/ds/{}", made.fetch_add(1, Relaxed))).await.unwrap();
            };
            join_all((0..32).map(make_dir)).await;
            tokio::time::sleep(began.elapsed()).await;
        }
    };
    let catching_up = async {
        wait_until("the log has moved on", async || made.load(Relaxed) > 1000).await;
        cluster.start_namenode(2).await;
        wait_until("the follower is ready", async || get(follower, "/ready").await == "ready\n")
            .await;
    };
    tokio::select! {
        _ = steady_writes => {}
        () = catching_up => {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_that_the_leader_took_as_its_majority_went_is_answered() {
    let mut cluster = Cluster::start_with(3, 0, quick_timing()).await;
    let leader = cluster.client().await.status().await.unwrap().leader;
    let dialer = Credentials::load(&TlsFiles::in_dir(&cluster.dir().join("admin"))).unwrap();
    let dialer = Dialer::new(dialer);
    let others: Vec<_> =
        (0..3).filter(|&n| cluster.namenodes[n].config.listen.to_string() != leader).collect();
    cluster.stop_namenode(others[0]).await;
    let write_until_refused = async {
        loop {
            let change = Change::Mkdir { path: "/ds".parse().unwrap(), parents: true };
            let request = Request::from(Submit { cause: None, id: RequestId::random(), change });
            let answer = dialer.call::<_, Outcome>(Role::Namenode, &leader, &request).await;
            if let Err(refusal) = answer.unwrap() {
                return refusal;
            }
        }
    };
    let (refusal, ()) = tokio::join!(write_until_refused, cluster.stop_namenode(others[1]));
    assert!(matches!(refusal, Refusal::NotLeader { .. }), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_root_salvages_and_restores_belongs_to_the_owner_of_the_namenodes_key() {
    const SERVICE: u32 = 54_321;
    let mut cluster = Cluster::start(0).await;
    cluster.stop_all().await;
    let (mut config, backup) = (cluster.namenodes[0].config.clone(), cluster.dir().join("backup"));
    let owners = |dir: PathBuf| {
        let (mut owners, mut pending) = (BTreeMap::new(), vec![dir]);
        while let Some(path) = pending.pop() {
            pending.extend(path.read_dir().into_iter().flatten().map(|e| e.unwrap().path()));
            owners.insert(path.clone(), path.metadata().unwrap().uid());
        }
        owners
    };
    for path in owners(cluster.dir().join("namenode-1")).keys() {
        chown(path, Some(SERVICE), Some(SERVICE)).unwrap();
    }
    let before = owners(config.data_dir.clone());
    fs::remove_file(config.data_dir.join("lock")).unwrap();
    phdfs_namenode::salvage(&config, &backup).unwrap();
    assert_eq!(owners(config.data_dir.clone()), before);

    config.data_dir = cluster.dir().join("disk/data");
    phdfs_namenode::restore(&config, &backup).unwrap();
    let restored = owners(cluster.dir().join("disk"));
    assert!(restored.len() > 3 && restored.values().all(|&uid| uid == SERVICE), "{restored:?}");
}
