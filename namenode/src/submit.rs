//! The leader's part in a client's change: what it checks before the change enters the log, and
//! what it adds to the outcome.
//!
//! A command in the log must always apply as it did in the release that wrote it. So a new reason to
//! refuse a change belongs here, unless applying that change would corrupt the state.

use std::collections::HashSet;

use phdfs_common::{
    codec,
    ids::RequestId,
    limits::{
        MAX_DICTIONARY_BYTES, MAX_FILE_BYTES, MAX_OBJECT_METADATA_BYTES, MAX_PILE_DATA_BYTES,
    },
    stored::{
        Adoption, Cause, Change, Commit, Content, FileRecord, Fingerprint, HistoryChange, Listing,
        ListingStep, ObjectChange, StripeChange, UserChange,
    },
    transport::Role,
    wire::{Refusal, access::Permit, change::Outcome, namenode::Submit},
};

use crate::{
    admission::Caller,
    audit,
    service::Service,
    state::{Action, Logged, Result, ensure, leases, listing, pinned_already},
};

const MAX_SUMMARY_BYTES: usize = 1024;

impl Service {
    pub async fn submit(
        &self,
        caller: &Caller,
        Submit { id, change, cause }: Submit,
    ) -> Result<Outcome> {
        self.check_change(caller, &change).await?;
        let mut allocation = None;
        if let Change::Allocate { dataset, lease, ref avoid, .. } = change {
            self.consensus.catch_up().await?;
            let random = &mut fastrand::Rng::new();
            let pipeline = self.piles.lock().pipeline(dataset, avoid, self.liveness(), random)?;
            allocation = Some((dataset, lease, pipeline));
        }
        let revokes = matches!(change, Change::Revoke(_) | Change::User(UserChange::Revoke { .. }));
        let id = logged_id(caller, id, &change);
        let mut cause = cause.unwrap_or_else(|| Cause {
            command: id.0,
            summary: audit::summary(&change),
            operation: None,
        });
        cause.summary.truncate(cause.summary.floor_char_boundary(MAX_SUMMARY_BYTES));
        let kind = cause.operation.as_ref().map(|operation| operation.kind);
        let no_read_leases = match (&change, kind) {
            (Change::Commit(_), Some(kind)) if kind.stages_files() => None,
            _ => self.wait_out_read_leases(&change).await?,
        };
        let (is_user, undo) = (caller.role() == Role::User, self.config.timing.undo);
        let is_pin = matches!(
            change,
            Change::Pin { .. }
                | Change::RenewPin { .. }
                | Change::History(HistoryChange::Open { .. })
        );
        let action = Action::Logged(Logged { change, is_user, cause, undo }.into());
        let command = self.command(caller.name(), id, action);
        if is_pin {
            self.consensus.catch_up().await?;
            let trial = command.clone();
            if let Some(outcome) = self.read(move |view| pinned_already(view, &trial)).await? {
                return Ok(outcome);
            }
        }
        let outcome = self.consensus.propose(command).await;
        if let (Err(Refusal::Busy | Refusal::NotLeader { .. }), Some(guard)) =
            (&outcome, no_read_leases)
        {
            guard.keep_until_settled();
        }
        let mut outcome = outcome?;
        if revokes {
            self.wait_until_datanodes_know_revocations().await;
        }
        if let (Outcome::Allocated(allocated), Some((dataset, lease, pipeline))) =
            (&mut outcome, allocation)
        {
            // A repeated request gets the remembered block, which may have been committed since.
            let block = allocated.block;
            self.read_small(move |view| leases::check_unwritten(view, lease, block)).await?;
            allocated.pipeline = pipeline.clone();
            if let Some(holder) = caller.grant_holder() {
                let permit = Permit::Write { dataset, block, pipeline };
                allocated.grant =
                    Some(self.credentials.grant(holder, permit, self.config.timing.grant)?.into());
            }
        }
        Ok(outcome)
    }

    async fn check_change(&self, caller: &Caller, change: &Change) -> Result<()> {
        match change {
            Change::Commit(Commit { files, .. }) | Change::Adopt(Adoption { files, .. }) => {
                files.iter().try_for_each(|file| {
                    let is_stored = !matches!(file.record.content, Content::Outside { .. });
                    ensure(is_stored, "a stored file claims to be in a source")?;
                    check_pieces(&file.record)
                })
            }
            Change::Listing(Listing { step: ListingStep::Add { files, .. }, .. }) => {
                files.iter().try_for_each(|file| check_pieces(&file.record))
            }
            Change::Object(ObjectChange::StartUpload { headers, .. }) => {
                check_object_bytes(codec::encoded_len(headers))
            }
            Change::SetLeaving { node, is_leaving: true } => {
                self.consensus.catch_up().await?;
                self.piles.lock().can_spare(*node, self.liveness())
            }
            Change::Stripe(StripeChange::SetCode { code, .. }) => {
                self.consensus.catch_up().await?;
                let check = || self.piles.lock().check_code(*code, self.liveness());
                if check().is_err() {
                    self.wait_for_reports().await;
                }
                check()
            }
            Change::Stripe(StripeChange::Discard(stripe)) => {
                self.consensus.catch_up().await?;
                self.piles.lock().can_do_without(stripe, self.liveness())
            }
            Change::CreateSnapshot { dataset, .. } => {
                self.consensus.catch_up().await?;
                let dataset = dataset.clone();
                self.read(move |view| listing::check_keeps_bytes(view, &dataset)).await
            }
            Change::Revoke(revocations) => {
                self.consensus.catch_up().await?;
                self.check_revocable(caller, revocations)
            }
            _ => Ok(()),
        }
    }
}

fn check_object_bytes(bytes: usize) -> Result<()> {
    Refusal::check_range("the bytes of a file's S3 metadata", bytes, 0..=MAX_OBJECT_METADATA_BYTES)
}

/// Refuses a list of pieces that no writer makes, and that could be very long at no cost in space.
fn check_pieces(file: &FileRecord) -> Result<()> {
    Refusal::check_range("a file's bytes", file.size as usize, 0..=MAX_FILE_BYTES as usize)?;
    check_object_bytes(file.object().map_or(0, |object| object.max_bytes()))?;
    let pieces = file.held_pieces();
    let all_fit = pieces.iter().all(|piece| piece.len <= MAX_PILE_DATA_BYTES);
    ensure(all_fit, "a piece is larger than a pile")?;
    check_compression(file)?;
    let has_gap = pieces.iter().rev().skip(1).any(|piece| piece.len == 0);
    ensure(!has_gap, "a piece is empty, and is not its file's last")?;
    let mut entries = HashSet::new();
    let all_differ = pieces.len() <= 1 || pieces.iter().all(|p| entries.insert((p.pile, p.entry)));
    ensure(all_differ, "a file has the same piece twice")
}

/// Refuses sizes that would have a reader take more memory than any piece needs.
fn check_compression(file: &FileRecord) -> Result<()> {
    let (pieces, compression) = (file.held_pieces(), file.compression());
    let is_for_each = compression.is_empty() || compression.len() == pieces.len();
    ensure(is_for_each, "the list of compressed pieces is not as long as that of all pieces")?;
    for (piece, compression) in pieces.iter().zip(compression) {
        let Some(compression) = compression else { continue };
        let fits = piece.len > 0 && (1..=MAX_PILE_DATA_BYTES).contains(&compression.size);
        ensure(fits, "a compressed piece is empty, or its original is larger than a pile")?;
        let fits = compression.dictionary.is_none_or(|own| own.len <= MAX_DICTIONARY_BYTES);
        ensure(fits, "a dictionary is too large")?;
    }
    Ok(())
}

/// The id under which a change's outcome is remembered. The caller chooses `id`, so on its own that
/// could name the outcome of another caller's change, or of another change of the same caller.
fn logged_id(caller: &Caller, id: RequestId, change: &Change) -> RequestId {
    let request = codec::encode(&(caller.identity.key, caller.name(), id, change));
    RequestId(Fingerprint::of(&request).short())
}
