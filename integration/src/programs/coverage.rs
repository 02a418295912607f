//! What a set of programs has really done. A step that finds nothing to act on does nothing, so
//! its being drawn proves nothing.

use std::collections::BTreeSet;
use std::fmt::Debug;

use fencework::ErrorKind;

use super::Engine;
use super::log::{Action, Cancellation, Entry, Event, Handover, Log, Outcome};
use super::meeting::Verb;
use super::moves::{COMMON, Move, OCCASIONAL};

const HELD_CANCELLED: &str = "held work is cancelled";
const CANCELLATION_STRIKES: &str = "a cancellation fails something";
const RANKS_DISAGREE: &str = "ranks disagree";

/// The kinds of step and of outcome that some logs have in them.
#[derive(Debug, Default)]
pub struct Coverage(BTreeSet<String>);

fn made(kind: Move) -> String {
    format!("{kind:?} is made")
}

fn ends(what: impl Debug, is_success: bool) -> String {
    format!("{what:?} {}", if is_success { "succeeds" } else { "fails" })
}

fn succeeds_in_form(verb: Verb, is_in_place: bool) -> String {
    format!("{verb:?} succeeds {}", if is_in_place { "in place" } else { "apart" })
}

impl Coverage {
    /// Counts what one thread did.
    pub fn add(&mut self, log: &Log) {
        self.0.extend(log.moves.iter().copied().map(made));
        let mut latest_meeting = None;
        for entry in &log.entries {
            match entry {
                Entry::Meeting(meeting, _) => latest_meeting = Some(meeting),
                Entry::Event(event, outcome) => {
                    self.add_failure(outcome);
                    if let Event::Operation { action: Action::Adopt(_), .. } = event {
                        self.0.insert(ends(Move::Adopt, outcome.is_ok()));
                    }
                    if let Event::Rank(_) = event
                        && let Some(meeting) = latest_meeting.filter(|meeting| meeting.size > 1)
                    {
                        self.0.insert(ends(meeting.verb, outcome.is_ok()));
                        if outcome.is_ok() && meeting.len > 0 {
                            self.0.insert(succeeds_in_form(meeting.verb, meeting.is_in_place));
                        }
                    }
                }
                Entry::Cancelled(_, Cancellation::InTime) => {
                    self.0.insert(HELD_CANCELLED.into());
                }
                Entry::Shown { handover, outcome, .. } => {
                    self.0.insert(ends(handover, outcome.is_ok()));
                }
                Entry::Batch(_, outcome) => {
                    self.0.insert(ends(Move::Batch, outcome.is_ok()));
                }
                _ => {}
            }
        }
    }

    fn add_failure(&mut self, outcome: &Outcome<Vec<u64>>) {
        let name = match outcome {
            Err((ErrorKind::Cancelled, _)) => CANCELLATION_STRIKES,
            Err((ErrorKind::RankMismatch, _)) => RANKS_DISAGREE,
            _ => return,
        };
        self.0.insert(name.into());
    }

    /// What programs without a fault can do on `engine`, and these have not.
    pub fn missing(&self, engine: Engine) -> Vec<String> {
        let mut moves = Vec::from_iter(COMMON.map(|(kind, _)| kind));
        moves.extend(OCCASIONAL.concat());
        moves.push(Move::ShutDown);
        let mut handovers = vec![Handover::Borrow, Handover::Give];
        // Only a GPU has streams to lend to.
        if engine == Engine::Cuda {
            handovers.push(Handover::Lend);
        } else {
            moves.retain(|&kind| kind != Move::Lend);
        }

        let mut wanted = Vec::from_iter(moves.into_iter().map(made));
        wanted.extend([HELD_CANCELLED, CANCELLATION_STRIKES, RANKS_DISAGREE].map(String::from));
        wanted.push(ends(Handover::BrokenBorrow, false));
        for is_success in [true, false] {
            wanted.extend([Move::Adopt, Move::Batch].map(|kind| ends(kind, is_success)));
            wanted.extend(Verb::ALL.map(|verb| ends(verb, is_success)));
            wanted.extend(handovers.iter().map(|handover| ends(handover, is_success)));
        }
        for verb in Verb::ALL.into_iter().filter(|verb| verb.has_two_forms()) {
            wanted.extend([true, false].map(|is_in_place| succeeds_in_form(verb, is_in_place)));
        }
        wanted.retain(|name| !self.0.contains(name));
        wanted
    }
}
