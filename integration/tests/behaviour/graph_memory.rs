//! A graph's memory is planned tightly, known beforehand, shared and given back.

use fencework::{Device, Graph, Reduction};
use fencework_integration::lab::Target;

use crate::graphs::plus;
use crate::prelude::*;

on_every_backend!(
    temporaries_share_bytes_only_where_they_are_ordered,
    a_side_transfer_does_not_spoil_the_plan,
    what_a_collective_has_read_is_free_once_a_later_one_is_awaited,
    transfers_after_a_collective_share_bytes_however_many,
    graphs_share_memory_and_give_it_back,
    instances_run_at_once,
    a_graph_that_cannot_fit_is_refused_cleanly,
);

/// Passes `x` down a chain of temporaries of `len` elements.
fn chain(queue: &Queue, x: &mut View<u64>, len: usize) -> Result<()> {
    let mut value = queue.zeros(len)?;
    for _ in 0..5 {
        let mut next = queue.alloc(len)?;
        offset(queue, 1, &value, &mut next)?;
        value = next;
    }
    add(queue, &value.slice(..1)?, x).map(drop)
}

fn chained(rt: &Runtime, device: &Device, len: usize) -> Result<Graph> {
    rt.record("chain", &mut device.alloc(1)?, |x| chain(device, x, len))
}

fn temporaries_share_bytes_only_where_they_are_ordered(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut cells, side) = ([device.zeros(1)?, device.zeros(1)?], device.stream()?);
    let mut diamond = |is_ordered: bool| -> Result<u64> {
        let mut graph = rt.record("diamond", &mut cells, |[left, right]| {
            chain(&device, left, 128)?;
            let first = if is_ordered { device.barrier()? } else { Fence::default() };
            chain(&side.after(first), right, 128)?;
            add(&device, right, left).map(drop)
        })?;
        graph.replay(&mut cells).map(|_| graph.footprint(&device).temporaries)
    };
    assert_eq!((diamond(false)?, diamond(true)?), (4096, 2048));
    assert_eq!(cells.map(|cell| get(&cell)), [[25], [10]]);
    rt.shutdown()
}

fn a_side_transfer_does_not_spoil_the_plan(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let graph = rt.record("step", (&mut d0.alloc(1)?, &d1.alloc::<u64>(1)?), |(x, remote)| {
        chain(&d0, x, 128)?;
        add(&d0, &d0.fetch(remote)?, x)?;
        d0.fetch(&d0.constant(&[0u8; 300])?)
    })?;
    let footprint = graph.footprint(&d0);
    assert_eq!(
        (footprint.temporaries, footprint.constants, footprint.results),
        (2048 + 256, 512, 512)
    );
    assert_eq!((graph.footprint(&d1).total(), d0.memory().reserved, d0.memory().live), (0, 0, 0));
    rt.shutdown()
}

fn what_a_collective_has_read_is_free_once_a_later_one_is_awaited(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (world, mut sum) = (rt.world()?.remove(0), device.zeros(1)?);
    let mut graph = rt.record("rounds", &mut sum, |sum| {
        (0..8).try_for_each(|round| {
            let (mut sent, mut step) = (device.alloc(128)?, device.alloc(1)?);
            offset(&device, round, &device.zeros(128)?, &mut sent)?;
            world.broadcast(&mut sent, 0)?;
            offset(&device, 1, &sent.slice(..1)?, &mut step)?;
            world.all_reduce(&mut step, Reduction::Sum)?;
            add(&device, &step, sum).map(drop)
        })
    })?;
    graph.replay(&mut sum)?;
    assert_eq!((get(&sum), graph.footprint(&device).temporaries), (vec![36], 2048));
    rt.shutdown()
}

fn transfers_after_a_collective_share_bytes_however_many(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let world = rt.world()?;
    let mut cells = [d0.full(1u64, 1)?, d1.full(2u64, 1)?];
    let mut record = |rounds: usize| {
        rt.record("to and fro", &mut cells, |[near, far]| {
            world[0].all_reduce(near, Reduction::Sum)?;
            world[1].all_reduce(far, Reduction::Sum)?;
            let mut value = d0.fetch(far)?;
            for _ in 0..rounds {
                value = d0.fetch(&d1.fetch(&value)?)?;
            }
            add(&d0, &value, near).map(drop)
        })
    };
    if lab.target == Target::Host {
        assert_eq!(record(15_000)?.footprint(&d0).temporaries, 256);
    }
    let mut graph = record(20)?;
    graph.replay(&mut cells)?;
    assert_eq!((get(&cells[0]), graph.footprint(&d1).temporaries), (vec![6], 256));
    rt.shutdown()
}

fn graphs_share_memory_and_give_it_back(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut small, mut large) = (chained(&rt, &device, 128)?, chained(&rt, &device, 256)?);
    large.share_memory(&small)?;
    large.share_memory(&chained(&rt, &device, 1)?)?;
    small.share_memory(&large)?;
    let (mut cells, stream) = ([device.zeros::<u64>(1)?, device.zeros(1)?], device.stream()?);
    for _ in 0..3 {
        small.replay(&mut cells[0])?;
        stream.replay(&mut large, &mut cells[1])?;
    }
    assert_eq!(device.memory().live, 512 + 4096);
    small.release();
    assert_eq!(device.memory().live, 512);
    large.replay(&mut cells[1])?;
    assert_eq!(cells.map(|cell| get(&cell)), [[15], [20]]);
    large.release();
    device.trim()?.wait()?;
    assert_eq!(device.memory().reserved, 0);
    large.prepare()?;
    assert!(device.memory().reserved > 0);
    rt.shutdown()
}

fn instances_run_at_once(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (x, gate) = (device.full(1u64, 1)?, rt.semaphore(0));
    let mut first = rt.record("plus", (&x, 0u64), |(x, amount)| plus(&device, amount, x))?;
    let mut second = first.instance()?;
    let ((held, _), _) = rt.invoke_after("held", gate.at(1), || first.replay((&x, 1u64)))?;
    assert_eq!(get(&second.replay((&x, 2u64))?.0), [3]);
    gate.signal(1)?;
    assert_eq!(get(&held), [2]);
    rt.shutdown()
}

fn a_graph_that_cannot_fit_is_refused_cleanly(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start_with(|builder| builder.capacity(16 * MIB as u64))?;
    let (cache, mut x) = (device.zeros::<u8>(14 * MIB)?, device.zeros::<u64>(1)?);
    drop(cache);
    let (mut fits, mut too_large) =
        (chained(&rt, &device, 6 * MIB / 8)?, chained(&rt, &device, 9 * MIB / 8)?);
    fits.replay(&mut x)?;
    drop(fits);
    assert_fails!(too_large.prepare(), OutOfMemory, "`chain`", "18.0 MiB", file!());
    assert_fails!(too_large.replay(&mut x), OutOfMemory);
    assert_eq!(
        (device.memory().live, get(&x), get(&device.full(1u8, 2)?)),
        (256, vec![5], vec![1, 1])
    );
    rt.shutdown()
}
