//! Reading another node's replica as if it were a file.

use std::{cell::OnceCell, io};

use tokio::runtime::Handle;

use super::{Dialer, Role, TransportError};
use crate::{
    format::ReadAt,
    ids::BlockId,
    wire::{
        Peer, Refusal,
        datanode::{RawRead, Request},
    },
};

/// Fills `buffer` with the spans of `reads`, end to end, from the datanode at `address`. Gives each
/// replica's size, or why its spans could not be read.
pub async fn read_raw(
    dialer: &Dialer,
    address: &str,
    reads: Vec<RawRead>,
    buffer: &mut [u8],
) -> Result<Vec<Result<u64, Refusal>>, TransportError> {
    let (count, request) = (reads.len(), Request::ReadRaw(reads));
    loop {
        let exchange = async {
            let mut stream = dialer.open(Role::Datanode, address).await?;
            stream.send_last(&request).await?;
            let sizes: Vec<_> = match stream.receive::<Result<_, Refusal>>().await? {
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

/// A replica on a datanode. Reading it blocks, and must be done on a blocking thread of the runtime.
pub struct RemoteBlock<'a> {
    dialer: &'a Dialer,
    peer: &'a Peer,
    block: BlockId,
    outage: OnceCell<String>,
}

impl<'a> RemoteBlock<'a> {
    /// The replica of `block` on `peer`.
    pub fn new(dialer: &'a Dialer, peer: &'a Peer, block: BlockId) -> Self {
        Self { dialer, peer, block, outage: OnceCell::new() }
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
        self.fetch(buffer, offset).map(drop)
    }
}
