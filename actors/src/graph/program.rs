//! What a recording leaves: operations on numbered storages, in the order of submission.

use std::any::Any;
use std::borrow::Cow;
use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;

use fencework_topology::Route;
use rangemap::RangeMap;

use super::inputs::{Hold, Type};
use crate::buffer::Region;
use crate::device::DeviceHandle;
use crate::error::Site;
use crate::group::{Member, Posting};
use crate::ledger::Class;
use crate::mailbox::Mode;
use crate::queue::Kept;
use crate::work::{Issue, Progress, Work};
use crate::{Fence, MemoryKind, Queue, Result, Semaphore};

/// Works out some of a replay's values from those before them.
pub(super) type Derivation = Arc<dyn Fn(&mut [u8]) + Send + Sync>;

pub(super) struct Program {
    pub name: &'static str,
    /// The arguments come first.
    pub storages: Vec<Storage>,
    pub arguments: Vec<Argument>,
    pub scalars: Vec<Type>,
    /// Of the lists and maps that hold the arguments.
    pub shape: u64,
    /// The first nodes stand for so many fences among the arguments.
    pub fences: usize,
    /// As they were in the recording. The arguments come first.
    pub values: Vec<u8>,
    pub derivations: Vec<Derivation>,
    pub tracks: Vec<Track>,
    pub nodes: Vec<Node>,
    /// The last node on each track of each fence that it returns.
    pub awaited: Vec<usize>,
}

pub(super) struct Storage {
    pub role: Role,
    pub handle: Arc<DeviceHandle>,
    pub kind: MemoryKind,
    pub bytes: u64,
    pub label: Option<Cow<'static, str>>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Role {
    Argument,
    Temporary,
    Result,
    Constant(Arc<[u8]>),
}

pub(super) struct Argument {
    pub element: Type,
    pub hold: Hold,
    /// Its offset in its allocation, which a replay's must equal modulo `alignment`.
    pub offset: u64,
    pub alignment: u64,
    /// The argument that it must directly follow in memory, since the two are used as one.
    pub joined_to: Option<usize>,
}

/// A range of a storage. That of an argument may run on into those that are joined to it.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub(super) storage: usize,
    pub(super) offset: u64,
    pub(super) bytes: u64,
}

impl Part {
    pub(super) fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes
    }

    /// # Safety
    /// `regions` has the storages, which outlive the result, and allow what is done with it.
    #[inline]
    pub(super) unsafe fn within(&self, regions: &[Region]) -> Region {
        // SAFETY: the same contract.
        let whole = unsafe { regions[self.storage].alias() };
        Region { offset: whole.offset + self.offset, bytes: self.bytes, ..whole }
    }
}

pub(super) type Touch = (Part, Mode);

/// Operations that run in order: those of a user's stream, or of one of a device's own.
pub(super) struct Track {
    pub queue: Queue,
    /// `None` for a user's stream.
    pub class: Option<Class>,
}

pub(super) struct Node {
    pub name: &'static str,
    pub site: Site,
    /// `None` for one that only stands for a fence.
    pub track: Option<usize>,
    pub touches: Vec<Touch>,
    /// The bytes of the values that it reads.
    pub variables: Vec<Range<usize>>,
    /// The nodes whose fences it was told to wait for.
    pub after: Vec<usize>,
    pub kept: Option<Kept>,
    pub action: Action,
}

/// A `Readback` of any type, after its fence.
type StartedRead = (Fence, Box<dyn Any>);
type Repeat = dyn FnMut(&mut Issue<'_>) -> Result<Progress> + Send;

#[derive(Clone)]
pub(crate) enum Action {
    /// It can be part of a segment. With it comes the start of its own graph's values.
    Body(Arc<Body>, usize),
    Copy(Option<Route>),
    Fill(Arc<[u8]>),
    Read(fn(&Queue, &Region) -> Result<StartedRead>),
    /// To the value that is its one variable.
    Signal(Semaphore),
    Group(Arc<Member>, Posting),
    /// The replay's fence with this number.
    Given(usize),
    /// A fence that had nothing to do with the recording.
    Outside(Fence),
    /// One fence for all the nodes that it comes after.
    Join,
}

/// Work that is issued in one call, at each replay.
pub(crate) struct Body {
    /// Whether it is the user's own Rust code.
    pub is_closure: bool,
    work: UnsafeCell<Box<Repeat>>,
}

// SAFETY: the work is reached only through `run`, whose contract gives it to one thread at a time.
unsafe impl Sync for Body {}

impl Body {
    pub fn new<W: Work>(mut work: W) -> Self {
        Self {
            is_closure: W::IS_BODY,
            work: UnsafeCell::new(Box::new(move |issue| work.repeat(issue))),
        }
    }

    /// # Safety
    /// The caller is the actor of the device that it was recorded on.
    #[inline]
    pub unsafe fn run(&self, issue: &mut Issue<'_>) -> Result<Progress> {
        // SAFETY: an actor does one thing at a time.
        unsafe { (*self.work.get())(issue) }
    }
}

/// What some touches come to, seen from outside: each range once, by its storage.
pub(super) fn summarise(touches: impl Iterator<Item = Touch>) -> Vec<Touch> {
    let mut by_storage = std::collections::BTreeMap::<usize, RangeMap<u64, Mode>>::new();
    for (part, mode) in touches.filter(|(part, _)| part.bytes > 0) {
        let (modes, range) = (by_storage.entry(part.storage).or_default(), part.range());
        let read = modes
            .overlapping(&range)
            .filter(|&(_, &earlier)| earlier == Mode::Read && mode != Mode::Read);
        let updated = read
            .map(|(read, _)| (read.start.max(range.start)..read.end.min(range.end), Mode::Update));
        let changes = Vec::from_iter(updated.chain(modes.gaps(&range).map(|gap| (gap, mode))));
        modes.extend(changes);
    }
    let touches = by_storage.into_iter().flat_map(|(storage, modes)| {
        modes.into_iter().map(move |(range, mode)| {
            (Part { storage, offset: range.start, bytes: range.end - range.start }, mode)
        })
    });
    touches.collect()
}
