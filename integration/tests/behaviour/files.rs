//! Checkpoints are snapshots, follow the order of submission, and never harm the last good file.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use fencework_integration::on_targets;

use crate::prelude::*;

on_every_backend!(
    a_checkpoint_is_a_snapshot_of_several_devices,
    loads_and_saves_of_one_file_keep_their_order,
    poison_never_replaces_the_last_good_file,
    a_large_load_comes_in_chunks,
    a_bad_file_poisons_its_target_alone,
    a_save_keeps_links_and_permissions,
    unsaved_bytes_are_bounded,
    shutdown_finishes_a_save,
    the_next_save_or_load_reports_a_failed_save,
    the_next_save_reports_a_poisoned_one,
    a_named_pipe_is_refused,
);

// A simulation does its file work within the turn.
on_targets!([host Host, cuda Cuda]: nothing_waits_for_a_slow_disk);

fn save<T: Element>(queue: &Queue, path: &Path, view: &View<T>) -> Result<Fence> {
    let mut checkpoint = queue.checkpoint(path)?;
    checkpoint.add(view)?;
    checkpoint.commit()
}

fn a_checkpoint_is_a_snapshot_of_several_devices(lab: &Lab) -> Result<()> {
    let ((rt, [d0, d1]), folder) = (lab.start()?, tempfile::tempdir()?);
    let (path, hold) = (folder.path().join("ü model"), Hold::new(&rt, &d0)?);
    let (mut a, b) = (d0.full(1u8, 3)?, d1.full(0x0202u16, 1)?.offload()?);
    let mut checkpoint = d0.checkpoint(&path)?;
    let offsets = [
        checkpoint.add_bytes("v1"),
        checkpoint.add(&a)?,
        checkpoint.add(&b)?,
        checkpoint.add(&a.slice(..0)?)?,
    ];
    d0.fill(9, &mut a)?;
    drop(b);
    let saved = checkpoint.commit()?;
    assert!(!path.exists());
    hold.open()?;
    saved.wait()?;
    assert_eq!((offsets, fs::read(&path)?), ([0, 2, 5, 7], b"v1\x01\x01\x01\x02\x02".into()));
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    rt.shutdown()
}

fn loads_and_saves_of_one_file_keep_their_order(lab: &Lab) -> Result<()> {
    let ((rt, [d0, d1]), folder) = (lab.start()?, tempfile::tempdir()?);
    let (path, other, gate) = (folder.path().join("a"), folder.path().join("b"), rt.semaphore(0));
    let [mut first, mut second, mut unrelated] = [(); 3].map(|()| d1.alloc::<u64>(2).unwrap());
    save(&d0.after(gate.at(1)), &path, &d0.full(1u64, 2)?)?;
    d1.after(gate.at(2)).load(folder.path().join("./a"), 0, &mut first)?;
    let overwritten = save(&d1, &path, &d1.full(2u64, 2)?)?;
    d1.load(&path, 0, &mut second)?;
    save(&d0, &other, &d0.full(3u64, 2)?)?;
    d1.load(&other, 0, &mut unrelated)?;
    assert_eq!(get(&unrelated), [3, 3]);
    gate.signal(1)?;
    assert_fails!(overwritten.wait_timeout(Duration::from_millis(20)), Timeout);
    gate.signal(2)?;
    assert_eq!((get(&first), get(&second)), (vec![1, 1], vec![2, 2]));
    rt.shutdown()
}

fn poison_never_replaces_the_last_good_file(lab: &Lab) -> Result<()> {
    let ((rt, [d0, d1]), folder) = (lab.start()?, tempfile::tempdir()?);
    let (path, mut x) = (folder.path().join("a"), d1.full(1u64, 4)?);
    save(&d0, &path, &x)?;
    d1.fill(2, &mut x)?;
    fail(&d1, &mut x.slice_mut(3..)?)?;
    let poisoned = save(&d0, &path, &x)?;
    let mut partial = d0.checkpoint(&path)?;
    assert_fails!(partial.add(&d0.alloc::<u8>(1)?), Unwritten);
    assert_fails!(partial.commit(), Unwritten, "lacks a part");
    d0.checkpoint(&path)?.add_bytes("abandoned");
    d1.load(&path, 0, &mut x)?;
    assert_fails!(poisoned.wait(), User, "planted");
    assert_eq!((get(&x), fs::read_dir(&folder)?.count()), (vec![1; 4], 1));
    rt.shutdown()
}

fn a_large_load_comes_in_chunks(lab: &Lab) -> Result<()> {
    let ((rt, [device]), file) = (lab.start()?, tempfile::NamedTempFile::new()?);
    let data = Vec::from_iter(0..(17 * MIB as u32 + 4) / 4);
    fs::write(&file, fencework::bytemuck::cast_slice(&data))?;
    for kind in [MemoryKind::Device, MemoryKind::Pinned] {
        let mut x = device.alloc_in::<u32>(kind, data.len() - 3)?;
        device.load(&file, 8, &mut x)?;
        assert!(get(&x) == data[2..data.len() - 1]);
    }
    rt.shutdown()
}

fn a_bad_file_poisons_its_target_alone(lab: &Lab) -> Result<()> {
    let ((rt, [device]), folder) = (lab.start()?, tempfile::tempdir()?);
    let (path, mut x) = (folder.path().join("short"), device.alloc::<u8>(4)?);
    assert_fails!(device.load(&path, 0, &mut x)?.wait(), Io, "short", "No such file", file!());
    fs::write(&path, "12345")?;
    assert_fails!(device.load(&path, u64::MAX, &mut x)?.wait(), Io);
    device.load(&path, 2, &mut x)?;
    assert_fails!(x.read()?.wait(), Io, "it has 5 bytes, and 4 are wanted from offset 2");
    assert_fails!(device.checkpoint(folder.path().join("no/such")), Io, "no/such");
    assert_fails!(device.checkpoint(folder.path().join("new/")), Io, "new/");
    device.load(&path, 1, &mut x)?;
    assert_fails!(save(&device, folder.path(), &x)?.wait(), Io, "not a regular file");
    assert_eq!(get(&x), b"2345");
    rt.shutdown()
}

fn a_save_keeps_links_and_permissions(lab: &Lab) -> Result<()> {
    let ((rt, [device]), folder) = (lab.start()?, tempfile::tempdir()?);
    let (path, link) = (folder.path().join("a"), folder.path().join("latest"));
    fs::write(&path, "old")?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640))?;
    symlink(&path, &link)?;
    save(&device, &link, &device.upload(b"new")?)?.wait()?;
    assert_eq!(
        (fs::read(&path)?, fs::metadata(&path)?.permissions().mode() & 0o777, link.is_symlink()),
        (b"new".into(), 0o640, true)
    );
    fs::remove_file(&path)?;
    save(&device, &link, &device.upload(b"first")?)?.wait()?;
    assert_eq!((fs::read(&path)?, link.is_symlink()), (b"first".into(), true));
    rt.shutdown()
}

fn unsaved_bytes_are_bounded(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start_with(|builder| {
        builder.unsaved_bytes_max(200).stall_timeout(Duration::from_millis(20))
    })?;
    let (folder, x, gate) = (tempfile::tempdir()?, device.zeros::<u8>(100)?, rt.semaphore(0));
    let held = |name| save(&device.after(gate.at(1)), &folder.path().join(name), &x);
    let saved = [held("a")?, held("b")?];
    assert_fails!(held("c"), Stalled, "`checkpoint`");
    gate.signal(1)?;
    Fence::all(saved.into_iter().chain([held("c")?])).wait()?;
    rt.shutdown()
}

fn shutdown_finishes_a_save(lab: &Lab) -> Result<()> {
    let ((rt, [device]), folder) = (lab.start()?, tempfile::tempdir()?);
    let (path, done) = (folder.path().join("a"), rt.semaphore(0));
    device.after(save(&device, &path, &device.full(1u8, MIB)?)?).signal(&done, 1)?;
    rt.shutdown()?;
    assert_eq!((fs::read(path)?.len(), done.at(1).wait().is_ok()), (MIB, true));
    Ok(())
}

/// Saves `view`, and waits for that to end without seeing how it went. Saves behind one gate end in order.
fn save_and_then_drain(rt: &Runtime, device: &Queue, path: &Path, view: &View<u64>) -> Result<()> {
    let gate = rt.semaphore(0);
    let held = device.after(gate.at(1));
    let marker = tempfile::NamedTempFile::new()?;
    save(&held, path, view)?;
    let drained = held.checkpoint(&marker)?.commit()?;
    gate.signal(1)?;
    drained.wait()
}

fn the_next_save_or_load_reports_a_failed_save(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let folder = tempfile::tempdir()?;
    let good = folder.path().join("good");
    let bad = folder.path().join("a folder");
    fs::create_dir(&bad)?;
    let mut x = device.full(1u64, 1)?;

    save_and_then_drain(&rt, &device, &bad, &x)?;
    assert_fails!(save(&device, &good, &x), Io, "earlier checkpoint", "a folder", "not a regular");
    assert!(!good.exists());
    save(&device, &good, &x)?.wait()?;

    save_and_then_drain(&rt, &device, &bad, &x)?;
    assert_fails!(device.load(&good, 0, &mut x), Io, "earlier checkpoint", "a folder");
    device.load(&good, 0, &mut x)?.wait()?;

    assert_fails!(save(&device, &bad, &x)?.wait(), Io);
    save(&device, &good, &x)?;
    rt.shutdown()
}

fn the_next_save_reports_a_poisoned_one(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let folder = tempfile::tempdir()?;
    let mut x = device.full(1u64, 1)?;
    fail(&device, &mut x)?;
    save_and_then_drain(&rt, &device, &folder.path().join("first"), &x)?;
    assert_fails!(save(&device, &folder.path().join("second"), &x), User, "first", "planted");
    rt.shutdown()
}

fn a_named_pipe_is_refused(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let folder = tempfile::tempdir()?;
    let pipe = folder.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status()?.success());
    let mut x = device.zeros::<u8>(1)?;
    assert_fails!(save(&device, &pipe, &x)?.wait(), Io, "not a regular file");
    assert_fails!(device.load(&pipe, 0, &mut x)?.wait(), Io, "not a regular file");
    rt.shutdown()
}

/// Opening a file blocks while someone else holds a lease on it.
fn nothing_waits_for_a_slow_disk(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("slow");
    fs::write(&path, [7])?;
    let lease = fs::File::open(&path)?;
    // SAFETY: the calls take plain values. With no owner, no signal asks this process to give the lease up.
    let is_leased = unsafe {
        libc::fcntl(lease.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0
            && libc::fcntl(lease.as_raw_fd(), libc::F_SETOWN, 0) == 0
    };
    if !is_leased {
        fencework_integration::lab::skip("the file system gives no lease");
        return rt.shutdown();
    }
    let mut target = device.alloc::<u8>(1)?;
    device.load(&path, 0, &mut target)?;
    let mut x = device.zeros(1)?;
    let behind = save(&device, &path, &x)?;
    (0..100)
        .try_for_each(|round| step_from(&device, &device.upload(&[round])?, &mut x).map(drop))?;
    assert_eq!((get(&x), behind.poll().is_none()), (vec![100], true));
    drop(lease);
    assert_eq!(get(&target), [7]);
    behind.wait()?;
    rt.shutdown()
}
