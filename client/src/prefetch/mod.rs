//! Guessing what a reader with no plan will want next.
//!
//! [`guess`] has the rules, and [`held`] what was fetched by them. [`cache`] applies them to reads
//! by path, and [`reader`] to an open dataset.

mod cache;
mod directories;
mod guess;
mod held;
mod ranges;
mod reader;

pub(crate) use cache::GuessCache;
pub(crate) use held::{Found, Held, HeldFile};
pub use reader::Reader;
