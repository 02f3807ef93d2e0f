//! Checking distributed SQL against a single DataFusion, on the same Parquet files.

mod generator;
mod peers;
mod tables;
pub mod tpch;

use std::{fmt, ops::Range};

use anyhow::Result;

pub use self::{
    peers::{BURN, Peers},
    tables::{Reference, Rows, Tables},
};

/// The planner's sizes follow it: the first shuffles everything, the last runs in one vertex.
const EXTENT_SIZES: [&str; 4] = ["4KiB", "8KiB", "64KiB", "16MiB"];

#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Tally {
    pub same: usize,
    /// Those of `same` that have any rows.
    pub with_rows: usize,
    /// Queries that DataFusion cannot run.
    pub refused: usize,
    pub differences: Vec<String>,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { same, with_rows, refused, differences } = self;
        let differ = differences.len();
        write!(
            f,
            "{same} the same ({with_rows} with rows), {differ} different, {refused} that DataFusion cannot run"
        )
    }
}

/// Runs the query of each seed on five peers.
pub async fn compare(seeds: Range<u64>) -> Result<Tally> {
    let (swarm, tables) =
        (Peers::start(5, &[("extent_size", EXTENT_SIZES[0])]).await?, generator::tables()?);
    let (peer, mut tally) = (&swarm.nodes[0], Tally::default());
    tables.load(peer).await?;
    let references = [tables.reference(Some(1)).await?, tables.reference(Some(4)).await?];
    for (turn, extent_size) in EXTENT_SIZES.into_iter().enumerate() {
        peer.set([("extent_size", extent_size)]).await?;
        for seed in seeds.clone().filter(|seed| (seed % 7) as usize / 2 == turn) {
            let (query, is_ordered) = generator::query(seed);
            let comparable = |rows: Rows| if is_ordered { rows } else { rows.sorted() };
            let Ok(expected) = references[0].run(&query).await.map(comparable) else {
                tally.refused += 1;
                continue;
            };
            let difference = match tables.run(peer, &query).await.map(comparable) {
                Ok(found) => found.difference_from(&expected),
                Err(error) => Some(format!("{error:#}")),
            };
            let Some(difference) = difference else {
                (tally.same, tally.with_rows) =
                    (tally.same + 1, tally.with_rows + usize::from(!expected.0.is_empty()));
                continue;
            };
            let by_itself = references[1].run(&query).await.map(comparable);
            let by_itself = by_itself.map_or_else(
                |error| Some(error.to_string()),
                |rows| rows.difference_from(&expected),
            );
            let by_itself = by_itself
                .map(|also| format!("\nwith four partitions DataFusion differs too: {also}"));
            tally.differences.push(format!(
                "seed {seed}, extent_size={extent_size}: {query}\n{difference}{}",
                by_itself.unwrap_or_default()
            ));
        }
    }
    Ok(tally)
}
