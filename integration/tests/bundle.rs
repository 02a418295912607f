//! The programs that only the GPU bundle runs, on the stand-in and within the bundle's limits.

use std::process::Command;

use fencework_integration::standin::{self, Config, MemoryLimits, run_isolated};
use serde_json::{Value, json};

fn output(program: &str, arguments: &[&str]) -> String {
    let limits = MemoryLimits { device_bytes: 16 << 30, pinned_bytes: 4 << 30, managed_bytes: 0 };
    let config =
        Config { gpus: 1, memory_bytes: 80 << 30, limits: Some(limits), ..standin::config() };
    let printed = run_isolated(standin::inject(Command::new(program).args(arguments), &config));
    assert!(printed.is_success, "{arguments:?}: {printed:?}");
    printed.out
}

fn probe(name: &str) -> Value {
    let json = output(env!("CARGO_BIN_EXE_probe"), &[name, "--kernel-millis", "20"]);
    serde_json::from_str(&json).unwrap()
}

#[test]
fn the_machine_is_described() {
    let machine = probe("machine");
    assert_eq!(machine["is_standin"], true);
    assert_eq!(machine["gpus"][0]["free_bytes"], 80u64 << 30);
    assert_eq!(machine["gpus"][0]["attributes"]["virtual_memory"], 1);
    assert!(machine["nccl"]["version"].as_str().unwrap().starts_with("2."));
}

#[test]
fn calls_and_mappings_are_timed() {
    let costs = probe("costs");
    for path in ["/launch_ns", "/events/query_of_pending_ns", "/graphs/2/instantiate_ns"] {
        assert!(costs.pointer(path).and_then(Value::as_f64).is_some_and(|ns| ns > 0.0), "{path}");
    }
    let mappings = probe("mapping");
    assert_eq!([0, 1, 2].map(|size| &mappings[size]["handles"]), [2048, 128, 32]);
}

#[test]
fn calls_that_wait_for_a_kernel_are_found() {
    let waits = probe("waits");
    for call in ["cuMemFree_v2", "cuCtxSynchronize"] {
        assert_eq!(waits["first"][call]["outlasted_kernel"], true, "{call}");
        assert_eq!(waits["again"][call]["outlasted_kernel"], true, "{call}");
    }
    // The stand-in's queue holds 1,024 entries, and a busy machine may seem to block sooner.
    assert!(probe("queue")["launches_that_did_not_block"].as_u64().unwrap() <= 1024);
}

#[test]
fn calls_that_spoil_a_capture_are_found() {
    let calls = probe("capture");
    let spoiler = json!({"call_status": 900, "end_capture_status": 901, "spoils": true});
    assert_eq!(calls["cuCtxSynchronize"], spoiler);
    assert_eq!(calls["cuMemAlloc_v2"]["spoils"], false);
    assert!(calls["cublasDestroy_v2"].is_object(), "a refusal ends only its own sequence");
}

#[test]
fn footprints_and_neighbours_are_reported() {
    assert_eq!(probe("footprint")["cublas_handles"].as_array().unwrap().len(), 2);
    assert_eq!(probe("registering"), json!({"statuses": [0, 0], "both_registered": true}));
}

#[test]
fn a_process_with_pending_work_ends_without_shutdown() {
    for way in ["buffer-last", "never-dropped", "exit"] {
        assert_eq!(output(env!("CARGO_BIN_EXE_exits"), &[way]), "");
    }
}
