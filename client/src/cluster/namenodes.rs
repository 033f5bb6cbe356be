//! Calls to the namenode group: finding the leader, and trying again.

use std::{collections::HashSet, pin::pin, sync::Arc, time::Duration};

use futures::future::{BoxFuture, select_ok};
use parking_lot::Mutex;
use phdfs_common::{
    codec,
    ids::{PileId, RequestId},
    limits::MAX_REQUEST_ITEMS,
    path::InnerPath,
    stored::{Cause, Change, Node},
    transport::{Dialer, Role, TransportError},
    wire::{
        Refusal,
        access::{AsUser, Proof},
        change::Outcome,
        namenode::{BlockLocation, Call, Locate, Lookup, Request, Scope, Submit},
    },
};
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Error, Result,
    error::Detail,
    retry::{ANNOUNCE_AFTER, Retry, announce_wait},
    stats::Counters,
};

/// Keeps a request of the longest paths within one frame.
const LOOKUP_PATHS: usize = 4096;
const LOCATE_PILES: usize = 4096;
const _: () = assert!(LOOKUP_PATHS <= MAX_REQUEST_ITEMS);
/// How long a new client waits for one namenode before it dials the next as well.
const DIAL_STAGGER: Duration = Duration::from_millis(100);

/// Decodes an answer, and keeps it unless it is a refusal.
type TakeAnswer<'a> = dyn FnMut(&[u8]) -> Result<Result<(), Refusal>, TransportError> + Send + 'a;

/// Where the leader is thought to be.
#[derive(Clone, Default, PartialEq)]
struct LeaderHint {
    /// A position among the config's addresses.
    at: usize,
    /// To be tried before that one: a namenode has named a leader that the config does not.
    unlisted: Option<Arc<str>>,
}

/// A cluster's namenodes, asked as one.
#[derive(Clone)]
pub struct Namenodes {
    dialer: Arc<Dialer>,
    addresses: Vec<String>,
    leader: Arc<Mutex<LeaderHint>>,
    first_contact: Arc<OnceCell<()>>,
    timeout: Duration,
    counters: Arc<Counters>,
    /// Sent before each request, to act for a user.
    preface: Option<Request>,
    /// Sent with each change.
    cause: Option<Cause>,
}

/// Whether asking again, perhaps another namenode, may succeed.
fn is_transient(refusal: &Refusal) -> bool {
    use Refusal::{Busy, NotLeader, Publishing, Stopping, TooSlow};
    matches!(refusal, NotLeader { .. } | Stopping | Busy | TooSlow | Publishing(_))
}

impl Namenodes {
    pub(crate) fn new(
        dialer: Arc<Dialer>,
        addresses: Vec<String>,
        timeout: Duration,
        counters: Arc<Counters>,
    ) -> Self {
        let (leader, first_contact) = Default::default();
        Self {
            dialer,
            addresses,
            leader,
            first_contact,
            timeout,
            counters,
            preface: None,
            cause: None,
        }
    }

    /// The same namenodes, asked with the rights of a gateway's user.
    pub fn as_user(&self, proof: Proof) -> Self {
        Self { preface: Some(AsUser(proof).into()), ..self.clone() }
    }

    pub(crate) fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }

    /// The same namenodes, told that all changes have this cause.
    pub(crate) fn with_cause(&self, cause: Cause) -> Self {
        Self { cause: Some(cause), ..self.clone() }
    }

    /// Starts with a namenode that answers. Otherwise, for as long as the first is down, every new
    /// process would begin by waiting out its silence.
    async fn find_live(&self) {
        let dials = self.addresses.iter().enumerate().map(|(at, address)| {
            Box::pin(async move {
                tokio::time::sleep(DIAL_STAGGER * at as u32).await;
                self.dialer.reach(Role::Namenode, address).await.map(|()| at)
            })
        });
        let addresses = self.addresses.join(" or ");
        let first = self.announcing(&addresses, select_ok(dials));
        if let Ok(Ok((at, _))) = tokio::time::timeout(self.timeout, first).await {
            self.leader.lock().at = at;
        }
    }

    /// Awaits `dial`, and tells the user if that is slow. Over UDP, a port at which nothing listens
    /// shows only as silence.
    async fn announcing<T>(&self, address: &str, dial: impl Future<Output = T>) -> T {
        let mut dial = pin!(dial);
        if let Ok(outcome) = tokio::time::timeout(ANNOUNCE_AFTER, &mut dial).await {
            return outcome;
        }
        announce_wait(format!("no namenode answers at {address}"), self.timeout);
        dial.await
    }

    /// Asks the leader. Every request is safe to repeat, so one that may have been lost is resent.
    pub async fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        let mut reply = None;
        let mut take = |answer: &[u8]| {
            Ok(codec::decode::<Result<_, _>>(answer)?.map(|decoded| reply = Some(decoded)))
        };
        self.exchange(call.into(), &mut take).await?;
        reply.ok_or_else(|| Detail::Unexpected.into())
    }

    fn exchange<'a>(
        &'a self,
        request: Request,
        take: &'a mut TakeAnswer<'a>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if self.addresses.len() > 1 {
                self.first_contact.get_or_init(|| self.find_live()).await;
            }
            let mut retry = Retry::new(self.timeout);
            // One namenode with a bad certificate or another version does not speak for the others.
            let mut unusable = HashSet::new();
            loop {
                let hint = self.leader.lock().clone();
                let address = hint.unlisted.as_deref().unwrap_or(&self.addresses[hint.at]);
                self.counters.namenode_calls.add(1);
                let answer = async {
                    let opening = self.dialer.open(Role::Namenode, address);
                    let mut stream = self.announcing(address, opening).await?;
                    if let Some(preface) = &self.preface {
                        stream.send(preface).await?;
                    }
                    take(&stream.call_undecoded(&request).await?)
                };
                let answer = tokio::time::timeout(self.timeout, answer).await;
                let at = (hint.at + usize::from(hint.unlisted.is_none())) % self.addresses.len();
                let mut next = LeaderHint { at, unlisted: None };
                let error: Error = match answer.unwrap_or(Err(TransportError::Stalled)) {
                    Ok(Ok(())) => return Ok(()),
                    Ok(Err(refusal)) if !is_transient(&refusal) => return Err(refusal.into()),
                    Ok(Err(refusal)) => {
                        if let Refusal::Publishing(_) = refusal {
                            next = hint.clone();
                        } else if let Refusal::NotLeader { leader } = &refusal {
                            match self.addresses.iter().position(|a| Some(a) == leader.as_ref()) {
                                Some(named) => next.at = named,
                                None => next.unlisted = leader.as_deref().map(Arc::from),
                            }
                        }
                        refusal.into()
                    }
                    Err(cause) => {
                        unusable.extend((!cause.is_transient()).then(|| address.to_owned()));
                        let error = Detail::Namenode { address: address.into(), cause }.into();
                        if self.addresses.iter().all(|address| unusable.contains(address)) {
                            return Err(error);
                        }
                        error
                    }
                };
                self.move_on(&hint, next);
                if !retry.again(&error).await {
                    return Err(error);
                }
            }
        })
    }

    /// Only the first of several callers that failed together moves on.
    fn move_on(&self, failed: &LeaderHint, next: LeaderHint) {
        let mut leader = self.leader.lock();
        if *leader == *failed {
            *leader = next;
        }
    }

    /// Makes a change exactly once, however often it has to be sent.
    pub async fn submit(&self, change: Change) -> Result<Outcome> {
        self.call(Submit { id: RequestId::random(), change, cause: self.cause.clone() }).await
    }

    /// Renews a lease or pin until the handle is dropped or the namenode refuses.
    pub fn keep_renewing(self: &Arc<Self>, change: Change, every_ms: u64) -> AbortOnDropHandle<()> {
        let namenodes = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(every_ms)).await;
                if let Err(error) = namenodes.submit(change.clone()).await
                    && let Some(refusal) = error.refusal()
                    && !is_transient(refusal)
                    && !matches!(refusal, Refusal::Denied { .. })
                {
                    return tracing::debug!("renewal ended: {refusal}");
                }
            }
        }))
    }

    /// What each path names, in as few calls as the limits allow.
    pub async fn lookup(&self, scope: &Scope, paths: &[InnerPath]) -> Result<Vec<Option<Node>>> {
        let mut nodes = Vec::with_capacity(paths.len());
        while nodes.len() < paths.len() {
            let paths: Vec<_> = paths[nodes.len()..].iter().take(LOOKUP_PATHS).cloned().collect();
            let asked = paths.len();
            let found = self.call(Lookup { scope: scope.clone(), paths }).await?;
            if !(1..=asked).contains(&found.len()) {
                return Err(Detail::Unexpected.into());
            }
            nodes.extend(found);
        }
        Ok(nodes)
    }

    /// The blocks that hold `piles`. One may come twice, and a pile that was freed has none.
    pub async fn locate(&self, piles: &[PileId]) -> Result<Vec<BlockLocation>> {
        let mut blocks = Vec::new();
        for piles in piles.chunks(LOCATE_PILES) {
            blocks.extend(self.call(Locate { piles: piles.to_vec() }).await?);
        }
        Ok(blocks)
    }

    /// What one path names.
    pub async fn find(&self, scope: &Scope, path: &InnerPath) -> Result<Option<Node>> {
        Ok(self.lookup(scope, std::slice::from_ref(path)).await?.pop().flatten())
    }
}
