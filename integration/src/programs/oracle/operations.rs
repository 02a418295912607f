//! What an operation of one queue reads, writes and gives.

use anyhow::{Result, ensure};

use super::{Cell, Expectation, Interpreter};
use crate::kernels::mix;
use crate::programs::faults::Exposure;
use crate::programs::log::Action;

impl Interpreter<'_> {
    pub(super) fn expect_operation(
        &self,
        device: usize,
        after: &[usize],
        action: &Action,
    ) -> Result<Expectation> {
        ensure!(!self.reads_unwritten(action), "it reads unwritten memory");
        let mut causes = after.to_vec();
        causes.extend(action.reads().flat_map(|part| self.poisons(part)));
        let mut exposure = self.exposure_of(action);
        exposure.devices.push(device);
        let is_planted = matches!(action, Action::Fail(..)) || self.reads_past_the_file(action);
        Ok(Expectation {
            causes,
            is_planted,
            exposure,
            target: action.target().cloned(),
            values: if is_planted { Vec::new() } else { self.evaluate(action) },
            ..Expectation::default()
        })
    }

    pub(super) fn reads_unwritten(&self, action: &Action) -> bool {
        action.reads().any(|part| self.cells(part).contains(&Cell::Unwritten))
    }

    pub(super) fn exposure_of(&self, action: &Action) -> Exposure {
        let mut devices = Vec::from_iter(action.parts().map(|part| self.device_of(part)));
        if let Action::Copy(..) = action {
            devices.extend(self.program.relay(self.topology, devices[0], devices[1]));
        }
        let kernel = match action {
            Action::Blend(..) => Some("blend"),
            Action::Stir(..) => Some("stir"),
            _ => None,
        };
        Exposure { devices, kernel }
    }

    fn reads_past_the_file(&self, action: &Action) -> bool {
        let Action::Load(to) = action else { return false };
        self.file.as_ref().is_none_or(|file| file.len() < to.range.len())
    }

    /// What the action writes or, for a read or a save, gives.
    fn evaluate(&self, action: &Action) -> Vec<u64> {
        let inputs = Vec::from_iter(action.reads().map(|part| self.values(part)));
        // A kernel's inputs wrap round.
        let input = |number: usize, index: usize| inputs[number][index % inputs[number].len()];
        let element = |index: usize| match action {
            Action::Fill(value, _) => *value,
            Action::Write(first, _) | Action::Lend(first, _) => first + index as u64,
            Action::Copy(..) | Action::Read(_) | Action::Save(_) | Action::Adopt(_) => {
                input(0, index)
            }
            Action::Load(_) => self.file.as_ref().expect("it has been checked")[index],
            Action::Blend(salt, ..) | Action::Stir(salt, ..) => {
                mix(input(0, index), *salt, input(1, index))
            }
            Action::Fail(..) | Action::Barrier => unreachable!("these give no elements"),
        };
        let len = action.parts().last().map_or(0, |part| part.range.len());
        (0..len).map(element).collect()
    }
}
