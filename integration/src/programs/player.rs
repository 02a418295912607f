//! Turns a thread's steps into calls, and logs what comes of them.
//!
//! It knows which of its closed gates may hold each fence, erring toward too many, and opens only
//! those before it waits. So a wait that hangs or stalls was held by something that it need not be.

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use fencework::{Buffer, Fence, Queue, Readback, Result, Runtime, Stream, View};

use super::faults::Strike;
use super::gates::{Fate, Gates, Mask};
use super::log::{Action, Entry, Event, Log, Part, SHARED, outcome};
use super::oracle::{surely_fits, units};
use super::program::{Move, Program, Step, UNIT_LEN};
use crate::kernels::{blend, closure, stir};
use crate::lab::Lab;

/// What all the threads of a program share.
pub(super) struct Table<'a> {
    pub runtime: &'a Runtime,
    pub shared: &'a [Arc<Buffer<u64>>],
    pub program: &'a Program,
    pub lab: Option<&'a Lab>,
}

struct Allocation {
    device: usize,
    len: usize,
    owners: usize,
    /// The gates that may hold any of its uses.
    mask: Mask,
}

struct Owned {
    buffer: Buffer<u64>,
    part: Part,
}

struct Pending {
    fence: Fence,
    read: Option<Readback<u64>>,
    mask: Mask,
    /// Its place in the log.
    entry: usize,
}

/// A buffer argument: the index of an owned buffer, or `None` for the shared one, and the elements.
type Argument = (Option<usize>, Part);

pub(super) struct Player<'a> {
    table: &'a Table<'a>,
    log: Log,
    allocations: Vec<Allocation>,
    owned: Vec<Owned>,
    streams: Vec<(Stream, usize, Mask)>,
    streams_made: usize,
    compute_masks: Vec<Mask>,
    events: Vec<Pending>,
    gates: Gates,
    /// Each gate's event.
    gate_events: Vec<usize>,
    /// What the enclosing invocations wait for.
    enclosing: Vec<usize>,
    invocations: usize,
    /// Operations keep clones of it.
    kept: Arc<()>,
}

impl<'a> Player<'a> {
    pub fn new(table: &'a Table<'a>) -> Self {
        let shared = (0..table.shared.len()).map(|device| Allocation {
            device,
            len: SHARED.len(),
            owners: 1,
            mask: 0,
        });
        Self {
            table,
            log: Log::default(),
            allocations: shared.collect(),
            owned: Vec::new(),
            streams: Vec::new(),
            streams_made: 0,
            compute_masks: vec![0; table.shared.len()],
            events: Vec::new(),
            gates: Gates::default(),
            gate_events: Vec::new(),
            enclosing: Vec::new(),
            invocations: 0,
            kept: Arc::default(),
        }
    }

    pub fn play(mut self, steps: &[Step]) -> Log {
        self.play_steps(steps);
        for index in 0..self.owned.len() {
            let part = self.owned[index].part.clone();
            self.operate(
                &mut Rng::with_seed(0),
                self.device_of(&part),
                Action::Read(part),
                &[Some(index)],
            );
        }
        self.owned.clear();
        if matches!(steps.last(), Some(Step(Move::ShutDown, _))) {
            self.shut_down();
        } else {
            self.open(Mask::MAX);
        }
        for Pending { fence, read, entry, .. } in self.events {
            let Entry::Event(_, found) = &mut self.log.0[entry] else {
                unreachable!("it was logged as one")
            };
            *found =
                outcome(read.map_or_else(|| fence.wait().map(|()| Vec::new()), Readback::wait));
        }
        if self
            .table
            .runtime
            .simulator()
            .is_ok_and(|simulator| simulator.pending_faults().is_empty())
        {
            self.log.0.push(Entry::Struck);
        }
        self.log
    }

    /// The gates that are still closed will never be signalled.
    fn shut_down(&mut self) {
        for (_, &event) in
            self.gate_events.iter().enumerate().filter(|(number, _)| self.gates.is_closed(*number))
        {
            if let Entry::Event(Event::Gate { is_signalled, .. }, _) =
                &mut self.log.0[self.events[event].entry]
            {
                *is_signalled = false;
            }
        }
        // Each failure is looked at through its fence, afterwards.
        let stopped = self.table.runtime.clone().shutdown();
        assert_eq!(Arc::strong_count(&self.kept), 1, "a kept value has outlived the shutdown");
        self.log.0.push(Entry::ShutDown(outcome(stopped)));
    }

    fn play_steps(&mut self, mut steps: &[Step]) {
        while let [Step(kind, seed), rest @ ..] = steps {
            let random = &mut Rng::with_seed(*seed);
            steps = rest;
            if *kind == Move::Invoke {
                let inside;
                (inside, steps) = rest.split_at(random.usize(..8).min(rest.len()));
                self.invoke(random, inside);
            } else {
                self.make(*kind, random);
            }
        }
    }

    /// `None` if there is nothing to make the move with.
    fn make(&mut self, kind: Move, random: &mut Rng) -> Option<()> {
        let (device, value) = (random.usize(..self.table.shared.len()), u64::from(random.u16(..)));
        match kind {
            Move::Alloc => {
                let len = if random.u8(..32) == 0 {
                    0
                } else {
                    random.usize(1..=self.table.program.len_max)
                };
                let (index, part) = self.allocate(device, len)?;
                let action = random
                    .choice([Action::Fill, Action::Write, Action::Fill, Action::Write])
                    .filter(|_| random.u8(..6) > 0)?;
                self.operate(random, device, action(value, part), &[index]);
            }
            Move::Fetch => {
                let (source, from) = self.pick(random, None, None)?;
                let (target, to) = self.allocate(device, from.range.len())?;
                self.operate(random, device, Action::Copy(from, to), &[source, target]);
            }
            Move::Drop => {
                let Owned { part, .. } =
                    self.owned.swap_remove(random.choice(0..self.owned.len())?);
                self.allocations[part.allocation].owners -= 1;
                self.note(format!("drop {part:?}"));
            }
            Move::Split => self.split(random)?,
            Move::Join => self.join()?,
            Move::Fill | Move::Write | Move::Copy | Move::Blend | Move::Stir | Move::Fail => {
                self.update(kind, value, random)?
            }
            Move::Read => {
                let (source, from) = self.pick(random, None, None)?;
                self.operate(random, self.device_of(&from), Action::Read(from), &[source]);
            }
            Move::Barrier => self.operate(random, device, Action::Barrier, &[]),
            Move::NewStream => {
                self.streams.push((
                    self.table.runtime.devices()[device].stream().ok()?,
                    self.streams_made,
                    0,
                ));
                self.streams_made += 1;
            }
            Move::DropStream => {
                drop(self.streams.swap_remove(random.choice(0..self.streams.len())?))
            }
            Move::NewGate => self.new_gate(random, device)?,
            Move::OpenGate => self.open(1 << random.choice(0..self.gate_events.len())?),
            Move::Wait => self.wait(self.recent_event(random)?, random.bool()),
            Move::Poll => {
                let event = self.recent_event(random)?;
                self.log.0.push(Entry::Waited(event, outcome(self.events[event].fence.poll()?)));
            }
            Move::Strike => self.log.0.push(Entry::Strike(Strike::plant(
                self.table.lab?,
                self.table.runtime,
                random,
            ))),
            Move::Invoke | Move::ShutDown => {}
        }
        Some(())
    }

    fn note(&mut self, note: String) {
        self.log.0.push(Entry::Note(note));
    }

    fn device_of(&self, part: &Part) -> usize {
        self.allocations[part.allocation].device
    }

    fn recent_event(&self, random: &mut Rng) -> Option<usize> {
        random.choice(self.events.len().saturating_sub(12)..self.events.len())
    }

    fn allocate(&mut self, device: usize, len: usize) -> Option<Argument> {
        let closed = self.gates.closed();
        let tally = |is_counted: &dyn Fn(&Allocation) -> bool| {
            let counted = self
                .allocations
                .iter()
                .filter(|other| other.device == device && other.len > 0 && is_counted(other));
            counted.fold((0, 0), |(blocks, total), other| (blocks + 1, total + units(other.len)))
        };
        let live = tally(&|other| other.owners > 0);
        // Only where no ungated memory may suffice is the buffer allowed to inherit a gate.
        let is_ungated = surely_fits(
            self.table.program,
            tally(&|other| other.owners > 0 || other.mask & closed != 0),
            len,
        );
        let freed = self
            .allocations
            .iter()
            .filter(|other| other.device == device && other.owners == 0 && !is_ungated);
        let mask = freed.fold(0, |mask, other| mask | other.mask);

        let padded = (units(len) * self.table.program.unit_bytes / 8) as usize;
        let padding = if padded > len + UNIT_LEN { padded - len } else { 0 };
        let buffer = self.table.runtime.devices()[device].alloc(len + padding);
        let buffer = buffer.and_then(|buffer| Ok(buffer.split([len, padding])?.swap_remove(0)));
        self.log.0.push(Entry::Alloc {
            device,
            len,
            live,
            outcome: outcome(buffer.as_ref().map(drop).map_err(Clone::clone)),
        });
        let part = Part { allocation: self.allocations.len(), range: 0..len };
        self.owned.push(Owned { buffer: buffer.ok()?, part: part.clone() });
        self.allocations.push(Allocation { device, len, owners: 1, mask });
        Some((Some(self.owned.len() - 1), part))
    }

    fn split(&mut self, random: &mut Rng) -> Option<()> {
        let Owned { buffer, part: Part { allocation, range } } =
            self.owned.swap_remove(random.choice(0..self.owned.len())?);
        let middle = random.usize(range.start..=range.end);
        let ranges = [range.start..middle, middle..range.end];
        let buffers = buffer.split(ranges.iter().map(Range::len)).expect("the lengths add up");
        self.owned.extend(
            buffers
                .into_iter()
                .zip(ranges)
                .map(|(buffer, range)| Owned { buffer, part: Part { allocation, range } }),
        );
        self.allocations[allocation].owners += 1;
        Some(())
    }

    fn join(&mut self) -> Option<()> {
        let are_neighbours = |pair: &[Owned]| {
            pair[0].part.allocation == pair[1].part.allocation
                && pair[0].part.range.end == pair[1].part.range.start
        };
        let index = self.owned.windows(2).position(are_neighbours)?;
        let (back, Owned { buffer, mut part }) =
            (self.owned.remove(index + 1), self.owned.remove(index));
        part.range.end = back.part.range.end;
        self.allocations[part.allocation].owners -= 1;
        self.owned.push(Owned {
            buffer: Buffer::join(vec![buffer, back.buffer]).expect("they are neighbours"),
            part,
        });
        Some(())
    }

    /// The whole of a buffer, or half the time a part of it.
    fn narrow(random: &mut Rng, Part { allocation, range }: Part) -> Part {
        let start = if random.bool() {
            return Part { allocation, range };
        } else {
            random.usize(range.start..=range.end)
        };
        Part { allocation, range: start..random.usize((start + 1).min(range.end)..=range.end) }
    }

    /// Something to read: on `device` if one is given, and not the owned buffer `except`.
    fn pick(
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

    /// An operation that writes to one of the owned buffers.
    fn update(&mut self, kind: Move, value: u64, random: &mut Rng) -> Option<()> {
        let index = random.choice(0..self.owned.len())?;
        let (target, mut to) = (Some(index), Self::narrow(random, self.owned[index].part.clone()));
        let device = self.device_of(&to);
        let mut pick = |device| self.pick(random, device, target);
        let (action, buffers) = match kind {
            Move::Fill => (Action::Fill(value, to), vec![target]),
            Move::Write => (Action::Write(value, to), vec![target]),
            Move::Copy => {
                let (source, mut from) = pick(None)?;
                let len = from.range.len().min(to.range.len());
                (from.range.end, to.range.end) = (from.range.start + len, to.range.start + len);
                (Action::Copy(from, to), vec![source, target])
            }
            Move::Blend => {
                let (a, b) = (pick(Some(device))?, pick(Some(device))?);
                (Action::Blend(value, a.1, b.1, to), vec![a.0, b.0, target])
            }
            Move::Stir => pick(Some(device))
                .map(|(source, from)| (Action::Stir(value, from, to), vec![source, target]))?,
            _ => {
                self.table.program.has_failures.then(|| (Action::Fail(value, to), vec![target]))?
            }
        };
        self.operate(random, device, action, &buffers);
        Some(())
    }

    /// Submits an action to a random stream of `device`, perhaps after an earlier fence.
    fn operate(
        &mut self,
        random: &mut Rng,
        device: usize,
        action: Action,
        buffers: &[Option<usize>],
    ) {
        let own_streams = (0..self.streams.len())
            .filter(|&index| self.streams[index].0.device().index() == device);
        let stream = random.choice(Vec::from_iter(own_streams)).filter(|_| random.u8(..3) > 0);
        let mut queue = stream
            .map_or::<&Queue, _>(&self.table.runtime.devices()[device], |index| {
                &self.streams[index].0
            })
            .clone();
        let given = match random.u8(..8) {
            0 => self.recent_event(random),
            1 => random.choice(&self.gate_events).copied(),
            _ => None,
        };
        if let Some(event) = given {
            queue = queue.after(&self.events[event].fence);
        }
        if random.u8(..32) == 0 {
            queue = queue.keep(Arc::clone(&self.kept));
        }
        let after = Vec::from_iter(self.enclosing.iter().copied().chain(given));
        let (fence, read) = match self.submit(&queue, &action, buffers, random.bool()) {
            Ok(submitted) => submitted,
            Err(error) => return self.log.0.push(Entry::Refused(action, outcome(Err(error)))),
        };

        let allocations = Vec::from_iter(action.parts().map(|part| part.allocation));
        let is_transfer = match &action {
            Action::Copy(from, _) => self.device_of(from) != device,
            other => matches!(other, Action::Write(..) | Action::Read(_)),
        };
        let mut mask = after.iter().fold(0, |mask, &event| mask | self.events[event].mask);
        mask = allocations
            .iter()
            .fold(mask, |mask, &allocation| mask | self.allocations[allocation].mask);
        let stream_mask = match stream {
            Some(index) => Some(&mut self.streams[index].2),
            None => Some(&mut self.compute_masks[device]).filter(|_| !is_transfer),
        };
        if let Some(stream_mask) = stream_mask {
            *stream_mask |= mask;
            mask = *stream_mask;
        }
        allocations.iter().for_each(|&allocation| self.allocations[allocation].mask |= mask);
        let stream = stream.map(|index| self.streams[index].1);
        self.add_event(Event::Operation { device, stream, after, action }, fence, read, mask);
    }

    fn submit(
        &mut self,
        queue: &Queue,
        action: &Action,
        buffers: &[Option<usize>],
        panics: bool,
    ) -> Result<(Fence, Option<Readback<u64>>)> {
        // The target comes last, and is no other argument's buffer.
        let written =
            buffers.last().copied().flatten().filter(|_| !matches!(action, Action::Read(_)));
        let (before, rest) = self.owned.split_at_mut(written.unwrap_or(0));
        let (target, behind) = rest.split_at_mut(usize::from(written.is_some()));
        let source = |position: usize, part: &Part| {
            let (view, start): (&View<u64>, _) = match buffers[position] {
                Some(index) => {
                    let owned = before.get(index).unwrap_or_else(|| {
                        &behind[index - before.len() - usize::from(written.is_some())]
                    });
                    (&owned.buffer, owned.part.range.start)
                }
                None => (&self.table.shared[part.allocation], 0),
            };
            view.slice(part.range.start - start..part.range.end - start)
        };
        let target =
            target.first_mut().zip(action.parts().last()).map(|(Owned { buffer, part }, to)| {
                buffer.slice_mut(to.range.start - part.range.start..to.range.end - part.range.start)
            });
        let fence = match (action, target.transpose()?) {
            (Action::Fill(value, _), Some(mut to)) => queue.fill(*value, &mut to),
            (Action::Write(first, _), Some(mut to)) => {
                queue.write(Vec::from_iter((*first..).take(to.len())), &mut to)
            }
            (Action::Copy(from, _), Some(mut to)) => queue.copy(&source(0, from)?, &mut to),
            (Action::Blend(salt, a, b, _), Some(mut to)) => {
                blend(queue, *salt, &source(0, a)?, &source(1, b)?, &mut to)
            }
            (Action::Stir(salt, from, _), Some(mut to)) => {
                stir(queue, *salt, &source(0, from)?, &mut to)
            }
            // It unwinds without the panic hook, which would print.
            (&Action::Fail(number, _), Some(to)) => closure(queue, to, move || {
                if panics {
                    std::panic::resume_unwind(Box::new(format!("planted {number}")))
                } else {
                    Err(format!("planted {number}").into())
                }
            }),
            (Action::Read(from), _) => {
                return queue
                    .read(&source(0, from)?)
                    .map(|read| (read.fence().clone(), Some(read)));
            }
            _ => queue.barrier(),
        };
        Ok((fence?, None))
    }

    fn add_event(&mut self, event: Event, fence: Fence, read: Option<Readback<u64>>, mask: Mask) {
        self.events.push(Pending { fence, read, mask, entry: self.log.0.len() });
        self.log.0.push(Entry::Event(event, Ok(Vec::new())));
    }

    fn invoke(&mut self, random: &mut Rng, inside: &[Step]) {
        let (given, first, depth) = (
            self.recent_event(random).filter(|_| random.bool()),
            self.events.len(),
            self.enclosing.len(),
        );
        let after = given.map(|event| self.events[event].fence.clone()).unwrap_or_default();
        self.enclosing.extend(given);
        self.invocations += 1;
        let invoked = self.table.runtime.invoke_after("random", after, || {
            self.play_steps(inside);
            Ok(())
        });
        self.invocations -= 1;
        let is_operation = |&event: &usize| {
            matches!(self.log.0[self.events[event].entry], Entry::Event(Event::Operation { .. }, _))
        };
        let members = Vec::from_iter(
            self.enclosing.iter().copied().chain((first..self.events.len()).filter(is_operation)),
        );
        self.enclosing.truncate(depth);
        let mask = members.iter().fold(0, |mask, &event| mask | self.events[event].mask);
        self.add_event(
            Event::Invocation(members),
            invoked.expect("the function succeeds").1,
            None,
            mask,
        );
    }

    fn new_gate(&mut self, random: &mut Rng, device: usize) -> Option<()> {
        (!self.gates.is_full()).then_some(())?;
        let follows = self.recent_event(random).filter(|_| random.u8(..3) == 0);
        let fate = match (follows, random.u8(..8)) {
            (Some(event), _) => Fate::SignalAfter(
                self.table.runtime.devices()[device].clone(),
                self.events[event].fence.clone(),
            ),
            (None, 0) if self.table.program.has_failures => Fate::Fail,
            (None, 1) if self.table.program.has_failures => Fate::Abandon,
            _ => Fate::Signal,
        };
        let is_signalled = !matches!(fate, Fate::Fail | Fate::Abandon);
        let (fence, mask) = self.gates.add(
            self.table.runtime,
            fate,
            follows.map_or(0, |event| self.events[event].mask),
        );
        self.gate_events.push(self.events.len());
        self.add_event(Event::Gate { device, follows, is_signalled }, fence, None, mask);
        Some(())
    }

    /// Not inside an invocation, which a stream's signal would become a part of.
    fn open(&mut self, mask: Mask) {
        if self.invocations == 0 && mask & self.gates.closed() != 0 {
            self.note(format!("open gates {:b}", mask & self.gates.closed()));
            self.gates.open(mask).expect("a gate opens");
        }
    }

    fn wait(&mut self, event: usize, is_async: bool) {
        // Another thread's work may lie behind any of our gates, and ours behind theirs.
        let mask = if self.table.program.is_crowded { Mask::MAX } else { self.events[event].mask };
        if self.invocations == 0 {
            self.open(mask);
            let fence = &self.events[event].fence;
            let waited = if is_async {
                futures::executor::block_on(fence.into_future())
            } else {
                fence.wait()
            };
            self.log.0.push(Entry::Waited(event, outcome(waited)));
        }
    }
}
