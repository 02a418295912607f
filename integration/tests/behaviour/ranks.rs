//! Calls of `Runtime::ranks` keep apart from each other, and no rank waits for one that has left.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, Mutex};
use std::thread;

use fencework::Reduction::Sum;
use fencework::{Error, Group};
use fencework_integration::ranks::{self, sum_of};

use crate::prelude::*;

on_every_backend!(
    a_message_left_on_the_world_does_not_reach_a_call,
    a_rank_stops_waiting_for_a_failed_ranks_signal,
    calls_from_two_threads_take_turns,
    a_call_inside_a_call_is_refused,
    the_world_is_formed_again_after_a_failure,
    a_call_leaves_nothing_for_the_next,
    handles_and_graphs_outlast_their_call,
    a_rank_that_has_left_is_not_waited_for,
    a_failure_is_heard_of_before_its_rank_leaves,
    a_message_to_oneself_must_fit,
    a_handle_is_dropped_as_its_thread_ends_or_panics,
);
fencework_integration::on_targets!([host Host]: deeply_nested_subgroups_are_dropped);

fn calls_from_two_threads_take_turns(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    let start = Barrier::new(2);
    let running = [AtomicUsize::new(0), AtomicUsize::new(0)];
    let call = |caller: usize, term: u64| {
        start.wait();
        let sums = rt.ranks(|world| {
            running[caller].fetch_add(1, SeqCst);
            let sum = sum_of(&world, term);
            assert_eq!(running[1 - caller].load(SeqCst), 0);
            running[caller].fetch_sub(1, SeqCst);
            sum
        });
        sums.unwrap()
    };
    for _ in 0..20 {
        thread::scope(|scope| {
            let hundreds = scope.spawn(|| call(1, 100));
            assert_eq!(call(0, 1), [2, 2]);
            assert_eq!(hundreds.join().unwrap(), [200, 200]);
        });
    }
    rt.shutdown()
}

fn a_call_inside_a_call_is_refused(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).stall_timeout(Duration::from_millis(20)).build()?;
    let sums = rt.ranks(|world| {
        assert_fails!(rt.ranks(|_| Ok(())), InvalidUse, "from a rank's function");
        sum_of(&world, 1)
    })?;
    assert_eq!(sums, [2, 2]);
    rt.ranks(|_| {
        let from_helper = thread::scope(|scope| scope.spawn(|| rt.ranks(|_| Ok(()))).join());
        assert_fails!(from_helper.unwrap(), Stalled, "another call of `ranks`");
        Ok(())
    })?;
    rt.shutdown()
}

fn the_world_is_formed_again_after_a_failure(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    let fail_with = |failure: fn() -> Result<u64>| {
        rt.ranks(|world| if world.rank() == 0 { failure() } else { sum_of(&world, 100) })
    };
    assert_fails!(fail_with(|| Err(Error::user("planted"))), User, "planted");
    assert_eq!(rt.ranks(|world| sum_of(&world, 1))?, [2, 2]);
    assert!(catch_unwind(AssertUnwindSafe(|| fail_with(|| panic!("planted")))).is_err());
    assert_eq!(rt.ranks(|world| sum_of(&world, 1))?, [2, 2]);

    let aborted = rt.world()?;
    aborted[1].abort("planted");
    assert_fails!(aborted[0].barrier()?.wait(), Aborted, "planted");
    let fresh = rt.world()?;
    Fence::all([fresh[0].barrier()?, fresh[1].barrier()?]).wait()?;
    rt.shutdown()
}

fn a_call_leaves_nothing_for_the_next(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    ranks::leftovers(&rt, true)?;
    // A world that the program holds is replaced too, and its leftovers stay with it.
    let held = rt.world()?;
    let left = rt.ranks(|world| (world.rank() == 0).then(|| world.barrier()).transpose())?;
    assert_eq!(rt.ranks(|world| sum_of(&world, 1))?, [2, 2]);
    let left = left[0].clone().expect("rank 0 has left it");
    assert!(left.poll().is_none());
    Fence::all([left, held[1].barrier()?]).wait()?;
    rt.shutdown()
}

fn handles_and_graphs_outlast_their_call(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    let held = rt.world()?;
    for _ in 0..2 {
        let sums =
            rt.ranks(|world| sum_of(if world.rank() == 0 { &held[0] } else { &world }, 1))?;
        assert_eq!(sums, [2, 2]);
    }
    drop(held);

    let kept = rt.ranks(|world| {
        let mut data = world.device().full(1u64, 1)?;
        let graph = rt.record("sum", &mut data, |data| world.all_reduce(data, Sum).map(drop))?;
        Ok(Mutex::new((graph, data, world.subgroup(&[0, 1])?)))
    })?;
    let sums = rt.ranks(|world| {
        let (graph, data, pair) = &mut *kept[world.rank()].lock().unwrap();
        graph.replay(&mut *data)?;
        Ok([get(data)[0], sum_of(pair, 10)?, sum_of(&world, 100)?])
    })?;
    assert_eq!(sums, [[2, 20, 200]; 2]);
    drop(kept);
    rt.shutdown()
}

fn a_rank_that_has_left_is_not_waited_for(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    let waits: [fn(&Group) -> Result<Fence>; 3] = [
        Group::barrier,
        |world| world.receive(&mut world.device().alloc::<u8>(1)?, 0),
        |world| world.subgroup(&[0, 1])?.barrier(),
    ];
    for wait in waits {
        let outcome =
            rt.ranks(|world| if world.rank() == 1 { wait(&world)?.wait() } else { Ok(()) });
        assert_fails!(outcome, Aborted, "rank 0 has left");
    }

    // What a rank submitted before it left still takes part.
    let world = rt.world()?;
    let gate = rt.semaphore(0);
    let first = world[0].subgroup(&[0, 1])?.after(gate.at(1));
    first.barrier()?;
    first.send(&first.device().full(7u64, 1)?, 1)?;
    drop(first);
    let second = world[1].subgroup(&[0, 1])?;
    let mut got = second.device().alloc::<u64>(1)?;
    let answered = Fence::all([second.barrier()?, second.receive(&mut got, 0)?]);
    gate.signal(1)?;
    answered.wait()?;
    assert_eq!(get(&got), [7]);
    assert_fails!(second.barrier()?.wait(), Aborted, "rank 0 has left", "collective 2");
    assert_fails!(second.receive(&mut got, 0)?.wait(), Aborted, "rank 0 has left", "a message");
    rt.shutdown()
}

fn a_failure_is_heard_of_before_its_rank_leaves(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    let has_submitted = Barrier::new(2);
    let barrier = Mutex::new(Fence::default());
    let outcome = rt.ranks(|world| {
        let pair = world.subgroup(&[0, 1])?;
        if world.rank() == 1 {
            let own = pair.barrier()?;
            *barrier.lock().unwrap() = own.clone();
            has_submitted.wait();
            return own.wait();
        }
        has_submitted.wait();
        drop(pair);
        let others = barrier.lock().unwrap().clone();
        assert_fails!(others.wait_timeout(Duration::from_millis(20)), Timeout);
        Err(Error::user("planted"))
    });
    assert_fails!(outcome, User, "rank 0", "planted");
    rt.shutdown()
}

fn a_message_to_oneself_must_fit(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    rt.ranks(|world| ranks::messages_to_oneself(&world))?;
    rt.shutdown()
}

/// Each drop must wake the other rank's actor, which may have gone to sleep.
fn a_handle_is_dropped_as_its_thread_ends_or_panics(lab: &Lab) -> Result<()> {
    thread_local! {
        static KEPT: RefCell<Option<Group>> = const { RefCell::new(None) };
    }
    let rt = lab.builder(2).build()?;
    let world = rt.world()?;
    for panics in [false, true] {
        let leaving = world[0].subgroup(&[0, 1])?;
        let barrier = world[1].subgroup(&[0, 1])?.barrier()?;
        assert_fails!(barrier.wait_timeout(Duration::from_millis(20)), Timeout);
        let thread = thread::spawn(move || {
            // Variables are destroyed in reverse, so this one outlasts those that the library then uses.
            KEPT.set(None);
            leaving.device().barrier().unwrap().wait().unwrap();
            assert!(!panics, "planted");
            KEPT.set(Some(leaving));
        });
        assert_eq!(thread.join().is_err(), panics);
        assert_fails!(barrier.wait(), Aborted, "rank 0 has left");
    }
    rt.shutdown()
}

/// Rank 1 never claims any of them, so each keeps the next.
fn deeply_nested_subgroups_are_dropped(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).build()?;
    let [first, second] = <[Group; 2]>::try_from(rt.ranks(Ok)?).unwrap();
    let innermost = (0..2000).try_fold(first, |group, _| group.subgroup(&[0, 1]))?;
    let small_stack = thread::Builder::new().stack_size(128 * KIB);
    small_stack.spawn(move || drop(second)).unwrap().join().unwrap();
    assert_fails!(innermost.barrier()?.wait(), Aborted, "rank 1 has left");
    rt.shutdown()
}

fn a_message_left_on_the_world_does_not_reach_a_call(lab: &Lab) -> Result<()> {
    let (rt, [first, _]) = lab.start()?;
    let left = rt.world()?[0].send(&first.full(100u64, 4)?, 1)?;
    let held = rt.ranks(|world| {
        let mut cell = world.device().full(world.rank() as u64 + 1, 4)?;
        match world.rank() {
            0 => world.send(&cell, 1)?,
            _ => world.receive(&mut cell, 0)?,
        };
        cell.read()?.wait()
    })?;
    assert_eq!(held, [[1; 4], [1; 4]]);
    assert_fails!(left.wait(), Aborted);
    rt.shutdown()
}

fn a_rank_stops_waiting_for_a_failed_ranks_signal(lab: &Lab) -> Result<()> {
    let (rt, [_, _]) =
        lab.start_with(|builder| builder.stall_timeout(Duration::from_millis(200)))?;
    let ready = rt.semaphore(0);
    let outcome = rt.ranks(|world| match world.rank() {
        0 => Err(fencework::Error::user("planted")),
        _ => world.device().after(ready.at(1)).barrier()?.wait(),
    });
    assert_fails!(outcome, User, "planted");
    ready.signal(1)?;
    rt.shutdown()
}
