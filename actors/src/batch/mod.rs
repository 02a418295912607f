//! Runs a batch of rows through a pipeline of stages, on all devices at once.
//!
//! ```
//! use fencework::batch::{Column, Constant, Pipeline};
//! use fencework::{Runtime, kernel};
//!
//! kernel! {
//!     fn dot(x: &[f32], weights: &[f32], y: &out [f32]);
//!     host {
//!         for (y, row) in y.iter_mut().zip(x.chunks(weights.len())) {
//!             *y = row.iter().zip(weights).map(|(x, w)| x * w).sum();
//!         }
//!     }
//! }
//!
//! # fn main() -> fencework::Result<()> {
//! let rt = Runtime::host(2)?;
//! let (x, y) = (Column::<f32>::new(2), Column::<f32>::new(1));
//! let weights = Constant::new(vec![10.0f32, 1.0]);
//! let mut pipeline =
//!     Pipeline::new(&rt, x, y).stage((x, weights), y, |chunk, (x, w), y| dot(chunk, x, w, y))?;
//! assert_eq!(pipeline.run(vec![1.0, 2.0, 3.0, 4.0])?.wait()?, [12.0, 34.0]);
//! # Ok(()) }
//! ```

mod column;
mod constant;
mod ends;
mod run;
mod session;
mod split;
mod stages;

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

pub use column::{Column, Reads, Writes};
pub use constant::Constant;
pub(crate) use constant::ConstantCopies;
pub use ends::{Inputs, OnDevice, Outputs};
pub use run::Run;
use session::{Clock, Worker};
pub use stages::Chunk;
use stages::Stages;

use crate::home::Home;
use crate::{Device, Error, ErrorKind, Result, Runtime};

/// Stages that turn each row of the `I`nputs into a row of the `O`utputs.
///
/// It cuts a batch into chunks that fit the devices' free memory. Each chunk goes through all stages
/// on one device, while others are uploaded and downloaded. It times the chunks, gives faster devices
/// more, and remembers their pace from run to run.
pub struct Pipeline<I, O> {
    inputs: PhantomData<fn(I)>,
    outputs: O,
    shared: Shared,
}

type Report = dyn FnMut(&Progress) + Send;

/// All of a pipeline that does not depend on its types.
struct Shared {
    home: Arc<Home>,
    stages: Stages,
    workers: Vec<Worker>,
    clock: Clock,
    chunk_rows: Option<usize>,
    is_fixed: bool,
    depth: Option<usize>,
    report: Option<Box<Report>>,
}

/// A chunk whose results have landed. See [`Pipeline::on_progress`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Its batch's number in the run, from zero.
    pub batch: usize,
    /// Its rows within that batch.
    pub rows: Range<usize>,
    /// The index of the device that ran it.
    pub device: usize,
    /// The rows that have landed, in all batches of the run.
    pub rows_done: u64,
    /// The rows of all batches that the run has taken so far.
    pub rows_taken: u64,
}

impl<I: Inputs, O: Outputs> Pipeline<I, O> {
    /// A pipeline on all of the runtime's devices, with no stage yet. Each of `inputs` and `outputs`
    /// is a [`Column`], or a tuple or `Vec` of them.
    pub fn new(runtime: &Runtime, inputs: I, outputs: O) -> Self {
        let (mut given, mut wanted) = (Vec::new(), Vec::new());
        inputs.list(&mut given);
        outputs.list(&mut wanted);
        let shared = Shared {
            home: Arc::clone(&runtime.devices()[0].handle.state.home),
            stages: Stages::new(given, wanted, Arc::clone(&runtime.constants)),
            workers: runtime.devices().iter().cloned().map(Worker::new).collect(),
            clock: Clock::of(runtime),
            chunk_rows: None,
            is_fixed: false,
            depth: None,
            report: None,
        };
        Self { inputs: PhantomData, outputs, shared }
    }

    /// Adds a stage. `body` is called for each chunk, with views of the chunk's rows of the columns
    /// that it `reads` and `writes`, and of whole constants. It submits kernels or closures to the
    /// chunk, which write all of those rows. It runs on the thread that waits for the batch.
    ///
    /// A column's buffer is freed once the last stage that reads it has been submitted.
    ///
    /// # Errors
    /// [`InvalidUse`](ErrorKind::InvalidUse) if it reads a column that is neither an input nor written by
    /// an earlier stage, or writes one that is.
    #[track_caller]
    pub fn stage<R: Reads, W: Writes, T>(
        mut self,
        reads: R,
        writes: W,
        body: impl for<'a> FnMut(&Chunk, R::Views<'a>, W::Views<'a>) -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        self.shared.stages.add(reads, writes, body).map(|()| self)
    }

    /// Uses only these of the runtime's devices.
    #[must_use]
    pub fn devices<'a>(mut self, devices: impl IntoIterator<Item = &'a Device>) -> Self {
        self.shared.workers = devices.into_iter().cloned().map(Worker::new).collect();
        self
    }

    /// Cuts chunks of this many rows, or of fewer where memory is short, and still gives faster
    /// devices more of them.
    #[must_use]
    pub fn chunk_rows(mut self, rows: usize) -> Self {
        (self.shared.chunk_rows, self.shared.is_fixed) = (Some(rows), false);
        self
    }

    /// Cuts chunks of just this many rows, and gives each batch's to the devices in turn, from the first.
    /// So results repeat bit for bit, even where devices round differently. A chunk that does not fit its
    /// device, or lacks a body for it, is then an error.
    #[must_use]
    pub fn fixed(mut self, chunk_rows: usize) -> Self {
        (self.shared.chunk_rows, self.shared.is_fixed) = (Some(chunk_rows), true);
        self
    }

    /// How many batches of an iterator or a stream it holds at once. Two keep the devices busy from one
    /// to the next, and are the default for a stream.
    ///
    /// The default for an iterator is one. Asking an iterator blocks, so a greater depth is for one that
    /// gives its next batch without having seen the last one's result.
    #[must_use]
    pub fn depth(mut self, batches: usize) -> Self {
        self.shared.depth = Some(batches);
        self
    }

    /// Calls `report` for each chunk that has landed, on the thread that waits for the batch.
    #[must_use]
    pub fn on_progress(mut self, report: impl FnMut(&Progress) + Send + 'static) -> Self {
        self.shared.report = Some(Box::new(report));
        self
    }
}

impl Shared {
    #[track_caller]
    fn check(&self) -> Result<()> {
        let mut devices = self.workers.iter().map(|worker| &worker.device.handle.state);
        if let Some(foreign) = devices.find(|device| !Arc::ptr_eq(&device.home, &self.home)) {
            let why = format!("the pipeline was given device {} of another runtime", foreign.index);
            return Err(Error::here(ErrorKind::WrongDevice, why));
        }
        let lacks = [
            (self.workers.is_empty(), "a device"),
            (self.chunk_rows == Some(0), "chunks of at least one row"),
            (self.depth == Some(0), "a depth of at least one batch"),
        ];
        match lacks.into_iter().find(|&(is_lacking, _)| is_lacking) {
            Some((_, what)) => Err(invalid(format_args!("a pipeline needs {what}"))),
            None => self.stages.check(),
        }
    }
}

#[track_caller]
fn invalid(why: impl fmt::Display) -> Error {
    Error::here(ErrorKind::InvalidUse, why)
}

impl<I, O> fmt::Debug for Pipeline<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { stages, workers, .. } = &self.shared;
        write!(f, "Pipeline({} stages on {} devices)", stages.len(), workers.len())
    }
}
