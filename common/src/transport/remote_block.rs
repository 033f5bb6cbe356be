//! Reading another node's replica as if it were a file.

use std::{
    cell::{Cell, OnceCell},
    collections::VecDeque,
    io,
    ops::Range,
};

use tokio::runtime::Handle;

use super::{Dialer, Role, Stream, TransportError};
use crate::{
    format::ReadAt,
    ids::BlockId,
    limits::MAX_READ_BYTES,
    wire::{
        Peer, Refusal,
        datanode::{RawRead, Request},
    },
};

/// Each replica's size, or why its spans could not be read.
type Sizes = Vec<Result<u64, Refusal>>;

/// Fills `buffer` with the spans of `reads`, end to end, from the datanode at `address`. They take as
/// many requests as their size calls for.
pub async fn read_raw(
    dialer: &Dialer,
    address: &str,
    reads: Vec<RawRead>,
    mut buffer: &mut [u8],
) -> Result<Sizes, TransportError> {
    let (mut reads, mut sizes) = (VecDeque::from(reads), Vec::new());
    while !reads.is_empty() {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(read) =
            reads.pop_front_if(|next| bytes == 0 || bytes + next.bytes() <= MAX_READ_BYTES)
        {
            bytes += read.bytes();
            batch.push(read);
        }
        let part = buffer.split_off_mut(..bytes).unwrap_or_default();
        sizes.extend(read_batch(dialer, address, batch, part).await?);
    }
    Ok(sizes)
}

async fn read_batch(
    dialer: &Dialer,
    address: &str,
    reads: Vec<RawRead>,
    buffer: &mut [u8],
) -> Result<Sizes, TransportError> {
    let (count, request) = (reads.len(), Request::ReadRaw(reads));
    loop {
        let exchange = async {
            let mut stream = ask(dialer, address, &request).await?;
            let sizes = match stream.receive::<Result<Sizes, Refusal>>().await? {
                Ok(sizes) => sizes,
                Err(refusal) => return Ok(vec![Err(refusal); count]),
            };
            stream.receive_bytes(buffer).await?;
            stream.receive_end().await?;
            if sizes.len() == count { Ok(sizes) } else { Err(TransportError::Cut) }
        };
        match exchange.await {
            Err(TransportError::Shed) => {}
            outcome => return outcome,
        }
    }
}

async fn ask(dialer: &Dialer, address: &str, request: &Request) -> Result<Stream, TransportError> {
    let mut stream = dialer.open(Role::Datanode, address).await?;
    stream.send_last(request).await.map(|()| stream)
}

/// Spans that have been asked for, and are on their way.
struct Announced {
    stream: Stream,
    unread: VecDeque<Range<u64>>,
    has_begun: bool,
}

impl Announced {
    /// Fills `buffer` from `offset`, if those bytes are next and nothing goes wrong.
    async fn read_into(&mut self, buffer: &mut [u8], offset: u64) -> Option<()> {
        let end = offset + buffer.len() as u64;
        let next =
            self.unread.front_mut().filter(|next| next.start == offset && end <= next.end)?;
        next.start = end;
        self.unread.pop_front_if(|next| next.is_empty());
        if !std::mem::replace(&mut self.has_begun, true) {
            let sizes = self.stream.receive::<Result<Sizes, Refusal>>().await.ok()?;
            sizes.ok()?.pop()?.ok()?;
        }
        self.stream.receive_bytes(buffer).await.ok()?;
        if self.unread.is_empty() {
            self.stream.receive_end().await.ok()?;
        }
        Some(())
    }
}

/// A replica on a datanode. Reading it blocks, and must be done on a blocking thread of the runtime.
pub struct RemoteBlock<'a> {
    dialer: &'a Dialer,
    peer: &'a Peer,
    block: BlockId,
    outage: OnceCell<String>,
    announced: Cell<Option<Announced>>,
}

impl<'a> RemoteBlock<'a> {
    /// The replica of `block` on `peer`.
    pub fn new(dialer: &'a Dialer, peer: &'a Peer, block: BlockId) -> Self {
        Self { dialer, peer, block, outage: OnceCell::new(), announced: Cell::new(None) }
    }

    /// Why the datanode failed to answer, if it ever did. It is asked nothing after that, and what
    /// could not be read from it may well be sound.
    pub fn outage(&self) -> Option<&str> {
        self.outage.get().map(String::as_str)
    }

    /// Fills `buffer`, and gives the replica's size.
    fn fetch(&self, buffer: &mut [u8], offset: u64) -> io::Result<u64> {
        if let Some(outage) = self.outage() {
            return Err(io::Error::other(outage));
        }
        let spans = std::iter::once(offset..offset + buffer.len() as u64).collect();
        let reads = vec![RawRead { block: self.block, spans }];
        let read = read_raw(self.dialer, &self.peer.address, reads, buffer);
        let only = |mut sizes: Vec<_>| sizes.pop().unwrap_or(Err(Refusal::Stopping));
        let outcome = Handle::current().block_on(read).map(only);
        let cause = match outcome {
            Ok(Ok(size)) => return Ok(size),
            Ok(Err(damage @ (Refusal::BadBlock { .. } | Refusal::NoSuchBlock(_)))) => {
                return Err(io::Error::other(damage));
            }
            Ok(Err(refusal)) => refusal.to_string(),
            Err(error) => error.to_string(),
        };
        let outage = format!("the datanode at {} does not answer: {cause}", self.peer.address);
        Err(io::Error::other(self.outage.get_or_init(|| outage).clone()))
    }
}

impl ReadAt for RemoteBlock<'_> {
    fn size(&self) -> io::Result<u64> {
        self.fetch(&mut [], 0)
    }

    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        if let Some(mut announced) = self.announced.take()
            && Handle::current().block_on(announced.read_into(buffer, offset)).is_some()
        {
            self.announced.set(Some(announced).filter(|announced| !announced.unread.is_empty()));
            return Ok(());
        }
        self.fetch(buffer, offset).map(drop)
    }

    /// Asks for them all now. Should that fail, each read makes its own request, and so finds the cause.
    fn announce(&self, spans: &[Range<u64>]) {
        let repeated = self.announced.take().filter(|announced| announced.unread == spans);
        if repeated.is_some() || spans.is_empty() || self.outage().is_some() {
            return self.announced.set(repeated);
        }
        let request = Request::ReadRaw(vec![RawRead { block: self.block, spans: spans.into() }]);
        let stream = Handle::current().block_on(ask(self.dialer, &self.peer.address, &request));
        let unread = spans.iter().cloned().collect();
        self.announced.set(stream.ok().map(|stream| Announced {
            stream,
            unread,
            has_begun: false,
        }));
    }
}
