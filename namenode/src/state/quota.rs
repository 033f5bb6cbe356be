//! Quotas. A commit that would take a dataset over one, or further over it, is refused whole.

use phdfs_common::{
    stored::{Commit, Condition, DatasetRecord},
    wire::Refusal,
};

use super::{Result, datasets, operations, txn::Txn};

/// Checks a commit that has been applied to `txn`, against the dataset as it was before.
pub fn check(txn: &Txn, commit: &Commit, before: &DatasetRecord) -> Result<()> {
    // Compaction takes space in order to free more. On a user's word it gets as much again.
    let moves_only = commit.files.iter().all(|f| matches!(f.condition, Condition::Replaces { .. }));
    if moves_only && txn.command.user().is_none() {
        return Ok(());
    }
    let leeway = if moves_only { 2 } else { 1 };
    let (quota, after) =
        (before.access.quota, datasets::by_id(txn.view(), commit.dataset)?.record.space);
    let replacements = operations::replacements(txn, commit.dataset)?;
    for (unit, quota, had, would_have) in [
        ("bytes", quota.bytes, before.space.pile_bytes, after.pile_bytes),
        ("files", quota.files, before.space.files, after.files.saturating_sub(replacements)),
    ] {
        if let Some(quota) =
            quota.filter(|&quota| would_have > quota.saturating_mul(leeway).max(had))
        {
            let (dataset, unit) = (format!("/{}", before.name), unit.into());
            return Err(Refusal::OverQuota { dataset, unit, would_have, quota });
        }
    }
    Ok(())
}
