//! A segment on a GPU: CUDA graphs for the runs of nodes whose addresses and values hold still.
//!
//! A CUDA graph has those frozen into it. One change has the runs that it affects captured again.
//! An input that keeps changing, such as a batch or a step count, would cost that at every replay,
//! so its nodes are left out of the graphs and launched as they are, until it settles.

use std::collections::HashMap;
use std::ops::Range;

use fencework_devices::StreamId;
use fencework_devices::cuda::Executable;

use super::segment::Segment;
use crate::work::{Issue, Progress};
use crate::{Error, Result};

/// An input is restless while it has changed twice within so many replays.
const SETTLING_REPLAYS: u64 = 32;
/// Fewer nodes are launched sooner than a graph of them is.
const CAPTURED_NODES_MIN: usize = 3;

#[derive(Default)]
struct Input {
    /// The last two replays that changed it, latest first. Replays count from one.
    changes: [u64; 2],
    is_restless: bool,
}

struct Piece {
    nodes: Range<usize>,
    form: Form,
}

enum Form {
    Launched,
    /// To be captured once it has run on this stream as it is, if it has a closure. A library may
    /// then allocate or load what it needs, which a capture forbids.
    Uncaptured(Option<StreamId>),
    /// Libraries keep workspaces for each stream, so with a closure it runs only on its own.
    Captured(Option<StreamId>, Executable),
}

#[derive(Default)]
pub(super) struct Captures {
    /// The places' addresses, and then the variables.
    inputs: Vec<Input>,
    addresses: Vec<u64>,
    /// Where each lies among the graph's values, and its bytes at the last replay.
    variables: Vec<(Range<usize>, Vec<u8>)>,
    numbers: HashMap<Range<usize>, usize>,
    /// By node.
    inputs_of: Vec<Vec<usize>>,
    replays: u64,
    pieces: Vec<Piece>,
}

impl Captures {
    pub fn new(places: usize) -> Self {
        Self {
            inputs: (0..places).map(|_| Input::default()).collect(),
            addresses: vec![0; places],
            replays: 1,
            ..Self::default()
        }
    }

    pub fn add_node(&mut self, mut inputs: Vec<usize>, variables: &[Range<usize>]) {
        for variable in variables {
            inputs.push(*self.numbers.entry(variable.clone()).or_insert_with(|| {
                self.variables.push((variable.clone(), Vec::new()));
                self.inputs.push(Input::default());
                self.inputs.len() - 1
            }));
        }
        self.inputs_of.push(inputs);
    }

    pub fn note_address(&mut self, place: usize, address: u64) {
        if std::mem::replace(&mut self.addresses[place], address) != address {
            self.note_change(place);
        }
    }

    fn note_change(&mut self, input: usize) {
        if !self.pieces.is_empty() {
            self.inputs[input].changes = [self.replays, self.inputs[input].changes[0]];
        }
    }

    pub fn issue(
        &mut self,
        segment: &Segment,
        values: &[u8],
        issue: &mut Issue<'_>,
    ) -> Result<Progress> {
        for number in 0..self.variables.len() {
            let (bytes, last) = &mut self.variables[number];
            let value = &values[bytes.clone()];
            if last != value {
                value.clone_into(last);
                self.note_change(self.addresses.len() + number);
            }
        }
        let mut is_stale = self.pieces.is_empty();
        for input in &mut self.inputs {
            let is_restless =
                input.changes[1] > 0 && input.changes[1] + SETTLING_REPLAYS > self.replays;
            is_stale |= std::mem::replace(&mut input.is_restless, is_restless) != is_restless;
            is_stale |= !is_restless && input.changes[0] == self.replays;
        }
        if is_stale {
            self.cut();
        }
        self.replays += 1;
        for piece in &mut self.pieces {
            if piece.issue(segment, values, issue)? != Progress::Done {
                return Ok(Progress::Starved);
            }
        }
        Ok(Progress::Done)
    }

    /// Cuts the nodes into pieces, and keeps those that are as they were.
    fn cut(&mut self) {
        let mut old = HashMap::<_, _>::from_iter(
            self.pieces.drain(..).map(|piece| (piece.nodes, piece.form)),
        );
        let any = |inputs: &Vec<usize>, test: &dyn Fn(&Input) -> bool| {
            inputs.iter().any(|&input| test(&self.inputs[input]))
        };
        let is_restless = |inputs: &Vec<usize>| any(inputs, &|input| input.is_restless);
        let mut start = 0;
        for run in self.inputs_of.chunk_by(|a, b| is_restless(a) == is_restless(b)) {
            let nodes = start..start + run.len();
            let has_changed =
                run.iter().any(|inputs| any(inputs, &|input| input.changes[0] == self.replays));
            let form = match old.remove(&nodes) {
                _ if is_restless(&run[0]) || run.len() < CAPTURED_NODES_MIN => Form::Launched,
                Some(captured @ Form::Captured(..)) if !has_changed => captured,
                _ => Form::Uncaptured(None),
            };
            start = nodes.end;
            self.pieces.push(Piece { nodes, form });
        }
    }
}

impl Piece {
    fn has_closure(&self, segment: &Segment) -> bool {
        segment.nodes[self.nodes.clone()].iter().any(|node| node.body.is_closure)
    }

    fn issue(
        &mut self,
        segment: &Segment,
        values: &[u8],
        issue: &mut Issue<'_>,
    ) -> Result<Progress> {
        let stream = issue.stream;
        let is_ready = match self.form {
            Form::Launched => None,
            Form::Captured(own, _) if own.is_none_or(|own| own == stream) => None,
            Form::Uncaptured(Some(warm)) if warm == stream => Some(true),
            _ => Some(!self.has_closure(segment)),
        };
        match is_ready {
            Some(true) => self.form = self.capture(segment, values, issue),
            Some(false) => self.form = Form::Uncaptured(Some(stream)),
            None => {}
        }
        match &self.form {
            _ if issue.fault.is_some() => Ok(Progress::Starved),
            Form::Captured(_, executable) => {
                // SAFETY: it holds this replay's addresses and values, whose waits have been passed.
                let launched =
                    unsafe { Issue::cuda(issue.backend).launch_graph(stream, executable) };
                issue.started(launched.map(|()| Progress::Done))
            }
            _ => segment.issue(&mut self.nodes.clone(), values, issue),
        }
    }

    /// Nothing runs. If it fails, launching the nodes either works or shows which one is at fault.
    fn capture(&self, segment: &Segment, values: &[u8], issue: &mut Issue<'_>) -> Form {
        let stream = issue.stream;
        let captured = Issue::cuda(issue.backend)
            .begin_capture(stream)
            .map_err(Error::from_backend)
            .and_then(|()| {
                let issued = segment.issue(&mut self.nodes.clone(), values, issue);
                let executable =
                    Issue::cuda(issue.backend).end_capture(stream).map_err(Error::from_backend);
                issued.and(executable)
            });
        captured.map_or_else(
            |why| {
                tracing::warn!("{} nodes of a graph are launched one by one, since they cannot be captured: {why}", self.nodes.len());
                Form::Launched
            },
            |executable| Form::Captured(self.has_closure(segment).then_some(stream), executable),
        )
    }
}
