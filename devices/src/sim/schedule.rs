//! Runs streams' work as late, and as far out of order, as their waits allow.

use std::collections::VecDeque;

/// The end of a stream at some moment: what an event holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    stream: usize,
    count: u64,
}

enum Step<T> {
    Run(T),
    Wait(Position),
}

struct Stream<T> {
    /// Each with its place in the order of all calls.
    steps: VecDeque<(u64, Step<T>)>,
    taken: u64,
}

/// Queues of tasks `T`, of which none runs until it is asked for.
pub struct Schedule<T> {
    streams: Vec<Stream<T>>,
    calls: u64,
    /// `None` runs everything in the order of the calls, as a GPU with one hardware queue may.
    random: Option<fastrand::Rng>,
}

impl<T> Schedule<T> {
    /// A schedule that a seed shuffles or, with none, a serial one.
    pub fn new(seed: Option<u64>) -> Self {
        Self { streams: Vec::new(), calls: 0, random: seed.map(fastrand::Rng::with_seed) }
    }

    fn stream(&mut self, stream: usize) -> &mut Stream<T> {
        if self.streams.len() <= stream {
            self.streams.resize_with(stream + 1, || Stream { steps: VecDeque::new(), taken: 0 });
        }
        &mut self.streams[stream]
    }

    fn push(&mut self, stream: usize, step: Step<T>) {
        self.calls += 1;
        let call = self.calls;
        self.stream(stream).steps.push_back((call, step));
    }

    /// Adds a task to `stream`.
    pub fn enqueue(&mut self, stream: usize, task: T) {
        self.push(stream, Step::Run(task));
    }

    /// Holds the later tasks of `stream` until `position` is reached.
    pub fn wait(&mut self, stream: usize, position: Position) {
        self.push(stream, Step::Wait(position));
    }

    /// The present end of `stream`.
    pub fn end(&mut self, stream: usize) -> Position {
        let Stream { steps, taken } = self.stream(stream);
        Position { stream, count: *taken + steps.len() as u64 }
    }

    /// How many tasks and waits `stream` holds.
    pub fn backlog(&mut self, stream: usize) -> usize {
        self.stream(stream).steps.len()
    }

    /// Whether every task before `position` has been handed out.
    pub fn reached(&self, position: Position) -> bool {
        self.streams[position.stream].taken >= position.count
    }

    /// The next task to run on the way to `goal`, or `None` once that is reached. Mostly it is one
    /// that the goal needs, so that all else is late; now and then it is any that may run.
    pub fn next_toward(&mut self, goal: Position) -> Option<T> {
        while !self.reached(goal) {
            let start = match &mut self.random {
                Some(random) => {
                    let any = random.usize(..self.streams.len());
                    let stray = random.u8(..4) == 0 && !self.streams[any].steps.is_empty();
                    if stray { any } else { goal.stream }
                }
                None => self.oldest(),
            };
            let stream = self.runnable_for(start);
            let stream = &mut self.streams[stream];
            stream.taken += 1;
            if let Some((_, Step::Run(task))) = stream.steps.pop_front() {
                return Some(task);
            }
        }
        None
    }

    fn oldest(&self) -> usize {
        let fronts = self.streams.iter().enumerate();
        let oldest =
            fronts.filter_map(|(index, stream)| Some((stream.steps.front()?.0, index))).min();
        oldest.expect("a goal that is not reached has steps before it").1
    }

    /// Follows waits back to a stream that can move. A wait names only earlier calls, so this ends.
    fn runnable_for(&self, mut stream: usize) -> usize {
        while let Some(&(_, Step::Wait(position))) = self.streams[stream].steps.front()
            && !self.reached(position)
        {
            stream = position.stream;
        }
        stream
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(seed: Option<u64>) -> String {
        let mut schedule = Schedule::new(seed);
        schedule.enqueue(0, 'a');
        schedule.enqueue(1, 'b');
        let after_b = schedule.end(1);
        schedule.wait(2, after_b);
        schedule.enqueue(2, 'c');
        let goal = schedule.end(2);
        std::iter::from_fn(|| schedule.next_toward(goal)).collect()
    }

    #[test]
    fn waits_hold_and_nothing_else_does() {
        let orders: std::collections::BTreeSet<_> =
            (0..200).map(|seed| order(Some(seed))).collect();
        assert_eq!(Vec::from_iter(orders), ["abc", "bac", "bc"]);
        assert_eq!(order(None), "abc");
    }
}
