//! `ls`, `stat` and `cat`.

use std::fmt::{self, Display};

use anyhow::Result;
use bytesize::ByteSize;
use clap::{ArgAction, Args};
use phdfs_client::Entry;
use serde_json::{Value, json};

use crate::{context::Context, output, wildcards};

/// `-h` as `ls` and `du` have it everywhere, which leaves help only its long form.
#[derive(Args)]
pub struct Sizes {
    /// Print sizes like 4.2 MiB
    #[arg(short = 'h', long)]
    human_readable: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
}

impl Sizes {
    pub fn show(&self, bytes: u64) -> String {
        if self.human_readable { ByteSize(bytes).to_string() } else { bytes.to_string() }
    }
}

/// An entry's `type` in JSON.
pub fn kind(entry: &Entry) -> &'static str {
    if entry.is_dir { "dir" } else { "file" }
}

fn checksum(entry: &Entry) -> Option<String> {
    entry.crc32c.map(|crc| format!("{crc:08x}"))
}

pub fn as_json(entry: &Entry) -> Value {
    json!({
        "path": entry.path,
        "type": kind(entry),
        "size": entry.size,
        "mtime": output::time(entry.mtime).to_string(),
        "mode": format!("{:04o}", entry.mode),
        "crc32c": checksum(entry),
        "blake3": entry.hash.map(|hash| hash.to_string()),
    })
}

/// Like `drwxr-xr-x`.
fn permissions(entry: &Entry) -> String {
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let bits = bits.map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' });
    std::iter::once(if entry.is_dir { 'd' } else { '-' }).chain(bits).collect()
}

/// List directories
#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Ls {
    /// Directories or files, which may have quoted wildcards; / lists the datasets
    #[arg(default_value = "/")]
    paths: Vec<String>,
    /// List everything below them
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Print only the paths
    #[arg(short = 'C', long)]
    paths_only: bool,
    /// Print modes, sizes and mtimes, as is the default
    #[arg(short, short_alias = 'a')]
    long: bool,
    #[command(flatten)]
    sizes: Sizes,
}

impl Ls {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        for path in &wildcards::paths(&client, &self.paths).await? {
            let listing =
                if self.recursive { client.walk(path).await } else { client.list(path).await };
            let Some(mut listing) = cx.out.attempt(listing)? else { continue };
            while let Some(entry) = cx.out.attempt(listing.next().await.transpose())?.flatten() {
                cx.out.row(|| as_json(&entry), self.line(&entry))?;
            }
        }
        Ok(())
    }

    fn line(&self, entry: &Entry) -> impl Display {
        fmt::from_fn(move |f| {
            if !self.paths_only {
                let (size, mtime) = (self.sizes.show(entry.size), output::time(entry.mtime));
                write!(f, "{} {size:>12} {mtime} ", permissions(entry))?;
            }
            f.write_str(&entry.path)
        })
    }
}

/// Describe files and directories
#[derive(Args)]
pub struct Stat {
    /// Files or directories
    #[arg(required = true)]
    paths: Vec<String>,
}

impl Stat {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let (client, out) = (cx.client().await?, &cx.out);
        for path in &self.paths {
            let Some(entry) = out.attempt(client.stat(path).await)? else { continue };
            out.row(|| as_json(&entry), &entry.path)?;
            out.text(format_args!("  type    {}", kind(&entry)))?;
            out.text(format_args!("  size    {}", entry.size))?;
            out.text(format_args!("  mtime   {}", output::time(entry.mtime)))?;
            out.text(format_args!("  mode    {:04o} ({})", entry.mode, permissions(&entry)))?;
            if let Some(crc) = checksum(&entry) {
                out.text(format_args!("  crc32c  {crc}"))?;
            }
            if let Some(hash) = entry.hash {
                out.text(format_args!("  blake3  {hash}"))?;
            }
        }
        Ok(())
    }
}

/// Write files to stdout, one after the other
#[derive(Args)]
pub struct Cat {
    /// Files
    #[arg(required = true)]
    paths: Vec<String>,
}

impl Cat {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        for path in &self.paths {
            let Some(mut chunks) = cx.out.attempt(client.stream(path).await)? else { continue };
            while let Some(chunk) = cx.out.attempt(chunks.next().await.transpose())?.flatten() {
                cx.out.bytes(&chunk.data)?;
            }
        }
        Ok(())
    }
}
