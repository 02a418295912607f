//! The other library whose memory and streams a program uses on GPUs. It is played by cudarc.

use std::sync::Arc;

use anyhow::Result;
use fencework::cudarc::driver::result::memcpy_dtod_async;
use fencework::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use fencework::{Backend, Device, Runtime};

use super::moves::{Move, Step};
use super::program::Program;
use crate::lab::foreign_stream;

/// The library writes consecutive values, of which the first is below this.
pub(super) const FIRST_VALUE_END: u64 = 256;

const NO_FAULT: &str = "a program with a fault does not call the other library";

/// What the other library has on one GPU, for one thread.
///
/// An allocation or a free may deadlock while NCCL is launching a collective. So all its memory is
/// allocated before any thread starts, and is freed once all have ended.
pub(super) struct Library {
    pub stream: Arc<CudaStream>,
    /// It holds 0, 1, 2 and so on, so that the library can write without waiting for its stream.
    ramp: CudaSlice<u64>,
    /// Each step takes at most one, and each is as long as the longest buffer.
    spares: Vec<CudaSlice<u64>>,
    used: Vec<CudaSlice<u64>>,
}

impl Library {
    /// One for each device, or none if the steps need none. There is none beside a fault either,
    /// which would strike the library's own calls.
    pub fn for_steps(runtime: &Runtime, program: &Program, steps: &[Step]) -> Result<Vec<Self>> {
        let is_foreign =
            |step: &&Step| matches!(step.0, Move::Adopt | Move::Borrow | Move::Lend | Move::Give);
        let spares = steps.iter().filter(is_foreign).count();
        if spares == 0 || program.has_fault {
            return Ok(Vec::new());
        }
        let gpus = runtime.devices().iter().filter(|device| device.backend() == Backend::Cuda);
        gpus.map(|device| Self::new(device, spares, program.len_max)).collect()
    }

    fn new(device: &Device, spares: usize, len: usize) -> Result<Self> {
        let stream = foreign_stream(device);
        let ramp = stream.clone_htod(&Vec::from_iter(0..FIRST_VALUE_END + len as u64))?;
        let spares = (0..spares).map(|_| stream.alloc_zeros(len)).collect::<Result<_, _>>()?;
        Ok(Self { stream, ramp, spares, used: Vec::new() })
    }

    /// A slice that the stream is about to fill with consecutive values.
    pub fn slice_from(&mut self, first: u64) -> CudaSlice<u64> {
        let slice = self.spares.pop().expect("each step has a spare");
        // SAFETY: the slice is the library's own.
        unsafe { self.write(first, self.address_of(&slice), slice.len()) };
        slice
    }

    /// Has the stream write consecutive values.
    ///
    /// # Safety
    /// The stream may write so many elements at `address`.
    pub unsafe fn write(&self, first: u64, address: u64, len: usize) {
        let source = self.address_of(&self.ramp) + first * size_of::<u64>() as u64;
        // SAFETY: the ramp is long enough, and the caller vouches for the target.
        unsafe { self.copy(source, address, len) };
    }

    /// Has the stream copy elements to a spare, and returns the number to [`read`](Self::read) that by.
    ///
    /// # Safety
    /// The stream may read so many elements at `address`.
    pub unsafe fn keep_copy(&mut self, address: u64, len: usize) -> usize {
        let spare = self.spares.pop().expect("each step has a spare");
        // SAFETY: the spare is long enough, and the caller vouches for the source.
        unsafe { self.copy(address, self.address_of(&spare), len) };
        self.keep(spare)
    }

    /// Takes a slice back, and returns the number to [`read`](Self::read) it by.
    pub fn keep(&mut self, slice: CudaSlice<u64>) -> usize {
        self.used.push(slice);
        self.used.len() - 1
    }

    /// Waits for the stream, and returns the first elements of a slice that it keeps.
    pub fn read(&self, number: usize, len: usize) -> Vec<u64> {
        let elements = self.stream.clone_dtoh(&self.used[number].slice(..len)).expect(NO_FAULT);
        self.stream.synchronize().expect(NO_FAULT);
        elements
    }

    fn address_of(&self, slice: &CudaSlice<u64>) -> u64 {
        slice.device_ptr(&self.stream).0
    }

    /// # Safety
    /// The stream may read the first range and write the second.
    unsafe fn copy(&self, from: u64, to: u64, len: usize) {
        self.stream.context().bind_to_thread().expect(NO_FAULT);
        let bytes = len * size_of::<u64>();
        // SAFETY: the same contract.
        unsafe { memcpy_dtod_async(to, from, bytes, self.stream.cu_stream()) }.expect(NO_FAULT);
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // The stream's last copies may still use the slices that are freed next.
        _ = self.stream.synchronize();
    }
}
