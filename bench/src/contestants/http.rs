//! The client of the peers that serve files over HTTP.

use std::{
    io::{Read as _, Write},
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    job::{Job, Measured},
    machine::Clock,
    process,
    workload::Workload,
};

pub const CONNECTIONS: usize = 16;
const MAX_HEAD_BYTES: usize = 4096;

/// Gets each file from below `dir` on `server`, over 16 connections.
pub fn read(server: SocketAddr, dir: &str, workload: &Workload, seed: u64) -> Result<Measured> {
    let (dir, workload) = (dir.to_owned(), workload.clone());
    Job::Http(Read { server, dir, workload, seed }).measure()
}

/// Reads every file by path, in shuffled order.
#[derive(Serialize, Deserialize)]
pub struct Read {
    server: SocketAddr,
    dir: String,
    workload: Workload,
    seed: u64,
}

impl Read {
    pub fn perform(self) -> Result<Measured> {
        let Self { server, dir, workload, seed } = self;
        let mut order: Vec<_> = (0..workload.files()).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        let (checker, next) = (workload.checker()?, AtomicUsize::new(0));
        let read = |_| {
            let mut connection = Connection::open(server, workload.file_bytes)?;
            while let Some(&file) = order.get(next.fetch_add(1, Relaxed)) {
                let path = format!("{dir}/{}", workload.path(file));
                checker.check(file, connection.request("GET", &path, "")?)?;
            }
            anyhow::Ok(())
        };
        let clock = Clock::start()?;
        process::on_threads(0..CONNECTIONS, read)?;
        let measured = clock.stop(order.len(), workload.bytes())?;
        checker.expect_each(1)?;
        Ok(measured)
    }
}

/// A kept-alive connection. It does less than any HTTP library, to leave the cores to the server.
pub struct Connection {
    socket: TcpStream,
    buffer: Vec<u8>,
}

impl Connection {
    pub fn open(address: SocketAddr, max_body_bytes: usize) -> Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(Duration::from_secs(30)))?;
        Ok(Self { socket, buffer: vec![0; MAX_HEAD_BYTES + max_body_bytes] })
    }

    /// The body of a successful response.
    pub fn request(&mut self, method: &str, path: &str, body: &str) -> Result<&[u8]> {
        let head = format!("Host: localhost\r\nContent-Length: {}", body.len());
        let request = format!("{method} {path} HTTP/1.1\r\n{head}\r\n\r\n{body}");
        self.socket.write_all(request.as_bytes())?;
        let mut filled = 0;
        loop {
            let received = self.socket.read(&mut self.buffer[filled..])?;
            ensure!(received > 0, "the response to {method} {path} was cut short");
            filled += received;
            let mut headers = [httparse::EMPTY_HEADER; 32];
            let mut response = httparse::Response::new(&mut headers);
            let httparse::Status::Complete(start) = response.parse(&self.buffer[..filled])? else {
                continue;
            };
            let status = response.code.unwrap_or_default();
            ensure!((200..300).contains(&status), "{method} {path} gave status {status}");
            let length = response.headers.iter().find(|header| header.name == "Content-Length");
            let length: usize =
                str::from_utf8(length.map_or(b"0", |length| length.value))?.parse()?;
            let rest = self.buffer.get_mut(filled..start + length).context("a wrong length")?;
            self.socket.read_exact(rest)?;
            return Ok(&self.buffer[start..start + length]);
        }
    }
}
