//! Reading the members of tar and zip archives, in order. Everything here blocks.

mod decompress;
mod pax;
mod sparse;
mod tar;
mod zip;

use std::{
    fmt,
    fs::File,
    io::{self, Cursor, Read, Seek},
    path::{Path, PathBuf},
};

use phdfs_common::wire::Attributes;

use self::decompress::Compression;

/// Enough to hold a tar header.
const HEAD_BYTES: u64 = 512;

/// A tar or zip archive to import. A path converts into one.
///
/// The format is told from the first bytes, never from the name. A tar may be compressed with gzip,
/// zstd, xz or bzip2, and several may follow each other.
pub struct Archive {
    name: PathBuf,
    /// Absent when `name` is a path to open.
    stream: Option<Box<dyn Read + Send>>,
}

impl<P: AsRef<Path>> From<P> for Archive {
    fn from(path: P) -> Self {
        Self { name: path.as_ref().to_owned(), stream: None }
    }
}

impl fmt::Debug for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Archive({:?})", self.name)
    }
}

pub(super) enum Kind {
    File {
        size: u64,
    },
    Dir,
    /// To a path that starts from the link's directory.
    Symlink(Vec<u8>),
    /// To a path that starts from the top of the archive.
    HardLink(Vec<u8>),
    /// Cannot be stored, for this reason. The members after it can.
    Unusable(String),
}

pub(super) struct Member {
    /// As the archive spells it.
    pub name: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
}

/// Takes a member, and reads as much of its contents as it wants. An error ends the archive.
pub(super) type Visit<'a> = &'a mut dyn FnMut(Member, &mut dyn Read) -> io::Result<()>;

impl Archive {
    /// An archive that can be read only once, such as standard input. Messages call it `name`.
    pub fn stream(name: &str, stream: impl Read + Send + 'static) -> Self {
        Self { name: name.into(), stream: Some(Box::new(stream)) }
    }

    pub(super) fn name(&self) -> &Path {
        &self.name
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
            other => Ok(other.is_file().then(|| Self::from(&self.name))),
        }
    }

    pub(super) fn read(self, visit: Visit) -> io::Result<()> {
        let is_seekable = self.second_copy()?.is_some();
        let input: Box<dyn Read + Send> = match self.stream {
            Some(stream) => stream,
            None => Box::new(File::open(&self.name)?),
        };
        let (head, mut input) = peek(input)?;
        if tar::starts(&head) {
            return tar::read(io::BufReader::with_capacity(1 << 20, input), visit);
        }
        if zip::starts(&head) && is_seekable {
            return zip::read(File::open(&self.name)?, visit);
        }
        if zip::starts(&head) {
            // A zip's index is at its end.
            let mut spool = tempfile::tempfile()?;
            io::copy(&mut input, &mut spool)?;
            spool.rewind()?;
            return zip::read(spool, visit);
        }
        let compression = Compression::of(&head).ok_or_else(|| unknown(&head))?;
        let (head, input) = peek(compression.decompress(input)?).map_err(explain)?;
        if !tar::starts(&head) {
            return Err(io::Error::other(
                "it is compressed, but what it holds is not a tar archive",
            ));
        }
        tar::read(input, visit)
    }
}

/// The first bytes, and a reader that still gives them.
fn peek<R: Read>(mut input: R) -> io::Result<(Vec<u8>, impl Read + use<R>)> {
    let mut head = Vec::new();
    (&mut input).take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(input)))
}

fn unknown(head: &[u8]) -> io::Error {
    io::Error::other(match head {
        [] => "it is empty",
        _ => "it is not a zip or a tar (plain, gzip, zstd, xz or bzip2)",
    })
}

/// Says what to do about an archive that could not be read to its end.
fn explain(cause: io::Error) -> io::Error {
    match cause.kind() {
        _ if cause.raw_os_error().is_some() => cause,
        io::ErrorKind::UnexpectedEof => {
            io::Error::other("the archive is truncated; run this again on a whole copy")
        }
        // A compressor's checksum comes after the bytes that it covers.
        _ => io::Error::other(format!(
            "the archive is damaged ({}), and so may be files already taken from it; run \
             this again on a sound copy, with --overwrite",
            cause.to_string().escape_debug()
        )),
    }
}
