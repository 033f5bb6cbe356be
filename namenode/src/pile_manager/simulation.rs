//! Repair in virtual time.
