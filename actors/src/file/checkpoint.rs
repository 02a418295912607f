//! From buffers into a file, which is replaced whole or not at all.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fencework_devices::Side;
use fencework_topology::Route;

use super::failures::{FailedSave, FailedSaves};
use super::replacement::{Replacement, Sweeper};
use super::task::Task;
use super::turns::{DiskError, Turns};
use super::{io_error, not_a_file, resolve_for};
use crate::ledger::{Call, Class};
use crate::mailbox::Mode;
use crate::queue::wrong_device;
use crate::transfer::{Motion, Pretend};
use crate::work::{End, Issue, Progress, Work};
use crate::{Element, Error, Fence, Queue, Result, View};

/// Writes some of a file's bytes, which have reached the host.
type Part = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send>;

/// A file that is being put together from buffers on any devices. See [`Queue::checkpoint`].
///
/// The file is just the parts' bytes, in the order added and the host's byte order, with no header or padding.
/// That will not change, so a version of your own goes first, with [`add_bytes`](Self::add_bytes). Dropping
/// this leaves the old file alone.
#[must_use = "nothing is written until `commit`"]
pub struct Checkpoint {
    queue: Queue,
    path: PathBuf,
    parts: Vec<Part>,
    copies: Vec<Fence>,
    bytes: u64,
    /// Why a part is missing.
    refusal: Option<Error>,
}

/// Files.
impl Queue {
    /// Begins a file that holds a snapshot of some buffers.
    ///
    /// Each buffer is copied to the host as it is when it is added, and later work on it waits only
    /// for that copy. A thread then writes a new file, flushes it, and puts it at `path`. So a
    /// crash, a full disk or a poisoned buffer leaves what was at `path` whole.
    ///
    /// ```
    /// # fn main() -> fencework::Result<()> {
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("model.bin");
    /// let device = fencework::Runtime::host(1)?.device(0)?;
    /// let mut weights = device.upload(&[0.5f32, 1.5])?;
    ///
    /// let mut checkpoint = device.checkpoint(&path)?;
    /// checkpoint.add_bytes(1000u64.to_le_bytes());
    /// let offset = checkpoint.add(&weights)?;
    /// let saved = checkpoint.commit()?;
    /// device.fill(9.0, &mut weights)?; // training goes on
    ///
    /// device.load(&path, offset, &mut weights)?;
    /// assert_eq!(weights.read()?.wait()?, [0.5, 1.5]);
    /// saved.wait()
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`Io`](crate::ErrorKind::Io) if the file's folder does not exist.
    #[track_caller]
    pub fn checkpoint(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let path = resolve_for("write", path.as_ref())?;
        Ok(Checkpoint {
            queue: self.clone(),
            path,
            parts: Vec::new(),
            copies: Vec::new(),
            bytes: 0,
            refusal: None,
        })
    }
}

impl Checkpoint {
    /// Starts to copy `source`, and returns its offset in the file.
    ///
    /// # Errors
    /// As for [`Queue::read`]. The checkpoint then lacks a part, and so cannot be committed.
    #[track_caller]
    pub fn add<T: Element>(&mut self, source: &View<T>) -> Result<u64> {
        let (copied, part) =
            self.start_copy(source).inspect_err(|error| self.refusal = Some(error.clone()))?;
        self.copies.push(copied);
        Ok(self.push(source.region.bytes, part))
    }

    #[track_caller]
    fn start_copy<T: Element>(&self, source: &View<T>) -> Result<(Fence, Part)> {
        let (here, owner) = (&self.queue.handle.state, source.region.device());
        if !Arc::ptr_eq(&here.home, &owner.home) {
            return Err(wrong_device("checkpoint", "buffer", here, owner));
        }
        let (queue, uses) = (self.queue.on(&source.region.handle), [source.used(Mode::Read)]);
        // It takes none of its stream's credits, which would make training wait for earlier parts.
        let call = source.host_call("checkpoint", Class::CopyOut, &uses);
        if !queue.handle.has_data() {
            let motion = Motion::new(source.side(), Side::Pageable, Route::Direct);
            return Ok((queue.submit(call, Pretend(motion))?, Box::new(|_| Ok(()))));
        }
        let copy = queue.download(call, source)?;
        Ok((
            copy.fence().clone(),
            Box::new(|file| file.write_all(bytemuck::cast_slice(&copy.take()))),
        ))
    }

    /// Adds bytes that the host has, such as a header or a step count, and returns their offset.
    pub fn add_bytes(&mut self, bytes: impl Into<Vec<u8>>) -> u64 {
        let bytes = bytes.into();
        self.push(bytes.len() as u64, Box::new(move |file| file.write_all(&bytes)))
    }

    fn push(&mut self, bytes: u64, part: Part) -> u64 {
        self.parts.push(part);
        self.bytes += bytes;
        self.bytes - bytes
    }

    /// Has the file written, after this runtime's earlier loads and checkpoints of it. The fence
    /// succeeds once it is on the disk under its name. If it fails, the old file is as it was, unless all that
    /// failed was the last flush of the folder.
    ///
    /// This blocks only while the device's earlier checkpoints hold [too many
    /// bytes](crate::Builder::unsaved_bytes_max) that the disk has yet to take.
    ///
    /// # Errors
    /// That of a part which could not be added, or see [`Queue`]. If an earlier checkpoint of any file has
    /// failed and the program has not seen that, this returns its error, once, and writes nothing.
    #[track_caller]
    pub fn commit(self) -> Result<Fence> {
        let Self { queue, path, parts, copies, bytes, refusal } = self;
        queue.handle.state.home.check_caller()?;
        refusal.map_or(Ok(()), |refusal| Err(refusal.within("a checkpoint lacks a part")))?;
        let files = queue.files();
        let turns = files.turns.get(&path);
        let mut turns = turns.lock();
        files.failed_saves.check_for_save()?;
        let disk_error = DiskError::default();
        let save = Save {
            path,
            parts: queue.handle.has_data().then_some(parts),
            writing: None,
            was_issued: false,
            disk_error: Arc::clone(&disk_error),
            failed_saves: Arc::clone(&files.failed_saves),
            sweeper: Arc::clone(&files.sweeper),
        };
        let queue = queue.off_stream().after(Fence::all(copies)).after(turns.all());
        let call = Call { staged_bytes: bytes, ..Call::new("checkpoint", Class::FileOut, &[]) };
        let saved = queue.submit(call, save)?;
        *turns = Turns::after_save(&saved, disk_error);
        Ok(saved)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checkpoint({:?}, {} bytes)", self.path, self.bytes)
    }
}

struct Save {
    path: PathBuf,
    /// They are taken when the writing starts. A simulation without data has none.
    parts: Option<Vec<Part>>,
    writing: Option<Task<()>>,
    was_issued: bool,
    disk_error: DiskError,
    failed_saves: Arc<FailedSaves>,
    sweeper: Arc<Sweeper>,
}

impl Work for Save {
    fn issue(&mut self, issue: &mut Issue<'_>) -> Result<Progress> {
        self.was_issued = true;
        if let Some(parts) = self.parts.take() {
            let path = self.path.clone();
            let sweeper = Arc::clone(&self.sweeper);
            self.writing = Some(Task::start(issue, move || {
                replace(&path, parts, &sweeper).map_err(|cause| io_error("write", &path, cause))
            })?);
        }
        self.writing
            .as_mut()
            .map_or(Some(Ok(())), Task::poll)
            .map_or(Ok(Progress::Starved), |written| written.map(|()| Progress::Done))
    }

    fn finish(self, end: End<'_>) -> Result<()> {
        let Some(cause) = end.failure else { return Ok(()) };
        let was_skipped = !self.was_issued;
        self.failed_saves.add(FailedSave { path: self.path, cause: cause.clone(), was_skipped });
        // This comes second. A load that finds it set then also finds the failure in the list.
        if !was_skipped {
            self.disk_error.get_or_init(|| cause.clone());
        }
        Ok(())
    }
}

/// `path` is resolved, and so has a folder and a name.
fn replace(path: &Path, parts: Vec<Part>, sweeper: &Sweeper) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    let (Some(folder), true) = (path.parent(), old.as_ref().is_none_or(fs::Metadata::is_file))
    else {
        return Err(not_a_file());
    };
    sweeper.sweep(folder);
    let new = Replacement::new_in(folder)?;
    if let Some(old) = old {
        new.file.set_permissions(old.permissions())?;
    }
    let mut writer = BufWriter::new(&new.file);
    parts.into_iter().try_for_each(|part| part(&mut writer))?;
    writer.into_inner()?.sync_all()?;
    let opened_folder = File::open(folder)?;
    new.put_at(folder, path)?;
    opened_folder.sync_all()
}
