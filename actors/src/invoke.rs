//! Invocations: one fence for all that a function submits.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::fence::Run;
use crate::graph::recording;
use crate::home::Home;
use crate::timeline::{Claim, Timeline};
use crate::{Error, Fence, Result};

thread_local! {
    /// The length of `SCOPES`, which is cheaper to read.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// Whether one of them was given a fence to wait for, or a graph is being recorded.
    static HAS_WAITS: Cell<bool> = const { Cell::new(false) };
    /// The invocations that this thread is inside, outermost first. It holds no memory outside of
    /// them, and so needs no destructor. Without one it stays usable while the thread ends.
    static SCOPES: ManuallyDrop<RefCell<Scopes>> =
        const { ManuallyDrop::new(RefCell::new(Scopes::new())) };
}

type Scopes = SmallVec<Scope, 4>;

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
    fn note(&mut self, timeline: &Claim, first: u64, last: u64) {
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
                self.runs.push(Run { timeline: timeline.clone(), first, last, is_followed: false });
            }
        }
    }
}

fn with_innermost<R>(home: &Arc<Home>, visit: impl FnOnce(&mut Scope) -> R) -> Option<R> {
    SCOPES.with(|scopes| {
        scopes.borrow_mut().iter_mut().rfind(|scope| Arc::ptr_eq(&scope.home, home)).map(visit)
    })
}

#[inline]
pub(crate) fn has_waits() -> bool {
    HAS_WAITS.get()
}

/// What this thread's invocations make an operation of the runtime `home` wait for.
pub(crate) fn enclosing_waits(home: &Arc<Home>) -> Fence {
    (DEPTH.get() > 0)
        .then(|| with_innermost(home, |scope| scope.after.clone()))
        .flatten()
        .unwrap_or_default()
}

/// Counts a point that is no stream's toward this thread's invocation, such as a recorded node.
pub(crate) fn note(timeline: &Arc<Timeline>, value: u64) {
    if DEPTH.get() > 0 {
        note_operation(&Arc::clone(timeline).into(), value);
    }
}

/// Counts an operation toward this thread's invocation.
#[inline]
pub(crate) fn note_operation(timeline: &Claim, value: u64) {
    #[inline(never)]
    fn note_inside(timeline: &Claim, value: u64) {
        with_innermost(&timeline.home, |scope| scope.note(timeline, value, value));
    }
    if DEPTH.get() > 0 {
        note_inside(timeline, value);
    }
}

/// Changes this thread's scopes, and keeps their summaries true.
fn edit_scopes<R>(edit: impl FnOnce(&mut Scopes) -> R) -> R {
    SCOPES.with(|scopes| {
        let scopes = &mut *scopes.borrow_mut();
        let result = edit(scopes);
        if scopes.is_empty() {
            scopes.shrink_to_fit();
        }
        DEPTH.set(scopes.len());
        HAS_WAITS.set(recording::is_active() || scopes.iter().any(|scope| !scope.after.is_empty()));
        result
    })
}

pub(crate) fn in_invocation(name: &str, error: &Error) -> Error {
    error.within(format_args!("in invocation `{name}`"))
}

/// While it lasts, the thread is inside none of its invocations.
pub(crate) struct Aside(Scopes);

pub(crate) fn set_aside() -> Aside {
    Aside(edit_scopes(std::mem::take))
}

impl Drop for Aside {
    fn drop(&mut self) {
        edit_scopes(|scopes| std::mem::swap(scopes, &mut self.0));
    }
}

/// Its name, and its start in a trace. The thread is inside it until it is ended or dropped.
pub(crate) struct Invocation(&'static str, u64);

impl Invocation {
    #[track_caller]
    pub fn begin(home: &Arc<Home>, name: &'static str, after: Fence) -> Result<Self> {
        home.check_caller()?;
        after.for_each_part(home, &mut |_| {})?;
        let after = if has_waits() { Fence::all([enclosing_waits(home), after]) } else { after };
        let scope =
            Scope { home: Arc::clone(home), after, runs: Vec::new(), latest: BTreeMap::new() };
        edit_scopes(|scopes| scopes.push(scope));
        Ok(Self(name, home.tracer.as_ref().map_or(0, |tracer| tracer.now())))
    }

    #[track_caller]
    pub fn end<R>(self, results: Result<R>) -> Result<(R, Fence)> {
        let (Self(name, start), Scope { home, after, runs, .. }) =
            (&*ManuallyDrop::new(self), leave());
        let name = *name;
        if let Some(tracer) = &home.tracer {
            tracer.note_caller(name, std::panic::Location::caller(), Some(&runs), *start);
        }
        let results = results.map_err(|error| in_invocation(name, &error))?;
        Ok((results, Fence::for_invocation(name, after, runs)))
    }
}

impl Drop for Invocation {
    fn drop(&mut self) {
        leave();
    }
}

fn leave() -> Scope {
    let scope = edit_scopes(Scopes::pop).expect("an invocation has a scope");
    with_innermost(&scope.home, |outer| {
        scope.runs.iter().for_each(|run| outer.note(&run.timeline, run.first, run.last));
    });
    scope
}
