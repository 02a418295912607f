//! A failure reaches what depends on it and nothing else, and never goes unreported.

use crate::prelude::*;

on_every_backend!(
    a_users_error_may_own_a_buffer,
    a_failure_is_kept_for_whatever_can_still_ask,
    forgotten_failures_are_counted_at_shutdown,
    poison_follows_reads_across_devices,
    poison_spares_the_stream_the_inputs_and_the_neighbours,
    only_an_overwrite_clears_poison,
    a_failed_operation_completes_only_after_its_waits,
    a_recycled_block_is_not_poisoned,
    a_panic_fails_its_operation_alone,
    shutdown_returns_only_a_failure_that_nobody_saw,
    shutdown_fails_held_work_but_awaits_a_streams_signal,
    a_destructors_panic_is_reported,
);

fn poison_follows_reads_across_devices(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (mut x, mut sum) = (d0.zeros(4)?, d1.zeros(4)?);
    let (_, line) = (fail(&d0, &mut x)?, line!());
    add(&d1, &d1.fetch(&x)?, &mut sum)?;
    let error = assert_fails!(sum.read()?.wait(), User, "planted", "on device 0");
    assert_eq!(error.site().map(|site| site.line()), Some(line));
    assert_eq!(error.user_error().map(ToString::to_string).as_deref(), Some("planted"));
    rt.shutdown()
}

fn poison_spares_the_stream_the_inputs_and_the_neighbours(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut x, mut input, mut output) = (device.zeros(4)?, device.full(1, 2)?, device.zeros(2)?);
    fail(&device, &mut x.slice_mut(..2)?)?;
    let skipped = add(&device, &input, &mut x.slice_mut(1..3)?)?;
    // It follows the skipped reader, and takes nothing from it.
    add(&device, &device.full(1, 2)?, &mut input)?;
    add(&device, &input, &mut output)?;
    assert_fails!(skipped.wait(), User);
    assert_fails!(x.slice(2..3)?.read()?.wait(), User);
    assert_eq!((get(&output), get(&x.slice(3..)?)), (vec![2, 2], vec![0]));
    device.barrier()?.wait()?;
    rt.shutdown()
}

fn only_an_overwrite_clears_poison(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut x = device.zeros(4)?;
    fail(&device, &mut x)?;
    // Enough separate ranges that their records are tidied.
    for round in 0..300 {
        drop(x.slice(round % 3..round % 3 + 2)?.read()?);
    }
    assert_fails!(step(&device, 0, &mut x)?.wait(), User);
    set(&device, 1, &mut x.slice_mut(..1)?)?;
    device.fill(2, &mut x.slice_mut(1..2)?)?;
    device.write(&[3], &mut x.slice_mut(2..3)?)?;
    assert_fails!(x.read()?.wait(), User);
    device.copy(&device.full(4, 1)?, &mut x.slice_mut(3..)?)?;
    assert_eq!(get(&x), [1, 2, 3, 4]);
    rt.shutdown()
}

fn a_failed_operation_completes_only_after_its_waits(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut x, slow, broken) = (device.full(1u64, 4)?, rt.semaphore(0), rt.semaphore(0));
    let read = device.after(slow.at(1)).read(&x)?;
    broken.fail("no data");
    let skipped = device.after(broken.at(1)).fill(2, &mut x)?;
    // It waits for the skipped fill alone, and so relies on that to have waited for the read.
    let overwritten = device.stream()?.fill(3, &mut x)?;
    assert_fails!(overwritten.wait_timeout(Duration::from_millis(5)), Timeout);
    slow.signal(1)?;
    assert_fails!(skipped.wait(), User, "no data");
    assert_eq!((read.wait()?, get(&x)), (vec![1; 4], vec![3; 4]));
    rt.shutdown()
}

fn a_recycled_block_is_not_poisoned(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start_with(|builder| builder.capacity(256))?;
    let hold = Hold::new(&rt, &device)?;
    let failed = fail(&device, &mut device.zeros(4)?)?;
    let fresh = device.upload(&[5u64; 4])?;
    hold.open()?;
    assert_eq!(get(&fresh), [5; 4]);
    assert_fails!(failed.wait(), User);
    rt.shutdown()
}

fn a_panic_fails_its_operation_alone(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let panicked = on_actor(&device, || panic!("index {} is wrong", 7))?;
    assert_fails!(panicked.wait(), Panic, "index 7 is wrong", file!());
    assert_eq!(get(&device.full(1u8, 1)?), [1]);
    rt.shutdown()
}

fn shutdown_returns_only_a_failure_that_nobody_saw(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    assert_fails!(fail(&device, &mut device.zeros(1)?)?.wait(), User);
    let (_, line) = (fail(&device, &mut device.zeros(1)?)?, line!());
    let error = assert_fails!(rt.shutdown(), User, "planted");
    assert_eq!(error.site().map(|site| site.line()), Some(line));
    Ok(())
}

fn shutdown_fails_held_work_but_awaits_a_streams_signal(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (never, soon) = (rt.semaphore(0), rt.semaphore(0));
    let held = d0.stream()?.after(never.at(1)).barrier()?;
    let released = d0.after(soon.at(1)).read(&d0.full(1u8, 1)?)?;
    let mut counter = d1.zeros(1)?;
    (0..2000).try_for_each(|round| step(&d1, round, &mut counter).map(drop))?;
    d1.signal(&soon, 1)?;
    assert_fails!(rt.shutdown(), ShutDown, "semaphore will never pass 0");
    assert_fails!(held.wait(), ShutDown);
    assert_eq!(released.wait()?, [1]);
    Ok(())
}

fn a_destructors_panic_is_reported(lab: &Lab) -> Result<()> {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("in a destructor");
        }
    }
    let (rt, [device]) = lab.start()?;
    let hold = Hold::new(&rt, &device)?;
    let done = device.keep(Bomb).barrier()?;
    hold.open()?;
    done.wait()?;
    assert_fails!(rt.shutdown(), Panic, "in a destructor", file!());
    Ok(())
}

/// Enough failures that the streams forget those which nothing can ask about.
fn fail_often(queue: &Queue) -> Result<()> {
    let mut fences = Vec::new();
    for _ in 0..1000 {
        fences.push(closure(queue, (), || Err("noise".into()))?);
        if fences.len() == 100 {
            for fence in fences.drain(..) {
                assert_fails!(fence.wait(), User, "noise");
            }
        }
    }
    Ok(())
}

fn a_failure_is_kept_for_whatever_can_still_ask(lab: &Lab) -> Result<()> {
    let (rt, [first, second]) = lab.start()?;
    // The barriers keep each failure apart from the fences of the others.
    let pad = || (0..100).try_for_each(|_| first.barrier().map(drop));
    let fail_with = |cause: &'static str, target: &mut View<u64>| {
        pad()?;
        let fence = closure(&first, target, move || Err(cause.into()))?;
        pad().map(|()| fence)
    };

    let fence = fail_with("fence", &mut first.zeros(1)?)?;
    let (_, invocation) = rt.invoke("long", || fail_with("invocation", &mut first.zeros(1)?))?;
    let mut poisoned = first.zeros(1)?;
    fail_with("range", &mut poisoned)?;
    let mut overwritten = first.zeros(1)?;
    fail_with("view", &mut overwritten)?;
    let of_view = overwritten.fence();
    set(&first, 1, &mut overwritten)?;
    let stream = second.stream()?;
    let hold = Hold::new(&rt, &stream)?;
    let waiting = stream.after(fail_with("wait", &mut first.zeros(1)?)?).barrier()?;

    fail_often(&first)?;
    hold.open()?;
    assert_fails!(fence.wait(), User, ": fence");
    assert_fails!(invocation.wait(), User, ": invocation");
    assert_fails!(poisoned.read()?.wait(), User, ": range");
    assert_fails!(of_view.wait(), User, ": view");
    assert_fails!(waiting.wait(), User, ": wait");
    assert_eq!(get(&overwritten), [1]);
    rt.shutdown()
}

fn forgotten_failures_are_counted_at_shutdown(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    for number in 0..700 {
        let mut cell = device.zeros::<u64>(1)?;
        closure(&device, &mut cell, move || Err(format!("unseen {number}.").into()))?;
        device.barrier()?;
        fail(&device, &mut cell)?;
    }
    fail_often(&device)?;
    assert_fails!(rt.shutdown(), User, "unseen 0.", "unseen 9.", "and 690 more");
    Ok(())
}

/// The stream's gates are the last to hold the error, and drop it during a later submission.
fn a_users_error_may_own_a_buffer(lab: &Lab) -> Result<()> {
    #[derive(Debug)]
    struct Owning(#[expect(dead_code, reason = "only its drop matters")] Buffer<u64>);

    impl std::fmt::Display for Owning {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("owning")
        }
    }

    impl std::error::Error for Owning {}

    let (rt, [device]) = lab.start()?;
    let stream = device.stream()?;
    let gate = rt.semaphore(0);
    let held = stream.after(gate.at(1)).barrier()?;
    gate.fail(Owning(device.zeros(1)?));
    assert_fails!(held.wait(), User, "owning");
    drop((gate, held));
    fail_often(&device)?;
    for _ in 0..4 {
        Hold::new(&rt, &stream)?.open()?;
    }
    rt.shutdown()
}
