//! `fencework report`.

mod charts;
mod file;
mod merge;
mod page;
mod record;
mod waits;

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use fencework::user_file;
use file::Source;
use record::{About, Record};

use crate::check_apart;

#[derive(clap::Args)]
pub struct Options {
    /// Files that FENCEWORK_TRACE has written, such as one for each rank
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// The page to write
    #[arg(long, short, default_value = "report.html")]
    output: PathBuf,
    /// Also join the traces into this one, for Perfetto
    #[arg(long, value_name = "FILE")]
    merge: Option<PathBuf>,
}

pub fn run(Options { traces, output, merge }: &Options) -> Result<()> {
    ensure!(merge.as_ref() != Some(output), "--merge and --output name the same file");
    // `report -o *.json` has lost its output's name.
    ensure!(
        output.extension().is_none_or(|end| end != "json"),
        "the page would be {}; did you mean --merge?",
        output.display()
    );
    // And so has `report --merge *.json`.
    if let Some(path) = merge.as_ref().filter(|path| path.is_file()) {
        ensure!(
            !About::of(&Source::new(path)?)?.is_original,
            "--merge would overwrite the trace {}",
            path.display()
        );
    }
    let mut files = Vec::new();
    let mut given = std::collections::HashSet::new();
    for path in traces.iter().filter(|&path| given.insert(path)) {
        [output].into_iter().chain(merge).try_for_each(|output| check_apart(path, output))?;
        let name = || path.display().to_string();
        let source = Source::new(path).with_context(name)?;
        let about = About::of(&source).with_context(name)?;
        files.push((source, about, 0));
    }
    let first = files.iter().filter_map(|(_, about, _)| about.started).min();
    let (mut record, mut unread) = (Record::default(), Vec::new());
    // A rank that died at once must not keep the others' traces from being seen.
    files.retain_mut(|(source, about, shift)| {
        *shift =
            about.started.zip(first).map_or(0, |(own, first)| (own - first).min(1 << 50) * 1000);
        record
            .read(source, *about, *shift)
            .map_err(|why| unread.push(format!("{}: {why}", source.path.display())))
            .is_ok()
    });
    ensure!(!files.is_empty(), "{}", unread.join("\n"));
    record.notes.append(&mut unread);
    record.sort();
    record.notes.iter().for_each(|note| eprintln!("note: {note}"));
    let names = match &files[..] {
        [(only, ..)] => only.path.display().to_string(),
        several => format!("{} traces", several.len()),
    };
    user_file::write(output, page::render(&record, &names))
        .with_context(|| format!("cannot write {}", output.display()))?;
    if let Some(path) = merge {
        let merged = user_file::create(path).map_err(Into::into).and_then(|file| {
            let mut out = BufWriter::new(file);
            merge::write(&files, &mut out).and_then(|()| Ok(out.flush()?))
        });
        merged.with_context(|| format!("cannot write {}", path.display()))?;
    }
    eprintln!("wrote {}", output.display());
    Ok(())
}
