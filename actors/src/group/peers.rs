//! What a group keeps in a process whose partners are all in other processes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::endings::Endings;
use super::part::{Channel, Posting};
use super::rendezvous::fixed_hash;
use super::worker::Worker;
use crate::timeline::Gate;
use crate::{Fence, Result};

/// One communicator.
pub(super) struct Connection {
    pub worker: Worker,
    pub ended: Endings,
    /// The number of the last operation that has gone to the worker.
    pub sent: AtomicU64,
}

/// A collective whose buffers were given memory that a message still uses.
#[derive(Clone)]
pub(super) struct HeldCollective {
    pub number: u64,
    pub fence: Fence,
    pub gate: Gate,
}

pub(super) struct Peers {
    /// By channel.
    pub connections: [Connection; 2],
    /// The group's name in every process, which no other group of the job has.
    key: String,
    rank: usize,
    size: usize,
    /// The sum of the weights of what this process has submitted to any group. The sums of all processes
    /// add up to zero if each rank has made every collective, and each message has its partner.
    balance: Arc<AtomicU64>,
    /// How many calls of `Runtime::ranks` have had the group before this one. It rises only in a job with
    /// one communicator, since elsewhere each call has a group of its own.
    pub earlier_calls: AtomicU64,
    /// How often the subgroup of these ranks has been formed.
    subgroups: Mutex<HashMap<Vec<usize>, u64>>,
    held: Mutex<VecDeque<HeldCollective>>,
    has_left: AtomicBool,
}

impl Peers {
    pub fn new(
        connections: [Connection; 2],
        key: String,
        rank: usize,
        size: usize,
        balance: &Arc<AtomicU64>,
    ) -> Self {
        let peers = Self {
            connections,
            key,
            rank,
            size,
            balance: Arc::clone(balance),
            earlier_calls: AtomicU64::new(0),
            subgroups: Mutex::default(),
            held: Mutex::default(),
            has_left: AtomicBool::new(false),
        };
        // Connecting takes every rank, as a collective does.
        peers.balance.fetch_add(peers.collective_weight(), Ordering::Relaxed);
        peers
    }

    /// The first rank's weight cancels those of all the others.
    fn collective_weight(&self) -> u64 {
        let each = fixed_hash(&self.key);
        if self.rank == 0 { each.wrapping_mul(self.size as u64 - 1) } else { each.wrapping_neg() }
    }

    /// What an operation adds to the balance.
    pub fn weight_of(&self, posting: &Posting) -> u64 {
        let Posting::Messages(items) = posting else { return self.collective_weight() };
        let weights = items.iter().map(|item| match item.is_send {
            true => fixed_hash((&self.key, self.rank, item.peer)),
            false => fixed_hash((&self.key, item.peer, self.rank)).wrapping_neg(),
        });
        weights.fold(0, u64::wrapping_add)
    }

    pub fn note_submitted(&self, channel: Channel, number: u64, fence: &Fence, weight: u64) {
        self.balance.fetch_add(weight, Ordering::Relaxed);
        if channel == Channel::Messages {
            return;
        }
        let gates = fence.gates();
        if let Some(gate) =
            gates.iter().find(|gate| gate.through.is_some() && gate.fence.is_group_gate())
        {
            let mut held = self.held.lock();
            forget_released(&mut held);
            held.push_back(HeldCollective { number, fence: fence.clone(), gate: gate.clone() });
        }
    }

    /// The collective that is next in this process, if it waits for memory that a message uses.
    pub fn held_collective(&self) -> Option<HeldCollective> {
        let mut held = self.held.lock();
        forget_released(&mut held);
        let first = held.front()?;
        let run = first.fence.pending_part()?;
        let sent = self.connections[Channel::Collectives as usize].sent.load(Ordering::Relaxed);
        let is_next = run.timeline.completed.get() + 1 == run.last && first.number > sent;
        is_next.then(|| first.clone())
    }

    /// Gives `form` the key of the next subgroup of these `ranks`. An attempt that fails is not counted,
    /// so that the rank can try again and still meet the others.
    pub fn form_subgroup<T>(
        &self,
        ranks: &[usize],
        form: impl FnOnce(String) -> Result<T>,
    ) -> Result<T> {
        let mut subgroups = self.subgroups.lock();
        let times = subgroups.entry(ranks.into()).or_default();
        let formed = form(format!("{:016x}", fixed_hash((&self.key, ranks, *times))))?;
        *times += 1;
        Ok(formed)
    }

    pub fn note_left(&self) {
        self.has_left.store(true, Ordering::Relaxed);
    }

    /// Whether this process has no handle on the group any more.
    pub fn has_left(&self) -> bool {
        self.has_left.load(Ordering::Relaxed)
    }
}

fn forget_released(held: &mut VecDeque<HeldCollective>) {
    while held.pop_front_if(|first| first.gate.fence.is_resolved()).is_some() {}
}
