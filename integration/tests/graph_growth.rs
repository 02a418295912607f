//! What graphs take of the heap: in proportion to their size, and nothing once they are gone.

use std::sync::{Mutex, MutexGuard, PoisonError};

use fencework::Reduction::Sum;
use fencework::{Buffer, Device, Error, Fence, Graph, Result, Runtime};
use fencework_integration::heap::Counting;
use fencework_integration::kernels::{add, offset, set};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Tests that ran at once would count each other's bytes.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Records an all-reduce and then `function`, at two sizes. Four times the size must take about four
/// times the bytes.
#[track_caller]
fn assert_linear(
    function: impl Fn(&Runtime, &mut [Buffer<u64>; 2], usize) -> Result<()>,
) -> Result<()> {
    let _turn = take_turn();
    let rt = Runtime::host(2)?;
    let world = rt.world()?;
    let mut cells = [rt.device(0)?.zeros(1)?, rt.device(1)?.zeros(1)?];
    let mut record = |size| {
        let before = Counting::taken_bytes();
        let graph = rt.record("large", &mut cells, |cells| {
            for (rank, cell) in world.iter().zip(&mut *cells) {
                rank.all_reduce(cell, Sum)?;
            }
            function(&rt, cells, size)
        });
        graph.map(|graph| (graph, Counting::taken_bytes() - before))
    };
    let (_, small) = record(250)?;
    let (mut graph, large) = record(1000)?;
    assert!(large < 6 * small, "{small} bytes, and then {large}");
    graph.replay(&mut cells)?.1.wait()?;
    rt.shutdown()
}

fn copy_to_and_fro([near, far]: &mut [Buffer<u64>; 2], rounds: usize) -> Result<()> {
    for _ in 0..rounds {
        far.device().copy(near, far)?;
        near.device().copy(far, near)?;
    }
    Ok(())
}

#[test]
fn copies_that_may_be_gated_are_planned_in_linear_memory() -> Result<()> {
    assert_linear(|_, cells, size| copy_to_and_fro(cells, size))
}

#[test]
fn independent_gated_copies_are_planned_in_linear_memory() -> Result<()> {
    assert_linear(|_, [near, far], size| {
        let device = near.device();
        (0..size).try_for_each(|_| add(&device, &device.fetch(far)?, near).map(drop))
    })
}

#[test]
fn many_streams_are_planned_in_linear_memory() -> Result<()> {
    assert_linear(|_, [near, _], size| {
        let device = near.device();
        (0..size).try_for_each(|_| add(&device, &device.stream()?.zeros(1)?, near).map(drop))
    })
}

#[test]
fn a_long_invocation_after_another_is_planned_in_linear_memory() -> Result<()> {
    assert_linear(|rt, cells, size| {
        let (_, first) = rt.invoke("first", || copy_to_and_fro(cells, size / 2))?;
        rt.invoke_after("second", first, || copy_to_and_fro(cells, size / 2)).map(drop)
    })
}

#[test]
fn a_growing_fence_is_planned_in_linear_memory() -> Result<()> {
    assert_linear(|_, [near, _], size| {
        let mut all = Fence::default();
        for _ in 0..size {
            let next = set(&near.device().after(&all), 1, near)?;
            all = Fence::all([all, next]);
        }
        Ok(())
    })
}

/// Records, replays and drops graphs in each way that might leave something behind.
fn cycle(rt: &Runtime, device: &Device, lasting: &mut Graph, cell: &mut Buffer<u64>) -> Result<()> {
    let record = |cell: &mut Buffer<u64>, fails: bool| {
        rt.record("brief", (cell, 0u64), |(cell, amount)| {
            let constant = device.constant(&[1])?;
            let mut term = device.alloc(1)?;
            rt.invoke("inner", || offset(device, amount.map(|x| x + 1), &constant, &mut term))?;
            add(device, &term, cell)?;
            if fails { Err(Error::user("planted")) } else { Ok(()) }
        })
    };
    assert!(record(cell, true).is_err());
    let mut graph = record(cell, false)?;
    lasting.share_memory(&graph)?;
    assert!(graph.replay(&mut *cell).is_err());
    graph.replay((&mut *cell, 1u64))?;
    graph.instance()?.replay((&mut *cell, 1u64))?;

    let mut failing =
        rt.record("failing", (), |()| device.try_host((), |()| Err("planted".into())))?;
    assert!(failing.replay(())?.1.wait().is_err());
    Ok(())
}

/// The bytes that `rounds` calls of `repeat` keep, after a quarter as many have warmed things up.
fn kept_bytes(rounds: usize, mut repeat: impl FnMut() -> Result<()>) -> Result<i64> {
    let mut live_after = |rounds: usize| -> Result<i64> {
        let mut least = i64::MAX;
        for round in 0..rounds {
            repeat()?;
            // Other threads free some things a little later.
            if round >= rounds - 100 {
                least = least.min(Counting::live_bytes());
            }
        }
        Ok(least)
    };
    let warm = live_after(rounds / 4)?;
    Ok(live_after(rounds)? - warm)
}

#[test]
fn dropped_graphs_keep_nothing() -> Result<()> {
    let _turn = take_turn();
    let rt = Runtime::host(1)?;
    let device = rt.device(0)?;
    let mut cell = device.zeros(1)?;
    let mut lasting = rt.record("lasting", (), |()| Ok(()))?;
    let kept = kept_bytes(1600, || cycle(&rt, &device, &mut lasting, &mut cell))?;
    assert!(kept < 60_000, "they have kept {kept} bytes");
    rt.shutdown()
}

/// The trace's queues grow to a few megabytes, so it takes many graphs to tell a leak from them.
#[test]
#[ignore = "it records 125,000 graphs"]
fn a_trace_keeps_nothing_of_dropped_graphs() -> Result<()> {
    let _turn = take_turn();
    let folder = tempfile::tempdir()?;
    let rt = Runtime::builder().host(1).trace(folder.path().join("trace.json")).build()?;
    let device = rt.device(0)?;
    let record = || rt.record("brief", (), |()| rt.invoke("inner", || device.barrier()));
    let kept = kept_bytes(100_000, || record().map(drop))?;
    assert!(kept < 10_000_000, "it has kept {kept} bytes");
    rt.shutdown()
}
