//! The values that nodes keep on disk, in their rows and in the log.
//!
//! Once released, none of these ever changes its encoding: see [`crate::codec`]. A message may carry
//! one, but none holds a message, so the protocol can change without touching stored bytes.

// Only the fields whose names do not say it all are documented.
#![allow(missing_docs)]

mod access;
mod changes;
mod compression;
mod files;
mod history;
mod objects;
mod slots;
mod stripes;

pub use access::*;
pub use changes::*;
pub use compression::*;
pub use files::*;
pub use history::*;
pub use objects::*;
pub use slots::*;
pub use stripes::*;
