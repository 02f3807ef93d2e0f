//! Random statements on a mutable dataframe and on a plain map, with compaction and restarts between them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use dunlin::{ErrorKind, Peer};
use dunlin_chaos::sql::{Peers, Rows};
use rand::{RngExt, SeedableRng, rngs::StdRng};

const SEEDS: std::ops::Range<u64> = 0..2;
const STEPS: usize = 110;
const NUMBERS: i64 = 400;
const GROUPS: [&str; 3] = ["", "a", "ab"];

/// The key is `(g, k)`. A row is `v`, and then the columns that have been added.
#[derive(Clone, Default)]
struct Model {
    rows: BTreeMap<(&'static str, i64), Vec<i64>>,
    defaults: Vec<i64>,
}

type Filter = Box<dyn Fn(&(&str, i64), &[i64]) -> bool>;

impl Model {
    fn new_row(&self, v: i64) -> Vec<i64> {
        [&[v], &self.defaults[..]].concat()
    }

    fn shown(&self, filter: &Filter) -> Vec<Vec<String>> {
        let passing = self.rows.iter().filter(|(key, row)| filter(key, row));
        let row = |((g, k), row): (&(&str, i64), &Vec<i64>)| {
            [g.to_string()]
                .into_iter()
                .chain([k].into_iter().chain(row).map(i64::to_string))
                .collect()
        };
        passing.map(row).collect()
    }

    /// Makes up a statement and applies it, unless it is to be refused.
    fn change(&mut self, dice: &mut StdRng) -> (String, bool) {
        let (g, v) = (GROUPS[dice.random_range(0..GROUPS.len())], dice.random_range(0..1000));
        let first = dice.random_range(-NUMBERS..NUMBERS);
        let numbers = first..first + [1, 3, 300][dice.random_range(0..3)];
        let source = match numbers.end - first {
            ..=3 => format!(
                "VALUES {}",
                Vec::from_iter(numbers.clone().map(|k| format!("('{g}', {k}, {v})"))).join(", ")
            ),
            _ => format!("SELECT '{g}', value, {v} FROM range({first}, {})", numbers.end),
        };
        let ((sql, filter), mut rows, new) =
            (self.filter(dice), self.rows.clone(), self.new_row(v));
        let passing = Vec::from_iter(
            self.rows.iter().filter(|(key, row)| filter(key, row)).map(|(key, _)| *key),
        );
        let mut is_refused = false;
        let statement = match dice.random_range(0..9) {
            0 => {
                numbers.for_each(|k| is_refused |= rows.insert((g, k), new.clone()).is_some());
                format!("INSERT INTO t (g, k, v) {source}")
            }
            1 | 2 => {
                rows.extend(numbers.map(|k| ((g, k), new.clone())));
                format!("UPSERT INTO t (g, k, v) {source}")
            }
            3 => {
                numbers.for_each(|k| _ = rows.entry((g, k)).or_insert(new.clone()));
                format!("INSERT INTO t (g, k, v) {source} ON CONFLICT DO NOTHING")
            }
            4 => {
                numbers.for_each(|k| {
                    _ = rows
                        .entry((g, k))
                        .and_modify(|row| row[0] += if row[0] < 500 { v } else { 0 })
                        .or_insert(new.clone())
                });
                format!(
                    "INSERT INTO t (g, k, v) {source} ON CONFLICT (k, g) DO UPDATE SET v = t.v + excluded.v WHERE t.v < 500"
                )
            }
            5 | 6 => {
                let column = dice.random_range(0..=self.defaults.len());
                passing.iter().for_each(|key| {
                    rows.entry(*key).or_default()[column] = (self.rows[key][0] + key.1 + v) % 1000
                });
                format!(
                    "UPDATE t SET {} = (v + k + {v}) % 1000 WHERE {sql}",
                    if column == 0 { "v".into() } else { format!("c{column}") }
                )
            }
            7 => {
                rows.retain(|key, _| !passing.contains(key));
                passing.iter().for_each(|key| {
                    is_refused |= rows.insert((key.0, key.1 + 1), self.rows[key].clone()).is_some()
                });
                format!("UPDATE t SET k = k + 1 WHERE {sql}")
            }
            _ => {
                rows.retain(|key, _| !passing.contains(key));
                format!("DELETE FROM t WHERE {sql}")
            }
        };
        if !is_refused {
            self.rows = rows;
        }
        (statement, is_refused)
    }

    /// Half of them name keys, and the others scan.
    fn filter(&self, dice: &mut StdRng) -> (String, Filter) {
        let existing = self.rows.keys().nth(dice.random_range(0..=self.rows.len()));
        let ((g, k), n) = (existing.copied().unwrap_or(("a", 0)), dice.random_range(0..7));
        match dice.random_range(0..4) {
            0 => (format!("k = {k} AND g = '{g}'"), Box::new(move |key, _| *key == (g, k))),
            1 => (
                format!("g IN ('{g}', 'a') AND (k = {k} OR k IN ({k}, {k} + {n})) AND v % 5 <> 0"),
                Box::new(move |key, row| {
                    [g, "a"].contains(&key.0) && [k, k + n].contains(&key.1) && row[0] % 5 != 0
                }),
            ),
            2 => (
                format!("k BETWEEN {k} AND {k} + 90"),
                Box::new(move |key, _| (k..=k + 90).contains(&key.1)),
            ),
            _ => (
                format!("v > 900 OR v % 7 = {n}"),
                Box::new(move |_, row| row[0] > 900 || row[0] % 7 == n),
            ),
        }
    }
}

async fn rows(peer: &Peer, script: &str) -> Result<Vec<Vec<String>>> {
    Ok(Rows::query(peer, script).await?.0)
}

async fn step(swarm: &mut Peers, model: &mut Model, dice: &mut StdRng) -> Result<()> {
    let node = dice.random_range(0..swarm.nodes.len());
    let (mut after, mut script, mut is_refused) = (model.clone(), String::new(), false);
    let mut expected = None;
    match dice.random_range(0..30) {
        0 => return swarm.restart(&[node]).await,
        1 => return swarm.restart(&[0, 1, 2]).await,
        2..=4 => script = "COMPACT t".into(),
        5 => {
            let default = dice.random_range(0..9);
            after.defaults.push(default);
            after.rows.values_mut().for_each(|row| row.push(default));
            script = format!(
                "ALTER DATAFRAME t ADD COLUMN c{} BIGINT DEFAULT {default}",
                after.defaults.len()
            );
        }
        6..=12 => {
            for _ in 0..3 {
                let (statement, refusal) = after.change(dice);
                (script, is_refused) = (format!("{script}{statement}; "), is_refused || refusal);
                if expected.is_none() && dice.random_bool(0.5) {
                    let (sql, filter) = after.filter(dice);
                    (script, expected) = (
                        format!("{script}FROM t WHERE {sql} ORDER BY g, k; "),
                        Some(after.shown(&filter)),
                    );
                }
            }
            let commits = dice.random_bool(0.8);
            script = format!("BEGIN; {script}{}", if commits { "COMMIT" } else { "ROLLBACK" });
            if !commits {
                after = model.clone();
            }
        }
        _ => (script, is_refused) = after.change(dice),
    }
    match rows(&swarm.nodes[node], &script).await {
        Ok(found) => {
            ensure!(
                !is_refused && expected.is_none_or(|it| it == found),
                "{script} gave {found:?}"
            );
            *model = after;
        }
        Err(error) => {
            let is_a_mistake = error
                .downcast_ref::<dunlin::Error>()
                .is_some_and(|it| it.kind() == ErrorKind::Script);
            ensure!(
                is_refused && is_a_mistake && error.to_string().contains("duplicate key"),
                "{script}: {error}"
            );
        }
    }
    let everything = ("true".into(), Box::new(|_: &(&str, i64), _: &[i64]| true) as Filter);
    let ((sql, filter), reader) = (
        if dice.random_bool(0.4) { everything } else { model.filter(dice) },
        &swarm.nodes[dice.random_range(0..3)],
    );
    let found = rows(reader, &format!("FROM t WHERE {sql} ORDER BY g, k")).await?;
    ensure!(found == model.shown(&filter), "after {script}, the rows with {sql} are {found:?}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn random_statements_do_to_a_dataframe_what_they_do_to_a_map() -> Result<()> {
    let seeds =
        std::env::var("MODEL_SEEDS").map_or(Ok(SEEDS), |count| count.parse().map(|it| 0..it))?;
    for seed in seeds {
        // So small that there are many segments, and upkeep compacts beside the statements too.
        let mut swarm = Peers::start(3, &[("extent_size", "4KiB")]).await?;
        let (mut model, mut dice) = (Model::default(), StdRng::seed_from_u64(seed));
        swarm.nodes[0]
            .run("CREATE MUTABLE DATAFRAME t (g VARCHAR, k INT, v BIGINT, PRIMARY KEY (g, k))")
            .await?;
        for number in 0..STEPS {
            step(&mut swarm, &mut model, &mut dice)
                .await
                .with_context(|| format!("seed {seed}, step {number}"))?;
        }
        ensure!(
            rows(&swarm.nodes[0], "FROM t ORDER BY g, k").await?
                == model.shown(&(Box::new(|_: &(&str, i64), _: &[i64]| true) as Filter))
        );
    }
    Ok(())
}
