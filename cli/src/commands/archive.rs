//! `import` and `export`.

use std::{
    io::{self, IsTerminal},
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Result, ensure};
use clap::Args;
use phdfs_client::{Archive, ExportOptions, Progress};

use super::packing::Packing;
use crate::{
    context::Context,
    output::{note, throughput},
    progress::Bar,
};

fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// The archives that these arguments name.
pub fn archives(typed: &[PathBuf]) -> Result<Vec<Archive>> {
    let dashes = typed.iter().filter(|path| is_dash(path)).count();
    ensure!(dashes <= 1, "stdin can be read only once");
    ensure!(dashes == 0 || !io::stdin().is_terminal(), "stdin is a terminal; pipe an archive in");
    let archive = |path: &PathBuf| match is_dash(path) {
        true => Archive::stream("stdin", io::stdin()),
        false => path.into(),
    };
    Ok(typed.iter().map(archive).collect())
}

/// Store the files of tar or zip archives, without unpacking them to disk
///
/// A tar may be compressed with gzip, zstd, xz or bzip2. A link to a file in the archive is stored
/// as a copy, and any other link is named. Running it again finishes an interrupted run.
#[derive(Args)]
pub struct Import {
    /// Archives on this machine, or - for stdin
    #[arg(required = true, value_name = "ARCHIVE")]
    archives: Vec<PathBuf>,
    /// /dataset or /dataset/dir, which is created
    target: String,
    #[command(flatten)]
    packing: Packing,
}

impl Import {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let archives = archives(&self.archives)?;
        // A forgotten target would otherwise make a dataset of the last shard's path.
        ensure!(
            !Path::new(&self.target).is_file(),
            "{:?} is a file on this machine; the last argument is the target, such as /dataset",
            self.target
        );
        let (progress, start) = (Progress::default(), Instant::now());
        let options = self.packing.options(&self.target)?.progress(progress.clone());
        let client = cx.client().await?;
        let bar = Bar::follow("Importing", &progress);
        let report = client.import(archives, &self.target, options).await?;
        drop(bar);
        cx.out.report("Stored", &report, start.elapsed())
    }
}

/// Write a stored directory's contents as a tar, which WebDataset can read too
///
/// All files come from one version of the dataset, and a sample's files are side by side.
#[derive(Args)]
pub struct Export {
    /// /dataset, /dataset@snapshot, or a path in either
    source: String,
    /// The tar to write, in place of any file there, or - for stdout
    #[arg(value_name = "FILE.tar")]
    dest: PathBuf,
}

impl Export {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let is_piped = is_dash(&self.dest);
        ensure!(!is_piped || !io::stdout().is_terminal(), "stdout is a terminal; redirect it");
        let (progress, start) = (Progress::default(), Instant::now());
        let options = ExportOptions::default().progress(progress.clone());
        let client = cx.client().await?;
        let bar = Bar::follow("Exporting", &progress);
        if !is_piped {
            let report = client.export(&self.source, &self.dest, options).await?;
            drop(bar);
            return cx.out.report("Exported", &report, start.elapsed());
        }
        // A handle of its own, since `Output` holds the lock on stdout.
        let stdout = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let report = client.export_to(&self.source, stdout, options).await?;
        drop(bar);
        note(format_args!("Exported {}", throughput(report.files, report.bytes, start.elapsed())));
        Ok(())
    }
}
