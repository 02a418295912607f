//! A refusal loses nothing, and costs no more for there being many buffers.

use fencework::sim::Fault;
use fencework::{MemoryKind, Result, Runtime};
use fencework_integration::lab::{GPU_BYTES, Hold, Lab};
use fencework_integration::{assert_fails, on_cuda, on_every_backend, on_targets, standin};

use crate::MIB;
use crate::budgets::in_child;

on_targets!([cuda Cuda, sim_ring Sim(Ring)]:
    a_prefetch_that_finds_the_gpu_taken_returns_the_buffer,
    a_feed_keeps_the_batch_that_finds_the_gpu_taken,
);
on_cuda!(
    an_offload_that_cannot_lock_pages_returns_the_buffer,
    a_prefetch_whose_pages_fail_to_move_returns_the_buffer,
);
on_every_backend!(a_move_does_not_wait_for_held_work);

const CUDA_OUT_OF_MEMORY: u32 = 2;

/// Lets another process hold this much of the first GPU.
fn occupy(lab: &Lab, rt: &Runtime, bytes: u64) -> Result<()> {
    if lab.is_cuda() {
        lab.standin().occupy(bytes);
        return Ok(());
    }
    rt.simulator()?.inject(0, Fault::MemoryTaken(bytes))
}

fn refuse_next(lab: &Lab, call: &str) {
    let call = Some(call.into());
    lab.standin().inject(standin::Fault { call, after: 0, status: CUDA_OUT_OF_MEMORY });
}

fn a_prefetch_that_finds_the_gpu_taken_returns_the_buffer(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let parked = device.full(7u8, 4 * MIB)?.offload()?;
    device.trim()?.wait()?;
    occupy(lab, &rt, GPU_BYTES)?;
    let refused = parked.prefetch().unwrap_err();
    assert_fails!(Err::<(), _>(refused.error), OutOfMemory, "`prefetch`", "4194304 bytes");
    assert_eq!(device.memory().live, 0);
    occupy(lab, &rt, 0)?;
    assert!(refused.value.prefetch()?.read()?.wait()? == vec![7; 4 * MIB]);
    rt.shutdown()
}

fn a_feed_keeps_the_batch_that_finds_the_gpu_taken(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut feeder, mut feed) = device.feed::<u8>(1, 1)?;
    feeder.send(|batch| {
        batch[0] = 7;
        Ok(1)
    })?;
    occupy(lab, &rt, GPU_BYTES)?;
    assert_fails!(feed.next().unwrap(), OutOfMemory);
    occupy(lab, &rt, 0)?;
    assert_eq!(feed.next().unwrap()?.read()?.wait()?, [7]);
    rt.shutdown()
}

fn an_offload_that_cannot_lock_pages_returns_the_buffer(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let buffer = device.full(7u8, 3)?;
    refuse_next(lab, "cuMemHostRegister_v2");
    let refused = buffer.offload().unwrap_err();
    assert_fails!(Err::<(), _>(refused.error), OutOfMemory, "cuMemHostRegister");
    assert_eq!(refused.value.offload()?.read()?.wait()?, [7; 3]);
    rt.shutdown()
}

fn a_prefetch_whose_pages_fail_to_move_returns_the_buffer(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start_with(|builder| builder.capacity(6 * MIB as u64))?;
    let mut parked = device.alloc_in::<u8>(MemoryKind::Pinned, 4 * MIB)?;
    parked.map_write_only()?.wait()?.fill(7);
    let [first, _middle, last] = [1u8, 2, 3].map(|value| device.full(value, 2 * MIB).unwrap());
    device.barrier()?.wait()?;
    drop((first, last));
    refuse_next(lab, "cuMemSetAccess");
    let refused = parked.prefetch().unwrap_err();
    assert_fails!(Err::<(), _>(refused.error), OutOfMemory, "cuMemSetAccess");
    assert!(refused.value.prefetch()?.read()?.wait()? == vec![7; 4 * MIB]);
    rt.shutdown()
}

fn a_move_does_not_wait_for_held_work(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start_with(|builder| builder.capacity(6 * MIB as u64))?;
    let hold = Hold::new(&rt, &device)?;
    let parked = device.full(7u8, 4 * MIB)?.offload()?;
    let [first, _middle, last] = [1u8, 2, 3].map(|value| device.full(value, 2 * MIB).unwrap());
    drop((first, last));
    let back = parked.prefetch()?;
    hold.open()?;
    assert!(back.read()?.wait()? == vec![7; 4 * MIB]);
    rt.shutdown()
}

#[test]
fn an_offload_beyond_the_limit_on_addresses_returns_the_buffer() {
    let body = || {
        let builder = Runtime::builder().capacity(8 << 30).capacity_in(MemoryKind::Pinned, 8 << 30);
        let rt = builder.build()?;
        let device = rt.device(0)?;
        let mut ballast = device.alloc::<u8>(2 << 30)?;
        device.fill(0, &mut ballast.slice_mut(..1)?)?.wait()?;
        let mut buffer = device.alloc::<u8>(1 << 30)?;
        device.fill(7, &mut buffer.slice_mut(..1)?)?.wait()?;
        let refused = buffer.offload().unwrap_err();
        assert_fails!(Err::<(), _>(refused.error), OutOfMemory, "the system refused");
        assert_eq!(refused.value.slice(..1)?.read()?.wait()?, [7]);
        rt.shutdown()
    };
    in_child("ulimit -v 4194304", |_| (), body);
}

/// A look at every buffer for each refusal would take many minutes here.
#[test]
fn many_refusals_beside_many_buffers_stay_quick_and_exact() -> Result<()> {
    const BUFFERS: usize = 200_000;
    let rt = Runtime::builder().capacity(256 * BUFFERS as u64).build()?;
    let device = rt.device(0)?;
    let mut buffers = (0..BUFFERS).map(|_| device.alloc::<u8>(1)).collect::<Result<Vec<_>>>()?;
    for labelled in 1..=20_000 {
        buffers[labelled].set_label("kept");
        buffers.pop();
        let unlabelled = BUFFERS - 2 * labelled;
        assert_fails!(
            device.alloc::<u8>(256 * BUFFERS),
            OutOfMemory,
            format!("\n  {unlabelled} x 256 bytes: allocated at"),
            format!("\n  {labelled} x 256 bytes: \"kept\", allocated at"),
        );
    }
    rt.shutdown()
}

/// A look at every held free for each refusal would take billions of steps here.
#[test]
fn many_refusals_beside_held_frees_stay_quick_and_exact() -> Result<()> {
    const ROUNDS: u64 = 40_000;
    let rt = Runtime::builder().capacity(256 * ROUNDS).queue_depth(1 << 20).build()?;
    let device = rt.device(0)?;
    let hold = Hold::new(&rt, &device)?;
    let mut buffers = (0..ROUNDS).map(|_| device.full(1u8, 1)).collect::<Result<Vec<_>>>()?;
    let _survivor = buffers.pop();
    for (dropped, buffer) in (1..).zip(buffers) {
        drop(buffer);
        let pending = format!("pending: {} bytes", 256 * dropped);
        assert_fails!(device.alloc::<u8>(256 * ROUNDS as usize), OutOfMemory, pending);
    }
    hold.open()?;
    device.barrier()?.wait()?;
    assert_eq!(device.memory().pending, 0);
    rt.shutdown()
}

/// A look at every empty buffer for each request to the actor would take billions of steps here.
#[test]
fn empty_buffers_do_not_slow_a_full_pool() -> Result<()> {
    let rt = Runtime::builder().capacity(512).build()?;
    let device = rt.device(0)?;
    let _empties = (0..300_000).map(|_| device.alloc::<u8>(0)).collect::<Result<Vec<_>>>()?;
    for round in 0..5000u32 {
        assert_eq!(device.full(round, 128)?.slice(127..)?.read()?.wait()?, [round]);
    }
    rt.shutdown()
}
