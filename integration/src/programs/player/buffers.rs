//! The moves that make, divide and choose buffers.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use fastrand::Rng;
use fencework::{Buffer, MemoryKind, Slice, SliceMut, View};

use super::{Argument, Player};
use crate::programs::gates::{Mask, PARTNERS};
use crate::programs::log::{Action, Entry, Part, SHARED, Tally, failure};
use crate::programs::oracle::{surely_fits, units};
use crate::programs::program::UNIT_LEN;

pub(super) struct Allocation {
    pub device: usize,
    pub kind: MemoryKind,
    pub len: usize,
    /// Another library's memory does not count toward the capacity.
    pub is_foreign: bool,
    pub owners: usize,
    /// The gates that may hold any of its uses.
    pub mask: Mask,
}

impl Allocation {
    pub fn new(device: usize, kind: MemoryKind, len: usize) -> Self {
        Self { device, kind, len, is_foreign: false, owners: 1, mask: 0 }
    }
}

pub(super) enum Memory {
    Own(Buffer<u64>),
    /// The view of a borrow that is under way. The player removes it before that borrow ends.
    Borrowed(NonNull<View<u64>>),
}

impl Deref for Memory {
    type Target = View<u64>;

    fn deref(&self) -> &View<u64> {
        match self {
            Self::Own(buffer) => buffer,
            // SAFETY: the borrow is under way, and this is its only way to the view.
            Self::Borrowed(view) => unsafe { view.as_ref() },
        }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut View<u64> {
        match self {
            Self::Own(buffer) => buffer,
            // SAFETY: the borrow is under way, and this is its only way to the view.
            Self::Borrowed(view) => unsafe { view.as_mut() },
        }
    }
}

/// A buffer that the thread may write, and which elements of its allocation it has.
pub(super) struct Owned {
    pub memory: Memory,
    pub part: Part,
}

impl Owned {
    pub fn slice(&self, part: &Part) -> Slice<'_, u64> {
        self.memory.slice(part.within(&self.part)).expect("the buffer has that part")
    }

    pub fn slice_mut(&mut self, part: &Part) -> SliceMut<'_, u64> {
        self.memory.slice_mut(part.within(&self.part)).expect("the buffer has that part")
    }
}

impl Player<'_> {
    /// Some buffers are left unwritten, so that reads of them are refused.
    pub(super) fn allocate_and_write(
        &mut self,
        random: &mut Rng,
        device: usize,
        value: u64,
    ) -> Option<()> {
        let is_empty = random.u8(..32) == 0;
        let len = if is_empty { 0 } else { random.usize(1..=self.table.program.len_max) };
        let (index, part) = self.allocate(random, device, len)?;
        let action = random.choice([Action::Fill, Action::Write, Action::Fill, Action::Write])?;
        if random.u8(..6) > 0 {
            self.operate(random, device, action(value, part), &[index]);
        }
        Some(())
    }

    pub(super) fn allocate(
        &mut self,
        random: &mut Rng,
        device: usize,
        len: usize,
    ) -> Option<Argument> {
        use MemoryKind::{Device, HostVisible, Managed, Pinned, Registered};
        let other = [Pinned, Pinned, Registered, HostVisible, Managed][random.usize(..5)];
        let kind = if random.u8(..8) < self.table.program.other_kinds { other } else { Device };
        let index = self.allocate_in(random, kind, device, len)?;
        Some((Some(index), self.owned[index].part.clone()))
    }

    /// Returns the new buffer's index, or `None` if there is no room.
    pub(super) fn allocate_in(
        &mut self,
        random: &mut Rng,
        kind: MemoryKind,
        device: usize,
        len: usize,
    ) -> Option<usize> {
        let padded = (units(len) * self.table.program.unit_bytes / 8) as usize;
        let is_padded = kind == MemoryKind::Device && padded > len + UNIT_LEN;
        let padding = if is_padded { padded - len } else { 0 };
        let before = padding * random.usize(..2);
        let block = match kind {
            MemoryKind::Registered => {
                self.device(device).register(vec![0; len]).map_err(Into::into)
            }
            _ => self.device(device).alloc_in(kind, len + padding),
        };
        let live = self.tally(device, |other| other.owners > 0);
        let outcome = block.as_ref().map(drop).map_err(failure);
        self.log.push(Entry::Alloc { device, kind, len, live, outcome });
        let pieces = block.ok()?.split([before, len, padding - before]);
        let buffer = pieces.expect("the lengths add up").swap_remove(1);
        let mask = self.inherited_gates(device, kind, len);
        let allocation = Allocation { mask, ..Allocation::new(device, kind, len) };
        Some(self.own(Memory::Own(buffer), allocation))
    }

    /// A new buffer may inherit a dropped one's gates only where no ungated memory may suffice.
    fn inherited_gates(&self, device: usize, kind: MemoryKind, len: usize) -> Mask {
        let closed = self.gates.closed() | PARTNERS;
        let taken = self.tally(device, |other| other.owners > 0 || other.mask & closed != 0);
        if kind != MemoryKind::Device || surely_fits(self.table.program, taken, len) {
            return 0;
        }
        let is_freed = |other: &&Allocation| other.device == device && other.owners == 0;
        self.allocations.iter().filter(is_freed).fold(0, |mask, other| mask | other.mask)
    }

    /// Counts some of this thread's blocks in the pool of a device's own memory.
    fn tally(&self, device: usize, is_counted: impl Fn(&Allocation) -> bool) -> Tally {
        let mut tally = Tally::default();
        for other in self.allocations.iter().filter(|other| other.device == device) {
            let is_pooled = other.kind == MemoryKind::Device && !other.is_foreign;
            if is_pooled && other.len > 0 && is_counted(other) {
                tally.blocks += 1;
                tally.units += units(other.len);
            }
        }
        tally
    }

    /// Adds the next allocation, and returns the index of the buffer that has all of it.
    pub(super) fn own(&mut self, memory: Memory, allocation: Allocation) -> usize {
        let part = Part { allocation: self.allocations.len(), range: 0..allocation.len };
        self.allocations.push(allocation);
        self.owned.push(Owned { memory, part });
        self.owned.len() - 1
    }

    /// Removes an owned buffer, unless it is borrowed.
    pub(super) fn take_buffer(&mut self, index: usize) -> Option<(Buffer<u64>, Part)> {
        let Owned { memory, part } = self.owned.swap_remove(index);
        if let Memory::Own(buffer) = memory {
            return Some((buffer, part));
        }
        self.owned.push(Owned { memory, part });
        None
    }

    pub(super) fn drop_buffer(&mut self, random: &mut Rng) -> Option<()> {
        let (_, part) = self.take_buffer(random.choice(0..self.owned.len())?)?;
        self.allocations[part.allocation].owners -= 1;
        self.note(format!("drop {part:?}"));
        Some(())
    }

    pub(super) fn split(&mut self, random: &mut Rng) -> Option<()> {
        let (buffer, part) = self.take_buffer(random.choice(0..self.owned.len())?)?;
        let Part { allocation, range } = part;
        let middle = random.usize(range.start..=range.end);
        let ranges = [range.start..middle, middle..range.end];
        let buffers = buffer.split(ranges.iter().map(Range::len)).expect("the lengths add up");
        for (buffer, range) in buffers.into_iter().zip(ranges) {
            let part = Part { allocation, range };
            self.owned.push(Owned { memory: Memory::Own(buffer), part });
        }
        self.allocations[allocation].owners += 1;
        Some(())
    }

    pub(super) fn join(&mut self) -> Option<()> {
        let are_neighbours = |[front, back]: &[Owned; 2]| {
            front.part.allocation == back.part.allocation
                && front.part.range.end == back.part.range.start
        };
        let index = self.owned.array_windows().position(are_neighbours)?;
        let mut part = self.owned[index].part.clone();
        part.range.end = self.owned[index + 1].part.range.end;
        let halves = self.owned.drain(index..index + 2).map(|half| match half.memory {
            Memory::Own(buffer) => buffer,
            Memory::Borrowed(_) => unreachable!("borrowed memory is never split"),
        });
        let joined = Buffer::join(halves.collect()).expect("they are neighbours");
        self.allocations[part.allocation].owners -= 1;
        self.owned.push(Owned { memory: Memory::Own(joined), part });
        Some(())
    }

    /// The whole of a buffer, or half the time a part of it.
    pub(super) fn narrow(random: &mut Rng, whole: Part) -> Part {
        if random.bool() {
            return whole;
        }
        let Part { allocation, range } = whole;
        let start = random.usize(range.start..=range.end);
        let end = random.usize((start + 1).min(range.end)..=range.end);
        Part { allocation, range: start..end }
    }

    /// Something to read: on `device` if one is given, and not the owned buffer `except`.
    pub(super) fn pick(
        &self,
        random: &mut Rng,
        device: Option<usize>,
        except: Option<usize>,
    ) -> Option<Argument> {
        let is_fit = |&index: &usize| {
            let part = &self.owned[index].part;
            Some(index) != except
                && !part.range.is_empty()
                && device.is_none_or(|device| device == self.device_of(part))
        };
        let index = random
            .choice(Vec::from_iter((0..self.owned.len()).filter(is_fit)))
            .filter(|_| random.u8(..8) > 0);
        let shared = Part {
            allocation: device.unwrap_or(random.usize(..self.table.shared.len())),
            range: 0..SHARED.len(),
        };
        let part =
            Self::narrow(random, index.map_or(shared, |index| self.owned[index].part.clone()));
        (!part.range.is_empty()).then_some((index, part))
    }
}
