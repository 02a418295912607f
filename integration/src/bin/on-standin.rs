//! Runs any command with the stand-in in the place of NVIDIA's libraries, and fails if the
//! stand-in complains.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fencework_integration::standin::{self, COMPLAINT, Config};

/// Runs a command on stand-in GPUs.
#[derive(Parser)]
struct Options {
    /// How many GPUs there are
    #[arg(long, default_value_t = 2)]
    gpus: usize,
    /// Take the GPUs, their links and the PCIe tree from a topology file
    #[arg(long, conflicts_with = "gpus")]
    topology: Option<PathBuf>,
    /// The memory of each GPU, in GiB
    #[arg(long, default_value_t = 16)]
    gibibytes: u16,
    /// Give them no peer access
    #[arg(long)]
    no_peer_access: bool,
    /// Shuffles the order in which work runs
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

fn main() -> Result<()> {
    let Options { gpus, topology, gibibytes, no_peer_access, seed, command: words } =
        Options::parse();
    let config = Config {
        gpus,
        topology,
        memory_bytes: u64::from(gibibytes) << 30,
        peer_access: !no_peer_access,
        seed: Some(seed),
        ..standin::config()
    };
    let mut command = Command::new(&words[0]);
    let _sysfs = config
        .topology
        .as_ref()
        .map(|file| standin::inject_sysfs(&mut command, file))
        .transpose()?;
    standin::inject(command.args(&words[1..]).stderr(Stdio::piped()), &config);
    let mut child = command.spawn().with_context(|| format!("cannot start {}", words[0]))?;
    let mut complaints = 0;
    for line in BufReader::new(child.stderr.take().context("it is piped")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        complaints += usize::from(line.contains(COMPLAINT));
        eprintln!("{line}");
    }
    let status = child.wait()?;
    ensure!(complaints == 0, "the stand-in complained {complaints} times");
    ensure!(status.success(), "{} ended with {status}", words[0]);
    Ok(())
}
