//! Finds a model's files: in a folder, or on the Hugging Face hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// A hub's model is downloaded once, into the cache that Hugging Face's own tools use.
pub fn folder_of(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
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

#[cfg(feature = "hub")]
fn download(model: &str) -> Result<PathBuf> {
    const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

    let (owner, name) = hf_hub::split_id(model);
    let repository = hf_hub::HFClientSync::new()?.model(owner, name);
    let mut path = PathBuf::new();
    for file in FILES {
        path = repository.download_file().filename(file).send()?;
    }
    path.pop();
    Ok(path)
}

#[cfg(not(feature = "hub"))]
fn download(_model: &str) -> Result<PathBuf> {
    anyhow::bail!("this build of gpt2 lacks the feature `hub`")
}
