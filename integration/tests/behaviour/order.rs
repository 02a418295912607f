//! Results are those of running the operations one at a time, and what does not conflict overlaps.

use crate::prelude::*;

on_every_backend!(
    a_copy_follows_its_producer_and_precedes_its_consumer_and_the_overwrite,
    a_writer_waits_for_readers_on_every_stream,
    a_read_is_a_snapshot,
    disjoint_parts_overlap,
    a_prefetch_waits_for_no_compute,
    a_gated_transfer_holds_up_no_other,
    after_orders_unrelated_work,
    a_new_stream_is_not_the_dropped_one,
    a_counter_survives_a_thousand_hops,
    threads_submit_at_once,
    empty_operations_still_follow_their_waits,
    a_transfer_behind_many_semaphores_is_cheap,
    an_operation_may_wait_for_thousands,
);

// Simulated devices cannot be mixed with others.
fencework_integration::on_targets!([host Host, cuda Cuda, cuda_staged CudaStaged, cuda_shared CudaShared]: gpus_and_host_devices_mix);
on_cuda!(
    a_first_use_on_another_device_waits_for_its_placement,
    the_actor_touches_host_memory_only_after_its_waits
);

fn a_copy_follows_its_producer_and_precedes_its_consumer_and_the_overwrite(
    lab: &Lab,
) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (a, b, c) = (d0.stream()?, d1.stream()?, d0.stream()?);
    let (mut x, mut z) = (d0.alloc(100)?, d1.alloc(100)?);
    let hold = Hold::new(&rt, &a)?;
    set(&a, 5, &mut x)?;
    offset(&b, 1, &d1.fetch(&x)?, &mut z)?;
    let overwritten = set(&c, 9, &mut x)?;
    assert!(overwritten.poll().is_none());
    hold.open()?;
    assert_eq!((get(&z), get(&x)), (vec![6; 100], vec![9; 100]));
    rt.shutdown()
}

fn a_writer_waits_for_readers_on_every_stream(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut x = device.full(1u64, 64)?;
    let (mut holds, mut copies) = (Vec::new(), Vec::new());
    // More than there are real streams.
    for _ in 0..12 {
        let stream = device.stream()?;
        holds.push(Hold::new(&rt, &stream)?);
        copies.push(stream.fetch(&x)?);
    }
    let written = device.fill(2, &mut x)?;
    for hold in holds.into_iter().rev() {
        assert!(written.poll().is_none());
        hold.open()?;
    }
    assert!(copies.iter().all(|copy| get(copy) == [1; 64]));
    assert_eq!(get(&x), [2; 64]);
    rt.shutdown()
}

fn a_read_is_a_snapshot(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut counter = device.zeros(1)?;
    let reads: Vec<_> = (0..200)
        .map(|round| step(&device, round, &mut counter).and_then(|_| counter.read()))
        .collect();
    for (round, read) in (1..).zip(reads) {
        assert_eq!(read?.wait()?, [round]);
    }
    rt.shutdown()
}

fn disjoint_parts_overlap(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (held, mut x) = (device.stream()?, device.zeros::<u64>(8)?);
    let hold = Hold::new(&rt, &held)?;
    set(&held, 1, &mut x.slice_mut(..3)?)?;
    set(&device, 2, &mut x.slice_mut(3..)?)?;
    assert_eq!(get(&x.slice(3..)?), [2; 5]);
    let straddling = x.slice(2..4)?.read()?;
    assert!(straddling.fence().poll().is_none());
    hold.open()?;
    assert_eq!(straddling.wait()?, [1, 2]);
    rt.shutdown()
}

fn a_prefetch_waits_for_no_compute(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let hold = Hold::new(&rt, &device)?;
    drop(device.zeros::<u8>(16 * MIB)?);
    let prefetched = device.upload(vec![3u8; 16 * MIB])?;
    assert_eq!(get(&prefetched.slice(16 * MIB - 2..)?), [3, 3]);
    hold.open()?;
    rt.shutdown()
}

fn a_gated_transfer_holds_up_no_other(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1, d2]) = lab.start()?;
    let (first, second) = (Hold::new(&rt, &d0)?, Hold::new(&rt, &d1)?);
    // Each is gated only through the kernel that makes its source.
    let [a, b] = [(&d0, 1u64), (&d1, 2)]
        .map(|(device, value)| d2.fetch(&device.full(value, 4).unwrap()).unwrap());
    let (read_a, read_b) = (a.read()?, b.read()?);
    let gated_upload = d2.after(first.fence()).upload(&[4u64])?;
    assert_eq!(get(&d2.fetch(&d0.upload(&[3u64])?)?), [3]);
    assert_eq!(get(&d2.upload(&[5u64])?), [5]);
    second.open()?;
    assert_eq!(read_b.wait()?, [2; 4]);
    assert!(read_a.fence().poll().is_none());
    first.open()?;
    assert_eq!((read_a.wait()?, get(&gated_upload)), (vec![1; 4], vec![4]));
    rt.shutdown()
}

fn after_orders_unrelated_work(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (mut x, mut y) = (d0.alloc(1)?, d1.alloc(1)?);
    let hold = Hold::new(&rt, &d0)?;
    let first = set(&d0, 1, &mut x)?;
    let second = set(&d1.after(&first), 2, &mut y)?;
    assert_fails!(second.wait_timeout(Duration::from_millis(5)), Timeout, "semaphore");
    hold.open()?;
    second.wait()?;
    assert!(matches!(first.poll(), Some(Ok(()))));
    rt.shutdown()
}

fn a_new_stream_is_not_the_dropped_one(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (old, a) = (device.stream()?, device.full(1u64, 512)?);
    let hold = Hold::new(&rt, &old)?;
    let read = old.read(&a)?;
    drop((a, old));
    let new = device.stream()?;
    assert_eq!(get(&new.full(2u64, 512)?), [2; 512]);
    hold.open()?;
    assert_eq!(read.wait()?, [1; 512]);
    rt.shutdown()
}

fn a_counter_survives_a_thousand_hops(lab: &Lab) -> Result<()> {
    let (rt, devices) = lab.start::<3>()?;
    let mut counter = devices[0].zeros(1)?;
    for (hop, device) in (0..1000).zip(devices.iter().cycle()) {
        counter = device.fetch(&counter)?;
        step(device, hop, &mut counter)?;
    }
    assert_eq!(get(&counter), [1000]);
    rt.shutdown()
}

fn threads_submit_at_once(lab: &Lab) -> Result<()> {
    let (rt, devices) = lab.start::<2>()?;
    let shared = Arc::new(devices[0].full(1u64, 16)?);
    let work = |thread: usize| -> Result<Vec<u64>> {
        let mut sum = devices[thread % 2].zeros(16)?;
        for round in 0..300 {
            let device = &devices[(thread + round) % 2];
            sum = device.fetch(&sum)?;
            add(device, &device.fetch(&shared)?, &mut sum)?;
        }
        sum.read()?.wait()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..4).map(|thread| scope.spawn(move || work(thread))).collect();
        threads
            .into_iter()
            .for_each(|thread| assert_eq!(thread.join().unwrap().unwrap(), [300; 16]));
    });
    rt.shutdown()
}

fn empty_operations_still_follow_their_waits(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let gate = rt.semaphore(0);
    let (queue, mut x, other) = (d0.after(gate.at(1)), d0.alloc::<u64>(0)?, d1.alloc::<u64>(0)?);
    let read = queue.read(&x)?;
    let fences = [
        set(&queue, 1, &mut x)?,
        queue.fill(1, &mut x)?,
        queue.copy(&other, &mut x)?,
        queue.write(vec![], &mut x)?,
    ];
    assert!(fences.iter().chain([read.fence()]).all(|fence| fence.poll().is_none()));
    gate.signal(1)?;
    Fence::all(fences).wait()?;
    assert_eq!(read.wait()?, [0u64; 0]);
    rt.shutdown()
}

fn gpus_and_host_devices_mix(lab: &Lab) -> Result<()> {
    let (rt, [first, second]) = lab.start_with(|builder| builder.host(1))?;
    let (host, stream) = (rt.device(2)?, first.stream()?);
    // Long enough for several pieces of staging memory.
    let mut x = host.upload(Vec::from_iter(0..300_000u64))?;
    for device in [&first, &host, &second, &first, &host, &second, &host] {
        let moved = device.fetch(&x)?;
        x = device.alloc(moved.len())?;
        offset(device, 1, &moved, &mut x)?;
    }
    // Out to the host and straight back, on one stream.
    let mut y = first.fetch(&x)?;
    if lab.is_cuda() {
        add(&stream, &first.full(1, y.len())?, &mut y)?;
        stream.copy(&y, &mut x)?;
        stream.copy(&x, &mut y)?;
    }
    let start = 7 + u64::from(lab.is_cuda());
    assert!(get(&y).into_iter().eq(start..300_000 + start));
    rt.shutdown()
}

/// Time that grew with the cube of their number would not end within the deadline.
fn a_transfer_behind_many_semaphores_is_cheap(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut counter, gates) =
        (device.zeros(1)?, Vec::from_iter((0..4000).map(|_| rt.semaphore(0))));
    (0..).zip(&gates).try_for_each(|(round, gate)| {
        step(&device.after(gate.at(1)), round, &mut counter).map(drop)
    })?;
    let read = counter.read()?;
    gates.iter().rev().try_for_each(|gate| gate.signal(1))?;
    assert_eq!(read.wait()?, [4000]);
    rt.shutdown()
}

fn an_operation_may_wait_for_thousands(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut x, hold) = (device.alloc::<u64>(2000)?, Hold::new(&rt, &device)?);
    x.chunks_mut(1)?.try_for_each(|mut chunk| device.fill(1, &mut chunk).map(drop))?;
    // Its message is larger than a piece of a lane, and is the first in a new lane.
    stir(&device.stream()?, 2, &device.upload(&[3])?, &mut x)?;
    hold.open()?;
    assert_eq!(get(&x), [mix(3, 2, 1); 2000]);
    rt.shutdown()
}

fn a_first_use_on_another_device_waits_for_its_placement(lab: &Lab) -> Result<()> {
    let (rt, [gpu]) = lab.start_with(|builder| builder.host(1))?;
    let (host, x) = (rt.device(1)?, gpu.full(5u8, 8)?);
    let ((enter, entered), (release, released)) =
        (std::sync::mpsc::channel(), std::sync::mpsc::channel::<()>());
    on_actor(&host, move || _ = enter.send(()).map(|()| released.recv()))?;
    entered.recv().unwrap();
    // The GPU runs this copy, into a buffer that the stuck actor has yet to place.
    let mut y = host.alloc(8)?;
    assert_fails!(host.copy(&x, &mut y)?.wait_timeout(Duration::from_millis(20)), Timeout);
    drop(release);
    assert_eq!(get(&y), [5; 8]);
    rt.shutdown()
}

fn the_actor_touches_host_memory_only_after_its_waits(lab: &Lab) -> Result<()> {
    let (rt, [first, second]) = lab.start_with(|builder| builder.host(1))?;
    let (mut between, stream) = (rt.device(2)?.alloc(8)?, first.stream()?);
    for round in 0..50u64 {
        // Held, so that both copies are there when the actors look.
        let hold = Hold::new(&rt, &stream)?;
        stream.copy(&first.full(round, 8)?, &mut between)?;
        let back = [stream.fetch(&between)?, second.fetch(&between)?];
        hold.open()?;
        assert!(back.iter().all(|back| get(back) == [round; 8]));
    }
    rt.shutdown()
}
