//! Submits a graph with new arguments, or adds it to another's recording.

use std::any::Any;
use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::compiled::Compiled;
use super::inputs::{Binder, Bound};
use super::program::{Action, Argument, Node, Part, Program, Role, Storage, Touch};
use super::results::{Maker, Results};
use super::segment::Run;
use super::{Graph, Variable, recording};
use crate::buffer::Region;
use crate::ledger::{Call, Class, Use, Uses};
use crate::{Buffer, Error, ErrorKind, Fence, Queue, Result, View};

type Parts = SmallVec<Region, 12>;
type Reads = HashMap<usize, Box<dyn Any>>;

impl<R: Results> Graph<R> {
    /// `on` is the queue that the replay was given to, if any.
    #[track_caller]
    pub(super) fn submit(&mut self, on: Option<&Queue>, binder: &Binder<'_>) -> Result<R> {
        let (compiled, memory) = (Arc::clone(&self.compiled), Arc::clone(&self.arenas));
        let Compiled { program, order, .. } = &*compiled;
        if binder.scalars.iter().any(|(_, source)| source.is_some()) {
            return Err(Error::here(ErrorKind::InvalidUse, super::variable::OUTSIDE));
        }
        // The user's functions run before the lock is taken, since they may use a graph that shares it.
        let values = Arc::<[u8]>::from(program.values_for(binder));
        // Held throughout, so that replays which share the memory are submitted one after the other.
        let mut arenas = memory.lock();
        self.take_memory(&mut arenas)?;
        let (mut made, mut regions, mut constants) =
            (Vec::new(), Vec::new(), self.constants.iter());
        for &storage in &compiled.placed {
            let Storage { role, handle, kind, bytes, .. } = &program.storages[storage];
            let region = match role {
                Role::Argument => &binder.buffers[storage].region,
                Role::Constant(_) => &constants.next().expect("it has been uploaded").region,
                _ => {
                    made.push(Buffer::<u8>::new(handle, *kind, *bytes as usize)?);
                    &made[made.len() - 1].region
                }
            };
            // SAFETY: each buffer outlives this call.
            regions.push(unsafe { region.alias() });
        }
        // SAFETY: as above.
        regions.extend(
            compiled
                .layout
                .arenas
                .iter()
                .map(|arena| unsafe { arenas[&compiled.key_of(arena)].region.alias() }),
        );
        // A single operation is refused whole by its ledger.
        if order.steps.len() > 1 {
            compiled.check_written(&regions)?;
        }

        let mut reads = Reads::new();
        let mut fences = Vec::<Fence>::with_capacity(order.steps.len());
        for (step, segment) in order.steps.iter().zip(&self.segments) {
            let node = &program.nodes[step.nodes[0]];
            let after = step.after.iter().map(|&earlier| fences[earlier].clone());
            let fence = match (self.queue_for(node, on, after.clone()), segment) {
                (None, _) => node.stood_for(binder, after),
                (Some(queue), Some(segment)) => {
                    // SAFETY: the uses are distinct, and those that write are of places that may be written.
                    let parts = Parts::from_iter(
                        segment.uses.iter().map(|(part, _)| unsafe { part.within(&regions) }),
                    );
                    let uses = uses_of(&parts, &segment.uses);
                    let run = Run {
                        segment: Arc::clone(segment),
                        values: (!values.is_empty()).then(|| Arc::clone(&values)),
                        next: 0,
                    };
                    match queue.submit(Call::new(program.name, Class::Compute, &uses), run) {
                        Ok(fence) => fence,
                        Err(refusal) => return compiled.check_written(&regions).and(Err(refusal)),
                    }
                }
                (Some(queue), None) => {
                    // SAFETY: the recording has checked the node's own borrows.
                    let parts = node
                        .touches
                        .iter()
                        .map(|&(part, _)| unsafe { compiled.place(part).within(&regions) });
                    let value = |bytes: &Range<usize>| {
                        bytemuck::pod_read_unaligned::<u64>(&values[bytes.clone()]).into()
                    };
                    node.perform(step.nodes[0], &queue, parts.collect(), value, &mut reads)?
                }
            };
            fences.push(fence);
        }
        let (region_of, fence_of) =
            (|part| compiled.place(part), |node: usize| fences[order.step_of[node]].clone());
        Ok(self.results(&regions, &region_of, &binder.buffers, &fence_of, reads))
    }

    /// Records each node again, so that the outer graph plans and captures them as its own.
    #[track_caller]
    pub(super) fn record_again(&self, on: Option<&Queue>, binder: &Binder<'_>) -> Result<R> {
        let (program, mut made) = (&self.compiled.program, Vec::new());
        for Storage { role, handle, kind, bytes, label, .. } in
            &program.storages[program.arguments.len()..]
        {
            let constant =
                if let Role::Constant(data) = role { Some(Arc::clone(data)) } else { None };
            let buffer = Buffer::<u8>::recorded(handle, *kind, *bytes as usize, constant)?;
            label.iter().for_each(|label| buffer.set_label(label.clone()));
            made.push(buffer);
        }
        let wholes = binder
            .buffers
            .iter()
            .map(|bound| &bound.region)
            .chain(made.iter().map(|buffer| &buffer.region));
        // SAFETY: each buffer outlives this call.
        let regions = Vec::from_iter(wholes.map(|region| unsafe { region.alias() }));
        let (id, own) = program.add_values_to_recording(binder);
        let (mut fences, mut reads) = (Vec::<Fence>::new(), Reads::new());
        for (index, node) in program.nodes.iter().enumerate() {
            let after = node.after.iter().map(|&earlier| fences[earlier].clone());
            let Some(queue) = self.queue_for(node, on, after.clone()) else {
                let fence = node.stood_for(binder, after);
                fences.push(fence);
                continue;
            };
            // SAFETY: the recording has checked the node's own borrows.
            let parts = Parts::from_iter(
                node.touches.iter().map(|(part, _)| unsafe { part.within(&regions) }),
            );
            let shifted = |bytes: &Range<usize>| own + bytes.start..own + bytes.end;
            fences.push(match &node.action {
                Action::Body(body, base) => {
                    let uses = uses_of(&parts, &node.touches);
                    let (call, action) = (
                        Call::new(node.name, Class::Compute, &uses),
                        Action::Body(Arc::clone(body), own + base),
                    );
                    recording::with(|recorder| {
                        recorder.variables.extend(node.variables.iter().map(shifted));
                        recorder.add(&queue, &queue.handle.state, &call, action, node.site)
                    })?
                }
                _ => {
                    let value = |bytes: &Range<usize>| Variable {
                        value: 0,
                        slot: shifted(bytes).start as u32,
                        recording: id,
                    };
                    node.perform(index, &queue, parts, value, &mut reads)?
                }
            });
        }
        for (bound, argument) in binder.buffers.iter().zip(&program.arguments) {
            recording::with(|recorder| recorder.keep_aligned(&bound.region, argument.alignment));
        }
        Ok(self.results(
            &regions,
            &|part| part,
            &binder.buffers,
            &|node| fences[node].clone(),
            reads,
        ))
    }

    fn results(
        &self,
        regions: &[Region],
        place: &dyn Fn(Part) -> Part,
        arguments: &[Bound<'_>],
        fence_of: &dyn Fn(usize) -> Fence,
        reads: Reads,
    ) -> R {
        R::make(
            &self.plan,
            &mut Maker { regions, place, arguments, fence_of, reads, shared: HashMap::new() },
        )
    }

    /// `None` for a node that only stands for a fence.
    fn queue_for<'a>(
        &'a self,
        node: &Node,
        on: Option<&'a Queue>,
        after: impl ExactSizeIterator<Item = Fence>,
    ) -> Option<Cow<'a, Queue>> {
        let (track, own) = (&self.compiled.program.tracks[node.track?], &self.queues[node.track?]);
        let is_taken = |on: &&Queue| {
            track.class == Some(Class::Compute) && Arc::ptr_eq(&on.handle, &own.handle)
        };
        let mut queue = match on.filter(is_taken) {
            Some(on) => Cow::Borrowed(on),
            None => on.map_or(Cow::Borrowed(own), |on| Cow::Owned(own.with_terms_of(on))),
        };
        if after.len() > 0 {
            queue = Cow::Owned(queue.after(Fence::all(after)));
        }
        Some(node.kept.iter().fold(queue, |queue, kept| Cow::Owned(queue.keep(Arc::clone(kept)))))
    }
}

fn uses_of<'a>(parts: &'a [Region], touches: &[Touch]) -> Uses<'a> {
    Uses::from_iter(
        parts.iter().zip(touches).map(|(region, (_, mode))| Use::new::<u8>(region, *mode)),
    )
}

impl Node {
    fn stood_for(&self, binder: &Binder<'_>, after: impl Iterator<Item = Fence>) -> Fence {
        match &self.action {
            Action::Given(number) => binder.fences[*number].clone(),
            Action::Outside(fence) => fence.clone(),
            Action::Join => Fence::all(after),
            _ => unreachable!("any other node has a track"),
        }
    }

    /// Makes the call that was recorded, for one that is no part of a segment.
    #[track_caller]
    fn perform(
        &self,
        index: usize,
        queue: &Queue,
        mut parts: Parts,
        value: impl Fn(&Range<usize>) -> Variable<u64>,
        reads: &mut Reads,
    ) -> Result<Fence> {
        match (&self.action, &mut parts[..]) {
            (Action::Copy(None), [source, target]) => {
                queue.copy(View::<u8>::of(source), View::of_mut(target))
            }
            (Action::Copy(Some(route)), [source, target]) => {
                queue.copy_via(*route, View::<u8>::of(source), View::of_mut(target))
            }
            (Action::Fill(pattern), [target]) => {
                queue.fill_with(Arc::clone(pattern), View::of_mut(target))
            }
            (Action::Read(read), [source]) => {
                let (fence, readback) = read(queue, source)?;
                reads.insert(index, readback);
                Ok(fence)
            }
            (Action::Group(member, posting), parts) => {
                let uses = uses_of(parts, &self.touches);
                member.post(queue, self.name, &uses, posting.clone())
            }
            (Action::Signal(semaphore), []) => queue.signal(semaphore, value(&self.variables[0])),
            _ => unreachable!("each action has its own buffers"),
        }
    }
}

impl Compiled {
    /// Before anything is submitted, so that misuse changes nothing.
    #[track_caller]
    fn check_written(&self, regions: &[Region]) -> Result<()> {
        for part in &self.required {
            // SAFETY: it is only looked up.
            let region = unsafe { part.within(regions) };
            if let Some(gap) = region.device().first_unwritten(&region) {
                let (index, size) =
                    (part.storage, self.program.arguments[part.storage].element.bytes as u64);
                let [start, end] = [gap.start, gap.end + size - 1]
                    .map(|offset| (offset - regions[index].offset) / size);
                let why = format!(
                    "it reads elements {start}..{end} of buffer {index} of its arguments, which nothing has written"
                );
                return Err(Error::here(ErrorKind::Unwritten, why));
            }
        }
        Ok(())
    }
}

impl Program {
    fn values_for(&self, binder: &Binder<'_>) -> Vec<u8> {
        let mut values = [&binder.values, &self.values[binder.values.len()..]].concat();
        self.derivations.iter().for_each(|derive| derive(&mut values));
        values
    }

    /// Gives our values a part of the recording's. Returns the recording, and where that part starts.
    fn add_values_to_recording(&self, binder: &Binder<'_>) -> (u64, usize) {
        let (values, derivations) = (self.values_for(binder), self.derivations.clone());
        recording::with(|recorder| {
            let own = recorder.add_values(&values);
            let (mut copies, mut slot, start) = (Vec::new(), own.start, own.start);
            for (kind, source) in &binder.scalars {
                copies.extend(source.clone().map(|source| (recorder.own(source), slot)));
                slot += kind.bytes;
            }
            recorder.program.derivations.push(Arc::new(move |values| {
                copies.iter().for_each(|(source, slot)| values.copy_within(source.clone(), *slot));
                derivations.iter().for_each(|derive| derive(&mut values[own.clone()]));
            }));
            (recorder.id, start)
        })
    }

    /// Whether the arguments are like those of the recording.
    #[track_caller]
    pub fn check(&self, binder: &Binder<'_>) -> Result<()> {
        let counts = [binder.buffers.len(), binder.scalars.len(), binder.fences.len()];
        let recorded = [self.arguments.len(), self.scalars.len(), self.fences];
        if let Some(((what, count), recorded)) = ["buffers", "values", "fences"]
            .iter()
            .zip(counts)
            .zip(recorded)
            .find(|((_, a), b)| a != b)
        {
            return Err(Error::here(
                ErrorKind::LengthMismatch,
                format_args!(
                    "its arguments have {count} {what}, and it was recorded with {recorded}"
                ),
            ));
        }
        if binder.shape() != self.shape {
            let why = "its arguments are arranged unlike the recording's: a map has other keys, or a list or an `Option` another length";
            return Err(Error::here(ErrorKind::InvalidUse, why));
        }
        if let Some((index, ((given, _), recorded))) =
            binder.scalars.iter().zip(&self.scalars).enumerate().find(|(_, ((a, _), b))| !a.is(b))
        {
            let why = format!(
                "value {index} of its arguments is {}, and it was recorded with {}",
                (given.name)(),
                (recorded.name)()
            );
            return Err(Error::here(ErrorKind::InvalidUse, why));
        }
        for (index, ((bound, argument), storage)) in
            binder.buffers.iter().zip(&self.arguments).zip(&self.storages).enumerate()
        {
            if let Some((kind, how)) = difference(bound, argument, storage, &binder.buffers) {
                return Err(Error::here(
                    kind,
                    format_args!("buffer {index} of its arguments {how}"),
                ));
            }
        }
        Ok(())
    }
}

#[inline]
fn difference(
    bound: &Bound<'_>,
    argument: &Argument,
    storage: &Storage,
    all: &[Bound<'_>],
) -> Option<(ErrorKind, String)> {
    use ErrorKind::{InvalidUse, LengthMismatch, WrongDevice};
    let (region, size) = (&bound.region, argument.element.bytes as u64);
    let differs = |kind, given: &dyn std::fmt::Display, recorded: &dyn std::fmt::Display| {
        Some((kind, format!("{given}, and it was recorded with {recorded}")))
    };
    let follows = |before: &Region| {
        Arc::ptr_eq(&before.handle, &region.handle)
            && before.key == region.key
            && before.offset + before.bytes == region.offset
    };
    if !bound.element.is(&argument.element) {
        differs(
            InvalidUse,
            &format_args!("holds {}", (bound.element.name)()),
            &(argument.element.name)(),
        )
    } else if region.bytes != storage.bytes {
        differs(
            LengthMismatch,
            &format_args!("has {} elements", region.bytes / size),
            &(storage.bytes / size),
        )
    } else if !Arc::ptr_eq(&region.handle.state, &storage.handle.state) {
        let whose = if Arc::ptr_eq(&region.device().home, &storage.handle.state.home) {
            ""
        } else {
            " of another runtime"
        };
        differs(
            WrongDevice,
            &format_args!("is on device {}{whose}", region.device().index),
            &format_args!("one on device {}", storage.handle.state.index),
        )
    } else if region.kind != storage.kind {
        differs(
            InvalidUse,
            &format_args!("is in {} memory", region.kind),
            &format_args!("{} memory", storage.kind),
        )
    } else if bound.hold < argument.hold
        || (argument.hold == super::inputs::Hold::Shared && bound.shared.is_none())
    {
        differs(
            InvalidUse,
            &format_args!("is given {}", bound.hold),
            &format_args!("one given {}", argument.hold),
        )
    } else if region.offset % argument.alignment != argument.offset % argument.alignment {
        Some((
            InvalidUse,
            format!(
                "is not aligned as in the recording, which used it as elements aligned to {} bytes",
                argument.alignment
            ),
        ))
    } else {
        let before = argument.joined_to.filter(|&before| !follows(&all[before].region))?;
        Some((
            InvalidUse,
            format!(
                "does not directly follow buffer {before} in memory, and the recording joined the two"
            ),
        ))
    }
}
