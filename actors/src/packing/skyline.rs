//! Fills memory from the bottom up: the lowest level takes the first buffer, in some order, whose
//! lifetime lies within it. A level that fits none is raised to its neighbour's.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Problem;

const NONE: u32 = u32::MAX;
/// Finding the very first buffer that fits can take a look at every buffer. So a round may spend this many
/// steps, and that many more for each search. Beyond that, a search settles for an early buffer that fits.
const STEPS_PER_ROUND: u64 = 1 << 22;
const STEPS_PER_SEARCH: u64 = 128;

/// A run of time over which the memory that is taken ends at one height.
#[derive(Clone, Copy, Default)]
struct Level {
    /// Zero if no level starts at this time.
    end: u32,
    previous: u32,
    height: u64,
}

/// Of the unplaced buffers under a node: the first rank, and the earliest end.
#[derive(Clone, Copy, PartialEq)]
struct Best {
    rank: u32,
    end: u32,
}

/// A tree over the buffers, which are sorted by their starts.
struct Unplaced {
    nodes: Vec<Best>,
    leaves: usize,
    steps: u64,
    steps_allowed: u64,
}

impl Unplaced {
    fn new(problem: &Problem, order: &[u32]) -> Self {
        let leaves = order.len().next_power_of_two();
        let nodes = vec![Best { rank: NONE, end: NONE }; 2 * leaves];
        let mut tree = Self { nodes, leaves, steps: 0, steps_allowed: STEPS_PER_ROUND };
        for (rank, &index) in (0..).zip(order) {
            tree.nodes[leaves + index as usize] =
                Best { rank, end: problem.items[index as usize].end };
        }
        (1..leaves).rev().for_each(|node| tree.mend(node));
        tree
    }

    fn mend(&mut self, node: usize) {
        let (left, right) = (self.nodes[2 * node], self.nodes[2 * node + 1]);
        self.nodes[node] = Best { rank: left.rank.min(right.rank), end: left.end.min(right.end) };
    }

    fn remove(&mut self, index: usize) {
        let leaf = self.leaves + index;
        self.nodes[leaf] = Best { rank: NONE, end: NONE };
        (1..=self.leaves.ilog2()).for_each(|up| self.mend(leaf >> up));
    }

    /// The first rank among the buffers `first..last` that have ended by `end`. Once the allowed steps are spent,
    /// it may be a later rank among those. It is `NONE` only if there are none.
    fn find(&mut self, first: usize, last: usize, end: u32) -> u32 {
        self.steps_allowed += STEPS_PER_SEARCH;
        let (mut left, mut right, mut best) = (self.leaves + first, self.leaves + last, NONE);
        while left < right {
            if left % 2 == 1 {
                self.descend(left, end, &mut best);
            }
            if right % 2 == 1 {
                self.descend(right - 1, end, &mut best);
            }
            (left, right) = (left.div_ceil(2), right / 2);
        }
        best
    }

    fn descend(&mut self, node: usize, end: u32, best: &mut u32) {
        self.steps += 1;
        if self.nodes[node].rank >= *best || self.nodes[node].end > end {
            return;
        }
        if node >= self.leaves {
            *best = self.nodes[node].rank;
            return;
        }
        let better =
            2 * node + usize::from(self.nodes[2 * node + 1].rank < self.nodes[2 * node].rank);
        self.descend(better, end, best);
        let has_fit = self.nodes[better].end <= end;
        if !has_fit || self.steps <= self.steps_allowed {
            self.descend(better ^ 1, end, best);
        }
    }
}

struct Skyline {
    /// By start.
    levels: Vec<Level>,
    lowest: BinaryHeap<Reverse<(u64, u32)>>,
}

impl Skyline {
    fn set(&mut self, start: u32, end: u32, height: u64) {
        (self.levels[start as usize].end, self.levels[start as usize].height) = (end, height);
        self.levels[end as usize].previous = start;
        self.lowest.push(Reverse((height, start)));
    }

    /// Lifts `start..end`, which is one level, and joins it with neighbours of that height.
    fn lift(&mut self, mut start: u32, mut end: u32, height: u64) {
        let (previous, next) = (self.levels[start as usize].previous, self.levels[end as usize]);
        if next.height == height && next.end > 0 {
            (self.levels[end as usize].end, end) = (0, next.end);
        }
        if start > 0 && self.levels[previous as usize].height == height {
            (self.levels[start as usize].end, start) = (0, previous);
        }
        self.set(start, end, height);
    }
}

/// Sets the offsets, and returns how many steps that took.
pub(super) fn place(problem: &Problem, order: &[u32], offsets: &mut [u64]) -> u64 {
    let (mut unplaced, times) = (Unplaced::new(problem, order), problem.firsts.len());
    let wall = Level { height: u64::MAX, ..Level::default() };
    let mut skyline = Skyline { levels: vec![wall; times], lowest: BinaryHeap::new() };
    skyline.set(0, times as u32 - 1, 0);
    let mut left = order.len();
    while left > 0 {
        let Reverse((height, start)) =
            skyline.lowest.pop().expect("the one last level fits any buffer");
        let Level { end, previous, height: present } = skyline.levels[start as usize];
        if end == 0 || present != height {
            continue;
        }
        unplaced.steps += 16;
        let rank = unplaced.find(problem.firsts[start as usize], problem.firsts[end as usize], end);
        let Some(&index) = order.get(rank as usize) else {
            let before =
                if start > 0 { skyline.levels[previous as usize].height } else { u64::MAX };
            skyline.lift(start, end, before.min(skyline.levels[end as usize].height));
            continue;
        };
        let item = problem.items[index as usize];
        for (from, to) in
            [(start, item.start), (item.end, end)].into_iter().filter(|(from, to)| from < to)
        {
            skyline.set(from, to, height);
        }
        skyline.lift(item.start, item.end, height + item.bytes);
        unplaced.remove(index as usize);
        (offsets[index as usize], left) = (height, left - 1);
    }
    unplaced.steps
}
