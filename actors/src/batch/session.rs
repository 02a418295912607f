//! Keeps the devices fed with the chunks of some batches. It never waits, and says what to wait for.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use fencework_topology::{Space, Speed};
use smallvec::SmallVec;

use super::ends::{Sink, Source};
use super::split::{self, HELD, Load, Pace};
use super::stages::Landings;
use super::{Progress, Shared};
use crate::error::Site;
use crate::invoke::Invocation;
use crate::sim::Simulator;
use crate::{Device, Error, ErrorKind, Fence, Runtime};

/// A chunk's buffers take at most this on a host device, whose caches can then hold them, and on a GPU,
/// where more gains nothing.
const HOST_CHUNK_BYTES_MAX: usize = 8 << 20;
const GPU_CHUNK_BYTES_MAX: usize = 1 << 30;

pub(super) enum Clock {
    Real(Instant),
    Virtual(Simulator),
    /// A hostile simulation's times mean nothing, and the real ones would keep a seed from fixing the run.
    Ticks(u64),
}

impl Clock {
    pub fn of(runtime: &Runtime) -> Self {
        match runtime.devices()[0].handle.owner.engine.as_ref().map(|engine| engine.is_timed) {
            None => Self::Real(Instant::now()),
            Some(true) => Self::Virtual(runtime.simulator().expect("it has an engine")),
            Some(false) => Self::Ticks(0),
        }
    }

    fn now(&mut self) -> f64 {
        match self {
            Self::Real(start) => start.elapsed().as_secs_f64(),
            Self::Virtual(simulator) => simulator.elapsed().unwrap_or_default().as_secs_f64(),
            Self::Ticks(ticks) => {
                *ticks += 1;
                *ticks as f64 * 100e-6
            }
        }
    }
}

/// What a pipeline remembers of a device.
pub(super) struct Worker {
    pub device: Device,
    pace: Pace,
    /// Why it can run no chunk: it is lost, or some stage has no body for it.
    inability: Option<Error>,
}

impl Worker {
    pub fn new(device: Device) -> Self {
        Self { device, pace: Pace::default(), inability: None }
    }
}

pub(super) struct Batch {
    /// Empty once all its chunks have been submitted.
    sources: Vec<Arc<Source>>,
    pub sinks: Vec<Sink>,
    rows: usize,
    submitted: usize,
    /// Its chunks that have been submitted, and those of them that have not ended.
    chunks: usize,
    pending: usize,
    /// With its first row. Of several, it is the earliest.
    pub failure: Option<(usize, Error)>,
    /// All that its chunks failed with, which count as seen once the user has its failure.
    causes: Vec<Error>,
}

impl Batch {
    pub fn new(rows: usize, sources: Vec<Arc<Source>>, sinks: Vec<Sink>) -> Self {
        Self {
            sources,
            sinks,
            rows,
            submitted: 0,
            chunks: 0,
            pending: 0,
            failure: None,
            causes: Vec::new(),
        }
    }

    fn left(&self) -> usize {
        if self.failure.is_some() { 0 } else { self.rows - self.submitted }
    }
}

struct Flight {
    batch: usize,
    rows: Range<usize>,
    /// Of all that its stages submitted.
    fence: Fence,
    _landings: Landings,
}

/// The chunk to wait for. Of many brief ones, half may end before it is worth waking.
fn awaited(flights: &VecDeque<Flight>) -> Option<&Fence> {
    let due = flights.iter().take(flights.len().saturating_sub(2) / 2 + 1);
    due.rev().map(|flight| &flight.fence).find(|fence| !fence.is_resolved())
}

pub(super) struct Session<'a> {
    shared: &'a mut Shared,
    /// Both by worker.
    loads: Vec<Load>,
    flights: Vec<VecDeque<Flight>>,
    batches: VecDeque<Batch>,
    /// The number of the first of those.
    first: usize,
    /// No batch before the one of this number has rows left to submit.
    current: usize,
    /// The rows that all batches have left to submit.
    rows_left: usize,
    /// A worker that has been left out, and why.
    exclusion: Option<(usize, Error)>,
    is_streamed: bool,
    rows_done: u64,
    rows_taken: u64,
    /// The last moment at which a chunk's end would have been seen at once.
    watched_until: f64,
    site: Site,
}

impl<'a> Session<'a> {
    pub fn new(shared: &'a mut Shared, is_streamed: bool, site: Site) -> Self {
        let workers = shared.workers.len();
        Self {
            exclusion: shared
                .workers
                .iter()
                .enumerate()
                .find_map(|(index, worker)| Some((index, worker.inability.clone()?))),
            loads: vec![Load::default(); workers],
            flights: (0..workers).map(|_| VecDeque::new()).collect(),
            shared,
            batches: VecDeque::new(),
            first: 0,
            current: 0,
            rows_left: 0,
            is_streamed,
            rows_done: 0,
            rows_taken: 0,
            watched_until: 0.0,
            site,
        }
    }

    pub fn shared(&self) -> &Shared {
        self.shared
    }

    /// How many batches it holds.
    pub fn len(&self) -> usize {
        self.batches.len()
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// The batch's outputs have just taken their memory, so chunks are sized anew.
    pub fn push(&mut self, batch: Batch) {
        let Shared { workers, stages, .. } = &*self.shared;
        for (load, Worker { device, pace, inability }) in
            self.loads.iter_mut().zip(workers).filter(|_| batch.rows > 0)
        {
            let (memory, constants) = (device.memory(), stages.constant_bytes_missing_on(device));
            let is_host = device.info().space == Space::Host;
            let free =
                (memory.capacity.saturating_sub(memory.live) as usize).saturating_sub(constants);
            let bytes =
                (free / HELD).min(if is_host { HOST_CHUNK_BYTES_MAX } else { GPU_CHUNK_BYTES_MAX });
            let rows_max =
                (bytes.saturating_sub(stages.padding_bytes()) / stages.row_bytes()).max(1);
            let link = device.info().host_speed.unwrap_or(Speed::PCIE);
            let entry_time = if is_host {
                0.0
            } else {
                (link.time(constants as u64) + link.time(0)).as_secs_f64()
            };
            *load = Load {
                pace: pace.if_settled(),
                is_host,
                rows_max: if inability.is_some() { 0 } else { rows_max },
                entry_time,
                ..*load
            };
        }
        self.rows_taken += batch.rows as u64;
        self.rows_left += batch.left();
        self.batches.push_back(batch);
    }

    /// Stands for the next batch, which could not be taken.
    pub fn refused(&self, cause: &Error) -> Batch {
        let error = cause.within(format_args!("batch {}", self.first + self.batches.len()));
        Batch { failure: Some((0, error.at(self.site))), ..Batch::new(0, Vec::new(), Vec::new()) }
    }

    /// Forgets the first batch, which could not be waited for.
    pub fn abandon_first(&mut self) {
        for (flights, load) in self.flights.iter_mut().zip(&mut self.loads) {
            flights.retain(|flight| flight.batch != self.first);
            (load.chunks, load.rows) =
                (flights.len(), flights.iter().map(|flight| flight.rows.len()).sum());
        }
        self.rows_left -= self.batches.pop_front().map_or(0, |batch| batch.left());
        self.first += 1;
    }

    /// The first batch, once it is over.
    pub fn pop(&mut self) -> Option<Batch> {
        self.batches.front().filter(|batch| batch.left() == 0 && batch.pending == 0)?;
        self.first += 1;
        self.batches.pop_front().inspect(|batch| batch.causes.iter().for_each(Error::mark_seen))
    }

    /// Resolves when there may be more to do. It has no chunk's failure.
    pub fn awaited(&self) -> Fence {
        let parts = self
            .flights
            .iter()
            .filter(|flights| !flights.is_empty())
            .map(|flights| awaited(flights)?.pending_part());
        Fence::any(parts.map(|part| {
            part.map(|part| Fence::completion(part.timeline, part.last)).unwrap_or_default()
        }))
    }

    /// Takes in the chunks that have ended, and submits more. `has_waited` is whether a wait has just ended.
    pub fn advance(&mut self, has_waited: bool) {
        let mut now = self.shared.clock.now();
        let unwatched = if has_waited { 0.0 } else { now - self.watched_until };
        (0..self.loads.len()).for_each(|worker| self.collect(worker, now, unwatched));
        self.watched_until = now;
        while let Some((batch, worker, rows)) = self.choose(now) {
            let Load { chunks, pace, .. } = self.loads[worker];
            // The device may run the chunk before `submit` returns, so a later start could time it at nothing.
            if chunks == 0 {
                now = self.shared.clock.now();
                self.loads[worker].since = now;
            }
            self.submit(batch, worker, rows);
            // A first call may have compiled a kernel, though.
            if chunks == 0 && pace.is_untried() {
                now = self.shared.clock.now();
                self.loads[worker].since = now;
            }
        }
    }

    fn collect(&mut self, worker: usize, now: f64, unwatched: f64) {
        // Only of the chunk that is awaited is it known when it ended.
        if self.flights[worker].is_empty() || awaited(&self.flights[worker]).is_some() {
            return;
        }
        let mut ended_chunks = 0;
        let mut ended_rows = 0;
        let mut has_failed = false;
        let mut landed = SmallVec::<Progress, 4>::new();
        while let Some(outcome) =
            self.flights[worker].front().and_then(|flight| flight.fence.outcome())
        {
            let Flight { batch, rows, .. } = self.flights[worker].pop_front().expect("it is there");
            ended_chunks += 1;
            ended_rows += rows.len();
            self.batches[batch - self.first].pending -= 1;
            if let Err(cause) = outcome {
                has_failed = true;
                self.fail(batch, worker, rows, cause);
                continue;
            }
            self.rows_done += rows.len() as u64;
            if self.shared.report.is_some() {
                let device = self.shared.workers[worker].device.index();
                let Self { rows_done, rows_taken, .. } = *self;
                landed.push(Progress { batch, rows, device, rows_done, rows_taken });
            }
        }
        let load = &mut self.loads[worker];
        load.chunks -= ended_chunks;
        load.rows -= ended_rows;
        let time = now - std::mem::replace(&mut load.since, now);
        // What was skipped says nothing of its pace.
        if !has_failed {
            load.pace.note((ended_chunks, ended_rows), time, unwatched <= time / 4.0);
            self.shared.workers[worker].pace = load.pace;
        }
        // The user's function comes last, so that the run can go on if its panic is caught.
        if let Some(report) = &mut self.shared.report {
            for progress in &landed {
                report(progress);
            }
        }
    }

    /// The number of the first batch that has rows left to submit, and those rows.
    fn unsubmitted(&mut self) -> Option<(usize, Range<usize>)> {
        self.current = self.current.max(self.first);
        while self.batches.get(self.current - self.first)?.left() == 0 {
            self.current += 1;
        }
        let batch = &self.batches[self.current - self.first];
        Some((self.current, batch.submitted..batch.rows))
    }

    /// A batch's number, a worker and rows.
    fn choose(&mut self, now: f64) -> Option<(usize, usize, Range<usize>)> {
        let Shared { chunk_rows, is_fixed, .. } = *self.shared;
        let (number, left) = self.unsubmitted()?;
        let (worker, rows) = if is_fixed {
            let worker = self.batches[number - self.first].chunks % self.loads.len();
            (worker, chunk_rows.filter(|_| self.loads[worker].has_room())?)
        } else if self.loads.iter().any(|load| load.rows_max > 0) {
            split::next_chunk(&self.loads, self.rows_left, chunk_rows, now)?
        } else {
            self.fail_for_want_of_a_worker();
            return None;
        };
        Some((number, worker, left.start..left.start + rows.min(left.len())))
    }

    /// Fails every batch that has rows left.
    fn fail_for_want_of_a_worker(&mut self) {
        let (worker, cause) = self.exclusion.clone().expect("each was left out for a cause");
        while let Some((number, left)) = self.unsubmitted() {
            self.fail(number, worker, left, cause.clone());
        }
        // What no device supports may be these batches, and not the stage. Later ones get their own try.
        for Worker { inability, .. } in &mut self.shared.workers {
            inability.take_if(|cause| cause.kind() == ErrorKind::Unsupported);
        }
    }

    fn submit(&mut self, number: usize, worker: usize, rows: Range<usize>) {
        let (Shared { stages, workers, is_fixed, .. }, batch) =
            (&mut *self.shared, &mut self.batches[number - self.first]);
        let (load, Worker { device, pace, inability }) =
            (&mut self.loads[worker], &mut workers[worker]);
        let invoked = Invocation::begin(&device.handle.state.home, "chunk", Fence::default())
            .and_then(|invocation| {
                // SAFETY: the sinks were opened for the batch's rows, and these are the next of them.
                invocation.end(Ok(unsafe {
                    stages.submit(device, rows.clone(), &batch.sources, &mut batch.sinks)
                }))
            });
        match invoked {
            Ok((Ok(Ok(_landings)), fence)) => {
                self.rows_left -= rows.len();
                batch.submitted = rows.end;
                batch.chunks += 1;
                batch.pending += 1;
                load.chunks += 1;
                load.rows += rows.len();
                load.latest = rows.len();
                if batch.left() == 0 {
                    batch.sources.clear();
                }
                self.flights[worker].push_back(Flight { batch: number, rows, fence, _landings });
            }
            // A stage may take memory of its own.
            Ok((Err(cause), _)) if !*is_fixed && cause.kind() == ErrorKind::OutOfMemory => {
                (load.rows_max, self.exclusion) = (rows.len() / 2, Some((worker, cause)));
            }
            Ok((Err(cause), _))
                if !*is_fixed && cause.kind() == ErrorKind::Unsupported && pace.is_untried() =>
            {
                self.exclusion.get_or_insert((worker, cause.clone()));
                (load.rows_max, *inability) = (0, Some(cause));
            }
            Ok((Ok(Err(cause)) | Err(cause), _)) | Err(cause) => {
                self.fail(number, worker, rows, cause)
            }
        }
    }

    fn fail(&mut self, number: usize, worker: usize, rows: Range<usize>, cause: Error) {
        let (batch, Worker { device, inability, .. }) =
            (&mut self.batches[number - self.first], &mut self.shared.workers[worker]);
        self.rows_left -= batch.left();
        batch.sources.clear();
        // The loss may be that of an output's device.
        if cause.kind() == ErrorKind::DeviceLost && device.handle.state.loans.are_refused() {
            (self.loads[worker].rows_max, *inability, self.exclusion) =
                (0, Some(cause.clone()), Some((worker, cause.clone())));
        }
        if batch.failure.as_ref().is_none_or(|&(first, _)| rows.start < first) {
            let which =
                if self.is_streamed { format!(" of batch {number}") } else { String::new() };
            let error = cause
                .within(format_args!("rows {rows:?}{which}, on device {}", device.index()))
                .or_at(self.site);
            batch.failure = Some((rows.start, error));
        }
        batch.causes.push(cause);
    }
}
