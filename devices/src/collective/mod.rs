//! Operations among ranks, and the libraries that carry them.

pub mod host;
#[cfg(feature = "mpi")]
pub mod mpi;

use std::ops::Range;

use crate::Result;

/// The size of what each rank says of an operation beforehand, where the ranks are in several processes.
pub const HEADER_BYTES: usize = 512;

/// A type that can be reduced. The numbers are NCCL's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the type of that name")]
pub enum Number {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
}

impl Number {
    /// All, by their numbers.
    pub const ALL: [Self; 10] = [
        Self::I8,
        Self::U8,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::U64,
        Self::F16,
        Self::F32,
        Self::F64,
        Self::Bf16,
    ];

    /// The size of one.
    pub fn bytes(self) -> u64 {
        [1, 1, 4, 4, 8, 8, 2, 4, 8, 2][self as usize]
    }
}

/// How the ranks' elements are combined. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The greatest.
    Max,
    /// The least.
    Min,
    /// Their sum over the number of ranks, which for integers is rounded toward zero.
    Avg,
}

/// Which operation it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each is the collective of that name")]
pub enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    Barrier,
    /// A send, or its receive.
    Message,
}

/// All that the ranks of one operation must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spec {
    /// The operation.
    pub kind: Kind,
    /// The elements of the whole, which some kinds cut into [shares](share).
    pub len: u64,
    /// The element type's name.
    pub element: &'static str,
    /// Its size.
    pub element_bytes: u64,
    /// For the kinds that reduce.
    pub reduction: Option<(Number, Reduction)>,
    /// Zero for the kinds that have none.
    pub root: usize,
}

/// The first addresses of what one rank gives and gets. One that it has no use for may be anything.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ends {
    /// What it gives.
    pub send: u64,
    /// What it gets. In place, one of the two lies within the other.
    pub receive: u64,
}

/// The part of `len` things that belongs to `rank` of `size`. The parts differ by at most one.
#[inline]
pub fn share(len: u64, rank: usize, size: usize) -> Range<u64> {
    let (each, rest) = (len / size as u64, len % size as u64);
    let start = |rank: u64| each * rank + rest.min(rank);
    start(rank as u64)..start(rank as u64 + 1)
}

impl Spec {
    /// Of the whole.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.len * self.element_bytes
    }

    /// The offset and the length of a rank's share, in bytes.
    #[inline]
    pub fn share(&self, rank: usize, size: usize) -> (u64, u64) {
        let Range { start, end } = share(self.len, rank, size);
        (start * self.element_bytes, (end - start) * self.element_bytes)
    }

    /// How many bytes a rank gives, and how many it gets.
    pub fn extents(&self, rank: usize, size: usize) -> (u64, u64) {
        let (whole, part) = (self.bytes(), self.share(rank, size).1);
        let at_root = if rank == self.root { whole } else { 0 };
        match self.kind {
            Kind::Reduce => (whole, at_root),
            Kind::Broadcast => (at_root, whole),
            Kind::AllGather => (part, whole),
            Kind::ReduceScatter => (whole, part),
            Kind::AllToAll => (whole, part * size as u64),
            _ => (whole, whole),
        }
    }

    /// The calls that a rank makes for it. Shares go one by one where they are uneven, or unless the
    /// library `has_shares`.
    pub fn calls(&self, rank: usize, size: usize, ends: Ends, has_shares: bool) -> Vec<Call> {
        let (bytes, own, Ends { send, receive }) = (self.bytes(), self.share(rank, size).1, ends);
        let is_even = has_shares && self.len.is_multiple_of(size as u64);
        let shares = (0..size).map(|other| (other, self.share(other, size)));
        let mut calls = match (self.kind, self.reduction) {
            (Kind::AllReduce, Some(how)) => vec![(Verb::AllReduce(how), ends, bytes)],
            (Kind::Reduce, Some(how)) => vec![(Verb::Reduce(how, self.root), ends, bytes)],
            (Kind::Broadcast, _) => vec![(Verb::Broadcast(self.root), ends, bytes)],
            (Kind::AllGather, _) if is_even => vec![(Verb::AllGather, ends, own)],
            (Kind::ReduceScatter, Some(how)) if is_even => {
                vec![(Verb::ReduceScatter(how), ends, own)]
            }
            (Kind::AllGather, _) => shares
                .map(|(root, (at, bytes))| {
                    (Verb::Broadcast(root), Ends { send, receive: receive + at }, bytes)
                })
                .collect(),
            (Kind::ReduceScatter, Some(how)) => shares
                .map(|(root, (at, bytes))| {
                    (Verb::Reduce(how, root), Ends { send: send + at, receive }, bytes)
                })
                .collect(),
            (Kind::AllToAll, _) => Vec::from_iter(shares.flat_map(|(peer, (at, bytes))| {
                let ends = Ends { send: send + at, receive: receive + peer as u64 * own };
                [(Verb::Send(peer), ends, bytes), (Verb::Receive(peer), ends, own)]
            })),
            _ => Vec::new(),
        };
        calls.retain(|&(.., bytes)| bytes > 0);
        calls.into_iter().map(|(verb, ends, bytes)| Call { verb, ends, bytes }).collect()
    }
}

/// One of a library's functions, with its root or its peer.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each is NCCL's function of that name")]
pub enum Verb {
    AllReduce((Number, Reduction)),
    Reduce((Number, Reduction), usize),
    ReduceScatter((Number, Reduction)),
    Broadcast(usize),
    AllGather,
    Send(usize),
    Receive(usize),
}

/// One rank's call of a library.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The function.
    pub verb: Verb,
    /// Its buffers.
    pub ends: Ends,
    /// Their size, or for a gather or a scatter that of one share.
    pub bytes: u64,
}

/// This process's ranks of one group. It stays on one thread, and does one batch of calls at a time.
///
/// Dropping it aborts: afterwards it touches none of its calls' memory.
pub trait Communicator {
    /// Starts calls that make progress together, each for the local rank with that index.
    ///
    /// A message from another process never writes beyond its receive. If it has another size, the calls may
    /// never end.
    ///
    /// # Safety
    /// Their memory is the calls' own until they are done, or this is dropped. A message within this
    /// process has the size of its receive, and so have all ranks' calls of a collective.
    unsafe fn start(&mut self, calls: &[(usize, Call)]) -> Result<()>;

    /// Whether the connection has been made, or the calls are under way on every local rank.
    fn is_started(&mut self) -> Result<bool>;

    /// Whether the calls, which have started, have ended.
    fn is_done(&mut self) -> Result<bool>;

    /// Memory that both the host and the calls can use, until this is called again.
    fn scratch(&mut self, bytes: usize) -> Result<*mut u8>;

    /// Whether it has gathers and scatters.
    fn has_shares(&self) -> bool;

    /// Ends it in good order, with no call under way.
    fn close(self: Box<Self>);
}
