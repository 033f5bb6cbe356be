//! Stalls when a datanode or the leader is killed.

use anyhow::{Result, bail};

use crate::{Options, report::Report};

pub fn run(_: &Options, _: &mut Report) -> Result<()> {
    bail!("this suite is not built yet")
}
