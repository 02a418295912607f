//! Capturing a stream's work as a CUDA graph, and launching that.

use std::collections::HashSet;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraphExec, CUstreamCaptureMode};
use parking_lot::Mutex;

use super::backend::CudaBackend;
use super::status::{driver, driver_get};
use crate::{Result, StreamId};

/// A graph that is ready to launch. Its device destroys it at the next capture after its drop.
pub struct Executable {
    handle: usize,
    dropped: Arc<Mutex<Vec<usize>>>,
}

impl Drop for Executable {
    fn drop(&mut self) {
        self.dropped.lock().push(self.handle);
    }
}

/// A graph may be destroyed while it runs, but not on another thread than the one that uses it.
#[derive(Default)]
pub(super) struct Executables {
    live: HashSet<usize>,
    dropped: Arc<Mutex<Vec<usize>>>,
}

impl Executables {
    fn destroy(&mut self, handles: Vec<usize>) {
        for handle in handles {
            self.live.remove(&handle);
            // SAFETY: it is live, and is not launched again.
            unsafe { sys::cuGraphExecDestroy(handle as CUgraphExec) };
        }
    }
}

impl Drop for Executables {
    fn drop(&mut self) {
        self.destroy(self.live.iter().copied().collect());
    }
}

impl CudaBackend {
    /// Until [`end_capture`](Self::end_capture), work on `stream` is noted and not run. Nothing else
    /// may be asked of the backend meanwhile.
    pub fn begin_capture(&mut self, stream: StreamId) -> Result<()> {
        let dropped = std::mem::take(&mut *self.executables.dropped.lock());
        self.executables.destroy(dropped);
        // The global mode would forbid other devices' actors to map memory.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        unsafe { driver!(cuStreamBeginCapture_v2(self.stream(stream)?.owned.0, mode)) }
    }

    /// Ends the capture, whatever has gone wrong in it.
    pub fn end_capture(&mut self, stream: StreamId) -> Result<Executable> {
        let mut graph = std::ptr::null_mut();
        // SAFETY: the stream is live, and an executable does not need the graph that it was made of.
        let handle = unsafe {
            driver!(cuStreamEndCapture(self.stream(stream)?.owned.0, &mut graph))?;
            let handle = driver_get!(cuGraphInstantiateWithFlags(graph, 0));
            sys::cuGraphDestroy(graph);
            handle? as usize
        };
        self.executables.live.insert(handle);
        Ok(Executable { handle, dropped: Arc::clone(&self.executables.dropped) })
    }

    /// # Safety
    /// It is of this device, and all the memory that its work touches is ready for that.
    pub unsafe fn launch_graph(&mut self, stream: StreamId, executable: &Executable) -> Result<()> {
        // SAFETY: the same contract.
        unsafe {
            driver!(cuGraphLaunch(executable.handle as CUgraphExec, self.stream(stream)?.owned.0))
        }
    }
}
