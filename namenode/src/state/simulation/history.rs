//! Stages, moves, purges and going back, and the check that undo keeps what it promises.

use phdfs_common::wire::history::Changes;

use super::*;

/// A listing with no sign of where the files' bytes lie.
fn without_places(mut rows: Listing) -> Listing {
    for (_, node) in &mut rows {
        if let Node::File(FileRecord { content: Content::Piled { pieces, .. }, .. }) = node {
            pieces.clear();
        }
    }
    rows
}

impl World {
    fn dataset(&self) -> Result<DatasetRow> {
        datasets::named(&self.memory, &label("ds"))
    }

    fn history(&mut self, change: HistoryChange) -> Result<Outcome> {
        self.change(Change::History(change))
    }

    /// Stages a few blocks, and perhaps publishes them.
    fn stage(&mut self) -> Result<Outcome> {
        let kind = OperationKind::Staged { may_displace: self.random.bool() };
        let id = self.random.u64(..2);
        self.operation = Some(Operation { id, target: InnerPath::default(), kind });
        for _ in 0..self.random.usize(1..4) {
            let _ = self.allocate().and_then(|_| self.commit());
        }
        let (dataset, paths) = (label("ds"), vec![self.inner_path(), self.inner_path()]);
        let outcome = match self.random.u8(..6) {
            0 => self.history(HistoryChange::End { dataset, is_to_resume: false }),
            1 => self.history(HistoryChange::Unstage { dataset, paths }),
            _ => self
                .history(HistoryChange::StageRemovals {
                    dataset: dataset.clone(),
                    number: 0,
                    paths,
                })
                .and_then(|_| {
                    self.history(HistoryChange::Publish { dataset, removals: 1, schema: None })
                }),
        };
        self.operation = None;
        outcome
    }

    /// Starts or goes on with a multipart upload, and perhaps completes or aborts it.
    fn upload(&mut self) -> Result<Outcome> {
        let (id, dataset) = (self.random.u64(2..5), label("ds"));
        let step = |is_completion| {
            let kind = OperationKind::Multipart { is_completion };
            Some(Operation { id, target: InnerPath::default(), kind })
        };
        self.operation = step(false);
        let start = ObjectChange::StartUpload { dataset: dataset.clone(), headers: Vec::new() };
        let _ = self.change(Change::Object(start));
        let _ = self.allocate().and_then(|_| self.commit());
        self.operation = step(self.random.bool());
        let outcome = match self.random.u8(..4) {
            0 => self.history(HistoryChange::End { dataset, is_to_resume: false }),
            _ => self.allocate().and_then(|_| self.commit()),
        };
        self.operation = None;
        outcome
    }

    /// Moves some files to a new block, as a compaction does.
    fn relocate(&mut self) -> Result<Outcome> {
        self.allocate()?;
        let (dataset, lease, id) = self.uploads.pop().unwrap();
        let ((piles, places), mut files) = (self.new_piles(), Vec::new());
        let pin = Change::Pin { tree: label("ds").into(), version: None, resumable: false };
        let Outcome::Version { version, .. } = self.change(pin)? else { panic!() };
        let mut places = places.into_iter();
        for (path, node) in self.list(dataset, version.number, 100) {
            if let Node::File(old @ FileRecord { size: 10, .. }) = node
                && let Some(place) = places.next()
            {
                let (Piece { pile, entry, .. }, hash) = (old.pieces()[0], old.hash());
                let content = Content::Piled {
                    pieces: place.record.pieces().into(),
                    group: 0..3,
                    hash,
                    object: None,
                    compression: Vec::new(),
                };
                let (record, condition) =
                    (FileRecord { content, ..old }, Condition::Replaces { pile, entry });
                files.push(NewFile { path: path.try_into().unwrap(), record, condition });
            }
        }
        let block = Some(StoredBlock {
            id,
            lease,
            ends_lease: true,
            piles,
            replicas: vec![NodeId(1), NodeId(2)],
        });
        self.change(Change::Commit(Commit { dataset, block, dirs: Vec::new(), files }))
    }

    pub(super) fn history_step(&mut self) -> Result<Outcome> {
        let name = label("ds");
        match self.random.u8(..24) {
            20..22 => self.upload(),
            22..24 => {
                let mut key =
                    || ObjectKey { path: self.inner_path(), is_marker: self.random.bool() };
                let keys = vec![key(), key(), key()];
                self.change(Change::Object(ObjectChange::Delete { dataset: name, keys }))
            }
            0..6 => self.stage(),
            6..11 => self.relocate(),
            11..14 => {
                let version = Some(self.random.u64(..=self.dataset()?.record.current.number));
                self.change(Change::Pin { tree: name.into(), version, resumable: false })
            }
            14..17 => self.history(HistoryChange::Undelete(name)),
            17 => self.history(HistoryChange::PurgeUndo(name)),
            18 => {
                let undo = Some(Duration::from_secs(self.random.u64(..100)));
                self.history(HistoryChange::SetUndo { dataset: name, undo })
            }
            _ => {
                let (path, id) = (self.path(), self.dataset()?.record.current.dataset);
                self.history(HistoryChange::Purge { path, recursive: true })?;
                self.past.retain(|(dataset, _), _| *dataset != id);
                Ok(Outcome::Done)
            }
        }
    }

    /// Every version that undo keeps is as it was, the current one changes only with its number, and
    /// the changed paths cover all that differs from one version to the next.
    pub(super) fn check_undo(&mut self) {
        for (key, history) in self.rows::<History>(keys::HISTORIES) {
            let id = DatasetId(keys::number(&key, 0));
            let row: DatasetRow = (&self.memory as &dyn View).require(&keys::dataset(id)).unwrap();
            let current = row.record.current.number;
            let now = without_places(self.list(id, current, 100));
            self.past.entry((id, current)).or_insert_with(|| now.clone());
            for (&(_, version), was) in
                self.past.range((id, history.kept_from().unwrap_or(current))..=(id, current))
            {
                assert_eq!(&without_places(self.list(id, version, 100)), was, "version {version}");
                let call = Changes {
                    dataset: id,
                    from: (version + 1, 0),
                    until: current,
                    are_deletions: false,
                };
                let Ok(page) = journal::changes(&self.memory, call) else { continue };
                let changed: Vec<_> =
                    page.unwrap().rows.into_iter().flat_map(|(_, note)| note.paths).collect();
                let is_noted = |path: &str| {
                    changed.iter().any(|own| phdfs_common::path::is_within(path, own.as_str()))
                };
                let differs = |row: &&(String, Node)| {
                    matches!(row.1, Node::File(_)) && was.contains(row) != now.contains(row)
                };
                assert!(was.iter().chain(&now).filter(differs).all(|(path, _)| is_noted(path)));
            }
        }
    }
}

#[test]
fn undo_keeps_no_second_copy_of_files_that_were_only_moved() {
    let mut world = World::new(3);
    world.allocate().and_then(|_| world.commit()).unwrap();
    world.relocate().and_then(|_| world.relocate()).unwrap();
    world.check_undo();
    world.now = world.now.after(Duration::from_secs(60));
    world.run(Action::Expire).unwrap();
    world.sweep_up();
    world.check();
    world.check_undo();
    let dataset = world.dataset().unwrap();
    assert_eq!(History::of(&world.memory, &dataset).unwrap().kept_from(), Some(0));
    assert_eq!(
        (dataset.record.space.held_bytes, world.rows::<BlockRow>(keys::BLOCKS).len()),
        (0, 1)
    );
}
