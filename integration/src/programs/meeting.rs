//! One collective or exchange, as all the ranks of a group make it.

use std::ops::Range;

use fencework::Reduction;

use super::log::Part;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Barrier,
    Exchange,
}

impl Verb {
    pub const ALL: [Self; 8] = [
        Self::AllReduce,
        Self::Reduce,
        Self::Broadcast,
        Self::AllGather,
        Self::ReduceScatter,
        Self::AllToAll,
        Self::Barrier,
        Self::Exchange,
    ];

    /// Whether it has a form that works in place, and a twin that does not.
    pub fn has_two_forms(self) -> bool {
        !matches!(self, Self::Barrier | Self::Exchange)
    }
}

/// What the ranks agree to do.
#[derive(Clone, Debug)]
pub(super) struct Meeting {
    pub verb: Verb,
    pub is_in_place: bool,
    /// The elements of the whole, of which a rank may have a share.
    pub len: usize,
    pub size: usize,
    pub reduction: Reduction,
    pub root: usize,
    /// In an exchange, this names the rank that each rank receives from, if it receives.
    pub senders: Vec<Option<usize>>,
    /// This rank makes a barrier instead, which is a mismatch.
    pub stray: Option<usize>,
}

/// What one rank brings to a meeting. In place, its two parts lie in one range.
#[derive(Clone, Debug)]
pub(super) struct Rank {
    pub device: usize,
    pub source: Part,
    pub target: Part,
    /// The earlier events that it follows.
    pub after: Vec<usize>,
}

impl Meeting {
    /// The elements that belong to a rank, if they are dealt out like cards and each rank's are
    /// then laid together.
    pub fn share(&self, rank: usize) -> Range<usize> {
        let dealt_before = |rank| (0..self.len).filter(|index| index % self.size < rank).count();
        dealt_before(rank)..dealt_before(rank + 1)
    }

    pub fn has_buffers(&self, rank: usize) -> bool {
        self.verb != Verb::Barrier && self.stray != Some(rank)
    }

    /// Which of the whole's elements a rank gives.
    pub fn given(&self, rank: usize) -> Range<usize> {
        match self.verb {
            Verb::Broadcast if rank != self.root => 0..0,
            Verb::Exchange if !self.senders.contains(&Some(rank)) => 0..0,
            Verb::AllGather => self.share(rank),
            _ => 0..self.len,
        }
    }

    /// Which elements a rank gets.
    pub fn taken(&self, rank: usize) -> Range<usize> {
        match self.verb {
            Verb::Reduce if rank != self.root => 0..0,
            Verb::Exchange if self.senders[rank].is_none() => 0..0,
            Verb::ReduceScatter => self.share(rank),
            Verb::AllToAll => 0..self.share(rank).len() * self.size,
            _ => 0..self.len,
        }
    }
}
