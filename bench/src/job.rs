//! Work that runs in a fresh process, so that it starts with no file data cached and no connection
//! open, and its peak memory is its own.

use std::{
    io::{BufWriter, Seek},
    process::Command,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    contestants::{http, phdfs, s3_client, tls},
    process,
};

/// The first argument of a process that finds a job on its standard input.
const FLAG: &str = "--job";

#[derive(Serialize, Deserialize)]
pub enum Job {
    Phdfs(phdfs::Job),
    Crowd(phdfs::Crowd),
    Http(http::Read),
    S3(s3_client::Job),
    Tls(tls::Job),
}

/// What one turn did. The counters are those of a phdfs client, and 0 for other contestants.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Measured {
    pub seconds: f64,
    /// Of the whole machine.
    pub cpu_seconds: f64,
    /// What the whole machine read from its disks.
    pub disk_bytes: u64,
    /// Before an epoch: connecting, and opening the dataset.
    pub open_seconds: f64,
    /// Of one read, where they were timed one by one.
    pub median_micros: f64,
    pub files: u64,
    pub bytes: u64,
    pub peak_memory_mib: f64,
    pub namenode_calls: u64,
    pub datanode_requests: u64,
    pub fetched_bytes: u64,
    pub hits: u64,
    /// Of many readers: the files that failed, the most that one waited, and the fewest that one got.
    pub failures: u64,
    pub longest_wait_seconds: f64,
    pub fewest_files: u64,
}

impl Measured {
    /// The same turn, as if it had taken `seconds` more.
    pub fn longer_by(self, seconds: f64) -> Self {
        Self { seconds: self.seconds + seconds, ..self }
    }

    pub fn files_per_second(&self) -> f64 {
        self.files as f64 / self.seconds
    }

    pub fn megabytes_per_second(&self) -> f64 {
        self.bytes as f64 / 1e6 / self.seconds
    }

    pub fn cpu_seconds_per_gigabyte(&self) -> f64 {
        self.cpu_seconds / (self.bytes as f64 / 1e9)
    }

    pub fn fetched_share(&self) -> f64 {
        self.fetched_bytes as f64 / self.bytes as f64
    }

    pub fn hit_share(&self) -> f64 {
        self.hits as f64 / self.files as f64
    }
}

impl Job {
    /// The command that performs this job.
    pub fn command(&self) -> Result<Command> {
        let mut input = BufWriter::new(tempfile::tempfile()?);
        serde_json::to_writer(&mut input, self)?;
        input.rewind()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(FLAG).stdin(input.into_inner()?);
        Ok(command)
    }

    pub fn measure(&self) -> Result<Measured> {
        Ok(serde_json::from_slice(&process::run(&mut self.command()?)?.stdout)?)
    }

    /// The job that this process was started for, if any.
    pub fn of_this_process() -> Result<Option<Self>> {
        let is_job = std::env::args_os().nth(1).is_some_and(|argument| argument == FLAG);
        Ok(is_job.then(|| serde_json::from_reader(std::io::stdin().lock())).transpose()?)
    }

    pub fn perform(self) -> Result<Measured> {
        match self {
            Self::Phdfs(job) => job.perform(),
            Self::Crowd(job) => job.perform(),
            Self::Http(job) => job.perform(),
            Self::S3(job) => job.perform(),
            Self::Tls(job) => job.perform(),
        }
    }
}
