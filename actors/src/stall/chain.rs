//! Follows waits from one operation to the next.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::Arc;

use crate::group::Awaited;
use crate::ledger::{DeviceState, LedgerGuard};
use crate::mailbox::{MEMORY_LANE, Operation};
use crate::runtime::Core;
use crate::timeline::{Point, Timeline};

/// A longer chain is given by its two ends.
const LINES_MAX: usize = 24;
const CHAINS_MAX: usize = 16;
/// Of the operations that a stream last completed.
const NAMED_MAX: usize = 4;

/// An operation: its device, its lane and its value.
type Place = (usize, usize, u64);

/// All of a runtime's lanes, which nobody can write to meanwhile.
pub(super) struct Scene<'a> {
    core: &'a Core,
    ledgers: Vec<LedgerGuard<'a>>,
    /// By their timelines' ids.
    lanes: HashMap<u64, (usize, usize)>,
    /// By device and lane.
    meetings: HashMap<(usize, usize), Awaited>,
}

/// What keeps an operation from completing: the rest of its line, and the next one to look at.
type Cause = (String, Option<Place>);

pub(super) fn report(core: &Core) -> String {
    if core.home.is_forked() {
        return String::new();
    }
    let (scene, mut seen, mut chains) = (Scene::new(core), HashSet::new(), Vec::new());
    let mut lanes =
        Vec::from_iter(scene.lanes.values().copied().filter(|&(_, lane)| lane != MEMORY_LANE));
    // Transfers are made after the first lanes, and a chain that starts at a read says the most.
    lanes.sort_unstable_by_key(|&(device, lane)| (device, usize::MAX - lane));
    for (device, lane) in lanes {
        let (done, last) = (
            scene.timeline(device, lane).completed.get(),
            scene.ledgers[device].lane(lane).writer.published(),
        );
        if done < last && !seen.contains(&(device, lane)) {
            let mut chain = scene.follow((device, lane, last), &mut seen);
            let earlier = (done.saturating_sub(NAMED_MAX as u64) + 1..=done)
                .filter_map(|value| scene.name((device, lane, value)));
            let earlier = Vec::from_iter(earlier);
            if !earlier.is_empty() {
                _ = write!(chain, "\n  (its stream last completed {})", earlier.join(", then "));
            }
            chains.push(chain);
        }
    }
    if chains.len() > CHAINS_MAX {
        let more = chains.drain(CHAINS_MAX..).len();
        chains.push(format!("and {more} more streams"));
    }
    chains.join("\n")
}

impl<'a> Scene<'a> {
    pub fn new(core: &'a Core) -> Self {
        // First, since the groups' lock comes before the ledgers'.
        let meetings = core.groups.meetings();
        let ledgers = Vec::from_iter(core.devices.iter().map(|device| device.lock()));
        let lanes = ledgers.iter().enumerate().flat_map(|(device, ledger)| {
            (0..ledger.lane_count())
                .map(move |lane| (ledger.lane(lane).timeline.id, (device, lane)))
        });
        Self { core, lanes: lanes.collect(), ledgers, meetings }
    }

    pub fn explain(&self, timeline: &Timeline, value: u64) -> String {
        match self.find(timeline, value) {
            Ok(place) => self.follow(place, &mut HashSet::new()),
            Err((why, next)) => {
                let rest =
                    next.map(|next| format!("\n  {}", self.follow(next, &mut HashSet::new())));
                format!("the fence {why}{}", rest.unwrap_or_default())
            }
        }
    }

    fn timeline(&self, device: usize, lane: usize) -> &Arc<Timeline> {
        &self.ledgers[device].lane(lane).timeline
    }

    fn visit<R>(
        &self,
        (device, lane, value): Place,
        visit: impl Fn(Operation<'_>) -> R,
    ) -> Option<R> {
        let mut result = None;
        let lane = self.ledgers[device].lane(lane);
        lane.look_back(value..=value, |_, operation| result = Some(visit(operation)));
        result
    }

    fn name(&self, place: Place) -> Option<String> {
        self.visit(place, |operation| {
            format!("`{}` at {}", operation.header().name, operation.header().site)
        })
    }

    /// Each name and line once, if there is any.
    fn distinct(&self, device: usize, lane: usize, values: std::ops::Range<u64>) -> Option<String> {
        let (mut known, names) =
            (HashSet::new(), values.filter_map(|value| self.name((device, lane, value))));
        Some(
            Vec::from_iter(names.filter(|name| known.insert(name.clone())).take(LINES_MAX))
                .join(", "),
        )
        .filter(|names| !names.is_empty())
    }

    /// The operation that a point is, or else what a wait for the point means.
    fn find(&self, timeline: &Timeline, value: u64) -> Result<Place, Cause> {
        match (self.lanes.get(&timeline.id), timeline.semaphore) {
            (Some(&(device, MEMORY_LANE)), _) => {
                let (why, next) = self
                    .busy_actor(device)
                    .unwrap_or(("is slow to get memory or to load a kernel".into(), None));
                Err((format!("waits for memory from device {device}, whose actor {why}"), next))
            }
            (Some(&(device, lane)), _) => Ok((device, lane, value)),
            (None, Some(site)) => {
                let wait = format!(
                    "waits for value {value} of the semaphore made at {site}, which stands at {}",
                    timeline.completed.get()
                );
                let signal = self
                    .core
                    .signals
                    .reaching(timeline, value)
                    .and_then(|signal| signal.pending_part());
                Err(match signal.and_then(|run| self.find(&run.timeline, run.last).ok()) {
                    Some(signal) => (format!("{wait}, until"), Some(signal)),
                    None => (format!("{wait}, and which nobody has signalled that far"), None),
                })
            }
            (None, None) => {
                Err(("waits for pages of memory that earlier work still uses".into(), None))
            }
        }
    }

    fn busy_actor(&self, device: usize) -> Option<Cause> {
        self.core.devices[device]
            .doing
            .get()
            .map(|(lane, value)| ("is busy, since".into(), Some((device, lane, value))))
    }

    fn follow(&self, start: Place, seen: &mut HashSet<(usize, usize)>) -> String {
        let (mut lines, mut next, mut passed) = (Vec::new(), Some(start), HashSet::new());
        while let Some(place @ (device, lane, _)) = next {
            let name = self.name(place).unwrap_or("an operation".into());
            let why;
            (why, next) = if passed.insert(place) {
                self.cause(place)
            } else {
                ("is above, so this is a deadlock".into(), None)
            };
            lines.push(format!("{name}, on device {device}, {why}"));
            seen.insert((device, lane));
        }
        if lines.len() > LINES_MAX {
            let middle = LINES_MAX / 2..lines.len() - LINES_MAX / 2;
            lines.splice(middle.clone(), [format!("... {} more ...", middle.len())]);
        }
        lines.join("\n  ")
    }

    fn cause(&self, place @ (device, lane, value): Place) -> Cause {
        let (state, timeline): (&DeviceState, _) =
            (&self.core.devices[device], self.timeline(device, lane));
        let head = timeline.completed.get() + 1;
        if value < head {
            return ("has just completed".into(), None);
        }
        if state.doing.get() == Some((lane, value)) {
            let what = if timeline.events.is_some() {
                "a closure or a call of the driver"
            } else {
                "its body"
            };
            let earlier = self
                .distinct(device, lane, head..value)
                .map(|earlier| format!(", while the GPU may not have ended {earlier}"));
            return (
                format!(
                    "is running: the actor has not returned from {what}{}",
                    earlier.unwrap_or_default()
                ),
                None,
            );
        }
        // On a GPU, the lane may be held at a later operation than the oldest that is not known to have ended.
        let marked = timeline.events.as_ref().map_or(0, |events| events.issued.get());
        let first = match state.doing.get() {
            Some((own, issuing)) if own == lane && issuing < value => issuing,
            _ => head,
        };
        if value > first {
            return ("waits on its stream behind".into(), Some((device, lane, first)));
        }
        let is_foreign =
            |point: &Point| !std::ptr::eq(&*point.timeline, &**timeline) && !point.is_complete();
        let awaited = self.visit(place, |operation| {
            let own = operation
                .waits
                .iter()
                .map(|wait| wait.point)
                .find(is_foreign)
                .map(|point| (point, "waits for"));
            own.or_else(|| {
                // SAFETY: its placements are among its waits, and no slot is reused while the ledgers are held.
                let mut earlier = unsafe { operation.inherited() };
                earlier
                    .find(is_foreign)
                    .map(|point| (point, "waits for memory that is still used by"))
            })
        });
        let mut semaphore = None;
        timeline.gates.find(value, |gate| {
            semaphore = gate.fence.pending_part().filter(|run| run.timeline.semaphore.is_some());
            semaphore.is_some()
        });
        // A buffer that has yet to be placed will be in a moment, and the semaphore would then be the cause.
        if let Some((point, verb)) = awaited
            .flatten()
            .filter(|(point, _)| point.timeline.has_operations || semaphore.is_none())
        {
            return self
                .find(&point.timeline, point.value)
                .map_or_else(|cause| cause, |next| (verb.into(), Some(next)));
        }
        if let Some(Err(cause)) = semaphore.map(|run| self.find(&run.timeline, run.last)) {
            return cause;
        }
        if let Some((what, missing)) = self.meetings.get(&(device, lane)) {
            let late = missing.map(|(device, lane)| {
                (device, lane, self.timeline(device, lane).completed.get() + 1)
            });
            let late = late.filter(|&(device, lane, value)| {
                value <= self.ledgers[device].lane(lane).writer.published()
            });
            return (
                format!("waits for {what}{}", if late.is_some() { ", where" } else { "" }),
                late,
            );
        }
        if value <= marked {
            let covered = timeline
                .events
                .as_ref()
                .and_then(|events| events.covering(value))
                .map_or(value, |(last, _)| last);
            let others = self.distinct(device, lane, value + 1..covered + 1);
            let or = others
                .map(|others| format!(", or else one that follows has not: {others}"))
                .unwrap_or_default();
            return (format!("is on the GPU and has not ended{or}"), None);
        }
        self.busy_actor(device).map_or(
            ("has not ended, though all that it waits for has".into(), None),
            |(why, next)| (format!("waits for its actor, which {why}"), next),
        )
    }
}
