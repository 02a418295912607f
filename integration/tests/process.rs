//! Properties of the whole process: its allocations, its CPU time and its threads. They are one
//! test, since tests that ran at once would count each other's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fencework::{ErrorKind, Result, Runtime};
use fencework_integration::kernels::{set, step, step_from};
use fencework_integration::lab::{Hold, Lab, Shape, Target};

struct Counting;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static LIVE_BYTES: AtomicU64 = AtomicU64::new(0);

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(layout.size() as u64, Relaxed);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as u64, Relaxed);
        // SAFETY: the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn the_usual_operation_allocates_nothing() -> Result<()> {
    let rt = Runtime::host(1)?;
    let (device, mut counter) = (rt.device(0)?, rt.device(0)?.zeros(1)?);
    // The stream is held, so that no thread's waking is counted.
    let mut burst = |first: u64| -> Result<u64> {
        let hold = Hold::new(&rt, &device)?;
        let mut operand = device.zeros(1)?;
        let before = ALLOCATIONS.load(Relaxed);
        for round in first..first + 1000 {
            set(&device, round, &mut operand)?;
            step_from(&device, &operand, &mut counter)?;
        }
        let allocations = ALLOCATIONS.load(Relaxed) - before;
        hold.open()?;
        device.barrier()?.wait().map(|()| allocations)
    };
    burst(0)?;
    let allocations = burst(1000)?;
    assert!(allocations < 20, "{allocations} allocations for 2,000 operations");

    // Each of these takes long enough that its waiter goes to sleep.
    let naps: Vec<_> = (0..100)
        .map(|_| device.host((), |()| std::thread::sleep(Duration::from_micros(300))))
        .collect::<Result<_>>()?;
    let before = ALLOCATIONS.load(Relaxed);
    naps.iter().try_for_each(|nap| nap.wait())?;
    let allocations = ALLOCATIONS.load(Relaxed) - before;
    assert!(allocations < 20, "{allocations} allocations for 100 waits");
    assert_eq!(counter.read()?.wait()?, [2000]);
    rt.shutdown()
}

/// The times that the process's threads have been switched out, and the CPU time that they took.
fn activity() -> (i64, i64) {
    // SAFETY: the struct is plain numbers, which the call fills.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let micros = |time: libc::timeval| time.tv_sec * 1_000_000 + time.tv_usec;
    (usage.ru_nvcsw, micros(usage.ru_utime) + micros(usage.ru_stime))
}

fn an_idle_or_held_runtime_uses_no_cpu(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    d1.fetch(&d0.zeros::<u8>(1)?)?.read()?.wait()?;
    let hold = Hold::new(&rt, &d0)?;
    let read = d1.fetch(&d0.zeros::<u8>(1)?)?.read()?;
    // However slowly the actors settle, a quiet spell must come.
    let is_quiet = |_| {
        let before = activity();
        std::thread::sleep(Duration::from_millis(100));
        activity().0 - before.0 <= 2 && activity().1 - before.1 < 1000
    };
    assert!((0..100).any(is_quiet));
    hold.open()?;
    read.wait()?;
    rt.shutdown()
}

/// Threads, memory mappings and file descriptors.
fn resources() -> [usize; 3] {
    let entries = |folder| std::fs::read_dir(folder).unwrap().count();
    [
        entries("/proc/self/task"),
        std::fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
        entries("/proc/self/fd"),
    ]
}

fn a_thousand_runtimes_leave_nothing_behind(lab: &Lab) -> Result<()> {
    let cycle = |round: usize| -> Result<()> {
        let (rt, [d0, d1]) = lab.start()?;
        assert_eq!(d1.fetch(&d0.upload(&[round])?)?.read()?.wait()?, [round]);
        if round.is_multiple_of(2) { rt.shutdown() } else { Ok(()) }
    };
    (0..50).try_for_each(cycle)?;
    let (before, bytes) = (resources(), LIVE_BYTES.load(Relaxed));
    (0..1000).try_for_each(cycle)?;
    // A joined thread may be listed a moment longer, and the C library keeps a few stacks and arenas.
    let is_level = |[threads, mappings, files]: [usize; 3]| {
        threads <= before[0] && mappings <= before[1] + 8 && files <= before[2]
    };
    assert!(
        (0..100).any(|_| is_level(resources()) || {
            std::thread::sleep(Duration::from_millis(10));
            false
        }),
        "{before:?} became {:?}",
        resources()
    );
    assert!(
        LIVE_BYTES.load(Relaxed) < bytes + 16_000,
        "{bytes} bytes became {}",
        LIVE_BYTES.load(Relaxed)
    );
    Ok(())
}

fn a_million_operations_behind_a_gate_take_no_more_memory(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut counter, hold, submitted) =
        (device.zeros(1)?, Hold::new(&rt, &device)?, AtomicU64::new(0));
    let level = LIVE_BYTES.load(Relaxed);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // The hold and the fill count too.
            while submitted.load(Relaxed) < 4094 {
                std::thread::yield_now();
            }
            std::thread::sleep(Duration::from_millis(20));
            assert!(submitted.load(Relaxed) <= 4095);
            hold.open().unwrap();
        });
        for round in 0..1_000_000 {
            step(&device, round, &mut counter).unwrap();
            submitted.fetch_add(1, Relaxed);
            assert!(LIVE_BYTES.load(Relaxed) < level + (2 << 20));
        }
    });
    assert_eq!(counter.read()?.wait()?, [1_000_000]);
    rt.shutdown()
}

fn a_forked_child_gets_errors_and_harms_nothing(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut x, hold) = (device.zeros(1)?, Hold::new(&rt, &device)?);
    let pending = step(&device, 0, &mut x)?;
    // SAFETY: the child calls only fencework, which is what is being tested, and then `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcomes = [
            step(&device, 1, &mut x).map(drop),
            device.alloc::<u8>(1).map(drop),
            pending.wait(),
            hold.open(),
            rt.clone().shutdown(),
        ];
        drop((x, pending, device, rt));
        let are_refused = outcomes
            .iter()
            .all(|outcome| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Forked));
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(i32::from(!are_refused)) };
    }
    let mut status = -1;
    // SAFETY: the child is ours.
    unsafe { libc::waitpid(child, &mut status, 0) };
    hold.open()?;
    assert_eq!((status, x.read()?.wait()?), (0, vec![1]));
    rt.shutdown()
}

#[test]
fn the_process_pays_for_nothing_unused() -> Result<()> {
    the_usual_operation_allocates_nothing()?;
    a_million_operations_behind_a_gate_take_no_more_memory(&Lab::new(Target::Host))?;
    for target in [Target::Host, Target::Cuda, Target::Sim(Shape::Ring)] {
        let lab = Lab::new(target);
        an_idle_or_held_runtime_uses_no_cpu(&lab)?;
        a_forked_child_gets_errors_and_harms_nothing(&lab)?;
        a_thousand_runtimes_leave_nothing_behind(&lab)?;
    }
    Ok(())
}
