//! A library that answers as the CUDA driver, NVML, NVRTC, cuBLAS and NCCL do, so that the unchanged CUDA
//! backend runs on a machine without a GPU.
//!
//! Kernels' CUDA C is compiled for the CPU. Work runs only when the host asks after it, as late and
//! as far out of order as its waits allow. Whatever NVIDIA's documents forbid, and any two uses of
//! memory that no wait orders, go into the [`Report`]. It is evidence, not proof: it has no real
//! concurrency, and its timings mean nothing.

#![allow(non_snake_case, reason = "the names are NVIDIA's")]
#![allow(
    clippy::missing_safety_doc,
    clippy::undocumented_unsafe_blocks,
    unsafe_op_in_unsafe_fn,
    reason = "each entry point has NVIDIA's contract: its pointers are valid as the header says"
)]

mod compiler;
mod control;
mod cublas;
mod curand;
mod driver;
mod hardware;
mod location;
mod machine;
mod memory;
mod nvml;
mod nvrtc;
mod task;
mod wire;

pub use control::{COMPLAINT, CONFIG_VARIABLE, Command, Config, Fault, MemoryLimits, Report};
pub use hardware::{bus_id, write_sysfs};
pub use location::library_path;
