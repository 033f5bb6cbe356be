//! Looking after a cluster: its health, its users, backups and recovery.

mod backup;
mod doctor;
mod health;
mod recover;
mod redundancy;
mod strays;
mod users;
mod verify;

pub(crate) use backup::backup;
pub use doctor::{Finding, Verdict, diagnose};
pub use health::{BlockProblem, ClusterStatus, DatanodeStatus, Health, NamenodeStatus};
pub(crate) use health::{check, status};
pub use recover::Recovered;
pub(crate) use recover::recover;
pub use redundancy::Redundancy;
pub(crate) use redundancy::redundancy;
pub use users::{AccessKey, NewUser, RevokedCertificate, User};
pub(crate) use users::{add_user, random_access_key};
pub(crate) use verify::verify;
pub use verify::{Replica, Verification};
