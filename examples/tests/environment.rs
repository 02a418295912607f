//! Which backend a program gets, and what it is told when a library is missing or broken.

use std::path::Path;
use std::process::Command;

use fencework_integration::lab::skip;
use fencework_integration::standin::{self, Config, Printed, run_isolated};

fn hello(config: Config, variables: &[(&str, &str)]) -> Printed {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hello"));
    run_isolated(standin::inject(&mut command, &config).envs(variables.iter().copied()))
}

fn with_gpus(gpus: usize) -> Config {
    Config { gpus, ..standin::config() }
}

#[track_caller]
fn check(printed: Printed, is_success: bool, parts: &[&str]) {
    assert!(
        printed.is_success == is_success && parts.iter().all(|part| printed.err.contains(part)),
        "{printed:?}"
    );
    assert!(!printed.err.contains("panicked"), "{printed:?}");
}

#[test]
fn the_choice_is_announced() {
    check(hello(with_gpus(1), &[]), true, &["2 CUDA devices, on 1 x Stand-in GPU"]);
    check(hello(with_gpus(0), &[]), true, &["2 host devices", "found no GPU"]);
    check(
        hello(with_gpus(1), &[("FENCEWORK_BACKEND", "host")]),
        true,
        &["2 host devices", "FENCEWORK_BACKEND=host"],
    );
    for hidden in ["", "-1"] {
        check(hello(with_gpus(0), &[("CUDA_VISIBLE_DEVICES", hidden)]), true, &["host devices"]);
    }
}

#[test]
fn a_process_that_was_meant_to_have_a_gpu_does_not_fall_back() {
    for (variable, cause) in [
        (("CUDA_VISIBLE_DEVICES", "0,1"), "names GPUs (0,1)"),
        (("TORCHELASTIC_RUN_ID", "none"), "torchrun"),
        (("OMPI_COMM_WORLD_SIZE", "2"), "mpirun"),
        (("SLURM_STEP_ID", "0"), "srun"),
    ] {
        check(
            hello(with_gpus(0), &[variable]),
            false,
            &[cause, "found no GPU", "FENCEWORK_BACKEND=host"],
        );
        check(
            hello(with_gpus(0), &[variable, ("FENCEWORK_BACKEND", "host")]),
            true,
            &["host devices"],
        );
    }
    check(hello(with_gpus(0), &[("FENCEWORK_BACKEND", "cuda")]), false, &["found no GPU"]);
    check(
        hello(with_gpus(1), &[("FENCEWORK_BACKEND", "gpu")]),
        false,
        &["\"gpu\"", "must be \"host\" or \"cuda\""],
    );
}

#[test]
fn a_broken_driver_is_an_error() {
    check(
        hello(Config { init_status: 803, ..with_gpus(1) }, &[]),
        false,
        &["driver is broken", "803"],
    );
    let folder = tempfile::tempdir().unwrap();
    let (driver, path) =
        (folder.path().join("libcuda.so"), [("LD_LIBRARY_PATH", folder.path().to_str().unwrap())]);
    let empty =
        Command::new("c++").args(["-shared", "-xc++", "/dev/null", "-o"]).arg(&driver).status();
    assert!(empty.unwrap().success());
    check(hello(with_gpus(1), &path), false, &["driver is broken", "lacks cuInit"]);
    if !Path::new("/dev/nvidiactl").exists() {
        std::fs::write(driver, "cut off").unwrap();
        check(hello(with_gpus(1), &path), false, &["driver is broken", "does not load"]);
    }
}

#[test]
fn a_missing_driver_or_nvrtc_is_named() {
    let cached = Command::new("/sbin/ldconfig")
        .arg("-p")
        .output()
        .map(|list| String::from_utf8_lossy(&list.stdout).into_owned());
    if cached.is_ok_and(|list| list.contains("libcuda.so") || list.contains("libnvrtc.so")) {
        return skip("this machine has NVIDIA's libraries");
    }
    let folder = tempfile::tempdir().unwrap();
    let path = ("LD_LIBRARY_PATH", folder.path().to_str().unwrap());
    check(hello(with_gpus(1), &[path]), true, &["host devices", "driver is not installed"]);
    check(
        hello(with_gpus(1), &[path, ("FENCEWORK_BACKEND", "cuda")]),
        false,
        &["driver is not installed", "libcuda.so.1"],
    );
    std::fs::copy(standin::folder().join("libcuda.so"), folder.path().join("libcuda.so")).unwrap();
    let both = format!("{}:{}", path.1, standin::folder().with_file_name("deps").display());
    check(
        hello(with_gpus(1), &[(path.0, &both)]),
        false,
        &["`scale`", "NVRTC is not installed", "LD_LIBRARY_PATH"],
    );
}
