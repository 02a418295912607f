//! Which calls spoil a capture that another thread makes in thread-local mode.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use fencework::cudarc::driver::sys::{self, CUresult};
use serde_json::{Value, json};

use crate::calls::{self, Bystander, Observer, Refused};
use crate::gpu::Gpu;

/// Makes each call while another thread has a capture open.
struct Intruder<'a> {
    gpu: &'a Gpu,
    findings: BTreeMap<&'static str, Value>,
}

impl Observer for Intruder<'_> {
    fn observe(&mut self, name: &'static str, call: impl FnOnce() -> u32) -> Result<u32> {
        let gpu = self.gpu;
        let (announce, opened) = channel();
        let (release, released) = channel();
        let (status, capture) = thread::scope(|scope| {
            let capturing = scope.spawn(move || hold_capture(gpu, announce, released));
            // If the other thread has failed instead, joining it gives the cause.
            _ = opened.recv();
            let status = call();
            drop(release);
            (status, capturing.join().expect("the capturing thread does not panic"))
        });
        let end = capture?;
        let finding = json!({
            "call_status": status,
            "end_capture_status": end as u32,
            "spoils": end != CUresult::CUDA_SUCCESS,
        });
        self.findings.insert(name, finding);
        Ok(status)
    }
}

/// Keeps a capture open until the other end of `released` is dropped, and says how it ended.
fn hold_capture(gpu: &Gpu, announce: Sender<()>, released: Receiver<()>) -> Result<CUresult> {
    gpu.context.bind_to_thread()?;
    let (status, graph) = gpu.capture(|| {
        gpu.spin(Duration::ZERO)?;
        announce.send(())?;
        _ = released.recv();
        Ok(())
    })?;
    if status == CUresult::CUDA_SUCCESS {
        // SAFETY: the graph has just been made, and this is its only use.
        unsafe { sys::cuGraphDestroy(graph) }.result()?;
    }
    Ok(status)
}

pub fn spoilers(gpu: &Gpu) -> Result<Value> {
    let bystander = Bystander::new(&gpu.context)?;
    let mut intruder = Intruder { gpu, findings: BTreeMap::new() };
    for sequence in calls::sequences() {
        match sequence(gpu, &bystander, &mut intruder) {
            // The refusal is among the findings.
            Err(error) if error.is::<Refused>() => {}
            outcome => outcome?,
        }
    }
    gpu.context.synchronize()?;
    Ok(json!(intruder.findings))
}
