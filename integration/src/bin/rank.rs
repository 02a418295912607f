//! One process of a test's job. It runs a script, and prints `rank N passed`.

use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use fencework::topology::Space;
use fencework::{Error, ErrorKind, Group, Job, Reduction, Result, Runtime};
use fencework_devices::collective::Communicator;
use fencework_devices::cuda::nccl::{Id, Nccl};
use fencework_integration::{assert_fails, ranks, standin};

#[derive(Clone, Copy, ValueEnum)]
enum Script {
    /// Every collective and reduction
    Collectives,
    /// Ranks that differ, or fail
    Disagreements,
    /// On four ranks, two kinds of pipeline
    Pipelines,
    /// The last rank is killed, and the others go on without it where they can
    Killed,
    /// Rank 1 connects, and then is late for one collective, and stays away from the next
    Late,
    /// The last rank never connects
    Absent,
    /// Rank 0 sends `--bytes`, and rank 1 receives 16
    WrongMessage,
    /// Each rank sends itself messages that do not fit
    OwnMessages,
    /// On two ranks, calls of `ranks` follow one that has left something behind, and one that has failed
    Again,
    /// On two ranks, a collective needs the memory of a send that is received only after it
    FullDevice,
    /// Rank 0 panics with a collective pending, while rank 1 waits for a message
    Panics,
    /// Collectives, on a communicator of NCCL's that the program has made
    Wrapped,
    /// Prints the time of an all-reduce of `--bytes`, as `workload allreduce` does
    Time,
}

/// Start it with a launcher.
#[derive(Parser)]
struct Options {
    script: Script,
    /// Seconds that a rank waits for the others
    #[arg(long, default_value_t = 60.0)]
    timeout: f64,
    #[arg(long, default_value_t = 64 << 20)]
    bytes: usize,
}

fn killed(world: &Group) -> Result<()> {
    ranks::every_collective(world, 5)?;
    world.barrier()?.wait()?;
    if world.rank() + 1 == world.size() {
        // SAFETY: it has no precondition.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    let mut data = world.device().full(1u64, 1)?;
    world.all_reduce(&mut data, Reduction::Sum)?;
    assert_fails!(data.read()?.wait(), Aborted, "collective", "`all_reduce`");
    let survivors = world.subgroup(&Vec::from_iter(0..world.size() - 1))?;
    ranks::every_collective(&survivors, 5)
}

/// Stall reports and then the timeout name the rank that is missing.
fn late(rt: &Runtime, world: &Group, timeout: Duration) -> Result<()> {
    world.barrier()?.wait()?;
    if world.rank() == 1 {
        std::thread::sleep(timeout / 3);
        world.barrier()?.wait()?;
        std::thread::sleep(timeout * 3 / 2);
        return Ok(());
    }
    world.barrier()?.wait()?;
    let (barrier, line) = (world.barrier()?, line!());
    let cause = "rank 1 to reach collective 3 of the world, `barrier`";
    let report = std::iter::repeat_with(|| rt.stall_report())
        .inspect(|_| std::thread::sleep(timeout / 100))
        .find(|report| report.contains(cause) || report.is_empty());
    assert!(report.is_some_and(|report| report.contains(&format!("rank.rs:{line}:"))));
    assert_fails!(barrier.wait(), Aborted, cause);
    Ok(())
}

fn wrong_message(world: &Group, bytes: usize) -> Result<()> {
    let device = world.device();
    if world.rank() == 0 {
        // MPI may take a short message without waiting for its receive.
        let sent = world.send(&device.full(1u8, bytes)?, 1)?.wait();
        assert!(sent.err().is_none_or(|error| error.kind() == ErrorKind::Aborted));
        return Ok(());
    }
    let mut data = device.full(7u8, 16 + bytes)?;
    let received = world.receive(&mut data.slice_mut(..16)?, 0)?;
    assert_fails!(received.wait(), RankMismatch, "count", "from rank 0");
    assert!(data.slice(16..)?.read()?.wait()?.iter().all(|&byte| byte == 7));
    Ok(())
}

fn again(rt: &Runtime) -> Result<()> {
    let works = || rt.ranks(|world| ranks::sum_of(&world, 1)).map(|sums| assert_eq!(sums, [2]));
    let fails =
        |world: &Group| (world.rank() == 0).then(|| Error::user("planted")).map_or(Ok(()), Err);
    // Rank 1 hears nothing of this failure.
    _ = rt.ranks(|world| fails(&world));
    works()?;
    ranks::leftovers(rt, true)?;
    // Rank 1 hears of this one at its timeout.
    let outcome = rt.ranks(|world| {
        world.barrier()?.wait()?;
        fails(&world)?;
        ranks::sum_of(&world, 100)
    });
    assert!(outcome.is_err());
    works()?;
    rt.ranks(|_| {
        let beside = std::thread::scope(|scope| scope.spawn(|| rt.ranks(|_| Ok(()))).join());
        assert_fails!(beside.unwrap(), InvalidUse, "only one call of `ranks`");
        Ok(())
    })?;
    works()
}

fn panics(rt: &Runtime) -> Result<()> {
    let world = rt.world()?.remove(0);
    world.barrier()?.wait()?;
    let mut data = world.device().full(1u64, 1)?;
    if world.rank() == 0 {
        world.all_reduce(&mut data, Reduction::Sum)?;
        panic!("planted");
    }
    world.receive(&mut data, 0)?.wait()
}

fn full_device(world: &Group) -> Result<()> {
    if world.rank() == 0 {
        let reduced = ranks::send_and_reduce_in_its_memory(world)?;
        // This rank's own wait would stall as well, so it only polls.
        while reduced.poll().is_none() {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_fails!(reduced.wait(), Stalled, "found room only in memory");
    } else {
        let reduced = ranks::reduce_large(world)?;
        assert_fails!(reduced.wait(), RankFailed, "rank 0", "found room only in memory");
        ranks::receive_large(world)?.wait()?;
    }
    world.barrier()?.wait()
}

/// `outer` only passes the id round.
fn wrapped(outer: &Group) -> Result<()> {
    let (device, rank, size) = (outer.device(), outer.rank(), outer.size());
    let Space::Gpu(gpu) = device.info().space else { panic!("it needs a GPU") };
    let mut id = device.upload(&Id::new().unwrap().0)?;
    outer.broadcast(&mut id, 0)?;
    let mut own =
        Nccl::connect(Id(id.read()?.wait()?.try_into().unwrap()), size, &[(gpu, rank)]).unwrap();
    while !own.is_started().unwrap() {}
    // The second runtime finds it as the first has left it.
    for _ in 0..2 {
        // SAFETY: it is connected, and outlasts the runtime.
        let job = unsafe { Job::with_nccl(rank, size, own.handle() as _) };
        let rt = Runtime::builder().gpus([gpu]).capacity(64 << 20).join(job).build()?;
        let world = rt.world()?.remove(0);
        ranks::every_reduction(&world)?;
        assert_fails!(world.subgroup(&[rank]), Unsupported, "further communicator");
        assert_fails!(world.exchange([]), Unsupported, "further communicator");
        ranks::leftovers(&rt, false)?;
        rt.shutdown()?;
    }
    Box::new(own).close();
    Ok(())
}

fn time(world: &Group, bytes: usize) -> Result<()> {
    let (mut data, calls) = (world.device().zeros::<f32>(bytes / 4)?, ranks::timed_calls(bytes));
    for run in 0..4 {
        world.barrier()?.wait()?;
        let start = Instant::now();
        (1..calls).try_for_each(|_| world.all_reduce(&mut data, Reduction::Sum).map(drop))?;
        world.all_reduce(&mut data, Reduction::Sum)?.wait()?;
        if run > 0 && world.rank() == 0 {
            println!("S {:.2}", start.elapsed().as_nanos() as f64 / calls as f64);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    let timeout = Duration::from_secs_f64(options.timeout);
    let mut builder = Runtime::builder().detect(None).group_timeout(timeout);
    if matches!(options.script, Script::FullDevice) {
        builder = builder.capacity(ranks::FULL_CAPACITY).stall_timeout(Duration::from_millis(200));
    }
    let rt = builder.build()?;
    match options.script {
        Script::Again => again(&rt)?,
        Script::Panics => panics(&rt)?,
        _ => {}
    }
    let passed = rt.ranks(|world| {
        match options.script {
            Script::Collectives => [0, 1, 12, 13, 5003]
                .into_iter()
                .try_for_each(|len| ranks::every_collective(&world, len))
                .and_then(|()| ranks::every_reduction(&world))?,
            Script::Disagreements => ranks::disagreements(&world)?,
            Script::Pipelines => ranks::pipelines(&world)?,
            Script::Killed => killed(&world)?,
            Script::Late => late(&rt, &world, timeout)?,
            Script::Absent => {
                let last = format!("rank {} to connect", world.size() - 1);
                let cause = if world.rank() == 0 { &last } else { "to connect" };
                _ = assert_fails!(world.barrier()?.wait(), Aborted, cause);
            }
            Script::WrongMessage => wrong_message(&world, options.bytes)?,
            Script::OwnMessages => ranks::messages_to_oneself(&world)?,
            Script::Again | Script::Panics => world.barrier()?.wait()?,
            Script::FullDevice => full_device(&world)?,
            Script::Wrapped => wrapped(&world)?,
            Script::Time => time(&world, options.bytes)?,
        }
        Ok(world.rank())
    })?;
    rt.shutdown()?;
    standin::injected_report()
        .inspect(|report| assert!(report.live.is_empty(), "{:?}", report.live));
    passed.iter().for_each(|rank| println!("rank {rank} passed"));
    Ok(())
}
