//! A fence that is made of others: its members, its outcome, and walks through what it holds.
//!
//! Combined fences may share members and nest to any depth. So a walk visits each one once, and
//! nothing here recurses.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::Run;
use crate::Result;
use crate::home::Home;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rule {
    All,
    Any,
}

/// How large a combined fence is, which says when it is next worth simplifying.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    /// The members, at any depth, that were left when it was last simplified.
    pub counted: usize,
    /// The members that have been added since.
    pub added: usize,
}

pub(super) struct Combined {
    pub rule: Rule,
    pub runs: Vec<Run>,
    /// The members that are combined themselves, if it had any. They are let go once they no
    /// longer matter, since a fence that is built on its predecessor would otherwise hold them all.
    inner: Option<Mutex<Vec<Arc<Combined>>>>,
    pub size: Size,
    pub invocation: Option<&'static str>,
    /// The runtime of one of its members.
    pub home: Arc<Home>,
    /// The first outcome seen, which members that resolve later must not change.
    verdict: OnceLock<Result<()>>,
}

impl Combined {
    /// It has at least one member.
    pub fn new(
        rule: Rule,
        runs: Vec<Run>,
        inner: Vec<Arc<Self>>,
        size: Size,
        invocation: Option<&'static str>,
    ) -> Self {
        let home =
            Arc::clone(runs.first().map_or_else(|| &inner[0].home, |run| &run.timeline.home));
        let inner = (!inner.is_empty()).then(|| Mutex::new(inner));
        Self { rule, runs, inner, size, invocation, home, verdict: OnceLock::new() }
    }

    /// The members that are combined themselves. Some may be missing if there is a verdict by the
    /// time that this returns, unless the verdict is that of a failed `all`.
    pub fn inner(&self) -> Vec<Arc<Self>> {
        self.inner.as_ref().map_or_else(Vec::new, |inner| inner.lock().clone())
    }

    /// The outcome, if it has been seen before.
    pub fn verdict(&self) -> Option<Result<()>> {
        self.verdict.get().cloned()
    }

    pub fn is_undecided(&self) -> bool {
        self.verdict.get().is_none()
    }

    pub fn outcome(&self) -> Option<Result<()>> {
        if self.is_undecided() {
            for node in self.below(Self::is_undecided) {
                node.decide();
            }
            self.decide();
        }
        self.verdict()
    }

    /// Gives it a verdict, if its runs and the verdicts of its other members allow one.
    pub fn decide(&self) {
        let inner = self.inner();
        let outcomes =
            inner.iter().map(|node| node.verdict()).chain(self.runs.iter().map(Run::outcome));
        let mut successes = 0;
        let mut failure = None;
        for outcome in outcomes.flatten() {
            match outcome {
                Ok(()) => successes += 1,
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        let needed = if self.rule == Rule::All { inner.len() + self.runs.len() } else { 1 };
        let Some(outcome) = failure.map(Err).or((successes >= needed).then_some(Ok(()))) else {
            return;
        };
        let verdict = self.verdict.get_or_init(|| outcome);
        // Work that follows a failed `all` still waits for its other members.
        if let Some(inner) = &self.inner
            && (verdict.is_ok() || self.rule == Rule::Any)
        {
            let released = std::mem::take(&mut *inner.lock());
            drop(released);
        }
    }

    /// The combined fences within this one. See [`Walk::from`].
    pub fn below(&self, enters: impl Fn(&Self) -> bool) -> Vec<Arc<Self>> {
        if self.inner.is_none() { Vec::new() } else { Walk::default().from(self.inner(), enters) }
    }
}

impl Drop for Combined {
    fn drop(&mut self) {
        if let Some(Err(failure)) = self.verdict.take() {
            self.home.discard(failure);
        }
        // The usual drop would recurse, and a long chain would overflow the stack.
        let Some(inner) = self.inner.take() else { return };
        let mut dropped = inner.into_inner();
        while let Some(node) = dropped.pop() {
            if let Some(mut last) = Arc::into_inner(node)
                && let Some(members) = &mut last.inner
            {
                dropped.append(members.get_mut());
            }
        }
    }
}

/// The combined fences that have been entered so far.
#[derive(Default)]
pub(super) struct Walk(FxHashSet<*const Combined>);

impl Walk {
    /// Lists the fences that it `enters` among `roots` and within those, unless it has entered
    /// them before. Each comes after its members.
    pub fn from(
        &mut self,
        roots: Vec<Arc<Combined>>,
        enters: impl Fn(&Combined) -> bool,
    ) -> Vec<Arc<Combined>> {
        enum Step {
            Enter(Arc<Combined>),
            List(Arc<Combined>),
        }
        let mut listed = Vec::new();
        let mut steps = Vec::from_iter(roots.into_iter().rev().map(Step::Enter));
        while let Some(step) = steps.pop() {
            match step {
                Step::Enter(node) if enters(&node) && self.0.insert(Arc::as_ptr(&node)) => {
                    let inner = node.inner();
                    steps.push(Step::List(node));
                    steps.extend(inner.into_iter().rev().map(Step::Enter));
                }
                Step::Enter(_) => {}
                Step::List(node) => listed.push(node),
            }
        }
        listed
    }

    pub fn has_entered(&self, node: &Arc<Combined>) -> bool {
        self.0.contains(&Arc::as_ptr(node))
    }
}
