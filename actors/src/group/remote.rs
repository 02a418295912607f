//! A rank whose partners are in other processes.
//!
//! Each operation begins with a header from each rank, which says what it means to do, and whether
//! it has failed. Headers all have one size, so they match whatever follows them.

use std::{ptr, slice};

use fencework_devices::collective::{Call, Communicator, Ends, HEADER_BYTES, Spec, Verb};

use super::agreement::{Fields, disagreement, fields, list, name_of};
use super::part::Item;
use super::post::{mismatch, unanswered, unpaired};
use super::roll::RollCall;
use super::worker::Link;
use crate::{Error, ErrorKind, Result};

/// Pads the text with spaces. It then has no zero, so a header that has not all come can be told.
///
/// # Safety
/// `at` has room for a header.
unsafe fn write_text(at: *mut u8, text: &str) {
    let bytes =
        text.bytes().map(|byte| if byte == 0 { b' ' } else { byte }).chain(std::iter::repeat(b' '));
    for (index, byte) in bytes.take(HEADER_BYTES).enumerate() {
        // SAFETY: the same contract.
        unsafe { at.add(index).write(byte) };
    }
}

/// `None` until all of it has come.
///
/// # Safety
/// As above.
unsafe fn read_text(at: *const u8) -> Option<String> {
    // SAFETY: as above. The library may be writing it.
    let bytes = unsafe { at.cast::<[u8; HEADER_BYTES]>().read_volatile() };
    (!bytes.contains(&0)).then(|| String::from_utf8_lossy(&bytes).into_owned())
}

/// What a rank says of an operation beforehand. It travels as lines of text.
struct Header {
    rank: usize,
    /// How many calls of `Runtime::ranks` had the group before the one that submitted the operation.
    earlier_calls: u64,
    /// A rank that fails before its part has arrived does not know them.
    fields: Option<Fields>,
    failure: Option<Error>,
}

impl Header {
    fn text(earlier_calls: u64, spec: Option<&Spec>, failure: Option<&Error>) -> String {
        let fields = spec.map(fields).unwrap_or_default().join("\n");
        let failure = failure.map(Error::to_string).unwrap_or_default();
        format!("{earlier_calls}\n{fields}\n{failure}")
    }

    /// # Safety
    /// `at` has room for a header.
    unsafe fn read(at: *const u8, rank: usize) -> Option<Self> {
        // SAFETY: the same contract.
        let text = unsafe { read_text(at) }?;
        let mut lines = text.splitn(7, '\n');
        let earlier_calls = lines.next()?.parse().unwrap_or_default();
        let fields: Fields = std::array::from_fn(|_| lines.next().unwrap_or_default().into());
        let failure = lines.next().map(str::trim).filter(|cause| !cause.is_empty()).map(|cause| {
            Error::new(ErrorKind::RankFailed, format_args!("rank {rank} has failed: {cause}"))
        });
        let fields = Some(fields).filter(|fields| !fields[0].is_empty());
        Some(Self { rank, earlier_calls, fields, failure })
    }
}

/// What the calls of `Runtime::ranks` so far have left behind, in one process or in all.
#[derive(Clone, Copy, Default)]
pub(super) struct Leftovers {
    /// See [`Peers`](super::peers::Peers).
    pub balance: u64,
    pub has_aborted: bool,
}

/// Who takes part in what.
pub(super) struct Turn<'a> {
    pub name: &'a str,
    pub rank: usize,
    pub size: usize,
    pub number: u64,
}

impl Turn<'_> {
    /// `spec` may be missing only if the rank has failed.
    ///
    /// # Safety
    /// The memory of `ends` is the operation's own until this returns.
    pub unsafe fn collective(
        &self,
        link: &mut Link,
        earlier_calls: u64,
        spec: Option<&Spec>,
        ends: Result<Ends>,
    ) -> Result<()> {
        let operation = spec.map_or("a failed collective", |spec| name_of(spec.kind));
        let own = Header::text(earlier_calls, spec, ends.as_ref().err());
        link.with(|link, communicator| {
            let (spec, ends) = loop {
                let headers = self.gather_headers(link, communicator, &own, operation)?;
                // SAFETY: all have come, and the scratch memory is ours until it is next asked for.
                let bytes = unsafe { slice::from_raw_parts(headers, self.size * HEADER_BYTES) };
                let all = bytes.chunks(HEADER_BYTES);
                if let (Some(spec), Ok(ends)) = (spec, &ends)
                    && all.clone().all(|header| header == &bytes[..HEADER_BYTES])
                {
                    break (spec, *ends);
                }
                // SAFETY: each chunk is as long as a header.
                let read =
                    |(rank, header): (_, &[u8])| unsafe { Header::read(header.as_ptr(), rank) };
                let headers = all.enumerate().filter_map(read).collect();
                if let Some(failure) = self.failure_among(headers, earlier_calls) {
                    return Ok(Err(failure));
                }
            };
            let calls = spec.calls(self.rank, self.size, ends, communicator.has_shares());
            let calls = Vec::from_iter(calls.into_iter().map(|call| (0, call)));
            if calls.is_empty() {
                return Ok(Ok(()));
            }
            let what = || self.awaited(operation, &[]);
            // SAFETY: the caller vouches for the memory.
            unsafe { link.run(communicator, &calls, &what, &|| Ok(())) }.map(Ok)
        })?
    }

    /// Why a collective cannot run, whose headers differ or tell of a failure. It is `None` if some ranks
    /// are still at an operation that an earlier call of `Runtime::ranks` left behind. That one fails, and
    /// this rank is to meet their next.
    fn failure_among(&self, headers: Vec<Header>, earlier_calls: u64) -> Option<Error> {
        let Self { name, number, .. } = self;
        if let Some(ahead) = headers.iter().find(|header| header.earlier_calls > earlier_calls) {
            let why = format!(
                "aborted, since rank {} has gone on to a later call of `ranks` without reaching collective {number} of {name}",
                ahead.rank
            );
            return Some(Error::new(ErrorKind::Aborted, why));
        }
        if headers.iter().any(|header| header.earlier_calls < earlier_calls) {
            return None;
        }
        let known = headers.iter().filter_map(|header| Some((header.rank, header.fields.clone()?)));
        let failure =
            disagreement(format_args!("collective {number} of {name}"), &Vec::from_iter(known))
                .or_else(|| headers.into_iter().find_map(|header| header.failure));
        Some(failure.unwrap_or_else(|| {
            let why = format!("a rank's header for collective {number} of {name} is damaged");
            Error::new(ErrorKind::RankFailed, why)
        }))
    }

    /// The sum of all ranks' leftovers.
    pub fn add_up(&self, link: &mut Link, own: Leftovers) -> Result<Leftovers> {
        let own = format!("{} {}", own.balance, own.has_aborted);
        link.with(|link, communicator| {
            let headers = self.gather_headers(link, communicator, &own, "ranks")?;
            let mut sum = Leftovers::default();
            for rank in 0..self.size {
                // SAFETY: the scratch memory has a header for each rank.
                let text =
                    unsafe { read_text(headers.add(rank * HEADER_BYTES)) }.unwrap_or_default();
                let (balance, has_aborted) = text.trim_end().split_once(' ').unwrap_or_default();
                sum.balance = sum.balance.wrapping_add(balance.parse().unwrap_or_default());
                sum.has_aborted |= has_aborted != "false";
            }
            Ok(sum)
        })
    }

    /// Sends this rank's header and fetches the others', and meanwhile finds out whose are missing. It
    /// returns the scratch memory that holds them, by rank.
    fn gather_headers(
        &self,
        link: &Link,
        communicator: &mut dyn Communicator,
        own: &str,
        operation: &str,
    ) -> Result<*const u8> {
        let headers =
            communicator.scratch(self.size * HEADER_BYTES).map_err(Error::from_backend)?;
        let header = |rank: usize| headers.wrapping_add(rank * HEADER_BYTES);
        // SAFETY: the scratch memory has room for each rank's header.
        unsafe { write_text(header(self.rank), own) };
        let call = |verb, receive: *mut u8| {
            let ends = Ends { send: header(self.rank) as u64, receive: receive as u64 };
            (0, Call { verb, ends, bytes: HEADER_BYTES as u64 })
        };
        if !communicator.has_shares() {
            // With no gather, each header is a message, so a rank is missing until its own has come.
            let peers = (0..self.size).filter(|&peer| peer != self.rank);
            let calls = Vec::from_iter(peers.clone().flat_map(|peer| {
                [Verb::Receive(peer), Verb::Send(peer)].map(|verb| call(verb, header(peer)))
            }));
            // SAFETY: as above, and the calls touch nothing else.
            return unsafe {
                peers.clone().for_each(|peer| ptr::write_bytes(header(peer), 0, HEADER_BYTES));
                let lacks = |&peer: &usize| read_text(header(peer)).is_none();
                let what = || self.awaited(operation, &Vec::from_iter(peers.clone().filter(lacks)));
                link.run(communicator, &calls, &what, &|| Ok(())).map(|()| headers.cast_const())
            };
        }
        let roll = link.roll.get().map(|roll| roll.call(self.number));
        let what =
            || self.awaited(operation, &roll.as_ref().map(RollCall::missing).unwrap_or_default());
        let check = || {
            roll.iter().for_each(RollCall::poll);
            Ok(())
        };
        // SAFETY: as above.
        unsafe { link.run(communicator, &[call(Verb::AllGather, headers)], &what, &check) }?;
        roll.into_iter().for_each(RollCall::all_came);
        Ok(headers)
    }

    fn awaited(&self, operation: &str, missing: &[usize]) -> String {
        let who = match missing {
            [] => "the other ranks in".into(),
            _ => format!("{} to reach", list(missing.iter().copied())),
        };
        format!(
            "{who} collective {} of {}, `{operation}` (a rank may be late, dead, cut off, or in another group's collective)",
            self.number, self.name
        )
    }

    /// Matches the messages that a rank sends to itself. It returns the indices of the items that can be
    /// carried, and why any others cannot. NCCL copies such a message by the sender's size, however short
    /// the receive is, so no library may be given a pair that differs.
    fn without_bad_pairs(&self, items: &[Item]) -> (Vec<usize>, Option<Error>) {
        let &Self { name, rank, .. } = self;
        let mut is_sound = Vec::from_iter(items.iter().map(|item| item.peer != rank));
        let own = |is_send: bool| {
            let is_own =
                |&index: &usize| items[index].peer == rank && items[index].is_send == is_send;
            Vec::from_iter((0..items.len()).filter(is_own))
        };
        let sends = own(true);
        let receives = own(false);
        let mut failure = None;
        for (&send, &receive) in sends.iter().zip(&receives) {
            let [sent, expected] = [send, receive].map(|index| (rank, fields(&items[index].spec)));
            let difference = mismatch(name, sent, expected);
            is_sound[send] = difference.is_none();
            is_sound[receive] = difference.is_none();
            failure = failure.or(difference);
        }
        if sends.len() != receives.len() {
            failure.get_or_insert_with(|| unpaired(rank, name));
        }
        ((0..items.len()).filter(|&index| is_sound[index]).collect(), failure)
    }

    /// # Safety
    /// The memory at the `addresses` is the operation's own until this returns.
    pub unsafe fn exchange(
        &self,
        link: &mut Link,
        items: &[Item],
        addresses: Result<Vec<u64>>,
    ) -> Result<()> {
        let (sound, failure) = self.without_bad_pairs(items);
        let items = Vec::from_iter(sound.iter().map(|&index| items[index]));
        let addresses = addresses.map(|all| sound.iter().map(|&index| all[index]).collect());
        // SAFETY: the same contract.
        let outcome = unsafe { self.carry(link, &items, addresses) };
        failure.map_or(outcome, Err)
    }

    /// Each message follows its header at once, since waiting for all headers would make one peer
    /// wait for another. So one of the wrong size leaves the communicator out of step, and aborts it.
    /// It never writes beyond its receive: see [`Communicator::start`].
    ///
    /// # Safety
    /// As above.
    unsafe fn carry(
        &self,
        link: &mut Link,
        items: &[Item],
        addresses: Result<Vec<u64>>,
    ) -> Result<()> {
        let &Self { name, rank, number, .. } = self;
        let outcome = link.with(|link, communicator| {
            // A rank that has failed may have no memory, and still owes its peers their bytes.
            let spare = if addresses.is_err() {
                items.iter().map(|item| item.spec.bytes() as usize).sum()
            } else {
                0
            };
            let headers = communicator
                .scratch(items.len() * HEADER_BYTES + spare)
                .map_err(Error::from_backend)?;
            let header = |index: usize| headers.wrapping_add(index * HEADER_BYTES);
            let (mut calls, mut spare) = (Vec::new(), header(items.len()) as u64);
            for (index, &Item { peer, is_send, spec }) in items.iter().enumerate() {
                // SAFETY: it is within the scratch memory.
                unsafe {
                    match is_send {
                        true => write_text(
                            header(index),
                            &Header::text(0, Some(&spec), addresses.as_ref().err()),
                        ),
                        false => ptr::write_bytes(header(index), 0, HEADER_BYTES),
                    }
                }
                let verb = if is_send { Verb::Send(peer) } else { Verb::Receive(peer) };
                let address = addresses.as_ref().map_or(spare, |addresses| addresses[index]);
                spare += spec.bytes();
                let ranges = [(header(index) as u64, HEADER_BYTES as u64), (address, spec.bytes())];
                let ranges = ranges.into_iter().filter(|&(_, bytes)| bytes > 0);
                calls.extend(ranges.map(|(at, bytes)| {
                    (0, Call { verb, ends: Ends { send: at, receive: at }, bytes })
                }));
            }
            let received = || {
                let receives = items.iter().enumerate().filter(|(_, item)| !item.is_send);
                receives.filter_map(|(index, item)| {
                    // SAFETY: as above.
                    Some((item, unsafe { Header::read(header(index), item.peer) }?))
                })
            };
            let check = || {
                let difference = received().find_map(|(item, sent)| {
                    let sent = (item.peer, sent.fields.unwrap_or_default());
                    mismatch(name, sent, (rank, fields(&item.spec)))
                });
                difference.map_or(Ok(()), Err)
            };
            // A send gives no sign of its own, so only the receives that have begun are left out.
            let what = || {
                let heard = Vec::from_iter(received().map(|(item, _)| item.peer));
                let is_silent = |item: &Item| item.is_send || !heard.contains(&item.peer);
                let has_silent = items.iter().any(is_silent);
                let suspects = items.iter().filter(|item| !has_silent || is_silent(item));
                unanswered(rank, number, suspects.map(|item| item.peer), name)
            };
            // SAFETY: as above.
            unsafe { link.run(communicator, &calls, &what, &check) }?;
            Ok(received().find_map(|(_, sent)| sent.failure).map_or(Ok(()), Err))
        });
        outcome.map_err(|cause| {
            if cause.kind() == ErrorKind::Aborted {
                cause.within(format_args!(
                    "exchange with {}",
                    list(items.iter().map(|item| item.peer))
                ))
            } else {
                cause
            }
        })?
    }
}
