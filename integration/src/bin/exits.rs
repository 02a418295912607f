//! Ends a process that has used cuBLAS and has work pending on the first GPU, without `shutdown`.
//!
//! NVIDIA's libraries tear themselves down at exit, so the check is that this ends with success.

use std::{mem, process};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use fencework::cudarc::cublas::{Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N};
use fencework::{Buffer, Device, Runtime};
use fencework_integration::kernels::step;

const PENDING_LAUNCHES: u64 = 1000;

#[derive(Clone, Copy, ValueEnum)]
enum Way {
    /// The last handle is a buffer, so the runtime stops in the background
    BufferLast,
    /// No handle is ever dropped
    NeverDropped,
    /// `process::exit` is called while all handles are live
    Exit,
}

#[derive(Parser)]
struct Options {
    way: Way,
}

fn square(device: &Device, number: f32) -> Result<Buffer<f32>> {
    let config = GemmConfig {
        transa: CUBLAS_OP_N,
        transb: CUBLAS_OP_N,
        m: 1,
        n: 1,
        k: 1,
        alpha: 1.0,
        lda: 1,
        ldb: 1,
        beta: 0.0,
        ldc: 1,
    };
    let factor = device.full(number, 1)?;
    let mut product = device.alloc(1)?;
    // SAFETY: the sizes are the buffers'.
    unsafe {
        device.cuda((&factor, product.write_only()), move |call, (factor, mut product)| {
            Ok(call.blas()?.gemm(config, &factor, &factor, &mut product)?)
        })
    }?;
    Ok(product)
}

fn main() -> Result<()> {
    let way = Options::parse().way;
    let device = Runtime::builder().gpus([0]).build()?.device(0)?;
    let product = square(&device, 3.0)?.read()?.wait()?;
    ensure!(product == [9.0], "WRONG: cuBLAS gave {product:?}");

    let mut counter = device.zeros(1)?;
    // The first launch compiles the kernel, and the exit should meet launches and not that.
    step(&device, 0, &mut counter)?.wait()?;
    for expected in 1..=PENDING_LAUNCHES {
        step(&device, expected, &mut counter)?;
    }
    match way {
        Way::BufferLast => {
            drop(device);
            drop(counter);
        }
        Way::NeverDropped => mem::forget((device, counter)),
        Way::Exit => process::exit(0),
    }
    Ok(())
}
