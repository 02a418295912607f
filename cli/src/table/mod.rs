//! CSV files with a header, as programs write them and spreadsheets save them.

mod lines;
mod number;
mod totals;

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use fencework::user_file;
use lines::{LINE_BYTES_MAX, Splitter, for_each_line};
use totals::{Totals, Verdict};

/// The header is among this many first lines.
const TITLE_LINES_MAX: u64 = 20;

/// A column's name, and what it holds. That tells rows from comments and totals.
#[derive(Clone, Copy)]
pub enum Column {
    Text(&'static str),
    /// A table's last column of numbers has sizes.
    Number(&'static str),
    /// It has one of these words, in any case.
    Choice(&'static str, &'static [&'static str]),
}

impl Column {
    pub fn name(self) -> &'static str {
        let (Self::Text(name) | Self::Number(name) | Self::Choice(name, _)) = self;
        name
    }

    /// Whether `cell` is what only this column would have.
    fn recognises(self, cell: &str) -> bool {
        match self {
            Self::Text(_) => false,
            Self::Number(_) => cell.starts_with(|letter: char| letter.is_ascii_digit()),
            Self::Choice(_, words) => words.iter().any(|word| word.eq_ignore_ascii_case(cell)),
        }
    }
}

/// The cells of one row, in the order of the columns that were asked for.
pub struct Row<'a, const N: usize> {
    pub line: u64,
    header: &'a Header<N>,
    /// The whole row, in the file's order.
    cells: &'a [String],
}

impl<const N: usize> Row<'_, N> {
    pub fn text(&self, column: usize) -> &str {
        self.cells.get(self.header.positions[column]).map_or("", String::as_str)
    }

    /// The cell of a column that was not asked for, if it is there and not empty.
    pub fn other(&self, column: &str) -> Option<&str> {
        let position =
            self.header.names.iter().position(|name| name.eq_ignore_ascii_case(column))?;
        self.cells.get(position).map(String::as_str).filter(|cell| !cell.is_empty())
    }

    pub fn number(&self, column: usize) -> Result<u64> {
        let name = self.header.columns[column].name();
        let text = self.text(column);
        number::parse(text).with_context(|| {
            format!(
                "`{name}` is {text:?}, and must be a whole number from 0 to 2^64, in plain digits"
            )
        })
    }

    fn asked(&self) -> impl Iterator<Item = (Column, &str)> {
        (0..N).map(|column| (self.header.columns[column], self.text(column)))
    }

    /// Whether a line that begins with `#` is a comment. It may instead be a row whose first cell is an id such as
    /// `#1`, or a spreadsheet's `#N/A`, and such a row must not vanish.
    fn is_comment(&self) -> bool {
        let uncommented = self.cells[0].trim_start_matches(['#', ' ']);
        let first = (0..N).find(|&column| self.header.positions[column] == 0);
        let is_disabled_row =
            first.is_some_and(|first| self.header.columns[first].recognises(uncommented));
        let is_prose = self.cells[0].starts_with("# ") && self.cells.len() < N;
        is_disabled_row || is_prose || !self.asked().any(|(column, cell)| column.recognises(cell))
    }

    fn check_width(&self) -> Result<()> {
        let width = self.header.names.len();
        let is_short = self.header.positions.iter().any(|&position| position >= self.cells.len());
        let is_long = self.cells.iter().skip(width).any(|cell| !cell.is_empty());
        ensure!(
            !is_short && !is_long,
            "it has {} fields, and the header has {width}",
            self.cells.len()
        );
        Ok(())
    }

    fn judge(&self, totals: &mut Totals) -> Verdict {
        let mut labels =
            Vec::from_iter(self.cells.iter().map(String::as_str).find(|cell| !cell.is_empty()));
        let mut numbers = Vec::new();
        let mut has_choice = false;
        for (column, cell) in self.asked() {
            match column {
                Column::Text(_) => labels.push(cell),
                Column::Number(_) => numbers.push(cell),
                Column::Choice(..) => has_choice |= column.recognises(cell),
            }
        }
        if has_choice {
            totals.add(&numbers);
            return Verdict::Data;
        }
        totals.judge(&labels, &numbers)
    }
}

struct Header<const N: usize> {
    columns: [Column; N],
    /// Where each of those is in the file.
    positions: [usize; N],
    /// Those of all the file's columns.
    names: Vec<String>,
}

/// The header, and a splitter for its delimiter, if `line` is one. NumPy puts a `#` before it.
fn find_header<const N: usize>(line: &[u8], columns: [Column; N]) -> Option<(Header<N>, Splitter)> {
    b",;\t|".iter().find_map(|&delimiter| {
        let mut splitter = Splitter::new(delimiter);
        let names = splitter.split(line.strip_prefix(b"#").unwrap_or(line)).ok()?;
        let mut positions = [0; N];
        for (position, column) in positions.iter_mut().zip(columns) {
            let mut found =
                (0..names.len()).filter(|&at| names[at].eq_ignore_ascii_case(column.name()));
            *position = found.next().filter(|_| found.next().is_none())?;
        }
        Some((Header { columns, positions, names }, splitter))
    })
}

/// Shows `visit` each row of the file, or of standard input for `-`. Columns may come in any order
/// and among others. Any error names the file and the line, and so does a note on standard error
/// for a row that could be read in two ways.
pub fn read<const N: usize>(
    path: &Path,
    columns: [Column; N],
    visit: impl FnMut(&Row<'_, N>) -> Result<()>,
) -> Result<()> {
    let is_piped = path == Path::new("-");
    let name = if is_piped { "standard input".into() } else { path.display().to_string() };
    let bytes: Box<dyn Read> = match is_piped {
        true => Box::new(io::stdin()),
        false => Box::new(user_file::open(path).context(name.clone())?),
    };
    let text = DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(bytes);
    let mut sorter = Sorter {
        file: &name,
        totals: Totals::default(),
        noted: HashSet::new(),
        unnamed_total: None,
    };
    read_rows(BufReader::new(text), columns, &mut sorter, visit).context(name.clone())?;
    if let Some(line) = sorter.unnamed_total {
        sorter.note(
            line,
            "it is read as data, though it has the sums of the rows above, as a total does",
        );
    }
    Ok(())
}

/// Sorts data from totals, and tells the user where that took a guess.
struct Sorter<'a> {
    file: &'a str,
    totals: Totals,
    noted: HashSet<&'static str>,
    /// The line of the last row so far, if that has the sums of the others. Any other row has those by chance.
    unnamed_total: Option<u64>,
}

impl Sorter<'_> {
    /// Each note is printed only for the first line that calls for it.
    fn note(&mut self, line: u64, note: &'static str) {
        if self.noted.insert(note) {
            eprintln!("note: {}: line {line}: {note}", self.file);
        }
    }

    fn is_data<const N: usize>(&mut self, row: &Row<'_, N>) -> Result<bool> {
        self.unnamed_total = None;
        match row.judge(&mut self.totals) {
            Verdict::Data => {}
            Verdict::Total => {
                self.note(row.line, "it is a total, and such rows are left out");
                return Ok(false);
            }
            Verdict::Ambiguous => bail!(
                "it has the name and the size of a total of the rows above; delete it, or rename it if it is data"
            ),
            Verdict::NamedLikeTotal => {
                self.note(row.line, "it is read as data, though it is named like a total")
            }
            Verdict::SumsLikeTotal => self.unnamed_total = Some(row.line),
        }
        row.check_width().map(|()| true)
    }
}

fn read_rows<const N: usize>(
    text: impl BufRead,
    columns: [Column; N],
    sorter: &mut Sorter,
    mut visit: impl FnMut(&Row<'_, N>) -> Result<()>,
) -> Result<()> {
    let no_header = || {
        let names = columns.map(Column::name).join(",");
        anyhow!("line 1: expected a header that names each of these columns once: {names}")
    };
    let unclosed = |line| anyhow!("line {line}: a quote is not closed");
    let mut found = None;
    // The first line and the text so far of a row that has a line break inside quotes.
    let mut unfinished = None::<(u64, Vec<u8>)>;
    for_each_line(text, |number, bytes| {
        let Some((header, splitter)) = &mut found else {
            found = find_header(bytes, columns);
            return if number > TITLE_LINES_MAX { Err(no_header()) } else { Ok(()) };
        };
        let (line, mut text) = unfinished.take().unwrap_or((number, Vec::new()));
        text.extend_from_slice(bytes);
        ensure!(text.len() as u64 <= LINE_BYTES_MAX, unclosed(line));
        let cells = splitter.split(&text)?;
        let row = Row { line, header, cells: &cells };
        if text.starts_with(b"#") {
            if row.is_comment() {
                return Ok(());
            }
            sorter.note(
                line,
                "it begins with `#` but has a row's cells, and such lines are read as rows",
            );
        }
        if splitter.is_inside_quotes() {
            text.push(b'\n');
            unfinished = Some((line, text));
            return Ok(());
        }
        let is_markdown_fence = text == b"```";
        if is_markdown_fence || cells.iter().all(String::is_empty) {
            return Ok(());
        }
        let outcome =
            sorter.is_data(&row).and_then(|is_data| if is_data { visit(&row) } else { Ok(()) });
        outcome.with_context(|| format!("line {line}"))
    })?;
    if let Some((line, _)) = unfinished {
        return Err(unclosed(line));
    }
    found.map(drop).ok_or_else(no_header)
}
