//! The `fencework` command.

use std::io::{self, Write};

use clap::{Parser, Subcommand};
use fencework::Runtime;

/// Tools for programs that use fencework.
#[derive(Parser)]
#[command(name = "fencework", version)]
struct Options {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices that `Runtime::from_env` gives here, and how copies reach them
    Devices,
}

fn list_devices() -> anyhow::Result<()> {
    let (runtime, mut out) = (Runtime::from_env()?, io::stdout().lock());
    for device in runtime.devices() {
        let (index, capacity) = (device.index(), device.memory().capacity >> 20);
        writeln!(
            out,
            "device {index}: {}, {} backend, capacity {capacity} MiB",
            device.info().name,
            device.backend()
        )?;
        for source in (0..runtime.devices().len()).filter(|&source| source != index) {
            writeln!(
                out,
                "  copies from device {source} are {}",
                runtime.topology().route(source, index)
            )?;
        }
    }
    Ok(runtime.shutdown()?)
}

fn main() -> anyhow::Result<()> {
    match Options::parse().command {
        Command::Devices => list_devices(),
    }
}
