//! What a group's ranks in this process share.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use fencework_devices::collective::{Ends, Spec, host};
use fencework_topology::{Space, Topology};
use parking_lot::Mutex;

use super::driver::Driver;
use super::endings::Endings;
use super::hall::Hall;
use super::local::{self, Engine, Ring};
use super::member::Unclaimed;
use super::part::{Channel, Item, Posting};
use super::peers::Peers;
use super::post::Post;
use super::remote::{Leftovers, Turn};
use super::worker::{Link, Worker};
use crate::error::guarded;
use crate::ledger::DeviceState;
use crate::runtime::Core;
use crate::timeline::Timeline;
use crate::{Error, ErrorKind, Fence, Result};

/// What a rank waits for, and the device and lane at which the first rank that is missing would arrive.
pub(crate) type Awaited = (String, Option<(usize, usize)>);

pub(super) struct Team {
    pub name: String,
    /// Each rank's number in the world.
    pub members: Vec<usize>,
    pub aborted: OnceLock<Error>,
    pub reach: Reach,
    /// The ranks of this process, which are all of them or one.
    pub seats: Vec<Seat>,
}

/// Where one rank's operations run.
pub(super) struct Seat {
    pub rank: usize,
    pub device: Arc<DeviceState>,
    pub driver: Arc<Driver>,
    /// By channel.
    pub lanes: [usize; 2],
    pub submitted: CachePadded<[AtomicU64; 2]>,
}

impl Seat {
    /// How many operations the rank has submitted.
    #[inline]
    pub fn submitted(&self, channel: Channel) -> u64 {
        self.submitted[channel as usize].load(Ordering::Acquire)
    }

    /// The device and the lane.
    pub fn place(&self, channel: Channel) -> (usize, usize) {
        (self.device.index, self.lanes[channel as usize])
    }
}

pub(super) enum Reach {
    Local(Box<Local>),
    Remote(Box<Peers>),
}

pub(super) struct Local {
    pub hall: Hall,
    pub post: Post,
    /// One world passes it on to the next. It is given only what all ranks have agreed on, so it keeps
    /// nothing of a group.
    pub engine: Arc<Engine>,
    /// By rank. A rank that has left has `None`.
    pub unclaimed: Mutex<Vec<Option<Unclaimed>>>,
    /// How many of this group's orders the engine's worker has yet to finish.
    orders: AtomicUsize,
    spaces: Vec<Space>,
    topology: Arc<Topology>,
    ring: OnceLock<Ring>,
}

impl Local {
    pub fn new(core: &Core, devices: &[Arc<DeviceState>], engine: Arc<Engine>) -> Self {
        Self {
            hall: Hall::new(devices.len(), &core.home),
            post: Post::new(devices.len(), &core.home),
            engine,
            unclaimed: Mutex::new(devices.iter().map(|_| Some(Unclaimed::new())).collect()),
            orders: AtomicUsize::new(0),
            spaces: devices.iter().map(|device| device.space).collect(),
            topology: Arc::clone(&core.topology),
            ring: OnceLock::new(),
        }
    }
}

pub(super) fn timed_out(patience: Duration, what: &str) -> Error {
    Error::new(ErrorKind::Aborted, format_args!("aborted after waiting {patience:?} for {what}"))
}

pub(super) fn has_left(rank: usize, name: &str, undone: &str) -> Error {
    let why = format!(
        "aborted, since rank {rank} has left {name} without {undone} (its function has returned, or its last handle was dropped)"
    );
    Error::new(ErrorKind::Aborted, why)
}

impl Team {
    #[inline]
    pub fn local(&self) -> Option<&Local> {
        if let Reach::Local(local) = &self.reach { Some(local) } else { None }
    }

    #[inline]
    pub fn peers(&self) -> Option<&Peers> {
        if let Reach::Remote(peers) = &self.reach { Some(peers) } else { None }
    }

    /// `rank` is in this process.
    #[inline]
    pub fn seat(&self, rank: usize) -> &Seat {
        &self.seats[rank - self.seats[0].rank]
    }

    /// See [`Peers::earlier_calls`].
    #[inline]
    pub fn earlier_calls(&self) -> u64 {
        self.peers().map_or(0, |peers| peers.earlier_calls.load(Ordering::Relaxed))
    }

    pub fn is_nccl_within_process(&self) -> bool {
        self.local().is_some_and(|local| matches!(*local.engine, Engine::Nccl(_)))
    }

    #[inline]
    pub fn ended(&self, rank: usize, channel: Channel) -> &Endings {
        match (&self.reach, channel) {
            (Reach::Local(local), Channel::Collectives) => &local.hall.ended,
            (Reach::Local(local), Channel::Messages) => &local.post.ended[rank],
            (Reach::Remote(peers), _) => &peers.connections[channel as usize].ended,
        }
    }

    #[inline]
    pub fn opened(&self) -> &Arc<Timeline> {
        &self.local().expect("only local ranks have shares").hall.opened
    }

    /// What an operation depends on besides its waits, which a program may withhold for as long as it
    /// likes. Other processes are taken to make their collectives unprompted.
    #[inline]
    pub fn gate(&self, rank: usize, channel: Channel, number: u64) -> Option<Fence> {
        let timeline = match channel {
            Channel::Messages => &self.ended(rank, channel).timeline,
            Channel::Collectives => {
                &self.local().filter(|local| !local.hall.lacks_only_one(number))?.hall.matched
            }
        };
        Some(Fence::completion(Arc::clone(timeline), number))
    }

    /// `weight` is what the operation adds to a job's balance.
    #[inline]
    pub fn note_submitted(&self, channel: Channel, number: u64, fence: &Fence, weight: u64) {
        match &self.reach {
            Reach::Remote(peers) => peers.note_submitted(channel, number, fence, weight),
            // A part that is itself gated keeps the others' gate closed until it arrives.
            Reach::Local(local) => {
                if channel == Channel::Collectives && !fence.has_gate_besides(&local.hall.matched) {
                    local.hall.note_submitted(number);
                }
            }
        }
    }

    #[inline]
    pub fn sharers(&self, spec: &Spec) -> usize {
        self.local().map_or(0, |local| local.engine.sharers(spec, self.members.len()))
    }

    #[inline]
    pub fn arrive(
        self: &Arc<Self>,
        rank: usize,
        number: u64,
        earlier_calls: u64,
        &spec: &Spec,
        ends: Result<Ends>,
    ) {
        let Some(Local { hall, engine, .. }) = self.local() else {
            // SAFETY: the part holds its lane until this has ended.
            return self.send_away(Channel::Collectives, number, move |turn, link| unsafe {
                turn.collective(link, earlier_calls, Some(&spec), ends)
            });
        };
        let Some(ends) = hall.arrive((rank, number), &spec, ends, self.sharers(&spec), &self.name)
        else {
            return;
        };
        let (Engine::Nccl(worker) | Engine::Staged(worker)) = &**engine else {
            if !matches!(**engine, Engine::Simulated { has_data: false }) {
                // SAFETY: every rank's part holds its lane until the collective has ended.
                unsafe { host::run(&spec, &ends, 0..ends.len()) };
            }
            return hall.finish(number, Ok(()));
        };
        self.on_worker(worker, move |team, local, link| {
            // SAFETY: as above.
            let outcome = unsafe {
                match *local.engine {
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
            return self.send_away(Channel::Messages, number, move |turn, link| unsafe {
                turn.exchange(link, &items, addresses)
            });
        };
        let pairs = post.arrive(rank, number, items, addresses, &self.name);
        // SAFETY: the parts of a pair's ranks hold their lanes until it is finished.
        unsafe {
            match &**engine {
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
        self.local().expect("it is local").orders.fetch_add(1, Ordering::SeqCst);
        worker.send(move |link| {
            let local = team.local().expect("it is local");
            work(&team, local, link);
            local.orders.fetch_sub(1, Ordering::SeqCst);
        });
    }

    /// Has a worker do an operation with the other processes, unless it has been given that one already.
    fn send_away(
        self: &Arc<Self>,
        channel: Channel,
        number: u64,
        work: impl FnOnce(Turn<'_>, &mut Link) -> Result<()> + Send + 'static,
    ) {
        let connection = &self.peers().expect("it is not local").connections[channel as usize];
        if connection.sent.fetch_max(number, Ordering::Relaxed) >= number {
            return;
        }
        let team = Arc::clone(self);
        connection.worker.send(move |link| {
            let turn = team.turn(number);
            let ended = team.ended(turn.rank, channel);
            ended.end(number, work(turn, link).err());
        });
    }

    fn turn(&self, number: u64) -> Turn<'_> {
        Turn { name: &self.name, rank: self.seats[0].rank, size: self.members.len(), number }
    }

    /// Fails this process's next collective on every rank, without waiting for its part to arrive.
    pub fn fail_before_arrival(self: &Arc<Self>, number: u64, cause: Error) {
        let earlier_calls = self.earlier_calls();
        self.send_away(Channel::Collectives, number, move |turn, link| {
            // SAFETY: a collective that has failed touches none of its ranks' memory.
            let told = unsafe { turn.collective(link, earlier_calls, None, Err(cause.clone())) };
            told.map_err(|error| if error.kind() == ErrorKind::RankFailed { cause } else { error })
        });
    }

    /// Gives `use_sum` the sum of all processes' leftovers, before any collective of this group runs.
    pub fn add_up(
        self: &Arc<Self>,
        own: Leftovers,
        use_sum: impl FnOnce(Leftovers) + Send + 'static,
    ) {
        let peers = self.peers().expect("it is not local");
        let team = Arc::clone(self);
        peers.connections[Channel::Collectives as usize].worker.send(move |link| {
            // A failure has aborted every group, which leaves nothing to do with the sum.
            if let Ok(sum) = team.turn(0).add_up(link, own) {
                use_sum(sum);
            }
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

    /// The workers that an abort must stop. Within one process that is none while the group has no call
    /// under way, since the communicator is then in good order and may serve another group.
    fn workers_to_stop(&self) -> Vec<&Worker> {
        match &self.reach {
            Reach::Remote(peers) => peers.connections.iter().map(|own| &own.worker).collect(),
            Reach::Local(local) => match &*local.engine {
                Engine::Nccl(worker) if local.orders.load(Ordering::SeqCst) > 0 => vec![worker],
                _ => Vec::new(),
            },
        }
    }

    /// Marks it, so that its workers give up. [`abort`](Self::abort) follows.
    pub fn flag(&self, cause: &Error) -> &Error {
        let cause = self.aborted.get_or_init(|| cause.clone());
        for worker in self.workers_to_stop() {
            worker.flag(cause);
        }
        cause
    }

    pub fn abort(&self, cause: &Error) {
        self.abort_waits(self.flag(cause));
        for worker in self.workers_to_stop() {
            // A worker that has been flagged drops its communicator after any order.
            worker.send(|_| ());
        }
    }

    /// Whether `rank` has submitted an operation that has not ended.
    pub fn has_pending(&self, rank: usize, channel: Channel) -> bool {
        self.seat(rank).submitted(channel) > self.ended(rank, channel).last()
    }

    /// Whether all its later operations would fail.
    pub fn is_broken(&self) -> bool {
        self.aborted.get().is_some() || self.local().is_some_and(|local| local.engine.is_aborted())
    }

    /// Whether every rank is in this process and still in the group, and nothing of theirs is pending.
    pub fn is_settled(&self) -> bool {
        let Some(local) = self.local().filter(|_| !self.is_broken()) else { return false };
        let has_pending = |seat: &Seat| {
            Channel::ALL.into_iter().any(|channel| self.has_pending(seat.rank, channel))
        };
        !self.seats.iter().any(has_pending)
            && local
                .unclaimed
                .lock()
                .iter()
                .all(|own| own.as_ref().is_some_and(Unclaimed::is_empty))
    }

    /// Fails what waits for more than `rank` has submitted, now and from now on.
    pub fn depart(&self, rank: usize) {
        if let Some(Local { hall, post, .. }) = self.local() {
            let seat = self.seat(rank);
            hall.depart(rank, seat.submitted(Channel::Collectives), &self.name);
            post.depart(rank, seat.submitted(Channel::Messages), &self.name);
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
        let mut meetings = Vec::new();
        match &self.reach {
            Reach::Remote(peers) => {
                let channels =
                    [(Channel::Collectives, "collective"), (Channel::Messages, "exchange")];
                for (channel, operation) in channels {
                    let connection = &peers.connections[channel as usize];
                    let number = connection.ended.last() + 1;
                    if number <= connection.sent.load(Ordering::Relaxed) {
                        let what = connection.worker.awaited().unwrap_or_else(|| {
                            format!("the other ranks in {operation} {number} of {}", self.name)
                        });
                        meetings.push((self.seats[0].place(channel), (what, None)));
                    }
                }
            }
            Reach::Local(local) => {
                if let Some((missing, what)) = local.hall.waiting(&self.name) {
                    let late = self.seat(missing[0]).place(Channel::Collectives);
                    let is_present = |seat: &&Seat| missing.binary_search(&seat.rank).is_err();
                    for seat in self.seats.iter().filter(is_present) {
                        meetings
                            .push((seat.place(Channel::Collectives), (what.clone(), Some(late))));
                    }
                }
                for (rank, peer, what) in local.post.waiting(&self.name) {
                    let late = self.seat(peer).place(Channel::Messages);
                    meetings.push((self.seat(rank).place(Channel::Messages), (what, Some(late))));
                }
            }
        }
        meetings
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
