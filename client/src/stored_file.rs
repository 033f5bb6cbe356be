//! One version of one file.

/// One version of one file.
pub struct StoredFile;
