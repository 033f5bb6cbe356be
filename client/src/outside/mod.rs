//! Stores outside the cluster.
