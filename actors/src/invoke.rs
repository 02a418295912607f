//! Invocations: one fence for all that a function submits.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::fence::Run;
use crate::home::Home;
use crate::timeline::Timeline;
use crate::{Error, Fence, Result};

thread_local! {
    /// The length of `SCOPES`, which is cheaper to read.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// Whether one of them was given a fence to wait for.
    static HAS_WAITS: Cell<bool> = const { Cell::new(false) };
    /// The invocations that this thread is inside, outermost first.
    static SCOPES: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) };
}

/// Most invocations touch so few streams that a scan beats a map.
const SCANNED_MAX: usize = 8;

struct Scope {
    home: Arc<Home>,
    /// What every operation inside follows, the enclosing invocations' fences included.
    after: Fence,
    runs: Vec<Run>,
    /// Each timeline's latest entry in `runs`, but for the first few entries.
    latest: BTreeMap<u64, usize>,
}

impl Scope {
    fn note(&mut self, timeline: &Arc<Timeline>, first: u64, last: u64) {
        let is_same = |run: &Run| Arc::ptr_eq(&run.timeline, timeline);
        let among_first =
            || self.runs[..self.runs.len().min(SCANNED_MAX)].iter().rposition(is_same);
        let index = match self.runs.last() {
            Some(run) if is_same(run) => Some(self.runs.len() - 1),
            _ => self.latest.get(&timeline.id).copied().or_else(among_first),
        };
        // A gap is another thread's operation, whose failure is not this invocation's.
        match index.map(|index| &mut self.runs[index]).filter(|run| run.last + 1 == first) {
            Some(run) => run.last = last,
            None => {
                if self.runs.len() >= SCANNED_MAX {
                    self.latest.insert(timeline.id, self.runs.len());
                }
                self.runs.push(Run { timeline: Arc::clone(timeline), first, last });
            }
        }
    }
}

fn with_innermost<R>(home: &Arc<Home>, visit: impl FnOnce(&mut Scope) -> R) -> Option<R> {
    SCOPES.with_borrow_mut(|scopes| {
        scopes.iter_mut().rfind(|scope| Arc::ptr_eq(&scope.home, home)).map(visit)
    })
}

#[inline]
pub(crate) fn has_waits() -> bool {
    HAS_WAITS.get()
}

/// What this thread's invocations make an operation of the runtime `home` wait for.
pub(crate) fn enclosing_waits(home: &Arc<Home>) -> Fence {
    with_innermost(home, |scope| scope.after.clone()).unwrap_or_default()
}

/// Counts an operation toward this thread's invocation.
#[inline]
pub(crate) fn note(timeline: &Arc<Timeline>, value: u64) {
    #[inline(never)]
    fn note_inside(timeline: &Arc<Timeline>, value: u64) {
        with_innermost(&timeline.home, |scope| scope.note(timeline, value, value));
    }
    if DEPTH.get() > 0 {
        note_inside(timeline, value);
    }
}

/// Changes this thread's scopes, and keeps their summaries true.
fn edit_scopes<R>(edit: impl FnOnce(&mut Vec<Scope>) -> R) -> R {
    SCOPES.with_borrow_mut(|scopes| {
        let result = edit(scopes);
        DEPTH.set(scopes.len());
        HAS_WAITS.set(scopes.iter().any(|scope| !scope.after.is_empty()));
        result
    })
}

pub(crate) fn in_invocation(name: &str, error: &Error) -> Error {
    error.within(format_args!("in invocation `{name}`"))
}

/// Leaves the scope when the function returns or unwinds.
struct Entered<'a>(&'a mut Vec<Run>);

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Some(scope) = edit_scopes(Vec::pop) {
            with_innermost(&scope.home, |outer| {
                scope.runs.iter().for_each(|run| outer.note(&run.timeline, run.first, run.last));
            });
            *self.0 = scope.runs;
        }
    }
}

#[track_caller]
pub(crate) fn invoke<R>(
    home: &Arc<Home>,
    name: &'static str,
    after: Fence,
    function: impl FnOnce() -> Result<R>,
) -> Result<(R, Fence)> {
    home.check_caller()?;
    after.for_each_part(home, &mut |_| {})?;
    let after = if has_waits() { Fence::all([enclosing_waits(home), after]) } else { after };
    let scope = Scope {
        home: Arc::clone(home),
        after: after.clone(),
        runs: Vec::new(),
        latest: BTreeMap::new(),
    };
    let mut runs = Vec::new();
    edit_scopes(|scopes| scopes.push(scope));
    let entered = Entered(&mut runs);
    let results = function().map_err(|error| in_invocation(name, &error))?;
    drop(entered);
    Ok((results, Fence::for_invocation(name, after, runs)))
}
