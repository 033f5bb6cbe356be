//! Accelerators and slots.
