//! What a user's closure gets, to call CUDA libraries.

use std::sync::Arc;

use cudarc::cublas::CudaBlas;
use cudarc::driver::CudaStream;

use super::backend::{CudaBackend, Stream};
use super::library::require_cublas;
use crate::{Error, Result, StreamId};

/// The stream on which a `cuda` closure enqueues its work. Its context is current.
pub struct CudaCall<'a> {
    stream: &'a Arc<CudaStream>,
    blas: &'a mut Option<CudaBlas>,
}

impl CudaBackend {
    /// Lends a stream to a closure.
    pub fn call(&mut self, stream: StreamId) -> Result<CudaCall<'_>> {
        let Stream { borrowed, blas, .. } = self.stream(stream)?;
        Ok(CudaCall { stream: borrowed, blas })
    }
}

impl<'a> CudaCall<'a> {
    /// The stream, as cudarc's. Its `cu_stream` gives the raw handle.
    pub fn stream(&self) -> &'a Arc<CudaStream> {
        self.stream
    }

    /// A cuBLAS handle bound to the stream. It is made once and kept, since destroying one waits
    /// for the whole GPU.
    ///
    /// # Errors
    /// If cuBLAS is not installed, or cannot start.
    pub fn blas(&mut self) -> Result<&CudaBlas> {
        Ok(match &mut *self.blas {
            Some(blas) => blas,
            unmade => {
                require_cublas()?;
                let blas = CudaBlas::new(Arc::clone(self.stream));
                unmade.insert(blas.map_err(|error| Error::Call(format!("cuBLAS: {error}")))?)
            }
        })
    }
}
