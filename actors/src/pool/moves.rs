//! Pages that change their addresses once their last uses have completed.
//!
//! No call that maps memory takes a stream, so the actor makes each move itself. A move is a point
//! on a timeline, which the first uses of its new addresses wait for like any other.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use crate::Error;
use crate::timeline::{GateSet, Point, Points, TimelineRef, TimelineSource};

/// Something that the actor does once some points have completed.
pub(crate) struct Deferred<T> {
    waits: Points,
    watched: Option<Point>,
    pub action: T,
}

impl<T> Deferred<T> {
    pub fn new(waits: Points, action: T) -> Self {
        Self { waits, watched: None, action }
    }

    /// Waits for these in place of the earlier ones, without watching any point twice.
    pub fn renew(&mut self, waits: Points) {
        self.waits = waits;
    }

    /// If it is not, `waker` is woken when that may have changed.
    pub fn is_due(&mut self, waker: &Waker) -> bool {
        while self.waits.keep_pending() {
            let next = self.waits[0];
            next.timeline.demand(next.value);
            if self.watched.replace(next) == Some(next)
                || next.timeline.completed.watch(next.value, waker).is_some()
            {
                return false;
            }
        }
        true
    }
}

/// The offsets of pages to unmap, and of pages to map afterwards.
pub(super) struct Move {
    pub from: Vec<u64>,
    pub to: Vec<u64>,
}

/// What the blocks that wait for a move know of it.
#[derive(Clone, Debug)]
pub(crate) struct PlannedMove {
    pub point: Point,
    /// It is set before the point completes. It is not on the timeline, so that it goes with the blocks.
    pub failure: Arc<OnceLock<Error>>,
}

struct Line {
    timeline: TimelineRef,
    moves: VecDeque<Deferred<(PlannedMove, Move)>>,
}

/// The first line has the ungated moves. A gated one has a line to itself, and so holds up no other.
pub(super) struct Moves {
    lines: Vec<Line>,
    timelines: TimelineSource,
}

impl Moves {
    pub fn new(timelines: TimelineSource) -> Self {
        Self { lines: Vec::new(), timelines }
    }

    pub fn push(&mut self, waits: Points, action: Move, is_gated: bool) -> PlannedMove {
        let is_fit =
            |&index: &usize| self.lines.get(index).is_none_or(|line| line.moves.is_empty());
        let index = if is_gated { (1..).find(is_fit).expect("there is always a next") } else { 0 };
        while self.lines.len() <= index {
            self.lines.push(Line { timeline: self.timelines.make(), moves: VecDeque::new() });
        }
        let Line { timeline, moves } = &mut self.lines[index];
        let point =
            Point { timeline: *timeline, value: timeline.completed.get() + moves.len() as u64 + 1 };
        let mut gates = GateSet::default();
        waits.iter().for_each(|wait| wait.timeline.gates.collect(wait.value, None, &mut gates));
        if !gates.is_empty() {
            timeline.gates.add(point.value, &gates);
        }
        let planned = PlannedMove { point, failure: Arc::default() };
        moves.push_back(Deferred::new(waits, (planned.clone(), action)));
        planned
    }

    /// A move that can be made now. The caller completes its point before it asks again.
    pub fn pop_due(&mut self, waker: &Waker) -> Option<(PlannedMove, Move)> {
        let due = self
            .lines
            .iter_mut()
            .find_map(|line| line.moves.pop_front_if(|next| next.is_due(waker)));
        due.map(|due| due.action)
    }
}
