//! The client for programs without an async runtime. Nothing here may be called from within one.
//!
//! ```no_run
//! use phdfs_client::{Config, Epoch, blocking::Client};
//!
//! let client = Client::connect(Config::from_env()?)?;
//! for sample in client.open("/imagenet")?.epoch(&Epoch::new(0))? {
//!     println!("{}", sample?.key());
//! }
//! # Ok::<(), phdfs_client::Error>(())
//! ```

use std::{
    io::Write,
    ops::{Deref, RangeBounds},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::runtime::Runtime;

use crate::{
    Archive, Bytes, Chunk, Chunks, ClusterStatus, CompactOptions, Config, CopyOptions, DatasetInfo,
    DeletedDataset, Difference, Entry, Epoch, Error, ExportOptions, Files, GetOptions, Health,
    Listing, LogEntry, Metadata, NewUser, OpenOptions, Progress, PutOptions, Recovered, Redundancy,
    RepileOptions, Repiled, Report, Result, RevokedCertificate, Right, Sample, Samples, Stats,
    Survey, SyncOptions, Usage, User, Verification, WriteOptions,
    acceleration::{Accelerator, DatasetOptions, Slot, SlotOptions},
    staging::{StageOptions, Staged},
};

/// An async value, and the runtime that drives it. Use it through the aliases in this module.
#[derive(Clone, Debug)]
pub struct Blocking<T> {
    inner: T,
    runtime: Arc<Runtime>,
}

/// A blocking [`Client`](crate::Client).
pub type Client = Blocking<crate::Client>;
/// A blocking [`Dataset`](crate::Dataset).
pub type Dataset = Blocking<crate::Dataset>;
/// A blocking [`Writer`](crate::Writer).
pub type Writer = Blocking<crate::Writer>;
/// A blocking [`FileWriter`](crate::FileWriter).
pub type FileWriter<'a> = Blocking<crate::FileWriter<'a>>;
/// A blocking [`Reader`](crate::Reader).
pub type Reader = Blocking<crate::Reader>;
/// A blocking [`StoredFile`](crate::StoredFile).
pub type StoredFile = Blocking<crate::StoredFile>;

/// See [`crate::staging::stage`].
pub fn stage(url: &str, dir: impl AsRef<Path>, options: StageOptions) -> Result<Staged> {
    Ok(Blocking::start(crate::staging::stage(url, dir, options))?.inner)
}

/// See [`crate::staging::pack`].
pub fn pack(
    sources: impl IntoIterator<Item: Into<Archive>>,
    dir: impl AsRef<Path>,
    options: PutOptions,
) -> Result<Staged> {
    Ok(Blocking::start(crate::staging::pack(sources, dir, options))?.inner)
}

impl<T> Blocking<T> {
    fn start(making: impl Future<Output = Result<T>>) -> Result<Self> {
        let runtime =
            Runtime::new().map_err(|cause| Error::local("the client's threads", cause))?;
        Ok(Self { inner: runtime.block_on(making)?, runtime: Arc::new(runtime) })
    }

    fn wrap<U>(&self, inner: U) -> Blocking<U> {
        Blocking { inner, runtime: self.runtime.clone() }
    }
}

/// Methods that call the method of the same name. The first word in the brackets says how: `shared`,
/// `mutable` and `owned` wait for it, on that kind of receiver. `wrapped` also makes its result
/// blocking, and `ready` and `try_ready` do only that.
///
/// They are `inline` so that only those that a program calls are compiled. Otherwise every future of
/// the crate would be, here and again in each crate that awaits it.
macro_rules! forward {
    ($type:ident: $(fn $name:ident($how:ident $(, $argument:ident: $kind:ty)*) -> $output:ty;)*) => {$(
        forward! {
            @$how #[doc = concat!("See [`crate::", stringify!($type), "::", stringify!($name), "`].")]
            $name($($argument: $kind),*) -> $output
        }
    )*};
    (@shared #[$doc:meta] $name:ident($($argument:ident: $kind:ty),*) -> $output:ty) => {
        #[$doc]
        #[inline]
        pub fn $name(&self, $($argument: $kind),*) -> Result<$output> {
            self.runtime.block_on(self.inner.$name($($argument),*))
        }
    };
    (@mutable #[$doc:meta] $name:ident($($argument:ident: $kind:ty),*) -> $output:ty) => {
        #[$doc]
        #[inline]
        pub fn $name(&mut self, $($argument: $kind),*) -> Result<$output> {
            self.runtime.block_on(self.inner.$name($($argument),*))
        }
    };
    (@owned #[$doc:meta] $name:ident() -> $output:ty) => {
        #[$doc]
        #[inline]
        pub fn $name(self) -> Result<$output> {
            self.runtime.block_on(self.inner.$name())
        }
    };
    (@wrapped #[$doc:meta] $name:ident($($argument:ident: $kind:ty),*) -> $output:ty) => {
        #[$doc]
        #[inline]
        pub fn $name(&self, $($argument: $kind),*) -> Result<$output> {
            Ok(self.wrap(self.runtime.block_on(self.inner.$name($($argument),*))?))
        }
    };
    (@ready #[$doc:meta] $name:ident($($argument:ident: $kind:ty),*) -> $output:ty) => {
        #[$doc]
        #[inline]
        pub fn $name(&self, $($argument: $kind),*) -> $output {
            self.wrap(self.inner.$name($($argument),*))
        }
    };
    (@try_ready #[$doc:meta] $name:ident($($argument:ident: $kind:ty),*) -> $output:ty) => {
        #[$doc]
        #[inline]
        pub fn $name(&self, $($argument: $kind),*) -> Result<$output> {
            Ok(self.wrap(self.inner.$name($($argument),*)?))
        }
    };
}

impl Client {
    /// Starts the threads that do the client's work, and loads the certificates.
    pub fn connect(config: Config) -> Result<Self> {
        Self::start(crate::Client::connect(config))
    }

    /// See [`crate::Client::stats`].
    pub fn stats(&self) -> Stats {
        self.inner.stats()
    }

    /// See [`crate::Client::user`].
    pub fn user(&self) -> &str {
        self.inner.user()
    }

    forward! { Client:
        fn stat(shared, path: &str) -> Entry;
        fn list(wrapped, path: &str) -> Blocking<Listing>;
        fn walk(wrapped, path: &str) -> Blocking<Listing>;
        fn usage(shared, path: &str) -> Usage;
        fn create_dir(shared, path: &str) -> ();
        fn create_dir_all(shared, path: &str) -> ();
        fn rename(shared, from: &str, to: &str) -> ();
        fn remove(shared, path: &str) -> ();
        fn remove_dir(shared, path: &str) -> ();
        fn remove_all(shared, path: &str) -> ();
        fn set_replication(shared, dataset: &str, replication: u8) -> ();
        fn encode(shared, dataset: &str, data: u8, parity: u8) -> ();
        fn wait_for_encoding(shared, dataset: &str, progress: Progress) -> ();
        fn redundancy(shared, dataset: &str) -> Vec<Redundancy>;
        fn wait_for_replicas(shared, dataset: &str, progress: Progress) -> ();
        fn create_snapshot(shared, dataset: &str, name: &str) -> u64;
        fn delete_snapshot(shared, dataset: &str, name: &str) -> ();
        fn drop_idle_pins(shared, dataset: &str) -> ();
        fn dataset_info(shared, dataset: &str) -> DatasetInfo;

        fn as_command(ready, summary: &str) -> Self;
        fn sync(shared, source: &str, target: &str, options: SyncOptions) -> Report;
        fn diff(shared, earlier: &str, later: &str, checksum: bool) -> Vec<Difference>;
        fn copy(shared, pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>, options: CopyOptions) -> Report;
        fn restore(shared, path: &str, version: Option<u64>) -> Report;
        fn undelete(shared, path: &str) -> Report;
        fn purge(shared, path: &str, recursive: bool) -> ();
        fn log(shared, dataset: &str, most: usize) -> Vec<LogEntry>;
        fn deleted_datasets(shared) -> Vec<DeletedDataset>;
        fn set_undo(shared, dataset: &str, undo: Option<Duration>) -> ();
        fn purge_undo(shared, dataset: &str) -> ();
        fn accept(shared, dataset: &str) -> ();
        fn clear_fields(shared, path: &str) -> ();
        fn atomic_writer(wrapped, dir: &str, options: WriteOptions) -> Writer;

        fn read(shared, path: &str) -> Bytes;
        fn read_range(shared, path: &str, range: impl RangeBounds<u64>) -> Bytes;
        fn read_many(wrapped, paths: impl IntoIterator<Item: AsRef<str>>) -> Blocking<Files>;
        fn stored_file(wrapped, path: &str) -> StoredFile;
        fn stream(wrapped, path: &str) -> Blocking<Chunks>;
        fn stream_many(wrapped, paths: impl IntoIterator<Item: AsRef<str>>) -> Blocking<Chunks>;
        fn open(wrapped, path: &str) -> Dataset;
        fn open_with(wrapped, path: &str, options: OpenOptions) -> Dataset;
        fn stage(shared, path: &str, dir: impl AsRef<Path>, options: StageOptions) -> Staged;
        fn write(shared, path: &str, contents: impl AsRef<[u8]>) -> ();
        fn repile(shared, path: &str, options: RepileOptions) -> Repiled;
        fn compact(shared, dataset: &str, options: CompactOptions) -> Repiled;
        fn survey(shared, path: &str) -> Survey;
        fn flush_trace(shared) -> ();
        fn writer(wrapped, dir: &str, options: WriteOptions) -> Writer;
        fn put(shared, source: impl AsRef<Path>, target: &str, options: PutOptions) -> Report;
        fn put_all(shared, sources: impl IntoIterator<Item: AsRef<Path>>, target: &str, options: PutOptions) -> Report;
        fn get_all(shared, sources: impl IntoIterator<Item: AsRef<str>>, target: impl AsRef<Path>, options: GetOptions) -> Report;
        fn put_url(shared, url: &str, target: &str, options: PutOptions) -> Report;
        fn get(shared, source: &str, target: impl AsRef<Path>, options: GetOptions) -> Report;
        fn import(shared, archives: impl IntoIterator<Item: Into<Archive>>, target: &str, options: PutOptions) -> Report;
        fn import_rows(shared, tables: impl IntoIterator<Item: Into<Archive>>, target: &str, options: PutOptions) -> Report;
        fn export(shared, source: &str, target: impl AsRef<Path>, options: ExportOptions) -> Report;
        fn export_to(shared, source: &str, output: impl Write + Send + 'static, options: ExportOptions) -> Report;

        fn create_accelerator(shared, name: &str, capacity_bytes: u64, datanodes: &[&str]) -> ();
        fn resize_accelerator(shared, name: &str, capacity_bytes: Option<u64>, datanodes: &[&str]) -> ();
        fn delete_accelerator(shared, name: &str) -> ();
        fn accelerators(shared) -> Vec<Accelerator>;
        fn accelerator(shared, name: &str) -> Accelerator;
        fn create_dataset(shared, dataset: &str, options: DatasetOptions) -> ();
        fn create_slot(shared, dataset: &str, options: SlotOptions) -> ();
        fn slots(shared) -> Vec<Slot>;
        fn slot(shared, name: &str) -> Slot;
        fn wait_for_slot(shared, name: &str, is_ready: impl FnMut(&Slot) -> bool) -> Slot;
        fn reload_slot(shared, name: &str) -> ();
        fn stop_slot(shared, name: &str) -> ();
        fn delete_slot(shared, name: &str) -> ();

        fn add_user(shared, user: NewUser) -> PathBuf;
        fn revoke_user(shared, name: &str) -> ();
        fn revoke_certificate(shared, file: impl AsRef<Path>) -> RevokedCertificate;
        fn revoked_certificates(shared) -> Vec<RevokedCertificate>;
        fn users(shared) -> Vec<User>;
        fn as_user(wrapped, token: &str) -> Self;
        fn set_right(shared, dataset: &str, user: &str, right: Option<Right>) -> ();
        fn set_owner(shared, dataset: &str, user: Option<&str>) -> ();
        fn set_quota_bytes(shared, dataset: &str, bytes: Option<u64>) -> ();
        fn set_quota_files(shared, dataset: &str, files: Option<u64>) -> ();

        fn status(shared) -> ClusterStatus;
        fn check(shared, dataset: &str) -> Health;
        fn verify(shared, dataset: &str, progress: Progress) -> Verification;
        fn decommission(shared, datanode: &str) -> ();
        fn recommission(shared, datanode: &str) -> ();
        fn wait_for_decommission(shared, datanode: &str, progress: Progress) -> ();
        fn rebalance(shared, tolerance_percent: u8, progress: Progress) -> ();
        fn add_namenode(shared, id: u64, address: &str) -> ();
        fn remove_namenode(shared, id: u64) -> ();
        fn backup(shared, file: impl AsRef<Path>, keep: Duration) -> u64;
        fn recover(shared, progress: Progress) -> Recovered;
        fn recover_anyway(shared, progress: Progress) -> Recovered;
    }
}

/// Gives the methods that never wait.
impl Deref for Dataset {
    type Target = crate::Dataset;

    fn deref(&self) -> &crate::Dataset {
        &self.inner
    }
}

impl Dataset {
    /// See [`crate::Dataset::open_staged`].
    #[inline]
    pub fn open_staged(url: &str, options: OpenOptions) -> Result<Self> {
        Self::start(crate::Dataset::open_staged(url, options))
    }

    forward! { Dataset:
        fn epoch(try_ready, epoch: &Epoch) -> Blocking<Samples>;
        fn stream_epoch(try_ready, epoch: &Epoch) -> Blocking<Chunks>;
        fn subset(ready, samples: impl IntoIterator<Item = usize>) -> Self;
        fn alone(ready) -> Self;
        fn reader(ready) -> Reader;
        fn read_samples(ready, samples: impl IntoIterator<Item = usize, IntoIter: Send + 'static>) -> Blocking<Samples>;
        fn read_files(ready, files: impl IntoIterator<Item = usize, IntoIter: Send + 'static>) -> Blocking<Files>;
        fn stream_files(ready, files: impl IntoIterator<Item = usize, IntoIter: Send + 'static>) -> Blocking<Chunks>;
        fn read_many(try_ready, paths: impl IntoIterator<Item: AsRef<str>>) -> Blocking<Files>;
        fn read(shared, path: &str) -> Bytes;
        fn read_range(shared, path: &str, range: impl RangeBounds<u64>) -> Bytes;
    }
}

impl Reader {
    forward! { Reader:
        fn read_range(shared, file: usize, range: impl RangeBounds<u64>) -> Bytes;
    }
}

impl StoredFile {
    /// See [`crate::StoredFile::size`].
    pub fn size(&self) -> u64 {
        self.inner.size()
    }

    forward! { StoredFile:
        fn read_range(shared, range: impl RangeBounds<u64>) -> Bytes;
    }
}

impl Blocking<Listing> {
    /// See [`Listing::after`].
    pub fn after(self, path: &str) -> Self {
        Self { inner: self.inner.after(path), runtime: self.runtime }
    }
}

impl Writer {
    /// See [`crate::Writer::create`].
    pub fn create(&mut self, path: &str, metadata: Metadata) -> Result<FileWriter<'_>> {
        Ok(Blocking { runtime: self.runtime.clone(), inner: self.inner.create(path, metadata)? })
    }

    /// See [`crate::Writer::start_group`].
    pub fn start_group(&mut self) {
        self.inner.start_group();
    }

    /// See [`crate::Writer::keep_together`].
    pub fn keep_together(&mut self, files: usize, bytes: u64) {
        self.inner.keep_together(files, bytes);
    }

    forward! { Writer:
        fn add(mutable, path: &str, contents: impl AsRef<[u8]>) -> ();
        fn add_with(mutable, path: &str, metadata: Metadata, contents: impl AsRef<[u8]>) -> ();
        fn add_dir(mutable, path: &str, metadata: Metadata) -> ();
        fn flush(mutable) -> Report;
        fn finish(owned) -> Report;
        fn abort(owned) -> ();
    }
}

impl FileWriter<'_> {
    forward! { FileWriter:
        fn write(mutable, bytes: &[u8]) -> ();
        fn finish(owned) -> ();
    }
}

macro_rules! iterate {
    ($($stream:ty => $item:ty,)*) => {$(
        impl Iterator for Blocking<$stream> {
            type Item = Result<$item>;

            #[inline]
            fn next(&mut self) -> Option<Self::Item> {
                self.runtime.block_on(self.inner.next())
            }
        }
    )*};
}

iterate! {
    Listing => Entry,
    Chunks => Chunk,
    Files => Bytes,
    Samples => Sample,
}
