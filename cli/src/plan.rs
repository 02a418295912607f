//! `fencework mem plan`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use fencework::packing::{Lifetime, Packing, pack};
use fencework::user_file;

use crate::size;
use crate::table::{self, Column};

const COLUMNS: [Column; 4] =
    [Column::Text("id"), Column::Number("lower"), Column::Number("upper"), Column::Number("size")];
const BUFFERS_MAX: usize = 2_000_000;

#[derive(clap::Args)]
pub struct Options {
    /// A CSV file of `id,lower,upper,size`, where a buffer is live from `lower` until just before `upper`; `-` is standard input
    problem: PathBuf,
    /// Write those four columns to this file, and each row's `offset`
    #[arg(long, short, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let (mut ids, mut buffers, mut lines) = (Vec::new(), Vec::new(), HashMap::new());
    table::read(&options.problem, COLUMNS, |row| {
        let (id, time, bytes) = (row.text(0), row.number(1)?..row.number(2)?, row.number(3)?);
        ensure!(!id.is_empty(), "`id` must not be empty");
        ensure!(
            row.other("offset").is_none(),
            "the planner cannot keep a buffer at a given `offset`; remove the column to plan afresh"
        );
        ensure!(
            row.other("alignment").is_none_or(|alignment| alignment == "1"),
            "the planner takes no `alignment`; remove the column and round each size up to it, which aligns the offsets too"
        );
        ensure!(
            time.start <= time.end,
            "`upper` is {}, which is below `lower`, {}",
            time.end,
            time.start
        );
        ensure!(
            ids.len() < BUFFERS_MAX,
            "there are more than {BUFFERS_MAX} buffers, which is the limit"
        );
        if let Some(first) = lines.insert(id.to_owned(), row.line) {
            bail!("the id {id:?} is also on line {first}");
        }
        ids.push(id.to_owned());
        buffers.push(Lifetime { time, bytes });
        Ok(())
    })?;
    let Packing { offsets, bytes, lower_bound, .. } = pack(&buffers).ok().with_context(|| {
        format!("{}: the sizes add up to 2^63 bytes or more", options.problem.display())
    })?;
    if let Some(path) = &options.output {
        ensure!(
            path.as_os_str() != "-",
            "--output needs a file's name, since the summary goes to standard output"
        );
        crate::check_apart(&options.problem, path)?;
        let mut rows = csv::Writer::from_writer(Vec::new());
        rows.write_record(COLUMNS.map(Column::name).iter().chain(&["offset"]))?;
        for ((id, Lifetime { time, bytes }), offset) in ids.iter().zip(&buffers).zip(offsets) {
            rows.serialize((id, time.start, time.end, bytes, offset))?;
        }
        user_file::write(path, rows.into_inner()?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let summary = match options.json {
        true => {
            serde_json::json!({ "buffers": ids.len(), "bytes": bytes, "lower_bound": lower_bound })
                .to_string()
        }
        false => {
            let excess = 100.0 * (bytes - lower_bound) as f64 / lower_bound.max(1) as f64;
            format!(
                "{} buffers take {}, which is {excess:.2}% over the lower bound of {}",
                ids.len(),
                size::show(bytes),
                size::show(lower_bound)
            )
        }
    };
    Ok(writeln!(io::stdout(), "{summary}")?)
}
