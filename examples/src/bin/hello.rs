//! Copies a buffer between two devices and scales it. It runs on GPUs, or without any.

use fencework::{Result, Runtime, kernel};

kernel! {
    fn scale(k: f32, x: &mut [f32]);
    host { x.iter_mut().for_each(|v| *v *= k) }
    unsafe cuda(threads = x.len()) "if (tid < x_len) x[tid] *= k;"
}

fn main() -> Result<()> {
    let rt = Runtime::builder().detect(2).build()?;
    let (d0, d1) = (rt.device(0)?, rt.device(1)?);

    // Each of these calls returns at once. The borrows say what must wait for what.
    let a = d0.upload(vec![1.0f32, 2.0, 3.0])?;
    let mut b = d1.alloc::<f32>(3)?;
    d1.copy(&a, &mut b)?;
    // Safe, though the copy may not have started: the memory is reused only after it.
    drop(a);
    scale(&d1, 0.5, &mut b)?;

    // The only wait, and it covers only what `b` depends on.
    let result = b.read()?.wait()?;
    println!("{result:?}");
    assert_eq!(result, [0.5, 1.0, 1.5]);

    // Returns any failure that no wait has seen.
    rt.shutdown()
}
