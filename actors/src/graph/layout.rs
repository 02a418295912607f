//! Where a graph's temporary buffers lie: in one arena for each device and kind of memory.
//!
//! Two share bytes only if every use of one happens before every use of the other. Among buffers
//! that one chain begins, that is a matter of intervals, which the packer solves.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::clock::Clock;
use super::order::Clocks;
use super::program::{Program, Role};
use crate::Result;
use crate::packing::{Lifetime, pack};
use crate::pool::ALIGNMENT;

/// Beyond so many pairs, the buffers of further chains are not fitted into the first one's gaps.
const PAIRS_MAX: usize = 200_000_000;

pub(super) struct Arena {
    /// One of its storages, which has its device and kind.
    pub like: usize,
    pub bytes: u64,
}

pub(super) struct Layout {
    pub arenas: Vec<Arena>,
    /// By storage: the arena and the offset of a temporary one.
    pub homes: Vec<Option<(usize, u64)>>,
}

struct Life {
    storage: usize,
    bytes: u64,
    first_node: usize,
    last_node: usize,
    /// By chain: all nodes below this happen before its every use.
    start: Clock,
    /// No node from this one on happens before its first use.
    horizon: usize,
    /// Its last node on each chain.
    ends: BTreeMap<usize, usize>,
}

impl Life {
    fn is_over_at(&self, start: &Clock) -> bool {
        self.ends.iter().all(|(&chain, &last)| start.get(chain) > last)
    }

    /// The horizon settles most pairs that overlap, without a look at the clock.
    #[inline]
    fn precedes(&self, other: &Self) -> bool {
        self.last_node < other.horizon && self.is_over_at(&other.start)
    }
}

pub(super) fn plan(program: &Program, clocks: &Clocks) -> Result<Layout> {
    let mut lives = BTreeMap::new();
    for (index, node) in program.nodes.iter().enumerate() {
        for (part, _) in &node.touches {
            let storage = &program.storages[part.storage];
            if storage.role != Role::Temporary {
                continue;
            }
            let life = lives.entry(part.storage).or_insert_with(|| Life {
                storage: part.storage,
                bytes: storage.bytes.next_multiple_of(ALIGNMENT),
                first_node: index,
                last_node: index,
                start: clocks.before(index),
                horizon: clocks.horizons[index],
                ends: BTreeMap::new(),
            });
            life.last_node = index;
            let is_first_on_chain = life.ends.insert(clocks.chains[index], index).is_none();
            if is_first_on_chain && index > life.first_node {
                life.start = life.start.min(&clocks.before(index));
            }
        }
    }
    let mut by_arena = BTreeMap::<_, BTreeMap<usize, Vec<Life>>>::new();
    for life in lives.into_values() {
        let storage = &program.storages[life.storage];
        let chains =
            by_arena.entry((storage.handle.state.index, storage.kind as usize)).or_default();
        chains.entry(clocks.chains[life.first_node]).or_default().push(life);
    }
    let mut layout = Layout { arenas: Vec::new(), homes: vec![None; program.storages.len()] };
    for chains in by_arena.into_values() {
        let placed = place(chains.into_values().collect())?;
        placed.iter().for_each(|(life, offset)| {
            layout.homes[life.storage] = Some((layout.arenas.len(), *offset))
        });
        layout.arenas.push(Arena { like: placed[0].0.storage, bytes: top(&placed) });
    }
    Ok(layout)
}

fn top(placed: &[(Life, u64)]) -> u64 {
    placed.iter().map(|(life, offset)| offset + life.bytes).max().unwrap_or(0)
}

/// Packs each chain's buffers. The smaller packings then go on top of the largest, or their buffers
/// go one by one wherever they fit, whichever takes less.
fn place(chains: Vec<Vec<Life>>) -> Result<Vec<(Life, u64)>> {
    let mut packings = chains.into_iter().map(pack_chain).collect::<Result<Vec<_>>>()?;
    // Of equally large packings the one with most buffers stays, which leaves the fewest to fit.
    packings.sort_by_cached_key(|placed| Reverse((top(placed), placed.len())));
    let (fixed, mut all, mut stacked) = (packings[0].len(), Vec::new(), 0);
    for placed in packings {
        let floor = stacked;
        stacked += top(&placed);
        all.extend(placed.into_iter().map(|(life, offset)| (life, floor + offset)));
    }
    if (all.len() - fixed) * all.len() > PAIRS_MAX {
        return Ok(all);
    }
    all[fixed..].sort_by_key(|(life, _)| Reverse(life.bytes));
    let mut fitted = Vec::from_iter(
        all[..fixed].iter().enumerate().map(|(index, &(_, offset))| (offset, index)),
    );
    fitted.sort_unstable();
    for (index, (life, _)) in all.iter().enumerate().skip(fixed) {
        let mut offset = 0;
        for (start, other) in fitted.iter().map(|&(start, other)| (start, &all[other].0)) {
            if start >= offset + life.bytes {
                break;
            } else if !other.precedes(life) && !life.precedes(other) {
                offset = offset.max(start + other.bytes);
            }
        }
        fitted.insert(fitted.partition_point(|&(start, _)| start <= offset), (offset, index));
    }
    if fitted.iter().all(|&(offset, index)| offset + all[index].0.bytes <= stacked) {
        fitted.into_iter().for_each(|(offset, index)| all[index].1 = offset);
    }
    Ok(all)
}

/// Time counts the chain's buffers. One lasts until all that start later are sure to follow it.
fn pack_chain(mut lives: Vec<Life>) -> Result<Vec<(Life, u64)>> {
    lives.sort_by_key(|life| life.first_node);
    let mut from_here_on = Vec::from_iter(lives.iter().map(|life| life.start.clone()));
    for index in (1..lives.len()).rev() {
        from_here_on[index - 1] = from_here_on[index - 1].min(&from_here_on[index]);
    }
    let lifetimes = lives.iter().zip(0..).map(|(life, start)| {
        let end = from_here_on.partition_point(|start| !life.is_over_at(start));
        Lifetime { time: start..end as u64, bytes: life.bytes }
    });
    let offsets = pack(&Vec::from_iter(lifetimes))?.offsets;
    Ok(lives.into_iter().zip(offsets).collect())
}
