//! Fills, uploads, copies and reads move exactly their bytes.

use fencework::{bf16, f16};

use crate::prelude::*;

on_every_backend!(
    fills_of_every_width_leave_their_neighbours,
    copies_of_odd_sizes_leave_their_neighbours,
    transfers_larger_than_the_staging_memory_arrive_whole,
    a_slice_is_copied_by_the_call,
    a_burst_of_copies_into_disjoint_parts_completes,
);

fn fills_of_every_width_leave_their_neighbours(lab: &Lab) -> Result<()> {
    fn check<T: Element + PartialEq + std::fmt::Debug>(queue: &Queue, value: T) -> Result<()> {
        for len in [1, 3, 40_001] {
            let mut x = queue.zeros::<T>(len + 2)?;
            queue.fill(value, &mut x.slice_mut(1..=len)?)?;
            assert_eq!(get(&x), [vec![T::zeroed()], vec![value; len], vec![T::zeroed()]].concat());
        }
        Ok(())
    }
    let (rt, [device]) = lab.start()?;
    check(&device, 0xabu8)?;
    check(&device, 0x1234u16)?;
    check(&device, f16::from_f32(1.5))?;
    check(&device, bf16::from_f32(-3.0))?;
    check(&device, 0.1f32)?;
    check(&device, 0x0102_0102_0102_0102u64)?;
    check(&device, 0.1f64)?;
    rt.shutdown()
}

fn copies_of_odd_sizes_leave_their_neighbours(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let pattern: Vec<u8> = (0..MIB + 16).map(|index| (index % 251) as u8).collect();
    let source = d0.upload(&pattern)?;
    for device in [&d0, &d1] {
        for (len, from, to) in [(4, 0, 0), (31, 1, 3), (33, 7, 2), (4096, 5, 5), (MIB + 1, 3, 1)] {
            let mut target = device.full(0xffu8, to + len + 2)?;
            device.copy(&source.slice(from..from + len)?, &mut target.slice_mut(to..to + len)?)?;
            assert!(
                get(&target) == [&vec![0xff; to], &pattern[from..from + len], &[0xff; 2]].concat(),
                "{len} bytes"
            );
        }
    }
    rt.shutdown()
}

fn transfers_larger_than_the_staging_memory_arrive_whole(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let data = |start: u32| Vec::from_iter(start..start + 5_000_003);
    // Two at once, so that they share the staging memory.
    let reads = [0, 77].map(|start| d1.fetch(&d0.upload(data(start))?)?.read());
    let [first, second] = reads;
    assert!(second?.wait()? == data(77) && first?.wait()? == data(0));
    rt.shutdown()
}

fn a_slice_is_copied_by_the_call(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (gate, mut batch, mut uploads) = (rt.semaphore(0), [0u32; 100], Vec::new());
    for round in 0..8 {
        batch.fill(round);
        uploads.push(device.after(gate.at(1)).upload(&batch[10..])?);
    }
    gate.signal(1)?;
    assert!((0..).zip(&uploads).all(|(round, upload)| get(upload) == [round; 90]));
    rt.shutdown()
}

fn a_burst_of_copies_into_disjoint_parts_completes(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (source, mut target) = (d0.upload(Vec::from_iter(0..1000u32))?, d1.alloc(1000)?);
    let streams = [d1.stream()?, d1.stream()?, d1.stream()?];
    for ((from, mut to), stream) in
        source.chunks(7)?.zip(target.chunks_mut(7)?).zip(streams.iter().cycle())
    {
        stream.copy(&from, &mut to)?;
    }
    assert!(get(&target).into_iter().eq(0..1000));
    rt.shutdown()
}
