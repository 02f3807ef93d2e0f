//! `catalog.triples`: what Dunlin knows of tables and files, and what users have added.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, StringArray},
    datatypes::{DataType, Field, Schema},
};
use dunlin_placement::{Condition, Error as Cause, Grant};

use super::{Body, Catalog, Definition, ObjectId, Reach, Table, lineage, lineage::Object, path_of};
use crate::{
    Error,
    cell::type_name,
    error::{excerpt, position_of},
    frame::{self, Freshness, Mutable, RightOfWay, Shape, Transaction},
    ipc,
};

pub const COLUMNS: [&str; 3] = ["relation", "object1", "object2"];
/// Users' triples, each with the prefix of the key that added it. No script can name it.
const OWN: &str = ".triples";
const MAX_OWN: usize = 100_000;
const BUILT_IN: [&str; 10] = [
    "NameOf",
    "KindOf",
    "Location",
    "Extractor",
    "Schema",
    "PartitionKey",
    "PrimaryKey",
    "DerivedFrom",
    "WrittenBy",
    "FormerNameOf",
];

pub type Triple = [String; 3];

fn of_table(table: &Table) -> impl Iterator<Item = Triple> {
    let id = table.id.to_string();
    let column = |it: &Arc<Field>| format!("{}:{}", it.name(), type_name(it.data_type()));
    let schema: Vec<_> = table.schema.fields().iter().map(column).collect();
    let mut facts = vec![
        ("KindOf", table.kind().name().into()),
        ("Schema", schema.join(", ")),
        ("PartitionKey", table.partition_key.join(", ")),
        ("PrimaryKey", table.primary_key().join(", ")),
    ];
    match &table.body {
        Body::Dataset(dataset) => {
            facts.extend(dataset.locations.iter().map(|it| ("Location", it.text.clone())));
            facts.extend(dataset.extraction.iter().map(|it| ("Extractor", it.name.clone())));
        }
        Body::Stream(_) | Body::Query(_) => {}
        _ => facts.push(("Location", table.file.path.to_string())),
    }
    let name = ["NameOf".into(), table.name.clone(), id.clone()];
    let facts = facts.into_iter().filter(|(_, value)| !value.is_empty());
    facts.map(move |(relation, value)| [relation.into(), id.clone(), value]).chain([name])
}

fn texts<const N: usize>(rows: &RecordBatch) -> impl Iterator<Item = [String; N]> {
    let text = |column: usize, row| rows.column(column).as_string::<i32>().value(row).to_owned();
    (0..rows.num_rows()).map(move |row| std::array::from_fn(|column| text(column, row)))
}

/// Each with the prefix of whoever added it.
async fn own(catalog: &Catalog, table: Option<&Table>) -> Result<Vec<(Triple, String)>, Error> {
    let Some(table) = table else { return Ok(Vec::new()) };
    let rows = frame::all_rows(&catalog.store, table).await?;
    Ok(texts(&rows)
        .map(|[relation, one, other, prefix]| ([relation, one, other], prefix))
        .collect())
}

/// G9: a key sees a triple only if it reaches every table and path that the triple names.
pub async fn all(catalog: &Catalog, grant: &Grant) -> Result<BTreeSet<Triple>, Error> {
    let (everything, path) = (Grant::default(), path_of(OWN)?);
    let (tables, records, own_table) =
        futures::try_join!(catalog.list(&everything), lineage::all(catalog), catalog.read(&path))?;
    let (mut triples, mut is_seen) = (BTreeSet::new(), BTreeMap::new());
    for table in &tables {
        let is_admitted = table.admit(grant, Reach::Read).is_ok();
        is_seen.extend(
            [table.id.to_string(), table.name.clone()].map(|it| (it.to_lowercase(), is_admitted)),
        );
        triples.extend(is_admitted.then(|| of_table(table)).into_iter().flatten());
    }
    for (.., lineage) in records.iter().filter(|(.., it)| it.made.is_seen_by(grant)) {
        let fact =
            |relation: &str, value: String| [relation.into(), lineage.made.text.clone(), value];
        let sources = lineage.sources.iter().filter(|it| it.is_seen_by(grant));
        triples.extend(sources.clone().map(|it| fact("DerivedFrom", it.text.clone())));
        triples.extend(lineage.job.map(|job| fact("WrittenBy", job.to_string())));
        let dropped = sources
            .chain([&lineage.made])
            .filter(|it| !is_seen.contains_key(&it.text.to_lowercase()));
        triples.extend(
            dropped
                .filter_map(|it| Some(["FormerNameOf".into(), it.name.clone()?, it.text.clone()])),
        );
    }
    let reaches = |text: &String| match text.starts_with('/') {
        true => Some(Object::path(text).is_seen_by(grant)),
        false => is_seen.get(&text.to_lowercase()).copied(),
    };
    for (triple, prefix) in own(catalog, own_table.as_deref()).await? {
        let [_, one, other] = triple.each_ref().map(reaches);
        let is_about_its_own = one == Some(true) && other != Some(false);
        triples.extend((grant.covers(&prefix) || is_about_its_own).then_some(triple));
    }
    Ok(triples)
}

async fn own_table(catalog: &Catalog) -> Result<Arc<Table>, Error> {
    let path = path_of(OWN)?;
    if let Some(table) = catalog.read(&path).await? {
        return Ok(table);
    }
    let fields: Vec<_> = COLUMNS
        .iter()
        .chain(&["prefix"])
        .map(|it| Field::new(*it, DataType::Utf8, false))
        .collect();
    let defaults = fields.iter().map(|it| Shape::default_of(it, None)).collect::<Result<_, _>>()?;
    let definition = Definition {
        id: ObjectId(catalog.store.rpc().env.random()),
        name: OWN.into(),
        prefix: None,
        partition_key: Vec::new(),
        body: Body::Mutable(Mutable {
            key: (0..fields.len()).collect(),
            defaults,
            ..Mutable::default()
        }),
        schema: ipc::encode_schema(&Schema::new(fields))?,
    };
    catalog.create(&definition, Condition::IfAbsent).await?;
    Ok(catalog.read(&path).await?.ok_or(Cause::NotFound)?)
}

/// Adds or removes users' triples, all or none. `columns` are [`COLUMNS`].
pub async fn change(
    catalog: &Arc<Catalog>,
    grant: &Grant,
    columns: &[ArrayRef],
    adds: bool,
) -> Result<(), Error> {
    let (table, prefix) =
        (own_table(catalog).await?, grant.prefix.as_ref().map_or("/", |it| it.as_str()));
    let (shape, existing) = (table.shape()?, own(catalog, Some(&table)).await?);
    let given = columns
        .iter()
        .zip(shape.schema.fields())
        .map(|(it, field)| Ok((field.name(), frame::conform(it, field)?)));
    let given: BTreeSet<Triple> =
        texts(&RecordBatch::try_from_iter(given.collect::<Result<Vec<_>, Error>>()?)?).collect();
    let shown =
        |triple: &Triple| format!("({})", triple.each_ref().map(|it| excerpt(it)).join(", "));
    if let Some(triple) =
        given.iter().find(|it| position_of(&it[0], BUILT_IN.into_iter()).is_some())
    {
        return Err(format!(
            "{} is of a relation that Dunlin keeps itself, and cannot be added or removed",
            shown(triple)
        )
        .into());
    } else if adds && existing.len() + given.len() > MAX_OWN {
        return Err(format!("users' own triples are limited to {MAX_OWN}").into());
    }
    let changed: Vec<_> = match adds {
        true => given.iter().map(|triple| (triple, prefix)).collect(),
        false => {
            let removable = existing
                .iter()
                .filter(|(triple, prefix)| given.contains(triple) && grant.covers(prefix));
            removable.map(|(triple, prefix)| (triple, prefix.as_str())).collect()
        }
    };
    let reached: BTreeSet<_> = changed.iter().map(|(triple, _)| *triple).collect();
    if let Some(triple) =
        given.iter().find(|it| !reached.contains(it)).filter(|_| grant.prefix.is_some())
    {
        return Err(Cause::Denied(format!(
            "{} was added from beyond this key's prefix",
            shown(triple)
        ))
        .into());
    }
    let column = |position: usize| -> (usize, ArrayRef) {
        let texts = changed
            .iter()
            .map(|(triple, prefix)| triple.get(position).map_or(*prefix, String::as_str));
        (position, Arc::new(StringArray::from_iter_values(texts)))
    };
    let rows = shape.complete(&[0, 1, 2, 3].map(column), changed.len())?;
    let mut transaction =
        Transaction::new(catalog, table, Freshness::Current, RightOfWay::default())?;
    for (key, row) in shape.encode(&rows)? {
        transaction.set(key, adds.then_some(row))?;
    }
    transaction.commit().await
}
