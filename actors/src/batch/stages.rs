//! A pipeline's stages, and how one chunk is put through them.

use std::collections::HashMap;
use std::ops::{Deref, Range};
use std::sync::Arc;

use fencework_topology::Space;
use smallvec::SmallVec;

use super::column::{Layout, Operand, Reads, Writes};
use super::constant::{ConstantCopies, Replicas};
use super::ends::{Landing, Sink, Source};
use super::invalid;
use super::split::HELD;
use crate::pool::ALIGNMENT;
use crate::{Buffer, Device, Error, ErrorKind, Queue, Result, View};

/// Some rows of a batch, on one device. It dereferences to that device's [`Queue`].
#[derive(Debug)]
pub struct Chunk {
    device: Device,
    rows: Range<usize>,
}

impl Chunk {
    /// Which of the batch's rows it has. There is at least one.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }
}

impl Deref for Chunk {
    type Target = Queue;

    fn deref(&self) -> &Queue {
        &self.device
    }
}

impl AsRef<Queue> for Chunk {
    fn as_ref(&self) -> &Queue {
        self
    }
}

type Body = dyn for<'a> FnMut(
        &Chunk,
        &mut dyn Iterator<Item = &'a View<u8>>,
        &mut dyn Iterator<Item = &'a mut View<u8>>,
    ) -> Result<()>
    + Send;

enum Read {
    /// By its index.
    Column(usize),
    Constant(Arc<Replicas>),
}

impl Read {
    fn column(&self) -> Option<usize> {
        if let Self::Column(index) = self { Some(*index) } else { None }
    }
}

struct Stage {
    reads: Vec<Read>,
    /// Columns are numbered as they are first written, so these are neighbours.
    writes: Range<usize>,
    body: Box<Body>,
}

struct Slot {
    layout: Layout,
    /// The last stage that uses it.
    last: Option<usize>,
    /// Its first place among the outputs, if it is one.
    output: Option<usize>,
}

pub(super) struct Stages {
    /// The inputs come first.
    columns: Vec<Slot>,
    inputs: usize,
    outputs: Vec<Layout>,
    /// By a column's id, its first place in `columns`, and its first in `outputs`.
    column_indices: HashMap<u64, usize>,
    output_indices: HashMap<u64, usize>,
    /// Each is here once, by its key.
    constants: HashMap<usize, Arc<Replicas>>,
    copies: Arc<ConstantCopies>,
    stages: Vec<Stage>,
}

pub(super) type Landings = SmallVec<Landing, 2>;

impl Stages {
    pub fn new(inputs: Vec<Layout>, outputs: Vec<Layout>, copies: Arc<ConstantCopies>) -> Self {
        let mut output_indices = HashMap::new();
        for (index, output) in outputs.iter().enumerate() {
            output_indices.entry(output.id).or_insert(index);
        }
        let mut stages = Self {
            columns: Vec::new(),
            inputs: inputs.len(),
            outputs,
            column_indices: HashMap::new(),
            output_indices,
            constants: HashMap::new(),
            copies,
            stages: Vec::new(),
        };
        for layout in inputs {
            stages.add_column(layout, None);
        }
        stages
    }

    fn add_column(&mut self, layout: Layout, last: Option<usize>) {
        self.column_indices.entry(layout.id).or_insert(self.columns.len());
        let output = self.output_indices.get(&layout.id).copied();
        self.columns.push(Slot { layout, last, output });
    }

    pub fn len(&self) -> usize {
        self.stages.len()
    }

    pub fn inputs(&self) -> impl ExactSizeIterator<Item = Layout> + Clone {
        self.columns[..self.inputs].iter().map(|column| column.layout)
    }

    fn index_of(&self, layout: Layout) -> Option<usize> {
        self.column_indices.get(&layout.id).copied()
    }

    #[track_caller]
    pub fn add<R: Reads, W: Writes, T>(
        &mut self,
        reads: R,
        writes: W,
        mut body: impl for<'a> FnMut(&Chunk, R::Views<'a>, W::Views<'a>) -> Result<T> + Send + 'static,
    ) -> Result<()> {
        let (mut operands, mut written, mut read) = (Vec::new(), Vec::new(), Vec::new());
        reads.list(&mut operands);
        writes.list(&mut written);
        let (first, last) = (self.columns.len(), Some(self.stages.len()));
        for operand in operands {
            read.push(match operand {
                Operand::Column(layout) => {
                    let Some(index) = self.index_of(layout) else {
                        return Err(unwritten("this stage reads", layout));
                    };
                    self.columns[index].last = last;
                    Read::Column(index)
                }
                Operand::Constant(constant) => {
                    self.constants.insert(constant.key(), Arc::clone(&constant));
                    Read::Constant(constant)
                }
            });
        }
        for layout in written {
            if self.index_of(layout).is_some() {
                let site = layout.site;
                return Err(invalid(format_args!(
                    "this stage writes the column made at {site}, which already has a value; write a new one"
                )));
            }
            self.add_column(layout, last);
        }
        let body: Box<Body> = Box::new(move |chunk, read, written| {
            body(chunk, reads.views(read), writes.views(written)).map(drop)
        });
        self.stages.push(Stage { reads: read, writes: first..self.columns.len(), body });
        Ok(())
    }

    #[track_caller]
    pub fn check(&self) -> Result<()> {
        if self.inputs == 0 || self.outputs.is_empty() {
            return Err(invalid("a pipeline needs an input and an output"));
        }
        for (index, Slot { layout, .. }) in self.columns.iter().enumerate() {
            let is_repeated = index < self.inputs && self.index_of(*layout) != Some(index);
            if is_repeated || !(1..=isize::MAX as usize).contains(&layout.row_bytes) {
                let flaw = if is_repeated {
                    "is an input twice".into()
                } else {
                    format!("has a width of {}", layout.width)
                };
                return Err(invalid(format_args!("the column made at {} {flaw}", layout.site)));
            }
        }
        match self.outputs.iter().find(|&&output| self.index_of(output).is_none()) {
            Some(&output) => Err(unwritten("an output is", output)),
            None => Ok(()),
        }
    }

    /// The bytes that a row takes on its way through all stages, with no reuse.
    pub fn row_bytes(&self) -> usize {
        self.columns.iter().fold(0, |sum, column| sum.saturating_add(column.layout.row_bytes))
    }

    /// What a chunk's buffers may take besides its rows.
    pub fn padding_bytes(&self) -> usize {
        self.columns.len() * ALIGNMENT as usize
    }

    pub fn constant_bytes_missing_on(&self, device: &Device) -> usize {
        self.constants
            .values()
            .map(|constant| constant.bytes_missing_on(device, &self.copies))
            .sum()
    }

    /// Submits all of a chunk's work. If that is refused, no result has been sent, so the rows can be
    /// tried again.
    ///
    /// # Safety
    /// The sinks have these rows, and no earlier call for any of them has succeeded.
    #[track_caller]
    pub unsafe fn submit(
        &mut self,
        device: &Device,
        rows: Range<usize>,
        sources: &[Arc<Source>],
        sinks: &mut [Sink],
    ) -> Result<Result<Landings>> {
        // In memory that an earlier chunk still uses, nothing would overlap. A host device does one thing
        // at a time anyway, and reuse keeps its caches warm.
        let slack = (device.info().space != Space::Host)
            .then(|| rows.len().saturating_mul(self.row_bytes()).saturating_mul(HELD));
        let Self { columns, outputs, column_indices, copies, stages, .. } = self;
        let chunk = Chunk { device: device.clone(), rows: rows.clone() };
        let bytes = |layout: Layout| rows.start * layout.row_bytes..rows.end * layout.row_bytes;
        let mut values = SmallVec::<Option<Buffer<u8>>, 8>::from_iter(columns.iter().map(|_| None));
        // An output that is to land on this device is written in place.
        let make = |index: usize| {
            let Slot { layout, output, .. } = columns[index];
            let made = match output.and_then(|output| sinks[output].on(device)) {
                Some(whole) => whole.slice(bytes(layout)).map(|part| Buffer::sharing(&part.region)),
                None => {
                    device.alloc(rows.len().saturating_mul(layout.row_bytes)).inspect(|buffer| {
                        if let Some(slack) = slack {
                            device.handle.state.place_with_slack(buffer.region.key, slack);
                        }
                    })
                }
            };
            made.map_err(|error| of_column(layout, &error))
        };
        // An input goes up just before its first use, and one that has none stays where it is.
        let upload = |values: &mut [Option<Buffer<u8>>], index: usize| {
            if values[index].is_none() {
                let start = bytes(columns[index].layout).start;
                device.write_shared(&sources[index], start, values[index].insert(make(index)?))?;
            }
            Ok::<_, Error>(())
        };
        for (number, Stage { reads, writes, body }) in stages.iter_mut().enumerate() {
            let mut whole = SmallVec::<_, 4>::new();
            for read in &*reads {
                match read {
                    Read::Column(index) => upload(&mut values, *index)?,
                    Read::Constant(constant) => whole.push(constant.on(device, copies)?),
                }
            }
            for index in writes.clone() {
                values[index] = Some(make(index)?);
            }
            let ((earlier, later), mut whole) = (values.split_at_mut(writes.start), whole.iter());
            let mut read = reads.iter().filter_map(|read| match *read {
                Read::Column(index) => earlier[index].as_deref(),
                Read::Constant(_) => whole.next().map(|constant| &***constant),
            });
            body(&chunk, &mut read, &mut later.iter_mut().map_while(|value| value.as_deref_mut()))?;
            for index in reads.iter().filter_map(Read::column).chain(writes.clone()) {
                if columns[index].last == Some(number) && columns[index].output.is_none() {
                    values[index] = None;
                }
            }
        }
        let index_of = |layout: Layout| column_indices[&layout.id];
        outputs.iter().try_for_each(|&output| upload(&mut values, index_of(output)))?;
        let land = |(&layout, sink): (&Layout, &mut Sink)| {
            let value = values[index_of(layout)].as_ref().expect("an output is kept");
            let landing = match sink.on(device).filter(|whole| whole.region.key == value.region.key)
            {
                Some(_) => device.check_written(value).map(|()| None),
                // SAFETY: the same contract.
                None => unsafe { sink.receive(device, value, bytes(layout).start) },
            };
            let explain = |error: Error| match error.kind() {
                ErrorKind::Unwritten => {
                    Error::new(error.kind(), "its stage has not written all of it")
                }
                _ => error,
            };
            landing.map_err(|error| of_column(layout, &explain(error))).transpose()
        };
        Ok(outputs.iter().zip(sinks).filter_map(land).collect())
    }
}

/// An error of a call that the pipeline has made itself.
fn of_column(column: Layout, error: &Error) -> Error {
    error.within("a column").at(column.site)
}

#[track_caller]
fn unwritten(role: &str, column: Layout) -> Error {
    let site = column.site;
    invalid(format_args!(
        "{role} the column made at {site}, which is no input, and which no earlier stage writes"
    ))
}
