//! Revoking certificates, and keeping them revoked.

use std::{fs, time::Duration};

use phdfs_client::{Client, Config, ErrorKind, Progress};
use phdfs_common::{
    clock::Timestamp,
    ids::BlockId,
    stored::Revocation,
    transport::{CertificateAuthority, Credentials, Role, TlsFiles},
    wire::{Refusal, access::Permit, datanode, namenode::Status, revocation::SyncRevocations},
};
use phdfs_tests::{Cluster, quick_timing, wait_until};

use super::{add, assert_fails, audit_log, connect, new_user, table::Holder};

const DENIED: ErrorKind = ErrorKind::PermissionDenied;

fn issue(cluster: &Cluster, role: Role, name: &str, dir: &str) -> TlsFiles {
    let files = TlsFiles::in_dir(&cluster.dir().join(dir));
    let authority = CertificateAuthority::open(&cluster.dir().join("authority")).unwrap();
    authority.issue(role, name, &files).unwrap();
    files
}

/// A client with the certificate in `dir`.
async fn client_in(cluster: &Cluster, dir: &str) -> Client {
    let config = fs::read_to_string(cluster.dir().join("client.toml")).unwrap();
    let path = cluster.dir().join(format!("{dir}.toml"));
    fs::write(&path, config.replace("admin/", &format!("{dir}/"))).unwrap();
    Client::connect(Config::load(path).unwrap()).await.unwrap()
}

async fn is_revoked_at_datanode(cluster: &Cluster, holder: &Holder) -> bool {
    let (address, request) =
        (cluster.datanodes[0].config.listen.to_string(), datanode::Request::Inspect(BlockId(1)));
    let mut answer = None;
    // The connection that was open at the revocation is closed first.
    wait_until("the datanode answers", async || {
        answer = holder.dialer.call::<_, ()>(Role::Datanode, &address, &request).await.ok();
        answer.is_some()
    })
    .await;
    matches!(answer, Some(Err(Refusal::Revoked(_))))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revoked_admin_is_refused_on_open_connections_after_renewal_and_after_restarts() {
    let mut cluster = Cluster::start(1).await;
    let leaked = issue(&cluster, Role::Admin, "admin", "leaked").certificate;
    let (admin, thief) = (cluster.client().await, client_in(&cluster, "leaked").await);
    thief.write("/ds/file", "secret").await.unwrap();
    let (dataset, holder) = (thief.open("/ds").await.unwrap(), Holder::of(&cluster, "leaked"));
    assert!(!is_revoked_at_datanode(&cluster, &holder).await);

    assert_fails(thief.revoke_certificate(&leaked).await, DENIED, "their own certificate");
    let leaders = &cluster.namenodes[0].config.tls.certificate;
    assert_fails(admin.revoke_certificate(leaders).await, DENIED, "leading namenode");
    let key = admin.revoke_certificate(&leaked).await.unwrap().key;
    assert!(is_revoked_at_datanode(&cluster, &holder).await);
    assert_fails(thief.stat("/ds").await, DENIED, "revoked");
    assert_fails(dataset.read("file").await, DENIED, "revoked");
    assert_eq!(admin.read("/ds/file").await.unwrap(), "secret");
    wait_until("the audit log has both", async || {
        let log = format!("{:?}", audit_log(&cluster));
        log.contains(&key) && log.contains("certificate of admin is revoked")
    })
    .await;

    let authority = CertificateAuthority::open(&cluster.dir().join("authority")).unwrap();
    authority.renew(&leaked, 30).unwrap();
    cluster.stop_all().await;
    cluster.start_datanode(0).await;
    assert!(is_revoked_at_datanode(&cluster, &Holder::of(&cluster, "leaked")).await);
    cluster.stop_datanode(0).await;
    cluster.start_namenode(0).await;
    assert_eq!(admin.revoked_certificates().await.unwrap()[0].key, key);
    assert_fails(client_in(&cluster, "leaked").await.stat("/ds").await, DENIED, "revoked");
}

#[tokio::test(flavor = "multi_thread")]
async fn revoked_nodes_are_cut_off_and_come_back_with_new_certificates() {
    let mut cluster = Cluster::start_with(3, 2, quick_timing()).await;
    let admin = cluster.client().await;
    add(&cluster, "alice").await.write("/ds/file", "x").await.unwrap();
    let leader = admin.status().await.unwrap().leader;
    let follower = (0..3).find(|&n| cluster.namenodes[n].config.listen.to_string() != leader);
    let follower = follower.unwrap();
    let name = format!("namenode-{}", follower + 1);
    let (alice, stolen) = (Holder::of(&cluster, "alice/tls"), Holder::of(&cluster, &name));
    let permit = Permit::Read(phdfs_common::ids::DatasetId(1));
    let key = alice.credentials.identity().key;
    let grant = stolen.credentials.grant(key, permit, Duration::from_secs(3600)).unwrap();
    alice.present(&cluster, grant.clone()).await.unwrap();

    for tls in [&cluster.namenodes[follower].config.tls, &cluster.datanodes[1].config.tls] {
        admin.revoke_certificate(&tls.certificate).await.unwrap();
    }
    let refusal = alice.present(&cluster, grant).await.unwrap_err().to_string();
    assert!(refusal.contains("revoked"), "{refusal}");
    assert!(is_revoked_at_datanode(&cluster, &Holder::of(&cluster, "datanode-2")).await);
    wait_until("it is dead", async || !admin.status().await.unwrap().datanodes[1].is_live).await;

    // No node sends anything to a revoked one either.
    let caller = Holder::of(&cluster, "datanode-1");
    let address = cluster.namenodes[follower].config.listen.to_string();
    caller.dialer.reach(Role::Namenode, &address).await.unwrap();
    let key = stolen.credentials.identity().key;
    caller.credentials.revocations().extend([Revocation {
        key,
        name: name.clone(),
        time: Timestamp(0),
    }]);
    let error = caller.dialer.reach(Role::Namenode, &address).await.unwrap_err().to_string();
    assert!(error.contains("is revoked"), "{error}");

    cluster.stop_namenode(follower).await;
    cluster.stop_datanode(1).await;
    cluster.namenodes[follower].config.tls = issue(&cluster, Role::Namenode, &name, "new-1");
    cluster.datanodes[1].config.tls = issue(&cluster, Role::Datanode, "datanode-2", "new-2");
    cluster.start_all().await;
    // From here on every change needs the namenode that came back.
    cluster.stop_namenode((follower + 1) % 3).await;
    admin.write("/ds/later", "y").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_a_restore_nor_a_wipe_revives_what_was_revoked_since() {
    let mut cluster = Cluster::start(1).await;
    let (admin, backup) = (cluster.client().await, cluster.dir().join("backup"));
    let leaked = issue(&cluster, Role::Admin, "admin", "leaked").certificate;
    let (alice, bob) = (add(&cluster, "alice").await, add(&cluster, "bob").await);
    let token = fs::read_to_string(cluster.dir().join("alice/token")).unwrap();
    admin.backup(&backup, Duration::from_secs(3600)).await.unwrap();
    admin.revoke_user("alice").await.unwrap();
    connect(&cluster, new_user(&cluster, "alice", "alice-2")).await;
    admin.revoke_certificate(&leaked).await.unwrap();

    let config = cluster.namenodes[0].config.clone();
    cluster.stop_all().await;
    fs::remove_dir_all(&config.data_dir).unwrap();
    phdfs_namenode::restore(&config, &backup).unwrap();
    cluster.start_namenode(0).await;
    assert_fails(alice.status().await, ErrorKind::InvalidInput, "were restored");
    assert_fails(admin.as_user(&token).await, ErrorKind::InvalidInput, "were restored");

    cluster.start_all().await;
    wait_until("users are let in", async || bob.status().await.is_ok()).await;
    let thief = client_in(&cluster, "leaked").await;
    assert_fails(alice.status().await, DENIED, "revoked");
    assert_fails(admin.as_user(&token).await, DENIED, "token is not valid");
    assert_fails(thief.status().await, DENIED, "revoked");
    assert_eq!(admin.recover(Progress::default()).await.unwrap().unfinished, None);
    wait_until("the log has it", async || admin.users().await.unwrap()[0].revoked.is_some()).await;
    connect(&cluster, new_user(&cluster, "alice", "alice-3")).await.status().await.unwrap();

    cluster.stop_namenode(0).await;
    cluster.stop_datanode(0).await;
    fs::remove_dir_all(&config.data_dir).unwrap();
    cluster.start_namenode(0).await;
    let (made, ()) = tokio::join!(thief.create_dir("/stolen"), cluster.start_all());
    assert_fails(made, DENIED, "revoked");
    wait_until("both are back", async || admin.revoked_certificates().await.unwrap().len() == 2)
        .await;
    assert_fails(thief.status().await, DENIED, "revoked");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_datanode_cannot_revoke_anyone() {
    let cluster = Cluster::start(1).await;
    let (admin, datanode) = (Holder::of(&cluster, "admin"), Holder::of(&cluster, "datanode-1"));
    let key = admin.credentials.identity().key;
    let revocation = Revocation { key, name: "admin".into(), time: Timestamp(0) };
    let namenode = Credentials::load(&cluster.namenodes[0].config.tls).unwrap();
    let mut altered = namenode.revocation_list().unwrap();
    altered.revocations.push(revocation.clone());
    datanode.credentials.revocations().extend([revocation]);
    for list in [altered, datanode.credentials.revocation_list().unwrap()] {
        let answer = datanode.call(&cluster, SyncRevocations { digest: key, list: Some(list) });
        assert!(answer.await.unwrap_err().to_string().contains("no namenode"));
    }
    admin.call(&cluster, Status).await.unwrap();
}
