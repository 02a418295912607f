//! Finds the nearest row of a table to each vector of a file, on all devices at once.
//!
//! The table is a constant, and goes to each device once. The file is read in batches while the
//! devices work, so it may be far larger than any memory.

use std::io::{BufReader, BufWriter, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use fencework::batch::{Column, Constant, Pipeline};
use fencework::{Runtime, kernel, user_file};
use indicatif::ProgressBar;
use npyz::{NpyFile, Order};

/// The numbers in a batch.
const BATCH_LEN: usize = 1 << 22;

/// Prints, for each vector, the number of the table's nearest row and the distance to it.
#[derive(Parser)]
struct Options {
    /// The vectors: a .npy file of float32 or float64, with a row for each [default: made-up ones]
    #[arg(requires = "table")]
    vectors: Option<PathBuf>,
    /// The table to search, in the same form
    table: Option<PathBuf>,
    /// How many devices share the work [default: every GPU, or one host device]
    #[arg(long)]
    devices: Option<usize>,
}

kernel! {
    /// The squared distance from each vector to each row of the table.
    fn measure(width: usize, vectors: &[f32], table: &[f32], squares: &out [f32]);
    require(squares.len() == vectors.len() / width * (table.len() / width));
    host {
        let pairs = vectors.chunks(width).flat_map(|vector| table.chunks(width).map(move |row| (vector, row)));
        for (square, (vector, row)) in squares.iter_mut().zip(pairs) {
            *square = vector.iter().zip(row).map(|(a, b)| (a - b) * (a - b)).sum();
        }
    }
    unsafe cuda(threads = squares.len()) "
        if (tid >= squares_len) return;
        size_t rows = table_len / width;
        const float *vector = vectors + tid / rows * width, *row = table + tid % rows * width;
        float sum = 0;
        for (size_t i = 0; i < width; i++) sum += (vector[i] - row[i]) * (vector[i] - row[i]);
        squares[tid] = sum;"

    /// The first of each vector's nearest rows.
    fn choose(squares: &[f32], nearest: &out [usize], distance: &out [f32]);
    require(nearest.len() == distance.len());
    host {
        for (vector, squares) in squares.chunks(squares.len() / nearest.len()).enumerate() {
            let best = (0..squares.len()).fold(0, |best, row| if squares[row] < squares[best] { row } else { best });
            (nearest[vector], distance[vector]) = (best, squares[best].sqrt());
        }
    }
    unsafe cuda(threads = nearest.len()) "
        if (tid >= nearest_len) return;
        size_t rows = squares_len / nearest_len, best = 0;
        const float *own = squares + tid * rows;
        for (size_t row = 1; row < rows; row++) if (own[row] < own[best]) best = row;
        nearest[tid] = best;
        distance[tid] = sqrtf(own[best]);"
}

/// A matrix, whose numbers are read as they are asked for.
struct Matrix {
    rows: u64,
    width: usize,
    numbers: Box<dyn Iterator<Item = Result<f32>>>,
}

impl Matrix {
    fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = user_file::open(path).and_then(|file| NpyFile::new(BufReader::new(file)));
        let file = file.with_context(|| format!("cannot read {name} as a .npy file"))?;
        let &[rows, width @ 1..=0xf_ffff] = file.shape() else {
            bail!(
                "{name} has the shape {:?}, and needs rows of 1 to a million numbers",
                file.shape()
            );
        };
        ensure!(
            file.order() == Order::C,
            "{name} is in Fortran order; save it after numpy.ascontiguousarray"
        );
        let numbers: Box<dyn Iterator<Item = _>> = match file.try_data::<f32>() {
            Ok(narrow) => Box::new(narrow),
            Err(file) => {
                let wide = file
                    .data::<f64>()
                    .with_context(|| format!("{name} must hold float32 or float64"))?;
                Box::new(wide.map(|number| Ok(number? as f32)))
            }
        };
        let checked = numbers.zip(0..).map(move |(number, index)| {
            let finite = number.map_err(anyhow::Error::from).and_then(|number| {
                ensure!(number.is_finite(), "{number} is no finite float32");
                Ok(number)
            });
            finite.with_context(|| format!("cannot read row {} of {name}", index / width))
        });
        Ok(Self { rows, width: width as usize, numbers: Box::new(checked) })
    }

    fn made_up(rows: u64) -> Self {
        let (mut random, width) = (fastrand::Rng::with_seed(rows), 64);
        Self {
            rows,
            width,
            numbers: Box::new((0..rows * width as u64).map(move |_| Ok(random.f32()))),
        }
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (mut file, table) = match options.vectors.zip(options.table) {
        Some((vectors, table)) => (Matrix::open(&vectors)?, Matrix::open(&table)?),
        None => (Matrix::made_up(20), Matrix::made_up(5000)),
    };
    let width = table.width;
    ensure!(
        file.width == width,
        "the vectors have {} numbers each, and the table's rows {width}",
        file.width
    );
    ensure!(table.rows > 0, "the table is empty");
    let constant = Constant::new(table.numbers.collect::<Result<Vec<_>>>()?);

    let (rt, bar) =
        (Runtime::builder().detect(options.devices).build()?, ProgressBar::new(file.rows));
    let (vectors, squares) = (Column::<f32>::new(width), Column::<f32>::new(table.rows as usize));
    let (found, shown) = ((Column::<usize>::new(1), Column::<f32>::new(1)), bar.clone());
    let mut search = Pipeline::new(&rt, vectors, found)
        .stage((vectors, constant), squares, move |chunk, (vectors, table), squares| {
            measure(chunk, width, vectors, table, squares)
        })?
        .stage(squares, found, |chunk, squares, (nearest, distance)| {
            choose(chunk, squares, nearest, distance)
        })?
        .depth(2)
        .on_progress(move |progress| shown.set_position(progress.rows_done));

    let (mut unread, mut out) = (Ok(()), BufWriter::new(stdout().lock()));
    let batches = std::iter::from_fn(|| {
        let batch: Result<Vec<_>> = file.numbers.by_ref().take(BATCH_LEN / width * width).collect();
        batch.map_err(|error| unread = Err(error)).ok().filter(|batch| !batch.is_empty())
    });
    for results in search.run_iter(batches) {
        let (nearest, distances) = results?;
        nearest
            .iter()
            .zip(distances)
            .try_for_each(|(row, distance)| writeln!(out, "{row} {distance}"))?;
    }
    bar.finish_and_clear();
    out.flush()?;
    unread.and(Ok(rt.shutdown()?))
}
