//! A pool's memory, where that is the process's own.

use std::collections::{BTreeMap, HashSet};
use std::io;

use super::addresses::Addresses;
use crate::memory::pages;
use crate::{Error, Growth, Memory, MemoryKind, Result};

pub(crate) struct HostMemory {
    kind: MemoryKind,
    /// By the address of each one's first whole page.
    reservations: BTreeMap<u64, Addresses>,
    mapped: HashSet<u64>,
}

impl HostMemory {
    pub fn new(kind: MemoryKind) -> Self {
        Self { kind, reservations: BTreeMap::new(), mapped: HashSet::new() }
    }

    fn reservation(&mut self, address: u64) -> &mut Addresses {
        self.reservations.range_mut(..=address).next_back().expect("the address is reserved").1
    }

    /// A chunk may end within a page.
    fn in_whole_pages(&self, bytes: u64) -> u64 {
        bytes.next_multiple_of(self.page_bytes())
    }
}

fn refused(action: &str, bytes: u64, cause: &io::Error) -> Error {
    Error::OutOfMemory(format!("the system refused to {action} {bytes} bytes: {cause}"))
}

impl Memory for HostMemory {
    fn page_bytes(&self) -> u64 {
        self.kind.page_bytes()
    }

    /// As on a GPU, so that what fits is the same on both.
    fn growth(&self) -> Growth {
        if self.kind.is_managed() { Growth::Chunks } else { Growth::Pages }
    }

    fn held_bytes(&self) -> u64 {
        self.mapped.len() as u64 * self.page_bytes()
    }

    fn reserve(&mut self, bytes: u64) -> Result<u64> {
        // The extra page leaves room to align the start.
        let addresses = Addresses::new(self.in_whole_pages(bytes) + self.page_bytes())
            .map_err(|cause| refused("reserve addresses for", bytes, &cause))?;
        let start = addresses.range().start.next_multiple_of(self.page_bytes());
        self.reservations.insert(start, addresses);
        Ok(start)
    }

    fn unreserve(&mut self, address: u64) {
        self.reservations.remove(&address);
    }

    fn map(&mut self, address: u64, bytes: u64) -> Result<()> {
        let bytes = self.in_whole_pages(bytes);
        let provided = self.reservation(address).provide(address, bytes);
        provided.map_err(|cause| refused("provide", bytes, &cause))?;
        self.mapped.extend(pages(address, bytes, self.page_bytes()));
        Ok(())
    }

    unsafe fn unmap(&mut self, address: u64, bytes: u64) -> Result<()> {
        let bytes = self.in_whole_pages(bytes);
        // SAFETY: the same contract.
        let taken = unsafe { self.reservation(address).take_back(address, bytes) };
        taken.map_err(|cause| refused("take back", bytes, &cause))?;
        for page in pages(address, bytes, self.page_bytes()) {
            self.mapped.remove(&page);
        }
        Ok(())
    }
}
