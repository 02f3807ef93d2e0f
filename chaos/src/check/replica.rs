//! The rows that a watcher's events add up to. It refuses an event that makes no sense where it comes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

type Row = Map<String, Value>;
/// With whether it is tentative.
type Marked = (Row, bool);

/// Takes events as `dunlin stream watch` prints them.
#[derive(Default)]
pub struct Replica {
    /// By id.
    rows: BTreeMap<String, Marked>,
    position: u64,
    /// What the tentative events since the last stable one have replaced, each with its position.
    replaced: Vec<(u64, String, Option<Marked>)>,
}

impl Replica {
    pub fn apply(&mut self, event: &Value) -> Result<()> {
        let (position, is_tentative) =
            (event["_position"].as_u64().unwrap_or(0), event["_tentative"] == true);
        ensure!(position > self.position, "after position {} came {event}", self.position);
        self.position = position;
        let (id, mut row) =
            (event["_id"].to_string(), event.as_object().context("an event is no object")?.clone());
        row.retain(|name, _| !name.starts_with('_'));
        let old = match event["_kind"].as_str() {
            Some("undo") => {
                let stable = self.replaced.first().map(|it| it.0 - 1);
                ensure!(
                    stable == event["_to"].as_u64(),
                    "{event} does not go back to the last stable event"
                );
                for (_, id, old) in self.replaced.drain(..).rev() {
                    match old {
                        Some(old) => self.rows.insert(id, old),
                        None => self.rows.remove(&id),
                    };
                }
                return Ok(());
            }
            Some("delete") => self.rows.remove(&id),
            _ => self.rows.insert(id.clone(), (row, is_tentative)),
        };
        ensure!(
            old.is_none() == (event["_kind"] == "insert"),
            "{event} came, where its id had {old:?}"
        );
        match is_tentative {
            true => self.replaced.push((position, id, old)),
            false => self.replaced.clear(),
        }
        Ok(())
    }

    /// In the order of their ids.
    pub fn rows(&self) -> Vec<Row> {
        self.rows.values().map(|(row, _)| row.clone()).collect()
    }

    pub fn is_tentative(&self) -> bool {
        self.rows.values().any(|(_, is_tentative)| *is_tentative)
    }
}
