//! openraft's messages, over the cluster's transport.

use std::{io, sync::Arc};

use bytes::Bytes;
use openraft::{
    EmptyNode, RaftNetworkFactory, RaftNetworkV2, Snapshot,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, VoteRequest, VoteResponse,
    },
    type_config::alias::{SnapshotMetaOf, SnapshotOf, VoteOf},
};
use phdfs_common::{
    codec,
    transport::{Dialer, Role, Stream, TransportError},
    wire::{Refusal, namenode},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::task::spawn_blocking;

use super::{
    Consensus, Group, Types, group,
    snapshot::{Dump, Spool},
};
use crate::{Member, state::storage};

#[derive(Serialize, Deserialize)]
enum Message {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    /// The parts of a [`Dump`] follow.
    Snapshot(VoteOf<Types>, SnapshotMetaOf<Types>),
}

pub(super) struct Network {
    pub dialer: Arc<Dialer>,
    pub members: Arc<[Member]>,
    pub origin: u64,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: u64, _: &EmptyNode) -> Link {
        let address = self.members.iter().find(|m| m.id == target).map(|m| m.address.clone());
        Link {
            dialer: self.dialer.clone(),
            group: group(&self.members),
            address,
            origin: self.origin,
        }
    }
}

pub(super) struct Link {
    dialer: Arc<Dialer>,
    group: Group,
    address: Option<String>,
    origin: u64,
}

fn unreachable(cause: impl std::error::Error + 'static) -> Unreachable<Types> {
    Unreachable::new(&cause)
}

impl Link {
    async fn exchange<R: DeserializeOwned>(
        &self,
        message: Message,
        mut dump: Option<Dump>,
    ) -> Result<R, Unreachable<Types>> {
        let unknown = || unreachable(io::Error::other("it is not among the config's `members`"));
        let address = self.address.as_ref().ok_or_else(unknown)?;
        let mut stream = self.dialer.open(Role::Namenode, address).await.map_err(unreachable)?;
        let message = codec::encode(&(&self.group, self.origin, message));
        let request = namenode::Request::from(namenode::Consensus(message.into()));
        stream.send(&request).await.map_err(unreachable)?;
        if let Some(Dump::Streamed(parts)) = &mut dump {
            while let Some(part) = parts.recv().await {
                stream.send(&part.map_err(unreachable)?).await.map_err(unreachable)?;
            }
        }
        let answer: Result<Bytes, Refusal> = stream.receive().await.map_err(unreachable)?;
        codec::decode(&answer.map_err(unreachable)?).map_err(unreachable)
    }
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
    message: &[u8],
    stream: &mut Stream,
) -> Result<Result<Bytes, Refusal>, TransportError> {
    fn encoded<T: Serialize, E>(answer: Result<T, E>) -> Result<Bytes, Refusal> {
        answer.map(|answer| codec::encode(&answer).into()).map_err(|_| Refusal::Stopping)
    }
    let raft = &consensus.raft;
    let (theirs, origin, message): (Group, u64, Message) = codec::decode(message)?;
    let ours = group(&consensus.members);
    if theirs != ours {
        let cause = format!("the sender's `members` are {theirs:?}, and the receiver's {ours:?}");
        return Ok(Err(Refusal::Malformed(cause)));
    }
    if origin != consensus.origin {
        let why = "the namenodes were not all restored from the same backup";
        tracing::warn!("{why}");
        return Ok(Err(Refusal::Malformed(why.into())));
    }
    Ok(match message {
        Message::Append(request) => encoded(raft.append_entries(request).await),
        Message::Vote(request) => encoded(raft.vote(request).await),
        Message::PreVote(request) => encoded(raft.pre_vote(request).await),
        Message::Snapshot(vote, meta) => match receive_dump(consensus, stream).await {
            Ok(snapshot) => {
                encoded(raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await)
            }
            Err(cause) => Err(storage(cause)),
        },
    })
}

async fn receive_dump(consensus: &Consensus, stream: &mut Stream) -> io::Result<Dump> {
    let dir = consensus.spool_dir.clone();
    let mut spool = spawn_blocking(move || Spool::new(&dir)).await??;
    loop {
        let part: Bytes = stream.receive().await.map_err(io::Error::other)?;
        let is_end = part.is_empty();
        spool = spawn_blocking(move || spool.push(&part).map(|()| spool)).await??;
        if is_end {
            return Ok(Dump::Spooled(spool));
        }
    }
}
