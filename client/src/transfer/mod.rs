//! Copying trees between this machine and the cluster.

mod archive;
mod block_files;
mod export;
mod folder;
mod get;
mod import;
mod mirror;
mod pack;
mod plan;
mod put;
mod put_url;
mod rows;
mod several;
mod stage;
mod stripe_files;

pub use archive::{Archive, NameEncoding};
pub use block_files::{BlockEntry, BlockFile, extract_blocks, find_blocks};
pub use export::ExportOptions;
pub(crate) use export::{export, export_to};
pub use get::GetOptions;
pub(crate) use import::import;
pub use mirror::{CopyOptions, SyncOptions};
pub(crate) use mirror::{clear_fields, copy, diff, restore, sync, undelete};
pub use pack::pack;
pub use put::PutOptions;
pub(crate) use put::put;
pub(crate) use put_url::put_url;
pub(crate) use rows::import_rows;
pub(crate) use several::{get_all, get_anywhere, put_all};
pub(crate) use stage::stage_from_cluster;
pub use stage::{StageOptions, stage};
pub use stripe_files::ParityFile;
