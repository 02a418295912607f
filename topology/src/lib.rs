//! What hardware there is: devices, the links between them and the route that a copy takes.

mod shapes;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

/// The memory in which a device keeps its buffers. Several devices may share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Space {
    /// The process's ordinary memory.
    Host,
    /// The memory of the GPU with this CUDA ordinal.
    Gpu(usize),
}

/// How fast bytes move, in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Speed {
    bytes_per_second: u64,
    latency: Duration,
}

impl Speed {
    /// A transfer takes `latency`, and then its bytes at this rate.
    ///
    /// # Panics
    /// If the rate is zero.
    pub const fn new(bytes_per_second: u64, latency: Duration) -> Self {
        assert!(bytes_per_second > 0, "a link must move something");
        Self { bytes_per_second, latency }
    }

    /// How long a transfer of `bytes` takes.
    pub fn time(self, bytes: u64) -> Duration {
        let nanos = u128::from(bytes) * 1_000_000_000 / u128::from(self.bytes_per_second);
        self.latency.saturating_add(Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX)))
    }
}

/// One device of a [`Topology`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The hardware's name, such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// Where its buffers live.
    pub space: Space,
    /// The size of that memory, which other devices and processes may share.
    pub memory_bytes: u64,
    /// Of a copy within that memory, if it is known.
    pub memory_speed: Option<Speed>,
    /// Of a copy to or from the host, if it is known.
    pub host_speed: Option<Speed>,
}

impl DeviceInfo {
    /// Describes a device.
    pub fn new(name: impl Into<String>, space: Space, memory_bytes: u64) -> Self {
        Self { name: name.into(), space, memory_bytes, memory_speed: None, host_speed: None }
    }
}

/// How bytes get from one device to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// The destination reads the source's memory in one step.
    Direct,
    /// The bytes pass through pinned host memory, in pieces.
    Staged,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Staged => "staged",
        })
    }
}

/// The devices of a runtime, in the order of their indices, and their links.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    devices: Vec<DeviceInfo>,
    links: BTreeMap<(usize, usize), Option<Speed>>,
    switches: Vec<(Range<usize>, Option<Speed>)>,
}

impl Topology {
    /// Adds a device with no links, and returns its index.
    pub fn add_device(&mut self, device: DeviceInfo) -> usize {
        self.devices.push(device);
        self.devices.len() - 1
    }

    /// States that device `to` can read the memory of device `from`. A link has one direction,
    /// and stands above any switch between the two.
    ///
    /// # Panics
    /// If either is not a device of this topology.
    pub fn add_link(&mut self, from: usize, to: usize, speed: Option<Speed>) {
        assert!(from.max(to) < self.devices.len(), "link {from} to {to} names an unknown device");
        self.links.insert((from, to), speed);
    }

    /// Links each of these devices to each other, in both directions.
    ///
    /// # Panics
    /// If one is not a device of this topology.
    pub fn add_switch(&mut self, devices: Range<usize>, speed: Option<Speed>) {
        assert!(devices.end <= self.devices.len(), "switch {devices:?} names an unknown device");
        self.switches.push((devices, speed));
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

    /// The devices, by index.
    pub fn devices(&self) -> &[DeviceInfo] {
        &self.devices
    }

    /// The route of a copy from device `from` to device `to`.
    ///
    /// # Panics
    /// If either is not a device of this topology.
    pub fn route(&self, from: usize, to: usize) -> Route {
        let on_host = [from, to].map(|index| self.devices[index].space == Space::Host);
        if from == to || on_host == [true, true] || self.link(from, to).is_some() {
            Route::Direct
        } else {
            Route::Staged
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_linked_gpus_and_host_devices_copy_directly() {
        let mut topology = Topology::default();
        for space in [Space::Gpu(0), Space::Gpu(1), Space::Host, Space::Host] {
            topology.add_device(DeviceInfo::new("device", space, 1));
        }
        topology.add_link(0, 1, None);
        let routes = [(0, 0), (0, 1), (2, 3), (1, 0), (0, 2)].map(|(a, b)| topology.route(a, b));
        use Route::{Direct, Staged};
        assert_eq!(routes, [Direct, Direct, Direct, Staged, Staged]);
    }
}
