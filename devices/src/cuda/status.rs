//! Turns the driver's result codes into errors.

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{self, CUresult};

use crate::{Error, Result};

/// Calls the driver, and names the entry point if it fails.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::status::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}

/// Calls an entry point whose first parameter receives its result.
macro_rules! driver_get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut value = std::mem::zeroed();
        $crate::cuda::status::driver!($function(&mut value, $($argument),*)).map(|()| value)
    }};
}

pub(super) use {driver, driver_get};

#[inline]
pub(super) fn check(call: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(explain(call, status)) }
}

#[cold]
fn explain(call: &str, status: CUresult) -> Error {
    let mut text = ptr::null();
    // SAFETY: the driver is loaded, since it has just answered. It sets a static string or null.
    let description = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let code = status as u32;
    let message =
        format!("{call} failed with CUDA error {code}: {}", description.to_string_lossy());
    match code {
        2 => Error::OutOfMemory(message),
        100 => Error::NoGpu(message),
        // The image is invalid, is for another GPU, or lacks the kernel.
        200 | 209 | 218 | 222 | 500 => Error::Compile(message),
        // `cuda.h` says of these that the context or the process must end. 214 and 220 are
        // uncorrectable memory and link errors, after which no result can be trusted.
        214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911 => Error::Lost(message),
        _ => Error::Call(message),
    }
}
