//! A dataset of a hundred million files, and a job of thousands of ranks.

mod files;
mod ranks;

use anyhow::Result;

use crate::{Options, report::Report};

/// `PHDFS_LOT_FILES` sets a hundredth of the files, or with 0 leaves them out, to try a change.
pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let lot_files = std::env::var("PHDFS_LOT_FILES").map_or(Ok(1_000_000), |text| text.parse())?;
    if lot_files > 0 {
        files::run(options, lot_files, report)?;
    }
    ranks::run(options, report)
}
