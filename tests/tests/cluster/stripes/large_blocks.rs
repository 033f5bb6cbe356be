//! Blocks that take several slices, each of which is read past the page cache.

use phdfs_common::{
    format::ReadAt,
    limits::MAX_READ_BYTES,
    transport::{Credentials, Dialer, RemoteBlock, read_raw},
    wire::{Peer, datanode::RawRead},
};
use tokio::{runtime::Handle, task::block_in_place};

use super::*;

/// The files of one block each, of unlike lengths that end within a page.
fn large_file(n: u64) -> Vec<u8> {
    contents(n, 10_000_001 + n as usize * 700_001)
}

async fn store_large(client: &Client, files: u64) {
    for n in 0..files {
        client.write(&format!("/ds/{n}"), large_file(n)).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_member_is_rebuilt_and_files_are_read_by_way_of_the_zigzag() {
    let mut cluster = Cluster::start_with(1, 6, quick_timing()).await;
    let client = cluster.client().await;
    store_large(&client, 4).await;
    encode(&client, 4, 2).await;
    wait_for_stripes(&cluster, "4+2").await;
    let (before, stripe) = (contents_on_disk(&cluster), stripes(&cluster).remove(0));
    let homes: Vec<_> = stripe.blocks().map(|block| on_disk(&cluster)[&block][0].0).collect();
    for lost in (0..6).map(|member| vec![member]).chain([vec![1, 4]]) {
        for &member in &lost {
            destroy(&mut cluster, homes[member]).await;
        }
        if lost.len() > 1 {
            for n in 0..4 {
                assert!(client.read(&format!("/ds/{n}")).await.unwrap() == large_file(n));
            }
        }
        cluster.start_all().await;
        wait_until("the blocks are back", async || on_disk(&cluster).len() == 6).await;
        assert!(contents_on_disk(&cluster) == before, "{lost:?}");
        wait_for_stripes(&cluster, "4+2").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn raw_reads_give_the_right_bytes_whatever_was_announced_and_however_many_they_are() {
    let mut cluster = Cluster::start(1).await;
    store_large(&cluster.client().await, 1).await;
    let (block, bytes) = contents_on_disk(&cluster).pop_first().unwrap();
    let config = cluster.datanodes[0].config.clone();
    let dialer = Dialer::new(Credentials::load(&config.tls).unwrap());
    let peer = Peer { node: phdfs_common::ids::NodeId(0), address: config.listen.to_string() };

    let (remote, mib) = (RemoteBlock::new(&dialer, &peer, block), 1 << 20);
    let check = |start: u64, end: u64| {
        let mut found = vec![0; (end - start) as usize];
        remote.read_into(&mut found, start).unwrap();
        assert!(found == bytes[start as usize..end as usize], "{start} to {end}");
    };
    block_in_place(|| {
        for reads in [[(0, 9), (9, mib)], [(9, mib), (0, 9)], [(0, 9), (9, mib + 1)]] {
            remote.announce(&[0..mib, 2 * mib..3 * mib]);
            reads.into_iter().for_each(|(start, end)| check(start, end));
            check(2 * mib, 3 * mib);
        }
        // What was announced comes in one reply, which a later change on disk does not reach.
        let path = &on_disk(&cluster)[&block][0].1;
        remote.announce(&[0..9, 5000..6000]);
        check(0, 9);
        flip(path, 5000);
        check(5000, 6000);
        flip(path, 5000);

        remote.announce(&[0..9, mib..8 * mib]);
        check(0, 9);
        Handle::current().block_on(async {
            cluster.stop_datanode(0).await;
            cluster.start_datanode(0).await;
        });
        check(mib, 8 * mib);

        let past_the_end = bytes.len() as u64 - 1..bytes.len() as u64 + 1;
        remote.announce(std::slice::from_ref(&past_the_end));
        remote.read_into(&mut [0; 2], past_the_end.start).unwrap_err();
        assert_eq!(remote.outage(), None);
    });

    let longest = std::iter::once(0..MAX_READ_BYTES as u64).collect();
    let reads = vec![RawRead { block, spans: longest }, RawRead { block, spans: vec![7..8, 5..6] }];
    let mut found = vec![0; MAX_READ_BYTES + 2];
    let sizes = read_raw(&dialer, &peer.address, reads, &mut found).await.unwrap();
    assert_eq!(sizes, [Ok(bytes.len() as u64), Ok(bytes.len() as u64)]);
    assert!(found == [&bytes[..MAX_READ_BYTES], &[bytes[7], bytes[5]]].concat());
}
