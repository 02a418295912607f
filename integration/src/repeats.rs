//! Things that a runtime which lives for weeks does again and again, and must keep nothing of.
//!
//! `soak --repeat` does a million of each, and a quick test a few thousand.

use anyhow::{Result, ensure};
use fencework::{Error, ErrorKind, Fence, Reduction, Runtime};

use crate::kernels::{closure, offset, set};

/// Does one thing so many times, on a runtime of two devices, and checks each outcome.
pub type Repeat = fn(&Runtime, u64) -> Result<()>;

/// Each thing, with its name.
pub const REPEATS: [(&str, Repeat); 8] = [
    ("failures", failures),
    ("unseen failures", unseen_failures),
    ("cancellations", cancellations),
    ("streams", streams),
    ("fences", fences),
    ("groups", groups),
    ("graphs", graphs),
    ("jobs", jobs),
];

/// The runtime's shutdown reports the unseen failures with this, and nothing else may fail unseen.
pub const UNSEEN_MESSAGE: &str = "nobody looks at this";

/// Those that do not wait for each round wait after this many.
const ROUNDS_UNAWAITED: u64 = 1000;

fn ensure_fails<T>(outcome: fencework::Result<T>, kind: ErrorKind) -> Result<()> {
    let found = outcome.err();
    ensure!(found.as_ref().map(Error::kind) == Some(kind), "expected {kind:?}, found {found:?}");
    Ok(())
}

/// An old fence and an old poisoned buffer must keep their own failure, and no later one.
fn failures(runtime: &Runtime, rounds: u64) -> Result<()> {
    let (first, second) = (runtime.device(0)?, runtime.device(1)?);
    let mut old = first.zeros::<u64>(1)?;
    let old_fence = closure(&first, &mut old, || Err("old".into()))?;
    let mut cell = first.zeros::<u64>(1)?;
    for _ in 0..rounds {
        closure(&first, &mut cell, || Err("new".into()))?;
        let copy = second.fetch(&cell)?;
        set(&first, 1, &mut cell)?;
        ensure_fails(copy.fence().wait(), ErrorKind::User)?;
    }
    ensure_fails(old_fence.wait(), ErrorKind::User)?;
    ensure_fails(old.read()?.wait(), ErrorKind::User)
}

fn unseen_failures(runtime: &Runtime, rounds: u64) -> Result<()> {
    let device = runtime.device(0)?;
    for _ in 0..rounds {
        closure(&device, (), || Err(UNSEEN_MESSAGE.into()))?;
    }
    Ok(device.barrier()?.wait()?)
}

fn cancellations(runtime: &Runtime, rounds: u64) -> Result<()> {
    let device = runtime.device(0)?;
    let mut cell = device.zeros::<u64>(1)?;
    for _ in 0..rounds {
        let gate = runtime.semaphore(0);
        let held = set(&device.after(gate.at(1)), 1, &mut cell)?;
        held.cancel();
        gate.signal(1)?;
        ensure_fails(held.wait(), ErrorKind::Cancelled)?;
    }
    Ok(())
}

fn streams(runtime: &Runtime, rounds: u64) -> Result<()> {
    let device = runtime.device(0)?;
    let shared = device.zeros::<u64>(1)?;
    let mut pending = Vec::new();
    for round in 1..=rounds {
        pending.push(offset(&device.stream()?, round, &shared, &mut device.alloc(1)?)?);
        if round.is_multiple_of(ROUNDS_UNAWAITED) || round == rounds {
            Fence::all(pending.drain(..)).wait()?;
        }
    }
    Ok(())
}

/// Each fence is built on the one before, while that is still pending.
fn fences(runtime: &Runtime, rounds: u64) -> Result<()> {
    let (steps, never) = (runtime.semaphore(0), runtime.semaphore(0));
    let mut latest = Fence::default();
    for round in 1..=rounds {
        latest = Fence::any([Fence::all([latest, steps.at(round + 10)]), never.at(1)]);
        steps.signal(round)?;
    }
    ensure!(latest.poll().is_none(), "the last fence has resolved too soon");
    steps.signal(rounds + 10)?;
    Ok(latest.wait()?)
}

/// Every other group is aborted.
fn groups(runtime: &Runtime, rounds: u64) -> Result<()> {
    let world = runtime.world()?;
    let mut cells = [world[0].device().zeros::<u64>(1)?, world[1].device().zeros(1)?];
    for round in 0..rounds {
        let pair = [world[0].subgroup(&[0, 1])?, world[1].subgroup(&[0, 1])?];
        set(&pair[0].device(), 1, &mut cells[0])?;
        set(&pair[1].device(), 1, &mut cells[1])?;
        let first = pair[0].all_reduce(&mut cells[0], Reduction::Sum)?;
        if round.is_multiple_of(2) {
            let second = pair[1].all_reduce(&mut cells[1], Reduction::Sum)?;
            Fence::all([first, second]).wait()?;
        } else {
            pair[1].abort("given up");
            ensure_fails(first.wait(), ErrorKind::Aborted)?;
        }
    }
    Ok(())
}

fn graphs(runtime: &Runtime, rounds: u64) -> Result<()> {
    let (first, second) = (runtime.device(0)?, runtime.device(1)?);
    let mut cell = first.zeros::<u64>(1)?;
    for round in 1..=rounds {
        let mut graph = runtime.record("brief", &mut cell, |cell| {
            let moved = first.fetch(&second.fetch(cell)?)?;
            offset(&first, 1, &moved, cell).map(drop)
        })?;
        let ((), replayed) = graph.replay(&mut cell)?;
        if round.is_multiple_of(ROUNDS_UNAWAITED) {
            replayed.wait()?;
        }
    }
    ensure!(cell.read()?.wait()? == [rounds], "a replay is missing");
    Ok(())
}

/// Every other job fails in one rank, while the other waits for it.
fn jobs(runtime: &Runtime, rounds: u64) -> Result<()> {
    for round in 0..rounds {
        let fails = round.is_multiple_of(2);
        let outcome = runtime.ranks(|world| {
            if fails && world.rank() == 0 {
                return Err(Error::user("given up"));
            }
            let mut cell = world.device().full(1u64, 1)?;
            world.all_reduce(&mut cell, Reduction::Sum)?;
            cell.read()?.wait()
        });
        if fails {
            ensure_fails(outcome, ErrorKind::User)?;
        } else {
            ensure!(outcome? == [[2], [2]], "a sum is wrong");
        }
    }
    Ok(())
}

/// Shuts down a runtime on which one of [`REPEATS`] has run.
pub fn shut_down(runtime: Runtime) -> Result<()> {
    match runtime.shutdown() {
        Err(unseen) if !unseen.to_string().contains(UNSEEN_MESSAGE) => Err(unseen.into()),
        _ => Ok(()),
    }
}
