//! Turns the devices' events into the trace and the summary, on a thread of its own.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::Path;
use std::rc::Rc;

use fencework_topology::Topology;
use rustc_hash::FxHashMap;

use super::chrome::{Chrome, Row};
use super::{Activity, Digest, Event, Place, Span};
use crate::error::Site;
use crate::ledger::Class;
use crate::{MemoryKind, Result};

/// A lane's times are kept for so many operations, for the arrows and scopes that reach back to them.
const REMEMBERED: usize = 64 << 10;
/// So many closed lanes are kept, for the same purpose.
const CLOSED_LANES_KEPT: usize = 64;
/// Nanoseconds between two values of a memory counter, at least, but for a new peak.
const COUNTER_STEP: u64 = 20_000;

struct Lane {
    row: Row,
    /// It is written with the next operation, so a lane that has none gets no track.
    name: Option<std::borrow::Cow<'static, str>>,
    is_named: bool,
    is_closed: bool,
    kinds: FxHashMap<Kind, Rc<Described>>,
    latest: Option<(Kind, Rc<Described>)>,
    /// The value of the last operation that has ended, and the times of the latest.
    last: u64,
    times: VecDeque<[u64; 2]>,
}

impl Lane {
    fn times_of(&self, value: u64) -> Option<[u64; 2]> {
        self.times.iter().nth_back(self.last.checked_sub(value)? as usize).copied()
    }
}

/// The lanes that are open or have closed lately, by their timelines' ids.
#[derive(Default)]
struct Lanes {
    by_id: FxHashMap<u64, Lane>,
    /// How many there have been.
    rows: usize,
    /// Oldest first.
    closed: VecDeque<u64>,
    /// Every lane that has been forgotten had an id below this.
    forgotten_below: u64,
}

impl Lanes {
    #[inline(always)]
    fn get_or_add(&mut self, device: usize, id: u64) -> &mut Lane {
        self.by_id.entry(id).or_insert_with(|| {
            self.rows += 1;
            Lane {
                row: Row { device, number: self.rows - 1 },
                name: None,
                is_named: false,
                is_closed: false,
                kinds: FxHashMap::default(),
                latest: None,
                last: 0,
                times: VecDeque::new(),
            }
        })
    }

    fn forget_old(&mut self) {
        for id in self.closed.drain(..self.closed.len().saturating_sub(CLOSED_LANES_KEPT)) {
            if self.by_id.get(&id).is_some_and(|lane| lane.is_closed) {
                self.by_id.remove(&id);
                self.forgotten_below = self.forgotten_below.max(id + 1);
            }
        }
    }
}

#[derive(Default)]
struct Counter {
    live: u64,
    peak: u64,
    reserved: u64,
    /// When it last changed, if that has yet to be written, and when it was last written.
    changed: Option<u64>,
    written: u64,
}

type Scopes = BTreeMap<u64, Vec<(u64, &'static str)>>;

/// What spans have in common, and what is made of that once.
type Kind = (*const u8, *const (), Class, Option<u16>);

struct Described {
    activity: Activity,
    link: Option<String>,
    site: String,
    opening: String,
}

pub(super) struct Scribe {
    chrome: Option<Chrome>,
    digest: Option<Digest>,
    /// Each device's number: in a job, its rank.
    numbers: Vec<usize>,
    lanes: Lanes,
    /// By lane and last value: the scopes that have not ended, with their first values.
    scopes: FxHashMap<u64, Scopes>,
    sites: FxHashMap<*const (), String>,
    buffers: FxHashMap<(usize, usize), (MemoryKind, u64)>,
    counters: HashMap<(usize, MemoryKind), Counter>,
    /// Waits whose first operation may be in a later batch, with whether one has been looked at.
    waits: Vec<(Place, Place, bool)>,
}

// SAFETY: its pointers are only keys, and it holds all clones of its `Rc`s.
unsafe impl Send for Scribe {}

fn text_of(sites: &mut FxHashMap<*const (), String>, site: Site) -> &str {
    sites.entry(std::ptr::from_ref(site).cast()).or_insert_with(|| site.to_string())
}

impl Scribe {
    pub fn new(
        file: Option<&Path>,
        has_summary: bool,
        topology: &Topology,
        rank: Option<usize>,
        is_simulated: bool,
    ) -> Result<Self> {
        let numbers =
            Vec::from_iter((0..topology.devices().len()).map(|index| rank.unwrap_or(index)));
        let mut chrome = file.map(|file| Chrome::create(file, rank, is_simulated)).transpose()?;
        let mut digest = has_summary.then(Digest::default);
        for (&number, info) in numbers.iter().zip(topology.devices()) {
            let name = format!("{} {number}", if rank.is_some() { "rank" } else { "device" });
            chrome
                .iter_mut()
                .for_each(|chrome| chrome.name_device(number, &format!("{name}: {}", info.name)));
            digest.iter_mut().for_each(|digest| digest.name_device(number, &name));
        }
        let (lanes, scopes, sites, buffers, counters, waits) = Default::default();
        Ok(Self { chrome, digest, numbers, lanes, scopes, sites, buffers, counters, waits })
    }

    /// Empties each queue's batch.
    pub fn take(&mut self, batches: &mut [Vec<Event>]) {
        for (index, batch) in batches.iter_mut().enumerate() {
            let device = self.numbers[index / 2];
            for event in batch.iter() {
                match event {
                    Event::Span(span) => self.span(device, span),
                    other => self.note(device, other),
                }
            }
            batch.clear();
        }
        self.write_links();
        self.lanes.forget_old();
    }

    /// Writes the arrows and the scopes whose operations have ended, and the counters.
    fn write_links(&mut self) {
        let Self { chrome: Some(chrome), lanes, scopes, waits, counters, .. } = self else {
            return;
        };
        waits.retain_mut(|(from, to, is_late)| {
            let end = |&(lane, value): &Place| {
                lanes.by_id.get(&lane).and_then(|lane| Some((lane.row, lane.times_of(value)?[0])))
            };
            let ends = end(from).zip(end(to)).inspect(|&(from, to)| chrome.arrow(from, to));
            ends.is_none() && !std::mem::replace(is_late, true)
        });
        scopes.retain(|id, scopes| {
            // The lane has either been forgotten, or its actor has yet to hear of it.
            let Some(lane) = lanes.by_id.get(id) else { return *id >= lanes.forgotten_below };
            while let Some(ended) = scopes.first_entry().filter(|entry| *entry.key() <= lane.last) {
                let (last, scopes) = ended.remove_entry();
                // The outermost comes first, as viewers need.
                for (first, name) in scopes.into_iter().rev() {
                    let start = lane.times_of(first).or(lane.times.front().copied());
                    start
                        .zip(lane.times_of(last))
                        .inspect(|(start, end)| chrome.scope(lane.row, name, [start[0], end[1]]));
                }
            }
            !scopes.is_empty()
        });
        counters.iter_mut().for_each(|(&pool, counter)| write_counter(chrome, pool, counter));
        chrome.flush();
    }

    fn note(&mut self, device: usize, event: &Event) {
        let Self { chrome, digest, lanes, sites, buffers, .. } = self;
        match *event {
            Event::Wait(from, to) if chrome.is_some() => self.waits.push((from, to, false)),
            Event::Wait(..) | Event::Span(_) => {}
            Event::Stall(ref report, time) => {
                chrome.iter_mut().for_each(|chrome| chrome.stall(device, report, time))
            }
            Event::Role(id, role) => {
                let lane = lanes.get_or_add(device, id);
                lane.name.get_or_insert(role.into());
                lane.is_closed = false;
            }
            Event::Closed(id) => {
                lanes.get_or_add(device, id).is_closed = true;
                lanes.closed.push_back(id);
            }
            Event::Lane(id, ref name) => {
                let lane = lanes.get_or_add(device, id);
                (lane.name, lane.is_named) = (Some(name.clone()), false);
            }
            Event::Scope(name, (id, first), last) if chrome.is_some() => {
                self.scopes.entry(id).or_default().entry(last).or_default().push((first, name));
            }
            Event::Scope(..) => {}
            Event::Caller { thread, name, site, is_wait, times } => {
                let site = text_of(sites, site);
                chrome
                    .iter_mut()
                    .for_each(|chrome| chrome.caller(device, thread, name, site, is_wait, times));
                digest
                    .iter_mut()
                    .filter(|_| is_wait)
                    .for_each(|digest| digest.note_wait(site, times[1] - times[0]));
            }
            Event::Allocated { key, kind, bytes, site, time } if bytes > 0 => {
                let site = text_of(sites, site);
                buffers.insert((device, key), (kind, bytes));
                chrome
                    .iter_mut()
                    .for_each(|chrome| chrome.allocated(device, key, kind, bytes, site, time));
                digest.iter_mut().for_each(|digest| {
                    digest.note_allocation(device, key as u64, &kind.to_string(), bytes, site)
                });
                self.count(device, kind, time, |counter| counter.live += bytes);
            }
            Event::Labelled { key, ref label, time } if buffers.contains_key(&(device, key)) => {
                chrome.iter_mut().for_each(|chrome| chrome.labelled(device, key, label, time));
                digest.iter_mut().for_each(|digest| digest.note_label(device, key as u64, label));
            }
            Event::Allocated { .. } | Event::Labelled { .. } => {}
            Event::Freed { key, time } => {
                let Some((kind, bytes)) = buffers.remove(&(device, key)) else { return };
                chrome.iter_mut().for_each(|chrome| chrome.freed(device, key, time));
                digest.iter_mut().for_each(|digest| digest.note_free(device, key as u64));
                self.count(device, kind, time, |counter| counter.live -= bytes);
            }
            Event::Reserved { kind, bytes, time } => {
                self.count(device, kind, time, |counter| counter.reserved = bytes)
            }
        }
    }

    #[inline]
    fn span(&mut self, device: usize, span: &Span) {
        let Span { place: (id, value), name, site, class, other, has_failed, bytes, times, due } =
            *span;
        let lane = self.lanes.get_or_add(device, id);
        // A GPU's clock is fitted to the host's as it goes, which may set it back a little.
        let free = lane.times.back().map_or(0, |times| times[1]);
        let start = times[0].max(free);
        let times = [start, times[1].max(start)];
        if lane.times.len() == REMEMBERED {
            lane.times.pop_front();
        }
        lane.times.push_back(times);
        lane.last = value;
        let kind = (name.as_ptr(), std::ptr::from_ref(site).cast(), class, other);
        if lane.latest.as_ref().is_none_or(|(latest, _)| *latest != kind) {
            let described = lane.kinds.entry(kind).or_insert_with(|| {
                let ((activity, link), site) = (describe(device, class, other), site.to_string());
                let opening = Chrome::opening(lane.row, name, activity, &site, link.as_deref());
                Rc::new(Described { activity, link, site, opening })
            });
            lane.latest = Some((kind, Rc::clone(described)));
        }
        let described = &*lane.latest.as_ref().expect("it has just been set").1;
        if let Some(chrome) = &mut self.chrome {
            if !std::mem::replace(&mut lane.is_named, true) {
                chrome.name_row(lane.row, lane.name.as_deref().unwrap_or_default());
            }
            chrome.span(
                &described.opening,
                times,
                bytes,
                start.saturating_sub(due.max(free)),
                has_failed,
            );
        }
        if let Some(digest) = &mut self.digest {
            let Described { activity, link, site, .. } = described;
            digest.note_operation(
                device,
                *activity,
                link.as_deref().unwrap_or(name),
                site,
                times[0]..times[1],
                bytes,
            );
        }
    }

    fn count(
        &mut self,
        device: usize,
        kind: MemoryKind,
        time: u64,
        change: impl FnOnce(&mut Counter),
    ) {
        let Some(chrome) = &mut self.chrome else { return };
        let counter = self.counters.entry((device, kind)).or_default();
        if counter.changed.is_some_and(|changed| time > changed + COUNTER_STEP) {
            write_counter(chrome, (device, kind), counter);
        }
        change(counter);
        counter.changed = Some(time);
        if counter.live > counter.peak || time >= counter.written + COUNTER_STEP {
            write_counter(chrome, (device, kind), counter);
        }
    }

    pub fn finish(mut self) -> Result<()> {
        self.take(&mut []);
        self.digest.inspect(|digest| crate::runtime::print(format_args!("{digest}")));
        self.chrome.map_or(Ok(()), Chrome::finish)
    }
}

fn write_counter(chrome: &mut Chrome, (device, kind): (usize, MemoryKind), counter: &mut Counter) {
    if let Some(time) = counter.changed.take() {
        (counter.written, counter.peak) =
            (time.max(counter.written), counter.peak.max(counter.live));
        chrome.counter(device, kind, counter.live, counter.reserved, counter.written);
    }
}

fn describe(device: usize, class: Class, other: Option<u16>) -> (Activity, Option<String>) {
    let own = format!("device {device}");
    let far = other.map_or("host".into(), |other| format!("device {other}"));
    match class {
        Class::Compute => (Activity::Compute, None),
        Class::Collective => (Activity::Collective, None),
        Class::FileOut | Class::Host | Class::Foreign => (Activity::Host, None),
        Class::FileIn => (Activity::Transfer, Some(format!("file to {own}"))),
        Class::CopyIn | Class::Peer => (Activity::Transfer, Some(format!("{far} to {own}"))),
        Class::CopyOut => (Activity::Transfer, Some(format!("{own} to {far}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn closed_lanes_and_their_late_scopes_are_forgotten() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("trace.json");
        let mut scribe = Scribe::new(Some(&file), false, &Topology::ring(1, 1 << 20), None, false)?;
        for id in 0..1000 {
            let late_scope = Event::Scope("late", (id / 2, 1), 1);
            scribe.take(&mut [vec![Event::Role(id, "stream"), Event::Closed(id), late_scope]]);
        }
        assert_eq!(scribe.lanes.by_id.len(), CLOSED_LANES_KEPT);
        assert!(scribe.scopes.len() <= CLOSED_LANES_KEPT);
        scribe.finish()
    }
}
