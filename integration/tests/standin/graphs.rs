//! What a replay asks of the driver.

use fencework::cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use fencework::cudarc::cublas::{Gemm, GemmConfig};
use fencework::cudarc::driver::{CudaContext, result, sys};
use fencework::{Buffer, ErrorKind, Grid, Result};
use fencework_integration::kernels::{STEP_SOURCE, add, set};
use fencework_integration::lab::Lab;
use fencework_integration::on_cuda;

on_cuda!(
    a_thousand_kernels_take_a_few_calls,
    only_the_nodes_of_a_changing_argument_are_launched,
    cublas_calls_are_captured,
    a_closure_that_cannot_be_captured_still_runs,
    another_library_may_capture_meanwhile,
    dropped_kernels_and_graphs_leave_the_driver,
);

fn calls(lab: &Lab, name: &str) -> u64 {
    lab.standin().report().count(|call| call.contains(name))
}

fn a_thousand_kernels_take_a_few_calls(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut sum = device.zeros(1)?;
    let mut graph = rt.record("sum", &mut sum, |sum| {
        (0..500).try_for_each(|value| {
            let mut term = device.alloc(1)?;
            set(&device, value, &mut term).and_then(|_| add(&device, &term, sum)).map(drop)
        })
    })?;
    graph.replay(&mut sum)?.1.wait()?;
    // The stand-in makes a poller ask a random number of times.
    let (before, polls) = (calls(lab, "cu"), calls(lab, "cuEventQuery"));
    (0..20).try_for_each(|_| graph.replay(&mut sum)?.1.wait())?;
    let (all, polls) = (calls(lab, "cu") - before, calls(lab, "cuEventQuery") - polls);
    assert!(all < 10 * 20 && all - polls <= 2 * 20, "{all} calls, of which {polls} are polls");
    assert_eq!(sum.read()?.wait()?, [21 * 499 * 250]);
    rt.shutdown()
}

fn only_the_nodes_of_a_changing_argument_are_launched(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut sum = device.zeros(1)?;
    let mut graph = rt.record("sum", (&mut sum, 0u64), |(sum, value)| {
        let mut term = device.zeros(1)?;
        (0..100).try_for_each(|_| add(&device, &term, sum).map(drop))?;
        set(&device, value, &mut term)?;
        (0..100).try_for_each(|_| add(&device, &term, sum).map(drop))
    })?;
    let mut costs = |values: &mut dyn Iterator<Item = u64>| -> Result<[u64; 3]> {
        let count = || {
            ["cuLaunchKernel", "cuGraphLaunch", "cuStreamBeginCapture"].map(|name| calls(lab, name))
        };
        let before = count();
        for value in values {
            graph.replay((&mut sum, value))?.1.wait()?;
        }
        Ok(std::array::from_fn(|index| count()[index] - before[index]))
    };
    assert_eq!(costs(&mut (0..3))?[2], 4);
    assert_eq!(costs(&mut (3..13))?, [10, 20, 0]);
    costs(&mut [12; 40].into_iter())?;
    assert_eq!(costs(&mut [12; 10].into_iter())?, [0, 10, 0]);
    assert_eq!(sum.read()?.wait()?, [100 * (78 + 50 * 12)]);
    assert_eq!(lab.standin().report().live["graphs"], 1);
    rt.shutdown()
}

fn cublas_calls_are_captured(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let config = GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: 1,
        n: 1,
        k: 1,
        alpha: 1.0f32,
        lda: 1,
        ldb: 1,
        beta: 0.0,
        ldc: 1,
    };
    let square = |x: Buffer<f32>, _| -> Result<_> {
        let mut y = device.alloc(1)?;
        // SAFETY: the matrices have one element each.
        unsafe {
            device.cuda((&x, y.write_only()), move |cx, (x, mut y)| {
                Ok(cx.blas()?.gemm(config, &x, &x, &mut y)?)
            })
        }?;
        Ok(y)
    };
    let mut x = device.zeros::<f32>(1)?;
    let mut graph =
        rt.record("eighth power", &x, |x| (0..3).try_fold(device.fetch(x)?, square)?.read())?;
    for value in [1.0f32, 2.0, 3.0, 4.0] {
        device.fill(value, &mut x)?;
        assert_eq!(graph.replay(&x)?.0.wait()?, [value.powi(8)]);
    }
    assert_eq!(
        ["cublasGemm", "cuGraphLaunch", "invalidated"].map(|name| calls(lab, name)),
        [6, 3, 0]
    );
    rt.shutdown()
}

fn a_closure_that_cannot_be_captured_still_runs(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (one, mut sum) = (device.full(1, 1)?, device.zeros(1)?);
    let mut graph = rt.record("waits", (&one, &mut sum), |(one, sum)| {
        add(&device, one, sum)?;
        // SAFETY: it touches no buffer.
        unsafe { device.cuda((), |cx, ()| Ok(cx.stream().synchronize()?)) }?;
        add(&device, one, sum).map(drop)
    })?;
    (0..4).try_for_each(|_| graph.replay((&one, &mut sum)).map(drop))?;
    assert_eq!((sum.read()?.wait()?[0], calls(lab, "invalidated")), (8, 1));
    rt.shutdown()
}

fn another_library_may_capture_meanwhile(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let stream = CudaContext::new(0).and_then(|context| context.new_stream()).unwrap();
    // As PyTorch does, which forbids other threads to poll unless they have opted out.
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let mut x = device.alloc(1)?;
    let done = set(&device, 7, &mut x)?;
    assert_eq!(x.read()?.wait()?, [7]);
    let refusals = [device.follow(&stream).map(drop), done.hold(&stream)];
    assert_eq!(refusals.map(|refusal| refusal.unwrap_err().kind()), [ErrorKind::InvalidUse; 2]);
    // SAFETY: the stream is live, and the graph is not used.
    unsafe { result::graph::destroy(result::stream::end_capture(stream.cu_stream()).unwrap()) }
        .unwrap();
    rt.shutdown()
}

fn dropped_kernels_and_graphs_leave_the_driver(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let image = fencework::cudarc::nvrtc::compile_ptx(STEP_SOURCE).unwrap().to_src();
    let mut counter = device.zeros::<u64>(1)?;
    // SAFETY: it is text.
    let load = || unsafe { device.load_kernel(&image, "step") };
    let count = |counter: &mut Buffer<u64>, steps: std::ops::Range<u64>| {
        let kernel = load()?;
        for step in steps {
            // SAFETY: the arguments are the kernel's.
            unsafe { device.launch(&kernel, Grid::threads(1), (step, &mut *counter, 1usize)) }?;
        }
        Ok(())
    };
    for round in 0..30 {
        let gate = rt.semaphore(0);
        let first = 4 * round;
        rt.invoke_after("held", gate.at(1), || count(&mut counter, first..first + 1))?;
        let mut graph =
            rt.record("counts", &mut counter, |cell| count(cell, first + 1..first + 4))?;
        // The held launch and the graph are all that keep their kernels by now.
        load()?;
        gate.signal(1)?;
        graph.replay(&mut counter)?.1.wait()?;
    }
    assert_eq!(counter.read()?.wait()?, [120]);
    let live = lab.standin().report().live;
    assert!(live["modules"] < 10 && calls(lab, "cuGraphExecDestroy") > 25, "{live:?}");
    rt.shutdown()
}
