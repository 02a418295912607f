//! The moves that submit an operation to one queue.

use std::sync::Arc;

use fastrand::Rng;
use fencework::topology::Route;
use fencework::{Fence, MemoryKind, Queue, Readback, Result, Slice, View};

use super::graphs::replayed_blend;
use super::groups::carried_copy;
use super::{Player, Table};
use crate::kernels::{blend, closure, stir};
use crate::programs::gates::Mask;
use crate::programs::log::{Action, Entry, Event, Part, failure};
use crate::programs::moves::Move;
use crate::programs::program::Reach;

/// How an action is submitted.
struct Manner {
    queue: Queue,
    /// The queue waits for this already, and a group must be told to.
    follows: Fence,
    /// Most actions can be made in two ways, which must give the same.
    is_other_way: bool,
}

impl Player<'_> {
    pub(super) fn fetch(&mut self, random: &mut Rng, device: usize) -> Option<()> {
        let (source, from) = self.pick(random, None, None)?;
        let (target, to) = self.allocate(random, device, from.range.len())?;
        self.operate(random, device, Action::Copy(from, to), &[source, target]);
        Some(())
    }

    /// An operation that only reads a buffer.
    pub(super) fn read_out(&mut self, random: &mut Rng, action: fn(Part) -> Action) -> Option<()> {
        let (source, from) = self.pick(random, None, None)?;
        self.operate(random, self.device_of(&from), action(from), &[source]);
        Some(())
    }

    /// Any operation that writes to the owned buffer `index`.
    pub(super) fn update_at_random(&mut self, index: usize, random: &mut Rng) {
        use Move::{Blend, Copy, Fail, Fill, Stir, Write};
        const KINDS: [Move; 9] = [Fill, Write, Copy, Copy, Blend, Blend, Stir, Stir, Fail];
        let kind = KINDS[random.usize(..KINDS.len())];
        self.update(index, kind, u64::from(random.u16(..)), random);
    }

    /// An operation of this kind that writes to the owned buffer `index`.
    pub(super) fn update(
        &mut self,
        index: usize,
        kind: Move,
        value: u64,
        random: &mut Rng,
    ) -> Option<()> {
        let target = Some(index);
        let to = Self::narrow(random, self.owned[index].part.clone());
        let device = self.device_of(&to);
        let mut pick = |device| self.pick(random, device, target);
        let (action, buffers) = match kind {
            Move::Fill => (Action::Fill(value, to), vec![target]),
            Move::Write => (Action::Write(value, to), vec![target]),
            Move::Load if self.folder.is_some() => (Action::Load(to), vec![target]),
            Move::Fail if self.table.program.has_failures => {
                (Action::Fail(value, to), vec![target])
            }
            Move::Copy => {
                let (source, from) = pick(None)?;
                let len = from.range.len().min(to.range.len());
                (Action::Copy(from.slice(0..len), to.slice(0..len)), vec![source, target])
            }
            Move::Blend => {
                let (first, a) = pick(Some(device))?;
                let (second, b) = pick(Some(device))?;
                (Action::Blend(value, a, b, to), vec![first, second, target])
            }
            Move::Stir => {
                let (source, from) = pick(Some(device))?;
                (Action::Stir(value, from, to), vec![source, target])
            }
            _ => return None,
        };
        self.operate(random, device, action, &buffers);
        Some(())
    }

    /// Submits an action to a random stream of `device`, perhaps after an earlier fence.
    /// `buffers` names the owned buffer of each source and then of the target, or has `None` for a shared one.
    pub(super) fn operate(
        &mut self,
        random: &mut Rng,
        device: usize,
        action: Action,
        buffers: &[Option<usize>],
    ) {
        let stream = self.choose_stream(random, device, &action);
        let given = self.event_to_follow(random);
        let follows = self.fence_of(given);
        let mut queue = match stream {
            Some(index) => self.streams[index].stream.after(&follows),
            None => self.device(device).after(&follows),
        };
        if random.u8(..32) == 0 {
            queue = queue.keep(Arc::clone(&self.kept));
        }
        let manner = Manner { queue, follows, is_other_way: random.bool() };
        let (fence, read) = loop {
            match self.submit(&manner, &action, buffers).map_err(|error| failure(&error)) {
                Ok(submitted) => break submitted,
                Err(refusal) if refusal.1.contains("an earlier checkpoint of") => {
                    self.log.push(Entry::Reported(refusal));
                }
                Err(refusal) => return self.log.push(Entry::Refused(action, refusal)),
            }
        };
        let after = self.followed_with(given);
        let mask = self.pass_gates_on(self.mask_of(&after), device, stream, &action);
        let stream = stream.map(|index| self.streams[index].number);
        self.add_event(Event::Operation { device, stream, after, action }, fence, mask).read = read;
    }

    fn choose_stream(&self, random: &mut Rng, device: usize, action: &Action) -> Option<usize> {
        // A copy to the host's memory is run by its source's device.
        let runner = match action {
            Action::Copy(from, to) if self.is_on_host(to) && !self.is_on_host(from) => {
                self.device_of(from)
            }
            _ => device,
        };
        let is_fit = |&index: &usize| {
            runner == device && self.streams[index].stream.device().index() == device
        };
        let streams = Vec::from_iter((0..self.streams.len()).filter(is_fit));
        random.choice(streams).filter(|_| random.u8(..3) > 0)
    }

    fn is_on_host(&self, part: &Part) -> bool {
        self.allocations[part.allocation].kind.is_on_host()
    }

    /// Whether the action runs on the compute stream, if it is given to the device.
    fn is_compute(&self, action: &Action) -> bool {
        match action {
            Action::Copy(from, to) => {
                self.device_of(from) == self.device_of(to)
                    && !self.is_on_host(from)
                    && !self.is_on_host(to)
            }
            Action::Fill(_, to) => !self.is_on_host(to),
            Action::Write(..) | Action::Read(_) | Action::Save(_) | Action::Load(_) => false,
            _ => true,
        }
    }

    /// Returns the gates that may hold an operation, which from now on may hold all that it uses.
    fn pass_gates_on(
        &mut self,
        mut mask: Mask,
        device: usize,
        stream: Option<usize>,
        action: &Action,
    ) -> Mask {
        let uses_file = matches!(action, Action::Save(_) | Action::Load(_));
        for part in action.parts() {
            mask |= self.allocations[part.allocation].mask;
        }
        if uses_file {
            mask |= self.file_mask;
        }
        if let Some(index) = stream {
            mask |= self.streams[index].mask;
            self.streams[index].mask = mask;
        } else if self.is_compute(action) {
            mask |= self.compute_masks[device];
            self.compute_masks[device] = mask;
        }
        if uses_file {
            self.file_mask = mask;
        }
        for part in action.parts() {
            self.allocations[part.allocation].mask |= mask;
        }
        mask
    }

    fn submit(
        &mut self,
        manner: &Manner,
        action: &Action,
        buffers: &[Option<usize>],
    ) -> Result<(Fence, Option<Readback<u64>>)> {
        let table = self.table;
        let Manner { queue, is_other_way, .. } = manner;
        let file = self.folder.as_ref().map_or_default(|folder| folder.path().join("file"));
        // The target's buffer is no source's, so it can be set apart from theirs.
        let written = action.target().zip(buffers.last().copied().flatten());
        let mut others = Vec::from_iter(self.owned.iter_mut().map(Some));
        let target = written.and_then(|(part, index)| Some(others[index].take()?.slice_mut(part)));
        let source = |position: usize, part: &Part| -> Result<Slice<'_, u64>> {
            match buffers[position] {
                Some(index) => Ok(others[index].as_ref().expect("it is no target").slice(part)),
                None => table.shared[part.allocation].slice(part.range.clone()),
            }
        };
        let fence = match (action, target) {
            (Action::Fill(value, _), Some(mut to)) => queue.fill(*value, &mut to),
            (Action::Write(first, _), Some(mut to)) => {
                queue.write(Vec::from_iter((*first..).take(to.len())), &mut to)
            }
            (Action::Copy(from, _), Some(mut to)) => {
                copy(table, manner, &source(0, from)?, &mut to)
            }
            (Action::Blend(salt, a, b, _), Some(mut to)) => {
                let reach = table.program.graphs;
                let is_replayed =
                    *is_other_way && reach != Reach::None && a.allocation != b.allocation;
                let a = source(0, a)?;
                let b = source(1, b)?;
                match is_replayed {
                    true => replayed_blend(table.runtime, reach, queue, *salt, [&a, &b], &mut to),
                    false => blend(queue, *salt, &a, &b, &mut to),
                }
            }
            (Action::Stir(salt, from, _), Some(mut to)) => {
                stir(queue, *salt, &source(0, from)?, &mut to)
            }
            (Action::Fail(number, _), Some(mut to)) => fail(manner, *number, &mut to),
            (Action::Read(from), _) => {
                let source = source(0, from)?;
                let read = match is_other_way {
                    true => queue.read_into(&source, vec![1; source.len()])?,
                    false => queue.read(&source)?,
                };
                return Ok((read.fence().clone(), Some(read)));
            }
            (Action::Save(from), _) => {
                let mut checkpoint = queue.checkpoint(file)?;
                checkpoint.add(&source(0, from)?)?;
                checkpoint.commit()
            }
            (Action::Load(_), Some(mut to)) => queue.load(file, 0, &mut to),
            (Action::Barrier, _) => queue.barrier(),
            _ => unreachable!("{action:?} is no operation of a queue"),
        };
        Ok((fence?, None))
    }
}

/// A copy through a relay, through a group, or by the route that the runtime chooses.
fn copy(
    table: &Table<'_>,
    manner: &Manner,
    source: &View<u64>,
    target: &mut View<u64>,
) -> Result<Fence> {
    let from = source.device().index();
    let to = target.device().index();
    if let Some(relay) = table.program.relay(table.runtime.topology(), from, to) {
        return manner.queue.copy_via(Route::Relayed(relay), source, target);
    }
    let may_be_carried = table.program.graphs == Reach::AllDevices
        && from != to
        && [source.kind(), target.kind()] == [MemoryKind::Device; 2];
    match manner.is_other_way && may_be_carried {
        true => carried_copy(table.runtime, &manner.follows, source, target),
        false => manner.queue.copy(source, target),
    }
}

/// A closure that returns an error or panics.
fn fail(manner: &Manner, number: u64, target: &mut View<u64>) -> Result<Fence> {
    let panics = manner.is_other_way;
    closure(&manner.queue, target, move || {
        let cause = format!("planted {number}");
        if panics {
            // This unwinds without the panic hook, which would print.
            std::panic::resume_unwind(Box::new(cause));
        }
        Err(cause.into())
    })
}
