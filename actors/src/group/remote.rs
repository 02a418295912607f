//! A rank whose partners are in other processes.
//!
//! Each operation begins with a header from each rank, which says what it means to do, and whether
//! it has failed. Headers all have one size, so they match whatever follows them.

use std::{ptr, slice};

use fencework_devices::collective::{Call, Communicator, Ends, HEADER_BYTES, Spec, Verb};

use super::agreement::{Fields, disagreement, fields, list, name_of};
use super::part::Item;
use super::post::unanswered;
use super::roll::RollCall;
use super::worker::Link;
use crate::{Error, ErrorKind, Result};

/// Lines of text, padded with spaces. It has no zero, so one that has not all come can be told.
///
/// # Safety
/// `at` has room for a header.
unsafe fn write_header(at: *mut u8, spec: &Spec, failure: Option<&Error>) {
    let text = format!(
        "{}\n{}",
        fields(spec).join("\n"),
        failure.map(Error::to_string).unwrap_or_default()
    );
    let bytes =
        text.bytes().map(|byte| if byte == 0 { b' ' } else { byte }).chain(std::iter::repeat(b' '));
    // SAFETY: the same contract.
    bytes
        .take(HEADER_BYTES)
        .enumerate()
        .for_each(|(index, byte)| unsafe { at.add(index).write(byte) });
}

/// A header's fields, and the failure of the rank that it is from.
///
/// # Safety
/// As above.
unsafe fn read_header(at: *const u8, rank: usize) -> Option<(Fields, Option<Error>)> {
    // SAFETY: as above. The library may be writing it.
    let bytes = unsafe { at.cast::<[u8; HEADER_BYTES]>().read_volatile() };
    let text = (!bytes.contains(&0)).then(|| String::from_utf8_lossy(&bytes))?;
    let mut lines = text.splitn(6, '\n');
    let fields = std::array::from_fn(|_| lines.next().unwrap_or_default().into());
    let cause = lines.next().map(str::trim).filter(|cause| !cause.is_empty());
    Some((
        fields,
        cause.map(|cause| {
            Error::new(ErrorKind::RankFailed, format_args!("rank {rank} has failed: {cause}"))
        }),
    ))
}

/// Who takes part in what.
pub(super) struct Turn<'a> {
    pub name: &'a str,
    pub rank: usize,
    pub size: usize,
    pub number: u64,
}

impl Turn<'_> {
    /// # Safety
    /// The memory of `ends` is the operation's own until this returns.
    pub unsafe fn collective(
        &self,
        link: &mut Link,
        spec: &Spec,
        ends: Result<Ends>,
    ) -> Result<()> {
        let &Self { name, rank, size, number } = self;
        link.with(|link, communicator| {
            let headers = communicator.scratch(size * HEADER_BYTES).map_err(Error::from_backend)?;
            let header = |rank: usize| headers.wrapping_add(rank * HEADER_BYTES);
            // SAFETY: the scratch memory is ours, and the caller vouches for the rest.
            unsafe {
                write_header(header(rank), spec, ends.as_ref().err());
                self.gather_headers(link, communicator, headers, spec)?;
                let mut all =
                    slice::from_raw_parts(headers, size * HEADER_BYTES).chunks(HEADER_BYTES);
                let first = all.next();
                let (Ok(ends), true) = (&ends, all.all(|other| Some(other) == first)) else {
                    let (ranks, failures): (Vec<_>, Vec<_>) =
                        (0..size).filter_map(|rank| read_header(header(rank), rank)).unzip();
                    let mismatch = disagreement(
                        format_args!("collective {number} of {name}"),
                        &Vec::from_iter(ranks.into_iter().enumerate()),
                    );
                    return Ok(mismatch
                        .or(failures.into_iter().flatten().next())
                        .map_or(Ok(()), Err));
                };
                let calls = Vec::from_iter(
                    spec.calls(rank, size, *ends, communicator.has_shares())
                        .into_iter()
                        .map(|call| (0, call)),
                );
                if calls.is_empty() {
                    Ok(Ok(()))
                } else {
                    link.run(communicator, &calls, &|| self.awaited(spec, &[]), &|| Ok(())).map(Ok)
                }
            }
        })?
    }

    /// Fetches the other ranks' headers, and meanwhile finds out whose are missing.
    ///
    /// # Safety
    /// `headers` is scratch memory with room for each rank's, and holds this one's.
    unsafe fn gather_headers(
        &self,
        link: &Link,
        communicator: &mut dyn Communicator,
        headers: *mut u8,
        spec: &Spec,
    ) -> Result<()> {
        let header = |rank: usize| headers.wrapping_add(rank * HEADER_BYTES);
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
            // SAFETY: the same contract.
            return unsafe {
                peers.clone().for_each(|peer| ptr::write_bytes(header(peer), 0, HEADER_BYTES));
                let lacks = |&peer: &usize| read_header(header(peer), peer).is_none();
                let what = || self.awaited(spec, &Vec::from_iter(peers.clone().filter(lacks)));
                link.run(communicator, &calls, &what, &|| Ok(()))
            };
        }
        let roll = link.roll.get().map(|roll| roll.call(self.number));
        let what = || self.awaited(spec, &roll.as_ref().map(RollCall::missing).unwrap_or_default());
        let check = || {
            roll.iter().for_each(RollCall::poll);
            Ok(())
        };
        // SAFETY: the same contract.
        unsafe { link.run(communicator, &[call(Verb::AllGather, headers)], &what, &check) }?;
        roll.into_iter().for_each(RollCall::all_came);
        Ok(())
    }

    fn awaited(&self, spec: &Spec, missing: &[usize]) -> String {
        let who = match missing {
            [] => "the other ranks in".into(),
            _ => format!("{} to reach", list(missing.iter().copied())),
        };
        format!(
            "{who} collective {} of {}, `{}` (a rank may be late, dead, cut off, or in another group's collective)",
            self.number,
            self.name,
            name_of(spec.kind)
        )
    }

    /// Each message follows its header at once, since waiting for all headers would make one peer
    /// wait for another. So one of the wrong size leaves the communicator out of step, and aborts it.
    ///
    /// # Safety
    /// As above.
    pub unsafe fn exchange(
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
                        true => write_header(header(index), &spec, addresses.as_ref().err()),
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
                    Some((item, unsafe { read_header(header(index), item.peer) }?))
                })
            };
            let check = || {
                let mismatch = received().find_map(|(item, (sent, _))| {
                    let message =
                        format!("a message from rank {} to rank {rank} of {name}", item.peer);
                    disagreement(message, &[(item.peer, sent), (rank, fields(&item.spec))])
                });
                mismatch.map_or(Ok(()), Err)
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
            Ok(received().find_map(|(_, (_, failure))| failure).map_or(Ok(()), Err))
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
