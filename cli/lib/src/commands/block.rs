//! `block inspect` and `block extract`, which need no cluster.

use std::{path::PathBuf, time::Instant};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Subcommand;
use phdfs_client::{BlockEntry, BlockFile, ParityFile, extract_blocks, find_blocks};
use serde_json::json;

use crate::{
    context::Context,
    output::{self, Output, count},
};

/// Look into a datanode's block files, with no cluster
#[derive(Subcommand)]
pub enum Block {
    /// List a block's files, and verify their checksums
    Inspect {
        /// A .blk file, or a directory to search for them
        file: PathBuf,
    },
    /// Unpack a block's files, under the paths they were written with
    ///
    /// A file larger than a pile may span blocks, so give a directory that holds them all. Blocks
    /// that are absent or damaged are rebuilt from the parity blocks there.
    Extract {
        /// A .blk file, or a directory to search for them
        file: PathBuf,
        /// Where the files land. Nothing there is overwritten
        #[arg(default_value = ".")]
        dest: PathBuf,
        /// Take only the blocks that were written to this dataset
        #[arg(long, value_name = "/DATASET")]
        dataset: Option<String>,
    },
}

impl Block {
    pub async fn run(self, cx: &Context) -> Result<()> {
        match self {
            Self::Inspect { file } => {
                for path in find_blocks(&file)? {
                    if let Some(parity) = ParityFile::open(&path) {
                        inspect_parity(&cx.out, &parity)?;
                    } else if let Some(block) = cx.out.attempt(BlockFile::open(path))? {
                        inspect(&cx.out, &block)?;
                    }
                }
                Ok(())
            }
            Self::Extract { file, dest, dataset } => {
                let (start, mut blocks) = (Instant::now(), find_blocks(&file)?);
                if let Some(dataset) = dataset {
                    let name = format!("/{}", dataset.trim_matches('/'));
                    blocks.retain(|path| match BlockFile::open(path) {
                        Ok(block) if block.dataset() != name => {
                            // A damaged header may hide that it is one of those wanted.
                            block.damage().into_iter().for_each(|error| cx.out.fail(error));
                            false
                        }
                        // One that cannot be opened stays, to be named as a failure.
                        Err(_) => {
                            ParityFile::open(path).is_none_or(|parity| parity.dataset == name)
                        }
                        Ok(_) => true,
                    });
                    anyhow::ensure!(!blocks.is_empty(), "{file:?} holds no block of {name}");
                }
                let report = extract_blocks(&blocks, &dest)?;
                cx.out.report("Extracted", &report, start.elapsed())
            }
        }
    }
}

fn inspect_parity(out: &Output, parity: &ParityFile) -> Result<()> {
    let ParityFile { id, dataset, data_blocks, parity_blocks, is_sound, .. } = parity;
    if !is_sound {
        out.fail(format_args!("parity block {id} does not match its checksum"));
    }
    let json = || json!({ "block": id, "dataset": dataset, "data_blocks": data_blocks, "parity_blocks": parity_blocks, "sound": is_sound });
    out.row(
        json,
        format_args!("Block {id} of dataset {dataset}: parity for {}", data_blocks.join(", ")),
    )
}

fn inspect(out: &Output, block: &BlockFile) -> Result<()> {
    let (id, dataset, cluster) = (block.id(), block.dataset(), block.cluster());
    out.text(format_args!("Block {id} of cluster {cluster}, dataset {dataset}"))?;
    block.damage().into_iter().for_each(|error| out.fail(error));
    for pile in block.piles() {
        let Some(entries) = out.attempt(pile)? else { continue };
        if let Some(BlockEntry { pile, .. }) = entries.first() {
            let bytes = ByteSize(entries.iter().map(|entry| entry.size).sum());
            let files = entries.iter().filter(|entry| !entry.is_dictionary);
            let files = count(files.count() as u64, "file");
            out.text(format_args!("Pile {pile}: {files}, {bytes}"))?;
        }
        for own in entries {
            let BlockEntry {
                pile, entry, size, stored_size, offset, is_last, mtime, is_sound, ..
            } = own;
            let path = if own.is_dictionary { "(dictionary)".into() } else { own.path };
            if !is_sound {
                out.fail(format_args!("{path} in block {id} does not match its checksum"));
            }
            let mtime = output::time(mtime).to_string();
            let json = || {
                json!({
                    "block": id, "dataset": dataset, "pile": pile, "entry": entry, "path": path,
                    "size": size, "offset": offset, "last": is_last, "mtime": mtime,
                    "sound": is_sound, "stored_size": stored_size, "dictionary": own.is_dictionary,
                })
            };
            let is_whole = offset == 0 && is_last;
            let mut piece = if is_whole { String::new() } else { format!(" (from byte {offset})") };
            if stored_size < size {
                piece += &format!(" (compressed to {stored_size})");
            }
            out.row(json, format_args!("{entry:>6} {size:>8} {mtime} {path}{piece}"))?;
        }
    }
    Ok(())
}
