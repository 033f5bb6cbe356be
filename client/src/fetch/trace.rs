//! Traces: the paths that clients read, in order, for `repile` to learn from.
//!
//! A trace is text, with one whole path a line. In a path, `\\`, `\n` and `\r` stand for a
//! backslash, a line feed and a carriage return.
//!
//! ```text
//!
//! phdfs-trace 1 5f0e3c9a41b7d268
//! /pets/cat/1.jpg
//! /pets/dog/7.jpg
//! ```
//!
//! A heading gives the format's version and names the client that read the paths below it. Each
//! client appends its heading and some paths in a single write, so processes can share a file. The
//! empty line first ends whatever line a killed process left unfinished.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use phdfs_common::{durable, ids::random_u64, limits::MAX_PATH_BYTES, path::Tree};

use crate::{Error, Result};

const HEADING: &str = "phdfs-trace ";
const VERSION: &str = "1";
/// How long reads gather before they are written, and so the most that a kill loses.
const LINGER: Duration = Duration::from_millis(50);
/// Reads are left out of the trace, and never held up, when its disk falls this far behind.
const MAX_UNWRITTEN_BYTES: usize = 64 << 20;
/// More than the longest path needs, with its dataset and with every character escaped.
const MAX_LINE_BYTES: u64 = 4 * MAX_PATH_BYTES as u64;

/// Records a client's reads. A thread of its own does the writing.
pub(crate) struct Recorder {
    log: Arc<Log>,
    /// Tells the thread that a batch has begun. Dropping it ends the thread.
    wake: mpsc::SyncSender<()>,
}

struct Log {
    path: PathBuf,
    heading: String,
    /// Held while a batch is taken and written, so that batches stay in order.
    file: Mutex<File>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    /// Empty, or a heading and paths.
    batch: String,
    /// Why the trace lacks some reads.
    failure: Option<Error>,
}

impl Log {
    fn fail(&self, queue: &mut Queue, cause: io::Error) {
        queue.failure.get_or_insert_with(|| {
            let error = Error::local(&self.path, cause);
            tracing::warn!("the trace will lack some reads: {error}");
            error
        });
    }

    fn write(&self) {
        let mut file = self.file.lock();
        let batch = std::mem::take(&mut self.queue.lock().batch);
        if let Err(cause) = file.write_all(batch.as_bytes()) {
            self.fail(&mut self.queue.lock(), cause);
        }
    }
}

impl Recorder {
    /// Opens `path` to add to it. This blocks.
    pub fn open(path: PathBuf) -> Result<Arc<Self>> {
        let failed = |cause: io::Error| {
            let hint = format!("cannot record a trace there ({cause})");
            Error::local(&path, io::Error::new(cause.kind(), hint))
        };
        let file = durable::private_file().create(true).append(true).open(&path).map_err(failed)?;
        let log = Arc::new(Log {
            path: path.clone(),
            heading: format!("\n{HEADING}{VERSION} {:016x}\n", random_u64()),
            file: Mutex::new(file),
            queue: Mutex::default(),
        });
        let ((wake, batches), own) = (mpsc::sync_channel(1), log.clone());
        let keep_writing = move || {
            for () in batches {
                thread::sleep(LINGER);
                own.write();
            }
        };
        thread::Builder::new().name("phdfs-trace".into()).spawn(keep_writing).map_err(failed)?;
        Ok(Arc::new(Self { log, wake }))
    }

    /// Notes a read of the file at `inner` in `tree`.
    pub fn record(&self, tree: &Tree, inner: &str) {
        let mut queue = self.log.queue.lock();
        if queue.batch.len() >= MAX_UNWRITTEN_BYTES {
            return self.log.fail(&mut queue, io::Error::other("its disk cannot keep up"));
        }
        if queue.batch.is_empty() {
            queue.batch.push_str(&self.log.heading);
            // If the channel is full, the thread will write this batch anyway.
            let _ = self.wake.try_send(());
        }
        for part in ["/", tree.dataset.as_str(), "/", inner] {
            escape(part, &mut queue.batch);
        }
        queue.batch.push('\n');
    }

    /// Writes the reads so far, and fails if any could not be recorded. It blocks.
    pub fn flush(&self) -> Result<()> {
        self.log.write();
        self.log.queue.lock().failure.clone().map_or(Ok(()), Err)
    }
}

/// The last few reads are written here and now, since the process may be about to end.
impl Drop for Recorder {
    fn drop(&mut self) {
        self.log.write();
    }
}

fn escape(text: &str, line: &mut String) {
    if text.contains(['\\', '\n', '\r']) {
        line.push_str(&text.replace('\\', r"\\").replace('\n', r"\n").replace('\r', r"\r"));
    } else {
        line.push_str(text);
    }
}

fn unescape(line: &str) -> String {
    let parts = line.split(r"\\").map(|part| part.replace(r"\n", "\n").replace(r"\r", "\r"));
    parts.collect::<Vec<_>>().join("\\")
}

/// The reads in some traces, by file number. It takes four bytes for each.
#[derive(Debug, Default)]
pub(crate) struct Reads {
    /// One client's after another's.
    pub files: Vec<u32>,
    /// Where each client's reads end.
    pub ends: Vec<usize>,
    /// The lines that named no file that was asked about.
    pub unknown: u64,
}

impl Reads {
    /// Reads `traces`, with `number` giving the number of the file at a path. This blocks.
    pub fn load(traces: &[PathBuf], number: impl Fn(&str) -> Option<u32>) -> Result<Self> {
        let mut reads = Self::default();
        for path in traces {
            reads.add(path, &number).map_err(|cause| Error::local(path, cause))?;
        }
        if u32::try_from(reads.files.len()).is_err() {
            return Err(Error::invalid("traces", "they hold more than 2^32 reads; give fewer"));
        }
        Ok(reads)
    }

    fn add(&mut self, path: &Path, number: &impl Fn(&str) -> Option<u32>) -> io::Result<()> {
        let mut input = BufReader::with_capacity(1 << 20, File::open(path)?);
        // The first is for a plain list of paths, with no heading.
        let mut clients = vec![Vec::new()];
        let (mut by_name, mut client) = (HashMap::new(), 0);
        let (mut bytes, mut line_number) = (Vec::new(), 0u64);
        while input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)? > 0 {
            line_number += 1;
            if bytes.len() as u64 == MAX_LINE_BYTES && !bytes.ends_with(b"\n") {
                let why = format!(
                    "line {line_number} is longer than {MAX_LINE_BYTES} bytes; a trace is text \
                     with one path on each line"
                );
                return Err(io::Error::new(io::ErrorKind::InvalidData, why));
            }
            let line = String::from_utf8_lossy(&bytes);
            let line = line.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
            if let Some((version, name)) =
                line.strip_prefix(HEADING).and_then(|h| h.split_once(' '))
            {
                if version != VERSION {
                    let why = format!("trace format {version:?} is unknown to this build of phdfs");
                    return Err(io::Error::new(io::ErrorKind::InvalidData, why));
                }
                client = *by_name.entry(name.to_owned()).or_insert_with(|| {
                    clients.push(Vec::new());
                    clients.len() - 1
                });
            } else if !line.trim().is_empty() {
                let file = if line.contains('\\') { number(&unescape(line)) } else { number(line) };
                // A list made by hand has stray spaces, and no escapes.
                match file.or_else(|| number(line.trim())) {
                    // Reading a file in parts is one read.
                    Some(file) if clients[client].last() == Some(&file) => {}
                    Some(file) => clients[client].push(file),
                    None => self.unknown += 1,
                }
            }
            bytes.clear();
        }
        for files in clients.into_iter().filter(|files| !files.is_empty()) {
            self.files.extend(files);
            self.ends.push(self.files.len());
        }
        Ok(())
    }

    /// Each client's reads.
    pub fn clients(&self) -> impl Iterator<Item = &[u32]> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        starts.zip(&self.ends).map(|(start, &end)| &self.files[start..end])
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::path::StorePath;

    use super::*;

    const NAMES: [&str; 4] = ["plain", "two\nlines\r", r"back\n\\slash\", "phdfs-trace 9 é"];

    fn load(trace: &Path) -> Result<Reads> {
        let number = |path: &str| NAMES.iter().position(|name| path == format!("/d/{name}"));
        Reads::load(&[trace.to_owned()], |path| number(path).map(|number| number as u32))
    }

    fn record_two_clients(trace: &Path) {
        let tree = "/d@v1".parse::<StorePath>().unwrap().tree;
        let clients = [(); 2].map(|()| Recorder::open(trace.to_owned()).unwrap());
        for number in 0..NAMES.len() {
            clients[0].record(&tree, NAMES[number]);
            clients[1].record(&tree, NAMES[NAMES.len() - 1 - number]);
            clients.iter().for_each(|client| client.log.write());
        }
    }

    #[test]
    fn clients_that_share_a_file_are_told_apart_and_any_name_survives() {
        let trace = tempfile::NamedTempFile::new().unwrap();
        record_two_clients(trace.path());
        let reads = load(trace.path()).unwrap();
        assert!(reads.clients().eq([[0, 1, 2, 3], [3, 2, 1, 0]]), "{reads:?}");
        assert_eq!(reads.unknown, 0);
    }

    #[test]
    fn a_trace_cut_at_any_byte_is_usable_and_can_be_added_to() {
        let trace = tempfile::NamedTempFile::new().unwrap();
        record_two_clients(trace.path());
        let whole = std::fs::read(trace.path()).unwrap();
        for cut in 0..whole.len() {
            std::fs::write(trace.path(), &whole[..cut]).unwrap();
            let before = load(trace.path()).unwrap();
            assert!(before.unknown <= 1 && before.files.len() + 1 >= cut * 8 / whole.len());
            record_two_clients(trace.path());
            assert_eq!(load(trace.path()).unwrap().files.len(), before.files.len() + 8);
        }
    }

    #[test]
    fn a_line_too_long_for_a_path_is_refused_even_if_it_never_ends() {
        let trace = tempfile::NamedTempFile::new().unwrap();
        let long = "x".repeat(MAX_LINE_BYTES as usize);
        std::fs::write(trace.path(), format!("/d/plain\n{long}/d/plain\n")).unwrap();
        for (path, expected) in [(trace.path(), "line 2 is"), ("/dev/zero".as_ref(), "line 1 is")] {
            assert!(load(path).unwrap_err().to_string().contains(expected));
        }
    }

    #[test]
    fn a_plain_list_is_a_trace_and_an_unknown_version_is_an_error() {
        let trace = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(trace.path(), "\u{feff}/d/plain \r\n\r\n \n\t/d/phdfs-trace 9 é").unwrap();
        let reads = load(trace.path()).unwrap();
        assert_eq!((reads.files, reads.unknown), (vec![0, 3], 0));
        std::fs::write(trace.path(), "phdfs-trace 2 a\n/d/plain\n").unwrap();
        assert!(load(trace.path()).unwrap_err().to_string().contains("format \"2\" is unknown"));
    }
}
