//! How late fencework sees a kernel's end on the first GPU, beside a thread that launches the same
//! kernel and synchronises its stream. On the stand-in its timings mean nothing.

use std::time::{Duration, Instant};

use anyhow::Result;
use fencework::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use fencework::cudarc::nvrtc::Ptx;
use fencework::{Grid, Runtime};
use fencework_devices::cuda;
use fencework_integration::kernels::SPIN_SOURCE;
use fencework_integration::standin;
use fencework_integration::statistics::median;

const KERNEL_MICROS: [u64; 5] = [0, 20, 200, 2000, 20_000];
const ROUNDS: u32 = 51;

/// The microseconds by which launching and waiting takes longer than the kernel itself.
fn excess(kernel: Duration, launch_and_wait: impl FnOnce(u64) -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    launch_and_wait(kernel.as_nanos() as u64)?;
    Ok(start.elapsed().saturating_sub(kernel).as_secs_f64() * 1e6)
}

fn main() -> Result<()> {
    let runtime = Runtime::builder().gpus([0]).build()?;
    let device = runtime.device(0)?;
    let image = cuda::compile("spin", SPIN_SOURCE, cuda::gpus()?[0].architecture)?;
    // SAFETY: the image is NVRTC's.
    let our_kernel = unsafe { device.load_kernel(&image, "spin") }?;
    let context = CudaContext::new(0)?;
    let raw_kernel = context.load_module(Ptx::from_binary(image))?.load_function("spin")?;
    let stream = context.new_stream()?;

    let ours = |nanoseconds: u64| {
        // SAFETY: the argument is the kernel's.
        let fence = unsafe { device.launch(&our_kernel, Grid::threads(1).block(1), nanoseconds) }?;
        Ok(fence.wait()?)
    };
    let raw = |nanoseconds: u64| {
        let one = (1, 1, 1);
        let config = LaunchConfig { grid_dim: one, block_dim: one, shared_mem_bytes: 0 };
        // SAFETY: the argument is the kernel's.
        unsafe { stream.launch_builder(&raw_kernel).arg(&nanoseconds).launch(config) }?;
        Ok(stream.synchronize()?)
    };

    println!(
        "| A kernel on {}, µs | fencework adds | The driver adds | Late by |",
        device.info().name
    );
    println!("|--:|--:|--:|--:|");
    for micros in KERNEL_MICROS {
        let mut rounds = Vec::new();
        for round in 0..ROUNDS {
            // The lengths differ by up to a quarter, so that they do not keep step with any polling.
            let kernel = Duration::from_micros(micros) * (4 * ROUNDS + round) / (4 * ROUNDS);
            rounds.push([excess(kernel, ours)?, excess(kernel, raw)?]);
        }
        let [ours, raw] = [0, 1].map(|who| median(rounds.iter().map(|round| round[who])));
        println!("| {micros} | {ours:.1} | {raw:.1} | {:.1} |", ours - raw);
    }
    if standin::injected_report().is_some() {
        println!("This is the stand-in: these times say nothing about a GPU.");
    }
    Ok(runtime.shutdown()?)
}
