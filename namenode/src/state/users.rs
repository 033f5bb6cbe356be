//! The users, which of them may use which dataset, and the keys that are revoked.

use phdfs_common::{
    limits::MAX_RIGHTS,
    path::Label,
    stored::{
        ADMIN, AccessChange, AccessKeyRecord, EVERYONE, Fingerprint, Revocation, Right, UserChange,
        UserRecord,
    },
    transport::Revocations,
    wire::{
        Refusal,
        access::{FindAccessKeys, ListUsers, check_user_name},
        namenode::Page,
    },
};

use super::{Result, View, Writes, datasets, decode, edit::Edit, ensure, keys, txn::Txn};

const USERS_PER_PAGE: usize = 1024;

/// A user who has not been revoked.
pub fn active(view: &dyn View, name: &str) -> Result<Option<UserRecord>> {
    Ok(view.get::<UserRecord>(&keys::user(name))?.filter(|user| user.revoked.is_none()))
}

fn require(view: &dyn View, name: &str) -> Result<UserRecord> {
    check_user_name(name)?;
    active(view, name)?.ok_or_else(|| Refusal::NotFound(format!("the user {name}")))
}

pub fn list(view: &dyn View, ListUsers { after }: ListUsers) -> Result<Page<UserRecord>> {
    let from = after.map_or(Vec::new(), |name| [keys::user(&name), vec![0]].concat());
    let rows = view.list(&[keys::USERS], &from, USERS_PER_PAGE)?;
    let is_last = rows.len() < USERS_PER_PAGE;
    Ok(Page { rows: rows.into_iter().map(|(_, user)| user).collect(), is_last })
}

pub fn apply(txn: &mut Txn, change: &UserChange) -> Result<()> {
    let now = txn.command.now;
    let user = match change.clone() {
        UserChange::Add { name, key, token, may_create } => {
            check_user_name(&name)?;
            if active(txn.view(), &name)?.is_some() {
                return Err(Refusal::Exists(format!("the user {name}")));
            }
            let earlier = txn.view().get::<UserRecord>(&keys::user(&name))?;
            let may_create = may_create.or(earlier.map(|user| user.may_create)).unwrap_or(true);
            UserRecord { name, key, token, may_create, added: now, revoked: None }
        }
        UserChange::AddKey(key) => return add_key(txn, key),
        UserChange::Revoke { name } => {
            UserRecord { revoked: Some(now), ..require(txn.view(), &name)? }
        }
    };
    txn.put(keys::user(&user.name), &user);
    Ok(())
}

fn add_key(txn: &mut Txn, mut key: AccessKeyRecord) -> Result<()> {
    if key.user != ADMIN {
        key.holder = require(txn.view(), &key.user)?.key;
    }
    let row = keys::access_key(Fingerprint::of(key.id.as_bytes()));
    ensure(!txn.view().contains(&row)?, "the access key's id is in use")?;
    txn.put(row, &key);
    Ok(())
}

/// The access keys that were asked for, but for those that have ended with their own revocation or
/// their holder's.
pub fn access_keys(
    view: &dyn View,
    revoked: &Revocations,
    wanted: FindAccessKeys,
) -> Result<Vec<AccessKeyRecord>> {
    let found = match wanted {
        FindAccessKeys::WithId(id) => {
            Vec::from_iter(view.get(&keys::access_key(Fingerprint::of(id.as_bytes())))?)
        }
        FindAccessKeys::OfUser(name) => {
            if name != ADMIN {
                require(view, &name)?;
            }
            let all = view.values::<AccessKeyRecord>(&[keys::ACCESS_KEYS])?;
            all.into_iter().filter(|key| key.user == name).collect()
        }
    };
    let mut valid = Vec::new();
    for key in found {
        let is_held = key.user == ADMIN
            || active(view, &key.user)?.is_some_and(|user| user.key == key.holder);
        let own = Fingerprint::of(key.id.as_bytes());
        if is_held && !revoked.contains(key.holder) && !revoked.contains(own) {
            valid.push(key);
        }
    }
    Ok(valid)
}

pub fn revoke_keys(txn: &mut Txn, revocations: &[Revocation]) -> Result<()> {
    for revocation in without_rows(txn.view(), revocations.to_vec())? {
        let holder = active(txn.view(), &revocation.name)?;
        if let Some(user) = holder.filter(|user| user.key == revocation.key) {
            txn.put(keys::user(&user.name), &UserRecord { revoked: Some(revocation.time), ..user });
        }
        txn.delete(keys::access_key(revocation.key));
        txn.put(keys::revoked(revocation.key), &revocation);
    }
    Ok(())
}

/// Those of `revocations` that are not in [`keys::REVOKED`].
pub fn without_rows(view: &dyn View, revocations: Vec<Revocation>) -> Result<Vec<Revocation>> {
    let mut missing = Vec::new();
    for revocation in revocations {
        if !view.contains(&keys::revoked(revocation.key))? {
            missing.push(revocation);
        }
    }
    Ok(missing)
}

fn revocation_of(UserRecord { name, key, revoked, .. }: UserRecord) -> Option<Revocation> {
    revoked.map(|time| Revocation { key, name, time })
}

/// All that the state knows to be revoked. A key may come twice.
pub fn revocations(view: &dyn View) -> Result<Vec<Revocation>> {
    let mut found = view.values::<Revocation>(&[keys::REVOKED])?;
    found.extend(view.values::<UserRecord>(&[keys::USERS])?.into_iter().filter_map(revocation_of));
    Ok(found)
}

/// The same of one command's writes.
pub fn revocations_in(writes: &Writes) -> Result<Vec<Revocation>> {
    let values = |table: u8| writes.range(vec![table]..vec![table + 1]).flat_map(|(_, new)| new);
    let mut found: Vec<Revocation> =
        values(keys::REVOKED).map(|value| decode(value)).collect::<Result<_>>()?;
    for value in values(keys::USERS) {
        found.extend(revocation_of(decode(value)?));
    }
    Ok(found)
}

pub fn set_access(txn: &mut Txn, name: &Label, change: &AccessChange) -> Result<()> {
    let mut dataset = datasets::named(txn.view(), name)?;
    let access = &mut dataset.record.access;
    match change.clone() {
        AccessChange::Owner(owner) => {
            access.owner = owner.map(|o| require(txn.view(), &o)).transpose()?.map(|o| o.name);
        }
        AccessChange::Right { right: Some(Right::Own), .. } => {
            return Err(Refusal::Malformed("a dataset has only one owner".into()));
        }
        AccessChange::Right { user, right: Some(right) } => {
            if user != EVERYONE {
                require(txn.view(), &user)?;
            }
            access.rights.insert(user, right);
            let what = "a dataset's readers and writers";
            Refusal::check_range(what, access.rights.len(), 0..=MAX_RIGHTS)?;
        }
        AccessChange::Right { user, right: None } => {
            let unnamed = || Refusal::NotFound(format!("a reader or writer {user:.80} of /{name}"));
            access.rights.remove(&user).ok_or_else(unnamed)?;
        }
        AccessChange::QuotaBytes(bytes) => access.quota.bytes = bytes,
        AccessChange::QuotaFiles(files) => access.quota.files = files,
    }
    Edit::new(txn, dataset)?.finish()
}
