//! Finds a model's files: in a folder, or on the Hugging Face hub.

#[cfg(feature = "hub")]
mod download;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
#[cfg(feature = "hub")]
use download::download;

use crate::files::check_regular;

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

/// A hub's model is downloaded once, into the cache that Hugging Face's own tools use.
pub fn folder_of(model: &str) -> Result<PathBuf> {
    let folder = Path::new(model);
    if folder.is_dir() {
        FILES.iter().try_for_each(|file| check_regular(&folder.join(file)))?;
        return Ok(folder.into());
    }
    let is_plain = |part: &str| {
        part.starts_with(char::is_alphanumeric)
            && part.chars().all(|letter| letter.is_alphanumeric() || "-_.".contains(letter))
    };
    ensure!(
        model.split('/').count() <= 2 && model.split('/').all(is_plain),
        "{model} is no folder, and no model's name"
    );
    download(model).with_context(|| format!("{model} is no folder, and cannot be downloaded"))
}

#[cfg(not(feature = "hub"))]
fn download(_model: &str) -> Result<PathBuf> {
    anyhow::bail!("this build of gpt2 lacks the feature `hub`")
}
