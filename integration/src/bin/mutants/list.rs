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
const WAITS: &str = "actors/src/actor/waits.rs";
const LANE: &str = "actors/src/actor/lane/deferred.rs";
const MEMORY: &str = "actors/src/actor/memory.rs";
const POOL: &str = "actors/src/pool/mod.rs";
const PARKED: &str = "actors/src/pool/parked.rs";
const STAGING: &str = "devices/src/cuda/staging.rs";
const TRANSFER: &str = "devices/src/cuda/transfer.rs";

#[rustfmt::skip]
pub const MUTANTS: &[Mutant] = &[
    both("a read waits for the writer", RANGES, "self.writer.is_none_or(", "self.writer.filter(|_| !(ON && mode == Mode::Read)).is_none_or("),
    both("a write waits for the writer", RANGES, "accept(Wait { point,", "(ON && mode != Mode::Read) || accept(Wait { point,"),
    both("a write waits for the readers", RANGES, "mode == Mode::Read || self.readers", "ON || mode == Mode::Read || self.readers"),
    both("a free waits for the writer", RANGES, "{ self.writer.as_slice() }", "{ if ON { &[] } else { self.writer.as_slice() } }"),
    both("a free waits for the readers", RANGES, "if self.readers.is_empty()", "if ON || self.readers.is_empty()"),
    both("tidying keeps pending readers", RANGES, "span.readers.keep_pending();", "if ON { span.readers.clear() } span.readers.keep_pending();"),
    both("tidying keeps a pending writer", RANGES, "point.is_complete() &&", "(ON || point.is_complete()) &&"),
    both("a first use waits for its placement", SUBMIT, "self.ledger.waits.push(Wait::order(placed));", "if !ON { self.ledger.waits.push(Wait::order(placed)) }"),
    both("work waits for a given fence", SUBMIT, "additions.waits.iter()", "additions.waits.iter().filter(|_| !ON)"),
    both("work waits for its invocation's fence", SUBMIT, "&invoke::enclosing_waits(&self.home)", "&if ON { Fence::default() } else { invoke::enclosing_waits(&self.home) }"),
    both("a gated stream's block goes only to a whole use", SUBMIT, "is_whole ||", "ON || is_whole ||"),
    both("a dropped stream's lane is reused once drained", LANES, "Some(lane) if self.lanes[lane].is_drained()", "Some(lane) if ON || self.lanes[lane].is_drained()"),
    both("a transfer avoids gated lanes", LANES, "!gates.implies(gate)", "!ON && !gates.implies(gate)"),
    both("a caller waits for room", LANES, "if let Some(room) = self.look_for_room(bytes, limits)", "if let Some(room) = self.look_for_room(bytes, limits).filter(|_| !ON)"),
    both("work waits for a semaphore", WAITS, "!fence.is_resolved()", "!ON && !fence.is_resolved()"),
    both("a first use waits for the block's earlier owners", WAITS, "if access.is_first", "if access.is_first && !ON"),
    both("a stream waits for an event", WAITS, "streams.wait(self.stream, &event)", "(if ON { Ok(()) } else { streams.wait(self.stream, &event) })"),
    both("a later value needs a new wait", WAITS, "known.value >= point.value", "(ON || known.value >= point.value)"),
    both("completion waits for what the operation followed", WAITS, "point.timeline != own &&", "!ON && point.timeline != own &&"),
    cuda("host memory is touched after completion", WAITS, "if extras.touches_host", "if extras.touches_host && !ON"),
    both("completion waits for the device", LANE, "streams.query(event)", "streams.query(event).map(|is_done| is_done || ON)"),
    both("an unused block passes its fence on", MEMORY, "if uses.is_empty()", "if uses.is_empty() && !ON"),
    both("a slot stays until its free completes", MEMORY, "let is_over =", "let is_over = ON ||"),
    both("a recent block keeps its fence", POOL, "inherited: uses }", "inherited: if ON { Points::default() } else { uses } }"),
    both("the frontier keeps above pending blocks", POOL, "self.top_fit(&|freed| freed", "self.top_fit(&|freed| ON || freed"),
    both("the pool avoids gated blocks", POOL, "point.is_gated()", "!ON && point.is_gated()"),
    both("a parked block keeps its fence", PARKED, "inherited.add_all(&freed.uses);", "if !ON { inherited.add_all(&freed.uses) }"),
    both("the rest of a parked block keeps its fence", PARKED, "if freed.range.end > range.end", "if freed.range.end > range.end && !ON"),
    both("a sweep keeps pending fences", PARKED, "|_, freed| freed.uses.keep_pending()", "|_, freed| !ON && freed.uses.keep_pending()"),
    cuda("staging is released by its own event", STAGING, "piece.sequence <= sequence", "ON || piece.sequence <= sequence"),
    cuda("staging is not taken twice", STAGING, "if start + bytes > oldest + STAGING_BYTES", "if start + bytes > oldest + STAGING_BYTES && !ON"),
    cuda("a staged copy's first leg waits", TRANSFER, "driver!(cuStreamWaitEvent(self.stream.0, self.cleared.0, 0))?;", "if !ON { driver!(cuStreamWaitEvent(self.stream.0, self.cleared.0, 0))? }"),
    cuda("a staged copy's second leg waits", TRANSFER, "driver!(cuStreamWaitEvent(ours, outbound.arrived.0, 0))", "if ON { Ok(()) } else { driver!(cuStreamWaitEvent(ours, outbound.arrived.0, 0)) }"),
];
