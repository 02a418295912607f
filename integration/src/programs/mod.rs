//! Random programs, held against a plain sequential interpreter.
//!
//! A seed gives a [`Program`]: a machine, and for each thread a list of abstract steps. `player`
//! turns the steps into calls and logs what came of them, and `oracle` then goes through that log
//! one operation at a time. Any list of steps is a valid program, so one is shrunk by leaving steps
//! out. To cover a new operation, add a `Move` in `moves`, its case in `player`, and its effect in
//! `oracle`. `coverage` then insists that the quick run reaches it.

mod coverage;
mod faults;
mod gates;
mod library;
mod log;
mod meeting;
mod moves;
mod oracle;
mod player;
mod program;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
pub use coverage::Coverage;
use fencework::{Buffer, ErrorKind, MemoryKind, Runtime};
use library::Library;
pub use log::Log;
use moves::Move;
use player::{Player, Table};
pub use program::Program;

use crate::lab::{Lab, Shape, Target};

/// A family of targets, of which a program's seed picks one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    /// The simulated backend, in one of the built-in shapes
    Sim,
    /// Host devices
    Host,
    /// The CUDA backend, on the stand-in
    Cuda,
}

impl Engine {
    fn target(self, seed: u64) -> Target {
        let pick = fastrand::Rng::with_seed(!seed).usize(..12);
        match self {
            Self::Sim => Target::Sim(Shape::ALL[pick % 4]),
            Self::Host => Target::Host,
            Self::Cuda => [Target::Cuda, Target::CudaStaged, Target::CudaShared][pick % 3],
        }
    }
}

/// Runs a program, and returns each thread's log.
///
/// # Errors
/// Any difference from the interpreter, race or leak, with the log.
pub fn run(program: &Program, engine: Engine) -> Result<Vec<Log>> {
    run_under(program, engine, program.seed)
}

/// As [`run`], on the target and under the schedule that another seed picks.
///
/// # Errors
/// As for [`run`].
pub fn run_under(program: &Program, engine: Engine, seed: u64) -> Result<Vec<Log>> {
    run_on(&Lab::seeded(engine.target(seed), seed), program)
}

/// As [`run`], in this lab.
///
/// # Errors
/// As for [`run`].
pub fn run_on(lab: &Lab, program: &Program) -> Result<Vec<Log>> {
    let logs = catch_unwind(AssertUnwindSafe(|| run_in(lab, program)))
        .unwrap_or_else(|_| Err(anyhow!("it panicked")));
    let complaints = lab.complaints();
    let outcome =
        if complaints.is_empty() { logs } else { Err(anyhow!("{}", complaints.join("\n"))) };
    outcome.with_context(|| format!("on {:?}", lab.target))
}

fn run_in(lab: &Lab, program: &Program) -> Result<Vec<Log>> {
    let builder =
        lab.builder(program.devices).capacity(program.capacity).queue_depth(program.queue_depth);
    let builder = builder.release_threshold(program.release_threshold);
    let runtime = MemoryKind::POOLED[1..]
        .iter()
        .fold(builder, |builder, &kind| builder.capacity_in(kind, 256 << 20))
        .build()?;
    let outcome = play_all(lab, &runtime, program);
    // A failed run may have left gates closed, and only its own error is of interest.
    let stopped = runtime.shutdown();
    let logs = outcome?;
    // A batch names one failure, while each device on a GPU that is lost has one of its own.
    let may_hide_a_loss = program.has_fault && program.has(Move::Batch);
    if !(may_hide_a_loss
        && stopped.as_ref().is_err_and(|error| error.kind() == ErrorKind::DeviceLost))
    {
        stopped.context("a failure that no fence showed")?;
    }
    Ok(logs)
}

fn play_all(lab: &Lab, runtime: &Runtime, program: &Program) -> Result<Vec<Log>> {
    let shared = shared_buffers(runtime)?;
    let table = Table { runtime, shared: &shared, program, lab: Some(lab) };
    let logs = play_threads(&table)?;
    drop(shared);
    for log in &logs {
        oracle::check(log, program, lab.target, runtime.topology())
            .with_context(|| format!("in this log:\n{log}"))?;
    }
    for device in runtime.devices() {
        for kind in MemoryKind::POOLED.into_iter().chain([MemoryKind::Registered]) {
            let memory = device.memory_in(kind);
            ensure!(
                memory.live == 0,
                "{} bytes of {kind} memory leaked on {device:?}",
                memory.live
            );
        }
        let memory = device.memory();
        ensure!(
            memory.peak_reserved <= memory.capacity.next_multiple_of(program::PAGE_BYTES),
            "{memory:?}"
        );
    }
    if let Ok(simulator) = runtime.simulator() {
        simulator.check_leaks().or_else(|error| {
            if error.kind() == ErrorKind::ShutDown { Ok(()) } else { Err(error) }
        })?;
    }
    Ok(logs)
}

fn play_threads(table: &Table<'_>) -> Result<Vec<Log>> {
    let Table { runtime, program, .. } = *table;
    let libraries = program.threads.iter().map(|steps| Library::for_steps(runtime, program, steps));
    let mut libraries = libraries.collect::<Result<Vec<_>>>()?;
    if let [steps] = &program.threads[..] {
        return Ok(vec![Player::new(table, &mut libraries[0]).play(steps)]);
    }
    Ok(thread::scope(|scope| {
        let mut threads = Vec::new();
        for (steps, libraries) in program.threads.iter().zip(&mut libraries) {
            threads.push(scope.spawn(|| Player::new(table, libraries).play(steps)));
        }
        threads.into_iter().map(|thread| thread.join().expect("a player panicked")).collect()
    }))
}

/// One buffer on each device, which every thread may read.
fn shared_buffers(runtime: &Runtime) -> Result<Vec<Arc<Buffer<u64>>>> {
    let mut shared = Vec::new();
    for device in runtime.devices() {
        let mut buffer = device.alloc(log::SHARED.len())?;
        device.write(&log::SHARED, &mut buffer)?.wait()?;
        shared.push(Arc::new(buffer));
    }
    Ok(shared)
}

/// Runs one thread's worth of a program that has no failures, on a runtime that others use too.
///
/// # Errors
/// Any difference from the interpreter.
pub fn run_beside_others(runtime: &Runtime, seed: u64) -> Result<()> {
    let program = Program::among_others(seed, runtime.devices().len());
    let shared = shared_buffers(runtime)?;
    let log = play_threads(&Table { runtime, shared: &shared, program: &program, lab: None })?;
    let log = &log[0];
    oracle::check(log, &program, Target::Host, runtime.topology())
        .with_context(|| format!("seed {seed}, in this log:\n{log}"))
}

/// The smallest program that can be found which still fails, with its error.
pub fn shrink(
    mut program: Program,
    engine: Engine,
    mut error: anyhow::Error,
) -> (Program, anyhow::Error) {
    // Only a simulation with one thread repeats exactly.
    let tries = if engine == Engine::Sim && program.threads.len() == 1 { 1 } else { 5 };
    let mut size = program.threads.iter().map(Vec::len).max().unwrap_or(0);
    while size > 0 {
        for thread in 0..program.threads.len() {
            let mut start = 0;
            while start < program.threads[thread].len() {
                let mut smaller = program.clone();
                smaller.threads[thread]
                    .drain(start..program.threads[thread].len().min(start + size));
                match (0..tries).find_map(|_| run(&smaller, engine).err()) {
                    Some(found) => (program, error) = (smaller, found),
                    None => start += size,
                }
            }
        }
        size /= 2;
    }
    (program, error)
}

/// Runs the program of `seed` and returns its logs, or on a failure shrinks it.
///
/// # Errors
/// The shrunk program's, with how to repeat it.
pub fn check(seed: u64, engine: Engine, has_fault: bool) -> Result<Vec<Log>> {
    let program = Program::new(seed, has_fault);
    let error = match run(&program, engine) {
        Ok(logs) => return Ok(logs),
        Err(error) => error,
    };
    // Shrinking may hang, and must not take this with it.
    eprintln!("seed {seed} fails, and is being shrunk: {}", error.root_cause());
    let (program, error) = shrink(program, engine, error);
    let steps: usize = program.threads.iter().map(Vec::len).sum();
    let engine = format!("{engine:?}").to_lowercase();
    let faults = if has_fault { " --faults" } else { "" };
    Err(error.context(format!("`soak --seed {seed} --programs 1 --on {engine}{faults}` fails; shrunk to {steps} steps on {program}")))
}
