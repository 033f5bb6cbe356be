//! Making clusters, and running one on this machine.

mod address;
mod folder;
mod grow;
mod local;
mod ports;

pub use address::Address;
pub use folder::{Folder, Node, NodeOptions, check_group_size};
pub use local::{LocalCluster, NodeCounts};
