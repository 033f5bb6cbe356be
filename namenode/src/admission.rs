//! Who may make which request.

use std::sync::Arc;

use phdfs_common::{
    monitor::Actor,
    stored::{ADMIN, Change, DatasetRecord, Fingerprint, Right, StripeChange, UserRecord},
    transport::{Identity, Revocations, Role},
    wire::{
        Refusal,
        access::{FindAccessKeys, GrantRead, Granted, Permit, Proof},
        namenode::{Check, ListDatasets, Page, Request, Scope},
        slots::Accelerators,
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
    /// A gateway, which is an admin, asks for the user who showed this.
    proof: Option<Proof>,
    need: Need,
    /// After a restore, these include users whose rows are still those of the backup.
    revoked: Revocations,
}

const CLIENTS: &[Role] = &[Role::Admin, Role::User];
/// A worker is a client with its datanode's certificate.
const CLIENTS_AND_WORKERS: &[Role] = &[Role::Admin, Role::User, Role::Datanode];

fn to_read(scope: &Scope) -> (&'static [Role], Need) {
    match scope {
        Scope::Named(tree) => (CLIENTS_AND_WORKERS, Need::named(Right::Read, &tree.dataset)),
        Scope::Pinned { dataset, .. } | Scope::Stamped { dataset, .. } => {
            (CLIENTS_AND_WORKERS, Need::ById(Right::Read, *dataset))
        }
        Scope::Stage { dataset, .. } => (CLIENTS, Need::ById(Right::Write, *dataset)),
        Scope::Draft(_) => (&[Role::Datanode], Need::Admin),
    }
}

/// The roles that may make a request, and what a user needs besides.
fn rule(request: &Request) -> (&'static [Role], Need) {
    match request {
        Request::Consensus(_) => (&[Role::Namenode], Need::Admin),
        Request::Heartbeat(_)
        | Request::SyncRevocations(_)
        | Request::NextJob(_)
        | Request::KeepSlots(_)
        | Request::SlotPiles(_)
        | Request::Origins(_) => (&[Role::Datanode], Need::Admin),
        Request::Backup(_)
        | Request::Strays(_)
        | Request::FindHolders(_)
        | Request::ListBlocks(_)
        | Request::Regroup(_)
        | Request::Rebalance(_)
        | Request::ListUsers(_)
        | Request::FindAccessKeys(_)
        | Request::ListRevocations(_)
        | Request::Check(Check { dataset: None }) => (CLIENTS, Need::Admin),
        Request::AsUser(_) => (&[], Need::Admin),
        Request::Status(_)
        | Request::About(_)
        | Request::WhoAmI(_)
        | Request::ListDatasets(_)
        | Request::ListDeleted(_)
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
        Request::MeasureRedundancy(call) => {
            (CLIENTS, call.0.as_ref().map_or(Need::Nothing, |name| Need::named(Right::Read, name)))
        }
        Request::Log(call) => (CLIENTS, Need::named(Right::Read, &call.dataset)),
        Request::ListUploads(call) => (CLIENTS, Need::named(Right::Read, &call.dataset)),
        Request::Changes(call) => (CLIENTS, Need::ById(Right::Read, call.dataset)),
        Request::FindKeepers(call) => (CLIENTS_AND_WORKERS, Need::ById(Right::Read, call.0)),
        Request::ChangedRanges(call) => {
            (CLIENTS_AND_WORKERS, Need::ById(Right::Read, call.dataset))
        }
        Request::GrantRead(call) => (&[Role::User], Need::ById(Right::Read, call.0)),
        Request::Submit(call) => {
            let roles = match call.change {
                Change::Listing(_)
                | Change::Stripe(StripeChange::Allocate { .. } | StripeChange::Commit { .. }) => {
                    &[Role::Datanode]
                }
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

fn bad_key(id: &str) -> Refusal {
    Refusal::BadAccessKey(format!("{id:.80}"))
}

impl Caller {
    pub fn role(&self) -> Role {
        match &self.proof {
            Some(Proof::AccessKey { user, .. }) if user == ADMIN => Role::Admin,
            Some(_) => Role::User,
            None => self.identity.role,
        }
    }

    pub fn name(&self) -> &str {
        self.proof.as_ref().map_or(&self.identity.name, Proof::user)
    }

    /// How the audit log names the caller.
    pub fn actor(&self) -> Actor<'_> {
        let access_key = match &self.proof {
            Some(Proof::AccessKey { id, .. }) => Some(id.as_str()),
            _ => None,
        };
        Actor { role: self.role(), name: self.name(), access_key }
    }

    /// The key that a user's grants are made out to, unless a gateway reads and writes for them.
    pub fn grant_holder(&self) -> Option<Fingerprint> {
        (self.identity.role == Role::User).then_some(self.identity.key)
    }

    fn user(&self, view: &dyn View) -> Result<UserRecord> {
        let user =
            users::active(view, self.name())?.filter(|user| !self.revoked.contains(user.key));
        match &self.proof {
            Some(Proof::Token(token)) => {
                user.filter(|user| user.token == token.fingerprint()).ok_or(Refusal::BadToken)
            }
            Some(Proof::AccessKey { id, .. }) => user.ok_or_else(|| bad_key(id)),
            None => user
                .filter(|user| user.key == self.identity.key)
                .ok_or_else(|| Refusal::Revoked(self.name().into())),
        }
    }

    pub fn check(&self, view: &dyn View) -> Result<()> {
        if let Some(Proof::AccessKey { id, user }) = &self.proof {
            let found =
                users::access_keys(view, &self.revoked, FindAccessKeys::WithId(id.clone()))?;
            found.iter().find(|key| key.user == *user).ok_or_else(|| bad_key(id))?;
        }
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
        proof: Option<Proof>,
        request: &Request,
    ) -> Result<Caller> {
        let (roles, need) = rule(request);
        let may_stand_in = proof.is_none() || identity.role == Role::Admin;
        let revoked = self.credentials.revocations().clone();
        let caller = Caller { identity, proof: proof.filter(|_| may_stand_in), need, revoked };
        let admitted = match may_stand_in && roles.contains(&caller.role()) {
            // It tells nothing of the namespace, and is most wanted when there is no leader.
            true if matches!(request, Request::About(_)) && caller.proof.is_none() => Ok(()),
            true => self.authorize(&caller).await,
            false => Err(Refusal::Forbidden { role: caller.role().as_str().into() }),
        };
        match &admitted {
            Ok(()) | Err(Refusal::NotLeader { .. } | Refusal::Stopping) => {}
            // The name with a bad token or key is unverified, so the log names the certificate's holder.
            Err(refusal @ (Refusal::BadToken | Refusal::BadAccessKey(_))) => {
                self.audit.refusal(Actor::from(&*caller.identity), refusal).await;
            }
            Err(refusal) => self.audit.refusal(caller.actor(), refusal).await,
        }
        admitted.map(|()| caller)
    }

    /// Refuses only after catching up with the group. It may admit on stale state, so whatever
    /// reads or changes a dataset checks the rights again.
    async fn authorize(&self, caller: &Caller) -> Result<()> {
        self.await_lost_revocations(caller).await?;
        let check = || {
            let caller = caller.clone();
            self.read_small(move |view| caller.check(view))
        };
        if (caller.role() != Role::User && caller.proof.is_none()) || check().await.is_ok() {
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
}
