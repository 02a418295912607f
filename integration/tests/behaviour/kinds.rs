//! Pinned and registered memory, and the host's way to it.

use std::sync::mpsc::{Sender, channel};

use MemoryKind::{Device, Pinned, Registered};

use crate::prelude::*;

on_every_backend!(
    every_kind_copies_to_every_other_and_serves_kernels,
    large_transfers_cross_pages_and_pieces,
    a_mapping_follows_the_buffers_work,
    mapped_parts_keep_their_offsets,
    a_mapping_shows_and_clears_poison,
    one_mapping_holds_up_no_other,
    a_mapping_outlives_the_runtime,
    device_memory_is_not_mapped,
    the_pinned_pool_keeps_its_budget_and_does_not_round,
    registered_memory_is_released_once_after_its_last_use,
    registered_memory_is_released_at_shutdown,
    registered_memory_keeps_its_own_alignment,
    a_read_lands_in_the_callers_memory,
    offloaded_memory_is_reused_after_the_copy,
    a_failed_upload_leaves_no_bytes_for_the_next,
);

fn make(queue: &Queue, kind: MemoryKind, len: usize) -> Result<Buffer<u64>> {
    if kind == Registered { Ok(queue.register(vec![0; len])?) } else { queue.alloc_in(kind, len) }
}

fn every_kind_copies_to_every_other_and_serves_kernels(lab: &Lab) -> Result<()> {
    check_copies_and_kernels(lab, &[Device, Pinned, Registered])
}

pub fn check_copies_and_kernels(lab: &Lab, kinds: &[MemoryKind]) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    for (from, to) in kinds.iter().flat_map(|&from| kinds.iter().map(move |&to| (from, to))) {
        for device in [&d0, &d1] {
            let (mut source, mut target) = (make(&d0, from, 3)?, make(device, to, 3)?);
            d0.fill(1, &mut source)?;
            d0.write(&[2], &mut source.slice_mut(1..2)?)?;
            device.copy(&source, &mut target)?;
            d0.fill(9, &mut source)?;
            add(device, &device.full(10, 3)?, &mut target)?;
            assert_eq!((target.kind(), get(&target)), (to, vec![11, 12, 11]), "from {from}");
            assert!(device.supports(to));
        }
    }
    rt.shutdown()
}

fn large_transfers_cross_pages_and_pieces(lab: &Lab) -> Result<()> {
    const LEN: usize = (19 * MIB + 24) / 8;
    let (rt, [device]) = lab.start()?;
    let (data, mut pinned) = (Vec::from_iter(0..LEN as u64), device.alloc_in(Pinned, LEN + 1)?);
    device.fill(u64::MAX - 1, &mut pinned)?;
    let filled = pinned.read()?;
    device.write(data.clone(), &mut pinned.slice_mut(1..)?)?;
    let moved = device.fetch_in(Pinned, &device.fetch(&pinned.slice(1..)?)?.offload()?)?;
    assert!(filled.wait()?.iter().all(|&value| value == u64::MAX - 1));
    assert!(*moved.map()?.wait()? == data && get(&device.upload(&data)?) == data);
    rt.shutdown()
}

fn a_mapping_follows_the_buffers_work(lab: &Lab) -> Result<()> {
    check_mappings_follow_work(lab, &[Pinned, Registered])
}

pub fn check_mappings_follow_work(lab: &Lab, kinds: &[MemoryKind]) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    for kind in kinds {
        let (mut x, gate) = (make(&d0, *kind, 2)?, rt.semaphore(0));
        set(&d0.after(gate.at(1)), 5, &mut x)?;
        let mapping = x.map()?;
        assert!(mapping.fence().poll().is_none());
        gate.signal(1)?;
        assert_eq!(*mapping.wait()?, [5, 5]);

        let copy = d1.after(gate.at(2)).fetch(&x)?;
        assert_eq!(*x.map()?.wait()?, [5, 5], "reading waits for no reader");
        let mapping = x.map_mut()?;
        assert_fails!(mapping.fence().wait_timeout(Duration::from_millis(2)), Timeout);
        gate.signal(2)?;
        futures::executor::block_on(mapping.into_future())?[1] += 1;
        assert_eq!((get(&copy), get(&d0.fetch(&x)?)), (vec![5, 5], vec![5, 6]));
    }
    rt.shutdown()
}

fn mapped_parts_keep_their_offsets(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut x = device.alloc_in::<u8>(Pinned, 6)?;
    x.slice_mut(2..)?.map_write_only()?.wait()?.fill(0);
    assert_fails!(x.map(), Unwritten);
    x.slice_mut(..3)?.map_write_only()?.wait()?.copy_from_slice(&[1, 2, 3]);
    x.slice_mut(4..4)?.map_mut()?.wait()?.fill(9);
    assert_eq!(
        (&*x.slice(1..5)?.map()?.wait()?, get(&x)),
        (&[2, 3, 0, 0][..], vec![1, 2, 3, 0, 0, 0])
    );
    assert!(device.alloc_in::<u64>(Pinned, 0)?.map()?.wait()?.is_empty());
    rt.shutdown()
}

fn a_mapping_shows_and_clears_poison(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut x = device.zeros(1)?;
    fail(&device, &mut x)?;
    let mut pinned = x.offload()?;
    assert_fails!(pinned.map()?.wait(), User, "planted");
    assert_fails!(pinned.map_mut()?.wait(), User, "planted");
    pinned.map_write_only()?.wait()?[0] = 3;
    assert_eq!(get(&pinned.prefetch()?), [3]);
    rt.shutdown()
}

fn one_mapping_holds_up_no_other(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let hold = Hold::new(&rt, &device)?;
    let results =
        (0..20u8).map(|value| Ok(device.full(value, 1)?.offload()?)).collect::<Result<Vec<_>>>()?;
    let held = results.iter().map(|result| result.map()).collect::<Result<Vec<_>>>()?;
    device.alloc_in::<u8>(Pinned, 1)?.map_write_only()?.wait()?[0] = 1;
    hold.open()?;
    assert!((0..).zip(held).all(|(value, mapping)| *mapping.wait().unwrap() == [value]));
    rt.shutdown()
}

fn a_mapping_outlives_the_runtime(lab: &Lab) -> Result<()> {
    check_mappings_outlive_the_runtime(lab, &[Pinned, Registered])
}

pub fn check_mappings_outlive_the_runtime(lab: &Lab, kinds: &[MemoryKind]) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut buffers =
        kinds.iter().map(|&kind| make(&device, kind, 2)).collect::<Result<Vec<_>>>()?;
    buffers.iter_mut().try_for_each(|buffer| device.fill(4, buffer).map(drop))?;
    let mappings = buffers.iter_mut().map(|buffer| buffer.map_mut()).collect::<Result<Vec<_>>>()?;
    rt.shutdown()?;
    for mapping in mappings {
        let mut mapped = mapping.wait()?;
        mapped[0] += 1;
        assert_eq!(*mapped, [5, 4]);
    }
    assert_fails!(buffers[0].map(), ShutDown);
    Ok(())
}

fn device_memory_is_not_mapped(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    assert_fails!(device.zeros::<u8>(1)?.map(), InvalidUse, "`alloc_in`");
    assert_fails!(device.alloc_in::<u8>(Registered, 1), InvalidUse, "`register`");
    rt.shutdown()
}

fn the_pinned_pool_keeps_its_budget_and_does_not_round(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start_with(|builder| builder.capacity_in(Pinned, 300 * MIB as u64))?;
    let take = |mebibytes: usize| -> Result<Buffer<u8>> {
        let mut buffer = device.alloc_in(Pinned, mebibytes * MIB)?;
        assert_eq!(buffer.map_write_only()?.wait()?.len(), mebibytes * MIB);
        Ok(buffer)
    };
    let both = (take(130)?, take(130)?);
    assert_fails!(take(41), OutOfMemory, "pinned memory", "2 x 136314880 bytes");
    drop(both);
    drop(take(150)?);
    let mut last = take(200)?;
    last.map_mut()?.wait()?.fill(7);
    assert_eq!(get(&device.fetch(&last.slice(200 * MIB - 2..)?)?), [7, 7]);
    assert_eq!(device.memory_in(Pinned).peak_reserved, 264 * MIB as u64);
    rt.shutdown()
}

/// Sends its elements home when it is dropped.
struct Lent(Vec<u64>, Sender<Vec<u64>>);

impl AsMut<[u64]> for Lent {
    fn as_mut(&mut self) -> &mut [u64] {
        &mut self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.1.send(std::mem::take(&mut self.0)).unwrap();
    }
}

fn registered_memory_is_released_once_after_its_last_use(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let ((home, returns), mut memory) = (channel(), vec![0; 100]);
    for round in 1..=3 {
        let (mut x, gate) = (d0.register(Lent(memory, home.clone()))?, rt.semaphore(0));
        add(&d0, &d0.full(1, 100)?, &mut x)?;
        let copy = d1.after(gate.at(1)).fetch(&x)?;
        drop(x.split([40, 60])?);
        d0.trim()?.wait()?;
        assert!(returns.try_recv().is_err() && d0.memory_in(Registered).pending == 800);
        gate.signal(1)?;
        assert_eq!(get(&copy), [round; 100]);
        d0.trim()?.wait()?;
        memory = returns.recv().unwrap();
        assert_eq!(memory, [round; 100]);
    }
    drop(d0.register(Lent(Vec::new(), home))?);
    rt.shutdown()?;
    assert_eq!(Vec::from_iter(returns), [[0u64; 0]]);
    Ok(())
}

fn registered_memory_is_released_at_shutdown(lab: &Lab) -> Result<()> {
    let ((rt, [device]), (home, returns)) = (lab.start()?, channel());
    let mut x = device.register(Lent(vec![0], home.clone()))?;
    set(&device, 6, &mut x)?;
    rt.shutdown()?;
    assert_eq!(returns.try_recv(), Ok(vec![6]));
    let refused = device.register(Lent(vec![7], home)).unwrap_err();
    assert_eq!(
        (refused.error.kind(), &refused.value.0[..]),
        (fencework::ErrorKind::ShutDown, &[7][..])
    );
    drop((x, refused));
    assert_eq!(Vec::from_iter(returns), [[7]]);
    Ok(())
}

fn registered_memory_keeps_its_own_alignment(lab: &Lab) -> Result<()> {
    struct Odd(Vec<u64>);
    impl AsMut<[u8]> for Odd {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut fencework::bytemuck::cast_slice_mut(&mut self.0)[1..17]
        }
    }
    let (rt, [device]) = lab.start()?;
    let x = device.register(Odd(vec![1, 2, 3]))?;
    assert_fails!(x.cast::<u64>(), InvalidUse, "not aligned");
    assert_eq!(get(x.slice(7..15)?.cast::<u64>()?), [2]);
    rt.shutdown()
}

fn a_read_lands_in_the_callers_memory(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut x, memory) = (device.full(3u64, 4)?, vec![0; 4]);
    let address = memory.as_ptr();
    let (read, inline) = (device.read_into(&x, memory)?, device.read_into(&x, [0; 4])?);
    device.fill(8, &mut x)?;
    let memory = read.wait()?;
    assert_eq!((memory.as_ptr(), &memory[..], inline.wait()?), (address, &[3; 4][..], [3; 4]));
    let refused = device.read_into(&x.slice(1..)?, memory).unwrap_err();
    assert_eq!(
        (refused.error.kind(), refused.value),
        (fencework::ErrorKind::LengthMismatch, vec![3; 4])
    );
    rt.shutdown()
}

fn offloaded_memory_is_reused_after_the_copy(lab: &Lab) -> Result<()> {
    const LEN: usize = 4 * KIB;
    let (rt, [device]) = lab.start_with(|builder| {
        builder.capacity(8 * LEN as u64).capacity_in(Pinned, 80 * LEN as u64)
    })?;
    let hold = Hold::new(&rt, &device)?;
    let parked = (0..10u64)
        .map(|value| Ok(device.full(value, LEN)?.labelled("layer").offload()?))
        .collect::<Result<Vec<_>>>()?;
    let refused = device.full(10u64, LEN)?.offload().unwrap_err();
    assert!(refused.error.to_string().contains("10 x 32768 bytes: \"layer\""), "{refused}");
    hold.open()?;
    assert_eq!(get(&{ refused }.value), [10; LEN]);
    assert!(
        (0..).zip(parked).all(|(value, parked)| get(&parked.prefetch().unwrap()) == [value; LEN])
    );
    rt.shutdown()
}

fn a_failed_upload_leaves_no_bytes_for_the_next(lab: &Lab) -> Result<()> {
    const LEN: usize = 6 * MIB;
    let (rt, [d0, d1]) = lab.start()?;
    let (mut x, mut doomed) = (d0.alloc::<u8>(LEN)?, d1.zeros(1)?);
    for round in 0..4 {
        let failed = d0.after(fail(&d1, &mut doomed)?).write(vec![99; LEN], &mut x)?;
        d0.write(vec![round; LEN], &mut x)?;
        assert!(get(&x) == vec![round; LEN]);
        assert_fails!(failed.wait(), User);
    }
    rt.shutdown()
}
