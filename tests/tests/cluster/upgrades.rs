//! What nodes do with the messages of a later version, and with a change too large to pass on.

use bytes::Bytes;
use phdfs_common::{
    ids::{DatasetId, RequestId},
    stored::{Change, FieldRecord, Schema},
    transport::{Credentials, Dialer, Role, TlsFiles},
    wire::{
        Refusal,
        change::Outcome,
        namenode::{Consensus, Request, Submit},
    },
};
use phdfs_tests::{Cluster, quick_timing};

fn dialer(cluster: &Cluster, holder: &str) -> Dialer {
    Dialer::new(Credentials::load(&TlsFiles::in_dir(&cluster.dir().join(holder))).unwrap())
}

fn assert_unknown(answer: Result<Bytes, Refusal>) {
    let is_unknown = matches!(&answer, Err(Refusal::Malformed(why)) if why.contains("newer phdfs"));
    assert!(is_unknown, "{answer:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_of_an_unknown_kind_is_refused_and_the_node_goes_on() {
    let cluster = Cluster::start(1).await;
    let namenode = cluster.namenodes[0].config.listen.to_string();
    let datanode = cluster.datanodes[0].config.listen.to_string();
    // A variant is encoded as its position, and then its fields.
    let later = (200u32, "a field");
    let admin = dialer(&cluster, "admin");
    for (role, address) in [(Role::Namenode, &namenode), (Role::Datanode, &datanode)] {
        assert_unknown(admin.call(role, address, &later).await.unwrap());
    }

    // The five fields that name the sender and the addressee come first.
    let message = phdfs_common::codec::encode(&([0u8; 5], later));
    let (member, request) =
        (dialer(&cluster, "namenode-1"), Request::from(Consensus(message.into())));
    assert_unknown(member.call(Role::Namenode, &namenode, &request).await.unwrap());
    assert!(cluster.client().await.status().await.unwrap().datanodes[0].is_live);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_that_only_just_fits_in_a_message_is_refused_and_the_log_goes_on() {
    let cluster = Cluster::start_with(3, 0, quick_timing()).await;
    let client = cluster.client().await;
    let leader = client.status().await.unwrap().leader;
    let name = "x".repeat(phdfs_common::limits::MAX_FRAME_BYTES - 32);
    let field = FieldRecord { name, root: String::new(), patterns: Vec::new(), optional: false };
    let schema = Schema { fields: vec![field], layout: None };
    let change = Change::SetSchema { dataset: DatasetId(1), schema };
    let request = Request::from(Submit { cause: None, id: RequestId(1), change });

    let admin = dialer(&cluster, "admin");
    let answer = admin.call::<_, Outcome>(Role::Namenode, &leader, &request).await.unwrap();
    let refusal = answer.unwrap_err().to_string();
    assert!(refusal.starts_with("a change's bytes"), "{refusal}");
    client.create_dir("/ds").await.unwrap();
}
