//! What each rank gets of a collective or an exchange.

use anyhow::{Result, ensure};
use fencework::Reduction;

use super::{Cell, Expectation, Interpreter};
use crate::programs::faults::Exposure;
use crate::programs::meeting::{Meeting, Rank, Verb};

impl Interpreter<'_> {
    /// Works out all ranks' results before any is written. Their events come next in the log.
    pub(super) fn expect_meeting(
        &self,
        meeting: &Meeting,
        ranks: &[Rank],
    ) -> Result<Vec<Expectation>> {
        let is_written = |rank: &Rank| !self.cells(&rank.source).contains(&Cell::Unwritten);
        ensure!(ranks.iter().all(is_written), "it reads unwritten memory");
        let first_event = self.failures.len();
        let sources = Vec::from_iter(ranks.iter().map(|rank| self.values(&rank.source)));
        let devices = Vec::from_iter(ranks.iter().map(|rank| rank.device));
        let is_collective = meeting.verb != Verb::Exchange;
        let is_planted = meeting.stray.is_some();
        // In place, these leave a rank's own elements where they are, and so cannot poison them.
        let spares_source =
            meeting.is_in_place && matches!(meeting.verb, Verb::Broadcast | Verb::AllGather);

        let expect = |(number, rank): (usize, &Rank)| {
            let mut expected = Expectation {
                is_planted,
                exposure: Exposure { devices: devices.clone(), kernel: None },
                target: Some(rank.target.clone()),
                spared: if spares_source { rank.source.range.clone() } else { 0..0 },
                values: if is_planted { Vec::new() } else { result(meeting, number, &sources) },
                fate_of: (is_collective && number > 0).then_some(first_event),
                ..Expectation::default()
            };
            for other in depended_on(meeting, number) {
                expected.causes.extend(&ranks[other].after);
                expected.causes.extend(self.poisons(&ranks[other].source));
                let cancellation = self.cancellation_of(first_event + other);
                expected.cancellation = expected.cancellation.max(cancellation);
            }
            expected
        };
        Ok(ranks.iter().enumerate().map(expect).collect())
    }
}

/// The ranks whose own failure fails `rank`. A sender does not care what becomes of its message.
fn depended_on(meeting: &Meeting, rank: usize) -> Vec<usize> {
    match meeting.verb {
        Verb::Exchange => Vec::from_iter(meeting.senders[rank].into_iter().chain([rank])),
        _ => Vec::from_iter(0..meeting.size),
    }
}

/// What the target of `rank` holds afterwards.
fn result(meeting: &Meeting, rank: usize, sources: &[Vec<u64>]) -> Vec<u64> {
    match meeting.verb {
        Verb::AllReduce | Verb::Reduce | Verb::ReduceScatter => {
            let column = |index: usize| Vec::from_iter(sources.iter().map(|source| source[index]));
            meeting.taken(rank).map(|index| reduce(meeting.reduction, &column(index))).collect()
        }
        Verb::Broadcast => sources[meeting.root].clone(),
        Verb::AllGather => sources.concat(),
        Verb::AllToAll => {
            sources.iter().flat_map(|source| &source[meeting.share(rank)]).copied().collect()
        }
        Verb::Exchange => meeting.senders[rank].map_or_default(|sender| sources[sender].clone()),
        Verb::Barrier => Vec::new(),
    }
}

fn reduce(reduction: Reduction, terms: &[u64]) -> u64 {
    let fold = |first, combine: fn(u64, u64) -> u64| terms.iter().copied().fold(first, combine);
    match reduction {
        Reduction::Sum => fold(0, u64::wrapping_add),
        Reduction::Product => fold(1, u64::wrapping_mul),
        Reduction::Max => fold(0, u64::max),
        Reduction::Min => fold(u64::MAX, u64::min),
        Reduction::Avg => fold(0, u64::wrapping_add) / terms.len() as u64,
        other => unreachable!("no program asks for {other:?}"),
    }
}
