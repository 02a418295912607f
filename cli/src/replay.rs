//! `fencework mem replay`: a trace, through the pool of a simulated device without data.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use fencework::sim::Simulation;
use fencework::topology::Topology;
use fencework::{Buffer, Device, Runtime, Stream};

use crate::size;
use crate::table::{self, Column, Row};

/// The capacity where none is given, and the most: 16 TiB.
const CAPACITY_MAX: u64 = 1 << 44;
const STREAMS_MAX: usize = 1024;
const COLUMNS: [Column; 4] = [
    Column::Choice("event", &["alloc", "free"]),
    Column::Text("id"),
    Column::Number("bytes"),
    Column::Text("stream"),
];

#[derive(clap::Args)]
pub struct Options {
    /// A CSV file with the columns event (alloc or free), id, bytes and stream, or - for standard input
    trace: PathBuf,
    /// The device's memory, such as 85899345920 or 80GiB [default: no limit]
    #[arg(long, value_name = "BYTES", value_parser = size::parse)]
    capacity: Option<u64>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

struct Replay {
    device: Device,
    streams: HashMap<String, Stream>,
    /// With the line that made each.
    buffers: HashMap<String, (Buffer<u8>, u64)>,
    events: u64,
    /// As the trace gives them, with no padding.
    live_bytes: u64,
    peak_live_bytes: u64,
}

impl Replay {
    fn play(&mut self, row: &Row<'_, 4>) -> Result<()> {
        let (event, id, stream) = (row.text(0), row.text(1), row.text(3));
        ensure!(!id.is_empty() && !stream.is_empty(), "`id` and `stream` must not be empty");
        match event.to_ascii_lowercase().as_str() {
            "alloc" => self.allocate(id, row.number(2)?, stream, row.line)?,
            "free" => self.free(id, row.number(2)?)?,
            _ => bail!("`event` is {event:?}, and must be alloc or free"),
        }
        self.events += 1;
        Ok(())
    }

    fn allocate(&mut self, id: &str, bytes: u64, stream: &str, line: u64) -> Result<()> {
        if !self.streams.contains_key(stream) {
            ensure!(
                self.streams.len() < STREAMS_MAX,
                "the trace has more than {STREAMS_MAX} streams"
            );
            self.streams.insert(stream.into(), self.device.stream()?);
        }
        let vacant = match self.buffers.entry(id.into()) {
            Entry::Occupied(live) => bail!("{id:?} is still live, since line {}", live.get().1),
            Entry::Vacant(vacant) => vacant,
        };
        let buffer = self.streams[stream]
            .zeros(bytes as usize)
            .map_err(without_sites)
            .context("the trace does not fit")?;
        vacant.insert((buffer.labelled(format!("id {id}, line {line}")), line));
        self.live_bytes += bytes;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        Ok(())
    }

    fn free(&mut self, id: &str, bytes: u64) -> Result<()> {
        let (buffer, line) =
            self.buffers.remove(id).with_context(|| format!("{id:?} is freed, but is not live"))?;
        ensure!(
            buffer.len() as u64 == bytes,
            "{id:?} is freed with {bytes} bytes, but line {line} gave it {}",
            buffer.len()
        );
        self.live_bytes -= bytes;
        Ok(())
    }
}

/// Every call site is this file, which tells the user nothing.
fn without_sites(error: fencework::Error) -> anyhow::Error {
    let site = error.site().map(ToString::to_string).unwrap_or_default();
    anyhow::anyhow!(
        error
            .to_string()
            .replace(&format!(", allocated at {site}"), "")
            .replace(&format!(" (at {site})"), "")
    )
}

pub fn run(options: &Options) -> Result<()> {
    let capacity = options.capacity.map_or(CAPACITY_MAX, |bytes| bytes.min(CAPACITY_MAX));
    let simulation = Simulation::new(&Topology::switched(1, capacity), 0).without_data();
    let runtime = Runtime::builder().simulated(simulation).build()?;
    let (device, streams, buffers) = (runtime.device(0)?, HashMap::new(), HashMap::new());
    let mut replay =
        Replay { device, streams, buffers, events: 0, live_bytes: 0, peak_live_bytes: 0 };
    table::read(&options.trace, COLUMNS, |row| replay.play(row))?;
    runtime.shutdown()?;

    let Replay { events, peak_live_bytes, .. } = replay;
    let (peak_reserved_bytes, mut out) =
        (replay.device.memory().peak_reserved, io::stdout().lock());
    if options.json {
        let result = serde_json::json!({
            "events": events,
            "capacity_bytes": options.capacity,
            "peak_live_bytes": peak_live_bytes,
            "peak_reserved_bytes": peak_reserved_bytes,
        });
        return Ok(writeln!(out, "{result}")?);
    }
    writeln!(out, "events:        {events}")?;
    writeln!(out, "peak live:     {}", size::show(peak_live_bytes))?;
    write!(out, "peak reserved: {}", size::show(peak_reserved_bytes))?;
    if peak_live_bytes > 0 {
        write!(out, ", {:.3} times the live", peak_reserved_bytes as f64 / peak_live_bytes as f64)?;
    }
    Ok(writeln!(out)?)
}
