//! Answering requests.

pub mod gate;
mod manifest;
mod raw;
pub mod read;
pub mod receive;

use std::{
    net::SocketAddr,
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use phdfs_common::{
    transport::{Credentials, Identity, Role, Stream, TransportError},
    wire::{
        Refusal,
        about::NodeInfo,
        datanode::{FILLER_BYTES, MAX_FILLER_TIME, RawRead, Request},
        manifest::ManifestKeeper,
    },
};
use tokio::task::spawn_blocking;

use self::{
    gate::Gate,
    raw::{serve_copy, serve_raw},
    read::Reader,
    receive::Receiver,
};
use crate::{
    maintain::scrub::Scrubber,
    store::{Store, slots::DiskSlotStore},
};

pub(crate) struct Service {
    pub credentials: Credentials,
    /// Where health and metrics are served.
    pub http: Option<SocketAddr>,
    pub gate: Gate,
    pub store: Arc<Store>,
    pub slot_store: Arc<DiskSlotStore>,
    pub reader: Arc<Reader>,
    pub receiver: Receiver,
    pub scrubber: Arc<Scrubber>,
    pub keeper: Arc<OnceLock<Weak<dyn ManifestKeeper>>>,
}

impl Service {
    pub async fn serve(
        self: Arc<Self>,
        caller: Arc<Identity>,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        let mut request: Request = stream.receive_request().await?;
        if let Request::Read(wanted) = &mut request
            && let Err(refusal) = read::apply_limits(wanted)
        {
            return stream.refuse(refusal).await;
        }
        let pass = match self.gate.admit(&caller, &request).await {
            Ok(pass) => pass,
            Err(refusal) => return stream.refuse(refusal).await,
        };
        match request {
            // The gate has taken it.
            Request::Present(_) => stream.send_last(&Ok::<_, Refusal>(())).await,
            Request::Read(read) => self.reader.clone().serve(read, pass.barred, stream).await,
            Request::Write { block, downstream } => {
                self.receiver.serve(&caller, block, downstream, pass.dataset, stream).await
            }
            Request::SuspectCopy { dataset, pile } => {
                // Answered once a damaged copy is gone, so that the next try does not meet it.
                let check = move || {
                    let false_alarms = &self.scrubber.false_alarms;
                    if false_alarms.is_believed(&caller.name)
                        && self.slot_store.check((dataset, pile))
                    {
                        false_alarms.count(&caller.name);
                    }
                };
                let checked = spawn_blocking(check).await;
                stream.send_last(&checked.map_err(|_| Refusal::Stopping)).await
            }
            Request::CopyPile { block, pile } => {
                serve_copy(self.store.clone(), self.reader.clone(), block, pile, stream).await
            }
            Request::ReadManifest(request) => {
                manifest::serve_manifest(self.keeper.get(), *request, stream).await
            }
            Request::About => {
                stream.answer(Ok(NodeInfo::gather(&self.credentials, self.http))).await
            }
            Request::Filler(lasts) => serve_filler(lasts, stream).await,
            Request::Inspect(block) => stream.send_last(&self.scrubber.inspect(block).await).await,
            Request::Suspect(block) => {
                self.scrubber.suspect(block, Some(&caller.name));
                stream.send_last(&Ok::<_, Refusal>(())).await
            }
            Request::ReadRaw(reads) => {
                let starts_over =
                    |read: &&RawRead| read.spans.iter().any(|span| span.start == 0 && span.end > 0);
                for read in
                    reads.iter().filter(starts_over).filter(|_| caller.role == Role::Datanode)
                {
                    // It has begun to repair its replica, so this one matters more than it did.
                    self.scrubber.suspect(read.block, None);
                }
                serve_raw(self.store.clone(), &self.reader, caller.role, reads, stream).await
            }
        }
    }
}

async fn serve_filler(lasts: Duration, mut stream: Stream) -> Result<(), TransportError> {
    let (zeros, started) = (Bytes::from(vec![0; FILLER_BYTES]), Instant::now());
    while started.elapsed() < lasts.min(MAX_FILLER_TIME) {
        stream.queue(&Ok::<_, Refusal>(true)).await?;
        stream.send_bytes(zeros.clone()).await?;
        // A socket that always has room would keep this thread from the reads of jobs.
        tokio::task::yield_now().await;
    }
    stream.send_last(&Ok::<_, Refusal>(false)).await
}
