//! Printing a script's rows.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Table, presets};
use dunlin::{
    Rowset,
    arrow::{
        array::RecordBatch,
        datatypes::Schema,
        util::display::{ArrayFormatter, FormatOptions},
    },
};
use dunlin_query::Encoder;
use futures::TryStreamExt;

use crate::{cli::Global, exit::wrong_call, print};

/// A table's widths depend on all its rows, so a long one is printed in parts.
const TABLE_ROWS: usize = 10_000;
/// Columns with less room than this are harder to read than lines that are too long.
const NARROWEST: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    /// With a header row
    Csv,
    /// One object a line
    Json,
    Parquet,
    Arrow,
}

impl Format {
    pub fn is_binary(self) -> bool {
        matches!(self, Self::Parquet | Self::Arrow)
    }
}

#[derive(Args)]
pub struct RowArgs {
    /// How to print rows [default: table, or json with --json]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Print no rows
    #[arg(short, long)]
    quiet: bool,
}

impl RowArgs {
    /// `None` if no rows are to be printed.
    pub fn format(&self, global: &Global) -> Result<Option<Format>> {
        let format = self.format.unwrap_or(if global.json { Format::Json } else { Format::Table });
        match format.is_binary() && std::io::stdout().is_terminal() {
            true => Err(wrong_call("that format is binary: send the output to a file or a pipe")),
            false => Ok((!self.quiet).then_some(format)),
        }
    }
}

/// Returns how many rows there were.
pub async fn print(rowset: &Rowset<'_>, format: Format) -> Result<usize> {
    let format = match format {
        Format::Table => return print_table(rowset).await,
        Format::Csv => dunlin_query::Format::Csv(Default::default()),
        Format::Json => dunlin_query::Format::Json,
        Format::Parquet => dunlin_query::Format::Parquet,
        Format::Arrow => dunlin_query::Format::Arrow,
    };
    let (mut encoder, mut out) = (Encoder::new(format, rowset.schema())?, print::raw_stdout()?);
    let (mut batches, mut rows) = (rowset.batches(), 0);
    while let Some(batch) = batches.try_next().await? {
        rows += batch.num_rows();
        out.write_all(&encoder.write(&batch)?)?;
    }
    out.write_all(&encoder.finish()?)?;
    Ok(rows)
}

async fn print_table(rowset: &Rowset<'_>) -> Result<usize> {
    let (schema, mut batches) = (rowset.schema(), rowset.batches());
    let (mut table, mut rows) = (empty_table(&schema), 0);
    while let Some(batch) = batches.try_next().await? {
        if table.row_count() >= TABLE_ROWS && batch.num_rows() > 0 {
            print::line(std::mem::replace(&mut table, empty_table(&schema)))?;
        }
        add_rows(&mut table, &batch)?;
        rows += batch.num_rows();
    }
    print::line(table).map(|()| rows)
}

fn empty_table(schema: &Schema) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_FULL_CONDENSED);
    // On a terminal, long cells wrap so that the table fits.
    if table.width().is_some_and(|width| usize::from(width) >= NARROWEST * schema.fields().len()) {
        table.set_content_arrangement(ContentArrangement::Dynamic);
    }
    table.set_header(schema.fields().iter().map(|field| print::printable(field.name())));
    for (column, field) in table.column_iter_mut().zip(schema.fields()) {
        if !field.data_type().is_string() && !field.data_type().is_nested() {
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
        if field.data_type().is_numeric() {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table
}

fn add_rows(table: &mut Table, batch: &RecordBatch) -> Result<()> {
    let options = FormatOptions::new().with_null("NULL");
    let columns = batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
    let columns = columns.collect::<Result<Vec<_>, _>>()?;
    for row in 0..batch.num_rows() {
        table.add_row(columns.iter().map(|cells| print::printable(&cells.value(row).to_string())));
    }
    Ok(())
}
