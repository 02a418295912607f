//! Groups of ranks, and the operations among them.

mod agreement;
mod dependencies;
mod detour;
mod driver;
mod endings;
mod hall;
mod job;
pub(crate) mod launcher;
mod local;
mod member;
mod operations;
mod part;
mod peers;
mod post;
mod ranks;
mod registry;
mod remote;
mod rendezvous;
mod roll;
mod store;
mod team;
mod watchdog;
mod worker;
mod world;

use std::fmt;
use std::sync::Arc;

pub(crate) use dependencies::{Dependency, Sequence};
pub(crate) use driver::ThreadKey;
pub use job::Job;
pub(crate) use member::Member;
pub use operations::{Message, Reducible};
pub(crate) use part::Posting;
pub(crate) use ranks::is_rank_of_failed_call;
pub(crate) use registry::Groups;
pub(crate) use team::Awaited;

use crate::error::BoxError;
use crate::ledger::Use;
use crate::{Device, Error, ErrorKind, Fence, Queue, Result};

/// One rank's handle on a group of devices, which may be in several processes.
///
/// [`Runtime::ranks`](crate::Runtime::ranks) and [`Runtime::world`](crate::Runtime::world) give the
/// group of all. Each operation is an ordinary one: it returns at once, is ordered by its buffers,
/// overlaps other work, and its buffers may be dropped at once.
///
/// Every rank makes the same collectives in the same order. If they differ in kind, count, type,
/// reduction or root, each rank's fence fails with [`RankMismatch`](ErrorKind::RankMismatch). If one rank's
/// input is poisoned, each rank's fence fails. If a rank stays away for the
/// [timeout](crate::Builder::group_timeout), the group is [aborted](Self::abort). Within one
/// process, what waits for a rank that has dropped its last handle fails without that wait.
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
    /// of a failure can go on.
    ///
    /// # Errors
    /// [`InvalidUse`](ErrorKind::InvalidUse) unless the ranks are distinct, are of this group, and
    /// include this one. [`Unsupported`](ErrorKind::Unsupported) in a job [with one communicator](Job::with_nccl).
    #[track_caller]
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Self> {
        let core = &self.queue.handle.owner.core;
        let rank = self.rank();
        core.home.check_caller()?;
        core.groups.check_may_connect("subgroup")?;
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        let is_valid =
            sorted.windows(2).all(|pair| pair[0] < pair[1]) && sorted.last() < Some(&self.size());
        let Some(own) = ranks.iter().position(|&other| other == rank).filter(|_| is_valid) else {
            let why = format!(
                "a subgroup needs distinct ranks below {} that include the caller's, {rank}, and not {ranks:?}",
                self.size()
            );
            return Err(Error::here(ErrorKind::InvalidUse, why));
        };
        let member = Arc::new(self.member.subgroup(core, ranks, own)?);
        Ok(Self { member, queue: self.queue.bare() })
    }

    /// Fails this rank's pending and later operations of the group, with
    /// [`Aborted`](ErrorKind::Aborted), and so the other ranks' too. Those in other processes learn
    /// of it when their connection breaks, or at their timeout. There, it aborts all of this process's
    /// groups, since one cannot safely be stopped while another waits. After an abort of the world,
    /// [`Runtime::world`](crate::Runtime::world) and [`Runtime::ranks`](crate::Runtime::ranks) form a new one.
    #[track_caller]
    pub fn abort(&self, cause: impl Into<BoxError>) {
        let cause = cause.into();
        let team = &self.member.team;
        let core = &self.queue.handle.owner.core;
        let cause = Error::here(
            ErrorKind::Aborted,
            format_args!("rank {} has aborted {}: {cause}", self.rank(), team.name),
        );
        cause.passed_on().mark_seen();
        match team.peers() {
            _ if core.home.is_forked() => {}
            Some(_) => core.groups.abort_all(&cause),
            None => team.abort(&cause),
        }
    }

    #[inline]
    #[track_caller]
    fn post(&self, name: &'static str, uses: &[Use<'_>], posting: Posting) -> Result<Fence> {
        self.member.post(&self.queue, name, uses, posting)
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
