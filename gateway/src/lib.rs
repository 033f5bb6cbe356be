//! Other ways into a phdfs cluster, built on the client's public API.

mod mount;

pub use mount::{Mount, MountError, MountOptions};
