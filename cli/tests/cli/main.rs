//! Tests that run the `phdfs` binary, as users and their scripts do.
#![allow(clippy::unwrap_used)]

mod admin;
mod archive;
mod block;
mod chaos;
mod cluster;
mod compression;
mod configs;
mod copying;
mod crowd;
mod deployment;
mod doctor;
mod durability;
mod encoding;
mod epoch;
mod fixtures;
mod gateway;
mod harness;
mod history;
mod layout;
mod local_paths;
mod mount;
mod namespace;
mod printing;
mod s3_faults;
mod same_checksum;
mod slots;
mod staging;
mod sync;
mod tour;
mod transfer;
