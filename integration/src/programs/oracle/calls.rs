//! The calls that block for their result, and so have no fence: batches and hand-overs.

use anyhow::{Result, ensure};

use super::{Cell, Interpreter, root};
use crate::kernels::mix;
use crate::programs::faults::Exposure;
use crate::programs::log::{Batch, Handover, Outcome, Part};

impl<'a> Interpreter<'a> {
    /// A batch that succeeds also leaves a buffer, which is the next allocation.
    pub(super) fn follow_batch(
        &mut self,
        batch: &Batch,
        outcome: &'a Outcome<Vec<u64>>,
    ) -> Result<()> {
        // A batch of no rows has no chunk, and so follows nothing.
        let follows = batch.after.filter(|_| batch.len > 0);
        let causes = self.failed_among(Vec::from_iter(follows));
        let failure = match outcome {
            Ok(found) => {
                ensure!(causes.is_empty() && !batch.is_planted, "it should have failed");
                let inputs = Vec::from_iter((batch.first..).take(batch.len));
                let keyed = Vec::from_iter(inputs.iter().map(|&x| mix(x, batch.salt, batch.key)));
                let pairs = keyed.iter().zip(&inputs);
                let expected = Vec::from_iter(pairs.map(|(&keyed, &x)| mix(keyed, batch.salt, x)));
                ensure!(*found == expected, "it should have given {expected:x?}");
                self.add_allocation(batch.holder, keyed.into_iter().map(Cell::Value).collect());
                return Ok(());
            }
            Err(failure) => failure,
        };
        let is_own = batch.is_planted && failure.1.contains("planted in a batch");
        if !is_own && !self.is_passed_on(failure, &causes) {
            let mut devices = batch.devices.clone();
            devices.push(batch.holder);
            self.excuse(failure, &Exposure { devices, kernel: Some("blend") })?;
        }
        // Its error stands for those of all its chunks.
        self.seen.push(&failure.1);
        for cause in causes {
            self.seen.extend(self.failures[cause].map(|(_, text)| root(text)));
        }
        Ok(())
    }

    /// Another library has seen `contents` in a part, unless that was refused.
    pub(super) fn follow_handover(
        &mut self,
        handover: Handover,
        part: &Part,
        outcome: &'a Outcome,
        contents: &[u64],
    ) -> Result<()> {
        let cells = self.cells(part);
        ensure!(!cells.contains(&Cell::Unwritten), "it shows unwritten memory");
        // Borrowed memory comes back after a failure too, with all that did succeed in it.
        if outcome.is_ok() || matches!(handover, Handover::Borrow | Handover::BrokenBorrow) {
            let agrees = |(cell, &found): (&Cell, &u64)| {
                matches!(cell, Cell::Poison(_)) || *cell == Cell::Value(found)
            };
            let is_right = cells.len() == contents.len() && cells.iter().zip(contents).all(agrees);
            ensure!(is_right, "it should have shown {cells:x?}");
        }
        if handover == Handover::BrokenBorrow {
            let is_own =
                outcome.as_ref().is_err_and(|(_, text)| text.contains("planted in a borrow"));
            ensure!(is_own, "it should have given its function's error");
            return Ok(());
        }
        let mut causes = Vec::from_iter(self.poisons(part));
        let Err(failure) = outcome else {
            ensure!(causes.is_empty(), "it should have failed, through {causes:?}");
            return Ok(());
        };
        // A borrow may also report the failure of an operation that only read its memory.
        if handover == Handover::Borrow {
            causes.extend(&self.memory[part.allocation].readers);
        }
        if !self.is_passed_on(failure, &self.failed_among(causes)) {
            self.excuse(failure, &Exposure::of_device(self.device_of(part)))?;
        }
        self.seen.push(root(&failure.1));
        Ok(())
    }
}
