//! Finds conflicting uses of memory that no wait orders, whichever way they happen to run.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use super::order::{Order, Snapshot};

/// A use of memory that the waits do not make safe. `L` names an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hazard<L> {
    /// Two operations touch a buffer in no certain order, and at least one writes.
    Race {
        /// The first byte in common.
        address: u64,
        /// The one that was issued first.
        earlier: L,
        /// The one that was issued second.
        later: L,
    },
    /// A use of a buffer is not certain to precede the next buffer in the same memory.
    UseAfterFree {
        /// The first byte in common.
        address: u64,
        /// The use of the freed buffer.
        stale: L,
        /// The use of the new one.
        fresh: L,
    },
    /// An operation reads memory that nothing has written for its buffer.
    Unwritten {
        /// The first such byte.
        address: u64,
        /// The operation.
        reader: L,
        /// What wrote there for an earlier buffer.
        leftover: Option<L>,
    },
}

impl<L: fmt::Display> fmt::Display for Hazard<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Race { address, earlier, later } => {
                write!(f, "race at {address:#x}: no wait orders {later} after {earlier}")
            }
            Self::UseAfterFree { address, stale, fresh } => {
                write!(
                    f,
                    "use after free at {address:#x}: {stale} may run after {fresh} has reused its memory"
                )
            }
            Self::Unwritten { address, reader, leftover } => {
                write!(f, "read of unwritten memory at {address:#x} by {reader}")?;
                leftover.iter().try_for_each(|writer| write!(f, ", which finds what {writer} left"))
            }
        }
    }
}

#[derive(Clone)]
struct Touch<L> {
    work: Snapshot,
    label: L,
}

#[derive(Clone)]
struct Cell<L> {
    end: u64,
    buffer: u64,
    write: Touch<L>,
    reads: SmallVec<Touch<L>, 2>,
}

impl<L: Clone> Cell<L> {
    fn check(
        &self,
        address: u64,
        touch: &Touch<L>,
        writes: bool,
        buffer: u64,
        order: &mut Order,
    ) -> Option<Hazard<L>> {
        let own = || touch.label.clone();
        if buffer < self.buffer {
            return Some(Hazard::UseAfterFree {
                address,
                stale: own(),
                fresh: self.write.label.clone(),
            });
        }
        if buffer > self.buffer && !writes {
            return Some(Hazard::Unwritten {
                address,
                reader: own(),
                leftover: Some(self.write.label.clone()),
            });
        }
        let reads = if writes { &self.reads[..] } else { &[] };
        let other = reads
            .iter()
            .chain([&self.write])
            .find(|other| !order.precedes(other.work, touch.work.stream))?;
        Some(match buffer == self.buffer {
            true => Hazard::Race { address, earlier: other.label.clone(), later: own() },
            false => Hazard::UseAfterFree { address, stale: other.label.clone(), fresh: own() },
        })
    }

    fn note(&mut self, touch: &Touch<L>, writes: bool, buffer: u64) {
        if writes {
            (self.buffer, self.write) = (buffer, touch.clone());
            self.reads.clear();
        } else if let Some(read) =
            self.reads.iter_mut().find(|read| read.work.stream == touch.work.stream)
        {
            *read = touch.clone();
        } else {
            self.reads.push(touch.clone());
        }
    }
}

/// The order of streams, and the last uses of every written byte.
pub struct HappensBefore<L> {
    order: Order,
    cells: BTreeMap<u64, Cell<L>>,
}

impl<L> Default for HappensBefore<L> {
    fn default() -> Self {
        Self { order: Order::default(), cells: BTreeMap::new() }
    }
}

impl<L: Clone> HappensBefore<L> {
    /// What an event recorded on `stream` now stands for.
    pub fn record(&self, stream: usize) -> Snapshot {
        self.order.end(stream)
    }

    /// `stream` waits for an event.
    pub fn wait(&mut self, stream: usize, event: Snapshot) {
        self.order.wait(stream, event);
    }

    /// The host has learnt that an event is complete.
    pub fn observe(&mut self, event: Snapshot) {
        self.order.observe(event);
    }

    /// Starts the next operation, to which the accesses that follow belong.
    pub fn begin(&mut self) {
        self.order.next_call();
    }

    /// The current operation, on `stream`, reads or writes `range`. Buffers that share memory are
    /// numbered in the order in which they get it; a driver that knows of none says zero.
    ///
    /// # Errors
    /// The first hazard. The access is noted all the same.
    pub fn access(
        &mut self,
        stream: usize,
        range: Range<u64>,
        writes: bool,
        buffer: u64,
        label: &L,
    ) -> Result<(), Hazard<L>> {
        if range.is_empty() {
            return Ok(());
        }
        let touch = Touch { work: self.order.end(stream), label: label.clone() };
        if let Some(cell) = self.cells.get_mut(&range.start).filter(|cell| cell.end == range.end) {
            let hazard = cell.check(range.start, &touch, writes, buffer, &mut self.order);
            cell.note(&touch, writes, buffer);
            return hazard.map_or(Ok(()), Err);
        }
        self.cut(&range);
        let unwritten = |address| {
            (!writes).then(|| Hazard::Unwritten { address, reader: label.clone(), leftover: None })
        };
        let (mut hazard, mut covered) = (None, range.start);
        for (&address, cell) in self.cells.range_mut(range.clone()) {
            hazard = (hazard.or_else(|| unwritten(covered).filter(|_| address > covered)))
                .or_else(|| cell.check(address, &touch, writes, buffer, &mut self.order));
            cell.note(&touch, writes, buffer);
            covered = cell.end;
        }
        hazard = hazard.or_else(|| unwritten(covered).filter(|_| covered < range.end));
        if writes {
            self.remove(range.clone());
            self.cells.insert(
                range.start,
                Cell { end: range.end, buffer, write: touch, reads: SmallVec::new() },
            );
        }
        hazard.map_or(Ok(()), Err)
    }

    /// The latest operation that used a part of `buffer`, which lies in `range`.
    pub fn last_use(&self, range: Range<u64>, buffer: u64) -> Option<&L> {
        let cells =
            self.cells.range(range).map(|(_, cell)| cell).filter(|cell| cell.buffer == buffer);
        cells
            .flat_map(|cell| cell.reads.iter().chain([&cell.write]))
            .max_by_key(|touch| touch.work.call)
            .map(|touch| &touch.label)
    }

    /// The host takes `range` away, as by unmapping it.
    ///
    /// # Errors
    /// An operation that uses the range, and that the host has not seen complete.
    pub fn release(&mut self, range: Range<u64>) -> Result<(), L> {
        self.cut(&range);
        let mut touches = self
            .cells
            .range(range.clone())
            .flat_map(|(_, cell)| cell.reads.iter().chain([&cell.write]));
        let running = touches
            .find(|touch| !self.order.is_observed(touch.work))
            .map(|touch| touch.label.clone());
        drop(touches);
        self.remove(range);
        running.map_or(Ok(()), Err)
    }

    fn remove(&mut self, range: Range<u64>) {
        while let Some(address) =
            self.cells.range(range.clone()).next().map(|(&address, _)| address)
        {
            self.cells.remove(&address);
        }
    }

    /// Splits the cells that straddle an end of `range`.
    fn cut(&mut self, range: &Range<u64>) {
        for address in [range.start, range.end] {
            if let Some((_, cell)) = self.cells.range_mut(..address).next_back()
                && cell.end > address
            {
                let tail = cell.clone();
                cell.end = address;
                self.cells.insert(address, tail);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The operation is labelled by its stream.
    fn run(
        order: &mut HappensBefore<usize>,
        stream: usize,
        range: Range<u64>,
        writes: bool,
        buffer: u64,
    ) -> Option<Hazard<usize>> {
        order.begin();
        order.access(stream, range, writes, buffer, &stream).err()
    }

    #[test]
    fn only_a_wait_or_the_host_orders_two_streams() {
        let mut order = HappensBefore::default();
        assert_eq!(run(&mut order, 0, 0..16, true, 0), None);
        let written = order.record(0);
        let race = |address, earlier, later| Some(Hazard::Race { address, earlier, later });
        assert_eq!(run(&mut order, 1, 8..12, false, 0), race(8, 0, 1));
        order.wait(2, written);
        assert_eq!(run(&mut order, 2, 0..4, false, 0), None);
        order.observe(written);
        assert_eq!(run(&mut order, 3, 12..16, true, 0), None);
        assert_eq!(run(&mut order, 3, 2..6, true, 0), race(2, 2, 3));
        assert!(order.release(0..16).is_err());
    }

    #[test]
    fn a_gap_or_an_earlier_buffers_data_is_unwritten() {
        let mut order = HappensBefore::default();
        assert_eq!(run(&mut order, 0, 0..4, true, 1).or(run(&mut order, 0, 8..12, true, 1)), None);
        let unwritten =
            |address, leftover| Some(Hazard::Unwritten { address, reader: 0, leftover });
        assert_eq!(run(&mut order, 0, 0..12, false, 1), unwritten(4, None));
        assert_eq!(run(&mut order, 0, 8..12, false, 2), unwritten(8, Some(0)));
    }

    #[test]
    fn a_use_after_free_is_found_in_either_order() {
        let mut order = HappensBefore::default();
        assert_eq!(run(&mut order, 0, 0..8, true, 1), None);
        let expected = |stale| Some(Hazard::UseAfterFree { address: 0, stale, fresh: 1 });
        assert_eq!(run(&mut order, 1, 0..8, true, 2), expected(0));
        order.observe(order.record(1));
        assert_eq!(run(&mut order, 2, 0..8, false, 1), expected(2));
    }
}
