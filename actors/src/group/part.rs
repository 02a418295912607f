//! One rank's part in an operation, as its actor sees it.
//!
//! It *arrives* once its waits have completed, even if it has failed, since the others wait for it.
//! It then holds its lane until no rank touches its memory any more.

use std::sync::Arc;

use fencework_devices::collective::{Ends, Spec};

use super::team::Team;
use crate::timeline::{Point, TimelineRef};
use crate::work::{Addresses, Issue, Progress, Work};
use crate::{Error, Result};

/// Each has an order of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Channel {
    Collectives,
    Messages,
}

impl Channel {
    pub const ALL: [Self; 2] = [Self::Collectives, Self::Messages];
}

#[derive(Clone, Copy)]
pub(crate) struct Item {
    pub peer: usize,
    pub is_send: bool,
    pub spec: Spec,
}

#[derive(Clone)]
pub(crate) enum Posting {
    /// Its arguments are a source and a target or else, in place, the parts of one range, within
    /// which its ends are at these offsets.
    Collective(Spec, Option<[u64; 2]>),
    /// It has an argument for each.
    Messages(Arc<[Item]>),
}

impl Posting {
    #[inline]
    pub(super) fn channel(&self) -> Channel {
        if matches!(self, Self::Collective(..)) { Channel::Collectives } else { Channel::Messages }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Coming,
    /// It does a share of the work, once all have arrived.
    BeforeShare,
    Waiting,
}

pub(super) struct Part {
    team: Arc<Team>,
    rank: usize,
    number: u64,
    /// See [`Team::earlier_calls`], as it was when the part was submitted.
    earlier_calls: u64,
    posting: Posting,
    phase: Phase,
}

impl Part {
    #[inline]
    pub fn new(team: Arc<Team>, rank: usize, number: u64, posting: Posting) -> Self {
        let earlier_calls = team.earlier_calls();
        Self { team, rank, number, earlier_calls, posting, phase: Phase::Coming }
    }

    /// The outcome, once there is one.
    #[inline]
    fn advance(&mut self, arguments: Result<&mut Addresses<'_>, &Error>) -> Option<Result<()>> {
        let (team, rank, number) = (&self.team, self.rank, self.number);
        if self.phase == Phase::Coming {
            let arguments = arguments.map_err(Error::passed_on);
            self.phase = match &self.posting {
                Posting::Collective(spec, offsets) => {
                    team.arrive(
                        rank,
                        number,
                        self.earlier_calls,
                        spec,
                        arguments.map(|arguments| ends(arguments, *offsets)),
                    );
                    if rank < team.sharers(spec) { Phase::BeforeShare } else { Phase::Waiting }
                }
                Posting::Messages(items) => {
                    let addresses = arguments
                        .map(|arguments| items.iter().map(|_| arguments.next_range().0).collect());
                    team.post(rank, number, items, addresses);
                    Phase::Waiting
                }
            };
        }
        if let (Phase::BeforeShare, Posting::Collective(spec, _)) = (self.phase, &self.posting) {
            self.point().is_complete().then(|| self.team.do_share(rank, number, spec))?;
            self.phase = Phase::Waiting;
        }
        let end = self.point();
        let endings = team.ended(rank, self.posting.channel());
        end.is_complete().then(|| endings.failure(number).map_or(Ok(()), Err))
    }

    #[inline]
    fn point(&self) -> Point {
        let timeline = match self.phase {
            Phase::BeforeShare => self.team.opened(),
            _ => &self.team.ended(self.rank, self.posting.channel()).timeline,
        };
        // SAFETY: the part keeps its team, and a lane keeps an awaited point only while the part is its head.
        let timeline = unsafe { TimelineRef::new(timeline) };
        Point { timeline, value: self.number }
    }
}

#[inline]
fn ends(arguments: &mut Addresses<'_>, offsets: Option<[u64; 2]>) -> Ends {
    let Some([send, receive]) = offsets else {
        return Ends { send: arguments.next_range().0, receive: arguments.next_range().0 };
    };
    let start = (0..arguments.len())
        .map(|_| arguments.next_range())
        .find(|&(_, bytes)| bytes > 0)
        .map_or(0, |(start, _)| start);
    Ends { send: start + send, receive: start + receive }
}

impl Work for Part {
    fn issue(&mut self, issue: &mut Issue<'_>) -> Result<Progress> {
        let Some(outcome) = self.advance(Ok(&mut issue.arguments)) else {
            return Ok(Progress::Starved);
        };
        if let Some(simulated) = issue.backend.simulated().filter(|_| outcome.is_ok()) {
            simulated.communicate(issue.stream, self.team.simulated_time(self.rank, &self.posting));
        }
        outcome.map(|()| Progress::Done)
    }

    fn awaited(&self) -> Option<Point> {
        (self.phase != Phase::Coming).then(|| self.point())
    }

    fn may_fail(&mut self, cause: &Error) -> bool {
        self.advance(Err(cause)).is_some()
    }
}
