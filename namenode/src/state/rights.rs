//! What a user needs for each change, and whether they have it.
//!
//! A change is checked when it is applied, and a query in the view that answers it, so no rename or
//! revocation can slip in between. A dataset that is missing passes, for the request to report.

use phdfs_common::{
    ids::{DatasetId, LeaseId},
    path::{LOST_AND_FOUND, Label},
    stored::{AccessChange, Change, HistoryChange, ObjectChange, Right, StripeChange, UserRecord},
    wire::Refusal,
};

use super::{Result, View, datasets, keys, recovery::RECOVERY_LEASE, rows::DatasetRow};

#[derive(Clone)]
pub enum Need {
    /// Being a user is enough.
    Nothing,
    /// A right on the dataset with this name.
    ByName(Right, Label),
    ById(Right, DatasetId),
    /// To write to the dataset, or to make it if it is missing.
    WriteOrCreate(Label),
    Admin,
}

impl Need {
    pub fn named(right: Right, dataset: &Label) -> Self {
        Self::ByName(right, dataset.clone())
    }

    /// A lease's random id is its writer's secret, but everyone knows that of a recovery.
    fn with_lease(self, lease: Option<LeaseId>) -> Self {
        if lease == Some(RECOVERY_LEASE) { Self::Admin } else { self }
    }

    pub fn of(change: &Change) -> Self {
        use Right::{Own, Read, Write};
        match change {
            Change::EnsureDataset { name, .. } => Self::WriteOrCreate(name.clone()),
            Change::Mkdir { path, .. } => Self::WriteOrCreate(path.tree.dataset.clone()),
            Change::Rename { to, .. }
                if to.inner.is_root() && to.tree.dataset.as_str() == LOST_AND_FOUND =>
            {
                Self::Admin
            }
            Change::Rename { from: path, .. }
            | Change::Delete { path, .. }
            | Change::RemoveDir { path } => {
                Self::named(if path.inner.is_root() { Own } else { Write }, &path.tree.dataset)
            }
            Change::History(change) => Self::of_history(change),
            Change::Pin { tree, .. } => Self::named(Read, &tree.dataset),
            Change::RenewPin { dataset, .. } => Self::ById(Read, *dataset),
            Change::SetSchema { dataset, .. } | Change::SetCompression { dataset, .. } => {
                Self::ById(Write, *dataset)
            }
            Change::CreateSnapshot { dataset, .. }
            | Change::Object(
                ObjectChange::StartUpload { dataset, .. } | ObjectChange::Delete { dataset, .. },
            ) => Self::named(Write, dataset),
            Change::Allocate { dataset, lease, .. } => {
                Self::ById(Write, *dataset).with_lease(Some(*lease))
            }
            Change::Commit(commit) => Self::ById(Write, commit.dataset)
                .with_lease(commit.block.as_ref().map(|block| block.lease)),
            Change::RenewLease(lease) | Change::EndLease(lease) => {
                Self::Nothing.with_lease(Some(*lease))
            }
            Change::SetReplication { dataset, .. }
            | Change::Stripe(StripeChange::SetCode { dataset, .. })
            | Change::DeleteSnapshot { dataset, .. }
            | Change::DropIdlePins { dataset }
            | Change::SetAccess { dataset, change: AccessChange::Right { .. } } => {
                Self::named(Own, dataset)
            }
            Change::SetAccess { .. }
            | Change::User(_)
            | Change::Revoke(_)
            | Change::SetLeaving { .. }
            | Change::RecoverDataset { .. }
            | Change::Adopt(_)
            | Change::Reconcile
            | Change::Stripe(_)
            | Change::Slots(_)
            | Change::Listing(_) => Self::Admin,
        }
    }

    fn of_history(change: &HistoryChange) -> Self {
        use HistoryChange::*;
        match change {
            Open { path, .. } => Self::named(Right::Read, &path.tree.dataset),
            Unstage { dataset, .. }
            | StageRemovals { dataset, .. }
            | Publish { dataset, .. }
            | End { dataset, .. }
            | Accept(dataset) => Self::named(Right::Write, dataset),
            Proceed { dataset, .. } => Self::ById(Right::Write, *dataset),
            // The command itself looks only among the caller's own.
            Undelete(_) => Self::Nothing,
            Purge { path, .. } => Self::named(Right::Own, &path.tree.dataset),
            PurgeUndo(dataset) | SetUndo { dataset, .. } => Self::named(Right::Own, dataset),
        }
    }

    pub fn check(&self, view: &dyn View, user: &UserRecord) -> Result<()> {
        let deny = |what| Err(Refusal::Denied { user: user.name.clone(), what });
        let (right, dataset): (_, Option<DatasetRow>) = match self {
            Self::Nothing => return Ok(()),
            Self::Admin => return deny("do this; it takes an admin".into()),
            Self::ByName(right, name) => (*right, datasets::find(view, name)?),
            Self::ById(right, id) => (*right, view.get(&keys::dataset(*id))?),
            Self::WriteOrCreate(name) => match datasets::find(view, name)? {
                None if !user.may_create || name.as_str() == LOST_AND_FOUND => {
                    return deny(format!("create /{name}"));
                }
                found => (Right::Write, found),
            },
        };
        match dataset.map(|dataset| dataset.record) {
            Some(record) if !record.access.allows(&user.name, right) => deny(match right {
                Right::Read => format!("read /{}", record.name),
                Right::Write => format!("write to /{}", record.name),
                Right::Own => format!("do this to /{}; it takes its owner", record.name),
            }),
            _ => Ok(()),
        }
    }
}
