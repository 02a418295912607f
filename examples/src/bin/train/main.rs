//! Trains a small byte-level language model on a text file, data-parallel over the devices.
//!
//! Each rank holds the weights and takes its share of the batch. A layer's gradient is summed over the
//! ranks while the backward pass goes on. The ranks are threads or, under `mpirun`, `torchrun` or
//! `srun`, processes. Nothing here waits, except to print.

mod kernels;
mod model;

use std::collections::VecDeque;
use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Parser;
use fencework::topology::Topology;
use fencework::{
    Buffer, Group, Readback, Reduction, Result, Runtime, Variable, View, holds_buffers, user_file,
};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use model::{CONTEXT, PARAMETERS};

/// Rows in each step, however many devices share them.
const BATCH: usize = 128;
const LEARNING_RATE: f32 = 0.004;
/// How many steps the printed loss lags behind, so that printing never drains the devices.
const PRINT_LAG: usize = 16;
const SAMPLE_BYTES: usize = 200;

/// Trains a byte-level language model, data-parallel over the devices.
#[derive(Parser)]
struct Options {
    /// The text to learn [default: fencework's README]
    file: Option<PathBuf>,
    /// How many devices share each batch [default: every GPU, or one host device]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=BATCH as i64))]
    devices: Option<u32>,
    /// Simulate the machine that this topology file describes
    #[arg(long, value_name = "TOPOLOGY", conflicts_with = "devices")]
    simulate: Option<PathBuf>,
    /// How many batches to train on
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// Record the step once, and replay it
    #[arg(long)]
    graph: bool,
    /// End with a line of JSON
    #[arg(long)]
    json: bool,
}

/// One rank's copy of the weights, and of the optimiser's state.
struct Replica {
    world: Group,
    weights: Buffer<f32>,
    gradient: Buffer<f32>,
    mean: Buffer<f32>,
    variance: Buffer<f32>,
}

holds_buffers!(Replica { weights, gradient, mean, variance });

/// It falls to half over the run.
fn learning_rate(number: u32, steps: u32) -> f32 {
    LEARNING_RATE * (1.0 - 0.5 * number as f32 / steps as f32)
}

/// Submits one step, and returns a read of each row's part of the loss.
fn step(
    Replica { world, weights, gradient, mean, variance }: &mut Replica,
    windows: &View<u8>,
    rate: Variable<f32>,
    number: Variable<u32>,
) -> Result<Readback<f32>> {
    let (device, scale) = (world.device(), 1.0 / BATCH as f32);
    let own = model::loss_and_gradient(&device, weights, windows, scale, gradient, |bucket| {
        world.all_reduce(bucket, Reduction::Sum).map(drop)
    })?;
    kernels::adam(
        &device,
        rate,
        number.map(|number| number as f32),
        gradient,
        mean,
        variance,
        weights,
    )?;
    let mut losses = device.alloc(BATCH)?;
    world.all_gather_into(&own, &mut losses)?;
    losses.read()
}

/// Continues `prompt`, drawing each byte from what the model predicts.
fn sample(replica: &Replica, prompt: &[u8], random: &mut fastrand::Rng) -> Result<String> {
    const TEMPERATURE: f32 = 0.6;
    let (device, mut text) = (replica.world.device(), prompt.to_vec());
    while text.len() < SAMPLE_BYTES {
        let context = device.upload(&text[text.len() - CONTEXT..])?;
        let logits = model::predict(&device, &replica.weights, &context)?.read()?.wait()?;
        // The largest score after adding Gumbel noise is a draw from the softmax.
        let scores = logits.iter().map(|logit| logit / TEMPERATURE - (-random.f32().ln()).ln());
        text.extend(
            (0..=u8::MAX).zip(scores).max_by(|a, b| a.1.total_cmp(&b.1)).map(|(byte, _)| byte),
        );
    }
    // The model may write anything, and a terminal obeys control characters.
    Ok(String::from_utf8_lossy(&text).replace(|letter: char| letter.is_control(), " "))
}

fn read_text(file: Option<&PathBuf>) -> anyhow::Result<Vec<u8>> {
    let Some(file) = file else { return Ok(include_bytes!("../../../../README.md").into()) };
    let text = user_file::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(!text.is_empty(), "{} is empty", file.display());
    ensure!(
        text.len() > CONTEXT,
        "{} has {} bytes, and training needs more than {CONTEXT}",
        file.display(),
        text.len()
    );
    Ok(text)
}

/// One rank's whole run. The first rank prints, and returns a summary.
fn train(
    rt: &Runtime,
    world: Group,
    options: &Options,
    text: &[u8],
) -> Result<Option<serde_json::Value>> {
    let (device, rows, is_first) =
        (world.device(), world.share(BATCH, world.rank()), world.rank() == 0);
    // All ranks draw the same numbers.
    let mut random = fastrand::Rng::with_seed(1);
    let mut replica = Replica {
        world: world.clone(),
        weights: device.upload(model::initial_weights(&mut random))?,
        gradient: device.alloc(PARAMETERS)?,
        mean: device.zeros(PARAMETERS)?,
        variance: device.zeros(PARAMETERS)?,
    };

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} steps, {msg}, {eta} left");
    let progress =
        if is_first { ProgressBar::new(options.steps.into()) } else { ProgressBar::hidden() };
    progress.set_style(style.expect("the template is valid"));
    let (mut unread, mut first_loss, mut last_loss) = (VecDeque::new(), None, 0.0);
    let mut graph = None;
    for number in 1..=options.steps {
        let batch: Vec<_> =
            (0..BATCH).map(|_| &text[random.usize(..text.len() - CONTEXT)..][..=CONTEXT]).collect();
        let batch = device.upload(batch[rows.clone()].concat())?;
        let rate = learning_rate(number, options.steps);
        if options.graph && graph.is_none() {
            let example = (&mut replica, &batch, rate, number);
            graph = Some(rt.record("step", example, |(replica, batch, rate, number)| {
                step(replica, batch, rate, number)
            })?);
        }
        let losses = match &mut graph {
            Some(graph) => graph.replay((&mut replica, &batch, rate, number))?.0,
            None => step(&mut replica, &batch, rate.into(), number.into())?,
        };
        unread.push_back((number, losses));

        let lag = if number < options.steps { PRINT_LAG } else { 0 };
        for (number, losses) in unread.drain(..unread.len().saturating_sub(lag)) {
            last_loss = losses.wait()?.iter().sum::<f32>();
            first_loss.get_or_insert(last_loss);
            progress.set_message(format!("loss {last_loss:.3}"));
            progress.inc(1);
            let is_due =
                number == 1 || number == options.steps || number % options.steps.div_ceil(10) == 0;
            if is_first && is_due {
                progress.suspend(|| writeln!(stdout(), "step {number:>6}  loss {last_loss:.4}"))?;
            }
        }
    }
    progress.finish_and_clear();

    let (own, mut memory) = (device.memory(), device.alloc::<u64>(2 * world.size())?);
    world.all_gather_into(&device.upload(&[own.peak_live, own.reserved])?, &mut memory)?;
    let memory = memory.read()?.wait()?;
    let memory = memory.as_chunks::<2>().0;
    if !is_first {
        return Ok(None);
    }
    for (rank, &[live, reserved]) in memory.iter().enumerate() {
        writeln!(
            stdout(),
            "device {rank}: peak {} live, in {} reserved",
            HumanBytes(live),
            HumanBytes(reserved)
        )?;
    }
    writeln!(stdout(), "sample: {}", sample(&replica, &text[..CONTEXT], &mut random)?)?;
    Ok(Some(serde_json::json!({
        "backend": device.backend().to_string(),
        "devices": world.size(),
        "first_loss": first_loss,
        "last_loss": last_loss,
        "peak_bytes": Vec::from_iter(memory.iter().map(|[live, _]| live)),
        "reserved_bytes": Vec::from_iter(memory.iter().map(|[_, reserved]| reserved)),
    })))
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let text = read_text(options.file.as_ref())?;
    let rt = match &options.simulate {
        Some(machine) => Runtime::simulated(&Topology::read(machine)?, 1)?,
        None => Runtime::builder().detect(options.devices.map(|count| count as usize)).build()?,
    };
    let summaries = rt.ranks(|world| train(&rt, world, &options, &text))?;
    rt.shutdown()?;
    if let Some(summary) = summaries[0].as_ref().filter(|_| options.json) {
        writeln!(stdout(), "{summary}")?;
    }
    Ok(())
}
