//! `slot`.

use anyhow::{Result, bail};
use clap::Args;

use crate::context::Context;

/// Not built yet
#[derive(Args)]
pub struct Slot {}

impl Slot {
    pub async fn run(self, _: &Context) -> Result<()> {
        bail!("this command is not built yet")
    }
}
