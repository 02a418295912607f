//! The two managed kinds grow in chunks.

use fencework::MemoryKind::{self, HostVisible, Managed};
use fencework::{Buffer, Queue, Result, Runtime};
use fencework_integration::lab::{GPU_BYTES, Hold, Lab};
use fencework_integration::standin::{self, Config, StandIn};
use fencework_integration::{assert_fails, on_every_backend};

use crate::MIB;

on_every_backend!(
    a_small_buffer_takes_one_small_chunk,
    buffers_of_one_size_fill_the_capacity,
    idle_chunks_make_way_after_their_last_use,
    a_gated_chunk_stays_until_its_gate_opens,
);

/// Only the last byte is written, so that the test takes little real memory.
fn marked(queue: &Queue, kind: MemoryKind, marker: u8, bytes: usize) -> Result<Buffer<u8>> {
    let mut buffer = queue.alloc_in(kind, bytes)?;
    queue.fill(marker, &mut buffer.slice_mut(bytes - 1..)?)?;
    Ok(buffer)
}

fn marker(buffer: &Buffer<u8>) -> Result<u8> {
    Ok(buffer.slice(buffer.len() - 1..)?.read()?.wait()?[0])
}

fn a_small_buffer_takes_one_small_chunk(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    for kind in [HostVisible, Managed] {
        assert_eq!(marker(&marked(&device, kind, 7, 24)?)?, 7);
        assert_eq!(device.memory_in(kind).peak_reserved, 2 * MIB as u64);
    }
    rt.shutdown()
}

fn buffers_of_one_size_fill_the_capacity(lab: &Lab) -> Result<()> {
    const BYTES: usize = 3 * MIB + 256;
    let (rt, [device]) =
        lab.start_with(|builder| builder.capacity_in(Managed, 40 * BYTES as u64))?;
    let buffers = (0..40).map(|index| marked(&device, Managed, index, BYTES));
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    assert_fails!(device.alloc_in::<u8>(Managed, 1), OutOfMemory, "managed memory");
    assert_eq!(buffers.iter().map(marker).collect::<Result<Vec<_>>>()?, Vec::from_iter(0..40));
    assert_eq!(device.memory_in(Managed).peak_reserved, 40 * BYTES as u64);
    rt.shutdown()
}

fn idle_chunks_make_way_after_their_last_use(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start_with(|builder| builder.capacity_in(Managed, 32 * MIB as u64))?;
    let mut copies = Vec::new();
    for mebibytes in 1..=32 {
        let bytes = usize::from(mebibytes) * MIB;
        let buffer = marked(&d0, Managed, mebibytes, bytes)?;
        copies.push(d1.fetch(&buffer.slice(bytes - 1..)?)?);
    }
    assert_eq!(copies.iter().map(marker).collect::<Result<Vec<_>>>()?, Vec::from_iter(1..=32));
    assert_eq!(d0.memory_in(Managed).peak_reserved, 32 * MIB as u64);
    rt.shutdown()
}

fn a_gated_chunk_stays_until_its_gate_opens(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start_with(|builder| builder.capacity_in(Managed, 8 * MIB as u64))?;
    let hold = Hold::new(&rt, &device)?;
    drop(marked(&device, Managed, 1, 6 * MIB)?);
    assert_fails!(device.alloc_in::<u8>(Managed, 8 * MIB), OutOfMemory, "no room for another");
    drop(marked(&device, Managed, 2, 5 * MIB)?);
    hold.open()?;
    assert_eq!(marker(&marked(&device, Managed, 3, 8 * MIB)?)?, 3);
    rt.shutdown()
}

#[test]
fn managed_memory_stays_within_what_the_gpu_has_free() -> Result<()> {
    let standin = StandIn::start(Config { memory_bytes: GPU_BYTES, ..standin::config() });
    standin.occupy(GPU_BYTES - 256 * MIB as u64);
    let rt = Runtime::builder().gpus([0, 0]).build()?;
    let capacities = rt
        .devices()
        .iter()
        .flat_map(|device| [HostVisible, Managed].map(|kind| device.memory_in(kind).capacity));
    assert!((128 * MIB as u64..=256 * MIB as u64).contains(&capacities.sum()));

    // What is free when a chunk is taken counts, and so do the chunks of the GPU's other pools.
    standin.occupy(GPU_BYTES - 24 * MIB as u64);
    let first = marked(&rt.devices()[0], HostVisible, 1, 16 * MIB)?;
    assert_eq!(marker(&first)?, 1);
    let second = marked(&rt.devices()[1], Managed, 2, 16 * MIB);
    assert_fails!(second.and_then(|second| marker(&second)), OutOfMemory, "the GPU has free");
    assert_eq!(standin.report().calls["cuMemAllocManaged"], 1);
    rt.shutdown()?;
    assert_eq!(standin.complaints(), [""; 0]);
    Ok(())
}

#[test]
fn device_memory_leaves_room_for_managed_memory_unless_its_capacity_is_chosen() -> Result<()> {
    let standin = StandIn::start(Config { memory_bytes: GPU_BYTES, ..standin::config() });
    standin.occupy(GPU_BYTES - 64 * MIB as u64);
    let rt = Runtime::builder().gpus([0]).capacity_in(HostVisible, 16 * MIB as u64).build()?;
    let device = rt.device(0)?;
    let _chosen = marked(&device, HostVisible, 1, 16 * MIB)?;
    let _default = marked(&device, Managed, 2, 16 * MIB)?;
    let too_large = marked(&device, MemoryKind::Device, 3, 50 * MIB);
    assert_fails!(too_large.and_then(|buffer| marker(&buffer)), OutOfMemory, "of managed memory");
    assert_eq!(marker(&marked(&device, MemoryKind::Device, 4, 48 * MIB)?)?, 4);
    rt.shutdown()
}
