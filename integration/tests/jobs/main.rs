//! Jobs of several processes, on the stand-in's NCCL. `integration/cluster` has the real launchers.

mod launchers;

use std::path::Path;
use std::process::Command;

use fencework_integration::standin::{self, Config, Printed, run_isolated};

fn process(rank: usize, size: usize, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rank"));
    standin::inject(&mut command, &Config { gpus: 4, ..standin::config() }).args(arguments);
    // As under `srun --ntasks 1`, whose variables must not count.
    command.envs([("SLURM_STEP_NUM_TASKS", "1"), ("SLURM_PROCID", "0"), ("SLURM_LOCALID", "0")]);
    command.envs(
        [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", size)]
            .map(|(name, value)| (name, value.to_string())),
    );
    command
}

/// Starts the first `started` ranks of `size`, and says which passed.
fn launch_in(
    folder: &Path,
    started: usize,
    size: usize,
    arguments: &[&str],
) -> (Vec<bool>, Vec<Printed>) {
    let run = |rank| {
        run_isolated(
            process(rank, size, arguments)
                .env("FENCEWORK_RENDEZVOUS", folder)
                .env("TMPDIR", folder),
        )
    };
    let printed = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..started).map(|rank| scope.spawn(move || run(rank))));
        Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
    });
    let has_passed = |(rank, printed): (usize, &Printed)| {
        printed.is_success && printed.out == format!("rank {rank} passed\n")
    };
    (printed.iter().enumerate().map(has_passed).collect(), printed)
}

#[track_caller]
fn check(size: usize, arguments: &[&str], expected: &[bool]) {
    let (passed, printed) =
        launch_in(tempfile::tempdir().unwrap().path(), expected.len(), size, arguments);
    assert_eq!(passed, expected, "{printed:#?}");
}

#[test]
fn collectives_match_a_serial_reference() {
    (2..=4).for_each(|size| check(size, &["collectives"], &vec![true; size]));
}

#[test]
fn a_communicator_of_the_program_s_is_wrapped() {
    check(2, &["wrapped"], &[true; 2]);
}

#[test]
fn ranks_that_disagree_are_named() {
    check(4, &["disagreements"], &[true; 4]);
}

#[test]
fn a_message_never_writes_beyond_its_receive() {
    check(2, &["own-messages"], &[true; 2]);
    check(2, &["wrong-message", "--bytes", "4096", "--timeout", "3"], &[true; 2]);
}

#[test]
fn a_call_of_ranks_works_whatever_the_one_before_has_done() {
    check(2, &["again", "--timeout", "4"], &[true; 2]);
}

#[test]
fn a_collective_that_waits_for_the_memory_of_a_send_fails_on_every_rank() {
    check(2, &["full-device"], &[true; 2]);
}

#[test]
fn a_rank_that_panics_does_not_wait_for_its_timeout() {
    let folder = tempfile::tempdir().unwrap();
    let run = |rank, timeout| {
        let mut command = process(rank, 2, &["panics", "--timeout", timeout]);
        run_isolated(
            command.env("FENCEWORK_RENDEZVOUS", folder.path()).env("TMPDIR", folder.path()),
        )
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| run(1, "4"));
        let panicked = run(0, "1000000");
        assert!(!panicked.is_success && panicked.err.contains("planted"), "{panicked:?}");
        assert!(other.join().unwrap().err.contains("rank 0 to answer"));
    });
}

#[test]
fn pipelines_run() {
    check(4, &["pipelines"], &[true; 4]);
}

#[test]
fn the_survivors_of_a_killed_rank_get_an_error_and_go_on() {
    check(3, &["killed", "--timeout", "4"], &[true, true, false]);
}

#[test]
fn a_rank_that_stays_away_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let (passed, printed) = launch_in(folder.path(), 3, 3, &["late", "--timeout", "4"]);
    assert_eq!(passed, [true; 3], "{printed:#?}");
    let names = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name());
    let lists = Vec::from_iter(names.filter(|name| name.to_string_lossy().contains("roll")));
    assert!(lists.len() == 1 && lists[0].to_string_lossy().ends_with(".3"), "{lists:?}");
}

#[test]
fn a_failed_attempt_leaves_nothing_that_the_next_would_take() {
    let folder = tempfile::tempdir().unwrap();
    let (passed, printed) = launch_in(folder.path(), 2, 3, &["absent", "--timeout", "4"]);
    assert_eq!(passed, [true; 2], "{printed:#?}");
    let (passed, printed) = launch_in(folder.path(), 3, 3, &["collectives"]);
    assert_eq!(passed, [true; 3], "{printed:#?}");
}

#[test]
fn a_job_that_cannot_work_says_what_to_do() {
    for (variable, advice) in [
        (("FENCEWORK_BACKEND", "cuda"), "set FENCEWORK_RENDEZVOUS"),
        (("FENCEWORK_BACKEND", "host"), "start with mpirun"),
        (("LOCAL_RANK", "4"), "one process for each GPU"),
        (("WORLD_SIZE", "many"), "WORLD_SIZE must be a number"),
    ] {
        let printed = run_isolated(process(0, 2, &["collectives"]).envs([variable]));
        assert!(!printed.is_success && printed.err.contains(advice), "{printed:?}");
    }
}
