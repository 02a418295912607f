//! One rank of a group: what it submits, the subgroups that it forms, and its leaving.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::part::{Channel, Part, Posting};
use super::peers::Peers;
use super::registry::Formation;
use super::team::{Local, Reach, Seat, Team};
use crate::graph::{Action, recording};
use crate::ledger::{Call, Class, Use};
use crate::runtime::Core;
use crate::{Backend, Error, ErrorKind, Fence, MemoryKind, Queue, Result};

/// The subgroups that other ranks have formed with one rank, and that it has yet to ask for. They are
/// listed by their ranks, oldest first.
pub(super) type Unclaimed = HashMap<Vec<usize>, VecDeque<Member>>;

/// A rank's handles and graphs share it, so the rank has left the group once it is dropped.
pub(crate) struct Member {
    pub(super) team: Arc<Team>,
    pub(super) rank: usize,
    /// By channel. Each is held while an operation takes its number and its place in the lane.
    submitting: [Mutex<()>; 2],
}

impl Member {
    pub(super) fn new(team: &Arc<Team>, rank: usize) -> Self {
        Self { team: Arc::clone(team), rank, submitting: Default::default() }
    }

    #[inline]
    pub(super) fn seat(&self) -> &Seat {
        self.team.seat(self.rank)
    }

    /// The device and the lane, on which such operations run in order.
    pub fn lane_of(&self, posting: &Posting) -> (usize, usize) {
        self.seat().place(posting.channel())
    }

    /// `queue` is of its device, and on no stream.
    #[track_caller]
    pub fn post(
        self: &Arc<Self>,
        queue: &Queue,
        name: &'static str,
        uses: &[Use<'_>],
        posting: Posting,
    ) -> Result<Fence> {
        if let Some(other) = uses.iter().find(|argument| {
            argument.region.kind != MemoryKind::Device && argument.region.bytes > 0
        }) {
            let why = format!(
                "`{name}` needs buffers in the device's own memory, and one is in {} memory",
                other.region.kind
            );
            return Err(Error::here(ErrorKind::Unsupported, why));
        }
        let seat = self.seat();
        let call = Call::new(name, Class::Collective, uses);
        if recording::is_active() {
            let action = Action::Group(Arc::clone(self), posting);
            return recording::add(queue, &seat.device, &call, action);
        }
        seat.device.home.check_caller()?;
        if self.needs_detour(uses) {
            return self.post_by_detour(queue, name, uses, posting);
        }
        seat.driver.note_caller();
        let team = &self.team;
        let channel = posting.channel();
        let _submitting = self.submitting[channel as usize].lock();
        let number = seat.submitted(channel) + 1;
        let gate = team.gate(self.rank, channel, number);
        // A simulated rank's data moves when it is issued, as a host's does.
        let touches_host = queue.backend() == Backend::Simulated;
        let call = Call { gate: gate.as_ref(), touches_host, ..call };
        let weight = team.peers().map_or(0, |peers| peers.weight_of(&posting));
        let part = Part::new(Arc::clone(team), self.rank, number, posting);
        let fence = queue.submit_in_lane(seat.lanes[channel as usize], &call, part)?;
        seat.submitted[channel as usize].store(number, Ordering::Release);
        team.note_submitted(channel, number, &fence, weight);
        Ok(fence)
    }

    /// This rank's member of the next subgroup of these `ranks`, among which it is number `own`.
    #[track_caller]
    pub(super) fn subgroup(&self, core: &Core, ranks: &[usize], own: usize) -> Result<Self> {
        let seat = self.seat();
        seat.device.check_open()?;
        seat.driver.note_caller();
        seat.driver.announce_departures();
        match &self.team.reach {
            Reach::Local(local) => self.local_subgroup(core, local, ranks, own),
            Reach::Remote(peers) => self.remote_subgroup(core, peers, ranks, own),
        }
    }

    /// The first rank to ask forms the subgroup for all, and leaves the others' members for them to claim.
    #[track_caller]
    fn local_subgroup(
        &self,
        core: &Core,
        local: &Local,
        ranks: &[usize],
        own: usize,
    ) -> Result<Self> {
        let mut unclaimed = local.unclaimed.lock();
        if let Some(member) = unclaimed[self.rank].as_mut().and_then(|own| claim(own, ranks)) {
            return Ok(member);
        }
        let team = core.groups.form_locally(core, self.formation(ranks), None)?;
        let mut of_absent_ranks = Vec::new();
        for (index, &rank) in ranks.iter().enumerate().filter(|&(index, _)| index != own) {
            let member = Self::new(&team, index);
            match &mut unclaimed[rank] {
                Some(waiting) => waiting.entry(ranks.into()).or_default().push_back(member),
                None => of_absent_ranks.push(member),
            }
        }
        drop(unclaimed);
        drop(of_absent_ranks);
        Ok(Self::new(&team, own))
    }

    #[track_caller]
    fn remote_subgroup(
        &self,
        core: &Core,
        peers: &Peers,
        ranks: &[usize],
        own: usize,
    ) -> Result<Self> {
        let team = peers.form_subgroup(ranks, |key| {
            core.groups.form_in_job(core, self.formation(ranks), key, own)
        })?;
        Ok(Self::new(&team, own))
    }

    fn formation(&self, ranks: &[usize]) -> Formation {
        Formation::subgroup(ranks.iter().map(|&rank| self.team.members[rank]).collect())
    }

    /// Says that this rank will submit nothing further, so that what waits for that fails at once. It
    /// also leaves the subgroups that it has not claimed.
    pub(super) fn leave(&self) {
        // Subgroups may be nested deeply, so this is a loop and does not leave the rest to their drops.
        let mut unclaimed = self.leave_only_this();
        while let Some(member) = unclaimed.pop() {
            unclaimed.extend(member.leave_only_this());
        }
    }

    /// Returns its members of the subgroups that it has not claimed. A second call does nothing.
    fn leave_only_this(&self) -> Vec<Self> {
        let local = match &self.team.reach {
            Reach::Local(local) => local,
            Reach::Remote(peers) => {
                peers.note_left();
                return Vec::new();
            }
        };
        let Some(unclaimed) = local.unclaimed.lock()[self.rank].take() else { return Vec::new() };
        self.seat().driver.depart(&self.team, self.rank);
        unclaimed.into_values().flatten().collect()
    }
}

fn claim(unclaimed: &mut Unclaimed, ranks: &[usize]) -> Option<Member> {
    let members = unclaimed.get_mut(ranks)?;
    let member = members.pop_front();
    if members.is_empty() {
        unclaimed.remove(ranks);
    }
    member
}

impl Drop for Member {
    fn drop(&mut self) {
        let seat = self.seat();
        if seat.device.home.is_forked() {
            // The group's threads exist only in the parent, and may have held its locks at the fork.
            return std::mem::forget(Arc::clone(&self.team));
        }
        self.leave();
        seat.device.close_group_lane(seat.lanes[Channel::Messages as usize]);
        // In a job of several processes, all groups share one lane for their collectives.
        if self.team.peers().is_none() {
            seat.device.close_group_lane(seat.lanes[Channel::Collectives as usize]);
        }
    }
}
