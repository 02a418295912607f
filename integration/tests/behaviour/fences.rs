//! Waiting, polling, awaiting and combining.

use futures::FutureExt;
use futures::executor::block_on;

use crate::prelude::*;

on_every_backend!(
    a_timeout_changes_nothing,
    polling_alone_sees_completion,
    all_needs_every_member_and_any_needs_one,
    one_failed_member_fails_a_combination,
    all_keeps_an_earlier_failure_of_the_same_stream,
    work_can_follow_any,
    futures_resolve_and_may_be_dropped,
    a_closure_cannot_await,
    work_follows_and_cancels_through_a_long_fold,
    a_new_stream_never_queues_behind_a_held_one,
);

fn a_timeout_changes_nothing(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let hold = Hold::new(&rt, &device)?;
    let done = device.barrier()?;
    for timeout in [Duration::ZERO, Duration::from_millis(2)] {
        assert_fails!(done.wait_timeout(timeout), Timeout, "value 1 of the semaphore");
    }
    assert_fails!(done.wait_until(std::time::Instant::now()), Timeout);
    hold.open()?;
    done.wait_timeout(Duration::MAX)?;
    done.wait_timeout(Duration::ZERO)?;
    rt.shutdown()
}

fn polling_alone_sees_completion(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let done = step(&device, 0, &mut device.zeros(1)?)?;
    let outcome = std::iter::repeat_with(|| done.poll())
        .inspect(|_| std::thread::yield_now())
        .flatten()
        .next();
    assert!(matches!(outcome, Some(Ok(()))));
    rt.shutdown()
}

fn all_needs_every_member_and_any_needs_one(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    Fence::all(Vec::<Fence>::new()).wait()?;
    Fence::any(Vec::<Fence>::new()).wait()?;
    for device_comes_first in [true, false] {
        let (host, hold) = (rt.semaphore(0), Hold::new(&rt, &device)?);
        let members = [host.at(1), device.barrier()?];
        let (all, any) = (Fence::all(&members), Fence::any(&members));
        assert!(any.poll().is_none());
        let mut signals: [Box<dyn FnOnce() -> Result<()>>; 2] =
            [Box::new(|| host.signal(1)), Box::new(|| hold.open())];
        signals.rotate_left(usize::from(device_comes_first));
        let [first, second] = signals;
        first()?;
        any.wait()?;
        Fence::any(&members).wait()?;
        assert!(all.poll().is_none());
        second()?;
        all.wait()?;
    }
    rt.shutdown()
}

fn one_failed_member_fails_a_combination(lab: &Lab) -> Result<()> {
    let rt = lab.builder(1).build()?;
    let (broken, other) = (rt.semaphore(0), rt.semaphore(0));
    let members = [other.at(1), broken.at(1)];
    std::thread::scope(|scope| {
        let waiters = [Fence::all(&members), Fence::any(&members)]
            .map(|fence| scope.spawn(move || fence.wait()));
        broken.fail("gone");
        waiters
            .into_iter()
            .for_each(|waiter| drop(assert_fails!(waiter.join().unwrap(), User, "gone")));
    });
    assert_eq!(other.value()?, 0);
    rt.shutdown()
}

fn all_keeps_an_earlier_failure_of_the_same_stream(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut x, hold) = (device.zeros(1)?, Hold::new(&rt, &device)?);
    let (before, failed, after) = (device.barrier()?, fail(&device, &mut x)?, device.barrier()?);
    let (with, without) = (Fence::all([&before, &failed, &after]), Fence::all([before, after]));
    let follower = device.stream()?.after(&with).barrier()?;
    hold.open()?;
    without.wait()?;
    assert_fails!(with.wait(), User);
    assert_fails!(follower.wait(), User);
    rt.shutdown()
}

fn work_can_follow_any(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (never, hold) = (rt.semaphore(0), Hold::new(&rt, &d1)?);
    let stuck = d0.after(never.at(1)).upload(&[1u8])?;
    let x = d0.after(Fence::any([never.at(1), d1.barrier()?])).upload(&[2u8])?;
    let read = x.read()?;
    assert!(read.fence().poll().is_none());
    hold.open()?;
    assert_eq!(read.wait()?, [2]);
    never.signal(1)?;
    assert_eq!(get(&stuck), [1]);
    rt.shutdown()
}

fn futures_resolve_and_may_be_dropped(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut x, hold) = (device.alloc(512)?, Hold::new(&rt, &device)?);
    assert!(set(&device, 1, &mut x)?.into_future().now_or_never().is_none());
    assert!(x.read()?.into_future().now_or_never().is_none());
    let reads: Vec<_> =
        (0..500).map(|index| x.slice(index..=index)?.read()).collect::<Result<_>>()?;
    drop(x);
    let canary = device.upload(&[9u64; 512])?;
    let all = futures::future::try_join_all(reads.into_iter().map(IntoFuture::into_future));
    let (values, opened) = block_on(async { futures::join!(all, async { hold.open() }) });
    opened?;
    assert_eq!((values?.concat(), get(&canary)), (vec![1; 500], vec![9; 512]));
    rt.shutdown()
}

#[test]
fn a_million_fences_fold_into_one_and_drop() -> Result<()> {
    let device = Runtime::host(1)?.device(0)?;
    let mut counter = device.zeros(1)?;
    let fences: Vec<_> =
        (0..1_000_000).map(|round| step(&device, round, &mut counter)).collect::<Result<_>>()?;
    fences.iter().fold(Fence::default(), |all, next| Fence::all([&all, next])).wait()?;
    assert_eq!(get(&counter), [1_000_000]);
    Ok(())
}

#[test]
fn failed_fences_fold_in_linear_time() -> Result<()> {
    let device = Runtime::host(1)?.device(0)?;
    let mut counter = device.zeros(1)?;
    let mut all = fail(&device, &mut counter)?;
    for round in 0..300_000 {
        all = Fence::all([all, step(&device, round, &mut counter)?]);
    }
    assert_fails!(all.wait(), User, "planted");
    Ok(())
}

fn a_closure_cannot_await(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (never, (report, reported)) = (rt.semaphore(0), std::sync::mpsc::channel());
    let fence = never.at(1);
    on_actor(&device, move || _ = report.send(fence.clone().into_future().now_or_never()))?
        .wait()?;
    assert_fails!(reported.recv().unwrap().unwrap(), InvalidUse);
    rt.shutdown()
}

fn work_follows_and_cancels_through_a_long_fold(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let gates = Vec::from_iter((0..100).map(|_| rt.semaphore(0)));
    let held = device.stream()?.after(gates[0].at(1)).barrier()?;
    let all = gates.iter().fold(held.clone(), |all, gate| Fence::all([all, gate.at(1)]));
    let follower = device.after(&all).barrier()?;
    all.cancel();
    for gate in &gates[..99] {
        gate.signal(1)?;
    }
    assert_fails!(held.wait(), Cancelled);
    assert_fails!(follower.wait_timeout(Duration::from_millis(2)), Timeout);
    gates[99].signal(1)?;
    assert_fails!(follower.wait(), Cancelled);
    rt.shutdown()
}

fn a_new_stream_never_queues_behind_a_held_one(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let gate = rt.semaphore(0);
    let mut held = Vec::new();
    for _ in 0..100 {
        held.push(device.stream()?.after(gate.at(1)).barrier()?);
    }
    for _ in 0..10 {
        device.stream()?.barrier()?.wait_timeout(Duration::from_secs(10))?;
    }
    gate.signal(1)?;
    Fence::all(held).wait()?;
    rt.shutdown()
}

/// A walk that visited a shared member once for each path would never end, and one that recursed
/// would overflow the stack.
#[test]
fn deeply_nested_fences_with_shared_members_resolve() -> Result<()> {
    type Combine = fn([Fence; 2]) -> Fence;
    let (all, any): (Combine, Combine) = (Fence::all, Fence::any);
    for inner in [all, any] {
        let rt = Runtime::host(1)?;
        let [start, left, right] = [0; 3].map(|value| rt.semaphore(value));
        let mut fence = start.at(1);
        for _ in 0..20_000 {
            fence = any([inner([fence.clone(), left.at(1)]), inner([fence, right.at(1)])]);
        }
        let follower = rt.device(0)?.after(&fence).barrier()?;
        assert_fails!(fence.wait_timeout(Duration::from_millis(10)), Timeout, "semaphore");
        start.signal(1)?;
        right.signal(1)?;
        follower.wait()?;
        rt.shutdown()?;
    }
    Ok(())
}

#[test]
fn a_choice_that_has_been_made_stands_within_other_fences() -> Result<()> {
    let rt = Runtime::host(1)?;
    let [first, second, other] = [0; 3].map(|value| rt.semaphore(value));
    let choice = Fence::any([first.at(1), second.at(1)]);
    let outer = Fence::all([choice.clone(), other.at(1)]);
    first.signal(1)?;
    choice.wait()?;
    second.fail("too late");
    other.signal(1)?;
    outer.wait()?;
    Fence::any([choice, rt.semaphore(0).at(0)]).wait()?;
    rt.shutdown()
}
