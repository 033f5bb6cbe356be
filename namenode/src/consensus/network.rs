//! openraft's messages, over the cluster's transport.

use std::{collections::BTreeMap, io, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use openraft::{
    BasicNode, RaftNetworkFactory, RaftNetworkV2, Snapshot,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
        TransferLeaderResponse, VoteRequest, VoteResponse,
    },
    type_config::alias::{SnapshotMetaOf, SnapshotOf, VoteOf},
};
use phdfs_common::{
    codec,
    transport::{Dialer, Role, Stream},
    wire::{Refusal, namenode},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{task::spawn_blocking, time::interval};

use super::{
    Consensus, Types,
    members::Stage,
    purge::Transfers,
    registry::{Addressee, MemberIdentity, MemberRegistry, Rejection},
    snapshot::{Dump, Parts, new_spool},
};
use crate::state::storage;

/// How often a member that installs a snapshot tells the leader that it is still at it.
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
enum Message {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    /// The parts of a [`Dump`] follow. Empty answers come before the real one, as keep-alives.
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>),
    /// Answered with a [`Stage`].
    Greeting,
    /// The same, to a namenode that an admin is adding.
    Invitation,
    TakeOver(TransferLeaderRequest<Types>),
}

type Envelope = (MemberIdentity, Addressee, Message);
type Answer = Result<(MemberIdentity, Bytes), Rejection>;

#[derive(Clone)]
pub(super) struct Network {
    pub dialer: Arc<Dialer>,
    pub registry: Arc<MemberRegistry>,
    /// The config's members and their addresses.
    pub configured: Arc<BTreeMap<u64, String>>,
    pub transfers: Arc<Transfers>,
}

impl Network {
    /// The config outranks the log, so that a member can move.
    pub fn address<'a>(&'a self, id: u64, node: &'a BasicNode) -> &'a str {
        self.configured.get(&id).unwrap_or(&node.addr)
    }

    pub fn link(&self, id: u64, address: &str) -> Link {
        Link { network: self.clone(), id, address: address.to_owned() }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Link {
        self.link(target, self.address(target, node))
    }
}

pub(super) struct Link {
    network: Network,
    id: u64,
    address: String,
}

fn failed(cause: impl ToString) -> Rejection {
    Rejection::Failed(cause.to_string())
}

impl Link {
    pub async fn greet(self) -> Result<Stage, Rejection> {
        self.ask(Message::Greeting, None).await
    }

    pub async fn invite(self) -> Result<Stage, Rejection> {
        self.ask(Message::Invitation, None).await
    }

    async fn ask<R: DeserializeOwned>(
        &self,
        message: Message,
        dump: Option<Dump>,
    ) -> Result<R, Rejection> {
        let Network { dialer, registry, transfers, .. } = &self.network;
        let mut stream = dialer.open(Role::Namenode, &self.address).await.map_err(failed)?;
        let envelope: Envelope =
            (registry.identity().await, registry.addressee(self.id).await, message);
        let request = namenode::Request::from(namenode::Consensus(codec::encode(&envelope).into()));
        stream.send(&request).await.map_err(failed)?;
        let answer = match dump {
            Some(Dump::Streamed(parts)) => {
                transfers.track(self.id, send_dump(&mut stream, parts)).await?
            }
            _ => receive_answer(&mut stream).await?,
        };
        let (peer, reply) = codec::decode::<Answer>(&answer).map_err(failed)??;
        registry.recognise(peer).await?;
        codec::decode(&reply).map_err(failed)
    }

    async fn exchange<R: DeserializeOwned>(
        &self,
        message: Message,
        dump: Option<Dump>,
    ) -> Result<R, Unreachable<Types>> {
        self.ask(message, dump).await.map_err(|rejection| Unreachable::new(&rejection))
    }
}

/// Each step has the stream's deadline, and the whole has none, however large the state is.
async fn send_dump(stream: &mut Stream, mut parts: Parts) -> Result<Bytes, Rejection> {
    while let Some(part) = parts.recv().await {
        stream.send(&part.map_err(failed)?).await.map_err(failed)?;
    }
    loop {
        let answer = receive_answer(stream).await?;
        if !answer.is_empty() {
            return Ok(answer);
        }
    }
}

async fn receive_answer(stream: &mut Stream) -> Result<Bytes, Rejection> {
    stream.receive::<Result<Bytes, Refusal>>().await.map_err(failed)?.map_err(failed)
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Dump;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        Ok(self.exchange(Message::Append(request), None).await?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.exchange(Message::Vote(request), None).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.exchange(Message::PreVote(request), None).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.exchange(Message::TakeOver(request), None).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        Snapshot { meta, snapshot }: SnapshotOf<Types, Dump>,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            answer = self.exchange(Message::Snapshot(vote, meta), Some(snapshot)) => Ok(answer?),
            closed = cancelled => Err(closed.into()),
        }
    }
}

/// Answers another member's message.
pub(crate) async fn serve_peer(
    consensus: &Consensus,
    envelope: &[u8],
    stream: &mut Stream,
) -> Result<Bytes, Refusal> {
    let envelope = codec::decode(envelope).map_err(|why| Refusal::Malformed(why.to_string()))?;
    Ok(codec::encode(&answer(consensus, envelope, stream).await).into())
}

async fn answer(consensus: &Consensus, envelope: Envelope, stream: &mut Stream) -> Answer {
    fn encoded<T: Serialize, E: ToString>(reply: Result<T, E>) -> Result<Bytes, Rejection> {
        reply.map(|reply| codec::encode(&reply).into()).map_err(failed)
    }
    let (raft, registry) = (&consensus.raft, &consensus.network.registry);
    let (sender, addressee, message) = envelope;
    if matches!(message, Message::Invitation)
        && consensus.stage().await.map_err(failed)? != Stage::Formed
    {
        registry.adopt_origin(sender, addressee).await?;
    }
    let admitted = registry.admit(sender, addressee).await;
    // Only a leader appends. So the real group lives, and this member may have formed a rival.
    if matches!(message, Message::Append(_)) && admitted == Err(Rejection::LostDisk(registry.id)) {
        consensus.rejected.cancel();
    }
    admitted?;
    let reply = match message {
        Message::Append(request) => encoded(raft.append_entries(request).await),
        Message::Vote(request) => encoded(raft.vote(request).await),
        Message::PreVote(request) => encoded(raft.pre_vote(request).await),
        Message::Snapshot(vote, meta) => {
            let snapshot =
                receive_dump(consensus, stream).await.map_err(storage).map_err(failed)?;
            let install = raft.install_full_snapshot(vote, Snapshot { meta, snapshot });
            encoded(with_keep_alives(stream, install).await)
        }
        Message::TakeOver(request) => encoded(raft.handle_transfer_leader(request).await),
        Message::Greeting | Message::Invitation => encoded(consensus.stage().await),
    };
    Ok((registry.identity().await, reply?))
}

/// Sends empty answers while `work` runs, so that the caller goes on waiting for the real one.
async fn with_keep_alives<T>(stream: &mut Stream, work: impl Future<Output = T>) -> T {
    let (mut work, mut ticks) = (pin!(work), interval(KEEP_ALIVE_EVERY));
    loop {
        tokio::select! {
            biased;
            // If the caller has gone, the work is still worth finishing.
            _ = ticks.tick() => drop(stream.send(&Ok::<_, Refusal>(Bytes::new())).await),
            outcome = &mut work => return outcome,
        }
    }
}

async fn receive_dump(consensus: &Consensus, stream: &mut Stream) -> io::Result<Dump> {
    let dir = consensus.spool_dir.clone();
    let mut spool = spawn_blocking(move || new_spool(&dir)).await??;
    loop {
        let part: Bytes = stream.receive().await.map_err(io::Error::other)?;
        let is_end = part.is_empty();
        spool = spawn_blocking(move || spool.push(&part).map(|()| spool)).await??;
        if is_end {
            return Ok(Dump::Spooled(spool));
        }
    }
}

#[cfg(test)]
mod tests {
    use openraft::type_config::alias::EntryOf;

    use super::*;
    use crate::{consensus::machine::Applied, encodings::Encodings};

    /// Most of these types are openraft's, which promises nothing about them.
    #[test]
    fn log_entries_keep_their_bytes() {
        Encodings::default()
            .with::<EntryOf<Types>>("log-entry")
            .with::<VoteOf<Types>>("vote")
            .with::<Applied>("applied")
            .check("consensus");
    }
}
