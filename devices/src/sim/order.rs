//! Finds conflicting uses of memory that no wait orders, whichever way they happen to run.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

/// For each stream, how many of its operations are known to come before.
#[derive(Clone, Debug, Default)]
pub struct Snapshot(Vec<u64>);

impl Snapshot {
    fn get(&self, stream: usize) -> u64 {
        self.0.get(stream).copied().unwrap_or(0)
    }

    fn entry(&mut self, stream: usize) -> &mut u64 {
        if self.0.len() <= stream {
            self.0.resize(stream + 1, 0);
        }
        &mut self.0[stream]
    }

    fn join(&mut self, other: &Self) {
        if self.0.len() < other.0.len() {
            self.0.resize(other.0.len(), 0);
        }
        self.0.iter_mut().zip(&other.0).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
    }
}

/// A use of memory that the waits do not make safe. `L` names an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hazard<L> {
    /// Two operations touch `address` in no certain order, and at least one writes.
    Race {
        /// The first byte in common.
        address: u64,
        /// The one that was issued first.
        earlier: L,
        /// The one that was issued second.
        later: L,
    },
    /// An operation reads memory that nothing has written.
    Unwritten {
        /// The first such byte.
        address: u64,
        /// The operation.
        reader: L,
    },
}

impl<L: fmt::Display> fmt::Display for Hazard<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Race { address, earlier, later } => {
                write!(f, "race at {address:#x}: no wait orders {later} after {earlier}")
            }
            Self::Unwritten { address, reader } => {
                write!(f, "{reader} reads {address:#x}, which nothing has written")
            }
        }
    }
}

#[derive(Clone)]
struct Touch<L> {
    stream: usize,
    count: u64,
    label: L,
}

#[derive(Clone)]
struct Cell<L> {
    end: u64,
    write: Touch<L>,
    reads: SmallVec<[Touch<L>; 2]>,
}

/// Vector clocks for streams, and the last uses of every written byte.
pub struct HappensBefore<L> {
    streams: Vec<Snapshot>,
    /// What the host has seen complete. That comes before all that it issues from now on.
    host: Snapshot,
    cells: BTreeMap<u64, Cell<L>>,
}

impl<L> Default for HappensBefore<L> {
    fn default() -> Self {
        Self { streams: Vec::new(), host: Snapshot::default(), cells: BTreeMap::new() }
    }
}

impl<L: Clone> HappensBefore<L> {
    fn clock(&mut self, stream: usize) -> &mut Snapshot {
        if self.streams.len() <= stream {
            self.streams.resize_with(stream + 1, Snapshot::default);
        }
        &mut self.streams[stream]
    }

    /// What an event recorded on `stream` now stands for.
    pub fn record(&mut self, stream: usize) -> Snapshot {
        self.clock(stream).clone()
    }

    /// `stream` waits for an event.
    pub fn wait(&mut self, stream: usize, event: &Snapshot) {
        self.clock(stream).join(event);
    }

    /// The host has learnt that an event is complete.
    pub fn observe(&mut self, event: &Snapshot) {
        self.host.join(event);
    }

    /// Starts the next operation of `stream`, to which the accesses that follow belong.
    pub fn begin(&mut self, stream: usize) {
        *self.clock(stream).entry(stream) += 1;
    }

    /// The current operation of `stream` reads or writes `range`.
    ///
    /// # Errors
    /// The first hazard. The access is noted all the same.
    pub fn access(
        &mut self,
        stream: usize,
        range: Range<u64>,
        writes: bool,
        label: &L,
    ) -> Result<(), Hazard<L>> {
        if range.is_empty() {
            return Ok(());
        }
        if self.cells.get(&range.start).is_none_or(|cell| cell.end != range.end) {
            self.cut(&range);
        }
        let (clock, host) = (&self.streams[stream], &self.host);
        let touch = Touch { stream, count: clock.get(stream), label: label.clone() };
        let unordered =
            |other: &&Touch<L>| other.count > clock.get(other.stream).max(host.get(other.stream));
        let unwritten = |address| Hazard::Unwritten { address, reader: label.clone() };
        let (mut hazard, mut covered) = (None, range.start);
        let mut replaced = SmallVec::<[u64; 4]>::new();
        for (&address, cell) in self.cells.range_mut(range.clone()) {
            let reads = if writes { &cell.reads[..] } else { &[] };
            if let Some(other) = reads.iter().chain([&cell.write]).find(unordered) {
                let (earlier, later) = (other.label.clone(), label.clone());
                hazard.get_or_insert(Hazard::Race { address, earlier, later });
            }
            if writes {
                replaced.extend((address != range.start).then_some(address));
            } else {
                if address > covered {
                    hazard.get_or_insert(unwritten(covered));
                }
                cell.reads.retain(|read| read.stream != stream);
                cell.reads.push(touch.clone());
            }
            covered = cell.end;
        }
        if writes {
            replaced.iter().for_each(|address| _ = self.cells.remove(address));
            self.cells
                .insert(range.start, Cell { end: range.end, write: touch, reads: SmallVec::new() });
        } else if covered < range.end {
            hazard.get_or_insert(unwritten(covered));
        }
        hazard.map_or(Ok(()), Err)
    }

    /// The host takes `range` away, as by unmapping it.
    ///
    /// # Errors
    /// An operation that uses the range, and that the host has not seen complete.
    pub fn release(&mut self, range: Range<u64>) -> Result<(), L> {
        self.cut(&range);
        let addresses: Vec<u64> = self.cells.range(range).map(|(&address, _)| address).collect();
        let mut running = None;
        for cell in addresses.iter().filter_map(|address| self.cells.remove(address)) {
            let mut touches = cell.reads.into_iter().chain([cell.write]);
            running = running.or(touches.find(|touch| touch.count > self.host.get(touch.stream)));
        }
        running.map_or(Ok(()), |touch| Err(touch.label))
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

    fn run(
        order: &mut HappensBefore<u8>,
        stream: usize,
        range: Range<u64>,
        writes: bool,
    ) -> Result<(), Hazard<u8>> {
        order.begin(stream);
        order.access(stream, range, writes, &(stream as u8))
    }

    #[test]
    fn only_a_wait_or_the_host_orders_two_streams() {
        let mut order = HappensBefore::default();
        run(&mut order, 0, 0..16, true).unwrap();
        let written = order.record(0);
        let race = |address, earlier, later| Err(Hazard::Race { address, earlier, later });
        assert_eq!(run(&mut order, 1, 8..12, false), race(8, 0, 1));
        order.wait(2, &written);
        assert_eq!(run(&mut order, 2, 0..4, false), Ok(()));
        order.observe(&written);
        assert_eq!(run(&mut order, 3, 12..16, true), Ok(()));
        assert_eq!(run(&mut order, 3, 2..6, true), race(2, 2, 3));
        assert!(order.release(0..16).is_err());
    }

    #[test]
    fn a_gap_in_what_was_written_is_found() {
        let mut order = HappensBefore::default();
        run(&mut order, 0, 0..4, true).unwrap();
        run(&mut order, 0, 8..12, true).unwrap();
        assert_eq!(
            run(&mut order, 0, 0..12, false),
            Err(Hazard::Unwritten { address: 4, reader: 0 })
        );
    }
}
