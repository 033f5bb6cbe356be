//! `import` and `export`.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueHint};
use phdfs_client::{Archive, ExportOptions, NameEncoding};
use phdfs_common::local_path::{self, split_url};

use super::packing::Packing;
use crate::{
    context::Context,
    output::{note, throughput},
    progress::with_bar,
};

fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// The options of every command that reads archives.
#[derive(Args)]
pub struct Unpacking {
    /// The encoding of names that do not state their own, such as gbk, shift_jis, cp437 or utf-8
    #[arg(long, value_name = "ENCODING", help_heading = "Archives")]
    name_encoding: Option<NameEncoding>,
    /// The most that each archive may unpack to [default: 512MiB plus 100 times its size]
    #[arg(long, value_name = "SIZE", help_heading = "Archives")]
    max_unpacked: Option<ByteSize>,
    /// The largest window of zstd, xz or LZMA, which takes as much memory [default: 512MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Archives")]
    max_window: Option<ByteSize>,
    /// The `tar -b` that wrote the tars. More zeros in a row count as a hole [default: 20]
    #[arg(long, value_name = "N", help_heading = "Archives")]
    blocking_factor: Option<u32>,
}

impl Unpacking {
    /// The archives that these arguments name.
    pub fn archives(&self, typed: &[PathBuf]) -> Result<Vec<Archive>> {
        let dashes = typed.iter().filter(|path| is_dash(path)).count();
        ensure!(dashes <= 1, "stdin can be read only once");
        ensure!(
            dashes == 0 || !io::stdin().is_terminal(),
            "stdin is a terminal; pipe an archive in"
        );
        Ok(typed.iter().map(|path| self.archive(path)).collect())
    }

    fn archive(&self, path: &Path) -> Archive {
        let mut archive = match is_dash(path) {
            true => Archive::stream("stdin", io::stdin()),
            false => path.into(),
        };
        if let Some(encoding) = self.name_encoding {
            archive = archive.name_encoding(encoding);
        }
        if let Some(size) = self.max_unpacked {
            archive = archive.max_unpacked_bytes(size.as_u64());
        }
        if let Some(size) = self.max_window {
            archive = archive.max_window_bytes(size.as_u64());
        }
        if let Some(blocks) = self.blocking_factor {
            archive = archive.blocking_factor(blocks);
        }
        archive
    }
}

/// Store the files of tar or zip archives, without unpacking them to disk, or the rows of tables
///
/// Any part of a split archive stands for all of it. A tar may be compressed with gzip, zstd, xz or
/// bzip2. A link to a file in the archive is stored
/// as a copy, and any other link is named. Running it again finishes an interrupted run.
#[derive(Args)]
pub struct Import {
    /// Archives or tables on this machine, archives at s3:// or hdfs:// URLs, or - for one on stdin
    #[arg(required = true, value_name = "FILE", value_hint = ValueHint::AnyPath)]
    archives: Vec<OsString>,
    /// /dataset or /dataset/dir, which is created
    target: String,
    /// The files are JSONL, CSV or Parquet, to be read with phdfs.Rows
    #[arg(long, conflicts_with_all = ["pile_by", "groups", "fields", "include", "exclude"])]
    rows: bool,
    #[command(flatten)]
    packing: Packing,
    #[command(flatten)]
    unpacking: Unpacking,
}

impl Import {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let resolve = |typed: &OsString| match typed.to_str().and_then(split_url) {
            Some(_) if !self.rows => Ok(typed.into()),
            _ => local_path::resolve(typed.as_ref())
                .map_err(|why| anyhow!("invalid path {typed:?}: {why}")),
        };
        let typed: Vec<_> = self.archives.iter().map(resolve).collect::<Result<_>>()?;
        let archives = self.unpacking.archives(&typed)?;
        // A forgotten target would otherwise make a dataset of the last shard's path.
        ensure!(
            !Path::new(&self.target).is_file(),
            "{:?} is a file on this machine; the last argument is the target, such as /dataset",
            self.target
        );
        let (options, client) = (self.packing.options(&self.target)?, cx.client().await?);
        let import = async |progress| match self.rows {
            true => client.import_rows(archives, &self.target, options.progress(progress)).await,
            false => client.import(archives, &self.target, options.progress(progress)).await,
        };
        let (report, took) = with_bar("Importing", import).await?;
        cx.out.report("Stored", &report, took)
    }
}

/// Write a stored directory's contents as a tar, which WebDataset can read too
///
/// All files come from one version of the dataset, and a sample's files are side by side.
#[derive(Args)]
pub struct Export {
    /// /dataset, /dataset@snapshot, or a path in either
    source: String,
    /// The tar to write, in place of any file there: a local path, an s3:// URL, or - for stdout
    #[arg(value_name = "FILE.tar", value_hint = ValueHint::AnyPath)]
    dest: OsString,
}

impl Export {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let is_piped = is_dash(self.dest.as_ref());
        ensure!(!is_piped || !io::stdout().is_terminal(), "stdout is a terminal; redirect it");
        let (client, options) = (cx.client().await?, ExportOptions::default());
        if !is_piped {
            let export =
                |progress| client.export(&self.source, &self.dest, options.progress(progress));
            let (report, took) = with_bar("Exporting", export).await?;
            return cx.out.report("Exported", &report, took);
        }
        // A handle of its own, since `Output` holds the lock on stdout.
        let stdout = std::fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let export = |progress| client.export_to(&self.source, stdout, options.progress(progress));
        let (report, took) = with_bar("Exporting", export).await?;
        note(format_args!("Exported {}", throughput(report.files, report.bytes, took)));
        Ok(())
    }
}
