//! Datasets on a local disk.
