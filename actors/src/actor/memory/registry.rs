//! The program's own memory, while buffers hold it.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::task::Waker;

use fencework_devices::Registration;
use fencework_devices::sim::Touch;

use crate::Error;
use crate::actor::scheduler::Context;
use crate::error::{Site, guarded};
use crate::mailbox::{Placement, Registering};
use crate::pool::{ALIGNMENT, Deferred};
use crate::queue::Kept;
use crate::runtime::Helper;
use crate::timeline::{Points, Reminders};

struct Registered {
    address: Option<u64>,
    /// These two are `None` only while this is dropped.
    registration: Option<Registration>,
    owner: Option<Kept>,
    helper: Helper,
    site: Site,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.registration = None;
        self.helper.drop_later(self.owner.take(), self.site);
    }
}

/// Each buffer is known by its placement's number.
#[derive(Default)]
pub(super) struct Registry {
    live: HashMap<u64, Registered>,
    leaving: BTreeMap<u64, Deferred<Registered>>,
    /// Those of `leaving` that are new, or one of whose uses has completed.
    to_check: Reminders,
}

impl Registry {
    pub fn register(&mut self, request: Registering, number: u64, context: &mut Context) {
        let Registering { slot, address, bytes, owner, site, must_lock } = request;
        let (number, is_locked) =
            if must_lock { (number, bytes > 0) } else { (number | Touch::UNCHECKED, false) };
        let registration = guarded(|| match is_locked {
            false => Ok(Box::new(()) as Registration),
            // SAFETY: the owner keeps the range valid, and is dropped only after the registration.
            _ => unsafe { context.backend.register(address, bytes) }.map_err(Error::from_backend),
        });
        let placement = registration.map_or_else(Placement::failed, |registration| {
            if let Some(simulated) = context.simulated().filter(|_| is_locked) {
                simulated.placed(address..address + bytes, number, site);
                simulated.written(address..address + bytes, number, site);
            }
            let (registration, owner, helper) =
                (Some(registration), Some(owner), context.helper.clone());
            self.live.insert(
                number,
                Registered {
                    address: is_locked.then_some(address),
                    registration,
                    owner,
                    helper,
                    site,
                },
            );
            Placement { address: address - address % ALIGNMENT, number, ..Placement::default() }
        });
        // SAFETY: we are the owner's actor, and this is the slot's request.
        unsafe { slot.set(placement) };
    }

    /// Returns the memory's address, if it was locked.
    pub fn free(&mut self, number: u64, uses: Points) -> Option<u64> {
        let registered = self.live.remove(&number)?;
        let address = registered.address;
        self.leaving.insert(number, Deferred::new(uses, registered));
        self.to_check.add(number);
        address
    }

    /// Releases those whose last uses have completed. A reminder comes just after such a completion,
    /// so only a thorough look is certain to find them all.
    pub fn release(&mut self, actor: &Waker, is_thorough: bool) {
        if self.leaving.is_empty() {
            return;
        }
        let mut numbers = self.to_check.take();
        if is_thorough {
            numbers = self.leaving.keys().copied().collect();
        }
        for number in numbers {
            let Some(leaving) = self.leaving.get_mut(&number) else { continue };
            let waker = &self.to_check.waker(number, actor);
            let is_in_use = !leaving.is_due(waker);
            if !is_in_use {
                self.leaving.remove(&number);
            }
        }
    }

    pub fn take_all(&mut self) -> impl Send + use<> {
        let leaving = mem::take(&mut self.leaving).into_values().map(|leaving| leaving.action);
        Vec::from_iter(leaving.chain(self.live.drain().map(|(_, registered)| registered)))
    }
}
