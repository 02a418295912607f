//! Ranks that wait for each other stall, and a rank that is only late is waited for.

use std::sync::Barrier;

use fencework::Group;
use fencework::Reduction::Sum;
use fencework_integration::ranks::{self, FULL_CAPACITY};

use crate::prelude::*;

on_every_backend!(
    a_send_on_a_full_device_stalls,
    one_thread_sees_the_stall_of_another_rank,
    ranks_that_both_send_first_stall,
    a_late_rank_is_no_stall,
    a_stream_that_only_its_own_thread_can_drain_stalls,
);

const STALL_TIMEOUT: Duration = Duration::from_millis(20);

fn start(lab: &Lab) -> Result<Runtime> {
    lab.builder(2).capacity(FULL_CAPACITY).queue_depth(8).stall_timeout(STALL_TIMEOUT).build()
}

fn a_send_on_a_full_device_stalls(lab: &Lab) -> Result<()> {
    let rt = start(lab)?;
    let outcome = rt.ranks(|world| match world.rank() {
        0 => ranks::send_and_reduce_in_its_memory(&world).map(drop),
        _ => ranks::reduce_large(&world)?.wait(),
    });
    assert_fails!(outcome, Stalled, "found room only in memory", "wait for each other");
    rt.shutdown()
}

fn one_thread_sees_the_stall_of_another_rank(lab: &Lab) -> Result<()> {
    let rt = start(lab)?;
    let world = rt.world()?;
    ranks::send_and_reduce_in_its_memory(&world[0])?;
    let reduced = ranks::reduce_large(&world[1])?;
    assert_fails!(reduced.wait(), Stalled, "found room only in memory");
    let awaited = futures::executor::block_on(reduced.clone().into_future());
    assert_fails!(awaited, Stalled, "found room only in memory");
    world[0].abort("the test is over");
    rt.shutdown()
}

fn ranks_that_both_send_first_stall(lab: &Lab) -> Result<()> {
    let rt = start(lab)?;
    let outcome =
        rt.ranks(|world| world.send(&world.device().full(1u8, 1)?, 1 - world.rank())?.wait());
    assert_fails!(outcome, Stalled, "the ranks wait for each other", "one `exchange`");
    rt.shutdown()
}

/// Rank 0 waits plainly, then for memory, and then for room on a stream. Rank 1 is late each time.
fn a_late_rank_is_no_stall(lab: &Lab) -> Result<()> {
    let rt = start(lab)?;
    let is_waiting = Barrier::new(2);
    let after_a_delay = |world: &Group| {
        is_waiting.wait();
        if world.rank() == 1 {
            std::thread::sleep(4 * STALL_TIMEOUT);
        }
    };
    rt.ranks(|world| {
        after_a_delay(&world);
        world.barrier()?.wait()?;

        after_a_delay(&world);
        if world.rank() == 0 {
            ranks::send_and_reduce_in_its_memory(&world)?.wait()?;
        } else {
            ranks::receive_large(&world)?.wait()?;
            ranks::reduce_large(&world)?.wait()?;
        }

        after_a_delay(&world);
        let mut data = world.device().full(1u64, 1)?;
        for _ in 0..20 {
            world.all_reduce(&mut data, Sum)?;
        }
        assert_eq!(get(&data), [1 << 20]);
        Ok(())
    })?;
    rt.shutdown()
}

fn a_stream_that_only_its_own_thread_can_drain_stalls(lab: &Lab) -> Result<()> {
    let rt = start(lab)?;
    let world = rt.world()?;
    let refused = (0..20).try_for_each(|_| world[0].barrier().map(drop));
    assert_fails!(refused, Stalled, "full stream", "other ranks");
    world[0].abort("the test is over");
    rt.shutdown()
}
