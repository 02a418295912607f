//! Turns a call into a message: the work, and the fence that it waits for.

use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::buffers::State;
use super::{Class, DeviceState, Ledger};
use crate::buffer::Region;
use crate::fence::Part;
use crate::mailbox::{Access, Extras, Header, Mode, Operation, Payload};
use crate::timeline::{GateSet, Point, TimelineRef, Wait};
use crate::{Error, ErrorKind, Fence, Result, invoke};

/// One buffer argument of a call.
#[derive(Clone, Copy)]
pub struct Use<'a> {
    pub(crate) region: &'a Region,
    pub(crate) mode: Mode,
    pub(crate) element_bytes: u32,
}

/// The buffer arguments of a call, in order.
pub type Uses<'a> = SmallVec<[Use<'a>; 12]>;

impl Use<'_> {
    #[inline]
    fn range(&self) -> Range<u64> {
        self.region.offset..self.region.offset + self.region.bytes
    }
}

/// An operation whose arguments are on `self`'s device, or on `other`.
pub(crate) struct Submission<'a> {
    pub name: &'static str,
    pub class: Class,
    /// The lane of the user's stream.
    pub lane: Option<usize>,
    pub uses: &'a [Use<'a>],
    pub other: Option<&'a DeviceState>,
    /// Host memory that the operation holds until it completes.
    pub staged_bytes: u64,
    pub after: &'a Fence,
    pub extras: Option<Box<Extras>>,
}

/// The one or two ledgers that a submission holds.
struct Held<'a> {
    own: (&'a DeviceState, &'a mut Ledger),
    other: Option<(&'a DeviceState, &'a mut Ledger)>,
}

impl Held<'_> {
    #[inline]
    fn owner_of(&mut self, argument: &Use<'_>) -> (&DeviceState, &mut Ledger) {
        match &mut self.other {
            Some((device, ledger)) if device.index == argument.region.device().index => {
                (device, ledger)
            }
            _ => (self.own.0, self.own.1),
        }
    }
}

enum Attempt {
    Sent(Arc<crate::timeline::Timeline>, u64),
    /// The lane is full until this resolves.
    Full(Fence),
}

impl DeviceState {
    /// Enqueues an operation. It blocks only while its lane is full.
    ///
    /// # Safety
    /// On success the payload's work has been moved.
    #[track_caller]
    pub unsafe fn submit(
        &self,
        submission: &mut Submission<'_>,
        payload: &Payload<'_>,
    ) -> Result<Fence> {
        self.home.check_caller()?;
        let is_invoked = invoke::is_inside();
        let mut after = SmallVec::<[Wait; 4]>::new();
        if is_invoked || !submission.after.is_empty() {
            self.explicit_waits(submission, &mut after)?;
        }
        loop {
            let attempt = {
                let lower = submission
                    .other
                    .filter(|other| other.index < self.index)
                    .map(DeviceState::lock);
                let mut own = self.lock();
                let mut other = lower.or_else(|| submission.other.map(DeviceState::lock));
                let other = submission.other.zip(other.as_deref_mut());
                // SAFETY: the work is moved only when it is sent, which ends the loop.
                unsafe {
                    Held { own: (self, &mut own), other }.try_send(submission, &after, payload)
                }?
            };
            match attempt {
                Attempt::Sent(timeline, value) => {
                    if is_invoked {
                        invoke::note(&timeline, value);
                    }
                    return Ok(Fence::point(timeline, value));
                }
                Attempt::Full(room) => self.wait_for_room(&room, submission.name)?,
            }
        }
    }

    /// Sorts the fences that the user gave into those for the device and those for the actor.
    #[track_caller]
    fn explicit_waits(
        &self,
        submission: &mut Submission<'_>,
        waits: &mut SmallVec<[Wait; 4]>,
    ) -> Result<()> {
        for fence in [submission.after, &invoke::enclosing_waits(&self.home)] {
            fence.for_each_part(&self.home, &mut |part| match part {
                Part::Stream(run) => {
                    // SAFETY: it is a stream of this runtime.
                    let point = Point {
                        timeline: unsafe { TimelineRef::new(&run.timeline) },
                        value: run.last,
                    };
                    waits.push(Wait { point, inputs: run.last + 1 - run.first });
                }
                Part::Host(fence) => {
                    submission.extras.get_or_insert_default().host_waits.push(fence.clone())
                }
            })?;
        }
        Ok(())
    }

    #[cold]
    #[track_caller]
    fn wait_for_room(&self, room: &Fence, name: &str) -> Result<()> {
        let patience = self.home.stall_timeout;
        while room.settle(Instant::now().checked_add(patience)).is_err() {
            if let Some(gate) = room.gates().first() {
                let index = self.index;
                let why = format!(
                    "`{name}` has waited {patience:?} for room on a full stream of device {index}, which is held: {gate}"
                );
                return Err(Error::here(ErrorKind::Stalled, why));
            }
        }
        Ok(())
    }
}

impl Held<'_> {
    /// Changes nothing unless it sends the operation.
    #[inline]
    #[track_caller]
    unsafe fn try_send(
        mut self,
        submission: &mut Submission<'_>,
        after: &[Wait],
        payload: &Payload<'_>,
    ) -> Result<Attempt> {
        self.own.1.check_open()?;
        if let Some((_, other)) = &self.other {
            other.check_open()?;
        }
        let mut gates = GateSet::default();
        let has_first_use = self.gather(submission, after, &mut gates)?;

        let lanes = &mut self.own.1.lanes;
        let (index, limits) = (
            submission.lane.unwrap_or_else(|| lanes.choose(submission.class, &gates)),
            lanes.limits,
        );
        if let Some(room) = lanes.get(index).blocker(submission.staged_bytes, limits) {
            return Ok(Attempt::Full(room));
        }
        let point = lanes.get(index).next_point();
        if has_first_use {
            self.place_first_uses(submission.uses, point.timeline);
        }
        for argument in submission.uses.iter().filter(|argument| argument.region.bytes > 0) {
            let allocation =
                &mut self.owner_of(argument).1.buffers.allocations[argument.region.key];
            allocation.ranges.note(argument.range(), argument.mode, point);
        }
        if !gates.is_empty() {
            point.timeline.gates.add(point.value, gates);
        }

        let Ledger { lanes, waits, accesses, .. } = self.own.1;
        let lane = lanes.get(index);
        lane.stage(point.value, submission.staged_bytes);
        let header = Header {
            name: submission.name,
            site: Location::caller(),
            extras: submission.extras.take(),
        };
        let is_needed = |wait: &Wait| {
            let is_foreign = wait.point.timeline != point.timeline;
            if is_foreign {
                wait.point.timeline.demand(wait.point.value);
            }
            is_foreign || wait.inputs > 0
        };
        // SAFETY: the caller gives up the work.
        unsafe { Operation::send(&mut lane.writer, header, payload, accesses, waits, is_needed) };
        let timeline = Arc::clone(&lane.timeline);
        lanes.sent(index);
        Ok(Attempt::Sent(timeline, point.value))
    }

    /// Fills the scratch lists and `gates`, and says whether an argument has an unwritten part.
    #[inline]
    #[track_caller]
    fn gather(
        &mut self,
        submission: &Submission<'_>,
        after: &[Wait],
        gates: &mut GateSet,
    ) -> Result<bool> {
        let Ledger { waits, accesses, buffers, .. } = &mut *self.own.1;
        waits.clear();
        accesses.clear();
        let mut has_first_use = false;
        let allocation_of = |argument: &Use<'_>| match &self.other {
            Some((device, ledger)) if device.index == argument.region.device().index => {
                &ledger.buffers.allocations[argument.region.key]
            }
            _ => &buffers.allocations[argument.region.key],
        };
        for (position, argument) in submission.uses.iter().enumerate() {
            let Region { offset, bytes, .. } = *argument.region;
            let mut access = Access { slot: None, offset, bytes, is_first: false };
            if bytes > 0 {
                let allocation = allocation_of(argument);
                if let Some(gap) = allocation.ranges.hazards(argument.range(), argument.mode, waits)
                {
                    if argument.mode != Mode::Overwrite {
                        return Err(unwritten(submission.name, position, argument, gap));
                    }
                    (access.is_first, has_first_use) = (true, true);
                }
                if let State::Placed { slot, .. } = allocation.state {
                    access.slot = Some(slot);
                }
            }
            accesses.push(access);
        }
        if !after.is_empty() {
            waits.extend_from_slice(after);
        }
        for Wait { point, .. } in waits.iter() {
            point.timeline.gates.collect(point.value, None, gates);
        }
        for fence in submission.extras.iter().flat_map(|extras| &extras.host_waits) {
            fence.collect_gates(gates);
        }
        // Only a request that the actor answered can have been given gated memory.
        for (argument, _) in submission
            .uses
            .iter()
            .zip(&*accesses)
            .filter(|(_, access)| has_first_use && access.is_first)
        {
            let allocation = allocation_of(argument);
            if let State::Placed { slot, is_answered: true, .. } = allocation.state {
                // SAFETY: it is answered, and the argument keeps it from being freed.
                for point in unsafe { slot.get() }.inherited.iter() {
                    point.timeline.gates.collect(point.value, Some(allocation.site), gates);
                }
            }
        }
        Ok(has_first_use)
    }

    /// A first use waits for its buffer's place in the memory timeline.
    #[inline]
    fn place_first_uses(&mut self, uses: &[Use<'_>], user: TimelineRef) {
        for (position, argument) in uses.iter().enumerate() {
            if self.own.1.accesses[position].is_first {
                let (device, ledger) = self.owner_of(argument);
                let (slot, placed) = ledger.place(argument.region.key, Some(user), &device.pool);
                self.own.1.accesses[position].slot = Some(slot);
                self.own.1.waits.push(Wait::order(placed));
            }
        }
    }
}

#[cold]
#[track_caller]
fn unwritten(name: &str, position: usize, argument: &Use<'_>, gap: Range<u64>) -> Error {
    let element_bytes = u64::from(argument.element_bytes);
    let start = (gap.start - argument.region.offset) / element_bytes;
    let end = (gap.end - argument.region.offset).div_ceil(element_bytes);
    let hint = match argument.mode {
        Mode::Update => "; if it only writes them, declare it `&out [T]` or pass `write_only()`",
        _ => "",
    };
    let number = position + 1;
    let why = format!(
        "`{name}` reads elements {start}..{end} of its buffer argument {number}, which nothing has written{hint}"
    );
    Error::here(ErrorKind::Unwritten, why)
}
