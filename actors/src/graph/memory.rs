//! The memory that a graph holds between replays.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::compiled::Compiled;
use super::layout::Arena;
use super::program::{Role, Storage};
use super::{Graph, Results, recording};
use crate::pool::ALIGNMENT;
use crate::{Buffer, Device, Error, ErrorKind, MemoryKind, Result, invoke};

/// By device and kind.
pub(super) type Arenas = BTreeMap<(usize, usize), Buffer<u8>>;

/// The arenas of a set of graphs. Once it has joined another set, that one's are used.
#[derive(Default)]
pub(super) struct Sharing {
    arenas: Mutex<Arenas>,
    joined: OnceLock<Arc<Self>>,
    /// The longest chain of sets that have joined this one.
    height: AtomicU32,
}

impl Sharing {
    fn root(self: &Arc<Self>) -> &Arc<Self> {
        std::iter::successors(Some(self), |set| set.joined.get()).last().unwrap_or(self)
    }

    pub fn lock(self: &Arc<Self>) -> MutexGuard<'_, Arenas> {
        self.root().arenas.lock()
    }

    /// Makes one set of the two, which keeps the arenas of `other`.
    fn join(self: &Arc<Self>, other: &Arc<Self>) {
        // Two sets that joined each other at once would make a ring.
        static JOINING: Mutex<()> = Mutex::new(());
        let _turn = JOINING.lock();
        let own = self.root();
        let theirs = other.root();
        if Arc::ptr_eq(own, theirs) {
            return;
        }
        // The lower tree joins the higher. Otherwise a graph that shares with one short-lived
        // graph after another would keep a chain of them all.
        let is_higher = own.height.load(Relaxed) > theirs.height.load(Relaxed);
        let (root, joiner) = if is_higher { (own, theirs) } else { (theirs, own) };
        root.height.fetch_max(joiner.height.load(Relaxed) + 1, Relaxed);
        let kept = std::mem::take(&mut *theirs.arenas.lock());
        joiner.joined.get_or_init(|| Arc::clone(root));
        joiner.arenas.lock().clear();
        *root.arenas.lock() = kept;
    }
}

/// What a graph needs of one kind of a device's memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// One block for all the buffers that it makes and does not return. Other graphs can share it.
    pub temporaries: u64,
    /// Its [constants](crate::Queue::constant).
    pub constants: u64,
    /// The buffers that it makes and returns, which each replay takes from the pool.
    pub results: u64,
}

impl Footprint {
    /// All three.
    pub fn total(&self) -> u64 {
        self.temporaries + self.constants + self.results
    }
}

impl Compiled {
    pub fn key_of(&self, arena: &Arena) -> (usize, usize) {
        let storage = &self.program.storages[arena.like];
        (storage.handle.state.index, storage.kind as usize)
    }
}

/// Memory.
impl<R: Results> Graph<R> {
    /// What it needs of a device's own memory. That is known before it takes any.
    pub fn footprint(&self, device: &Device) -> Footprint {
        self.footprint_in(MemoryKind::Device, device)
    }

    /// As [`footprint`](Self::footprint), for any kind.
    pub fn footprint_in(&self, kind: MemoryKind, device: &Device) -> Footprint {
        let (Compiled { program, layout, .. }, mut footprint) =
            (&*self.compiled, Footprint::default());
        let is_there = |storage: &Storage| {
            storage.kind == kind && Arc::ptr_eq(&storage.handle.state, &device.handle.state)
        };
        for storage in program.storages.iter().filter(|storage| is_there(storage)) {
            match storage.role {
                Role::Constant(_) => {
                    footprint.constants += storage.bytes.next_multiple_of(ALIGNMENT)
                }
                Role::Result => footprint.results += storage.bytes.next_multiple_of(ALIGNMENT),
                Role::Argument | Role::Temporary => {}
            }
        }
        let arena = layout.arenas.iter().find(|arena| is_there(&program.storages[arena.like]));
        Footprint { temporaries: arena.map_or(0, |arena| arena.bytes), ..footprint }
    }

    /// Takes its temporaries' and constants' memory from the pools, pages and all, unless it has
    /// them. The first replay does that otherwise.
    ///
    /// # Errors
    /// [`OutOfMemory`](ErrorKind::OutOfMemory), and then it has taken nothing.
    #[track_caller]
    pub fn prepare(&mut self) -> Result<()> {
        if recording::is_active() {
            return Err(Error::here(
                ErrorKind::InvalidUse,
                "a graph cannot be prepared while one is recorded",
            ));
        }
        let prepared = self.take_memory(&mut Arc::clone(&self.arenas).lock());
        prepared.map_err(|error| invoke::in_invocation(self.compiled.program.name, &error))
    }

    /// Gives that memory back to the pools, as a drop would. That includes what it shares. It is
    /// taken again when it is next needed.
    pub fn release(&mut self) {
        self.arenas.lock().clear();
        self.constants.clear();
    }

    /// Has this graph's temporaries lie where `other`'s do, in a block as large as the larger needs.
    /// So do those of any graph that shares with either. Their replays take turns, in the order submitted.
    ///
    /// # Errors
    /// [`WrongDevice`](ErrorKind::WrongDevice) if `other` is of another runtime.
    #[track_caller]
    pub fn share_memory<S: Results>(&mut self, other: &Graph<S>) -> Result<()> {
        if !Arc::ptr_eq(&self.compiled.home, &other.compiled.home) {
            return Err(Error::here(
                ErrorKind::WrongDevice,
                "graphs of different runtimes cannot share memory",
            ));
        }
        self.arenas.join(&other.arenas);
        Ok(())
    }

    #[track_caller]
    pub(super) fn take_memory(&mut self, arenas: &mut Arenas) -> Result<()> {
        let Compiled { program, layout, placed, .. } = &*self.compiled;
        let mut taken = Vec::new();
        for arena in &layout.arenas {
            let (key, Storage { handle, kind, .. }) =
                (self.compiled.key_of(arena), &program.storages[arena.like]);
            if arenas.get(&key).is_none_or(|held| held.region.bytes < arena.bytes) {
                arenas.remove(&key);
                let block = Buffer::new(handle, *kind, arena.bytes as usize)
                    .map_err(|error| error.within("the block of its temporaries"))?
                    .labelled(format!("graph `{}`", program.name));
                handle.state.take_pages(block.region.key)?;
                taken.push((key, block));
            }
        }
        if self.constants.is_empty() {
            let mut constants = Vec::new();
            for Storage { role, handle, .. } in
                placed[program.arguments.len()..].iter().map(|&storage| &program.storages[storage])
            {
                if let Role::Constant(data) = role {
                    // An upload that followed an enclosing invocation's fence could fail with it, for good.
                    let _scopes = invoke::set_aside();
                    let device = Device::from_handle(Arc::clone(handle));
                    let mut constant = device.alloc(data.len())?;
                    // A constant that found no pages later on would poison every replay.
                    handle.state.take_pages(constant.region.key)?;
                    device.write(&data[..], &mut constant)?;
                    constants.push(constant);
                }
            }
            self.constants = constants;
        }
        arenas.extend(taken);
        Ok(())
    }
}
