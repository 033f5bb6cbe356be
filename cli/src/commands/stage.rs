//! `stage`.

use anyhow::{Result, bail};
use clap::Args;

use crate::context::Context;

/// Not built yet
#[derive(Args)]
pub struct Stage {}

impl Stage {
    pub async fn run(self, _: &Context) -> Result<()> {
        bail!("this command is not built yet")
    }
}

/// Not built yet
#[derive(Args)]
pub struct Pack {}

impl Pack {
    pub async fn run(self, _: &Context) -> Result<()> {
        bail!("this command is not built yet")
    }
}
