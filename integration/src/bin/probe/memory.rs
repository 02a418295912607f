//! What memory costs to map, what the driver and cuBLAS take of it, and what can be registered.

use std::time::Instant;

use anyhow::{Context, Result};
use fencework::cudarc::cublas::CudaBlas;
use fencework::cudarc::driver::sys::{self, CUresult};
use serde_json::{Value, json};

use crate::calls::{Bystander, PORTABLE_AND_MAPPED, page_settings};
use crate::gpu::open_context;

const MAPPED_BYTES: usize = 4 << 30;

pub fn mapping_costs() -> Result<Value> {
    let _context = open_context()?;
    [2 << 20, 32 << 20, 128 << 20].into_iter().map(mapping_cost).collect()
}

/// The seconds that so many calls take together.
fn seconds(calls: usize, mut call: impl FnMut(usize) -> CUresult) -> Result<f64> {
    let start = Instant::now();
    for index in 0..calls {
        call(index).result()?;
    }
    Ok(start.elapsed().as_secs_f64())
}

fn mapping_cost(handle_bytes: usize) -> Result<Value> {
    let (properties, access) = page_settings();
    let count = MAPPED_BYTES / handle_bytes;
    let mut handles = vec![0; count];
    let mut base = 0;
    // SAFETY: nothing uses the memory, and each call follows those that it needs.
    unsafe {
        sys::cuMemAddressReserve(&mut base, MAPPED_BYTES, 0, 0, 0).result()?;
        let address = |index: usize| base + (index * handle_bytes) as u64;
        let create = seconds(count, |index| {
            sys::cuMemCreate(&mut handles[index], handle_bytes, &properties, 0)
        })?;
        let map = seconds(count, |index| {
            sys::cuMemMap(address(index), handle_bytes, 0, handles[index], 0)
        })?;
        let set_access = seconds(1, |_| sys::cuMemSetAccess(base, MAPPED_BYTES, &access, 1))?;
        let unmap = seconds(count, |index| sys::cuMemUnmap(address(index), handle_bytes))?;
        let release = seconds(count, |index| sys::cuMemRelease(handles[index]))?;
        sys::cuMemAddressFree(base, MAPPED_BYTES).result()?;
        Ok(json!({
            "handle_bytes": handle_bytes,
            "handles": count,
            "create_seconds": create,
            "map_seconds": map,
            "set_access_seconds": set_access,
            "unmap_seconds": unmap,
            "release_seconds": release,
        }))
    }
}

/// The driver tells the free memory only to a context, so whatever other processes hold counts as the
/// context's. A second cuBLAS handle shows how much of the first one's memory is the library's own.
pub fn footprints() -> Result<Value> {
    let context = open_context()?;
    let used_bytes = || context.mem_get_info().map(|(free, total)| (total - free) as i64);
    let context_bytes = used_bytes()?;
    let bystander = Bystander::new(&context)?;
    let mut handles = Vec::new();
    let mut findings = Vec::new();
    for _ in 0..2 {
        let before = used_bytes()?;
        let blas = CudaBlas::new(bystander.stream.clone())?;
        let made_bytes = used_bytes()? - before;
        // SAFETY: the handle is live, and has been bound to the bystander's stream.
        unsafe { bystander.multiply(*blas.handle()) }.result()?;
        bystander.stream.synchronize()?;
        findings.push(
            json!({"made_bytes": made_bytes, "after_a_product_bytes": used_bytes()? - before}),
        );
        handles.push(blas);
    }
    Ok(json!({"context_bytes": context_bytes, "cublas_handles": findings}))
}

pub fn register_neighbours() -> Result<Value> {
    const BYTES: usize = 100;
    const PAGE_BYTES: usize = 4096;
    let _context = open_context()?;
    let mut vectors = vec![vec![1u8; BYTES]; 64];
    let addresses = Vec::from_iter(vectors.iter_mut().map(Vec::as_mut_ptr));
    let pair = addresses
        .array_windows()
        .find(|[first, second]| first.addr() / PAGE_BYTES == second.addr() / PAGE_BYTES)
        .context("the allocator has put no two vectors on one page")?;
    // SAFETY: the vectors outlive their registrations.
    let statuses = unsafe {
        let statuses = pair
            .map(|address| sys::cuMemHostRegister_v2(address.cast(), BYTES, PORTABLE_AND_MAPPED));
        for (address, status) in pair.iter().zip(statuses) {
            if status == CUresult::CUDA_SUCCESS {
                sys::cuMemHostUnregister(address.cast()).result()?;
            }
        }
        statuses
    };
    Ok(json!({
        "statuses": statuses.map(|status| status as u32),
        "both_registered": statuses == [CUresult::CUDA_SUCCESS; 2],
    }))
}
