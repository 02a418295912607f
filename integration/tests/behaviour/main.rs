//! What users are promised, tested once for every backend. These tests also run on real GPUs.

mod batches;
mod buffers;
mod conformance;
mod deadlocks;
mod failure;
mod feeds;
mod fences;
mod files;
mod forging;
mod graph_memory;
mod graphs;
mod groups;
mod hosting;
mod interop;
mod invocations;
mod kinds;
mod launches;
mod limits;
mod managed;
mod memory;
mod misuse;
mod order;
mod pages;
mod pipelines;
mod ranks;
mod recording;
mod reuse;
mod semaphores;
mod stalls;
mod traces;
mod transfers;

/// What most tests import.
mod prelude {
    pub use std::sync::Arc;
    pub use std::time::Duration;

    pub use fencework::{Buffer, Element, Fence, MemoryKind, Queue, Result, Runtime, View};
    pub use fencework_integration::kernels::*;
    pub use fencework_integration::lab::{Hold, Lab};
    pub use fencework_integration::{assert_fails, on_cuda, on_every_backend};

    pub const KIB: usize = 1 << 10;
    pub const MIB: usize = 1 << 20;

    #[track_caller]
    pub fn get<T: Element>(view: &View<T>) -> Vec<T> {
        view.read().unwrap().wait().unwrap()
    }

    /// An operation that fails by itself, with "planted", and was to update `target`.
    #[track_caller]
    pub fn fail(queue: &Queue, target: &mut View<u64>) -> Result<Fence> {
        closure(queue, target, || Err("planted".into()))
    }

    /// Runs `body` on the device's actor.
    #[track_caller]
    pub fn on_actor(queue: &Queue, body: impl FnOnce() + Send + 'static) -> Result<Fence> {
        let mut body = Some(body);
        closure(queue, (), move || {
            body.take().expect("it runs once")();
            Ok(())
        })
    }
}
