//! Whole-cluster tests. One binary, since each costs a link.

#![allow(clippy::unwrap_used)]

mod files;
mod guessing;
mod repiling;
