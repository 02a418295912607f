//! One process of a test's job. It runs a script, and prints `rank N passed`.

use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use fencework::topology::Space;
use fencework::{ErrorKind, Group, Job, Reduction, Result, Runtime};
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
    /// A message has another length than its receive
    WrongMessage,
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

fn wrong_message(world: &Group) -> Result<()> {
    let mut data = world.device().zeros::<u64>(3 + world.rank())?;
    if world.rank() == 0 {
        assert!(
            world.send(&data, 1)?.wait().is_err_and(|error| error.kind() == ErrorKind::Aborted)
        );
    } else {
        assert_fails!(world.receive(&mut data, 0)?.wait(), RankMismatch, "count", "from rank 0");
    }
    Ok(())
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
    let rt = Runtime::builder().detect(None).group_timeout(timeout).build()?;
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
            Script::WrongMessage => wrong_message(&world)?,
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
