//! What a query reads of a table: which files, which of their stretches and which columns.

use std::{collections::BTreeSet, sync::Arc};

use arrow::{
    array::{AsArray, RecordBatch},
    datatypes::{DataType, Schema, SchemaRef},
};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{DFSchema, Statistics, stats::Precision},
    error::Result,
    logical_expr::{Expr, TableProviderFilterPushDown, TableType, utils::conjunction},
    physical_expr::PhysicalExpr,
};
use dunlin_dag::text::share_bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::{
    FileTable,
    division::{self, TextFile},
    partitions::Dealing,
    table::{Member, OPENED_AT_ONCE},
};
use crate::{
    Error,
    extract::{Content, Examined, ParquetFile, Part, Portion, Scan, Stretch, Supply},
    ipc,
    plan::{
        Plan,
        leaf::{Leaf, Source},
    },
};

/// For guessing rows.
const ROW_BYTES: usize = 100;

/// A query's filters on one table.
pub struct Filters<'a> {
    pub all: &'a [Expr],
    pub session: &'a dyn Session,
    pub table: &'a Schema,
}

impl Filters<'_> {
    /// For each of `values`, whether a row that has them could pass.
    fn verdicts(&self, values: &RecordBatch) -> Option<Vec<bool>> {
        let verdicts =
            self.on(values.schema())?.evaluate(values).ok()?.into_array(values.num_rows()).ok()?;
        Some(verdicts.as_boolean_opt()?.iter().map(|it| it == Some(true)).collect())
    }

    /// Those that can be evaluated on `columns`, which must be the table's by name and type.
    pub fn on(&self, columns: SchemaRef) -> Option<Arc<dyn PhysicalExpr>> {
        let type_in = |schema: &Schema, name: &str| {
            schema.field_with_name(name).ok().map(|it| it.data_type().clone())
        };
        let schema = DFSchema::try_from(columns.clone()).ok()?;
        // One with a subquery has no physical form yet.
        let is_usable = |filter: &&Expr| {
            filter
                .column_refs()
                .iter()
                .all(|it| type_in(&columns, &it.name) == type_in(self.table, &it.name))
                && !filter.is_volatile()
                && self.session.create_physical_expr((*filter).clone(), &schema).is_ok()
        };
        self.session
            .create_physical_expr(conjunction(self.all.iter().filter(is_usable).cloned())?, &schema)
            .ok()
    }
}

/// What is read, before it is dealt to vertices.
struct Selection {
    scan: Scan,
    portions: Vec<Portion<Part>>,
    statistics: Statistics,
    share_bytes: Option<u64>,
}

fn guess(schema: &Schema, bytes: u64) -> Statistics {
    Statistics::new_unknown(schema)
        .with_num_rows(Precision::Inexact((bytes as usize).div_ceil(ROW_BYTES)))
        .with_total_byte_size(Precision::Inexact(bytes as usize))
}

impl FileTable {
    async fn files(&self, filters: &Filters<'_>) -> Result<Vec<(&Member, &Examined)>, Error> {
        let labels = Vec::from_iter(self.labels.iter().copied());
        let passing = self.label_values(&labels).and_then(|values| filters.verdicts(&values));
        let members = self
            .members
            .iter()
            .enumerate()
            .filter(|(number, _)| passing.as_ref().is_none_or(|it| it[*number]));
        let examining: Vec<_> = members
            .map(|(_, it)| async move { Ok((it, self.examine(it).await?)) }.boxed())
            .collect();
        stream::iter(examining).buffered(OPENED_AT_ONCE).try_collect().await
    }

    /// The sole Parquet file whose columns are exactly the table's, and so whose statistics are.
    pub(super) fn sole_parquet(&self) -> Option<&ParquetFile> {
        match (&self.members[..], &self.members[0].examined()?.content) {
            ([_], Content::Parquet(file))
                if self.labels.is_empty() && self.reading.declared.is_empty() =>
            {
                Some(file)
            }
            _ => None,
        }
    }

    async fn select(
        &self,
        projection: &[usize],
        filters: &Filters<'_>,
        is_divided: bool,
        dealing: Option<&Dealing>,
    ) -> Result<Selection, Error> {
        let (files, width) = (self.files(filters).await?, self.schema.fields().len());
        let texts = || {
            files.iter().filter_map(|(_, it)| {
                if let Content::Text(text) = &it.content { Some(text) } else { None }
            })
        };
        let is_own = |column: &usize| !self.labels.contains(column);
        let type_of = |column: &usize| self.schema.field(*column).data_type();
        let is_time = |column: &usize| {
            is_own(column) && matches!(type_of(column), DataType::Timestamp(..) | DataType::Date32)
        };
        let keeps_notes = self.origin.is_swarm()
            && texts().count() > 0
            && files.iter().any(|(_, it)| it.file.pieces.len() > 1);

        let mut decoded: BTreeSet<_> = projection.iter().copied().collect();
        if texts().any(|text| text.needs_every_column()) {
            decoded.extend((0..width).filter(is_own));
        } else if keeps_notes
            && texts().all(|text| text.is_log())
            && self.reading.declared.is_empty()
        {
            decoded.extend((0..width).filter(is_time));
        }
        let decoded = Vec::from_iter(decoded);
        let is_zoned = |column: &usize| {
            keeps_notes
                && (is_time(column) || is_own(column) && type_of(column).is_signed_integer())
        };
        let scan = Scan {
            table: self.id,
            name: self.name(),
            decoded: ipc::encode_schema(&self.schema.project(&decoded)?)?,
            picks: projection
                .iter()
                .map(|column| decoded.partition_point(|it| it < column))
                .collect(),
            zoned: (0..decoded.len()).filter(|it| is_zoned(&decoded[*it])).collect(),
            wants_all: self.reading.is_open
                && (0..width).filter(is_own).all(|it| projection.contains(&it)),
        };

        for (warning, _) in
            projection.iter().filter_map(|it| self.doubt(*it)).filter(|(_, is_grave)| *is_grave)
        {
            self.origin.findings.lock().remark(warning);
        }
        let bytes = files.iter().map(|(_, it)| it.weight()).sum();
        let share_bytes = is_divided.then(|| share_bytes(bytes, &self.origin.store.ring()));
        let (mut stretches, mut text_files, mut statistics) = (Vec::new(), Vec::new(), None);
        for (number, (member, examined)) in files.iter().enumerate() {
            self.check(member, examined, scan.wants_all)?;
            let Examined { file, content, warnings, .. } = examined;
            warnings.iter().for_each(|warning| {
                self.origin.findings.lock().remark(format!("{} {warning}", file.path))
            });
            match content {
                Content::Text(text) => {
                    let supplies: Vec<_> =
                        (0..width).map(|column| self.supply(member, examined, column)).collect();
                    text_files.push(TextFile::new(number, file, text, &supplies, &self.schema)?);
                }
                Content::Arrow(arrow) => stretches.extend(
                    arrow.portions().into_iter().map(|it| (number, it.map(Stretch::Arrow))),
                ),
                Content::Parquet(parquet) => {
                    let mut groups = parquet.prune(filters.on(parquet.bounded_columns()));
                    if let Some(passing) = self.group_values().and_then(|it| filters.verdicts(&it))
                    {
                        groups.retain(|group| passing[*group]);
                    }
                    statistics =
                        self.sole_parquet().map(|it| it.statistics(&groups)).transpose()?;
                    let hand = |group: &usize| dealing.and_then(|it| it.of_group(*group));
                    groups.sort_by_key(hand);
                    let hands = groups.chunk_by(|a, b| hand(a) == hand(b));
                    let portions = hands.flat_map(|groups| parquet.portions(groups, share_bytes));
                    stretches.extend(portions.map(|it| (number, it.map(Stretch::Parquet))));
                }
            }
        }
        let filter = filters.on(self.schema.clone()).map(|filter| (filter, self.schema.clone()));
        stretches.extend(
            division::of_texts(&self.origin, self.id, text_files, filter, share_bytes).await?,
        );
        stretches.sort_by_key(|(number, _)| *number);

        let part = |(number, portion): (usize, Portion<Stretch>)| {
            let (member, examined) = files[number];
            let supplies: Vec<Supply> =
                decoded.iter().map(|column| self.supply(member, examined, *column)).collect();
            portion.map(|stretch| Part {
                path: examined.file.path.clone(),
                site: examined.file.site.clone(),
                supplies,
                stretch,
            })
        };
        let portions: Vec<_> = stretches.into_iter().map(part).collect();
        let statistics = match statistics {
            Some(exact) => {
                let picked = exact.project(Some(&projection));
                let bytes = picked
                    .column_statistics
                    .iter()
                    .map(|column| column.byte_size.get_value())
                    .sum::<Option<usize>>();
                picked.with_total_byte_size(bytes.map_or(Precision::Absent, Precision::Inexact))
            }
            None => {
                guess(&self.schema.project(projection)?, portions.iter().map(|it| it.bytes).sum())
            }
        };
        Ok(Selection { scan, portions, statistics, share_bytes })
    }

    /// All of it, in order, if it is stored Parquet. Nodes could only send the same values in more
    /// bytes, so the reader had better fetch it as it is.
    pub async fn as_stored(
        &self,
        session: &dyn Session,
    ) -> Result<Option<(Scan, Vec<Part>)>, Error> {
        let is_parquet = |it: &Member| {
            !it.found.site.is_outside()
                && it.examined().is_some_and(|it| matches!(it.content, Content::Parquet(_)))
        };
        if !self.origin.is_swarm()
            || !self.reading.declared.is_empty()
            || !self.members.iter().all(is_parquet)
        {
            return Ok(None);
        }
        let (all, filters) = (
            Vec::from_iter(0..self.schema.fields().len()),
            Filters { all: &[], session, table: &self.schema },
        );
        let Selection { scan, portions, .. } = self.select(&all, &filters, false, None).await?;
        Ok(Some((scan, portions.into_iter().map(|it| it.work).collect())))
    }
}

#[async_trait]
impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn statistics(&self) -> Option<Statistics> {
        let weight = |it: &Member| it.examined().map_or(it.found.bytes, Examined::weight);
        let exact = self.sole_parquet().and_then(|file| file.statistics(&file.prune(None)).ok());
        exact.or_else(|| Some(guess(&self.schema, self.members.iter().map(weight).sum())))
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let projection =
            projection.map_or_else(|| (0..self.schema.fields().len()).collect(), <[_]>::to_vec);
        let (filters, is_divided) = (
            Filters { all: filters, session, table: &self.schema },
            session.config().target_partitions() > 1,
        );
        let dealing = self.dealing(session, &projection);
        let Selection { scan, portions, statistics, share_bytes } =
            self.select(&projection, &filters, is_divided, dealing.as_ref()).await?;
        let (source, schema) =
            (Source::Stored(0, scan, Vec::new()), self.schema.project(&projection)?.into());
        Ok(match dealing.filter(|it| it.is_even_enough(&portions, &self.origin.store.ring())) {
            Some(dealing) => Leaf::keyed_scan(
                source,
                schema,
                dealing.shares(portions),
                statistics,
                &dealing.columns,
            ),
            None => Leaf::scan(source, schema, division::shares(portions, share_bytes), statistics),
        })
    }
}
