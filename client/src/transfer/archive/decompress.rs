//! Decompressing on a thread of its own, so that the slowest step of an import never waits.

use std::{
    cell::Cell,
    io::{self, BufRead, BufReader, Cursor, Read},
    sync::mpsc::{self, Receiver, Sender, SyncSender},
    thread,
};

use liblzma::{bufread::XzDecoder, stream::Stream};

use super::expansion::{Expansion, past_limit};

const CHUNK_BYTES: usize = 256 << 10;
/// Enough to go on through a pause of the packing, such as a block's fsync.
const CHUNKS_AHEAD: usize = 128;
/// Enough to tell any of the formats.
const MAGIC_BYTES: usize = 6;

/// The largest window that a decoder may keep in memory, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Window(pub u64);

impl Default for Window {
    /// `xz -9` uses 64 MiB, and `zstd --long` 128 MiB.
    fn default() -> Self {
        Self(512 << 20)
    }
}

impl Window {
    /// liblzma's limit is on its window and its state together.
    pub fn lzma_memory(self) -> u64 {
        self.0.saturating_add(1 << 20)
    }

    /// Reads all the frames in `input`.
    pub fn zstd_decoder<R: BufRead>(self, input: R) -> io::Result<zstd::Decoder<'static, R>> {
        let mut decoder = zstd::Decoder::with_buffer(input)?;
        // The range that zstd accepts.
        decoder.window_log_max(self.0.max(1).ilog2().clamp(10, 31))?;
        Ok(decoder)
    }

    /// Puts a decoder's refusal of a window in the user's words, and leaves other errors alone.
    pub fn explain(cause: io::Error) -> io::Error {
        let of_lzma = cause.get_ref().and_then(|inner| inner.downcast_ref());
        // The zstd crate passes on only the text of its errors.
        if of_lzma != Some(&liblzma::stream::Error::MemLimit)
            && !cause.to_string().contains("Frame requires too much memory")
        {
            return cause;
        }
        past_limit(
            "it was compressed with a window larger than the limit, by default 512 MiB; if you \
             have the memory, raise it as in --max-window 2GiB",
        )
    }
}

/// Unpacked bytes, and how many of the archive's own bytes they took.
#[derive(Default)]
struct Chunk {
    bytes: Vec<u8>,
    compressed_len: u64,
}

/// Tells a function of the bytes that are consumed, which are fewer than those buffered.
pub(super) struct Counted<R, F: Fn(u64)>(pub R, pub F);

impl<R: Read, F: Fn(u64)> Read for Counted<R, F> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|&len| self.1(len as u64))
    }
}

impl<R: BufRead, F: Fn(u64)> BufRead for Counted<R, F> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.1(len as u64);
        self.0.consume(len);
    }
}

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

    /// Everything up to an error is delivered before the error is. What it was unpacked from is
    /// noted in `expansion` as it is delivered.
    pub fn decompress(
        self,
        input: impl Read + Send + 'static,
        window: Window,
        expansion: Expansion,
    ) -> io::Result<impl Read> {
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
        let (spent, spare) = mpsc::channel();
        thread::Builder::new().name("phdfs-decompress".into()).spawn(move || {
            let input = BufReader::with_capacity(CHUNK_BYTES, input);
            let end = self.run(input, window, &sender, &spare);
            let _ = sender.send(end.map(|()| None));
        })?;
        Ok(Decompressed { chunks, spent, expansion, chunk: Cursor::default(), is_finished: false })
    }

    /// Reads one stream, and nothing that follows it.
    pub fn decoder<'a>(
        self,
        input: impl BufRead + 'a,
        window: Window,
    ) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::GzDecoder::new(input)),
            Self::Xz => {
                let stream = Stream::new_stream_decoder(window.lzma_memory(), 0)?;
                Box::new(XzDecoder::new_stream(input, stream))
            }
            Self::Bzip2 => Box::new(bzip2::bufread::BzDecoder::new(input)),
            Self::Zstd => Box::new(window.zstd_decoder(input)?.single_frame()),
        })
    }

    fn run(
        self,
        input: impl BufRead,
        window: Window,
        sender: &SyncSender<io::Result<Option<Chunk>>>,
        spare: &Receiver<Vec<u8>>,
    ) -> io::Result<()> {
        let consumed = Cell::new(0);
        let mut input = Counted(input, |len| consumed.update(|sum| sum + len));
        while skip_padding(&mut input)? {
            // This is no damage to the streams before, whose checksums were right.
            if input.fill_buf()?.get(..MAGIC_BYTES).is_some_and(|head| Self::of(head).is_none()) {
                let why = "other bytes follow its compressed data; they were not read";
                return Err(io::Error::new(io::ErrorKind::Unsupported, why));
            }
            let mut decoder = self.decoder(&mut input, window)?;
            loop {
                let mut bytes = spare.try_recv().unwrap_or_default();
                bytes.clear();
                bytes.reserve_exact(CHUNK_BYTES);
                let read = (&mut decoder).take(CHUNK_BYTES as u64).read_to_end(&mut bytes);
                let chunk = Chunk { bytes, compressed_len: consumed.take() };
                sender.send(Ok(Some(chunk))).map_err(|_| io::ErrorKind::BrokenPipe)?;
                if read? < CHUNK_BYTES {
                    break;
                }
            }
        }
        Ok(())
    }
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
    chunks: Receiver<io::Result<Option<Chunk>>>,
    /// Takes chunks back, which spares the allocator a page fault for every page.
    spent: Sender<Vec<u8>>,
    expansion: Expansion,
    chunk: Cursor<Vec<u8>>,
    is_finished: bool,
}

impl Read for Decompressed {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.chunk.fill_buf()?.is_empty() && !self.is_finished {
            let next = self.chunks.recv().map_err(|_| io::ErrorKind::UnexpectedEof)??;
            self.is_finished = next.is_none();
            let Chunk { bytes, compressed_len } = next.unwrap_or_default();
            self.expansion.add_read(compressed_len);
            let spent = std::mem::replace(&mut self.chunk, Cursor::new(bytes));
            let _ = self.spent.send(spent.into_inner());
        }
        self.chunk.read(into)
    }
}
