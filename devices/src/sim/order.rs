//! Which operations the waits have put before which.
//!
//! Vector clocks would cost a word for every stream at every event, which is too much for a
//! thousand devices. So the waits are kept as a graph, and forgotten once the host has seen them
//! pass. A question is nearly always answered by a stream's own last wait.

use std::collections::{HashMap, VecDeque};

use smallvec::SmallVec;

/// The end of a stream at some call. All calls of all streams are numbered in one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub(super) stream: usize,
    pub(super) call: u64,
}

#[derive(Default)]
struct Stream {
    /// The host has seen the stream's work complete up to this call. That work comes before all
    /// that the host issues from now on.
    observed: u64,
    /// Each wait that the host has not seen pass, with its own call.
    waits: VecDeque<(u64, Snapshot)>,
    /// Some of what the stream's end is known to follow, with the latest last.
    follows: SmallVec<Snapshot, FOLLOWS_MAX>,
}

const FOLLOWS_MAX: usize = 8;

impl Stream {
    fn learn(&mut self, mut earlier: Snapshot) {
        if let Some(index) = self.follows.iter().position(|known| known.stream == earlier.stream) {
            earlier.call = earlier.call.max(self.follows.remove(index).call);
        } else if self.follows.len() == FOLLOWS_MAX {
            self.follows.remove(0);
        }
        self.follows.push(earlier);
    }
}

#[derive(Default)]
pub(super) struct Order {
    streams: Vec<Stream>,
    calls: u64,
}

impl Order {
    fn stream(&mut self, stream: usize) -> &mut Stream {
        if self.streams.len() <= stream {
            self.streams.resize_with(stream + 1, Stream::default);
        }
        &mut self.streams[stream]
    }

    pub fn next_call(&mut self) {
        self.calls += 1;
    }

    pub fn end(&self, stream: usize) -> Snapshot {
        Snapshot { stream, call: self.calls }
    }

    pub fn wait(&mut self, stream: usize, event: Snapshot) {
        self.calls += 1;
        let call = self.calls;
        self.stream(stream).waits.push_back((call, event));
        self.stream(stream).learn(event);
    }

    pub fn observe(&mut self, event: Snapshot) {
        let mut complete = SmallVec::<Snapshot, 8>::inline([event]);
        while let Some(Snapshot { stream, call }) = complete.pop() {
            let stream = self.stream(stream);
            stream.observed = stream.observed.max(call);
            while stream.waits.front().is_some_and(|&(wait, _)| wait <= call) {
                complete.extend(stream.waits.pop_front().map(|(_, awaited)| awaited));
            }
        }
    }

    pub fn is_observed(&self, work: Snapshot) -> bool {
        self.streams.get(work.stream).is_some_and(|stream| stream.observed >= work.call)
    }

    /// Whether `work` is certain to have completed before whatever `stream` does next.
    #[inline]
    pub fn precedes(&mut self, work: Snapshot, stream: usize) -> bool {
        work.stream == stream || self.is_observed(work) || self.is_awaited(work, stream)
    }

    fn is_awaited(&mut self, work: Snapshot, stream: usize) -> bool {
        let covers = |event: &Snapshot| event.stream == work.stream && event.call >= work.call;
        if self.stream(stream).follows.iter().any(covers) {
            return true;
        }
        let (mut frontier, mut searched) = (VecDeque::from([self.end(stream)]), HashMap::new());
        while let Some(end) = frontier.pop_front() {
            // Nothing from before the work was issued can lead to it.
            let from = searched.entry(end.stream).or_insert(work.call);
            let Some(waits) = self
                .streams
                .get(end.stream)
                .map(|stream| &stream.waits)
                .filter(|_| end.call > *from)
            else {
                continue;
            };
            let [first, last] =
                [*from, end.call].map(|call| waits.partition_point(|&(wait, _)| wait <= call));
            *from = end.call;
            if let Some(&(_, event)) =
                waits.range(first..last).rev().find(|(_, event)| covers(event))
            {
                self.stream(stream).learn(event);
                return true;
            }
            frontier.extend(waits.range(first..last).rev().map(|&(_, event)| event));
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Against the plain definition: the set of all that each stream follows.
    #[test]
    fn the_graph_agrees_with_full_histories() {
        type Set = std::collections::BTreeSet<usize>;
        for seed in 0..200 {
            let (mut random, mut order) = (fastrand::Rng::with_seed(seed), Order::default());
            let (mut follows, mut host) = (vec![Set::new(); 12], Set::new());
            let (mut works, mut events) = (Vec::new(), Vec::<(Snapshot, Set)>::new());
            for _ in 0..150 {
                let (stream, event) =
                    (random.usize(..12), random.choice(events.iter().rev().take(12)).cloned());
                match (random.u8(..24), event) {
                    (0, Some((event, before))) => {
                        order.observe(event);
                        host.extend(before);
                    }
                    (1..10, Some((event, before))) => {
                        order.wait(stream, event);
                        follows[stream].extend(before);
                    }
                    (10..18, _) => events.push((order.end(stream), follows[stream].clone())),
                    _ => {
                        order.next_call();
                        for (index, &work) in works.iter().enumerate() {
                            let expected =
                                follows[stream].contains(&index) || host.contains(&index);
                            assert_eq!(order.precedes(work, stream), expected, "seed {seed}");
                        }
                        follows[stream].insert(works.len());
                        works.push(order.end(stream));
                    }
                }
            }
        }
    }
}
