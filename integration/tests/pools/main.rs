//! What pools take of the machine, and what they do when it has no more to give.

mod budgets;
mod chunks;
mod refusals;

const MIB: usize = 1 << 20;
