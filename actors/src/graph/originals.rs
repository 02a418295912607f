//! Finds, and undoes, a recording's putting other buffers in its arguments' places. No replay would.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::inputs::{Binder, Bound, Hold, Place, Type};
use crate::buffer::Region;
use crate::{Buffer, Error, ErrorKind, Result};

/// A further owner of each argument, which keeps it from being freed. Those that the recording may
/// write are withheld from other threads until this is dropped.
pub(super) struct Originals {
    buffers: Vec<Original>,
    shape: u64,
}

struct Original {
    element: Type,
    is_withheld: bool,
    buffer: Buffer<u8>,
    /// The `Arc`, if it was in one.
    shared: Option<Box<dyn Any>>,
}

/// A device's address, and a key of its ledger.
type Allocation = (usize, usize);

fn allocation(region: &Region) -> Allocation {
    (std::ptr::from_ref(region.device()).addr(), region.key)
}

fn identity(region: &Region) -> (Allocation, Range<u64>) {
    (allocation(region), region.range())
}

/// Whether it is a `Buffer` that the arguments alone own. One in an `Arc` may have clones elsewhere.
fn is_owned(bound: &Bound<'_>) -> bool {
    matches!(bound.place, Some(Place::Buffer(_)))
}

impl Originals {
    pub fn of(binder: &Binder<'_>) -> Self {
        let originals = binder.buffers.iter().map(|bound| Original {
            element: bound.element,
            is_withheld: bound.hold >= Hold::Write,
            buffer: Buffer::sharing(&bound.region),
            shared: match bound.place {
                // SAFETY: the binder borrows it.
                Some(Place::Shared(place)) => Some(unsafe { place.as_ref() }.save()),
                _ => None,
            },
        });
        let this = Self { buffers: originals.collect(), shape: binder.shape() };
        for original in this.buffers.iter().filter(|original| original.is_withheld) {
            original.buffer.region.device().withhold(&original.buffer.region);
        }
        this
    }

    fn stop_withholding(&mut self) {
        for original in self.buffers.iter_mut().rev() {
            if std::mem::take(&mut original.is_withheld) {
                original.buffer.region.device().stop_withholding(&original.buffer.region);
            }
        }
    }

    /// `binder` has the arguments as the recording has left them. It comes from the user's code, and so
    /// may list anything that they hold.
    pub fn restore(mut self, binder: Binder<'_>) -> Result<()> {
        let misuse = |why: &str| Err(Error::new(ErrorKind::InvalidUse, why));
        self.stop_withholding();
        if binder.buffers.len() != self.buffers.len() || binder.shape() != self.shape {
            return misuse(
                "it adds, removes or moves buffers of its arguments, which a replay cannot do; they stay as it left them, and those that it made have no memory; make them before recording",
            );
        }
        let changed = Vec::from_iter((0..self.buffers.len()).filter(|&index| {
            identity(&binder.buffers[index].region) != identity(&self.buffers[index].buffer.region)
        }));
        let Some(&first) = changed.first() else { return Ok(()) };
        if self.can_put_back(&changed, &binder.buffers) {
            for index in changed {
                // SAFETY: the binder borrows the place exclusively, and the rest has just been checked.
                unsafe { self.buffers[index].put_back(&binder.buffers[index]) };
            }
        }
        misuse(&format!(
            "it puts another buffer in the place of buffer {first} of its arguments, which a replay cannot do; write into it, or return the new one"
        ))
    }

    /// Whether each changed place can take its original, and no bytes then have two owners. An original
    /// that has been moved out of the arguments has an owner still.
    fn can_put_back(&self, changed: &[usize], bounds: &[Bound<'_>]) -> bool {
        let displaced = changed.iter().map(|&index| &bounds[index]).filter(|bound| is_owned(bound));
        let displaced = HashSet::<_>::from_iter(displaced.map(|bound| identity(&bound.region)));
        let mut known_owners = HashMap::<Allocation, usize>::new();
        let owned = bounds.iter().filter(|bound| is_owned(bound)).map(|bound| &bound.region);
        for region in owned.chain(self.buffers.iter().map(|original| &original.buffer.region)) {
            *known_owners.entry(allocation(region)).or_default() += 1;
        }
        let has_no_other_owner = |region: &Region| {
            displaced.contains(&identity(region))
                || region.device().owners(region.key) == known_owners[&allocation(region)]
        };
        changed.iter().all(|&index| {
            let Original { element, buffer, shared, .. } = &self.buffers[index];
            let fits_place = match bounds[index].place {
                Some(Place::Buffer(_)) => shared.is_none() && has_no_other_owner(&buffer.region),
                Some(Place::Shared(_)) => shared.is_some(),
                None => false,
            };
            fits_place && element.is(&bounds[index].element)
        })
    }
}

impl Original {
    /// # Safety
    /// The place is borrowed exclusively and is of this type, and nothing else will own these bytes.
    unsafe fn put_back(&mut self, bound: &Bound<'_>) {
        // SAFETY: the same contract.
        unsafe {
            match (bound.place, &self.shared) {
                (Some(Place::Buffer(mut place)), _) => {
                    std::mem::swap(place.as_mut(), &mut self.buffer.region)
                }
                (Some(Place::Shared(mut place)), Some(saved)) => place.as_mut().put_back(&**saved),
                _ => {}
            }
        }
    }
}

/// The user's `bind` may panic before `restore` is reached.
impl Drop for Originals {
    fn drop(&mut self) {
        self.stop_withholding();
    }
}
