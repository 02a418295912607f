//! Groups of ranks, and the operations among them.

mod agreement;
mod detour;
mod hall;
mod job;
mod local;
mod operations;
mod part;
mod post;
mod registry;
mod remote;
mod rendezvous;
mod roll;
mod store;
mod team;
mod worker;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

pub use job::Job;
pub use operations::{Message, Reducible};
use parking_lot::Mutex;
pub(crate) use part::Posting;
use part::{Channel, Part};
pub(crate) use registry::Groups;
pub(crate) use team::Awaited;
use team::Team;

use crate::error::BoxError;
use crate::graph::{Action, recording};
use crate::ledger::{Call, Class, DeviceState, Use};
use crate::{Backend, Device, Error, ErrorKind, Fence, MemoryKind, Queue, Result};

/// One rank's handle on a group of devices, which may be in several processes.
///
/// [`Runtime::ranks`](crate::Runtime::ranks) and [`Runtime::world`](crate::Runtime::world) give the
/// group of all. Each operation is an ordinary one: it returns at once, is ordered by its buffers,
/// overlaps other work, and its buffers may be dropped at once.
///
/// Every rank makes the same collectives in the same order. If they differ in kind, count, type,
/// reduction or root, each rank's fence fails with [`RankMismatch`](ErrorKind::RankMismatch). If one rank's
/// input is poisoned, each rank's fence fails. If a rank stays away for the
/// [timeout](crate::Builder::group_timeout), the group is [aborted](Self::abort).
///
/// # Errors
/// Each operation returns the misuse that a [`Queue`]'s does. Also: a rank that the group lacks,
/// lengths that do not fit each other, or a buffer that is not in the device's own memory. The rank
/// has then not taken part.
#[derive(Clone)]
pub struct Group {
    member: Arc<Member>,
    queue: Queue,
}

/// One rank of a team.
pub(crate) struct Member {
    team: Arc<Team>,
    rank: usize,
    device: Arc<DeviceState>,
    /// By channel: its lane, and how many operations it has submitted there.
    lanes: [(usize, Mutex<u64>); 2],
    /// How often it has formed the subgroup of these ranks.
    subgroups: Mutex<HashMap<Vec<usize>, u64>>,
}

impl Drop for Member {
    fn drop(&mut self) {
        // In a job of several processes, all groups share one lane for their collectives.
        let own = &self.lanes[usize::from(self.team.is_remote())..];
        own.iter().for_each(|(lane, _)| self.device.close_group_lane(*lane));
    }
}

impl Group {
    /// This rank's number, from zero.
    pub fn rank(&self) -> usize {
        self.member.rank
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.member.team.members.len()
    }

    /// This rank's device.
    pub fn device(&self) -> Device {
        self.queue.device()
    }

    /// The elements that belong to `rank`, where `len` are gathered or scattered. The first ranks'
    /// shares have one more, if they cannot all be equal.
    pub fn share(&self, len: usize, rank: usize) -> std::ops::Range<usize> {
        let share =
            fencework_devices::collective::share(len as u64, rank.min(self.size()), self.size());
        share.start as usize..len.min(share.end as usize)
    }

    /// A handle whose operations also wait for `fence`, and fail on every rank if it does.
    #[must_use = "only operations on the returned handle wait"]
    pub fn after(&self, fence: impl Into<Fence>) -> Self {
        Self { member: Arc::clone(&self.member), queue: self.queue.after(fence) }
    }

    /// The group of these `ranks`, numbered in the order given. Each of them calls this with the same
    /// list, and no other rank need. It does not wait, and works also after an abort, so the survivors
    /// of a failure can go on. Each keeps a little memory until the runtime ends, so do not form one at every step.
    ///
    /// # Errors
    /// [`InvalidUse`](ErrorKind::InvalidUse) unless the ranks are distinct, are of this group, and
    /// include this one. [`Unsupported`](ErrorKind::Unsupported) in a job [with one communicator](Job::with_nccl).
    #[track_caller]
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        let (Member { team, rank, device, subgroups, .. }, mut sorted) =
            (&*self.member, ranks.to_vec());
        device.home.check_caller()?;
        self.queue.handle.owner.core.groups.check_may_connect("subgroup")?;
        sorted.sort_unstable();
        let is_valid =
            sorted.windows(2).all(|pair| pair[0] < pair[1]) && sorted.last() < Some(&self.size());
        let Some(own) = ranks.iter().position(|other| other == rank).filter(|_| is_valid) else {
            let why = format!(
                "a subgroup needs distinct ranks below {} that include the caller's, {rank}, and not {ranks:?}",
                self.size()
            );
            return Err(Error::here(ErrorKind::InvalidUse, why));
        };
        let times =
            *subgroups.lock().entry(ranks.into()).and_modify(|times| *times += 1).or_default();
        let members = Vec::from_iter(ranks.iter().map(|&rank| team.members[rank]));
        let core = &self.queue.handle.owner.core;
        let member = core.groups.join(core, team.key_of_subgroup(ranks, times), &members, own)?;
        Ok(Self { member, queue: self.queue.bare() })
    }

    /// Fails this rank's pending and later operations of the group, with
    /// [`Aborted`](ErrorKind::Aborted), and so the other ranks' too. Those in other processes learn
    /// of it when their connection breaks, or at their timeout. There, it aborts all of this process's
    /// groups, since one cannot safely be stopped while another waits.
    #[track_caller]
    pub fn abort(&self, cause: impl Into<BoxError>) {
        let (cause, team) = (cause.into(), &self.member.team);
        let cause = Error::here(
            ErrorKind::Aborted,
            format_args!("rank {} has aborted {}: {cause}", self.rank(), team.name),
        );
        cause.passed_on().mark_seen();
        match team.is_remote() {
            _ if self.member.device.home.is_forked() => {}
            true => self.queue.handle.owner.core.groups.abort_all(&cause),
            false => team.abort(&cause),
        }
    }

    #[inline]
    #[track_caller]
    fn post(&self, name: &'static str, uses: &[Use<'_>], posting: Posting) -> Result<Fence> {
        self.member.post(&self.queue, name, uses, posting)
    }
}

impl Member {
    /// The device and the lane, on which such operations run in order.
    pub fn lane_of(&self, posting: &Posting) -> (usize, usize) {
        (self.device.index, self.lanes[posting.channel() as usize].0)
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
        let call = Call::new(name, Class::Collective, uses);
        if recording::is_active() {
            return recording::add(
                queue,
                &self.device,
                &call,
                Action::Group(Arc::clone(self), posting),
            );
        }
        self.device.home.check_caller()?;
        if self.needs_detour(uses) {
            return self.post_by_detour(queue, name, uses, posting);
        }
        let channel = posting.channel();
        let (lane, submitted) = &self.lanes[channel as usize];
        let mut submitted = submitted.lock();
        let (number, team) = (*submitted + 1, &self.team);
        let gate = team.gate(self.rank, channel, number);
        // A simulated rank's data moves when it is issued, as a host's does.
        let call = Call {
            gate: gate.as_ref(),
            touches_host: queue.backend() == Backend::Simulated,
            ..call
        };
        let fence = queue.submit_in_lane(
            *lane,
            &call,
            Part::new(Arc::clone(team), self.rank, number, posting),
        )?;
        *submitted = number;
        if channel == Channel::Collectives {
            team.note_submitted(number, &fence);
        }
        Ok(fence)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Group(rank {} of {} in {}, on {:?})",
            self.rank(),
            self.size(),
            self.member.team.name,
            self.device()
        )
    }
}
