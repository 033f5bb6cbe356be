//! Epochs through a slot, beside its S3 source and beside a stored copy of the same files.

use std::time::Instant;

use anyhow::{Result, ensure};
use phdfs_client::acceleration::{DatasetOptions, SlotOptions, SlotState};

use super::alternate;
use crate::{
    Options,
    contestants::{
        phdfs::{Phdfs, Task},
        s3::{BUCKET, S3},
    },
    job::Measured,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    workload::Workload,
};

/// Makes a view of the bucket, and gives the seconds until its slot has all that it can hold.
fn load(phdfs: &Phdfs, name: &str, capacity_bytes: u64, expected: SlotState) -> Result<f64> {
    phdfs.with_client(async |client| {
        client.create_accelerator(name, capacity_bytes, &[]).await?;
        let options = DatasetOptions::default().source(format!("s3://{BUCKET}"));
        let start = Instant::now();
        client.create_dataset(&format!("/{name}"), options.slot(SlotOptions::new(name))).await?;
        let state = client.wait_for_slot(name, |_| false).await?.state;
        ensure!(state == expected, "the slot {name} is {state}");
        Ok(start.elapsed().as_secs_f64())
    })
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let workload = &Workload::prepare(&options.work_dir, 100, 120, 4 << 10)?;
    report.section(format!("{} objects of 4 KiB in S3, through a slot", workload.files()));
    let s3 = S3::start(&options.work_dir, workload)?;
    let phdfs = Phdfs::start(&s3.with_access(&options.phdfs)?, &options.work_dir)?;
    let seconds = load(&phdfs, "whole", workload.bytes(), SlotState::Loaded)?;
    ensure!(s3.requests()? >= workload.files() as u64, "the server has missed requests");
    load(&phdfs, "quarter", workload.bytes() / 4, SlotState::Full)?;
    phdfs.measure("/stored", workload, Task::Put)?;

    // Each with the requests that the source got meanwhile.
    let epoch = |dataset, number| {
        let before = s3.requests()?;
        let task = Task::epoch("global", number);
        Ok((phdfs.measure(dataset, workload, task)?, s3.requests()? - before))
    };
    for dataset in ["/whole", "/quarter", "/stored"] {
        epoch(dataset, 0)?;
    }
    let [direct, whole, quarter, stored] = alternate(
        options,
        [
            &|run| Ok((s3.read(workload, run)?, 0)),
            &|run| epoch("/whole", run + 1),
            &|run| epoch("/quarter", run + 1),
            &|run| epoch("/stored", run + 1),
        ],
    )?;
    let speed = |turns: &[(Measured, u64)]| Series::of(turns, |turn| turn.0.files_per_second());
    report.figure(
        "listing and loading, files/s",
        &[workload.files() as f64 / seconds].into_iter().collect(),
    );
    report.figure("S3 with 16 connections, files/s", &speed(&direct));
    report.figure("loaded slot, files/s", &speed(&whole));
    report.figure("stored dataset, files/s", &speed(&stored));
    report.figure("slot of 25%, files/s", &speed(&quarter));
    report.figure("loaded slot over stored dataset", &speed(&whole).over(&speed(&stored)));
    report.target("loaded slot over S3", &speed(&whole).over(&speed(&direct)), AtLeast(20.0));
    let requests = Series::of(&whole, |_| whole.iter().map(|turn| turn.1).sum::<u64>() as f64);
    report.target("requests to S3 in all its epochs", &requests, AtMost(0.0));
    report.target("slot of 25% over S3", &speed(&quarter).over(&speed(&direct)), AtLeast(1.2));
    // Each request fetches one whole object.
    let share = Series::of(&quarter, |turn| turn.1 as f64 / workload.files() as f64);
    report.target("slot of 25%: share of bytes from S3", &share, AtMost(0.8));
    Ok(())
}
