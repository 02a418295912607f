//! Cases that no graph can hold.

use fencework::batch::{Column, Pipeline};
use fencework::packing::{Lifetime, pack};
use fencework::{Fence, MemoryKind, Result, Semaphore};
use fencework_integration::kernels::{offset, set};

use crate::recordable::many_buffers;
use crate::{Bench, Case, Cells};

pub const CASES: &[(&str, Case)] = &[
    ("uploads", uploads),
    ("mappings that all live", mappings),
    ("registered buffers that all live", registrations),
    ("borrows", borrows),
    ("a checkpoint's parts, and their loads", checkpoint),
    ("a feed's batches", feed),
    ("a pipeline's chunks", pipeline_chunks),
    ("a pipeline's stages", pipeline_stages),
    ("a pipeline's batches, all held at once", pipeline_batches),
    ("trims among live buffers", trims),
    ("OutOfMemory among live buffers", refusals),
    ("failures", failures),
    ("cancellations", cancellations),
    ("a stream for each job, behind one semaphore", jobs_behind_one_semaphore),
    ("a stream and a semaphore for each job", jobs_behind_own_semaphores),
    ("one stream behind many semaphores", one_stream_behind_many_semaphores),
    ("Fence::all, folded over pending fences", folded_all),
    ("Fence::any, folded over pending fences", folded_any),
    ("Fence::any of Fence::all, nested", nested_choices),
    ("live subgroups", subgroups),
    ("packing long and brief lifetimes", packing),
];

fn uploads(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    for value in 0..bench.size as u64 {
        bench.near.write(&[value], &mut cells.near)?;
    }
    Ok(())
}

fn mappings(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let pinned = bench.near.fetch_in(MemoryKind::Pinned, &cells.wide)?;
    let parts = Vec::from_iter(pinned.chunks(1)?);
    let mappings = parts.iter().map(|part| part.map()).collect::<Result<Vec<_>>>()?;
    mappings.into_iter().map(|mapping| mapping.wait()).collect::<Result<Vec<_>>>().map(drop)
}

fn registrations(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let mut buffers = Vec::new();
    for value in 0..bench.size as u64 {
        buffers.push(bench.near.register(vec![value])?);
    }
    Ok(())
}

fn borrows(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let mut elements = vec![0u64; bench.size];
    bench.near.borrow_host(&mut elements, |view| {
        view.chunks_mut(1)?.try_for_each(|mut part| bench.near.fill(1, &mut part).map(drop))
    })?;
    for element in elements.chunks_mut(1) {
        bench.near.borrow_host(element, |view| bench.near.fill(2, view))?;
    }
    Ok(())
}

fn checkpoint(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let path = bench.folder.join("checkpoint");
    let mut checkpoint = bench.near.checkpoint(&path)?;
    let parts = cells.wide.chunks(1)?;
    let offsets = parts.map(|part| checkpoint.add(&part)).collect::<Result<Vec<_>>>()?;
    checkpoint.commit()?.wait()?;
    for (offset, mut part) in offsets.into_iter().zip(cells.wide.chunks_mut(1)?) {
        bench.near.load(&path, offset, &mut part)?;
    }
    Ok(())
}

fn feed(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let (mut feeder, batches) = bench.near.feed::<u64>(1, bench.size)?;
    for _ in 0..bench.size {
        feeder.send(|batch| Ok(batch.len()))?;
    }
    batches.take(bench.size).try_for_each(|batch| batch.map(drop))
}

fn pipeline_chunks(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let input = Column::<u64>::new(1);
    let output = Column::<u64>::new(1);
    let mut pipeline = Pipeline::new(bench.runtime, input, output)
        .stage(input, output, |chunk, input, output| offset(chunk, 1, input, output))?
        .chunk_rows(1);
    pipeline.run(vec![0; bench.size])?.wait().map(drop)
}

fn pipeline_batches(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let column = Column::<u64>::new(1);
    let mut pipeline = Pipeline::new(bench.runtime, column, column).depth(bench.size);
    pipeline.run_iter(vec![vec![0]; bench.size]).try_for_each(|results| results.map(drop))
}

/// A stage takes far more than any other call, so there is one for every ten units of the size.
fn pipeline_stages(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let columns = Vec::from_iter((0..bench.size / 10 + 2).map(|_| Column::<u64>::new(1)));
    let mut pipeline = Pipeline::new(bench.runtime, columns[0], columns[columns.len() - 1]);
    for &[from, to] in columns.array_windows() {
        pipeline = pipeline.stage(from, to, |chunk, from, to| offset(chunk, 1, from, to))?;
    }
    pipeline.fixed(1).run(vec![0; 10])?.wait().map(drop)
}

fn trims(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    for buffer in many_buffers(bench)? {
        drop(buffer);
        bench.near.trim()?;
    }
    Ok(())
}

fn refusals(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let _live = many_buffers(bench)?;
    let capacity = bench.near.memory().capacity as usize;
    for _ in 0..bench.size {
        assert!(bench.near.alloc::<u8>(capacity).is_err(), "it fits beside the live buffers");
    }
    Ok(())
}

/// Takes each failure, which `shutdown` would otherwise return.
fn wait_for_failures(fences: Vec<Fence>) {
    for fence in fences {
        assert!(fence.wait().is_err(), "it has succeeded");
    }
}

fn failures(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let mut fences = Vec::new();
    for mut part in cells.wide.chunks_mut(1)? {
        fences.push(bench.near.try_host(&mut part, |_| Err("planted".into()))?);
    }
    wait_for_failures(fences);
    Ok(())
}

fn cancellations(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let gate = bench.runtime.semaphore(0);
    let held = bench.near.after(gate.at(1));
    let mut fences = Vec::new();
    for _ in 0..bench.size {
        let fence = set(&held, 1, &mut cells.near)?;
        fence.cancel();
        fences.push(fence);
    }
    gate.signal(1)?;
    wait_for_failures(fences);
    Ok(())
}

fn start_job(bench: &Bench<'_>, gate: &Semaphore) -> Result<()> {
    bench.near.stream()?.after(gate.at(1)).zeros::<u8>(256).map(drop)
}

fn jobs_behind_one_semaphore(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let gate = bench.runtime.semaphore(0);
    (0..bench.size).try_for_each(|_| start_job(bench, &gate))?;
    gate.signal(1)
}

/// Gives `submit` one new semaphore after another, and then signals them all.
fn with_semaphores(bench: &Bench<'_>, submit: impl FnMut(&Semaphore) -> Result<()>) -> Result<()> {
    let gates = Vec::from_iter((0..bench.size).map(|_| bench.runtime.semaphore(0)));
    gates.iter().try_for_each(submit)?;
    gates.iter().try_for_each(|gate| gate.signal(1))
}

fn jobs_behind_own_semaphores(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    with_semaphores(bench, |gate| start_job(bench, gate))
}

fn one_stream_behind_many_semaphores(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    with_semaphores(bench, |gate| set(&bench.near.after(gate.at(1)), 1, &mut cells.near).map(drop))
}

/// Combines a fence with each of many pending ones in turn, and then waits for it.
fn fold(bench: &Bench<'_>, combine: impl Fn(Fence, Fence) -> Fence) -> Result<()> {
    let first = bench.runtime.semaphore(0);
    let mut fence = first.at(1);
    with_semaphores(bench, |gate| {
        fence = combine(std::mem::take(&mut fence), gate.at(1));
        Ok(())
    })?;
    first.signal(1)?;
    fence.wait()
}

fn folded_all(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    fold(bench, |fence, next| Fence::all([fence, next]))
}

fn folded_any(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    fold(bench, |fence, next| Fence::any([fence, next]))
}

fn nested_choices(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let other = bench.runtime.semaphore(0);
    fold(bench, |fence, next| {
        Fence::any([Fence::all([&fence, &next]), Fence::all([fence, other.at(1)])])
    })
}

fn subgroups(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let mut groups = Vec::new();
    for _ in 0..bench.size {
        for rank in bench.world {
            let group = rank.subgroup(&[0, 1])?;
            group.barrier()?;
            groups.push(group);
        }
    }
    Ok(())
}

/// The planner is quick, so it gets ten buffers for each unit of the size.
fn packing(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let count = 10 * bench.size as u64;
    let lifetimes = (0..count).map(|index| match index % 2 {
        0 => Lifetime { time: index..count, bytes: 1000 + index },
        _ => Lifetime { time: index..index + 1, bytes: 64 },
    });
    pack(&Vec::from_iter(lifetimes)).map(drop)
}
