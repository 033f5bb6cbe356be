//! What nodes refuse, seen from the wire.

use bytes::Bytes;
use phdfs_client::{Client, Config, ErrorKind};
use phdfs_common::{
    format::{BlockHeader, BlockTail},
    ids::{BlockId, DatasetId, NodeId, PileId, RequestId},
    limits::MAX_FRAME_BYTES,
    stored::Change,
    transport::{Credentials, Dialer, Listener, Role, TlsFiles, TransportError, Upload},
    wire::{
        Peer, Refusal,
        change::Outcome,
        datanode::{self, EntryRead, ReadReply},
        namenode::{ClusterStatus, Request, Status, Submit},
    },
};
use phdfs_datanode::Datanode;
use phdfs_namenode::Namenode;
use phdfs_tests::{Cluster, wait_until};
use tokio_util::sync::CancellationToken;

fn files(cluster: &Cluster, holder: &str) -> TlsFiles {
    TlsFiles::in_dir(&cluster.dir().join(holder))
}

fn dialer(files: &TlsFiles) -> Dialer {
    Dialer::new(Credentials::load(files).unwrap())
}

async fn status(
    dialer: &Dialer,
    cluster: &Cluster,
) -> Result<Result<ClusterStatus, Refusal>, TransportError> {
    let address = cluster.namenodes[0].config.listen.to_string();
    dialer.call(Role::Namenode, &address, &Request::from(Status)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn both_sides_check_cluster_role_and_protocol_version() {
    let (cluster, other) = tokio::join!(Cluster::start(1), Cluster::start(0));
    let (own, foreign) = (files(&cluster, "admin"), files(&other, "admin"));
    let distrusting = TlsFiles { authority: foreign.authority.clone(), ..own.clone() };
    let uninvited = TlsFiles { authority: own.authority.clone(), ..foreign };
    let datanode = cluster.datanodes[0].config.listen.to_string();
    let report = async |dialer: &Dialer| {
        dialer
            .call::<_, ()>(Role::Datanode, &datanode, &datanode::Request::Suspect(BlockId(1)))
            .await
    };
    for files in [distrusting, uninvited] {
        for error in
            [status(&dialer(&files), &cluster).await.err(), report(&dialer(&files)).await.err()]
        {
            assert!(matches!(error, Some(TransportError::Untrusted(_))), "{error:?}");
        }
    }
    let answer = status(&dialer(&files(&cluster, "datanode-1")), &cluster).await;
    assert_eq!(answer.unwrap(), Err(Refusal::Forbidden { role: "datanode".into() }));

    let speaking = |version| Dialer::new(Credentials::load_speaking(&own, version).unwrap());
    for version in [1, 99] {
        let error = status(&speaking(version), &cluster).await.unwrap_err().to_string();
        let both =
            format!("protocol phdfs/2, and this build of phdfs speaks phdfs/{version}; upgrade");
        assert!(error.contains(&both), "{error}");
        assert_eq!(report(&speaking(version)).await.unwrap_err().to_string(), error);
    }
    status(&speaking(2), &cluster).await.unwrap().unwrap();

    let path = cluster.dir().join("client.toml");
    // Each has the other kind of node's certificate.
    let (any, stop) = ("127.0.0.1:0".parse().unwrap(), CancellationToken::new());
    let holding = |holder| Credentials::load(&files(&cluster, holder)).unwrap();
    let impostors = [
        Listener::quic(any, &holding("datanode-1")).unwrap(),
        Listener::tcp(any, None, &holding("namenode-1")).unwrap().0,
    ];
    let [as_namenode, as_datanode] = impostors.map(|listener| {
        let address = listener.address().to_string();
        tokio::spawn(listener.serve(stop.clone(), |_, _| async { Ok(()) }));
        address
    });
    let reached = dialer(&own).reach(Role::Datanode, &as_datanode).await;
    assert!(matches!(reached, Err(TransportError::Untrusted(_))), "{reached:?}");
    let namenode = cluster.namenodes[0].config.listen;
    let text = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, text.replace(&namenode.to_string(), &as_namenode)).unwrap();
    let misled = Client::connect(Config::load(&path).unwrap()).await.unwrap();
    assert_eq!(misled.status().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_data_directory_serves_one_node_of_one_cluster() {
    let (mut cluster, other) = tokio::join!(Cluster::start(1), Cluster::start(1));
    for (is_stopped, reason) in [(false, "another phdfs process"), (true, "it belongs to")] {
        if is_stopped {
            cluster.stop_all().await;
        }
        let mut namenode = other.namenodes[0].config.clone();
        namenode.data_dir = cluster.namenodes[0].config.data_dir.clone();
        let error = Namenode::start(namenode).await.err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
        let mut datanode = other.datanodes[0].config.clone();
        datanode.disks = cluster.datanodes[0].config.disks.clone();
        let error = Datanode::start(datanode).await.err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_that_is_sent_twice_applies_once() {
    let cluster = Cluster::start(0).await;
    let (dialer, address) =
        (dialer(&files(&cluster, "admin")), cluster.namenodes[0].config.listen.to_string());
    let mkdir = async |id| {
        let change = Change::Mkdir { path: "/ds".parse().unwrap(), parents: false };
        let request = Request::from(Submit { cause: None, id: RequestId(id), change });
        dialer.call::<_, Outcome>(Role::Namenode, &address, &request).await.unwrap()
    };
    assert_eq!([mkdir(1).await, mkdir(1).await], [Ok(Outcome::Done), Ok(Outcome::Done)]);
    assert_eq!(mkdir(2).await, Err(Refusal::Exists("/ds".into())));
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_past_a_limit_are_refused_before_their_bytes_are_sent() {
    let cluster = Cluster::start(1).await;
    let (dialer, address) =
        (dialer(&files(&cluster, "admin")), cluster.datanodes[0].config.listen.to_string());
    let mut stream = dialer.open(Role::Datanode, &address).await.unwrap();
    stream.send_bytes((MAX_FRAME_BYTES as u32 + 1).to_le_bytes().to_vec().into()).await.unwrap();
    let answer: Result<(), Refusal> = stream.receive().await.unwrap();
    assert!(answer.unwrap_err().to_string().contains("over the limit"));

    for (entries, len, what) in [(65_537, 1, "a read's entries"), (3, 4 << 20, "a read's bytes")] {
        let entries =
            vec![
                EntryRead { block: BlockId(1), pile: PileId(1), entry: 0, len, range: None };
                entries
            ];
        let read =
            datanode::Request::Read(datanode::Read { slot: None, entries, ..Default::default() });
        let answer = dialer.call::<_, ReadReply>(Role::Datanode, &address, &read).await.unwrap();
        assert!(answer.unwrap_err().to_string().starts_with(what));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_an_upload_that_is_ended_and_is_the_block_it_claims_to_be_is_stored() {
    let cluster = Cluster::start(1).await;
    let credentials = Credentials::load(&files(&cluster, "admin")).unwrap();
    let header = BlockHeader {
        format: BlockHeader::FORMAT,
        cluster: credentials.identity().cluster,
        dataset: DatasetId(1),
        dataset_name: "ds".to_owned().try_into().unwrap(),
        block: BlockId(1),
    };
    let dialer = Dialer::new(credentials);
    let pipeline =
        [Peer { node: NodeId(0), address: cluster.datanodes[0].config.listen.to_string() }];
    let send = async |block, tail: Bytes| {
        let mut upload = Upload::start(&dialer, BlockId(block), &pipeline).await;
        upload.send(header.encode()).await;
        upload.send(tail).await;
        upload
    };
    let disks = &cluster.datanodes[0].config.disks;
    let drafts = || disks.iter().flat_map(|disk| disk.join("incoming").read_dir().unwrap()).count();

    // All of a block, but for the step that ends it.
    let abandoned = send(1, BlockTail::default().finish()).await;
    wait_until("the draft exists", async || drafts() == 1).await;
    drop(abandoned);
    wait_until("the draft is removed", async || drafts() == 0).await;
    let tail = || BlockTail::default().finish();
    for (block, tail, stored) in [(2, tail(), 0), (1, tail().slice(1..), 0), (1, tail(), 1)] {
        let mut upload = send(block, tail).await;
        upload.end().await;
        assert_eq!((upload.written().await.stored.len(), cluster.replicas()), (stored, stored));
    }
}
