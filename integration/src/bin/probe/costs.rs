//! What the calls of a steady step cost the thread that makes them.

use std::ptr;
use std::time::{Duration, Instant};

use anyhow::Result;
use fencework::cudarc::driver::sys::{self, CUevent_flags, CUresult};
use fencework_integration::statistics::median;
use serde_json::{Value, json};

use crate::gpu::Gpu;

const ROUNDS: usize = 21;
/// Few enough to fit the driver's queue, so that no call blocks.
const BURST: u32 = 200;

/// The median nanoseconds of a call, in rounds of `calls` that each start on an idle GPU.
fn nanoseconds(gpu: &Gpu, calls: u32, call: impl FnMut() -> Result<()>) -> Result<f64> {
    nanoseconds_after(gpu, || Ok(()), calls, call)
}

/// As [`nanoseconds`], with `prepare` before each round.
fn nanoseconds_after(
    gpu: &Gpu,
    prepare: impl Fn() -> Result<()>,
    calls: u32,
    mut call: impl FnMut() -> Result<()>,
) -> Result<f64> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        prepare()?;
        let start = Instant::now();
        for _ in 0..calls {
            call()?;
        }
        rounds.push(start.elapsed().as_nanos() as f64 / f64::from(calls));
        gpu.context.synchronize()?;
    }
    Ok(median(rounds))
}

pub fn of_calls(gpu: &Gpu) -> Result<Value> {
    let launch = nanoseconds(gpu, BURST, || gpu.spin(Duration::ZERO))?;
    let awaited_launch = nanoseconds(gpu, BURST, || {
        gpu.spin(Duration::ZERO)?;
        // SAFETY: the stream is live.
        Ok(unsafe { sys::cuStreamSynchronize(gpu.stream.cu_stream()) }.result()?)
    })?;
    let graphs = [1, 100, 1000].map(|kernels| of_graph(gpu, kernels));
    Ok(json!({
        "launch_ns": launch,
        "launch_and_synchronise_ns": awaited_launch,
        "events": of_events(gpu)?,
        "graphs": graphs.into_iter().collect::<Result<Vec<_>>>()?,
    }))
}

fn of_events(gpu: &Gpu) -> Result<Value> {
    let owned_event = gpu.context.new_event(Some(CUevent_flags::CU_EVENT_DISABLE_TIMING))?;
    let waiter = gpu.context.new_stream()?;
    let event = owned_event.cu_event();
    // SAFETY: the event and both streams are live, and of the current context.
    unsafe {
        let record = || Ok(sys::cuEventRecord(event, gpu.stream.cu_stream()).result()?);
        let wait = || Ok(sys::cuStreamWaitEvent(waiter.cu_stream(), event, 0).result()?);
        let query = || match sys::cuEventQuery(event) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(()),
            status => Ok(status.result()?),
        };
        // The driver may do less for an event that it knows to be complete.
        let make_pending = || {
            gpu.spin(Duration::from_millis(5))?;
            record()
        };
        Ok(json!({
            "record_ns": nanoseconds(gpu, BURST, record)?,
            "wait_for_complete_ns": nanoseconds(gpu, BURST, wait)?,
            "query_of_complete_ns": nanoseconds(gpu, BURST, query)?,
            "wait_for_pending_ns": nanoseconds_after(gpu, make_pending, BURST, wait)?,
            "query_of_pending_ns": nanoseconds_after(gpu, make_pending, BURST, query)?,
        }))
    }
}

/// The costs of a graph that is a chain of so many kernels.
fn of_graph(gpu: &Gpu, kernels: usize) -> Result<Value> {
    let (status, graph) =
        gpu.capture(|| (0..kernels).try_for_each(|_| gpu.spin(Duration::ZERO)))?;
    status.result()?;
    let mut executables = Vec::new();
    // SAFETY: each handle is used only before it is destroyed, and the GPU is idle by then.
    unsafe {
        let instantiate = nanoseconds(gpu, 1, || {
            let mut executable = ptr::null_mut();
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
            executables.push(executable);
            Ok(())
        })?;
        let launch = nanoseconds(gpu, 1, || {
            Ok(sys::cuGraphLaunch(executables[0], gpu.stream.cu_stream()).result()?)
        })?;
        for executable in executables {
            sys::cuGraphExecDestroy(executable).result()?;
        }
        sys::cuGraphDestroy(graph).result()?;
        Ok(json!({"kernels": kernels, "instantiate_ns": instantiate, "launch_ns": launch}))
    }
}
