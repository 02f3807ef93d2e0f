//! What goes to the terminal. Results go to stdout, and everything else to stderr.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
};

use comfy_table::{Table, presets};
use serde::Serialize;

/// Unlike `println!`, it does not panic on a closed pipe.
pub fn line(text: impl Display) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub fn note(text: impl Display) {
    writeln!(io::stderr(), "{text}").ok();
}

pub fn warn_if_stale(is_stale: bool) {
    if is_stale {
        note("warning: no majority answers, so this is stale: it may lack the latest writes");
    }
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    line(serde_json::to_string(value)?)
}

/// Standard output without its search for line ends.
pub fn raw_stdout() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}

/// Users' text, with nothing left in it that a terminal would take as a command.
pub fn printable(text: &str) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    if text.contains(char::is_control) { text.chars().map(escape).collect() } else { text.into() }
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// Columns without rules, so that `awk` can read them too.
pub fn columns(rows: impl IntoIterator<Item = Vec<String>>) -> anyhow::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    line(table.trim_fmt())
}
