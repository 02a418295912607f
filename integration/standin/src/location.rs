//! Finds this crate's shared library, for the programs that load it in the place of NVIDIA's.

use std::path::PathBuf;
use std::{fs, io};

/// Where the linker wrote the shared library, which `build.rs` had it record.
///
/// # Errors
/// If the build folder has been moved or removed since the build.
pub fn library_path() -> io::Result<PathBuf> {
    let record = fs::read_to_string(env!("LINK_RECORD"))?;
    let (output, _inputs) = record.split_once(": ").ok_or(io::ErrorKind::InvalidData)?;
    // The record is a rule for `make`, which escapes these characters.
    Ok(output.replace("\\ ", " ").replace("\\#", "#").replace("$$", "$").into())
}
