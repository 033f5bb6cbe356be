//! Reading another node's replica as if it were a file.

use std::io;

use tokio::runtime::Handle;

use super::{Dialer, Role, TransportError};
use crate::{
    format::ReadAt,
    ids::BlockId,
    wire::{Peer, Refusal, datanode::Request},
};

/// A replica on a datanode. Reading it blocks, and must be done on a blocking thread of the runtime.
#[allow(missing_docs)]
pub struct RemoteBlock<'a> {
    pub dialer: &'a Dialer,
    pub peer: &'a Peer,
    pub block: BlockId,
}

impl RemoteBlock<'_> {
    /// Fills `buffer`, and gives the replica's size.
    fn fetch(&self, buffer: &mut [u8], offset: u64) -> io::Result<u64> {
        let request = Request::ReadRaw { block: self.block, offset, len: buffer.len() as u32 };
        let exchange = async {
            let mut stream = self.dialer.open(Role::Datanode, &self.peer.address).await?;
            stream.send_last(&request).await?;
            let size: Result<u64, Refusal> = stream.receive().await?;
            if size.is_ok() {
                stream.receive_bytes(buffer).await?;
            }
            Ok::<_, TransportError>(size)
        };
        Handle::current().block_on(exchange).map_err(io::Error::other)?.map_err(io::Error::other)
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
