//! Managed and host-visible memory. The GPU bundle runs these tests only when asked to, and alone.

use MemoryKind::{Device, HostVisible, Managed, Pinned, Registered};

use crate::kinds;
use crate::prelude::*;

on_every_backend!(
    every_kind_copies_to_every_other_and_serves_kernels,
    a_mapping_follows_the_buffers_work,
    a_mapping_outlives_the_runtime,
    an_empty_buffer_is_mapped,
);

fn every_kind_copies_to_every_other_and_serves_kernels(lab: &Lab) -> Result<()> {
    kinds::check_copies_and_kernels(lab, &[Device, Pinned, HostVisible, Managed, Registered])
}

fn a_mapping_follows_the_buffers_work(lab: &Lab) -> Result<()> {
    kinds::check_mappings_follow_work(lab, &[HostVisible, Managed])
}

fn a_mapping_outlives_the_runtime(lab: &Lab) -> Result<()> {
    kinds::check_mappings_outlive_the_runtime(lab, &[HostVisible, Managed])
}

fn an_empty_buffer_is_mapped(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    assert!(device.alloc_in::<u64>(Managed, 0)?.map()?.wait()?.is_empty());
    rt.shutdown()
}
