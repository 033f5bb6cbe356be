//! Decompressing on a thread of its own, so that the slowest step of an import never waits.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::mpsc::{self, Receiver, Sender, SyncSender},
    thread,
};

const CHUNK_BYTES: usize = 256 << 10;
/// Enough to go on through a pause of the packing, such as a block's fsync.
const CHUNKS_AHEAD: usize = 128;
/// The largest window that `zstd --long` writes: 2 GiB.
const ZSTD_WINDOW_LOG: u32 = 31;

#[derive(Clone, Copy)]
pub(super) enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Compression {
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The second is a skippable frame, which `pzstd` starts with.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [b'B', b'Z', b'h', ..] => Some(Self::Bzip2),
            _ => None,
        }
    }

    /// Everything up to an error is delivered before the error is.
    pub fn decompress(self, input: impl Read + Send + 'static) -> io::Result<impl Read> {
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
        let (spent, spare) = mpsc::channel();
        thread::Builder::new().name("phdfs-decompress".into()).spawn(move || {
            let end = self.run(BufReader::with_capacity(CHUNK_BYTES, input), &sender, &spare);
            let _ = sender.send(end.map(|()| None));
        })?;
        Ok(Decompressed { chunks, spent, chunk: Vec::new(), position: 0, is_finished: false })
    }

    /// Reads one stream, and nothing that follows it.
    fn decoder<'a>(self, input: &'a mut impl BufRead) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::GzDecoder::new(input)),
            Self::Xz => Box::new(liblzma::bufread::XzDecoder::new(input)),
            Self::Bzip2 => Box::new(bzip2::bufread::BzDecoder::new(input)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?.single_frame();
                decoder.window_log_max(ZSTD_WINDOW_LOG)?;
                Box::new(decoder)
            }
        })
    }

    fn run(
        self,
        mut input: impl BufRead,
        sender: &SyncSender<io::Result<Option<Vec<u8>>>>,
        spare: &Receiver<Vec<u8>>,
    ) -> io::Result<()> {
        while skip_padding(&mut input)? {
            let mut decoder = self.decoder(&mut input)?;
            loop {
                let mut chunk = spare.try_recv().unwrap_or_default();
                chunk.resize(CHUNK_BYTES, 0);
                let (len, outcome) = fill(&mut decoder, &mut chunk);
                chunk.truncate(len);
                sender.send(Ok(Some(chunk))).map_err(|_| io::ErrorKind::BrokenPipe)?;
                outcome?;
                if len < CHUNK_BYTES {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Reads until `chunk` is full, the input ends or it fails, and says how far that came.
fn fill(input: &mut impl Read, chunk: &mut [u8]) -> (usize, io::Result<()>) {
    let mut len = 0;
    while len < chunk.len() {
        match input.read(&mut chunk[len..]) {
            Ok(0) => break,
            Ok(read) => len += read,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return (len, Err(cause)),
        }
    }
    (len, Ok(()))
}

/// Skips the zeros that bsdtar and xz may put after a stream, and says whether another follows.
fn skip_padding(input: &mut impl BufRead) -> io::Result<bool> {
    loop {
        let bytes = input.fill_buf()?;
        match bytes.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!bytes.is_empty()),
            zeros => input.consume(zeros),
        }
    }
}

struct Decompressed {
    /// `None` is the end, so that a thread that died is not taken for one that finished.
    chunks: Receiver<io::Result<Option<Vec<u8>>>>,
    /// Takes chunks back, which spares the allocator a page fault for every page.
    spent: Sender<Vec<u8>>,
    chunk: Vec<u8>,
    position: usize,
    is_finished: bool,
}

impl Read for Decompressed {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.position == self.chunk.len() && !self.is_finished {
            let next = self.chunks.recv().map_err(|_| io::ErrorKind::UnexpectedEof)??;
            (self.position, self.is_finished) = (0, next.is_none());
            let _ = self.spent.send(std::mem::replace(&mut self.chunk, next.unwrap_or_default()));
        }
        let len = (&self.chunk[self.position..]).read(into)?;
        self.position += len;
        Ok(len)
    }
}
