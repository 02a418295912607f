//! What one thread did, and what came of it.

use std::fmt;
use std::ops::Range;

use fencework::{Error, ErrorKind, MemoryKind};

use super::faults::Strike;
use super::meeting::{Meeting, Rank};
use super::moves::Move;

/// What each device's shared buffer holds. They are the first allocations of every log.
pub(super) const SHARED: [u64; 4] = [11, 22, 33, 44];

pub(super) type Failure = (ErrorKind, String);
pub(super) type Outcome<T = ()> = Result<T, Failure>;

pub(super) fn failure(error: &Error) -> Failure {
    // A file's folder differs from run to run.
    let is_kept = |word: &&str| !word.starts_with("\"/");
    (error.kind(), Vec::from_iter(error.to_string().split(' ').filter(is_kept)).join(" "))
}

pub(super) fn outcome<T>(result: fencework::Result<T>) -> Outcome<T> {
    result.map_err(|error| failure(&error))
}

/// Elements of an allocation.
#[derive(Clone, Debug)]
pub(super) struct Part {
    pub allocation: usize,
    pub range: Range<usize>,
}

impl Part {
    /// Some of its elements, counted from its start.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let start = self.range.start;
        Self { allocation: self.allocation, range: start + range.start..start + range.end }
    }

    /// Where it lies, counted from the start of `whole`.
    pub fn within(&self, whole: &Self) -> Range<usize> {
        self.range.start - whole.range.start..self.range.end - whole.range.start
    }
}

#[derive(Clone, Debug)]
pub(super) enum Action {
    Fill(u64, Part),
    /// Writes consecutive values from this one.
    Write(u64, Part),
    Copy(Part, Part),
    Blend(u64, Part, Part, Part),
    Stir(u64, Part, Part),
    /// Fails by itself with this number, and was to update the part.
    Fail(u64, Part),
    Read(Part),
    /// Writes the part to the thread's file.
    Save(Part),
    /// Fills the part from the start of that file.
    Load(Part),
    Barrier,
    /// Takes another library's memory over. Only a failure changes it.
    Adopt(Part),
    /// Has another library update the part to consecutive values from this one.
    Lend(u64, Part),
}

impl Action {
    pub fn reads(&self) -> impl Iterator<Item = &Part> {
        let reads = match self {
            Self::Fill(..) | Self::Write(..) | Self::Load(_) | Self::Barrier => [None, None],
            Self::Copy(from, _) | Self::Read(from) | Self::Save(from) => [Some(from), None],
            Self::Fail(_, to) | Self::Adopt(to) | Self::Lend(_, to) => [Some(to), None],
            Self::Blend(_, a, b, _) | Self::Stir(_, a, b) => [Some(a), Some(b)],
        };
        reads.into_iter().flatten()
    }

    /// The part that it writes.
    pub fn target(&self) -> Option<&Part> {
        match self {
            Self::Read(_) | Self::Save(_) | Self::Barrier => None,
            Self::Fill(_, to)
            | Self::Write(_, to)
            | Self::Copy(_, to)
            | Self::Blend(.., to)
            | Self::Stir(.., to)
            | Self::Fail(_, to)
            | Self::Load(to)
            | Self::Adopt(to)
            | Self::Lend(_, to) => Some(to),
        }
    }

    /// All its parts, with the written one last.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.reads().chain(self.target())
    }
}

/// What a fence is of.
#[derive(Clone, Debug)]
pub(super) enum Event {
    /// An operation, which also follows the earlier events `after`.
    Operation {
        device: usize,
        #[expect(dead_code, reason = "for whoever reads the log")]
        stream: Option<usize>,
        after: Vec<usize>,
        action: Action,
    },
    /// This rank's part in the latest meeting.
    Rank(usize),
    /// A semaphore's value, which is reached if `follows` succeeds and `is_signalled`.
    Gate { device: usize, follows: Option<usize>, is_signalled: bool },
    /// All that an invocation was told to follow, and all that it submitted.
    Invocation { follows: Vec<usize>, operations: Vec<usize> },
}

impl Event {
    /// Whether an invocation counts it as its own, and a cancellation can reach it.
    pub fn is_operation(&self) -> bool {
        matches!(self, Self::Operation { .. } | Self::Rank(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cancellation {
    /// The operation may have been issued already.
    Racing,
    /// A closed gate was holding the operation.
    InTime,
}

/// How another library comes to see a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handover {
    /// It has its own memory back.
    Borrow,
    /// The same, after the function of the borrow has returned an error.
    BrokenBorrow,
    Lend,
    Give,
}

/// One batch of consecutive values. Each is blended with the key, and that result with the value again.
/// The first results stay on the holder, and the second come back.
#[derive(Clone, Debug)]
pub(super) struct Batch {
    pub first: u64,
    pub len: usize,
    pub salt: u64,
    pub key: u64,
    pub devices: Vec<usize>,
    pub holder: usize,
    /// Each chunk follows this event.
    pub after: Option<usize>,
    /// Whether one of its rows makes a stage fail.
    pub is_planted: bool,
}

/// Blocks of a device's own memory, and the units in all of them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub blocks: u64,
    pub units: u64,
}

#[derive(Clone, Debug)]
pub(super) enum Entry {
    /// The next allocation, if it succeeds. `live` counts this thread's other blocks on the device.
    Alloc { device: usize, kind: MemoryKind, len: usize, live: Tally, outcome: Outcome },
    /// The next allocation is another library's memory, which holds consecutive values.
    Foreign { device: usize, first: u64, len: usize },
    /// The next event, with its fence's outcome and, for a read, the data.
    Event(Event, Outcome<Vec<u64>>),
    /// The next events are those of these ranks.
    Meeting(Meeting, Vec<Rank>),
    /// An operation that the call itself refused.
    Refused(Action, Failure),
    /// A save was refused with the failure of an earlier one, and is made again.
    Reported(Failure),
    /// A batch, and the results that came back.
    Batch(Batch, Outcome<Vec<u64>>),
    /// What another library saw in a part.
    Shown { handover: Handover, part: Part, outcome: Outcome, contents: Vec<u64> },
    /// A wait or a poll that saw an event resolve, in the middle of the program.
    Waited(usize, Outcome),
    /// A cancellation that covers this event.
    Cancelled(usize, Cancellation),
    /// The fault is planted.
    Strike(Strike),
    /// The program has ended, and the fault has met its kernel.
    Struck,
    /// What a shutdown with work pending returned.
    ShutDown(Outcome),
    /// Something that the interpreter has no use for.
    Note(String),
}

/// What one thread of a program did, and what came of it.
#[derive(Clone, Debug, Default)]
pub struct Log {
    pub(super) entries: Vec<Entry>,
    /// The moves that found something to act on.
    pub(super) moves: Vec<Move>,
}

impl Log {
    pub(super) fn push(&mut self, entry: Entry) {
        self.entries.push(entry);
    }

    /// Whether each allocation succeeded. `None` if a stream signals a semaphore: that takes effect
    /// when it happens, and may change where later buffers go.
    pub fn fits(&self) -> Option<Vec<bool>> {
        let mut fits = Vec::new();
        for entry in &self.entries {
            match entry {
                Entry::Event(Event::Gate { follows: Some(_), .. }, _) => return None,
                Entry::Alloc { outcome, .. } => fits.push(outcome.is_ok()),
                _ => {}
            }
        }
        Some(fits)
    }
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut events = 0..;
        self.entries.iter().try_for_each(|entry| match entry {
            Entry::Event(event, outcome) => {
                writeln!(f, "  #{} {event:?} -> {outcome:x?}", events.next().unwrap_or(0))
            }
            Entry::Note(note) => writeln!(f, "  {note}"),
            other => writeln!(f, "  {other:?}"),
        })
    }
}
