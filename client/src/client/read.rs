//! Opening datasets, and reading files by path.

use std::ops::{Range, RangeBounds};

use bytes::Bytes;
use phdfs_common::{path::StorePath, stored::FilePiece};

use crate::{Chunks, Client, Dataset, ErrorKind, Files, OpenOptions, Result, Survey, dataset};

/// How often a read starts over because its file was replaced between lookup and fetch.
const READ_ATTEMPTS: usize = 3;

impl Client {
    /// Opens a dataset, a snapshot, or a directory of either, or a staged copy as `file://DIR`.
    pub async fn open(&self, path: &str) -> Result<Dataset> {
        self.open_with(path, OpenOptions::default()).await
    }

    /// Opens a dataset with options.
    pub async fn open_with(&self, path: &str, options: OpenOptions) -> Result<Dataset> {
        Dataset::open(&self.connection, path, options).await
    }

    /// Describes the layout of a dataset or snapshot. It lists every file, and reads none.
    pub async fn survey(&self, path: &str) -> Result<Survey> {
        dataset::survey(&self.connection, path).await
    }

    /// Reads a whole file.
    ///
    /// The client watches which files are read together, and fetches those it expects next. It
    /// never gives a file that has been replaced, unless
    /// [`max_staleness`](crate::Config::max_staleness) allows that.
    pub async fn read(&self, path: &str) -> Result<Bytes> {
        let path = self.connection.traced(path)?;
        if let Some(bytes) = self.guesses.by_path(&path).await {
            return Ok(bytes);
        }
        let (pieces, group, is_listed) = self.locate(&path).await?;
        if let [piece] = &pieces[..] {
            if let Some(bytes) = self.guesses.by_piece(&path.tree, &piece.stored, group).await {
                return Ok(bytes);
            }
        } else {
            self.connection.counters.misses.add(1);
        }
        self.read_from(&path, pieces, is_listed, ..).await
    }

    /// A file's pieces and group, and whether they were known without asking the namenode.
    async fn locate(&self, path: &StorePath) -> Result<(Vec<FilePiece>, Range<u32>, bool)> {
        if let Some((piece, group)) = self.guesses.listed(path) {
            return Ok((vec![piece], group, true));
        }
        let file = self.connection.file(path).await?;
        Ok((file.file_pieces().collect(), file.group(), false))
    }

    /// Reads the part of a file that lies within `range`. Past the file's end there is nothing.
    pub async fn read_range(&self, path: &str, range: impl RangeBounds<u64>) -> Result<Bytes> {
        let path = self.connection.traced(path)?;
        let (pieces, _, is_listed) = self.locate(&path).await?;
        self.read_from(&path, pieces, is_listed, range).await
    }

    async fn read_from(
        &self,
        path: &StorePath,
        mut pieces: Vec<FilePiece>,
        is_listed: bool,
        range: impl RangeBounds<u64>,
    ) -> Result<Bytes> {
        if !is_listed {
            self.guesses.looked_up(path);
        }
        let mut attempts = 1;
        loop {
            match self.connection.fetcher.read_range(pieces, &range).await {
                Err(error) if error.kind() == ErrorKind::NotFound && attempts < READ_ATTEMPTS => {
                    attempts += 1;
                    self.guesses.unlist(path);
                    pieces = self.connection.file(path).await?.file_pieces().collect();
                }
                outcome => return outcome.map_err(|error| error.reading(path)),
            }
        }
    }

    /// Reads many files, far faster than one at a time. If any is missing, nothing is read.
    ///
    /// ```no_run
    /// # async fn example(client: phdfs_client::Client) -> phdfs_client::Result<()> {
    /// let mut files = client.read_many(["/pets/cat/1.jpg", "/pets/dog/7.jpg"]).await?;
    /// while let Some(contents) = files.next().await {
    ///     println!("{} bytes", contents?.len());
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn read_many<P: AsRef<str>>(
        &self,
        paths: impl IntoIterator<Item = P>,
    ) -> Result<Files> {
        Ok(self.stream_many(paths).await?.into_files())
    }

    /// Reads a file of any size in chunks.
    pub async fn stream(&self, path: &str) -> Result<Chunks> {
        self.stream_many([path]).await
    }

    /// Reads files of any size in chunks. If any is missing, nothing is read.
    pub async fn stream_many<P: AsRef<str>>(
        &self,
        paths: impl IntoIterator<Item = P>,
    ) -> Result<Chunks> {
        self.connection.stream_many(paths).await
    }
}
