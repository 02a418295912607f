//! Where the sends and receives of one process's ranks are matched.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use fencework_devices::collective::{Ends, Spec};
use parking_lot::Mutex;

use super::agreement::{Fields, disagreement, fields, list};
use super::endings::Endings;
use super::part::Item;
use super::team::has_left;
use crate::home::Home;
use crate::{Error, ErrorKind, Result};

/// A send and its receive.
pub(super) struct Pair {
    pub from: usize,
    pub to: usize,
    pub ends: Ends,
    pub bytes: u64,
}

pub(super) struct Post {
    /// By rank.
    pub ended: Vec<Endings>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By sender and receiver. Those of one line are all sends, or all receives.
    lines: HashMap<(usize, usize), VecDeque<Half>>,
    /// By rank.
    exchanges: Vec<Exchange>,
    /// For each rank that has left, the number of its last exchange.
    departed: HashMap<usize, u64>,
    aborted: Option<Error>,
}

impl State {
    /// Whether `rank` has left, and its last exchange has arrived, so that it will answer nothing further.
    fn is_gone(&self, rank: usize) -> bool {
        self.departed.get(&rank).is_some_and(|&last| self.exchanges[rank].number >= last)
    }

    /// Each rank that waits for a peer, and that peer.
    fn unanswered(&self) -> impl Iterator<Item = (usize, usize)> {
        self.lines.iter().filter_map(|(&(from, to), line)| {
            Some(if line.front()?.is_send { (from, to) } else { (to, from) })
        })
    }
}

struct Half {
    is_send: bool,
    spec: Spec,
    address: Result<u64>,
}

#[derive(Clone, Default)]
struct Exchange {
    number: u64,
    unsettled: usize,
    failure: Option<Error>,
}

impl Post {
    pub fn new(size: usize, home: &Arc<Home>) -> Self {
        let state =
            Mutex::new(State { exchanges: vec![Exchange::default(); size], ..State::default() });
        Self { ended: (0..size).map(|_| Endings::new(home)).collect(), state }
    }

    /// Returns the pairs that are now whole. The caller has each carried, and then calls `finish`.
    pub fn arrive(
        &self,
        rank: usize,
        number: u64,
        items: &[Item],
        addresses: Result<Vec<u64>>,
        name: &str,
    ) -> Vec<Pair> {
        let (state, mut pairs) = (&mut *self.state.lock(), Vec::new());
        state.exchanges[rank] = Exchange { number, unsettled: 1, failure: state.aborted.clone() };
        for (index, &Item { peer, is_send, spec }) in
            items.iter().enumerate().take(if state.aborted.is_some() { 0 } else { usize::MAX })
        {
            let own = Half {
                is_send,
                spec,
                address: addresses.as_ref().map(|addresses| addresses[index]).map_err(Error::clone),
            };
            let (from, to) = line_of(rank, peer, is_send);
            state.exchanges[rank].unsettled += 1;
            let line = state.lines.entry((from, to)).or_default();
            let Some(other) = line
                .front()
                .is_some_and(|other| other.is_send != is_send)
                .then(|| line.pop_front())
                .flatten()
            else {
                line.push_back(own);
                continue;
            };
            let (send, receive) = if is_send { (own, other) } else { (other, own) };
            let mismatch = (send.spec != receive.spec)
                .then(|| mismatch(name, (from, fields(&send.spec)), (to, fields(&receive.spec))));
            match (mismatch.flatten(), send.address, receive.address) {
                (None, Ok(source), Ok(target)) => pairs.push(Pair {
                    from,
                    to,
                    ends: Ends { send: source, receive: target },
                    bytes: spec.bytes(),
                }),
                (mismatch, source, _) => {
                    self.settle(state, from, mismatch.clone());
                    self.settle(state, to, mismatch.or(source.err()));
                }
            }
        }
        for &Item { peer, .. } in items {
            if peer == rank {
                self.fail_unanswered(state, rank, rank, || unpaired(rank, name));
            } else if state.is_gone(peer) {
                self.fail_unanswered(state, rank, peer, || deserted(peer, rank, name));
            }
        }
        self.fail_waits_for_if_gone(state, rank, name);
        self.settle(state, rank, None);
        pairs
    }

    /// `rank` will make no exchange after its `last`.
    pub fn depart(&self, rank: usize, last: u64, name: &str) {
        let state = &mut *self.state.lock();
        state.departed.insert(rank, last);
        self.fail_waits_for_if_gone(state, rank, name);
    }

    fn fail_waits_for_if_gone(&self, state: &mut State, peer: usize, name: &str) {
        if state.is_gone(peer) && !state.lines.is_empty() {
            for rank in 0..self.ended.len() {
                self.fail_unanswered(state, rank, peer, || deserted(peer, rank, name));
            }
        }
    }

    /// Fails the sends and receives of `rank` that wait for `peer`.
    fn fail_unanswered(
        &self,
        state: &mut State,
        rank: usize,
        peer: usize,
        cause: impl Fn() -> Error,
    ) {
        for is_send in [true, false] {
            let Some(line) = state.lines.get_mut(&line_of(rank, peer, is_send)) else { continue };
            if line.front().is_some_and(|half| half.is_send == is_send) {
                for _ in std::mem::take(line) {
                    self.settle(state, rank, Some(cause()));
                }
            }
        }
    }

    /// The peers that the exchange of `rank` waits for, or `None` if its next has not arrived.
    pub fn awaited_peers(&self, rank: usize) -> Option<Vec<usize>> {
        let state = self.state.lock();
        let own = state.unanswered().filter(|&(waiting, _)| waiting == rank);
        (state.exchanges[rank].unsettled > 0).then(|| own.map(|(_, peer)| peer).collect())
    }

    pub fn finish(&self, pairs: &[Pair], outcome: Result<()>) {
        let state = &mut *self.state.lock();
        pairs
            .iter()
            .flat_map(|pair| [pair.from, pair.to])
            .for_each(|rank| self.settle(state, rank, outcome.clone().err()));
    }

    fn settle(&self, state: &mut State, rank: usize, failure: Option<Error>) {
        let exchange = &mut state.exchanges[rank];
        (exchange.failure, exchange.unsettled) =
            (exchange.failure.take().or(failure), exchange.unsettled - 1);
        if exchange.unsettled == 0 {
            self.ended[rank].end(exchange.number, exchange.failure.take());
        }
    }

    pub fn abort(&self, cause: &Error) {
        let state = &mut *self.state.lock();
        state.aborted.get_or_insert_with(|| cause.clone());
        for ((from, to), line) in std::mem::take(&mut state.lines) {
            line.iter().for_each(|half| {
                self.settle(state, if half.is_send { from } else { to }, Some(cause.clone()))
            });
        }
    }

    /// Each rank whose partners have yet to arrive, one of those, and what it is waiting for.
    pub fn waiting(&self, name: &str) -> Vec<(usize, usize, String)> {
        let (state, mut peers) = (self.state.lock(), HashMap::<usize, Vec<usize>>::new());
        for (rank, peer) in state.unanswered() {
            peers.entry(rank).or_default().push(peer);
        }
        Vec::from_iter(peers.into_iter().map(|(rank, peers)| {
            (rank, peers[0], unanswered(rank, state.exchanges[rank].number, peers, name))
        }))
    }
}

/// The sender and the receiver of a message between `rank` and `peer`.
fn line_of(rank: usize, peer: usize, is_send: bool) -> (usize, usize) {
    if is_send { (rank, peer) } else { (peer, rank) }
}

/// How a send differs from its receive, if it does. Each is given with its rank.
pub(super) fn mismatch(
    name: &str,
    send: (usize, Fields),
    receive: (usize, Fields),
) -> Option<Error> {
    let message = format!("a message from rank {} to rank {} of {name}", send.0, receive.0);
    disagreement(message, &[send, receive])
}

/// A rank's exchanges run one after the other, so a later one could never answer such a message.
pub(super) fn unpaired(rank: usize, name: &str) -> Error {
    let why = format!(
        "a message from rank {rank} of {name} to itself needs its send and its receive in one `exchange`"
    );
    Error::new(ErrorKind::RankMismatch, why)
}

fn deserted(peer: usize, rank: usize, name: &str) -> Error {
    has_left(peer, name, &format!("answering a message of rank {rank}"))
}

pub(super) fn unanswered(
    rank: usize,
    number: u64,
    peers: impl IntoIterator<Item = usize>,
    name: &str,
) -> String {
    format!(
        "{} to answer exchange {number} of rank {rank} in {name} (sends and receives that wait for each other belong in one `exchange`)",
        list(peers)
    )
}
