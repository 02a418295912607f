//! Where the ranks of one process meet for their collectives, one at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use fencework_devices::collective::{Ends, Spec};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::agreement::{disagreement, fields, list, name_of};
use super::endings::Endings;
use super::team::has_left;
use crate::home::Home;
use crate::timeline::Timeline;
use crate::{Error, Result};

pub(super) type AllEnds = SmallVec<Ends, 8>;

pub(super) struct Hall {
    /// Each reaches a collective's number: once no rank's part in it waits for a signal or a call,
    /// once all have arrived, and once it has ended.
    pub matched: Arc<Timeline>,
    pub opened: Arc<Timeline>,
    pub ended: Endings,
    /// How many ranks have submitted each collective after the last that is matched.
    submitted: Mutex<VecDeque<usize>>,
    meeting: Mutex<Meeting>,
    size: usize,
}

#[derive(Default)]
struct Meeting {
    specs: Vec<Option<Spec>>,
    ends: AllEnds,
    arrived: usize,
    failure: Option<Error>,
    /// The shares of its work that have yet to be done.
    unfinished: usize,
    aborted: Option<Error>,
    /// Of the ranks that have left, the one that made the fewest collectives: that number, and the rank.
    departed: Option<(u64, usize)>,
}

impl Hall {
    pub fn new(size: usize, home: &Arc<Home>) -> Self {
        let meeting = Mutex::new(Meeting {
            specs: vec![None; size],
            ends: smallvec::from_elem(Ends::default(), size),
            ..Meeting::default()
        });
        Self {
            matched: Arc::new(Timeline::new(home)),
            opened: Arc::new(Timeline::new(home)),
            ended: Endings::new(home),
            submitted: Mutex::default(),
            meeting,
            size,
        }
    }

    /// Whether one more submission matches the collective.
    #[inline]
    pub fn lacks_only_one(&self, number: u64) -> bool {
        let submitted = self.submitted.lock();
        let matched = self.matched.completed.get();
        number <= matched
            || (number == matched + 1 && submitted.front().unwrap_or(&0) + 1 == self.size)
    }

    /// A rank has submitted its part, which waits for nothing but other ranks.
    #[inline]
    pub fn note_submitted(&self, number: u64) {
        let mut submitted = self.submitted.lock();
        let Some(index) = (number - 1).checked_sub(self.matched.completed.get()) else { return };
        let len = submitted.len().max(index as usize + 1);
        submitted.resize(len, 0);
        submitted[index as usize] += 1;
        self.match_through(&mut submitted, 0);
    }

    fn match_through(&self, submitted: &mut VecDeque<usize>, number: u64) {
        let before = self.matched.completed.get();
        submitted.drain(..submitted.len().min(number.saturating_sub(before) as usize));
        let full = submitted.iter().take_while(|&&count| count == self.size).count();
        submitted.drain(..full);
        let matched = before.max(number).saturating_add(full as u64);
        if matched > before {
            self.matched.completed.advance(matched);
        }
    }

    /// Unless the collective fails here, `finish` is then called by each of the `sharers`. With none,
    /// the last rank to arrive gets all ranks' ends, and sees to it that it is called once.
    #[inline]
    pub fn arrive(
        &self,
        (rank, number): (usize, u64),
        spec: &Spec,
        ends: Result<Ends>,
        sharers: usize,
        name: &str,
    ) -> Option<AllEnds> {
        let meeting = &mut *self.meeting.lock();
        if meeting.aborted.is_some() {
            return None;
        }
        match ends {
            Ok(ends) => meeting.ends[rank] = ends,
            Err(cause) => _ = meeting.failure.get_or_insert(cause),
        }
        (meeting.specs[rank], meeting.arrived) = (Some(*spec), meeting.arrived + 1);
        if meeting.arrived < self.size {
            self.abort_if_deserted(meeting, name);
            return None;
        }
        if self.matched.completed.get() < number {
            self.match_through(&mut self.submitted.lock(), number);
        }
        if meeting.specs.iter().any(|other| other.as_ref() != Some(spec)) {
            let ranks = Vec::from_iter(meeting.specs.iter().flatten().map(fields).enumerate());
            meeting.failure = disagreement(format_args!("collective {number} of {name}"), &ranks)
                .or(meeting.failure.take());
        }
        if meeting.failure.is_some() {
            self.end(meeting, number);
            return None;
        }
        meeting.unfinished = sharers.max(1);
        if sharers > 0 {
            self.opened.completed.advance(number);
        }
        (sharers == 0).then(|| meeting.ends.clone())
    }

    /// What a rank needs for its share, unless the collective has ended without any.
    #[inline]
    pub fn ends_of(&self, number: u64) -> Option<AllEnds> {
        let meeting = self.meeting.lock();
        (self.ended.last() < number).then(|| meeting.ends.clone())
    }

    #[inline]
    pub fn finish(&self, number: u64, outcome: Result<()>) {
        let meeting = &mut *self.meeting.lock();
        meeting.failure = meeting.failure.take().or(outcome.err());
        meeting.unfinished -= 1;
        if meeting.unfinished == 0 {
            self.end(meeting, number);
            self.close(meeting);
        }
    }

    #[inline]
    fn end(&self, meeting: &mut Meeting, number: u64) {
        meeting.specs.fill(None);
        meeting.arrived = 0;
        // Only a rank with a share watches `opened`, and if it has not moved, that share has failed.
        let failure = meeting.failure.take();
        let has_failed = failure.is_some();
        self.ended.end(number, failure);
        if has_failed {
            self.opened.completed.advance(number);
        }
    }

    /// `rank` will make no collective after its `last`.
    pub fn depart(&self, rank: usize, last: u64, name: &str) {
        let meeting = &mut *self.meeting.lock();
        if meeting.departed.is_none_or(|(fewest, _)| last < fewest) {
            meeting.departed = Some((last, rank));
        }
        self.abort_if_deserted(meeting, name);
    }

    /// Fails this collective and all later ones, if a rank waits in it for one that has left.
    #[inline]
    fn abort_if_deserted(&self, meeting: &mut Meeting, name: &str) {
        let Some((last, rank)) = meeting.departed else { return };
        if meeting.aborted.is_none()
            && self.ended.last() >= last
            && let Some(spec) = meeting.specs.iter().flatten().next()
        {
            let what = format!("reaching collective {}, `{}`", last + 1, name_of(spec.kind));
            meeting.aborted = Some(has_left(rank, name, &what));
            self.close(meeting);
        }
    }

    /// One that is under way ends first, since it is using the ranks' memory.
    pub fn abort(&self, cause: &Error) {
        let meeting = &mut *self.meeting.lock();
        if meeting.aborted.is_none() {
            meeting.aborted = Some(cause.clone());
            self.close(meeting);
        }
    }

    #[inline]
    fn close(&self, meeting: &Meeting) {
        if let Some(cause) = meeting.aborted.as_ref().filter(|_| meeting.unfinished == 0) {
            self.match_through(&mut self.submitted.lock(), u64::MAX);
            self.ended.fail_the_rest(cause);
            self.opened.completed.advance(u64::MAX);
        }
    }

    /// The ranks that have yet to arrive at the next collective. After an abort, none has to.
    pub fn absent(&self) -> Vec<usize> {
        let meeting = self.meeting.lock();
        let is_absent = |&rank: &usize| meeting.aborted.is_none() && meeting.specs[rank].is_none();
        (0..self.size).filter(is_absent).collect()
    }

    /// The ranks that have yet to arrive, if others have, and what those are waiting for.
    pub fn waiting(&self, name: &str) -> Option<(Vec<usize>, String)> {
        let meeting = self.meeting.lock();
        let spec = meeting
            .specs
            .iter()
            .flatten()
            .next()
            .filter(|_| meeting.arrived < self.size && meeting.aborted.is_none())?;
        let (number, missing) = (
            self.ended.last() + 1,
            Vec::from_iter((0..self.size).filter(|&rank| meeting.specs[rank].is_none())),
        );
        let why = match self.matched.completed.get() < number {
            true => {
                "one has not called it, or has formed a subgroup otherwise or more often, or its buffers are waiting, perhaps for memory that an unanswered send holds"
            }
            false => "all have called it, so the work before it is slow",
        };
        let what = format!(
            "{} to reach collective {number} of {name}, `{}` ({why})",
            list(missing.iter().copied()),
            name_of(spec.kind)
        );
        Some((missing, what))
    }
}
