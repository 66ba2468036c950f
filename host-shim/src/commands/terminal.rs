//! Text for a terminal.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use anyhow::Result;
use serde_json::Value;
use tabwriter::TabWriter;
use warmpath_control::story;

/// Lines of text. Consecutive rows are aligned as a table.
#[derive(Default)]
pub struct Page(String);

impl Page {
    /// Replaces control characters, because names come from clients and must not steer the
    /// terminal.
    pub fn row<T: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = T>) {
        let printable = |cell: T| cell.as_ref().replace(char::is_control, " ");
        let cells = cells.into_iter().map(printable);
        self.0 += Vec::from_iter(cells).join("\t").trim_end();
        self.0.push('\n');
    }

    pub fn line(&mut self, text: impl AsRef<str>) {
        self.row([text]);
    }

    pub fn print(&self) -> Result<()> {
        let mut aligned = TabWriter::new(Vec::new());
        aligned.write_all(self.0.as_bytes())?;
        print(&aligned.into_inner()?)
    }
}

/// Writes to standard output. It is no error if the reader, such as `head`, has closed the pipe.
pub fn print(output: &[u8]) -> Result<()> {
    match io::stdout().write_all(output) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

pub fn print_json(value: &Value) -> Result<()> {
    print(format!("{value:#}\n").as_bytes())
}

pub fn seconds(seconds: f64) -> String {
    story::time(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

pub fn share(part: f64, whole: f64) -> String {
    match whole {
        0.0 => "-".into(),
        _ => format!("{:.0}%", 100.0 * part / whole),
    }
}
