//! What one rank does in the tests of groups. The same code runs on threads and in processes.

use std::fmt::Debug;

use fencework::{
    Buffer, Element, Fence, Group, Message, Reducible, Reduction, Result, Runtime, View, bf16, f16,
};

use crate::{assert_fails, kernels};

fn get<T: Element>(view: &View<T>) -> Result<Vec<T>> {
    view.read()?.wait()
}

/// The sum of each rank's `term`.
pub fn sum_of(group: &Group, term: u64) -> Result<u64> {
    let mut data = group.device().full(term, 1)?;
    group.all_reduce(&mut data, Reduction::Sum)?;
    Ok(get(&data)?[0])
}

/// Each collective, in place and not, on a range of `len` elements, against a serial reference.
pub fn every_collective(group: &Group, len: usize) -> Result<()> {
    let (device, rank, size) = (group.device(), group.rank(), group.size());
    let of_one = |index: usize, rank: usize| (index * 100 + rank + 1) as u64;
    let of = |rank: usize| Vec::from_iter((0..len).map(|index| of_one(index, rank)));
    let sums = Vec::from_iter(
        (0..len).map(|index| (0..size).map(|rank| of_one(index, rank)).sum::<u64>()),
    );
    let (root, share, own) = (len % size, group.share(len, rank), of(rank));
    let gathered =
        Vec::from_iter((0..size).flat_map(|rank| of(rank)[group.share(len, rank)].to_vec()));
    let dealt = Vec::from_iter((0..size).flat_map(|rank| of(rank)[share.clone()].to_vec()));

    // The elements on either side of the range must stay as they are.
    let in_place = |expected: &[u64], call: &dyn Fn(&mut View<u64>) -> Result<_>| {
        let mut padded = device.upload([&[7], &own[..], &[7]].concat())?;
        call(&mut padded.slice_mut(1..1 + len)?)?;
        get(&padded).map(|found| {
            assert!(
                found == [&[7], expected, &[7]].concat(),
                "rank {rank} of {size}, {len} elements"
            )
        })
    };
    in_place(&sums, &|data| group.all_reduce(data, Reduction::Sum))?;
    in_place(if rank == root { &sums } else { &own }, &|data| {
        group.reduce(data, Reduction::Sum, root)
    })?;
    in_place(&of(root), &|data| group.broadcast(data, root))?;
    in_place(&gathered, &|data| group.all_gather(data))?;
    let scattered = [&own[..share.start], &sums[share.clone()], &own[share.end..]].concat();
    in_place(&scattered, &|data| group.reduce_scatter(data, Reduction::Sum))?;
    if len.is_multiple_of(size) {
        in_place(&dealt, &|data| group.all_to_all(data))?;
    }

    let apart = |source: &[u64],
                 expected: &[u64],
                 call: &dyn Fn(&View<u64>, &mut View<u64>) -> Result<_>| {
        let mut target = device.alloc(expected.len())?;
        call(&device.upload(source)?, &mut target)?;
        get(&target)
            .map(|found| assert!(found == expected, "rank {rank} of {size}, {len} elements"))
    };
    apart(&own, &sums, &|source, target| group.all_reduce_into(source, target, Reduction::Sum))?;
    apart(&own, if rank == root { &sums } else { &[] }, &|source, target| {
        group.reduce_into(source, target, Reduction::Sum, root)
    })?;
    apart(&own, &of(root), &|source, target| group.broadcast_into(source, target, root))?;
    apart(&own[share.clone()], &gathered, &|source, target| group.all_gather_into(source, target))?;
    apart(&own, &sums[share], &|source, target| {
        group.reduce_scatter_into(source, target, Reduction::Sum)
    })?;
    apart(&own, &dealt, &|source, target| group.all_to_all_into(source, target))?;
    apart(&own, &of((rank + size - 1) % size), &|source, target| {
        group.exchange([
            Message::send(source, (rank + 1) % size),
            Message::receive(target, (rank + size - 1) % size),
        ])
    })?;
    group.barrier()?.wait()
}

/// Each reduction of each type, among up to four ranks, for which every result is exact.
pub fn every_reduction(group: &Group) -> Result<()> {
    fn check<T: Reducible + PartialEq + Debug>(group: &Group, from: fn(f64) -> T) -> Result<()> {
        let terms = || (1..=group.size()).map(|term| term as f64);
        let (size, sum) = (group.size() as f64, terms().sum::<f64>());
        use Reduction::*;
        for (reduction, expected) in
            [(Sum, sum), (Product, terms().product()), (Max, size), (Min, 1.0), (Avg, sum / size)]
        {
            let mut data = group.device().full(from(group.rank() as f64 + 1.0), 3)?;
            group.all_reduce(&mut data, reduction)?;
            assert_eq!(get(&data)?, [from(expected); 3], "{reduction:?}");
        }
        Ok(())
    }
    macro_rules! each {
        ($($type:ty),*) => {$(check(group, |value| value as $type)?;)*};
    }
    let (mut bytes, mut halves) =
        (group.device().full(200u8, 64)?, group.device().full(f16::from_f32(32768.0), 64)?);
    group
        .all_reduce(&mut bytes, Reduction::Sum)
        .and(group.all_reduce(&mut halves, Reduction::Avg))?;
    assert_eq!(get(&bytes)?, [(200 * group.size()) as u8; 64], "integers wrap");
    group.device().fill(200, &mut bytes).and(group.all_reduce(&mut bytes, Reduction::Avg))?;
    assert_eq!(
        get(&bytes)?,
        [(200 * group.size() % 256 / group.size()) as u8; 64],
        "they wrap in an average too"
    );
    assert!(get(&halves)?.iter().all(|half| half.is_finite()), "an average does not overflow");
    each!(i8, u8, i32, u32, i64, u64, f32);
    check(group, f16::from_f64).and(check(group, bf16::from_f64)).and(check(group, |value| value))
}

/// Rank 0 differs from the others, of which there are at least two, in each field in turn. Then one
/// rank's input fails. The group goes on working.
pub fn disagreements(group: &Group) -> Result<()> {
    let (device, is_odd) = (group.device(), group.rank() == 0);
    let data = |len| device.full(1u64, len);
    let count = group.all_reduce(&mut data(if is_odd { 6 } else { 4 })?, Reduction::Sum)?;
    assert_fails!(count.wait(), RankMismatch, "collective ", "count is 6 on rank 0");
    let element = match is_odd {
        true => group.all_reduce(&mut device.full(1f64, 4)?, Reduction::Sum)?,
        false => group.all_reduce(&mut data(4)?, Reduction::Sum)?,
    };
    assert_fails!(element.wait(), RankMismatch, "type is f64 (8 B) on rank 0");
    let root = group.broadcast(&mut data(4)?, is_odd.into())?;
    assert_fails!(root.wait(), RankMismatch, "root is 1 on rank 0");
    let operation = if is_odd { group.barrier()? } else { group.all_gather(&mut data(4)?)? };
    assert_fails!(operation.wait(), RankMismatch, "operation is barrier on rank 0");

    let mut input = data(4)?;
    if is_odd {
        kernels::closure(&device, &mut input, || Err("planted".into()))?;
    }
    group.all_reduce(&mut input, Reduction::Sum)?;
    assert!(get(&input).is_err_and(|error| error.to_string().contains("planted")));
    every_collective(group, 5)
}

/// A rank sends itself more than it receives, and then less, and then sends with no receive. Nothing around
/// the receive is written, and the group goes on working.
pub fn messages_to_oneself(group: &Group) -> Result<()> {
    let device = group.device();
    let rank = group.rank();
    let source = device.full(1u64, 1024)?;
    for sent in [1024, 1] {
        let mut target = device.full(7u64, 1024)?;
        let fence = group.exchange([
            Message::send(&source.slice(..sent)?, rank),
            Message::receive(&mut target.slice_mut(..2)?, rank),
        ])?;
        assert_fails!(fence.wait(), RankMismatch, "count");
        assert_eq!(get(&target.slice(2..)?)?, [7; 1022]);
    }
    assert_fails!(group.send(&source, rank)?.wait(), RankMismatch, "to itself");
    let mut target = device.alloc::<u64>(1024)?;
    group.exchange([Message::receive(&mut target, rank), Message::send(&source, rank)])?;
    assert_eq!(get(&target)?, [1; 1024]);
    Ok(())
}

/// On two ranks, a call of `ranks` leaves something unanswered, and the next does the same thing properly.
/// With `has_subgroups` that is a message and a subgroup too, and otherwise only a collective.
pub fn leftovers(runtime: &Runtime, has_subgroups: bool) -> Result<()> {
    type Operation = fn(&Group, &mut View<u64>) -> Result<Fence>;
    let operations: [(Operation, u64); 3] = [
        (|world, data| world.all_reduce(data, Reduction::Sum), 2),
        (|world, data| world.subgroup(&[0, 1])?.all_reduce(data, Reduction::Sum), 2),
        (
            |world, data| match world.rank() {
                0 => world.send(data, 1),
                _ => world.receive(data, 0),
            },
            1,
        ),
    ];
    for &(operation, expected) in &operations[..if has_subgroups { 3 } else { 1 }] {
        let left = runtime.ranks(|world| {
            let mut data = world.device().full(100, 1 << 14)?;
            (world.rank() == 0).then(|| operation(&world, &mut data)).transpose()
        })?;
        runtime.ranks(|world| {
            let mut data = world.device().full(1, 1 << 14)?;
            operation(&world, &mut data)?.wait()?;
            assert!(get(&data)? == [expected; 1 << 14]);
            Ok(())
        })?;
        for fence in left.into_iter().flatten() {
            assert_fails!(fence.wait(), Aborted, "aborted, since");
        }
    }
    Ok(())
}

/// A device of this capacity has room for one large buffer, and not for two.
pub const FULL_CAPACITY: u64 = 6 << 20;
const LARGE_LEN: usize = 1 << 20;

/// All-reduces a new large buffer.
pub fn reduce_large(group: &Group) -> Result<Fence> {
    group.all_reduce(&mut group.device().full(1u32, LARGE_LEN)?, Reduction::Sum)
}

/// Sends rank 1 a large buffer and drops it. On a full device, the all-reduce that follows needs its memory.
pub fn send_and_reduce_in_its_memory(group: &Group) -> Result<Fence> {
    group.send(&group.device().full(1u32, LARGE_LEN)?, 1)?;
    reduce_large(group)
}

/// Receives that buffer from rank 0.
pub fn receive_large(group: &Group) -> Result<Fence> {
    group.receive(&mut group.device().alloc::<u32>(LARGE_LEN)?, 0)
}

/// One forward, one backward, through the ranks of `stages`. Returns the sum of the gradients that
/// this stage has seen. A stage adds one on the way forward, and one on the way back.
pub fn one_forward_one_backward(stages: &Group, batches: &[u64]) -> Result<Buffer<u64>> {
    let (device, rank, size) = (stages.device(), stages.rank(), stages.size());
    let (before, after) = (rank.checked_sub(1), Some(rank + 1).filter(|&after| after < size));
    let plus_one = |source: &View<u64>| {
        let mut target = device.alloc(1)?;
        kernels::offset(&device, 1, source, &mut target).map(|_| target)
    };
    // With one peer: sends what there is to send, and receives if something is due.
    let trade = |peer: usize, sent: Option<&Buffer<u64>>, is_due: bool| {
        let mut got = is_due.then(|| device.alloc::<u64>(1)).transpose()?;
        let receive = got.as_mut().map(|got| Message::receive(got, peer));
        stages.exchange(sent.map(|sent| Message::send(sent, peer)).into_iter().chain(receive))?;
        Ok::<_, fencework::Error>(got)
    };
    let (mut total, mut owed, ahead) = (device.zeros(1)?, None, size - 1 - rank);
    for turn in 0..batches.len() + ahead {
        let input = match before {
            Some(before) => trade(before, owed.take().as_ref(), turn < batches.len())?,
            None => batches.get(turn).map(|&batch| device.full(batch, 1)).transpose()?,
        };
        let output = input.map(|input| plus_one(&input)).transpose()?;
        let gradient = match after {
            Some(after) => trade(after, output.as_ref(), turn >= ahead)?,
            None => output,
        };
        if let Some(gradient) = gradient {
            kernels::add(&device, &gradient, &mut total)?;
            owed = Some(plus_one(&gradient)?);
        }
    }
    before.map(|before| trade(before, owed.as_ref(), false)).transpose()?;
    Ok(total)
}

/// On four ranks: a pipeline of four stages, and then two stages by two replicas.
pub fn pipelines(world: &Group) -> Result<()> {
    let rank = world.rank();
    let total = one_forward_one_backward(world, &[10, 20, 30, 40, 50, 60])?;
    assert_eq!(get(&total)?, [210 + 6 * (7 - rank as u64)]);

    let (replica, stage) = (rank / 2, rank % 2);
    let stages = world.subgroup(&[2 * replica, 2 * replica + 1])?;
    let replicas = world.subgroup(&[stage, stage + 2])?;
    let mut total = one_forward_one_backward(&stages, &[100 * replica as u64; 3])?;
    replicas.all_reduce(&mut total, Reduction::Sum)?;
    assert_eq!(get(&total)?, [300 + 6 * (3 - stage as u64)]);
    Ok(())
}

/// How many all-reduces of so many bytes a benchmark's run makes.
pub fn timed_calls(bytes: usize) -> u64 {
    ((256 << 20) / bytes.max(1) as u64).clamp(4, 5000)
}
