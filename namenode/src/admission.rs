//! Who may make which request, and what goes to the audit log.

use std::sync::Arc;

use phdfs_common::{
    transport::{Identity, Role},
    wire::{
        DatasetRecord, Refusal,
        access::{
            AccessChange, Fingerprint, GrantRead, Granted, Permit, Right, Token, UserChange,
            UserRecord,
        },
        change::Change,
        namenode::{Check, ListDatasets, Page, Regroup, Request, Scope},
        slots::{Accelerators, SlotChange},
    },
};

use crate::{
    service::Service,
    state::{Policy, Result, View, keys, queries, rights::Need, rows::DatasetRow, users},
};

/// Who is asking, and what they need for it if they are a user.
#[derive(Clone)]
pub(crate) struct Caller {
    pub identity: Arc<Identity>,
    /// A gateway, which is an admin, asks for the user of this token.
    token: Option<Token>,
    need: Need,
}

const CLIENTS: &[Role] = &[Role::Admin, Role::User];
/// A worker is a client with its datanode's certificate.
const CLIENTS_AND_WORKERS: &[Role] = &[Role::Admin, Role::User, Role::Datanode];

fn to_read(scope: &Scope) -> (&'static [Role], Need) {
    match scope {
        Scope::Named(tree) => (CLIENTS_AND_WORKERS, Need::named(Right::Read, &tree.dataset)),
        Scope::Pinned { dataset, .. } => (CLIENTS_AND_WORKERS, Need::by_id(Right::Read, *dataset)),
        Scope::Draft(_) => (&[Role::Datanode], Need::Admin),
    }
}

/// The roles that may make a request, and what a user needs besides.
fn rule(request: &Request) -> (&'static [Role], Need) {
    match request {
        Request::Consensus(_) => (&[Role::Namenode], Need::Admin),
        Request::Heartbeat(_)
        | Request::NextJob(_)
        | Request::KeepSlots(_)
        | Request::SlotPiles(_)
        | Request::Origins(_) => (&[Role::Datanode], Need::Admin),
        Request::Backup(_)
        | Request::Strays(_)
        | Request::Regroup(_)
        | Request::Rebalance(_)
        | Request::ListUsers(_)
        | Request::Check(Check { dataset: None }) => (CLIENTS, Need::Admin),
        Request::AsUser(_) => (&[], Need::Admin),
        Request::Status(_)
        | Request::WhoAmI(_)
        | Request::ListDatasets(_)
        | Request::ListSlots(_) => (CLIENTS, Need::Nothing),
        // These take the random ids of piles, and give nothing that opens one.
        Request::Locate(_) | Request::Inspect(_) => (CLIENTS_AND_WORKERS, Need::Nothing),
        Request::Lookup(call) => to_read(&call.scope),
        Request::Walk(call) => to_read(&call.scope),
        Request::Members(call) => {
            (CLIENTS_AND_WORKERS, Need::named(Right::Read, &call.tree.dataset))
        }
        Request::Describe(call) => (CLIENTS_AND_WORKERS, Need::named(Right::Read, &call.dataset)),
        Request::Check(Check { dataset: Some(name) }) => (CLIENTS, Need::named(Right::Read, name)),
        Request::GrantRead(call) => (&[Role::User], Need::by_id(Right::Read, call.0)),
        Request::Submit(call) => {
            let roles = match call.change {
                Change::Listing(_) => &[Role::Datanode],
                Change::Pin { .. }
                | Change::RenewPin { .. }
                | Change::Allocate { .. }
                | Change::Commit(_)
                | Change::RenewLease(_)
                | Change::EndLease(_) => CLIENTS_AND_WORKERS,
                _ => CLIENTS,
            };
            (roles, Need::of(&call.change))
        }
    }
}

impl Caller {
    pub fn role(&self) -> Role {
        if self.token.is_some() { Role::User } else { self.identity.role }
    }

    pub fn name(&self) -> &str {
        self.token.as_ref().map_or(&self.identity.name, Token::user)
    }

    /// The key that a user's grants are made out to, unless a gateway reads and writes for them.
    pub fn grant_holder(&self) -> Option<Fingerprint> {
        (self.identity.role == Role::User).then_some(self.identity.key)
    }

    fn user(&self, view: &dyn View) -> Result<UserRecord> {
        let user = users::active(view, self.name())?;
        match &self.token {
            Some(token) => user.filter(|u| u.token == token.fingerprint()).ok_or(Refusal::BadToken),
            None => user
                .filter(|user| user.key == self.identity.key)
                .ok_or_else(|| Refusal::Revoked(self.name().into())),
        }
    }

    pub fn check(&self, view: &dyn View) -> Result<()> {
        if self.role() == Role::User { self.need.check(view, &self.user(view)?) } else { Ok(()) }
    }

    pub fn sees(&self, dataset: &DatasetRecord) -> bool {
        self.role() != Role::User || dataset.access.allows(self.name(), Right::Read)
    }

    /// A page that is not the last has a row to go on from.
    pub fn list_datasets(
        &self,
        view: &dyn View,
        mut call: ListDatasets,
    ) -> Result<Page<DatasetRecord>> {
        loop {
            let mut page = queries::list_datasets(view, call)?;
            call = ListDatasets { after: page.rows.last().map(|last| last.name.clone()) };
            page.rows.retain(|dataset| self.sees(dataset));
            if page.is_last || !page.rows.is_empty() {
                return Ok(page);
            }
        }
    }
}

impl Service {
    /// Lets a request in, or notes its refusal in the audit log.
    pub async fn admit(
        &self,
        identity: Arc<Identity>,
        token: Option<Token>,
        request: &Request,
    ) -> Result<Caller> {
        let (roles, need) = rule(request);
        let may_stand_in = token.is_none() || identity.role == Role::Admin;
        let caller = Caller { identity, token: token.filter(|_| may_stand_in), need };
        let admitted = match may_stand_in && roles.contains(&caller.role()) {
            true => self.vet(&caller).await,
            false => Err(Refusal::Forbidden { role: caller.role().as_str().into() }),
        };
        match &admitted {
            Ok(()) | Err(Refusal::NotLeader { .. } | Refusal::Stopping) => {}
            // Whoever made up the token chose the name in it too.
            Err(refusal @ Refusal::BadToken) => {
                self.audit.refusal((caller.identity.role, &caller.identity.name), refusal).await;
            }
            Err(refusal) => self.audit.refusal((caller.role(), caller.name()), refusal).await,
        }
        admitted.map(|()| caller)
    }

    /// A refusal is always by the newest state. A pass may not be, so whatever reads or changes a
    /// dataset checks again.
    async fn vet(&self, caller: &Caller) -> Result<()> {
        let check = || {
            let caller = caller.clone();
            self.read_little(move |view| caller.check(view))
        };
        if caller.role() != Role::User || check().await.is_ok() {
            return Ok(());
        }
        self.consensus.catch_up().await?;
        check().await
    }

    /// The caller's right has been checked in `view`.
    pub fn grant_read(
        &self,
        view: &dyn View,
        holder: Fingerprint,
        call: GrantRead,
    ) -> Result<Granted> {
        view.get_raw(&keys::dataset(call.0))?.ok_or(Refusal::DatasetGone)?;
        let lasts = self.config.timing.grant;
        let grant = self.credentials.grant(holder, Permit::Read(call.0), lasts)?;
        Ok(Granted { grant, renew_every_ms: Policy::renew_every_ms(lasts) })
    }

    /// Leaves out the slots of datasets that the caller may not read.
    pub async fn slots_for(&self, caller: Caller) -> Result<Accelerators> {
        let mut all = self.list_slots().await?;
        self.read(move |view| {
            for slot in std::mem::take(&mut all.slots) {
                let dataset = view.get::<DatasetRow>(&keys::dataset(slot.duty.dataset))?;
                all.slots
                    .extend(dataset.is_some_and(|row| caller.sees(&row.record)).then_some(slot));
            }
            Ok(all)
        })
        .await
    }

    /// Notes an action in the audit log, unless it was only asked of the wrong namenode.
    pub async fn record<T>(
        &self,
        caller: &Caller,
        action: Option<String>,
        outcome: Result<T>,
    ) -> Result<T> {
        let who = (caller.role(), caller.name());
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
            (Some(failure), Some(_)) if who.0 == Role::User => {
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
        Change::DeleteSnapshot { dataset, name } => format!("delete /{dataset}@{name}"),
        Change::DropIdlePins { dataset } => format!("drop the idle pins of /{dataset}"),
        Change::SetLeaving { node, is_leaving: true } => format!("decommission datanode {node}"),
        Change::SetLeaving { node, is_leaving: false } => format!("recommission datanode {node}"),
        Change::RecoverDataset { name, .. } => format!("recover /{name}"),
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
