//! The thread that reads archives, and hands on those members that are to be stored.

use std::{
    io::{self, Read},
    path::{Path, PathBuf},
    thread, vec,
};

use bytes::Bytes;
use bytesize::ByteSize;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use phdfs_common::{
    limits::MAX_FILE_BYTES,
    path::InnerPath,
    stored::{Attributes, FieldRecord},
};
use tokio::sync::mpsc;

use super::links::Link;
use crate::{
    Error, Filter, Result,
    error::{Detail, Excerpt},
    transfer::archive::{
        Archive, FIELDS_COMMENT, Kind, LinkBudget, Member, plain_path, taints_members,
    },
    write::PART_BYTES,
};

const BATCH_BYTES: usize = 1 << 20;
const BATCH_ITEMS: usize = 512;
const BATCHES_AHEAD: usize = 8;

/// Paths start below the dataset.
pub(super) enum Item {
    /// A file and its first part. If there is more, it follows as `Part`s or ends with `Abandoned`.
    File {
        path: InnerPath,
        attributes: Attributes,
        size: u64,
        first: Bytes,
    },
    Part(Bytes),
    /// The file whose parts were coming has broken off. It comes again, or `Failed` says why.
    Abandoned,
    Dir(InnerPath, Attributes),
    Link(InnerPath, Link),
    /// Those that an export has noted, with roots that start from the top of the archive.
    Fields(Vec<FieldRecord>),
    Excluded,
    Litter,
    /// A member, or the rest of an archive, cannot be stored.
    Failed(Error),
    /// The archive's members so far may have wrong contents. `Failed` follows, and says why.
    Retracted,
    /// The members from here on are those of a further tar in the same file. It counts as an
    /// archive of its own, so that it replaces no file of the one before unasked.
    NextTar,
    EndOfArchive,
}

/// Archives that are being read.
pub(in crate::transfer) struct Feed {
    /// Where the top of the archives lands.
    pub(super) top: InnerPath,
    pub(super) filter: Filter,
    /// The name of each archive, by its number.
    pub(super) archives: Vec<PathBuf>,
    pub(super) link_budget: LinkBudget,
    batches: mpsc::Receiver<Vec<Item>>,
    ready: vec::IntoIter<Item>,
    archives_left: usize,
}

impl Feed {
    /// Reads on a thread of its own: the runtime could not shut down while one of its blocking
    /// threads waits for input.
    pub fn start(archives: Vec<Archive>, top: InnerPath, filter: Filter) -> Result<Self> {
        let (sender, batches) = mpsc::channel(BATCHES_AHEAD);
        let feed = Self {
            top: top.clone(),
            filter: filter.clone(),
            archives: archives.iter().map(|archive| archive.name.clone()).collect(),
            link_budget: LinkBudget::new(&archives),
            batches,
            ready: Default::default(),
            archives_left: archives.len(),
        };
        let mut reader =
            Reader { top, filter, sender, archive: 0, batch: Vec::new(), batch_bytes: 0 };
        let read = move || archives.into_iter().try_for_each(|archive| reader.read(archive));
        let thread = thread::Builder::new().name("phdfs-import".into()).spawn(read);
        thread.map_err(|cause| Error::local("the import's thread", cause))?;
        Ok(feed)
    }

    /// The items that come next, of which there is at least one until the last archive has ended.
    pub(super) async fn peek(&mut self) -> Result<&[Item]> {
        if self.ready.len() == 0 && self.archives_left > 0 {
            self.ready = self.batches.recv().await.ok_or(Detail::Cancelled)?.into_iter();
        }
        Ok(self.ready.as_slice())
    }

    pub(super) async fn next(&mut self) -> Result<Option<Item>> {
        self.peek().await?;
        let item = self.ready.next();
        self.archives_left -= usize::from(matches!(item, Some(Item::EndOfArchive)));
        Ok(item)
    }

    /// All `size` bytes of the file that has just come with its `first` part. If it is abandoned
    /// they end in an error, and what follows in the feed says why.
    pub fn parts(&mut self, first: Bytes, size: u64) -> BoxStream<'_, Result<Bytes>> {
        let rest =
            stream::try_unfold((self, size - first.len() as u64), |(feed, unread)| async move {
                if unread == 0 {
                    return Ok(None);
                }
                let Some(Item::Part(part)) = feed.next().await? else {
                    return Err(Detail::Cancelled.into());
                };
                Ok(Some((part.clone(), (feed, unread - part.len() as u64))))
            });
        stream::iter([Ok(first)]).chain(rest).boxed()
    }
}

struct Reader {
    top: InnerPath,
    filter: Filter,
    sender: mpsc::Sender<Vec<Item>>,
    /// The number of the archive being read.
    archive: usize,
    batch: Vec<Item>,
    batch_bytes: usize,
}

impl Reader {
    /// Fails only when the import has stopped listening.
    fn send(&mut self, item: Item) -> io::Result<()> {
        if let Item::File { first: bytes, .. } | Item::Part(bytes) = &item {
            self.batch_bytes += bytes.len();
        }
        let is_end = matches!(item, Item::EndOfArchive);
        self.archive += usize::from(is_end || matches!(item, Item::NextTar));
        self.batch.push(item);
        if is_end || self.batch_bytes >= BATCH_BYTES || self.batch.len() >= BATCH_ITEMS {
            self.batch_bytes = 0;
            // If the import has stopped, the next item finds out.
            let _ = self.sender.blocking_send(std::mem::take(&mut self.batch));
        }
        if self.sender.is_closed() { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    }

    fn read(&mut self, archive: Archive) -> io::Result<()> {
        let name = archive.name.clone();
        let mut has_members = false;
        let mut visit = |member, contents: &mut dyn Read| {
            has_members = true;
            self.take(&name, member, contents)
        };
        if let Err(cause) = archive.read(&mut visit) {
            if has_members && taints_members(&cause) {
                self.send(Item::Retracted)?;
            }
            self.send(Item::Failed(Error::local(name, cause)))?;
        }
        self.send(Item::EndOfArchive)
    }

    fn take(
        &mut self,
        archive_name: &Path,
        member: Member,
        contents: &mut dyn Read,
    ) -> io::Result<()> {
        let Member { name, name_error, kind, attributes, starts_next_tar } = member;
        if starts_next_tar {
            self.send(Item::NextTar)?;
        }
        if let Kind::Comment(text) = &kind {
            let fields =
                text.strip_prefix(FIELDS_COMMENT).and_then(|json| serde_json::from_str(json).ok());
            return fields.map_or(Ok(()), |fields| self.send(Item::Fields(fields)));
        }
        let relative = plain_path(&name);
        let names: Vec<_> = relative.split_terminator('/').collect();
        let is_dir = matches!(kind, Kind::Dir);
        let is_litter = names.contains(&"__MACOSX")
            || names.last().is_some_and(|&n| !is_dir && (n.starts_with("._") || n == ".DS_Store"));
        if is_dir && (is_litter || !(names.is_empty() || self.filter.accepts_dir(&relative))) {
            return Ok(());
        }
        if is_litter {
            return self.send(Item::Litter);
        }
        let is_wanted = is_dir || self.filter.accepts(&relative);
        if !is_wanted {
            self.send(Item::Excluded)?;
        }
        let path = match name_error {
            Some(why) => Err(why),
            None if names.is_empty() && !is_dir => Err("it has no name".to_owned()),
            None => self.top.join(&relative).map_err(|cause| cause.to_string()),
        };
        let link = |target, is_hard| Link { target, is_hard, is_wanted, archive: self.archive };
        let failed = |why| Item::Failed(member_error(archive_name.to_owned(), &name, why));
        let item = match (path, kind) {
            // A link that is not wanted may still lie on the way from one that is.
            (Ok(path), Kind::Symlink(target)) => Item::Link(path, link(target, false)),
            (Ok(path), Kind::HardLink(target)) => Item::Link(path, link(target, true)),
            (_, Kind::Comment(_)) => return Ok(()),
            _ if !is_wanted => return Ok(()),
            (Err(why), _) | (_, Kind::Unusable(why)) => failed(why),
            (Ok(path), Kind::Dir) => Item::Dir(path, attributes),
            (Ok(_), Kind::File { size }) if size > MAX_FILE_BYTES => {
                failed(format!("it has {}, and a file has 1 TiB at most", ByteSize(size)))
            }
            (Ok(path), Kind::File { size }) => {
                return self.send_file(path, attributes, size, contents);
            }
        };
        self.send(item)
    }

    fn send_file(
        &mut self,
        path: InnerPath,
        attributes: Attributes,
        size: u64,
        contents: &mut dyn Read,
    ) -> io::Result<()> {
        let mut unread = size;
        let first = read_part(contents, &mut unread)?;
        self.send(Item::File { path, attributes, size, first })?;
        while unread > 0 {
            match read_part(contents, &mut unread) {
                Ok(part) => self.send(Item::Part(part))?,
                Err(cause) => return self.send(Item::Abandoned).and(Err(cause)),
            }
        }
        Ok(())
    }
}

/// The last part is given only once `contents` has ended, which is when a zip checks its checksum.
fn read_part(contents: &mut dyn Read, unread: &mut u64) -> io::Result<Bytes> {
    let mut part = vec![0; PART_BYTES.min(*unread) as usize];
    contents.read_exact(&mut part)?;
    *unread -= part.len() as u64;
    if *unread == 0 && contents.read(&mut [0])? != 0 {
        return Err(io::Error::other("a member is longer than its header says"));
    }
    Ok(part.into())
}

pub(super) fn member_error(archive: PathBuf, member: &str, why: String) -> Error {
    Detail::Member { archive, member: Excerpt(member).to_string(), why }.into()
}
