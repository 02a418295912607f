//! Parts, casts and sharing.

use fencework::{Slice, SliceMut};

use crate::prelude::*;

on_every_backend!(
    owned_parts_are_used_alone_and_as_a_whole,
    a_refused_split_or_join_loses_nothing,
    casts_see_the_same_bytes,
    buffers_outlive_their_runtime_handle,
);

fn owned_parts_are_used_alone_and_as_a_whole(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut parts = device.alloc::<u64>(6)?.split([1, 0, 3, 2])?;
    for (value, part) in (1..).zip(&mut parts) {
        set(&device.stream()?, value, part)?;
    }
    add(&device, &device.full(10, 6)?, &mut SliceMut::join(&mut parts)?)?;
    assert_eq!(get(&Slice::join(&parts[2..])?), [13, 13, 13, 14, 14]);
    let last = parts.pop().unwrap();
    assert_eq!(get(&Buffer::join(parts)?), [11, 13, 13, 13]);
    assert_eq!((device.memory().live, get(&last)), (256, vec![14, 14]));
    drop(last);
    assert_eq!(device.memory().live, 0);
    rt.shutdown()
}

fn a_refused_split_or_join_loses_nothing(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let refused = device.upload(&[1u8, 2, 3])?.split([2, usize::MAX]).unwrap_err();
    let mut parts = refused.value.split([1, 1, 1])?;
    parts.swap(0, 1);
    assert_fails!(Slice::join(&parts), InvalidUse, "neighbouring");
    assert_fails!(Slice::join([&parts[2], &device.zeros(1)?]), InvalidUse);
    assert_fails!(Slice::join(&parts[..0]), InvalidUse, "no parts");
    let parts = Buffer::join(parts).unwrap_err().value;
    assert_eq!(parts.iter().flat_map(|part| get(part)).collect::<Vec<_>>(), [2, 1, 3]);
    rt.shutdown()
}

fn casts_see_the_same_bytes(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut bytes = device.zeros::<u8>(12)?;
    device.fill(1.0f32, bytes.slice_mut(4..8)?.cast_mut()?)?;
    assert_eq!(get(bytes.cast::<u32>()?), [0, 1.0f32.to_bits(), 0]);
    assert_fails!(bytes.cast::<u64>(), LengthMismatch, "12 bytes", "u64");
    assert_fails!(bytes.slice(2..6)?.cast::<u32>(), InvalidUse, "aligned");
    assert_eq!(get(&bytes.into_cast::<f32>()?), [0.0, 1.0, 0.0]);
    assert_eq!(device.memory().live, 0);
    rt.shutdown()
}

fn buffers_outlive_their_runtime_handle(lab: &Lab) -> Result<()> {
    let x = lab.start::<1>()?.1[0].full(4u32, 2)?;
    let device = x.device();
    assert_eq!(get(&device.fetch(&x)?), [4, 4]);
    drop(x);
    Ok(())
}
