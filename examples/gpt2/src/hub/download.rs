//! Downloads a model into Hugging Face's cache, unless it is there already.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

use super::FILES;

const SILENT_SECONDS_DEFAULT: u64 = 60;

type Repository = HFRepositorySync<RepoTypeModel>;

/// Returns the folder that has the model's files, which are all of one revision.
pub fn download(model: &str) -> Result<PathBuf> {
    let (owner, name) = hf_hub::split_id(model);
    let repository = HFClientSync::new()?.model(owner, name);
    if let Some(folder) = cached(&repository) {
        return Ok(folder);
    }
    ensure!(!is_offline(), "it is not in the cache, and HF_HUB_OFFLINE is set");
    let _lock = lock(model)?;
    // Another rank may have downloaded it meanwhile.
    if let Some(folder) = cached(&repository) {
        return Ok(folder);
    }
    // The cache keeps each revision's files in a folder that has the name of its commit.
    let mut folder = fetch(&repository, FILES[0], "main")?;
    folder.pop();
    let commit = folder.file_name().context("the hub named no commit")?.to_string_lossy();
    for file in &FILES[1..] {
        fetch(&repository, file, &commit)?;
    }
    Ok(folder)
}

fn cached(repository: &Repository) -> Option<PathBuf> {
    let first = repository.download_file().filename(FILES[0]).local_files_only(true).send().ok()?;
    let folder = first.parent()?;
    FILES.iter().all(|file| folder.join(file).is_file()).then(|| folder.into())
}

fn is_offline() -> bool {
    let value = env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
    ["1", "on", "yes", "true"].contains(&value.as_str())
}

/// Lets one process download while the others wait. hf-hub's own locks give up after ten seconds.
fn lock(model: &str) -> Result<File> {
    let folder = hf_hub::resolve_cache_dir().join(".locks");
    let path = folder.join(format!("fencework--{}.lock", model.replace('/', "--")));
    let locked = fs::create_dir_all(&folder)
        .and_then(|()| File::create(&path))
        .and_then(|file| file.lock().map(|()| file));
    locked.with_context(|| format!("cannot lock {}", path.display()))
}

/// What a download tells the thread that waits for it.
enum Update {
    Started { bytes: u64 },
    Reached { bytes: u64 },
    Ended(hf_hub::HFResult<PathBuf>),
}

struct Reporter(Sender<Update>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let update = match event {
            DownloadEvent::Start { total_bytes, .. } => Update::Started { bytes: *total_bytes },
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                Update::Reached { bytes: *bytes_completed }
            }
            DownloadEvent::Progress { files } if let [file] = &files[..] => {
                Update::Reached { bytes: file.bytes_completed }
            }
            _ => return,
        };
        _ = self.0.send(update);
    }
}

/// hf-hub has no timeouts, so the download runs on a thread that is left behind if the hub falls silent.
fn fetch(repository: &Repository, file: &'static str, revision: &str) -> Result<PathBuf> {
    let seconds = match env::var("HF_HUB_DOWNLOAD_TIMEOUT") {
        Ok(text) => text.parse().context("HF_HUB_DOWNLOAD_TIMEOUT must be whole seconds")?,
        Err(_) => SILENT_SECONDS_DEFAULT,
    };
    let (sender, updates) = mpsc::channel();
    let repository = repository.clone();
    let revision = revision.to_owned();
    thread::Builder::new().spawn(move || {
        let request = repository.download_file().filename(file).revision(revision);
        let outcome = request.progress(Reporter(sender.clone())).send();
        _ = sender.send(Update::Ended(outcome));
    })?;

    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style).with_message(file);
    let path = loop {
        match updates.recv_timeout(Duration::from_secs(seconds)) {
            Ok(Update::Started { bytes }) => bar.set_length(bytes),
            Ok(Update::Reached { bytes }) => bar.set_position(bytes),
            Ok(Update::Ended(outcome)) => break outcome.context(file)?,
            Err(RecvTimeoutError::Timeout) => bail!(
                "the hub has sent nothing of {file} for {seconds} s; see HF_HUB_DOWNLOAD_TIMEOUT"
            ),
            Err(RecvTimeoutError::Disconnected) => bail!("the download of {file} has panicked"),
        }
    };
    bar.finish_and_clear();
    // The size is zero if the hub did not give one.
    if let Some(expected) = bar.length().filter(|&bytes| bytes > 0) {
        discard_unless_whole(&path, expected).context(file)?;
    }
    Ok(path)
}

/// hf-hub keeps whatever answers its request for a file's bytes, even a page of error.
fn discard_unless_whole(path: &Path, expected: u64) -> Result<()> {
    let received = path.metadata()?.len();
    if received != expected {
        fs::remove_file(path.canonicalize()?)?;
        fs::remove_file(path)?;
        bail!("the hub sent {received} bytes in place of {expected}; try again");
    }
    Ok(())
}
