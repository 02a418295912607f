//! The kinds of memory, and what a pool needs of each.

use std::fmt;

use crate::Result;

/// Where a buffer's bytes lie, and who can reach them.
///
/// Every operation takes buffers of every kind. Host and simulated devices have all kinds, in
/// ordinary memory and under a GPU's rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The device's own memory. The host cannot map it.
    Device,
    /// Page-locked host memory, which a GPU copies to and from at the full rate of its link. A
    /// kernel can use it too, across that link.
    Pinned,
    /// Memory that stays on the device for preference, and that the host can map. On CUDA it is
    /// managed memory with the GPU as its preferred location.
    HostVisible,
    /// Memory that the driver moves, page by page, to whichever processor touches it.
    Managed,
    /// Host memory that the program owns, and that is page-locked while a buffer holds it.
    Registered,
}

impl MemoryKind {
    /// The kinds that have a pool, each at the index that it casts to.
    pub const POOLED: [Self; 4] = [Self::Device, Self::Pinned, Self::HostVisible, Self::Managed];
    /// Those, and registered memory.
    #[doc(hidden)]
    pub const COUNT: usize = Self::POOLED.len() + 1;

    /// Whether the bytes lie in host memory, whatever the device.
    #[inline]
    pub fn is_on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Registered)
    }

    /// Whether a GPU's driver moves the pages between the device and the host.
    #[doc(hidden)]
    pub fn is_managed(self) -> bool {
        matches!(self, Self::HostVisible | Self::Managed)
    }

    /// The unit in which a pool grows, unless a GPU has another. A copy cannot span two pinned
    /// pages, so those are large enough to hide the gap between two copies.
    pub(crate) const fn page_bytes(self) -> u64 {
        if matches!(self, Self::Pinned) { 8 << 20 } else { 2 << 20 }
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Device => "device",
            Self::Pinned => "pinned",
            Self::HostVisible => "host-visible",
            Self::Managed => "managed",
            Self::Registered => "registered",
        })
    }
}

/// How a pool takes a [`Memory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Growth {
    /// It reserves long ranges, and maps, moves and unmaps single pages within them.
    Pages,
    /// It reserves a short range whenever it needs one, and maps all of it. It unmaps and
    /// unreserves only whole ranges. A range may end within a page.
    Chunks,
    /// It reserves one range of its capacity, and never unmaps.
    Whole,
}

/// Ranges of addresses, and the pages behind them.
///
/// Calls come from the thread that opened it. Dropping it, on any thread, releases everything, so
/// all work that touches it must have completed.
pub trait Memory: Send {
    /// The unit of every size and address below.
    fn page_bytes(&self) -> u64;

    /// How the pool takes it.
    fn growth(&self) -> Growth;

    /// What it holds of the driver's or the system's memory.
    fn held_bytes(&self) -> u64;

    /// Reserves a further range of addresses, and returns the first.
    fn reserve(&mut self, bytes: u64) -> Result<u64>;

    /// Gives back the [chunk](Growth::Chunks) that starts at `address`, which has no mapped page.
    fn unreserve(&mut self, _address: u64) {
        unreachable!("only a pool of chunks gives back addresses")
    }

    /// Backs unmapped pages of one reserved range, with spare pages first. They are usable on
    /// return, by this device and its peers. On failure none is mapped.
    fn map(&mut self, address: u64, bytes: u64) -> Result<()>;

    /// Makes spares of the mapped pages in a range. Their contents are lost.
    ///
    /// # Safety
    /// All work that touches the range has completed.
    unsafe fn unmap(&mut self, address: u64, bytes: u64) -> Result<()>;

    /// Gives the spare pages back.
    fn release_spares(&mut self) {}
}

/// Keeps a range of the program's memory page-locked, until it is dropped.
pub type Registration = Box<dyn Send>;

/// The first address of each page in a range.
pub(crate) fn pages(address: u64, bytes: u64, page_bytes: u64) -> impl Iterator<Item = u64> {
    (address..address + bytes).step_by(page_bytes as usize)
}
