//! What some traces say, on one clock.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use fencework::trace::{Activity, Digest, FORMAT};
use serde::Deserialize;
use serde_json::Value;

use super::file::{self, Source};

/// Other programs put numbers and text in each other's places, so each field takes anything.
#[derive(Default, Deserialize)]
#[serde(default, expecting = "a trace event")]
struct Event {
    ph: Value,
    name: Value,
    cat: Value,
    pid: Value,
    tid: Value,
    ts: Value,
    dur: Value,
    id: Value,
    id2: Value,
    args: Value,
}

impl Event {
    /// Taking such a slice to start at zero would distort every total. One that has not ended has no `dur`.
    fn is_timeless_slice(&self) -> bool {
        let has_bad_duration = !self.dur.is_null() && number(&self.dur).is_none();
        self.ph == "X" && (number(&self.ts).is_none() || has_bad_duration)
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// A tool that rewrites a trace may give a number a decimal point, or make it text.
pub fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| text(value).parse().ok()).filter(|number| number.is_finite())
}

fn whole(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| number(value).map(|number| number as u64))
}

/// Of microseconds. It is below 2^62, so that sums do not overflow.
fn nanos(value: &Value) -> u64 {
    let micros = number(value).unwrap_or(0.0);
    ((micros * 1e3).round() as u64).min(1 << 62)
}

/// Texts, by number.
#[derive(Default)]
pub struct Words(HashMap<String, u32>, Vec<String>);

impl Words {
    fn number(&mut self, word: &str) -> u32 {
        self.0.get(word).copied().unwrap_or_else(|| {
            self.1.push(word.into());
            *self.0.entry(word.into()).or_insert(self.1.len() as u32 - 1)
        })
    }

    pub fn get(&self, number: u32) -> &str {
        &self.1[number as usize]
    }
}

#[derive(Clone, Copy)]
pub struct Operation {
    pub start: u64,
    pub end: u64,
    /// How long it waited for other streams, while its own had nothing else to do.
    pub held: u64,
    pub activity: Activity,
    pub name: u32,
    pub site: u32,
    pub has_failed: bool,
    /// Its name, unless it is a transfer.
    link: u32,
    bytes: u64,
}

/// A stream, with its operations by their starts.
pub struct Track {
    pub device: usize,
    pub name: String,
    pub operations: Vec<Operation>,
}

/// A track, and a time on it.
pub type Spot = (usize, u64);

/// What the first events of one of fencework's files say.
#[derive(Clone, Copy, Default)]
pub struct About {
    /// When its clock started, in microseconds since 1970.
    pub started: Option<u64>,
    pub is_virtual: bool,
    pub is_ours: bool,
    /// Whether a run wrote it, and not a merge.
    pub is_original: bool,
}

#[derive(Default)]
pub struct Record {
    pub digest: Digest,
    pub words: Words,
    pub tracks: Vec<Track>,
    /// From what was waited for to what waited.
    pub arrows: Vec<(Spot, Spot)>,
    /// By device and kind: each change, with the live bytes after it.
    pub memory: BTreeMap<(usize, String), Vec<(u64, u64)>>,
    pub events: u64,
    pub notes: Vec<String>,
    devices: usize,
}

/// What is known within one file.
#[derive(Default)]
struct Reading {
    /// Added to its times.
    shift: u64,
    is_ours: bool,
    devices: HashMap<Value, usize>,
    tracks: HashMap<(usize, Value), usize>,
    /// The end of each arrow that has come first.
    loose_ends: HashMap<Value, Spot>,
    /// By track: slices that have begun.
    begun: HashMap<usize, Vec<Event>>,
    kinds: HashMap<(usize, u64), String>,
}

impl About {
    pub fn of(source: &Source) -> Result<Self> {
        let first = file::first::<Event>(source)
            .filter(|first| first.ph == "M" && first.name == "fencework");
        let Some(Event { args, .. }) = first else { return Ok(Self::default()) };
        ensure!(
            whole(&args["format"]) <= Some(FORMAT),
            "it is in format {}, which needs a newer fencework",
            args["format"]
        );
        Ok(Self {
            started: whole(&args["started"]),
            is_virtual: args["clock"] == "virtual",
            is_ours: true,
            is_original: args.get("rank").is_some(),
        })
    }
}

impl Record {
    /// `shift` is in nanoseconds.
    pub fn read(&mut self, source: &Source, about: About, shift: u64) -> Result<()> {
        let mut reading = Reading { shift, is_ours: about.is_ours, ..Reading::default() };
        let mut timeless_count = 0u64;
        let flaw = file::read(source, |event: Event| match event.is_timeless_slice() {
            true => timeless_count += 1,
            false => self.add(&mut reading, event),
        })?;
        let timeless =
            format!("slices whose `ts` or `dur` is no number are left out: {timeless_count}");
        let foreign = "it is not from fencework, so it has no lines and no buffers, and every slice counts as compute";
        let virtual_time = "its times are a simulation's";
        let notes = [
            flaw.as_deref(),
            (timeless_count > 0).then_some(&timeless),
            (!about.is_ours).then_some(foreign),
            about.is_virtual.then_some(virtual_time),
        ];
        self.notes.extend(
            notes.into_iter().flatten().map(|note| format!("{}: {note}", source.path.display())),
        );
        Ok(())
    }

    /// After the last file.
    pub fn sort(&mut self) {
        self.tracks
            .iter_mut()
            .for_each(|track| track.operations.sort_by_key(|operation| operation.start));
        // The totals are exact, and quick to take, for operations that come in order.
        let mut all =
            Vec::from_iter(self.tracks.iter().flat_map(|track| {
                track.operations.iter().map(|operation| (track.device, operation))
            }));
        all.sort_by_key(|(_, operation)| operation.start);
        for (device, &Operation { start, end, activity, site, link, bytes, .. }) in all {
            self.digest.note_operation(
                device,
                activity,
                self.words.get(link),
                self.words.get(site),
                start..end,
                bytes,
            );
        }
    }

    fn device(&mut self, reading: &mut Reading, pid: &Value) -> usize {
        reading.devices.get(pid).copied().unwrap_or_else(|| {
            self.digest.name_device(self.devices, &format!("process {pid}"));
            self.devices += 1;
            *reading.devices.entry(pid.clone()).or_insert(self.devices - 1)
        })
    }

    fn track(&mut self, reading: &mut Reading, event: &Event) -> usize {
        let device = self.device(reading, &event.pid);
        *reading.tracks.entry((device, event.tid.clone())).or_insert_with(|| {
            self.tracks.push(Track {
                device,
                name: format!("thread {}", event.tid),
                operations: Vec::new(),
            });
            self.tracks.len() - 1
        })
    }

    fn add(&mut self, reading: &mut Reading, event: Event) {
        self.events += 1;
        let time = nanos(&event.ts) + reading.shift;
        match (text(&event.ph), text(&event.cat)) {
            ("M", _) if event.name == "process_name" => {
                let device = self.device(reading, &event.pid);
                self.digest.name_device(device, text(&event.args["name"]));
            }
            ("M", _) if event.name == "thread_name" => {
                let track = self.track(reading, &event);
                self.tracks[track].name = text(&event.args["name"]).into();
            }
            ("i", "stall") if reading.is_ours => {
                self.notes.push(format!("stalled: {}", text(&event.args["report"])))
            }
            ("X", "scope") if reading.is_ours => {}
            ("X", "blocked") if reading.is_ours => {
                self.digest.note_wait(text(&event.args["at"]), nanos(&event.dur))
            }
            ("X", _) => self.add_operation(reading, &event, time + nanos(&event.dur)),
            ("B", _) => {
                let track = self.track(reading, &event);
                reading.begun.entry(track).or_default().push(event);
            }
            ("E", _) => {
                let track = self.track(reading, &event);
                if let Some(begun) = reading.begun.get_mut(&track).and_then(Vec::pop) {
                    self.add_operation(reading, &begun, time);
                }
            }
            (end @ ("s" | "f"), _) => {
                let own = (self.track(reading, &event), time);
                match reading.loose_ends.remove(&event.id) {
                    Some(other) => {
                        self.arrows.push(if end == "s" { (own, other) } else { (other, own) })
                    }
                    None => _ = reading.loose_ends.insert(event.id, own),
                }
            }
            ("b" | "n" | "e", "memory") if reading.is_ours => {
                self.add_buffer(reading, &event, time)
            }
            _ => {}
        }
    }

    fn add_operation(&mut self, reading: &mut Reading, event: &Event, end: u64) {
        let (track, start, args) =
            (self.track(reading, event), nanos(&event.ts) + reading.shift, &event.args);
        let activity = Activity::ALL
            .into_iter()
            .find(|activity| reading.is_ours && event.cat == activity.name());
        let (activity, name, site, end) = (
            activity.unwrap_or(Activity::Compute),
            text(&event.name),
            text(&args["at"]),
            end.max(start),
        );
        let (link, bytes) = (
            self.words.number(args["link"].as_str().unwrap_or(name)),
            whole(&args["bytes"]).unwrap_or(0),
        );
        let (name, site, held) =
            (self.words.number(name), self.words.number(site), nanos(&args["held"]));
        self.tracks[track].operations.push(Operation {
            start,
            end,
            held,
            activity,
            name,
            site,
            link,
            bytes,
            has_failed: args["failed"] == true,
        });
    }

    fn add_buffer(&mut self, reading: &mut Reading, event: &Event, time: u64) {
        let (device, key, args) = (
            self.device(reading, &event.pid),
            text(&event.id2["local"]).parse().unwrap_or(0),
            &event.args,
        );
        let kind = match text(&event.ph) {
            "b" => {
                let kind = args["kind"].as_str().unwrap_or("device");
                self.digest.note_allocation(
                    device,
                    key,
                    kind,
                    whole(&args["bytes"]).unwrap_or(0),
                    text(&args["at"]),
                );
                reading.kinds.insert((device, key), kind.into());
                kind.into()
            }
            "n" => return self.digest.note_label(device, key, text(&args["label"])),
            _ => {
                self.digest.note_free(device, key);
                reading.kinds.remove(&(device, key)).unwrap_or_default()
            }
        };
        if let Some((_, pool)) = self.digest.pools(device).find(|(own, _)| *own == kind) {
            self.memory.entry((device, kind)).or_default().push((time, pool.live_bytes()));
        }
    }
}
