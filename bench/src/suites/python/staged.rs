//! An epoch from a staged copy into Python, beside local files and LMDB.

use std::collections::BTreeMap;

use anyhow::Result;
use tempfile::TempDir;

use super::{outcome, script};
use crate::{
    Options,
    report::{Bound::AtLeast, Report, Series},
};

const SAMPLES: usize = 100_000;
const SAMPLE_KIB: usize = 4;

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    report.section(format!("An epoch of {SAMPLES} samples of {SAMPLE_KIB} KiB into Python, warm"));
    let (scratch, mut command) =
        (TempDir::new_in(&options.work_dir)?, script(options, "staged.py"));
    command.arg(&options.phdfs).arg(scratch.path()).arg(format!("--rounds={}", options.runs));
    command.args([format!("--samples={SAMPLES}"), format!("--size={}", SAMPLE_KIB << 10)]);
    let rates: BTreeMap<String, Series> = outcome(&mut command)?;
    for (reader, runs) in &rates {
        report.figure(&format!("{reader}, samples/s"), runs);
    }
    let over_files = |reader: &str| rates[reader].over(&rates["local files"]);
    report.figure("LMDB over local files", &over_files("LMDB"));
    report.target("staged over local files", &over_files("staged, phdfs loader"), AtLeast(4.0));
    Ok(())
}
