//! The client of phdfs, a distributed store for deep-learning datasets: millions of small files,
//! written once and read many times in shuffled order.
//!
//! A [`Client`] is async, on tokio. [`blocking`] offers the same to programs without a runtime.
//!
//! # With a cluster
//!
//! Start one with `phdfs dev --dir DIR`, and set `PHDFS_CONFIG` to `DIR/client.toml`. This is
//! `examples/tour.rs`, which the tests run against such a cluster.
//!
#![doc = concat!("```no_run\n", include_str!("../examples/tour.rs"), "```")]
//!
//! # Without one
//!
//! A folder or an archive can be packed into a [staged copy](staging) on this machine, which is
//! read as a cluster's dataset is. Here [`Fields`] make each image and its label one sample.
//!
//! ```
//! use phdfs_client::{Dataset, Epoch, Fields, OpenOptions, PutOptions, staging};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (folder, copy) = (tempfile::tempdir()?, tempfile::tempdir()?);
//! for animal in ["cat", "dog", "emu"] {
//!     std::fs::write(folder.path().join(format!("{animal}.jpg")), b"pixels")?;
//!     std::fs::write(folder.path().join(format!("{animal}.txt")), animal)?;
//! }
//! let fields = Fields::parse(["image={}.jpg", "label={}.txt"])?;
//! let packed = staging::pack([folder.path()], &copy, PutOptions::default().fields(fields)).await?;
//! packed.report.into_result()?;
//!
//! let url = format!("file://{}", copy.path().display());
//! let dataset = Dataset::open_staged(&url, OpenOptions::default()).await?;
//! assert_eq!((dataset.len(), dataset.file_count()), (3, 6));
//!
//! let mut samples = dataset.epoch(&Epoch::new(0).seed(7))?;
//! while let Some(sample) = samples.next().await.transpose()? {
//!     assert!(sample.field("label").eq([sample.key()]));
//! }
//! # Ok(()) }
//! ```
//!
//! # Where to look
//!
//! | to | use |
//! |---|---|
//! | Store files | [`Client::put`], [`Client::import`], [`Writer`]; [`Layout`] and [`Fields`] decide what shares a pile |
//! | Read epochs | [`Client::open`], [`Dataset::epoch`], [`Epoch`]; [`training`] for batches, joins and balancing |
//! | Read by path | [`Client::read_many`] if the paths are known, and otherwise [`Client::read`] |
//! | Copy files out | [`Client::get`], [`Client::export`], [`Client::stage`] |
//! | Change the tree | [`Client::list`], [`Client::rename`], [`Client::remove_all`], [`Client::create_snapshot`] |
//! | Make reads faster | [`Client::survey`], [`Client::repile`], [`Config::node_cache`], [`acceleration`] |
//! | Run a cluster | [`Client::status`], [`Client::check`], [`Client::add_user`], [`Client::backup`] |
//!
//! # Errors
//!
//! Act on an [`Error`]'s [kind](ErrorKind), and show its message. What works on many files goes on
//! past one that fails, and names it in a [`Report`]. [`Report::into_result`] makes that an error.
//!
//! # Features
//!
//! `sources` lets [`Client::put_url`] read `s3://` and `hdfs://`. `worker` is for the `phdfs` binary
//! alone, and what it adds may change in any version. So may the items that these pages hide, which
//! are for the Python package.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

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
mod opaque;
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
#[cfg(feature = "worker")]
pub mod worker;
#[cfg(not(feature = "worker"))]
#[allow(dead_code, reason = "it keeps what only a worker uses from counting as dead")]
mod worker;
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
pub use phdfs_common::content_hash::ContentHash;
pub use prefetch::{Chunk, Chunks, Files, Reader};
pub use recover::Recovered;
pub use repile::{CompactOptions, Emptied, Lesson, RepileOptions, Repiled};
pub use stats::Stats;
pub use stored_file::StoredFile;
pub use transfer::{
    Archive, Checked, ExportOptions, GetOptions, NameEncoding, Progress, PutOptions, Report,
};
pub use users::{NewUser, RevokedCertificate, User};
pub use verify::{Replica, Verification};
pub use write::{FileWriter, Metadata, WriteOptions, Writer};
