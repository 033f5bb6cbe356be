//! Whole-cluster tests. One binary, since each costs a link.

#![allow(clippy::unwrap_used)]

mod epochs;
mod faults;
mod files;
mod guessing;
mod learning;
mod model;
mod packing;
mod protocol;
mod recovery;
mod repiling;
mod scrubbing;
mod training;
