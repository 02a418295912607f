//! Which of a recording's nodes happen before which, and the steps that they are submitted in.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::program::{Action, Program};
use crate::home::Home;
use crate::ledger::{Class, Ranges};
use crate::timeline::{Point, Timeline, TimelineRef};

/// One operation of a replay: a segment, or any other single node.
pub(super) struct Step {
    pub nodes: Vec<usize>,
    /// The earlier steps whose fences it waits for. Its buffers give it its other waits.
    pub after: Vec<usize>,
}

pub(super) struct Order {
    /// By node: those whose data or fences it waits for, but for any that another implies.
    pub edges: Vec<Vec<usize>>,
    pub steps: Vec<Step>,
    pub step_of: Vec<usize>,
}

/// For each node: its chain, and for every chain how many nodes, counted from the graph's first,
/// lie up to the last one there that happens before it. A chain is a run of nodes that is in order.
pub(super) struct Clocks {
    pub chains: Vec<usize>,
    /// A node's own chain is left out, so that most can share their predecessor's.
    others: Vec<Rc<Vec<usize>>>,
    pub chain_count: usize,
}

impl Clocks {
    /// All nodes of `chain` below this happen before `node`.
    pub fn reach(&self, node: usize, chain: usize) -> usize {
        if chain == self.chains[node] {
            node
        } else {
            self.others[node].get(chain).copied().unwrap_or(0)
        }
    }
}

pub(super) fn analyse(program: &Program, home: &Arc<Home>) -> (Order, Clocks) {
    let count = program.nodes.len();
    let mut clocks =
        Clocks { chains: Vec::new(), others: Vec::new(), chain_count: program.tracks.len() };
    let mut hazards = Hazards::new(program, home);
    let (mut edges, mut is_gated, mut group_lanes) =
        (Vec::new(), Vec::<bool>::new(), HashMap::new());
    let (mut latest, mut starts, mut ends) =
        (HashMap::<usize, usize>::new(), vec![false; count], vec![false; count]);
    for (index, node) in program.nodes.iter().enumerate() {
        let mut earlier = hazards.of(index);
        let previous = node.track.and_then(|track| latest.get(&track));
        is_gated.push(
            node.track.is_none()
                || matches!(node.action, Action::Group(..))
                || earlier.iter().chain(previous).any(|&other| is_gated[other]),
        );
        let mut new_chain = || {
            clocks.chain_count += 1;
            clocks.chain_count - 1
        };
        let chain = match &node.action {
            Action::Group(member, posting) => {
                *group_lanes.entry(member.lane_of(posting)).or_insert_with(new_chain)
            }
            // A transfer that may be gated gets a lane of its own, and so is in order with no other.
            _ => node
                .track
                .filter(|&track| {
                    !is_gated[index]
                        || program.tracks[track].class.is_none_or(|class| class == Class::Compute)
                })
                .unwrap_or_else(&mut new_chain),
        };
        let mut clock = latest
            .insert(chain, index)
            .map_or_else(Rc::default, |previous| Rc::clone(&clocks.others[previous]));
        hazards.note(index, chain);
        earlier.retain(|&other| {
            let theirs = clocks.chains[other];
            if theirs == chain {
                return true;
            } else if clock.get(theirs).is_some_and(|&reach| reach > other) {
                return false;
            }
            let clock = Rc::make_mut(&mut clock);
            clock.resize(clocks.chain_count, 0);
            clock
                .iter_mut()
                .zip(clocks.others[other].iter())
                .for_each(|(own, &their)| *own = their.max(*own));
            (clock[theirs], starts[index], ends[other]) = (other + 1, true, true);
            true
        });
        edges.push(earlier);
        clocks.chains.push(chain);
        clocks.others.push(clock);
    }

    program.awaited.iter().for_each(|&node| ends[node] = true);
    let (mut steps, mut step_of, mut open) = (Vec::<Step>::new(), Vec::new(), HashMap::new());
    for (index, node) in program.nodes.iter().enumerate() {
        let (is_body, chain) = (matches!(node.action, Action::Body(..)), clocks.chains[index]);
        let step = open.remove(&chain).filter(|_| is_body && !starts[index]).unwrap_or_else(|| {
            steps.push(Step { nodes: Vec::new(), after: Vec::new() });
            steps.len() - 1
        });
        open.extend((is_body && !ends[index]).then_some((chain, step)));
        step_of.push(step);
        steps[step].nodes.push(index);
        steps[step]
            .after
            .extend(node.after.iter().map(|&other| step_of[other]).filter(|&other| other != step));
    }
    for step in &mut steps {
        step.after.sort_unstable();
        step.after.dedup();
    }
    (Order { edges, steps, step_of }, clocks)
}

/// The ledger's own record of ranges, with a timeline for each chain, whose values are nodes.
struct Hazards<'a> {
    program: &'a Program,
    home: &'a Arc<Home>,
    ranges: Vec<Ranges>,
    timelines: Vec<Arc<Timeline>>,
}

impl<'a> Hazards<'a> {
    fn new(program: &'a Program, home: &'a Arc<Home>) -> Self {
        let ranges = program.storages.iter().map(|_| Ranges::written(0..u64::MAX)).collect();
        Self { program, home, ranges, timelines: Vec::new() }
    }

    /// The nodes that this one waits for, latest first.
    fn of(&self, node: usize) -> Vec<usize> {
        let (node, mut waits) = (&self.program.nodes[node], Vec::new());
        for (part, mode) in node.touches.iter().filter(|(part, _)| part.bytes > 0) {
            self.ranges[part.storage].hazards(part.range(), *mode, &mut waits);
        }
        let mut earlier = Vec::from_iter(
            waits
                .iter()
                .map(|wait| wait.point.value as usize - 1)
                .chain(node.after.iter().copied()),
        );
        earlier.sort_unstable_by(|a, b| b.cmp(a));
        earlier.dedup();
        earlier
    }

    fn note(&mut self, node: usize, chain: usize) {
        self.timelines.resize_with(self.timelines.len().max(chain + 1), || {
            Arc::new(Timeline::new(self.home))
        });
        // SAFETY: the timelines last as long as the ranges.
        let timeline = unsafe { TimelineRef::new(&self.timelines[chain]) };
        let point = Point { timeline, value: node as u64 + 1 };
        for (part, mode) in
            self.program.nodes[node].touches.iter().filter(|(part, _)| part.bytes > 0)
        {
            self.ranges[part.storage].note(part.range(), *mode, point);
        }
    }
}
