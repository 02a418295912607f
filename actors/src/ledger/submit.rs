//! Turns any call into a message: the work, and the fence that it waits for.

use std::cell::Cell;
use std::ops::Range;
use std::panic::Location;

use smallvec::SmallVec;

use super::buffers::{Allocation, State};
use super::recorded::check_not_withheld;
use super::{Class, DeviceState, Ledger, LedgerGuard};
use crate::buffer::Region;
use crate::error::Site;
use crate::fence::Part;
use crate::mailbox::{Access, Draft, Extras, Header, Mode, Payload};
use crate::pacing::LINGER;
use crate::pool::{Gated, Need, StreamName};
use crate::queue::{Kept, wrong_device};
use crate::stall::{StallCheck, Waiter};
use crate::timeline::{Claim, Gate, GateSet, Point, TimelineRef, Wait};
use crate::{Error, ErrorKind, Fence, Result, invoke};

/// One buffer argument of a call.
pub struct Use<'a> {
    pub(crate) region: &'a Region,
    element_bytes: u32,
    pub(crate) alignment: u16,
    pub(crate) mode: Mode,
    /// Whether part of the range has been found unwritten.
    is_first: Cell<bool>,
}

/// The buffer arguments of a call, in order.
pub type Uses<'a> = SmallVec<Use<'a>, 12>;

impl<'a> Use<'a> {
    #[inline]
    pub(crate) fn new<T>(region: &'a Region, mode: Mode) -> Self {
        let (element_bytes, alignment) = (size_of::<T>() as u32, align_of::<T>() as u16);
        Self { region, element_bytes, alignment, mode, is_first: Cell::new(false) }
    }

    #[inline]
    pub(super) fn range(&self) -> Range<u64> {
        self.region.range()
    }
}

/// What a queue adds to each of its operations.
#[derive(Clone, Default)]
pub(crate) struct Terms {
    /// The lane of the user's stream.
    pub lane: Option<usize>,
    pub after: Fence,
    pub kept: Option<Kept>,
}

impl Terms {
    /// The call's lane, if that is known and the operation has nothing but its buffers to wait for.
    #[inline(always)]
    pub fn plain_lane(&self, call: &Call<'_>) -> Option<usize> {
        let is_plain = call.other.is_none()
            && call.staged_bytes == 0
            && !call.touches_host
            && call.gate.is_none()
            && self.after.is_empty()
            && self.kept.is_none();
        self.lane.or(call.class.fixed_lane()).filter(|_| is_plain)
    }
}

/// An operation, but for its work.
pub(crate) struct Call<'a> {
    pub name: &'static str,
    pub class: Class,
    pub uses: &'a [Use<'a>],
    /// The second device of a copy.
    pub other: Option<&'a DeviceState>,
    /// Host memory that the operation holds until it completes.
    pub staged_bytes: u64,
    pub touches_host: bool,
    /// It cannot end before this has resolved, though it does not wait for it to start.
    pub gate: Option<&'a Fence>,
}

impl<'a> Call<'a> {
    #[inline]
    pub fn new(name: &'static str, class: Class, uses: &'a [Use<'a>]) -> Self {
        Self { name, class, uses, other: None, staged_bytes: 0, touches_host: false, gate: None }
    }
}

/// What an operation has besides its buffers.
#[derive(Default)]
struct Additions {
    waits: SmallVec<Wait, 4>,
    extras: Option<Box<Extras>>,
}

struct Submission<'a> {
    device: &'a DeviceState,
    ledger: &'a mut Ledger,
    /// The ledger of the call's second device.
    other: Option<&'a mut Ledger>,
    call: &'a Call<'a>,
}

/// Why an operation was not sent.
enum Refusal {
    Misuse(Error),
    /// The lane is full until this resolves.
    Full(Box<Fence>),
}

impl DeviceState {
    /// Enqueues an operation. It blocks only while its lane is full.
    ///
    /// # Safety
    /// On success the payload's work has been moved.
    #[track_caller]
    pub unsafe fn submit(
        &self,
        call: &Call<'_>,
        terms: &Terms,
        payload: Payload<'_>,
    ) -> Result<Fence> {
        self.home.check_caller()?;
        let mut additions = Additions::default();
        if invoke::has_waits()
            || !terms.after.is_empty()
            || terms.kept.is_some()
            || call.touches_host
        {
            self.find_additions(call, terms, &mut additions)?;
        }
        loop {
            let sent = {
                let (mut ledger, mut other) = self.lock_with(call.other);
                let submission = Submission {
                    device: self,
                    ledger: &mut ledger,
                    other: other.as_deref_mut(),
                    call,
                };
                // SAFETY: the work is moved only when it is sent, which ends the loop.
                let sent = unsafe { submission.try_send(terms.lane, &mut additions, payload) };
                ledger.unlock_with(other);
                sent
            };
            match sent {
                Ok((claim, value)) => {
                    invoke::note_operation(&claim, value);
                    return Ok(Fence::claimed(claim, value));
                }
                Err(Refusal::Misuse(error)) => return Err(error),
                Err(Refusal::Full(room)) => self.wait_for_room(&room, call.name)?,
            }
        }
    }

    #[inline(always)]
    fn lock_with<'a>(
        &'a self,
        other: Option<&'a Self>,
    ) -> (LedgerGuard<'a>, Option<LedgerGuard<'a>>) {
        let lower = other.filter(|other| other.index < self.index).map(Self::lock);
        (self.lock(), lower.or_else(|| other.map(Self::lock)))
    }

    /// Whether the operation would wait for a semaphore. Nothing is sent.
    ///
    /// # Errors
    /// The misuse that [`submit`](Self::submit) would return.
    #[track_caller]
    pub fn would_be_gated(&self, call: &Call<'_>, terms: &Terms) -> Result<bool> {
        self.home.check_caller()?;
        let mut additions = Additions::default();
        self.find_additions(call, terms, &mut additions)?;
        let (ledger, other) = &mut self.lock_with(call.other);
        let is_held = terms.lane.is_some_and(|lane| ledger.lanes.get(lane).next_point().is_gated());
        let mut submission = Submission { device: self, ledger, other: other.as_deref_mut(), call };
        submission.find_waits(&additions)?;
        Ok(is_held || !submission.find_gates(None, additions.extras.as_deref()).is_empty())
    }

    /// Sorts the fences that the user gave into those for the device and those for the actor.
    #[inline(never)]
    #[track_caller]
    fn find_additions(
        &self,
        call: &Call<'_>,
        terms: &Terms,
        Additions { waits, extras }: &mut Additions,
    ) -> Result<()> {
        if terms.kept.is_some() || call.touches_host {
            let (kept, touches_host) = (terms.kept.clone(), call.touches_host);
            *extras = Some(Box::new(Extras { host_waits: Vec::new(), kept, touches_host }));
        }
        for fence in [&terms.after, &invoke::enclosing_waits(&self.home)] {
            fence.for_each_part(&self.home, &mut |part| match part {
                Part::Stream(run) => {
                    // SAFETY: it is a stream of this runtime.
                    let timeline = unsafe { TimelineRef::new(&run.timeline) };
                    let point = Point { timeline, value: run.last };
                    waits.push(Wait { point, inputs: run.last + 1 - run.first });
                }
                Part::Host(fence) => extras.get_or_insert_default().host_waits.push(fence),
            })?;
        }
        Ok(())
    }

    #[cold]
    #[track_caller]
    fn wait_for_room(&self, room: &Fence, name: &str) -> Result<()> {
        let patience = self.home.stall_timeout.max(LINGER);
        let mut check = StallCheck::new(Waiter::Submitter);
        while room.settle(Some(patience)).is_err() {
            if let Some(cause) = check.cause(room, &self.home) {
                let index = self.index;
                let why = format!(
                    "`{name}` has waited {patience:?} for room on a full stream of device {index}, which is held: {cause}"
                );
                return Err(room.explained(&Error::here(ErrorKind::Stalled, why)));
            }
        }
        Ok(())
    }
}

impl Submission<'_> {
    /// Returns the operation's claim and value. It changes nothing unless it sends the operation.
    ///
    /// # Safety
    /// On success the payload's work has been moved.
    #[inline]
    #[track_caller]
    unsafe fn try_send(
        mut self,
        lane: Option<usize>,
        additions: &mut Additions,
        payload: Payload<'_>,
    ) -> Result<(Claim, u64), Refusal> {
        let call = self.call;
        self.find_waits(additions).map_err(Refusal::Misuse)?;
        let known = lane.or(call.class.fixed_lane());
        let own = known.map(|lane| self.ledger.lanes.get(lane).next_point().timeline);
        let mut gates = self.find_gates(own, additions.extras.as_deref());
        call.gate
            .into_iter()
            .for_each(|fence| gates.add(Gate { fence: fence.clone(), through: None }));

        let lanes = &mut self.ledger.lanes;
        let index = match known {
            Some(index) => index,
            None => lanes.choose_for_transfer(call.class, &gates).map_err(Refusal::Misuse)?,
        };
        let lane = lanes.admit(index, call.staged_bytes).map_err(Refusal::Full)?;
        let (point, stream) = (lane.next_point(), lane.name);
        if !gates.is_empty() {
            point.timeline.gates.add(point.value, &gates);
        }
        // SAFETY: the caller gives up the work. Each use adds one access, and at most one wait to
        // those found. In between, only the memory lane is written to.
        unsafe {
            let waits_max = self.ledger.waits.len() + call.uses.len();
            let mut draft = Draft::new(&mut lane.writer, payload, call.uses.len(), waits_max);
            for argument in call.uses {
                draft.add_access(self.note(argument, point, stream, known.is_some()));
            }
            for &wait in self.ledger.waits.iter() {
                draft.add_wait(wait, (!call.touches_host).then_some(point.timeline));
            }
            let header = Header {
                name: call.name,
                site: Location::caller(),
                extras: additions.extras.take(),
                class: call.class,
                other: call.other.map(|other| other.index as u16),
            };
            draft.send(&mut self.ledger.lanes.get(index).writer, header);
        }
        self.ledger.lanes.sent(index);
        Ok((self.ledger.lanes.claim(index, point.value), point.value))
    }

    #[inline]
    #[track_caller]
    fn find_waits(&mut self, additions: &Additions) -> Result<()> {
        self.ledger.check_open()?;
        if let Some(other) = &self.other {
            other.check_open()?;
        }
        self.find_hazards()?;
        additions.waits.iter().for_each(|&wait| self.ledger.waits.push(wait));
        Ok(())
    }

    /// Lists the waits that the arguments call for.
    #[inline]
    #[track_caller]
    fn find_hazards(&mut self) -> Result<()> {
        let (Ledger { waits, buffers, withheld, .. }, name) = (&mut *self.ledger, self.call.name);
        waits.clear();
        for (position, argument) in self.call.uses.iter().enumerate() {
            let owner = argument.region.device();
            let (buffers, withheld) = match self.call.other.zip(self.other.as_deref()) {
                _ if std::ptr::eq(owner, self.device) => (&*buffers, &*withheld),
                Some((other, ledger)) if std::ptr::eq(owner, other) => {
                    (&ledger.buffers, &ledger.withheld)
                }
                _ => return Err(foreign_argument(name, position, self.device, owner)),
            };
            if !withheld.is_empty() {
                check_not_withheld(withheld, name, position, argument)?;
            }
            if argument.region.bytes > 0 {
                let Allocation { ranges, state, .. } = &buffers.allocations[argument.region.key];
                let gap = ranges.hazards(argument.range(), argument.mode, waits);
                if gap.is_some() && matches!(state, State::Recorded(_)) {
                    return Err(recorded(name, position));
                }
                argument.is_first.set(gap.is_some());
                if let Some(gap) = gap.filter(|_| argument.mode != Mode::Overwrite) {
                    return Err(unwritten(name, position, argument, gap, Location::caller()));
                }
            }
        }
        Ok(())
    }

    /// The signals that the operation depends on, and that have not come, but for those that
    /// hold its `own` stream already.
    #[inline]
    fn find_gates(&mut self, own: Option<TimelineRef>, extras: Option<&Extras>) -> GateSet {
        let mut gates = GateSet::default();
        if let Some(extras) = extras {
            extras.host_waits.iter().for_each(|fence| fence.collect_gates(&mut gates));
        }
        for Wait { point, .. } in
            self.ledger.waits.iter().filter(|wait| Some(wait.point.timeline) != own)
        {
            point.timeline.gates.collect(point.value, None, &mut gates);
        }
        for argument in self.call.uses.iter().filter(|argument| argument.is_first.get()) {
            // Only a request that the actor answered can have brought new gates.
            if let Allocation {
                state: State::Placed { slot, is_answered: true, .. }, site, ..
            } = *self.allocation(argument)
            {
                // SAFETY: it is answered, and the argument keeps it from being freed.
                for point in unsafe { slot.get() }.inherited.iter() {
                    point.timeline.gates.collect(point.value, Some(site), &mut gates);
                }
            }
        }
        gates
    }

    #[inline]
    fn owner_of(&mut self, argument: &Use<'_>) -> &mut Ledger {
        let is_remote = !std::ptr::eq(argument.region.device(), self.device);
        self.other.as_deref_mut().filter(|_| is_remote).unwrap_or(self.ledger)
    }

    #[inline]
    fn allocation(&mut self, argument: &Use<'_>) -> &mut Allocation {
        &mut self.owner_of(argument).buffers.allocations[argument.region.key]
    }

    /// Notes that the operation `point` uses `argument`. `is_sole_lane` says that `stream` has no other.
    #[inline(always)]
    fn note(
        &mut self,
        argument: &Use<'_>,
        point: Point,
        stream: StreamName,
        is_sole_lane: bool,
    ) -> Access {
        let (Region { key, offset, bytes, .. }, is_first) =
            (argument.region, argument.is_first.get());
        let is_whole = *bytes == self.allocation(argument).used_bytes;
        if is_first {
            // A block of the stream's own is gated if the stream is. That is no news to this
            // operation, but would be to a first use of another part on another stream.
            let gated = if is_whole && is_sole_lane { Gated::Own } else { Gated::None };
            let placed = self
                .owner_of(argument)
                .place(*key, Need { user: Some(stream), gated, slack_kib: 0 })
                .1;
            self.ledger.waits.push(Wait::order(placed));
        }
        let mut access =
            Access { slot: None, offset: *offset, bytes: *bytes, mode: argument.mode, is_first };
        if let Allocation { state: State::Placed { slot, .. }, ranges, users, .. } =
            self.allocation(argument)
            && *bytes > 0
        {
            ranges.note(argument.range(), argument.mode, point);
            users.note(stream, is_whole && argument.mode != Mode::Read);
            access.slot = Some(*slot);
        }
        access
    }
}

#[cold]
#[track_caller]
pub(crate) fn foreign_argument(
    name: &str,
    position: usize,
    device: &DeviceState,
    owner: &DeviceState,
) -> Error {
    wrong_device(name, &ordinal_buffer(position), device, owner)
}

#[cold]
#[track_caller]
fn recorded(name: &str, position: usize) -> Error {
    let buffer = ordinal_buffer(position);
    let why = format!(
        "the {buffer} of `{name}` was made while a graph was recorded, and has no memory; return it from the graph"
    );
    Error::here(ErrorKind::InvalidUse, why)
}

#[cold]
pub(crate) fn unwritten(
    name: &str,
    position: usize,
    argument: &Use<'_>,
    gap: Range<u64>,
    site: Site,
) -> Error {
    let element_bytes = u64::from(argument.element_bytes);
    let start = (gap.start - argument.region.offset) / element_bytes;
    let end = (gap.end - argument.region.offset).div_ceil(element_bytes);
    let hint = match argument.mode {
        Mode::Update => "; if it only writes them, declare it `&out [T]` or pass `write_only()`",
        _ => "",
    };
    let buffer = match (name, position) {
        // In place, their one buffer is passed as the parts before, of and after the rank's share.
        ("all_gather" | "reduce_scatter", 1) => "rank's share".into(),
        ("reduce_scatter", 2) => "buffer after the rank's share".into(),
        _ => ordinal_buffer(position),
    };
    let why = format!(
        "`{name}` reads elements {start}..{end} of its {buffer}, which nothing has written{hint}"
    );
    Error::new(ErrorKind::Unwritten, why).or_at(site)
}

/// Counts the buffers among a call's arguments, and not the values between them.
pub(crate) fn ordinal_buffer(position: usize) -> String {
    let word = ["first", "second", "third", "fourth", "fifth", "sixth"].get(position);
    word.map_or_else(|| format!("buffer number {}", position + 1), |word| format!("{word} buffer"))
}
