//! `Debug` for the public types whose insides would tell a user nothing.

use std::fmt;

use crate::{
    BlockFile, Chunks, FileWriter, Files, Listing, Order, Reader, Samples, StoredFile, Writer,
    training::{Consumer, Lookahead, PartitionedDataset, Planner, ShardedDataset, Steps},
};

macro_rules! opaque {
    ($($name:ident $(<$lifetime:lifetime>)?),*) => {$(
        impl fmt::Debug for $name $(<$lifetime>)? {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque!(
    BlockFile,
    Chunks,
    FileWriter<'_>,
    Files,
    Listing,
    Order,
    Reader,
    Samples,
    StoredFile,
    Writer
);
opaque!(Consumer, Lookahead, PartitionedDataset, Planner, ShardedDataset, Steps);
