//! The program's own memory, while buffers hold it.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;
use std::task::{Wake, Waker};

use fencework_devices::Registration;
use fencework_devices::sim::Touch;
use parking_lot::Mutex;

use crate::Error;
use crate::actor::scheduler::Context;
use crate::error::{Site, guarded};
use crate::mailbox::{Placement, Registering};
use crate::pool::{ALIGNMENT, Deferred};
use crate::queue::Kept;
use crate::runtime::Helper;
use crate::timeline::Points;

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

/// Says which dropped buffer may have become due, so that the actor need not look at them all.
struct Reminder {
    number: u64,
    to_check: Arc<Mutex<Vec<u64>>>,
    actor: Waker,
}

impl Wake for Reminder {
    fn wake(self: Arc<Self>) {
        self.to_check.lock().push(self.number);
        self.actor.wake_by_ref();
    }
}

/// Each buffer is known by its placement's number.
#[derive(Default)]
pub(super) struct Registry {
    live: HashMap<u64, Registered>,
    leaving: BTreeMap<u64, Deferred<Registered>>,
    /// Those of `leaving` that are new, or whose reminders have been woken.
    to_check: Arc<Mutex<Vec<u64>>>,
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
        self.to_check.lock().push(number);
        address
    }

    /// Releases those whose last uses have completed. A reminder comes just after such a completion,
    /// so only a thorough look is certain to find them all.
    pub fn release(&mut self, actor: &Waker, is_thorough: bool) {
        if self.leaving.is_empty() {
            return;
        }
        let mut numbers = mem::take(&mut *self.to_check.lock());
        if is_thorough {
            numbers = self.leaving.keys().copied().collect();
        }
        for number in numbers {
            let Some(leaving) = self.leaving.get_mut(&number) else { continue };
            let to_check = Arc::clone(&self.to_check);
            let waker = &Waker::from(Arc::new(Reminder { number, to_check, actor: actor.clone() }));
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
