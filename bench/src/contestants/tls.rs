//! *Bare TLS*: the least that a shuffled epoch can cost with stock parts.
//!
//! On each of two connections a client thread asks for about 1 MiB of random files at a time, with
//! two requests in flight. A server thread reads them from one cached file and sends them through
//! rustls, and the client takes each file's CRC32C. It shares no code or setting with phdfs.
//!
//! It runs with the system's congestion control, or with Cubic, which phdfs takes in place of BBR.

use std::{
    fs::{self, File},
    hint::black_box,
    io::{self, BufReader, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use anyhow::Result;
use phdfs_common::checksum::crc32c;
use rustix::process::Signal;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    crypto::{CryptoProvider, ring},
    pki_types::PrivatePkcs8KeyDer,
    version::TLS13,
};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{
    job::{self, Measured},
    machine::Clock,
    process::{self, Server},
    workload::Workload,
};

const CONNECTIONS: usize = 2;
const REQUESTS_IN_FLIGHT: usize = 2;
const REQUEST_BYTES: usize = 1 << 20;
const DATA_BYTES: usize = 1 << 30;
const SOCKET_BUFFER_BYTES: usize = 256 << 10;

pub struct BareTls {
    _server: Server,
    contact: Contact,
    data: PathBuf,
    _dir: TempDir,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    address: SocketAddr,
    certificate: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Writes its [`Contact`] to `contact`.
    Serve {
        contact: PathBuf,
        data: PathBuf,
        host: Ipv4Addr,
        is_cubic: bool,
    },
    Fetch {
        contact: Contact,
        file_bytes: usize,
        seed: u64,
    },
}

impl BareTls {
    pub fn start(work_dir: &Path, host: Ipv4Addr, is_cubic: bool) -> Result<Self> {
        let (dir, data) = (TempDir::new_in(work_dir)?, work_dir.join("bare-tls.data"));
        if !data.exists() {
            let mut bytes = vec![0; DATA_BYTES];
            fastrand::fill(&mut bytes);
            phdfs_common::durable::write(&data, &bytes)?;
        }
        let contact = dir.path().join("contact.json");
        let mut command = job::Job::Tls(Job::Serve {
            contact: contact.clone(),
            data: data.clone(),
            host,
            is_cubic,
        })
        .command()?;
        let mut server = Server::start(&mut command, dir.path(), Signal::KILL)?;
        let contact = server.wait_for(|| Ok(serde_json::from_slice(&fs::read(&contact)?)?))?;
        Ok(Self { _server: server, contact, data, _dir: dir })
    }

    /// Reads 1 GiB in files of the workload's mean size, always from the page cache.
    pub fn read(&self, workload: &Workload, seed: u64) -> Result<Measured> {
        io::copy(
            &mut BufReader::with_capacity(REQUEST_BYTES, File::open(&self.data)?),
            &mut io::sink(),
        )?;
        let file_bytes = workload.bytes() as usize / workload.files();
        job::Job::Tls(Job::Fetch { contact: self.contact.clone(), file_bytes, seed }).measure()
    }
}

impl Job {
    pub fn perform(self) -> Result<Measured> {
        match self {
            Self::Serve { contact, data, host, is_cubic } => serve(&contact, &data, host, is_cubic),
            Self::Fetch { contact, file_bytes, seed } => fetch(contact, file_bytes, seed),
        }
    }
}

fn provider() -> Arc<CryptoProvider> {
    let cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    #[expect(deprecated, reason = "it lacks post-quantum key exchange, but is the faster")]
    Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() })
}

/// rustls would read the socket 4 KiB at a time.
struct Buffered(BufReader<TcpStream>);

impl Buffered {
    fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self(BufReader::with_capacity(SOCKET_BUFFER_BYTES, socket)))
    }
}

impl Read for Buffered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn write_vectored(&mut self, parts: &[io::IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn serve(contact: &Path, data: &Path, host: Ipv4Addr, is_cubic: bool) -> Result<Measured> {
    let own = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
    let config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![own.cert.der().clone()], key.into())?;
    let (config, listener) = (Arc::new(config), TcpListener::bind((host, 0))?);
    if is_cubic {
        rustix::net::sockopt::set_tcp_congestion(&listener, "cubic")?;
    }
    let found = Contact { address: listener.local_addr()?, certificate: own.cert.der().to_vec() };
    fs::write(contact, serde_json::to_vec(&found)?)?;
    loop {
        let socket = Buffered::new(listener.accept()?.0)?;
        let mut session = ServerConnection::new(config.clone())?;
        session.set_buffer_limit(Some(SOCKET_BUFFER_BYTES));
        let data = File::open(data)?;
        thread::spawn(move || answer(StreamOwned::new(session, socket), &data));
    }
}

/// A request is the size of its files, their count, and their numbers, each as a `u32`.
fn answer(mut stream: impl Read + Write, data: &File) -> io::Result<()> {
    let (mut head, mut numbers, mut reply) = ([0; 8], Vec::new(), Vec::new());
    loop {
        stream.read_exact(&mut head)?;
        let [file_bytes, count] =
            [0, 1].map(|at| u32::from_le_bytes(head.as_chunks().0[at]) as usize);
        numbers.resize(4 * count, 0);
        reply.resize(file_bytes * count, 0);
        stream.read_exact(&mut numbers)?;
        for (number, file) in numbers.as_chunks().0.iter().zip(reply.chunks_mut(file_bytes)) {
            data.read_exact_at(file, u64::from(u32::from_le_bytes(*number)) * file_bytes as u64)?;
        }
        stream.write_all(&reply)?;
        stream.flush()?;
    }
}

fn fetch(contact: Contact, file_bytes: usize, seed: u64) -> Result<Measured> {
    let mut roots = RootCertStore::empty();
    roots.add(contact.certificate.into())?;
    let config =
        ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
    let config = Arc::new(config.with_root_certificates(roots).with_no_client_auth());
    let mut files: Vec<_> = (0..(DATA_BYTES / file_bytes) as u32).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut files);

    let clock = Clock::start()?;
    process::on_threads(files.chunks(files.len().div_ceil(CONNECTIONS)), |share| {
        let session = ClientConnection::new(config.clone(), "localhost".try_into()?)?;
        let mut stream =
            StreamOwned::new(session, Buffered::new(TcpStream::connect(contact.address)?)?);
        let requests: Vec<_> = share.chunks((REQUEST_BYTES / file_bytes).max(1)).collect();
        let (mut reply, mut asked) = (vec![0; requests[0].len() * file_bytes], 0);
        for (answered, request) in requests.iter().enumerate() {
            for next in &requests[asked..requests.len().min(answered + REQUESTS_IN_FLIGHT)] {
                let words =
                    [file_bytes as u32, next.len() as u32].into_iter().chain(next.iter().copied());
                stream.write_all(&words.flat_map(u32::to_le_bytes).collect::<Vec<_>>())?;
                asked += 1;
            }
            for file in reply.chunks_mut(file_bytes).take(request.len()) {
                stream.read_exact(file)?;
                black_box(crc32c(file));
            }
        }
        Ok(())
    })?;
    clock.stop(files.len(), (files.len() * file_bytes) as u64)
}
