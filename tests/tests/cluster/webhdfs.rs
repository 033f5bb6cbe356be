//! Webhdfs.
