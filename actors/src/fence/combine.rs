//! Makes one fence of several.
//!
//! A small fence is simplified at once: members that have resolved go, nested fences of the same
//! rule are opened, and consecutive operations merge. A large one is only wrapped, and simplified
//! when it has doubled. So folding fences into one takes linear time, and keeps little that has ended.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::combined::{Combined, Rule, Size, Walk};
use super::{Fence, Run, Shape};

/// A fence with no more members than this is always simplified.
const SMALL_MAX: usize = 16;

pub(super) fn all(fences: &[Fence]) -> Fence {
    let mut members = Members::of(Rule::All, fences);
    members.merge_runs();
    members.into_fence(None)
}

pub(super) fn any(fences: &[Fence]) -> Fence {
    let mut members = Members::of(Rule::Any, fences);
    if let Some(failed) = members.failed {
        return failed;
    }
    if members.has_success {
        return Fence::default();
    }
    let mut known = FxHashSet::default();
    members.runs.retain(|run| known.insert((run.timeline.id, run.first, run.last)));
    members.into_fence(None)
}

/// The runs have just been submitted, and are merged already, so they are not looked at.
pub(super) fn invocation(name: &'static str, after: Fence, runs: Vec<Run>) -> Fence {
    let mut members = Members::new(Rule::All);
    if after.is_empty() {
        members.runs = runs;
    } else {
        members.add_simplified(&[after]);
        members.merge_runs();
        for run in &mut members.runs {
            run.is_followed = true;
        }
        members.runs.extend(runs);
    }
    members.into_fence(Some(name))
}

/// The members of a fence that is being made.
struct Members {
    rule: Rule,
    runs: Vec<Run>,
    inner: Vec<Arc<Combined>>,
    /// The first member that has failed, which decides the outcome.
    failed: Option<Fence>,
    has_success: bool,
    /// It is `None` if the members have been simplified, and are to be counted anew.
    size: Option<Size>,
}

impl Members {
    fn new(rule: Rule) -> Self {
        Self {
            rule,
            runs: Vec::new(),
            inner: Vec::new(),
            failed: None,
            has_success: false,
            size: None,
        }
    }

    fn of(rule: Rule, fences: &[Fence]) -> Self {
        let mut size = Size::default();
        for combined in fences.iter().filter_map(Fence::as_combined) {
            size.counted = size.counted.max(combined.size.counted);
            size.added = size.added.max(combined.size.added);
        }
        size.added += fences.len();

        let mut members = Self::new(rule);
        if size.counted <= size.added + SMALL_MAX {
            members.add_simplified(fences);
        } else {
            members.size = Some(size);
            for fence in fences {
                members.add(fence.clone());
            }
        }
        members
    }

    /// Adds the members of fences of our own rule in their place.
    fn add_simplified(&mut self, fences: &[Fence]) {
        let roots = Vec::from_iter(fences.iter().filter_map(Fence::as_combined).cloned());
        for node in Walk::default().from(roots, Combined::is_undecided) {
            node.decide();
        }
        let rule = self.rule;
        let mut walk = Walk::default();
        for fence in fences {
            let Some(root) = fence.as_combined().filter(|root| root.rule == rule) else {
                self.add(fence.clone());
                continue;
            };
            for node in walk.from(vec![Arc::clone(root)], |node| node.rule == rule) {
                let inner = node.inner();
                // A choice that has been made stays as it is, whatever its members do later.
                if rule == Rule::Any && !node.is_undecided() {
                    self.add(Fence(Shape::Many(node)));
                    continue;
                }
                for member in inner.into_iter().filter(|member| !walk.has_entered(member)) {
                    self.add(Fence(Shape::Many(member)));
                }
                for run in &node.runs {
                    self.add(Fence(Shape::One(run.clone())));
                }
            }
        }
    }

    /// It does not look into a combined member, which could take long.
    fn add(&mut self, member: Fence) {
        let outcome = member.as_combined().map_or_else(|| member.outcome(), |node| node.verdict());
        match (outcome, member.0) {
            (Some(Ok(())), _) | (_, Shape::Done) => self.has_success = true,
            // Its pending members are kept for work that follows the fence.
            (Some(Err(_)), Shape::Many(node))
                if (self.rule, node.rule) == (Rule::All, Rule::All) =>
            {
                self.inner.push(node);
            }
            (Some(Err(_)), shape) => _ = self.failed.get_or_insert(Fence(shape)),
            (None, Shape::One(run)) => self.runs.push(run),
            (None, Shape::Many(node)) => self.inner.push(node),
        }
    }

    /// Joins the runs of an `all` that touch, and puts its failed member before the others.
    fn merge_runs(&mut self) {
        self.runs.sort_by_key(|run| (run.timeline.id, run.is_followed, run.first, run.last));
        self.runs.dedup_by(|next, run| {
            // The joined run keeps the earlier one's claim, and an empty run's keeps no failure.
            let joins = Arc::ptr_eq(&next.timeline, &run.timeline)
                && next.is_followed == run.is_followed
                && next.first <= run.last.saturating_add(1)
                && (run.first <= run.last || next.last == run.last);
            if joins {
                run.last = run.last.max(next.last);
            }
            joins
        });
        match self.failed.take().map(|failed| failed.0) {
            Some(Shape::One(run)) => self.runs.insert(0, run),
            Some(Shape::Many(node)) => self.inner.insert(0, node),
            Some(Shape::Done) | None => {}
        }
    }

    fn into_fence(self, invocation: Option<&'static str>) -> Fence {
        let Self { rule, mut runs, mut inner, size, .. } = self;
        let mut known = FxHashSet::default();
        inner.retain(|node| known.insert(Arc::as_ptr(node)));
        Fence(match (runs.len(), inner.len(), invocation) {
            (0, 0, _) => Shape::Done,
            (1, 0, None) => Shape::One(runs.remove(0)),
            (0, 1, None) => Shape::Many(inner.remove(0)),
            _ => {
                let size = size.unwrap_or_else(|| {
                    let nested = Walk::default().from(inner.clone(), Combined::is_undecided);
                    let nested_members: usize = nested.iter().map(|node| node.runs.len() + 1).sum();
                    Size { counted: runs.len() + nested_members, added: 0 }
                });
                Shape::Many(Arc::new(Combined::new(rule, runs, inner, size, invocation)))
            }
        })
    }
}
