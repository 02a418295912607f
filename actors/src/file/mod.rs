//! Reading and writing files, in the order of submission and off the actors' threads.

mod checkpoint;
mod failures;
mod load;
mod replacement;
mod task;
mod turns;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use checkpoint::Checkpoint;
use failures::FailedSaves;
use replacement::Sweeper;
use turns::TurnsByPath;

use crate::{Error, ErrorKind, Queue, Result};

/// What a runtime knows of its files.
#[derive(Default)]
pub(crate) struct Files {
    turns: TurnsByPath,
    failed_saves: Arc<FailedSaves>,
    sweeper: Arc<Sweeper>,
}

impl Queue {
    fn files(&self) -> &Files {
        &self.handle.owner.core.files
    }
}

/// One name for the file, whatever the working directory later is, and whichever link leads to it.
/// The file need not exist yet, but its folder must.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|error| {
        // A link to a file that is yet to be made. A ring of links is another error.
        if let (io::ErrorKind::NotFound, Ok(target)) = (error.kind(), path.read_link()) {
            return resolve(&path.with_file_name("").join(target));
        }
        let path = std::path::absolute(path)?;
        let names_a_file = !path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let (folder, name) =
            path.parent().zip(path.file_name()).filter(|_| names_a_file).ok_or(error)?;
        Ok(folder.canonicalize()?.join(name))
    })
}

fn not_a_file() -> io::Error {
    io::Error::other("it is not a regular file")
}

fn io_error(action: &str, path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot {action} {path:?}: {cause}"))
}

#[track_caller]
fn resolve_for(action: &str, path: &Path) -> Result<PathBuf> {
    let site = std::panic::Location::caller();
    resolve(path).map_err(|cause| io_error(action, path, cause).or_at(site))
}
