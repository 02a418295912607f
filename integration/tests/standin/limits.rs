//! The limits on memory that make the behaviour tests and the GPU bundle safe to run on a real GPU.

use fencework::{MemoryKind, Result, Runtime};
use fencework_integration::assert_fails;
use fencework_integration::lab::{Lab, Target};
use fencework_integration::standin::{self, Config, MemoryLimits, StandIn};

const MIB: usize = 1 << 20;

/// What the stand-in complains of after `take` has run on two GPUs, with 64 MiB of each kind allowed.
fn complaints(take: impl FnOnce(&Runtime) -> Result<()>) -> Result<String> {
    let bytes = 64 * MIB as u64;
    let limits = MemoryLimits { device_bytes: bytes, pinned_bytes: bytes, managed_bytes: bytes };
    let standin = StandIn::start(Config { limits: Some(limits), ..standin::config() });
    let builder = Runtime::builder().gpus([0, 1]).capacity_in(MemoryKind::Managed, 48 * MIB as u64);
    let rt = builder.build()?;
    take(&rt)?;
    rt.shutdown()?;
    Ok(standin.complaints().join("\n"))
}

/// Has each of the first `devices` devices hold 40 MiB of this kind.
fn hold(rt: &Runtime, devices: usize, kind: MemoryKind) -> Result<()> {
    let mut held = Vec::new();
    for device in &rt.devices()[..devices] {
        let mut buffer = match kind {
            MemoryKind::Registered => device.register(vec![0u8; 40 * MIB])?,
            _ => device.alloc_in(kind, 40 * MIB)?,
        };
        device.fill(1, &mut buffer.slice_mut(..1)?)?.wait()?;
        held.push(buffer);
    }
    Ok(())
}

#[test]
fn each_limit_counts_all_devices_of_the_process() -> Result<()> {
    let kinds = [
        (MemoryKind::Device, "bytes of device memory"),
        (MemoryKind::Pinned, "bytes of pinned memory"),
        (MemoryKind::Registered, "bytes of pinned memory"),
        (MemoryKind::Managed, "bytes of managed memory"),
    ];
    for (kind, complaint) in kinds {
        assert_eq!(complaints(|rt| hold(rt, 1, kind))?, "", "{kind}");
        let found = complaints(|rt| hold(rt, 2, kind))?;
        assert!(found.contains(complaint), "{kind}: {found}");
    }
    Ok(())
}

#[test]
fn a_behaviour_test_is_refused_memory_beyond_the_limits() -> Result<()> {
    let lab = Lab::for_module(Target::Cuda, "behaviour::kinds");
    let (rt, [device]) = lab.start()?;
    assert_fails!(device.alloc_in::<u8>(MemoryKind::Managed, 1), OutOfMemory);
    assert_fails!(device.alloc_in::<u8>(MemoryKind::HostVisible, 1), OutOfMemory);
    assert_fails!(device.alloc_in::<u8>(MemoryKind::Pinned, 4096 * MIB), OutOfMemory);
    rt.shutdown()
}

#[test]
#[should_panic(expected = "bytes of managed memory, and its limit is 0")]
fn a_behaviour_test_that_raises_its_own_capacity_fails() {
    let lab = Lab::for_module(Target::Cuda, "behaviour::kinds");
    let rt = lab.builder(1).capacity_in(MemoryKind::Managed, 48 * MIB as u64).build().unwrap();
    hold(&rt, 1, MemoryKind::Managed).unwrap();
    rt.shutdown().unwrap();
}
