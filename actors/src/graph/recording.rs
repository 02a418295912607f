//! The thread's recording, which takes the place of its devices' ledgers while it lasts.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::mem::ManuallyDrop;
use std::ops::{Range, RangeInclusive};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rangemap::RangeSet;

use super::inputs::{Binder, Hold, Lender};
use super::program::{Action, Argument, Node, Part, Program, Role, Storage, Track};
use super::variable::{NO_SLOT, Source};
use crate::buffer::Region;
use crate::device::DeviceHandle;
use crate::home::{self, Home};
use crate::ledger::{Call, Class, DeviceState, foreign_argument, ordinal_buffer, unwritten};
use crate::mailbox::Mode;
use crate::timeline::Timeline;
use crate::{Error, ErrorKind, Fence, MemoryKind, Queue, Result, invoke};

/// A wait for more consecutive operations than this goes through one node that joins them.
const DIRECT_WAITS_MAX: usize = 64;

thread_local! {
    static IS_ACTIVE: Cell<bool> = const { Cell::new(false) };
    /// It is empty between recordings, and so needs no destructor. Without one it stays usable
    /// while the thread or the process ends.
    static RECORDER: ManuallyDrop<RefCell<Option<Recorder>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Whether operations are being recorded. A simulation's kernels run on the program's thread, and
/// are no part of its recording.
#[inline(always)]
pub(crate) fn is_active() -> bool {
    IS_ACTIVE.get() && !home::is_actor_thread()
}

#[inline]
#[track_caller]
pub(crate) fn check_may_wait() -> Result<()> {
    if is_active() {
        let why = "nothing runs while a graph is recorded, so the host cannot wait or poll; return the fence or the read from the graph";
        return Err(Error::here(ErrorKind::InvalidUse, why));
    }
    Ok(())
}

pub(super) fn with<R>(visit: impl FnOnce(&mut Recorder) -> R) -> R {
    RECORDER.with(|recorder| visit(recorder.borrow_mut().as_mut().expect("a recording is active")))
}

/// Records with `recorder` while `function` runs, which does not unwind.
pub(super) fn run<R>(recorder: Recorder, function: impl FnOnce() -> R) -> (R, Recorder) {
    RECORDER.with(|place| place.replace(Some(recorder)));
    IS_ACTIVE.set(true);
    let scopes = invoke::set_aside();
    let results = function();
    IS_ACTIVE.set(false);
    drop(scopes);
    (results, RECORDER.with(|place| place.take()).expect("nothing else takes it"))
}

/// The next operation reads a variable.
#[cold]
pub(crate) fn note_variable(source: Source) {
    if is_active() {
        with(|recorder| {
            let bytes = recorder.own(source);
            recorder.variables.push(bytes);
        });
    }
}

/// The next operation reads a value, which gets a slot even if it is no variable.
pub(crate) fn note_value(value: super::Variable<u64>) {
    with(|recorder| {
        let bytes = match value.source() {
            Some(source) => recorder.own(source),
            None => recorder.add_values(bytemuck::bytes_of(&value.value)),
        };
        recorder.variables = vec![bytes];
    });
}

/// The user asks the ledger for a region's uses. It knows none of the graph's, so a replay that waited
/// for that fence would not follow them. If the region is the graph's, the recording therefore fails.
#[track_caller]
pub(crate) fn note_fence_of(region: &Region) {
    if !is_active() || region.bytes == 0 {
        return;
    }
    let site = Location::caller();
    with(|recorder| {
        if recorder.find(region, 1, Hold::Read).is_ok() {
            let why = "a graph cannot hold `fence` of an argument or of a buffer that it has made; use the fences of the operations";
            recorder.refusal.get_or_insert_with(|| misuse(why).or_at(site));
        }
    });
}

/// Gives a slot to a value that `derive` works out from `sources`.
pub(super) fn derive(
    sources: impl Iterator<Item = Source>,
    value: &[u8],
    derive: impl Fn(&mut [u8], usize) + Send + Sync + 'static,
) -> Option<u32> {
    is_active().then(|| {
        with(|recorder| {
            sources.for_each(|source| _ = recorder.own(source));
            let slot = recorder.add_values(value).start;
            recorder.program.derivations.push(Arc::new(move |values| derive(values, slot)));
            slot as u32
        })
    })
}

/// Records an operation of `device`, which is the queue's own unless that is on no stream.
#[cold]
#[track_caller]
pub(crate) fn add(
    queue: &Queue,
    device: &DeviceState,
    call: &Call<'_>,
    action: Action,
) -> Result<Fence> {
    let site = Location::caller();
    // If it is refused, the action is dropped only once the recorder is free again, since a
    // closure's captures may submit work from their destructors.
    with(|recorder| recorder.add(queue, device, call, action.clone(), site))
        .map_err(|error| error.or_at(site))
}

/// The key of a buffer that belongs to the graph.
#[cold]
#[track_caller]
pub(crate) fn allocate(
    handle: &Arc<DeviceHandle>,
    kind: MemoryKind,
    bytes: u128,
    constant: Option<Arc<[u8]>>,
) -> Result<usize> {
    let (id, storage) = with(|recorder| (recorder.id, recorder.program.storages.len()));
    let key = handle.state.allocate_recorded(kind, bytes, (id, storage as u32))?;
    let role = constant.map_or(Role::Temporary, Role::Constant);
    let handle = Arc::clone(handle);
    with(|recorder| {
        recorder.program.storages.push(Storage {
            role,
            handle,
            kind,
            bytes: bytes as u64,
            label: None,
        })
    });
    Ok(key)
}

fn misuse(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidUse, why)
}

/// Its n-th value stands for the n-th node that has a fence. It fails when the recording ends, so that no fence that
/// has escaped is waited for in vain.
struct Placeholders(Arc<Timeline>);

impl Drop for Placeholders {
    fn drop(&mut self) {
        let why = "this fence is from a graph's recording, where nothing runs; return it from the graph, to get that of each replay";
        self.0.fail(
            1,
            u64::MAX,
            self.0.semaphore.map_or(misuse(why), |site| misuse(why).or_at(site)),
        );
        self.0.completed.advance(u64::MAX);
    }
}

/// Two fences with the same key are waited for alike. Runs that end at one operation have one
/// identity, but may start at different operations, and so differ in their failures.
#[derive(PartialEq, Eq, Hash)]
struct FenceKey {
    identity: (usize, u64),
    pending_from: Option<u64>,
    has_failed: bool,
}

impl FenceKey {
    fn of(fence: &Fence) -> Self {
        Self {
            identity: fence.identity(),
            pending_from: fence.pending_part().map(|run| run.first),
            has_failed: matches!(fence.outcome(), Some(Err(_))),
        }
    }
}

pub(super) struct Recorder {
    pub id: u64,
    pub program: Program,
    placeholders: Placeholders,
    /// The node that each value of the placeholders stands for.
    fenced: Vec<usize>,
    /// The nodes that join a run of those values, by its first and last.
    joins: BTreeMap<(u64, u64), usize>,
    /// The arguments that are not empty, by device, key and offset.
    declared: BTreeMap<(usize, usize, u64), usize>,
    /// Of each storage that the graph makes.
    written: HashMap<usize, RangeSet<u64>>,
    /// By device, and the lane of a user's stream or else the class.
    tracks: HashMap<(usize, Result<usize, Class>), usize>,
    /// The nodes that stand for other fences, so that each has one.
    outside: HashMap<FenceKey, usize>,
    /// Those of the next operation.
    pub variables: Vec<Range<usize>>,
    /// The first misuse by a call that can return no error.
    refusal: Option<Error>,
}

impl Recorder {
    #[track_caller]
    pub fn new(
        home: &Arc<Home>,
        name: &'static str,
        binder: &Binder<'_>,
    ) -> Result<(Self, Lender)> {
        static BEGUN: AtomicU64 = AtomicU64::new(0);
        let (site, scalars) =
            (Location::caller(), binder.scalars.iter().map(|(kind, _)| *kind).collect());
        let mut recorder = Self {
            id: BEGUN.fetch_add(1, Ordering::Relaxed),
            program: Program {
                name,
                storages: Vec::new(),
                arguments: Vec::new(),
                scalars,
                shape: binder.shape(),
                fences: binder.fences.len(),
                values: binder.values.clone(),
                derivations: Vec::new(),
                tracks: Vec::new(),
                nodes: Vec::new(),
                awaited: Vec::new(),
            },
            placeholders: Placeholders(Arc::new(Timeline::for_semaphore(home, 0, site))),
            fenced: Vec::new(),
            joins: BTreeMap::new(),
            declared: BTreeMap::new(),
            written: HashMap::new(),
            tracks: HashMap::new(),
            outside: HashMap::new(),
            variables: Vec::new(),
            refusal: None,
        };
        for (index, bound) in binder.buffers.iter().enumerate() {
            let Region { ref handle, key, kind, offset, bytes, .. } = bound.region;
            recorder.check_runtime(&handle.state)?;
            let overlapped = recorder.argument_at(&bound.region, offset + bytes.max(1) - 1);
            if let Some(other) =
                overlapped.filter(|&other| bytes > 0 && recorder.end_of(other) > offset)
            {
                return Err(misuse(format_args!(
                    "buffers {other} and {index} of the arguments overlap, so an operation could mean either; give it once"
                )));
            }
            recorder
                .declared
                .extend((bytes > 0).then_some(((handle.state.index, key, offset), index)));
            let (handle, label) = (Arc::clone(handle), handle.state.describe(key).1);
            recorder.program.storages.push(Storage {
                role: Role::Argument,
                handle,
                kind,
                bytes,
                label,
            });
            recorder.program.arguments.push(Argument {
                element: bound.element,
                hold: bound.hold,
                offset,
                alignment: 1,
                joined_to: None,
            });
        }
        let fences = Vec::from_iter((0..binder.fences.len()).map(|number| {
            let node = recorder.stand_for(Action::Given(number), Vec::new());
            recorder.fence_for(node)
        }));
        let lender = Lender { recording: recorder.id, next_slot: 0, fences: fences.into_iter() };
        Ok((recorder, lender))
    }

    pub fn finish(self) -> Result<Program> {
        if let Some(refusal) = self.refusal {
            return Err(refusal);
        }
        if self.program.values.len() >= NO_SLOT as usize {
            return Err(misuse("its variables take 4 GiB or more; pass such data in buffers"));
        }
        Ok(self.program)
    }

    pub fn own(&mut self, (recording, bytes): Source) -> Range<usize> {
        if recording != self.id {
            let why = "it uses a variable of another graph's recording, or one that was mapped on another thread";
            self.refusal.get_or_insert_with(|| misuse(why));
        }
        bytes
    }

    pub fn add_values(&mut self, bytes: &[u8]) -> Range<usize> {
        let start = self.program.values.len();
        self.program.values.extend_from_slice(bytes);
        start..start + bytes.len()
    }

    fn check_runtime(&self, device: &DeviceState) -> Result<()> {
        match Arc::ptr_eq(&device.home, &self.placeholders.0.home) {
            true => Ok(()),
            false => Err(Error::new(
                ErrorKind::WrongDevice,
                "a graph cannot use a device of another runtime",
            )),
        }
    }

    /// Gives a node the next value of the placeholders.
    fn fence_for(&mut self, node: usize) -> Fence {
        self.fenced.push(node);
        Fence::point(Arc::clone(&self.placeholders.0), self.fenced.len() as u64)
    }

    /// Adds a node that only stands for a fence.
    fn stand_for(&mut self, action: Action, after: Vec<usize>) -> usize {
        self.program.nodes.push(Node {
            name: "fence",
            site: Location::caller(),
            track: None,
            touches: Vec::new(),
            variables: Vec::new(),
            after,
            kept: None,
            action,
        });
        self.program.nodes.len() - 1
    }

    pub fn add(
        &mut self,
        queue: &Queue,
        device: &DeviceState,
        call: &Call<'_>,
        action: Action,
        site: crate::error::Site,
    ) -> Result<Fence> {
        let (variables, name) = (std::mem::take(&mut self.variables), call.name);
        self.check_runtime(device)?;
        let (mut touches, mut handle) = (Vec::new(), &queue.handle);
        for (position, argument) in call.uses.iter().enumerate() {
            let owner = argument.region.device();
            if std::ptr::eq(owner, device) {
                handle = &argument.region.handle;
            } else if call.other.is_none_or(|other| !std::ptr::eq(owner, other)) {
                return Err(foreign_argument(name, position, device, owner));
            }
            let hold = if argument.mode == Mode::Read { Hold::Read } else { Hold::Write };
            let part = self.find(argument.region, argument.alignment.into(), hold);
            let part = part.map_err(|why| {
                why.within(format_args!("the {} of `{name}`", ordinal_buffer(position)))
            })?;
            if self.program.storages[part.storage].role == Role::Temporary
                && argument.mode != Mode::Overwrite
                && let Some(gap) =
                    self.written.entry(part.storage).or_default().gaps(&part.range()).next()
            {
                return Err(unwritten(name, position, argument, gap, site));
            }
            touches.push((part, argument.mode));
        }
        let mut after = self.nodes_of(&queue.terms.after)?;
        after.extend(self.nodes_of(&invoke::enclosing_waits(&device.home))?);
        for (part, _) in
            touches.iter().filter(|(part, mode)| *mode == Mode::Overwrite && part.bytes > 0)
        {
            self.written.entry(part.storage).or_default().insert(part.range());
        }
        let tracks = &mut self.program.tracks;
        let track = *self
            .tracks
            .entry((device.index, queue.terms.lane.ok_or(call.class)))
            .or_insert_with(|| {
                tracks.push(Track {
                    queue: queue.on(handle).bare(),
                    class: (!queue.is_stream()).then_some(call.class),
                });
                tracks.len() - 1
            });
        let kept = queue.terms.kept.clone();
        self.program.nodes.push(Node {
            name,
            site,
            track: Some(track),
            touches,
            variables,
            after,
            kept,
            action,
        });
        let fence = self.fence_for(self.program.nodes.len() - 1);
        invoke::note(&self.placeholders.0, self.fenced.len() as u64);
        Ok(fence)
    }

    /// The nodes that a fence is of. Any other part of it gets a node of its own.
    pub fn nodes_of(&mut self, fence: &Fence) -> Result<Vec<usize>> {
        let (runs, others) = fence.split_by(&self.placeholders.0).ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                "a graph cannot wait for `Fence::any` of its own operations or arguments",
            )
        })?;
        let mut nodes = Vec::from_iter(runs.into_iter().flat_map(|run| self.nodes_of_run(run)));
        for other in others {
            let next = self.program.nodes.len();
            let node = *self.outside.entry(FenceKey::of(&other)).or_insert(next);
            nodes.push(if node == next {
                self.stand_for(Action::Outside(other), Vec::new())
            } else {
                node
            });
        }
        Ok(nodes)
    }

    /// If each of many operations listed each of many others, that would be quadratic. So a long run
    /// is joined once, and the same run or a longer one starts from that node.
    fn nodes_of_run(&mut self, run: RangeInclusive<u64>) -> Vec<usize> {
        let (first, last) = run.into_inner();
        let mut nodes = Vec::new();
        let mut next = first;
        if let Some((&(_, end), &join)) = self.joins.range((first, 0)..=(first, last)).next_back() {
            nodes.push(join);
            next = end + 1;
        }
        nodes.extend((next..=last).map(|value| self.fenced[value as usize - 1]));
        if nodes.len() <= DIRECT_WAITS_MAX {
            return nodes;
        }
        let join = self.stand_for(Action::Join, nodes);
        self.joins.insert((first, last), join);
        vec![join]
    }

    fn argument_at(&self, region: &Region, offset: u64) -> Option<usize> {
        let (device, key) = (region.device().index, region.key);
        Some(*self.declared.range((device, key, 0)..=(device, key, offset)).next_back()?.1)
    }

    fn end_of(&self, argument: usize) -> u64 {
        self.program.arguments[argument].offset + self.program.storages[argument].bytes
    }

    /// Where a region is among the storages, which must allow `hold`.
    fn find(&mut self, region: &Region, alignment: u64, hold: Hold) -> Result<Part> {
        let Region { ref handle, key, kind, offset, bytes, .. } = *region;
        self.check_runtime(&handle.state)?;
        let storages = &mut self.program.storages;
        if bytes == 0 {
            let kind = if kind == MemoryKind::Registered { MemoryKind::Pinned } else { kind };
            let handle = Arc::clone(handle);
            storages.push(Storage { role: Role::Temporary, handle, kind, bytes, label: None });
            return Ok(Part { storage: storages.len() - 1, offset: 0, bytes });
        }
        if let (Some((recording, storage)), label) = handle.state.describe(key)
            && recording == self.id
        {
            let storage = storage as usize;
            storages[storage].label = label;
            return match storages[storage].role {
                Role::Constant(_) if hold > Hold::Shared => Err(misuse(
                    "a graph's constant can be neither written nor returned; `fetch` a copy",
                )),
                _ => Ok(Part { storage, offset, bytes }),
            };
        }
        let (mut spanned, mut reached) = (Vec::new(), offset);
        while reached < offset + bytes {
            let Some(next) =
                self.argument_at(region, reached).filter(|&next| self.end_of(next) > reached)
            else {
                return Err(misuse(
                    "it is not among the graph's arguments, and the graph has not made it",
                ));
            };
            if self.program.arguments[next].hold < hold {
                return Err(misuse(match hold {
                    Hold::Owned => {
                        "a graph returns an argument only if it is given by value, or as an `Arc`"
                    }
                    _ => "the graph was given it only to read",
                }));
            }
            (reached, _) = (self.end_of(next), spanned.push(next));
        }
        spanned
            .windows(2)
            .for_each(|pair| self.program.arguments[pair[1]].joined_to = Some(pair[0]));
        let first = &mut self.program.arguments[spanned[0]];
        first.alignment = first.alignment.max(alignment);
        Ok(Part { storage: spanned[0], offset: offset - first.offset, bytes })
    }

    pub fn returned(&mut self, region: &Region, alignment: usize) -> Result<Part> {
        let part = self
            .find(region, alignment as u64, Hold::Owned)
            .map_err(|why| why.within("a buffer that it returns"))?;
        let role = &mut self.program.storages[part.storage].role;
        if *role == Role::Temporary {
            *role = Role::Result;
        }
        Ok(part)
    }

    /// A graph that is replayed within this one needs the region's alignment to stay as it is.
    pub fn keep_aligned(&mut self, region: &Region, alignment: u64) {
        _ = self.find(region, alignment, Hold::Read);
    }

    pub fn shared_argument(&self, region: &Region) -> Option<usize> {
        // An empty part of a buffer starts where its neighbour does, and is not that neighbour.
        let argument = self.argument_at(region, region.offset).filter(|_| region.bytes > 0)?;
        let is_same =
            Arc::ptr_eq(&self.program.storages[argument].handle.state, &region.handle.state)
                && self.end_of(argument) > region.offset;
        (is_same && self.program.arguments[argument].hold == Hold::Shared).then_some(argument)
    }

    pub fn returned_read(&mut self, fence: &Fence) -> Result<usize> {
        match self.nodes_of(fence)?[..] {
            [node] if matches!(self.program.nodes[node].action, Action::Read(_)) => Ok(node),
            _ => Err(misuse("it returns a read that it has not made")),
        }
    }
}
