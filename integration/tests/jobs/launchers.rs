//! A process that a launcher has marked as one of several joins the others, refuses, or says that it is alone.

use std::process::Command;

use fencework_integration::standin::{self, Config, Printed, run_isolated};

/// Runs one process on so many GPUs, with `variables` such as `RANK=1 WORLD_SIZE=2`.
fn run(gpus: usize, variables: &str) -> Printed {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rank"));
    standin::inject(&mut command, &Config { gpus, ..standin::config() }).arg("own-messages");
    let settings = variables.split_whitespace().map(|setting| setting.split_once('=').unwrap());
    run_isolated(command.envs(settings))
}

#[track_caller]
fn assert_refused(gpus: usize, variables: &str, advice: &str) {
    let printed = run(gpus, variables);
    assert!(!printed.is_success && printed.err.contains(advice), "{variables}: {printed:?}");
}

#[test]
fn a_rank_and_a_size_make_a_job() {
    for variables in [
        "RANK=1 WORLD_SIZE=2",
        "RANK=0 WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
        "PMI_RANK=1 PMI_SIZE=2",
        "MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2",
        "HOROVOD_RANK=1 HOROVOD_SIZE=2",
        "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2",
        "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 PMIX_RANK=1",
        "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 WORLD_SIZE=2",
        "PET_NODE_RANK=0 PET_NNODES=2",
        "AWS_BATCH_JOB_NODE_INDEX=0 AWS_BATCH_JOB_NUM_NODES=2",
    ] {
        assert_refused(2, variables, "set LOCAL_RANK");
    }
    assert_refused(1, "RANK=1 WORLD_SIZE=2", "set FENCEWORK_RENDEZVOUS");
}

#[test]
fn pods_with_one_gpu_each_need_no_local_rank() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().display();
    let shared = format!("WORLD_SIZE=2 FENCEWORK_RENDEZVOUS={folder} TMPDIR={folder}");
    let pod = |rank: usize| run(1, &format!("RANK={rank} {shared}")).out;
    std::thread::scope(|scope| {
        let second = scope.spawn(|| pod(1));
        assert_eq!([pod(0), second.join().unwrap()], ["rank 0 passed\n", "rank 1 passed\n"]);
    });
}

#[test]
fn a_mark_that_gives_no_place_is_refused() {
    for variables in [
        "RANK=1",
        "LOCAL_RANK=1",
        "WORLD_SIZE=2",
        "PMI_SIZE=2",
        "PMIX_RANK=0",
        "PALS_RANKID=0",
        "ALPS_APP_PE=3",
        "SLURM_PROCID=1 SLURM_NTASKS=2",
    ] {
        assert_refused(1, variables, "marks this process as one of several");
    }
}

#[test]
fn a_lone_process_runs_and_says_so_if_an_outer_launcher_has_several() {
    for (variables, is_warned) in [
        ("SLURM_PROCID=0 SLURM_NTASKS=16", false),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", false),
        ("RANK=0 WORLD_SIZE=1", false),
        ("LOCAL_RANK=0", false),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", true),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 PMIX_RANK=1", true),
    ] {
        let printed = run(1, variables);
        assert_eq!(printed.out, "rank 0 passed\n", "{variables}: {printed:?}");
        assert_eq!(printed.err.contains("works alone"), is_warned, "{variables}: {printed:?}");
    }
}
