//! A new file that takes its name only once it is whole, and that a crash does not leave behind.
//!
//! Where the file system allows it, the file has no name while it is written. Elsewhere, as on NFS, it has a
//! temporary name and its writer holds a lock on it, so a later writer can tell a dead one's file and remove it.

use std::collections::HashSet;
use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
use tempfile::TempPath;

const PREFIX: &str = ".fencework-";
const SUFFIX: &str = ".partial";
/// A shared file system may not show another machine's locks. That machine's file counts as abandoned
/// only when nothing has been written to it for this long.
const FOREIGN_IDLE_MAX: Duration = Duration::from_hours(24);
const SWEPT_FOLDERS_MAX: usize = 256;

/// How the names of this machine's files begin. Processes with one boot id share a kernel, and so see each other's locks.
static OWN_PREFIX: LazyLock<String> = LazyLock::new(|| {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let machine = boot_id.unwrap_or_else(|_| fastrand::u128(..).to_string());
    format!("{PREFIX}{}-", machine.trim())
});

pub(super) struct Replacement {
    /// Its temporary name, if it has one. Dropping that removes the file.
    name: Option<TempPath>,
    pub file: File,
}

impl Replacement {
    pub fn new_in(folder: &Path) -> io::Result<Self> {
        Self::unnamed(folder).or_else(|_| Self::named(folder))
    }

    fn unnamed(folder: &Path) -> io::Result<Self> {
        let file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder)?;
        // Without /proc the file could not be given a name later.
        descriptor_path(&file).metadata()?;
        lock(&file);
        Ok(Self { name: None, file })
    }

    fn named(folder: &Path) -> io::Result<Self> {
        loop {
            let permissions = Permissions::from_mode(0o666);
            let (file, name) = names().permissions(permissions).tempfile_in(folder)?.into_parts();
            lock(&file);
            // Another process's sweep may have removed the file before it was locked.
            if name.try_exists()? {
                return Ok(Self { name: Some(name), file });
            }
        }
    }

    /// Gives the file the name `path`, in place of any file that has it. `folder` is the one that it was made in.
    pub fn put_at(self, folder: &Path, path: &Path) -> io::Result<()> {
        let name = match self.name {
            Some(name) => name,
            None if link(&self.file, path).is_ok() => return Ok(()),
            // A link cannot replace a file, but a rename can.
            None => names().make_in(folder, |name| link(&self.file, name))?.into_temp_path(),
        };
        Ok(name.persist(path)?)
    }
}

fn names() -> tempfile::Builder<'static, 'static> {
    let mut names = tempfile::Builder::new();
    names.prefix(&*OWN_PREFIX).suffix(SUFFIX);
    names
}

/// A file system without locks refuses the sweep's lock too, and the sweep then goes by the file's age.
fn lock(file: &File) {
    while file.lock().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// `fs::hard_link` would link the symbolic link in /proc, and not the file that it leads to.
fn link(file: &File, name: &Path) -> io::Result<()> {
    let from = CString::new(descriptor_path(file).as_os_str().as_bytes())?;
    let to = CString::new(name.as_os_str().as_bytes())?;
    let here = libc::AT_FDCWD;
    // SAFETY: both paths are C strings that outlive the call.
    match unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), libc::AT_SYMLINK_FOLLOW) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Removes the files of dead writers. It remembers the folders that it has swept lately, since
/// listing a folder for each save into it would take quadratic time.
#[derive(Default)]
pub(super) struct Sweeper(Mutex<HashSet<PathBuf>>);

impl Sweeper {
    /// A file that cannot be examined or removed is left alone, and does not fail the save.
    pub fn sweep(&self, folder: &Path) {
        if !self.is_first_visit(folder) {
            return;
        }
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            _ = remove_if_abandoned(&entry);
        }
    }

    fn is_first_visit(&self, folder: &Path) -> bool {
        let mut swept = self.0.lock();
        if swept.len() == SWEPT_FOLDERS_MAX {
            swept.clear();
        }
        swept.insert(folder.into())
    }
}

fn remove_if_abandoned(entry: &fs::DirEntry) -> io::Result<()> {
    let name = entry.file_name();
    let name = name.to_string_lossy();
    if !(name.starts_with(PREFIX) && name.ends_with(SUFFIX) && entry.file_type()?.is_file()) {
        return Ok(());
    }
    let file = File::open(entry.path())?;
    let is_old = file.metadata()?.modified()?.elapsed().is_ok_and(|idle| idle > FOREIGN_IDLE_MAX);
    let is_abandoned = match file.try_lock_shared() {
        Ok(()) => is_old || name.starts_with(&*OWN_PREFIX),
        Err(fs::TryLockError::WouldBlock) => false,
        Err(fs::TryLockError::Error(_)) => is_old,
    };
    if is_abandoned { fs::remove_file(entry.path()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn an_unnamed_file_is_not_in_its_folder_until_it_is_whole() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model");
        for (files_before, text) in [(0, "first"), (1, "second")] {
            let Ok(mut new) = Replacement::unnamed(folder.path()) else {
                eprintln!("skipped: this file system has no unnamed files");
                return Ok(());
            };
            new.file.write_all(text.as_bytes())?;
            assert_eq!(fs::read_dir(&folder)?.count(), files_before);
            new.put_at(folder.path(), &path)?;
            assert_eq!(fs::read_to_string(&path)?, text);
        }
        Ok(())
    }

    #[test]
    fn a_sweep_removes_only_the_files_of_dead_writers() -> io::Result<()> {
        let folder = tempfile::tempdir()?;
        let folder = folder.path();
        let long_ago = SystemTime::now() - 2 * FOREIGN_IDLE_MAX;
        let plant = |name: &str, modified| {
            File::create(folder.join(name))?.set_modified(modified).map(|()| folder.join(name))
        };
        let mut live = Replacement::named(folder)?;
        live.file.write_all(b"whole")?;
        live.file.set_modified(long_ago)?;
        let dead = plant(&format!("{}dead{SUFFIX}", *OWN_PREFIX), SystemTime::now())?;
        let dead_elsewhere = plant(".fencework-elsewhere-1.partial", long_ago)?;
        let live_elsewhere = plant(".fencework-elsewhere-2.partial", SystemTime::now())?;
        let unrelated = plant("download.partial", long_ago)?;

        Sweeper::default().sweep(folder);

        assert!(!dead.exists() && !dead_elsewhere.exists());
        assert!(live_elsewhere.exists() && unrelated.exists());
        live.put_at(folder, &folder.join("model"))?;
        assert_eq!(fs::read(folder.join("model"))?, b"whole");
        assert_eq!(fs::read_dir(folder)?.count(), 3);
        Ok(())
    }
}
