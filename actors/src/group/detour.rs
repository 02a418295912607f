//! Other libraries' memory, in a group whose GPUs reach into each other's buffers.
//!
//! Within one process NCCL may do that, and faults on memory that has not been mapped for them. So such
//! a buffer takes part through a copy in the pool.

use std::sync::Arc;

use super::{Member, Posting};
use crate::buffer::Region;
use crate::ledger::Use;
use crate::mailbox::Mode;
use crate::{Fence, Queue, Result, View};

/// With this set to 1, NCCL keeps to its own buffers.
const INDIRECT_VARIABLE: &str = "NCCL_P2P_DIRECT_DISABLE";

fn is_foreign(argument: &Use<'_>) -> bool {
    argument.region.is_foreign && argument.region.bytes > 0
}

impl Member {
    #[inline]
    pub(super) fn needs_detour(&self, uses: &[Use<'_>]) -> bool {
        uses.iter().any(is_foreign)
            && self.team.is_nccl_within_process()
            && std::env::var_os(INDIRECT_VARIABLE).is_none_or(|value| value != "1")
    }

    #[cold]
    #[track_caller]
    pub(super) fn post_by_detour(
        self: &Arc<Self>,
        queue: &Queue,
        name: &'static str,
        uses: &[Use<'_>],
        posting: Posting,
    ) -> Result<Fence> {
        // In place, the arguments are the parts of one range, and must stay so.
        let together =
            if matches!(posting, Posting::Collective(_, Some(_))) { uses.len() } else { 1 };
        let (mut copies, mut regions) = (Vec::new(), Vec::new());
        for parts in uses.chunks(together) {
            let bytes = parts.iter().map(|part| part.region.bytes as usize).sum();
            let copy =
                parts.iter().any(is_foreign).then(|| queue.alloc::<u8>(bytes)).transpose()?;
            for part in parts {
                // SAFETY: the arguments and the copies outlive this call.
                let region =
                    unsafe { copy.as_ref().map_or(part.region, |copy| &copy.region).alias() };
                let shift =
                    copy.as_ref().map_or(0, |_| part.region.offset - parts[0].region.offset);
                regions.push(Region {
                    offset: region.offset + shift,
                    bytes: part.region.bytes,
                    ..region
                });
            }
            copies.push(copy);
        }
        let pairs = || uses.iter().zip(&regions).filter(|(argument, _)| is_foreign(argument));
        // On the stream for peers, where a wait for other ranks holds up no kernel.
        for (argument, copy) in pairs().filter(|(argument, _)| argument.mode != Mode::Overwrite) {
            queue.hop(View::of(argument.region), View::of(copy))?;
        }
        let detoured = uses
            .iter()
            .zip(&regions)
            .map(|(argument, region)| Use::new::<u8>(region, argument.mode));
        let operation = self.post(queue, name, &Vec::from_iter(detoured), posting)?;
        // The operation's own fence is among them, so that cancelling the whole fails it on every rank.
        let mut fences = vec![operation.clone()];
        for (argument, copy) in pairs().filter(|(argument, _)| argument.mode != Mode::Read) {
            fences.push(queue.after(&operation).hop(View::of(copy), View::of(argument.region))?);
        }
        Ok(Fence::all(fences))
    }
}
