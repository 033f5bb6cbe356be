//! Reading the members of tar and zip archives, in order. Everything here blocks.

mod decompress;
mod expansion;
mod names;
mod pax;
mod sparse;
mod split;
mod tar;
mod zip;

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Cursor, Read},
    path::{Path, PathBuf},
};

use phdfs_common::{limits::MAX_PATH_BYTES, stored::Attributes};

pub use self::names::NameEncoding;
use self::{
    decompress::{Compression, Counted, Window},
    expansion::{Expansion, is_past_limit},
    names::TarNames,
    split::Joined,
};
pub(super) use self::{expansion::LinkBudget, split::later_parts};

/// Starts the comment in which an exported tar has its fields, as JSON.
pub(super) const FIELDS_COMMENT: &str = "phdfs fields ";
/// Enough to hold a tar header.
const HEAD_BYTES: u64 = 512;
/// How much of a tar is searched for a name that is not UTF-8, before others are taken for it.
const LOOK_AHEAD_BYTES: u64 = 256 << 20;

/// A tar or zip archive to import. A path converts into one.
///
/// The format is told from the first bytes, never from the name. A tar may be compressed with gzip,
/// zstd, xz or bzip2, and several may follow each other.
///
/// ```no_run
/// use phdfs_client::Archive;
///
/// let archive = Archive::from("pets.zip").name_encoding("gbk".parse()?);
/// # Ok::<(), phdfs_client::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Archive({name:?})")]
pub struct Archive {
    pub(super) name: PathBuf,
    /// All the files of an archive that is split, in order.
    parts: Vec<PathBuf>,
    /// Absent when `name` is a path to open.
    stream: Option<Box<dyn Read + Send>>,
    pub(super) encoding: Option<NameEncoding>,
    window: Window,
    blocking_factor: u32,
    expansion: Expansion,
    /// A compressed tar's file is read to its end, and its checksums checked, before its first
    /// member is given.
    pub(super) verifies_first: bool,
}

impl<P: AsRef<Path>> From<P> for Archive {
    fn from(path: P) -> Self {
        let (window, expansion) = Default::default();
        Self {
            name: path.as_ref().to_owned(),
            parts: Vec::new(),
            stream: None,
            encoding: None,
            window,
            blocking_factor: tar::USUAL_BLOCKING_FACTOR,
            expansion,
            verifies_first: false,
        }
    }
}

pub(super) enum Kind {
    File {
        size: u64,
    },
    Dir,
    /// To a path that starts from the link's directory.
    Symlink(String),
    /// To a path that starts from the top of the archive.
    HardLink(String),
    /// Cannot be stored, for this reason. The members after it can.
    Unusable(String),
    /// No file, but a remark on the whole tar.
    Comment(String),
}

impl Kind {
    /// A member that is named as a directory, and has `size` bytes of contents.
    fn dir(size: u64) -> Self {
        match size {
            0 => Self::Dir,
            _ => Self::Unusable("it is named as a directory, but has contents".into()),
        }
    }

    fn link(kind: fn(String) -> Self, target: Result<String, String>) -> Self {
        target.map_or_else(|why| Self::Unusable(format!("its link's target {why}")), kind)
    }
}

pub(super) struct Member {
    /// As the archive spells it. If it has a flaw, it is good only for filters and messages.
    pub name: String,
    pub name_error: Option<String>,
    pub kind: Kind,
    pub attributes: Attributes,
    /// It is the first of a tar that was joined to the one before.
    pub starts_next_tar: bool,
}

impl Member {
    fn new(raw: &[u8], name: Result<String, String>, kind: Kind, attributes: Attributes) -> Self {
        let name_error = name.as_ref().err().map(|why| format!("its name {why}"));
        let lossy = |_| String::from_utf8_lossy(&raw[..raw.len().min(MAX_PATH_BYTES)]).into();
        let name = name.unwrap_or_else(lossy);
        Self { name, name_error, kind, attributes, starts_next_tar: false }
    }
}

/// A member's name as a path below the top of its archive: `a/b` for `/a//b/` and `./a/b`.
pub(super) fn plain_path(name: &str) -> String {
    name.split('/').filter(|name| !["", "."].contains(name)).collect::<Vec<_>>().join("/")
}

/// Takes a member, and reads as much of its contents as it wants. An error ends the archive.
pub(super) type Visit<'a> = &'a mut dyn FnMut(Member, &mut dyn Read) -> io::Result<()>;

impl Archive {
    /// An archive that can be read only once, such as standard input. Messages call it `name`.
    pub fn stream(name: &str, stream: impl Read + Send + 'static) -> Self {
        Self { stream: Some(Box::new(stream)), ..Self::from(name) }
    }

    /// Sets the encoding of those names that do not state their own. Without it, a name that may
    /// be in a code page is refused.
    pub fn name_encoding(self, encoding: NameEncoding) -> Self {
        Self { encoding: Some(encoding), ..self }
    }

    /// Sets how many bytes the archive may unpack to. By default that is 512 MiB plus 100 times
    /// its own size.
    pub fn max_unpacked_bytes(mut self, bytes: u64) -> Self {
        self.expansion.limit = Some(bytes);
        self
    }

    /// Sets the largest window of zstd, xz or LZMA that is accepted, by default 512 MiB. Unpacking
    /// takes up to that much memory.
    pub fn max_window_bytes(self, bytes: u64) -> Self {
        Self { window: Window(bytes), ..self }
    }

    /// Sets the blocks of 512 bytes in a tar's record, as `tar -b` does, by default 20. A tar is
    /// refused if it has more zeros in a row than padding to whole records explains.
    pub fn blocking_factor(self, blocking_factor: u32) -> Self {
        Self { blocking_factor, ..self }
    }

    pub(super) fn is_stream(&self) -> bool {
        self.stream.is_some()
    }

    /// The same archive, if it can be read twice. Fails if it does not exist.
    pub(super) fn second_copy(&self) -> io::Result<Option<Self>> {
        if self.stream.is_some() {
            return Ok(None);
        }
        match self.name.metadata()? {
            dir if dir.is_dir() => Err(io::Error::other("it is a directory; store it with `put`")),
            other => Ok(other.is_file().then(|| self.with_name(self.name.clone()))),
        }
    }

    fn with_name(&self, name: PathBuf) -> Self {
        Self {
            parts: self.parts.clone(),
            encoding: self.encoding,
            window: self.window,
            blocking_factor: self.blocking_factor,
            expansion: self.expansion.restarted(),
            ..Self::from(name)
        }
    }

    /// Another archive with the same settings.
    pub(super) fn with_stream(&self, name: String, stream: impl Read + Send + 'static) -> Self {
        Self { stream: Some(Box::new(stream)), ..self.with_name(name.into()) }
    }

    /// Puts the whole of a split archive in place of those of its parts that are among `named`.
    pub(super) fn join_parts(named: Vec<Self>) -> Vec<Self> {
        let mut seen = HashSet::new();
        let join = |one: Self| match seen.contains(&one.name) {
            true => None,
            false => Some(match split::parts(&one.name).filter(|_| !one.is_stream()) {
                Some(parts) => {
                    seen.extend(parts.clone());
                    Self { name: parts[0].clone(), parts, ..one }
                }
                None => one,
            }),
        };
        named.into_iter().filter_map(join).collect()
    }

    /// The one file that it is, or its parts.
    pub(super) fn files(&self) -> &[PathBuf] {
        if self.parts.is_empty() { std::slice::from_ref(&self.name) } else { &self.parts }
    }

    fn open(&self) -> io::Result<Joined> {
        Joined::new(self.files().iter().map(File::open).collect::<io::Result<_>>()?)
    }

    /// The bytes of a file that is no archive but may be compressed, within the same limits.
    pub(super) fn decompressed(&self) -> io::Result<Box<dyn Read>> {
        let (head, input) = peek(File::open(&self.name)?, HEAD_BYTES)?;
        let Some(compression) = Compression::of(&head) else { return Ok(Box::new(input)) };
        let expansion = self.expansion.restarted();
        let input = compression.decompress(input, self.window, expansion.clone())?;
        Ok(Box::new(Limited(input, expansion)))
    }

    pub(super) fn read(mut self, visit: Visit) -> io::Result<()> {
        let copy = self.second_copy()?;
        let input: Box<dyn Read + Send> = match self.stream.take() {
            Some(stream) => stream,
            None if copy.is_some() => Box::new(self.open()?),
            None => Box::new(File::open(&self.name)?),
        };
        let (head, input) = peek(input, HEAD_BYTES)?;
        if !tar::starts(&head) && Compression::of(&head).is_none() {
            return self.read_zip(&head, input, copy.is_some(), visit);
        }
        if let Some(copy) = &copy {
            self.expansion.set_size(self.open()?.len());
            copy.probe(self.verifies_first && !tar::starts(&head))?;
        }
        let look_ahead = || copy.is_some_and(|copy| copy.has_code_page());
        self.read_tar(input, &self.expansion, &mut TarNames::new(self.encoding, look_ahead), visit)
    }

    fn read_zip(
        &self,
        head: &[u8],
        input: impl Read,
        is_file: bool,
        visit: Visit,
    ) -> io::Result<()> {
        if is_other_archive(head) {
            return Err(unknown(head));
        }
        let has_stub = !zip::starts(head);
        let (head, mut input) = peek(input, if has_stub { zip::MAX_STUB_BYTES } else { 0 })?;
        let first =
            if has_stub { zip::first_member(&head).ok_or_else(|| unknown(&head))? } else { 0 };
        if is_file {
            return zip::read(&self.open()?, first, self, visit);
        }
        // A zip's index is at its end.
        let mut spool = tempfile::tempfile()?;
        io::copy(&mut input, &mut spool)?;
        zip::read(&Joined::new(vec![spool])?, first, self, visit)
    }

    fn read_tar(
        &self,
        input: impl Read + Send + 'static,
        expansion: &Expansion,
        names: &mut TarNames,
        visit: Visit,
    ) -> io::Result<()> {
        let (head, input) = peek(input, HEAD_BYTES)?;
        let Some(compression) = Compression::of(&head).filter(|_| !tar::starts(&head)) else {
            let input = io::BufReader::with_capacity(1 << 20, input);
            let input = Counted(input, |len| expansion.add_read(len));
            return tar::read(input, self.blocking_factor, expansion, names, visit);
        };
        let input = compression.decompress(input, self.window, expansion.clone())?;
        let (head, input) = peek(input, HEAD_BYTES).map_err(explain)?;
        if !tar::starts(&head) {
            return Err(io::Error::other(
                "it is compressed, but what it holds is not a tar archive",
            ));
        }
        match tar::read(input, self.blocking_factor, expansion, names, visit) {
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => {
                Err(io::Error::other(DamagedStream(cause)))
            }
            outcome => outcome,
        }
    }

    /// A trial read of a tar's file, so that a bomb is refused before any of it is stored. It stops
    /// once the compression ratio looks ordinary, unless it reads `to_end` and find damage too.
    /// Other errors are left for the real read to report.
    fn probe(&self, to_end: bool) -> io::Result<()> {
        let file = self.open()?;
        let expansion = if to_end { self.expansion.restarted() } else { self.expansion.probe() };
        expansion.set_size(file.len());
        match self.read_tar(file, &expansion, &mut TarNames::default(), &mut |_, _| Ok(())) {
            Err(error) if is_past_limit(&error) || (to_end && taints_members(&error)) => Err(error),
            _ => Ok(()),
        }
    }

    /// Whether a name near the start of a tar's file is not UTF-8.
    fn has_code_page(&self) -> bool {
        let (mut names, mut bytes) = (TarNames::default(), 0);
        let mut visit = |member: Member, _: &mut dyn Read| {
            let size = if let Kind::File { size } = member.kind { size } else { 0 };
            bytes = size.saturating_add(bytes + tar::BLOCK_BYTES);
            if bytes > LOOK_AHEAD_BYTES { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
        };
        // An error is left for the real reading to report.
        let _ = self
            .open()
            .and_then(|file| self.read_tar(file, &self.expansion, &mut names, &mut visit));
        names.has_code_page
    }
}

/// Decompressed bytes that count against a limit.
struct Limited<R>(R, Expansion);

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(into).map_err(explain)?;
        self.1.add(len as u64).map(|()| len)
    }
}

/// Damage to a tar that shows only after the bytes that it has spoilt: a compressor's checksum that
/// fails, or a run of zeros. Any member before it may have been given with wrong contents.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct DamagedStream(io::Error);

/// Whether the error that ended an archive leaves none of its members to be trusted.
pub(super) fn taints_members(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<DamagedStream>())
}

/// The first bytes, and a reader that still gives them.
fn peek<R: Read>(mut input: R, bytes: u64) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut head = Vec::new();
    (&mut input).take(bytes).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(input)))
}

/// Whether `head` is that of a 7z, RAR, cpio, ar or cabinet file, which may hold a zip as it is.
fn is_other_archive(head: &[u8]) -> bool {
    let signatures: [&[u8]; 6] =
        [b"7z\xbc\xaf", b"Rar!", b"07070", b"\xc7\x71", b"!<arch>", b"MSCF"];
    signatures.iter().any(|signature| head.starts_with(signature))
}

fn unknown(head: &[u8]) -> io::Error {
    io::Error::other(match head {
        [] => "it is empty",
        _ => "it is not a zip or a tar (plain, gzip, zstd, xz or bzip2)",
    })
}

/// Says what to do about an archive that could not be read to its end. Damage is of the kind
/// `InvalidData`.
fn explain(cause: io::Error) -> io::Error {
    let cause = Window::explain(cause);
    match cause.kind() {
        _ if cause.raw_os_error().is_some() || is_past_limit(&cause) => cause,
        io::ErrorKind::UnexpectedEof => {
            io::Error::other("the archive is truncated; run this again on a whole copy")
        }
        io::ErrorKind::Unsupported => cause,
        _ => {
            let cause = cause.to_string().escape_debug().to_string();
            let why =
                format!("the archive is damaged ({cause:.300}); run this again on a sound copy");
            io::Error::new(io::ErrorKind::InvalidData, why)
        }
    }
}
