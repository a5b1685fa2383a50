//! The algorithms, as sequences of sends and receives. No I/O, and nothing depends on time or transport.
//!
//! In each of them a rank finishes only after hearing, through others, from every rank. Empty pieces are
//! sent too. As each chunk carries its sender's call, a rank that finishes knows that all agreed.

use std::ops::Range;

use super::call::Collective;
use super::topology::Topology;

/// The most that one step moves. With its headers it just fills four of TCP's largest segments.
pub(super) const CHUNK_BYTES: usize = (256 << 10) - 512;
/// How many chunks a rank sends before it waits for one.
pub(super) const CHUNKS_AHEAD: usize = 4;
/// Up to here partners swap all their data, which takes half the steps of swapping halves.
const DOUBLING_BYTES_MAX: usize = 64 << 10;
/// From this many bytes a rank, the ring's many steps cost less than the bytes that it saves.
const RING_SHARE_BYTES_MIN: usize = 128 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Send,
    /// Receive, and combine with what we hold.
    Combine,
    /// Receive, in place of what we hold.
    Replace,
}

/// The elements that belong to `rank`.
pub(super) fn share(len: usize, ranks: usize, rank: usize) -> Range<usize> {
    let start = |rank: usize| len / ranks * rank + rank.min(len % ranks);
    start(rank)..start(rank + 1)
}

/// One rank's part in one call.
pub(super) struct Schedule<'a, F> {
    pub(super) topology: &'a Topology,
    pub(super) len: usize,
    pub(super) element_bytes: usize,
    /// Acts on a peer and a range of bytes.
    pub(super) step: F,
}

/// The bytes that this rank supplies to a gather or broadcast that runs as a reduction, if it does.
/// The rest must be zero before it starts.
pub(super) fn supplied(
    collective: Collective,
    topology: &Topology,
    len: usize,
    element_bytes: usize,
) -> Option<Range<usize>> {
    let elements = match collective {
        _ if uses_ring(topology, len * element_bytes) => return None,
        Collective::AllGather => share(len, topology.size(), topology.rank),
        Collective::Broadcast { root } if root != topology.rank => 0..0,
        _ => return None,
    };
    Some(elements.start * element_bytes..elements.end * element_bytes)
}

fn uses_ring(topology: &Topology, bytes: usize) -> bool {
    topology.size() > 1 && bytes >= RING_SHARE_BYTES_MIN * topology.size()
}

impl<E, F: FnMut(Action, usize, Range<usize>) -> Result<(), E>> Schedule<'_, F> {
    pub(super) fn run(&mut self, collective: Collective) -> Result<(), E> {
        let lap = self.topology.size() - 1;
        match collective {
            Collective::Barrier => self.tree(0..0),
            _ if !uses_ring(self.topology, self.len * self.element_bytes) => self.tree(0..self.len),
            Collective::AllReduce(_) => self.ring(0..2 * lap),
            Collective::ReduceScatter(_) => self.ring(0..lap),
            Collective::AllGather => self.ring(lap..2 * lap),
            // The chain alone would let the root finish without hearing from anybody.
            Collective::Broadcast { root } => self.chain(root).and_then(|()| self.tree(0..0)),
        }
    }

    /// An all-reduce: up the tree, across the hypercube, and down again.
    fn tree(&mut self, all: Range<usize>) -> Result<(), E> {
        let Topology { parent, children, partners, .. } = self.topology;
        for &child in children {
            self.stream(Action::Combine, child, &all)?;
        }
        if let &Some(parent) = parent {
            self.stream(Action::Send, parent, &all)?;
            self.stream(Action::Replace, parent, &all)?;
        }
        self.hypercube(partners, all.clone())?;
        children.iter().rev().try_for_each(|&child| self.stream(Action::Send, child, &all))
    }

    /// Recursive halving while the range is large, and recursive doubling once it is small.
    fn hypercube(&mut self, partners: &[usize], range: Range<usize>) -> Result<(), E> {
        let Some((&partner, rest)) = partners.split_first() else { return Ok(()) };
        if range.len() * self.element_bytes <= DOUBLING_BYTES_MAX {
            self.swap(partner, &range, Action::Combine, &range)?;
            return self.hypercube(rest, range);
        }
        let middle = range.start + range.len() / 2;
        let (low, high) = (range.start..middle, middle..range.end);
        let (ours, theirs) = if self.topology.rank < partner { (low, high) } else { (high, low) };
        self.swap(partner, &theirs, Action::Combine, &ours)?;
        self.hypercube(rest, ours.clone())?;
        self.swap(partner, &ours, Action::Replace, &theirs)
    }

    /// Each share goes once round the ring to be reduced, and once more to be handed out. A few chunks make
    /// the whole trip before the next start, so that each is passed on while it is in the cache.
    fn ring(&mut self, hops: Range<usize>) -> Result<(), E> {
        let (topology, len) = (self.topology, self.len);
        let (previous, next, lap) = (topology.previous(), topology.next(), topology.size() - 1);
        let sent_at = |hop: usize| share(len, topology.size(), topology.behind(hop + 1));
        let chunks = self.chunks(&share(len, topology.size(), 0));
        let first = sent_at(hops.start);
        for chunk in 0..chunks.min(CHUNKS_AHEAD) {
            self.chunk(Action::Send, next, &first, chunk)?;
        }
        for wave in (0..chunks).step_by(CHUNKS_AHEAD) {
            for hop in hops.clone() {
                let arriving = sent_at(hop + 1);
                let action = if hop < lap { Action::Combine } else { Action::Replace };
                for chunk in wave..chunks.min(wave + CHUNKS_AHEAD) {
                    self.chunk(action, previous, &arriving, chunk)?;
                    if hop + 1 < hops.end {
                        self.chunk(Action::Send, next, &arriving, chunk)?;
                    } else if chunk + CHUNKS_AHEAD < chunks {
                        self.chunk(Action::Send, next, &first, chunk + CHUNKS_AHEAD)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Passes the root's data along the ring.
    fn chain(&mut self, root: usize) -> Result<(), E> {
        let (topology, all) = (self.topology, 0..self.len);
        for chunk in 0..self.chunks(&all) {
            if topology.rank != root {
                self.chunk(Action::Replace, topology.previous(), &all, chunk)?;
            }
            if topology.next() != root {
                self.chunk(Action::Send, topology.next(), &all, chunk)?;
            }
        }
        Ok(())
    }

    fn swap(
        &mut self,
        peer: usize,
        sent: &Range<usize>,
        action: Action,
        got: &Range<usize>,
    ) -> Result<(), E> {
        let chunks = self.chunks(sent).max(self.chunks(got));
        let ahead = chunks.min(CHUNKS_AHEAD);
        (0..ahead).try_for_each(|chunk| self.chunk(Action::Send, peer, sent, chunk))?;
        for chunk in 0..chunks {
            self.chunk(action, peer, got, chunk)?;
            if chunk + ahead < chunks {
                self.chunk(Action::Send, peer, sent, chunk + ahead)?;
            }
        }
        Ok(())
    }

    fn stream(&mut self, action: Action, peer: usize, range: &Range<usize>) -> Result<(), E> {
        (0..self.chunks(range)).try_for_each(|chunk| self.chunk(action, peer, range, chunk))
    }

    fn chunks(&self, range: &Range<usize>) -> usize {
        (range.len() * self.element_bytes).div_ceil(CHUNK_BYTES).max(1)
    }

    fn chunk(&mut self, action: Action, peer: usize, range: &Range<usize>, index: usize) -> Result<(), E> {
        let end = range.end * self.element_bytes;
        let start = end.min(range.start * self.element_bytes + index * CHUNK_BYTES);
        (self.step)(action, peer, start..end.min(start + CHUNK_BYTES))
    }
}
