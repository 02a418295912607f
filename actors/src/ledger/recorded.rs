//! What graphs need of a ledger.

use std::borrow::Cow;
use std::ops::Range;
use std::panic::Location;

use fencework_devices::MemoryKind;

use super::buffers::State;
use super::{DeviceState, Use, ordinal_buffer};
use crate::buffer::Region;
use crate::mailbox::Mode;
use crate::pool::{CAPACITY_MAX, Need};
use crate::{Error, ErrorKind, Result};

impl DeviceState {
    /// Makes the record of a buffer that stands for a recording's storage, and returns its key.
    #[track_caller]
    pub fn allocate_recorded(
        &self,
        kind: MemoryKind,
        bytes: u128,
        storage: (u64, u32),
    ) -> Result<usize> {
        self.check_open()?;
        if self.geometry(kind).is_none() {
            return Err(self.no_such_pool(kind));
        } else if bytes > CAPACITY_MAX.into() {
            return Err(self.out_of_memory(kind, bytes, None));
        }
        let buffers = &mut self.lock().buffers;
        let key = buffers.add(kind, bytes as u64, 0, Location::caller());
        buffers.allocations[key].state = State::Recorded(storage);
        Ok(key)
    }

    /// The storage that a buffer stands for, and its label.
    pub fn describe(&self, key: usize) -> (Option<(u64, u32)>, Option<Cow<'static, str>>) {
        let allocation = &self.lock().buffers.allocations[key];
        let storage =
            if let State::Recorded(storage) = allocation.state { Some(storage) } else { None };
        (storage, allocation.label.as_deref().cloned())
    }

    /// Refuses any operation on the region. While it is a recording's, one could come only from a
    /// thread that the function has lent it to, and would run once and be missing from the graph.
    pub fn withhold(&self, region: &Region) {
        self.lock().withheld.push((region.key, region.range()));
    }

    pub fn stop_withholding(&self, region: &Region) {
        let entry = (region.key, region.range());
        let withheld = &mut self.lock().withheld;
        if let Some(index) = withheld.iter().rposition(|other| *other == entry) {
            withheld.remove(index);
        }
    }

    pub fn owners(&self, key: usize) -> usize {
        self.lock().buffers.allocations[key].owners
    }

    pub fn first_unwritten(&self, region: &Region) -> Option<Range<u64>> {
        let ledger = &mut *self.lock();
        ledger.waits.clear();
        let ranges = &ledger.buffers.allocations[region.key].ranges;
        ranges.hazards(region.range(), Mode::Read, &mut ledger.waits)
    }

    /// Has the pool find a buffer's pages now, and not at its first use.
    #[track_caller]
    pub fn take_pages(&self, key: usize) -> Result<()> {
        let mut ledger = self.lock();
        ledger.check_open()?;
        if ledger.buffers.allocations[key].bytes == 0 {
            return Ok(());
        }
        let slot = ledger.place(key, Need::ADMITTED).0;
        Self::catch_up(ledger)?;
        // SAFETY: the placement has been published, and the caller owns the buffer.
        unsafe { slot.get() }.failure.clone().map_or(Ok(()), Err)
    }
}

#[cold]
#[track_caller]
pub(super) fn check_not_withheld(
    withheld: &[(usize, Range<u64>)],
    name: &str,
    position: usize,
    argument: &Use<'_>,
) -> Result<()> {
    let used = argument.range();
    let overlaps = |range: &Range<u64>| range.start.max(used.start) < range.end.min(used.end);
    if withheld.iter().any(|(key, range)| *key == argument.region.key && overlaps(range)) {
        let buffer = ordinal_buffer(position);
        let why = format!(
            "the {buffer} of `{name}` is an argument of a graph that another thread is recording; submit all of a graph's work from that thread"
        );
        return Err(Error::here(ErrorKind::InvalidUse, why));
    }
    Ok(())
}
