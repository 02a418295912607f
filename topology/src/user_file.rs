//! Opens a path that a user has given, which may be a pipe.
//!
//! Opening a named pipe blocks until another program opens its other end, which may never happen. These
//! functions give that program five seconds. Once it has opened its end, it may take as long as it needs.

use std::fs::{File, OpenOptions};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

const PARTNER_TIMEOUT: Duration = Duration::from_secs(5);

/// As [`File::open`].
///
/// # Errors
/// Also [`TimedOut`](io::ErrorKind::TimedOut), for a named pipe that no program writes to.
pub fn open(path: &Path) -> io::Result<File> {
    open_with(File::options().read(true), path)
}

/// As [`File::create`].
///
/// # Errors
/// Also [`TimedOut`](io::ErrorKind::TimedOut), for a named pipe that no program reads.
pub fn create(path: &Path) -> io::Result<File> {
    open_with(File::options().write(true).create(true).truncate(true), path)
}

/// As [`std::fs::read`].
///
/// # Errors
/// As for [`open`]. A device other than a terminal is refused too, since it may have no end.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = open(path)?;
    if file.metadata()?.file_type().is_char_device() && !file.is_terminal() {
        return Err(io::Error::other("it is a device, and not a file"));
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// As [`std::fs::write`].
///
/// # Errors
/// As for [`create`].
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    create(path)?.write_all(contents.as_ref())
}

/// Whether the path leads to a pipe, whose bytes can be read only once.
pub fn is_pipe(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo())
}

fn open_with(options: &OpenOptions, path: &Path) -> io::Result<File> {
    if !is_pipe(path) {
        return options.open(path);
    }
    let (sender, opened) = mpsc::channel();
    let options = options.clone();
    let pipe = path.to_owned();
    thread::Builder::new().spawn(move || sender.send(options.open(pipe)))?;
    opened.recv_timeout(PARTNER_TIMEOUT).unwrap_or_else(|_| {
        // On Linux, opening both ends never blocks, and it lets the waiting thread end.
        _ = File::options().read(true).write(true).open(path);
        let seconds = PARTNER_TIMEOUT.as_secs();
        let why = format!(
            "it is a named pipe, and no program has opened its other end within {seconds} seconds"
        );
        Err(io::Error::new(io::ErrorKind::TimedOut, why))
    })
}
