//! A crash or a full disk leaves the last good checkpoint whole. Each test runs itself in a child.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use fencework::{Device, Fence, Result, Runtime};
use fencework_integration::assert_fails;

const PATH_VARIABLE: &str = "TEST_CHECKPOINT";
const BYTES: usize = 4 << 20;

fn save(device: &Device, path: impl AsRef<Path>, value: u8, parts: usize) -> Result<Fence> {
    let (mut checkpoint, part) = (device.checkpoint(path)?, device.full(value, BYTES)?);
    (0..parts).try_for_each(|_| checkpoint.add(&part).map(drop))?;
    checkpoint.commit()
}

/// A write past the limit then fails, as on a full disk.
fn limit_files_to_one_part() {
    let limit = libc::rlimit { rlim_cur: BYTES as u64 + 1, rlim_max: BYTES as u64 + 1 };
    // SAFETY: the calls take plain values.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
    }
}

fn child(test: &str, path: &Path) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--exact", test, "--nocapture"]).env(PATH_VARIABLE, path);
    Ok(command)
}

fn start_child(test: &str, path: &Path) -> Result<Child> {
    Ok(child(test, path)?.stdout(Stdio::piped()).spawn()?)
}

#[test]
fn a_crash_leaves_a_whole_file_and_no_other() -> Result<()> {
    if let Some(path) = env::var_os(PATH_VARIABLE) {
        let device = Runtime::host(1)?.device(0)?;
        for value in (0..=u8::MAX).cycle() {
            let [first, _] = [save(&device, &path, value, 2)?, save(&device, &path, !value, 2)?];
            first.wait()?;
            println!("saved");
        }
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model");
    for saves in 0..5 {
        let mut child = start_child("a_crash_leaves_a_whole_file_and_no_other", &path)?;
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(
            lines
                .by_ref()
                .map_while(Result::ok)
                .filter(|line| line.ends_with("saved"))
                .nth(saves)
                .is_some()
        );
        child.kill()?;
        child.wait()?;
        let bytes = fs::read(&path)?;
        assert!(bytes == vec![bytes[0]; 2 * BYTES]);
    }
    // Where a file cannot be written without a name, it is the next save that removes it.
    save(&Runtime::host(1)?.device(0)?, &path, 0, 1)?.wait()?;
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}

#[test]
fn a_full_disk_leaves_the_last_file_and_no_other() -> Result<()> {
    if let Some(path) = env::var_os(PATH_VARIABLE) {
        limit_files_to_one_part();
        let rt = Runtime::host(1)?;
        save(&rt.device(0)?, &path, 1, 1)?;
        save(&rt.device(0)?, &path, 2, 2)?;
        assert_fails!(rt.shutdown(), Io, "cannot write", "model", "too large", file!());
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model");
    assert!(
        start_child("a_full_disk_leaves_the_last_file_and_no_other", &path)?
            .wait_with_output()?
            .status
            .success()
    );
    assert!(fs::read(path)? == vec![1; BYTES] && fs::read_dir(&folder)?.count() == 1);
    Ok(())
}

#[test]
fn a_load_behind_a_save_that_fails_gives_no_old_data() -> Result<()> {
    if let Some(path) = env::var_os(PATH_VARIABLE) {
        limit_files_to_one_part();
        let rt = Runtime::host(1)?;
        let device = rt.device(0)?;
        let gate = rt.semaphore(0);
        let mut x = device.alloc::<u8>(2)?;
        save(&device, &path, 1, 1)?;
        let mut too_large = device.after(gate.at(1)).checkpoint(&path)?;
        too_large.add_bytes(vec![2; 2 * BYTES]);
        too_large.commit()?;
        device.load(&path, 0, &mut x)?;
        gate.signal(1)?;
        assert_fails!(x.read()?.wait(), Io, "cannot write", "model", "too large");
        // The failure has been seen, so this load is a deliberate step back.
        device.load(&path, 0, &mut x)?;
        assert_eq!(x.read()?.wait()?, [1, 1]);
        return rt.shutdown();
    }
    let folder = tempfile::tempdir()?;
    let test = "a_load_behind_a_save_that_fails_gives_no_old_data";
    assert!(start_child(test, &folder.path().join("model"))?.wait_with_output()?.status.success());
    Ok(())
}

#[test]
fn rolling_back_from_poison_that_nobody_has_seen_names_the_file() -> Result<()> {
    if let Some(path) = env::var_os(PATH_VARIABLE) {
        let rt = Runtime::host(1)?;
        let device = rt.device(0)?;
        let gate = rt.semaphore(0);
        let mut x = device.alloc::<u8>(2)?;
        save(&device, &path, 1, 1)?;
        device.after(gate.at(1)).fill(2, &mut x)?;
        let mut poisoned = device.checkpoint(&path)?;
        poisoned.add(&x)?;
        poisoned.commit()?;
        drop(gate);
        device.load(&path, 0, &mut x)?;
        assert_eq!(x.read()?.wait()?, [1, 1]);
        assert_fails!(rt.shutdown(), Abandoned);
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let test = "rolling_back_from_poison_that_nobody_has_seen_names_the_file";
    let output = child(test, &folder.path().join("model"))?.output()?;
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{printed}");
    assert!(printed.contains("a load goes on") && printed.contains("model"), "{printed}");
    Ok(())
}
