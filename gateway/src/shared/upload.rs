//! Receiving a request's body from a caller who may stall.

use std::{io, time::Duration};

use axum::body::{Body, BodyDataStream, HttpBody};
use bytes::Bytes;
use futures::{StreamExt, stream::Fuse};
use tokio::time::{Instant, timeout};

/// An upload holds three blocks, so these are smaller than usual.
pub(crate) const BLOCK_BYTES: usize = 16 << 20;
/// An unwanted body is read for this long at most, and only while it keeps this pace.
const DISCARD_FOR: Duration = Duration::from_secs(10 * 60);
const DISCARD_PACE: Pace = Pace { bytes: 64 << 10, within: Duration::from_secs(5) };

/// The least that a caller must send while the gateway waits for it.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    pub bytes: usize,
    pub within: Duration,
}

/// A body that is read to its end even if it is dropped.
pub(crate) struct Upload(PacedBody);

struct PacedBody {
    body: Fuse<BodyDataStream>,
    pace: Pace,
    /// What is still due of the pace.
    due: Pace,
}

impl Upload {
    pub fn new(body: Body, pace: Pace) -> Self {
        Self(PacedBody { body: body.into_data_stream().fuse(), pace, due: pace })
    }

    pub async fn next(&mut self) -> io::Result<Option<Bytes>> {
        self.0.next().await
    }
}

impl PacedBody {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let start = Instant::now();
        let Ok(next) = timeout(self.due.within, self.body.next()).await else {
            let why = format!("the upload stalled for {} s", self.pace.within.as_secs());
            return Err(io::Error::new(io::ErrorKind::TimedOut, why));
        };
        let broke_off = |cause| io::Error::other(format!("the upload broke off: {cause}"));
        let next = next.transpose().map_err(broke_off)?;
        self.due = match self.due.bytes.saturating_sub(next.as_ref().map_or(0, Bytes::len)) {
            0 => self.pace,
            bytes => Pace { bytes, within: self.due.within.saturating_sub(start.elapsed()) },
        };
        Ok(next)
    }
}

impl Drop for Upload {
    /// Many clients look for an answer only once they have sent all. If an upload is refused or
    /// redirected, closing the connection would show them a broken pipe in place of the answer.
    fn drop(&mut self) {
        let body = std::mem::replace(&mut self.0.body, Body::empty().into_data_stream().fuse());
        if !(body.is_done() || body.get_ref().is_end_stream())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let mut rest = PacedBody { body, pace: DISCARD_PACE, due: DISCARD_PACE };
            let discard = async move { while let Ok(Some(_)) = rest.next().await {} };
            runtime.spawn(async { timeout(DISCARD_FOR, discard).await });
        }
    }
}
