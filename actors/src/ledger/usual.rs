//! The short way to submit: for an operation on one device, whose ranges have been used just so
//! before, with room on its stream and no gate in sight. It takes half the general way's time.

use std::panic::Location;

use super::buffers::Known;
use super::{Call, DeviceState, Ledger};
use crate::mailbox::{Access, Draft, Header, Mode, Payload};
use crate::timeline::Claim;
use crate::{home, invoke};

const WAITS_MAX: usize = 24;

impl DeviceState {
    /// The operation's claim and value, or `None`, with nothing changed, if it needs
    /// [`submit`](Self::submit).
    ///
    /// # Safety
    /// On success the payload's work has been moved.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn submit_usual(
        &self,
        call: &Call<'_>,
        index: usize,
        payload: Payload<'_>,
    ) -> Option<(Claim, u64)> {
        if self.home.is_forked() || home::is_actor_thread() || invoke::has_waits() {
            return None;
        }
        let mut guard = self.lock();
        let Ledger { lanes, buffers, is_closed, withheld, .. } = &mut *guard;
        if *is_closed || !withheld.is_empty() {
            return None;
        }
        // A fresh output is the commonest reason to go the other way, so it is looked for first.
        if call
            .uses
            .last()
            .is_some_and(|output| output.mode == Mode::Overwrite && buffers.is_fresh(output))
        {
            return None;
        }
        let point = lanes.with_room(index)?.next_point();
        // Before the message is written, since an atomic waits for all earlier stores to land.
        let claim = lanes.claim(index, point.value);
        let lane = lanes.get(index);
        // SAFETY: a draft that is never sent has moved nothing.
        let mut draft =
            unsafe { Draft::new(&mut lane.writer, payload, call.uses.len(), WAITS_MAX) };

        for argument in call.uses {
            if !std::ptr::eq(argument.region.device(), self) {
                return None;
            }
            let Known { slot, span, .. } = buffers.known(argument)?;
            let is_usual = span.hazards(
                argument.mode,
                #[inline(always)]
                |wait| {
                    let is_foreign = wait.point.timeline != point.timeline;
                    let is_usual = draft.waits() < WAITS_MAX
                        && !(is_foreign && wait.point.timeline.gates.may_hold());
                    if is_usual {
                        // SAFETY: there is room, as just checked.
                        unsafe { draft.add_wait(wait, Some(point.timeline)) };
                    }
                    is_usual
                },
            );
            if !is_usual {
                return None;
            }
            let (offset, bytes) = (argument.region.offset, argument.region.bytes);
            // SAFETY: one for each use.
            unsafe {
                draft.add_access(Access {
                    slot: Some(slot),
                    offset,
                    bytes,
                    mode: argument.mode,
                    is_first: false,
                })
            };
        }
        for argument in call.uses {
            let Known { span, users, is_whole_write, .. } =
                buffers.known(argument).expect("the loop above has found it");
            span.note(argument.mode, point);
            users.note(lane.name, is_whole_write);
        }
        // SAFETY: it is the draft's own lane.
        unsafe {
            draft.send(
                &mut lane.writer,
                Header {
                    name: call.name,
                    site: Location::caller(),
                    extras: None,
                    class: call.class,
                    other: None,
                },
            )
        };
        lanes.sent(index);
        drop(guard);
        invoke::note_operation(&claim, point.value);
        Some((claim, point.value))
    }
}
