//! TPC-H, with one process for each query: `dunlin sql`, `duckdb`, and a single DataFusion.

use std::time::Instant;

use anyhow::{Context, Result};
use dunlin_chaos::sql::{Rows, Tables, tpch};
use serde_json::json;

use super::{
    Plan, Processes,
    figures::{Comparison, Figures, Unit, median},
    machine,
    rivals::{datafusion, duckdb},
};

/// DuckDB divides and averages in floats, and DataFusion in decimals of six places.
const TOLERANCE: f64 = 1e-5;

#[derive(Clone, Copy)]
pub enum Engine<'a> {
    Dunlin(&'a Processes),
    DataFusion,
    DuckDb,
}

/// The tables, and the answers that a single DataFusion gives.
pub struct Tpch {
    tables: Tables,
    queries: Vec<(usize, String, Rows)>,
}

fn is_near(one: &str, other: &str) -> bool {
    let both = one.parse::<f64>().ok().zip(other.parse::<f64>().ok());
    one.contains('.') && both.is_some_and(|(a, b)| (a - b).abs() <= TOLERANCE * b.abs().max(1.0))
}

impl Tpch {
    pub fn generate(scale: f64) -> Result<Self> {
        let mut all = Self { tables: tpch::tables(scale)?, queries: Vec::new() };
        for (number, query) in tpch::NUMBERS.map(|number| (number, tpch::query(number, scale))) {
            let answer = all.answer(Engine::DataFusion, &query)?;
            all.queries.push((number, query, answer));
        }
        Ok(all)
    }

    pub fn load(&self, swarm: &Processes) -> Result<()> {
        swarm.run(&["put", "--recursive", &self.tables.folder().to_string_lossy(), "/"]).map(drop)
    }

    fn answer(&self, engine: Engine, query: &str) -> Result<Rows> {
        let tables = &self.tables;
        match engine {
            Engine::Dunlin(swarm) => swarm.query(&tables.script(query)),
            Engine::DuckDb => duckdb::query(tables.folder(), &tables.script(query)),
            Engine::DataFusion => {
                let files = tables.named_in(query).map(|name| tables.file(name)).collect();
                datafusion::Query { statements: query.into(), files }.in_a_process()
            }
        }
    }

    /// Returns each query's milliseconds.
    pub async fn round(&self, engine: Engine<'_>) -> Result<Vec<f64>> {
        machine::settle().await;
        let run = |(number, query, expected): &(usize, String, Rows)| {
            let began = Instant::now();
            let mut found =
                self.answer(engine, query).with_context(|| format!("query {number}"))?;
            let taken = 1e3 * began.elapsed().as_secs_f64();
            for (cell, wanted) in found.0.iter_mut().flatten().zip(expected.0.iter().flatten()) {
                if matches!(engine, Engine::DuckDb) && is_near(cell, wanted) {
                    cell.clone_from(wanted);
                }
            }
            tpch::check(*number, &found, expected).map(|()| taken)
        };
        self.queries.iter().map(run).collect()
    }
}

pub async fn measure(plan: &Plan, scale: f64) -> Result<Figures> {
    let (swarm, tpch) = (plan.swarm()?, Tpch::generate(scale)?);
    tpch.load(&swarm)?;
    let mut engines = vec![("Dunlin".into(), Engine::Dunlin(&swarm), Vec::new())];
    if plan.has_rivals() {
        engines.push((datafusion::name(), Engine::DataFusion, Vec::new()));
        engines.extend(duckdb::name()?.map(|name| (name, Engine::DuckDb, Vec::new())));
    }
    for _ in 0..plan.rounds() {
        for (_, engine, rounds) in &mut engines {
            rounds.push(tpch.round(*engine).await?);
        }
    }
    let (mut sums, mut each) = (Vec::new(), serde_json::Map::new());
    for (name, _, rounds) in engines {
        let of_query = |place: usize| median(rounds.iter().map(|round| round[place]).collect());
        let medians = (0..tpch.queries.len()).map(|place| of_query(place).round() as u64);
        each.insert(name.clone(), medians.collect());
        sums.push((name, rounds.iter().map(|round| round.iter().sum()).collect()));
    }
    let whole = Comparison::new(format!("TPC-H at scale {scale}"), Unit::Milliseconds, None, sums);
    Ok(Figures { comparisons: vec![whole], ..json!({ "each_query_ms": each }).into() })
}
