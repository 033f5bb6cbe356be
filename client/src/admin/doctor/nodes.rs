//! Calls one node on each of its protocols.

use std::{
    io,
    net::SocketAddr,
    ops::Range,
    time::{Duration, Instant},
};

use phdfs_common::{
    clock::Timestamp,
    transport::{Dialer, Role, TransportError},
    wire::{
        Refusal,
        about::{About, NodeInfo},
        datanode::{self, FILLER_BYTES},
        namenode,
    },
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
    time::timeout,
};

const PATIENCE: Duration = Duration::from_secs(5);
/// A node that has been silent for seconds is not given as long again.
const SECOND_PATIENCE: Duration = Duration::from_secs(1);
const MAX_HTTP_REPLY_BYTES: u64 = 4096;

/// Why a node did not answer as asked.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("cannot look up its name: {0}")]
    Name(io::Error),
    #[error("another datanode, {0}, answers at its address")]
    OtherNode(String),
    #[error(transparent)]
    Transport(#[from] TransportError),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

pub(super) struct Answer {
    pub info: NodeInfo,
    /// From the question to the answer, by this machine's clock.
    pub during: Range<Timestamp>,
}

/// What came of asking for `/ready`.
pub(super) enum Http {
    Ready,
    /// With the node's reason.
    NotReady(String),
    Unreachable(SocketAddr, io::Error),
    /// It is served on the loopback of another machine.
    Private,
    /// The node found its port taken.
    Absent,
}

pub(super) struct Visit {
    pub answer: Result<Answer, Failure>,
    /// Lacking if there was no address to ask at, or the node is silent on both protocols.
    pub http: Option<Http>,
}

impl Visit {
    /// The name of the node that answered.
    pub fn name(&self) -> Option<&str> {
        Some(&self.answer.as_ref().ok()?.info.name)
    }

    /// Makes it a failure if another node than `expected` answered.
    pub fn of(self, expected: &str) -> Self {
        match self.name().filter(|&name| name != expected) {
            Some(other) => Self { answer: Err(Failure::OtherNode(other.into())), http: None },
            None => self,
        }
    }
}

pub(super) async fn visit(dialer: &Dialer, role: Role, address: &str) -> Visit {
    let found =
        timeout(PATIENCE, lookup_host(address)).await.unwrap_or_else(|late| Err(late.into()));
    let peers: Vec<_> = match found {
        Ok(peers) => peers.collect(),
        Err(cause) => return Visit { answer: Err(Failure::Name(cause)), http: None },
    };
    let answer = timeout(PATIENCE, ask(dialer, role, address)).await;
    let answer = answer.unwrap_or(Err(TransportError::Silent.into()));
    let http = match answer.as_ref().map(|answer| answer.info.http) {
        Ok(None) => Some(Http::Absent),
        Ok(Some(bound)) if !bound.ip().is_loopback() => ask_ready(&peers, Some(bound.port())).await,
        Ok(Some(bound)) if peers.iter().any(|peer| peer.ip().is_loopback()) => {
            ask_ready(&[bound], None).await
        }
        Ok(Some(_)) => Some(Http::Private),
        // If this answers, the node runs, and only its other protocol is blocked.
        Err(_) => timeout(SECOND_PATIENCE, ask_ready(&peers, None)).await.unwrap_or(None),
    };
    Visit { answer, http }
}

async fn ask(dialer: &Dialer, role: Role, address: &str) -> Result<Answer, Failure> {
    let stream = dialer.open(role, address).await?;
    let asked = Timestamp::now();
    let info = match role {
        Role::Namenode => stream.call(&namenode::Request::from(About)).await??,
        _ => stream.call(&datanode::Request::About).await??,
    };
    Ok(Answer { info, during: asked..Timestamp::now() })
}

/// Tries each of a host's addresses, at its own port unless there is another.
async fn ask_ready(peers: &[SocketAddr], port: Option<u16>) -> Option<Http> {
    let mut outcome = None;
    for peer in peers {
        let peer = SocketAddr::new(peer.ip(), port.unwrap_or(peer.port()));
        match timeout(PATIENCE, get_ready(peer)).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(http) => return Some(http),
            Err(cause) => outcome = Some(Http::Unreachable(peer, cause)),
        }
    }
    outcome
}

async fn get_ready(peer: SocketAddr) -> io::Result<Http> {
    let (mut socket, mut reply) = (TcpStream::connect(peer).await?, String::new());
    socket.write_all(b"GET /ready HTTP/1.0\r\n\r\n").await?;
    socket.take(MAX_HTTP_REPLY_BYTES).read_to_string(&mut reply).await?;
    let body = reply.split_once("\r\n\r\n").unwrap_or_default().1.trim();
    match body.strip_prefix("not ready: ") {
        Some(reason) => Ok(Http::NotReady(reason.into())),
        None if body == "ready" => Ok(Http::Ready),
        None => Err(io::Error::other("what answers there is not a node of phdfs")),
    }
}

/// The bytes a second that one encrypted connection brings from a datanode's memory.
pub(super) async fn measure_rate(
    dialer: &Dialer,
    address: &str,
    lasts: Duration,
) -> Result<u64, Failure> {
    let mut stream = dialer.open(Role::Datanode, address).await?;
    let (mut part, mut bytes, started) = (vec![0; FILLER_BYTES], 0, Instant::now());
    let receive = async {
        stream.send_last(&datanode::Request::Filler(lasts)).await?;
        while stream.receive::<Result<bool, Refusal>>().await?? {
            stream.receive_bytes(&mut part).await?;
            bytes += part.len();
        }
        Ok::<_, Failure>(stream.receive_end().await?)
    };
    // On a slow link, what the sockets hold would take long to arrive.
    timeout(lasts + PATIENCE, receive).await.unwrap_or(Ok(()))?;
    Ok((bytes as f64 / started.elapsed().as_secs_f64()) as u64)
}
