//! Each place that adds a wait or delays a reuse, and how to take it out.
//!
//! Two more are left out, since without them the code is only slower: holding a wait back until its
//! event is recorded (with no event, the lane waits for completion), and not recording an event
//! again while another actor holds it (its first work has completed by then).

pub struct Mutant {
    pub name: &'static str,
    pub file: &'static str,
    /// It occurs once in the file, whatever the white space.
    pub original: &'static str,
    /// `ON` stands for whether this mutant is the chosen one.
    pub mutated: &'static str,
    /// `false` for what only a GPU's actor does.
    pub is_simulated: bool,
}

const fn both(
    name: &'static str,
    file: &'static str,
    original: &'static str,
    mutated: &'static str,
) -> Mutant {
    Mutant { name, file, original, mutated, is_simulated: true }
}

const fn cuda(
    name: &'static str,
    file: &'static str,
    original: &'static str,
    mutated: &'static str,
) -> Mutant {
    Mutant { name, file, original, mutated, is_simulated: false }
}

const RANGES: &str = "actors/src/ledger/ranges.rs";
const SUBMIT: &str = "actors/src/ledger/submit.rs";
const LANES: &str = "actors/src/ledger/lanes.rs";
const FORGETTING: &str = "actors/src/ledger/forgetting.rs";
const LOAN: &str = "actors/src/interop/loan.rs";
const WAITS: &str = "actors/src/actor/waits.rs";
const LANE: &str = "actors/src/actor/lane/deferred.rs";
const MEMORY: &str = "actors/src/actor/memory/mod.rs";
const REGISTRY: &str = "actors/src/actor/memory/registry.rs";
const BUFFERS: &str = "actors/src/ledger/buffers.rs";
const FREES: &str = "actors/src/ledger/frees.rs";
const LAYOUT: &str = "actors/src/pool/layout.rs";
const PAGES: &str = "actors/src/pool/pages.rs";
const MOVES: &str = "actors/src/pool/moves.rs";
const LOAD: &str = "actors/src/file/load.rs";
const CHECKPOINT: &str = "actors/src/file/checkpoint.rs";
const GRAPH_REPLAY: &str = "actors/src/graph/replay.rs";
const CAPTURE: &str = "actors/src/graph/capture.rs";
const PART: &str = "actors/src/group/part.rs";
const WORLD: &str = "actors/src/group/world.rs";
const POOL: &str = "actors/src/pool/mod.rs";
const CHUNKS: &str = "actors/src/pool/chunks.rs";
const PIECES: &str = "actors/src/pool/pieces.rs";
const STAGING: &str = "devices/src/cuda/staging.rs";
const TRANSFER: &str = "devices/src/cuda/transfer.rs";

#[rustfmt::skip]
pub const MUTANTS: &[Mutant] = &[
    both("a read waits for the writer", RANGES, "&& !accept(Wait { point,", "&& !(ON && mode == Mode::Read) && !accept(Wait { point,"),
    both("a write waits for the writer", RANGES, "if let Some(point) = self.writer &&", "if (!ON || mode == Mode::Read) && let Some(point) = self.writer &&"),
    both("a write waits for the readers", RANGES, "if mode != Mode::Read { for", "if !ON && mode != Mode::Read { for"),
    both("a free waits for the writer", RANGES, "{ self.writer.as_slice() }", "{ if ON { &[] } else { self.writer.as_slice() } }"),
    both("a free waits for the readers", RANGES, "if self.readers.is_empty()", "if ON || self.readers.is_empty()"),
    both("tidying keeps pending readers", RANGES, "span.readers.keep_pending();", "if ON { span.readers.clear() } span.readers.keep_pending();"),
    both("tidying keeps a pending writer", RANGES, "point.is_complete() &&", "(ON || point.is_complete()) &&"),
    both("a first use waits for its placement", SUBMIT, "self.ledger.waits.push(Wait::order(placed));", "if !ON { self.ledger.waits.push(Wait::order(placed)) }"),
    both("work waits for a given fence", SUBMIT, "additions.waits.iter()", "additions.waits.iter().filter(|_| !ON)"),
    both("work waits for its invocation's fence", SUBMIT, "&invoke::enclosing_waits(&self.home)", "&if ON { Fence::default() } else { invoke::enclosing_waits(&self.home) }"),
    both("a gated stream's block goes only to a whole use", SUBMIT, "is_whole && is_sole_lane", "(ON || is_whole) && is_sole_lane"),
    both("a new stream avoids gated lanes", LANES, "else if self.next_point().is_gated()", "else if !ON && self.next_point().is_gated()"),
    both("a failure is kept for a fence", FORGETTING, "questions.add(timeline, starts));", "if !ON { questions.add(timeline, starts) });"),
    both("a failure is kept for a range", FORGETTING, "questions.add(&point.timeline, point.value..=point.value);", "if !ON { questions.add(&point.timeline, point.value..=point.value) }"),
    both("a failure is kept for a wait", FORGETTING, "wait.inputs > 0", "wait.inputs > 0 && !ON"),
    both("a borrow that fails waits for its running uses", LOAN, "while !ended.is_resolved()", "while !ON && !ended.is_resolved()"),
    both("a borrow that fails cancels its held uses", LOAN, "filter(|pending| pending.is_held_back())", "filter(|pending| !ON && pending.is_held_back())"),
    both("a transfer avoids gated lanes", LANES, "!gates.implies(gate)", "!ON && !gates.implies(gate)"),
    both("a caller waits for room", LANES, "if let Some(room) = self.look_for_room(bytes, limits)", "if let Some(room) = self.look_for_room(bytes, limits).filter(|_| !ON)"),
    both("work waits for a semaphore", WAITS, "!fence.is_resolved()", "!ON && !fence.is_resolved()"),
    both("a first use waits for the block's earlier owners", "actors/src/mailbox/operation.rs", "if self.is_first", "if self.is_first && !ON"),
    both("a stream waits for an event", WAITS, "streams.wait(self.stream, &event)", "(if ON { Ok(()) } else { streams.wait(self.stream, &event) })"),
    both("a later value needs a new wait", WAITS, "known.value >= point.value", "(ON || known.value >= point.value)"),
    both("completion waits for what the operation followed", WAITS, "point.timeline != own &&", "!ON && point.timeline != own &&"),
    cuda("host memory is touched after completion", WAITS, "if extras.touches_host", "if extras.touches_host && !ON"),
    both("completion waits for the device", LANE, "streams.query(event)", "streams.query(event).map(|is_done| is_done || ON)"),
    cuda("work on the host waits for its own stream", SUBMIT, "(!call.touches_host).then_some", "(ON || !call.touches_host).then_some"),
    both("an unused block passes its fence on", MEMORY, "if past.uses.is_empty()", "if past.uses.is_empty() && !ON"),
    both("an unused block passes its gates on", BUFFERS, "if is_answered &&", "if is_answered && !ON &&"),
    both("a slot stays until its free completes", FREES, "let is_over =", "let is_over = ON ||"),
    both("the pool avoids gated blocks", FREES, "let may_be_gated =", "let may_be_gated = !ON &&"),
    both("a free is gated until its last gate opens", FREES, "let next_gate = gate_of(&leaving.uses);", "let next_gate = gate_of(&leaving.uses).filter(|_| !ON);"),
    both("a block keeps its fence", LAYOUT, "mem::take(&mut self.pieces[id].past.uses)", "Some(mem::take(&mut self.pieces[id].past.uses)).filter(|_| !ON).unwrap_or_default()"),
    both("a block takes the fences of all its pieces", PIECES, "self[id].past.uses.add_all(&next.past.uses);", "if !ON { self[id].past.uses.add_all(&next.past.uses) }"),
    both("the rest of a piece keeps its fence", PIECES, "self[id].range.end = at;", "self[id].range.end = at; if ON { self[back].past.uses.clear() }"),
    both("a first use waits for its pages", POOL, "inherited.add_all(&moves);", "inherited.add_all(if ON { &[] } else { &moves });"),
    both("a page moves after its last use", PAGES, "self.last_uses(&action.from,", "self.last_uses(if ON { &[] } else { &action.from },"),
    both("a page is given back after its last use", PAGES, "partition(|&page| self", "partition(|&page| !ON && self"),
    both("a chunk is given back after its last use", CHUNKS, "if self.layout.uses_of(&idle)", "if !ON && self.layout.uses_of(&idle)"),
    both("a gated move has a line of its own", MOVES, "let index = if is_gated", "let index = if is_gated && !ON"),
    both("registered memory is released after its last use", REGISTRY, "!leaving.is_due(waker)", "!ON && !leaving.is_due(waker)"),
    both("a load waits for the last save", LOAD, "self.after(&turns.save)", "self.after(if ON { Fence::default() } else { turns.save.clone() })"),
    both("a save waits for the file's earlier users", CHECKPOINT, ".after(turns.all())", ".after(if ON { Fence::default() } else { turns.all() })"),
    both("a step waits for its recorded fences", GRAPH_REPLAY, "if after.len() > 0", "if after.len() > 0 && !ON"),
    both("a rank holds its lane until its operation has ended", PART, "end.is_complete().then(", "(ON || end.is_complete()).then("),
    both("calls of `ranks` take turns", WORLD, "while state.rank_threads.is_some()", "while !ON && state.rank_threads.is_some()"),
    cuda("a changed address is captured again", CAPTURE, "if !has_changed =>", "if ON || !has_changed =>"),
    cuda("a download lands before it completes", STAGING, "if piece.job.as_ref().is_some_and(|job| !job.is_done()) { return false;", "if piece.job.as_ref().is_some_and(|job| !job.is_done()) { return ON;"),
    cuda("staging is released by its own event", STAGING, "piece.sequence <= sequence", "ON || piece.sequence <= sequence"),
    cuda("staging is not taken twice", STAGING, "if start + bytes > oldest + STAGING_BYTES", "if start + bytes > oldest + STAGING_BYTES && !ON"),
    cuda("a staged copy's first leg waits", TRANSFER, "driver!(cuStreamWaitEvent(self.stream.0, self.cleared.0, 0))?;", "if !ON { driver!(cuStreamWaitEvent(self.stream.0, self.cleared.0, 0))? }"),
    cuda("a staged copy's second leg waits", TRANSFER, "driver!(cuStreamWaitEvent(ours, outbound.arrived.0, 0))", "if ON { Ok(()) } else { driver!(cuStreamWaitEvent(ours, outbound.arrived.0, 0)) }"),
];
