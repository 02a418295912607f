//! How a group whose ranks are all in this process moves its bytes.

use std::time::Duration;

use fencework_devices::collective::{Call, Ends, Kind, Spec, Verb, host};
use fencework_devices::cuda::copy_and_wait;
use fencework_topology::{Space, Topology};

use super::agreement::name_of;
use super::post::Pair;
use super::worker::{Link, Worker};
use crate::{Error, ErrorKind, Result};

/// Up to this size the first rank does it all. That saves the others a meeting, and as it is always
/// the same rank, the buffers can stay in one core's cache.
const UNSHARED_BYTES_MAX: u64 = 32 << 10;

pub(super) enum Engine {
    /// The actors of host devices.
    Host,
    Simulated {
        has_data: bool,
    },
    Nccl(Worker),
    /// Through the host, for devices that NCCL cannot join: those that share a GPU, or are mixed.
    Staged(Worker),
}

impl Engine {
    /// Whether its communicator has been given up, so that no further group can use it.
    pub fn is_aborted(&self) -> bool {
        matches!(self, Self::Nccl(worker) if worker.is_aborted())
    }

    /// How many of `size` ranks, from the first on, have their actors do a share of the work.
    #[inline]
    pub fn sharers(&self, spec: &Spec, size: usize) -> usize {
        match self {
            Self::Host if spec.bytes() > UNSHARED_BYTES_MAX => size,
            Self::Host => 1,
            _ => 0,
        }
    }
}

/// # Safety
/// The memory of `ends` is the operation's own until this returns.
pub(super) unsafe fn through_nccl(
    link: &mut Link,
    spec: &Spec,
    ends: &[Ends],
    name: &str,
) -> Result<()> {
    let calls = ends.iter().enumerate().flat_map(|(rank, &own)| {
        spec.calls(rank, ends.len(), own, true).into_iter().map(move |call| (rank, call))
    });
    let (calls, what) =
        (Vec::from_iter(calls), || format!("NCCL's `{}` in {name}", name_of(spec.kind)));
    // SAFETY: the same contract.
    link.with(|link, nccl| unsafe { link.run(nccl, &calls, &what, &|| Ok(())) })
}

/// # Safety
/// As above.
pub(super) unsafe fn pairs_through_nccl(link: &mut Link, pairs: &[Pair], name: &str) -> Result<()> {
    let calls =
        pairs.iter().filter(|pair| pair.bytes > 0).flat_map(|&Pair { from, to, ends, bytes }| {
            [
                (from, Call { verb: Verb::Send(to), ends, bytes }),
                (to, Call { verb: Verb::Receive(from), ends, bytes }),
            ]
        });
    let (calls, what) = (Vec::from_iter(calls), || format!("NCCL's messages in {name}"));
    // SAFETY: the same contract.
    link.with(|link, nccl| unsafe { link.run(nccl, &calls, &what, &|| Ok(())) })
}

/// # Safety
/// The ranges are the host's, are apart, and are the caller's to use.
pub(super) unsafe fn copy(from: u64, to: u64, bytes: u64) {
    // SAFETY: the caller vouches for both ranges.
    unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes as usize) }
}

/// # Safety
/// One range is the host's and the other is in `space`, and both are the caller's to use.
unsafe fn stage(space: Space, from: u64, to: u64, bytes: u64, is_upload: bool) -> Result<()> {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        match space {
            _ if bytes == 0 => {}
            Space::Gpu(gpu) => {
                copy_and_wait(gpu, from, to, bytes, is_upload).map_err(Error::from_backend)?
            }
            _ => copy(from, to, bytes),
        }
    }
    Ok(())
}

/// Words, so that any element is aligned.
fn room_for(bytes: u64) -> Result<Vec<u64>> {
    bytemuck::try_zeroed_vec(bytes.div_ceil(8) as usize).map_err(|()| {
        Error::new(
            ErrorKind::OutOfMemory,
            format_args!("the host has no {bytes} bytes to pass a rank's data through"),
        )
    })
}

/// # Safety
/// As for [`through_nccl`]. `spaces` has each rank's.
pub(super) unsafe fn through_host(spaces: &[Space], spec: &Spec, ends: &[Ends]) -> Result<()> {
    if matches!(ends, [alone] if alone.send == alone.receive) {
        return Ok(());
    }
    let extents = Vec::from_iter((0..ends.len()).map(|rank| spec.extents(rank, ends.len())));
    let rooms = extents.iter().map(|&(send, receive)| Ok([room_for(send)?, room_for(receive)?]));
    let mut rooms = rooms.collect::<Result<Vec<_>>>()?;
    let staged = Vec::from_iter(rooms.iter_mut().map(|[send, receive]| Ends {
        send: send.as_mut_ptr() as u64,
        receive: receive.as_mut_ptr() as u64,
    }));
    // SAFETY: the same contract, and the rooms are as long as the ranges.
    unsafe {
        (0..ends.len()).try_for_each(|rank| {
            stage(spaces[rank], ends[rank].send, staged[rank].send, extents[rank].0, false)
        })?;
        host::run(spec, &staged, 0..ends.len());
        for (rank, (Ends { send, receive }, (sent, received))) in
            ends.iter().zip(extents).enumerate()
        {
            // What is in its place already may be being read.
            let is_kept = spec.reduction.is_none() && (*receive..receive + received).contains(send);
            let (kept, after) =
                if is_kept { (send - receive, send - receive + sent) } else { (0, 0) };
            for (start, end) in [(0, kept), (after, received)] {
                stage(
                    spaces[rank],
                    staged[rank].receive + start,
                    receive + start,
                    end - start,
                    true,
                )?;
            }
        }
    }
    Ok(())
}

/// # Safety
/// As above.
pub(super) unsafe fn pairs_through_host(spaces: &[Space], pairs: &[Pair]) -> Result<()> {
    pairs.iter().try_for_each(|&Pair { from, to, ends, bytes }| {
        // SAFETY: the same contract, and the room is as long as the ranges.
        unsafe {
            let mut room = room_for(bytes)?;
            stage(spaces[from], ends.send, room.as_mut_ptr() as u64, bytes, false)?;
            stage(spaces[to], room.as_ptr() as u64, ends.receive, bytes, true)
        }
    })
}

/// How long collectives take in a simulation: as over a ring of the ranks, at its slowest hop's rate.
pub(super) struct Ring {
    latency: Duration,
    seconds_per_byte: f64,
    size: f64,
}

impl Ring {
    pub fn new(topology: &Topology, devices: &[usize]) -> Self {
        const LARGE_BYTES: u64 = 1 << 30;
        let hops = || devices.iter().zip(devices.iter().cycle().skip(1));
        let slowest = |bytes| {
            hops()
                .map(|(&from, &to)| message_time(topology, from, to, bytes))
                .max()
                .unwrap_or_default()
        };
        let (latency, size) = (slowest(0), devices.len() as f64);
        Self {
            latency,
            seconds_per_byte: slowest(LARGE_BYTES).saturating_sub(latency).as_secs_f64()
                / LARGE_BYTES as f64,
            size,
        }
    }

    pub fn time(&self, spec: &Spec) -> Duration {
        let (others, phases) =
            ((self.size - 1.0) / self.size, if spec.kind == Kind::AllReduce { 2.0 } else { 1.0 });
        let volume = if matches!(spec.kind, Kind::Reduce | Kind::Broadcast) {
            others.ceil()
        } else {
            others
        };
        let seconds = self.latency.as_secs_f64() * self.size.log2().ceil()
            + volume * spec.bytes() as f64 * self.seconds_per_byte;
        Duration::from_secs_f64(phases * seconds)
    }
}

pub(super) fn message_time(topology: &Topology, from: usize, to: usize, bytes: u64) -> Duration {
    topology.copy_time(topology.route(from, to, bytes), from, to, bytes).unwrap_or_default()
}
