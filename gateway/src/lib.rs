//! Other ways into a phdfs cluster, built on the client's API.

mod mount;
mod s3;
mod server;
mod shared;
mod webhdfs;

pub use mount::{Mount, MountError, MountOptions};
pub use server::{Gateway, GatewayError};
