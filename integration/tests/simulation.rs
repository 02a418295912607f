//! What only a simulation does: its schedule, its clock, its faults and its reports.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fencework::sim::{Fault, Simulation};
use fencework::topology::{DeviceInfo, Space, Speed, Topology};
use fencework::{Buffer, Fence, Result, Runtime, kernel};
use fencework_integration::assert_fails;
use fencework_integration::kernels::{add, step};

const GIB: u64 = 1 << 30;
const MS: Duration = Duration::from_millis(1);

/// Each kernel takes a millisecond, and so does a megabyte over a link or to the host.
fn timed(mut topology: Topology, is_linked: bool, seed: u64) -> Result<Runtime> {
    if is_linked {
        topology.add_switch(
            0..topology.devices().len(),
            Some(Speed::new(1_000_000_000, Duration::ZERO)),
        );
    }
    Runtime::builder()
        .simulated(Simulation::new(&topology, seed).timed(|_| MS).without_data())
        .build()
}

/// GPUs whose fills take no time.
fn gpus(count: usize) -> Topology {
    let mut topology = Topology::default();
    for ordinal in 0..count {
        let mut gpu = DeviceInfo::new("GPU", Space::Gpu(ordinal), 80 * GIB);
        (gpu.memory_speed, gpu.host_speed) = (
            Some(Speed::new(u64::MAX, Duration::ZERO)),
            Some(Speed::new(500_000_000, Duration::ZERO)),
        );
        topology.add_device(gpu);
    }
    topology
}

const MEGABYTE: usize = 125_000;

#[test]
fn a_seed_fixes_the_order_and_seeds_differ() -> Result<()> {
    let order = |seed: u64| -> Result<String> {
        let (rt, log) = (
            Runtime::simulated(&Topology::switched(2, GIB), seed)?,
            Arc::new(Mutex::new(String::new())),
        );
        let streams = [rt.device(0)?.stream()?, rt.device(0)?.stream()?, rt.device(1)?.stream()?];
        for (stream, letter) in streams.iter().zip(['a', 'b', 'c']) {
            let log = Arc::clone(&log);
            stream.host((), move |()| log.lock().unwrap().push(letter))?;
        }
        rt.shutdown().map(|()| log.lock().unwrap().clone())
    };
    let orders = || (0..300).map(order).collect::<Result<Vec<_>>>();
    assert_eq!(orders()?, orders()?);
    assert_eq!(BTreeSet::from_iter(orders()?).len(), 6);
    Ok(())
}

#[test]
fn the_clock_predicts_a_pipeline_and_its_overlap() -> Result<()> {
    for seed in 0..10 {
        let rt = timed(gpus(2), true, seed)?;
        let (d0, d1, simulator) = (rt.device(0)?, rt.device(1)?, rt.simulator()?);
        let (mut sum, mut last) = (d1.zeros(MEGABYTE)?, Fence::default());
        for _ in 0..6 {
            let mut x = d0.zeros(MEGABYTE)?;
            step(&d0, 0, &mut x)?;
            last = add(&d1, &d1.fetch(&x)?, &mut sum)?;
        }
        last.wait()?;
        // Three stages of a millisecond each, six times over.
        let usage = simulator.usage(1)?;
        assert_eq!(
            (simulator.elapsed()?, usage.computing, usage.transferring, usage.exposed),
            (8 * MS, 6 * MS, 6 * MS, MS)
        );
    }
    Ok(())
}

#[test]
fn copies_share_their_ports_and_take_their_routes() -> Result<()> {
    let broadcast = |is_linked| -> Result<Duration> {
        let rt = timed(gpus(4), is_linked, 1)?;
        let x = rt.device(0)?.zeros::<u64>(MEGABYTE)?;
        rt.invoke("broadcast", || {
            rt.devices()[1..].iter().map(|device| device.fetch(&x)).collect::<Result<Vec<_>>>()
        })?
        .1
        .wait()?;
        rt.simulator()?.elapsed()
    };
    assert_eq!((broadcast(true)?, broadcast(false)?), (3 * MS, 8 * MS));
    Ok(())
}

#[test]
fn no_waiter_is_tied_to_later_work() -> Result<()> {
    let rt = timed(gpus(2), true, 1)?;
    let (d0, d1, simulator) = (rt.device(0)?, rt.device(1)?, rt.simulator()?);
    let (mut x, mut y) = (d0.zeros(MEGABYTE)?, d0.zeros(1)?);
    let first = step(&d0, 0, &mut y)?;
    step(&d0, 0, &mut x)?;
    let copied = d1.copy(&x, &mut d1.alloc(MEGABYTE)?)?;
    let before_the_wait = step(&d0, 1, &mut y)?;
    // The stream now waits for a transfer of 100 ms.
    step(&d0, 0, &mut d0.upload(vec![0; 50 * MEGABYTE])?)?;
    (2..300).try_for_each(|round| step(&d0, round, &mut y).map(drop))?;
    for (fence, time) in [(first, MS), (copied, 3 * MS), (before_the_wait, 3 * MS)] {
        fence.wait()?;
        assert_eq!(simulator.elapsed()?, time);
    }
    Ok(())
}

#[test]
fn a_thousand_devices_of_eighty_gigabytes_fit() -> Result<()> {
    let simulation =
        Simulation::new(&Topology::switched(1024, 80 * GIB), 1).timed(|_| MS).without_data();
    let rt = Runtime::builder().simulated(simulation).build()?;
    let weights: Vec<Buffer<u8>> =
        rt.devices().iter().map(|device| device.zeros(70 << 30)).collect::<Result<_>>()?;
    let mut shards: Vec<Buffer<u64>> =
        rt.devices().iter().map(|device| device.zeros(1 << 27)).collect::<Result<_>>()?;
    for _ in 0..20 {
        let received = rt
            .devices()
            .iter()
            .zip(shards.iter().cycle().skip(1))
            .map(|(device, shard)| device.fetch(shard));
        for (term, shard) in received.collect::<Result<Vec<_>>>()?.into_iter().zip(&mut shards) {
            add(&shard.device(), &term, shard)?;
        }
    }
    assert_fails!(rt.device(1023)?.alloc::<u8>(10 << 30), OutOfMemory);
    assert_eq!(shards[0].slice(..2)?.read()?.wait()?, [0, 0]);
    assert!(rt.simulator()?.elapsed()? > 20 * (MS + Speed::NVLINK.time(GIB)));
    drop((weights, shards));
    rt.simulator()?.check_leaks()?;
    rt.shutdown()
}

#[test]
fn host_devices_can_be_simulated_beside_gpus() -> Result<()> {
    let mut topology = Topology::ring(2, GIB);
    topology.add_device(DeviceInfo::new("CPU", Space::Host, GIB));
    for seed in 0..50 {
        let rt = Runtime::simulated(&topology, seed)?;
        let mut counter = rt.device(0)?.zeros(1)?;
        for (hop, device) in (0..12).zip(rt.devices().iter().cycle()) {
            counter = device.fetch(&counter)?;
            step(device, hop, &mut counter)?;
        }
        assert_eq!(counter.read()?.wait()?, [12]);
        rt.shutdown()?;
    }
    Ok(())
}

#[test]
fn each_fault_reaches_what_depends_on_it() -> Result<()> {
    use fencework::ErrorKind::{DeviceLost, Driver, Panic};
    let faults = [
        (Fault::KernelFails("step"), Driver),
        (Fault::KernelPanics("step"), Panic),
        (Fault::KernelCrashes("step"), DeviceLost),
        (Fault::DeviceLost, DeviceLost),
        (Fault::ActorPanics, DeviceLost),
    ];
    for ((fault, kind), seed) in faults.into_iter().cycle().zip(0..100) {
        let rt = Runtime::simulated(&Topology::ring(2, GIB), seed)?;
        let (d0, d1) = (rt.device(0)?, rt.device(1)?);
        let (mut x, mut apart) = (d0.zeros(1)?, d1.zeros(1)?);
        d0.barrier()?.wait()?;
        rt.simulator()?.inject(0, fault)?;
        step(&d0, 0, &mut x)?;
        let error = d1.fetch(&x)?.read()?.wait().unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(
            !matches!(fault, Fault::KernelCrashes(_))
                || error.to_string().contains(&format!("`step` at {}", file!())),
            "{error}"
        );
        assert_eq!(d0.fill(0, &mut x)?.wait().is_err(), kind == DeviceLost);
        step(&d1, 0, &mut apart)?;
        assert_eq!(apart.read()?.wait()?, [1]);
        rt.shutdown()?;
    }
    Ok(())
}

#[test]
fn taken_memory_fails_new_buffers_until_it_is_given_back() -> Result<()> {
    let rt = Runtime::simulated(&Topology::ring(1, GIB), 1)?;
    let (device, simulator) = (rt.device(0)?, rt.simulator()?);
    simulator.inject(0, Fault::MemoryTaken(GIB - (4 << 20)))?;
    assert_eq!(device.full(1u8, 1)?.read()?.wait()?, [1]);
    assert_fails!(
        device.zeros::<u8>(8 << 20)?.read()?.wait(),
        OutOfMemory,
        "others hold its memory"
    );
    simulator.inject(0, Fault::MemoryTaken(0))?;
    assert_eq!(device.zeros::<u8>(8 << 20)?.read()?.wait()?.len(), 8 << 20);
    rt.shutdown()
}

#[test]
fn a_graph_whose_constant_found_no_memory_works_once_there_is_some() -> Result<()> {
    let rt = Runtime::simulated(&Topology::ring(1, GIB), 1)?;
    let device = rt.device(0)?;
    let simulator = rt.simulator()?;
    let mut graph = rt.record("constant", (), |()| device.constant(&[7u8])?.read())?;
    simulator.inject(0, Fault::MemoryTaken(GIB))?;
    assert_fails!(graph.replay(()), OutOfMemory);
    simulator.inject(0, Fault::MemoryTaken(0))?;
    assert_eq!(graph.replay(())?.0.wait()?, [7]);
    rt.shutdown()
}

#[test]
fn a_leak_is_reported_with_both_its_lines() -> Result<()> {
    let rt = Runtime::simulated(&Topology::ring(1, GIB), 1)?;
    let device = rt.device(0)?;
    let (mut x, allocated) = (device.zeros(1)?, line!());
    let (_, used) = (step(&device, 0, &mut x)?, line!());
    std::mem::forget(device.alloc::<u8>(1000)?);
    let (allocated, used) =
        (format!("allocated at {}:{allocated}", file!()), format!("`step` at {}:{used}", file!()));
    assert_fails!(
        rt.simulator()?.check_leaks(),
        Leak,
        "leaked buffers (2)",
        allocated,
        used,
        "1024 bytes",
        "never used"
    );
    rt.shutdown()
}

#[test]
fn an_output_that_is_not_written_is_not_a_number() -> Result<()> {
    kernel! {
        fn lazy(y: &out [f32]);
        host { y[0] += 1.0 }
    }
    let device = Runtime::simulated(&Topology::ring(1, GIB), 1)?.device(0)?;
    let mut y = device.zeros(2)?;
    lazy(&device, &mut y)?;
    assert!(y.read()?.wait()?.iter().all(|value| value.is_nan()));
    Ok(())
}

#[test]
fn misuse_of_a_simulation_is_named() -> Result<()> {
    let topology = Topology::ring(2, GIB);
    let simulator = Runtime::simulated(&topology, 1)?.simulator()?;
    assert_fails!(simulator.elapsed(), InvalidUse, "Simulation::timed");
    assert_fails!(simulator.inject(2, Fault::DeviceLost), OutOfBounds);
    assert_fails!(Runtime::host(1)?.simulator(), Unsupported);
    assert_fails!(Runtime::simulated(&Topology::ring(0, GIB), 1), InvalidUse, "not 0");
    assert_fails!(
        Runtime::builder().host(1).simulated(Simulation::new(&topology, 1)).build(),
        InvalidUse,
        "mixed"
    );
    assert_fails!(
        Runtime::builder().capacity(2 * GIB).simulated(Simulation::new(&topology, 1)).build(),
        InvalidUse,
        "capacity"
    );
    Ok(())
}

#[test]
fn tasks_and_polls_do_not_bend_the_clock() -> Result<()> {
    let rt = timed(gpus(4), true, 1)?;
    let task = async |device: &fencework::Device| {
        let mut counter = device.zeros(1)?;
        for round in 0..3 {
            step(device, round, &mut counter)?.await?;
        }
        Ok::<(), fencework::Error>(())
    };
    futures::executor::block_on(futures::future::try_join_all(rt.devices().iter().map(task)))?;
    assert_eq!(rt.simulator()?.elapsed()?, 3 * MS);

    let mut fences = Vec::new();
    for device in rt.devices() {
        fences.push(step(device, 0, &mut device.zeros(1)?)?);
        fences.retain(|fence| fence.poll().is_none());
    }
    let done = rt.semaphore(0);
    rt.device(0)?.after(Fence::all(fences)).signal(&done, 1)?;
    while done.value()? == 0 {}
    assert_eq!(rt.simulator()?.elapsed()?, 4 * MS);
    Ok(())
}

#[test]
fn a_timeout_counts_virtual_time() -> Result<()> {
    let rt = timed(gpus(1), false, 1)?;
    let (device, simulator) = (rt.device(0)?, rt.simulator()?);
    let done = step(&device, 0, &mut device.zeros(1)?)?;
    assert_fails!(done.wait_timeout(MS / 4), Timeout);
    assert_eq!(simulator.elapsed()?, MS / 4);
    done.wait_timeout(MS)?;
    assert_eq!(simulator.elapsed()?, MS);
    Ok(())
}

#[test]
fn a_deadlock_is_named() -> Result<()> {
    let rt =
        Runtime::builder().simulated(Simulation::new(&gpus(1), 1)).stall_timeout(MS).build()?;
    let (device, own) = (rt.device(0)?, rt.semaphore(0));
    let held = device.after(own.at(1)).barrier()?;
    device.signal(&own, 1)?;
    assert_fails!(held.wait(), Stalled, "value 1 of the semaphore", file!());
    own.signal(1)?;
    assert_fails!(rt.shutdown(), InvalidUse, "1 is not above 1");
    Ok(())
}

#[test]
fn without_data_no_file_is_touched_and_no_memory_is_taken() -> Result<()> {
    let rt = Runtime::builder()
        .simulated(Simulation::new(&Topology::switched(1, 80 << 30), 1).without_data())
        .build()?;
    let (device, file) = (rt.device(0)?, tempfile::NamedTempFile::new()?);
    std::fs::write(&file, "real weights")?;
    let (mut x, mut checkpoint) = (device.alloc::<u8>(60 << 30)?, device.checkpoint(&file)?);
    device.load(&file, 0, &mut x)?;
    checkpoint.add(&x)?;
    checkpoint.commit()?.wait()?;
    assert_eq!(x.offload()?.map_mut()?.wait()?[59 << 30], 0);
    assert_eq!(std::fs::read(&file)?, b"real weights");
    rt.shutdown()
}

#[test]
fn data_parallel_training_hides_its_communication() -> Result<()> {
    const LAYERS: u32 = 20;
    const STEPS: u32 = 3;
    for seed in 0..4 {
        let rt = timed(gpus(8), true, seed)?;
        rt.ranks(|world| {
            let (device, mut done) = (world.device(), Fence::default());
            let mut weights = device.zeros::<u8>(1)?;
            for _ in 0..STEPS {
                let mut gradients = Vec::new();
                for _ in 0..LAYERS {
                    let mut gradient = device.zeros::<u8>(500_000)?;
                    device.host((&weights, &mut gradient), |_| {})?;
                    world.all_reduce(&mut gradient, fencework::Reduction::Sum)?;
                    gradients.push(gradient);
                }
                done = device.host((&gradients[LAYERS as usize - 1], &mut weights), |_| {})?;
            }
            done.wait()
        })?;
        // A ring moves 7/8 of a bucket twice. Nothing can hide a step's last one.
        let (bucket, elapsed) = (MS * 7 / 8, rt.simulator()?.elapsed()?);
        let (least, hideable) =
            (STEPS * (MS * (LAYERS + 1) + bucket), STEPS * (LAYERS - 1) * bucket);
        println!("{elapsed:?}, of at least {least:?}, with {hideable:?} to hide");
        assert!(
            (least - MS / 100..least + hideable / 10).contains(&elapsed),
            "{elapsed:?} against {least:?}"
        );
        rt.shutdown()?;
    }
    Ok(())
}
