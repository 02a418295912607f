//! A vector clock that shares its memory with those that it was made from.
//!
//! A graph can have about as many chains as nodes, and each node has a clock. As plain vectors
//! they would take quadratic time and memory. Here a clock is a tree of immutable blocks, and a
//! merge visits only the blocks in which two clocks differ.

use std::array;
use std::rc::Rc;

const WIDTH_BITS: u32 = 4;
const WIDTH: usize = 1 << WIDTH_BITS;

/// A number for each chain, which is zero unless it has been raised.
#[derive(Clone, Default)]
pub(super) struct Clock(Option<Rc<Block>>);

#[derive(PartialEq)]
enum Block {
    Leaf([usize; WIDTH]),
    /// Each child stands for `WIDTH.pow(height)` chains, and stores only the first of them if it is low.
    Branch {
        height: u32,
        children: [Clock; WIDTH],
    },
}

/// Clocks compare by identity, so that comparing two blocks never descends into their children.
impl PartialEq for Clock {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Rc::as_ptr) == other.0.as_ref().map(Rc::as_ptr)
    }
}

#[derive(Clone, Copy)]
enum Keep {
    Higher,
    Lower,
}

impl Clock {
    pub fn get(&self, chain: usize) -> usize {
        match self.0.as_deref() {
            None => 0,
            Some(Block::Leaf(values)) => values.get(chain).copied().unwrap_or(0),
            Some(Block::Branch { height, children }) => {
                let shift = height * WIDTH_BITS;
                let within_child = chain & ((1 << shift) - 1);
                children.get(chain >> shift).map_or(0, |child| child.get(within_child))
            }
        }
    }

    /// This clock, with the number of `chain` at `value` or above.
    pub fn raised(&self, chain: usize, value: usize) -> Self {
        let mut values = [0; WIDTH];
        values[chain % WIDTH] = value;
        let mut single = Self::of(Block::Leaf(values));
        for height in 1..=chain.max(1).ilog2() / WIDTH_BITS {
            let mut children = <[Self; WIDTH]>::default();
            children[(chain >> (height * WIDTH_BITS)) % WIDTH] = single;
            single = Self::of(Block::Branch { height, children });
        }
        self.max(&single)
    }

    /// The higher number of each chain.
    pub fn max(&self, other: &Self) -> Self {
        self.merge(other, Keep::Higher)
    }

    /// The lower number of each chain.
    pub fn min(&self, other: &Self) -> Self {
        self.merge(other, Keep::Lower)
    }

    fn of(block: Block) -> Self {
        Self(Some(Rc::new(block)))
    }

    fn merge(&self, other: &Self, keep: Keep) -> Self {
        let (own, theirs) = match (&self.0, &other.0, keep) {
            _ if self == other => return self.clone(),
            (Some(own), Some(theirs), _) => (own, theirs),
            (_, _, Keep::Lower) => return Self::default(),
            (Some(_), None, Keep::Higher) => return self.clone(),
            (None, _, Keep::Higher) => return other.clone(),
        };
        let merged = match (&**own, &**theirs) {
            (Block::Leaf(own), Block::Leaf(theirs)) => {
                Block::Leaf(array::from_fn(|chain| match keep {
                    Keep::Higher => own[chain].max(theirs[chain]),
                    Keep::Lower => own[chain].min(theirs[chain]),
                }))
            }
            _ => {
                let height = self.height().max(other.height());
                let children = array::from_fn(|index| {
                    self.child(height, index).merge(other.child(height, index), keep)
                });
                Block::Branch { height, children }
            }
        };
        // Of two equal blocks, every merge picks the same one. So clocks that have learnt the same
        // things apart come to share them, and later merges skip them.
        let equal = [own, theirs].into_iter().filter(|block| ***block == merged);
        match equal.min_by_key(|block| Rc::as_ptr(block)) {
            Some(block) => Self(Some(Rc::clone(block))),
            None => Self::of(merged),
        }
    }

    fn height(&self) -> u32 {
        match self.0.as_deref() {
            Some(Block::Branch { height, .. }) => *height,
            _ => 0,
        }
    }

    /// The child that it would have if it were a branch of this height, which is at least its own.
    fn child(&self, height: u32, index: usize) -> &Self {
        match self.0.as_deref() {
            Some(Block::Branch { height: own, children }) if *own == height => &children[index],
            _ if index == 0 => self,
            _ => &Self(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clocks_agree_with_plain_vectors() {
        const CHAINS: usize = 300;
        let mut random = fastrand::Rng::with_seed(1);
        let mut clocks = vec![(Clock::default(), vec![0; CHAINS])];
        for _ in 0..1000 {
            let (a, plain_a) = &clocks[random.usize(clocks.len().saturating_sub(8)..clocks.len())];
            let (b, plain_b) = &clocks[random.usize(..clocks.len())];
            let pairs = plain_a.iter().zip(plain_b);
            let (clock, plain) = match random.u8(..8) {
                0 => (a.min(b), pairs.map(|(a, b)| *a.min(b)).collect()),
                1..4 => (a.max(b), pairs.map(|(a, b)| *a.max(b)).collect()),
                _ => {
                    let chain = random.usize(..CHAINS) >> random.u32(..6);
                    let value = random.usize(..1000);
                    let mut plain = plain_a.clone();
                    plain[chain] = value.max(plain[chain]);
                    (a.raised(chain, value), plain)
                }
            };
            assert_eq!(Vec::from_iter((0..CHAINS).map(|chain| clock.get(chain))), plain);
            assert_eq!(clock.get(1 << 20), 0);
            clocks.push((clock, plain));
        }
    }
}
