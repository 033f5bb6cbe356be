//! Peers that stall: clients that hold a node's memory, and a replica that does not answer.

use std::time::Duration;

use futures::future::select_all;
use phdfs_client::{BlockFile, Client, Epoch};
use phdfs_common::{
    ids::BlockId,
    limits::MAX_FRAME_BYTES,
    transport::{Credentials, Dialer, Listener, Role, Stream, TlsFiles},
    wire::{
        Refusal,
        datanode::{EntryRead, Read, ReadReply, Request},
    },
};
use phdfs_namenode::Timing;
use phdfs_tests::{Cluster, contents, quick_timing};
use tokio::time::timeout;

use crate::epochs::{read_epoch, store};

/// Together they claim more than a node has room for.
const CONNECTIONS: usize = 9;
/// Half of the time after which a stalled exchange would be dropped in any case.
const PATIENCE: Duration = Duration::from_secs(30);

/// Opens `streams` on each of many connections, starts each with `start`, and leaves them.
async fn flood(
    cluster: &Cluster,
    role: Role,
    streams: usize,
    start: impl AsyncFn(usize, &mut Stream),
) -> Vec<Stream> {
    let credentials = Credentials::load(&TlsFiles::in_dir(&cluster.dir().join("admin"))).unwrap();
    let address = match role {
        Role::Namenode => cluster.namenodes[0].config.listen,
        _ => cluster.datanodes[0].config.listen,
    };
    let mut stalled = Vec::new();
    for _ in 0..CONNECTIONS {
        let dialer = Dialer::new(credentials.clone());
        for _ in 0..streams {
            let mut stream = dialer.open(role, &address.to_string()).await.unwrap();
            start(stalled.len(), &mut stream).await;
            stalled.push(stream);
        }
    }
    stalled
}

/// Its commit, its upload and its replies are each large enough to need room.
async fn assert_work_goes_on(cluster: &Cluster) {
    let client = cluster.client().await;
    let work = async {
        store(&client, 2000).await;
        client.write("/large/file", contents(1, 3 << 20)).await.unwrap();
        assert!(client.read("/large/file").await.unwrap() == contents(1, 3 << 20));
    };
    timeout(PATIENCE, work).await.unwrap();
}

async fn first_refusal(stalled: &mut [Stream]) -> Refusal {
    let answers = stalled.iter_mut().map(|stream| Box::pin(stream.receive::<Result<(), _>>()));
    timeout(PATIENCE, select_all(answers)).await.unwrap().0.unwrap().unwrap_err()
}

#[tokio::test(flavor = "multi_thread")]
async fn huge_requests_that_never_arrive_are_dropped_when_their_room_is_wanted() {
    let cluster = Cluster::start(1).await;
    let announce = async |_, stream: &mut Stream| {
        stream.send_bytes((MAX_FRAME_BYTES as u32).to_le_bytes().to_vec().into()).await.unwrap();
    };
    let mut stalled = flood(&cluster, Role::Namenode, 50, announce).await;
    assert_work_goes_on(&cluster).await;
    assert_eq!(first_refusal(&mut stalled).await, Refusal::TooSlow);
}

#[tokio::test(flavor = "multi_thread")]
async fn replies_that_nobody_takes_do_not_hold_up_other_readers() {
    let cluster = Cluster::start(1).await;
    cluster.client().await.write("/asked/file", contents(2, 4 << 20)).await.unwrap();
    let stored = BlockFile::open(cluster.block_files(0).remove(0)).unwrap();
    let block = stored.id().parse().unwrap();
    let pile = stored.piles().next().unwrap().unwrap()[0].pile.parse().unwrap();
    let ask = async |_, stream: &mut Stream| {
        let entries = vec![EntryRead { block, pile, entry: 0, len: 4 << 20, range: None }; 2];
        stream
            .send_last(&Request::Read(Read { slot: None, entries, ..Default::default() }))
            .await
            .unwrap();
    };
    let _stalled = flood(&cluster, Role::Datanode, 20, ask).await;
    assert_work_goes_on(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn uploads_that_stall_make_way_for_other_writers() {
    let cluster = Cluster::start(1).await;
    let start = async |number, stream: &mut Stream| {
        let write = Request::Write { block: BlockId(number as u64), downstream: Vec::new() };
        stream.send(&write).await.unwrap();
    };
    let mut stalled = flood(&cluster, Role::Datanode, 20, start).await;
    assert_eq!(first_refusal(&mut stalled).await, Refusal::Busy);
    assert_work_goes_on(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_answers_pings_but_no_reads_is_hedged() {
    let long = Duration::from_secs(600);
    let timing = Timing { dead_after: long, repair_after: long, ..quick_timing() };
    let mut cluster = Cluster::start_with(1, 2, timing).await;
    store(&cluster.client().await, 300).await;
    let mut hedged = 0;
    // In turn, since clients prefer one of them for each pile.
    for number in 0..2 {
        cluster.stop_datanode(number).await;
        let config = &cluster.datanodes[number].config;
        let (mute, _) =
            Listener::tcp(config.listen, None, &Credentials::load(&config.tls).unwrap()).unwrap();
        let stop = tokio_util::sync::CancellationToken::new();
        let until_stopped = stop.clone();
        let mute = tokio::spawn(mute.serve(stop.clone(), move |_, stream| {
            let stop = until_stopped.clone();
            async move {
                stop.cancelled().await;
                drop(stream);
                Ok(())
            }
        }));

        let client = Client::connect(cluster.config().timeout(long)).await.unwrap();
        let dataset = client.open("/ds").await.unwrap();
        assert_eq!(
            timeout(PATIENCE, read_epoch(&dataset, Epoch::new(0))).await.unwrap().len(),
            300
        );
        hedged += client.stats().hedged_requests;
        stop.cancel();
        mute.await.unwrap();
        cluster.start_datanode(number).await;
    }
    assert!(hedged > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_that_is_queued_for_longer_than_the_timeout_is_not_sent_again() {
    let mut cluster = Cluster::start(1).await;
    cluster.client().await.write("/ds/file", "contents").await.unwrap();
    let client = Client::connect(cluster.config().timeout(Duration::from_secs(1))).await.unwrap();
    let dataset = client.open("/ds").await.unwrap();
    cluster.stop_datanode(0).await;
    let config = &cluster.datanodes[0].config;
    let (busy, _) =
        Listener::tcp(config.listen, None, &Credentials::load(&config.tls).unwrap()).unwrap();
    let stop = tokio_util::sync::CancellationToken::new();
    tokio::spawn(busy.serve(stop.clone(), |_, mut stream: Stream| async move {
        stream.receive_request::<Request>().await?;
        stream.set_queued(true);
        stream.send(&Ok::<_, Refusal>(ReadReply::default())).await?;
        // Longer than the silence after which a datanode counts as dead, too.
        tokio::time::sleep(Duration::from_secs(3)).await;
        stream.queue(&Ok::<_, Refusal>(ReadReply { entries: 1, ..Default::default() })).await?;
        stream.send_part("contents".into(), true).await
    }));
    assert_eq!(dataset.read("file").await.unwrap(), "contents");
    assert_eq!(client.stats().datanode_requests, 1);
    stop.cancel();
}
