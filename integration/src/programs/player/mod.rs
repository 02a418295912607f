//! Turns a thread's steps into calls, and logs what comes of them.
//!
//! It knows which of its closed gates may hold each fence, erring toward too many, and opens only
//! those before it waits. So a wait that hangs or stalls was held by something that it need not be.

mod batches;
mod buffers;
mod fences;
mod foreign_memory;
mod graphs;
mod groups;
mod host;
mod lending;
mod meetings;
mod operations;

use std::sync::Arc;

use buffers::{Allocation, Memory, Owned};
use fastrand::Rng;
use fencework::{Buffer, Device, Fence, MemoryKind, Readback, Runtime, Stream};
use foreign_memory::Returned;
use lending::LateCopy;
use meetings::Team;

use super::faults::Strike;
use super::gates::{Gates, Mask};
use super::library::Library;
use super::log::{Action, Entry, Event, Log, Part, SHARED, outcome};
use super::moves::{Move, Step};
use super::program::Program;
use crate::lab::Lab;

/// What all the threads of a program share.
pub(super) struct Table<'a> {
    pub runtime: &'a Runtime,
    pub shared: &'a [Arc<Buffer<u64>>],
    pub program: &'a Program,
    pub lab: Option<&'a Lab>,
}

/// An event whose outcome is logged when it is released, at the latest when the program ends.
struct Pending {
    fence: Fence,
    read: Option<Readback<u64>>,
    /// The gates that may hold it.
    mask: Mask,
    /// Those of them that surely do.
    holders: Mask,
    /// Whether its fence has been dropped.
    is_released: bool,
    /// Its place in the log.
    entry: usize,
}

struct OwnStream {
    stream: Stream,
    /// It names the stream in the log.
    number: usize,
    mask: Mask,
}

/// A buffer argument: the index of an owned buffer, or `None` for the shared one, and the elements.
type Argument = (Option<usize>, Part);

pub(super) struct Player<'a> {
    table: &'a Table<'a>,
    log: Log,
    allocations: Vec<Allocation>,
    owned: Vec<Owned>,
    streams: Vec<OwnStream>,
    streams_made: usize,
    compute_masks: Vec<Mask>,
    events: Vec<Pending>,
    gates: Gates,
    /// Each gate's event.
    gate_events: Vec<usize>,
    /// What the enclosing invocations wait for.
    enclosing: Vec<usize>,
    invocations: usize,
    /// Operations and adopted memory keep clones of it.
    kept: Arc<()>,
    /// It holds the thread's file, which the gates of `file_mask` may hold.
    folder: Option<tempfile::TempDir>,
    file_mask: Mask,
    team: Option<Team>,
    /// There is one for each device, or none.
    libraries: &'a mut [Library],
    late_copies: Vec<LateCopy>,
    returned: Vec<Returned>,
    /// How many of the enclosing borrows will end early.
    broken_borrows: usize,
}

impl<'a> Player<'a> {
    pub fn new(table: &'a Table<'a>, libraries: &'a mut [Library]) -> Self {
        let devices = table.shared.len();
        let shared = |device| Allocation::new(device, MemoryKind::Device, SHARED.len());
        let new_folder = || tempfile::tempdir().expect("there is a temporary folder");
        Self {
            table,
            log: Log::default(),
            allocations: (0..devices).map(shared).collect(),
            owned: Vec::new(),
            streams: Vec::new(),
            streams_made: 0,
            compute_masks: vec![0; devices],
            events: Vec::new(),
            gates: Gates::default(),
            gate_events: Vec::new(),
            enclosing: Vec::new(),
            invocations: 0,
            kept: Arc::default(),
            folder: table.program.uses_files.then(new_folder),
            file_mask: 0,
            team: None,
            libraries,
            late_copies: Vec::new(),
            returned: Vec::new(),
            broken_borrows: 0,
        }
    }

    pub fn play(mut self, steps: &[Step]) -> Log {
        self.play_steps(steps);
        for index in 0..self.owned.len() {
            let part = self.owned[index].part.clone();
            let device = self.device_of(&part);
            self.operate(&mut Rng::with_seed(0), device, Action::Read(part), &[Some(index)]);
        }
        self.owned.clear();
        if matches!(steps.last(), Some(Step(Move::ShutDown, _))) {
            self.shut_down();
        } else {
            self.open(Mask::MAX);
        }
        for event in 0..self.events.len() {
            if !self.events[event].is_released {
                _ = self.settle(event);
            }
        }
        self.check_returned_memory();
        self.read_late_copies();
        let simulator = self.table.runtime.simulator();
        if simulator.is_ok_and(|simulator| simulator.pending_faults().is_empty()) {
            self.log.push(Entry::Struck);
        }
        self.log
    }

    /// The gates that are still closed will never be signalled.
    fn shut_down(&mut self) {
        for (number, &event) in self.gate_events.iter().enumerate() {
            if self.gates.is_closed(number)
                && let Entry::Event(Event::Gate { is_signalled, .. }, _) =
                    &mut self.log.entries[self.events[event].entry]
            {
                *is_signalled = false;
            }
        }
        // Each failure is looked at through its fence, afterwards.
        let stopped = self.table.runtime.clone().shutdown();
        assert_eq!(Arc::strong_count(&self.kept), 1, "a kept value has outlived the shutdown");
        self.log.push(Entry::ShutDown(outcome(stopped)));
    }

    fn play_steps(&mut self, mut steps: &[Step]) {
        while let [Step(kind, seed), rest @ ..] = steps {
            let random = &mut Rng::with_seed(*seed);
            steps = rest;
            let made = if matches!(kind, Move::Invoke | Move::Borrow) {
                let (inside, later) = rest.split_at(random.usize(..8).min(rest.len()));
                self.enclose(*kind, random, inside).inspect(|()| steps = later)
            } else {
                self.make(*kind, random)
            };
            if made.is_some() {
                self.log.moves.push(*kind);
            }
        }
    }

    /// Makes a move that has other steps inside it. `None` if it has made none of them.
    fn enclose(&mut self, kind: Move, random: &mut Rng, inside: &[Step]) -> Option<()> {
        if kind == Move::Borrow {
            return self.borrow(random, inside);
        }
        self.invoke(random, inside);
        Some(())
    }

    /// `None` if there is nothing to make the move with.
    fn make(&mut self, kind: Move, random: &mut Rng) -> Option<()> {
        let device = random.usize(..self.table.shared.len());
        let value = u64::from(random.u16(..));
        match kind {
            Move::Alloc => self.allocate_and_write(random, device, value)?,
            Move::Fetch => self.fetch(random, device)?,
            Move::Drop => self.drop_buffer(random)?,
            Move::Split => self.split(random)?,
            Move::Join => self.join()?,
            Move::Fill
            | Move::Write
            | Move::Copy
            | Move::Blend
            | Move::Stir
            | Move::Fail
            | Move::Load => {
                let index = random.choice(0..self.owned.len())?;
                self.update(index, kind, value, random)?;
            }
            Move::Read => self.read_out(random, Action::Read)?,
            Move::Save if self.folder.is_none() => return None,
            Move::Save => self.read_out(random, Action::Save)?,
            Move::Map => self.map(value, random)?,
            Move::Trim => drop(self.device(device).trim()),
            Move::Barrier => self.operate(random, device, Action::Barrier, &[]),
            Move::NewStream => {
                let stream = self.device(device).stream().ok()?;
                self.streams.push(OwnStream { stream, number: self.streams_made, mask: 0 });
                self.streams_made += 1;
            }
            Move::DropStream => {
                self.streams.swap_remove(random.choice(0..self.streams.len())?);
            }
            Move::NewGate => self.new_gate(random, device)?,
            Move::OpenGate => self.open(1 << random.choice(0..self.gate_events.len())?),
            Move::Wait => self.wait(random)?,
            Move::Poll => self.poll(random)?,
            Move::Meet => self.meet(random)?,
            Move::Cancel => self.cancel(random)?,
            Move::Release => self.release()?,
            Move::Adopt => self.adopt(random, device)?,
            Move::Lend => self.lend(random)?,
            Move::Give => self.give(random)?,
            Move::Batch => self.run_batches(random, device)?,
            Move::Strike => {
                let strike = Strike::plant(self.table.lab?, self.table.runtime, random);
                self.log.push(Entry::Strike(strike));
            }
            // It is made once all buffers have been read.
            Move::ShutDown => {}
            Move::Invoke | Move::Borrow => unreachable!("these have steps inside them"),
        }
        Some(())
    }

    fn note(&mut self, note: String) {
        self.log.push(Entry::Note(note));
    }

    fn device(&self, index: usize) -> &'a Device {
        &self.table.runtime.devices()[index]
    }

    fn device_of(&self, part: &Part) -> usize {
        self.allocations[part.allocation].device
    }

    /// At least one of the devices, and half the time all, in any order.
    fn some_devices(&self, random: &mut Rng) -> Vec<usize> {
        let mut devices = Vec::from_iter(0..self.table.shared.len());
        random.shuffle(&mut devices);
        if random.bool() {
            devices.truncate(random.usize(1..=devices.len()));
        }
        devices
    }

    fn event(&self, number: usize) -> &Event {
        let Entry::Event(event, _) = &self.log.entries[self.events[number].entry] else {
            unreachable!("it was logged as one")
        };
        event
    }

    fn add_event(&mut self, event: Event, fence: Fence, mask: Mask) -> &mut Pending {
        let holders = match &event {
            Event::Operation { after, .. } => self.holders_of(after),
            _ => 0,
        };
        let entry = self.log.entries.len();
        self.log.push(Entry::Event(event, Ok(Vec::new())));
        self.events.push_mut(Pending {
            fence,
            read: None,
            mask,
            holders,
            is_released: false,
            entry,
        })
    }
}
