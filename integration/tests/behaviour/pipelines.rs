//! A pipeline goes on serving: whatever its callers wait for, and whatever an earlier batch came to.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::thread;

use fencework::batch::{Column, Constant, Pipeline};
use fencework::kernel;
use fencework_integration::on_targets;

use crate::prelude::*;

on_every_backend!(
    an_iterator_may_wait_for_each_result,
    a_run_goes_on_after_a_caught_panic,
    held_batches_and_feeds_are_dropped_as_their_thread_ends
);
on_targets!([host Host]: a_batch_that_no_device_supports_leaves_out_none, a_constant_keeps_no_runtime_running);

type Value = Column<u64>;

fn adding_one(rt: &Runtime) -> Result<Pipeline<Value, Value>> {
    let [x, y] = [(); 2].map(|()| Value::new(1));
    Pipeline::new(rt, x, y).stage(x, y, |chunk, x, y| offset(chunk, 1, x, y))
}

fn an_iterator_may_wait_for_each_result(lab: &Lab) -> Result<()> {
    let (rt, _) = lab.start::<2>()?;
    let (send, requests) = channel();
    send.send(vec![0; 3]).unwrap();
    // A blocking receive would hang where this one panics.
    let batches = (0..5).map(|_| requests.try_recv().expect("the last result has been given"));
    for results in adding_one(&rt)?.run_iter(batches) {
        send.send(results?).unwrap();
    }
    assert_eq!(requests.try_recv(), Ok(vec![5; 3]));
    rt.shutdown()
}

fn a_run_goes_on_after_a_caught_panic(lab: &Lab) -> Result<()> {
    let (rt, _) = lab.start::<1>()?;
    let mut pipeline = adding_one(&rt)?.fixed(1).on_progress(|progress| {
        if progress.rows_done == 1 {
            resume_unwind(Box::new("planted"));
        }
    });
    let mut results = pipeline.run_iter([vec![1, 2, 3]]);
    assert!(catch_unwind(AssertUnwindSafe(|| results.next())).is_err());
    assert_eq!(results.next().unwrap()?, [2, 3, 4]);
    rt.shutdown()
}

fn held_batches_and_feeds_are_dropped_as_their_thread_ends(lab: &Lab) -> Result<()> {
    thread_local! {
        static KEPT: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
    }
    let (rt, [device]) = lab.start()?;
    let gate = rt.semaphore(0);
    let held = device.after(gate.at(1));
    held.barrier()?;
    let start = || -> Result<_> {
        let [x, y] = [(); 2].map(|()| Value::new(1));
        let pipeline = Pipeline::new(&rt, x, (y, y.on(&device))).stage(
            (x, Constant::new([7u64])),
            y,
            |chunk, (x, key), y| blend(chunk, 0, x, key, y),
        )?;
        let (mut feeder, mut batches) = held.feed::<u64>(1, 2)?;
        feeder.send(|_| Ok(1))?;
        feeder.send(|_| Ok(1))?;
        batches.next().unwrap()?;
        Ok((pipeline, feeder, batches))
    };
    let work = || -> Result<()> {
        // It is the thread's first thread-local, and so is destroyed after all the library's own.
        KEPT.with_borrow_mut(|kept| -> Result<()> {
            let mut handles = start()?;
            drop(handles.0.run(vec![1; 9])?);
            kept.push(Box::new(handles));
            Ok(())
        })?;
        let (mut pipeline, _feeder, _batches) = start()?;
        let _run = pipeline.run(vec![1; 9])?;
        resume_unwind(Box::new("planted"))
    };
    let panic = thread::scope(|scope| scope.spawn(work).join()).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"planted"));
    assert_eq!((device.memory().live, device.memory_in(MemoryKind::Pinned).live), (0, 0));
    gate.signal(1)?;
    rt.shutdown()
}

kernel! {
    fn without_a_host_body(y: &out [u64]);
    unsafe cuda(threads = y.len()) "if (tid < y_len) y[tid] = 0;"
}

fn a_batch_that_no_device_supports_leaves_out_none(lab: &Lab) -> Result<()> {
    let (rt, _) = lab.start::<2>()?;
    let [x, y] = [(); 2].map(|()| Value::new(1));
    let is_exotic = Arc::new(AtomicBool::new(true));
    let seen_by_stage = Arc::clone(&is_exotic);
    let mut pipeline =
        Pipeline::new(&rt, x, y).stage(x, y, move |chunk, x, y| {
            match seen_by_stage.load(SeqCst) {
                true => without_a_host_body(chunk, y),
                false => offset(chunk, 1, x, y),
            }
        })?;
    assert_fails!(pipeline.run(vec![1; 4])?.wait(), Unsupported, "without_a_host_body");
    is_exotic.store(false, SeqCst);
    assert_eq!(pipeline.run(vec![1; 4])?.wait()?, [2; 4]);
    rt.shutdown()
}

fn a_constant_keeps_no_runtime_running(lab: &Lab) -> Result<()> {
    let key = Constant::new([7u64]);
    let [x, y] = [(); 2].map(|()| Value::new(1));
    let (rt, [device]) = lab.start()?;
    for _ in 0..2 {
        let mut pipeline =
            Pipeline::new(&rt, x, y)
                .stage((x, key.clone()), y, |chunk, (x, key), y| blend(chunk, 0, x, key, y))?;
        assert_eq!(pipeline.run(vec![1])?.wait()?, [mix(1, 0, 7)]);
    }
    // Both pipelines have used one copy.
    assert_eq!(device.counters().uploaded_bytes, 3 * 8);
    // A runtime that stops fails the semaphores that nobody has signalled.
    let gate = rt.semaphore(0);
    drop((rt, device));
    assert_fails!(gate.at(1).poll().expect("the runtime has stopped"), ShutDown);
    Ok(())
}
