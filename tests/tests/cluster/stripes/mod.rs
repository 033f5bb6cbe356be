//! Erasure coding, on real nodes.

mod changes;
mod large_blocks;
mod losses;
mod recovery;

use std::{collections::BTreeMap, fs, path::PathBuf, time::Duration};

use phdfs_client::{Client, Epoch, Progress, Redundancy, Shuffle, WriteOptions};
use phdfs_common::{ids::BlockId, stored::Stripe};
use phdfs_namenode::Timing;
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};

const FILES: u64 = 120;
/// It spans piles and blocks, and has chunks with checksums of their own.
const LARGE_BYTES: usize = 700_000;

fn timing() -> Timing {
    Timing { encode_after: Duration::from_millis(300), ..quick_timing() }
}

fn small_blocks() -> WriteOptions {
    WriteOptions::default().pile_bytes(100_000).block_bytes(200_000)
}

fn file(n: u64) -> (String, Vec<u8>) {
    let len = if n == 7 { LARGE_BYTES } else { n as usize * 997 % 20_000 };
    (format!("{}/{n:03}", n / 20), contents(n, len))
}

async fn store(client: &Client, files: std::ops::Range<u64>) {
    let mut writer = client.writer("/ds", small_blocks()).await.unwrap();
    for (path, bytes) in files.map(file) {
        writer.add(&path, bytes).await.unwrap();
    }
    writer.finish().await.unwrap().into_result().unwrap();
}

async fn encode(client: &Client, data: u8, parity: u8) {
    client.encode("/ds", data, parity).await.unwrap();
    client.wait_for_encoding("/ds", Progress::default()).await.unwrap();
}

/// A cluster whose `/ds` has [`FILES`] files, encoded as 4+2.
async fn encoded(datanodes: usize) -> (Cluster, Client) {
    let cluster = Cluster::start_with(1, datanodes, timing()).await;
    let client = cluster.client().await;
    store(&client, 0..FILES).await;
    encode(&client, 4, 2).await;
    (cluster, client)
}

/// Reads the dataset at `path` by epochs, by path and by ranges.
async fn assert_has_all_files(client: &Client, path: &str) {
    let dataset = client.open(path).await.unwrap();
    for shuffle in [Shuffle::Global, Shuffle::PILES] {
        let (mut samples, mut found) =
            (dataset.epoch(&Epoch::new(0).shuffle(shuffle)).unwrap(), BTreeMap::new());
        while let Some(sample) = samples.next().await.transpose().unwrap() {
            found.insert(dataset.key(sample.index()).to_owned(), sample.data().to_vec());
        }
        assert!(found == (0..FILES).map(file).collect());
    }
    let (name, large) = file(7);
    for start in (0..LARGE_BYTES - 9000).step_by(64_001) {
        let part =
            client.read_range(&format!("{path}/{name}"), start as u64..start as u64 + 9000).await;
        assert!(part.unwrap() == large[start..start + 9000], "from byte {start}");
    }
}

async fn redundancy(client: &Client) -> Redundancy {
    client.redundancy("/ds").await.unwrap().remove(0)
}

/// The datanodes that have each block on disk, with its file there.
fn on_disk(cluster: &Cluster) -> BTreeMap<BlockId, Vec<(usize, PathBuf)>> {
    let mut blocks = BTreeMap::<_, Vec<_>>::new();
    let has_disks = |&node: &usize| cluster.datanodes[node].config.disks[0].exists();
    for node in (0..cluster.datanodes.len()).filter(has_disks) {
        for path in cluster.block_files(node) {
            let block = path.file_stem().unwrap().to_str().unwrap().parse().unwrap();
            blocks.entry(block).or_default().push((node, path));
        }
    }
    blocks
}

fn stripes(cluster: &Cluster) -> Vec<Stripe> {
    let files = on_disk(cluster).into_values().filter_map(|files| fs::read(&files[0].1).ok());
    let stripes = files.filter_map(|file| Stripe::of_block(&file).ok()?);
    stripes.map(|stripe| (stripe.id(), stripe)).collect::<BTreeMap<_, _>>().into_values().collect()
}

/// Waits until the disks hold as few stripes of `code` as can be, each on distinct datanodes, and
/// nothing else.
async fn wait_for_stripes(cluster: &Cluster, code: &str) {
    let client = cluster.client().await;
    wait_until("the stripes are whole", async || {
        let (blocks, stripes) = (on_disk(cluster), stripes(cluster));
        let is_whole = |stripe: &Stripe| {
            let mut nodes: Vec<_> =
                stripe.blocks().filter_map(|b| Some(blocks.get(&b)?[0].0)).collect();
            nodes.sort_unstable();
            nodes.dedup();
            stripe.code.to_string() == code && nodes.len() == stripe.shards.len()
        };
        let short = stripes.iter().filter(|stripe| stripe.data().len() < stripe.code.data.into());
        let members: usize = stripes.iter().map(|stripe| stripe.shards.len()).sum();
        stripes.iter().all(is_whole)
            && short.count() <= 1
            && blocks.values().map(Vec::len).sum::<usize>() == members
            && redundancy(&client).await.blocks_to_encode == 0
            && client.check("/").await.unwrap().is_healthy()
    })
    .await;
}

/// Stops a datanode and wipes its disks. It is another datanode if it is started again.
async fn destroy(cluster: &mut Cluster, node: usize) {
    cluster.stop_datanode(node).await;
    let config = &cluster.datanodes[node].config;
    config.disks.iter().for_each(|disk| fs::remove_dir_all(disk).unwrap());
    for entry in fs::read_dir(config.disks[0].parent().unwrap()).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "disks") {
            fs::remove_file(path).unwrap();
        }
    }
}

fn flip(path: &std::path::Path, offset: usize) {
    use std::os::unix::fs::FileExt;
    let byte = fs::read(path).unwrap()[offset];
    fs::File::options()
        .write(true)
        .open(path)
        .unwrap()
        .write_all_at(&[!byte], offset as u64)
        .unwrap();
}

/// The bytes of every block, which must have one replica.
fn contents_on_disk(cluster: &Cluster) -> BTreeMap<BlockId, Vec<u8>> {
    on_disk(cluster)
        .into_iter()
        .map(|(block, files)| (block, fs::read(&files[0].1).unwrap_or_default()))
        .collect()
}
