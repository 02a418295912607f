//! Values that every chunk reads whole.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ends::Source;
use crate::{Buffer, Device, Element, Fence, Result};

/// Elements that stages read whole, such as keys or weights.
///
/// They go to each device once, when a chunk there first needs them. Clones share those copies, across
/// runs and pipelines, until the last clone is dropped. A pipeline's stages hold theirs.
#[derive(Clone)]
pub struct Constant<T> {
    pub(super) replicas: Arc<Replicas>,
    element: PhantomData<T>,
}

/// A constant, without its type.
pub struct Replicas {
    source: Arc<Source>,
    copies: Mutex<Vec<Replica>>,
}

/// A constant's copy on one device.
struct Replica {
    device: Device,
    buffer: Arc<Buffer<u8>>,
    upload: Fence,
}

impl<T: Element> Constant<T> {
    /// Takes the elements, such as a `Vec` or an `Arc<[T]>`, without a copy.
    pub fn new(data: impl AsRef<[T]> + Send + Sync + 'static) -> Self {
        let replicas = Replicas { source: Source::new(data), copies: Mutex::default() };
        Self { replicas: Arc::new(replicas), element: PhantomData }
    }
}

impl Replicas {
    /// What it would add to the device.
    pub(super) fn bytes_missing_on(&self, device: &Device) -> usize {
        if self.copies.lock().iter().any(|copy| copy.device == *device) {
            0
        } else {
            self.source.len()
        }
    }

    /// Its copy on the device. One whose upload has failed is made again, or it would fail every later batch.
    #[track_caller]
    pub(super) fn on(&self, device: &Device) -> Result<Arc<Buffer<u8>>> {
        let mut copies = self.copies.lock();
        if let Some(copy) = copies.iter().find(|copy| copy.device == *device)
            && !matches!(copy.upload.outcome(), Some(Err(_)))
        {
            return Ok(Arc::clone(&copy.buffer));
        }
        // A constant may outlive many runtimes, and must not keep them all.
        copies
            .retain(|copy| copy.device != *device && copy.device.handle.state.check_open().is_ok());
        // It outlives this run, so it must not wait for the caller's invocation, or fail with that.
        let _aside = crate::invoke::set_aside();
        let mut buffer = device.alloc(self.source.len())?.labelled("constant");
        let upload = device.write_shared(&self.source, 0, &mut buffer)?;
        let buffer = Arc::new(buffer);
        copies.push(Replica { device: device.clone(), buffer: Arc::clone(&buffer), upload });
        Ok(buffer)
    }
}

impl<T: Element> fmt::Debug for Constant<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.replicas.source.len() / size_of::<T>();
        write!(f, "Constant([{}; {len}])", std::any::type_name::<T>())
    }
}
