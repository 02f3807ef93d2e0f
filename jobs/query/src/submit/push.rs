//! `INSERT`, `UPDATE` and `DELETE` on a stream, whose rows become events.

use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use futures::TryStreamExt;

use super::run::Run;
use crate::{
    Error,
    bind::{Action, Change},
    catalog::{
        Table,
        lineage::{Lineage, Object},
    },
    frame::{Shape, conform},
    plan::here::batch_of,
    stream::EventKind,
};

fn events(
    action: &Action,
    rows: &RecordBatch,
    shape: &Shape,
) -> Result<(EventKind, RecordBatch), Error> {
    let (all, count) = (Vec::from_iter(0..shape.schema.fields().len()), rows.num_rows());
    let at = |positions: &[usize], first: usize| {
        Vec::from_iter(positions.iter().copied().zip(rows.columns()[first..].iter().cloned()))
    };
    Ok(match action {
        Action::Insert(columns, _) => (EventKind::Insert, shape.complete(&at(columns, 0), count)?),
        Action::Update(columns) => {
            let values = [at(columns, all.len()), at(&all, 0)].concat();
            (EventKind::Replace, shape.complete(&values, count)?)
        }
        Action::Delete { has_only_keys } => {
            let fields = shape.schema.fields();
            let mut columns =
                Vec::from_iter(fields.iter().map(|it| new_null_array(it.data_type(), count)));
            for (position, values) in at(if *has_only_keys { &shape.key } else { &all }, 0) {
                columns[position] = conform(&values, &fields[position])?;
            }
            (EventKind::Delete, batch_of(columns, count)?)
        }
    })
}

impl Run<'_> {
    pub(super) async fn push(&mut self, table: &Arc<Table>, change: Change) -> Result<(), Error> {
        if !self.is_alone {
            return Err(Error::Failed("a stream takes its events outside transactions".into()));
        }
        let (catalog, shape, mut count) = (self.origin.tables.catalog.clone(), table.shape()?, 0);
        let (mut batches, job) = self.rows(change.rows).await?;
        self.origin.tables.confirm(false).await?;
        let pushing = async {
            while let Some(rows) = batches.try_next().await? {
                let (kind, rows) = events(&change.action, &rows, &shape)?;
                let (stored, warnings) = catalog.streams.push(&catalog, table, kind, rows).await?;
                count += stored;
                self.settled.warn(warnings);
            }
            Ok::<_, Error>(())
        };
        let outcome = pushing.await;
        outcome.map_err(|error| match count {
            0 => error,
            _ => format!("{error}\n  the {count} events before that are stored, and stay").into(),
        })?;
        let lineage = Lineage::new(Object::table(table), &change.sources, job.map(|it| it.0.id()));
        self.note_changes(count, lineage);
        Ok(())
    }
}
