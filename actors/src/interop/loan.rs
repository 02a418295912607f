//! The caller's own memory, for the length of a borrow.
//!
//! Once the borrow has ended, nothing may touch that memory. When it ends early, by a stall or by an error
//! or a panic of its function, work that waits for a signal is cancelled, since that signal may never come.

use std::mem::DropGuard;

use crate::ledger::PendingUse;
use crate::pacing::LINGER;
use crate::runtime::Core;
use crate::{Buffer, Element, Error, ErrorKind, Fence, Result, View};

/// Lets `function` use the buffer, which lies in borrowed memory, and calls `hand_back` with a
/// fence for all its uses.
#[track_caller]
pub(super) fn lend_to<T: Element, R>(
    buffer: Buffer<T>,
    function: impl FnOnce(&mut View<T>) -> Result<R>,
    hand_back: impl FnOnce(&Fence) -> Result<()>,
) -> Result<(R, Fence)> {
    let cause =
        |site| Error::new(ErrorKind::Cancelled, "the borrow of its memory has ended").at(site);
    let site = std::panic::Location::caller();
    let mut loan = DropGuard::new(buffer, |buffer| end_early(&buffer, &cause(site)));
    let result = function(&mut loan)?;
    let fence = loan.fence();
    if let Err(error) = hand_back(&fence) {
        // One use has failed. The others do not depend on it, so they are waited for as usual.
        if error.kind() != ErrorKind::Stalled {
            let uses = loan.region.device().last_uses(&loan.region);
            _ = Fence::all(uses.iter().map(Fence::ending)).settle(None);
        }
        return Err(error);
    }
    drop(DropGuard::dismiss(loan));
    Ok((result, fence))
}

/// Returns once each use of the buffer has completed, or is certain to be skipped.
fn end_early<T: Element>(buffer: &Buffer<T>, cause: &Error) {
    let region = &buffer.region;
    let core = &region.handle.owner.core;
    if core.home.is_forked() {
        return;
    }
    // The borrow's own error or panic tells the caller.
    cause.passed_on().mark_seen();
    let mut uses = region.device().pending_uses(region.key, &core.devices);
    for held in uses.iter().filter(|pending| pending.is_held_back()) {
        held.timeline.cancel(held.value..=held.value, cause);
    }
    // A gate may have opened before the cancellation, and that operation may be running.
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    uses.retain(|pending| !pending.is_held_back());
    // The caller cannot hear of its error meanwhile, so a late rank gets only the stall timeout,
    // and no time at all if this thread is panicking.
    let patience = core.home.stall_timeout.max(LINGER);
    let mut gives_up = std::thread::panicking();
    let ended = Fence::all(uses.iter().map(PendingUse::ending));
    while !ended.is_resolved() {
        if gives_up {
            abort_groups(&uses, core, cause);
        }
        gives_up = ended.settle(Some(patience)).is_err();
    }
}

/// Aborts the groups for whose other ranks `uses` may be waiting.
fn abort_groups(uses: &[PendingUse], core: &Core, cause: &Error) {
    // A collective with other processes has no gate, so any use may be behind one.
    if core.groups.spans_processes() {
        return core.groups.abort_all(cause);
    }
    for collective in uses.iter().filter(|pending| pending.is_collective) {
        core.groups.abort_on_lane(collective.device, collective.lane, cause);
    }
}
