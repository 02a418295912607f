//! The stand-in itself, driven by a client that we did not write: cudarc's safe API.

use fencework::cudarc::driver::{CudaContext, CudaSlice, LaunchConfig, PushKernelArg};
use fencework::cudarc::nvrtc::compile_ptx;
use fencework_integration::standin::{self, StandIn};

const INCREMENT: &str =
    r#"extern "C" __global__ void increment(unsigned *x, size_t x_len) { x[threadIdx.x]++; }"#;

/// Increments on two streams in turn, and returns what the stand-in complains of.
fn increment_on_two_streams(is_tracked: bool) -> anyhow::Result<(Vec<u32>, Vec<String>)> {
    let standin = StandIn::start(standin::config());
    let context = CudaContext::new(0)?;
    if !is_tracked {
        // SAFETY: the race that this allows is what is being tested for.
        unsafe { context.disable_event_tracking() };
    }
    let streams = [context.new_stream()?, context.new_stream()?];
    let function = context.load_module(compile_ptx(INCREMENT)?)?.load_function("increment")?;
    let mut x: CudaSlice<u32> = streams[0].clone_htod(&[1, 2, 3, 4])?;
    let config = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (4, 1, 1), shared_mem_bytes: 0 };
    for stream in streams.iter().cycle().take(10) {
        // SAFETY: the arguments are the kernel's.
        unsafe { stream.launch_builder(&function).arg(&mut x).arg(&4usize).launch(config) }?;
    }
    let values = streams[0].clone_dtoh(&x)?;
    drop((x, function, streams, context));
    Ok((values, standin.complaints()))
}

#[test]
fn a_correct_client_runs_without_complaint() -> anyhow::Result<()> {
    let (values, mut complaints) = increment_on_two_streams(true)?;
    // cudarc waits for a new slice's events before it has recorded them, which is harmless.
    complaints.retain(|complaint| !complaint.contains("never recorded"));
    assert_eq!((values, complaints), (vec![11, 12, 13, 14], vec![]));
    Ok(())
}

#[test]
fn a_missing_wait_is_a_race_and_a_wrong_result() -> anyhow::Result<()> {
    let (values, complaints) = increment_on_two_streams(false)?;
    assert!(
        complaints[0].contains("no wait orders increment on stream 1 after increment on stream 0"),
        "{complaints:?}"
    );
    assert_ne!(values, [11, 12, 13, 14]);
    Ok(())
}

#[test]
fn breaches_of_the_contract_and_leaks_are_named() -> anyhow::Result<()> {
    use fencework::cudarc::driver::sys;
    let standin = StandIn::start(standin::config());
    let foreign = CudaContext::new(1)?.new_event(None)?;
    let stream = CudaContext::new(0)?.new_stream()?;
    stream.wait(&foreign)?;
    // SAFETY: the stand-in refuses both calls.
    unsafe {
        assert!(sys::cuEventRecord(foreign.cu_event(), stream.cu_stream()).result().is_err());
        assert!(sys::cuMemsetD8Async(1 << 55, 0, 8, stream.cu_stream()).result().is_err());
    }
    let complaints = standin.complaints().join("\n");
    for part in ["never recorded", "different contexts", "is not mapped", "leaked 1 streams"] {
        assert!(complaints.contains(part), "{part} is not in {complaints}");
    }
    Ok(())
}

#[test]
fn a_kernel_that_overruns_its_buffer_is_named() -> anyhow::Result<()> {
    fencework::kernel! {
        fn unguarded(x: &mut [u32]);
        unsafe cuda(threads = x.len(), block = 32) "x[tid] = 5;"
    }
    let standin = StandIn::start(standin::config());
    let device = fencework::Runtime::builder().gpus([0]).build()?.device(0)?;
    unguarded(&device, &mut device.zeros(3)?)?.wait()?;
    assert!(standin.report().violations[0].contains("unguarded wrote outside"));
    Ok(())
}
