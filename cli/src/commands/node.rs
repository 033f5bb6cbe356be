//! `namenode` and `datanode`.

use std::{io, path::Path, thread};

use anyhow::{Context as _, Result, bail};
use clap::Args;
use phdfs_cli::{Context, Interrupts, output::Excerpt};
use phdfs_worker::Worker;
use rustix::process::{Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

/// What both kinds of node do before they start.
#[derive(Args)]
struct Process {
    /// For `dev`, whose end closes the pipe however it comes about
    #[arg(long, hide = true)]
    die_with_stdin: bool,
}

impl Process {
    /// Gives the path of the node's config. `PHDFS_CONFIG` is the client's, and does not count.
    fn prepare<'a>(&self, cx: &'a Context) -> Result<&'a Path> {
        if self.die_with_stdin {
            thread::spawn(|| {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                // Nodes are made to survive this, and it frees their ports and disks at once.
                kill_process(getpid(), Signal::KILL)
            });
        }
        // Admins send it after renewing a certificate or rotating a log, which need no signal. The
        // handler stays when its stream is dropped.
        drop(signal(SignalKind::hangup())?);
        let limit = getrlimit(Resource::Nofile);
        if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })
        {
            tracing::warn!("cannot raise the limit on open files: {cause}");
        }
        cx.config.as_deref().context("name the node's config.toml with --config")
    }
}

/// Run the namenode that --config describes, until Ctrl-C or SIGTERM
///
/// It then hands over the lead and finishes the requests in flight. A second signal ends it at
/// once.
#[derive(Args)]
pub struct Namenode {
    #[command(flatten)]
    process: Process,
}

impl Namenode {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let config =
            phdfs_namenode::Config::load(self.process.prepare(cx)?).map_err(Excerpt::new)?;
        let mut interrupts = Interrupts::catch()?;
        let node = phdfs_namenode::Namenode::start(config).await?;
        let failure = interrupts.unless(node.failed()).await;
        let stopped = async {
            if failure.is_none() {
                node.drain().await;
            }
            node.stop().await;
        };
        interrupts.unless(stopped).await;
        if let Some(cause) = failure {
            bail!("the namenode cannot go on: {cause}");
        }
        tracing::info!("stopped");
        Ok(())
    }
}

/// Run the datanode that --config describes, until Ctrl-C or SIGTERM
///
/// It then finishes the requests in flight. A second signal ends it at once.
#[derive(Args)]
pub struct Datanode {
    #[command(flatten)]
    process: Process,
}

impl Datanode {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let config =
            phdfs_datanode::Config::load(self.process.prepare(cx)?).map_err(Excerpt::new)?;
        let mut interrupts = Interrupts::catch()?;
        let starting = phdfs_datanode::Datanode::start(config.clone());
        if let Some(node) = interrupts.unless(starting).await {
            let node = node?;
            let worker =
                Worker::start(&config.namenodes, &config.tls, node.worker_dir(), node.slot_store())
                    .await?;
            node.serve_manifests(worker.keeper());
            interrupts.next().await;
            drop(worker);
            let stopped = async {
                node.drain().await;
                node.stop().await;
            };
            interrupts.unless(stopped).await;
        }
        tracing::info!("stopped");
        Ok(())
    }
}
