//! From a file into a buffer, one chunk while the disk reads the next.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fencework_devices::Side;
use fencework_topology::Route;

use super::failures::FailedSaves;
use super::task::Task;
use super::turns::DiskError;
use super::{io_error, not_a_file, resolve_for};
use crate::ledger::{Call, Class};
use crate::mailbox::Mode;
use crate::transfer::{Motion, Pretend};
use crate::work::{Issue, Progress, Work};
use crate::{Element, Fence, Queue, Result, View};

const CHUNK_BYTES: u64 = 8 << 20;

/// Files.
impl Queue {
    /// Fills `target` with the bytes of a file from `offset` on.
    ///
    /// It reads what this runtime's earlier [checkpoints](Self::checkpoint) have left there, and
    /// none of its later ones. Nothing waits for the disk but what uses `target` or its memory, later loads
    /// and, on a [`Stream`](crate::Stream), the stream's later work.
    ///
    /// A checkpoint with a poisoned part leaves the last good file, and a load reads that, which is how to roll
    /// back. If the program has not seen that failure, a line on standard error names the file.
    ///
    /// # Errors
    /// [`Io`](crate::ErrorKind::Io) if the file's folder does not exist, or see [`Queue`]. If the disk has
    /// failed an earlier checkpoint of any file and the program has not seen that, this returns its error, once.
    ///
    /// The fence fails, and `target` is poisoned, if the file cannot be read, is too short or is not a regular
    /// file, or if the disk fails the checkpoint that the load waits for.
    #[track_caller]
    pub fn load<T: Element>(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        target: &mut View<T>,
    ) -> Result<Fence> {
        self.handle.state.home.check_caller()?;
        let path = resolve_for("read", path.as_ref())?;
        let files = self.files();
        let turns = files.turns.get(&path);
        let mut turns = turns.lock();
        // A save that has failed already is the list's to report, so the list is checked after this look.
        let pending_save = turns.disk_error.get().is_none().then(|| Arc::clone(&turns.disk_error));
        files.failed_saves.check_for_load()?;
        let uses = [target.used(Mode::Overwrite)];
        let call = Call {
            touches_host: target.kind().is_on_host(),
            ..Call::new("load", Class::FileIn, &uses)
        };
        let motion = Motion::new(Side::Pageable, target.side(), Route::Direct);
        if !self.handle.has_data() {
            return self.submit(call, Pretend(motion));
        }
        let load = Load {
            path: Arc::new(path),
            offset,
            pending_save,
            failed_saves: Arc::clone(&files.failed_saves),
            motion,
            loaded: 0,
            moving: None,
            reading: None,
            spare: Vec::new(),
        };
        let loaded = self.after(&turns.save).submit(call, load)?;
        turns.add_load(&loaded);
        Ok(loaded)
    }
}

struct Load {
    path: Arc<PathBuf>,
    offset: u64,
    /// The file's last save, unless that had failed before this load was submitted.
    pending_save: Option<DiskError>,
    failed_saves: Arc<FailedSaves>,
    /// Of a chunk that has not begun to move.
    motion: Motion,
    loaded: u64,
    moving: Option<(Vec<u8>, Motion)>,
    /// The file stays open, so that another process's replacing it changes nothing.
    reading: Option<Task<(File, Vec<u8>)>>,
    spare: Vec<u8>,
}

/// The type is checked first, since opening a named pipe blocks until someone opens its other end.
fn open_regular(path: &Path) -> io::Result<File> {
    if path.metadata()?.is_file() { File::open(path) } else { Err(not_a_file()) }
}

impl Load {
    /// Keeps the load from passing off an old file as the one that was last saved.
    fn check_saves(&self) -> Result<()> {
        self.failed_saves.warn_of_skipped();
        match self.pending_save.as_ref().and_then(|disk_error| disk_error.get()) {
            Some(cause) => Err(cause.passed_on()),
            None => Ok(()),
        }
    }

    /// Starts to read the chunk that begins `start` bytes into a target of `bytes`.
    fn read(
        &mut self,
        issue: &mut Issue<'_>,
        file: Option<File>,
        start: u64,
        bytes: u64,
    ) -> Result<()> {
        let (path, offset, mut chunk) =
            (Arc::clone(&self.path), self.offset, std::mem::take(&mut self.spare));
        let read = move || {
            let file = file.map_or_else(|| open_regular(&path), Ok)?;
            let length = file.metadata()?.len();
            if offset.checked_add(bytes).is_none_or(|end| end > length) {
                return Err(io::Error::other(format!(
                    "it has {length} bytes, and {bytes} are wanted from offset {offset}"
                )));
            }
            chunk.resize((bytes - start).min(CHUNK_BYTES) as usize, 0);
            file.read_exact_at(&mut chunk, offset + start).map(|()| (file, chunk))
        };
        let path = Arc::clone(&self.path);
        self.reading = Some(Task::start(issue, move || {
            read().map_err(|cause| io_error("read", &path, cause))
        })?);
        Ok(())
    }
}

impl Work for Load {
    fn issue(&mut self, issue: &mut Issue<'_>) -> Result<Progress> {
        let (to, bytes) = issue.arguments.next_range();
        if self.moving.is_none() {
            if self.reading.is_none() {
                self.check_saves()?;
                self.read(issue, None, 0, bytes)?;
            }
            let Some(read) = self.reading.as_mut().and_then(Task::poll) else {
                return Ok(Progress::Starved);
            };
            let (file, chunk) = read?;
            let next = self.loaded + chunk.len() as u64;
            if next < bytes {
                self.read(issue, Some(file), next, bytes)?;
            }
            self.moving = Some((chunk, self.motion));
        }
        let (chunk, motion) = self.moving.as_mut().expect("it has just been read");
        // SAFETY: the chunk is ours until it has been moved, and lies within the target.
        let progress = unsafe {
            motion.step(issue, chunk.as_ptr() as u64, to + self.loaded, chunk.len() as u64)
        }?;
        let Some((chunk, _)) = self.moving.take_if(|_| progress == Progress::Done) else {
            return Ok(progress);
        };
        (self.loaded, self.spare) = (self.loaded + chunk.len() as u64, chunk);
        Ok(if self.loaded == bytes { Progress::Done } else { Progress::Partial })
    }
}
