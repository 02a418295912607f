//! The callers' ends of a device's lanes: which one an operation takes, and whether it has room.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fencework_devices::{STREAMS_MAX, StreamId};

use super::closed::{Backlog, ClosedLanes};
use crate::home::Home;
use crate::mailbox::{Arrival, Bell, MEMORY_LANE, Operation, Reader, Request, Writer, ring};
use crate::pool::StreamName;
use crate::timeline::{Claim, Claims, GateSet, Point, Points, Timeline, TimelineRef};
use crate::{Error, ErrorKind, Fence, Result};
use smallvec::SmallVec;

const COMPUTE_LANE: usize = 1;
/// Users' streams take turns at the real streams from this one on.
const FIRST_USER_STREAM: usize = 5;

/// This many consecutive operations share a claim, and so an old fence keeps that many failures at most.
const VALUES_IN_CLAIM: u64 = 64;

/// Work on the host alone has up to this many lanes before it queues behind unrelated work.
const HOST_LANES: usize = 8;
/// Of each class. Each transfer looks through them, and they last as long as the device.
const TRANSFER_LANES_MAX: usize = 1024;
/// The classes between `Compute` and `Collective`.
const TRANSFER_CLASSES: usize = Class::Collective as usize - 1;

/// The kind of an operation. Each of the first four has a real stream of its own, with this number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    Compute,
    CopyIn,
    CopyOut,
    Peer,
    /// Apart from other uploads, which must not wait for a disk.
    FileIn,
    FileOut,
    /// Mappings, and copies and fills that lie in host memory alone.
    Host,
    /// Empty operations that order memory or streams of other libraries.
    Foreign,
    /// Each rank of a group has lanes of its own.
    Collective,
}

impl Class {
    fn stream(self) -> StreamId {
        match self {
            Self::FileIn => Self::CopyIn.stream(),
            Self::FileOut | Self::Host => StreamId::HOST,
            // Only a simulated collective runs on it.
            Self::Foreign | Self::Collective => StreamId(FIRST_USER_STREAM - 1),
            _ => StreamId(self as usize),
        }
    }

    fn transfer_index(self) -> usize {
        self as usize - 1
    }

    fn role(self) -> &'static str {
        [
            "compute",
            "upload",
            "download",
            "peer",
            "load",
            "save",
            "host",
            "other libraries",
            "group",
        ][self as usize]
    }

    /// The lane of an operation that is on no user's stream, unless that depends on its gates.
    #[inline]
    pub(super) fn fixed_lane(self) -> Option<usize> {
        (self == Self::Compute).then_some(COMPUTE_LANE)
    }
}

/// The credits of each lane.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub operations: u64,
    pub staged_bytes: u64,
    /// In place of `staged_bytes`, for a lane of checkpoints.
    pub unsaved_bytes: u64,
}

/// A name that no stream has had. None is zero.
fn new_name() -> StreamName {
    static NAMED: AtomicU64 = AtomicU64::new(0);
    StreamName(NAMED.fetch_add(1, Ordering::Relaxed) + 1)
}

pub(crate) struct Lane {
    pub timeline: Arc<Timeline>,
    pub writer: Writer,
    /// All lanes of one class share it, and a user's stream has a new one even on an old lane.
    pub name: StreamName,
    /// The claim of its latest operations.
    claim: Claim,
    /// Whether its stream has been dropped.
    is_closed: bool,
    staged_bytes_max: u64,
    /// The actor has stopped watching, so the next message must ring.
    is_parked: bool,
    /// A stale copy of the completed value, since the true one is on the actor's core.
    completed: u64,
    /// The value and the bytes of each operation that holds host data, and the sum of those bytes.
    staged: VecDeque<(u64, u64)>,
    staged_bytes: u64,
}

impl Lane {
    #[inline]
    pub fn next_point(&self) -> Point {
        // SAFETY: a lane is never removed from its ledger.
        let timeline = unsafe { TimelineRef::new(&self.timeline) };
        Point { timeline, value: self.writer.published() + 1 }
    }

    /// Shows `visit` each operation that is still in the lane and has one of these values, with
    /// that value. The actor may be at work on them, so only their plain data may be read.
    pub fn look_back(
        &self,
        values: RangeInclusive<u64>,
        mut visit: impl FnMut(u64, Operation<'_>),
    ) {
        assert!(self.timeline.has_operations, "the memory lane holds requests");
        // SAFETY: the record is an operation, and its memory stays while it is visited.
        self.writer
            .look_back(values, |value, record| visit(value, unsafe { Operation::at(record) }));
    }

    /// As [`look_back`](Self::look_back), for the operations that have not completed.
    pub fn for_each_pending(&self, visit: impl FnMut(u64, Operation<'_>)) {
        self.look_back(self.timeline.completed.get() + 1..=self.writer.published(), visit);
    }

    /// `None` if there is room for an operation with `bytes` of host data, or else what to wait for.
    fn look_for_room(&mut self, bytes: u64, limits: Limits) -> Option<Fence> {
        self.completed = self.timeline.completed.get();
        while let Some(&(_, done)) =
            self.staged.front().filter(|(value, _)| *value <= self.completed)
        {
            self.staged_bytes -= done;
            self.staged.pop_front();
        }
        let published = self.writer.published();
        let value = if published - self.completed >= limits.operations {
            // Waiting for half the lane saves a wake-up for each operation, but room that is
            // certain to come must not be passed up for room that needs a signal.
            let half = published - limits.operations / 2;
            if self.timeline.gates.find(half, |_| true) { self.completed + 1 } else { half }
        } else {
            // One operation may exceed the limit, when it is alone.
            self.staged
                .front()
                .filter(|_| bytes > 0 && self.staged_bytes + bytes > self.staged_bytes_max)?
                .0
        };
        Some(Fence::point(Arc::clone(&self.timeline), value))
    }

    #[inline(never)]
    fn admit(&mut self, bytes: u64, limits: Limits) -> Result<(), Box<Fence>> {
        if let Some(room) = self.look_for_room(bytes, limits) {
            return Err(Box::new(room));
        }
        if bytes > 0 {
            self.staged.push_back((self.next_point().value, bytes));
            self.staged_bytes += bytes;
        }
        Ok(())
    }

    /// Resolves once the lane has room for so much. It carries no failure.
    fn room(&self, operations: u64, bytes: u64, limits: Limits) -> Fence {
        let mut excess = if bytes > 0 {
            self.staged_bytes.saturating_add(bytes).saturating_sub(self.staged_bytes_max)
        } else {
            0
        };
        let mut value =
            self.writer.published().saturating_sub(limits.operations.saturating_sub(operations));
        for &(holder, held) in &self.staged {
            if excess > 0 {
                (value, excess) = (value.max(holder), excess.saturating_sub(held));
            }
        }
        Fence::completion(Arc::clone(&self.timeline), value)
    }

    fn is_drained(&self) -> bool {
        self.timeline.completed.get() == self.writer.published()
    }

    fn backlog(&self) -> Backlog {
        if self.is_drained() {
            Backlog::None
        } else if self.next_point().is_gated() {
            Backlog::Gated
        } else {
            Backlog::Running
        }
    }
}

pub(super) struct Lanes {
    lanes: Vec<Lane>,
    /// The lanes of each class of transfer. There are several only while transfers are gated.
    transfers: [Vec<usize>; TRANSFER_CLASSES],
    /// With the number that have been asked for.
    trims: (Arc<Timeline>, u64),
    closed_streams: ClosedLanes,
    closed_for_groups: ClosedLanes,
    pub claims: Claims,
    user_streams: usize,
    pub to_ring: Vec<usize>,
    limits: Limits,
    has_events: bool,
    home: Arc<Home>,
    bell: Arc<Bell>,
}

impl Lanes {
    pub fn new(
        home: &Arc<Home>,
        bell: &Arc<Bell>,
        trims: &Arc<Timeline>,
        limits: Limits,
        has_events: bool,
    ) -> Self {
        let mut lanes = Self {
            lanes: Vec::new(),
            transfers: Default::default(),
            trims: (Arc::clone(trims), 0),
            closed_streams: ClosedLanes::default(),
            closed_for_groups: ClosedLanes::default(),
            claims: Claims::default(),
            user_streams: 0,
            to_ring: Vec::new(),
            limits,
            has_events,
            home: Arc::clone(home),
            bell: Arc::clone(bell),
        };
        let made =
            [(); 2].map(|()| lanes.add(Class::Compute.stream(), false, Class::Compute.role()));
        assert_eq!(made, [MEMORY_LANE, COMPUTE_LANE]);
        lanes
    }

    fn add(&mut self, stream: StreamId, marks_each: bool, role: &'static str) -> usize {
        let index = self.lanes.len();
        let has_events = self.has_events && stream != StreamId::HOST;
        let timeline = Arc::new(if index == MEMORY_LANE {
            Timeline::new(&self.home)
        } else {
            Timeline::for_stream(&self.home, has_events)
        });
        let (writer, reader) = ring(0);
        self.bell.announce(Arrival {
            timeline: Arc::clone(&timeline),
            reader,
            stream,
            marks_each,
            role,
        });
        self.lanes.push(Lane {
            claim: Claim::from(Arc::clone(&timeline)),
            is_closed: false,
            timeline,
            writer,
            name: new_name(),
            staged_bytes_max: self.limits.staged_bytes,
            is_parked: true,
            completed: 0,
            staged: VecDeque::new(),
            staged_bytes: 0,
        });
        index
    }

    #[inline]
    pub fn get(&mut self, lane: usize) -> &mut Lane {
        &mut self.lanes[lane]
    }

    /// The claim for a fence of the lane's operation `value`, which is its latest or its next.
    #[inline]
    pub fn claim(&mut self, index: usize, value: u64) -> Claim {
        if !self.lanes[index].claim.reaches(value) {
            self.renew_claim(index, value);
        }
        self.lanes[index].claim.clone()
    }

    #[inline(never)]
    fn renew_claim(&mut self, index: usize, value: u64) {
        // In a simulation no fence keeps its neighbours' failures, which would hide a missing claim.
        let values = if self.home.engine.get().is_some() { 1 } else { VALUES_IN_CLAIM };
        self.claims.renew(&mut self.lanes[index].claim, value..=value + (values - 1));
    }

    /// Moves each lane's claim past its operations so far, so that only fences keep their failures.
    pub fn advance_claims(&mut self) {
        for index in COMPUTE_LANE..self.lanes.len() {
            let lane = &self.lanes[index];
            if lane.timeline.failures.len() > 0 {
                self.renew_claim(index, lane.next_point().value);
            }
        }
    }

    /// The lane, if it is known to have room for an operation that holds no host data.
    #[inline]
    pub fn with_room(&mut self, index: usize) -> Option<&mut Lane> {
        Some(&mut self.lanes[index])
            .filter(|lane| lane.writer.published() - lane.completed < self.limits.operations)
    }

    /// Takes the credits of the lane's next operation, or returns what to wait for first.
    #[inline]
    pub fn admit(&mut self, index: usize, staged_bytes: u64) -> Result<&mut Lane, Box<Fence>> {
        if staged_bytes > 0 || self.with_room(index).is_none() {
            self.lanes[index].admit(staged_bytes, self.limits)?;
        }
        Ok(&mut self.lanes[index])
    }

    /// A transfer joins a lane only if each gate which holds that lane holds the transfer anyway.
    #[inline]
    #[track_caller]
    pub fn choose_for_transfer(&mut self, class: Class, gates: &GateSet) -> Result<usize> {
        let (lanes, own) = (&self.lanes, &self.transfers[class.transfer_index()]);
        let adds_no_gate =
            |&lane: &usize| !lanes[lane].timeline.gates.find(u64::MAX, |gate| !gates.implies(gate));
        // A loader's mapping must not queue behind that of a result which is a whole step away.
        let drained =
            own.iter().copied().find(|&lane| class == Class::Host && lanes[lane].is_drained());
        let may_share = class != Class::Host || own.len() >= HOST_LANES;
        let found =
            drained.or_else(|| own.iter().copied().filter(|_| may_share).find(adds_no_gate));
        match found {
            Some(lane) => Ok(lane),
            None => self.add_for_transfers(class),
        }
    }

    #[cold]
    #[track_caller]
    fn add_for_transfers(&mut self, class: Class) -> Result<usize> {
        if self.transfers[class.transfer_index()].len() == TRANSFER_LANES_MAX {
            let why = format!(
                "a device's transfers of one kind can be held by at most {TRANSFER_LANES_MAX} unrelated signals at once; use rising values of one semaphore"
            );
            return Err(Error::here(ErrorKind::InvalidUse, why));
        }
        let lane = self.add(class.stream(), true, class.role());
        self.transfers[class.transfer_index()].push(lane);
        self.lanes[lane].name = self.lanes[self.transfers[class.transfer_index()][0]].name;
        if class == Class::FileOut {
            self.lanes[lane].staged_bytes_max = self.limits.unsaved_bytes;
        }
        Ok(lane)
    }

    #[inline]
    pub fn take_rings(&mut self) -> SmallVec<usize, 4> {
        if self.to_ring.is_empty() { SmallVec::new() } else { self.to_ring.drain(..).collect() }
    }

    /// For a user's stream, or else for all of the device's own. `None` if there never will be.
    pub fn room(&self, lane: Option<usize>, operations: u64, bytes: u64) -> Option<Vec<Fence>> {
        let own = || {
            let saves = &self.transfers[Class::FileOut.transfer_index()];
            self.transfers
                .iter()
                .flatten()
                .copied()
                .filter(|lane| !saves.contains(lane))
                .chain([COMPUTE_LANE])
                .collect()
        };
        let lanes = lane.map_or_else(own, |lane| vec![lane]).into_iter();
        (operations <= self.limits.operations).then(|| {
            lanes.map(|lane| self.lanes[lane].room(operations, bytes, self.limits)).collect()
        })
    }

    /// Gives a closed lane to a new owner, under a new name.
    fn reopen(&mut self, index: usize) -> usize {
        let lane = &mut self.lanes[index];
        lane.name = new_name();
        lane.is_closed = false;
        index
    }

    /// A real GPU's collectives run on a stream that the group's own thread has.
    pub fn open_for_group(&mut self, is_simulated: bool) -> usize {
        if let Some(lane) = self.closed_for_groups.take_drained(|lane| self.lanes[lane].backlog()) {
            return self.reopen(lane);
        }
        let stream = if is_simulated { Class::Collective.stream() } else { StreamId::HOST };
        self.add(stream, true, Class::Collective.role())
    }

    pub fn open_stream(&mut self) -> usize {
        let drained = self.closed_streams.take_drained(|lane| self.lanes[lane].backlog());
        if let Some(lane) = drained.or_else(|| self.closed_streams.take_busy()) {
            return self.reopen(lane);
        }
        self.user_streams += 1;
        self.add(
            StreamId(FIRST_USER_STREAM + self.user_streams % (STREAMS_MAX - FIRST_USER_STREAM)),
            false,
            "stream",
        )
    }

    pub fn close_stream(&mut self, lane: usize) {
        let backlog = self.close_lane(lane);
        self.closed_streams.add(lane, backlog);
    }

    pub fn close_for_group(&mut self, lane: usize) {
        let backlog = self.close_lane(lane);
        self.closed_for_groups.add(lane, backlog);
    }

    fn close_lane(&mut self, lane: usize) -> Backlog {
        self.lanes[lane].is_closed = true;
        // The actor must park the lane once more, since that is when its memory is given back.
        if self.lanes[lane].writer.has_grown() {
            self.sent(lane);
        }
        self.lanes[lane].backlog()
    }

    /// Follows each message to a lane.
    #[inline(always)]
    pub fn sent(&mut self, lane: usize) {
        if self.lanes[lane].is_parked {
            self.lanes[lane].is_parked = false;
            self.to_ring.push(lane);
        }
    }

    /// Sends a request to the pool, which needs no credit, and returns its point.
    #[inline]
    pub fn request(&mut self, request: Request) -> Point {
        let lane = &mut self.lanes[MEMORY_LANE];
        let point = lane.next_point();
        let record = lane.writer.reserve(size_of::<Request>()).cast::<Request>();
        // SAFETY: the room was just reserved, and a request is aligned as a word is.
        unsafe {
            record.write(request);
            lane.writer.publish(record.add(1).cast());
        }
        self.sent(MEMORY_LANE);
        point
    }

    pub fn request_trim(&mut self, uses: Points) -> Fence {
        self.request(Request::Trim(uses));
        self.trims.1 += 1;
        Fence::point(Arc::clone(&self.trims.0), self.trims.1)
    }

    /// Resolves once the pool has handled every request so far.
    pub fn requests_handled(&self) -> Fence {
        let lane = &self.lanes[MEMORY_LANE];
        Fence::point(Arc::clone(&lane.timeline), lane.writer.published())
    }

    pub fn all(&self) -> &[Lane] {
        &self.lanes
    }

    /// All lanes but the pool's.
    pub fn streams(&self) -> &[Lane] {
        &self.lanes[COMPUTE_LANE..]
    }

    pub fn operations(&self) -> (u64, u64) {
        self.streams().iter().fold((0, 0), |(submitted, completed), lane| {
            (submitted + lane.writer.published(), completed + lane.timeline.completed.get())
        })
    }

    /// `reader` is the actor's end of the lane.
    pub fn park(&mut self, lane: usize, reader: &mut Reader) -> bool {
        let lane = &mut self.lanes[lane];
        lane.is_parked = lane.writer.published() == reader.taken();
        if lane.is_closed && lane.is_drained() && lane.writer.has_grown() {
            (lane.writer, *reader) = ring(reader.taken());
        }
        lane.is_parked
    }

    /// Also rings every lane that has work, since another caller may be about to and not have yet.
    pub fn close(&mut self) -> Vec<(Arc<Timeline>, u64)> {
        self.to_ring.extend((0..self.lanes.len()).filter(|&lane| !self.lanes[lane].is_drained()));
        self.lanes
            .iter()
            .map(|lane| (Arc::clone(&lane.timeline), lane.writer.published()))
            .chain([self.trims.clone()])
            .collect()
    }
}
