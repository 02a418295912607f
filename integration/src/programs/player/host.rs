//! The move that reaches a buffer from the host.

use fastrand::Rng;
use fencework::{Fence, MemoryKind, Result, View};

use super::Player;
use crate::programs::log::{Action, Entry, Event, failure, outcome};

/// The mapping's fence, and what it read.
fn map(action: &Action, view: &mut View<u64>) -> Result<(Fence, Result<Vec<u64>>)> {
    let Action::Write(first, _) = *action else {
        let mapping = view.map()?;
        return Ok((mapping.fence().clone(), mapping.wait().map(|mapped| mapped.to_vec())));
    };
    let mapping = view.map_write_only()?;
    let fence = mapping.fence().clone();
    let written = mapping.wait().map(|mut mapped| {
        for (element, value) in mapped.iter_mut().zip(first..) {
            *element = value;
        }
        Vec::new()
    });
    Ok((fence, written))
}

impl Player<'_> {
    pub(super) fn map(&mut self, value: u64, random: &mut Rng) -> Option<()> {
        self.check_may_block()?;
        let is_mappable = |&index: &usize| self.owned[index].memory.kind() != MemoryKind::Device;
        let index = random.choice(Vec::from_iter((0..self.owned.len()).filter(is_mappable)))?;
        let part = Self::narrow(random, self.owned[index].part.clone());
        self.open_before_blocking(self.allocations[part.allocation].mask);

        let device = self.device_of(&part);
        let mut view = self.owned[index].slice_mut(&part);
        let action = if random.bool() { Action::Write(value, part) } else { Action::Read(part) };
        match map(&action, &mut view) {
            Ok((fence, read)) => {
                let event = Event::Operation { device, stream: None, after: Vec::new(), action };
                let entry = self.add_event(event, fence, 0).entry;
                let read = outcome(read);
                self.log.push(Entry::Waited(self.events.len() - 1, read.clone().map(drop)));
                if let Entry::Event(_, found) = &mut self.log.entries[entry] {
                    *found = read;
                }
            }
            Err(error) => self.log.push(Entry::Refused(action, failure(&error))),
        }
        Some(())
    }
}
