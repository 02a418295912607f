//! The sequential interpreter: what each call and fence of a log should have given.

mod calls;
mod meetings;
mod operations;
mod room;

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use fencework::ErrorKind;
use fencework::topology::Topology;
pub(super) use room::{surely_fits, units};

use super::faults::{Exposure, Strike};
use super::log::{Action, Cancellation, Entry, Event, Failure, Log, Outcome, Part, SHARED};
use super::program::Program;
use crate::lab::Target;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cell {
    Unwritten,
    Value(u64),
    /// It names the event that wrote it.
    Poison(usize),
}

struct Allocation {
    device: usize,
    cells: Vec<Cell>,
    /// The events that have read any part of it.
    readers: Vec<usize>,
}

/// What an event should come to.
#[derive(Clone, Default)]
struct Expectation {
    /// It fails if any of these earlier events has.
    causes: Vec<usize>,
    /// Whether the program makes it fail by itself.
    is_planted: bool,
    cancellation: Option<Cancellation>,
    exposure: Exposure,
    /// It succeeds or fails together with this earlier event.
    fate_of: Option<usize>,
    target: Option<Part>,
    /// A failure does not poison these of the target's elements.
    spared: Range<usize>,
    /// What it writes, reads or saves if it succeeds.
    values: Vec<u64>,
}

struct Interpreter<'a> {
    program: &'a Program,
    target: Target,
    topology: &'a Topology,
    memory: Vec<Allocation>,
    file: Option<Vec<u64>>,
    /// The events that have failed to write it.
    saves: Vec<usize>,
    /// What the ranks of the latest meeting should come to.
    ranks: Vec<Expectation>,
    /// Each event's failure.
    failures: Vec<Option<&'a Failure>>,
    /// For each event that is made of several operations, all the events that those depend on.
    members: Vec<Vec<usize>>,
    operation_failures: Vec<&'a str>,
    /// The failures that some call has returned.
    seen: Vec<&'a str>,
    /// A cancellation or a fault strikes work that was submitted before it, so both are known from the start.
    cancellations: HashMap<usize, Cancellation>,
    strike: Option<&'a Strike>,
    /// The devices that every failure which the fault has excused involves.
    suspects: Option<Vec<usize>>,
}

pub(super) fn check(
    log: &Log,
    program: &Program,
    target: Target,
    topology: &Topology,
) -> Result<()> {
    let mut interpreter = Interpreter {
        program,
        target,
        topology,
        memory: Vec::new(),
        file: None,
        saves: Vec::new(),
        ranks: Vec::new(),
        failures: Vec::new(),
        members: Vec::new(),
        operation_failures: Vec::new(),
        seen: Vec::new(),
        cancellations: HashMap::new(),
        strike: None,
        suspects: None,
    };
    for device in 0..program.devices {
        interpreter.add_allocation(device, SHARED.map(Cell::Value).into());
    }
    for entry in &log.entries {
        match entry {
            Entry::Strike(strike) => interpreter.strike = Some(strike),
            // An event's first cancellation is the one that is most surely in time.
            Entry::Cancelled(event, when) => {
                interpreter.cancellations.entry(*event).or_insert(*when);
            }
            _ => {}
        }
    }
    for entry in &log.entries {
        interpreter.follow(entry).with_context(|| format!("at {entry:x?}"))?;
    }
    Ok(())
}

/// An invocation puts its name before the cause.
fn root(text: &str) -> &str {
    text.rsplit("`random`: ").next().unwrap_or(text)
}

impl<'a> Interpreter<'a> {
    fn follow(&mut self, entry: &'a Entry) -> Result<()> {
        match entry {
            Entry::Alloc { device, kind, len, live, outcome } => {
                self.follow_allocation(*device, *kind, *len, *live, outcome)?;
            }
            Entry::Foreign { device, first, len } => {
                self.add_allocation(*device, (*first..).take(*len).map(Cell::Value).collect());
            }
            Entry::Refused(action, (ErrorKind::Unwritten, _)) => {
                ensure!(self.reads_unwritten(action), "all is written");
            }
            // A kernel is loaded by its first call, which a fault may strike.
            Entry::Refused(action, failure) => self.excuse(failure, &self.exposure_of(action))?,
            Entry::Reported(failure) => {
                // The save that failed may be another thread's.
                let is_ours = self.is_passed_on(failure, &self.saves);
                ensure!(is_ours || self.program.is_crowded, "no save has failed so");
                self.seen.push(&failure.1);
            }
            Entry::Meeting(meeting, ranks) => {
                self.ranks = self.expect_meeting(meeting, ranks)?;
                for (event, rank) in (self.failures.len()..).zip(ranks) {
                    self.memory[rank.source.allocation].readers.push(event);
                }
            }
            Entry::Event(event, outcome) => self.follow_event(event, outcome)?,
            Entry::Batch(batch, outcome) => self.follow_batch(batch, outcome)?,
            Entry::Shown { handover, part, outcome, contents } => {
                self.follow_handover(*handover, part, outcome, contents)?;
            }
            Entry::Waited(event, outcome) => {
                let failure = outcome.as_ref().err();
                ensure!(failure == self.failures[*event], "its outcome changed later");
                self.seen.extend(failure.map(|(_, text)| root(text)));
            }
            Entry::ShutDown(outcome) => {
                let unseen = self.unseen_failure();
                ensure!(outcome.is_err() || unseen.is_none(), "nobody was told of {unseen:?}");
            }
            Entry::Struck => {
                let must_fail_something = self.strike.is_some_and(Strike::fails_one_kernel);
                ensure!(self.suspects.is_some() || !must_fail_something, "it failed nothing");
            }
            Entry::Cancelled(..) | Entry::Strike(_) | Entry::Note(_) => {}
        }
        Ok(())
    }

    fn follow_event(&mut self, event: &Event, outcome: &'a Outcome<Vec<u64>>) -> Result<()> {
        let number = self.failures.len();
        let mut expected = self.expect(event)?;
        expected.causes = self.with_members(expected.causes);
        match outcome {
            Ok(_) => self.follow_success(&expected)?,
            Err(failure) => self.follow_failure(&expected, failure)?,
        }
        if let Some(other) = expected.fate_of.filter(|_| self.strike.is_none()) {
            ensure!(outcome.is_ok() == self.failures[other].is_none(), "#{other} ended otherwise");
        }

        let mut has_members = matches!(event, Event::Invocation { .. });
        if let Event::Operation { action, .. } = event {
            for part in action.reads() {
                self.memory[part.allocation].readers.push(number);
            }
            match (action, outcome) {
                (Action::Read(_), Ok(found)) => {
                    ensure!(*found == expected.values, "it should have read {:x?}", expected.values)
                }
                (Action::Save(_), Ok(_)) => self.file = Some(expected.values),
                (Action::Save(_), Err(_)) => self.saves.push(number),
                // It may have been a replay or a message, whose operations can name different causes.
                (Action::Blend(..) | Action::Copy(..), _) => has_members = true,
                _ => {}
            }
        }
        self.members.push(if has_members { expected.causes } else { Vec::new() });
        self.failures.push(outcome.as_ref().err());
        // Whoever cancels something knows of it.
        if let Err((kind, text)) = outcome
            && event.is_operation()
            && *kind != ErrorKind::Cancelled
        {
            self.operation_failures.push(root(text));
        }
        Ok(())
    }

    fn expect(&self, event: &Event) -> Result<Expectation> {
        Ok(match event {
            Event::Operation { device, after, action, .. } => Expectation {
                cancellation: self.cancellation_of(self.failures.len()),
                ..self.expect_operation(*device, after, action)?
            },
            Event::Rank(rank) => self.ranks[*rank].clone(),
            Event::Gate { device, follows, is_signalled } => Expectation {
                causes: Vec::from_iter(*follows),
                is_planted: !is_signalled,
                exposure: Exposure::of_device(*device),
                ..Expectation::default()
            },
            Event::Invocation { follows, operations } => Expectation {
                causes: [&follows[..], operations].concat(),
                ..Expectation::default()
            },
        })
    }

    fn follow_success(&mut self, expected: &Expectation) -> Result<()> {
        let causes = self.failed_among(expected.causes.clone());
        ensure!(causes.is_empty(), "it should have failed, through {causes:?}");
        ensure!(!expected.is_planted, "it should have failed by itself");
        ensure!(expected.cancellation != Some(Cancellation::InTime), "it was cancelled in time");
        if let Some(Part { allocation, range }) = &expected.target {
            let results = Vec::from_iter(expected.values.iter().copied().map(Cell::Value));
            self.memory[*allocation].cells[range.clone()].copy_from_slice(&results);
        }
        Ok(())
    }

    fn follow_failure(&mut self, expected: &Expectation, failure: &Failure) -> Result<()> {
        use ErrorKind::{Abandoned, Cancelled, Io, RankMismatch, ShutDown};
        let (kind, text) = failure;
        let looks_planted =
            text.contains("planted") || matches!(kind, Abandoned | ShutDown | Io | RankMismatch);
        let is_own = (expected.is_planted && looks_planted)
            || (expected.cancellation.is_some() && *kind == Cancelled);
        if !is_own && !self.is_passed_on(failure, &self.failed_among(expected.causes.clone())) {
            self.excuse(failure, &expected.exposure)?;
        }
        if let Some(Part { allocation, range }) = &expected.target {
            let poison = Cell::Poison(self.failures.len());
            for index in range.clone().filter(|index| !expected.spared.contains(index)) {
                self.memory[*allocation].cells[index] = poison;
            }
        }
        Ok(())
    }

    /// What follows an invocation follows each of its members, and may name any one's failure.
    fn with_members(&self, mut events: Vec<usize>) -> Vec<usize> {
        let members = Vec::from_iter(events.iter().flat_map(|&event| &self.members[event]));
        events.extend(members);
        events.sort_unstable();
        events.dedup();
        events
    }

    fn failed_among(&self, events: Vec<usize>) -> Vec<usize> {
        let mut events = self.with_members(events);
        events.retain(|&event| self.failures[event].is_some());
        events
    }

    /// Whether a failure comes from one of `causes`, which have all failed.
    fn is_passed_on(&self, (kind, text): &Failure, causes: &[usize]) -> bool {
        causes.iter().any(|&cause| {
            // An event of several operations names one failure, while another may have been cancelled.
            let may_hide_it = *kind == ErrorKind::Cancelled && !self.cancellations.is_empty();
            may_hide_it || self.failures[cause].is_some_and(|(_, cause)| text.contains(root(cause)))
        })
    }

    /// A failure that the program does not account for must be the fault's.
    fn excuse(&mut self, (kind, text): &Failure, exposure: &Exposure) -> Result<()> {
        let strike = self.strike.filter(|strike| strike.excuses(*kind, exposure));
        let strike = strike.context("it should have succeeded")?;
        ensure!(
            !strike.is_spent_by(text) || self.suspects.is_none(),
            "one fault has failed two operations"
        );
        let suspects = self.suspects.get_or_insert_with(|| exposure.devices.clone());
        suspects.retain(|suspect| exposure.devices.contains(suspect));
        ensure!(
            !suspects.is_empty() || !strike.is_local(self.target),
            "one fault has failed unrelated devices"
        );
        Ok(())
    }

    /// Whoever fails a semaphore knows of it.
    fn unseen_failure(&self) -> Option<&'a str> {
        let is_known = |text: &&str| {
            self.seen.iter().any(|seen| seen.contains(text)) || text.contains("planted in gate")
        };
        self.operation_failures.iter().copied().find(|text| !is_known(text))
    }

    fn cancellation_of(&self, event: usize) -> Option<Cancellation> {
        self.cancellations.get(&event).copied()
    }

    fn add_allocation(&mut self, device: usize, cells: Vec<Cell>) {
        self.memory.push(Allocation { device, cells, readers: Vec::new() });
    }

    fn device_of(&self, part: &Part) -> usize {
        self.memory[part.allocation].device
    }

    fn cells(&self, part: &Part) -> &[Cell] {
        &self.memory[part.allocation].cells[part.range.clone()]
    }

    /// A poisoned element counts as zero. What is made of it must fail, and so is never compared.
    fn values(&self, part: &Part) -> Vec<u64> {
        let value = |cell: &Cell| if let Cell::Value(value) = cell { *value } else { 0 };
        self.cells(part).iter().map(value).collect()
    }

    /// The events that have poisoned the part.
    fn poisons(&self, part: &Part) -> impl Iterator<Item = usize> {
        let poison = |cell: &Cell| if let Cell::Poison(event) = cell { Some(*event) } else { None };
        self.cells(part).iter().filter_map(poison)
    }
}
