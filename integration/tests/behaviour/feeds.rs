//! A loader fills pinned memory, a bounded number of batches ahead.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use fencework::sim::Simulation;
use fencework::topology::Topology;
use fencework_integration::lab::Watchdog;
use fencework_integration::on_targets;

use crate::prelude::*;

on_every_backend!(
    occupied_slots_hold_the_loader_back,
    a_loaders_failure_is_not_the_end_of_the_data,
    a_batch_that_finds_no_room_is_kept,
    a_shutdown_releases_the_loader,
    a_shutdown_is_not_the_end_of_the_data,
    a_caught_panic_of_the_loader_loses_no_buffer,
    a_batch_that_finds_its_stream_full_is_kept,
);
on_targets!([host Host]: a_loader_that_keeps_failing_is_held_back);

fn occupied_slots_hold_the_loader_back(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (stream, filled) = (device.stream()?, AtomicUsize::new(0));
    let (hold, (mut feeder, mut batches)) =
        (Hold::new(&rt, &stream)?, stream.feed::<usize>(100, 2)?);
    let received = thread::scope(|scope| {
        let filled = &filled;
        scope.spawn(move || {
            while feeder.send(|batch| Ok((batch.fill(filled.fetch_add(1, SeqCst)), 90).1)).unwrap()
            {
            }
        });
        let mut received = Vec::from_iter(batches.by_ref().take(2));
        assert_fails!(hold.fence().wait_timeout(Duration::from_millis(10)), Timeout);
        assert_eq!(filled.load(SeqCst), 2);
        hold.open()?;
        received.extend(batches.take(6));
        received.into_iter().collect::<Result<Vec<_>>>()
    })?;
    assert!((0..8).all(|number| get(&received[number]) == [number; 90]));
    assert!(filled.into_inner() <= 10 && device.memory_in(MemoryKind::Pinned).peak_live == 2048);
    rt.shutdown()
}

fn a_loaders_failure_is_not_the_end_of_the_data(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    assert_fails!(device.feed::<u8>(4, 0), InvalidUse);
    let (mut feeder, mut batches) = device.feed::<u8>(4, 1)?;
    assert_fails!(feeder.send(|_| Err(fencework::Error::user("bad record"))), User);
    assert_fails!(feeder.send(|_| Ok(5)), OutOfBounds);
    assert!(thread::spawn(move || feeder.send(|_| resume_unwind(Box::new(())))).join().is_err());
    assert_fails!(batches.next().unwrap(), User, "bad record");
    assert_fails!(batches.next().unwrap(), OutOfBounds);
    assert_fails!(batches.next().unwrap(), Panic, "loader");
    assert!(batches.next().is_none());
    rt.shutdown()
}

fn a_batch_that_finds_no_room_is_kept(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start_with(|builder| builder.capacity(256))?;
    let ((mut feeder, mut batches), obstacle) = (device.feed::<u8>(2, 1)?, device.zeros::<u8>(1)?);
    feeder.send(|batch| Ok((batch.fill(7), 2).1))?;
    assert_fails!(batches.next().unwrap(), OutOfMemory);
    drop(obstacle);
    assert_eq!(get(&batches.next().unwrap()?), [7, 7]);
    rt.shutdown()
}

fn a_shutdown_releases_the_loader(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start_with(|builder| builder.capacity(256))?;
    assert_fails!(device.feed::<u8>(257, 1), OutOfMemory);
    let (mut feeder, _batches) = device.feed::<u8>(1, 1)?;
    assert!(feeder.send(|_| Ok(1))?);
    let loader = thread::spawn(move || feeder.send(|_| Ok(1)));
    rt.shutdown()?;
    assert!(!loader.join().unwrap()?);
    Ok(())
}

fn a_shutdown_is_not_the_end_of_the_data(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut stopped, after_a_stopped_loader) = device.feed::<u8>(1, 1)?;
    let (_idle, after_an_idle_loader) = device.feed::<u8>(1, 1)?;
    let (ended, mut after_an_ended_loader) = device.feed::<u8>(1, 1)?;
    drop(ended);
    rt.shutdown()?;
    assert!(!stopped.send(|_| Ok(1))?);
    drop(stopped);
    for mut batches in [after_a_stopped_loader, after_an_idle_loader] {
        assert_fails!(batches.next().unwrap(), ShutDown);
        assert!(batches.next().is_none());
    }
    assert!(after_an_ended_loader.next().is_none());
    Ok(())
}

fn a_caught_panic_of_the_loader_loses_no_buffer(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut feeder, mut batches) = device.feed::<u8>(2, 1)?;
    let panicking = || feeder.send(|_| resume_unwind(Box::new(())));
    assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
    assert!(feeder.send(|batch| Ok((batch.fill(7), 2).1))?);
    assert_eq!(get(&batches.next().unwrap()?), [7, 7]);
    rt.shutdown()
}

fn a_batch_that_finds_its_stream_full_is_kept(lab: &Lab) -> Result<()> {
    let patience = Duration::from_millis(20);
    let (rt, [device]) =
        lab.start_with(|builder| builder.queue_depth(1).stall_timeout(patience))?;
    let stream = device.stream()?;
    let (mut feeder, mut batches) = stream.feed::<u8>(2, 1)?;
    feeder.send(|batch| Ok((batch.fill(7), 2).1))?;
    drop(feeder);
    let hold = Hold::new(&rt, &stream)?;
    assert_fails!(batches.next().unwrap(), Stalled);
    hold.open()?;
    assert_eq!(get(&batches.next().expect("the batch has been kept")?), [7, 7]);
    rt.shutdown()
}

fn a_loader_that_keeps_failing_is_held_back(lab: &Lab) -> Result<()> {
    const LIMIT: usize = 1024;
    let (rt, [device]) = lab.start()?;
    let (mut feeder, batches) = device.feed::<u8>(1, 1)?;
    let made = AtomicUsize::new(0);
    let mut fail = || {
        feeder.send(|_| {
            made.fetch_add(1, SeqCst);
            Err(fencework::Error::user("bad record"))
        })
    };
    for _ in 0..LIMIT {
        assert_fails!(fail(), User);
    }
    thread::scope(|scope| {
        scope.spawn(move || while fail().is_err() {});
        for (taken, failure) in (1..=100).zip(batches) {
            assert_fails!(failure, User, "bad record");
            // Each of these gives the loader time to run ahead, if it can.
            device.barrier()?.wait()?;
            assert!(made.load(SeqCst) <= LIMIT + taken);
        }
        rt.shutdown()
    })
}

#[test]
fn a_rank_that_waits_for_its_loader_lets_a_true_clock_run() -> Result<()> {
    let _watchdog = Watchdog::new(Duration::from_secs(60), || "a rank's feed".into());
    let simulation = Simulation::new(&Topology::ring(2, 1 << 30), 1).timed(|_| Duration::ZERO);
    let rt = Runtime::builder().simulated(simulation).build()?;
    let received = rt.ranks(|world| {
        let (mut feeder, batches) = world.device().feed::<u8>(1, 2)?;
        let loader = thread::spawn(move || {
            (0..6)
                .try_for_each(|number| feeder.send(|batch| Ok((batch.fill(number), 1).1)).map(drop))
        });
        let batches = batches.collect::<Result<Vec<_>>>()?;
        loader.join().unwrap()?;
        Ok(Vec::from_iter(batches.iter().flat_map(|batch| get(batch))))
    })?;
    assert_eq!(received, [[0, 1, 2, 3, 4, 5]; 2]);
    rt.shutdown()
}
