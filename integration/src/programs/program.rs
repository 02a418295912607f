//! A program as its seed gives it, before it has met any buffer.

use std::fmt;

use fencework::topology::{Route, Topology};

use super::moves::{COMMON, Move, Step, add_occasional_steps, draw_steps, skewed_weights};

/// The elements in a unit of memory.
pub(super) const UNIT_LEN: usize = 32;
pub(super) const PAGE_BYTES: u64 = 2 << 20;
/// A device of so many units has room for all that a program may ask for.
const ROOMY_UNITS: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    None,
    OneDevice,
    AllDevices,
}

/// A machine, and the steps of each thread that submits to it.
#[derive(Clone, Debug)]
pub struct Program {
    pub(super) seed: u64,
    pub(super) devices: usize,
    pub(super) capacity: u64,
    /// A unit is the pool's own 256 bytes, or is padded to a page or a part of one, so that pages move.
    pub(super) unit_bytes: u64,
    pub(super) queue_depth: usize,
    /// The most elements in a buffer. At 32, all blocks have one size, and what fits is exact.
    pub(super) len_max: usize,
    /// Out of 8, how many buffers are of another kind than the device's own.
    pub(super) other_kinds: u8,
    /// Few do, since a save waits for the disk. With a fault, one that fails may have been made.
    pub(super) uses_files: bool,
    /// Its copies are too small to be relayed unasked.
    pub(super) relays: bool,
    /// How far the graphs reach that some blends are made of, and the groups that carry some copies.
    /// They need room to spare.
    pub(super) graphs: Reach,
    pub(super) release_threshold: u64,
    /// Whether anything is made to fail.
    pub(super) has_failures: bool,
    /// Whether a device or the driver is made to fail.
    pub(super) has_fault: bool,
    /// Whether other threads submit too.
    pub(super) is_crowded: bool,
    pub(super) threads: Vec<Vec<Step>>,
}

impl Program {
    /// The program of a seed.
    pub fn new(seed: u64, has_fault: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let weights = skewed_weights(&mut random);
        let has_gates = weights.iter().any(|&(kind, weight)| kind == Move::NewGate && weight > 0);
        let thread_count = if has_fault { 1 } else { [1, 1, 1, 1, 1, 1, 2, 4][random.usize(..8)] };
        let mut threads: Vec<_> =
            (0..thread_count).map(|_| draw_steps(&mut random, &weights)).collect();
        if has_fault {
            let position = random.usize(..threads[0].len());
            threads[0].insert(position, Step(Move::Strike, random.u64(..)));
        }
        if thread_count == 1 && random.u8(..6) == 0 {
            threads[0].push(Step(Move::ShutDown, 0));
        }
        let len_max = [32, 32, 100][random.usize(..3)];
        let units = if random.u8(..4) == 0 {
            ROOMY_UNITS
        } else {
            random.u64(3..12) * thread_count as u64 * (len_max as u64 / 32)
        };
        let unit_bytes =
            [PAGE_BYTES, PAGE_BYTES / 8 * 3, 256, 256][random.usize(..4 - usize::from(has_fault))];
        let mut program = Self {
            seed,
            devices: [1, 2, 2, 2, 3, 3, 4, random.usize(5..=8)][random.usize(..8)],
            capacity: units * unit_bytes,
            unit_bytes,
            // A full stream behind a closed gate is a stall that the program has asked for.
            queue_depth: if has_gates { 4096 } else { [1, 3, 4096][random.usize(..3)] },
            len_max,
            other_kinds: [0, 0, 2, 5][random.usize(..4)],
            uses_files: !has_fault && random.u8(..16) == 0,
            release_threshold: if random.u8(..4) == 0 { 0 } else { u64::MAX },
            graphs: match (units, has_fault) {
                (..ROOMY_UNITS, _) => Reach::None,
                (_, true) => Reach::OneDevice,
                (_, false) => Reach::AllDevices,
            },
            relays: false,
            has_failures: true,
            has_fault,
            is_crowded: thread_count > 1,
            threads,
        };
        add_occasional_steps(&mut random, &mut program.threads);
        program
    }

    /// The same program, on no more than so many devices, whose copies are relayed where they can be.
    #[must_use]
    pub fn relayed_among(self, devices: usize) -> Self {
        Self { devices: self.devices.min(devices), relays: true, ..self }
    }

    pub(super) fn among_others(seed: u64, devices: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut threads = vec![draw_steps(&mut random, &COMMON)];
        add_occasional_steps(&mut random, &mut threads);
        Self {
            seed,
            devices,
            capacity: u64::MAX,
            unit_bytes: 256,
            queue_depth: 0,
            len_max: 100,
            other_kinds: 1,
            uses_files: false,
            release_threshold: u64::MAX,
            graphs: Reach::AllDevices,
            relays: false,
            has_failures: false,
            has_fault: false,
            is_crowded: true,
            threads,
        }
    }

    /// The device that a copy is to go through.
    pub(super) fn relay(&self, topology: &Topology, from: usize, to: usize) -> Option<usize> {
        let leads_there =
            |&relay: &usize| topology.copy_time(Route::Relayed(relay), from, to, 0).is_some();
        (0..self.devices).find(leads_there).filter(|_| self.relays && from != to)
    }

    /// Whether any step is of this kind.
    pub(super) fn has(&self, kind: Move) -> bool {
        self.threads.iter().flatten().any(|step| step.0 == kind)
    }

    /// Whether no allocation is ever refused for want of room.
    pub(super) fn is_roomy(&self) -> bool {
        self.capacity / self.unit_bytes >= ROOMY_UNITS
    }

    /// Whether other threads' buffers may fill a device.
    pub(super) fn may_be_crowded_out(&self) -> bool {
        self.is_crowded && !self.is_roomy()
    }

    /// Whether it may run out of room, and must then do so alike on every backend and under every
    /// schedule. A group's operation is gated until its partners come, which takes its own time, and
    /// only GPUs lend.
    pub fn has_a_fixed_fit(&self) -> bool {
        !self.is_roomy() && !self.is_crowded && !self.has(Move::Meet) && !self.has(Move::Lend)
    }

    /// Whether one thread submits it all.
    pub fn is_single_threaded(&self) -> bool {
        !self.is_crowded
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { devices, capacity, queue_depth, threads, .. } = self;
        write!(
            f,
            "{devices} devices of {capacity} bytes, queue depth {queue_depth}, {} threads",
            threads.len()
        )
    }
}
