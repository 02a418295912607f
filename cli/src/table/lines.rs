//! Splits text into lines, and lines into cells.

use std::io::{self, BufRead};

use anyhow::{Result, ensure};

pub const LINE_BYTES_MAX: u64 = 64 << 10;

/// Calls `visit` with each line's number and bytes. A line ends in LF, CRLF or CR.
pub fn for_each_line(
    mut text: impl BufRead,
    mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let (mut line, mut number, mut follows_cr) = (Vec::new(), 1, false);
    loop {
        let available = text.fill_buf()?;
        let end = available.iter().position(|byte| b"\r\n".contains(byte));
        line.extend_from_slice(&available[..end.unwrap_or(available.len())]);
        ensure!(
            line.len() as u64 <= LINE_BYTES_MAX,
            "line {number} is longer than {LINE_BYTES_MAX} bytes"
        );
        let (ending, consumed) =
            (end.map(|end| available[end]), end.map_or(available.len(), |end| end + 1));
        text.consume(consumed);
        if consumed == 0 {
            return visit(number, &line);
        }
        let Some(ending) = ending else { continue };
        if !(std::mem::replace(&mut follows_cr, ending == b'\r')
            && ending == b'\n'
            && line.is_empty())
        {
            visit(number, &line)?;
            number += 1;
        }
        line.clear();
    }
}

pub struct Splitter {
    reader: csv::Reader<io::Cursor<Vec<u8>>>,
    record: csv::ByteRecord,
}

impl Splitter {
    pub fn new(delimiter: u8) -> Self {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true);
        Self { reader: builder.from_reader(io::Cursor::default()), record: csv::ByteRecord::new() }
    }

    pub fn split(&mut self, line: &[u8]) -> Result<Vec<String>> {
        let input = self.reader.get_mut().get_mut();
        line.clone_into(input);
        input.push(b'\r');
        self.reader.seek_raw(io::SeekFrom::Start(0), csv::Position::new())?;
        self.reader.read_byte_record(&mut self.record)?;
        Ok(self.record.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()).collect())
    }

    /// Whether the text that was last split ends inside quotes. Only then does a cell take the CR that `split` adds.
    pub fn is_inside_quotes(&self) -> bool {
        self.record.as_slice().ends_with(b"\r")
    }
}
