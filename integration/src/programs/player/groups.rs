//! Forming groups, and copies that go through one.

use std::sync::Mutex;

use fencework::{Buffer, Fence, Group, Reduction, Result, Runtime, View};

/// Every rank of a new group of these devices.
pub(super) fn subgroup(runtime: &Runtime, devices: &[usize]) -> Result<Vec<Group>> {
    // Groups of the same devices are told apart by their order, so one thread must form all ranks of each.
    static FORMING: Mutex<()> = Mutex::new(());
    let _turn = FORMING.lock();
    let world = runtime.world()?;
    devices.iter().map(|&device| world[device].subgroup(devices)).collect()
}

pub(super) fn pair(runtime: &Runtime, devices: [usize; 2]) -> Result<[Group; 2]> {
    Ok(subgroup(runtime, &devices)?.try_into().expect("each device has a rank"))
}

/// A copy of `data`, to which the first rank adds only zeros.
pub(super) fn there_and_back(
    [near, far]: &[Group; 2],
    mut data: Buffer<u64>,
) -> Result<Buffer<u64>> {
    let mut away = far.device().alloc::<u64>(data.len())?;
    let mut back = near.device().zeros(data.len())?;
    far.broadcast(&mut away, 0)?;
    near.broadcast(&mut data, 0)?;
    drop(data);
    near.all_reduce(&mut back, Reduction::Sum)?;
    far.all_reduce(&mut away, Reduction::Sum).map(|_| back)
}

/// A copy between two devices' own memories, as a message or a broadcast.
pub(super) fn carried_copy(
    runtime: &Runtime,
    after: &Fence,
    source: &View<u64>,
    target: &mut View<u64>,
) -> Result<Fence> {
    let [from, to] = pair(runtime, [source.device().index(), target.device().index()])?;
    let to = to.after(after);
    // The source's rank goes first, since only it can be refused.
    if source.len().is_multiple_of(2) {
        return from.send(source, 1).and_then(|_| to.receive(target, 0));
    }
    from.broadcast_into(source, &mut from.device().alloc(source.len())?, 0)?;
    to.broadcast(target, 0)
}
