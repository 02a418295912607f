//! What a group's ranks in this process share.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fencework_devices::collective::{Ends, Spec, host};
use fencework_topology::{Space, Topology};
use parking_lot::Mutex;

use super::hall::Hall;
use super::local::{self, Engine, Ring};
use super::part::{Channel, Item, Posting};
use super::post::Post;
use super::remote::Turn;
use super::rendezvous::fixed_hash;
use super::worker::{Link, Worker};
use crate::error::guarded;
use crate::timeline::{TimelineRef, TimelineSource};
use crate::{Error, ErrorKind, Fence, Result};

/// What a rank waits for, and the device and lane at which the first rank that is missing would arrive.
pub(crate) type Awaited = (String, Option<(usize, usize)>);

pub(super) struct Team {
    /// For people, and for other processes.
    pub name: String,
    pub key: String,
    /// Each rank's number in the world.
    pub members: Vec<usize>,
    pub aborted: Arc<OnceLock<Error>>,
    pub reach: Reach,
    /// By rank, of those here: its device, and its lane for each channel.
    pub seats: Mutex<HashMap<usize, (usize, [usize; 2])>>,
    /// By channel: the number of the last operation that has gone to another process.
    pub sent: [AtomicU64; 2],
    /// Keeps the timelines, which a worker may outlast its runtime with.
    pub _timelines: TimelineSource,
}

pub(super) enum Reach {
    Local(Box<Local>),
    /// By channel: a worker, and the timeline of its operations' ends.
    Remote([(Worker, TimelineRef); 2]),
}

pub(super) struct Local {
    pub hall: Hall,
    pub post: Post,
    pub engine: Engine,
    pub spaces: Vec<Space>,
    pub topology: Arc<Topology>,
    pub ring: OnceLock<Ring>,
}

pub(super) fn timed_out(patience: Duration, what: &str) -> Error {
    Error::new(ErrorKind::Aborted, format_args!("aborted after waiting {patience:?} for {what}"))
}

impl Team {
    #[inline]
    pub fn is_remote(&self) -> bool {
        matches!(self.reach, Reach::Remote(_))
    }

    #[inline]
    pub fn local(&self) -> Option<&Local> {
        if let Reach::Local(local) = &self.reach { Some(local) } else { None }
    }

    pub fn is_nccl_within_process(&self) -> bool {
        self.local().is_some_and(|local| matches!(local.engine, Engine::Nccl(_)))
    }

    pub fn key_of_subgroup(&self, ranks: &[usize], times: u64) -> String {
        format!("{:016x}", fixed_hash((&self.key, ranks, times)))
    }

    #[inline]
    pub fn ended(&self, rank: usize, channel: Channel) -> TimelineRef {
        match (&self.reach, channel) {
            (Reach::Local(local), Channel::Collectives) => local.hall.ended,
            (Reach::Local(local), Channel::Messages) => local.post.ended[rank],
            (Reach::Remote(channels), _) => channels[channel as usize].1,
        }
    }

    #[inline]
    pub fn opened(&self) -> TimelineRef {
        self.local().expect("only local ranks have shares").hall.opened
    }

    /// What an operation depends on besides its waits, which a program may withhold for as long as it
    /// likes. Other processes are taken to make their collectives unprompted.
    #[inline]
    pub fn gate(&self, rank: usize, channel: Channel, number: u64) -> Option<Fence> {
        let timeline = match channel {
            Channel::Messages => self.ended(rank, channel),
            Channel::Collectives => {
                self.local().filter(|local| !local.hall.lacks_only_one(number))?.hall.matched
            }
        };
        Some(Fence::completion(timeline.to_arc(), number))
    }

    /// A part that is itself gated keeps the others' gate closed until it arrives.
    #[inline]
    pub fn note_submitted(&self, number: u64, fence: &Fence) {
        if let Some(Local { hall, .. }) =
            self.local().filter(|local| !fence.has_gate_besides(&local.hall.matched))
        {
            hall.note_submitted(number);
        }
    }

    #[inline]
    pub fn sharers(&self, spec: &Spec) -> usize {
        self.local().map_or(0, |local| local.engine.sharers(spec, self.members.len()))
    }

    #[inline]
    pub fn arrive(self: &Arc<Self>, rank: usize, number: u64, &spec: &Spec, ends: Result<Ends>) {
        let Some(Local { hall, engine, .. }) = self.local() else {
            // SAFETY: the part holds its lane until this has ended.
            return self.send_away(rank, Channel::Collectives, number, move |turn, link| unsafe {
                turn.collective(link, &spec, ends)
            });
        };
        let Some(ends) = hall.arrive((rank, number), &spec, ends, self.sharers(&spec), &self.name)
        else {
            return;
        };
        let (Engine::Nccl(worker) | Engine::Staged(worker)) = engine else {
            if !matches!(engine, Engine::Simulated { has_data: false }) {
                // SAFETY: every rank's part holds its lane until the collective has ended.
                unsafe { host::run(&spec, &ends, 0..ends.len()) };
            }
            return hall.finish(number, Ok(()));
        };
        self.on_worker(worker, move |team, local, link| {
            // SAFETY: as above.
            let outcome = unsafe {
                match local.engine {
                    _ if spec.len == 0 => Ok(()),
                    Engine::Nccl(_) => local::through_nccl(link, &spec, &ends, &team.name),
                    _ => guarded(|| local::through_host(&local.spaces, &spec, &ends)),
                }
            };
            local.hall.finish(number, outcome);
        });
    }

    #[inline]
    pub fn do_share(&self, rank: usize, number: u64, spec: &Spec) {
        let hall = &self.local().expect("only local ranks have shares").hall;
        if let Some(ends) = hall.ends_of(number) {
            let shares = if self.sharers(spec) == 1 { 0..ends.len() } else { rank..rank + 1 };
            // SAFETY: every rank's part holds its lane until all shares are done.
            unsafe { host::run(spec, &ends, shares) };
            hall.finish(number, Ok(()));
        }
    }

    pub fn post(
        self: &Arc<Self>,
        rank: usize,
        number: u64,
        items: &Arc<[Item]>,
        addresses: Result<Vec<u64>>,
    ) {
        let Some(Local { post, engine, .. }) = self.local() else {
            let items = Arc::clone(items);
            // SAFETY: the part holds its lane until this has ended.
            return self.send_away(rank, Channel::Messages, number, move |turn, link| unsafe {
                turn.exchange(link, &items, addresses)
            });
        };
        let pairs = post.arrive(rank, number, items, addresses, &self.name);
        // SAFETY: the parts of a pair's ranks hold their lanes until it is finished.
        unsafe {
            match engine {
                _ if pairs.is_empty() => {}
                Engine::Simulated { has_data: false } => post.finish(&pairs, Ok(())),
                Engine::Host | Engine::Simulated { .. } => {
                    pairs.iter().for_each(|pair| {
                        local::copy(pair.ends.send, pair.ends.receive, pair.bytes)
                    });
                    post.finish(&pairs, Ok(()));
                }
                Engine::Nccl(worker) => self.on_worker(worker, move |team, local, link| {
                    local.post.finish(&pairs, local::pairs_through_nccl(link, &pairs, &team.name));
                }),
                Engine::Staged(worker) => self.on_worker(worker, move |_, local, _| {
                    local.post.finish(
                        &pairs,
                        guarded(|| local::pairs_through_host(&local.spaces, &pairs)),
                    );
                }),
            }
        }
    }

    fn on_worker(
        self: &Arc<Self>,
        worker: &Worker,
        work: impl FnOnce(&Self, &Local, &mut Link) + Send + 'static,
    ) {
        let team = Arc::clone(self);
        worker.send(move |link| work(&team, team.local().expect("it is local"), link));
    }

    fn send_away(
        self: &Arc<Self>,
        rank: usize,
        channel: Channel,
        number: u64,
        work: impl FnOnce(Turn<'_>, &mut Link) -> Result<()> + Send + 'static,
    ) {
        let Reach::Remote(channels) = &self.reach else { unreachable!("it is not local") };
        self.sent[channel as usize].store(number, Ordering::Relaxed);
        let (team, &(ref worker, ended)) = (Arc::clone(self), &channels[channel as usize]);
        worker.send(move |link| {
            if let Err(cause) =
                work(Turn { name: &team.name, rank, size: team.members.len(), number }, link)
            {
                ended.fail(number, number, cause);
            }
            ended.completed.advance(number);
        });
    }

    pub fn simulated_time(&self, rank: usize, posting: &Posting) -> Duration {
        let Local { topology, ring, .. } = self.local().expect("a simulation is one process");
        match posting {
            Posting::Collective(spec, _) => {
                ring.get_or_init(|| Ring::new(topology, &self.members)).time(spec)
            }
            Posting::Messages(items) => {
                let time = |is_send| {
                    let one_way = items.iter().filter(|item| item.is_send == is_send);
                    one_way
                        .map(|item| {
                            local::message_time(
                                topology,
                                self.members[rank],
                                self.members[item.peer],
                                item.spec.bytes(),
                            )
                        })
                        .sum::<Duration>()
                };
                time(true).max(time(false))
            }
        }
    }

    /// Marks it, so that its workers give up. [`abort`](Self::abort) follows.
    pub fn flag(&self, cause: &Error) -> &Error {
        self.aborted.get_or_init(|| cause.clone())
    }

    pub fn abort(&self, cause: &Error) {
        let cause = self.flag(cause);
        // A worker drops its communicator after any order.
        match &self.reach {
            Reach::Remote(channels) => channels.iter().for_each(|(worker, _)| worker.send(|_| ())),
            Reach::Local(local) => {
                self.abort_waits(cause);
                if let Engine::Nccl(worker) = &local.engine {
                    worker.send(|_| ());
                }
            }
        }
    }

    /// Fails what waits for a rank of this process, and leaves any communicator in good order.
    pub fn abort_waits(&self, cause: &Error) {
        if let Some(Local { hall, post, .. }) = self.local() {
            hall.abort(cause);
            post.abort(cause);
        }
    }

    /// By the device and lane of each rank here that waits for others.
    pub fn meetings(&self) -> Vec<((usize, usize), Awaited)> {
        let seats = self.seats.lock().clone();
        let seat = |rank, channel: usize| {
            seats.get(&rank).map(|&(device, lanes)| (device, lanes[channel]))
        };
        let Local { hall, post, .. } = match &self.reach {
            Reach::Local(local) => &**local,
            Reach::Remote(channels) => {
                let lanes = seats.keys().flat_map(|&rank| [(rank, 0), (rank, 1)]);
                let waiting = lanes.filter_map(|(rank, channel)| {
                    let (worker, ended) = &channels[channel];
                    let number = ended.completed.get() + 1;
                    let what = worker.awaited().unwrap_or_else(|| {
                        let operation = ["collective", "exchange"][channel];
                        format!("the other ranks in {operation} {number} of {}", self.name)
                    });
                    Some((seat(rank, channel)?, (what, None)))
                        .filter(|_| number <= self.sent[channel].load(Ordering::Relaxed))
                });
                return waiting.collect();
            }
        };
        let collectives = hall.waiting(&self.name).into_iter().flat_map(|(missing, what)| {
            let (late, present) = (
                seat(missing[0], 0),
                seats.keys().filter(move |rank| missing.binary_search(rank).is_err()),
            );
            present.map(move |&rank| (seat(rank, 0), (what.clone(), late)))
        });
        let messages = post
            .waiting(&self.name)
            .into_iter()
            .map(|(rank, peer, what)| (seat(rank, 1), (what, seat(peer, 1))));
        collectives.chain(messages).filter_map(|(seat, meeting)| Some((seat?, meeting))).collect()
    }

    /// All that ranks here are waiting for, of other ranks here.
    pub fn waiting(&self) -> Vec<String> {
        let waiting = self.local().into_iter().flat_map(|local| {
            let messages = local.post.waiting(&self.name).into_iter().map(|(.., what)| what);
            local.hall.waiting(&self.name).into_iter().map(|(_, what)| what).chain(messages)
        });
        waiting.collect()
    }
}
