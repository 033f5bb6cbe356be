//! Which datanode to ask for each entry of a fetch, and what has come of that so far. No I/O.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use phdfs_common::{
    format::stripe::ZIGZAG_PARITY,
    ids::{BlockId, NodeId, PileId},
    wire::{Peer, datanode::Read, slots::SlotOf, stripes::Rebuild},
};

use super::{PieceRequest, request::ReadRequest};
use crate::{
    Error, ErrorKind, Result,
    cluster::{Datanode, Datanodes, Place, distance},
    error::Detail,
};

/// One fetch's progress. Its wants are known by their positions.
pub(super) struct Fetch {
    /// Fetches are numbered as they are made, which is the order that their readers need them in.
    pub number: u64,
    wants: Vec<PieceRequest>,
    pub outcomes: Vec<Result<Bytes>>,
    /// That of each want's pile, unless it has been freed.
    pub places: Vec<Option<Arc<Place>>>,
    /// The replicas that have failed each pile in this round, and how.
    pub failed: HashMap<PileId, Vec<(NodeId, ErrorKind)>>,
    /// One of them kept its caller waiting in line first.
    pub has_waited: bool,
}

/// The few datanodes that one fetch meets, so that it takes no lock for each pile.
struct Met<'a> {
    all: &'a Datanodes,
    met: Vec<(NodeId, Arc<Datanode>)>,
}

impl Met<'_> {
    fn number(&mut self, node: NodeId) -> usize {
        self.met.binary_search_by_key(&node, |met| met.0).unwrap_or_else(|at| {
            self.met.insert(at, (node, self.all.get(node)));
            at
        })
    }

    fn get(&mut self, node: NodeId) -> &Arc<Datanode> {
        let number = self.number(node);
        &self.met[number].1
    }

    /// Every client prefers the same replica of a pile, so the datanodes' page caches add up where
    /// they would otherwise hold copies of each other. Only a datanode that would hold up the rest
    /// is relieved. In a slot, no other datanode has the pile.
    fn choose<'a>(
        &mut self,
        pile: PileId,
        place: &'a Place,
        failed: &[(NodeId, ErrorKind)],
    ) -> Option<&'a Peer> {
        let usable = place.replicas.iter().filter(|peer| failed.iter().all(|f| f.0 != peer.node));
        let preferred = usable
            .clone()
            .min_by_key(|peer| (self.get(peer.node).is_suspect(), distance(pile, peer.node)))?;
        if place.slot.is_some() || place.replicas.len() == 1 {
            return Some(preferred);
        }
        let load = |node: &Datanode| (node.is_suspect(), node.backlog_bytes());
        let idlest = usable.min_by_key(|peer| load(self.get(peer.node)))?;
        let other = self.get(idlest.node).clone();
        Some(if self.get(preferred.node).is_much_busier_than(&other) { idlest } else { preferred })
    }

    /// The datanode to ask for a pile, and the parity block that it is to rebuild the pile with.
    /// Rebuilding costs several times as much as reading, so it is only for a block none of whose
    /// replicas is likely to answer.
    fn route<'a>(
        &mut self,
        pile: PileId,
        place: &'a Place,
        failed: &[(NodeId, ErrorKind)],
    ) -> Option<(&'a Peer, Option<BlockId>)> {
        let replica = self.choose(pile, place, failed).map(|peer| (peer, None));
        let Some(stripe) = &place.stripe else { return replica };
        if replica.is_some_and(|(peer, _)| !self.get(peer.node).is_suspect()) {
            return replica;
        }
        let usable =
            stripe.parity_holders().filter(|(_, peer)| failed.iter().all(|f| f.0 != peer.node));
        let ways = replica.into_iter().chain(usable.map(|(parity, peer)| (peer, Some(parity))));
        ways.min_by_key(|(peer, parity)| {
            let is_zigzag = parity.is_some() && parity.as_ref() == stripe.parity.get(ZIGZAG_PARITY);
            let is_suspect = self.get(peer.node).is_suspect();
            (is_suspect, parity.is_some(), is_zigzag, distance(pile, peer.node))
        })
    }

    fn rebuild(&mut self, place: &Place, parity: BlockId) -> Rebuild {
        let holders = place.stripe.iter().flat_map(|stripe| (0..).zip(&stripe.holders));
        let mut sources: Vec<_> =
            holders.filter_map(|(member, peer)| Some((member, peer.as_ref()?.node))).collect();
        let zigzag = place.stripe.as_ref().map(|stripe| (stripe.needed() + ZIGZAG_PARITY) as u8);
        sources
            .sort_by_key(|&(member, node)| (self.get(node).is_suspect(), Some(member) == zigzag));
        Rebuild { block: place.block, parity, sources }
    }
}

impl Fetch {
    pub fn new(number: u64, wants: Vec<PieceRequest>) -> Self {
        let (outcomes, places) = (vec![Ok(Bytes::new()); wants.len()], vec![None; wants.len()]);
        Self { number, wants, outcomes, places, failed: HashMap::new(), has_waited: false }
    }

    /// The positions of the wants that have any bytes, sorted.
    pub fn pending(&self) -> Vec<usize> {
        let mut all: Vec<_> =
            (0..self.wants.len()).filter(|&at| !self.wants[at].range.is_empty()).collect();
        self.sort(&mut all);
        all
    }

    pub fn pile(&self, position: usize) -> PileId {
        self.wants[position].piece.pile
    }

    /// The positions of each pile's wants.
    fn runs<'a>(&self, sorted: &'a [usize]) -> Vec<&'a [usize]> {
        sorted.chunk_by(|&a, &b| self.pile(a) == self.pile(b)).collect()
    }

    pub fn piles(&self, sorted: &[usize]) -> Vec<PileId> {
        self.runs(sorted).iter().map(|run| self.pile(run[0])).collect()
    }

    /// Takes the place of each of [`Fetch::piles`].
    pub fn set_places(&mut self, sorted: &[usize], places: Vec<Option<Arc<Place>>>) {
        for (run, place) in self.runs(sorted).into_iter().zip(places) {
            run[1..].iter().for_each(|&at| self.places[at] = place.clone());
            self.places[run[0]] = place;
        }
    }

    pub fn sort(&self, positions: &mut [usize]) {
        positions.sort_by_cached_key(|&at| (self.pile(at), self.wants[at].piece.entry));
    }

    /// Whether every replica answered for this want, and answered wrongly.
    pub fn is_hopeless(&self, position: usize) -> bool {
        let failures = self.failed.get(&self.pile(position));
        failures.is_some_and(|all| all.iter().all(|(_, kind)| *kind != ErrorKind::Unavailable))
    }

    /// Makes the requests for the `sorted` wants, to their replicas or else to the slots that may
    /// have `copies`. Those that have no datanode left to ask are added to `unserved`.
    pub fn assign(
        &mut self,
        sorted: &[usize],
        copies: bool,
        all: &Datanodes,
        unserved: &mut Vec<usize>,
    ) -> Vec<ReadRequest> {
        let (mut requests, mut datanodes) =
            (Vec::<ReadRequest>::new(), Met { all, met: Vec::new() });
        let mut filling = Vec::<((NodeId, Option<SlotOf>, bool), usize)>::new();
        // A datanode then finds each block's file once, and a disk has less far to seek.
        let mut runs = self.runs(sorted);
        runs.sort_by_cached_key(|run| self.places[run[0]].as_ref().map(|place| place.block));
        for run in runs {
            let pile = self.pile(run[0]);
            let Some(place) = self.places[run[0]].as_deref() else {
                run.iter().for_each(|&at| self.outcomes[at] = Err(Detail::Freed.into()));
                continue;
            };
            let failed = self.failed.get(&pile).map_or(&[][..], |failed| failed);
            let place = if copies { place.copy.as_deref() } else { Some(place) };
            let peer = place.and_then(|place| datanodes.route(pile, place, failed));
            // A slot's datanode that is down is not worth a wait while there are replicas.
            let peer = peer.filter(|(peer, _)| !copies || !datanodes.get(peer.node).is_suspect());
            let (Some(place), Some((peer, parity))) = (place, peer) else {
                if let Some(place) =
                    place.filter(|place| place.replicas.is_empty() && failed.is_empty())
                {
                    let none =
                        Error::from(place.slot.map_or(Detail::NoReplica, |_| Detail::NoWorker));
                    run.iter().for_each(|&at| self.outcomes[at] = Err(none.clone()));
                }
                unserved.extend(run);
                continue;
            };
            let is_upcoming = parity.is_none() && self.wants[run[0]].foretells_pile();
            if is_upcoming {
                datanodes.get(peer.node).add_upcoming(place.slot, (place.block, pile));
            }
            let key = (peer.node, place.slot, parity.is_some());
            let open = filling.iter().position(|open| open.0 == key).unwrap_or_else(|| {
                filling.push((key, usize::MAX));
                filling.len() - 1
            });
            let open = &mut filling[open].1;
            for &at in run {
                let want = &self.wants[at];
                if !requests.get(*open).is_some_and(|request| request.has_room_for(want)) {
                    *open = requests.len();
                    requests.push(ReadRequest::new(
                        peer.clone(),
                        datanodes.get(peer.node).clone(),
                        place.slot,
                    ));
                }
                requests[*open].push(place.block, at, want);
                let Read { upcoming, rebuilds, .. } = &mut requests[*open].read;
                // The request that announces the pile may reach the datanode after this one.
                if is_upcoming && upcoming.last() != Some(&(place.block, pile)) {
                    upcoming.push((place.block, pile));
                }
                if let Some(parity) = parity
                    && rebuilds.iter().all(|known| known.block != place.block)
                {
                    rebuilds.push(datanodes.rebuild(place, parity));
                }
            }
        }
        requests
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::{
        transport::{CertificateAuthority, Credentials, Dialer, Role, TlsFiles},
        wire::stripes::StripeRoute,
    };

    use super::*;

    #[test]
    fn a_lost_block_is_rebuilt_by_way_of_the_zigzag_only_if_nothing_else_is_left() {
        let dir = tempfile::tempdir().unwrap();
        let (authority, files) = (
            CertificateAuthority::open_or_create(dir.path()).unwrap(),
            TlsFiles::in_dir(&dir.path().join("own")),
        );
        authority.issue(Role::Datanode, "own", &files).unwrap();
        let all = Datanodes::new(Dialer::new(Credentials::load(&files).unwrap()).into(), 1);
        let mut datanodes = Met { all: &all, met: Vec::new() };

        // Under 2+3, where member n is block n on datanode n, and member 0 is lost.
        let holder = |n| (n > 0).then_some(Peer { node: NodeId(n), address: String::new() });
        let (holders, parity) = ((0..5).map(holder).collect(), (2..5).map(BlockId).collect());
        let stripe = Some(StripeRoute { holders, parity });
        let (replicas, slot, copy, is_in_table) = Default::default();
        let place = Place { block: BlockId(0), replicas, stripe, slot, copy, is_in_table };
        let mut parities_used = |failed: &[u64]| {
            let failed: Vec<_> =
                failed.iter().map(|&n| (NodeId(n), ErrorKind::Unavailable)).collect();
            let parity =
                |pile| datanodes.route(PileId(pile), &place, &failed).unwrap().1.unwrap().0;
            Vec::from_iter((0..100).map(parity).collect::<std::collections::BTreeSet<_>>())
        };
        assert_eq!(parities_used(&[]), [2, 4]);
        assert_eq!(parities_used(&[2]), [4]);
        assert_eq!(parities_used(&[2, 4]), [3]);
        let sources = datanodes.rebuild(&place, BlockId(2)).sources;
        assert!(sources.iter().map(|source| source.0).eq([1, 2, 4, 3]));
    }
}
