//! `fencework topo`.

mod measure;
mod picture;
mod report;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fencework::sim::Simulation;
use fencework::topology::{Space, Topology};
use fencework::{Runtime, user_file};

use crate::size;

/// The size of copy whose routes are shown by default.
pub const LARGE_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// NCCL or RCCL topology XML, or the output of `nvidia-smi topo -m`; `-` is standard input [default: this machine]
    file: Option<PathBuf>,
    /// Draw the machine in this file
    #[arg(long, value_name = "OUT")]
    svg: Option<PathBuf>,
    /// Time a copy between each pair, in simulated time for a file
    #[arg(long)]
    measure: bool,
    /// The size of the copies to route and to time
    #[arg(long, default_value = "256MiB", value_parser = size::parse)]
    bytes: u64,
    /// Use so many devices of this machine, which are host devices if it has no GPU
    #[arg(long, conflicts_with = "file")]
    devices: Option<usize>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(options.bytes > 0, "--bytes must be at least 1");
    if let (Some(file), Some(picture)) = (&options.file, &options.svg) {
        crate::check_apart(file, picture)?;
    }
    let (topology, runtime) = match options.file.as_deref() {
        Some(file) => {
            let topology = read(file)?;
            let simulation = Simulation::new(&topology, 0).timed(|_| Duration::ZERO).without_data();
            let runtime = options.measure.then(|| Runtime::builder().simulated(simulation).build());
            (topology, runtime.transpose()?)
        }
        None => {
            let runtime = Runtime::builder().detect(options.devices).build()?;
            (runtime.topology().clone(), Some(runtime))
        }
    };
    let measured = runtime
        .as_ref()
        .filter(|_| options.measure)
        .map(|runtime| measure::all_pairs(runtime, options.bytes));
    let machine = Machine {
        topology: &topology,
        bytes: options.bytes,
        is_file: options.file.is_some(),
        measured: measured.transpose()?,
    };
    runtime.map(Runtime::shutdown).transpose()?;
    if let Some(path) = &options.svg {
        user_file::write(path, picture::draw(&machine).to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let text =
        if options.json { format!("{}\n", report::json(&machine)) } else { report::text(&machine) };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn read(file: &Path) -> Result<Topology> {
    match file.to_str() {
        Some("-") => Topology::from_reader(io::stdin()).context("standard input"),
        _ => Ok(Topology::read(file)?),
    }
}

/// What there is to show.
struct Machine<'a> {
    topology: &'a Topology,
    bytes: u64,
    is_file: bool,
    measured: Option<measure::Measured>,
}

impl Machine<'_> {
    /// They are the first devices, since the command never mixes them with host devices.
    fn gpus(&self) -> usize {
        self.topology.devices().iter().filter(|device| device.space != Space::Host).count()
    }

    /// A table has no speeds, so those of its machine are only assumed.
    fn is_table(&self) -> bool {
        self.is_file && self.topology.devices().iter().all(|gpu| gpu.bus_id.is_none())
    }

    fn title(&self) -> String {
        let first = &self.topology.devices()[0].name;
        let is_uniform = self.topology.devices().iter().all(|device| device.name == *first);
        match self.gpus() {
            0 => "No GPU".into(),
            count if is_uniform && first != "GPU" => format!("{count} x {first}"),
            1 => "1 GPU".into(),
            count => format!("{count} GPUs"),
        }
    }

    fn size(&self) -> String {
        bytesize::ByteSize(self.bytes).display().iec().to_string().replace(".0 ", " ")
    }
}

fn gigabytes(bytes_per_second: f64) -> String {
    format!("{:.1}", bytes_per_second / 1e9)
}
