//! The other ways in which users submit work, each timed as `scheduling`'s are.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fencework::{Backend, Buffer, Device, Fence, Runtime};
use fencework_integration::kernels::step;

use crate::scheduling::{cells, check};

/// Calls `submit` with the first of each `stride` of `n` steps, and checks that all were made.
fn chain(
    device: &Device,
    n: u64,
    stride: u64,
    submit: impl Fn(u64, &mut Buffer<u64>) -> fencework::Result<Fence>,
) -> Result<Duration> {
    let mut counter = cells(device, [0])?.remove(0);
    let (start, mut last) = (Instant::now(), Fence::default());
    for round in 0..n / stride {
        last = submit(round * stride, &mut counter)?;
    }
    last.wait()?;
    let time = start.elapsed();
    check(&counter, n - n % stride).map(|()| time)
}

pub fn closures(device: &Device, n: u64) -> Result<Duration> {
    chain(device, n, 1, |round, counter| {
        device.host(counter, move |counter| counter[0] += u64::from(counter[0] == round))
    })
}

pub fn invocations(runtime: &Runtime, n: u64) -> Result<Duration> {
    let device = &runtime.devices()[0];
    chain(device, n, 4, |first, counter| {
        let steps =
            || (first..first + 4).try_for_each(|round| step(device, round, counter).map(drop));
        Ok(runtime.invoke("steps", steps)?.1)
    })
}

pub fn streams(device: &Device, n: u64) -> Result<Duration> {
    let streams = [device.stream()?, device.stream()?];
    chain(device, n, 1, |round, counter| step(&streams[round as usize % 2], round, counter))
}

pub fn threads(device: &Device, n: u64) -> Result<Duration> {
    let start = Instant::now();
    std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| {
            scope.spawn(|| chain(device, n / 4, 1, |round, counter| step(device, round, counter)))
        });
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().expect("no thread panics").map(drop))
    })?;
    Ok(start.elapsed())
}

pub fn readback(device: &Device, n: u64, bytes: usize) -> Result<Duration> {
    let (data, mut time) = (Vec::from_iter((0..bytes).map(|index| index as u8)), Duration::ZERO);
    for _ in 0..n {
        let start = Instant::now();
        let found = device.upload(&data)?.read()?.wait()?;
        time += start.elapsed();
        ensure!(
            found == data || device.backend() == Backend::Simulated,
            "WRONG: the bytes came back changed"
        );
    }
    Ok(time)
}
