//! Which signals that have not come hold a fence.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::combined::{Combined, Rule, Walk};
use super::{Fence, Member, Run, Shape};
use crate::error::Site;
use crate::timeline::{Gate, GateSet, Timeline};

/// A fence is held by a gate. This has the allocation that brought the gate in, if one did.
#[derive(Clone, Copy)]
struct Held {
    through: Option<Site>,
}

impl Fence {
    pub(crate) fn gates(&self) -> GateSet {
        let mut set = GateSet::default();
        self.collect_gates(&mut set);
        set
    }

    /// Adds the closed gates that hold this fence to `set`.
    pub(crate) fn collect_gates(&self, set: &mut GateSet) {
        self.for_each_member(&mut |member| match member {
            Member::Run(run) => run.collect_gates(set),
            Member::Choice(choice) => {
                if let Some(Held { through }) = choice_hold(choice) {
                    set.add(Gate { fence: member.to_fence(), through });
                }
            }
        });
    }

    /// Whether a gate that is not of `source` holds this one operation.
    #[inline]
    pub(crate) fn has_gate_besides(&self, source: &Timeline) -> bool {
        let Shape::One(run) = &self.0 else { unreachable!("an operation's fence is one point") };
        run.timeline.gates.find(run.last, |gate| gate.fence.identity().0 != source.id as usize)
    }

    /// Whether this fence of a gate waits for other ranks, and not for a semaphore or a choice.
    pub(crate) fn is_group_gate(&self) -> bool {
        matches!(&self.0, Shape::One(run) if run.timeline.semaphore.is_none())
    }

    pub(crate) fn describe_gate(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Shape::One(Run { timeline, last, .. }) if let Some(site) = timeline.semaphore => {
                let value = timeline.completed.get();
                write!(f, "value {last} of the semaphore made at {site}, which stands at {value}")
            }
            Shape::One(run) => {
                write!(f, "other ranks to take part in operation {} of a group", run.last)
            }
            _ => f.write_str("one of several semaphores"),
        }
    }
}

impl Run {
    fn collect_gates(&self, set: &mut GateSet) {
        if self.timeline.semaphore.is_none() {
            self.timeline.gates.collect(self.last, None, set);
        } else if self.outcome().is_none() {
            set.add(Gate { fence: Fence(Shape::One(self.clone())), through: None });
        }
    }

    fn hold(&self) -> Option<Held> {
        let mut gates = GateSet::default();
        self.collect_gates(&mut gates);
        let through = gates.iter().find_map(|gate| gate.through);
        (!gates.is_empty()).then_some(Held { through })
    }
}

/// `None` if the choice has resolved, or will by itself.
fn choice_hold(choice: &Arc<Combined>) -> Option<Held> {
    if choice.outcome().is_some() {
        return None;
    }
    let mut holds = FxHashMap::<*const Combined, Option<Held>>::default();
    for node in Walk::default().from(vec![Arc::clone(choice)], Combined::is_undecided) {
        let inner = node.inner();
        let of_inner =
            inner.iter().map(|member| holds.get(&Arc::as_ptr(member)).copied().flatten());
        let members = of_inner.chain(node.runs.iter().map(Run::hold));
        let hold = match node.rule {
            Rule::All => members.flatten().reduce(|a, b| Held { through: a.through.or(b.through) }),
            // The pool is to blame only if it holds every member.
            Rule::Any => {
                members.reduce(|a, b| Some(Held { through: a?.through.and(b?.through) })).flatten()
            }
        };
        holds.insert(Arc::as_ptr(&node), hold);
    }
    holds.get(&Arc::as_ptr(choice)).copied().flatten()
}
