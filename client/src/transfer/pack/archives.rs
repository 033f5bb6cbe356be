//! Packing archives. Everything here blocks.
//!
//! Members are written as they come, and a link shares the bytes of its file. For samples or a
//! layout that wants another order, the data is then written once more.

use std::{collections::HashMap, io, path::PathBuf};

use bytes::Bytes;
use phdfs_common::{
    content_hash::ContentHasher,
    path::{InnerPath, split_name},
    wire::Piece,
};

use super::{Job, keep_runs_together, text_digest, with_file};
use crate::{
    Archive, Error, ErrorKind, Layout, PutOptions, Result,
    error::Detail,
    local_copy::Packer,
    order::derive,
    transfer::{
        archive::LinkBudget,
        import::{
            feed::{Feed, Item, member_error},
            links::Links,
        },
    },
    write::Hints,
};

/// Differs if the archives or the options do, unless that cannot be told.
pub(super) fn digest(settings: u64, archives: &[Archive], options: &PutOptions) -> Option<u64> {
    let seed = match options.layout {
        Layout::Dir => 0,
        Layout::Mixed { seed } => seed,
        Layout::Groups(_) => return None,
    };
    let settings = derive(derive(settings, seed), text_digest(&options.filter.describe()));
    archives.iter().try_fold(settings, |digest, archive| {
        let name = archive.name().file_name().filter(|_| !archive.is_stream())?;
        let encoding = archive.encoding().map(|encoding| text_digest(&encoding.to_string()));
        let digest = encoding.into_iter().fold(digest, derive);
        with_file(derive(digest, text_digest(&name.to_string_lossy())), archive.name())
    })
}

struct Members<'a> {
    job: &'a mut Job,
    packer: Packer,
    feed: Feed,
    names: Vec<PathBuf>,
    /// The number of the archive being read.
    archive: usize,
    /// The archive that each file came from, if there are several.
    sources: HashMap<InnerPath, usize>,
    links: Links,
    link_budget: LinkBudget,
}

impl Job {
    pub(super) fn pack_archives(&mut self, packer: Packer, all: Vec<Archive>) -> Result<Packer> {
        let (names, top) =
            (all.iter().map(|one| one.name().into()).collect(), InnerPath::default());
        let link_budget = LinkBudget::new(&all);
        let feed = Feed::start(all, top.clone(), self.options.filter.clone())?;
        let (sources, links) = (HashMap::new(), Links::new(top));
        let packer =
            Members { job: self, packer, feed, names, archive: 0, sources, links, link_budget }
                .pack()?;
        match (&self.options.layout, &self.options.fields) {
            (Layout::Dir, None) => Ok(packer),
            _ => self.rearrange(packer),
        }
    }

    fn rearrange(&self, mut old: Packer) -> Result<Packer> {
        let files: Vec<_> =
            old.files().map(|(path, file)| (path.to_owned(), file.clone())).collect();
        let placed = self.arrange(files.len(), |file| &files[file].0)?;
        let failed = |cause| self.folder.failed(cause);
        let mut new = old.restart(&self.folder).map_err(failed)?;
        for turn in 0..placed.len() {
            keep_runs_together(&mut new, Hints::new(&placed[turn..], |file| files[file].1.size));
            let ((path, file), mut pieces) = (&files[placed[turn].file as usize], Vec::new());
            for piece in file.pieces() {
                self.check_stop()?;
                old.read(piece).and_then(|bytes| new.write(&bytes, &mut pieces)).map_err(failed)?;
            }
            new.add_file(path, file.attributes, pieces, file.hash())
                .map_err(io::Error::other)
                .map_err(failed)?;
        }
        Ok(new)
    }
}

impl Members<'_> {
    fn next(&mut self) -> Result<Option<Item>> {
        self.job.check_stop()?;
        match self.job.runtime.block_on(self.feed.next())? {
            // A copy of half an archive would pass for the whole dataset.
            Some(Item::Failed(error)) if error.kind() == ErrorKind::Io => Err(error),
            item => Ok(item),
        }
    }

    fn fail(&mut self, archive: usize, path: &InnerPath, why: impl Into<String>) {
        let error = member_error(self.names[archive].clone(), path.as_str(), why.into());
        self.job.report.failures.push(error);
    }

    /// Writes a file that starts with `part`. Gives nothing if the archive abandons it.
    fn write(
        &mut self,
        mut part: Bytes,
        size: u64,
        hasher: &mut ContentHasher,
    ) -> Result<Option<Vec<Piece>>> {
        let (mut unread, mut pieces) = (size, Vec::with_capacity(1));
        self.job.options.progress.found(1, size);
        loop {
            hasher.update(&part);
            let written = self.packer.write(&part, &mut pieces);
            written.map_err(|cause| self.job.folder.failed(cause))?;
            unread = unread.saturating_sub(part.len() as u64);
            self.job.options.progress.done((unread == 0).into(), part.len() as u64);
            if unread == 0 {
                return Ok(Some(pieces));
            }
            match self.next()? {
                Some(Item::Part(next)) => part = next,
                Some(Item::Abandoned) => {
                    self.job.options.progress.done(1, unread);
                    return Ok(None);
                }
                _ => return Err(Detail::Cancelled.into()),
            }
        }
    }

    /// Goes on to a further tar in the same file, as an archive of its own.
    fn start_next_tar(&mut self) -> Result<()> {
        if self.names.len() == 1 {
            let files = self.packer.files().map(|(path, _)| InnerPath::try_from(path.to_owned()));
            for path in files.chain(self.links.wanted().into_iter().map(Ok)) {
                self.sources.insert(path?, 0);
            }
        }
        self.names.insert(self.archive, self.names[self.archive].clone());
        self.archive += 1;
        Ok(())
    }

    fn pack(mut self) -> Result<Packer> {
        while let Some(item) = self.next()? {
            match item {
                Item::File { path, attributes, size, first } => {
                    let mut hasher = ContentHasher::default();
                    let Some(pieces) = self.write(first, size, &mut hasher)? else { continue };
                    let hash = Some(hasher.finish());
                    let is_same =
                        self.packer.file(path.as_str()).is_some_and(|old| old.hash() == hash);
                    if self.make_way(&path, is_same)?
                        && let Err(why) =
                            self.packer.add_file(path.as_str(), attributes, pieces, hash)
                    {
                        self.fail(self.archive, &path, why);
                    }
                }
                Item::Dir(path, attributes) => {
                    self.links.note_dir(path.as_str());
                    if let Err(why) = self.packer.add_dir(path.as_str(), Some(attributes)) {
                        self.fail(self.archive, &path, why);
                    }
                }
                Item::Link(path, link) if self.links.is_to_itself(&path, &link) => {}
                Item::Link(path, link) => {
                    if self.make_way(&path, self.packer.file(path.as_str()).is_none())? {
                        self.packer.remove_file(path.as_str());
                        self.links.insert(path, link);
                    }
                }
                Item::Excluded => self.job.report.excluded += 1,
                Item::Litter => self.job.report.litter += 1,
                Item::Failed(error) => self.job.report.failures.push(error),
                // The failure that follows ends the packing.
                Item::Retracted => {}
                Item::NextTar => self.start_next_tar()?,
                Item::EndOfArchive => self.archive += 1,
                Item::Part(_) | Item::Abandoned => return Err(Detail::Cancelled.into()),
            }
        }
        self.follow(self.links.wanted())?;
        Ok(self.packer)
    }

    /// Prepares for a member at `path`, and says whether it may go there: of one archive's members
    /// the last wins, but another archive's stays. Hard links keep the earlier contents.
    fn make_way(&mut self, path: &InnerPath, is_same: bool) -> Result<bool> {
        if self.names.len() > 1 {
            let first = *self.sources.entry(path.clone()).or_insert(self.archive);
            if first != self.archive && !is_same {
                self.fail(self.archive, path, format!("{:?} has it too", self.names[first]));
                return Ok(false);
            }
        }
        let is_taken = self.packer.file(path.as_str()).is_some() || self.links.get(path).is_some();
        if is_taken && self.links.has_hard_links_to(path) {
            let links = self.links.take_hard_links_to(path);
            self.follow(links)?;
        }
        self.links.remove(path);
        self.links.note_dir(split_name(path.as_str()).0);
        Ok(true)
    }

    /// Makes each of these links a file.
    fn follow(&mut self, links: Vec<InnerPath>) -> Result<()> {
        // They share their files' bytes here, but not once they are rearranged, staged or read.
        let sources = links.iter().filter_map(|path| self.links.resolve(path).ok());
        let sizes = sources.filter_map(|source| Some(self.packer.file(source.as_str())?.size));
        self.link_budget.spend(sizes).map_err(|cause| {
            let archive = self.links.get(&links[0]).map_or(0, |link| link.archive);
            Error::local(&self.names[archive], cause)
        })?;
        for path in links {
            let Some(link) = self.links.get(&path).cloned() else { continue };
            let file = self.links.resolve(&path).and_then(|source| {
                self.packer.file(source.as_str()).cloned().ok_or(match self.links.is_dir(&source) {
                    true => "is a directory",
                    false => "is not among the packed files",
                })
            });
            let added =
                file.map_err(|why| format!("it is a link to {:?}, which {why}", link.target));
            let added = added.and_then(|file| {
                let (pieces, hash) = (file.pieces().to_vec(), file.hash());
                Ok(self.packer.add_file(path.as_str(), file.attributes, pieces, hash)?)
            });
            match added {
                Ok(()) => self.links.remove(&path),
                Err(why) => self.fail(link.archive, &path, why),
            }
        }
        Ok(())
    }
}
