//! Cases that record graphs themselves.

use fencework::{Graph, Result};
use fencework_integration::kernels::{add, set};

use crate::recordable::many_buffers;
use crate::{Bench, Case, Cells};

pub const CASES: &[(&str, Case)] = &[
    ("a graph's arguments", arguments),
    ("a graph's variables", variables),
    ("a graph's results, and its picture", results),
    ("replays", replays),
    ("replays inside a recording", nested_replays),
    ("graphs that share memory", sharing),
    ("instances of a graph", instances),
];

fn arguments(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let mut buffers = many_buffers(bench)?;
    let mut graph = bench.runtime.record("arguments", &mut buffers, |buffers| {
        buffers.iter_mut().try_for_each(|buffer| set(bench.near, 1, buffer).map(drop))
    })?;
    graph.replay(&mut buffers).map(drop)
}

fn variables(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let values = vec![1u64; bench.size];
    let example = (&mut cells.near, values.clone());
    let mut graph = bench.runtime.record("variables", example, |(cell, values)| {
        for value in values {
            set(bench.near, value.map(|value| value + 1), cell)?;
        }
        Ok(())
    })?;
    graph.replay((&mut cells.near, values)).map(drop)
}

fn results(bench: &Bench<'_>, _: &mut Cells) -> Result<()> {
    let mut graph = bench.runtime.record("results", (), |()| {
        let buffers = many_buffers(bench)?;
        let reads = buffers.iter().map(|buffer| buffer.read()).collect::<Result<Vec<_>>>()?;
        Ok((buffers, reads))
    })?;
    std::hint::black_box(graph.to_dot());
    graph.replay(()).map(drop)
}

fn small_graph(bench: &Bench<'_>, cells: &mut Cells) -> Result<Graph> {
    bench.runtime.record("small", &mut cells.near, |cell| {
        let term = bench.near.full(1, 1)?;
        add(bench.near, &term, cell).map(drop)
    })
}

fn replays(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let mut graph = small_graph(bench, cells)?;
    (0..bench.size).try_for_each(|_| graph.replay(&mut cells.near).map(drop))
}

fn nested_replays(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let mut inner = small_graph(bench, cells)?;
    let mut outer = bench.runtime.record("outer", &mut cells.near, |cell| {
        (0..bench.size).try_for_each(|_| inner.replay(&mut *cell).map(drop))
    })?;
    outer.replay(&mut cells.near).map(drop)
}

fn sharing(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let mut first = small_graph(bench, cells)?;
    for _ in 0..bench.size {
        first.share_memory(&small_graph(bench, cells)?)?;
        first.replay(&mut cells.near)?;
    }
    Ok(())
}

fn instances(bench: &Bench<'_>, cells: &mut Cells) -> Result<()> {
    let graph = small_graph(bench, cells)?;
    let mut instances = (0..bench.size).map(|_| graph.instance()).collect::<Result<Vec<_>>>()?;
    instances.iter_mut().try_for_each(|instance| instance.replay(&mut cells.near).map(drop))
}
