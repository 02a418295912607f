//! Values that a graph takes anew at each replay.

use std::ops::Range;

use super::recording;
use crate::launch::Scalar;
use crate::{Error, ErrorKind, Result};

/// The slot of a plain value.
pub(super) const NO_SLOT: u32 = u32::MAX;
/// Recordings are numbered from zero, and none lives to get this number.
const NO_RECORDING: u64 = u64::MAX;
pub(super) const OUTSIDE: &str = "a graph's variable cannot be used outside its recording";

/// A variable's recording, and its bytes among that graph's values.
pub(crate) type Source = (u64, Range<usize>);

/// A value that may differ from one replay of a [`Graph`](super::Graph) to the next, such as a
/// learning rate.
///
/// Kernels, closures and [`signal`](crate::Queue::signal) take one wherever they take a value. A
/// function that is both recorded and called eagerly takes one too, which the eager caller makes
/// with `into`. The value cannot be taken out, since whatever was worked out from it would be frozen
/// into the graph: [`map`](Self::map) it instead.
#[derive(Clone, Copy, Debug)]
pub struct Variable<T> {
    pub(crate) value: T,
    /// Its offset among the values of a replay.
    pub(crate) slot: u32,
    pub(super) recording: u64,
}

impl<T: Scalar> From<T> for Variable<T> {
    #[inline(always)]
    fn from(value: T) -> Self {
        Self { value, slot: NO_SLOT, recording: NO_RECORDING }
    }
}

impl<T: Scalar> Variable<T> {
    /// A value that is worked out from this one: now, and at each replay.
    pub fn map<U: Scalar>(self, function: impl Fn(T) -> U + Send + Sync + 'static) -> Variable<U> {
        self.zip_with(self, move |value, _| function(value))
    }

    /// As [`map`](Self::map), from two values.
    pub fn zip_with<S: Scalar, U: Scalar>(
        self,
        other: Variable<S>,
        function: impl Fn(T, S) -> U + Send + Sync + 'static,
    ) -> Variable<U> {
        let value = function(self.value, other.value);
        let sources = [self.source(), other.source()];
        let Some((recording, _)) = sources.iter().flatten().next().cloned() else {
            return value.into();
        };
        let slot = recording::derive(
            sources.into_iter().flatten(),
            bytemuck::bytes_of(&value),
            move |values, slot| {
                let derived = function(self.passed().read(values), other.passed().read(values));
                values[slot..][..size_of::<U>()].copy_from_slice(bytemuck::bytes_of(&derived));
            },
        );
        // Off its recording's thread, it gets no slot, and so must belong to no recording.
        Variable {
            value,
            slot: slot.unwrap_or(0),
            recording: slot.map_or(NO_RECORDING, |_| recording),
        }
    }

    #[inline(always)]
    pub(crate) fn source(&self) -> Option<Source> {
        (self.slot != NO_SLOT).then(|| (self.recording, bytes_at::<T>(self.slot)))
    }

    #[track_caller]
    pub(crate) fn plain(self) -> Result<T> {
        if self.slot != NO_SLOT {
            return Err(Error::here(ErrorKind::InvalidUse, OUTSIDE));
        }
        Ok(self.value)
    }

    #[inline(always)]
    pub(crate) fn passed(self) -> Passed<T> {
        Passed { value: self.value, slot: self.slot }
    }
}

/// What an operation keeps of a variable, whose recording has been checked by then.
#[derive(Clone, Copy)]
pub struct Passed<T> {
    value: T,
    slot: u32,
}

impl<T: Scalar> Passed<T> {
    /// Its bytes, given the values of a replay. They may not be aligned.
    #[inline(always)]
    pub(crate) fn bytes<'a>(&'a self, values: &'a [u8]) -> &'a [u8] {
        match self.slot {
            NO_SLOT => bytemuck::bytes_of(&self.value),
            slot => values.get(bytes_at::<T>(slot)).expect(OUTSIDE),
        }
    }

    #[inline(always)]
    pub(crate) fn read(&self, values: &[u8]) -> T {
        match self.slot {
            NO_SLOT => self.value,
            _ => bytemuck::checked::pod_read_unaligned(self.bytes(values)),
        }
    }
}

#[inline(always)]
fn bytes_at<T>(slot: u32) -> Range<usize> {
    slot as usize..slot as usize + size_of::<T>()
}

/// The value of a kernel's parameter, for the `clauses` that its caller evaluates.
#[inline(always)]
#[track_caller]
pub fn value_for_clauses<T: Scalar>(
    variable: &Variable<T>,
    [kernel, name, clauses]: [&str; 3],
) -> Result<T> {
    // Outside ASCII, a name may have marks that are neither letters nor digits.
    let ends_word = |sign: char| sign.is_ascii() && !sign.is_ascii_alphanumeric() && sign != '_';
    if variable.slot != NO_SLOT
        && clauses.split(ends_word).any(|word| word == name.trim_start_matches("r#"))
    {
        let why = format!(
            "`{name}` cannot be a graph's variable, since the `require` or the grid of `{kernel}` depends on it"
        );
        return Err(Error::here(ErrorKind::InvalidUse, why));
    }
    Ok(variable.value)
}
