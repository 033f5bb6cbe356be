//! Tests that run the `phdfs` binary, as users and their scripts do.
#![allow(clippy::unwrap_used)]

mod archive;
mod block;
mod cluster;
mod epoch;
mod harness;
mod layout;
mod namespace;
mod printing;
mod transfer;
