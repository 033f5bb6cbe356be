//! The one error type. Callers act on its kind; the detail is for people.

use std::{fmt, io, path::PathBuf, sync::Arc};

use phdfs_common::{
    config::ConfigError,
    format::FormatError,
    limits::MAX_PATH_BYTES,
    path::PathError,
    transport::{CredentialsError, TransportError},
    wire::{Refusal, slot_states::SlotState, slots::SourceFault},
};

/// Room for two of the longest paths. Of a longer message only both ends are shown.
const MAX_MESSAGE_BYTES: usize = 3 * MAX_PATH_BYTES;
const KEPT_BYTES: usize = 400;

/// The result of a client operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The path, snapshot or version does not exist.
    NotFound,
    /// Something else is at the path.
    AlreadyExists,
    /// A file was expected.
    IsDirectory,
    /// A directory was expected.
    NotDirectory,
    /// A directory to be removed has something in it.
    NotEmpty,
    /// The request, its input or the config must be corrected.
    InvalidInput,
    /// The certificate or token is not accepted, its user lacks the right, or the target is read-only.
    PermissionDenied,
    /// The dataset would hold more bytes or files than its quota.
    QuotaExceeded,
    /// The cluster could not do it in time. Trying again later may work.
    Unavailable,
    /// Stored bytes are damaged on every replica.
    Corrupt,
    /// A file on this machine could not be read or written.
    Io,
}

/// A failed operation. Its message says what failed, where, and why.
#[derive(Clone)]
pub struct Error(Arc<Detail>);

#[derive(Debug, thiserror::Error)]
#[doc(hidden)]
pub enum Detail {
    #[error("{0}")]
    Refused(#[from] Refusal),
    #[error("{0}")]
    Path(#[from] PathError),
    #[error("{0}")]
    Config(#[from] ConfigError),
    #[error("{0}")]
    Credentials(#[from] CredentialsError),
    #[error("no config was named; set PHDFS_CONFIG to the path of a client.toml")]
    NoConfig,
    #[error("invalid {what}: {why}")]
    Invalid { what: String, why: String },
    #[error("cannot reach the namenode at {address}: {cause}")]
    Namenode { address: String, cause: TransportError },
    #[error("cannot reach the datanode at {address}: {cause}")]
    Datanode { address: String, cause: TransportError },
    #[error("the datanode at {address} answered: {refusal}")]
    DatanodeRefused { address: String, refusal: Refusal },
    #[error("the bytes from the datanode at {address} do not match their checksum")]
    Checksum { address: String },
    #[error("its stored bytes match their checksum, but cannot be decompressed: {0}")]
    Undecodable(String),
    #[error("its compression dictionary cannot be read: {0}")]
    Dictionary(Error),
    #[error("no live datanode holds its block; `phdfs fsck` shows which blocks are missing")]
    NoReplica,
    #[error("none of the datanodes that fetch from its source is live; a slot on others would do")]
    NoWorker,
    #[error("the slot {slot} is in the state `{state}`: {problem}")]
    Slot { slot: String, state: SlotState, problem: String },
    #[error("it was deleted or replaced while it was being read")]
    Freed,
    #[error("a block reached {stored} of the {needed} datanodes it needs: {causes}")]
    Unreplicated { stored: usize, needed: u8, causes: String, was_busy: bool },
    #[error("{0} has stopped making progress; `phdfs status` and `phdfs fsck` may show why")]
    Stuck(String),
    #[error("the namenode's answer does not fit the request")]
    Unexpected,
    #[error("the work was cancelled, because its runtime stopped or an earlier step failed")]
    Cancelled,
    #[error("cannot read {path}: {cause}")]
    Reading { path: String, cause: Error },
    #[error("{path:?}: {cause}")]
    Local { path: PathBuf, cause: io::Error },
    /// `member` is an [`Excerpt`].
    #[error("{member} in {archive:?}: {why}")]
    Member { archive: PathBuf, member: String, why: String },
    #[error("{archive:?}: {cause}")]
    Importing { archive: PathBuf, cause: Error },
    #[error("cannot read the block file {path:?}: {cause}")]
    BlockFile { path: PathBuf, cause: FormatError },
    #[error("{path:?} is damaged: {why}; run `phdfs stage` or `phdfs pack` with --overwrite")]
    Staged { path: PathBuf, why: String },
    #[error("{0:?} is not a staged copy; make one with `phdfs stage` or `phdfs pack`")]
    NotStaged(PathBuf),
    #[error("it is on another node, as this copy is {0}")]
    OtherNode(String),
    #[error("{dir:?} already holds {what}; name another directory, or use --overwrite")]
    Occupied { dir: PathBuf, what: String },
    #[error("sample {key:?} has two files for its field {field:?}: {first} and {second}")]
    TwoMatches { key: String, field: String, first: String, second: String },
    #[error(
        "sample {key:?} has no file for its field {field:?}; add it or make the field optional"
    )]
    MissingField { key: String, field: String },
    #[error(
        "{dataset} has no sample with the key {}; keys start below the dataset's name",
        Excerpt(.key)
    )]
    NoSuchKey { dataset: String, key: String },
    #[error("{path} is outside {opened}, which was opened; paths start below the dataset's name")]
    NotOpened { path: String, opened: String },
    #[error("{path} is kept in {kept_in}, because {why}")]
    Displaced { path: String, kept_in: String, why: String },
    #[error(
        "nothing that was deleted at {0} can be brought back; for a file that was overwritten, use \
         `phdfs restore` with a version from `phdfs log`"
    )]
    NothingDeleted(String),
    #[error("{first} (and {others} more)")]
    Several { first: Error, others: u64 },
}

/// A user's text in quotes, for a message. Only the start of a long one is shown.
pub(crate) struct Excerpt<'a>(pub &'a str);

impl fmt::Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(300) {
            Some((cut, _)) => write!(f, "{:?}…", &self.0[..cut]),
            None => write!(f, "{:?}", self.0),
        }
    }
}

impl Error {
    /// What a caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        use ErrorKind::*;
        match &*self.0 {
            Detail::Refused(refusal) | Detail::DatanodeRefused { refusal, .. } => kind_of(refusal),
            Detail::Namenode { cause, .. } | Detail::Datanode { cause, .. } => match cause {
                TransportError::Untrusted(_) => PermissionDenied,
                cause if cause.is_transient() => Unavailable,
                _ => InvalidInput,
            },
            Detail::Reading { cause, .. }
            | Detail::Dictionary(cause)
            | Detail::Importing { cause, .. }
            | Detail::Several { first: cause, .. } => cause.kind(),
            Detail::Checksum { .. } | Detail::Undecodable(_) | Detail::Staged { .. } => Corrupt,
            Detail::NotStaged(_) | Detail::OtherNode(_) => NotFound,
            Detail::Occupied { .. } => AlreadyExists,
            Detail::BlockFile { cause: FormatError::Io(_), .. } | Detail::Local { .. } => Io,
            Detail::BlockFile { .. } => Corrupt,
            Detail::Freed
            | Detail::NoSuchKey { .. }
            | Detail::NotOpened { .. }
            | Detail::NothingDeleted(_)
            | Detail::Displaced { .. } => NotFound,
            Detail::Slot { state: SlotState::Denied, .. } => PermissionDenied,
            Detail::NoReplica
            | Detail::NoWorker
            | Detail::Slot { .. }
            | Detail::Unreplicated { .. }
            | Detail::Stuck(_)
            | Detail::Unexpected
            | Detail::Cancelled => Unavailable,
            Detail::Path(_)
            | Detail::Config(_)
            | Detail::Credentials(_)
            | Detail::NoConfig
            | Detail::Invalid { .. }
            | Detail::Member { .. }
            | Detail::TwoMatches { .. }
            | Detail::MissingField { .. } => InvalidInput,
        }
    }

    #[doc(hidden)]
    pub fn refusal(&self) -> Option<&Refusal> {
        match &*self.0 {
            Detail::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    /// What the system said of a local file, if that is the cause.
    pub(crate) fn os_error(&self) -> Option<&io::Error> {
        match &*self.0 {
            Detail::Local { cause, .. } => cause.raw_os_error().map(|_| cause),
            _ => None,
        }
    }

    /// Whether a datanode neither answered nor refused.
    pub(crate) fn is_silence(&self) -> bool {
        matches!(*self.0, Detail::Datanode { cause: TransportError::Silent, .. })
    }

    pub(crate) fn is_after_wait(&self) -> bool {
        matches!(
            *self.0,
            Detail::Datanode { cause: TransportError::AfterWait(_), .. }
                | Detail::Unreplicated { was_busy: true, .. }
        )
    }

    pub(crate) fn is_of_stripe(&self) -> bool {
        matches!(*self.0, Detail::DatanodeRefused { refusal: Refusal::TooFewShards { .. }, .. })
    }

    /// The dataset for which a datanode wants to see a grant.
    pub(crate) fn wanted_grant(&self) -> Option<phdfs_common::ids::DatasetId> {
        match &*self.0 {
            Detail::DatanodeRefused { refusal: Refusal::NeedsGrant(dataset), .. } => Some(*dataset),
            _ => None,
        }
    }

    #[doc(hidden)]
    pub fn invalid(what: impl fmt::Display, why: impl fmt::Display) -> Self {
        Detail::Invalid { what: what.to_string(), why: why.to_string() }.into()
    }

    #[doc(hidden)]
    pub fn local(path: impl Into<PathBuf>, cause: io::Error) -> Self {
        Detail::Local { path: path.into(), cause }.into()
    }

    /// Names the file that could not be read.
    #[doc(hidden)]
    pub fn reading(self, path: impl fmt::Display) -> Self {
        Detail::Reading { path: path.to_string(), cause: self }.into()
    }
}

fn kind_of(refusal: &Refusal) -> ErrorKind {
    use Refusal::*;
    match refusal {
        NotFound(_) | Moved(_) | DatasetGone | VersionGone(_) => ErrorKind::NotFound,
        Exists(_) | Differs(_) => ErrorKind::AlreadyExists,
        IsDirectory(_) => ErrorKind::IsDirectory,
        NotDirectory(_) => ErrorKind::NotDirectory,
        Denied { .. } | Revoked(_) | BadToken | BadAccessKey(_) | NeedsGrant(_) | BadGrant(_) => {
            ErrorKind::PermissionDenied
        }
        OverQuota { .. } => ErrorKind::QuotaExceeded,
        NotEmpty(_) => ErrorKind::NotEmpty,
        ReadOnly(_) | Forbidden { .. } => ErrorKind::PermissionDenied,
        Source { fault: SourceFault::Changed | SourceFault::Missing, .. } => ErrorKind::NotFound,
        Source { fault: SourceFault::Denied, .. } | Outside { .. } => ErrorKind::PermissionDenied,
        Source { .. } | SlowSource | NotCached | NotListed(_) | Superseded => {
            ErrorKind::Unavailable
        }
        HasSlots { .. } | AllAllotted(_) | Overbooked { .. } => ErrorKind::InvalidInput,
        HasSnapshots(_)
        | IntoItself { .. }
        | AcrossDatasets { .. }
        | OtherReplication { .. }
        | BadPath(_)
        | OutOfRange { .. }
        | CannotSpare { .. }
        | TooFewForCode { .. }
        | Regroup(_)
        | AwaitsRecovery
        | OperationEnded
        | Incomplete { .. }
        | BadUserName(_)
        | Malformed(_) => ErrorKind::InvalidInput,
        NoSuchEntry { .. } | BadBlock { .. } => ErrorKind::Corrupt,
        LeaseEnded
        | NotLeader { .. }
        | TooFewDatanodes { .. }
        | DisksFull
        | DatanodesFull { .. }
        | AwaitsRepair(_)
        | Busy
        | Publishing(_)
        | TooSlow
        | NoSuchBlock(_)
        | TooFewShards { .. }
        | Storage(_)
        | Stopping => ErrorKind::Unavailable,
    }
}

macro_rules! convert {
    ($($source:ty),*) => {$(
        #[doc(hidden)]
        impl From<$source> for Error {
            fn from(source: $source) -> Self {
                Self(Arc::new(source.into()))
            }
        }
    )*};
}

convert!(Detail, Refusal, PathError, ConfigError, CredentialsError);

#[doc(hidden)]
impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        match error.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            Err(_) => Detail::Cancelled.into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = self.0.to_string();
        if whole.len() <= MAX_MESSAGE_BYTES {
            return f.write_str(&whole);
        }
        // A message starts with what failed and ends with why, so what it quotes is in the middle.
        let start = &whole[..whole.floor_char_boundary(KEPT_BYTES)];
        let end = &whole[whole.ceil_char_boundary(whole.len() - KEPT_BYTES)..];
        write!(f, "{start}…({} more bytes)…{end}", whole.len() - start.len() - end.len())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_key_or_path_is_not_echoed_whole() {
        let huge = "é".repeat(1 << 20);
        for (error, ending) in [
            (Detail::NoSuchKey { dataset: "/ds".into(), key: huge.clone() }.into(), "name"),
            (Detail::NotOpened { path: huge.clone(), opened: "/ds".into() }.into(), "name"),
            (Error::invalid(&huge, format!("{huge} is wrong")), "is wrong"),
            (Error::from(Detail::Freed).reading(&huge), "being read"),
        ] {
            let message = Error::to_string(&error);
            assert!(message.len() < 2000 && message.contains("éé") && message.ends_with(ending));
        }
    }
}
