//! Sending a block down a pipeline of datanodes, as clients and datanodes both do.

use bytes::Bytes;

use super::{Dialer, Role, Stream, TransportError, unless_shed};
use crate::{
    checksum::Crc32c,
    ids::BlockId,
    wire::{
        Peer, Refusal,
        datanode::{Request, WriteStep, Written},
    },
};

/// A part is still in the core's cache, from taking its checksum, when it is encrypted.
const PART_BYTES: usize = 256 << 10;

/// A block on its way. A failure is kept for [`Upload::written`], so a datanode whose downstream
/// has died goes on storing its own replica.
pub struct Upload {
    /// The pipeline's first datanode, unless the pipeline is empty.
    head: Option<(Peer, Result<Stream, Failure>)>,
    len: u64,
    crc: Crc32c,
}

struct Failure {
    cause: String,
    was_busy: bool,
}

impl From<TransportError> for Failure {
    fn from(error: TransportError) -> Self {
        Self { cause: error.to_string(), was_busy: matches!(error, TransportError::AfterWait(_)) }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self { cause: refusal.to_string(), was_busy: refusal == Refusal::Busy }
    }
}

impl Upload {
    /// Starts sending `block` to the first of `pipeline`.
    pub async fn start(dialer: &Dialer, block: BlockId, pipeline: &[Peer]) -> Self {
        let mut upload = Self { head: None, len: 0, crc: Crc32c::default() };
        if let Some((head, downstream)) = pipeline.split_first() {
            let opened = unless_shed(|| async {
                let mut stream = dialer.open(Role::Datanode, &head.address).await?;
                stream.send(&Request::Write { block, downstream: downstream.to_vec() }).await?;
                stream.acknowledged().await.map(|()| stream)
            });
            upload.head = Some((head.clone(), opened.await.map_err(Failure::from)));
        }
        upload
    }

    /// Sends the next bytes of the block file.
    pub async fn send(&mut self, mut bytes: Bytes) {
        self.len += bytes.len() as u64;
        while !bytes.is_empty() {
            let part = bytes.split_to(bytes.len().min(PART_BYTES));
            self.crc.update(&part);
            self.step(WriteStep::Bytes(part.len() as u32), part).await;
        }
    }

    /// The step that ends the bytes sent so far.
    pub fn end_step(&self) -> WriteStep {
        WriteStep::End { len: self.len, crc: self.crc.value() }
    }

    /// Says that the block is complete.
    pub async fn end(&mut self) {
        self.step(self.end_step(), Bytes::new()).await;
    }

    async fn step(&mut self, step: WriteStep, bytes: Bytes) {
        let Some((_, state)) = &mut self.head else { return };
        let Ok(stream) = state else { return };
        let sent = async {
            stream.queue(&step).await?;
            stream.send_part(bytes, matches!(step, WriteStep::End { .. })).await
        };
        match sent.await {
            Ok(()) => {}
            // The datanode stopped listening, and its answer says why.
            Err(TransportError::Cut) => {
                let cause = answer(stream).await.err();
                *state = Err(cause.unwrap_or_else(|| TransportError::Cut.into()));
            }
            Err(error) => *state = Err(error.into()),
        }
    }

    /// Waits, after [`Upload::end`], until the pipeline has synced the block.
    pub async fn written(self) -> Written {
        let Some((head, state)) = self.head else { return Written::default() };
        let outcome = match state {
            Ok(mut stream) => answer(&mut stream).await,
            Err(cause) => Err(cause),
        };
        outcome.unwrap_or_else(|Failure { cause, was_busy }| Written {
            stored: Vec::new(),
            failed: vec![(head, cause)],
            was_busy,
        })
    }
}

async fn answer(stream: &mut Stream) -> Result<Written, Failure> {
    Ok(stream.receive::<Result<Written, Refusal>>().await??)
}
