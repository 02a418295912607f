//! The move that runs batches through a pipeline.

use fastrand::Rng;
use fencework::batch::{Column, Constant, OnDevice, Pipeline};
use fencework::{Buffer, MemoryKind, Result};
use futures::executor::block_on;
use futures::{StreamExt, stream};

use super::{Allocation, Memory, Player};
use crate::kernels::{blend, closure};
use crate::programs::log::{Batch, Entry, failure};

/// It is small enough that every output fits the shortest buffers.
const ROWS_MAX: usize = 10;
const WIDTH_MAX: usize = 3;

type Blender = Pipeline<Column<u64>, (OnDevice<u64>, Column<u64>)>;
type Results = Result<(Buffer<u64>, Vec<u64>)>;

impl Player<'_> {
    /// How much memory a batch takes depends on the timings of its chunks, so it needs room to spare.
    pub(super) fn run_batches(&mut self, random: &mut Rng, holder: usize) -> Option<()> {
        let program = self.table.program;
        self.check_may_block().filter(|()| program.is_roomy())?;
        // A fault's failure must be the only one, and must be seen, so that it can be traced.
        let is_plain = program.has_fault;
        let is_dropped = !is_plain && random.u8(..6) == 0;
        let may_fail = program.has_failures && !is_plain && !is_dropped;
        let bad_row = (may_fail && random.u8(..4) == 0).then(|| random.usize(..ROWS_MAX));
        let width = random.usize(1..=WIDTH_MAX);
        let pattern = Batch {
            first: 0,
            len: 0,
            salt: u64::from(random.u16(..)),
            key: u64::from(random.u16(..)),
            devices: self.some_devices(random),
            holder,
            after: self.event_to_follow(random).filter(|_| !is_plain),
            is_planted: false,
        };
        let mut batches = Vec::new();
        for _ in 0..if is_plain { 1 } else { random.usize(1..=3) } {
            let rows = random.usize(..=ROWS_MAX);
            batches.push(Batch {
                first: u64::from(random.u16(..)),
                len: rows * width,
                is_planted: bad_row.is_some_and(|row| row < rows),
                ..pattern.clone()
            });
        }
        let pipeline = self.pipeline(&pattern, width, bad_row).expect("the stages fit together");
        let mut pipeline = with_random_split(pipeline, random);
        let inputs = batches.iter().map(|batch| Vec::from_iter((batch.first..).take(batch.len)));

        let followed = self.mask_of(pattern.after.as_slice());
        let mut mask = 0;
        for &device in &pattern.devices {
            self.compute_masks[device] |= followed;
            mask |= self.compute_masks[device];
        }
        if is_dropped {
            self.note(format!("start and drop {batches:?}"));
            for input in inputs {
                drop(pipeline.run(input).expect("there is room for the outputs"));
            }
            return Some(());
        }
        self.open_before_blocking(mask);
        let results = run_all(&mut pipeline, random, inputs);
        assert_eq!(results.len(), batches.len(), "each batch has one result");
        for (batch, results) in batches.into_iter().zip(results) {
            self.note_results(batch, results);
        }
        Some(())
    }

    fn pipeline(&self, batch: &Batch, width: usize, bad_row: Option<usize>) -> Result<Blender> {
        let [input, keyed, output] = [(); 3].map(|()| Column::<u64>::new(width));
        let key = Constant::new([batch.key]);
        let follows = self.fence_of(batch.after);
        let salt = batch.salt;
        Pipeline::new(self.table.runtime, input, (keyed.on(self.device(batch.holder)), output))
            .devices(batch.devices.iter().map(|&device| self.device(device)))
            .stage((input, key), keyed, move |chunk, (input, key), keyed| {
                blend(&chunk.after(&follows), salt, input, key, keyed)
            })?
            .stage((keyed, input), output, move |chunk, (keyed, input), output| {
                blend(chunk, salt, keyed, input, output)?;
                if bad_row.is_some_and(|row| chunk.rows().contains(&row)) {
                    closure(chunk, output, || Err("planted in a batch".into()))?;
                }
                Ok(())
            })
    }

    fn note_results(&mut self, batch: Batch, results: Results) {
        match results {
            Ok((buffer, values)) => {
                let allocation = Allocation::new(batch.holder, MemoryKind::Device, batch.len);
                self.own(Memory::Own(buffer), allocation);
                self.log.push(Entry::Batch(batch, Ok(values)));
            }
            Err(error) => self.log.push(Entry::Batch(batch, Err(failure(&error)))),
        }
    }
}

fn with_random_split(pipeline: Blender, random: &mut Rng) -> Blender {
    let pipeline = pipeline.depth(random.usize(1..=3));
    let rows = random.usize(1..=4);
    match random.u8(..3) {
        0 => pipeline.fixed(rows),
        1 => pipeline.chunk_rows(rows),
        _ => pipeline,
    }
}

/// Runs the batches in one of the four ways that there are.
fn run_all(
    pipeline: &mut Blender,
    random: &mut Rng,
    inputs: impl Iterator<Item = Vec<u64>>,
) -> Vec<Results> {
    match random.u8(..4) {
        0 => inputs.map(|input| pipeline.run(input)?.wait()).collect(),
        1 => inputs.map(|input| block_on(pipeline.run(input)?)).collect(),
        2 => pipeline.run_iter(inputs).collect(),
        _ => block_on(pipeline.run_stream(stream::iter(inputs)).collect()),
    }
}
