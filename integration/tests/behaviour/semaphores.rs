//! Timelines that the host and streams signal.

use crate::prelude::*;

on_every_backend!(
    values_only_rise_and_may_skip,
    the_first_failure_stands,
    two_threads_take_turns,
    a_consumer_may_come_before_its_producer,
    one_signal_releases_device_work_and_the_host,
    a_failed_wait_fails_the_signal,
    a_dropped_semaphore_fails_its_waiters,
);

fn values_only_rise_and_may_skip(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    drop(rt.semaphore(9));
    let semaphore = rt.semaphore(3);
    assert_eq!(semaphore.value()?, 3);
    [0, 2, 3, 3]
        .into_iter()
        .try_for_each(|value| semaphore.at(value).wait_timeout(Duration::ZERO))?;
    let waiter = semaphore.at(5);
    let waiter = std::thread::spawn(move || waiter.wait());
    semaphore.signal(10)?;
    waiter.join().unwrap()?;
    assert_fails!(semaphore.signal(10), InvalidUse, "10 is not above 10");
    assert_fails!(device.signal(&semaphore, 4)?.wait(), InvalidUse, "4 is not above 10");
    assert_eq!(semaphore.value()?, 10);
    semaphore.signal(u64::MAX)?;
    semaphore.at(u64::MAX).wait()?;
    rt.shutdown()
}

fn the_first_failure_stands(lab: &Lab) -> Result<()> {
    let rt = lab.builder(1).build()?;
    let semaphore = rt.semaphore(1);
    semaphore.fail("first");
    semaphore.fail("second");
    assert_fails!(semaphore.value(), User, "first");
    assert_fails!(semaphore.signal(2), User, "first");
    assert_fails!(semaphore.at(2).wait(), User, "first", file!());
    // A fence never changes its outcome, so a value that had been reached stays reached.
    semaphore.at(1).wait()?;
    rt.shutdown()
}

fn two_threads_take_turns(lab: &Lab) -> Result<()> {
    let rt = lab.builder(1).build()?;
    let turn = rt.semaphore(0);
    let play = |first: u64| {
        (first..400)
            .step_by(2)
            .try_for_each(|value| turn.at(value).wait().and_then(|()| turn.signal(value + 1)))
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| play(1));
        play(0).and(other.join().unwrap())
    })?;
    assert_eq!(turn.value()?, 400);
    rt.shutdown()
}

fn a_consumer_may_come_before_its_producer(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (there, back) = (rt.semaphore(0), rt.semaphore(0));
    let mut counters = [d0.zeros(1)?, d1.zeros(1)?];
    // All of one side is submitted before any of the other.
    for round in 0..100 {
        step(&d1.after(there.at(round + 1)), round, &mut counters[1])?;
        d1.signal(&back, round + 1)?;
    }
    for round in 0..100 {
        step(&d0.after(back.at(round)), round, &mut counters[0])?;
        d0.signal(&there, round + 1)?;
    }
    back.at(100).wait()?;
    assert_eq!(counters.each_ref().map(|counter| get(counter)), [[100], [100]]);
    rt.shutdown()
}

fn one_signal_releases_device_work_and_the_host(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (start, other, done) = (rt.semaphore(0), rt.semaphore(0), rt.semaphore(0));
    let waiters: Vec<_> = [1, 5, 3]
        .into_iter()
        .map(|value| d1.stream()?.after(done.at(value)).barrier())
        .collect::<Result<_>>()?;
    d0.after(start.at(1)).after(other.at(1)).signal(&done, 5)?;
    start.signal(1)?;
    assert_fails!(Fence::any(&waiters).wait_timeout(Duration::from_millis(2)), Timeout);
    other.signal(1)?;
    done.at(5).wait()?;
    Fence::all(waiters).wait()?;
    d1.after(done.at(2)).barrier()?.wait()?;
    rt.shutdown()
}

fn a_failed_wait_fails_the_signal(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (follows, only_ordered) = (rt.semaphore(0), rt.semaphore(0));
    let failed = fail(&device, &mut device.zeros(1)?)?;
    device.after(failed).signal(&follows, 1)?;
    device.signal(&only_ordered, 1)?;
    assert_fails!(follows.at(1).wait(), User, "planted");
    only_ordered.at(1).wait()?;
    rt.shutdown()
}

fn a_dropped_semaphore_fails_its_waiters(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (semaphore, line) = (rt.semaphore(0), line!());
    let (reached, beyond) = (semaphore.at(1), device.stream()?.after(semaphore.at(2)).barrier()?);
    // A pending signal counts as a handle.
    device.signal(&semaphore, 1)?;
    drop(semaphore);
    reached.wait()?;
    assert_fails!(beyond.wait(), Abandoned, "never pass 1", format!("{}:{line}", file!()));
    rt.shutdown()
}
