//! Misuse is refused by the call, with its cause and line, and changes nothing.

use std::sync::mpsc;

use fencework::kernel;

use crate::prelude::*;

on_every_backend!(
    misuse_is_refused_and_the_runtime_goes_on,
    unwritten_memory_cannot_be_read,
    another_runtimes_handles_are_refused,
    an_actor_cannot_submit_or_wait,
    handles_that_outlive_shutdown_return_errors,
);

kernel! {
    fn host_only(x: &mut [u64]);
    host { x[0] += 1 }

    fn cuda_only(x: &mut [u64]);
    unsafe cuda(threads = 1, block = 1) "x[0] += 1;"

    fn with_block(threads: usize, rows: usize);
    host {}
    unsafe cuda(blocks = [1, rows], block = threads) ""
}

fn misuse_is_refused_and_the_runtime_goes_on(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (mut x, mut y) = (d0.zeros::<u64>(4)?, d1.zeros::<u64>(4)?);
    let (refused, line) = (add(&d0, &x, &mut y), line!());
    let error = assert_fails!(
        refused,
        WrongDevice,
        "`add` runs on device 0",
        "second buffer is on device 1"
    );
    assert_eq!(error.site().map(|site| (site.file(), site.line())), Some((file!(), line)));
    assert_fails!(d0.copy(&x, &mut y), WrongDevice, "target is on device 1");
    assert_fails!(d0.fill(1, &mut y), WrongDevice);
    assert_fails!(rt.device(2), OutOfBounds, "no device 2");
    assert_fails!(x.slice(2..5), OutOfBounds, "2..5", "4 elements");
    assert_fails!(x.slice_mut(..=usize::MAX), OutOfBounds);
    assert_fails!(x.split_at_mut(5), OutOfBounds);
    assert_fails!(x.chunks_mut(0), InvalidUse);
    assert_fails!(d1.copy(&x.slice(1..)?, &mut y), LengthMismatch, "source of 3", "target of 4");
    assert_fails!(d0.write(&[1], &mut x), LengthMismatch);
    assert_fails!(
        add(&d0, &d0.zeros(3)?, &mut x),
        Requirement,
        "`add` requires term.len() == sum.len()",
        "term.len() is 3"
    );
    assert_fails!(with_block(&d0, 1025, 1), InvalidUse, "1,024 threads");
    assert_fails!(with_block(&d0, 0, 1), InvalidUse);
    assert_fails!(with_block(&d0, 1, 65_536), InvalidUse, "65,536");
    if lab.is_cuda() {
        assert_fails!(
            host_only(&d0, &mut x),
            Unsupported,
            "`host_only` has no body for the cuda backend"
        );
        assert_fails!(d0.host(&x, |_| {}), Unsupported);
        cuda_only(&d0, &mut x)?;
    } else {
        assert_fails!(
            cuda_only(&d0, &mut x),
            Unsupported,
            format!("`cuda_only` has no body for the {} backend", d0.backend())
        );
        // SAFETY: it touches nothing.
        assert_fails!(unsafe { d0.cuda(&x, |_, _| Ok(())) }, Unsupported);
        host_only(&d0, &mut x)?;
    }
    assert_eq!((get(&x), get(&y)), (vec![1, 0, 0, 0], vec![0; 4]));
    assert_fails!(lab.builder(1).queue_depth(0).build(), InvalidUse, "queue depth");
    assert_fails!(lab.builder(0).build(), InvalidUse, "not 0");
    assert_fails!(Runtime::host(usize::MAX), InvalidUse, "4096");
    rt.shutdown()
}

fn unwritten_memory_cannot_be_read(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let mut x = d0.alloc::<u64>(10)?;
    assert_fails!(x.read(), Unwritten, "0..10");
    assert_fails!(step(&d0, 0, &mut x), Unwritten, "&out");
    d0.fill(1, &mut x.slice_mut(..4)?)?;
    d0.fill(1, &mut x.slice_mut(6..)?)?;
    assert_fails!(d1.fetch(&x), Unwritten, "4..6");
    // A refused operation has not written its other argument.
    let mut y = d0.alloc(10)?;
    assert_fails!(offset(&d0, 1, &x, &mut y), Unwritten, "first buffer");
    assert_fails!(y.read(), Unwritten);
    d0.write(&[2, 2], &mut x.slice_mut(4..6)?)?;
    assert_eq!(get(&x), [1, 1, 1, 1, 2, 2, 1, 1, 1, 1]);
    rt.shutdown()
}

fn another_runtimes_handles_are_refused(lab: &Lab) -> Result<()> {
    let ((rt, [ours]), (other, [theirs])) = (lab.start()?, lab.start()?);
    let (mut x, gate) = (theirs.zeros::<u64>(1)?, other.semaphore(0));
    assert_fails!(step(&ours, 0, &mut x), WrongDevice, "another runtime");
    assert_fails!(ours.fetch(&x), WrongDevice, "another runtime");
    assert_fails!(ours.signal(&gate, 1), WrongDevice, "another runtime");
    assert_fails!(ours.after(gate.at(1)).barrier(), WrongDevice, "another runtime");
    gate.signal(1)?;
    ours.after(gate.at(1)).barrier()?.wait()?;
    rt.shutdown()?;
    assert_eq!(get(&x), [0]);
    other.shutdown()
}

fn an_actor_cannot_submit_or_wait(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (sender, outcomes) = mpsc::channel();
    let (runtime, inner, mut x, gate) =
        (rt.clone(), device.clone(), device.zeros(1)?, rt.semaphore(0));
    on_actor(&device, move || {
        let refused = [
            step(&inner, 0, &mut x).map(drop),
            inner.alloc::<u8>(1).map(drop),
            gate.at(1).wait(),
            runtime.shutdown(),
        ];
        // These never block, and so are allowed.
        gate.signal(1).unwrap();
        drop(x);
        sender.send(refused).unwrap();
    })?
    .wait()?;
    for outcome in outcomes.recv().unwrap() {
        assert_fails!(outcome, InvalidUse, "kernel");
    }
    assert_eq!(device.memory().live, 0);
    rt.shutdown()
}

fn handles_that_outlive_shutdown_return_errors(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (mut x, stream) = (device.zeros(1)?, device.stream()?);
    let (done, read) = (step(&stream, 0, &mut x)?, x.read()?);
    rt.clone().shutdown()?;
    done.wait()?;
    assert_eq!(read.wait()?, [1]);
    assert_fails!(step(&stream, 1, &mut x), ShutDown);
    assert_fails!(x.read(), ShutDown);
    assert_fails!(device.alloc::<u8>(1), ShutDown);
    assert_fails!(device.stream(), ShutDown);
    assert_fails!(rt.semaphore(0).at(1).wait(), ShutDown);
    rt.shutdown()
}
