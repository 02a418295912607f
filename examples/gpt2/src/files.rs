//! Weights and checkpoints, as safetensors.
//!
//! A checkpoint is a folder `step-N` with a file `rank-R-of-S.safetensors` from each rank. It counts once all
//! are there. A tensor has its name on the hub, after `mean.` or `variance.` for the optimiser's, and
//! a flat part of one has `@` and its first index after that. So any mode and size can resume from it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fencework::{Device, Error, Fence, Group, View};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, json};

use crate::config::Config;
use crate::optimiser::{State, Unit};

const FORMAT: (&str, &str) = ("fencework_gpt2", "1");
const ORIGIN: &str = "origin";
const STEP: &str = "step";
const UPDATES: &str = "updates";

/// Some elements of a tensor, at an offset in a file.
struct Piece {
    elements: Range<usize>,
    path: PathBuf,
    offset: usize,
}

/// By the tensors' names, in order.
pub struct Pieces(HashMap<String, Vec<Piece>>);

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}

/// Opening anything else, such as a named pipe, could block for good.
pub fn check_regular(path: &Path) -> Result<()> {
    let metadata = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(metadata.is_file(), "{} is not a regular file", path.display());
    Ok(())
}

fn map(path: &Path) -> Result<Mmap> {
    check_regular(path)?;
    // SAFETY: these files are replaced whole, and never changed.
    let mapped = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    mapped.with_context(|| format!("cannot read {}", path.display()))
}

/// Tells the model that a run started from: its sizes, and the CRC-32 of its weights' file.
pub fn origin(config: &Config, weights: &Path) -> Result<String> {
    let Config { words, positions, width, heads, blocks, .. } = config;
    Ok(format!(
        "{words}x{positions}x{width}x{heads}x{blocks}-{:08x}",
        crc32fast::hash(&map(weights)?)
    ))
}

impl Pieces {
    /// A checkpoint's files come with the origin and the step that they must be of.
    pub fn list(paths: &[PathBuf], checkpoint: Option<(&str, u32)>) -> Result<Self> {
        let mut pieces = HashMap::<String, Vec<Piece>>::new();
        for path in paths {
            let (header_bytes, header) = SafeTensors::read_metadata(&map(path)?)
                .with_context(|| format!("cannot read {}", path.display()))?;
            let said = |key| header.metadata().as_ref()?.get(key).map(String::as_str);
            ensure!(
                said(FORMAT.0).is_none_or(|format| format == FORMAT.1),
                "{} is from a newer gpt2",
                path.display()
            );
            if let Some((origin, step)) = checkpoint {
                ensure!(
                    said(ORIGIN) == Some(origin),
                    "{} did not start from this --model",
                    path.display()
                );
                ensure!(
                    said(STEP) == Some(&step.to_string()),
                    "{} is of another step",
                    path.display()
                );
            }
            for (name, tensor) in
                header.tensors().into_iter().filter(|(_, tensor)| tensor.dtype == Dtype::F32)
            {
                let (name, start) = name.split_once('@').unwrap_or((&name, "0"));
                let (start, (from, to)) = (
                    start.parse::<u32>().context("a tensor's name is damaged")? as usize,
                    tensor.data_offsets,
                );
                let piece = Piece {
                    elements: start..start + (to - from) / 4,
                    path: path.clone(),
                    offset: 8 + header_bytes + from,
                };
                pieces
                    .entry(name.trim_start_matches("transformer.").into())
                    .or_default()
                    .push(piece);
            }
        }
        pieces.values_mut().for_each(|pieces| pieces.sort_by_key(|piece| piece.elements.start));
        Ok(Self(pieces))
    }

    /// The tensor has the elements `range` of a unit, of which `target` has those that are `held`.
    fn load(
        &self,
        device: &Device,
        name: &str,
        range: &Range<usize>,
        held: &Range<usize>,
        target: &mut View<f32>,
    ) -> Result<()> {
        let pieces = self.0.get(name).with_context(|| format!("there is no {name} of float32"))?;
        let end = pieces
            .iter()
            .try_fold(0, |end, piece| (piece.elements.start == end).then_some(piece.elements.end));
        ensure!(
            end == Some(range.len()),
            "its {name} is not the {} numbers that config.json calls for",
            range.len()
        );
        for Piece { elements, path, offset } in pieces {
            let start = range.start + elements.start;
            if let Some(both) = overlap(&(start..start + elements.len()), held) {
                let mut part = target.slice_mut(both.start - held.start..both.end - held.start)?;
                device.load(path, (offset + 4 * (both.start - start)) as u64, &mut part)?;
            }
        }
        Ok(())
    }

    /// The weights, and the optimiser's state if the files have that.
    pub fn restore(&self, device: &Device, config: &Config, state: &mut State) -> Result<()> {
        let is_checkpoint = self.0.contains_key(UPDATES);
        for (unit, Unit { holding, weights, mean, variance, .. }) in
            state.units.iter_mut().enumerate()
        {
            for (prefix, target) in [("", weights), ("mean.", mean), ("variance.", variance)]
                .into_iter()
                .take(if is_checkpoint { 3 } else { 1 })
            {
                for tensor in config.tensors(unit) {
                    self.load(
                        device,
                        &format!("{prefix}{}", tensor.name),
                        &tensor.range,
                        &holding.held,
                        target,
                    )?;
                }
            }
        }
        if is_checkpoint {
            self.load(device, UPDATES, &(0..1), &(0..1), &mut state.updates)
        } else {
            Ok(())
        }
    }
}

fn file_of(folder: &Path, step: u32, rank: usize, size: usize) -> PathBuf {
    folder.join(format!("step-{step}/rank-{rank}-of-{size}.safetensors"))
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

fn steps(folder: &Path) -> impl Iterator<Item = u32> {
    names(folder).filter_map(|name| name.strip_prefix("step-")?.parse().ok())
}

/// Makes the folder, and removes what killed runs have left in it: files that were being written, and this
/// rank's parts of checkpoints after `step`, which could make a whole with this run's.
pub fn tidy(folder: &Path, step: u32, world: &Group) -> Result<()> {
    fs::create_dir_all(folder)
        .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    for number in steps(folder) {
        let own = file_of(folder, number, world.rank(), world.size());
        let partial = names(&own.with_file_name("")).filter(|name| {
            world.rank() == 0 && name.starts_with(".fencework-") && name.ends_with(".partial")
        });
        for file in partial
            .map(|name| own.with_file_name(name))
            .chain((number > step && own.exists()).then(|| own.clone()))
        {
            fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        }
    }
    Ok(())
}

/// The last step that all ranks of some run have committed, and its files.
pub fn latest(folder: &Path) -> Option<(u32, Vec<PathBuf>)> {
    let whole = steps(folder).filter_map(|step| {
        let mut sizes = names(&folder.join(format!("step-{step}"))).filter_map(|name| {
            name.strip_prefix("rank-0-of-")?.strip_suffix(".safetensors")?.parse().ok()
        });
        let files = |size| {
            (0..size)
                .map(|rank| Some(file_of(folder, step, rank, size)).filter(|file| file.exists()))
                .collect::<Option<Vec<_>>>()
        };
        Some((step, sizes.find_map(files)?))
    });
    whole.max()
}

/// Starts to save what this rank speaks for. Training goes on meanwhile.
pub fn save(
    folder: &Path,
    step: u32,
    world: &Group,
    (config, origin): (&Config, &str),
    state: &State,
) -> fencework::Result<Fence> {
    let mut parts = Vec::new();
    for (unit, Unit { holding, weights, mean, variance, .. }) in state.units.iter().enumerate() {
        for tensor in config.tensors(unit) {
            let Some(own) = overlap(&tensor.range, &holding.owned) else { continue };
            let (suffix, shape) = match own == tensor.range {
                true => (String::new(), tensor.shape),
                false => (format!("@{}", own.start - tensor.range.start), vec![own.len()]),
            };
            for (prefix, source) in [("", weights), ("mean.", mean), ("variance.", variance)] {
                parts.push((
                    format!("{prefix}{}{suffix}", tensor.name),
                    shape.clone(),
                    source.slice(holding.within(own.clone()))?,
                ));
            }
        }
    }
    if world.rank() == 0 {
        parts.push((UPDATES.into(), vec![1], state.updates.slice(..)?));
    }
    let (mut header, mut end) = (
        Map::from_iter([(
            "__metadata__".into(),
            json!({"format": "pt", FORMAT.0: FORMAT.1, ORIGIN: origin, STEP: step.to_string()}),
        )]),
        0,
    );
    for (name, shape, part) in &parts {
        header.insert(
            name.clone(),
            json!({"dtype": "F32", "shape": shape, "data_offsets": [end, end + 4 * part.len()]}),
        );
        end += 4 * part.len();
    }
    let (mut header, path) =
        (json!(header).to_string().into_bytes(), file_of(folder, step, world.rank(), world.size()));
    header.resize(header.len().next_multiple_of(8), b' ');
    let step_folder = path.with_file_name("");
    fs::create_dir_all(&step_folder).map_err(|why| {
        Error::user(format!("cannot make the folder {}: {why}", step_folder.display()))
    })?;
    let mut checkpoint = world.device().checkpoint(path)?;
    checkpoint.add_bytes([&(header.len() as u64).to_le_bytes()[..], &header].concat());
    parts.iter().try_for_each(|(.., part)| checkpoint.add(part).map(drop))?;
    checkpoint.commit()
}
