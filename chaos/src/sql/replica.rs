//! The rows that a watcher's events add up to. It refuses an event that makes no sense where it comes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use dunlin::{Event, EventKind};
use serde_json::{Map, Value};

type Row = Map<String, Value>;

#[derive(Default)]
pub struct Replica {
    /// By id, each with whether it is tentative.
    rows: BTreeMap<String, (Row, bool)>,
    position: u64,
    /// What the tentative events since the last stable one have replaced, each with its position.
    replaced: Vec<(u64, String, Option<(Row, bool)>)>,
}

impl Replica {
    pub fn apply(&mut self, event: &Event) -> Result<()> {
        ensure!(
            event.position > self.position,
            "after position {} came {}",
            self.position,
            event.json
        );
        self.position = event.position;
        let mut row: Row = event.row()?;
        let id = row.get("_id").context("an event has no id")?.to_string();
        row.retain(|name, _| !name.starts_with('_'));
        let old = match event.kind {
            EventKind::Undo(back_to) => {
                ensure!(
                    self.replaced.first().is_some_and(|it| it.0 == back_to + 1),
                    "{} does not go back to the last stable event",
                    event.json
                );
                for (_, id, old) in self.replaced.drain(..).rev() {
                    match old {
                        Some(old) => self.rows.insert(id, old),
                        None => self.rows.remove(&id),
                    };
                }
                return Ok(());
            }
            EventKind::Delete => self.rows.remove(&id),
            _ => self.rows.insert(id.clone(), (row, event.is_tentative)),
        };
        ensure!(
            old.is_none() == (event.kind == EventKind::Insert),
            "{} came, where its id had {old:?}",
            event.json
        );
        match event.is_tentative {
            true => self.replaced.push((event.position, id, old)),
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
