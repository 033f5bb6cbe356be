//! Whole-cluster tests. One binary, since each costs a link.

#![allow(clippy::unwrap_used)]

mod compression;
mod connections;
mod disks;
mod epochs;
mod faults;
mod files;
mod flood;
mod guards;
mod guessing;
mod learning;
mod manifests;
mod model;
mod monitoring;
mod operations;
mod packing;
mod protocol;
mod recovery;
mod repiling;
mod rights;
mod s3;
mod salvage;
mod scrubbing;
mod slots;
mod staging;
mod stripes;
mod training;
mod upgrades;
mod webhdfs;
