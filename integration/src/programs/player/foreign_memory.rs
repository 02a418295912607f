//! The moves that adopt and borrow another library's memory.

use std::ptr::NonNull;
use std::sync::Arc;

use fastrand::Rng;
use fencework::{Backend, Error, MemoryKind, View};

use super::{Allocation, Memory, Player};
use crate::programs::gates::PARTNERS;
use crate::programs::library::FIRST_VALUE_END;
use crate::programs::log::{Action, Cancellation, Entry, Event, Handover, Part, outcome};
use crate::programs::moves::Step;
use crate::programs::program::Reach;

/// The owner of adopted host memory.
struct Owner {
    elements: Vec<u64>,
    /// The player counts these, and so sees an owner that is never dropped.
    _kept: Arc<()>,
}

impl Drop for Owner {
    /// A use that comes after this reads wrong values, even if the allocator leaves the memory alone.
    fn drop(&mut self) {
        self.elements.fill(u64::MAX);
        std::hint::black_box(&self.elements);
    }
}

/// Where borrowed memory lies.
enum Lender {
    Host(Vec<u64>),
    /// The device's library keeps it under this number.
    Gpu {
        device: usize,
        number: usize,
    },
}

/// Memory whose borrow has ended, and what it held then.
pub(super) struct Returned {
    memory: Lender,
    contents: Vec<u64>,
}

impl Player<'_> {
    /// `None` on GPUs where the thread has no other library.
    pub(super) fn check_has_library(&self) -> Option<()> {
        (self.device(0).backend() != Backend::Cuda || !self.libraries.is_empty()).then_some(())
    }

    pub(super) fn adopt(&mut self, random: &mut Rng, device: usize) -> Option<()> {
        // Whether an invocation counts an adoption as its own depends on the backend.
        self.check_has_library().filter(|()| self.invocations == 0)?;
        let first = random.u64(..FIRST_VALUE_END);
        let given = self.recent_event(random).filter(|_| random.bool());
        let queue = self.device(device).after(self.fence_of(given));
        let buffer = match self.libraries.get_mut(device) {
            Some(library) => queue.adopt_cuda(library.slice_from(first)).map_err(Into::into),
            None => {
                let mut elements = self.consecutive(first);
                let address = elements.as_mut_ptr() as u64;
                let len = elements.len();
                let owner = Owner { elements, _kept: Arc::clone(&self.kept) };
                // SAFETY: the owner has the elements, and touches them only when it is dropped.
                unsafe { queue.adopt(address, len, owner) }.map_err(Error::from)
            }
        };
        let buffer = buffer.expect("memory of the device can be adopted");
        let fence = buffer.fence();
        let part = self.own_foreign(Memory::Own(buffer), device, first);
        let after = Vec::from_iter(given);
        let mask = self.mask_of(&after);
        self.allocations[part.allocation].mask = mask;
        let action = Action::Adopt(part);
        self.add_event(Event::Operation { device, stream: None, after, action }, fence, mask);
        Some(())
    }

    /// `None` if the thread cannot borrow now. It has then made none of the steps.
    pub(super) fn borrow(&mut self, random: &mut Rng, inside: &[Step]) -> Option<()> {
        self.check_has_library()?;
        self.check_may_block()?;
        let index = random.usize(..self.table.shared.len());
        let device = self.device(index);
        let first = random.u64(..FIRST_VALUE_END);
        let len = self.table.program.len_max;
        // The function is called at once, so the borrowed memory is the next allocation.
        let part = Part { allocation: self.allocations.len(), range: 0..len };
        let first_event = self.events.len();
        let ends_early = self.table.program.has_failures && random.u8(..4) == 0;
        self.broken_borrows += usize::from(ends_early);
        let mut play = |player: &mut Self, view: &mut View<u64>| {
            player.play_with(random, view, first, inside);
            let mask = player.allocations[part.allocation].mask;
            // Even a borrow that ends early waits for a rank's partners, and a copy may be a message.
            let may_have_partners =
                mask & PARTNERS != 0 || player.table.program.graphs == Reach::AllDevices;
            if !ends_early || may_have_partners {
                player.open_before_blocking(mask);
            }
            if ends_early { Err(Error::user("planted in a borrow")) } else { Ok(()) }
        };
        let (result, contents, memory) = match self.libraries.get_mut(index) {
            None => {
                let mut elements = self.consecutive(first);
                let result = device.borrow_host(&mut elements, |view| play(self, view));
                (result, elements.clone(), Lender::Host(elements))
            }
            Some(library) => {
                let stream = Arc::clone(&library.stream);
                let mut slice = library.slice_from(first);
                let issued = device.borrow_cuda(&stream, &mut slice, |view| play(self, view));
                // The library reads before anyone waits, so only its stream's order keeps it right.
                let number = self.libraries[index].keep(slice);
                let contents = self.libraries[index].read(number, len);
                let result = issued.and_then(|((), all_uses)| all_uses.wait());
                (result, contents, Lender::Gpu { device: index, number })
            }
        };
        if ends_early {
            self.broken_borrows -= 1;
            self.note_uses_cancelled(first_event, part.allocation);
        }
        self.returned.push(Returned { memory, contents: contents.clone() });
        let handover = if ends_early { Handover::BrokenBorrow } else { Handover::Borrow };
        self.log.push(Entry::Shown { handover, part, outcome: outcome(result), contents });
        Some(())
    }

    /// A borrow that ends early cancels those uses of its memory that a gate holds.
    fn note_uses_cancelled(&mut self, first_event: usize, allocation: usize) {
        let is_borrowed = |part: &Part| part.allocation == allocation && !part.range.is_empty();
        for event in first_event..self.events.len() {
            match self.event(event) {
                Event::Operation { action, .. } if action.parts().any(is_borrowed) => {
                    self.note_cancelled(event);
                }
                // The player does not remember which buffers a rank has used.
                Event::Rank(_) => self.log.push(Entry::Cancelled(event, Cancellation::Racing)),
                _ => {}
            }
        }
    }

    /// All work has ended, and none may have written to borrowed memory after its return.
    pub(super) fn check_returned_memory(&mut self) {
        for Returned { memory, contents } in self.returned.drain(..) {
            let now = match memory {
                Lender::Host(elements) => elements,
                Lender::Gpu { device, number } => {
                    self.libraries[device].read(number, contents.len())
                }
            };
            assert_eq!(now, contents, "borrowed memory has changed since its return");
        }
    }

    /// Makes the steps with `view` among the owned buffers. It uses the view before and after them, since they may not.
    fn play_with(&mut self, random: &mut Rng, view: &mut View<u64>, first: u64, inside: &[Step]) {
        let device = view.device().index();
        let part = self.own_foreign(Memory::Borrowed(NonNull::from(view)), device, first);
        let position = |player: &Self| {
            let found = player.owned.iter().position(|own| own.part.allocation == part.allocation);
            found.expect("no step drops borrowed memory")
        };
        self.update_at_random(position(self), random);
        self.play_steps(inside);
        self.update_at_random(position(self), random);
        self.owned.swap_remove(position(self));
    }

    fn consecutive(&self, first: u64) -> Vec<u64> {
        (first..).take(self.table.program.len_max).collect()
    }

    fn own_foreign(&mut self, memory: Memory, device: usize, first: u64) -> Part {
        let len = memory.len();
        self.log.push(Entry::Foreign { device, first, len });
        let allocation = Allocation::new(device, MemoryKind::Device, len);
        let index = self.own(memory, Allocation { is_foreign: true, ..allocation });
        self.owned[index].part.clone()
    }
}
