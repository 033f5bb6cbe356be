//! Staging beside tar, and the node cache.

use anyhow::{Result, bail};

use crate::{Options, report::Report};

pub fn run(_: &Options, _: &mut Report) -> Result<()> {
    bail!("this suite is not built yet")
}
