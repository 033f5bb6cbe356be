//! Ids, one type each.
//!
//! They are random, so that a namenode restored from a backup cannot issue one twice. The namenode
//! refuses a block or pile whose id it already has, which makes 64 bits enough.

use std::{fmt, num::ParseIntError, str::FromStr};

use serde::{Deserialize, Serialize};

/// 64 bits from the operating system, so that forked processes never share a sequence.
pub fn random_u64() -> u64 {
    getrandom::u64().expect("the operating system has a random source")
}

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl $name {
            /// A new id.
            pub fn random() -> Self {
                Self(random_u64())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:016x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(hex: &str) -> Result<Self, Self::Err> {
                u64::from_str_radix(hex, 16).map(Self)
            }
        }
    )*};
}

ids! {
    /// A cluster. It is written into every certificate, data directory and block.
    ClusterId,
    /// A dataset, whatever its present name.
    DatasetId,
    /// A block.
    BlockId,
    /// A pile.
    PileId,
    /// One writing of one file. It joins the pieces of a large file when only blocks are at hand.
    FileId,
    /// A datanode, whatever its present address.
    NodeId,
    /// A writer's claim on the blocks that it has not finished with.
    LeaseId,
    /// One request for a change. A retry keeps the id, and so applies once.
    RequestId,
}
