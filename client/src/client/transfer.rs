//! Moving whole trees: into the cluster, out of it, and into new piles.

use std::{io::Write, path::Path};

use crate::{
    Archive, Client, CompactOptions, ExportOptions, GetOptions, PutOptions, RepileOptions, Repiled,
    Report, Result,
    local_copy::Staged,
    repile,
    transfer::{self, StageOptions},
};

impl Client {
    /// Stores the contents of the directory `source` below `target`, which is created. A single
    /// file lands where `cp` would put it. Symlinks are followed.
    ///
    /// Files that are already stored with the same contents are skipped, so running this again
    /// finishes an interrupted run. A file that cannot be stored is named in the report, and does
    /// not stop the others.
    pub async fn put(
        &self,
        source: impl AsRef<Path>,
        target: &str,
        options: PutOptions,
    ) -> Result<Report> {
        transfer::put(&self.connection, source, target, options).await
    }

    /// Stores each of `sources` under its own name in the directory `target`, as one upload. Files
    /// of one local directory are packed together. A source may be a URL.
    pub async fn put_all(
        &self,
        sources: impl IntoIterator<Item: AsRef<Path>>,
        target: &str,
        options: PutOptions,
    ) -> Result<Report> {
        let sources = sources.into_iter().map(|source| source.as_ref().to_owned()).collect();
        transfer::put_all(&self.connection, sources, target, options).await
    }

    /// Copies each of `sources` under its own name into the directory `target`, as [`Client::get`]
    /// does. One that is missing is named in the report.
    pub async fn get_all(
        &self,
        sources: impl IntoIterator<Item: AsRef<str>>,
        target: impl AsRef<Path>,
        options: GetOptions,
    ) -> Result<Report> {
        let sources =
            sources.into_iter().map(|source| source.as_ref().parse()).collect::<Result<_, _>>()?;
        transfer::get_all(&self.connection, sources, target.as_ref(), options).await
    }

    /// Does what [`Client::put`] does, from an `s3://`, `hdfs://` or `file://` URL. This process
    /// reads the source, with its own credentials. The first two need the feature `sources`.
    pub async fn put_url(&self, url: &str, target: &str, options: PutOptions) -> Result<Report> {
        transfer::put_url(&self.connection, url, target, options).await
    }

    /// Stores the members of `archives` below `target`, which is created. An archive may be an
    /// `s3://` or `hdfs://` URL, or any part of a split one.
    ///
    /// A link to a file in the archives is stored as a copy of it. Of a tar's members with one
    /// name the last wins, but one archive replaces another's file only when told to overwrite.
    /// Files that are already stored with the same contents are skipped, so running this again
    /// finishes an interrupted run. A member that cannot be stored, or an archive that is truncated
    /// or damaged, is named in the report and does not stop the others. Nothing is kept of a
    /// compressed tar that is damaged.
    ///
    /// ```no_run
    /// # async fn example(client: phdfs_client::Client) -> phdfs_client::Result<()> {
    /// let shards = ["train-0.tar.zst", "train-1.tar.zst"];
    /// client.import(shards, "/laion/train", Default::default()).await?.into_result()?;
    /// # Ok(()) }
    /// ```
    pub async fn import(
        &self,
        archives: impl IntoIterator<Item: Into<Archive>>,
        target: &str,
        options: PutOptions,
    ) -> Result<Report> {
        let archives = archives.into_iter().map(Into::into).collect();
        transfer::import(&self.connection, archives, target, options).await
    }

    /// Stores the rows of JSONL, CSV and Parquet files below `target`, which is created, for
    /// [`Join::rows`](crate::training::Join::rows) to read. The first two may be compressed.
    ///
    /// Each becomes one file, with `.rows` after its name. One with a malformed row is named in the
    /// report with that row's line, stores nothing, and does not stop the others.
    pub async fn import_rows(
        &self,
        tables: impl IntoIterator<Item: Into<Archive>>,
        target: &str,
        options: PutOptions,
    ) -> Result<Report> {
        let tables = tables.into_iter().map(Into::into).collect();
        transfer::import_rows(&self.connection, tables, target, options).await
    }

    /// Copies the contents of the stored directory `source` into `target`, which is created. A
    /// single file lands where `cp` would put it. All files come from one version, and are on
    /// disk when this returns. The target may be an `s3://` URL.
    ///
    /// Local files that already have the same contents are skipped. A file that cannot be copied
    /// is named in the report, and does not stop the others, unless the whole cluster is down.
    pub async fn get(
        &self,
        source: &str,
        target: impl AsRef<Path>,
        options: GetOptions,
    ) -> Result<Report> {
        transfer::get_anywhere(&self.connection, source, target.as_ref(), options).await
    }

    /// Writes the contents of the stored directory `source` as a tar at `target`, in place of any
    /// file there. All files come from one version, and a sample's files are side by side. The
    /// target may be an `s3://` URL.
    ///
    /// The tar appears only once it is whole, so a file that cannot be read is an error.
    pub async fn export(
        &self,
        source: &str,
        target: impl AsRef<Path>,
        options: ExportOptions,
    ) -> Result<Report> {
        transfer::export(&self.connection, source, target, options).await
    }

    /// Writes the tar of [`Client::export`] to `output`. After an error it lacks its end marker.
    pub async fn export_to(
        &self,
        source: &str,
        output: impl Write + Send + 'static,
        options: ExportOptions,
    ) -> Result<Report> {
        transfer::export_to(&self.connection, source, output, options).await
    }

    /// Copies a dataset, a snapshot or a directory of either into `dir`, which is created, and
    /// which [`Dataset::open_staged`](crate::Dataset::open_staged) then opens.
    ///
    /// Running it again finishes an interrupted run, and does nothing to a complete copy of the
    /// same files. Processes may run it at once: one writes, and the others wait for its copy.
    pub async fn stage(
        &self,
        path: &str,
        dir: impl AsRef<Path>,
        options: StageOptions,
    ) -> Result<Staged> {
        transfer::stage_from_cluster(&self.connection, path, dir, options).await
    }

    /// Packs a dataset, or a directory of one, into new piles. Paths, contents and metadata stay
    /// as they are, readers and writers may go on, and stopping at any point loses nothing.
    ///
    /// A sample moves as a whole, even if some of its files lie outside the directory. The old
    /// piles take space until no snapshot or pin reaches them.
    pub async fn repile(&self, path: &str, options: RepileOptions) -> Result<Repiled> {
        repile::repile(&self.connection.for_command(format!("repile {path}")), path, options).await
    }

    /// Moves the files out of a dataset's blocks that are more than half dead, and merges its tiny
    /// blocks. Files that were together stay together. It is as safe as [`Client::repile`].
    ///
    /// An emptied block is freed once no snapshot or pin reaches it.
    pub async fn compact(&self, dataset: &str, options: CompactOptions) -> Result<Repiled> {
        repile::compact(
            &self.connection.for_command(format!("compact {dataset}")),
            dataset,
            options,
        )
        .await
    }
}
