//! Users, their rights and quotas, and certificates.

mod revocation;
mod table;
mod writes;

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use phdfs_client::{Client, Config, Epoch, ErrorKind, NewUser, Result, Right, WriteOptions};
use phdfs_common::transport::{CertificateAuthority, Credentials, Role, TlsFiles};
use phdfs_namenode::Timing;
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};

use crate::epochs::{read_epoch, store};

fn new_user(cluster: &Cluster, name: &str, dir: &str) -> NewUser {
    NewUser::new(name, cluster.dir().join("authority"), cluster.dir().join(dir))
}

async fn connect(cluster: &Cluster, user: NewUser) -> Client {
    let config = Config::load(cluster.client().await.add_user(user).await.unwrap()).unwrap();
    Client::connect(config.manifest_dir(cluster.dir().join("manifests")).guess_cache_size(0))
        .await
        .unwrap()
}

pub async fn add(cluster: &Cluster, name: &str) -> Client {
    connect(cluster, new_user(cluster, name, name)).await
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, message: &str) {
    let error = outcome.err().expect("it should have failed");
    assert!(error.kind() == kind && error.to_string().contains(message), "{error:?}");
}

fn audit_log(cluster: &Cluster) -> Vec<serde_json::Value> {
    let log = fs::read_to_string(cluster.namenodes[0].config.data_dir.join("audit.log")).unwrap();
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dataset_is_its_makers_until_shared_and_the_audit_log_tells() {
    let cluster = Cluster::start(3).await;
    let (alice, bob) = (add(&cluster, "alice").await, add(&cluster, "bob").await);
    store(&alice, 200).await;
    let denied = ErrorKind::PermissionDenied;
    assert_fails(bob.open("/ds").await, denied, "the user bob may not read /ds");
    assert!(bob.list("/").await.unwrap().collect().await.unwrap().is_empty());
    assert_fails(
        alice.set_right("/ds", "bobby", Some(Right::Read)).await,
        ErrorKind::NotFound,
        "bobby",
    );

    alice.set_right("/ds", "bob", Some(Right::Read)).await.unwrap();
    assert_eq!(read_epoch(&bob.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 200);
    assert_fails(bob.write("/ds/new", "x").await, denied, "may not write to /ds");
    alice.set_right("/ds", "*", Some(Right::Write)).await.unwrap();
    bob.write("/ds/new", "x").await.unwrap();
    assert_eq!(alice.read("/ds/new").await.unwrap(), "x");
    assert_fails(bob.remove_all("/ds").await, denied, "it takes its owner");

    let guest = connect(&cluster, new_user(&cluster, "guest", "guest").may_create(false)).await;
    assert_fails(guest.write("/own/file", "x").await, denied, "may not create /own");
    cluster.client().await.revoke_user("guest").await.unwrap();
    let guest = connect(&cluster, new_user(&cluster, "guest", "guest-2")).await;
    assert_fails(guest.write("/own/file", "x").await, denied, "may not create /own");
    assert_fails(alice.create_dir("/lost+found").await, denied, "may not create");

    let log = audit_log(&cluster);
    let has = |name, key, text| log.iter().any(|line| line["name"] == name && line[key] == text);
    assert!(has("admin", "action", "add user bob") && has("alice", "action", "let bob read /ds"));
    assert!(has("bob", "reason", "the user bob may not write to /ds"), "{log:?}");
    for secret in ["alice/token", "alice/tls/key.pem"].map(|file| cluster.dir().join(file)) {
        assert_eq!(secret.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grant_outlasts_the_namenode_and_a_datanode_that_forgot_it() {
    let mut cluster = Cluster::start(1).await;
    let alice = add(&cluster, "alice").await;
    store(&alice, 200).await;
    let dataset = alice.open("/ds").await.unwrap();
    cluster.stop_all().await;
    cluster.start_datanode(0).await;
    assert_eq!(read_epoch(&dataset, Epoch::new(0)).await.len(), 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn grants_are_renewed_until_a_revocation_which_also_ends_token_and_old_key() {
    let timing = Timing { grant: Duration::from_secs(2), ..quick_timing() };
    let cluster = Cluster::start_with(1, 1, timing).await;
    let (admin, alice) = (cluster.client().await, add(&cluster, "alice").await);
    alice.write("/ds/file", "secret").await.unwrap();
    admin.write("/other/file", "x").await.unwrap();
    let dataset = alice.open("/ds").await.unwrap();
    let calls = alice.stats().namenode_calls;
    wait_until("the first grant has been outlived", async || {
        assert_eq!(dataset.read("file").await.unwrap(), "secret");
        alice.stats().namenode_calls > calls + 9
    })
    .await;

    let denied = ErrorKind::PermissionDenied;
    let token = fs::read_to_string(cluster.dir().join("alice/token")).unwrap();
    let stand_in = admin.as_user(&token).await.unwrap();
    assert_eq!(
        (stand_in.user(), stand_in.read("/ds/file").await.unwrap()),
        ("alice", "secret".into())
    );
    assert_fails(stand_in.read("/other/file").await, denied, "alice may not read /other");
    assert_fails(admin.as_user("alice.0").await, denied, "token is not valid");
    assert_fails(alice.as_user(&token).await, denied, "role user");

    admin.revoke_user("alice").await.unwrap();
    assert_fails(alice.stat("/ds").await, denied, "revoked");
    assert_fails(stand_in.stat("/ds").await, denied, "token is not valid");
    wait_until("the datanode refuses", async || dataset.read("file").await.is_err()).await;
    assert_fails(dataset.read("file").await, denied, "/ds/file");

    let again = connect(&cluster, new_user(&cluster, "alice", "alice-2")).await;
    assert_eq!(again.read("/ds/file").await.unwrap(), "secret");
    assert_fails(alice.stat("/ds").await, denied, "revoked");
    let twice = admin.add_user(new_user(&cluster, "alice", "alice-3")).await;
    assert_fails(twice, ErrorKind::AlreadyExists, "the user alice");
    assert!(!cluster.dir().join("alice-3").exists());
    assert!(!audit_log(&cluster).iter().any(|line| line.to_string().contains(token.trim())));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quota_refuses_growth_past_it_and_deleting_makes_room() {
    let cluster = Cluster::start(1).await;
    let (admin, alice) = (cluster.client().await, add(&cluster, "alice").await);
    alice.create_dir("/ds").await.unwrap();
    assert_fails(alice.set_quota_files("/ds", None).await, ErrorKind::PermissionDenied, "admin");
    admin.set_quota_bytes("/ds", Some(1000)).await.unwrap();
    admin.set_quota_files("/ds", Some(2)).await.unwrap();

    let over = ErrorKind::QuotaExceeded;
    alice.write("/ds/a", contents(1, 600)).await.unwrap();
    assert_fails(
        alice.write("/ds/b", contents(2, 401)).await,
        over,
        "1001 bytes, and its quota is 1000",
    );
    alice.write("/ds/b", contents(2, 400)).await.unwrap();
    assert_fails(admin.write("/ds/empty", "").await, over, "3 files");
    let mut writer = alice.writer("/ds", WriteOptions::default().overwrite(true)).await.unwrap();
    writer.add("b", contents(3, 400)).await.unwrap();
    assert_eq!(writer.finish().await.unwrap().files, 1);

    alice.remove("/ds/a").await.unwrap();
    alice.write("/ds/c", contents(4, 600)).await.unwrap();
    let info = alice.dataset_info("/ds").await.unwrap();
    assert_eq!((info.files, info.used_bytes, info.access.owner), (2, 1000, Some("alice".into())));
    wait_until("the refused blocks are gone", async || cluster.replicas() == 2).await;
    assert_eq!(alice.compact("/ds", Default::default()).await.unwrap().files, 2);
}

/// The certificate that the namenode signs with now.
async fn namenode_certificate(cluster: &Cluster) -> bytes::Bytes {
    table::Holder::of(cluster, "alice/tls").read_grant(cluster, "/ds").await.signer
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_node_takes_up_its_renewed_certificate_and_a_user_stays_who_they_were() {
    let (cluster, other) = tokio::join!(Cluster::start(1), Cluster::start(0));
    add(&cluster, "alice").await.write("/ds/file", "x").await.unwrap();
    let authority = CertificateAuthority::open(&cluster.dir().join("authority")).unwrap();
    let before = namenode_certificate(&cluster).await;
    for holder in ["namenode-1", "datanode-1", "alice/tls"] {
        let files = TlsFiles::in_dir(&cluster.dir().join(holder));
        let renewed = authority.renew(&files.certificate, 30).unwrap();
        assert_eq!(&renewed, Credentials::load(&files).unwrap().identity());
    }
    wait_until("the namenode uses it", async || namenode_certificate(&cluster).await != before)
        .await;
    let alice = Client::connect(Config::load(cluster.dir().join("alice/client.toml")).unwrap());
    assert_eq!(alice.await.unwrap().read("/ds/file").await.unwrap(), "x");

    let foreign = TlsFiles::in_dir(&other.dir().join("admin"));
    assert_eq!(Credentials::load(&foreign).unwrap().identity().role, Role::Admin);
    let error = authority.renew(&foreign.certificate, 30).unwrap_err().to_string();
    assert!(error.contains("did not issue it"), "{error}");
}
