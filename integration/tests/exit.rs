//! No failure is lost when a process ends without `shutdown`.

use std::process::Command;

use fencework::{Buffer, Device, Runtime};
use fencework_integration::standin::run_isolated;

const CASE: &str = "TEST_EXIT_CASE";

fn failing() -> (Device, Buffer<u8>) {
    let device = Runtime::host(1).unwrap().device(0).unwrap();
    let mut x = device.zeros(1).unwrap();
    device.host((), |()| std::thread::sleep(std::time::Duration::from_millis(50))).unwrap();
    device.try_host(&mut x, |_| Err("planted".into())).unwrap();
    (device, x)
}

/// It runs itself in a child process, once for each way to end.
#[test]
fn an_unseen_failure_is_printed() {
    match std::env::var(CASE).as_deref() {
        Ok("device last") => drop(failing().0),
        Ok("buffer last") => drop(failing()),
        Ok("never dropped") => {
            let (device, _) = failing();
            device.barrier().unwrap().wait().unwrap();
            std::mem::forget(device);
        }
        _ => {
            for case in ["device last", "buffer last", "never dropped"] {
                let printed = run_isolated(
                    Command::new(std::env::current_exe().unwrap())
                        .arg("--nocapture")
                        .env(CASE, case),
                );
                assert!(
                    printed.is_success && printed.err.matches("planted").count() == 1,
                    "{case}: {printed:?}"
                );
            }
        }
    }
}
