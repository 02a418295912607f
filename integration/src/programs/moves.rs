//! The kinds of step, and how a thread's steps are drawn.

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Move {
    Alloc,
    Drop,
    Split,
    Join,
    Fill,
    Write,
    Copy,
    Fetch,
    Blend,
    Stir,
    Fail,
    Read,
    Map,
    Save,
    Load,
    Trim,
    Barrier,
    NewStream,
    DropStream,
    NewGate,
    OpenGate,
    Wait,
    Poll,
    /// Makes the next few steps inside an invocation.
    Invoke,
    /// Has every rank of a group make one collective or one exchange.
    Meet,
    Cancel,
    /// Waits for all fences that no gate may hold, and drops them.
    Release,
    /// Makes a buffer of another library's memory.
    Adopt,
    /// Makes the next few steps with another library's memory among the buffers.
    Borrow,
    /// Has another library's stream read or write a buffer.
    Lend,
    /// Gives a buffer away through DLPack.
    Give,
    /// Runs some batches through a pipeline.
    Batch,
    /// Shuts down with whatever is pending or held. It is only ever the last step.
    ShutDown,
    /// Plants the fault of a program that has one.
    Strike,
}

/// A move, and the seed of its choices among whatever exists when its turn comes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Step(pub Move, pub u64);

/// The moves that every program is drawn from, with their weights.
pub(super) const COMMON: [(Move, u32); 24] = [
    (Move::Alloc, 10),
    (Move::Drop, 9),
    (Move::Split, 2),
    (Move::Join, 1),
    (Move::Fill, 4),
    (Move::Write, 4),
    (Move::Copy, 8),
    (Move::Fetch, 6),
    (Move::Blend, 8),
    (Move::Stir, 8),
    (Move::Fail, 1),
    (Move::Read, 5),
    (Move::Map, 3),
    (Move::Save, 2),
    (Move::Load, 2),
    (Move::Trim, 1),
    (Move::Barrier, 1),
    (Move::NewStream, 3),
    (Move::DropStream, 1),
    (Move::NewGate, 2),
    (Move::OpenGate, 1),
    (Move::Wait, 2),
    (Move::Poll, 2),
    (Move::Invoke, 1),
];

/// Families of moves that only some programs have. Most of them block the thread or poison buffers,
/// and either can hide a missing wait. So they come on top of the common steps, and replace none.
pub(super) const OCCASIONAL: [&[Move]; 6] = [
    &[Move::Meet],
    &[Move::Cancel],
    &[Move::Adopt, Move::Borrow],
    &[Move::Lend, Move::Give],
    &[Move::Batch],
    // A runtime may forget a failure once no fence has it, unless some buffer or operation does.
    &[Move::Release, Move::Fail],
];

/// One program in so many has each of those families.
const FAMILY_ODDS: u8 = 6;
/// A thread has at most so many steps of each.
const FAMILY_STEPS_MAX: usize = 6;
/// A thread begins by allocating so many buffers.
const FIRST_BUFFERS: usize = 3;

/// Leaves out some common moves and favours others, to reach states that an even mix would not.
pub(super) fn skewed_weights(random: &mut Rng) -> [(Move, u32); 24] {
    const FACTORS: [u32; 6] = [0, 1, 1, 1, 1, 3];
    COMMON.map(|(kind, weight)| {
        let first = usize::from(kind == Move::Alloc);
        (kind, weight * FACTORS[random.usize(first..FACTORS.len())])
    })
}

/// The common steps of one thread.
pub(super) fn draw_steps(random: &mut Rng, weights: &[(Move, u32)]) -> Vec<Step> {
    let mut steps = Vec::new();
    for index in 0..random.usize(10..80) {
        let drawn = draw_move(random, weights);
        let kind = if index < FIRST_BUFFERS { Move::Alloc } else { drawn };
        steps.push(Step(kind, random.u64(..)));
    }
    steps
}

fn draw_move(random: &mut Rng, weights: &[(Move, u32)]) -> Move {
    let total: u32 = weights.iter().map(|(_, weight)| weight).sum();
    let mut left = random.u32(..total);
    for &(kind, weight) in weights {
        if left < weight {
            return kind;
        }
        left -= weight;
    }
    unreachable!("the number is below the weights' sum")
}

/// Scatters the steps of some occasional families among each thread's.
pub(super) fn add_occasional_steps(random: &mut Rng, threads: &mut [Vec<Step>]) {
    for family in OCCASIONAL {
        if random.u8(..FAMILY_ODDS) > 0 {
            continue;
        }
        for steps in &mut *threads {
            for _ in 0..random.usize(1..=FAMILY_STEPS_MAX) {
                let kind = family[random.usize(..family.len())];
                let position = random.usize(FIRST_BUFFERS..steps.len());
                steps.insert(position, Step(kind, random.u64(..)));
            }
        }
    }
}
