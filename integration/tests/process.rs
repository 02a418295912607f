//! Properties of the whole process: its allocations, its CPU time and its threads. They are one
//! test, since tests that ran at once would count each other's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fencework::{Result, Runtime};
use fencework_integration::kernels::{set, step_from};
use fencework_integration::lab::{Hold, Lab, Target};

struct Counting;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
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

#[test]
fn the_process_pays_for_nothing_unused() -> Result<()> {
    the_usual_operation_allocates_nothing()?;
    [Target::Host, Target::Cuda]
        .into_iter()
        .try_for_each(|target| an_idle_or_held_runtime_uses_no_cpu(&Lab::new(target)))
}
