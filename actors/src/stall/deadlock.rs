//! Decides whether a wait that has lasted for the stall timeout can still end.
//!
//! A gate that the program asked for may open at any time, and a late rank has the group's timeout. But a
//! program cannot see a gate that a full pool or a full stream has put in its way, so it may be waiting
//! here before it opens that gate. Such a gate may also hold another rank's part, and so this follows
//! the gates of groups to the other ranks, and from a missing call to the thread that should make it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Fence;
use crate::group::{Dependency, Groups, Sequence, ThreadKey, is_rank_of_failed_call};
use crate::home::Home;
use crate::timeline::Gate;

/// How a gate was reached, from the least suspect way to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    /// By waits that the program asked for.
    Plain,
    /// By the plain wait of a thread whose next call a hidden gate needs.
    OtherThread,
    /// By a wait for room on a stream, or by any wait in a simulation, which is run to find deadlocks.
    /// Also by any wait of a rank once another has failed, since that one may have owed it a signal.
    Hidden,
    /// By memory that the pool gave away while it was gated.
    Pool,
}

/// The threads whose waits have lasted for the stall timeout, and what each waits for.
#[derive(Default)]
pub(crate) struct Sleepers(Mutex<HashMap<ThreadKey, (Fence, Way)>>);

/// Lists a thread among the sleepers until it is dropped.
struct Sleeper {
    groups: Arc<Groups>,
    thread: ThreadKey,
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        let wait = self.groups.sleepers.0.lock().remove(&self.thread);
        drop(wait);
    }
}

/// Who waits, and for what.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Waiter {
    Thread,
    /// A thread that waits for room on a stream.
    Submitter,
    /// A future. Its thread goes on, and nothing tells which task would make a missing call.
    Task,
}

/// The checks of one wait.
pub(crate) struct StallCheck {
    waiter: Waiter,
    sleeper: Option<Sleeper>,
    /// The dead end that the previous check found behind another rank's memory.
    suspect: Option<(usize, u64)>,
}

impl StallCheck {
    pub fn new(waiter: Waiter) -> Self {
        Self { waiter, sleeper: None, suspect: None }
    }

    /// `false` proves that a plain wait for `fence` never stalls.
    pub fn may_stall(fence: &Fence, home: &Home) -> bool {
        let is_simulated = home.engine.get().is_some();
        let is_suspect = |gate: &Gate| gate.through.is_some() || gate.fence.is_group_gate();
        fence.gates().iter().any(|gate| is_simulated || is_suspect(gate))
    }

    /// Why the wait for `fence` cannot end, if it cannot. It is called once for each stall timeout.
    pub fn cause(&mut self, fence: &Fence, home: &Home) -> Option<String> {
        let gates = fence.gates();
        let first_gate = gates.iter().next()?;
        let groups = Arc::clone(&home.core.get()?.upgrade()?.groups);
        let is_hidden = self.waiter == Waiter::Submitter
            || home.engine.get().is_some()
            || is_rank_of_failed_call();
        let way = if is_hidden { Way::Hidden } else { Way::Plain };
        if self.waiter != Waiter::Task {
            let thread = ThreadKey::current();
            self.sleeper.get_or_insert_with(|| Sleeper { groups: Arc::clone(&groups), thread });
            groups.sleepers.0.lock().insert(thread, (fence.clone(), way));
        }
        let search = Search::run(&groups, self.waiter, fence, way);
        let suspect = self.suspect.take();
        if let Some(dead_end) = &search.dead_end {
            // Another rank's gate may have closed just now, so it counts once it has lasted a whole timeout.
            let is_own = is_hidden || gates.iter().any(|gate| gate.through.is_some());
            if is_own || suspect == Some(dead_end.fence.identity()) {
                return Some(search.pool_gate.as_ref().unwrap_or(dead_end).to_string());
            }
            self.suspect = Some(dead_end.fence.identity());
        }
        let circle = search.circle();
        // Ranks move while they are looked at, one by one. A circle is real if a second search finds it unchanged.
        if circle.is_empty() || Search::run(&groups, self.waiter, fence, way).circle() != circle {
            return None;
        }
        let gate = search.pool_gate.as_ref().unwrap_or(first_gate);
        Some(format!("{gate}, and the ranks wait for each other"))
    }
}

/// A sequence, by the source of its gates, and how it was reached.
type Node = (usize, Way);

/// For each node, how many of its operations have ended, and the nodes that its next one waits for.
type Graph = BTreeMap<Node, (u64, BTreeSet<Node>)>;

/// All that one fence waits for, through gates.
struct Search {
    waiter: Waiter,
    sequences: HashMap<usize, Sequence>,
    sleepers: HashMap<ThreadKey, (Fence, Way)>,
    graph: Graph,
    /// Each node that is yet to be looked at, with a gate that led to it.
    unvisited: Vec<(Node, Gate)>,
    /// The first that the pool brought in.
    pool_gate: Option<Gate>,
    /// A hidden gate that only the program can open, for all that is known.
    dead_end: Option<Gate>,
}

impl Search {
    fn run(groups: &Groups, waiter: Waiter, fence: &Fence, way: Way) -> Self {
        let sleepers = groups.sleepers.0.lock().clone();
        let mut search = Self {
            waiter,
            sequences: groups.sequences(),
            sleepers,
            graph: Graph::new(),
            unvisited: Vec::new(),
            pool_gate: None,
            dead_end: None,
        };
        search.follow_gates(fence, way, None);
        while let Some((node, gate)) = search.unvisited.pop() {
            if !search.graph.contains_key(&node) {
                search.visit(node, gate);
            }
        }
        search
    }

    /// Returns the nodes whose gates hold `fence`, except those of the source `own`.
    fn follow_gates(&mut self, fence: &Fence, way: Way, own: Option<usize>) -> Vec<Node> {
        let mut nodes = Vec::new();
        for gate in fence.gates().iter() {
            let source = gate.fence.identity().0;
            if Some(source) == own {
                continue;
            }
            let way = if gate.through.is_some() { Way::Pool } else { way };
            if gate.through.is_some() {
                self.pool_gate.get_or_insert_with(|| gate.clone());
            }
            if self.sequences.contains_key(&source) {
                nodes.push((source, way));
                self.unvisited.push(((source, way), gate.clone()));
            } else if way >= Way::Hidden {
                self.dead_end.get_or_insert_with(|| gate.clone());
            }
        }
        nodes
    }

    fn visit(&mut self, node @ (source, way): Node, gate: Gate) {
        let progress = self.sequences[&source].progress();
        let mut next = BTreeSet::new();
        for dependency in self.sequences[&source].dependencies() {
            match dependency {
                Dependency::Part(part) => next.extend(self.follow_gates(&part, way, Some(source))),
                Dependency::Exchange(peer) => {
                    next.insert((peer, way));
                    self.unvisited.push(((peer, way), gate.clone()));
                }
                Dependency::Call(_) if self.waiter == Waiter::Task && way >= Way::Hidden => {
                    self.dead_end.get_or_insert_with(|| gate.clone());
                }
                // A program may pass a rank to another thread, so a plain wait is not judged by this guess.
                Dependency::Call(thread) => {
                    if let Some((fence, own_way)) =
                        self.sleepers.get(&thread).filter(|_| way != Way::Plain).cloned()
                    {
                        next.extend(self.follow_gates(&fence, own_way.max(Way::OtherThread), None));
                    }
                }
                // A peer that waits for this process cannot be told from one that is late.
                Dependency::OtherProcess if way == Way::Pool => {
                    self.dead_end.get_or_insert_with(|| gate.clone());
                }
                Dependency::OtherProcess => {}
            }
        }
        self.graph.insert(node, (progress, next));
    }

    /// The nodes that lie on a circle or wait for one. They are what remains once each node that waits for
    /// no other has been taken away, again and again.
    fn circle(&self) -> Graph {
        let mut waiters = BTreeMap::<Node, Vec<Node>>::new();
        for (&node, (_, next)) in &self.graph {
            for &awaited in next {
                waiters.entry(awaited).or_default().push(node);
            }
        }
        let mut rest = self.graph.clone();
        let is_free =
            |(&node, (_, next)): (&Node, &(u64, BTreeSet<Node>))| next.is_empty().then_some(node);
        let mut free = Vec::from_iter(rest.iter().filter_map(is_free));
        while let Some(node) = free.pop() {
            rest.remove(&node);
            for waiter in waiters.remove(&node).unwrap_or_default() {
                let (_, next) = rest.get_mut(&waiter).expect("it has waited until now");
                next.remove(&node);
                if next.is_empty() {
                    free.push(waiter);
                }
            }
        }
        rest
    }
}
