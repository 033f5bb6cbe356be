//! Rows, token windows and a mix into Python, beside other loaders on an S3 server.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
};

use anyhow::Result;
use tempfile::TempDir;

use super::{
    DATASET, outcome, script_on,
    turns::{Peer, Stage, Turns},
    warm,
};
use crate::{
    Options,
    contestants::phdfs::Phdfs,
    job::Measured,
    process,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    suites::{Cache, alternate},
    workload::Workload,
};

/// phdfs gets each workload as this many files. For the mix, each is a source.
const FILES: usize = 100;
const FEW_ROWS: usize = 400_000;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let stage = Stage::start(options)?;
    let rows = Workload::prepare(&options.work_dir, 1000, 263, 1 << 10)?;
    let turns = stage.turns(&rows)?;
    store(options, &turns, "parquet", &["import", "--rows"])?;
    report.section("First epoch into Python, rows of 1 KiB");
    compare(options, report, &turns, ["phdfs-rows", "litdata", "streaming"])?;
    mix(options, report, &turns)?;
    drop(turns);

    let windows = Workload::small(&options.work_dir)?;
    let turns = stage.turns(&windows)?;
    store(options, &turns, "bin", &["put"])?;
    report.section("First epoch into Python, windows of 2,048 tokens");
    compare(options, report, &turns, ["phdfs-windows", "litdata-windows", "streaming-windows"])?;
    growth(options, report, &turns.phdfs)
}

fn store(options: &Options, turns: &Turns, format: &str, command: &[&str]) -> Result<()> {
    let dir = TempDir::new_in(&options.work_dir)?;
    turns.pack(format, FILES, turns.files.files() / FILES, dir.path())?;
    let files = dir.path().read_dir()?.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    let sources = if command == ["put"] { vec![dir.path().to_owned()] } else { files };
    process::run(turns.phdfs.command().args(command).args(sources).arg(DATASET)).map(drop)
}

fn ours(turns: &Turns, loader: &str, run: u64) -> Result<Measured> {
    warm(turns.phdfs.dir())?;
    turns.take(Cache::Warm, (loader, DATASET), &[turns.forgetting()], run)
}

fn compare(
    options: &Options,
    report: &mut Report,
    turns: &Turns,
    [own, litdata, streaming]: [&'static str; 3],
) -> Result<()> {
    let peer = |loader, shards| Peer { loader, shards, files_each: 16_384, settings: &[] };
    let runs = alternate(
        options,
        [&|run| ours(turns, own, run), &|run| turns.take_peers(&peer(litdata, 16), run), &|run| {
            turns.take_peers(&peer(streaming, 4), run)
        }],
    )?;
    let rates = runs.each_ref().map(|runs| Series::of(runs, Measured::files_per_second));
    report.bars(own, "samples/s", ["phdfs", "LitData", "Streaming"].iter().zip(rates.clone()));
    let [own, litdata, streaming] = rates;
    report.target(
        "over the better peer",
        &own.over(&litdata).min(&own.over(&streaming)),
        AtLeast(1.5),
    );
    report.target(
        "bytes fetched over used",
        &Series::of(&runs[0], Measured::fetched_share),
        AtMost(1.1),
    );
    Ok(())
}

fn mix(options: &Options, report: &mut Report, turns: &Turns) -> Result<()> {
    report.section(format!("The same rows as a mix of {FILES} sources"));
    let [single, mixed] = alternate(
        options,
        [&|run| ours(turns, "phdfs-rows", run), &|run| ours(turns, "phdfs-mix", run)],
    )?;
    let once_open = |turn: &Measured| turn.longer_by(-turn.open_seconds).files_per_second();
    let [single_rate, mixed_rate] = [&single, &mixed].map(|runs| Series::of(runs, once_open));
    report.figure("one source once open, rows/s", &single_rate);
    report.figure("the mix once open, rows/s", &mixed_rate);
    report.figure("opening the mix, s", &Series::of(&mixed, |turn| turn.open_seconds));
    report.target("the mix over one source", &mixed_rate.over(&single_rate), AtLeast(0.85));
    Ok(())
}

/// Rows of about 100 bytes, so that what each row costs shows.
fn write_jsonl(path: &Path, rows: usize) -> Result<()> {
    let (mut file, mut random) = (BufWriter::new(File::create(path)?), fastrand::Rng::with_seed(0));
    for number in 0..rows {
        let text: String = (0..80).map(|_| random.alphabetic()).collect();
        writeln!(file, r#"{{"id": {number}, "text": "{text}"}}"#)?;
    }
    Ok(file.flush()?)
}

fn growth(options: &Options, report: &mut Report, phdfs: &Phdfs) -> Result<()> {
    report.section(format!("{FEW_ROWS} rows, and ten times as many"));
    let dir = TempDir::new_in(&options.work_dir)?;
    let path = |rows: usize| dir.path().join(format!("{rows}.jsonl"));
    [FEW_ROWS, 10 * FEW_ROWS].into_iter().try_for_each(|rows| write_jsonl(&path(rows), rows))?;
    let turn = |rows: usize, run: u64| {
        let dataset = format!("/rows-{rows}-{run}");
        warm(dir.path())?;
        let seconds = process::time(
            phdfs.command().args(["import", "--rows"]).arg(path(rows)).arg(&dataset),
        )?;
        Ok([seconds, outcome(script_on(options, phdfs, "row_memory.py").arg(&dataset))?])
    };
    let [few, many] =
        alternate(options, [&|run| turn(FEW_ROWS, run), &|run| turn(10 * FEW_ROWS, run)])?;
    // A worker's memory varies by a MiB or two from run to run.
    for (at, name, bound) in [(0, "import, s", 10.0), (1, "a worker's memory, MiB", 1.02)] {
        let [few, many] = [&few, &many].map(|runs| Series::of(runs, |turn| turn[at]));
        report.figure(&format!("few rows: {name}"), &few);
        report.figure(&format!("many rows: {name}"), &many);
        report.target(&format!("many over few: {name}"), &many.over(&few), AtMost(bound));
    }
    Ok(())
}
