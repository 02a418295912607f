//! No path that a user gives can keep an example waiting for good.

use std::process::Command;
use std::thread;

use fencework_integration::standin::run_isolated;

#[test]
fn a_pipe_that_nobody_opens_and_an_endless_device_are_named() {
    // Each waits for some seconds, so they wait together.
    thread::scope(|scope| {
        for (script, cause) in [
            (r#""$train" pipe"#, "it is a named pipe"),
            (r#""$train" --simulate pipe"#, "it is a named pipe"),
            (r#"FENCEWORK_TRACE=pipe "$train""#, "it is a named pipe"),
            (r#""$batch" pipe pipe"#, "it is a named pipe"),
            (r#""$train" /dev/zero"#, "it is a device"),
        ] {
            scope.spawn(move || {
                let folder = tempfile::tempdir().unwrap();
                let mut command = Command::new("sh");
                command.current_dir(&folder).args(["-c", &format!("mkfifo pipe; {script}")]);
                command.env("train", env!("CARGO_BIN_EXE_train"));
                command.env("batch", env!("CARGO_BIN_EXE_batch"));
                let printed = run_isolated(command.env("FENCEWORK_BACKEND", "host"));
                assert!(!printed.is_success && printed.err.contains(cause), "{printed:?}");
            });
        }
    });
}
