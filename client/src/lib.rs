//! The client of phdfs, a distributed store for deep-learning datasets.
//!
//! ```no_run
//! use phdfs_client::{Client, Config, Epoch, PutOptions};
//!
//! # async fn train() -> phdfs_client::Result<()> {
//! let client = Client::connect(Config::load("client.toml")?).await?;
//! client.put("./imagenet", "/imagenet", PutOptions::default()).await?.into_result()?;
//!
//! let dataset = client.open("/imagenet").await?;
//! let mut samples = dataset.epoch(&Epoch::new(0).seed(7).rank(0, 8))?;
//! while let Some(sample) = samples.next().await {
//!     let sample = sample?;
//!     println!("{}: {} bytes", sample.key(), sample.data().len());
//! }
//! # Ok(()) }
//! ```
//!
//! [`blocking`] offers the same to programs without an async runtime.

pub mod acceleration;
mod access;
mod backup;
mod block_files;
pub mod blocking;
mod client;
mod config;
mod dataset;
mod error;
mod fields;
mod filter;
mod groups;
mod health;
mod layout;
mod manifest;
mod namenodes;
mod namespace;
mod operations;
mod order;
mod outside;
mod prefetch;
mod read;
mod recover;
mod repile;
mod retry;
mod source;
pub mod staging;
mod stats;
mod stored_file;
mod trace;
pub mod training;
mod transfer;
mod users;
mod verify;
#[doc(hidden)]
pub mod worker;
mod write;

pub use access::{Access, Right};
pub use block_files::{BlockEntry, BlockFile, extract_blocks, find_blocks};
pub use bytes::Bytes;
pub use client::Client;
pub use config::Config;
pub use dataset::{
    ClassMix, Dataset, DirInfo, FileInfo, OpenOptions, Sample, Samples, SizeClass, Survey,
};
pub use error::{Error, ErrorKind, Result};
pub use fields::{Field, Fields};
pub use filter::Filter;
pub use groups::Groups;
pub use health::{BlockProblem, ClusterStatus, DatanodeStatus, Health, NamenodeStatus};
pub use layout::{Grouping, Layout};
pub use namespace::{DatasetInfo, Entry, Listing, Snapshot, Usage};
pub use order::{Epoch, Order, Shuffle};
pub use prefetch::{Chunk, Chunks, Files, Reader};
pub use recover::Recovered;
pub use repile::{CompactOptions, Emptied, Lesson, RepileOptions, Repiled};
pub use stats::Stats;
pub use stored_file::StoredFile;
pub use transfer::{Archive, ExportOptions, GetOptions, Progress, PutOptions, Report};
pub use users::{NewUser, User};
pub use verify::Verification;
pub use write::{FileWriter, Metadata, WriteOptions, Writer};
