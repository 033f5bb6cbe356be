//! Every request, as every role, on the wire.
//!
//! A request counts as allowed if it gets any answer but a refusal of its caller. Most are made so
//! that they then fail for another reason, and leave the cluster as it was.

use std::{collections::BTreeSet, fmt::Debug, time::Duration};

use bytes::Bytes;
use phdfs_client::Right;
use phdfs_common::{
    codec,
    format::{BlockHeader, BlockTail},
    ids::{BlockId, DatasetId, LeaseId, NodeId, PileId, RequestId},
    path::{Label, StorePath},
    stored::{Node, *},
    transport::{Credentials, Dialer, Role, TlsFiles, Upload},
    wire::{
        Peer, Refusal, about,
        access::*,
        change::*,
        datanode::{self, EntryRead},
        heartbeat::Heartbeat,
        history::*,
        job::NextJob,
        manifest,
        namenode::*,
        revocation::*,
        slots::*,
        stripes,
    },
};
use phdfs_tests::Cluster;
use serde::Serialize;

use super::add;

/// One certificate's way to the nodes.
pub struct Holder {
    pub credentials: Credentials,
    pub dialer: Dialer,
}

fn label(name: &str) -> Label {
    name.to_owned().try_into().unwrap()
}

pub fn path(text: &str) -> StorePath {
    text.parse().unwrap()
}

fn address(cluster: &Cluster, role: Role) -> String {
    match role {
        Role::Namenode => cluster.namenodes[0].config.listen.to_string(),
        _ => cluster.datanodes[0].config.listen.to_string(),
    }
}

impl Holder {
    pub fn of(cluster: &Cluster, dir: &str) -> Self {
        let credentials = Credentials::load(&TlsFiles::in_dir(&cluster.dir().join(dir))).unwrap();
        Self { dialer: Dialer::new(credentials.clone()), credentials }
    }

    pub async fn call<C: Call>(&self, cluster: &Cluster, call: C) -> Result<C::Reply, Refusal> {
        let (address, request) = (address(cluster, Role::Namenode), call.into());
        self.dialer.call::<Request, _>(Role::Namenode, &address, &request).await.unwrap()
    }

    pub async fn dataset(&self, cluster: &Cluster, name: &str) -> DatasetId {
        let describe = Describe { dataset: path(name).tree.dataset };
        self.call(cluster, describe).await.unwrap().record.current.dataset
    }

    pub async fn read_grant(&self, cluster: &Cluster, name: &str) -> Grant {
        self.call(cluster, GrantRead(self.dataset(cluster, name).await)).await.unwrap().grant
    }

    pub async fn present(&self, cluster: &Cluster, grant: Grant) -> Result<(), Refusal> {
        let request = datanode::Request::Present(grant.into());
        self.dialer.call(Role::Datanode, &address(cluster, Role::Datanode), &request).await.unwrap()
    }

    async fn is_allowed(&self, cluster: &Cluster, role: Role, frames: &[impl Serialize]) -> bool {
        let mut stream = self.dialer.open(role, &address(cluster, role)).await.unwrap();
        let (last, first) = frames.split_last().unwrap();
        for frame in first {
            stream.send(frame).await.unwrap();
        }
        stream.send_last(last).await.unwrap();
        // Only a refusal reads as one. Any other reply has bytes to spare, or never comes.
        !matches!(
            stream.receive::<Result<(), Refusal>>().await,
            Ok(Err(Refusal::Forbidden { .. }
                | Refusal::Denied { .. }
                | Refusal::Revoked(_)
                | Refusal::BadToken
                | Refusal::NeedsGrant(_)
                | Refusal::BadGrant(_)))
        )
    }
}

/// Namenode, datanode, admin; the owner, a writer and a reader of `/ds`; a user with no right to
/// it; and a writer who is revoked.
const HOLDERS: [(char, &str); 8] = [
    ('N', "namenode-1"),
    ('D', "datanode-1"),
    ('A', "admin"),
    ('o', "owner/tls"),
    ('w', "writer/tls"),
    ('r', "reader/tls"),
    ('s', "stranger/tls"),
    ('x', "revoked/tls"),
];

/// A cluster with those holders, the id of `/ds`, and a read of its one file.
async fn prepare() -> (Cluster, DatasetId, EntryRead) {
    let cluster = Cluster::start(2).await;
    let owner = add(&cluster, "owner").await;
    owner.write("/ds/file", "secret").await.unwrap();
    owner.create_snapshot("/ds", "kept").await.unwrap();
    add(&cluster, "stranger").await.write("/own/file", "x").await.unwrap();
    for (name, right) in
        [("writer", Right::Write), ("reader", Right::Read), ("revoked", Right::Write)]
    {
        add(&cluster, name).await;
        owner.set_right("/ds", name, Some(right)).await.unwrap();
    }
    cluster.client().await.revoke_user("revoked").await.unwrap();

    let (admin, file) = (Holder::of(&cluster, "admin"), path("/ds/file"));
    let lookup = Lookup { scope: Scope::Named(file.tree), paths: vec![file.inner] };
    let Some(Node::File(file)) = admin.call(&cluster, lookup).await.unwrap().remove(0) else {
        panic!()
    };
    let pile = file.pieces()[0].pile;
    let block = admin.call(&cluster, Locate { piles: vec![pile] }).await.unwrap()[0].block;
    let dataset = admin.dataset(&cluster, "/ds").await;
    (cluster, dataset, EntryRead { block, pile, entry: 0, len: 6, range: None })
}

/// Fails unless `samples` has every variant of its enum, so that a new request needs a new row.
#[track_caller]
fn assert_has_every_variant<T: Serialize + serde::de::DeserializeOwned + Debug>(samples: &[T]) {
    let tags: BTreeSet<_> = samples.iter().map(|sample| codec::encode(sample)[1]).collect();
    assert!(tags.iter().copied().eq(0..tags.len() as u8), "{tags:?}");
    let next = codec::decode::<T>(&[codec::encode(&samples[0])[0], tags.len() as u8]);
    assert!(next.unwrap_err().to_string().contains("variant"), "there is one more variant");
}

fn changes(dataset: DatasetId) -> Vec<(&'static str, Change)> {
    let (ds, none, lease) = (|| label("ds"), || path("/ds/none"), LeaseId(7));
    let (key, token) = (Fingerprint::of(b""), Fingerprint::of(b""));
    let access = |change| Change::SetAccess { dataset: ds(), change };
    let commit = |block| Change::Commit(Commit { dataset, block, dirs: vec![], files: vec![] });
    let stored = |lease| StoredBlock {
        id: BlockId(1),
        lease,
        ends_lease: false,
        piles: vec![],
        replicas: vec![],
    };
    let allocate = |lease| Change::Allocate { dataset, lease, starts_lease: false, avoid: vec![] };
    let code = Code { data: 0, parity: 0 };
    let stripe = || Stripe { dataset, dataset_name: ds(), code, shards: vec![] };
    let adoption =
        Adoption { dataset, block: BlockId(1), piles: vec![], replicas: 1, files: vec![] };
    vec![
        ("Aow", Change::EnsureDataset { name: ds(), replication: None }),
        ("Aowrs", Change::EnsureDataset { name: label("new"), replication: Some(0) }),
        ("Aow", Change::Mkdir { path: path("/ds/file"), parents: false }),
        ("Aow", Change::Rename { from: none(), to: path("/ds/other") }),
        ("Ao", Change::Rename { from: path("/ds"), to: path("/own") }),
        ("Aow", Change::Delete { path: none(), recursive: true }),
        ("Ao", Change::Delete { path: path("/ds"), recursive: false }),
        ("Aow", Change::RemoveDir { path: none() }),
        ("Ao", Change::RemoveDir { path: path("/ds") }),
        ("Ao", Change::SetReplication { dataset: ds(), replication: 0 }),
        ("Aow", Change::SetCompression { dataset, is_on: false }),
        ("Aow", Change::SetSchema { dataset, schema: Default::default() }),
        ("Aow", Change::CreateSnapshot { dataset: ds(), name: label("kept") }),
        ("Ao", Change::DeleteSnapshot { dataset: ds(), name: label("none") }),
        ("DAowr", Change::Pin { tree: path("/ds@kept").tree, version: None, resumable: false }),
        ("DAowr", Change::RenewPin { dataset, version: 999, resumable: false }),
        ("Ao", Change::DropIdlePins { dataset: ds() }),
        ("DAow", allocate(lease)),
        ("DA", allocate(LeaseId(0))),
        ("DAow", commit(None)),
        ("DA", commit(Some(stored(LeaseId(0))))),
        ("DAowrs", Change::RenewLease(lease)),
        ("DAowrs", Change::EndLease(lease)),
        ("DA", Change::EndLease(LeaseId(0))),
        ("A", Change::RecoverDataset { id: dataset, name: ds() }),
        ("A", Change::Adopt(adoption)),
        ("A", Change::Reconcile),
        ("A", Change::SetLeaving { node: NodeId(1), is_leaving: false }),
        ("A", Change::User(UserChange::Add { name: "?".into(), key, token, may_create: None })),
        ("A", Change::User(UserChange::Revoke { name: "none".into() })),
        (
            "Ao",
            access(AccessChange::Right {
                user: "none".into(),
                right: Some(phdfs_common::stored::Right::Read),
            }),
        ),
        ("A", access(AccessChange::Owner(Some("none".into())))),
        ("A", access(AccessChange::QuotaBytes(None))),
        ("A", access(AccessChange::QuotaFiles(None))),
        ("A", Change::Revoke(vec![])),
        ("Aowr", Change::History(HistoryChange::Open { path: path("/ds"), resumable: false })),
        ("Aow", Change::History(HistoryChange::Unstage { dataset: ds(), paths: vec![] })),
        (
            "Aow",
            Change::History(HistoryChange::StageRemovals {
                dataset: ds(),
                number: 0,
                paths: vec![],
            }),
        ),
        (
            "Aow",
            Change::History(HistoryChange::Publish { dataset: ds(), removals: 0, schema: None }),
        ),
        ("Aow", Change::History(HistoryChange::Proceed { dataset, version: 0 })),
        ("Aow", Change::History(HistoryChange::End { dataset: ds(), is_to_resume: true })),
        ("Aow", Change::History(HistoryChange::Accept(ds()))),
        ("Aowrs", Change::History(HistoryChange::Undelete(ds()))),
        ("Ao", Change::History(HistoryChange::Purge { path: none(), recursive: true })),
        ("Ao", Change::History(HistoryChange::PurgeUndo(ds()))),
        ("Ao", Change::History(HistoryChange::SetUndo { dataset: ds(), undo: None })),
        ("Aow", Change::Object(ObjectChange::StartUpload { dataset: ds(), headers: vec![] })),
        ("Aow", Change::Object(ObjectChange::Delete { dataset: ds(), keys: vec![] })),
        ("Ao", Change::Stripe(StripeChange::SetCode { dataset: ds(), code })),
        ("D", Change::Stripe(StripeChange::Allocate { dataset, code, lease })),
        ("D", Change::Stripe(StripeChange::Commit { lease, stripe: stripe(), holders: vec![] })),
        ("A", Change::Stripe(StripeChange::Adopt(stripe()))),
        ("A", Change::Stripe(StripeChange::Discard(stripe()))),
        ("A", Change::Slots(SlotChange::Stop(label("none")))),
        ("D", Change::Listing(Listing { dataset, lister: 1, number: 1, step: ListingStep::Begin })),
    ]
}

fn queries(dataset: DatasetId, pile: PileId) -> Vec<(&'static str, Request)> {
    let tree = || path("/ds").tree;
    let lookup = |scope| Lookup { scope, paths: vec![path("/ds/file").inner] }.into();
    let walk = |scope| {
        Walk {
            until: None,
            scope,
            dir: Default::default(),
            recursive: true,
            after: "".into(),
            max_rows: 1,
            wants_lease: true,
        }
        .into()
    };
    let heartbeat = Heartbeat {
        peer: Peer { node: NodeId(1), address: String::new() },
        rack: String::new(),
        capacity_bytes: 0,
        free_bytes: 0,
        load: Default::default(),
        session: 1,
        sequence: 9,
        events: vec![],
        is_complete: true,
    };
    vec![
        ("DAowr", lookup(Scope::Named(tree()))),
        ("DAowr", lookup(Scope::Named(path("/ds@kept").tree))),
        ("DAowr", lookup(Scope::Pinned { dataset, version: 1 })),
        ("DAowr", lookup(Scope::Stamped { dataset, version: 1, stamp: 0 })),
        ("D", lookup(Scope::Draft(dataset))),
        ("DAowr", walk(Scope::Named(tree()))),
        ("DAowr", walk(Scope::Pinned { dataset, version: 1 })),
        ("D", walk(Scope::Draft(dataset))),
        ("DAowr", Members { tree: tree(), pile, entries: 0..1, wants_lease: true }.into()),
        ("DAowr", Describe { dataset: label("ds") }.into()),
        ("DAowr", manifest::FindKeepers(dataset).into()),
        ("DAowr", manifest::ChangedRanges { dataset, base: (1, 0), version: 1 }.into()),
        ("DAowrs", Locate { piles: vec![pile] }.into()),
        ("DAowrs", Inspect { piles: vec![pile] }.into()),
        ("Aowrs", ListDatasets { after: None }.into()),
        ("Aowrs", Status.into()),
        ("Aowrs", about::About.into()),
        ("Aow", walk(Scope::Stage { dataset, operation: 0 })),
        ("Aowr", Log { dataset: label("ds"), before: None }.into()),
        ("Aowr", Changes { dataset, from: (1, 0), until: 1, are_deletions: false }.into()),
        ("Aowrs", ListDeleted.into()),
        ("Aowrs", WhoAmI.into()),
        ("Aowrs", ListSlots.into()),
        ("Aowr", Check { dataset: Some(label("ds")) }.into()),
        ("owr", GrantRead(dataset).into()),
        ("A", Check { dataset: None }.into()),
        ("A", Backup { keep_ms: 0 }.into()),
        ("A", Strays { after: None }.into()),
        ("A", ListBlocks { dataset: Some(label("ds")), after: None }.into()),
        ("A", FindHolders(vec![]).into()),
        ("Aowrs", stripes::MeasureRedundancy(None).into()),
        ("Aowr", stripes::MeasureRedundancy(Some(label("ds"))).into()),
        ("A", Regroup::Remove { id: 9 }.into()),
        ("A", Rebalance { tolerance_percent: 255 }.into()),
        ("A", ListUsers { after: None }.into()),
        ("A", ListRevocations.into()),
        ("A", FindAccessKeys::OfUser("owner".into()).into()),
        ("Aowr", ListUploads { dataset: label("ds"), id: None }.into()),
        ("D", SyncRevocations { digest: Fingerprint::of(b""), list: None }.into()),
        ("D", heartbeat.into()),
        ("D", NextJob { running: vec![] }.into()),
        ("D", KeepSlots { node: NodeId(1), reports: vec![] }.into()),
        ("D", SlotPiles { dataset, after: None }.into()),
        ("D", Origins { dataset, entries: vec![] }.into()),
        ("N", Consensus(Bytes::new()).into()),
    ]
}

#[tokio::test(flavor = "multi_thread")]
async fn a_namenode_answers_each_request_for_just_these_callers() {
    let (cluster, dataset, read) = prepare().await;
    let (allowed, changes): (Vec<_>, Vec<_>) = changes(dataset).into_iter().unzip();
    assert_has_every_variant(&changes);
    let submits = changes
        .into_iter()
        .map(|change| Submit { cause: None, id: RequestId::random(), change }.into());
    let rows: Vec<_> =
        allowed.into_iter().zip(submits).chain(queries(dataset, read.pile)).collect();
    let token = |dir: &str| {
        let token = std::fs::read_to_string(cluster.dir().join(dir).with_file_name("token"));
        Request::from(AsUser(Proof::Token(Token(token.unwrap().trim().into()))))
    };
    let requests = rows.iter().map(|row| row.1.clone()).chain([token("owner/tls")]);
    assert_has_every_variant(&requests.collect::<Vec<_>>());

    let admin = Holder::of(&cluster, "admin");
    for (letter, dir) in HOLDERS {
        let holder = Holder::of(&cluster, dir);
        for (allowed, request) in &rows {
            let (expected, alone) = (allowed.contains(letter), std::slice::from_ref(request));
            let is_allowed = holder.is_allowed(&cluster, Role::Namenode, alone).await;
            assert_eq!(is_allowed, expected, "{dir}: {request:?}");
            if letter.is_lowercase() {
                let frames = [token(dir), request.clone()];
                let is_allowed = admin.is_allowed(&cluster, Role::Namenode, &frames).await;
                assert_eq!(is_allowed, expected, "the token of {dir}: {request:?}");
            }
        }
        let frames = [token("owner/tls"), WhoAmI.into()];
        assert_eq!(holder.is_allowed(&cluster, Role::Namenode, &frames).await, letter == 'A');
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_datanode_answers_each_request_for_just_these_callers() {
    use datanode::Request::*;
    let (cluster, dataset, read) = prepare().await;
    let (block, pile, slot) = (read.block, read.pile, SlotOf { dataset, is_outside: false });
    let owners_grant = Holder::of(&cluster, "owner/tls").read_grant(&cluster, "/ds").await;
    let id = manifest::ManifestId { dataset, version: 1, stamp: 0, tops: vec![Default::default()] };
    let of_manifest = |part| ReadManifest(manifest::ReadManifest { id: id.clone(), part }.into());
    let (allowed, requests): (Vec<_>, Vec<_>) = [
        (
            "DAowr",
            Read(datanode::Read { slot: None, entries: vec![read.clone()], ..Default::default() }),
        ),
        (
            "DAowr",
            Read(datanode::Read { slot: Some(slot), entries: vec![read], ..Default::default() }),
        ),
        ("DAowr", Suspect(block)),
        ("DAowrs", About),
        ("DAowrs", Filler(Duration::ZERO)),
        ("DAowr", of_manifest(manifest::ManifestPart::Root)),
        ("D", of_manifest(manifest::ManifestPart::Copy)),
        ("DAowr", SuspectCopy { dataset, pile }),
        ("DA", Write { block: BlockId(1), downstream: vec![] }),
        ("DA", Inspect(block)),
        ("DA", ReadRaw(vec![datanode::RawRead { block, spans: vec![0..1, 2..3] }])),
        ("D", CopyPile { block, pile }),
        ("o", Present(owners_grant.into())),
    ]
    .into_iter()
    .unzip();
    assert_has_every_variant(&requests);

    for (letter, dir) in HOLDERS {
        let holder = Holder::of(&cluster, dir);
        // Each brings every grant that it can get.
        for name in ["/ds", "/own"] {
            let dataset = Holder::of(&cluster, "admin").dataset(&cluster, name).await;
            if let Ok(granted) = holder.call(&cluster, GrantRead(dataset)).await {
                holder.present(&cluster, granted.grant).await.unwrap();
            }
        }
        for (allowed, request) in allowed.iter().zip(&requests) {
            let is_allowed = holder.is_allowed(&cluster, Role::Datanode, &[request]).await;
            assert_eq!(is_allowed, allowed.contains(letter), "{dir}: {request:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grant_cannot_be_made_altered_or_stretched() {
    let (cluster, dataset, _) = prepare().await;
    let stranger = Holder::of(&cluster, "stranger/tls");
    let (key, hour) = (stranger.credentials.identity().key, Duration::from_secs(3600));
    let signed_by = |dir, lasts| {
        Holder::of(&cluster, dir).credentials.grant(key, Permit::Read(dataset), lasts).unwrap()
    };
    let mut altered = stranger.read_grant(&cluster, "/own").await;
    altered.terms.permit = Permit::Read(dataset);
    for (grant, why) in [
        (signed_by("stranger/tls", hour), "no namenode"),
        (signed_by("datanode-1", hour), "no namenode"),
        (altered, "no namenode"),
        (signed_by("namenode-1", Duration::ZERO), "expired"),
    ] {
        let refusal = stranger.present(&cluster, grant).await.unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grant_to_write_is_for_one_block_of_one_dataset_on_the_chosen_datanodes() {
    let (cluster, foreign, _) = prepare().await;
    let stranger = Holder::of(&cluster, "stranger/tls");
    let own = stranger.dataset(&cluster, "/own").await;
    for corruption in ["block", "pipeline", "dataset", "none"] {
        let change =
            Change::Allocate { dataset: own, lease: LeaseId(1), starts_lease: true, avoid: vec![] };
        let outcome =
            stranger.call(&cluster, Submit { cause: None, id: RequestId::random(), change }).await;
        let Ok(Outcome::Allocated(Allocated { block, mut pipeline, grant, .. })) = outcome else {
            panic!("{outcome:?}")
        };
        let present = datanode::Request::Present(grant.unwrap());
        let presented =
            stranger.dialer.call::<_, ()>(Role::Datanode, &pipeline[0].address, &present);
        presented.await.unwrap().unwrap();

        let cluster = stranger.credentials.identity().cluster;
        let mut header = BlockHeader {
            format: BlockHeader::FORMAT,
            cluster,
            dataset: own,
            dataset_name: label("own"),
            block,
        };
        match corruption {
            "block" => header.block = BlockId(1),
            "pipeline" => pipeline[1].node = NodeId(1),
            "dataset" => header.dataset = foreign,
            _ => {}
        }
        let mut upload = Upload::start(&stranger.dialer, header.block, &pipeline).await;
        upload.send(header.encode()).await;
        upload.send(BlockTail::default().finish()).await;
        upload.end().await;
        let written = upload.written().await;
        assert_eq!(
            written.stored.len(),
            if corruption == "none" { 2 } else { 0 },
            "{corruption}: {written:?}"
        );
    }
}
