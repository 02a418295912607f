//! The ways to hand batches over and to get their results: blocking or async, one or many.

use std::panic::Location;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::{fmt, iter};

use futures::stream::{self, Stream, StreamExt};

use super::session::{Batch, Session};
use super::{Inputs, Outputs, Pipeline, Shared};
use crate::{Error, ErrorKind, FenceFuture, Refused, Result};

/// An iterator's next batch may wait for the last one's result, which could then never be given.
const ITERATOR_DEPTH: usize = 1;
const STREAM_DEPTH: usize = 2;

impl<I: Inputs, O: Outputs> Pipeline<I, O> {
    /// Takes a batch, without a copy, and submits its first chunks. The rest are submitted while the result is
    /// waited for or awaited. Each input is released once its last chunk has gone up.
    ///
    /// # Errors
    /// [`LengthMismatch`](ErrorKind::LengthMismatch) unless all inputs hold the same number of whole rows,
    /// [`OutOfMemory`](ErrorKind::OutOfMemory) if an output does not fit,
    /// [`WrongDevice`](ErrorKind::WrongDevice) for a device of another runtime, and
    /// [`InvalidUse`](ErrorKind::InvalidUse) for a pipeline that is incomplete. The error comes with the batch.
    #[track_caller]
    pub fn run(&mut self, batch: I::Batch) -> Result<Run<'_, O>, Refused<I::Batch>> {
        let batch = open::<I, O>(&self.shared, &self.outputs, batch)?;
        let mut run = Run::new(self, false);
        run.session.push(batch);
        run.session.advance(false);
        Ok(run)
    }

    /// The results of each of `batches`, in order. It takes a batch only when it holds fewer than its
    /// [depth](Self::depth). One that fails or is refused gives an error, and the later ones go on.
    #[track_caller]
    pub fn run_iter<'a>(
        &'a mut self,
        batches: impl IntoIterator<Item = I::Batch, IntoIter: 'a>,
    ) -> impl Iterator<Item = Result<O::Results>> + 'a {
        let depth = self.shared.depth.unwrap_or(ITERATOR_DEPTH);
        let mut run = Run::new(self, true);
        let mut batches = batches.into_iter().fuse();
        let mut held = None;
        iter::from_fn(move || {
            run.fill::<I>(depth, &mut held, || batches.next());
            (!run.session.is_empty()).then(|| run.wait_for_first())
        })
    }

    /// As [`run_iter`](Self::run_iter), for async code.
    ///
    /// # Cancel safety
    /// Dropping the future of its next item loses nothing.
    #[track_caller]
    pub fn run_stream<'a>(
        &'a mut self,
        batches: impl Stream<Item = I::Batch> + 'a,
    ) -> impl Stream<Item = Result<O::Results>> + Unpin + 'a {
        let depth = self.shared.depth.unwrap_or(STREAM_DEPTH);
        let mut run = Run::new(self, true);
        let mut batches = Box::pin(batches.fuse());
        let mut held = None;
        stream::poll_fn(move |context| {
            run.fill::<I>(depth, &mut held, || {
                if let Poll::Ready(batch) = batches.poll_next_unpin(context) { batch } else { None }
            });
            match run.session.is_empty() {
                true if batches.is_done() => Poll::Ready(None),
                true => Poll::Pending,
                false => pin!(&mut run).poll(context).map(Some),
            }
        })
    }
}

#[track_caller]
fn open<I: Inputs, O: Outputs>(
    shared: &Shared,
    outputs: &O,
    batch: I::Batch,
) -> Result<Batch, Refused<I::Batch>> {
    let (mut sources, mut sinks) = (Vec::new(), Vec::new());
    let rows = match shared.check() {
        Ok(()) => count_rows::<I>(shared, &batch),
        Err(error) => Err(error),
    };
    let opened = match rows {
        Ok(rows) => outputs.open(rows, &mut sinks).map(|()| rows),
        refused => refused,
    };
    match opened {
        Ok(rows) => {
            I::take(batch, &mut sources);
            Ok(Batch::new(rows, sources, sinks))
        }
        Err(error) => Err(Refused { error, value: batch }),
    }
}

#[track_caller]
fn count_rows<I: Inputs>(shared: &Shared, batch: &I::Batch) -> Result<usize> {
    let (columns, mut sizes) = (shared.stages.inputs(), Vec::new());
    I::measure(batch, &mut sizes);
    if !columns.clone().map(|column| column.element).eq(sizes.iter().map(|&(element, _)| element)) {
        let why = format!(
            "the batch has {} inputs, which are not the pipeline's {}",
            sizes.len(),
            columns.len()
        );
        return Err(Error::here(ErrorKind::LengthMismatch, why));
    }
    let mut rows = None;
    for (index, (column, (_, len))) in columns.zip(sizes).enumerate() {
        let (width, expected) = (column.width, *rows.get_or_insert(len / column.width));
        let flaw = match len {
            _ if !len.is_multiple_of(width) => {
                format!("{len} elements, which are not whole rows of {width}")
            }
            _ if len / width != expected => {
                format!("{} rows, and input 0 has {expected}", len / width)
            }
            _ => continue,
        };
        return Err(Error::here(
            ErrorKind::LengthMismatch,
            format_args!("input {index} of the batch has {flaw}"),
        ));
    }
    Ok(rows.unwrap_or(0))
}

/// A batch on its way through a pipeline. Wait for it, or await it: only then does it go on.
///
/// # Cancel safety
/// Dropping it discards the batch. The chunks that have been submitted still run.
#[must_use = "a batch goes on only while it is waited for"]
pub struct Run<'a, O> {
    session: Session<'a>,
    outputs: &'a O,
    waiting: Option<FenceFuture>,
}

impl<'a, O: Outputs> Run<'a, O> {
    #[track_caller]
    fn new<I>(Pipeline { shared, outputs, .. }: &'a mut Pipeline<I, O>, is_streamed: bool) -> Self {
        Self {
            session: Session::new(shared, is_streamed, Location::caller()),
            outputs,
            waiting: None,
        }
    }

    /// Blocks until all results have landed, with the rows in their order.
    ///
    /// # Errors
    /// That of a chunk, with its rows. No further chunk is then submitted, and those under way have ended.
    #[track_caller]
    pub fn wait(mut self) -> Result<O::Results> {
        self.wait_for_first()
    }

    /// Takes batches until it has `depth` of them. One whose outputs do not fit yet is `held` until the others have left.
    fn fill<I: Inputs>(
        &mut self,
        depth: usize,
        held: &mut Option<I::Batch>,
        mut next: impl FnMut() -> Option<I::Batch>,
    ) {
        // With a depth of zero it still takes each batch, to give its refusal.
        while self.session.len() < depth.max(1)
            && (held.is_none() || self.session.is_empty())
            && let Some(batch) = held.take().or_else(&mut next)
        {
            match open::<I, O>(self.session.shared(), self.outputs, batch) {
                Ok(batch) => self.session.push(batch),
                Err(Refused { error, value })
                    if error.kind() == ErrorKind::OutOfMemory && !self.session.is_empty() =>
                {
                    *held = Some(value)
                }
                Err(refused) => self.session.push(self.session.refused(&refused.error)),
            }
            self.session.advance(false);
            self.waiting = None;
        }
    }

    fn first_results(&mut self) -> Option<Result<O::Results>> {
        let Batch { sinks, failure, .. } = self.session.pop()?;
        Some(failure.map_or_else(
            || Ok(self.outputs.close(&mut sinks.into_iter())),
            |(_, error)| Err(error),
        ))
    }

    #[track_caller]
    fn wait_for_first(&mut self) -> Result<O::Results> {
        let mut has_waited = false;
        loop {
            self.session.advance(has_waited);
            if let Some(results) = self.first_results() {
                return results;
            }
            let awaited = self.session.awaited();
            has_waited = !awaited.is_resolved();
            awaited.wait().inspect_err(|_| self.session.abandon_first())?;
        }
    }
}

impl<O: Outputs> Future for Run<'_, O> {
    type Output = Result<O::Results>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut has_waited = true;
        loop {
            let waited = self.waiting.as_mut().map(|waiting| Pin::new(waiting).poll(context));
            has_waited &= waited.is_some();
            let waited = ready!(waited.unwrap_or(Poll::Ready(Ok(()))));
            self.waiting = None;
            waited.inspect_err(|_| self.session.abandon_first())?;
            self.session.advance(std::mem::take(&mut has_waited));
            if let Some(results) = self.first_results() {
                return Poll::Ready(results);
            }
            self.waiting = Some(self.session.awaited().into_future());
        }
    }
}

impl<O> fmt::Debug for Run<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").finish_non_exhaustive()
    }
}
