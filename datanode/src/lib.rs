//! The phdfs datanode: it stores blocks, serves their entries, and passes blocks down pipelines.

mod config;
mod directories;
mod disk;
mod disk_list;
mod false_alarms;
mod gate;
mod heartbeat;
mod index;
mod mend;
mod monitor;
mod namenodes;
mod node;
mod open_files;
mod orders;
mod raw;
mod read;
mod receive;
mod scrub;
mod service;
mod shelf;
mod store;

pub use config::Config;
pub use node::{Datanode, StartError};
