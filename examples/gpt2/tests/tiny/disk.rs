//! A checkpoint that cannot be written stops the run soon, on every rank.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread;

use fencework_integration::standin::{Printed, run_isolated};

use crate::{MODES, command, tiny};

/// No test could wait for so many steps.
const ENDLESS: &str = "--steps 100000000 --checkpoints saved --save-every 2";

/// Runs gpt2 so that a write past the first few KiB of a file fails, as on a full disk.
fn run_on_full_disk(gpt2: &Command) -> Printed {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"trap '' XFSZ; ulimit -f 8; exec "$@""#, "sh"]);
    shell.arg(gpt2.get_program()).args(gpt2.get_args());
    shell.envs(gpt2.get_envs().filter_map(|(name, value)| Some((name, value?))));
    run_isolated(shell.current_dir(gpt2.get_current_dir().unwrap()))
}

#[test]
fn a_full_disk_stops_each_mode() {
    for (mode, graph) in MODES.into_iter().flat_map(|mode| [(mode, ""), (mode, " --graph")]) {
        let folder = tiny();
        let arguments = format!("{ENDLESS} --mode {mode} --devices 2{graph}");
        let printed = run_on_full_disk(&command(folder.path(), 0, &arguments));
        let is_named = printed.err.contains("saved/step-") && printed.err.contains("too large");
        assert!(!printed.is_success && is_named, "{printed:?}");
    }
}

fn run_rank(folder: &Path, rank: usize, arguments: &str) -> Printed {
    let mut command = command(folder, 2, arguments);
    command.env("RANK", rank.to_string()).env("LOCAL_RANK", rank.to_string());
    command.env("WORLD_SIZE", "2").env("FENCEWORK_RENDEZVOUS", folder.join("meeting"));
    run_isolated(&mut command)
}

#[test]
fn one_rank_s_failed_checkpoint_stops_the_whole_job() {
    // The first job's failure is in its last step, and the second's long before.
    for arguments in ["--steps 2 --checkpoints saved", ENDLESS] {
        let folder = tiny();
        let folder = folder.path();
        // Nobody can make a file in /proc, and rank 1 learns that only when it writes.
        fs::create_dir_all(folder.join("saved/step-2")).unwrap();
        let file = folder.join("saved/step-2/rank-1-of-2.safetensors");
        std::os::unix::fs::symlink("/proc/no-such-file", file).unwrap();
        thread::scope(|scope| {
            for rank in [0, 1] {
                scope.spawn(move || {
                    let printed = run_rank(folder, rank, arguments);
                    let parts = ["checkpoint of rank 1 has failed", "cannot write"];
                    let is_named = parts.iter().all(|part| printed.err.contains(part));
                    assert!(!printed.is_success && is_named, "{printed:?}");
                });
            }
        });
    }
}

#[test]
fn a_model_s_file_that_is_a_named_pipe_is_refused() {
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        let folder = tiny();
        let pipe = folder.path().join(file);
        fs::remove_file(&pipe).unwrap();
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let printed = run_isolated(&mut command(folder.path(), 0, "--steps 1"));
        assert!(printed.err.contains(&format!("{file} is not a regular file")), "{printed:?}");
    }
}
