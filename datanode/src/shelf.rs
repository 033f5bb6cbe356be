//! The piles that a datanode keeps for slots.
