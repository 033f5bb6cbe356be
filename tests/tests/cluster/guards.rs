//! Certificates that have run out or are another cluster's, on one node while the others work.

use std::{fs, time::Duration};

use phdfs_client::{Client, Epoch, ErrorKind};
use phdfs_common::transport::{CertificateAuthority, Credentials, Role, TlsFiles};
use phdfs_datanode::Datanode;
use phdfs_tests::{Cluster, quick_timing, wait_until};
use rcgen::{CertificateParams, DnType, Issuer, KeyPair, date_time_ymd};

use crate::epochs::{read_epoch, store};

/// Replaces a certificate with one that differs in having run out.
fn expire(cluster: &Cluster, files: &TlsFiles) {
    let read = |path| fs::read_to_string(path).unwrap();
    let key = |path| KeyPair::from_pem(&read(path)).unwrap();
    let authority_key = key(cluster.dir().join("authority/ca-key.pem"));
    let issuer = Issuer::from_ca_cert_pem(&read(files.authority.clone()), authority_key).unwrap();
    let holder = Credentials::load(files).unwrap().identity().clone();
    let role = holder.role.as_str();
    let mut params = CertificateParams::new([format!("{role}.phdfs.invalid")]).unwrap();
    params.distinguished_name.push(DnType::CommonName, holder.name);
    params.distinguished_name.push(DnType::OrganizationName, holder.cluster.to_string());
    params.distinguished_name.push(DnType::OrganizationalUnitName, role);
    params.not_after = date_time_ymd(2001, 1, 1);
    let certificate = params.signed_by(&key(files.key.clone()), &issuer).unwrap();
    fs::write(&files.certificate, certificate.pem()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_whose_certificate_has_run_out_is_told_so_at_once_and_others_go_on() {
    let cluster = Cluster::start(1).await;
    let other = cluster.client().await;
    expire(&cluster, &TlsFiles::in_dir(&cluster.dir().join("admin")));
    let config = cluster.config().timeout(Duration::from_secs(86_400));
    let error = async { Client::connect(config).await?.status().await }.await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    assert!(error.to_string().contains("expired"), "{error}");
    other.write("/ds/a", "a").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn one_namenode_and_one_datanode_whose_certificates_have_run_out_stop_nobody() {
    let mut cluster = Cluster::start_with(3, 3, quick_timing()).await;
    let client = cluster.client().await;
    store(&client, 300).await;
    let (dataset, status) = (client.open("/ds").await.unwrap(), client.status().await.unwrap());
    // The client's next call goes to this one.
    let leader = status.namenodes.iter().position(|node| node.address == status.leader).unwrap();
    cluster.stop_namenode(leader).await;
    cluster.stop_datanode(0).await;
    expire(&cluster, &cluster.namenodes[leader].config.tls);
    expire(&cluster, &cluster.datanodes[0].config.tls);
    cluster.start_namenode(leader).await;
    cluster.start_datanode(0).await;

    client.write("/other/a", "a").await.unwrap();
    assert_eq!(read_epoch(&dataset, Epoch::new(0)).await.len(), 300);
    wait_until("it shows as dead", async || !client.status().await.unwrap().datanodes[0].is_live)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_datanode_that_is_pointed_at_another_cluster_never_joins_and_deletes_nothing() {
    let (mut own, foreign) = tokio::join!(Cluster::start(1), Cluster::start(1));
    let (client, stranger) = (own.client().await, foreign.client().await);
    store(&client, 300).await;
    own.stop_datanode(0).await;
    let config = own.datanodes[0].config.clone();
    own.datanodes[0].config.namenodes = foreign.datanodes[0].config.namenodes.clone();
    own.start_datanode(0).await;
    // The other cluster goes through the whole of a deletion meanwhile.
    store(&stranger, 300).await;
    stranger.remove_all("/ds").await.unwrap();
    wait_until("its own blocks are gone", async || foreign.replicas() == 0).await;
    wait_until("it is missed", async || !client.status().await.unwrap().datanodes[0].is_live).await;
    assert_eq!(stranger.status().await.unwrap().datanodes.len(), 1);
    own.stop_datanode(0).await;

    // With that cluster's certificate too, its disks keep it from starting.
    let mut converted = own.datanodes[0].config.clone();
    converted.tls = TlsFiles::in_dir(&own.dir().join("converted"));
    let authority = CertificateAuthority::open_or_create(&foreign.dir().join("authority")).unwrap();
    authority.issue(Role::Datanode, "datanode-2", &converted.tls).unwrap();
    let error = Datanode::start(converted).await.err().unwrap().to_string();
    assert!(error.contains("it belongs to cluster"), "{error}");

    own.datanodes[0].config = config;
    own.start_all().await;
    assert_eq!(read_epoch(&client.open("/ds").await.unwrap(), Epoch::new(0)).await.len(), 300);
}
