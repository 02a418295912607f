//! A thread's semaphores, each with its fate decided when it is made.

use fencework::{Device, Fence, Runtime, Semaphore};

/// A set of gates, by their numbers.
pub(super) type Mask = u64;

/// This stands for the other ranks of a group, which the pool counts as a gate that opens by itself.
pub(super) const PARTNERS: Mask = 1 << (Mask::BITS - 1);

pub(super) enum Fate {
    Signal,
    Fail,
    Abandon,
    /// A new stream of this device signals it, after this fence.
    SignalAfter(Device, Fence),
}

struct Gate {
    semaphore: Semaphore,
    value: u64,
    fate: Fate,
    /// What must open before this one can.
    needs: Mask,
}

#[derive(Default)]
pub(super) struct Gates {
    /// `None` once it has met its fate.
    gates: Vec<Option<Gate>>,
    /// A semaphore that the host signals, and its highest value in use.
    ladder: Option<(Semaphore, u64, Mask)>,
}

impl Gates {
    pub fn is_full(&self) -> bool {
        1 << self.gates.len() == PARTNERS
    }

    /// Returns the gate's fence, and the gates that it stands for.
    pub fn add(&mut self, runtime: &Runtime, fate: Fate, mut needs: Mask) -> (Fence, Mask) {
        let own = 1 << self.gates.len();
        let (semaphore, value) = match fate {
            Fate::Signal => {
                let (semaphore, value, lower) =
                    self.ladder.get_or_insert_with(|| (runtime.semaphore(0), 0, 0));
                (needs, *value, *lower) = (*lower, *value + 2, *lower | own);
                (semaphore.clone(), *value)
            }
            _ => (runtime.semaphore(0), 1),
        };
        let fence = semaphore.at(value);
        self.gates.push(Some(Gate { semaphore, value, fate, needs }));
        (fence, own | needs)
    }

    pub fn closed(&self) -> Mask {
        self.gates
            .iter()
            .enumerate()
            .filter(|(_, gate)| gate.is_some())
            .map(|(number, _)| 1 << number)
            .sum()
    }

    /// Opens these gates, and those that they need, oldest first.
    pub fn open(&mut self, mut mask: Mask) -> fencework::Result<()> {
        for (number, gate) in self.gates.iter().enumerate().rev() {
            mask |= gate.as_ref().filter(|_| mask >> number & 1 == 1).map_or(0, |gate| gate.needs);
        }
        let chosen =
            self.gates.iter_mut().enumerate().filter(|(number, _)| mask >> number & 1 == 1);
        for (number, Gate { semaphore, value, fate, .. }) in
            chosen.filter_map(|(number, gate)| Some((number, gate.take()?)))
        {
            match fate {
                Fate::Signal => semaphore.signal(value)?,
                Fate::Fail => semaphore.fail(format!("planted in gate {number}")),
                Fate::Abandon => {}
                Fate::SignalAfter(device, fence) => {
                    drop(device.stream()?.after(fence).signal(&semaphore, value)?)
                }
            }
        }
        Ok(())
    }

    /// The gates that are still closed when the runtime shuts down.
    pub fn is_closed(&self, number: usize) -> bool {
        self.gates[number].is_some()
    }
}
