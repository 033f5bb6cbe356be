//! `completions`.

use anyhow::Result;
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::{Cli, context::Context};

/// Print a script that makes a shell complete phdfs's commands and options
#[derive(Args)]
pub struct Completions {
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub async fn run(self, cx: &Context) -> Result<()> {
        // Straight to stdout, a closed pipe would make it panic.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "phdfs", &mut script);
        cx.out.bytes(&script)
    }
}
