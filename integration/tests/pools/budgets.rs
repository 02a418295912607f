//! Default capacities follow the machine's limits. Each case runs in a process of its own.

use std::process::Command;
use std::{env, fs, thread};

use fencework::sim::Simulation;
use fencework::topology::Topology;
use fencework::{ErrorKind, Job, MemoryKind, Result, Runtime};
use fencework_integration::standin::{self, run_isolated};

use crate::MIB;

const CHILD_VARIABLE: &str = "TEST_IS_CHILD";
const GIB: u64 = 1 << 30;

/// Runs the calling test again in a child, whose shell first runs `prelude`. The child runs `body`.
pub fn in_child(
    prelude: &str,
    prepare: impl FnOnce(&mut Command),
    body: impl FnOnce() -> Result<()>,
) {
    if env::var_os(CHILD_VARIABLE).is_some() {
        return body().unwrap();
    }
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("{prelude}\nexec \"$@\""), "sh"]);
    command.arg(env::current_exe().unwrap()).args(["--exact", thread::current().name().unwrap()]);
    prepare(command.env(CHILD_VARIABLE, "1"));
    let printed = run_isolated(&mut command);
    assert!(printed.is_success && printed.out.contains("1 passed"), "{printed:?}");
}

/// Runs `body` in a child that is in a cgroup of 2 GiB.
fn in_cgroup(prelude: &str, body: impl FnOnce() -> Result<()>) {
    let sysfs = tempfile::tempdir().unwrap();
    let cgroup = sysfs.path().join("fs/cgroup");
    fs::create_dir_all(&cgroup).unwrap();
    fs::write(cgroup.join("memory.max"), format!("{}\n", 2 * GIB)).unwrap();
    in_child(prelude, |command| _ = command.env("FENCEWORK_SYSFS", sysfs.path()), body);
}

/// Fills every pool until it refuses, and returns the bytes that they had in all.
fn bytes_granted(rt: &Runtime) -> Result<u64> {
    let mut buffers = Vec::new();
    for device in rt.devices() {
        for kind in MemoryKind::POOLED {
            let refusal = loop {
                match device.alloc_in::<u8>(kind, 4 * MIB) {
                    Ok(mut buffer) => {
                        device.fill(1, &mut buffer.slice_mut(..1)?)?.wait()?;
                        buffers.push(buffer);
                    }
                    Err(refusal) => break refusal,
                }
            };
            assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
        }
    }
    Ok((buffers.len() * 4 * MIB) as u64)
}

/// Four host devices get most of `bytes`, and leave an eighth of it for unsaved checkpoints.
fn host_devices_share(bytes: u64) -> Result<()> {
    let rt = Runtime::host(4)?;
    let granted = bytes_granted(&rt)?;
    assert!((bytes / 4 * 3..=bytes / 8 * 7).contains(&granted), "{granted} of {bytes}");
    rt.shutdown()
}

#[test]
fn the_defaults_of_all_devices_fit_the_machine() -> Result<()> {
    let rt = Runtime::host(4)?;
    let capacities = rt
        .devices()
        .iter()
        .flat_map(|device| MemoryKind::POOLED.map(|kind| device.memory_in(kind).capacity));
    assert!(capacities.sum::<u64>() <= rt.topology().devices()[0].memory_bytes / 8 * 7);
    rt.shutdown()
}

#[test]
fn the_defaults_fit_a_cgroup() {
    in_cgroup("", || host_devices_share(2 * GIB));
}

#[test]
fn the_processes_of_a_job_share_their_machine() {
    in_cgroup("export SLURM_STEP_TASKS_PER_NODE='1(x3),2'", || host_devices_share(GIB));
}

#[test]
fn nested_launchers_count_as_the_inner_one() {
    in_cgroup("export SLURM_STEP_TASKS_PER_NODE=1 LOCAL_WORLD_SIZE=2", || host_devices_share(GIB));
}

#[test]
fn a_process_whose_neighbours_are_unknown_has_its_cgroup_to_itself() {
    in_cgroup("", || {
        let folder = tempfile::tempdir()?;
        let rt = Runtime::builder().join(Job::with_folder(0, 8, folder.path())).build()?;
        let share = (2 * GIB).min(fencework_devices::host::physical_bytes() / 8);
        assert_eq!(rt.device(0)?.memory().capacity, share / 16 * 8);
        rt.shutdown()
    });
}

#[test]
fn the_defaults_fit_a_limit_on_addresses() {
    in_child("ulimit -v 4194304", |_| (), || host_devices_share(2 * GIB));
}

#[test]
fn the_defaults_fit_a_limit_on_data() {
    in_child("ulimit -d 4194304", |_| (), || host_devices_share(2 * GIB));
}

#[test]
fn a_pool_takes_only_the_addresses_that_it_uses() {
    let body = || {
        let simulation = Simulation::new(&Topology::switched(4, 80 * GIB), 1);
        let builders = [Runtime::builder().host(4), Runtime::builder().simulated(simulation)];
        for builder in builders {
            let rt = builder.capacity(64 * GIB).build()?;
            for device in rt.devices() {
                for bytes in [1, 3 * MIB, 1] {
                    let parked = device.full(5u8, bytes)?.offload()?;
                    assert_eq!(parked.slice(bytes - 1..)?.read()?.wait()?, [5]);
                    drop(parked);
                    device.trim()?.wait()?;
                }
            }
            rt.shutdown()?;
        }
        Ok(())
    };
    in_child("ulimit -v 4194304", |_| (), body);
}

#[test]
fn gpus_fit_a_limit_on_addresses() {
    let body = || {
        let rt = Runtime::builder().gpus([0, 1]).build()?;
        for device in rt.devices() {
            for bytes in [1, 3 * MIB] {
                assert_eq!(device.full(5u8, bytes)?.offload()?.read()?.wait()?, vec![5; bytes]);
            }
        }
        rt.shutdown()
    };
    in_child("ulimit -v 4194304", |command| _ = standin::inject(command, &standin::config()), body);
}
