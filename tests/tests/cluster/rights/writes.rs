//! What a writer who speaks the protocol directly cannot get from the namenode.

use phdfs_common::{
    clock::Timestamp,
    ids::{LeaseId, NodeId, PileId, RequestId},
    stored::{
        Attributes, Change, Commit, Condition, Content, FileRecord, NewFile, NewPile, Node, Piece,
        Shard, StoredBlock, Stripe,
    },
    transport::{Role, Upload},
    wire::{
        Refusal,
        change::Outcome,
        datanode::{EntryRead, Read, ReadReply, Request},
        namenode::{Locate, Lookup, Scope, Submit},
        stripes::Rebuild,
    },
};
use phdfs_tests::Cluster;

use super::{
    add,
    table::{Holder, path},
};

#[tokio::test(flavor = "multi_thread")]
async fn a_repeated_request_id_gives_no_grant_for_a_finished_block_and_nobody_elses_outcome() {
    let cluster = Cluster::start(1).await;
    add(&cluster, "alice").await.create_dir("/ds").await.unwrap();
    add(&cluster, "bob").await.create_dir("/own").await.unwrap();
    let (alice, bob) = (Holder::of(&cluster, "alice/tls"), Holder::of(&cluster, "bob/tls"));
    let (dataset, own) =
        (alice.dataset(&cluster, "/ds").await, bob.dataset(&cluster, "/own").await);
    let allocate = async |holder: &Holder, dataset, lease| {
        let change = Change::Allocate { dataset, lease, starts_lease: true, avoid: vec![] };
        match holder.call(&cluster, Submit { cause: None, id: RequestId(7), change }).await? {
            Outcome::Allocated(allocated) => Ok::<_, Refusal>(allocated.block),
            other => panic!("{other:?}"),
        }
    };
    let submit = async |change| {
        alice.call(&cluster, Submit { cause: None, id: RequestId::random(), change }).await
    };

    let lease = LeaseId(1);
    let id = allocate(&alice, dataset, lease).await.unwrap();
    assert_eq!(allocate(&alice, dataset, lease).await, Ok(id));
    assert_ne!(allocate(&bob, own, lease).await.unwrap(), id);
    assert_ne!(allocate(&Holder::of(&cluster, "admin"), dataset, lease).await.unwrap(), id);

    let pile =
        NewPile { id: PileId(1), data_len: 1, entries: 1, next: PileId(2), is_awaited: true };
    let block =
        StoredBlock { id, lease, ends_lease: false, piles: vec![pile], replicas: vec![NodeId(1)] };
    let commit = Commit { dataset, block: Some(block), dirs: vec![], files: vec![] };
    submit(Change::Commit(commit)).await.unwrap();
    assert_eq!(allocate(&alice, dataset, lease).await, Err(Refusal::Exists(format!("block {id}"))));

    allocate(&alice, dataset, LeaseId(2)).await.unwrap();
    submit(Change::EndLease(LeaseId(2))).await.unwrap();
    assert_eq!(allocate(&alice, dataset, LeaseId(2)).await, Err(Refusal::LeaseEnded));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_of_empty_repeated_or_oversized_pieces_is_refused() {
    let cluster = Cluster::start(1).await;
    add(&cluster, "alice").await.write("/ds/file", "x").await.unwrap();
    let (alice, file) = (Holder::of(&cluster, "alice/tls"), path("/ds/file"));
    let dataset = alice.dataset(&cluster, "/ds").await;
    let lookup = Lookup { scope: Scope::Named(file.tree), paths: vec![file.inner.clone()] };
    let Some(Node::File(stored)) = alice.call(&cluster, lookup).await.unwrap().remove(0) else {
        panic!("the file is missing")
    };
    let piece = stored.pieces()[0];
    for (len, count, why) in
        [(0, 100_000, "empty"), (1, 100_000, "twice"), (u32::MAX, 1, "larger"), (0, 0, "add up")]
    {
        let content = Content::PiledV1 { pieces: vec![Piece { len, ..piece }; count], group: 0..1 };
        let attributes = Attributes { mtime: Timestamp(0), mode: 0 };
        let size = u64::from(len) * count as u64;
        let record = FileRecord { size, content, attributes, ..stored.clone() };
        let files =
            vec![NewFile { path: file.inner.clone(), record, condition: Condition::Overwrite }];
        let change = Change::Commit(Commit { dataset, block: None, dirs: vec![], files });
        let refusal =
            alice.call(&cluster, Submit { cause: None, id: RequestId::random(), change }).await;
        assert!(refusal.as_ref().unwrap_err().to_string().contains(why), "{refusal:?}");
    }
    assert_eq!(cluster.client().await.read("/ds/file").await.unwrap(), "x");
}

/// A parity block says which blocks it is of, and its dataset's readers may have those rebuilt.
#[tokio::test(flavor = "multi_thread")]
async fn a_user_can_neither_write_a_parity_block_nor_read_through_anothers() {
    let cluster = Cluster::start(3).await;
    let (alice, admin) = (add(&cluster, "alice").await, cluster.client().await);
    for path in ["/own/file", "/secret/file"] {
        if path == "/own/file" { &alice } else { &admin }.write(path, "x").await.unwrap();
        let dataset = path.trim_end_matches("/file");
        admin.encode(dataset, 2, 1).await.unwrap();
        admin.wait_for_encoding(dataset, Default::default()).await.unwrap();
    }
    let (alice, admin) = (Holder::of(&cluster, "alice/tls"), Holder::of(&cluster, "admin"));
    let find = async |file: &str| {
        let lookup = Lookup { scope: Scope::Named(path(file).tree), paths: vec![path(file).inner] };
        let Some(Node::File(file)) = admin.call(&cluster, lookup).await.unwrap().remove(0) else {
            panic!()
        };
        let pile = file.pieces()[0].pile;
        (pile, admin.call(&cluster, Locate { piles: vec![pile] }).await.unwrap().remove(0))
    };
    let (own, secret) = (find("/own/file").await, find("/secret/file").await);
    let grant = alice.read_grant(&cluster, "/own").await;
    for ((pile, wanted), through, is_served) in
        [(&own, &own, true), (&secret, &own, false), (&secret, &secret, false)]
    {
        let (parity, holder) = through.1.stripe.as_ref().unwrap().parity_holders().next().unwrap();
        let (block, present) = (wanted.block, Request::Present(grant.clone().into()));
        alice
            .dialer
            .call::<_, ()>(Role::Datanode, &holder.address, &present)
            .await
            .unwrap()
            .unwrap();
        let entries = vec![EntryRead { block, pile: *pile, entry: 0, len: 1, range: None }];
        let rebuilds = vec![Rebuild { block, parity, sources: vec![(0, wanted.replicas[0].node)] }];
        let read = Request::Read(Read { entries, rebuilds, ..Read::default() });
        let mut stream = alice.dialer.open(Role::Datanode, &holder.address).await.unwrap();
        stream.send_last(&read).await.unwrap();
        let reply: Result<ReadReply, Refusal> = stream.receive().await.unwrap();
        assert_eq!(
            reply.as_ref().is_ok_and(|reply| reply.failures.is_empty()),
            is_served,
            "{reply:?}"
        );
    }

    let dataset = alice.dataset(&cluster, "/own").await;
    let change = Change::Allocate { dataset, lease: LeaseId(1), starts_lease: true, avoid: vec![] };
    let allocate = Submit { cause: None, id: RequestId::random(), change };
    let Ok(Outcome::Allocated(new)) = alice.call(&cluster, allocate).await else { panic!() };
    let present = Request::Present(new.grant.unwrap());
    alice
        .dialer
        .call::<_, ()>(Role::Datanode, &new.pipeline[0].address, &present)
        .await
        .unwrap()
        .unwrap();
    let shards = [secret.1.block, new.block].map(|block| Shard::of_parity(block, &[0; 512])).into();
    let code = "2+1".parse().unwrap();
    let forged = Stripe { dataset, dataset_name: path("/own").tree.dataset, code, shards };
    let mut upload = Upload::start(&alice.dialer, new.block, &new.pipeline).await;
    upload.send(forged.header(alice.credentials.identity().cluster, 1)).await;
    upload.send(forged.tail().into()).await;
    upload.end().await;
    let written = upload.written().await;
    assert!(written.stored.is_empty() && written.failed[0].1.contains("its header"), "{written:?}");
}
