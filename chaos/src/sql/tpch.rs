//! TPC-H's tables and queries, from the `tpchgen` crate, with the benchmark's validation parameters.

use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use tpchgen::{generators as rows, q_and_a::queries};
use tpchgen_arrow as batches;

use super::{Rows, Tables};

pub const NUMBERS: RangeInclusive<usize> = 1..=22;
/// Of tables at scale 1 or more. Smaller ones get as many row groups.
const GROUP_ROWS: f64 = 122_880.0;

const PARAMETERS: [&str; 22] = [
    "90",
    "15|BRASS|EUROPE",
    "BUILDING|1995-03-15",
    "1993-07-01",
    "ASIA|1994-01-01",
    "1994-01-01|0.06|24",
    "FRANCE|GERMANY",
    "BRAZIL|AMERICA|ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY|FRACTION",
    "MAIL|SHIP|1994-01-01",
    "special|requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45|MEDIUM POLISHED|49|14|23|45|19|3|36|9",
    "Brand#23|MED BOX",
    "300",
    "Brand#12|Brand#23|Brand#34|1|10|20",
    "forest|1994-01-01|CANADA",
    "SAUDI ARABIA",
    "13|31|23|29|30|18|17",
];

pub fn tables(scale: f64) -> Result<Tables> {
    let (mut tables, group) = (lineitem(scale)?, group_rows(scale));
    tables.add(
        "region",
        group,
        batches::RegionArrow::new(rows::RegionGenerator::new(scale, 1, 1)),
    )?;
    tables.add(
        "nation",
        group,
        batches::NationArrow::new(rows::NationGenerator::new(scale, 1, 1)),
    )?;
    tables.add(
        "supplier",
        group,
        batches::SupplierArrow::new(rows::SupplierGenerator::new(scale, 1, 1)),
    )?;
    tables.add(
        "customer",
        group,
        batches::CustomerArrow::new(rows::CustomerGenerator::new(scale, 1, 1)),
    )?;
    tables.add("part", group, batches::PartArrow::new(rows::PartGenerator::new(scale, 1, 1)))?;
    tables.add(
        "partsupp",
        group,
        batches::PartSuppArrow::new(rows::PartSuppGenerator::new(scale, 1, 1)),
    )?;
    tables.add(
        "orders",
        group,
        batches::OrderArrow::new(rows::OrderGenerator::new(scale, 1, 1)),
    )?;
    Ok(tables)
}

fn group_rows(scale: f64) -> usize {
    (GROUP_ROWS * scale.min(1.0)).max(100.0) as usize
}

/// The largest table alone.
pub fn lineitem(scale: f64) -> Result<Tables> {
    let (mut tables, rows) = (Tables::new()?, rows::LineItemGenerator::new(scale, 1, 1));
    tables.add("lineitem", group_rows(scale), batches::LineItemArrow::new(rows))?;
    Ok(tables)
}

/// # Panics
/// If `number` is not in [`NUMBERS`].
pub fn query(number: usize, scale: f64) -> String {
    let template = queries::query(number as i32)
        .expect("there are 22")
        .replace(" day (3)", " day")
        .replace(":s", "0");
    let parameters: Vec<_> = PARAMETERS[number - 1].split('|').enumerate().collect();
    // Last first, so that `:1` does not take the front of `:10`.
    let text = parameters
        .iter()
        .rev()
        .fold(template, |text, (place, value)| text.replace(&format!(":{}", place + 1), value));
    // At a tiny scale, no part would pass the fraction that the benchmark prescribes.
    let text = text.replace("FRACTION", &format!("{:.10}", 0.0001 / scale.max(0.1)));
    match number {
        2 | 18 | 21 => text.replace(';', " limit 100"),
        3 => text.replace(';', " limit 10"),
        10 => text.replace(';', " limit 20"),
        _ => text,
    }
}

/// The same rows in the same order. Query 11 alone has rows that tie, and may stand in any.
pub fn check(number: usize, found: &Rows, expected: &Rows) -> Result<()> {
    let untied = |Rows(rows): &Rows| {
        let mut rows = rows.clone();
        rows.chunk_by_mut(|a, b| number == 11 && a.last() == b.last()).for_each(<[_]>::sort);
        Rows(rows)
    };
    match untied(found).difference_from(&untied(expected)) {
        Some(difference) => bail!("query {number}: {difference}"),
        None => Ok(()),
    }
}
