//! Values that every chunk reads whole.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::ends::Source;
use crate::{Buffer, Device, Element, Fence, Result};

/// Elements that stages read whole, such as keys or weights.
///
/// They go to each device once, when a chunk there first needs them. Clones share those copies, across
/// runs and pipelines, until the last clone is dropped, or their [`Runtime`](crate::Runtime) and all its
/// pipelines are. A pipeline's stages hold their constants.
#[derive(Clone)]
pub struct Constant<T> {
    pub(super) replicas: Arc<Replicas>,
    element: PhantomData<T>,
}

/// A constant, without its type.
pub struct Replicas {
    source: Arc<Source>,
    /// The runtimes that may have copies of it.
    holders: Mutex<Vec<Weak<ConstantCopies>>>,
}

/// The copies of all constants on one runtime's devices, by each constant's address.
///
/// A copy keeps its runtime running. So the runtime's own handles and its pipelines hold these, and a
/// constant that outlives them keeps nothing.
#[derive(Default)]
pub(crate) struct ConstantCopies(Mutex<HashMap<usize, Arc<Mutex<Vec<Replica>>>>>);

/// A constant's copy on one device.
struct Replica {
    device: Device,
    buffer: Arc<Buffer<u8>>,
    upload: Fence,
}

impl<T: Element> Constant<T> {
    /// Takes the elements, such as a `Vec` or an `Arc<[T]>`, without a copy.
    pub fn new(data: impl AsRef<[T]> + Send + Sync + 'static) -> Self {
        let replicas = Replicas { source: Source::new(data), holders: Mutex::default() };
        Self { replicas: Arc::new(replicas), element: PhantomData }
    }
}

impl Replicas {
    /// No other constant has it while this one lives, and its drop removes what is kept under it.
    pub(super) fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Its copies on the devices of one runtime.
    fn copies_among(&self, all: &Arc<ConstantCopies>) -> Arc<Mutex<Vec<Replica>>> {
        let mut by_constant = all.0.lock();
        let copies = by_constant.entry(self.key()).or_insert_with(|| {
            let mut holders = self.holders.lock();
            holders.retain(|holder| holder.strong_count() > 0);
            holders.push(Arc::downgrade(all));
            Arc::default()
        });
        Arc::clone(copies)
    }

    /// What it would add to the device.
    pub(super) fn bytes_missing_on(&self, device: &Device, all: &Arc<ConstantCopies>) -> usize {
        let is_there = self.copies_among(all).lock().iter().any(|copy| copy.device == *device);
        if is_there { 0 } else { self.source.len() }
    }

    /// Its copy on the device. One whose upload has failed is made again, or it would fail every later batch.
    #[track_caller]
    pub(super) fn on(&self, device: &Device, all: &Arc<ConstantCopies>) -> Result<Arc<Buffer<u8>>> {
        let copies = self.copies_among(all);
        let mut copies = copies.lock();
        if let Some(copy) = copies.iter().find(|copy| copy.device == *device)
            && !matches!(copy.upload.outcome(), Some(Err(_)))
        {
            return Ok(Arc::clone(&copy.buffer));
        }
        copies.retain(|copy| copy.device != *device);
        // It outlives this run, so it must not wait for the caller's invocation, or fail with that.
        let _aside = crate::invoke::set_aside();
        let mut buffer = device.alloc(self.source.len())?.labelled("constant");
        let upload = device.write_shared(&self.source, 0, &mut buffer)?;
        let buffer = Arc::new(buffer);
        copies.push(Replica { device: device.clone(), buffer: Arc::clone(&buffer), upload });
        Ok(buffer)
    }
}

impl Drop for Replicas {
    fn drop(&mut self) {
        let key = self.key();
        for holder in self.holders.get_mut().iter().filter_map(Weak::upgrade) {
            // The buffers are dropped once the lock has been released.
            let _copies = holder.0.lock().remove(&key);
        }
    }
}

impl<T: Element> fmt::Debug for Constant<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.replicas.source.len() / size_of::<T>();
        write!(f, "Constant([{}; {len}])", std::any::type_name::<T>())
    }
}
