//! Collectives and messages among the devices of one process.

use std::any::Any;

use fencework::Reduction::Sum;
use fencework::{Group, Message};
use fencework_integration::ranks;

use crate::prelude::*;

on_every_backend!(
    collectives_match_a_serial_reference,
    every_type_is_reduced,
    ranks_that_disagree_are_named,
    pipelines_run,
    a_free_follows_the_collective,
    buffers_of_collectives_do_not_pile_up,
    an_early_receive_holds_up_no_collective,
    groups_are_used_in_different_orders,
    a_trim_does_not_split_a_launch,
    survivors_of_a_missing_rank_go_on,
    stuck_groups_end_with_the_runtime,
    a_message_without_a_partner_times_out,
    a_rank_that_fails_stops_the_others,
    graphs_hold_collectives,
    misuse_is_refused,
);
fencework_integration::on_targets!([cuda Cuda]: foreign_memory_takes_part, a_collective_on_foreign_memory_is_cancelled_on_every_rank);

fn start<const N: usize>(lab: &Lab, timeout: Option<u64>) -> Result<(Runtime, [Group; N])> {
    let timeout = Duration::from_millis(timeout.unwrap_or(100_000));
    let rt = lab.builder(N).group_timeout(timeout).build()?;
    let world = rt.world()?.try_into().unwrap();
    Ok((rt, world))
}

/// The sum of a one from each, from one thread.
fn count<'a>(groups: impl IntoIterator<Item = &'a Group>) -> Result<Vec<Buffer<u64>>> {
    let count = |group: &Group| {
        let mut data = group.device().full(1, 1)?;
        group.all_reduce(&mut data, Sum).map(|_| data)
    };
    groups.into_iter().map(count).collect()
}

fn collectives_match_a_serial_reference(lab: &Lab) -> Result<()> {
    for size in 1..=8 {
        let rt = lab.builder(size).build()?;
        let lens = [0, 1, 2 * size, 13, if size < 4 { 5003 } else { 3 }];
        rt.ranks(|world| lens.iter().try_for_each(|&len| ranks::every_collective(&world, len)))?;
        rt.shutdown()?;
    }
    Ok(())
}

fn on_four(lab: &Lab, script: fn(&Group) -> Result<()>) -> Result<()> {
    let rt = lab.builder(4).build()?;
    assert_eq!(rt.ranks(|world| script(&world))?.len(), 4);
    rt.shutdown()
}

fn every_type_is_reduced(lab: &Lab) -> Result<()> {
    on_four(lab, ranks::every_reduction)
}

fn ranks_that_disagree_are_named(lab: &Lab) -> Result<()> {
    on_four(lab, ranks::disagreements)
}

fn pipelines_run(lab: &Lab) -> Result<()> {
    on_four(lab, ranks::pipelines)
}

fn a_free_follows_the_collective(lab: &Lab) -> Result<()> {
    let (rt, world) = start::<2>(lab, None)?;
    let (gate, mut results) = (rt.semaphore(0), Vec::new());
    for group in &world {
        let (device, stream) = (group.device(), group.device().stream()?);
        let mut a = device.full(1u64, 64)?;
        group.after(gate.at(1)).all_reduce(&mut a, Sum)?;
        let sum = stream.fetch(&a)?;
        drop(a);
        results.push((sum, device.full(7u64, 64)?));
    }
    gate.signal(1)?;
    assert!(results.iter().all(|(sum, b)| get(sum) == [2; 64] && get(b) == [7; 64]));
    rt.shutdown()
}

fn buffers_of_collectives_do_not_pile_up(lab: &Lab) -> Result<()> {
    const LEN: usize = 8 * KIB;
    let (rt, _) = lab.start_with::<2>(|builder| builder.capacity(3 * 8 * LEN as u64 + 512))?;
    let (world, gate, mut totals) = (rt.world()?, rt.semaphore(0), Vec::new());
    for group in &world {
        totals.push(group.device().zeros::<u64>(1)?);
        group.device().after(gate.at(1)).barrier()?;
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(20));
            gate.signal(1)
        });
        for round in 0..64 {
            for (group, total) in world.iter().zip(&mut totals) {
                let (device, mut block) = (group.device(), group.device().alloc::<u64>(LEN)?);
                device.fill(round, &mut block.slice_mut(group.share(LEN, group.rank()))?)?;
                group.all_gather(&mut block)?;
                add(&device, &block.slice(..1)?, total)?;
            }
        }
        Ok::<_, fencework::Error>(())
    })?;
    assert!(totals.iter().all(|total| get(total) == [63 * 32]));
    rt.shutdown()
}

fn an_early_receive_holds_up_no_collective(lab: &Lab) -> Result<()> {
    let (rt, world) = start::<2>(lab, None)?;
    let mut got = world[0].device().alloc::<u64>(1)?;
    world[0].receive(&mut got, 1)?;
    let sums = count(&world)?;
    assert_eq!(get(&sums[0]), [2]);
    world[1].send(&sums[1], 0)?;
    assert_eq!(get(&got), [2]);
    rt.shutdown()
}

fn groups_are_used_in_different_orders(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    let sums = rt.ranks(|world| {
        let mut groups = [world.subgroup(&[0, 1])?, world.subgroup(&[1, 0])?];
        groups.rotate_left(world.rank());
        Ok(Vec::from_iter(count(&groups)?.iter().map(|sum| get(sum)[0])))
    })?;
    assert_eq!(sums, [[2, 2], [2, 2]]);
    rt.shutdown()
}

fn a_trim_does_not_split_a_launch(lab: &Lab) -> Result<()> {
    let (rt, world) = start::<2>(lab, None)?;
    for _ in 0..20 {
        let (first, device) = (count(&world[..1])?, world[1].device());
        drop(device.full(0u8, 4 * MIB)?);
        device.trim()?;
        count(&world[1..])?;
        drop(device.full(0u8, 4 * MIB)?);
        device.trim()?;
        assert_eq!(get(&first[0]), [2]);
    }
    rt.shutdown()
}

fn survivors_of_a_missing_rank_go_on(lab: &Lab) -> Result<()> {
    let (rt, [a, b, _, d]) = start(lab, Some(500))?;
    for sum in count([&a, &b, &d])? {
        let dependant = sum.device().fetch(&sum)?;
        assert_fails!(
            dependant.read()?.wait(),
            Aborted,
            "rank 2 to reach collective 1",
            "all_reduce"
        );
    }
    let survivors = [a, b, d].map(|group| group.subgroup(&[0, 1, 3]).unwrap());
    assert!(count(&survivors)?.iter().all(|sum| get(sum) == [3]));
    rt.shutdown()
}

fn stuck_groups_end_with_the_runtime(lab: &Lab) -> Result<()> {
    let (rt, [a, b]) = start(lab, None)?;
    let stuck = [a.barrier()?, b.subgroup(&[1, 0])?.barrier()?];
    assert_fails!(rt.shutdown(), ShutDown, "to reach collective 1");
    assert!(stuck.iter().all(|fence| fence.wait().is_err()));
    Ok(())
}

fn a_message_without_a_partner_times_out(lab: &Lab) -> Result<()> {
    let (rt, [a, _, c]) = start(lab, Some(100))?;
    let fences =
        [a.receive(&mut a.device().alloc::<u8>(1)?, 1)?, c.send(&c.device().full(1u8, 1)?, 1)?];
    fences.iter().for_each(|fence| _ = assert_fails!(fence.wait(), Aborted, "rank 1 to answer"));
    rt.shutdown()
}

fn a_rank_that_fails_stops_the_others(lab: &Lab) -> Result<()> {
    let rt = lab.builder(3).build()?;
    let outcome = rt.ranks(|world| match world.rank() {
        1 => world.device().alloc::<u8>(1)?.read().map(drop),
        _ => world.barrier()?.wait(),
    });
    assert_fails!(outcome, Unwritten, "rank 1");
    rt.shutdown()
}

/// With a replay pending, everything is dropped in each of the 24 orders.
fn graphs_hold_collectives(lab: &Lab) -> Result<()> {
    for mut order in 0..24 {
        let (rt, world) = start::<2>(lab, None)?;
        let mut data = vec![world[0].device().full(1u64, 1)?, world[1].device().full(2u64, 1)?];
        let mut graph = rt.record("sum", &mut data, |data| {
            for (group, data) in world.iter().zip(data.iter_mut()) {
                let own = group.device().fetch(data)?;
                group.all_reduce_into(&own, data, Sum)?;
            }
            data[1].read()
        })?;
        drop(graph.replay(&mut data)?);
        let read = graph.replay(&mut data)?.0;
        let mut parts: Vec<Box<dyn Any>> =
            vec![Box::new(rt), Box::new(world), Box::new(graph), Box::new(data)];
        for left in (1..=4).rev() {
            parts.remove(order % left);
            order /= left;
        }
        assert_eq!(read.wait()?, [6]);
        lab.wait_until_stopped();
    }
    Ok(())
}

fn misuse_is_refused(lab: &Lab) -> Result<()> {
    let (rt, world) = start::<2>(lab, None)?;
    let (group, device) = (&world[0], world[0].device());
    let (mut three, mut foreign) = (device.zeros::<u64>(3)?, world[1].device().zeros::<u64>(3)?);
    assert_fails!(group.broadcast(&mut three, 2), OutOfBounds, "rank 2");
    assert_fails!(group.exchange([Message::send(&three, 5)]), OutOfBounds, "rank 5");
    assert_fails!(group.all_reduce(&mut foreign, Sum), WrongDevice);
    assert_fails!(group.all_reduce(&mut device.alloc::<u64>(3)?, Sum), Unwritten);
    assert_fails!(group.all_gather(&mut device.alloc::<u64>(3)?), Unwritten, "of its rank's share");
    assert_fails!(group.all_to_all(&mut three), LengthMismatch, "equal shares");
    assert_fails!(
        group.all_gather_into(&three, &mut device.alloc(3)?),
        LengthMismatch,
        "source of 2"
    );
    for ranks in [&[1][..], &[0, 0], &[0, 2], &[]] {
        assert_fails!(group.subgroup(ranks), InvalidUse);
    }
    assert_eq!(get(&count(&world)?[0]), [2]);
    rt.shutdown()
}

/// NCCL may have each GPU reach into the other's buffers, which cudarc has not mapped for it.
fn foreign_memory_takes_part(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    let found = rt.ranks(|world| {
        let (device, rank) = (world.device(), world.rank());
        let stream = fencework_integration::lab::foreign_stream(&device);
        let mut slice = stream.clone_htod(&[rank as u64 + 1; 8]).unwrap();
        device.borrow_cuda(&stream, &mut slice, |view| {
            world.all_reduce(&mut view.slice_mut(..1)?, Sum)?;
            world.all_gather(&mut view.slice_mut(1..4)?)?;
            world.all_reduce_into(&device.full(5, 1)?, &mut view.slice_mut(4..5)?, Sum)?;
            let (mut received, sent) = view.split_at_mut(7)?;
            world.exchange([
                Message::send(&sent, 1 - rank),
                Message::receive(&mut received.slice_mut(6..)?, 1 - rank),
            ])
        })?;
        let found = stream.clone_dtoh(&slice).unwrap();
        // Its free comes while the other collectives are launched.
        let mut own = device.zeros::<u64>(1)?;
        world.all_reduce(&mut *device.adopt_cuda(slice)?, Sum)?;
        (0..20).try_for_each(|_| world.all_reduce(&mut own, Sum).map(drop))?;
        Ok(found)
    })?;
    assert_eq!(found, [[3, 1, 1, 2, 10, 1, 2, 1], [3, 1, 1, 2, 10, 2, 1, 2]]);
    rt.shutdown()
}

fn a_collective_on_foreign_memory_is_cancelled_on_every_rank(lab: &Lab) -> Result<()> {
    let (rt, [first, second]) = start(lab, None)?;
    let stream = fencework_integration::lab::foreign_stream(&first.device());
    let mut adopted = first.device().adopt_cuda(stream.clone_htod(&[1u64]).unwrap())?;
    let gate = rt.semaphore(0);
    first.after(gate.at(1)).all_reduce(&mut adopted, Sum)?.cancel();
    let other = second.all_reduce(&mut second.device().full(1u64, 1)?, Sum)?;
    gate.signal(1)?;
    assert_fails!(other.wait(), Cancelled);
    drop(adopted);
    rt.shutdown()
}
