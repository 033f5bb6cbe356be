//! A model of a datanode: what it holds, how it reports, and which orders it obeys.

use std::collections::BTreeMap;

use phdfs_common::{
    ids::{BlockId, NodeId},
    stored::Authority,
    wire::{Peer, heartbeat::*},
};

use super::MEMBERS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Replica {
    Sound,
    /// Nobody knows yet.
    Rotten,
    Damaged,
}

/// The session with one member.
#[derive(Default)]
struct Link {
    session: u64,
    sequence: u64,
    news: Vec<(BlockId, BlockEvent)>,
    /// It is sent again until its reply arrives.
    unanswered: Option<Heartbeat>,
    reply: Option<HeartbeatReply>,
}

pub struct Datanode {
    pub id: NodeId,
    pub replicas: BTreeMap<BlockId, Replica>,
    pub free_bytes: u64,
    links: [Link; MEMBERS],
    /// The newest term and log position seen.
    newest: (u64, u64),
    jobs: Vec<Order>,
}

impl Datanode {
    pub fn new(number: usize) -> Self {
        let (replicas, links, newest, jobs) = Default::default();
        Self { id: NodeId(number as u64), replicas, free_bytes: 1 << 30, links, newest, jobs }
    }

    fn announce(&mut self, block: BlockId, event: BlockEvent) {
        self.links.iter_mut().for_each(|link| link.news.push((block, event)));
    }

    fn start_session(&mut self, member: usize) {
        let damaged = self.replicas.iter().filter(|(_, state)| **state == Replica::Damaged);
        let damaged = damaged.map(|(&block, _)| (block, BlockEvent::Damaged));
        let news = damaged.chain(self.replicas.keys().map(|&b| (b, BlockEvent::Added))).collect();
        self.links[member] =
            Link { session: self.links[member].session + 1, news, ..Link::default() };
    }

    pub fn restart(&mut self) {
        self.jobs.clear();
        (0..MEMBERS).for_each(|member| self.start_session(member));
    }

    pub fn heartbeat(&mut self, member: usize) -> Heartbeat {
        let link = &mut self.links[member];
        let next = || Heartbeat {
            peer: Peer { node: self.id, address: self.id.0.to_string() },
            rack: (self.id.0 % 2).to_string(),
            capacity_bytes: 10 << 30,
            free_bytes: self.free_bytes,
            load: Load::default(),
            session: link.session,
            sequence: link.sequence,
            events: std::mem::take(&mut link.news),
            is_complete: true,
        };
        link.unanswered.get_or_insert_with(next).clone()
    }

    /// Puts a reply on its way, or with `None` loses the one that is.
    pub fn expect_reply(&mut self, member: usize, reply: Option<HeartbeatReply>) {
        self.links[member].reply = reply;
    }

    pub fn take_reply(&mut self, member: usize) -> Option<HeartbeatReply> {
        let link = &mut self.links[member];
        let reply = link.reply.take()?;
        (link.unanswered, link.sequence) = (None, link.sequence + 1);
        if reply == HeartbeatReply::StartNewSession {
            self.start_session(member);
        }
        Some(reply)
    }

    /// Gives the blocks that it deleted. Other orders wait for their turn.
    pub fn obey(&mut self, reply: HeartbeatReply) -> Vec<BlockId> {
        let mut deleted = Vec::new();
        if let HeartbeatReply::Noted {
            authority: Authority { term, applied_index, .. },
            orders,
            ..
        } = reply
            && term >= self.newest.0
            && applied_index >= self.newest.1
        {
            self.newest = (term, applied_index);
            for order in orders {
                match order {
                    Order::Delete(block) => deleted.extend(self.remove(block).then_some(block)),
                    job => self.jobs.push(job),
                }
            }
        }
        deleted
    }

    pub fn next_job(&mut self, random: &mut fastrand::Rng) -> Option<Order> {
        random.choice(0..self.jobs.len()).map(|at| self.jobs.remove(at))
    }

    fn remove(&mut self, block: BlockId) -> bool {
        self.announce(block, BlockEvent::Removed);
        self.replicas.remove(&block).is_some()
    }

    pub fn receive(&mut self, block: BlockId) {
        if *self.replicas.entry(block).or_insert(Replica::Sound) == Replica::Sound {
            self.announce(block, BlockEvent::Added);
        }
    }

    /// Whether the replica is there and sound.
    pub fn inspect(&mut self, block: BlockId) -> bool {
        if self.replicas.get(&block) == Some(&Replica::Rotten) {
            self.replicas.insert(block, Replica::Damaged);
            self.announce(block, BlockEvent::Damaged);
        }
        self.replicas.get(&block) == Some(&Replica::Sound)
    }

    pub fn verify(&mut self, block: BlockId) {
        if self.inspect(block) {
            self.announce(block, BlockEvent::Verified);
        }
    }

    /// Rebuilds its replica, or makes one. Without a sound source, one that is damaged stays so.
    pub fn repair(&mut self, block: BlockId, has_sound_source: bool) {
        use BlockEvent::{Added, Damaged, Repaired, Salvaged};
        let is_sound = has_sound_source || self.replicas.get(&block) == Some(&Replica::Sound);
        let (state, events) = match is_sound {
            true => (Replica::Sound, &[Added, Repaired][..]),
            false => (Replica::Damaged, &[Damaged, Added, Salvaged][..]),
        };
        self.replicas.insert(block, state);
        events.iter().for_each(|&event| self.announce(block, event));
    }

    /// Loses or silently damages a replica, if it is sound.
    pub fn harm(&mut self, block: BlockId, is_lost: bool) -> bool {
        let is_sound = self.replicas.get(&block) == Some(&Replica::Sound);
        if is_sound && is_lost {
            self.remove(block);
        } else if is_sound {
            self.replicas.insert(block, Replica::Rotten);
        }
        is_sound
    }
}
