//! A runtime keeps nothing of work that has ended.

use std::sync::mpsc::channel;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use fencework::{Fence, Runtime};
use fencework_integration::heap::Counting;
use fencework_integration::repeats::{self, REPEATS};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Tests that ran at once would count each other's bytes.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the live bytes fall below `limit`. An actor gives a lane's memory back when it next rests.
fn comes_below(limit: i64) -> bool {
    let pause = std::time::Duration::from_millis(1);
    (0..20_000).inspect(|_| std::thread::sleep(pause)).any(|_| Counting::live_bytes() < limit)
}

#[test]
fn repeating_anything_keeps_memory_level() -> Result<()> {
    const ROUNDS: u64 = 10_000;
    const BYTES_FOR_ROUND_MAX: i64 = 64;
    let _turn = take_turn();
    for (name, repeat) in REPEATS {
        let runtime = Runtime::builder().host(2).queue_depth(64).build()?;
        repeat(&runtime, ROUNDS / 4)?;
        let before = Counting::live_bytes();
        repeat(&runtime, ROUNDS)?;
        let is_level = comes_below(before + BYTES_FOR_ROUND_MAX * ROUNDS as i64);
        assert!(
            is_level,
            "{name}: the live bytes rose from {before} to {}",
            Counting::live_bytes()
        );
        repeats::shut_down(runtime)?;
    }
    Ok(())
}

#[test]
fn streams_that_outrun_their_device_share_lanes_and_leave_little() -> Result<()> {
    const STREAMS: i64 = 50_000;
    let _turn = take_turn();
    let runtime = Runtime::host(1)?;
    let device = runtime.device(0)?;
    let before = Counting::live_bytes();
    let (release, released) = channel::<()>();
    device.host((), move |()| _ = released.recv())?;
    let mut all = Fence::default();
    for _ in 0..STREAMS {
        all = Fence::all([all, device.stream()?.barrier()?]);
    }
    let held = Counting::live_bytes() - before;
    drop(release);
    all.wait()?;
    assert!(held < 400 * STREAMS, "the streams took {held} bytes");
    drop(all);
    assert!(comes_below(before + (1 << 20)));
    Ok(runtime.shutdown()?)
}
