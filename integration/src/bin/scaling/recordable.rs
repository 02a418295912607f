//! Cases that run eagerly, and that a graph can hold too.

use fencework::Reduction::Sum;
use fencework::{Buffer, Fence, Message, Result};
use fencework_integration::kernels::{add, offset, set};

use crate::{Bench, Case, Cells};

pub const CASES: &[(&str, Case)] = &[
    ("kernels in a chain", kernels),
    ("one closure with many buffers", one_closure),
    ("buffers that are dropped at once", dropped_buffers),
    ("buffers that all live", live_buffers),
    ("constants with labels", constants),
    ("slices of one buffer", slices),
    ("split and join", split_and_join),
    ("reads", reads),
    ("offload and prefetch", offloads),
    ("copies to and fro", copies),
    ("all-reduce, then copies to and fro", copies_after_all_reduce),
    ("all-reduce, then fetches to and fro", fetches_after_all_reduce),
    ("all-reduce, then independent fetches", independent_fetches_after_all_reduce),
    ("collectives", collectives),
    ("messages", messages),
    ("live streams that read one buffer", streams),
    ("invocations", invocations),
    ("a long invocation after another", long_invocations),
    ("each operation after all before it", after_all_before),
    ("signals", signals),
    ("kept values", kept_values),
];

fn kernels(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    for value in 0..bench.size as u64 {
        set(bench.near, value, &mut cells.near)?;
    }
    Ok(())
}

fn one_closure(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let mut buffers = many_buffers(bench)?;
    bench.near.host(&mut buffers, |buffers| drop(buffers)).map(drop)
}

pub fn many_buffers(bench: &Bench<'_>) -> Result<Vec<Buffer<u64>>> {
    (0..bench.size).map(|_| bench.near.zeros(1)).collect()
}

fn dropped_buffers(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    for round in 0..bench.size {
        bench.near.zeros::<u64>(1 + round % 200)?;
    }
    Ok(())
}

fn live_buffers(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    for buffer in many_buffers(bench)? {
        add(bench.near, &buffer, &mut cells.near)?;
    }
    Ok(())
}

fn constants(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    for value in 0..bench.size as u64 {
        let constant = bench.near.constant(&[value])?;
        constant.set_label(format!("constant {value}"));
        add(bench.near, &constant, &mut cells.near)?;
    }
    Ok(())
}

fn slices(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    for mut slice in cells.wide.chunks_mut(1)? {
        bench.near.fill(1, &mut slice)?;
    }
    bench.far.fetch(&cells.wide).map(drop)
}

fn split_and_join(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let mut parts = bench.near.alloc::<u64>(bench.size)?.split(vec![1; bench.size])?;
    for part in &mut parts {
        bench.near.fill(1, part)?;
    }
    let whole = Buffer::join(parts)?;
    bench.near.fetch(&whole).map(drop)
}

fn reads(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    for _ in 0..bench.size {
        drop(cells.near.read()?);
    }
    Ok(())
}

fn offloads(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let mut parked = Vec::new();
    for _ in 0..bench.size {
        parked.push(bench.near.zeros::<u64>(1)?.offload()?);
    }
    for buffer in parked.into_iter().rev() {
        buffer.prefetch()?;
    }
    Ok(())
}

fn copies(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    for _ in 0..bench.size / 2 {
        bench.far.copy(&cells.near, &mut cells.far)?;
        bench.near.copy(&cells.far, &mut cells.near)?;
    }
    Ok(())
}

fn all_reduce(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    bench.world[0].all_reduce(&mut cells.near, Sum)?;
    bench.world[1].all_reduce(&mut cells.far, Sum).map(drop)
}

fn copies_after_all_reduce(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    all_reduce(bench, cells)?;
    copies(bench, cells)
}

fn fetches_after_all_reduce(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    all_reduce(bench, cells)?;
    let mut value = bench.near.fetch(&cells.near)?;
    for _ in 0..bench.size / 2 {
        let far = bench.far.fetch(&value)?;
        value = bench.near.fetch(&far)?;
    }
    Ok(())
}

fn independent_fetches_after_all_reduce(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    all_reduce(bench, cells)?;
    for _ in 0..bench.size {
        let fetched = bench.near.fetch(&cells.far)?;
        add(bench.near, &fetched, &mut cells.near)?;
    }
    Ok(())
}

fn collectives(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    (0..bench.size).try_for_each(|_| all_reduce(bench, cells))
}

fn messages(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    for _ in 0..bench.size / 2 {
        bench.world[0].send(&cells.near, 1)?;
        bench.world[1].receive(&mut cells.far, 0)?;
    }
    let parts = Vec::from_iter(cells.wide.chunks(2)?);
    bench.world[0].exchange(parts.iter().map(|part| Message::send(part, 1)))?;
    let mut target = bench.far.alloc::<u64>(bench.size)?;
    let mut parts = Vec::from_iter(target.chunks_mut(2)?);
    bench.world[1].exchange(parts.iter_mut().map(|part| Message::receive(part, 0))).map(drop)
}

fn streams(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let mut results = Vec::new();
    for _ in 0..bench.size {
        let stream = bench.near.stream()?;
        let mut result = bench.near.alloc(1)?;
        offset(&stream, 1, &cells.near, &mut result)?;
        results.push((stream, result));
    }
    for (_, result) in &results {
        add(bench.near, result, &mut cells.near)?;
    }
    Ok(())
}

fn invocations(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let mut last = Fence::default();
    for _ in 0..bench.size {
        last = bench.runtime.invoke_after("one", last, || set(bench.near, 1, &mut cells.near))?.1;
    }
    Ok(())
}

fn long_invocations(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let (_, first) = bench.runtime.invoke("first", || copies(bench, cells))?;
    bench.runtime.invoke_after("second", first, || copies(bench, cells)).map(drop)
}

fn after_all_before(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let mut all = Fence::default();
    for _ in 0..bench.size {
        let next = set(&bench.near.after(&all), 1, &mut cells.near)?;
        all = Fence::all([all, next]);
    }
    Ok(())
}

fn signals(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let semaphore = bench.runtime.semaphore(0);
    for value in 1..=bench.size as u64 {
        set(&bench.far.after(semaphore.at(value)), value, &mut cells.far)?;
    }
    for value in 1..=bench.size as u64 {
        bench.near.signal(&semaphore, value)?;
    }
    Ok(())
}

fn kept_values(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    for value in 0..bench.size as u64 {
        set(&bench.near.keep(vec![value]), value, &mut cells.near)?;
    }
    Ok(())
}
