//! Other libraries' memory and streams.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::channel;

use fencework::cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N};
use fencework::cudarc::driver::result::ctx;
use fencework_integration::lab::foreign_stream;
use fencework_integration::on_targets;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fencework::sim::Simulation;
use fencework_integration::lab::Shape;

use crate::prelude::*;

on_every_backend!(a_tensor_goes_out_and_in_by_dlpack, a_failed_borrow_ends_each_use_or_cancels_it);
on_targets!([host Host, sim Sim(Ring)]: an_owner_is_released_once_after_the_last_use, borrowed_memory_is_back_even_after_an_error);
on_targets!([cuda Cuda, cuda_staged CudaStaged, cuda_shared CudaShared]:
    a_slice_is_adopted_and_borrowed, a_buffer_is_lent_to_cublas, a_stream_is_held_once_the_fence_is_issued,
    the_thread_keeps_its_context);

struct Owner(#[expect(dead_code, reason = "it is the memory")] Vec<u64>, Arc<AtomicUsize>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.1.fetch_add(1, SeqCst);
    }
}

fn an_owner_is_released_once_after_the_last_use(lab: &Lab) -> Result<()> {
    let (rt, [first, second]) = lab.start()?;
    let (mut memory, drops, ready) =
        (vec![1u64, 2, 3], Arc::<AtomicUsize>::default(), rt.semaphore(0));
    let address = memory.as_mut_ptr() as u64;
    // SAFETY: nothing is used at the first address, and the owner has the second.
    let adopted = unsafe {
        assert_fails!(first.adopt::<u64, _>(address + 1, 1, ()), InvalidUse, "cannot lie at");
        assert_fails!(first.adopt::<u64, _>(0, 1, ()), InvalidUse, "cannot lie at");
        first.after(ready.at(1)).adopt::<u64, _>(
            address + 8,
            2,
            Owner(memory, Arc::clone(&drops)),
        )?
    };
    let copy = second.fetch(&adopted)?;
    drop(adopted);
    assert_fails!(copy.fence().wait_timeout(Duration::from_millis(5)), Timeout);
    assert_eq!((drops.load(SeqCst), first.memory().live), (0, 0));
    ready.signal(1)?;
    assert_eq!(get(&copy), [2, 3]);
    rt.shutdown().map(|()| assert_eq!(drops.load(SeqCst), 1))
}

fn borrowed_memory_is_back_even_after_an_error(lab: &Lab) -> Result<()> {
    let ((rt, [first, second]), mut mine) = (lab.start()?, vec![1u64; 50_000]);
    for round in 2..20 {
        first.borrow_host(&mut mine, |view| {
            add(&first, &first.fetch(&second.full(1, view.len())?)?, view)
        })?;
        assert!(mine.iter().all(|&value| value == round));
    }
    let refused = first.borrow_host(&mut mine, |view| {
        set(&first, 0, view).and(Err::<(), _>(fencework::Error::user("no")))
    });
    assert!(refused.is_err() && mine.iter().all(|&value| value == 0));
    let half = |view: &mut View<u64>| {
        fail(&first, &mut view.slice_mut(..9)?).and(set(&first, 0, &mut view.slice_mut(9..)?))
    };
    assert_fails!(first.borrow_host(&mut mine, half), User, "planted");
    rt.shutdown()
}

fn a_slice_is_adopted_and_borrowed(lab: &Lab) -> Result<()> {
    let (rt, [first, second]) = lab.start()?;
    // As candle's is. On any other thread, it would be another stream.
    let stream = foreign_stream(&first).context().per_thread_stream();
    let mut kept = stream.clone_htod(&[10u64, 20]).unwrap();
    let mut slice = stream.alloc_zeros::<u64>(2).unwrap();
    stream.memcpy_dtod(&kept, &mut slice).unwrap();
    let adopted = first.adopt_cuda(slice)?;
    let (_, done) = first.borrow_cuda(&stream, &mut kept, |view| add(&first, &adopted, view))?;
    let other = foreign_stream(&second);
    if other.context().ordinal() != stream.context().ordinal() {
        assert_fails!(first.borrow_cuda(&other, &mut kept, |_| Ok(())), WrongDevice);
        other.synchronize().unwrap();
    }
    assert_fails!(
        rt.record("step", (), |()| first.follow(&stream)),
        InvalidUse,
        "another library's"
    );
    let far = second.fetch(&adopted)?;
    drop(adopted);
    assert_eq!((stream.clone_dtoh(&kept).unwrap(), get(&far)), (vec![20, 40], vec![10, 20]));
    assert_fails!(Runtime::host(1)?.device(0)?.adopt_cuda(kept), WrongDevice);
    stream.synchronize().unwrap();
    done.wait().and(rt.shutdown())
}

fn a_buffer_is_lent_to_cublas(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let stream = foreign_stream(&device);
    let (blas, a, mut c) = (
        CudaBlas::new(Arc::clone(&stream)).unwrap(),
        device.upload(&[1f32, 2.0, 3.0, 4.0])?,
        device.full(1f32, 4)?,
    );
    let config = GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: 2,
        n: 2,
        k: 2,
        alpha: 1f32,
        lda: 2,
        ldb: 2,
        beta: 1.0,
        ldc: 2,
    };
    // SAFETY: the product is of these arguments, on that stream.
    unsafe {
        a.lend(&stream, |a| c.lend_mut(&stream, |mut c| blas.gemm(config, &a, &a, &mut c)))??
            .unwrap()
    };
    drop(a);
    device.full(9f32, 4)?;
    assert_eq!(get(&c), [8.0, 11.0, 16.0, 23.0]);
    rt.shutdown()
}

fn a_stream_is_held_once_the_fence_is_issued(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (stream, (release, released), (report, reported)) =
        (foreign_stream(&device), channel::<()>(), channel());
    let mut slice = stream.alloc_zeros::<u64>(1).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let borrowed = device.borrow_cuda(&stream, &mut slice, |view| {
                set(&device, 1, view)?.wait()?;
                on_actor(&device, move || _ = released.recv())?;
                report.send(false).unwrap();
                set(&device, 7, view)
            });
            report.send(borrowed.is_ok()).unwrap();
        });
        // While the actor is held, the kernel has no event, and a wait for it would do nothing.
        assert!(
            !reported.recv().unwrap() && reported.recv_timeout(Duration::from_millis(50)).is_err()
        );
        release.send(()).unwrap();
        assert!(reported.recv().unwrap());
    });
    assert_eq!(stream.clone_dtoh(&slice).unwrap(), [7]);
    assert_fails!(fail(&device, &mut device.zeros(1)?)?.hold(&stream), User, "planted");
    rt.shutdown()
}

fn a_tensor_goes_out_and_in_by_dlpack(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let stream = lab.is_cuda().then(|| foreign_stream(&device));
    let number = stream.as_ref().map_or(-1, |stream| stream.cu_stream() as i64);
    // SAFETY: each tensor is given once, and the stream outlives it.
    unsafe {
        let out = || {
            Ok::<NonNull<_>, fencework::Error>(
                device.upload(&[1u64, 2, 3, 4, 5, 6])?.into_dlpack(&[2, 3], number)?,
            )
        };
        assert_fails!(
            device.from_dlpack::<f64>(out()?, number),
            InvalidUse,
            "of u64, and not f64",
            file!()
        );
        let shapeless = out()?;
        const DIMENSIONS_OFFSET: usize = 48;
        shapeless.byte_add(DIMENSIONS_OFFSET).cast::<i32>().write(-1);
        assert_fails!(device.from_dlpack::<u64>(shapeless, number), InvalidUse, "no shape");
        assert_fails!(device.alloc::<u64>(6)?.into_dlpack(&[6], number), Unwritten, "`zeros`");
        assert_fails!(device.zeros::<u64>(5)?.into_dlpack(&[2, 3], number), LengthMismatch);
        assert_eq!(device.memory().live, 0);
        let mut back = device.from_dlpack::<u64>(out()?, number)?;
        set(&device, 0, &mut back.slice_mut(4..)?)?;
        assert_eq!(get(&back), [1, 2, 3, 4, 0, 0]);
    }
    rt.shutdown().map(|()| assert_eq!(device.memory().live, 0))
}

fn the_thread_keeps_its_context(lab: &Lab) -> Result<()> {
    let (rt, [first, second]) = lab.start()?;
    let (_own, before) = (foreign_stream(&first), ctx::get_current().unwrap());
    // SAFETY: the tensor is given once, with the default stream.
    unsafe {
        let tensor = second.zeros::<u64>(2)?.into_dlpack(&[2], 1)?;
        assert_eq!(ctx::get_current().unwrap(), before);
        assert_fails!(second.from_dlpack::<f64>(tensor, 1), InvalidUse, "not f64");
        assert_fails!(
            second.register(vec![0u64; 2])?.into_dlpack(&[2], 1),
            Unsupported,
            "registered"
        );
    }
    assert_eq!(ctx::get_current().unwrap(), before);
    rt.shutdown()
}

fn a_failed_borrow_ends_each_use_or_cancels_it(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    for _ in 0..10 {
        let gate = rt.semaphore(0);
        let (mut running, mut held) = (Fence::default(), Fence::default());
        let function = |view: &mut View<u64>| {
            for value in 0..20 {
                running = set(&device, value, view)?;
            }
            held = set(&device.stream()?.after(gate.at(1)), 99, view)?;
            Err::<(), _>(fencework::Error::user("no"))
        };
        if lab.is_cuda() {
            let stream = foreign_stream(&device);
            let mut slice = stream.alloc_zeros::<u64>(2).unwrap();
            assert_fails!(device.borrow_cuda(&stream, &mut slice, function), User);
        } else {
            assert_fails!(device.borrow_host(&mut [0; 2], function), User);
        }
        assert_eq!(format!("{running:?}"), "Fence(succeeded)");
        gate.signal(1)?;
        assert_fails!(held.wait(), Cancelled);
    }
    rt.shutdown()
}

/// Each use of the slice is behind a semaphore that is signalled only once the borrow has ended.
#[test]
fn a_borrow_that_ends_early_is_prompt_and_leaves_its_memory_alone() -> Result<()> {
    let simulation = Simulation::new(&Shape::Switched.topology(2), 1);
    for (builder, can_stall) in
        [(Runtime::builder().host(2), false), (Runtime::builder().simulated(simulation), true)]
    {
        let rt = builder.stall_timeout(Duration::from_millis(20)).build()?;
        let (first, second, gate) = (rt.device(0)?, rt.device(1)?, rt.semaphore(0));
        let mut mine = [1u64; 4];
        let mut later = Vec::new();
        let mut use_later = |view: &mut View<u64>| {
            later.push(set(&first.stream()?.after(gate.at(1)), 7, view)?);
            later.push(second.copy(view, &mut second.alloc(4)?)?);
            Ok(())
        };

        let refused = first.borrow_host(&mut mine, |view| {
            use_later(view).and(Err::<(), _>(fencework::Error::user("no")))
        });
        assert_fails!(refused, User, "no");
        let panicked = catch_unwind(AssertUnwindSafe(|| {
            first.borrow_host(&mut mine, |view| use_later(view).map(|()| panic!("planted")))
        }));
        assert!(panicked.is_err());
        if can_stall {
            assert_fails!(first.borrow_host(&mut mine, &mut use_later), Stalled, "semaphore");
        }

        gate.signal(1)?;
        for fence in later {
            assert_fails!(fence.wait(), Cancelled, "the borrow of its memory has ended");
        }
        assert_eq!(mine, [1; 4]);
        rt.shutdown()?;
    }
    Ok(())
}

#[test]
fn a_borrow_behind_gated_memory_stalls() -> Result<()> {
    let builder = Runtime::builder().host(1).capacity(4 << 20);
    let rt = builder.stall_timeout(Duration::from_millis(20)).build()?;
    let (device, gate) = (rt.device(0)?, rt.semaphore(0));
    drop(device.stream()?.after(gate.at(1)).zeros::<u8>(4 * MIB)?);
    let source = device.full(7u8, 4 * MIB)?;
    let mut mine = [1u8; 4];
    let copied = device.borrow_host(&mut mine, |view| device.copy(&source.slice(..4)?, view));
    assert_fails!(copied, Stalled, "found room only in memory");
    gate.signal(1)?;
    rt.shutdown().map(|()| assert_eq!(mine, [1; 4]))
}

#[test]
fn a_failed_borrow_gives_a_late_rank_only_the_stall_timeout() -> Result<()> {
    let rt = Runtime::builder().host(2).stall_timeout(Duration::from_millis(20)).build()?;
    let world = rt.world()?;
    let refused = world[0].device().borrow_host(&mut [1u64; 4], |view| {
        world[0].receive(view, 1)?;
        world[0].send(view, 9)
    });
    assert_fails!(refused, OutOfBounds);
    rt.shutdown()
}

#[test]
fn a_panic_in_a_borrow_does_not_wait_for_a_late_rank() -> Result<()> {
    let rt = Runtime::host(2)?;
    let world = rt.world()?;
    let mut mine = [1u64; 4];
    let mut reduced = Fence::default();
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        world[0].device().borrow_host(&mut mine, |view| -> Result<()> {
            reduced = world[0].all_reduce(view, fencework::Reduction::Sum)?;
            panic!("planted")
        })
    }));
    assert!(panicked.is_err());
    assert!(reduced.poll().is_some_and(|outcome| outcome.is_err()));
    rt.shutdown()
}
