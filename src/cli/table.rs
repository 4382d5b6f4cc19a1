//! Streams rows to stdout as a text table or a JSON array.

use super::Format;
use serde::Serialize;
use std::io::{self, BufWriter, StdoutLock, Write};

/// Writes each row when it is added, so that a long table takes no memory.
pub struct TableWriter {
    output: BufWriter<StdoutLock<'static>>,
    format: Format,
    header: String,
    /// The number of rows written.
    pub row_count: usize,
}

impl TableWriter {
    /// `header` precedes the first row of a text table.
    pub fn new(format: Format, header: String) -> Self {
        Self {
            output: BufWriter::with_capacity(64 * 1024, io::stdout().lock()),
            format,
            header,
            row_count: 0,
        }
    }

    /// Writes `row` as JSON, or the text that `format_text` returns for it.
    pub fn write_row<T: Serialize>(
        &mut self,
        row: &T,
        format_text: impl FnOnce(&T) -> String,
    ) -> io::Result<()> {
        let is_first = self.row_count == 0;
        self.row_count += 1;
        if self.format == Format::Json {
            self.output
                .write_all(if is_first { b"[\n" } else { b",\n" })?;
            return Ok(serde_json::to_writer(&mut self.output, row)?);
        }
        if is_first {
            writeln!(self.output, "{}", self.header)?;
        }
        writeln!(self.output, "{}", format_text(row))
    }

    /// Ends the table. An empty text table is reported on stderr as `empty_message`.
    pub fn finish(mut self, empty_message: &str) -> io::Result<()> {
        match (self.format, self.row_count) {
            (Format::Json, 0) => self.output.write_all(b"[]\n")?,
            (Format::Json, _) => self.output.write_all(b"\n]\n")?,
            (Format::Text, 0) => super::print_error(empty_message),
            (Format::Text, _) => {}
        }
        self.output.flush()
    }
}
