//! The moves that make, combine, cancel and wait for fences.

use fastrand::Rng;
use fencework::Fence;

use super::{Pending, Player};
use crate::programs::gates::{Fate, Mask};
use crate::programs::log::{Cancellation, Entry, Event, Outcome, outcome};
use crate::programs::moves::Step;

impl Player<'_> {
    pub(super) fn recent_event(&self, random: &mut Rng) -> Option<usize> {
        let recent = random.choice(self.events.len().saturating_sub(12)..self.events.len());
        recent.filter(|&event| !self.events[event].is_released)
    }

    /// Now and then, an earlier event for an operation to follow.
    pub(super) fn event_to_follow(&self, random: &mut Rng) -> Option<usize> {
        match random.u8(..8) {
            0 => self.recent_event(random),
            1 => random.choice(&self.gate_events).copied(),
            _ => None,
        }
    }

    pub(super) fn fence_of(&self, event: Option<usize>) -> Fence {
        event.map_or_default(|event| self.events[event].fence.clone())
    }

    /// All that an operation follows, if it is `given` this event.
    pub(super) fn followed_with(&self, given: Option<usize>) -> Vec<usize> {
        self.enclosing.iter().copied().chain(given).collect()
    }

    /// The gates that may hold any of these events.
    pub(super) fn mask_of(&self, events: &[usize]) -> Mask {
        events.iter().fold(0, |mask, &event| mask | self.events[event].mask)
    }

    /// The gates that surely hold whatever follows these events.
    pub(super) fn holders_of(&self, events: &[usize]) -> Mask {
        events.iter().fold(0, |mask, &event| mask | self.events[event].holders)
    }

    pub(super) fn invoke(&mut self, random: &mut Rng, inside: &[Step]) {
        let given = self.recent_event(random).filter(|_| random.bool());
        let first = self.events.len();
        let follows = self.followed_with(given);
        let outer = std::mem::replace(&mut self.enclosing, follows);
        self.invocations += 1;
        let invoked = self.table.runtime.invoke_after("random", self.fence_of(given), || {
            self.play_steps(inside);
            Ok(())
        });
        let ((), fence) = invoked.expect("the function succeeds");
        self.invocations -= 1;
        let follows = std::mem::replace(&mut self.enclosing, outer);
        let operations = (first..self.events.len()).filter(|&own| self.event(own).is_operation());
        let operations = Vec::from_iter(operations);
        let mask = self.mask_of(&follows) | self.mask_of(&operations);
        self.add_event(Event::Invocation { follows, operations }, fence, mask);
    }

    pub(super) fn new_gate(&mut self, random: &mut Rng, device: usize) -> Option<()> {
        if self.gates.is_full() {
            return None;
        }
        let follows = self.recent_event(random).filter(|_| random.u8(..3) == 0);
        let fate = match (follows, random.u8(..8)) {
            (Some(_), _) => Fate::SignalAfter(self.device(device).clone(), self.fence_of(follows)),
            (None, 0) if self.table.program.has_failures => Fate::Fail,
            (None, 1) if self.table.program.has_failures => Fate::Abandon,
            _ => Fate::Signal,
        };
        let is_signalled = !matches!(fate, Fate::Fail | Fate::Abandon);
        let needs = self.mask_of(follows.as_slice());
        let (fence, mask) = self.gates.add(self.table.runtime, fate, needs);
        let own = 1 << self.gate_events.len();
        self.gate_events.push(self.events.len());
        self.add_event(Event::Gate { device, follows, is_signalled }, fence, mask).holders = own;
        Some(())
    }

    /// It opens none inside an invocation, which a stream's signal would become a part of.
    pub(super) fn open(&mut self, mask: Mask) {
        let closed = mask & self.gates.closed();
        if self.invocations == 0 && closed != 0 {
            self.note(format!("open gates {closed:b}"));
            self.gates.open(mask).expect("a gate opens");
        }
    }

    /// `None` inside an invocation, where no gate can be opened, and so the thread may not block.
    pub(super) fn check_may_block(&self) -> Option<()> {
        (self.invocations == 0).then_some(())
    }

    /// Opens the gates that may hold the work which the thread is about to block for.
    pub(super) fn open_before_blocking(&mut self, mask: Mask) {
        // Another thread's work may lie behind any of our gates, and ours behind theirs.
        self.open(if self.table.program.is_crowded { Mask::MAX } else { mask });
    }

    pub(super) fn wait(&mut self, random: &mut Rng) -> Option<()> {
        let event = self.recent_event(random)?;
        self.check_may_block()?;
        self.open_before_blocking(self.events[event].mask);
        let fence = &self.events[event].fence;
        let waited = match random.bool() {
            true => futures::executor::block_on(fence.into_future()),
            false => fence.wait(),
        };
        self.log.push(Entry::Waited(event, outcome(waited)));
        Some(())
    }

    pub(super) fn poll(&mut self, random: &mut Rng) -> Option<()> {
        let event = self.recent_event(random)?;
        let polled = self.events[event].fence.poll()?;
        self.log.push(Entry::Waited(event, outcome(polled)));
        Some(())
    }

    pub(super) fn release(&mut self) -> Option<()> {
        self.check_may_block()?;
        self.open_before_blocking(0);
        let closed = self.gates.closed();
        for event in 0..self.events.len() {
            let Pending { mask, is_released, .. } = self.events[event];
            // Later operations may be told to follow any gate.
            if mask & closed == 0 && !is_released && !self.gate_events.contains(&event) {
                let outcome = self.settle(event);
                self.log.push(Entry::Waited(event, outcome));
            }
        }
        Some(())
    }

    /// Waits for an event, puts its outcome in its place in the log, and drops its fence.
    pub(super) fn settle(&mut self, event: usize) -> Outcome {
        let pending = &mut self.events[event];
        pending.is_released = true;
        let fence = std::mem::take(&mut pending.fence);
        let Entry::Event(_, found) = &mut self.log.entries[pending.entry] else {
            unreachable!("it was logged as one")
        };
        // What a mapping has read is there already.
        let mapped = std::mem::replace(found, Ok(Vec::new())).unwrap_or_default();
        *found = outcome(match pending.read.take() {
            Some(read) => read.wait(),
            None => fence.wait().map(|()| mapped),
        });
        found.as_ref().map(drop).map_err(Clone::clone)
    }

    /// It prefers an event that may be held, since any other has often ended already.
    pub(super) fn cancel(&mut self, random: &mut Rng) -> Option<()> {
        if !self.table.program.has_failures {
            return None;
        }
        let closed = self.gates.closed();
        let may_be_held = |&event: &usize| self.events[event].mask & closed != 0;
        let held = random.choice(Vec::from_iter((0..self.events.len()).filter(may_be_held)));
        let chosen = held.filter(|_| random.bool()).or_else(|| self.recent_event(random))?;
        self.events[chosen].fence.cancel();
        let covered = match self.event(chosen) {
            Event::Invocation { operations, .. } => operations.clone(),
            Event::Gate { .. } => Vec::new(),
            Event::Operation { .. } | Event::Rank(_) => vec![chosen],
        };
        self.note(format!("cancel #{chosen}"));
        for event in covered {
            self.note_cancelled(event);
        }
        Some(())
    }

    pub(super) fn note_cancelled(&mut self, event: usize) {
        let is_held = self.events[event].holders & self.gates.closed() != 0;
        let when = if is_held { Cancellation::InTime } else { Cancellation::Racing };
        self.log.push(Entry::Cancelled(event, when));
    }
}
