//! Asks the raw driver what its calls cost and how they behave, and prints the findings as JSON.
//!
//! No probe starts a runtime, so they work even where fencework does not. None takes managed
//! memory, and every kernel ends by itself. On the stand-in, the findings mean nothing.

mod calls;
mod capture;
mod costs;
mod gpu;
mod machine;
mod memory;
mod waits;

use std::time::Duration;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use gpu::Gpu;

#[derive(Clone, Copy, ValueEnum)]
enum Probe {
    /// The libraries' versions, and each GPU's memory and attributes
    Machine,
    /// The cost of a launch, a record, a wait, a query, a graph's launch and its instantiation
    Costs,
    /// How many launches fit behind a long kernel before one blocks
    Queue,
    /// Which memory, module and cuBLAS calls wait for a long kernel
    Waits,
    /// The cost of mapping 4 GiB with handles of 2, 32 and 128 MiB
    Mapping,
    /// The device memory that a context and a cuBLAS handle take
    Footprint,
    /// Whether two vectors that share a page can both be registered
    Registering,
    /// Which calls from another thread spoil a thread-local capture
    Capture,
}

/// Probes the first GPU, which should be idle.
#[derive(Parser)]
struct Options {
    probe: Probe,
    /// How long the long kernel runs
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..=1000))]
    kernel_millis: u64,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let long = Duration::from_millis(options.kernel_millis);
    let findings = match options.probe {
        Probe::Machine => machine::describe(),
        Probe::Costs => costs::of_calls(&Gpu::open()?),
        Probe::Queue => waits::queue_depth(&Gpu::open()?, long),
        Probe::Waits => waits::of_calls(&Gpu::open()?, long),
        Probe::Mapping => memory::mapping_costs(),
        Probe::Footprint => memory::footprints(),
        Probe::Registering => memory::register_neighbours(),
        Probe::Capture => capture::spoilers(&Gpu::open()?),
    }?;
    println!("{findings}");
    Ok(())
}
