//! Reporting to one namenode.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use phdfs_common::{
    ids::random_u64,
    transport::{Dialer, Role},
    wire::{
        Peer,
        heartbeat::{GroupNews, Heartbeat, HeartbeatReply},
        namenode::Request,
    },
};
use tokio::{
    sync::mpsc::error::TryRecvError,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::orders::Orders;
use crate::{
    maintain::revocations::RevocationFile, monitor::DatanodeProbe, serve::read::Addresses,
    store::Store,
};

const EVENTS_PER_HEARTBEAT: usize = 1 << 18;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct Reporter {
    pub peer: Peer,
    pub rack: String,
    pub store: Arc<Store>,
    pub dialer: Arc<Dialer>,
    pub addresses: Addresses,
    pub orders: Arc<Orders>,
    pub revocations: RevocationFile,
    pub probe: Arc<DatanodeProbe>,
}

impl Reporter {
    pub async fn run(&self, namenode: &str, pass_on: &(dyn Fn(GroupNews) + Sync)) {
        let report = async {
            loop {
                self.session(namenode, pass_on).await;
            }
        };
        tokio::join!(report, self.revocations.follow(&self.dialer, namenode));
    }

    /// Reports every replica and then the changes, until the namenode or the queue loses track.
    async fn session(&self, namenode: &str, pass_on: &(dyn Fn(GroupNews) + Sync)) -> Option<()> {
        let (all, mut changes) = self.store.subscribe();
        let mut waiting = VecDeque::from(all);
        let session = random_u64();
        for sequence in 0.. {
            while waiting.len() < EVENTS_PER_HEARTBEAT {
                match changes.try_recv() {
                    Ok(event) => waiting.push_back(event),
                    Err(TryRecvError::Empty) => break,
                    Err(TryRecvError::Disconnected) => return None,
                }
            }
            let store = self.store.clone();
            let (capacity_bytes, free_bytes) = spawn_blocking(move || store.space()).await.ok()?;
            let load = self.probe.load();
            let heartbeat = Heartbeat {
                peer: self.peer.clone(),
                rack: self.rack.clone(),
                capacity_bytes,
                free_bytes,
                load,
                session,
                sequence,
                events: waiting.drain(..waiting.len().min(EVENTS_PER_HEARTBEAT)).collect(),
                is_complete: waiting.is_empty(),
            };
            let HeartbeatReply::Noted { next_in_ms, authority, orders, group, datanodes } =
                self.deliver(namenode, heartbeat.into()).await
            else {
                break;
            };
            self.addresses
                .lock()
                .extend(datanodes.into_iter().flatten().map(|peer| (peer.node, peer.address)));
            let is_current = self.orders.obey(authority, orders).await;
            pass_on(GroupNews { members: group.members.filter(|_| is_current), ..group });
            if waiting.is_empty() {
                // News goes out at once.
                let next_in = Duration::from_millis(next_in_ms);
                self.probe.note_reported(load, authority, next_in);
                tokio::select! {
                    news = timeout(next_in, changes.recv()) => waiting.extend(news.ok().flatten()),
                    () = self.probe.monitor.stopping().cancelled(), if !load.is_stopping => {}
                }
            }
        }
        None
    }

    /// Sends the same heartbeat until it is answered. A namenode recognises one it has had.
    async fn deliver(&self, namenode: &str, request: Request) -> HeartbeatReply {
        let mut last_complaint = String::new();
        loop {
            let complaint = match self.dialer.call(Role::Namenode, namenode, &request).await {
                Ok(Ok(reply)) => return reply,
                Ok(Err(refusal)) => refusal.to_string(),
                Err(error) => error.to_string(),
            };
            if complaint != last_complaint {
                tracing::warn!("cannot report to the namenode at {namenode}: {complaint}");
                last_complaint = complaint;
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}
