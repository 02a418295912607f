//! What users are told of a device's memory: its statistics, and why a buffer does not fit.

mod census;

use std::fmt::{self, Write};
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) use census::Census;
use census::Likeness;
use fencework_devices::MemoryKind;

use super::accounts::PoolFigures;
use super::{DeviceState, Ledger};
use crate::pool::ALIGNMENT;
use crate::{Error, ErrorKind};

/// An error lists this many groups of like buffers.
const LISTED_MAX: usize = 8;

/// One kind of a device's memory, in bytes. A pool's buffer counts with its size rounded up to 256.
///
/// Only `pending`, `cached` and `reserved` depend on how far the device has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The most that may be live. It is zero for registered memory, and for a kind that the device lacks.
    pub capacity: u64,
    /// What buffers that have not been dropped hold.
    pub live: u64,
    /// The highest that `live` has been.
    pub peak_live: u64,
    /// What is reserved and not live, and may still be in use by the work of dropped buffers.
    pub pending: u64,
    /// What is reserved, and neither live nor pending. [`trim`](crate::Device::trim) gives back its whole pages.
    pub cached: u64,
    /// What the pool has taken from the driver or the system. A buffer takes its pages at its first use.
    pub reserved: u64,
    /// The highest that `reserved` has been.
    pub peak_reserved: u64,
    /// If not, a buffer needs a free run of its size, and [`trim`](crate::Device::trim) gives nothing back.
    pub can_move_pages: bool,
}

/// A number of bytes, with a rounded figure beside a long one.
struct Bytes(u128);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0)?;
        match [("GiB", 30), ("MiB", 20)].into_iter().find(|(_, bits)| self.0 >> bits > 0) {
            Some((unit, bits)) => {
                write!(f, " ({:.1} {unit})", self.0 as f64 / f64::from(1u32 << bits))
            }
            None => Ok(()),
        }
    }
}

impl DeviceState {
    pub fn memory(&self, kind: MemoryKind) -> MemoryStats {
        // In a forked child, the lock may be held by a thread that is not there.
        if self.home.is_forked() {
            MemoryStats::default()
        } else {
            self.stats(&mut self.lock(), kind)
        }
    }

    fn figure(&self, kind: MemoryKind, which: impl Fn(&PoolFigures) -> &AtomicU64) -> Option<u64> {
        self.pools.get(kind as usize).map(|pool| which(&pool.figures).load(Relaxed))
    }

    fn stats(&self, ledger: &mut Ledger, kind: MemoryKind) -> MemoryStats {
        let pending = ledger.buffers.pending_bytes(kind);
        let account = &ledger.buffers.accounts[kind as usize];
        let geometry = self.geometry(kind);
        let live = account.live;
        let reserved = self.figure(kind, |figures| &figures.reserved).unwrap_or(live + pending);
        // A block may have been promised again, and then counts only once.
        let free = reserved.saturating_sub(live);
        MemoryStats {
            capacity: geometry.map_or(0, |geometry| geometry.capacity),
            live,
            peak_live: account.peak_live,
            pending: pending.min(free),
            cached: free.saturating_sub(pending),
            reserved,
            peak_reserved: self
                .figure(kind, |figures| &figures.peak_reserved)
                .unwrap_or(account.peak_live)
                .max(reserved),
            can_move_pages: geometry.is_some_and(|geometry| geometry.can_move()),
        }
    }

    /// Whether a buffer would fit in the device's own memory, with no other.
    #[track_caller]
    pub fn check_within_capacity(
        &self,
        elements: usize,
        element_bytes: usize,
    ) -> Result<(), Error> {
        let (wanted, kind) = (elements as u128 * element_bytes as u128, MemoryKind::Device);
        match wanted.next_multiple_of(ALIGNMENT.into()) <= self.memory(kind).capacity.into() {
            true => Ok(()),
            false => Err(self.out_of_memory(kind, wanted, None)),
        }
    }

    #[cold]
    #[track_caller]
    pub(super) fn no_such_pool(&self, kind: MemoryKind) -> Error {
        match self.pools.get(kind as usize).and_then(|pool| pool.geometry.get()?.clone().err()) {
            Some(cause) => {
                cause.within(format_args!("device {}", self.index)).or_at(Location::caller())
            }
            None => Error::here(
                ErrorKind::InvalidUse,
                "registered memory is the program's own: pass it to `register`",
            ),
        }
    }

    #[cold]
    #[track_caller]
    pub(super) fn out_of_memory(
        &self,
        kind: MemoryKind,
        wanted: u128,
        cause: Option<Error>,
    ) -> Error {
        let padded = wanted.next_multiple_of(ALIGNMENT.into());
        let rounded =
            if padded == wanted { String::new() } else { format!(", {padded} once aligned") };
        let summary = format!(
            "device {} has no room in {kind} memory for {}{rounded}",
            self.index,
            Bytes(wanted)
        );
        let error = match cause {
            Some(cause) => cause.within(summary).or_at(Location::caller()),
            None => Error::here(ErrorKind::OutOfMemory, summary),
        };
        error.followed_by(self.describe_memory(kind))
    }

    /// The lines that say where the memory is.
    pub(crate) fn describe_memory(&self, kind: MemoryKind) -> String {
        let ledger = &mut *self.lock();
        let MemoryStats { capacity, live, pending, cached, .. } = self.stats(ledger, kind);
        let largest =
            self.figure(kind, |figures| &figures.largest_free).unwrap_or(0).min(capacity - live);
        let mut text = String::new();
        for (name, bytes) in [
            ("capacity", capacity),
            ("live", live),
            ("pending", pending),
            ("cached", cached),
            ("largest free", largest),
        ] {
            _ = write!(text, "\n  {name}: {}", Bytes(bytes.into()));
        }
        let buffers = &mut ledger.buffers;
        let tally = buffers.census.tally(&buffers.allocations, kind);
        let mut unlisted_count = tally.buffers;
        let mut unlisted_bytes = live;
        for (Likeness { bytes, site, label }, count) in tally.groups().take(LISTED_MAX) {
            let label = label.as_ref().map(|label| format!(" {label:?},")).unwrap_or_default();
            _ = write!(
                text,
                "\n  {count} x {}:{label} allocated at {site}",
                Bytes((*bytes).into())
            );
            unlisted_count -= count;
            unlisted_bytes -= count * bytes;
        }
        if unlisted_count > 0 {
            let bytes = Bytes(unlisted_bytes.into());
            _ = write!(text, "\n  and {unlisted_count} more, of {bytes} in all");
        }
        text
    }
}
