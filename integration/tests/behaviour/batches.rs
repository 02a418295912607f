//! Pipelines over batches.

use std::sync::Mutex;

use fencework::batch::{Column, Constant, Pipeline, Progress};
use fencework::{Counters, Error, kernel};
use futures::executor::block_on;
use futures::{StreamExt, stream};

use crate::prelude::*;

on_every_backend!(
    results_equal_a_serial_run_and_nothing_is_copied_twice,
    a_batch_far_larger_than_the_devices_runs,
    results_land_on_a_chosen_device,
    fixed_chunks_go_to_the_devices_in_turn,
    a_failure_names_its_rows,
    a_failure_beside_the_outputs_fails_the_batch_or_reaches_shutdown,
    a_batch_waits_for_room_for_its_output,
    batches_arrive_from_iterators_and_streams,
    misuse_is_refused_and_loses_nothing,
);
on_cuda!(gpus_and_host_devices_share_a_batch);

type Value = Column<u64>;
/// From rows of `a` and `b`, to `(a + 1 mixed with the key) + b` and `a + 1`.
type Diamond<O> = Pipeline<(Value, Value), O>;

const WIDTH: usize = 3;
const KEY: u64 = 77;

fn diamond<O: fencework::batch::Outputs>(
    rt: &Runtime,
    outputs: impl FnOnce(Value, Value) -> O,
) -> Result<Diamond<O>> {
    let [a, b, shifted, keyed, sum] = [(); 5].map(|()| Value::new(WIDTH));
    let keys = vec![Constant::new(vec![KEY; 5]), Constant::new([0u64; 2])];
    Pipeline::new(rt, (a, b), outputs(sum, shifted))
        .stage(a, shifted, |chunk, a, shifted| offset(chunk, 1, a, shifted))?
        .stage((shifted, keys), keyed, |chunk, (shifted, keys), keyed| {
            blend(chunk, 9, shifted, keys[0], keyed)
        })?
        .stage((keyed, b), sum, |chunk, (keyed, b), sum| blend(chunk, 2, keyed, b, sum))
}

fn inputs(rows: usize) -> (Vec<u64>, Vec<u64>) {
    let len = (rows * WIDTH) as u64;
    ((0..len).collect(), (0..len).map(|index| index * 7).collect())
}

fn serial(rows: usize) -> (Vec<u64>, Vec<u64>) {
    let (a, b) = inputs(rows);
    (
        a.iter().zip(b).map(|(a, b)| mix(mix(a + 1, 9, KEY), 2, b)).collect(),
        a.iter().map(|a| a + 1).collect(),
    )
}

fn total(rt: &Runtime, which: fn(Counters) -> u64) -> usize {
    rt.devices().iter().map(|device| which(device.counters()) as usize).sum()
}

fn watched<O: fencework::batch::Outputs>(
    pipeline: Diamond<O>,
) -> (Diamond<O>, Arc<Mutex<Vec<Progress>>>) {
    let seen = Arc::<Mutex<Vec<Progress>>>::default();
    let noted = Arc::clone(&seen);
    (pipeline.on_progress(move |progress| noted.lock().unwrap().push(progress.clone())), seen)
}

fn check_counts(rt: &Runtime, counts: &[usize]) -> Result<()> {
    let mut pipeline = diamond(rt, |sum, shifted| (sum, shifted))?;
    for &rows in counts {
        assert!(pipeline.run(inputs(rows))?.wait()? == serial(rows), "{rows} rows");
    }
    let bytes = 2 * counts.iter().sum::<usize>() * WIDTH * 8;
    let used = rt.devices().iter().filter(|device| device.counters().operations > 0).count();
    assert_eq!(total(rt, |counters| counters.uploaded_bytes), bytes + used * 7 * 8);
    assert_eq!(total(rt, |counters| counters.downloaded_bytes), bytes);
    assert_eq!(total(rt, |counters| counters.peer_bytes + counters.local_bytes), 0);
    drop(pipeline);
    assert!(rt.devices().iter().all(|device| device.memory().live == 0));
    Ok(())
}

fn results_equal_a_serial_run_and_nothing_is_copied_twice(lab: &Lab) -> Result<()> {
    let (rt, _) = lab.start::<3>()?;
    check_counts(&rt, &[0, 1, 2, 97, 10_007, 1])?;
    rt.shutdown()
}

fn a_batch_far_larger_than_the_devices_runs(lab: &Lab) -> Result<()> {
    let (rt, _) = lab.start_with::<2>(|builder| builder.capacity(64 << 10))?;
    check_counts(&rt, &[50_021])?;
    // A stage's own memory is not known beforehand.
    let (x, y) = (Value::new(1), Value::new(1));
    let mut greedy = Pipeline::new(&rt, x, y).stage(x, y, |chunk, x, y| {
        let _scratch = chunk.alloc::<u64>(100 * x.len())?;
        offset(chunk, 1, x, y)
    })?;
    assert!(greedy.run(Vec::from_iter(0..3000))?.wait()? == Vec::from_iter(1..3001));
    let wide = Value::new(MIB);
    assert_fails!(
        Pipeline::new(&rt, wide, wide).run(vec![0; MIB])?.wait(),
        OutOfMemory,
        "rows 0..1"
    );
    rt.shutdown()
}

fn results_land_on_a_chosen_device(lab: &Lab) -> Result<()> {
    let (rt, [.., last]) = lab.start::<4>()?;
    let mut pipeline = diamond(&rt, |sum, shifted| (sum.on(&last), shifted))?.fixed(10);
    for rows in [0, 400] {
        let (sum, shifted) = pipeline.run(inputs(rows))?.wait()?;
        assert!(sum.device() == last && (get(&sum), shifted) == serial(rows));
    }
    assert_eq!(
        (last.counters().peer_bytes as usize, last.counters().local_bytes),
        (300 * WIDTH * 8, 0)
    );
    rt.shutdown()
}

fn fixed_chunks_go_to_the_devices_in_turn(lab: &Lab) -> Result<()> {
    let (rt, [first, _, third]) = lab.start()?;
    let (mut pipeline, seen) =
        watched(diamond(&rt, |sum, shifted| (sum, shifted))?.devices([&third, &first]).fixed(4));
    assert!(block_on(pipeline.run(inputs(13))?)? == serial(13));
    let mut seen = seen.lock().unwrap().clone();
    assert_eq!(seen.last().map(|last| (last.rows_done, last.rows_taken)), Some((13, 13)));
    seen.sort_by_key(|progress| progress.rows.start);
    let places = Vec::from_iter(seen.into_iter().map(|progress| (progress.rows, progress.device)));
    assert_eq!(places, [(0..4, 2), (4..8, 0), (8..12, 2), (12..13, 0)]);
    rt.shutdown()
}

fn a_failure_names_its_rows(lab: &Lab) -> Result<()> {
    let (rt, _) = lab.start::<2>()?;
    let (x, y) = (Value::new(1), Value::new(1));
    let pipeline =
        Pipeline::new(&rt, x, y).fixed(10).stage(x, y, |chunk, x, y| match chunk.rows().start {
            30 | 40 if x.len() == 10 => offset(chunk, 1, x, y).and_then(|_| fail(chunk, y)),
            20 if x.len() == 1 => Err(Error::user("refused")),
            _ => offset(chunk, 1, x, y),
        });
    let mut pipeline = pipeline?;
    assert_fails!(pipeline.run(vec![0; 1000])?.wait(), User, "rows 30..40, on device 1", "planted");
    assert_fails!(pipeline.run(vec![0; 21])?.wait(), User, "rows 20..21", "refused");
    let results = Vec::from_iter(pipeline.depth(2).run_iter([vec![0; 40], vec![1; 5]]));
    assert_fails!(results[0].clone(), User, "rows 30..40 of batch 0");
    assert_eq!(results[1].clone()?, [2; 5]);
    rt.shutdown()
}

fn a_failure_beside_the_outputs_fails_the_batch_or_reaches_shutdown(lab: &Lab) -> Result<()> {
    let (rt, x) = (lab.start::<1>()?.0, Value::new(1));
    let mut checked = Pipeline::new(&rt, x, x)
        .stage(x, (), |chunk, x, ()| closure(chunk, x, || Err("invalid".into())))?;
    assert_fails!(checked.run(vec![1])?.wait(), User, "rows 0..1", "invalid");
    drop(checked.run(vec![1])?);
    assert!(!assert_fails!(rt.shutdown(), User, "invalid").to_string().contains("and also"));
    Ok(())
}

fn a_batch_waits_for_room_for_its_output(lab: &Lab) -> Result<()> {
    let ((rt, [first, _]), x) =
        (lab.start_with(|builder| builder.capacity(64 << 10))?, Value::new(1));
    for results in Pipeline::new(&rt, x, x.on(&first)).depth(2).run_iter(vec![vec![7; 4500]; 3]) {
        assert!(get(&results?) == [7; 4500]);
    }
    rt.shutdown()
}

fn batches_arrive_from_iterators_and_streams(lab: &Lab) -> Result<()> {
    let (rt, _) = lab.start::<2>()?;
    let (mut pipeline, counts) =
        (diamond(&rt, |sum, shifted| (sum, shifted))?.depth(3), [5, 0, 700, 1, 31, 2]);
    let taken = std::cell::Cell::new(0);
    let batches = || counts.map(inputs).into_iter().inspect(|_| taken.set(taken.get() + 1));
    for (number, results) in pipeline.run_iter(batches()).enumerate() {
        assert!(results? == serial(counts[number]) && taken.get() <= number + 3);
    }
    let streamed = block_on(pipeline.run_stream(stream::iter(batches())).collect::<Vec<_>>());
    assert!(streamed.into_iter().collect::<Result<Vec<_>>>()? == counts.map(serial));
    drop(pipeline.run(inputs(5000))?);
    assert!(pipeline.run(inputs(3))?.wait()? == serial(3));
    rt.shutdown()
}

fn misuse_is_refused_and_loses_nothing(lab: &Lab) -> Result<()> {
    let (rt, _) = lab.start::<1>()?;
    let mut pipeline = diamond(&rt, |sum, _| sum)?;
    let refused = pipeline.run((vec![1; 3], vec![2; 6])).unwrap_err();
    assert_eq!(refused.value, (vec![1; 3], vec![2; 6]));
    assert_fails!(Err::<(), _>(refused), LengthMismatch, "input 1", "2 rows");
    assert_fails!(pipeline.run((vec![1; 4], vec![])), LengthMismatch, "whole rows of 3");
    assert_fails!(
        pipeline.run_iter([(vec![1], vec![])]).next().unwrap(),
        LengthMismatch,
        "batch 0"
    );
    assert_fails!(pipeline.fixed(0).run(inputs(1)), InvalidUse, "at least one row");
    let (x, y, empty) = (Value::new(1), Value::new(1), Value::new(0));
    let new = || Pipeline::new(&rt, x, y);
    assert_fails!(new().run(vec![]), InvalidUse, "an output is the column made at");
    let other = Runtime::host(1)?;
    assert_fails!(new().devices(other.devices()).run(vec![1]), WrongDevice, "another runtime");
    assert_fails!(new().stage(y, (), |_, _, ()| Ok(())), InvalidUse, "no earlier stage");
    assert_fails!(new().stage((), x, |_, (), _| Ok(())), InvalidUse, "already has a value");
    assert_fails!(
        new().stage(x, y, |_, _, _| Ok(()))?.run(vec![1])?.wait(),
        Unwritten,
        "has not written all"
    );
    assert_fails!(Pipeline::new(&rt, empty, empty).run(vec![]), InvalidUse, "width of 0");
    assert_fails!(
        Pipeline::new(&rt, vec![x, y], x).run(vec![vec![1]]),
        LengthMismatch,
        "has 1 inputs"
    );
    rt.shutdown()
}

kernel! {
    fn only_on_gpus(x: &[u64], y: &out [u64]);
    unsafe cuda(threads = x.len()) "if (tid < x_len) y[tid] = x[tid] + 1;"
}

fn gpus_and_host_devices_share_a_batch(lab: &Lab) -> Result<()> {
    let rt = lab.builder(2).host(1).build()?;
    // A large first batch tries every device, whatever the timings.
    check_counts(&rt, &[100_003, 1, 101])?;
    assert!(rt.devices().iter().all(|device| device.counters().operations > 0));
    let (x, y) = (Value::new(1), Value::new(1));
    let mut pipeline = Pipeline::new(&rt, x, y.on(&rt.device(2)?))
        .stage(x, y, |chunk, x, y| only_on_gpus(chunk, x, y))?;
    assert_eq!(get(&pipeline.run(vec![1; 5])?.wait()?), [2; 5]);
    assert_fails!(
        pipeline.devices(&rt.devices()[2..]).run(vec![1])?.wait(),
        Unsupported,
        "only_on_gpus"
    );
    rt.shutdown()
}
