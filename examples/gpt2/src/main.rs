//! Fine-tunes GPT-2 on a text file: data-parallel, sharded or as a pipeline, in one process or in many.

mod config;
mod files;
mod hub;
mod kernels;
mod model;
mod modes;
mod optimiser;
mod product;
mod saves;

use std::collections::VecDeque;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, anyhow, ensure};
use clap::{Parser, value_parser};
use config::Config;
use fencework::topology::Topology;
use fencework::{Error, Group, Result, Runtime, user_file};
use files::Pieces;
use indicatif::HumanBytes;
use model::Model;
use modes::{Mode, Trainer};
use saves::Saves;
use serde_json::{Value, json};

/// Fine-tunes GPT-2 on a text file, with AdamW and without dropout.
#[derive(Parser)]
struct Options {
    /// The text, in UTF-8. Steps take its sequences in order, and start again at its end
    file: PathBuf,
    /// A name on the Hugging Face hub, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "distilbert/distilgpt2", value_name = "NAME_OR_DIR")]
    model: String,
    /// [default: every GPU, or one host device]
    #[arg(long)]
    devices: Option<usize>,
    #[arg(long, value_enum, default_value = "data")]
    mode: Mode,
    /// The step to end with, which counts those that were resumed from
    #[arg(long, default_value_t = 10)]
    steps: u32,
    /// Sequences in each step. Except in a pipeline, a multiple of the devices
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    sequences: u16,
    /// Tokens in each sequence
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u16).range(1..))]
    length: u16,
    /// Sequences in each microbatch, at most
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..))]
    micro: u16,
    /// The learning rate
    #[arg(long, default_value_t = 1e-4, value_parser = rate)]
    rate: f32,
    /// Round the weights to bf16 for each pass, gather them so, and multiply in bf16 on a GPU. Master weights stay f32
    #[arg(long)]
    bf16: bool,
    /// Record the step once, and replay it
    #[arg(long)]
    graph: bool,
    /// Save into this folder, which all ranks share, and resume from its last whole checkpoint
    #[arg(long, value_name = "DIR")]
    checkpoints: Option<PathBuf>,
    /// Steps between two checkpoints. The last step is always saved
    #[arg(long, default_value_t = 100, requires = "checkpoints", value_parser = value_parser!(u32).range(1..))]
    save_every: u32,
    /// Simulate the machine that this topology file describes
    #[arg(long, value_name = "TOPOLOGY", conflicts_with = "devices")]
    simulate: Option<PathBuf>,
    /// End with a line of JSON
    #[arg(long)]
    json: bool,
}

fn rate(text: &str) -> anyhow::Result<f32> {
    Some(text.parse()?).filter(|rate| (0.0..=1.0).contains(rate)).context("it must be from 0 to 1")
}

/// What all ranks start from.
struct Start {
    config: Config,
    tokens: Vec<u32>,
    pieces: Pieces,
    /// The file or the folder that those are in.
    source: PathBuf,
    /// What checkpoints know the model by, if there are any.
    origin: String,
    /// The steps that have been made.
    step: u32,
}

fn tokenize(file: &Path, tokenizer: &Path) -> anyhow::Result<Vec<u32>> {
    let bytes = user_file::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let text = String::from_utf8(bytes)
        .with_context(|| format!("cannot read {} as UTF-8 text", file.display()))?;
    ensure!(!text.contains('\0'), "{} is not UTF-8 text; it may be UTF-16", file.display());
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let unusable = |why| anyhow!("cannot use {}: {why}", tokenizer.display());
    let encoded = tokenizers::from_file(tokenizer)
        .map_err(unusable)?
        .encode(text.as_str(), &Default::default())
        .wait()
        .map_err(unusable)?;
    Ok(encoded.iter().flat_map(|encoding| encoding.ids()).copied().collect())
}

impl Start {
    fn new(options: &Options) -> anyhow::Result<Self> {
        options
            .file
            .metadata()
            .with_context(|| format!("cannot read {}", options.file.display()))?;
        let (folder, length) = (hub::folder_of(&options.model)?, usize::from(options.length));
        let (config, tokens) = (
            Config::read(&folder.join("config.json"))?,
            tokenize(&options.file, &folder.join("tokenizer.json"))?,
        );
        ensure!(
            length <= config.positions,
            "the model takes at most {} tokens at once; see --length",
            config.positions
        );
        ensure!(
            tokens.len() > length,
            "{} has {} tokens, and a sequence needs {}",
            options.file.display(),
            tokens.len(),
            length + 1
        );
        ensure!(
            tokens.iter().all(|&token| (token as usize) < config.words),
            "the tokenizer has more words than the model"
        );
        let weights = folder.join("model.safetensors");
        let checkpoints = options.checkpoints.as_deref();
        let origin = match checkpoints {
            Some(_) => files::origin(&config, &weights)?,
            None => String::new(),
        };
        let (step, source, pieces) = match checkpoints.and_then(files::latest) {
            Some((step, paths)) => {
                let source = paths[0].with_file_name("");
                let advice = || {
                    format!(
                        "cannot resume from {}; move it away, or choose other --checkpoints",
                        source.display()
                    )
                };
                let pieces = Pieces::list(&paths, Some((&origin, step))).with_context(advice)?;
                (step, source, pieces)
            }
            None => (0, weights.clone(), Pieces::list(&[weights], None)?),
        };
        Ok(Self { config, tokens, pieces, source, origin, step })
    }
}

/// One rank's whole run. The first rank prints, and returns a summary.
fn train(rt: &Runtime, world: Group, options: &Options, start: &Start) -> Result<Option<Value>> {
    let (device, is_first, [sequences, length, micro]) = (
        world.device(),
        world.rank() == 0,
        [options.sequences, options.length, options.micro].map(usize::from),
    );
    let own = if options.mode == Mode::Pipeline {
        0..sequences
    } else {
        world.share(sequences, world.rank())
    };
    if options.mode != Mode::Pipeline && !sequences.is_multiple_of(world.size()) {
        return Err(Error::user(format!(
            "{sequences} sequences cannot be shared evenly among {} devices; see --sequences",
            world.size()
        )));
    }
    let (config, scale) = (start.config, ((sequences * length) as f32).recip());
    let model = Model { config, device: device.clone(), length, scale, is_bf16: options.bf16 };
    let trainer = Trainer::new(options.mode, world.clone(), model, micro, options.rate)?;
    if let Some(folder) = &options.checkpoints {
        files::tidy(folder, start.step, &world).map_err(|why| Error::user(format!("{why:#}")))?;
    }
    let (mut state, source) = (trainer.new_state()?, start.source.display());
    start
        .pieces
        .restore(&device, &config, &mut state)
        .map_err(|why| Error::user(format!("{source}: {why}")))?;
    if is_first && start.step > 0 {
        writeln!(
            stdout(),
            "resuming after step {} of {}, from {source}",
            start.step,
            options.steps
        )?;
    }

    let (mut graph, mut unread, mut losses, mut ends) =
        (None, VecDeque::new(), Vec::new(), Vec::new());
    let mut saves = Saves::new(world.clone());
    for step in start.step + 1..=options.steps {
        let window = |sequence| {
            &start.tokens[((step as usize - 1) * sequences + sequence)
                % ((start.tokens.len() - 1) / length)
                * length..][..=length]
        };
        let windows = device.upload(Vec::from_iter(own.clone().flat_map(window).copied()))?;
        if options.graph && graph.is_none() {
            graph = Some(rt.record("step", (&mut state, &windows), |(state, windows)| {
                trainer.step(state, windows)
            })?);
        }
        let loss = match &mut graph {
            Some(graph) => graph.replay((&mut state, &windows))?.0,
            None => trainer.step(&mut state, &windows)?,
        };
        unread.push_back((step, loss));
        if let Some(folder) = &options.checkpoints {
            if step % options.save_every == 0 || step == options.steps {
                saves.add(files::save(folder, step, &world, (&config, &start.origin), &state));
            }
            saves.check()?;
        }
        // The printed loss is a step behind, so that the devices always have work.
        for (step, loss) in unread.drain(..unread.len() - usize::from(step < options.steps)) {
            losses.extend(loss.wait()?);
            ends.push(Instant::now());
            if is_first {
                let loss: f32 = losses[losses.len() - 1];
                writeln!(
                    stdout(),
                    "step {step:>6}  loss {loss:.4}{}",
                    if loss.is_finite() { "" } else { ", so it is skipped" }
                )?;
            }
        }
    }

    saves.finish()?;

    let mut peaks = device.alloc::<u64>(world.size())?;
    world.all_gather_into(&device.upload(&[device.memory().peak_live])?, &mut peaks)?;
    let peaks = peaks.read()?.wait()?;
    for (rank, &peak) in peaks.iter().enumerate().filter(|_| is_first) {
        writeln!(stdout(), "device {rank}: peak {}", HumanBytes(peak))?;
    }
    let step_seconds = (ends.len() > 1)
        .then(|| (ends[ends.len() - 1] - ends[0]).as_secs_f64() / (ends.len() - 1) as f64);
    Ok(is_first.then(|| json!({"first_step": start.step + 1, "losses": losses, "peak_bytes": peaks, "step_seconds": step_seconds})))
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let start = Start::new(&options)?;
    let rt = match &options.simulate {
        Some(machine) => Runtime::simulated(&Topology::read(machine)?, 1)?,
        None => Runtime::builder().detect(options.devices).build()?,
    };
    let summaries = rt.ranks(|world| train(&rt, world, &options, &start))?;
    rt.shutdown()?;
    if let Some(summary) = summaries[0].as_ref().filter(|_| options.json) {
        writeln!(stdout(), "{summary}")?;
    }
    Ok(())
}
