//! An index of an arena's gated pieces, and of the free runs between them.
//!
//! A search passes a hole's pieces one by one. That is quick while few are gated, but thousands of
//! jobs may wait for a semaphore, each with a free of its own. An arena has this index only then.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::StreamName;
use super::layout::Source;
use super::pieces::{Piece, PieceId};

/// A piece's user, length and start.
type UserKey = (Option<StreamName>, u64, u64);

#[derive(Default)]
pub(super) struct GatedIndex {
    /// The first piece of each hole, by its start.
    pub holes: BTreeMap<u64, PieceId>,
    /// By start.
    gated: BTreeMap<u64, (PieceId, UserKey)>,
    gated_by_user: BTreeSet<UserKey>,
    /// The end of each longest run of ungated free pieces, by its start.
    run_ends: BTreeMap<u64, u64>,
    /// The length and the start of each such run.
    runs_by_length: BTreeSet<(u64, u64)>,
}

impl GatedIndex {
    /// Notes a piece of a hole. A gated one may be known already.
    pub fn add(&mut self, id: PieceId, piece: &Piece) {
        let Range { start, end } = piece.range;
        if piece.past.gated.is_some() {
            let key = (piece.past.user, end - start, start);
            self.gated.insert(start, (id, key));
            self.gated_by_user.insert(key);
            return;
        }
        let below = self.run_below(start).filter(|run| run.end == start);
        let run_start = below.map_or(start, |run| run.start);
        self.remove_run(run_start);
        let run_end = self.remove_run(end).unwrap_or(end);
        self.add_run(run_start..run_end);
    }

    /// Forgets `range`, and the whole of each gated piece that reaches into it.
    pub fn remove(&mut self, range: &Range<u64>) {
        while let Some((&start, &(_, key @ (_, bytes, _)))) =
            self.gated.range(..range.end).next_back()
            && start + bytes > range.start
        {
            self.gated.remove(&start);
            self.gated_by_user.remove(&key);
        }
        while let Some(run) = self.run_below(range.end).filter(|run| run.end > range.start) {
            self.remove_run(run.start);
            self.add_run(run.start..range.start);
            self.add_run(range.end..run.end);
        }
    }

    /// The last run that starts below `offset`.
    fn run_below(&self, offset: u64) -> Option<Range<u64>> {
        self.run_ends.range(..offset).next_back().map(|(&start, &end)| start..end)
    }

    fn add_run(&mut self, run: Range<u64>) {
        if !run.is_empty() {
            self.run_ends.insert(run.start, run.end);
            self.runs_by_length.insert((run.end - run.start, run.start));
        }
    }

    /// Returns the end of the run that starts here, if there was one.
    fn remove_run(&mut self, start: u64) -> Option<u64> {
        let end = self.run_ends.remove(&start)?;
        self.runs_by_length.remove(&(end - start, start));
        Some(end)
    }

    /// The ungated runs of at least `bytes`, shortest first, and then lowest.
    pub fn ungated_runs(&self, bytes: u64) -> impl Iterator<Item = Range<u64>> {
        self.runs_by_length.range((bytes, 0)..).map(|&(length, start)| start..start + length)
    }

    /// The shortest gated piece of at least `bytes` that only `user` has used.
    pub fn gated_piece(&self, user: StreamName, bytes: u64) -> Option<Range<u64>> {
        let &(found, length, start) = self.gated_by_user.range((Some(user), bytes, 0)..).next()?;
        (found == Some(user)).then_some(start..start + length)
    }

    /// How to reach a free offset, from the nearest piece below it that is known.
    pub fn source(&self, offset: u64) -> Source {
        let (&hole_start, &first) = self.holes.range(..=offset).next_back().expect("it is free");
        let gated = self.gated.range(hole_start..=offset).next_back();
        Source::Hole { first, near: gated.map_or(first, |(_, &(id, _))| id) }
    }
}
