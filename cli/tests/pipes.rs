//! Each file of the command may be a pipe, and a named pipe that nobody opens is no endless wait.

use std::process::Command;
use std::thread;

use fencework_integration::lab::machine_file;
use fencework_integration::standin::{Printed, run_isolated};

/// Runs `script` in a new folder that has some inputs, and a named pipe called `pipe`.
fn run(script: &str) -> Printed {
    let folder = tempfile::tempdir().unwrap();
    let problem = "id,lower,upper,size\na,0,2,1024\n";
    std::fs::write(folder.path().join("problem.csv"), problem).unwrap();
    let mut command = Command::new("bash");
    command.current_dir(&folder).args(["-c", &format!("set -o pipefail; mkfifo pipe; {script}")]);
    command.env("fencework", env!("CARGO_BIN_EXE_fencework"));
    command.env("machine", machine_file("pcie.txt"));
    command.env("trace", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/trace-1.json"));
    run_isolated(&mut command)
}

#[test]
fn pipes_are_read_and_written() {
    for (script, expected) in [
        (r#"cat problem.csv | "$fencework" mem plan -"#, "1024 bytes"),
        (r#"cat problem.csv | "$fencework" mem plan /dev/stdin"#, "1024 bytes"),
        (r#"cat problem.csv > pipe & "$fencework" mem plan pipe"#, "1024 bytes"),
        (r#"cat pipe & "$fencework" mem plan problem.csv -o pipe && wait"#, "a,0,2,1024,0"),
        (r#""$fencework" topo <(cat "$machine")"#, "GPU"),
        (r#""$fencework" report <(cat "$trace") --merge /dev/stdout"#, "thread_name"),
    ] {
        let printed = run(script);
        assert!(printed.is_success && printed.out.contains(expected), "{script}: {printed:?}");
    }
}

#[test]
fn a_named_pipe_that_nobody_opens_is_named() {
    // Each waits for some seconds, so they wait together.
    thread::scope(|scope| {
        for arguments in [
            "mem plan pipe",
            "mem plan problem.csv --output pipe",
            "mem replay pipe",
            "topo pipe",
            r#"topo "$machine" --svg pipe"#,
            "report pipe",
            r#"report "$trace" --output pipe"#,
            r#"report "$trace" --merge pipe"#,
        ] {
            scope.spawn(move || {
                let printed = run(&format!(r#""$fencework" {arguments}"#));
                let is_named = printed.err.contains("pipe: it is a named pipe");
                assert!(!printed.is_success && is_named, "{arguments}: {printed:?}");
            });
        }
    });
}
