//! Which allocations must succeed, and which must not.

use anyhow::{Result, ensure};
use fencework::{ErrorKind, MemoryKind};

use super::{Cell, Interpreter};
use crate::programs::faults::Exposure;
use crate::programs::log::{Outcome, Tally};
use crate::programs::program::{PAGE_BYTES, Program, UNIT_LEN};

pub(in crate::programs) fn units(len: usize) -> u64 {
    len.div_ceil(UNIT_LEN) as u64
}

/// Whether `len` elements fit beside the blocks that are `taken`, wherever those lie.
pub(in crate::programs) fn surely_fits(program: &Program, taken: Tally, len: usize) -> bool {
    let Program { capacity, unit_bytes, .. } = *program;
    if unit_bytes == 256 {
        let free = (capacity / unit_bytes).saturating_sub(taken.units);
        return free.div_ceil(taken.blocks + 1) >= units(len);
    }
    // Each block may begin and end in the middle of a page.
    let touched = taken.units * unit_bytes / PAGE_BYTES + 2 * taken.blocks;
    let wanted = (units(len) * unit_bytes).div_ceil(PAGE_BYTES);
    len == 0 || touched + wanted <= capacity / PAGE_BYTES
}

impl Interpreter<'_> {
    pub(super) fn follow_allocation(
        &mut self,
        device: usize,
        kind: MemoryKind,
        len: usize,
        live: Tally,
        outcome: &Outcome,
    ) -> Result<()> {
        let program = self.program;
        let is_limited = kind == MemoryKind::Device;
        if let Err(failure) = outcome {
            let may_be_full = program.may_be_crowded_out() || !surely_fits(program, live, len);
            if failure.0 == ErrorKind::OutOfMemory && is_limited && may_be_full {
                return Ok(());
            }
            return self.excuse(failure, &Exposure::of_device(device));
        }
        let bytes = (live.units + units(len)) * program.unit_bytes;
        ensure!(bytes <= program.capacity || !is_limited, "it is beyond the capacity");
        let first = if kind == MemoryKind::Registered { Cell::Value(0) } else { Cell::Unwritten };
        self.add_allocation(device, vec![first; len]);
        Ok(())
    }
}
