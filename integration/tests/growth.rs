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

#[test]
fn repeating_anything_keeps_memory_level() -> Result<()> {
    const ROUNDS: u64 = 2000;
    // What waits to be forgotten or reused comes and goes, so the least of several looks counts.
    const LOOKS: usize = 3;
    let _turn = take_turn();
    for (name, repeat) in REPEATS {
        let runtime = Runtime::builder().host(2).queue_depth(64).build()?;
        let mut live = Vec::new();
        for _ in 0..2 * LOOKS {
            repeat(&runtime, ROUNDS)?;
            live.push(Counting::live_bytes());
        }
        let least = |looks: &[i64]| looks.iter().copied().min().unwrap();
        let growth = least(&live[LOOKS..]) - least(&live[..LOOKS]);
        assert!(growth < 500_000, "{name}: the live bytes were {live:?}");
        repeats::shut_down(runtime)?;
    }
    Ok(())
}

#[test]
fn ever_new_subgroups_and_failed_collectives_leave_nothing() -> Result<()> {
    const ROUNDS: usize = 1000;
    let _turn = take_turn();
    let runtime = Runtime::host(8)?;
    let world = runtime.world()?;
    let pair = [world[0].subgroup(&[0, 1])?, world[1].subgroup(&[0, 1])?];
    let mut ranks = Vec::from_iter(0..8);
    let mut random = fastrand::Rng::with_seed(1);
    let mut live = Vec::new();
    for _ in 0..6 {
        for _ in 0..ROUNDS {
            random.shuffle(&mut ranks);
            for rank in &world {
                rank.subgroup(&ranks)?;
            }
            let mut data = pair[1].device().zeros::<u8>(1)?;
            let mismatched = [pair[0].barrier()?, pair[1].broadcast(&mut data, 1)?];
            assert!(mismatched.iter().all(|fence| fence.wait().is_err()));
        }
        live.push(Counting::live_bytes());
    }
    let least = |looks: &[i64]| looks.iter().copied().min().unwrap();
    assert!(least(&live[3..]) - least(&live[..3]) < 500_000, "the live bytes were {live:?}");
    Ok(runtime.shutdown()?)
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
    // The actor gives a lane's memory back when it next rests.
    let is_small = || Counting::live_bytes() - before < 1 << 20;
    let pause = std::time::Duration::from_millis(1);
    assert!((0..20_000).inspect(|_| std::thread::sleep(pause)).any(|_| is_small()));
    Ok(runtime.shutdown()?)
}
