//! Chooses offsets for buffers whose lifetimes are known, as a [`Graph`](crate::Graph) does for its own.
//!
//! ```
//! use fencework::packing::{Lifetime, pack};
//!
//! let buffers = [(0..2, 8), (1..3, 4), (2..4, 8)].map(|(time, bytes)| Lifetime { time, bytes });
//! assert_eq!(pack(&buffers)?.offsets, [0, 8, 0]);
//! # Ok::<(), fencework::Error>(())
//! ```

mod skyline;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Error, ErrorKind, Result};

/// The search from each first order ends after so many steps, which take about 0.2 s. It counts
/// steps and not time, so that its result is the same on every machine.
const STEPS_MAX: u64 = 40_000_000;
/// A small problem has few orders, and has been through the good ones long before that.
const ROUNDS_PER_BUFFER: usize = 16;

/// A buffer to place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// When it is live, in any unit. It may share bytes with one that starts at its end.
    pub time: Range<u64>,
    /// Its size. Offsets are sums of sizes, and so have any alignment that all sizes have.
    pub bytes: u64,
}

/// Where buffers go.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packing {
    /// In the order of the buffers.
    pub offsets: Vec<u64>,
    /// The end of the highest.
    pub bytes: u64,
    /// The most that is live at once, which no packing can beat.
    pub lower_bound: u64,
}

/// A lifetime, whose time counts the distinct moments at which buffers start.
#[derive(Clone, Copy)]
struct Item {
    start: u32,
    end: u32,
    bytes: u64,
}

struct Problem {
    /// By start.
    items: Vec<Item>,
    /// For each moment, and one more: the first item that starts then or later.
    firsts: Vec<usize>,
}

/// Packs the buffers so that no two share a byte at one time. It stops once it is within 1% of the
/// lower bound, or after a bounded search, and always gives the same answer.
///
/// # Errors
/// [`InvalidUse`](ErrorKind::InvalidUse) if the sizes add up to 2^63 or more.
#[track_caller]
pub fn pack(buffers: &[Lifetime]) -> Result<Packing> {
    if buffers.iter().map(|buffer| u128::from(buffer.bytes)).sum::<u128>() >> 63 > 0 {
        return Err(Error::here(
            ErrorKind::InvalidUse,
            "the buffers' sizes add up to 2^63 bytes or more",
        ));
    }
    let mut indices =
        Vec::from_iter((0..buffers.len()).filter(|&index| buffers[index].takes_room()));
    indices.sort_by_key(|&index| buffers[index].time.start);
    let problem = Problem::new(indices.iter().map(|&index| &buffers[index]));
    let (lower_bound, mut offsets) = (problem.lower_bound(), vec![0; buffers.len()]);
    let (bytes, found) = problem.search(lower_bound);
    indices.into_iter().zip(found).for_each(|(index, offset)| offsets[index] = offset);
    assert!(is_apart(buffers, &offsets), "the packing has an overlap");
    Ok(Packing { offsets, bytes, lower_bound })
}

impl Lifetime {
    fn takes_room(&self) -> bool {
        self.bytes > 0 && !self.time.is_empty()
    }
}

impl Problem {
    fn new<'a>(sorted: impl Iterator<Item = &'a Lifetime> + Clone) -> Self {
        let mut starts = Vec::from_iter(sorted.clone().map(|buffer| buffer.time.start));
        starts.dedup();
        let moment = |time| starts.partition_point(|&start| start < time) as u32;
        let items = Vec::from_iter(sorted.map(|Lifetime { time, bytes }| Item {
            start: moment(time.start),
            end: moment(time.end),
            bytes: *bytes,
        }));
        let firsts = (0..=starts.len() as u32)
            .map(|moment| items.partition_point(|item| item.start < moment));
        Self { firsts: firsts.collect(), items }
    }

    fn lower_bound(&self) -> u64 {
        let (mut ending, mut live, mut peak) = (vec![0; self.firsts.len()], 0, 0);
        for (moment, starting) in self.firsts.windows(2).enumerate() {
            live -= ending[moment];
            for item in &self.items[starting[0]..starting[1]] {
                (live, ending[item.end as usize]) =
                    (live + item.bytes, ending[item.end as usize] + item.bytes);
            }
            peak = live.max(peak);
        }
        peak
    }

    /// Tries the orders by area, by size and by length. Then, from each, the buffers that end up too
    /// high are moved forward by a random amount, round after round.
    fn search(&self, lower_bound: u64) -> (u64, Vec<u64>) {
        let (items, mut random) = (&self.items, fastrand::Rng::with_seed(1));
        let (mut best, mut offsets) = ((u64::MAX, Vec::new()), vec![0; items.len()]);
        let length = |item: &Item| f64::from(item.end - item.start);
        let priorities: [&dyn Fn(&Item) -> f64; 3] =
            [&|item| length(item) * item.bytes as f64, &|item| item.bytes as f64, &length];
        let mut by_size = Vec::from_iter(0..items.len() as u32);
        by_size.sort_by_key(|&index| {
            items.get(index as usize).map(|item| Reverse((item.bytes, item.end - item.start)))
        });
        for (rounds, priority) in [1, ROUNDS_PER_BUFFER * items.len()]
            .into_iter()
            .flat_map(|rounds| priorities.map(|priority| (rounds, priority)))
        {
            let (mut weights, mut order) =
                (Vec::from_iter(items.iter().map(priority)), by_size.clone());
            let (mut steps, mut own_best) = (0, u64::MAX);
            for _ in 0..rounds {
                order.sort_by(|&a, &b| weights[b as usize].total_cmp(&weights[a as usize]));
                steps += skyline::place(self, &order, &mut offsets) + 10 * items.len() as u64;
                let tops = || items.iter().zip(&offsets).map(|(item, offset)| offset + item.bytes);
                own_best = own_best.min(tops().max().unwrap_or(0));
                if own_best < best.0 {
                    best = (own_best, offsets.clone());
                }
                if best.0 <= lower_bound + lower_bound / 100 {
                    return best;
                } else if steps > STEPS_MAX {
                    break;
                }
                let too_high = weights
                    .iter_mut()
                    .zip(tops())
                    .filter(|&(_, top)| top > lower_bound.midpoint(own_best));
                too_high.for_each(|(weight, _)| {
                    *weight = (*weight * (1.0 + 0.65 * random.f64())).min(f64::MAX)
                });
            }
        }
        best
    }
}

/// Sweeps through time, and shares nothing with the search.
fn is_apart(buffers: &[Lifetime], offsets: &[u64]) -> bool {
    let placed = buffers.iter().zip(offsets).filter(|(buffer, _)| buffer.takes_room());
    let mut events = Vec::from_iter(placed.flat_map(|(Lifetime { time, bytes }, &offset)| {
        [(time.end, false, offset, *bytes), (time.start, true, offset, *bytes)]
    }));
    events.sort_unstable();
    let mut live = BTreeMap::new();
    events.into_iter().all(|(_, is_start, offset, bytes)| match is_start {
        true => {
            let is_free =
                live.range(..offset + bytes).next_back().is_none_or(|(_, &end)| end <= offset);
            is_free && live.insert(offset, offset + bytes).is_none()
        }
        false => live.remove(&offset).is_some(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_problems_are_packed_apart_and_near_the_bound() -> Result<()> {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let buffers = Vec::from_iter((0..random.usize(..30)).map(|_| {
                let start = random.u64(..20);
                Lifetime { time: start..start + random.u64(..10), bytes: random.u64(..100) }
            }));
            let Packing { offsets, bytes, lower_bound } = pack(&buffers)?;
            let mut peak = 0;
            for moment in 0..30 {
                let live = buffers
                    .iter()
                    .zip(&offsets)
                    .filter(|(buffer, _)| buffer.time.contains(&moment));
                let taken = Vec::from_iter(
                    live.flat_map(|(buffer, &offset)| offset..offset + buffer.bytes),
                );
                assert_eq!(
                    std::collections::BTreeSet::from_iter(&taken).len(),
                    taken.len(),
                    "seed {seed}"
                );
                assert!(taken.iter().all(|&byte| byte < bytes), "seed {seed}");
                peak = peak.max(taken.len() as u64);
            }
            assert!(
                lower_bound == peak && bytes <= peak + peak / 10,
                "seed {seed}: {bytes} for {peak}"
            );
        }
        Ok(())
    }

    /// Buffers that live to the end come first in the order, and lie between short ones in the tree.
    #[test]
    fn long_and_short_lives_in_turn_take_steps_in_proportion() {
        const COUNT: u64 = 40_000;
        let buffers = Vec::from_iter((0..COUNT).map(|start| match start % 2 {
            0 => Lifetime { time: start..COUNT, bytes: 1000 + start },
            _ => Lifetime { time: start..start + 1, bytes: 64 },
        }));
        let mut by_size = Vec::from_iter(0..COUNT as u32);
        by_size.sort_by_key(|&index| Reverse(buffers[index as usize].bytes));
        let mut offsets = vec![0; buffers.len()];
        let steps = skyline::place(&Problem::new(buffers.iter()), &by_size, &mut offsets);
        assert!(steps < 500 * COUNT, "{steps} steps");
        assert!(is_apart(&buffers, &offsets));
    }

    #[test]
    fn the_check_finds_an_overlap() {
        let buffers = [(0..2, 8), (1..3, 4)].map(|(time, bytes)| Lifetime { time, bytes });
        assert_eq!(
            [[0, 8], [0, 7], [3, 0], [0, 0]].map(|offsets| is_apart(&buffers, &offsets)),
            [true, false, false, false]
        );
    }
}
