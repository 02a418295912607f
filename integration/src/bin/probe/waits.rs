//! Which calls block while a long kernel runs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use crate::calls::{self, Bystander, Observer};
use crate::gpu::Gpu;

/// A queue that takes so many launches is taken to have no limit.
const LAUNCHES_MAX: u32 = 100_000;

/// How many launches the stream takes behind the long kernel, and how long the next blocks, if it does.
pub fn queue_depth(gpu: &Gpu, long: Duration) -> Result<Value> {
    gpu.spin(long)?;
    let kernel_end = Instant::now() + long;
    let mut launches = 0;
    let mut blocked = None;
    while blocked.is_none() && launches < LAUNCHES_MAX && Instant::now() < kernel_end {
        let start = Instant::now();
        gpu.spin(Duration::ZERO)?;
        let time = start.elapsed();
        if time > long / 4 {
            blocked = Some(time.as_secs_f64());
        } else {
            launches += 1;
        }
    }
    gpu.stream.synchronize()?;
    Ok(json!({
        "kernel_seconds": long.as_secs_f64(),
        "launches_that_did_not_block": launches,
        "next_launch_blocked_seconds": blocked,
    }))
}

/// Times each call behind a kernel that has most of its time left.
struct Stopwatch<'a> {
    gpu: &'a Gpu,
    long: Duration,
    launched: Option<Instant>,
    findings: BTreeMap<&'static str, Value>,
}

impl Observer for Stopwatch<'_> {
    fn observe(&mut self, name: &'static str, call: impl FnOnce() -> u32) -> Result<u32> {
        // Most calls return at once, so one kernel serves many of them.
        let launched = match self.launched {
            Some(launched) if launched.elapsed() < self.long / 4 => launched,
            _ => {
                self.gpu.stream.synchronize()?;
                let launched = Instant::now();
                self.gpu.spin(self.long)?;
                *self.launched.insert(launched)
            }
        };
        let start = Instant::now();
        let status = call();
        let seconds = start.elapsed().as_secs_f64();
        // The two clocks may differ a little.
        let has_outlasted = launched.elapsed() >= self.long.mul_f64(0.95);
        self.findings.insert(name, json!({"seconds": seconds, "outlasted_kernel": has_outlasted}));
        Ok(status)
    }
}

/// Makes every call twice, since a first one may also load a library or a module.
pub fn of_calls(gpu: &Gpu, long: Duration) -> Result<Value> {
    let bystander = Bystander::new(&gpu.context)?;
    let round = || {
        let mut stopwatch = Stopwatch { gpu, long, launched: None, findings: BTreeMap::new() };
        for sequence in calls::sequences() {
            sequence(gpu, &bystander, &mut stopwatch)?;
        }
        gpu.stream.synchronize()?;
        anyhow::Ok(stopwatch.findings)
    };
    Ok(json!({"kernel_seconds": long.as_secs_f64(), "first": round()?, "again": round()?}))
}
