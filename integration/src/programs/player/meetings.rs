//! The move that has all ranks of a group make a collective or an exchange.

use fastrand::Rng;
use fencework::{Backend, ErrorKind, Fence, Group, MemoryKind, Message, Reduction, Result, View};

use super::Player;
use super::groups::subgroup;
use crate::programs::gates::{Mask, PARTNERS};
use crate::programs::log::{Action, Entry, Event, Part, failure};
use crate::programs::meeting::{Meeting, Rank, Verb};
use crate::programs::moves::Move;

const REDUCTIONS: [Reduction; 5] =
    [Reduction::Sum, Reduction::Product, Reduction::Max, Reduction::Min, Reduction::Avg];
/// It is small enough that every argument fits the shortest buffers.
const LEN_MAX: usize = 16;

/// All the ranks of one group.
pub(super) struct Team {
    ranks: Vec<Group>,
    /// The gates that may hold its collectives, and those that may hold its exchanges.
    masks: [Mask; 2],
}

/// What a rank passes to its call: the index of each owned buffer, and the elements.
enum Arguments {
    None,
    InPlace(usize, Part),
    Apart { source: (usize, Part), target: (usize, Part) },
}

impl Player<'_> {
    pub(super) fn meet(&mut self, random: &mut Rng) -> Option<()> {
        // A failed call of NCCL's aborts every group, which the interpreter does not follow.
        if self.table.program.has_fault && self.device(0).backend() == Backend::Cuda {
            return None;
        }
        if self.team.is_none() || random.u8(..4) == 0 {
            self.team = Some(self.form_team(random));
        }
        let groups = self.team.as_ref()?.ranks.clone();
        let meeting = self.draw_meeting(random, groups.len());
        // Every buffer is found first, since a rank that dropped out would leave the others waiting.
        let mut arguments = Vec::new();
        for group in &groups {
            arguments.push(self.find_arguments(random, &meeting, group)?);
        }
        let mut ranks = Vec::new();
        let mut fences = Vec::new();
        for (group, arguments) in groups.iter().zip(&arguments) {
            let (rank, fence) = self.take_part(random, &meeting, group, arguments);
            ranks.push(rank);
            fences.push(fence);
        }
        let mask = self.spread_gates(&meeting, &ranks);
        let holders = Vec::from_iter(ranks.iter().map(|rank| self.holders_of(&rank.after)));
        self.log.push(Entry::Meeting(meeting, ranks));
        for (rank, fence) in fences.into_iter().enumerate() {
            self.add_event(Event::Rank(rank), fence, mask).holders = holders[rank];
        }
        Some(())
    }

    fn form_team(&self, random: &mut Rng) -> Team {
        // A team tracks the gates of its group, so the world can be only one team's group.
        let may_be_world = self.team.is_none() && !self.table.program.is_crowded;
        let ranks = if may_be_world && random.bool() {
            self.table.runtime.world()
        } else {
            subgroup(self.table.runtime, &self.some_devices(random))
        };
        Team { ranks: ranks.expect("a group can be formed"), masks: [0; 2] }
    }

    fn draw_meeting(&self, random: &mut Rng, size: usize) -> Meeting {
        let program = self.table.program;
        let verb = Verb::ALL[random.usize(..Verb::ALL.len())];
        let mut len = random.usize(..=LEN_MAX);
        let mut is_in_place = verb.has_two_forms() && random.bool();
        // In place, this one needs equal shares, and a temporary copy that must not be refused.
        if verb == Verb::AllToAll && is_in_place {
            len -= len % size;
            is_in_place = program.is_roomy() && !program.has_fault;
        }
        let mut senders = Vec::new();
        if verb == Verb::Exchange {
            senders.resize_with(size, || (random.u8(..4) > 0).then(|| random.usize(..size)));
        }
        let may_stray = program.has_failures && size > 1 && verb.has_two_forms();
        Meeting {
            verb,
            is_in_place,
            len,
            size,
            reduction: REDUCTIONS[random.usize(..REDUCTIONS.len())],
            root: random.usize(..size),
            senders,
            stray: (may_stray && random.u8(..12) == 0).then(|| random.usize(..size)),
        }
    }

    fn find_arguments(
        &mut self,
        random: &mut Rng,
        meeting: &Meeting,
        group: &Group,
    ) -> Option<Arguments> {
        let rank = group.rank();
        let device = group.device().index();
        if !meeting.has_buffers(rank) {
            return Some(Arguments::None);
        }
        if meeting.is_in_place {
            let (index, part) = self.find_room(random, device, meeting.len, None)?;
            return Some(Arguments::InPlace(index, part));
        }
        let source = self.find_room(random, device, meeting.given(rank).len(), None)?;
        let target = self.find_room(random, device, meeting.taken(rank).len(), Some(source.0))?;
        Some(Arguments::Apart { source, target })
    }

    /// Finds `len` elements of the device's own memory in any owned buffer `except` one, or else in a new one.
    fn find_room(
        &mut self,
        random: &mut Rng,
        device: usize,
        len: usize,
        except: Option<usize>,
    ) -> Option<(usize, Part)> {
        // With NCCL, another library's memory takes part through a temporary copy. That needs room,
        // and a cancellation can strike the copy back to one rank alone.
        let program = self.table.program;
        let may_be_cancelled = program.has(Move::Cancel) || self.broken_borrows > 0;
        let takes_foreign = self.device(device).backend() != Backend::Cuda
            || (program.is_roomy() && !may_be_cancelled);
        let is_fit = |&index: &usize| {
            let part = &self.owned[index].part;
            let allocation = &self.allocations[part.allocation];
            Some(index) != except
                && part.range.len() >= len
                && allocation.device == device
                && allocation.kind == MemoryKind::Device
                && (takes_foreign || !allocation.is_foreign)
        };
        let index = match random.choice(Vec::from_iter((0..self.owned.len()).filter(is_fit))) {
            Some(index) => index,
            None => self.allocate_in(random, MemoryKind::Device, device, len)?,
        };
        let whole = &self.owned[index].part;
        let start = random.usize(..=whole.range.len() - len);
        Some((index, whole.slice(start..start + len)))
    }

    /// A rank whose source is unwritten has not taken part. It then writes that, and calls again.
    fn take_part(
        &mut self,
        random: &mut Rng,
        meeting: &Meeting,
        group: &Group,
        arguments: &Arguments,
    ) -> (Rank, Fence) {
        let device = group.device().index();
        let nothing = Part { allocation: device, range: 0..0 };
        let (source_index, source, target) = match arguments {
            Arguments::None => (None, nothing.clone(), nothing),
            Arguments::InPlace(index, whole) => {
                let source = whole.slice(meeting.given(group.rank()));
                (Some(*index), source, whole.slice(meeting.taken(group.rank())))
            }
            Arguments::Apart { source, target } => {
                (Some(source.0), source.1.clone(), target.1.clone())
            }
        };
        let given = self.event_to_follow(random);
        let group = group.after(self.fence_of(given));
        let mut called = self.call(meeting, &group, arguments);
        if let Err(error) = &called
            && error.kind() == ErrorKind::Unwritten
        {
            self.log.push(Entry::Refused(Action::Read(source.clone()), failure(error)));
            let write = Action::Write(u64::from(random.u16(..)), source.clone());
            self.operate(random, device, write, &[source_index]);
            called = self.call(meeting, &group, arguments);
        }
        let fence = called.expect("a rank whose source is written takes part");
        (Rank { device, source, target, after: self.followed_with(given) }, fence)
    }

    fn call(&mut self, meeting: &Meeting, group: &Group, arguments: &Arguments) -> Result<Fence> {
        match arguments {
            Arguments::None => group.barrier(),
            Arguments::InPlace(index, part) => {
                call_in_place(meeting, group, &mut self.owned[*index].slice_mut(part))
            }
            Arguments::Apart { source, target } => {
                let buffers = self.owned.get_disjoint_mut([source.0, target.0]);
                let [from, to] = buffers.expect("they are two buffers");
                call_apart(meeting, group, &from.slice(&source.1), &mut to.slice_mut(&target.1))
            }
        }
    }

    /// Whatever holds one rank may hold all, and with them all their buffers. Returns those gates.
    fn spread_gates(&mut self, meeting: &Meeting, ranks: &[Rank]) -> Mask {
        let channel = usize::from(meeting.verb == Verb::Exchange);
        // Its temporary copy is made on the compute stream.
        let computes = meeting.verb == Verb::AllToAll && meeting.is_in_place;
        let parts = ranks.iter().flat_map(|rank| [&rank.source, &rank.target]);
        let used = parts.filter(|part| !part.range.is_empty()).map(|part| part.allocation);
        let used = Vec::from_iter(used);

        let mut mask = PARTNERS;
        for rank in ranks {
            mask |= self.mask_of(&rank.after);
            if computes {
                mask |= self.compute_masks[rank.device];
            }
        }
        for &allocation in &used {
            mask |= self.allocations[allocation].mask;
        }
        let team = self.team.as_mut().expect("the ranks are the team's");
        mask |= team.masks[channel];

        team.masks[channel] = mask;
        for allocation in used {
            self.allocations[allocation].mask |= mask;
        }
        for rank in ranks.iter().filter(|_| computes) {
            self.compute_masks[rank.device] |= mask;
        }
        mask
    }
}

fn call_in_place(meeting: &Meeting, group: &Group, data: &mut View<u64>) -> Result<Fence> {
    let Meeting { verb, reduction, root, .. } = *meeting;
    match verb {
        Verb::AllReduce => group.all_reduce(data, reduction),
        Verb::Reduce => group.reduce(data, reduction, root),
        Verb::Broadcast => group.broadcast(data, root),
        Verb::AllGather => group.all_gather(data),
        Verb::ReduceScatter => group.reduce_scatter(data, reduction),
        Verb::AllToAll => group.all_to_all(data),
        Verb::Barrier | Verb::Exchange => unreachable!("these have no form that works in place"),
    }
}

fn call_apart(
    meeting: &Meeting,
    group: &Group,
    source: &View<u64>,
    target: &mut View<u64>,
) -> Result<Fence> {
    let Meeting { verb, reduction, root, .. } = *meeting;
    match verb {
        Verb::AllReduce => group.all_reduce_into(source, target, reduction),
        Verb::Reduce => group.reduce_into(source, target, reduction, root),
        Verb::Broadcast => group.broadcast_into(source, target, root),
        Verb::AllGather => group.all_gather_into(source, target),
        Verb::ReduceScatter => group.reduce_scatter_into(source, target, reduction),
        Verb::AllToAll => group.all_to_all_into(source, target),
        Verb::Exchange => exchange(meeting, group, source, target),
        Verb::Barrier => unreachable!("a barrier has no buffers"),
    }
}

/// Sends the source to every rank that receives from this one, which may be itself.
fn exchange(
    meeting: &Meeting,
    group: &Group,
    source: &View<u64>,
    target: &mut View<u64>,
) -> Result<Fence> {
    let is_receiver = |&other: &usize| meeting.senders[other] == Some(group.rank());
    let receivers = Vec::from_iter((0..meeting.size).filter(is_receiver));
    match (&receivers[..], meeting.senders[group.rank()]) {
        (&[to], None) => group.send(source, to),
        ([], Some(from)) => group.receive(target, from),
        (_, sender) => {
            let sends = receivers.iter().map(|&to| Message::send(source, to));
            group.exchange(sends.chain(sender.map(|from| Message::receive(target, from))))
        }
    }
}
