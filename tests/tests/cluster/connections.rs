//! Connections to datanodes: what goes wrong with them, and what they share their port with.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use phdfs_client::{Client, Config, Epoch, NewUser, Right, WriteOptions};
use phdfs_common::{
    format::{BlockHeader, BlockTail},
    ids::{BlockId, DatasetId, NodeId},
    transport::{
        Credentials, Dialer, Identity, Listener, Role, Stream, TlsFiles, TransportError, Upload,
    },
    wire::{Peer, Refusal},
};
use phdfs_datanode::Datanode;
use phdfs_tests::{Cluster, contents, wait_until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::monitoring::get;

/// Longer than the silence after which a peer counts as dead.
const LONG: Duration = Duration::from_secs(3);

/// Stands between a datanode and its callers.
#[derive(Default)]
struct Relay {
    connections: AtomicUsize,
    ended: AtomicUsize,
    /// The connections with lower numbers stay open, and carry nothing more in either direction.
    dead_below: AtomicUsize,
    /// The bytes that have gone to callers, and the count at which to cut all off or flip a bit.
    replied: AtomicUsize,
    stall_at: AtomicUsize,
    flip_at: AtomicUsize,
    micros_per_kib: AtomicUsize,
    /// Counts callers' writes down. The one that brings it to zero has its connection closed.
    close_in: AtomicUsize,
    /// What the next new connections get in place of the datanode, from the last to the first.
    answers: Mutex<Vec<&'static [u8]>>,
}

/// A crowded datanode's notice: come back in `LONG`, with ticket 0.
const COME_BACK: &[u8] = &[2, 1, 44, 0, 0, 0, 0, 0, 0, 0, 0];

impl Relay {
    async fn before(cluster: &mut Cluster, datanode: usize) -> Arc<Self> {
        let (relay, node) = (Arc::<Self>::default(), cluster.datanodes[datanode].config.listen);
        let front = TcpListener::bind((node.ip(), 0)).await.unwrap();
        let address = front.local_addr().unwrap().to_string();
        let own = relay.clone();
        tokio::spawn(async move {
            while let Ok((caller, _)) = front.accept().await {
                let passing = own.clone().pass(caller, node, own.connections.fetch_add(1, SeqCst));
                let own = own.clone();
                tokio::spawn(async move { (passing.await, own.ended.fetch_add(1, SeqCst)) });
            }
        });
        cluster.stop_datanode(datanode).await;
        cluster.datanodes[datanode].config.advertise = Some(address.clone());
        cluster.start_datanode(datanode).await;
        let client = cluster.client().await;
        wait_until("the namenode knows the relay", async || {
            client.status().await.unwrap().datanodes.iter().any(|node| node.address == address)
        })
        .await;
        relay
    }

    async fn pass(
        self: Arc<Self>,
        mut caller: TcpStream,
        node: SocketAddr,
        number: usize,
    ) -> std::io::Result<()> {
        let (mut node, mut up, mut down) =
            (TcpStream::connect(node).await?, vec![0; 1 << 16], vec![0; 1 << 16]);
        let answer = self.answers.lock().unwrap().pop();
        if let Some(answer) = answer {
            let _hello = caller.read(&mut up).await?;
            return caller.write_all(answer).await;
        }
        loop {
            let (is_reply, len) = tokio::select! {
                len = caller.read(&mut up) => (false, len?),
                len = node.read(&mut down) => (true, len?),
            };
            let count_down = |left: usize| left.checked_sub(1);
            if !is_reply && self.close_in.fetch_update(SeqCst, SeqCst, count_down) == Ok(1) {
                return Ok(());
            }
            let (to, bytes) = match is_reply {
                true => (&mut caller, self.tamper(&mut down[..len]).await),
                false => (&mut node, &up[..len]),
            };
            if number < self.dead_below.load(SeqCst) {
                std::future::pending::<()>().await;
            } else if bytes.is_empty() {
                return Ok(());
            }
            to.write_all(bytes).await?;
        }
    }

    async fn tamper<'a>(&self, bytes: &'a mut [u8]) -> &'a [u8] {
        let start = self.replied.fetch_add(bytes.len(), SeqCst);
        let offset = |at: &AtomicUsize| {
            at.load(SeqCst).checked_sub(start + 1).filter(|&at| at < bytes.len())
        };
        if offset(&self.stall_at).is_some() {
            self.kill_all();
        }
        if let Some(at) = offset(&self.flip_at) {
            bytes[at] ^= 1;
        }
        if let micros @ 1.. = self.micros_per_kib.load(SeqCst) {
            tokio::time::sleep(Duration::from_micros((micros * bytes.len() / 1024) as u64)).await;
        }
        bytes
    }

    fn kill_all(&self) {
        self.dead_below.store(self.connections.load(SeqCst), SeqCst);
    }

    fn after(&self, bytes: usize, fault: &AtomicUsize) {
        fault.store(self.replied.load(SeqCst) + bytes, SeqCst);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_only_replica_is_read_despite_half_open_connections_stalls_and_flipped_bits() {
    let mut cluster = Cluster::start(1).await;
    let relay = Relay::before(&mut cluster, 0).await;
    let (client, file) = (cluster.client().await, contents(1, 3 << 20));
    client.write("/ds/file", &file).await.unwrap();
    let attempts = async || {
        let before = client.stats().datanode_requests;
        assert!(client.read_range("/ds/file", ..).await.unwrap() == file);
        client.stats().datanode_requests - before
    };
    for _ in 0..12 {
        assert_eq!(attempts().await, 1);
    }
    assert!(relay.connections.load(SeqCst) <= 5, "one for the write, and one for each lane");
    relay.kill_all();
    assert!(attempts().await > 1);
    for fault in [&relay.stall_at, &relay.flip_at] {
        relay.after(1 << 20, fault);
        assert!(attempts().await > 1);
    }
    relay.kill_all();
    client.write("/ds/other", &file).await.unwrap();
    assert!(client.read("/ds/other").await.unwrap() == file);
}

#[tokio::test(flavor = "multi_thread")]
async fn large_reads_that_come_one_at_a_time_share_a_connection_and_a_bursts_are_closed() {
    let mut cluster = Cluster::start(1).await;
    cluster.client().await.write("/ds/file", contents(1, 600_000)).await.unwrap();
    let relay = Relay::before(&mut cluster, 0).await;
    let dataset = cluster.client().await.open("/ds").await.unwrap();
    for _ in 0..6 {
        assert_eq!(dataset.read("file").await.unwrap(), contents(1, 600_000));
    }
    assert_eq!(relay.connections.load(SeqCst), 1);
    futures::future::try_join_all((0..8).map(|_| dataset.read_range("file", ..9))).await.unwrap();
    assert!(relay.connections.load(SeqCst) > 3);
    let open = || relay.connections.load(SeqCst) - relay.ended.load(SeqCst);
    let started = std::time::Instant::now();
    wait_until("one is left for large reads, and one for small", async || open() == 2).await;
    // After a minute the datanode would have closed them.
    assert!(started.elapsed() < 10 * LONG);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_small_range_costs_about_its_own_size_on_the_wire() {
    let mut cluster = Cluster::start(1).await;
    let relay = Relay::before(&mut cluster, 0).await;
    let (client, file) = (cluster.client().await, contents(1, 3 << 20));
    client.write("/ds/file", &file).await.unwrap();
    for start in [0, 1, 63 << 10, 64 << 10, (3 << 20) - 4096] {
        let before = relay.replied.load(SeqCst);
        let range = client.read_range("/ds/file", start as u64..start as u64 + 4096).await;
        assert!(range.unwrap() == file[start..start + 4096]);
        assert!(relay.replied.load(SeqCst) - before < 4300);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_datanode_behind_a_slow_link_is_relieved_by_the_other_replica() {
    let mut cluster = Cluster::start(2).await;
    let relay = Relay::before(&mut cluster, 0).await;
    let client = Client::connect(cluster.config().memory_budget(32 << 20)).await.unwrap();
    let mut writer =
        client.writer("/ds", WriteOptions::default().pile_bytes(1 << 18)).await.unwrap();
    let file = contents(1, 1 << 18);
    for number in 0..512 {
        writer.add(&number.to_string(), &file).await.unwrap();
    }
    writer.finish().await.unwrap().into_result().unwrap();
    relay.micros_per_kib.store(300, SeqCst);
    let mut samples = client.open("/ds").await.unwrap().epoch(&Epoch::new(0)).unwrap();
    while let Some(sample) = samples.next().await {
        assert!(*sample.unwrap().data() == file);
    }
    // It is the first choice for about half of the piles.
    let share = relay.replied.load(SeqCst) as f64 / (512 * file.len()) as f64;
    assert!((0.01..0.42).contains(&share), "{share}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_open_dataset_outlasts_a_broken_connection_while_no_namenode_is_up() {
    let mut cluster = Cluster::start(1).await;
    let relay = Relay::before(&mut cluster, 0).await;
    let file = contents(1, 100_000);
    cluster.client().await.write("/ds/file", &file).await.unwrap();
    let client =
        Client::connect(cluster.config().timeout(Duration::from_secs(3600))).await.unwrap();
    let dataset = client.open("/ds").await.unwrap();
    cluster.stop_namenode(0).await;
    relay.after(50_000, &relay.flip_at);
    let read = tokio::time::timeout(20 * LONG, dataset.read("file")).await;
    assert!(read.expect("it waits for a namenode").unwrap() == file);
    assert_eq!(client.stats().datanode_requests, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_that_are_started_and_then_left_do_not_hold_up_another() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    client.write("/ds/file", "contents").await.unwrap();
    let dataset = client.open("/ds").await.unwrap();
    let mut left: Vec<_> = (0..64).map(|_| Box::pin(dataset.read("file"))).collect();
    for read in &mut left {
        let _ = futures::FutureExt::now_or_never(read);
    }
    let read = tokio::time::timeout(20 * LONG, dataset.read("file")).await;
    assert_eq!(read.expect("it waits for the others").unwrap(), "contents");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_in_line_counts_against_neither_the_time_for_retries_nor_that_for_a_grant() {
    let mut cluster = Cluster::start(1).await;
    let relay = Relay::before(&mut cluster, 0).await;
    let admin = cluster.client().await;
    let user = NewUser::new("ada", cluster.dir().join("authority"), cluster.dir().join("ada"));
    let config = Config::load(admin.add_user(user).await.unwrap()).unwrap();
    for dataset in ["/a", "/b"] {
        admin.write(&format!("{dataset}/file"), dataset).await.unwrap();
        admin.set_right(dataset, "ada", Some(Right::Read)).await.unwrap();
    }
    let ada = Client::connect(config.guess_cache_size(0).timeout(LONG / 3 * 2)).await.unwrap();

    *relay.answers.lock().unwrap() = vec![&[], &[], COME_BACK, &[]];
    assert_eq!(ada.read("/a/file").await.unwrap(), "/a");
    assert_eq!(ada.stats().datanode_requests, 4);

    // Her turn ends with the request that needs a grant, so she has to line up to show it.
    *relay.answers.lock().unwrap() = vec![COME_BACK];
    relay.close_in.store(2, SeqCst);
    assert_eq!(ada.read("/b/file").await.unwrap(), "/b");
    assert_eq!((ada.stats().datanode_requests, relay.answers.lock().unwrap().len()), (5, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_in_line_outlasts_its_timeout_while_a_crowded_datanode_drops_its_connections() {
    let mut cluster = Cluster::start(1).await;
    let relay = Relay::before(&mut cluster, 0).await;
    cluster.client().await.write("/ds/file", "kept").await.unwrap();
    let reader = Client::connect(cluster.config().timeout(LONG / 3)).await.unwrap();

    *relay.answers.lock().unwrap() = vec![COME_BACK];
    relay.dead_below.store(usize::MAX, SeqCst);
    // Long enough for the wait, and for the start of a second attempt after it.
    let recover = async {
        tokio::time::sleep(4 * LONG).await;
        relay.kill_all();
    };
    let (read, ()) = tokio::join!(reader.read("/ds/file"), recover);
    assert_eq!(read.unwrap(), "kept");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_outlasts_its_timeout_while_a_datanode_has_all_the_uploads_it_can_take() {
    let cluster = Cluster::start(1).await;
    let writer = Client::connect(cluster.config().timeout(LONG / 3)).await.unwrap();
    let credentials = Credentials::load(&TlsFiles::in_dir(&cluster.dir().join("admin"))).unwrap();
    let address = writer.status().await.unwrap().datanodes[0].address.clone();
    let (dialer, pipeline) = (Dialer::new(credentials), [Peer { node: NodeId(0), address }]);
    let mut others = Vec::new();
    for block in (1..=140).map(BlockId) {
        others.push(Upload::start(&dialer, block, &pipeline).await);
    }
    wait_until("the datanode is busy", async || {
        let mut one_more = Upload::start(&dialer, BlockId(999), &pipeline).await;
        one_more.end().await;
        one_more.written().await.was_busy
    })
    .await;

    let others_end = async move {
        tokio::time::sleep(LONG).await;
        drop(others);
    };
    tokio::join!(writer.write("/ds/file", "kept"), others_end).0.unwrap();
    assert_eq!(writer.read("/ds/file").await.unwrap(), "kept");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_takes_another_connection_if_its_own_is_closed_just_as_it_starts() {
    let mut cluster = Cluster::start(1).await;
    let relay = Relay::before(&mut cluster, 0).await;
    let credentials = Credentials::load(&TlsFiles::in_dir(&cluster.dir().join("admin"))).unwrap();
    let (cluster_id, dialer) = (credentials.identity().cluster, Dialer::new(credentials));
    let address = cluster.datanodes[0].config.advertise.clone().unwrap();
    let pipeline = [Peer { node: NodeId(0), address }];
    for block in [1, 2].map(BlockId) {
        let header = BlockHeader {
            format: BlockHeader::FORMAT,
            cluster: cluster_id,
            dataset: DatasetId(1),
            dataset_name: "ds".to_owned().try_into().unwrap(),
            block,
        };
        let mut upload = Upload::start(&dialer, block, &pipeline).await;
        upload.send(header.encode()).await;
        upload.send(BlockTail::default().finish()).await;
        upload.end().await;
        let written = upload.written().await;
        assert_eq!(written.stored.len(), 1, "{written:?}");
        relay.close_in.store(1, SeqCst);
    }
    assert_eq!(relay.connections.load(SeqCst), 2);
}

/// A datanode's listener with a handler of the test's, a way to call it, and what stops it.
fn serve<F>(
    cluster: &Cluster,
    handler: impl Fn(Arc<Identity>, Stream) -> F + Send + Sync + 'static,
) -> (impl AsyncFn() -> Stream, DropGuard)
where
    F: Future<Output = Result<(), TransportError>> + Send + 'static,
{
    let holding =
        |holder| Credentials::load(&TlsFiles::in_dir(&cluster.dir().join(holder))).unwrap();
    let (listener, _) =
        Listener::tcp("127.0.0.1:0".parse().unwrap(), None, &holding("datanode-1")).unwrap();
    let (address, stop) = (listener.address().to_string(), CancellationToken::new());
    tokio::spawn(listener.serve(stop.clone(), handler));
    let dialer = Dialer::new(holding("admin"));
    (async move || dialer.open(Role::Datanode, &address).await.unwrap(), stop.drop_guard())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_is_slow_to_take_or_to_answer_is_not_taken_for_dead() {
    const BYTES: usize = 32 << 20;
    let cluster = Cluster::start(1).await;
    let (open, _stop) = serve(&cluster, |_, mut stream| async move {
        let mut bytes = vec![0; BYTES];
        tokio::time::sleep(LONG).await;
        stream.receive_bytes(&mut bytes).await?;
        tokio::time::sleep(LONG).await;
        stream.send_last(&(bytes == contents(1, BYTES))).await
    });
    let mut stream = open().await;
    stream.send_part(contents(1, BYTES).into(), true).await.unwrap();
    assert!(stream.receive::<bool>().await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sender_hears_of_a_refusal_before_it_has_sent_all() {
    let cluster = Cluster::start(1).await;
    let (open, _stop) =
        serve(&cluster, |_, mut stream| async move { stream.refuse(Refusal::Busy).await });
    let (mut stream, part) = (open().await, Bytes::from(vec![0; 1 << 20]));
    wait_until("the sending is cut short", async || {
        matches!(stream.send_bytes(part.clone()).await, Err(TransportError::Cut))
    })
    .await;
    assert_eq!(stream.receive::<Result<(), Refusal>>().await.unwrap(), Err(Refusal::Busy));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_waits_for_no_other_and_ends_on_the_node_when_it_is_dropped() {
    let (cluster, running) = (Cluster::start(1).await, Arc::new(()));
    let held = Arc::downgrade(&running);
    let (open, _stop) = serve(&cluster, move |_, mut stream| {
        let held = held.upgrade();
        async move {
            if stream.receive::<bool>().await? {
                let _held = held;
                std::future::pending::<()>().await;
            }
            stream.send_last(&Ok::<_, Refusal>(7)).await
        }
    });
    let mut endless = open().await;
    endless.send_last(&true).await.unwrap();
    wait_until("it is being served", async || Arc::strong_count(&running) == 2).await;
    assert_eq!(open().await.call(&false).await.unwrap(), Ok(7));
    drop(endless);
    wait_until("it is cancelled", async || Arc::strong_count(&running) == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn http_and_requests_share_a_port_and_each_keeps_to_its_own_address() {
    let mut cluster = Cluster::start(1).await;
    cluster.stop_datanode(0).await;
    let mut config = cluster.datanodes[0].config.clone();
    let dialer = Dialer::new(Credentials::load(&config.tls).unwrap());
    let (all, one, other) = ([0, 0, 0, 0], [127, 0, 0, 1], [127, 0, 0, 2]);
    // A network of its own, so that listening on all addresses reaches no further than loopback.
    let isolated = std::thread::spawn(move || {
        // SAFETY: only `FILES` is unsafe to unshare.
        unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
        assert!(
            std::process::Command::new("ip")
                .args(["link", "set", "lo", "up"])
                .status()
                .unwrap()
                .success()
        );
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            // Where each of the two is then served, of `one` and `other`.
            for (listen, http, requests, pages) in [
                (one, None, [true, false], [true, false]),
                (all, None, [true, true], [true, false]),
                (other, Some(all), [false, true], [true, true]),
                (other, Some(one), [false, true], [true, false]),
            ] {
                let at = |host| SocketAddr::from((host, 7701));
                (config.listen, config.http_listen) = (at(listen), http.map(at));
                config.advertise = Some("127.0.0.1:7701".into());
                let node = Datanode::start(config.clone()).await.unwrap();
                let _silent =
                    TcpStream::connect(at(if listen == all { one } else { listen })).await.unwrap();
                for (number, address) in [one, other].map(at).into_iter().enumerate() {
                    let reached = dialer.reach(Role::Datanode, &address.to_string()).await;
                    assert_eq!(reached.is_ok(), requests[number], "{listen:?} {http:?} {address}");
                    let page = tokio::spawn(get(address, "/health")).await.ok();
                    assert_eq!(
                        page,
                        pages[number].then(|| (200, "alive\n".into())),
                        "{listen:?} {http:?} {address}"
                    );
                }
                node.stop().await;
            }
        });
    });
    tokio::task::block_in_place(|| isolated.join()).unwrap();
}
