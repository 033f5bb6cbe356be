//! The phdfs datanode: it stores blocks, serves their entries, and passes blocks down pipelines.

mod config;
mod maintain;
mod monitor;
mod node;
mod serve;
mod store;

pub use config::Config;
pub use node::{Datanode, StartError};
