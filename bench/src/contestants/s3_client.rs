//! The one client of all S3 servers: 64 connections, each on a thread, with every request signed.
//!
//! It does less than an SDK, to leave the cores to the server. Bodies are not hashed for the
//! signature, and every byte that is read is checked.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ring::{digest, hmac};
use serde::{Deserialize, Serialize};

use super::s3::BUCKET;
use crate::{
    job::{self, Measured},
    machine::Clock,
    process,
    workload::Workload,
};

const CONNECTIONS: usize = 64;
/// The large object has one part for each connection.
const PART_BYTES: usize = (1 << 30) / CONNECTIONS;
pub const KEYS_PER_PREFIX: usize = 1000;
const BUFFER_BYTES: usize = 128 << 10;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_').remove(b'~');

#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub access_key: String,
    pub secret_key: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    Put(Workload),
    /// In the order of a listing, or shuffled by a seed.
    Get(Workload, Option<u64>),
    /// Stores so many empty objects.
    Fill(usize),
    /// Lists as many, a page after another.
    List(usize),
    PutLarge,
    GetLarge,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    endpoint: Endpoint,
    /// What the task's keys start with.
    prefix: String,
    task: Task,
}

impl Endpoint {
    pub fn measure(&self, prefix: &str, task: Task) -> Result<Measured> {
        job::Job::S3(Job { endpoint: self.clone(), prefix: prefix.into(), task }).measure()
    }

    /// Makes the bucket, and stores a first object in it, which sets some servers up.
    pub fn prepare(&self) -> Result<()> {
        if Connection::open(self)?.text("GET", "", "location=", b"").is_err() {
            Connection::open(self)?.text("PUT", "", "", b"")?;
        }
        Connection::open(self)?.text("PUT", "/ready", "", b"yes").map(drop)
    }

    /// Has the connections do `work` for each number below `count`, taking them in order.
    fn each<T: Send>(
        &self,
        count: usize,
        work: impl Fn(&mut Connection, usize) -> Result<T> + Sync,
    ) -> Result<Vec<(usize, T)>> {
        let next = AtomicUsize::new(0);
        let done = process::on_threads(0..CONNECTIONS, |_| {
            let mut connection = Connection::open(self)?;
            let numbers =
                std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&n| n < count);
            numbers
                .map(|number| Ok((number, work(&mut connection, number)?)))
                .collect::<Result<Vec<_>>>()
        })?;
        Ok(done.into_iter().flatten().collect())
    }
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

/// The text of the first element `name`.
fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}

struct Connection<'a> {
    endpoint: &'a Endpoint,
    socket: BufReader<TcpStream>,
    /// The day, and the key that signs on it.
    signer: Option<(String, hmac::Key)>,
    /// That of the last response.
    etag: String,
}

impl<'a> Connection<'a> {
    fn open(endpoint: &'a Endpoint) -> Result<Self> {
        let socket = TcpStream::connect(endpoint.address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(Duration::from_secs(300)))?;
        let socket = BufReader::with_capacity(BUFFER_BYTES, socket);
        Ok(Self { endpoint, socket, signer: None, etag: String::new() })
    }

    /// The head of a request, but for its empty last line. `query` is sorted and escaped.
    fn sign(&mut self, method: &str, key: &str, query: &str) -> String {
        let Endpoint { address, access_key, secret_key } = self.endpoint;
        let time = humantime::format_rfc3339_seconds(SystemTime::now())
            .to_string()
            .replace(['-', ':'], "");
        let scope = format!("{}/us-east-1/s3/aws4_request", &time[..8]);
        self.signer.take_if(|(known, _)| *known != scope);
        let (_, signer) = self.signer.get_or_insert_with(|| {
            let key = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
            let next =
                |last: hmac::Key, part: &str| key(hmac::sign(&last, part.as_bytes()).as_ref());
            (
                scope.clone(),
                scope.split('/').fold(key(format!("AWS4{secret_key}").as_bytes()), next),
            )
        });
        let names = "host;x-amz-content-sha256;x-amz-date";
        let headers =
            format!("host:{address}\nx-amz-content-sha256:UNSIGNED-PAYLOAD\nx-amz-date:{time}\n");
        let request =
            format!("{method}\n/{BUCKET}{key}\n{query}\n{headers}\n{names}\nUNSIGNED-PAYLOAD");
        let hash = hex(digest::digest(&digest::SHA256, request.as_bytes()).as_ref());
        let signed = format!("AWS4-HMAC-SHA256\n{time}\n{scope}\n{hash}");
        let signature = hex(hmac::sign(signer, signed.as_bytes()).as_ref());
        format!(
            "{method} /{BUCKET}{key}{}{query} HTTP/1.1\r\n{}authorization: AWS4-HMAC-SHA256 \
             Credential={access_key}/{scope}, SignedHeaders={names}, Signature={signature}\r\n",
            if query.is_empty() { "" } else { "?" },
            headers.replace('\n', "\r\n"),
        )
    }

    fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.socket.read_line(&mut line)? > 0, "a response was cut short");
        line.truncate(line.trim_end().len());
        Ok(line)
    }

    fn pass(&mut self, mut bytes: usize, sink: &mut dyn FnMut(&[u8])) -> Result<()> {
        while bytes > 0 {
            let ready = self.socket.fill_buf()?;
            let taken = ready.len().min(bytes);
            ensure!(taken > 0, "a response was cut short");
            sink(&ready[..taken]);
            self.socket.consume(taken);
            bytes -= taken;
        }
        Ok(())
    }

    /// Sends a request that must succeed, and hands its response's body to `sink` as it comes.
    fn exchange(&mut self, head: &str, body: &[u8], sink: &mut dyn FnMut(&[u8])) -> Result<()> {
        let (start, rest) = body.split_at(body.len().min(BUFFER_BYTES));
        let length = format!("content-length: {}\r\n\r\n", body.len());
        self.socket.get_mut().write_all(&[head.as_bytes(), length.as_bytes(), start].concat())?;
        self.socket.get_mut().write_all(rest)?;
        let (status, mut length) = (self.line()?, None);
        ensure!(
            status.starts_with("HTTP/1.1 2"),
            "{status}, for {}",
            head.lines().next().unwrap_or_default()
        );
        while let Some((name, value)) = self.line()?.split_once(": ") {
            if name.eq_ignore_ascii_case("content-length") {
                length = Some(value.parse()?);
            } else if name.eq_ignore_ascii_case("etag") {
                value.clone_into(&mut self.etag);
            }
        }
        if let Some(length) = length {
            return self.pass(length, sink);
        }
        loop {
            let chunk = usize::from_str_radix(&self.line()?, 16)?;
            self.pass(chunk, sink)?;
            self.line()?;
            if chunk == 0 {
                return Ok(());
            }
        }
    }

    fn bytes(&mut self, method: &str, key: &str, query: &str, body: &[u8]) -> Result<Vec<u8>> {
        let (head, mut all) = (self.sign(method, key, query), Vec::new());
        self.exchange(&head, body, &mut |bytes| all.extend_from_slice(bytes)).map(|()| all)
    }

    fn text(&mut self, method: &str, key: &str, query: &str, body: &[u8]) -> Result<String> {
        Ok(String::from_utf8(self.bytes(method, key, query, body)?)?)
    }
}

/// Random bytes. Part `n` of the large object is those from `n` on, so that no two are alike.
fn large_source() -> Vec<u8> {
    let mut bytes = vec![0; PART_BYTES + CONNECTIONS];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn put_large(endpoint: &Endpoint, key: &str) -> Result<Measured> {
    let (source, mut first) = (large_source(), Connection::open(endpoint)?);
    let clock = Clock::start()?;
    let started = first.text("POST", key, "uploads=", b"")?;
    let id = utf8_percent_encode(element(&started, "UploadId").context("no upload id")?, ESCAPED)
        .to_string();
    let mut parts = endpoint.each(CONNECTIONS, |connection, part| {
        let query = format!("partNumber={}&uploadId={id}", part + 1);
        connection.bytes("PUT", key, &query, &source[part..][..PART_BYTES])?;
        Ok(format!(
            "<Part><PartNumber>{}</PartNumber><ETag>{}</ETag></Part>",
            part + 1,
            connection.etag
        ))
    })?;
    parts.sort_unstable();
    let parts: String = parts.into_iter().map(|(_, part)| part).collect();
    let list = format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>");
    let done = first.text("POST", key, &format!("uploadId={id}"), list.as_bytes())?;
    ensure!(element(&done, "ETag").is_some(), "the upload was not completed: {done}");
    clock.stop(1, (CONNECTIONS * PART_BYTES) as u64)
}

fn get_large(endpoint: &Endpoint, key: &str) -> Result<Measured> {
    let source = large_source();
    let clock = Clock::start()?;
    endpoint.each(CONNECTIONS, |connection, part| {
        let range =
            format!("range: bytes={}-{}\r\n", part * PART_BYTES, (part + 1) * PART_BYTES - 1);
        let (head, mut expected) =
            (connection.sign("GET", key, "") + &range, Some(&source[part..][..PART_BYTES]));
        connection.exchange(&head, b"", &mut |bytes| {
            expected = expected.and_then(|rest| rest.strip_prefix(bytes))
        })?;
        ensure!(expected == Some(&[]), "part {part} arrived with the wrong bytes");
        Ok(())
    })?;
    clock.stop(1, (CONNECTIONS * PART_BYTES) as u64)
}

pub fn filler_prefix(number: usize) -> String {
    format!("class{number:04}")
}

fn filler_key(number: usize) -> String {
    format!("{}/{:07}.jpg", filler_prefix(number / KEYS_PER_PREFIX), number % KEYS_PER_PREFIX)
}

fn list(endpoint: &Endpoint, prefix: &str, count: usize) -> Result<Measured> {
    let (mut connection, mut token, mut listed) = (Connection::open(endpoint)?, String::new(), 0);
    let clock = Clock::start()?;
    loop {
        let page =
            connection.text("GET", "", &format!("{token}list-type=2&prefix={prefix}%2F"), b"")?;
        for rest in page.split("<Key>").skip(1) {
            let is_next = rest[prefix.len() + 1..].starts_with(&filler_key(listed));
            ensure!(is_next, "key {listed} of the listing is wrong");
            listed += 1;
        }
        let Some(next) = element(&page, "NextContinuationToken").filter(|next| !next.is_empty())
        else {
            break;
        };
        token = format!("continuation-token={}&", utf8_percent_encode(next, ESCAPED));
    }
    ensure!(listed == count, "{listed} keys were listed, not {count}");
    clock.stop(count, 0)
}

impl Job {
    pub fn perform(self) -> Result<Measured> {
        let Self { endpoint, prefix, task } = self;
        let key = |path: &str| format!("/{prefix}/{path}");
        match task {
            Task::Put(workload) => {
                let read = |file| fs::read(workload.tree().join(workload.path(file)));
                let contents = (0..workload.files()).map(read).collect::<Result<Vec<_>, _>>()?;
                let clock = Clock::start()?;
                endpoint.each(contents.len(), |connection, file| {
                    connection.bytes("PUT", &key(&workload.path(file)), "", &contents[file])
                })?;
                clock.stop(contents.len(), workload.bytes())
            }
            Task::Get(workload, seed) => {
                let (checker, mut order) =
                    (workload.checker()?, Vec::from_iter(0..workload.files()));
                seed.inspect(|&seed| fastrand::Rng::with_seed(seed).shuffle(&mut order));
                let clock = Clock::start()?;
                endpoint.each(order.len(), |connection, turn| {
                    let bytes =
                        connection.bytes("GET", &key(&workload.path(order[turn])), "", b"")?;
                    checker.check(order[turn], &bytes)
                })?;
                let measured = clock.stop(order.len(), workload.bytes())?;
                checker.expect_each(1).map(|()| measured)
            }
            Task::Fill(count) => {
                let clock = Clock::start()?;
                endpoint.each(count, |connection, number| {
                    connection.bytes("PUT", &key(&filler_key(number)), "", b"")
                })?;
                clock.stop(count, 0)
            }
            Task::List(count) => list(&endpoint, &prefix, count),
            Task::PutLarge => put_large(&endpoint, &key("large")),
            Task::GetLarge => get_large(&endpoint, &key("large")),
        }
    }
}
