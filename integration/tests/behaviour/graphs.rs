//! A replay does what the eager code does, with the replay's own buffers and values.

use fastrand::Rng;
use fencework::{Device, Variable, holds_buffers};

use crate::prelude::*;

on_every_backend!(
    random_functions_replay_as_they_run,
    a_replay_takes_other_buffers_and_values,
    a_graph_returns_its_own_input,
    results_outlive_later_replays_and_the_graph,
    zeros_and_constants_are_the_same_at_every_replay,
    closures_take_variables,
    joined_parts_are_one_argument,
    a_graph_replays_inside_another,
    fences_are_arguments_and_results,
    a_replay_follows_its_queue,
    a_failure_names_its_node_and_passes,
    a_long_invocation_passes_on_its_order_and_failure,
    a_wait_keeps_the_failures_of_its_whole_fence,
);

struct State {
    cells: Vec<Buffer<u64>>,
    shared: Arc<Buffer<u64>>,
}

holds_buffers!(State { cells, shared });

/// The same operations for the same seed, on any of the queues, with temporaries of every kind.
fn random_function(
    seed: u64,
    queues: &[Queue],
    state: &mut State,
    salt: Variable<u64>,
) -> Result<Vec<Buffer<u64>>> {
    let (mut random, mut made) = (Rng::with_seed(seed), Vec::<Buffer<u64>>::new());
    for round in 0..random.u64(1..60) {
        let pick = random.usize(..made.len() + state.cells.len() + 1);
        let source = made.iter().chain(&state.cells).nth(pick).unwrap_or(&state.shared);
        let mut queue = &queues[random.usize(..queues.len())];
        if random.bool() {
            queue = queues
                .iter()
                .find(|queue| queue.device() == source.device())
                .expect("each has one");
        }
        let kind = if random.u8(..8) == 0 { MemoryKind::Pinned } else { MemoryKind::Device };
        let mut new =
            queue.device().fetch_in(kind, &source.slice(random.usize(..source.len())..)?)?;
        let mut other = queue.full(random.u64(..2), random.usize(1..200))?;
        stir(queue, salt.map(move |salt| salt + round), &new, &mut other)?;
        stir(queue, 7, &other, &mut new.slice_mut(..1)?)?;
        for cell in state
            .cells
            .iter_mut()
            .filter(|cell| cell.device() == queue.device())
            .take(random.usize(..2))
        {
            stir(queue, salt, &other, &mut cell.slice_mut(random.usize(..4)..)?)?;
        }
        made.extend([new, other]);
        made.retain(|_| random.u8(..3) > 0);
    }
    Ok(made)
}

fn random_functions_replay_as_they_run(lab: &Lab) -> Result<()> {
    let (rt, devices) = lab.start::<3>()?;
    for seed in 0..18 {
        let devices = &devices[..1 + seed as usize % 3];
        let mut queues = Vec::from_iter(devices.iter().map(|device| Queue::clone(device)));
        queues.extend((0..seed % 2 * 2).map(|_| Queue::clone(&devices[0].stream().unwrap())));
        let start = || -> Result<State> {
            let cells =
                devices.iter().cycle().zip(0..4).map(|(device, value)| device.full(value, 40));
            Ok(State {
                cells: cells.collect::<Result<_>>()?,
                shared: Arc::new(devices[0].full(9, 5)?),
            })
        };
        let (mut eager, mut replayed) = (start()?, start()?);
        let function = |state: &mut State, salt| random_function(seed, &queues, state, salt);
        let mut graph =
            rt.record("random", (&mut replayed, 0u64), |(state, salt)| function(state, salt))?;
        let mut pairs = Vec::new();
        for step in [1u64, 1, 1, 2, 3, 4] {
            if step == 3 {
                replayed.cells[0] = devices[0].fetch(&replayed.cells[0])?;
            }
            pairs.extend(
                function(&mut eager, step.into())?
                    .into_iter()
                    .zip(graph.replay((&mut replayed, step))?.0),
            );
        }
        drop(graph);
        pairs.extend(eager.cells.into_iter().zip(replayed.cells));
        assert!(pairs.iter().all(|(eager, replayed)| get(eager) == get(replayed)), "seed {seed}");
    }
    rt.shutdown()
}

/// `source + amount`, in enough nodes to be captured.
pub fn plus(
    device: &Device,
    amount: impl Into<Variable<u64>>,
    source: &View<u64>,
) -> Result<Buffer<u64>> {
    let mut target = device.alloc(source.len())?;
    offset(device, amount, &device.fetch(&device.fetch(source)?)?, &mut target)?;
    Ok(target)
}

fn a_replay_takes_other_buffers_and_values(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let a = device.full(1u64, 1)?;
    let mut graph =
        rt.record("plus", (&a, 0u64), |(source, amount)| plus(&device, amount, source))?;
    let first = graph.replay((&a, 1u64))?.0;
    let b = device.upload(&[0, 10u64])?;
    drop(a);
    let _scribble = device.full(99u64, 1)?;
    let later = [1u64, 5].map(|amount| graph.replay((b.slice(1..).unwrap(), amount)).unwrap().0);
    assert_eq!([&first, &later[0], &later[1]].map(|result| get(result)[0]), [2, 11, 15]);
    rt.shutdown()
}

fn a_graph_returns_its_own_input(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let example = (device.alloc::<u64>(3)?, Arc::new(device.alloc::<u64>(1)?));
    let mut graph = rt.record("through", example, |(owned, shared)| {
        let mut parts = owned.split([1, 2])?;
        add(&device, &shared, &mut parts[0])?;
        let made = Arc::new(device.fetch(&shared)?);
        Ok((parts, shared, [Arc::clone(&made), made]))
    })?;
    assert_eq!(device.memory().live, 0);
    let shared = Arc::new(device.full(10u64, 1)?);
    let ((parts, same, made), _) =
        graph.replay((device.upload(&[1u64, 2, 3])?, Arc::clone(&shared)))?;
    assert!(Arc::ptr_eq(&shared, &same) && Arc::ptr_eq(&made[0], &made[1]));
    drop((graph, shared, made));
    let (scribble, whole) = (device.full(99u64, 3)?, Buffer::join(parts)?);
    assert_eq!((get(&whole), get(&same)), (vec![11, 2, 3], vec![10]));
    drop((scribble, whole, same));
    assert_eq!(device.memory().live, 0);
    rt.shutdown()
}

fn results_outlive_later_replays_and_the_graph(lab: &Lab) -> Result<()> {
    for drops_graph_first in [false, true] {
        let (rt, [device]) = lab.start()?;
        let (a, hold) = (device.full(1u64, 1)?, Hold::new(&rt, &device)?);
        let mut graph = rt.record("plus", (&a, 0u64), |(a, amount)| plus(&device, amount, a))?;
        let results = [1u64, 2, 3].map(|amount| graph.replay((&a, amount)).unwrap().0);
        if drops_graph_first {
            drop((graph, a))
        } else {
            drop((a, graph))
        }
        assert_eq!(get(&device.stream()?.full(99u64, 1)?), [99]);
        hold.open()?;
        assert_eq!(results.map(|result| get(&result)[0]), [2, 3, 4]);
        rt.shutdown()?;
    }
    Ok(())
}

fn zeros_and_constants_are_the_same_at_every_replay(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut graph = rt.record("sum", (), |()| {
        let (mut sum, temporary) = (device.zeros(2)?, vec![3u64, 4]);
        add(&device, &device.constant(&temporary)?, &mut sum)?;
        add(&device, &device.full(0x0102_0304_0506_0700, 2)?, &mut sum)?;
        sum.read()
    })?;
    for round in 0..4 {
        let _churn = std::hint::black_box(vec![vec![u64::MAX; 2]; 100]);
        assert_eq!(graph.replay(())?.0.wait()?, [0x0102_0304_0506_0703, 0x0102_0304_0506_0704]);
        if round == 1 {
            graph.release();
        }
    }
    rt.shutdown()
}

fn closures_take_variables(lab: &Lab) -> Result<()> {
    use fencework::cudarc::driver::result::memset_d8_async;
    let (rt, [device]) = lab.start()?;
    let mut x = device.zeros::<u8>(4)?;
    let mut graph = rt.record("set", (&mut x, 0u8, 0u8), |(x, a, b)| {
        for (mut cell, value) in x.chunks_mut(1)?.zip([a, b, a.zip_with(b, |a, b| a * b), 9.into()])
        {
            let arguments = (value, cell.write_only());
            match lab.is_cuda() {
                // SAFETY: it sets its one byte, on its stream.
                true => unsafe {
                    device.cuda(arguments, |cx, (value, x)| {
                        Ok(memset_d8_async(x.address(), value, 1, cx.stream().cu_stream())?)
                    })
                },
                false => device.host(arguments, |(value, x)| x[0] = value),
            }?;
        }
        Ok(())
    })?;
    for (a, b) in [(2u8, 3u8), (2, 3), (2, 3), (4, 3), (4, 3), (4, 5), (6, 7)] {
        graph.replay((&mut x, a, b))?;
        assert_eq!(get(&x), [a, b, a * b, 9]);
    }
    rt.shutdown()
}

fn joined_parts_are_one_argument(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut parts = device.alloc::<u64>(3)?.split([1, 2])?;
    let mut graph = rt.record("bucket", &mut parts, |parts| {
        set(&device, 1, &mut parts[0])?;
        set(&device.stream()?, 2, &mut parts[1])?;
        plus(&device, 10, &fencework::Slice::join(parts.iter())?)
    })?;
    assert_eq!(get(&graph.replay(&mut parts)?.0), [11, 12, 12]);
    assert_fails!(
        graph.replay(&mut [device.alloc::<u64>(1)?, device.alloc(2)?]),
        InvalidUse,
        "joined"
    );
    rt.shutdown()
}

fn a_graph_replays_inside_another(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let x = d0.full(1u64, 1)?;
    let mut inner = rt.record("inner", (&x, 0u64), |(x, amount)| {
        let mut doubled = plus(&d1, amount.map(|amount| 2 * amount), x)?;
        add(&d1, &d1.constant(&[1000u64])?, &mut doubled)?;
        d0.fetch(&doubled)
    })?;
    let mut outer = rt.record("outer", (&x, 0u64), |(x, amount)| {
        let once = inner.replay((x, amount.map(|amount| amount + 1)))?.0;
        inner.replay((&once, 50u64))?.0.read()
    })?;
    assert_eq!(get(&inner.replay((&x, 3u64))?.0), [1007]);
    drop(inner);
    assert_eq!(
        [1u64, 2].map(|amount| outer.replay((&x, amount)).unwrap().0.wait().unwrap()),
        [[2105], [2107]]
    );
    rt.shutdown()
}

fn fences_are_arguments_and_results(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let (gate, done, mut x) = (rt.semaphore(0), rt.semaphore(0), d0.zeros::<u64>(1)?);
    let mut graph = rt.record("gated", (&mut x, Fence::default(), 0u64), |(x, ready, round)| {
        let early = d0.barrier()?;
        let (_, stepped) = rt.invoke_after("step", ready, || step(&d0, round, x))?;
        d1.after(stepped).signal(&done, round.map(|round| round + 1))?;
        Ok(early)
    })?;
    for round in 0..3u64 {
        let (early, all) = graph.replay((&mut x, gate.at(round + 1), round))?;
        early.wait()?;
        assert_fails!(done.at(round + 1).wait_timeout(Duration::from_millis(20)), Timeout);
        assert!(all.poll().is_none() && done.value()? == round);
        gate.signal(round + 1)?;
        done.at(round + 1).wait()?;
    }
    assert_eq!(get(&x), [3]);
    rt.shutdown()
}

fn a_replay_follows_its_queue(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let (x, stream, gate) = (device.full(1u64, 1)?, device.stream()?, rt.semaphore(0));
    let mut graph = rt.record("plus", &x, |x| plus(&device, 1, x))?;
    let (result, held) = stream.after(gate.at(1)).replay(&mut graph, &x)?;
    device.barrier()?.wait()?;
    assert!(held.poll().is_none());
    gate.signal(1)?;
    assert_eq!([result, graph.replay(&x)?.0].map(|result| get(&result)), [[2], [2]]);
    rt.shutdown()
}

fn a_failure_names_its_node_and_passes(lab: &Lab) -> Result<()> {
    let (rt, [device]) = lab.start()?;
    let mut x = device.full(1u64, 1)?;
    let (mut failing, line) =
        (rt.record("failing", &mut x, |x| fail(&device, x).map(drop))?, line!());
    let mut graph = rt.record("plus", &x, |x| plus(&device, 1, x))?;
    let site = format!("{}:{line}", file!());
    assert_fails!(failing.replay(&mut x)?.1.wait(), User, "`failing`", "closure`", "planted", site);
    assert_fails!(graph.replay(&x)?.0.read()?.wait(), User, "planted");
    set(&device, 5, &mut x)?;
    assert_eq!(get(&graph.replay(&x)?.0), [6]);
    rt.shutdown()
}

fn a_long_invocation_passes_on_its_order_and_failure(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let mut cells = [d0.zeros(1)?, d1.zeros(1)?];
    let mut inner = rt.record("two parts", &mut cells, |[near, far]| {
        let count = || (0..100).try_for_each(|round| step(&d0, round, near).map(drop));
        let (_, first) = rt.invoke("first", count)?;
        rt.invoke_after("second", first, || set(&d1, 7, far)).map(|(last, _)| last)
    })?;
    let mut outer = rt.record("outer", &mut cells, |cells| Ok(inner.replay(cells)?.0))?;
    for graph in [&mut inner, &mut outer] {
        d0.fill(0, &mut cells[0])?;
        let hold = Hold::new(&rt, &d0)?;
        let (last, _) = graph.replay(&mut cells)?;
        assert_fails!(last.wait_timeout(Duration::from_millis(5)), Timeout);
        hold.open()?;
        assert_eq!([get(&cells[0]), get(&cells[1])], [[100], [7]]);
        fail(&d0, &mut cells[0])?;
        assert_fails!(graph.replay(&mut cells)?.0.wait(), User, "planted");
    }
    rt.shutdown()
}

fn a_wait_keeps_the_failures_of_its_whole_fence(lab: &Lab) -> Result<()> {
    let (rt, [d0, d1]) = lab.start()?;
    let hold = Hold::new(&rt, &d0)?;
    let first = fail(&d0, &mut d0.zeros(1)?)?;
    let last = d0.barrier()?;
    let both = Fence::all([&first, &last]);
    let mut graph = rt.record("waits", (), |()| {
        Ok([d1.stream()?.after(&last).barrier()?, d1.stream()?.after(&both).barrier()?])
    })?;
    hold.open()?;
    let ([after_last, after_both], _) = graph.replay(())?;
    after_last.wait()?;
    assert_fails!(after_both.wait(), User, "planted");
    rt.shutdown()
}
