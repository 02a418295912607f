//! Runs each family of public calls at some size and at ten times that, on two host devices, and
//! prints how much more CPU time the second takes. About 10 is linear, and 100 is quadratic.

mod eager;
mod graphs;
mod recordable;

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use fencework::{Buffer, Device, Group, Result, Runtime, holds_buffers};

const FACTOR: usize = 10;
/// A ratio above this is marked. Caches and trees alone stay below it.
const RATIO_MAX: f64 = 25.0;

#[derive(Parser)]
#[command(about = "Shows whether the cost of fencework's calls grows faster than their number")]
struct Options {
    /// Runs only the cases whose names hold one of these.
    filters: Vec<String>,
    /// The smaller size.
    #[arg(long, default_value_t = 2000)]
    size: usize,
    /// Each time is the least of so many runs.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
}

/// What a case runs on.
struct Bench<'a> {
    runtime: &'a Runtime,
    near: &'a Device,
    far: &'a Device,
    world: &'a [Group],
    folder: &'a Path,
    size: usize,
}

/// The buffers that a case starts with, all written.
struct Cells {
    near: Buffer<u64>,
    far: Buffer<u64>,
    /// On the near device, with an element for each unit of the size.
    wide: Buffer<u64>,
}

holds_buffers!(Cells { near, far, wide });

type Case = fn(&Bench<'_>, &mut Cells) -> Result<()>;

#[derive(Clone, Copy)]
struct Mode {
    /// Whether the case is recorded, and then replayed once.
    is_recorded: bool,
    is_traced: bool,
}

/// That of all the process's threads, so that other programs on the machine matter little.
fn cpu_time() -> Duration {
    let mut time = libc::timespec::default();
    // SAFETY: the call only fills the struct.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// From the case's first call to the end of its runtime.
fn measure(case: Case, mode: Mode, size: usize) -> Result<Duration> {
    let folder = tempfile::tempdir()?;
    // Several cases hold all of their operations behind a semaphore.
    let mut builder = Runtime::builder().host(2).capacity(1 << 30).queue_depth(4 * size + 64);
    if mode.is_traced {
        builder = builder.trace(folder.path().join("trace.json"));
    }
    let runtime = builder.build()?;
    let near = &runtime.device(0)?;
    let far = &runtime.device(1)?;
    let world = &runtime.world()?;
    let bench = Bench { runtime: &runtime, near, far, world, folder: folder.path(), size };
    let mut cells = Cells { near: near.zeros(1)?, far: far.zeros(1)?, wide: near.zeros(size)? };
    let start = cpu_time();
    if mode.is_recorded {
        runtime.record("case", &mut cells, |cells| case(&bench, cells))?.replay(&mut cells)?;
    } else {
        case(&bench, &mut cells)?;
    }
    runtime.shutdown()?;
    Ok(cpu_time() - start)
}

/// The two times and their ratio, as a cell of the table.
fn compare(case: Case, mode: Mode, options: &Options) -> Result<String> {
    let least_milliseconds = |size: usize| {
        let mut times = (0..options.runs).map(|_| measure(case, mode, size));
        let least = times.try_fold(Duration::MAX, |least, time| time.map(|time| least.min(time)));
        least.map(|time| time.as_secs_f64() * 1e3)
    };
    let small = least_milliseconds(options.size)?;
    let large = least_milliseconds(FACTOR * options.size)?;
    let ratio = large / small;
    let mark = if ratio > RATIO_MAX { '!' } else { ' ' };
    Ok(format!("{small:7.1} {large:8.1} {ratio:5.1}{mark}"))
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let size = options.size;
    println!(
        "Milliseconds of CPU time on host devices at {size} and {}, and their ratio.",
        FACTOR * size
    );
    let headings = ["eager", "traced", "recorded", "recorded and traced"];
    println!("{:44}{}", "", headings.map(|heading| format!(" | {heading:23}")).concat());
    let families = [(recordable::CASES, true), (eager::CASES, false), (graphs::CASES, false)];
    for (cases, is_recordable) in families {
        for &(name, case) in cases {
            let filters = &options.filters;
            if !filters.is_empty() && !filters.iter().any(|filter| name.contains(filter)) {
                continue;
            }
            let mut row = format!("{name:44}");
            let recorded: &[bool] = if is_recordable { &[false, true] } else { &[false] };
            for &is_recorded in recorded {
                for is_traced in [false, true] {
                    let mode = Mode { is_recorded, is_traced };
                    row += " | ";
                    row += &compare(case, mode, &options).context(name)?;
                }
            }
            println!("{row}");
        }
    }
    Ok(())
}
