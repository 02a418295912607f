//! Which of a recording's nodes happen before which, and the steps that they are submitted in.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::clock::Clock;
use super::program::{Action, Node, Program};
use crate::home::Home;
use crate::ledger::{Class, Ranges};
use crate::timeline::{Point, Timeline, TimelineRef};

/// A node with no lane of its own looks at so many chains for one to continue.
const RECENT_CHAINS_MAX: usize = 16;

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

/// What happens before each node. A chain is a run of nodes that is in order.
#[derive(Default)]
pub(super) struct Clocks {
    /// By node.
    pub chains: Vec<usize>,
    /// By node: no node from this one on happens before it.
    pub horizons: Vec<usize>,
    /// By node. Its own chain's number may lag, so that most nodes share their predecessor's clock.
    others: Vec<Clock>,
}

impl Clocks {
    /// For each chain: all of its nodes below that number happen before `node`.
    pub fn before(&self, node: usize) -> Clock {
        self.others[node].raised(self.chains[node], node)
    }
}

/// Puts nodes on chains. The first chains are the tracks.
struct Chains<'a> {
    program: &'a Program,
    /// By chain: its last node so far.
    latest: Vec<Option<usize>>,
    /// By node: whether it may have to wait for a semaphore or another rank.
    is_gated: Vec<bool>,
    group_lanes: HashMap<(usize, usize), usize>,
    /// By track: the newest chains of its nodes that no lane keeps in order.
    unordered: HashMap<Option<usize>, VecDeque<usize>>,
}

impl<'a> Chains<'a> {
    fn new(program: &'a Program) -> Self {
        Self {
            program,
            latest: vec![None; program.tracks.len()],
            is_gated: Vec::new(),
            group_lanes: HashMap::new(),
            unordered: HashMap::new(),
        }
    }

    /// The chain of the next node's lane, if it is sure to have that lane.
    fn of_lane(&mut self, node: &Node, earlier: &[usize]) -> Option<usize> {
        let previous = node.track.and_then(|track| self.latest[track]);
        let is_gated =
            matches!(node.action, Action::Given(_) | Action::Outside(_) | Action::Group(..))
                || earlier.iter().chain(&previous).any(|&other| self.is_gated[other]);
        self.is_gated.push(is_gated);
        if let Action::Group(member, posting) = &node.action {
            let chain = self.group_lanes.entry(member.lane_of(posting));
            return Some(*chain.or_insert_with(|| {
                self.latest.push(None);
                self.latest.len() - 1
            }));
        }
        // A transfer that may be gated gets a lane of its own, and so is in order with no other.
        node.track.filter(|&track| {
            !is_gated || matches!(self.program.tracks[track].class, None | Some(Class::Compute))
        })
    }

    /// For any other node: a chain whose nodes it all follows anyway, or else a new one. Buffers
    /// that one chain begins are packed together, which is quicker and tighter.
    fn followed_by(&mut self, node: &Node, clock: &Clock) -> usize {
        let recent = self.unordered.entry(node.track).or_default();
        let is_followed = |chain: usize| self.latest[chain] < Some(clock.get(chain));
        if let Some(chain) = recent.iter().copied().find(|&chain| is_followed(chain)) {
            return chain;
        }
        recent.push_front(self.latest.len());
        recent.truncate(RECENT_CHAINS_MAX);
        self.latest.push(None);
        self.latest.len() - 1
    }
}

pub(super) fn analyse(program: &Program, home: &Arc<Home>) -> (Order, Clocks) {
    let mut clocks = Clocks::default();
    let mut chains = Chains::new(program);
    let mut hazards = Hazards::new(program, home);
    let mut edges = Vec::new();
    let mut cuts = vec![Cuts::default(); program.nodes.len()];
    for (index, node) in program.nodes.iter().enumerate() {
        let mut earlier = hazards.of(index);
        let lane_chain = chains.of_lane(node, &earlier);
        let previous = lane_chain.and_then(|chain| chains.latest[chain]);
        let latest_before = previous.max(earlier.first().copied());
        let mut clock = previous.map_or_else(Clock::default, |node| clocks.others[node].clone());
        earlier.retain(|&other| {
            let theirs = clocks.chains[other];
            if Some(theirs) == lane_chain {
                return true;
            }
            if clock.get(theirs) > other {
                return false;
            }
            clock = clock.max(&clocks.others[other]).raised(theirs, other + 1);
            cuts[index].before = true;
            cuts[other].after = true;
            true
        });
        let chain = lane_chain.unwrap_or_else(|| chains.followed_by(node, &clock));
        chains.latest[chain] = Some(index);
        hazards.note(index, chain);
        edges.push(earlier);
        clocks.chains.push(chain);
        clocks.horizons.push(latest_before.map_or(0, |node| node + 1));
        clocks.others.push(clock);
    }
    for &node in &program.awaited {
        cuts[node].after = true;
    }
    let (steps, step_of) = cut_into_steps(program, &clocks.chains, &cuts);
    (Order { edges, steps, step_of }, clocks)
}

/// Where a segment must end, since a node waits for another chain or is waited for.
#[derive(Clone, Copy, Default)]
struct Cuts {
    before: bool,
    after: bool,
}

/// The steps, and each node's.
fn cut_into_steps(program: &Program, chains: &[usize], cuts: &[Cuts]) -> (Vec<Step>, Vec<usize>) {
    let mut steps = Vec::<Step>::new();
    let mut step_of = Vec::new();
    let mut open_segments = HashMap::new();
    for (index, node) in program.nodes.iter().enumerate() {
        let is_body = matches!(node.action, Action::Body(..));
        let open = open_segments.remove(&chains[index]).filter(|_| is_body && !cuts[index].before);
        let step = open.unwrap_or_else(|| {
            steps.push(Step { nodes: Vec::new(), after: Vec::new() });
            steps.len() - 1
        });
        if is_body && !cuts[index].after {
            open_segments.insert(chains[index], step);
        }
        step_of.push(step);
        steps[step].nodes.push(index);
        let after = node.after.iter().map(|&other| step_of[other]).filter(|&other| other != step);
        steps[step].after.extend(after);
    }
    for step in &mut steps {
        step.after.sort_unstable();
        step.after.dedup();
    }
    (steps, step_of)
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
