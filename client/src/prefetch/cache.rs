//! The files that were fetched on a guess, and reads by path that go through them.
//!
//! Bytes are cached by pile and entry, which never change, so they cannot be stale. What can be
//! stale is the belief that a path still names an entry, which saves the call to the namenode. That
//! belief is trusted only under a read lease, which writers wait out. Without one, a read looks its
//! path up again, and is still served from the cache if the entry is the same. After a few such
//! reads, one call confirms the paths of the whole guess.
//!
//! The same leases cover the listings of [`directories`](super::directories), which spare a read
//! that no guess holds its call to the namenode.
//!
//! A config's `max_staleness` has paths trusted for that long with no lease, unless this client
//! itself changes the dataset.

use std::{
    collections::HashMap,
    num::NonZeroUsize,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    ids::PileId,
    path::{Label, StorePath, Tree},
    stored::{Compression, FilePiece, Piece},
    wire::namenode::{Members, ReadLease, Scope, Walk},
};

use super::{
    directories::{Directories, Listing, MAX_ROWS},
    guess::PrefetchRequest,
    held::{Found, Guess, GuessId, Held, HeldAt, HeldFile},
    prefetched,
};
use crate::{
    cluster::Namenodes,
    connection::{Connection, OwnChanges},
    fetch::{Fetched, Fetcher},
};

/// Listing a guess's paths costs about as much as one lookup for every this many of them.
const PATHS_PER_LOOKUP: usize = 64;
const MAX_LEASES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// How soon a lease is asked for again, when it was refused or the answer has yet to come.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);

pub(crate) struct GuessCache {
    namenodes: Arc<Namenodes>,
    fetcher: Fetcher,
    /// Without, every read must look its path up, and no writer ever waits for this cache.
    takes_leases: bool,
    max_staleness: Duration,
    changes: Arc<OwnChanges>,
    state: Mutex<State>,
}

struct State {
    held: Held<Member, Fetch>,
    by_path: HashMap<Arc<str>, (HeldAt, Listed)>,
    /// Prefetch requests whose files the namenode has yet to name. A reader of one waits, and asks
    /// for no more.
    pending: HashMap<PileId, Vec<(Range<u32>, Pending)>>,
    leases: LruCache<Label, Lease>,
    directories: Directories,
}

/// What the namenode last said of a dataset's read lease.
struct Lease {
    /// Its generation and end, unless none was granted.
    granted: Option<(u64, Instant)>,
    renew_at: Instant,
}

impl Lease {
    /// The generation whose paths can be trusted now.
    fn generation(&self) -> Option<u64> {
        self.granted.filter(|(_, expires)| Instant::now() < *expires).map(|lease| lease.0)
    }
}

/// What decides whether a path that the namenode listed can still be trusted.
#[derive(Clone, Copy)]
struct Listed {
    /// This and the dataset's counter of changes were both taken before it was asked.
    at: Instant,
    changes: u64,
    /// That of the read lease that came with the answer.
    generation: Option<u64>,
}

type Pending = Shared<BoxFuture<'static, ()>>;

/// A file of a pile, but for its entry.
struct Member {
    path: Arc<str>,
    compression: Option<Compression>,
}

struct Fetch {
    files: Fetched,
    /// Reads that needed a lookup since the paths were last listed.
    lookups: usize,
}

/// A file's place in a fetch that may still be under way.
struct Hit(HeldAt, Fetched, FilePiece);

impl State {
    /// Takes the answer to a request that was sent at the time `asked`.
    fn note_lease(&mut self, dataset: Label, lease: Option<ReadLease>, asked: Instant) {
        // A tenth is given up, since the two machines' clocks may run at different rates.
        let granted = lease.map(|lease| (lease.generation, asked + lease.lasts * 9 / 10));
        let renew_at = asked + lease.map_or(ASK_AGAIN_AFTER, |lease| lease.lasts / 2);
        self.leases.put(dataset, Lease { granted, renew_at });
    }

    fn forget_path(&mut self, path: &str, id: GuessId) {
        if self.by_path.get(path).is_some_and(|(HeldAt(owner, _), _)| *owner == id) {
            self.by_path.remove(path);
        }
    }

    fn forget(&mut self, id: GuessId, guess: &Guess<Member, Fetch>) {
        guess.files.iter().for_each(|file| self.forget_path(&file.name.path, id));
    }

    /// Notes the present paths of those of `files` that are held.
    fn confirm(&mut self, files: &[(Member, Piece)], listed: Listed) {
        for (Member { path, .. }, piece) in files {
            let Some(held_at @ HeldAt(id, position)) = self.held.find(piece) else { continue };
            let Some(guess) = self.held.guess(id) else { continue };
            let old = std::mem::replace(&mut guess.files[position].name.path, path.clone());
            self.forget_path(&old, id);
            self.by_path.insert(path.clone(), (held_at, listed));
        }
    }

    fn pending(&self, pile: PileId, entry: u32) -> Option<Pending> {
        let requests = self.pending.get(&pile)?;
        requests.iter().find(|(entries, _)| entries.contains(&entry)).map(|(_, wait)| wait.clone())
    }
}

impl GuessCache {
    pub fn new(connection: &Connection, takes_leases: bool) -> Arc<Self> {
        let Connection { config, namenodes, fetcher, changes, .. } = connection.clone();
        let bytes = config.guess_cache_size.as_u64() as usize;
        let held = Held::new(bytes, fetcher.counters.clone());
        Arc::new(Self {
            namenodes,
            // A guess still under way must not keep the trace from being closed.
            fetcher: Fetcher { trace: None, ..fetcher },
            takes_leases,
            max_staleness: config.max_staleness,
            changes,
            state: Mutex::new(State {
                held,
                by_path: HashMap::new(),
                pending: HashMap::new(),
                leases: LruCache::sparse(MAX_LEASES),
                directories: Directories::new(bytes / 4),
            }),
        })
    }

    /// The file at `path`, if a guess holds it and its path can still be trusted.
    pub async fn by_path(self: &Arc<Self>, path: &StorePath) -> Option<Bytes> {
        let text = path.to_string();
        let hit = {
            let mut state = self.state.lock();
            let (held_at, listed) = *state.by_path.get(text.as_str())?;
            let may_be_stale = listed.at.elapsed() < self.max_staleness
                && listed.changes == self.changes.count(&path.tree.dataset);
            let is_fresh = may_be_stale
                || self.lease(&mut state, &path.tree).is_some_and(|g| listed.generation == Some(g));
            is_fresh.then(|| self.take(&mut state, &path.tree, held_at))??
        };
        self.wait_for(hit).await.inspect(|_| self.fetcher.counters.hits.add(1))
    }

    /// The one piece and the group of the file at `path`, if its directory's listing can be trusted.
    pub fn listed(self: &Arc<Self>, path: &StorePath) -> Option<(FilePiece, Range<u32>)> {
        let ((dir, name), mut state) = (path.inner.split()?, self.state.lock());
        let (generation, file) =
            state.directories.find(&path.tree.path_of(dir), name, Instant::now())?;
        (self.lease(&mut state, &path.tree) == Some(generation)).then_some(file)
    }

    /// Notes that `path` had to be looked up. Its directory may then be listed, in the background.
    pub fn looked_up(self: &Arc<Self>, path: &StorePath) -> Option<()> {
        let ((dir, _), asked, tree) = (path.inner.split()?, Instant::now(), path.tree.clone());
        let whole = tree.path_of(dir);
        self.state.lock().directories.note_lookup(&whole, asked).then_some(())?;
        let (scope, dir) = (Scope::Named(tree.clone()), dir.to_owned().try_into().ok()?);
        let walk = Walk {
            until: None,
            scope,
            dir,
            recursive: false,
            after: String::new(),
            max_rows: MAX_ROWS,
            wants_lease: true,
        };
        let cache = self.clone();
        self.fetcher.runtime.spawn(async move {
            let rows = cache.namenodes.call(walk).await.ok()?;
            let (listing, mut state) = (Listing::new(rows.decode().ok()?), cache.state.lock());
            let generation = rows.lease.map(|lease| lease.generation);
            state.directories.set_listing(&whole, listing, generation);
            state.note_lease(tree.dataset, rows.lease, asked);
            Some(())
        });
        Some(())
    }

    /// Drops the listing that has `path`, whose piece has moved to another pile since.
    pub fn unlist(&self, path: &StorePath) {
        if let Some((dir, _)) = path.inner.split() {
            let whole = path.tree.path_of(dir);
            self.state.lock().directories.set_listing(&whole, Listing::default(), None);
        }
    }

    /// The generation of the lease on `tree`, if there is one now. It is renewed in the background
    /// for as long as it is asked about.
    fn lease(self: &Arc<Self>, state: &mut State, tree: &Tree) -> Option<u64> {
        let lease = state.leases.get_mut(&tree.dataset).filter(|_| self.takes_leases)?;
        if lease.renew_at <= Instant::now() {
            lease.renew_at = Instant::now() + ASK_AGAIN_AFTER;
            let (cache, tree) = (self.clone(), tree.clone());
            // Any listing brings a lease, even one of no entries.
            self.fetcher.runtime.spawn(async move { cache.list(tree, PileId(0), 0..0).await });
        }
        lease.generation()
    }

    /// The file that is this one piece, if a guess holds it or is worth making for it.
    pub async fn by_piece(
        self: &Arc<Self>,
        tree: &Tree,
        piece: &Piece,
        group: Range<u32>,
    ) -> Option<Bytes> {
        let counters = &self.fetcher.counters;
        let mut may_wait = true;
        let (hit, started) = loop {
            let pending = {
                let mut state = self.state.lock();
                if let Some(held_at) = state.held.find(piece) {
                    self.count_lookup(&mut state, tree, held_at.0);
                    break (self.take(&mut state, tree, held_at), None);
                }
                match state.pending(piece.pile, piece.entry).filter(|_| may_wait) {
                    Some(pending) => pending,
                    None => {
                        let request = state.held.missed(piece, group);
                        break (None, request.map(|request| self.start(&mut state, tree, request)));
                    }
                }
            };
            counters.waiting(pending).await;
            may_wait = false;
        };
        if let Some(hit) = hit
            && let Some(bytes) = self.wait_for(hit).await
        {
            counters.hits.add(1);
            return Some(bytes);
        }
        counters.misses.add(1);
        counters.waiting(started?).await;
        let hit = {
            let mut state = self.state.lock();
            let held_at = state.held.find(piece)?;
            self.take(&mut state, tree, held_at)?
        };
        self.wait_for(hit).await
    }

    /// Notes that a guessed file is being read.
    fn take(self: &Arc<Self>, state: &mut State, tree: &Tree, held_at: HeldAt) -> Option<Hit> {
        if let Some(request) = state.held.take(held_at) {
            drop(self.start(state, tree, request));
        }
        let guess = state.held.guess(held_at.0)?;
        let file = &guess.files[held_at.1];
        let piece = FilePiece { stored: file.piece, compression: file.name.compression };
        Some(Hit(held_at, guess.fetch.files.clone(), piece))
    }

    /// Has a guess's paths listed again once lookups have cost as much as that will.
    fn count_lookup(self: &Arc<Self>, state: &mut State, tree: &Tree, id: GuessId) {
        let would_be_trusted = !self.max_staleness.is_zero() || self.lease(state, tree).is_some();
        let Some(Guess { files, fetch, .. }) = state.held.guess(id) else { return };
        fetch.lookups += 1;
        if fetch.lookups < 3 + files.len() / PATHS_PER_LOOKUP || !would_be_trusted {
            return;
        }
        fetch.lookups = 0;
        let (first, last) = (files[0].piece, files[files.len() - 1].piece);
        let (cache, tree) = (self.clone(), tree.clone());
        let entries = first.entry..last.entry + 1;
        self.fetcher.runtime.spawn(async move { cache.list(tree, first.pile, entries).await });
    }

    /// A guess that failed is dropped, and the reader fetches its file the ordinary way.
    async fn wait_for(&self, Hit(HeldAt(id, position), fetched, piece): Hit) -> Option<Bytes> {
        let bytes = prefetched(&self.fetcher, fetched, position, piece, 0..piece.size()).await;
        if bytes.is_none() {
            let mut state = self.state.lock();
            let failed = state.held.evict(id)?;
            state.forget(id, &failed);
        }
        bytes
    }

    /// Asks which files some entries are, and confirms the paths of those that are held.
    async fn list(
        &self,
        tree: Tree,
        pile: PileId,
        entries: Range<u32>,
    ) -> Option<(Found<Member>, Listed)> {
        let (at, changes) = (Instant::now(), self.changes.count(&tree.dataset));
        let members = Members { tree: tree.clone(), pile, entries, wants_lease: self.takes_leases };
        let found = self.namenodes.call(members).await.ok()?;
        let files = found.files.iter().map(|&(ref path, FilePiece { stored, compression })| {
            (Member { path: tree.path_of(path).into(), compression }, stored)
        });
        let files: Vec<_> = files.collect();
        let listed = Listed { at, changes, generation: found.lease.map(|lease| lease.generation) };
        let mut state = self.state.lock();
        state.note_lease(tree.dataset, found.lease, at);
        state.confirm(&files, listed);
        Some((Found { files, entries: found.entries, next: found.next }, listed))
    }

    /// Starts on a prefetch request in the background, so that it outlives a reader that is
    /// cancelled. The result is ready once its files are held or will not be.
    fn start(
        self: &Arc<Self>,
        state: &mut State,
        tree: &Tree,
        request: PrefetchRequest,
    ) -> Pending {
        let requests = state.pending.entry(request.pile).or_default();
        if let Some((_, same)) = requests.iter().find(|(entries, _)| *entries == request.entries) {
            return same.clone();
        }
        let (cache, tree, entries) = (self.clone(), tree.clone(), request.entries.clone());
        let task = self.fetcher.runtime.spawn(async move {
            let found = cache.list(tree, request.pile, request.entries.clone()).await;
            let mut state = cache.state.lock();
            if let Some((found, listed)) = found {
                cache.admit(&mut state, &request, found, listed);
            }
            let others = state.pending.entry(request.pile).or_default();
            others.retain(|(entries, _)| *entries != request.entries);
            if others.is_empty() {
                state.pending.remove(&request.pile);
            }
        });
        let pending = task.map(drop).boxed().shared();
        requests.push((entries, pending.clone()));
        pending
    }

    fn admit(
        &self,
        state: &mut State,
        request: &PrefetchRequest,
        found: Found<Member>,
        listed: Listed,
    ) {
        let fetch = |files: &[HeldFile<_>]| {
            let files = self.fetcher.share(files.iter().map(|file| file.piece));
            Fetch { files, lookups: 0 }
        };
        let admitted = state.held.admit(request, found, |file| file.path.len(), fetch);
        let Some((id, evicted)) = admitted else { return };
        evicted.iter().for_each(|(id, guess)| state.forget(*id, guess));
        let files = state.held.guess(id).into_iter().flat_map(|guess| &guess.files);
        for (position, file) in files.enumerate() {
            state.by_path.insert(file.name.path.clone(), (HeldAt(id, position), listed));
        }
    }
}
