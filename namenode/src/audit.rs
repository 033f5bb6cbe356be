//! Which requests go to the audit log, and the words for a change there and in a dataset's log.

use phdfs_common::{
    stored::{
        AccessChange, Change, Fingerprint, HistoryChange, ObjectChange, Right, SlotChange,
        StripeChange, UserChange,
    },
    transport::Role,
    wire::{Refusal, namenode::Regroup},
};

use crate::{admission::Caller, service::Service, state::Result};

impl Service {
    /// Notes an action in the audit log, unless it was only asked of the wrong namenode.
    pub async fn record<T>(
        &self,
        caller: &Caller,
        action: Option<String>,
        outcome: Result<T>,
    ) -> Result<T> {
        let who = caller.actor();
        match (outcome.as_ref().err(), action) {
            (Some(Refusal::NotLeader { .. }), _) => {}
            (
                Some(
                    no @ (Refusal::Denied { .. } | Refusal::Revoked(_) | Refusal::OverQuota { .. }),
                ),
                _,
            ) => {
                self.audit.refusal(who, no).await;
            }
            // Any user can fail as often as they like, so that must be limited as refusals are.
            (Some(failure), Some(_)) if who.role == Role::User => {
                self.audit.refusal(who, failure).await
            }
            (failure, Some(action)) => self.audit.action(who, &action, failure).await,
            (_, None) => {}
        }
        outcome
    }
}

/// How the audit log words a change of the group.
pub(crate) fn regrouping(change: &Regroup) -> String {
    match change {
        Regroup::Add { id, address } => format!("add namenode {id} at {address}"),
        Regroup::Remove { id } => format!("remove namenode {id}"),
    }
}

/// How a dataset's log words a change that is a command of its own.
pub(crate) fn summary(change: &Change) -> String {
    match change {
        Change::Mkdir { path, .. } => format!("mkdir {path}"),
        Change::Rename { from, to } => format!("mv {from} {to}"),
        Change::Delete { path, .. } | Change::RemoveDir { path } => format!("rm {path}"),
        Change::History(HistoryChange::Purge { path, .. }) => format!("rm --purge {path}"),
        Change::SetSchema { .. } => "set the fields or layout".into(),
        Change::Commit(_) => "write".into(),
        Change::Object(ObjectChange::Delete { dataset, keys }) => match &keys[..] {
            [only] => format!("S3 delete /{dataset}/{}", only.path.as_str()),
            all => format!("S3 delete of {} keys", all.len()),
        },
        _ => action(change).unwrap_or_default(),
    }
}

/// How the audit log words a change. It leaves out everyday reading and writing.
pub(crate) fn action(change: &Change) -> Option<String> {
    let limit = |limit: &Option<u64>| limit.map_or("none".into(), |limit| limit.to_string());
    Some(match change {
        Change::User(UserChange::Add { name, may_create: Some(may), .. }) => {
            format!(
                "add user {name:.80}, who may {}create datasets",
                if *may { "" } else { "not " }
            )
        }
        Change::User(UserChange::Add { name, .. }) => format!("add user {name:.80}"),
        Change::User(UserChange::Revoke { name }) => format!("revoke user {name:.80}"),
        Change::User(UserChange::AddKey(key)) => {
            format!("add the access key {:.80} for {:.80}", key.id, key.user)
        }
        Change::Revoke(revocations)
            if let [only] = &revocations[..]
                && only.key == Fingerprint::of(only.name.as_bytes()) =>
        {
            format!("revoke the access key {:.80}", only.name)
        }
        Change::Revoke(revocations) => {
            let each = revocations.iter().map(|one| format!("{:.80} ({})", one.name, one.key));
            format!("revoke the certificate of {}", each.collect::<Vec<_>>().join(", "))
        }
        Change::SetAccess { dataset, change } => match change {
            AccessChange::Owner(owner) => {
                format!("set the owner of /{dataset} to {:.80}", owner.as_deref().unwrap_or("none"))
            }
            AccessChange::Right { user, right: None } => format!("take /{dataset} from {user:.80}"),
            AccessChange::Right { user, right: Some(Right::Read) } => {
                format!("let {user:.80} read /{dataset}")
            }
            AccessChange::Right { user, .. } => format!("let {user:.80} write to /{dataset}"),
            AccessChange::QuotaBytes(to) => {
                format!("set the byte quota of /{dataset} to {}", limit(to))
            }
            AccessChange::QuotaFiles(to) => {
                format!("set the file quota of /{dataset} to {}", limit(to))
            }
        },
        Change::Delete { path, .. } | Change::RemoveDir { path } if path.inner.is_root() => {
            format!("delete {path}")
        }
        Change::Rename { from, to } if from.inner.is_root() => format!("rename {from} to {to}"),
        Change::SetReplication { dataset, replication } => {
            format!("set the replication of /{dataset} to {replication}")
        }
        Change::Stripe(StripeChange::SetCode { dataset, code }) => {
            format!("encode /{dataset} as {code}")
        }
        Change::Stripe(StripeChange::Discard(stripe)) => {
            format!("discard stripe {}", stripe.shards.last()?.block)
        }
        Change::SetCompression { dataset, is_on } => {
            format!("turn compression {} for dataset {dataset}", if *is_on { "on" } else { "off" })
        }
        Change::DeleteSnapshot { dataset, name } => format!("delete /{dataset}@{name}"),
        Change::DropIdlePins { dataset } => format!("drop the idle pins of /{dataset}"),
        Change::SetLeaving { node, is_leaving: true } => format!("decommission datanode {node}"),
        Change::SetLeaving { node, is_leaving: false } => format!("recommission datanode {node}"),
        Change::RecoverDataset { name, .. } => format!("recover /{name}"),
        Change::History(HistoryChange::Purge { path, .. }) => format!("purge {path}"),
        Change::History(HistoryChange::PurgeUndo(name)) => format!("purge the undo of /{name}"),
        Change::History(HistoryChange::Undelete(name)) => format!("undelete /{name}"),
        Change::History(HistoryChange::SetUndo { dataset, undo }) => match undo {
            Some(undo) => format!("set the undo of /{dataset} to {} s", undo.as_secs()),
            None => format!("set the undo of /{dataset} to the cluster's"),
        },
        Change::Reconcile => "end a recovery".into(),
        Change::Slots(change) => match change {
            SlotChange::CreateAccelerator(new) => format!("create accelerator {}", new.name),
            SlotChange::ResizeAccelerator { name, .. } => format!("resize accelerator {name}"),
            SlotChange::DeleteAccelerator(name) => format!("delete accelerator {name}"),
            SlotChange::CreateSlot(new) => {
                let source = new.creates.as_ref().and_then(|dataset| dataset.source.as_ref());
                let source = source.map_or(String::new(), |url| format!(" from {url}"));
                format!("create slot {} for /{}{source}", new.name, new.dataset)
            }
            SlotChange::Reload(name) => format!("reload slot {name}"),
            SlotChange::Stop(name) => format!("stop slot {name}"),
            SlotChange::DeleteSlot(name) => format!("delete slot {name}"),
        },
        _ => return None,
    })
}
