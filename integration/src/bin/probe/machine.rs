//! The libraries' versions, and each GPU's memory and attributes.

use anyhow::Result;
use fencework::cudarc::driver::CudaContext;
use fencework::cudarc::driver::sys::CUdevice_attribute::{self, *};
use fencework_devices::cuda::{self, Gpu};
use fencework_integration::standin;
use serde_json::{Map, Value, json};

const ATTRIBUTES: [(&str, CUdevice_attribute); 12] = [
    ("multiprocessors", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
    ("copy_engines", CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT),
    ("compute_mode", CU_DEVICE_ATTRIBUTE_COMPUTE_MODE),
    ("kernel_time_limit", CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT),
    ("unified_addresses", CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING),
    ("virtual_memory", CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED),
    ("stream_ordered_pools", CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED),
    ("managed_memory", CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY),
    ("concurrent_managed_access", CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS),
    ("pageable_memory_access", CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS),
    ("host_registering", CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED),
    ("host_pointers_for_registered", CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM),
];

pub fn describe() -> Result<Value> {
    let gpus = cuda::gpus()?.iter().map(describe_gpu).collect::<Result<Vec<_>>>()?;
    Ok(json!({
        "is_standin": standin::injected_report().is_some(),
        "driver": describe_library(cuda::driver_version()),
        "nvrtc": describe_library(cuda::nvrtc_version()),
        "nccl": describe_library(cuda::nccl::version()),
        "gpus": gpus,
    }))
}

fn describe_library(version: fencework_devices::Result<String>) -> Value {
    match version {
        Ok(version) => json!({"version": version}),
        Err(error) => json!({"error": error.to_string()}),
    }
}

fn describe_gpu(gpu: &Gpu) -> Result<Value> {
    let context = CudaContext::new(gpu.ordinal())?;
    let (free_bytes, total_bytes) = context.mem_get_info()?;
    let mut attributes = Map::new();
    for (name, attribute) in ATTRIBUTES {
        attributes.insert(name.into(), context.attribute(attribute)?.into());
    }
    Ok(json!({
        "name": gpu.info.name,
        "compute_capability": gpu.architecture,
        "total_bytes": total_bytes,
        "free_bytes": free_bytes,
        "attributes": attributes,
    }))
}
