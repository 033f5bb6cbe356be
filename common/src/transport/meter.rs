//! What a server learns of an exchange, whichever handler serves it.

use std::{
    fmt::{self, Debug, Write},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// The bytes of many exchanges, counted as they pass.
#[derive(Default)]
pub struct ByteCounts {
    sent: AtomicU64,
    received: AtomicU64,
    uploaded: AtomicU64,
}

impl ByteCounts {
    /// The bytes of replies.
    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    /// The bytes of requests, and of the blocks that follow them.
    pub fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    /// Only those that follow a request, so that asking to read does not pass for writing.
    pub fn uploaded(&self) -> u64 {
        self.uploaded.load(Relaxed)
    }
}

/// Watches one stream.
pub struct Meter {
    bytes: Arc<ByteCounts>,
    kind: OnceLock<String>,
}

impl Meter {
    /// A meter that adds to `bytes`.
    pub fn new(bytes: Arc<ByteCounts>) -> Arc<Self> {
        Arc::new(Self { bytes, kind: OnceLock::new() })
    }

    /// The name of the request's variant, if one could be read.
    pub fn kind(&self) -> Option<&str> {
        self.kind.get().map(String::as_str)
    }

    pub(super) fn note_sent(&self, bytes: usize) {
        self.bytes.sent.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn note_received(&self, bytes: usize) {
        self.bytes.received.fetch_add(bytes as u64, Relaxed);
        if self.kind.get().is_some() {
            self.bytes.uploaded.fetch_add(bytes as u64, Relaxed);
        }
    }

    pub(super) fn note_request(&self, kind: String) {
        self.kind.get_or_init(|| kind);
    }
}

/// The name of a request's variant. A derived `Debug` writes it first, and is stopped there. So
/// there is no list of kinds to keep, and nothing that a peer chose becomes a label.
pub(super) fn kind_of(request: &impl Debug) -> String {
    struct FirstWord(String);
    impl Write for FirstWord {
        fn write_str(&mut self, word: &str) -> fmt::Result {
            self.0.push_str(word);
            Err(fmt::Error)
        }
    }
    let mut kind = FirstWord(String::new());
    let _ = write!(kind, "{request:?}");
    kind.0
}
