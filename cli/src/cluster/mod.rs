//! Making clusters, and running one on this machine.

mod folder;
mod local;
mod ports;

pub use folder::{Address, Folder, Node, check_group_size};
pub use local::{LocalCluster, Shape};
