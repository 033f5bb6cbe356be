//! Work that nobody waits for: reporting to the namenodes, following their orders, and finding and
//! repairing damage.

mod false_alarms;
pub mod heartbeat;
pub mod namenodes;
pub mod orders;
mod repair;
pub mod revocations;
pub mod scrub;
