//! What `phdfs demo` does as a client: it makes up files, stores them, and times reading them.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use futures::future::LocalBoxFuture;
use phdfs_client::{Client, Dataset, Epoch, Layout, PutOptions, Shuffle};
use serde_json::json;

use crate::{
    commands::epoch,
    output::{Output, note, throughput},
    progress::with_bar,
};

const DATASET: &str = "/demo";
const CLASSES: u32 = 100;
/// Reading at random by path is the slow way, so a few files are enough to show it.
const SINGLE_READS: usize = 2000;

fn path(file: u32) -> String {
    format!("class-{:02}/{file:07}.bin", file % CLASSES)
}

fn contents(file: u32) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(file.into());
    let mut contents = vec![0; random.usize(2 << 10..=6 << 10)];
    random.fill(&mut contents);
    contents
}

/// Makes up `files` files in `dir`.
///
/// It writes on the main thread, which has nothing else to do yet. It can be cancelled between two
/// files, so no write races with the removal of the directory.
pub async fn generate(dir: &Path, files: u32) -> Result<()> {
    for file in 0..files {
        tokio::task::yield_now().await;
        let path = dir.join(path(file));
        let parent = path.parent().filter(|_| file < CLASSES);
        (parent.map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&path, contents(file)))
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(())
}

/// Stores the files that [`generate`] made in `source`, reads them in each way, and prints the rates.
// Boxed, so that it is compiled here, beside the commands that share most of its code.
#[inline(never)]
pub fn measure<'a>(
    out: &'a Output,
    client: &'a Client,
    source: &'a Path,
    files: u32,
) -> LocalBoxFuture<'a, Result<()>> {
    Box::pin(store_and_read(out, client, source, files))
}

async fn store_and_read(out: &Output, client: &Client, source: &Path, files: u32) -> Result<()> {
    let show = |step: &str, files: u64, bytes: u64, took: Duration| {
        let seconds = took.as_secs_f64();
        let json = || json!({ "step": step, "files": files, "bytes": bytes, "seconds": seconds });
        out.row(json, format_args!("{step:<24}{}", throughput(files, bytes, took)))?;
        out.flush()
    };

    let options = PutOptions::default().layout(Layout::Mixed { seed: 0 });
    let put = |progress| client.put(source, DATASET, options.progress(progress));
    let (stored, took) = with_bar("Storing", put).await?;
    let stored = stored.into_result()?;
    show("put", stored.files, stored.bytes, took)?;

    let dataset = client.open(DATASET).await?;
    for (number, shuffle) in [(0, Shuffle::Global), (1, Shuffle::PILES)] {
        let read = epoch::read(out, &dataset, &Epoch::new(number).shuffle(shuffle)).await?;
        ensure!(read.files == u64::from(files), "an epoch gave {} of {files} files", read.files);
        show(&format!("epoch, {shuffle} order"), read.files, read.bytes, read.took)?;
    }

    let (order, start) = (dataset.order(&Epoch::new(2))?, Instant::now());
    let (mut singles, mut bytes) = (0, 0);
    for sample in order.iter().take(SINGLE_READS) {
        bytes += client.read(&format!("{DATASET}/{}", dataset.key(sample))).await?.len() as u64;
        singles += 1;
    }
    show("random, one at a time", singles, bytes, start.elapsed())?;

    compare(&dataset, files).await?;
    note("Every file came back byte for byte.");
    Ok(())
}

async fn compare(dataset: &Dataset, files: u32) -> Result<()> {
    let mut stored = dataset.read_many((0..files).map(path))?;
    for file in 0..files {
        let read = stored.next().await.transpose()?;
        ensure!(
            read.is_some_and(|read| read == contents(file)),
            "{} came back changed",
            path(file)
        );
    }
    Ok(())
}
