//! What hardware there is: devices, the links between them and the route that a copy takes.
//!
//! A [`Topology`] comes from a running machine, from [a file](Topology::read) that describes one,
//! or from a made-up shape such as [`Topology::ring`].

mod connection;
mod device;
mod discover;
mod file;
mod path;
mod route;
mod shapes;
mod speed;
// It lies here since every other crate can reach it. Its documented path is `fencework::user_file`.
#[doc(hidden)]
pub mod user_file;
mod wiring;

use std::collections::BTreeMap;
use std::ops::Range;

pub use connection::Connection;
pub use device::{DeviceInfo, Hub, HubKind, Space};
pub use discover::Detected;
pub use file::FileError;
pub use path::{Path, Wire};
pub use route::Route;
pub use speed::Speed;

/// The devices of a runtime, in the order of their indices, and their links.
///
/// Its methods panic if an index is not that of one of its devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    devices: Vec<DeviceInfo>,
    /// Peer access, from the owner to the reader.
    links: BTreeMap<(usize, usize), Option<Speed>>,
    switches: Vec<(Range<usize>, Option<Speed>)>,
    /// The lower index comes first.
    connections: BTreeMap<(usize, usize), Connection>,
    hubs: Vec<Hub>,
    nics: usize,
}

impl Topology {
    /// Adds a device with no links, and returns its index. It has no hub unless this topology has that one.
    pub fn add_device(&mut self, mut device: DeviceInfo) -> usize {
        device.hub.take_if(|hub| *hub >= self.hubs.len());
        self.devices.push(device);
        self.devices.len() - 1
    }

    /// States that device `to` can read the memory of device `from`. A link has one direction,
    /// and stands above any switch between the two. Copies always take one whose speed is unknown.
    pub fn add_link(&mut self, from: usize, to: usize, speed: Option<Speed>) {
        assert!(from.max(to) < self.devices.len(), "link {from} to {to} names an unknown device");
        self.links.insert((from, to), speed);
    }

    /// Links each of these devices to each other, in both directions.
    pub fn add_switch(&mut self, devices: Range<usize>, speed: Option<Speed>) {
        assert!(devices.end <= self.devices.len(), "switch {devices:?} names an unknown device");
        self.switches.push((devices, speed));
    }

    /// Takes peer access away from each pair, of an owner and a reader, for which `keeps` is false.
    pub fn retain_links(&mut self, mut keeps: impl FnMut(usize, usize) -> bool) {
        for (ports, speed) in std::mem::take(&mut self.switches) {
            for pair in ports.clone().flat_map(|from| ports.clone().map(move |to| (from, to))) {
                self.links.entry(pair).or_insert(speed);
            }
        }
        self.links.retain(|&(from, to), _| from != to && keeps(from, to));
    }

    /// The same machine, whose GPUs each have this much memory.
    #[must_use]
    pub fn with_memory(mut self, bytes: u64) -> Self {
        let gpus = self.devices.iter_mut().filter(|device| device.space != Space::Host);
        gpus.for_each(|gpu| gpu.memory_bytes = bytes);
        self
    }

    /// The machine as a runtime of just these devices sees it, numbered in the order given. An
    /// index may be repeated, for several devices on one GPU.
    #[must_use]
    pub fn select(&self, indices: &[usize]) -> Self {
        let devices = indices.iter().map(|&index| self.devices[index].clone()).collect();
        let mut selected =
            Self { devices, hubs: self.hubs.clone(), nics: self.nics, ..Self::default() };
        let gpus = Vec::from_iter(
            indices.iter().copied().enumerate().filter(|&(_, old)| self.is_gpu(old)),
        );
        for &(from, old_from) in &gpus {
            for &(to, old_to) in gpus.iter().filter(|&&(to, _)| to != from) {
                let link =
                    if old_from == old_to { Some(None) } else { self.link(old_from, old_to) };
                selected.links.extend(link.map(|speed| ((from, to), speed)));
                let connection = self.known_connection(old_from, old_to).filter(|_| from < to);
                selected.connections.extend(connection.map(|connection| ((from, to), connection)));
            }
        }
        selected
    }

    /// The devices, by index.
    pub fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    /// The PCIe tree above the devices. A hub comes after its parent.
    pub fn hubs(&self) -> &[Hub] {
        &self.hubs
    }

    /// How many network cards its file lists.
    pub fn nic_count(&self) -> usize {
        self.nics
    }

    /// Whether device `to` can read the memory of device `from`.
    pub fn has_link(&self, from: usize, to: usize) -> bool {
        self.link(from, to).is_some()
    }

    /// The speed of the link from device `from` to device `to`, if there is one and it is known.
    pub fn link_speed(&self, from: usize, to: usize) -> Option<Speed> {
        self.link(from, to).flatten()
    }

    fn link(&self, from: usize, to: usize) -> Option<Option<Speed>> {
        let switch =
            || self.switches.iter().find(|(ports, _)| ports.contains(&from) && ports.contains(&to));
        self.links.get(&(from, to)).or_else(|| Some(&switch()?.1)).copied()
    }

    #[inline]
    fn is_gpu(&self, device: usize) -> bool {
        self.devices[device].space != Space::Host
    }
}
