//! Runs random programs against the sequential interpreter, and fails on any difference, race, leak
//! or hang. Two other modes check that memory stays level.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fencework::Runtime;
use fencework_integration::heap::resident_kib;
use fencework_integration::programs::{self, Engine};
use fencework_integration::repeats::{self, REPEATS};
use indicatif::ProgressBar;

/// Runs random programs against a sequential interpreter.
#[derive(Parser)]
struct Options {
    /// The first program's seed; the others count up from it
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many programs to run
    #[arg(long, default_value_t = 10_000)]
    programs: u64,
    /// Run each program on these [default: each on sim, and one in 16 on host and cuda as well]
    #[arg(long, value_delimiter = ',')]
    on: Vec<Engine>,
    /// Plant a fault in each program
    #[arg(long)]
    faults: bool,
    /// Seconds after which one run counts as hung
    #[arg(long, default_value_t = 30)]
    patience: u64,
    /// Instead, have 16 threads submit to 8 host devices for this many seconds
    #[arg(long, value_name = "SECONDS", conflicts_with_all = ["on", "faults", "programs"])]
    crowd: Option<u64>,
    /// Instead, repeat failures, cancellations, streams, groups, graphs and jobs this many times each
    #[arg(long, value_name = "TIMES", conflicts_with_all = ["on", "faults", "programs", "crowd"])]
    repeat: Option<u64>,
}

/// Ends the process when `progress` stands still. It returns a counter to raise.
fn watch_for_hangs(
    patience: u64,
    describe: impl Fn(u64) -> String + Send + 'static,
) -> Arc<AtomicU64> {
    let progress = Arc::new(AtomicU64::new(0));
    let watched = Arc::clone(&progress);
    thread::spawn(move || {
        loop {
            let before = watched.load(Relaxed);
            thread::sleep(Duration::from_secs(patience));
            if watched.load(Relaxed) == before {
                eprintln!("Error: {} has hung", describe(before));
                process::abort();
            }
        }
    });
    progress
}

fn soak(options: &Options) -> Result<()> {
    const ENGINES: [Engine; 3] = [Engine::Sim, Engine::Host, Engine::Cuda];
    let first = options.seed;
    let running = watch_for_hangs(options.patience, move |run| {
        format!("seed {} on {:?}", first.wrapping_add(run / 3), ENGINES[run as usize % 3])
    });
    let (mut runs, bar) = ([0; 3], ProgressBar::new(options.programs));
    for number in bar.wrap_iter(0..options.programs) {
        let seed = first.wrapping_add(number);
        let is_chosen = |engine| {
            if options.on.is_empty() {
                engine == Engine::Sim || seed % 16 == 0
            } else {
                options.on.contains(&engine)
            }
        };
        for (index, engine) in
            ENGINES.into_iter().enumerate().filter(|&(_, engine)| is_chosen(engine))
        {
            running.store(3 * number + index as u64, Relaxed);
            programs::check(seed, engine, options.faults)?;
            runs[index] += 1;
        }
    }
    bar.finish_and_clear();
    let [sim, host, cuda] = runs;
    println!(
        "{} programs agree with the interpreter: {sim} runs on sim, {host} on host, {cuda} on the stand-in",
        options.programs
    );
    Ok(())
}

/// `resident` has the KiB at each tenth of a run.
fn ensure_level(resident: &[u64]) -> Result<()> {
    let (middle, last) = (resident[resident.len() / 2], resident[resident.len() - 1]);
    ensure!(last <= middle + middle / 10 + 4096, "memory has grown in the second half");
    Ok(())
}

fn repeat(options: &Options, times: u64) -> Result<()> {
    const TENTHS: u64 = 10;
    let progress = watch_for_hangs(10 * options.patience, |_| "a repetition".into());
    println!("| Repeated | Seconds | Resident KiB after a tenth | After half | At the end |");
    println!("|---|--:|--:|--:|--:|");
    for (name, repeat) in REPEATS {
        let runtime = Runtime::host(2)?;
        let start = Instant::now();
        let mut resident = Vec::new();
        for _ in 0..TENTHS {
            repeat(&runtime, times.div_ceil(TENTHS)).context(name)?;
            resident.push(resident_kib()?);
            progress.fetch_add(1, Relaxed);
        }
        let seconds = start.elapsed().as_secs_f64();
        let [first, middle, last] = [0, 4, 9].map(|tenth| resident[tenth]);
        println!("| {name} | {seconds:.1} | {first} | {middle} | {last} |");
        ensure_level(&resident).context(name)?;
        repeats::shut_down(runtime).context(name)?;
    }
    Ok(())
}

fn crowd(options: &Options, seconds: u64) -> Result<()> {
    let (runtime, end) = (Runtime::host(8)?, Instant::now() + Duration::from_secs(seconds));
    let started = watch_for_hangs(options.patience, |_| "the crowd".into());
    let submit = || -> Result<()> {
        while Instant::now() < end {
            programs::run_beside_others(
                &runtime,
                options.seed.wrapping_add(started.fetch_add(1, Relaxed)),
            )?;
        }
        Ok(())
    };
    let resident = thread::scope(|scope| {
        let threads: Vec<_> = (0..16).map(|_| scope.spawn(submit)).collect();
        let mut resident = Vec::new();
        while resident.len() < 10 && !threads.iter().any(|thread| thread.is_finished()) {
            thread::sleep(Duration::from_millis(99 * seconds));
            resident.push(resident_kib()?);
        }
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("a thread panicked"))
            .map(|()| resident)
    })?;
    println!(
        "{} programs agree with the interpreter; resident KiB at each tenth of the time: {resident:?}",
        started.load(Relaxed)
    );
    ensure_level(&resident)?;
    Ok(runtime.shutdown()?)
}

fn main() -> Result<()> {
    let options = Options::parse();
    match (options.crowd, options.repeat) {
        (Some(seconds), _) => crowd(&options, seconds.max(1)),
        (_, Some(times)) => repeat(&options, times),
        (None, None) => soak(&options),
    }
}
