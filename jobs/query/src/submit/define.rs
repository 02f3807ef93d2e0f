//! Making, altering and dropping tables. Each is one change of one head.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_placement::{Condition, Error as Cause, Touch};

use super::run::Run;
use crate::{
    Error,
    bind::{Change, Effect},
    catalog::{self, Body, Definition, Table},
    frame, ipc,
};

/// Where another writer has come between, the statement is bound again, and may then be refused.
fn unless_overtaken<T>(outcome: Result<T, Cause>, table: &Definition) -> Result<(), Error> {
    match outcome {
        Err(Cause::WrongVersion { .. } | Cause::NotFound) => Err(table.conflict()),
        outcome => Ok(outcome.map(drop)?),
    }
}

impl Run<'_> {
    pub(super) async fn carry_out(&mut self, effect: Effect) -> Result<(), Error> {
        let catalog = self.origin.tables.catalog.clone();
        match effect {
            Effect::Change(table, change) => self.change(&table, change).await,
            Effect::Triples(change, adds) => self.change_triples(change, adds).await,
            Effect::Create(definition, condition, first_rows) => {
                self.origin.tables.confirm(false).await?;
                if !catalog.create(&definition, condition).await? {
                    return Err(definition.conflict());
                }
                match first_rows {
                    Some(rows) => self.load(&definition, rows).await,
                    None => Ok(()),
                }
            }
            Effect::AddColumn(table, field, default) => {
                self.add_column(&table, field, default).await
            }
            Effect::CreateQuery(definition, condition, lineage) => {
                self.lineage.push(lineage);
                Box::pin(self.carry_out(Effect::Create(definition.clone(), condition, None)))
                    .await?;
                self.fence_proxies(&definition).await;
                Ok(())
            }
            Effect::Redefine(table, definition, lineage) => {
                self.lineage.extend(lineage);
                self.origin.tables.confirm(false).await?;
                self.redefine(&table, &definition).await?;
                self.fence_proxies(&definition).await;
                self.fence_proxies(&table).await;
                self.fence(&table, false).await;
                Ok(())
            }
            Effect::Push(table, change) => self.push(&table, change).await,
            Effect::Drop(table) => {
                self.drop_table(&table).await?;
                self.fence_proxies(&table).await;
                Ok(())
            }
            Effect::Compact(table) => frame::compact(&catalog.store, table, false).await,
        }
    }

    /// A dataframe that does not get all of its first rows is not made.
    async fn load(&mut self, definition: &Definition, rows: Change) -> Result<(), Error> {
        let (origin, path) = (self.origin.clone(), catalog::path_of(&definition.name)?);
        let table = origin.tables.catalog.read(&path).await?.filter(|it| it.id == definition.id);
        let table = table.ok_or_else(|| definition.conflict())?;
        let outcome = match self.change(&table, rows).await {
            Ok(()) => origin.tables.commit().await,
            Err(error) => Err(error),
        };
        origin.tables.start_afresh(None).await;
        if outcome.is_err() {
            // Only if it is still loading. If this fails, DROP or upkeep removes it.
            origin
                .store
                .files()
                .remove_if(&path, Condition::IfLabelled(table.file.labelled))
                .await
                .ok();
        }
        outcome
    }

    async fn add_column(&self, table: &Table, field: Field, default: Bytes) -> Result<(), Error> {
        let mut mutable = table.mutable().cloned().unwrap_or_default();
        mutable.defaults.push(default);
        let fields: Vec<_> = table.schema.fields().iter().cloned().chain([field.into()]).collect();
        let (schema, body) = (ipc::encode_schema(&Schema::new(fields))?, Body::Mutable(mutable));
        self.redefine(table, &Definition { schema, body, ..table.definition.clone() }).await
    }

    /// The statement has taken effect, and the swarm will see to the rest if this fails.
    async fn fence(&mut self, table: &Table, is_dropped: bool) {
        let catalog = &self.origin.tables.catalog;
        if let Err(error) = catalog.streams.fence(catalog, table, is_dropped).await {
            self.settled
                .warn(vec![format!("`{}` may go on as it was for a moment: {error}", table.name)]);
        }
    }

    /// As with [`Self::fence`], a failure only delays it.
    async fn fence_proxies(&mut self, table: &Definition) {
        let (catalog, Some(query)) = (&self.origin.tables.catalog, table.query()) else { return };
        if let Err(error) = catalog.streams.fence_proxies(catalog, query).await {
            let warning =
                format!("edge proxies may not heed `{}` for a moment: {error}", table.name);
            self.settled.warn(vec![warning]);
        }
    }

    async fn redefine(&self, table: &Table, definition: &Definition) -> Result<(), Error> {
        let (label, file) = (codec::encode(definition), &table.file);
        let relabelled = self
            .origin
            .store
            .files()
            .relabel(&file.path, label, Condition::IfLabelled(file.labelled), Touch::SetTime)
            .await;
        self.origin.tables.catalog.forget(table);
        unless_overtaken(relabelled, table)
    }

    async fn drop_table(&mut self, table: &Arc<Table>) -> Result<(), Error> {
        let (catalog, file) = (&self.origin.tables.catalog, &table.file);
        let removed = catalog
            .store
            .files()
            .remove_if(&file.path, Condition::IfGeneration(file.summary.generation))
            .await;
        catalog.forget(table);
        unless_overtaken(removed, table)?;
        self.fence(table, true).await;
        Ok(())
    }
}
