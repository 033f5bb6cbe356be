//! Accelerators and slots, for stored datasets and for a directory as the source.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use phdfs_client::{
    Client, Dataset, Epoch, ErrorKind, Layout, Progress, WriteOptions,
    acceleration::{DatasetOptions, Slot, SlotOptions, SlotState},
};
use phdfs_common::{
    ids::RequestId,
    stored::{Change, LeftOut, Listing, ListingStep},
    transport::{Credentials, Dialer, Role},
    wire::{
        Refusal,
        change::Outcome,
        namenode::{Request, Submit},
    },
};
use phdfs_tests::{Cluster, contents, quick_timing, wait_until};

type Files = BTreeMap<String, Vec<u8>>;

const FILE_BYTES: usize = 4096;

fn small_files(count: u64) -> Files {
    (0..count).map(|n| (format!("{}/{n}.jpg", n % 7), contents(n, FILE_BYTES))).collect()
}

fn write_tree(root: &Path, files: &Files) {
    for (path, bytes) in files {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), bytes).unwrap();
    }
}

/// Makes `/ds` a view of the directory `source`, with the slot `ds` on all datanodes.
async fn view(cluster: &Cluster, client: &Client, files: &Files, capacity: u64) -> PathBuf {
    let source = cluster.dir().join("source");
    write_tree(&source, files);
    client.create_accelerator("nvme", capacity, &[]).await.unwrap();
    let options = DatasetOptions::default().source(format!("file://{}", source.display()));
    client.create_dataset("/ds", options.slot(SlotOptions::new("nvme"))).await.unwrap();
    source
}

async fn slot_when(client: &Client, what: &str, holds: impl Fn(&Slot) -> bool) -> Slot {
    let mut seen = None;
    wait_until(what, async || holds(seen.insert(client.slot("ds").await.unwrap()))).await;
    seen.unwrap()
}

async fn slot_in(client: &Client, state: SlotState) -> Slot {
    slot_when(client, &format!("the slot is {state}"), |slot| slot.state == state).await
}

async fn epoch(dataset: &Dataset, number: u64) -> Files {
    let (mut samples, mut files) = (dataset.epoch(&Epoch::new(number)).unwrap(), Files::new());
    while let Some(sample) = samples.next().await.transpose().unwrap() {
        assert!(files.insert(sample.key().into(), sample.data().to_vec()).is_none());
    }
    files
}

async fn read_all(client: &Client) -> Files {
    epoch(&client.open("/ds").await.unwrap(), 0).await
}

fn cached_piles(cluster: &Cluster) -> Vec<PathBuf> {
    let list = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten().map(|e| e.path());
    let disks = cluster.datanodes.iter().flat_map(|node| &node.config.disks);
    let mut piles: Vec<_> =
        disks.flat_map(|disk| list(disk.join("slots"))).flat_map(list).collect();
    piles.sort();
    piles
}

/// Those that are loaded, and all.
fn files_of(slot: &Slot) -> (u64, u64) {
    (slot.loaded_files, slot.files)
}

#[tokio::test(flavor = "multi_thread")]
async fn slots_never_add_up_to_more_than_their_accelerator() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let says = |outcome: phdfs_client::Result<()>, words: &str| {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    };
    says(client.create_accelerator("nvme", 100, &["nowhere"]).await, "\"nowhere\"");
    says(client.create_accelerator("nvme", 1 << 59, &[]).await, "disks hold");
    client.create_accelerator("nvme", 100, &["datanode-1"]).await.unwrap();
    says(client.create_accelerator("nvme", 100, &[]).await, "already exists");

    let slot = |bytes| SlotOptions::new("nvme").capacity_bytes(bytes);
    let with = |slot| DatasetOptions::default().slot(slot);
    client.create_dataset("/a", with(slot(60).mount("/mnt/a"))).await.unwrap();
    says(client.create_dataset("/b", with(slot(41))).await, "add up to 101 bytes");
    assert_eq!(client.stat("/b").await.unwrap_err().kind(), ErrorKind::NotFound);
    says(client.create_dataset("/b", with(slot(1).name("a"))).await, "the slot a already exists");
    says(client.create_slot("/a", slot(1).name("again")).await, "a slot of /a");
    let seeded = with(slot(1)).source("file:///data").layout(Layout::Mixed { seed: 7 });
    says(client.create_dataset("/b", seeded).await, "mixed with the seed 0");
    client.create_dataset("/b", with(SlotOptions::new("nvme"))).await.unwrap();
    assert_eq!(client.slot("b").await.unwrap().capacity_bytes, 40);
    says(client.create_dataset("/d", with(SlotOptions::new("nvme"))).await, "slots take all");
    says(client.resize_accelerator("nvme", Some(99), &[]).await, "capacity of 99");
    says(client.delete_accelerator("nvme").await, "still has the slot");

    client.rename("/a", "/c").await.unwrap();
    let renamed = client.slot("a").await.unwrap();
    assert_eq!((renamed.dataset.as_str(), renamed.mount), ("/c", Some("/mnt/a".into())));
    client.remove_all("/c").await.unwrap();
    client.resize_accelerator("nvme", Some(40), &[]).await.unwrap();
    client.delete_slot("b").await.unwrap();
    client.delete_accelerator("nvme").await.unwrap();
    assert!(client.accelerators().await.unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_of_a_stored_dataset_are_preferred_follow_writes_and_are_no_replicas() {
    let mut cluster = Cluster::start(2).await;
    let client = cluster.client().await;
    let mut files = small_files(200);
    cluster.stop_datanode(1).await;
    let options = WriteOptions::default().replication(1).pile_bytes(256 << 10);
    files.insert("large".into(), contents(9, 700 << 10));
    let mut writer = client.writer("/ds", options).await.unwrap();
    for (path, bytes) in &files {
        writer.add(path, bytes).await.unwrap();
    }
    assert_eq!(writer.finish().await.unwrap().files, 201);
    cluster.start_all().await;
    assert!(read_all(&client).await == files);

    client.create_accelerator("nvme", 1 << 30, &["datanode-2"]).await.unwrap();
    client.create_slot("/ds", SlotOptions::new("nvme")).await.unwrap();
    let bytes = 200 * 4096 + (700 << 10);
    let slot = slot_in(&client, SlotState::Loaded).await;
    assert_eq!([slot.loaded_files, slot.files], [201; 2]);
    assert_eq!([slot.loaded_bytes, slot.bytes], [bytes; 2]);
    assert!(read_all(&client).await == files);
    let slot = slot_when(&client, "the hits are counted", |slot| slot.hit_bytes == bytes).await;
    assert_eq!((slot.hit_rate(), cluster.replicas()), (Some(1.0), 1));

    cluster.stop_datanode(0).await;
    wait_until("the block is missing", async || client.check("/ds").await.unwrap().missing == 1)
        .await;
    assert!(read_all(&client).await == files);
    let part = client.read_range("/ds/large", 70_000..400_000).await.unwrap();
    assert!(part == files["large"][70_000..400_000]);

    cluster.start_all().await;
    client.write("/ds/new", b"new").await.unwrap();
    files.insert("new".into(), b"new".into());
    slot_when(&client, "the new file is loaded", |slot| files_of(slot) == (202, 202)).await;
    let open = client.open("/ds").await.unwrap();
    client.stop_slot("ds").await.unwrap();
    wait_until("the copies are gone", async || cached_piles(&cluster).is_empty()).await;
    assert!(epoch(&open, 0).await == files);

    // A reader that has the dataset open finds the slot by itself.
    let reader = Client::connect(cluster.config().timeout(Duration::from_secs(3))).await.unwrap();
    let open = reader.open("/ds").await.unwrap();
    client.reload_slot("ds").await.unwrap();
    assert_eq!(files_of(&slot_in(&client, SlotState::Loaded).await), (202, 202));
    wait_until("it uses the slot", async || {
        let _ = open.read_files([0]).next().await;
        client.slot("ds").await.unwrap().hit_bytes > 0
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_of_a_quarter_keeps_the_same_piles_and_the_rest_is_fetched_on_demand() {
    let cluster = Cluster::start(2).await;
    let client = cluster.client().await;
    let (files, bytes) = (small_files(800), 800 * FILE_BYTES as u64);
    view(&cluster, &client, &files, bytes / 4).await;
    let loaded = slot_in(&client, SlotState::Full).await.loaded_bytes;
    assert!((bytes / 5..=bytes / 4).contains(&loaded), "{loaded}");
    let (piles, dataset) = (cached_piles(&cluster), client.open("/ds").await.unwrap());
    for number in 1..=2 {
        assert!(epoch(&dataset, number).await == files);
        let is_counted = |slot: &Slot| slot.hit_bytes + slot.missed_bytes == number * bytes;
        assert_eq!(
            slot_when(&client, "it is counted", is_counted).await.hit_bytes,
            number * loaded
        );
    }
    assert_eq!(cached_piles(&cluster), piles);

    client.delete_slot("ds").await.unwrap();
    wait_until("the copies are gone", async || cached_piles(&cluster).is_empty()).await;
    assert!(read_all(&client).await == files);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_is_one_new_version_and_an_open_dataset_gets_its_own_bytes_or_an_error() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let mut files = small_files(50);
    for (path, len) in
        [("large", 9 << 20), ("empty", 0), ("gone/a", 5), ("turns", 5), ("edited", 5)]
    {
        files.insert(path.into(), contents(len as u64, len));
    }
    let source = view(&cluster, &client, &files, 1 << 30).await;
    assert_eq!(files_of(&slot_in(&client, SlotState::Loaded).await), (55, 55));
    let (old, old_files) = (client.open("/ds").await.unwrap(), files.clone());
    let piles = cached_piles(&cluster);
    for outcome in [
        client.write("/ds/x", b"x").await,
        client.remove("/ds/empty").await,
        client.create_dir("/ds/x").await,
        client.rename("/ds/empty", "/ds/x").await,
    ] {
        assert!(outcome.unwrap_err().to_string().contains("read-only view of file://"));
    }
    assert!(client.verify("/", Progress::default()).await.unwrap().is_sound());

    fs::remove_dir_all(source.join("gone")).unwrap();
    fs::remove_file(source.join("turns")).unwrap();
    std::os::unix::fs::symlink("nowhere", source.join("link")).unwrap();
    let news =
        Files::from([("edited".into(), b"later!".into()), ("turns/dir".into(), b"new".into())]);
    write_tree(&source, &news);
    files.retain(|path, _| !["gone/a", "turns"].contains(&path.as_str()));
    files.extend(news);
    client.reload_slot("ds").await.unwrap();
    let slot = slot_in(&client, SlotState::Loaded).await;
    assert_eq!((slot.loaded_files, slot.files, slot.left_out), (54, 54, 1));
    assert!(slot.left_out_examples[0].contains("dangling"));
    let new = client.open("/ds").await.unwrap();
    assert_eq!(new.version(), old.version() + 1);
    assert!(epoch(&new, 0).await == files && epoch(&old, 0).await == old_files);
    assert_eq!(client.stat("/ds/gone").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(cached_piles(&cluster).iter().filter(|pile| !piles.contains(pile)).count(), 1);
    let range = (4 << 20) - 70_000..(4 << 20) + 9;
    let expected = &files["large"][range.start as usize..range.end as usize];
    assert!(client.read_range("/ds/large", range.clone()).await.unwrap() == expected);

    client.stop_slot("ds").await.unwrap();
    wait_until("the copies are gone", async || cached_piles(&cluster).is_empty()).await;
    assert!(client.read_range("/ds/large", range).await.unwrap() == expected);
    let mut reads = old.read_files(0..old.file_count());
    for (path, bytes) in &old_files {
        match reads.next().await.unwrap() {
            Ok(read) => assert!(read == bytes && files[path] == *bytes, "{path}"),
            Err(error) => {
                assert_ne!(files.get(path), Some(bytes), "{error}");
                assert!(error.to_string().contains(&format!("source/{path} has been changed")));
            }
        }
    }
    client.reload_slot("ds").await.unwrap();
    slot_in(&client, SlotState::Loaded).await;
    assert_eq!(client.open("/ds").await.unwrap().version(), new.version());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_notices_a_change_that_has_kept_size_and_mtime() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let file = view(&cluster, &client, &Files::from([("a".into(), b"old".into())]), 1 << 30)
        .await
        .join("a");
    slot_in(&client, SlotState::Loaded).await;
    let mtime = file.metadata().unwrap().modified().unwrap();
    fs::write(&file, "new").unwrap();
    fs::File::open(&file).unwrap().set_modified(mtime).unwrap();
    client.reload_slot("ds").await.unwrap();
    slot_in(&client, SlotState::Loaded).await;
    assert_eq!(client.read("/ds/a").await.unwrap(), "new");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_source_that_is_away_or_changes_while_loading_gives_a_state_and_loading_goes_on() {
    let cluster = Cluster::start(1).await;
    let client = Client::connect(cluster.config().timeout(Duration::from_secs(5))).await.unwrap();
    let source = view(&cluster, &client, &Files::new(), 1 << 30).await;
    assert!(slot_in(&client, SlotState::Unreachable).await.problem.unwrap().contains("/source"));
    assert!(client.open("/ds").await.unwrap_err().to_string().contains("not been listed"));
    let (mut files, away) = (small_files(20), cluster.dir().join("away"));
    write_tree(&away, &files);
    fs::rename(&away, &source).unwrap();
    slot_in(&client, SlotState::Loaded).await;

    // A new slot loads the old listing.
    client.delete_slot("ds").await.unwrap();
    wait_until("the copies are gone", async || cached_piles(&cluster).is_empty()).await;
    fs::rename(&source, &away).unwrap();
    client.create_slot("/ds", SlotOptions::new("nvme")).await.unwrap();
    assert_eq!(files_of(&slot_in(&client, SlotState::Unreachable).await), (0, 20));
    files.insert("3/3.jpg".into(), b"other".into());
    fs::write(away.join("3/3.jpg"), b"other").unwrap();
    fs::rename(&away, &source).unwrap();
    assert_eq!(files_of(&slot_in(&client, SlotState::Stale).await), (19, 20));
    assert!(client.read("/ds/3/3.jpg").await.unwrap_err().to_string().contains("3.jpg has been"));
    assert!(client.read("/ds/3/10.jpg").await.unwrap() == files["3/10.jpg"]);
    client.reload_slot("ds").await.unwrap();
    assert_eq!(files_of(&slot_in(&client, SlotState::Loaded).await), (20, 20));
    assert!(read_all(&client).await == files);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_listing_with_no_usable_file_is_not_published() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let files = small_files(1);
    let source = view(&cluster, &client, &files, 1 << 30).await;
    slot_in(&client, SlotState::Loaded).await;
    std::os::unix::fs::symlink("not-mounted", source.join("link")).unwrap();
    fs::remove_dir_all(source.join("0")).unwrap();
    client.reload_slot("ds").await.unwrap();
    assert!(slot_in(&client, SlotState::Unreachable).await.problem.unwrap().contains("dangling"));
    assert!(read_all(&client).await == files);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_link_is_followed_within_its_source_and_never_out_of_it() {
    let cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let (source, private) = (cluster.dir().join("source"), cluster.dir().join("private"));
    let mut files = Files::from([("dir/file".into(), b"text".into())]);
    write_tree(&private, &files);
    fs::create_dir(&source).unwrap();
    std::os::unix::fs::symlink(&private, source.join("out")).unwrap();
    write_tree(&source, &files);
    std::os::unix::fs::symlink(source.join("dir/file"), source.join("in")).unwrap();
    view(&cluster, &client, &Files::new(), 1).await;
    let slot = slot_in(&client, SlotState::Full).await;
    assert_eq!(slot.left_out_examples, ["\"out/dir/file\": a link leads out of the source"]);
    files.insert("in".into(), b"text".into());
    assert!(read_all(&client).await == files);

    // The move keeps the size and mtime that were listed.
    fs::rename(source.join("dir"), private.join("moved")).unwrap();
    std::os::unix::fs::symlink(private.join("moved"), source.join("dir")).unwrap();
    let error = cluster.client().await.read("/ds/dir/file").await.unwrap_err();
    assert!(error.to_string().contains("dir/file has been changed"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_outlives_restarts_failover_a_dead_datanode_and_damage() {
    let mut cluster = Cluster::start_with(3, 2, quick_timing()).await;
    let client = cluster.client().await;
    let files = small_files(400);
    let source = view(&cluster, &client, &files, 4 << 20).await;
    slot_in(&client, SlotState::Loaded).await;

    let (away, piles) = (cluster.dir().join("away"), cached_piles(&cluster));
    fs::rename(&source, &away).unwrap();
    cluster.stop_all().await;
    cluster.start_all().await;
    let leader = client.status().await.unwrap().leader;
    let is_leader = |number: &usize| cluster.namenodes[*number].config.listen.to_string() == leader;
    cluster.stop_namenode((0..3).find(is_leader).unwrap()).await;
    assert_eq!(files_of(&slot_in(&client, SlotState::Loaded).await), (400, 400));
    assert!(read_all(&cluster.client().await).await == files);

    fs::rename(&away, &source).unwrap();
    let sound = fs::read(&piles[0]).unwrap();
    let mut damaged = sound.clone();
    damaged[1000] ^= 1;
    fs::write(&piles[0], damaged).unwrap();
    assert!(read_all(&cluster.client().await).await == files);
    wait_until("it is loaded again", async || fs::read(&piles[0]).is_ok_and(|now| now == sound))
        .await;

    cluster.stop_datanode(0).await;
    assert_eq!(slot_in(&client, SlotState::Degraded).await.problem.unwrap(), "datanode-1 is down");
    assert!(read_all(&client).await == files);
    client.resize_accelerator("nvme", None, &["datanode-2"]).await.unwrap();
    assert_eq!(files_of(&slot_in(&client, SlotState::Loaded).await), (400, 400));
}

#[tokio::test(flavor = "multi_thread")]
async fn half_a_listing_is_never_seen_and_the_next_lister_goes_on_from_it() {
    let mut cluster = Cluster::start(1).await;
    let client = cluster.client().await;
    let files = small_files(20);
    view(&cluster, &client, &files, 1 << 30).await;
    slot_in(&client, SlotState::Loaded).await;
    let slot_store = cached_piles(&cluster)[0].parent().unwrap().to_owned();
    let dataset = slot_store.file_name().unwrap().to_str().unwrap().parse().unwrap();
    cluster.stop_datanode(0).await;
    client.reload_slot("ds").await.unwrap();

    let dialer = Dialer::new(Credentials::load(&cluster.datanodes[0].config.tls).unwrap());
    let namenode = cluster.namenodes[0].config.listen.to_string();
    let take = async |step| {
        let change = Change::Listing(Listing { dataset, lister: 1, number: 2, step });
        let request = Request::from(Submit { cause: None, id: RequestId::random(), change });
        dialer.call::<_, Outcome>(Role::Namenode, &namenode, &request).await.unwrap()
    };
    take(ListingStep::Begin).await.unwrap();
    let paths = ["0", "1/1.jpg"].map(|path| path.to_owned().try_into().unwrap());
    take(ListingStep::Remove(paths.into())).await.unwrap();
    let meanwhile = client.open("/ds").await.unwrap();
    let error = client.create_snapshot("/ds", "v1").await.unwrap_err().to_string();
    assert!(error.contains("keeps no bytes") && error.contains("phdfs put"), "{error}");
    assert_eq!(client.usage("/ds").await.unwrap().files, 20);
    assert_eq!(client.stat("/ds/1/1.jpg").await.unwrap().size, 4096);

    cluster.start_all().await;
    slot_in(&client, SlotState::Loaded).await;
    assert_eq!(take(ListingStep::Publish(LeftOut::default())).await, Err(Refusal::Superseded));
    assert!(read_all(&client).await == files);
    assert!(epoch(&meanwhile, 0).await == files);
}
