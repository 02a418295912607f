//! Record a step once, and replay it with new buffers and values.
//!
//! ```
//! use fencework::{Runtime, kernel};
//!
//! kernel! {
//!     fn descend(rate: f32, gradient: &[f32], weights: &mut [f32]);
//!     host { weights.iter_mut().zip(gradient).for_each(|(w, g)| *w -= rate * g) }
//! }
//!
//! # fn main() -> fencework::Result<()> {
//! let rt = Runtime::host(2)?;
//! let (d0, d1) = (rt.device(0)?, rt.device(1)?);
//! let (mut weights, batch) = (d0.zeros::<f32>(2)?, d1.alloc::<f32>(2)?);
//! let mut step = rt.record("step", (&mut weights, &batch, 0f32), |(weights, batch, rate)| {
//!     descend(&d0, rate, &d0.fetch(batch)?, weights)?;
//!     weights.read()
//! })?;
//! for (rate, expected) in [(1.0f32, [-1.0, -2.0]), (0.5, [-1.5, -3.0])] {
//!     let batch = d1.upload(&[1.0f32, 2.0])?;
//!     let (read, _fence) = step.replay((&mut weights, &batch, rate))?;
//!     assert_eq!(read.wait()?, expected);
//! }
//! # Ok(()) }
//! ```

mod capture;
mod clock;
mod compiled;
mod dot;
mod inputs;
mod layout;
mod memory;
mod order;
mod originals;
mod program;
pub(crate) mod recording;
mod replay;
mod results;
mod segment;
mod variable;

use std::borrow::Cow;
use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::Arc;

use compiled::Compiled;
pub use inputs::{Binder, Buffers, Inputs, Lends};
pub(crate) use inputs::{Lender, Token, inputs};
pub use memory::Footprint;
use memory::Sharing;
use originals::Originals;
pub(crate) use program::{Action, Body};
use recording::Recorder;
pub use results::Results;
pub(crate) use results::{Maker, Planner};
use segment::Segment;
pub(crate) use variable::Passed;
pub use variable::Variable;
#[doc(hidden)]
pub use variable::value_for_clauses;

use crate::ledger::Class;
use crate::{Buffer, Element, Error, ErrorKind, Fence, MemoryKind, Queue, Result, Runtime, invoke};

/// Operations on any devices and streams, with the memory that they use among themselves, which
/// can be submitted again and again. [`Runtime::record`] makes one, which returns `R`.
///
/// It holds no address of yours: each replay borrows its buffers anew. Dropping it cancels nothing.
pub struct Graph<R: Results = ()> {
    compiled: Arc<Compiled>,
    plan: Arc<R::Plan>,
    /// By track.
    queues: Vec<Queue>,
    /// By step.
    segments: Vec<Option<Arc<Segment>>>,
    arenas: Arc<Sharing>,
    constants: Vec<Buffer<u8>>,
}

/// Graphs.
impl Runtime {
    /// Runs `function` now, on this thread, and records the operations that it submits in place of
    /// running them. `arguments` show what a replay's will be like. They are neither read nor
    /// written, and may be unwritten.
    ///
    /// A buffer that `function` allocates belongs to the graph, and takes no memory yet. Its Rust code
    /// is not run again, so whatever that works out, but for [`Variable`]s, is the same at every replay.
    ///
    /// # Errors
    /// The function's own. Inside it, it is [`InvalidUse`](ErrorKind::InvalidUse) to use a buffer that is
    /// neither an argument nor the graph's, to put another buffer in an argument's place, to wait or
    /// poll, to upload anything but a [`constant`](Queue::constant), and to map buffers or use files.
    #[track_caller]
    pub fn record<A: Inputs, R: Results>(
        &self,
        name: &'static str,
        mut arguments: A,
        function: impl for<'x> FnOnce(A::Lent<'x>) -> Result<R>,
    ) -> Result<Graph<R>> {
        let (home, site) = (&self.devices()[0].handle.state.home, Location::caller());
        self.devices()[0].handle.state.check_open()?;
        home.check_caller()?;
        if recording::is_active() {
            return Err(Error::here(
                ErrorKind::InvalidUse,
                "recordings do not nest: record that graph first, and replay it in this one",
            ));
        }
        let blame = |error: Error| error.within(format_args!("recording `{name}`")).or_at(site);
        let (recorder, mut lender, originals) = {
            let binder = bind(&mut arguments);
            let (recorder, lender) = Recorder::new(home, name, &binder).map_err(blame)?;
            (recorder, lender, Originals::of(&binder))
        };
        let (results, mut recorder) = recording::run(recorder, || {
            catch_unwind(AssertUnwindSafe(|| function(arguments.lend(&mut lender))))
        });
        let restored = originals.restore(bind(&mut arguments));
        let results = results.unwrap_or_else(|panic| resume_unwind(panic));
        let plan = results
            .and_then(|results| restored.and_then(|()| results.plan(&mut Planner(&mut recorder))))
            .map_err(blame)?;
        let compiled =
            recorder.finish().and_then(|program| Compiled::new(program, home)).map_err(blame)?;
        let queues = compiled.program.tracks.iter().map(|track| track.queue.clone()).collect();
        Ok(Graph::new(Arc::new(compiled), Arc::new(plan), queues))
    }
}

fn bind(arguments: &mut impl Inputs) -> Binder<'_> {
    let mut binder = Binder::new();
    arguments.declare(&mut binder, Token(()));
    binder
}

impl<R: Results> Graph<R> {
    fn new(compiled: Arc<Compiled>, plan: Arc<R::Plan>, queues: Vec<Queue>) -> Self {
        Self {
            segments: compiled.segments(),
            compiled,
            plan,
            queues,
            arenas: Arc::default(),
            constants: Vec::new(),
        }
    }

    /// Submits the graph's operations on these [arguments](Inputs), and returns its
    /// [results](Results) with one fence for all of it. Inside a recording, it becomes a part of that.
    ///
    /// It is ordered against other work by its arguments, as any operation is. If an argument is
    /// poisoned or one of its operations fails, then the fence fails, and all else that it writes may
    /// be poisoned too.
    ///
    /// # Errors
    /// If an argument differs from the recording's in type, length, device or kind, or is unwritten
    /// where it is read, or [`OutOfMemory`](ErrorKind::OutOfMemory). Nothing has been submitted then.
    /// Any other error of a [`Queue`] ends the replay at the operation that was refused.
    #[track_caller]
    pub fn replay(&mut self, mut arguments: impl Inputs) -> Result<(R, Fence)> {
        self.replay_on(None, &bind(&mut arguments))
    }

    #[track_caller]
    fn replay_on(&mut self, queue: Option<&Queue>, binder: &Binder<'_>) -> Result<(R, Fence)> {
        let (home, name) = (Arc::clone(&self.compiled.home), self.compiled.program.name);
        if queue.is_some_and(|queue| !Arc::ptr_eq(&queue.handle.state.home, &home)) {
            return Err(Error::here(
                ErrorKind::WrongDevice,
                format_args!("the graph `{name}` belongs to another runtime"),
            ));
        }
        let scope = invoke::Invocation::begin(&home, name, Fence::default())?;
        let results = match self.compiled.program.check(binder) {
            Ok(()) if recording::is_active() => self.record_again(queue, binder),
            Ok(()) => self.submit(queue, binder),
            Err(difference) => Err(difference),
        };
        scope.end(results)
    }

    /// A further graph that does the same, with memory and streams of its own, so that the two can
    /// run at once.
    ///
    /// # Errors
    /// If the runtime has shut down.
    #[track_caller]
    pub fn instance(&self) -> Result<Self> {
        let mut queues = Vec::new();
        for track in &self.compiled.program.tracks {
            queues.push(match track.class {
                None | Some(Class::Compute) => Queue::clone(&*track.queue.device().stream()?),
                Some(_) => track.queue.clone(),
            });
        }
        Ok(Self::new(Arc::clone(&self.compiled), Arc::clone(&self.plan), queues))
    }

    /// How many operations were recorded.
    pub fn node_count(&self) -> usize {
        self.compiled.program.nodes.iter().filter(|node| node.track.is_some()).count()
    }

    /// How many operations a replay submits: one for each transfer, and one for each run of other
    /// nodes on a stream that has no edge to or from another stream.
    pub fn step_count(&self) -> usize {
        self.segments.len() - (self.compiled.program.nodes.len() - self.node_count())
    }

    /// Its nodes and their edges, for Graphviz's `dot`. Each box is one of its [steps](Self::step_count).
    pub fn to_dot(&self) -> String {
        self.compiled.to_dot()
    }
}

/// Graphs.
impl Queue {
    /// As [`Graph::replay`], after this queue's fences. What was recorded on this device's compute
    /// stream runs on this queue's.
    ///
    /// # Errors
    /// As for [`Graph::replay`].
    #[track_caller]
    pub fn replay<R: Results>(
        &self,
        graph: &mut Graph<R>,
        mut arguments: impl Inputs,
    ) -> Result<(R, Fence)> {
        graph.replay_on(Some(self), &bind(&mut arguments))
    }

    /// A read-only buffer that holds `data`. In a recording, that freezes the data into the graph,
    /// which uploads it once.
    ///
    /// # Errors
    /// As for [`upload`](Self::upload).
    #[track_caller]
    pub fn constant<'a, T: Element>(
        &self,
        data: impl Into<Cow<'a, [T]>>,
    ) -> Result<Arc<Buffer<T>>> {
        let data = data.into();
        let buffer = match recording::is_active() {
            true => Buffer::recorded(
                &self.handle,
                MemoryKind::Device,
                data.len(),
                Some(bytemuck::cast_slice(&data).into()),
            ),
            false => self.upload(data),
        };
        buffer.map(Arc::new)
    }
}

impl<R: Results> fmt::Debug for Graph<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Graph({:?}, {} nodes in {} steps)",
            self.compiled.program.name,
            self.node_count(),
            self.step_count()
        )
    }
}
