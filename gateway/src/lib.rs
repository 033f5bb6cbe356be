//! Other ways into a phdfs cluster, built on the client's public API.

mod mount;
mod shared;
mod webhdfs;

pub use mount::{Mount, MountError, MountOptions};
pub use webhdfs::{Gateway, GatewayError};
