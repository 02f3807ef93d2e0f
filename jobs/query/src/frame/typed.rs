//! Rows by key, as a program's own types.

use std::sync::Arc;

use arrow::{array::RecordBatch, datatypes::FieldRef};
use serde::{Serialize, de::DeserializeOwned};

use super::{Attempts, Freshness, Key, Transaction};
use crate::{
    Error,
    catalog::{Catalog, Reach},
    error::no_such,
};

/// A mutable dataframe by its name, whichever has that at the time of each call.
#[derive(Clone)]
pub struct Dataframe {
    pub catalog: Arc<Catalog>,
    pub name: String,
    pub grant: dunlin_placement::Grant,
}

/// One attempt at a transaction.
pub struct Edit(Transaction);

fn misfit(error: serde_arrow::Error) -> Error {
    Error::Failed(format!("the type does not fit the columns: {error}"))
}

pub fn typed_rows<T: DeserializeOwned>(batch: &RecordBatch) -> Result<Vec<T>, Error> {
    serde_arrow::from_record_batch(batch).map_err(misfit)
}

impl Dataframe {
    pub async fn begin(&self, reach: Reach, attempts: &Attempts) -> Result<Edit, Error> {
        let table = match self.catalog.remembered(&self.name) {
            Some(table) => table,
            None => {
                self.catalog.find(&self.name).await?.ok_or(dunlin_placement::Error::NotFound)?
            }
        };
        table.admit(&self.grant, reach)?;
        Transaction::new(&self.catalog, table, Freshness::Current, attempts.claim).map(Edit)
    }

    /// Commits `edit` if that is the `outcome` of its work. Returns whether the work is to be done again.
    pub async fn end(
        &self,
        Edit(mut edit): Edit,
        outcome: Result<(), Error>,
        attempts: &mut Attempts,
    ) -> Result<bool, Error> {
        let outcome = match outcome {
            Ok(()) => edit.commit().await,
            // It may be down to a definition that is out of date.
            Err(Error::Failed(_))
                if !edit.is_confirmed && !self.catalog.is_current(&edit.table).await? =>
            {
                Err(edit.table.conflict())
            }
            Err(error) => Err(error),
        };
        match outcome {
            Ok(()) => Ok(false),
            Err(error) => {
                attempts.after(error, &self.catalog, Some(&edit.table)).await.map(|()| true)
            }
        }
    }
}

impl Edit {
    /// `key` is one value, or a tuple or a struct of several.
    fn key(&self, key: &impl Serialize) -> Result<Key, Error> {
        let shape = &self.0.shape;
        let fields: Vec<FieldRef> = shape.key_fields().map(|it| it.clone().into()).collect();
        let columns = match fields.len() {
            1 => serde_arrow::to_arrow(&fields, [(key,)]),
            _ => serde_arrow::to_arrow(&fields, [key]),
        };
        Ok(shape.keys_of(&columns.map_err(misfit)?).swap_remove(0))
    }

    pub async fn get<T: DeserializeOwned>(
        &mut self,
        key: &impl Serialize,
    ) -> Result<Option<T>, Error> {
        let found = self.0.get(&[self.key(key)?]).await?;
        let rows = self.0.shape.decode(found.iter().flatten())?;
        Ok(typed_rows(&rows)?.pop())
    }

    /// Columns that `row` has no field for get their defaults.
    pub fn put(&mut self, row: &impl Serialize) -> Result<(), Error> {
        let (shape, all) = (&self.0.shape, self.0.shape.schema.fields());
        // serde_arrow would pass over a field that is no column.
        let serde_json::Value::Object(named) =
            serde_json::to_value(row).map_err(|error| error.to_string())?
        else {
            return Err(Error::Failed(
                "a row is a struct or a map, with the columns' names".into(),
            ));
        };
        let position = |name: &String| {
            let unknown = || no_such("column", name, all.iter().map(|it| it.name()));
            all.find(name).map(|(position, _)| position).ok_or_else(unknown)
        };
        let positions = named.keys().map(position).collect::<Result<Vec<_>, _>>()?;
        let fields: Vec<FieldRef> =
            positions.iter().map(|it| (*all[*it]).clone().with_nullable(true).into()).collect();
        let given =
            positions.into_iter().zip(serde_arrow::to_arrow(&fields, [row]).map_err(misfit)?);
        let (key, row) = shape.encode(&shape.complete(&Vec::from_iter(given), 1)?)?.swap_remove(0);
        self.0.set(key, Some(row))
    }

    pub fn delete(&mut self, key: &impl Serialize) -> Result<(), Error> {
        self.0.set(self.key(key)?, None)
    }
}
