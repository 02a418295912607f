//! What must happen before a group's next operation can end, for a wait that looks for a deadlock.

use std::collections::HashMap;
use std::sync::Arc;

use super::Groups;
use super::driver::ThreadKey;
use super::part::Channel;
use super::team::{Local, Team};
use crate::Fence;

/// The operations behind one source of gates: a group's collectives, or one rank's exchanges.
pub(crate) struct Sequence {
    team: Arc<Team>,
    rank: usize,
    channel: Channel,
}

/// One thing that a sequence's next operation waits for.
pub(crate) enum Dependency {
    /// A rank has submitted its part, which has yet to arrive.
    Part(Fence),
    /// A peer must first end an exchange of its own. This is the source of that one's gate.
    Exchange(usize),
    /// A rank has yet to make its call, and this thread made its latest.
    Call(ThreadKey),
    OtherProcess,
}

impl Groups {
    /// By the source of their gates.
    pub fn sequences(&self) -> HashMap<usize, Sequence> {
        let mut sequences = HashMap::new();
        for team in self.teams() {
            let sequence = |rank, channel| Sequence { team: Arc::clone(&team), rank, channel };
            if let Some(local) = team.local() {
                sequences.insert(local.hall.matched.id as usize, sequence(0, Channel::Collectives));
            }
            for seat in &team.seats {
                let source = source_of_exchanges(&team, seat.rank);
                sequences.insert(source, sequence(seat.rank, Channel::Messages));
            }
        }
        sequences
    }
}

fn source_of_exchanges(team: &Team, rank: usize) -> usize {
    team.ended(rank, Channel::Messages).timeline.id as usize
}

impl Sequence {
    /// How many of its operations have ended.
    pub fn progress(&self) -> u64 {
        self.team.ended(self.rank, self.channel).last()
    }

    pub fn dependencies(&self) -> Vec<Dependency> {
        let Some(Local { hall, post, .. }) = self.team.local() else {
            return vec![Dependency::OtherProcess];
        };
        if self.channel == Channel::Collectives {
            return hall.absent().into_iter().map(|rank| self.next_part(rank)).collect();
        }
        let Some(peers) = post.awaited_peers(self.rank) else {
            return vec![self.next_part(self.rank)];
        };
        let of_peer = |peer: usize| match self.team.has_pending(peer, self.channel) {
            true => Dependency::Exchange(source_of_exchanges(&self.team, peer)),
            false => Dependency::Call(self.team.seat(peer).driver.thread()),
        };
        peers.into_iter().map(of_peer).collect()
    }

    fn next_part(&self, rank: usize) -> Dependency {
        let seat = self.team.seat(rank);
        if !self.team.has_pending(rank, self.channel) {
            return Dependency::Call(seat.driver.thread());
        }
        let lane = Arc::clone(&seat.device.lock().lane(seat.lanes[self.channel as usize]).timeline);
        let head = lane.completed.get() + 1;
        Dependency::Part(Fence::completion(lane, head))
    }
}
