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
//! | Read epochs | [`Client::open`], [`Dataset::epoch`], [`Epoch`]; [`training`] for batches, joins, rows, token windows, mixes and balancing |
//! | Read by path | [`Client::read_many`] if the paths are known, and otherwise [`Client::read`] |
//! | Copy files out | [`Client::get`], [`Client::export`], [`Client::stage`] |
//! | Change the tree | [`Client::list`], [`Client::rename`], [`Client::remove_all`], [`Client::create_snapshot`] |
//! | Change a dataset safely | [`Client::sync`], [`Client::atomic_writer`], [`Client::log`], [`Client::diff`], [`Client::restore`], [`Client::undelete`] |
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
//! `sources` lets [`Client::put_url`] read `s3://` and `hdfs://`, and `parquet` lets
//! [`Client::import_rows`] read Parquet. The items that these pages hide are
//! for phdfs's own crates, and may change in any version.

#[cfg(doctest)]
#[doc = include_str!("../../docs/recipes/rust.md")]
struct Manual;

// A module uses only those that are declared above it here. `tests/floors.rs` checks that.

// Floor 0: what everything needs.
mod error;

mod config;
mod report;
mod retry;
mod stats;

// Floor 1: pure functions.
mod compression;
mod filter;
mod order;
mod paths;

mod fields;

mod layout;

// Floor 2: nodes, outside sources, local files, a version's file list, and files of rows.
mod cluster;
mod local_files;
mod manifest;

mod external;
mod row_file;

// Floor 3: moving bytes.
mod fetch;

mod connection;
mod local_copy;

mod write;

// Floor 4: open datasets, and the tree.
mod dataset;
mod namespace;
mod prefetch;

// Floor 5: whole jobs.
pub mod acceleration;
mod admin;
mod repile;
pub mod training;
mod transfer;

// Floor 6: the entry points.
mod client;
pub mod staging;

pub mod blocking;
mod opaque;

/// What the worker, the gateway and the command line need beyond a user's API.
#[doc(hidden)]
pub mod internal {
    pub use crate::{
        admin::{Finding, Verdict, diagnose},
        client::{KeyHolder, KeyHolders},
        cluster::{Namenodes, Pages, distance},
        connection::Connection,
        dataset::{ManifestCache, ManifestSource},
        error::Detail,
        external::{Address, Contents, Object, OnOutage, Source},
        layout::arrange,
        write::{GatewayFile, SparePiles, outline},
    };
}

pub use admin::{
    AccessKey, BlockProblem, ClusterStatus, DatanodeStatus, Health, NamenodeStatus, NewUser,
    Recovered, Redundancy, Replica, RevokedCertificate, User, Verification,
};
pub use bytes::Bytes;
#[doc(hidden)]
pub use client::Pause;
pub use client::{Client, StoredFile};
pub use config::Config;
pub use dataset::{
    ClassMix, Dataset, DirInfo, FileInfo, OpenOptions, Sample, Samples, SizeClass, Survey,
};
pub use error::{Error, ErrorKind, Result};
pub use fetch::{Chunk, Chunks, Files};
pub use fields::{Field, Fields};
pub use filter::Filter;
pub use layout::{Grouping, Groups, Layout};
pub use namespace::{
    Access, DatasetInfo, DeletedDataset, Entry, Listing, LogEntry, Right, Snapshot, Unfinished,
    Usage,
};
pub use order::{Epoch, Order, Shuffle, Split};
pub use phdfs_common::content_hash::ContentHash;
pub use prefetch::Reader;
pub use repile::{CompactOptions, Emptied, Lesson, RepileOptions, Repiled};
pub use report::{Checked, Difference, FileChange, Progress, Report};
pub use stats::Stats;
pub use transfer::ParityFile;
pub use transfer::{
    Archive, BlockEntry, BlockFile, CopyOptions, ExportOptions, GetOptions, NameEncoding,
    PutOptions, SyncOptions, extract_blocks, find_blocks,
};
pub use write::{FileWriter, Metadata, WriteOptions, Writer};
