//! The callers' record of each buffer, from its admission to its free.

use std::borrow::Cow;

use fencework_devices::MemoryKind;
use slab::Slab;

use super::accounts::Account;
use super::frees::{Frees, Leaving};
use super::ranges::{Ranges, Span};
use super::report::Census;
use super::{DeviceState, Ledger, Use};
use crate::error::Site;
use crate::mailbox::{Mode, Request, SlotRef, SlotStore};
use crate::pool::{Need, Past, Room, StreamName};
use crate::timeline::{Point, Points};
use crate::trace::{Event, Track};

pub(super) struct Allocation {
    pub ranges: Ranges,
    pub users: Users,
    pub state: State,
    pub kind: MemoryKind,
    pub site: Site,
    pub label: Option<Box<Cow<'static, str>>>,
    /// Of the elements, and of the block, which is padded.
    pub used_bytes: u64,
    pub bytes: u64,
    /// The buffers that are parts of it.
    pub owners: usize,
}

#[derive(Clone, Copy)]
pub(super) enum State {
    /// Admitted, and at this index of `unplaced`. An empty buffer needs no block, and is not listed.
    Unplaced(Option<usize>),
    /// Sent to the pool as the request `at`. If `is_answered`, its slot can be read.
    Placed { slot: SlotRef, at: Point, is_answered: bool },
    /// It stands for a storage of a graph, by the recording's number and its own. It has no block.
    Recorded((u64, u32)),
}

/// The stream whose later work follows every use of a buffer so far, if there is one. The ranges
/// know that too, but forget what has completed, and so would answer by the devices' progress.
///
/// It holds the stream's name, above a bit that is clear just after a write of the whole.
#[derive(Clone, Copy, Default)]
pub(super) struct Users(u64);

impl Users {
    #[inline(always)]
    pub fn note(&mut self, StreamName(name): StreamName, is_whole_write: bool) {
        let follows_all = self.0 & 1 == 0 || self.0 >> 1 == name;
        self.0 =
            if is_whole_write { name << 1 } else { if follows_all { name << 1 | 1 } else { 1 } };
    }

    fn sole(self) -> Option<StreamName> {
        (self.0 > 1).then_some(StreamName(self.0 >> 1))
    }
}

/// What the short way to submit needs of an argument.
pub(super) struct Known<'a> {
    pub slot: SlotRef,
    pub span: &'a mut Span,
    pub users: &'a mut Users,
    pub is_whole_write: bool,
}

#[derive(Default)]
pub(super) struct Buffers {
    pub allocations: Slab<Allocation>,
    unplaced: Vec<usize>,
    slots: SlotStore,
    frees: Frees,
    /// By kind.
    pub accounts: [Account; MemoryKind::COUNT],
    pub census: Census,
    track: Option<Track>,
}

impl Buffers {
    pub fn new(track: Option<Track>) -> Self {
        Self { track, ..Self::default() }
    }

    #[inline(always)]
    fn note(&self, event: impl FnOnce(u64) -> Event) {
        if let Some(track) = &self.track {
            track.note(event);
        }
    }

    fn label(&mut self, key: usize, label: Cow<'static, str>) {
        self.note(|time| Event::Labelled { key, label: label.clone(), time });
        let allocation = &mut self.allocations[key];
        self.census.remove(allocation);
        allocation.label = Some(Box::new(label));
        self.census.add(allocation);
    }

    /// `None` unless the buffer has been used with just this range before.
    #[inline(always)]
    pub fn known(&mut self, argument: &Use<'_>) -> Option<Known<'_>> {
        let Allocation { state: State::Placed { slot, .. }, ranges, users, used_bytes, .. } =
            self.allocations.get_mut(argument.region.key)?
        else {
            return None;
        };
        let is_whole_write = argument.mode != Mode::Read && argument.region.bytes == *used_bytes;
        Some(Known { slot: *slot, span: ranges.exactly(argument.range())?, users, is_whole_write })
    }

    #[inline(always)]
    pub fn is_fresh(&self, argument: &Use<'_>) -> bool {
        matches!(
            self.allocations.get(argument.region.key),
            Some(Allocation { state: State::Unplaced(_), .. })
        )
    }

    /// Makes the record of an unwritten buffer, and returns its key.
    #[inline]
    pub fn add(&mut self, kind: MemoryKind, used_bytes: u64, bytes: u64, site: Site) -> usize {
        let index = (bytes > 0).then_some(self.unplaced.len());
        let key = self.allocations.insert(Allocation {
            ranges: Ranges::Unwritten,
            users: Users::default(),
            state: State::Unplaced(index),
            kind,
            site,
            label: None,
            used_bytes,
            bytes,
            owners: 1,
        });
        self.census.add(&self.allocations[key]);
        if index.is_some() {
            self.unplaced.push(key);
        }
        self.accounts[kind as usize].live += bytes;
        self.note(|time| Event::Allocated { key, kind, bytes, site, time });
        key
    }

    pub fn pending_bytes(&mut self, kind: MemoryKind) -> u64 {
        self.frees.pending_bytes(kind, &mut self.slots.vacant)
    }

    pub fn ungated_uses(&mut self) -> Points {
        self.frees.ungated_uses(&mut self.slots.vacant)
    }

    fn unlist(&mut self, index: Option<usize>) {
        let Some(index) = index else { return };
        self.unplaced.swap_remove(index);
        if let Some(&moved) = self.unplaced.get(index) {
            self.allocations[moved].state = State::Unplaced(Some(index));
        }
    }
}

impl Ledger {
    /// Sends the pool every buffer that has not been used yet.
    pub(super) fn place_admitted(&mut self, except: Option<usize>) {
        for key in self.buffers.unplaced.clone() {
            if Some(key) != except {
                self.place(key, Need::ADMITTED);
            }
        }
    }

    /// Asks the pool for the buffer's block, unless that has been done.
    #[inline]
    pub(super) fn place(&mut self, key: usize, need: Need) -> (SlotRef, Point) {
        self.place_with(key, |slot, &Allocation { kind, bytes, site, .. }| Request::Place {
            slot,
            kind,
            bytes,
            need,
            site,
        })
    }

    #[inline]
    pub(super) fn place_with(
        &mut self,
        key: usize,
        request: impl FnOnce(SlotRef, &Allocation) -> Request,
    ) -> (SlotRef, Point) {
        match self.buffers.allocations[key].state {
            State::Placed { slot, at, .. } => (slot, at),
            State::Recorded(_) => unreachable!("no operation on it is accepted"),
            State::Unplaced(index) => {
                self.report_open_gates();
                let buffers = &mut self.buffers;
                buffers.unlist(index);
                let (slot, allocation) = (buffers.slots.take(), &mut buffers.allocations[key]);
                let at = self.lanes.request(request(slot, allocation));
                allocation.state = State::Placed { slot, at, is_answered: false };
                (slot, at)
            }
        }
    }

    /// Tells the pools which frees have ceased to be gated.
    #[inline]
    pub(super) fn report_open_gates(&mut self) {
        let lanes = &mut self.lanes;
        self.buffers
            .frees
            .take_ungated(|kind, number| _ = lanes.request(Request::Ungate { kind, number }));
    }
}

impl DeviceState {
    /// The buffer gains `more` owners, each of which will release it.
    pub fn share(&self, key: usize, more: usize) {
        if !self.home.is_forked() {
            self.lock().buffers.allocations[key].owners += more;
        }
    }

    /// Has the pool place a new buffer now, and rather grow `slack` past its peak than make it wait.
    pub fn place_with_slack(&self, key: usize, slack: usize) {
        let (mut ledger, slack_kib) = (self.lock(), u32::try_from(slack >> 10).unwrap_or(u32::MAX));
        if !ledger.is_closed && matches!(ledger.buffers.allocations[key].state, State::Unplaced(_))
        {
            ledger.place(key, Need { slack_kib, ..Need::ADMITTED });
        }
    }

    pub fn label(&self, key: usize, label: Cow<'static, str>) {
        if !self.home.is_forked() {
            self.lock().buffers.label(key, label);
        }
    }

    pub fn pass_label(&self, from: usize, to: usize) {
        let buffers = &mut self.lock().buffers;
        buffers.allocations[from]
            .label
            .clone()
            .into_iter()
            .for_each(|label| buffers.label(to, *label));
    }

    /// An owner is gone. With the last, the pool is sent the block, and the fence of all its uses.
    #[inline]
    pub fn release(&self, key: usize) {
        if self.home.is_forked() {
            return;
        }
        let mut guard = self.lock();
        let Ledger { buffers, lanes, is_closed, .. } = &mut *guard;
        let allocation = &mut buffers.allocations[key];
        allocation.owners -= 1;
        if allocation.owners > 0 {
            return;
        }
        buffers.census.remove(allocation);
        let Allocation { kind, bytes, .. } = *allocation;
        let account = &mut buffers.accounts[kind as usize];
        account.live -= bytes;
        match allocation.state {
            State::Unplaced(index) => {
                let charge =
                    self.geometry(kind).map_or(Room::default(), |geometry| geometry.charge(bytes));
                account.promised = account.promised.minus(charge);
                buffers.unlist(index);
            }
            State::Placed { slot, is_answered, .. } if !*is_closed => {
                let (mut uses, user) = (allocation.ranges.uses(), allocation.users.sole());
                if is_answered && uses.is_empty() {
                    // SAFETY: it is answered, and its free has yet to be sent.
                    uses = Points::clone(&unsafe { slot.get() }.inherited);
                }
                let gated = buffers.frees.add(
                    Leaving { slot, kind, bytes, uses: uses.clone() },
                    &mut buffers.slots.vacant,
                );
                lanes.request(Request::Free { slot, kind, past: Past { uses, user, gated } });
            }
            State::Placed { .. } | State::Recorded(_) => {}
        }
        buffers.allocations.remove(key);
        buffers.note(|time| Event::Freed { key, time });
    }
}
