//! What a writer who speaks the protocol directly cannot get from the namenode.

use phdfs_common::{
    clock::Timestamp,
    ids::{LeaseId, NodeId, PileId, RequestId},
    stored::{
        Attributes, Change, Commit, Condition, Content, FileRecord, NewFile, NewPile, Node, Piece,
        StoredBlock,
    },
    wire::{
        Refusal,
        change::Outcome,
        namenode::{Lookup, Scope, Submit},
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
