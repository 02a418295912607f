//! The examples, run as their users run them.

use std::process::Command;

use fencework_integration::lab::machine_files;
use fencework_integration::standin::{self, Config, Printed, run_isolated};
use serde_json::Value;

const TRAIN: &str = env!("CARGO_BIN_EXE_train");

fn run(program: &str, backend: &str, arguments: &[&str]) -> Printed {
    let mut command = Command::new(program);
    match backend {
        "host" => command.env("FENCEWORK_BACKEND", "host"),
        _ => standin::inject(
            &mut command,
            &Config { gpus: 4, peer_access: backend == "cuda", ..standin::config() },
        ),
    };
    run_isolated(command.args(arguments))
}

fn train(backend: &str, devices: usize, steps: usize) -> Value {
    let printed = run(
        TRAIN,
        backend,
        &["--devices", &devices.to_string(), "--steps", &steps.to_string(), "--json"],
    );
    assert!(printed.is_success && printed.out.contains("sample: "), "{printed:?}");
    let summary: Value = serde_json::from_str(printed.out.lines().last().unwrap()).unwrap();
    assert!(backend.starts_with(summary["backend"].as_str().unwrap()), "{summary}");
    summary
}

#[test]
fn training_agrees_on_any_devices_and_backend() {
    let losses =
        |summary: Value| ["first_loss", "last_loss"].map(|name| summary[name].as_f64().unwrap());
    let [first, last] = losses(train("host", 1, 60));
    assert!((first - 256f64.ln()).abs() < 0.01 && last < first - 1.5, "from {first} to {last}");
    let runs = [1, 2, 3, 8].into_iter().flat_map(|devices| [("host", devices), ("cuda", devices)]);
    for (backend, devices) in runs.chain([("cuda, staged", 3)]) {
        let found = losses(train(backend, devices, 60));
        assert!(
            (found[0] - first).abs() < 1e-4 && (found[1] - last).abs() < 1e-3,
            "{backend} x {devices}: {found:?}, not {last}"
        );
    }
}

/// A pool calls the driver only when what it has reserved grows.
fn assert_memory_is_flat(backend: &str, devices: usize, steps: usize) {
    let [short, long] = [100, steps].map(|steps| train(backend, devices, steps));
    assert_eq!(
        (&short["peak_bytes"], &short["reserved_bytes"]),
        (&long["peak_bytes"], &long["reserved_bytes"])
    );
}

#[test]
fn memory_is_flat_over_hundreds_of_steps() {
    assert_memory_is_flat("host", 3, 600);
}

#[test]
#[ignore = "slow: run by `integration/check --full`"]
fn memory_is_flat_over_thousands_of_steps() {
    assert_memory_is_flat("host", 8, 10_000);
    assert_memory_is_flat("cuda", 2, 1500);
}

#[test]
fn a_file_that_cannot_be_learnt_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).to_string_lossy().into_owned();
    std::fs::write(path("empty"), "").unwrap();
    std::fs::write(path("short"), "eight b.").unwrap();
    for (name, cause) in [
        ("missing", "No such file"),
        ("empty", "is empty"),
        ("short", "has 8 bytes"),
        ("", "directory"),
    ] {
        let printed = run(TRAIN, "host", &[&path(name)]);
        assert!(
            !printed.is_success && printed.err.contains(&path(name)) && printed.err.contains(cause),
            "{printed:?}"
        );
    }
}

#[test]
fn any_bytes_are_learnt_and_printed_as_text() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"\x1b[2J\xff\x07\r\n\0").unwrap();
    let printed = run(TRAIN, "host", &[file.path().to_str().unwrap(), "--steps", "20"]);
    assert!(
        printed.is_success
            && !printed.out.contains(|letter: char| letter.is_control() && letter != '\n'),
        "{printed:?}"
    );
}

#[test]
fn the_small_examples_check_their_own_answers() {
    for backend in ["host", "cuda", "cuda, staged"] {
        for (program, line) in [
            (env!("CARGO_BIN_EXE_hello"), "[0.5, 1.0, 1.5]"),
            (env!("CARGO_BIN_EXE_sharded"), "match a serial run"),
        ] {
            let printed = run(program, backend, &[]);
            assert!(printed.is_success && printed.out.contains(line), "{printed:?}");
        }
    }
}

#[test]
fn training_agrees_on_every_machine() {
    let last_loss = |command: &mut Command| {
        let printed = run_isolated(command.args(["--steps", "4", "--json"]));
        assert!(printed.is_success, "{command:?}: {printed:?}");
        serde_json::from_str::<Value>(printed.out.lines().last().unwrap()).unwrap()["last_loss"]
            .as_f64()
            .unwrap()
    };
    let expected = last_loss(Command::new(TRAIN).env("FENCEWORK_BACKEND", "host"));
    for file in machine_files() {
        let mut losses = vec![last_loss(Command::new(TRAIN).arg("--simulate").arg(&file))];
        if ["switched.xml", "cube-mesh.xml", "blinkplus.xml", "pcie.txt"]
            .iter()
            .any(|name| file.ends_with(name))
        {
            let config = Config {
                topology: Some(file.clone()),
                pcie_peer_access: false,
                ..standin::config()
            };
            losses.push(last_loss(standin::inject(&mut Command::new(TRAIN), &config)));
        }
        assert!(
            losses.iter().all(|loss| (loss - expected).abs() < 1e-4),
            "{file:?}: {losses:?}, not {expected}"
        );
    }
}

#[test]
fn a_replayed_step_equals_the_eager_one_bit_for_bit() {
    let machine = fencework_integration::lab::machine_file("cube-mesh.xml");
    let (one, three, simulated) =
        (["--devices", "1"], ["--devices", "3"], ["--simulate", machine.to_str().unwrap()]);
    for (backend, devices) in [
        ("host", one),
        ("host", three),
        ("host", simulated),
        ("cuda", one),
        ("cuda", three),
        ("cuda, staged", three),
    ] {
        let [eager, replayed] = [&[][..], &["--graph"]].map(|how| {
            let printed =
                run(TRAIN, backend, &[&devices[..], &["--steps", "20", "--json"], how].concat());
            assert!(printed.is_success, "{printed:?}");
            let summary: Value = serde_json::from_str(printed.out.lines().last().unwrap()).unwrap();
            (
                summary["last_loss"].clone(),
                printed.out.lines().find(|line| line.starts_with("sample")).map(String::from),
            )
        });
        assert_eq!(eager, replayed, "{backend}, {devices:?}");
    }
}

/// Shutdown returns the error too, but a long run may be hours from that.
#[test]
fn a_trace_on_a_full_disk_says_where_it_ends() {
    let mut command = Command::new(TRAIN);
    command.args(["--steps", "2"]).env("FENCEWORK_BACKEND", "host");
    let printed = run_isolated(command.env("FENCEWORK_TRACE", "/dev/full"));
    assert!(printed.err.contains("the trace /dev/full ends here: No space"), "{printed:?}");
}
