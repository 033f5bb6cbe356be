//! The files that were fetched on a guess, and reads by path that go through them.
//!
//! Bytes are cached by pile and entry, which never change, so they cannot be stale. What can be
//! stale is the belief that a path still names an entry. That belief saves the call to the namenode,
//! and is dropped after `max_staleness`, or at once when this client changes the dataset. A read
//! then looks its path up again, and is still served from the cache if the entry is the same.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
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
    checksum::crc32c,
    ids::PileId,
    path::{Label, StorePath, Tree},
    wire::{Piece, namenode::Members},
};

use super::{
    Fetcher, PIECE_OVERHEAD_BYTES,
    guess::{Guesser, Scope},
};
use crate::{Config, Result, namenodes::Namenodes};

/// Datasets share this many counters of changes. Sharing one costs only a needless lookup.
const CHANGE_COUNTERS: usize = 64;

pub(crate) struct GuessCache {
    namenodes: Arc<Namenodes>,
    fetcher: Fetcher,
    max_bytes: usize,
    max_staleness: Duration,
    changes: [AtomicU64; CHANGE_COUNTERS],
    state: Mutex<State>,
}

struct State {
    guesser: Guesser,
    guesses: LruCache<GuessId, Guess>,
    by_path: HashMap<Arc<str>, (GuessId, usize)>,
    by_pile: HashMap<PileId, Vec<GuessId>>,
    bytes: usize,
    next_id: GuessId,
}

type GuessId = u64;
type Fetched = Shared<BoxFuture<'static, Arc<Vec<Result<Bytes>>>>>;

/// Files of one pile that share one fetch.
struct Guess {
    pile: PileId,
    scope: Scope,
    /// In entry order.
    files: Vec<GuessedFile>,
    fetched: Fetched,
    cost: usize,
    /// Both taken before the namenode was asked for the paths.
    listed: (Instant, u64),
    unread: usize,
    /// The next pile, and the number of unread files at which to start on it.
    read_ahead: Option<(PileId, usize)>,
}

struct GuessedFile {
    path: Arc<str>,
    piece: Piece,
    is_read: bool,
}

/// A file's place in a fetch that may still be under way.
struct Ticket {
    guess: GuessId,
    fetched: Fetched,
    position: usize,
}

/// Outdates a dataset's cached paths when it is dropped.
pub(crate) struct Outdate<'a>(&'a AtomicU64);

impl Drop for Outdate<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl State {
    fn find(&self, piece: &Piece) -> Option<(GuessId, usize)> {
        self.by_pile.get(&piece.pile)?.iter().find_map(|id| {
            let files = &self.guesses.peek(id)?.files;
            let position = files.binary_search_by_key(&piece.entry, |file| file.piece.entry);
            Some((*id, position.ok()?))
        })
    }

    fn evict(&mut self, id: GuessId) {
        let Some(guess) = self.guesses.pop(&id) else { return };
        self.bytes -= guess.cost;
        for file in &guess.files {
            if self.by_path.get(&file.path).is_some_and(|(owner, _)| *owner == id) {
                self.by_path.remove(&file.path);
            }
        }
        let others = self.by_pile.entry(guess.pile).or_default();
        others.retain(|other| *other != id);
        if others.is_empty() {
            self.by_pile.remove(&guess.pile);
        }
    }
}

impl GuessCache {
    pub fn new(config: &Config, namenodes: Arc<Namenodes>, fetcher: Fetcher) -> Arc<Self> {
        let max_bytes = config.cache_size.as_u64() as usize;
        let state = State {
            guesser: Guesser::new(max_bytes),
            guesses: LruCache::unbounded(),
            by_path: HashMap::new(),
            by_pile: HashMap::new(),
            bytes: 0,
            next_id: 0,
        };
        Arc::new(Self {
            namenodes,
            fetcher,
            max_bytes,
            max_staleness: config.max_staleness,
            changes: std::array::from_fn(|_| AtomicU64::new(0)),
            state: Mutex::new(state),
        })
    }

    fn changes_of(&self, dataset: &Label) -> &AtomicU64 {
        &self.changes[crc32c(dataset.as_str().as_bytes()) as usize % CHANGE_COUNTERS]
    }

    pub fn outdate_on_drop(&self, dataset: &Label) -> Outdate<'_> {
        Outdate(self.changes_of(dataset))
    }

    /// The file at `path`, if a guess holds it and its path can still be trusted.
    pub async fn by_path(self: &Arc<Self>, path: &StorePath) -> Option<Bytes> {
        let ticket = {
            let mut state = self.state.lock();
            let (id, position) = *state.by_path.get(path.to_string().as_str())?;
            let (listed_at, changes) = state.guesses.peek(&id)?.listed;
            let is_fresh = listed_at.elapsed() < self.max_staleness
                && changes == self.changes_of(&path.tree.dataset).load(SeqCst);
            is_fresh.then(|| self.take(&mut state, &path.tree, id, position))??
        };
        self.redeem(ticket).await.inspect(|_| self.fetcher.counters.hits.add(1))
    }

    /// The file that is this one piece, if a guess holds it or is worth making for it.
    pub async fn by_piece(
        self: &Arc<Self>,
        tree: &Tree,
        piece: &Piece,
        group: Range<u32>,
    ) -> Option<Bytes> {
        let counters = &self.fetcher.counters;
        if let Some(ticket) = self.ticket(tree, piece) {
            counters.hits.add(1);
            return self.redeem(ticket).await;
        }
        counters.misses.add(1);
        let (scope, entries) = self.state.lock().guesser.missed(piece, group)?;
        let members = Members { tree: tree.clone(), pile: piece.pile, entries };
        counters.waiting(self.guess(members, scope, Some(piece.entry))).await;
        self.redeem(self.ticket(tree, piece)?).await
    }

    fn ticket(self: &Arc<Self>, tree: &Tree, piece: &Piece) -> Option<Ticket> {
        let mut state = self.state.lock();
        let (id, position) = state.find(piece)?;
        self.take(&mut state, tree, id, position)
    }

    /// Notes that a guessed file is being read.
    fn take(
        self: &Arc<Self>,
        state: &mut State,
        tree: &Tree,
        id: GuessId,
        position: usize,
    ) -> Option<Ticket> {
        let guess = state.guesses.get_mut(&id)?;
        let ticket = Ticket { guess: id, fetched: guess.fetched.clone(), position };
        let file = &mut guess.files[position];
        if std::mem::replace(&mut file.is_read, true) {
            return Some(ticket);
        }
        state.guesser.hit(guess.scope, &file.piece);
        self.fetcher.counters.guessed_and_read_bytes.add(file.piece.len.into());
        guess.unread -= 1;
        if let Some((next, _)) = guess.read_ahead.take_if(|(_, at)| guess.unread <= *at)
            && state.guesser.may_read_ahead()
        {
            let members = Members { tree: tree.clone(), pile: next, entries: 0..u32::MAX };
            let cache = self.clone();
            self.fetcher
                .runtime
                .spawn(async move { cache.guess(members, Scope::Pile, None).await });
        }
        if guess.unread == 0 {
            // A used-up guess makes room before one that another reader is still waiting for.
            state.guesses.demote(&id);
        }
        Some(ticket)
    }

    /// A guess that failed is dropped, and the reader fetches its file the ordinary way.
    async fn redeem(&self, Ticket { guess, fetched, position }: Ticket) -> Option<Bytes> {
        let file = |files: &Vec<Result<Bytes>>| files.get(position)?.as_ref().ok().cloned();
        let bytes = match fetched.peek() {
            Some(files) => file(files),
            None => file(&*self.fetcher.counters.waiting(fetched).await),
        };
        if bytes.is_none() {
            self.state.lock().evict(guess);
        }
        bytes
    }

    /// Starts fetching those of `members` that no other guess holds. `wanted` is the entry that a
    /// reader is waiting for, if this is not a read ahead.
    async fn guess(&self, members: Members, scope: Scope, wanted: Option<u32>) {
        if self.max_bytes == 0 {
            return;
        }
        let (tree, pile) = (members.tree.clone(), members.pile);
        let listed = (Instant::now(), self.changes_of(&tree.dataset).load(SeqCst));
        let Ok(mut found) = self.namenodes.call(members).await else { return };

        let mut state = self.state.lock();
        found.files.retain(|(_, piece)| state.find(piece).is_none());
        let cost_of = |(path, piece): &(String, Piece)| {
            piece.len as usize + path.len() + PIECE_OVERHEAD_BYTES
        };
        let most = self.max_bytes / 2;
        let mut cost: usize = found.files.iter().map(cost_of).sum();
        if cost > most {
            cost = 0;
            found.files.retain(|file| {
                let is_kept = Some(file.1.entry) >= wanted && cost + cost_of(file) <= most;
                cost += if is_kept { cost_of(file) } else { 0 };
                is_kept
            });
        }
        if found.files.is_empty() {
            return;
        }
        while state.bytes + cost > self.max_bytes {
            let Some((&oldest, _)) = state.guesses.peek_lru() else { break };
            state.evict(oldest);
        }

        let id = state.next_id;
        state.next_id += 1;
        let fetch = self.fetcher.spawn(found.files.iter().map(|file| file.1.into()).collect());
        let files: Vec<_> = (found.files.iter())
            .map(|(path, piece)| GuessedFile {
                path: tree.path_of(path).into(),
                piece: *piece,
                is_read: false,
            })
            .collect();
        let paths = files.iter().enumerate().map(|(at, file)| (file.path.clone(), (id, at)));
        state.by_path.extend(paths);
        let bytes: usize = files.iter().map(|file| file.piece.len as usize).sum();
        state.guesser.spend(scope, bytes);
        self.fetcher.counters.guessed_bytes.add(bytes as u64);

        // A reader that has come here from the pile before gets the next one at its first read.
        // Any other must first use half of a guess that is a good part of its pile.
        let is_large = scope == Scope::Pile || files.len() * 2 > found.entries as usize;
        let start_at = if wanted.is_none() { files.len() } else { files.len() / 2 };
        let guess = Guess {
            pile,
            scope,
            fetched: fetch.map(|files| Arc::new(files.unwrap_or_default())).boxed().shared(),
            cost,
            listed,
            unread: files.len(),
            read_ahead: found.next.filter(|_| is_large).map(|next| (next, start_at)),
            files,
        };
        state.bytes += cost;
        state.by_pile.entry(pile).or_default().push(id);
        state.guesses.put(id, guess);
    }
}
