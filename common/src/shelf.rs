//! The piles that a datanode keeps for slots.

/// What a worker may do with them.
pub trait Shelf: Send + Sync {}

impl Shelf for () {}
