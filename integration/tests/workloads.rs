//! The benchmarks run, and get right results. Nothing here looks at a time.

use std::process::Command;

use fencework_integration::standin::{self, run_isolated};

#[test]
fn every_workload_checks_out_on_every_backend() {
    for workload in [
        "chain",
        "indep",
        "stencil",
        "stencilpin",
        "pingpong",
        "churn",
        "churnfull",
        "replace",
        "rtt",
        "rttpoll",
        "rttawait",
        "replay",
        "replaycall",
        "invoke",
        "streams",
        "threads",
        "readback",
        "closures",
        "batch",
        "batchawait",
        "record",
        "signal",
    ] {
        for backend in [&[][..], &["--cuda"], &["--sim"]] {
            if workload == "closures" && backend == ["--cuda"] {
                continue;
            }
            let mut command = Command::new(env!("CARGO_BIN_EXE_workload"));
            command.args([workload, "200", "--live", "10"]).args(backend);
            let printed = run_isolated(standin::inject(&mut command, &standin::config()));
            let runs = printed.out.lines().filter(|line| line.starts_with("S ")).count();
            assert!(printed.is_success && runs == 3, "{workload} {backend:?}: {printed:?}");
        }
    }
}

#[test]
fn workloads_check_out_on_several_host_devices() {
    for workload in [
        "stencil",
        "pingpong",
        "replay",
        "threads",
        "allreduce",
        "exchange",
        "borrow",
        "file",
        "fileplain",
        "start",
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_workload"));
        let printed =
            run_isolated(command.args([workload, "16", "--devices", "3", "--nodes", "16"]));
        assert!(printed.is_success && printed.out.lines().count() == 3, "{workload}: {printed:?}");
    }
}

#[test]
#[ignore = "it starts 300 runtimes"]
fn every_case_of_the_scaling_benchmark_runs() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_scaling"));
    let printed = run_isolated(command.args(["--size", "2", "--runs", "1"]));
    assert!(printed.is_success && printed.out.contains("instances of a graph"), "{printed:?}");
}
