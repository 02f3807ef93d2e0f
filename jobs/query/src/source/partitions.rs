//! Dealing a partitioned table's partitions to vertices as a shuffle by its key would deal their rows,
//! so that a join or a group-by on that key needs none.
//!
//! A dataset's partitions are its files, whose paths give their keys. A dataframe's are row groups,
//! whose keys its footer lists. The hash is taken here, at planning, so nothing stored depends on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::{
    array::{AsArray, RecordBatch, StringArray, UInt32Array},
    compute::{CastOptions, cast, cast_with_options},
    datatypes::{DataType, Field, FieldRef, Schema, UInt32Type},
};
use datafusion::{
    catalog::Session,
    common::tree_node::TreeNodeRecursion,
    error::Result,
    logical_expr::{Expr, LogicalPlan},
    physical_expr::expressions::Column,
    physical_plan::{Partitioning, metrics::Time, repartition::BatchPartitioner},
};
use dunlin_gossip::{NodeId, codec};
use dunlin_placement::Ring;

use super::FileTable;
use crate::{
    error::position_of,
    extract::{FileName, Part, Portion, Stretch},
    ipc,
    outside::Site,
    plan::leaf::Share,
};

/// In a dataframe's footer: the key of each row group, as a message in hex.
pub const PARTITION_VALUES: &str = "dunlin.partition_values";
/// A vertex may get so many extents, or one node's part of the whole, before a shuffle is better.
const UNEVEN_FROM_EXTENTS: u64 = 8;

/// The columns by which a query joins, groups or makes windows, in lower case.
pub struct KeysInUse(Vec<BTreeSet<String>>);

impl KeysInUse {
    pub fn of(plan: &LogicalPlan) -> Result<Self> {
        fn names<'a>(keys: impl IntoIterator<Item = &'a Expr>) -> BTreeSet<String> {
            keys.into_iter().filter_map(Expr::try_as_col).map(|it| it.name.to_lowercase()).collect()
        }
        let mut all = Vec::new();
        plan.apply_with_subqueries(|node| {
            match node {
                LogicalPlan::Aggregate(it) => all.push(names(&it.group_expr)),
                LogicalPlan::Join(it) => all.push(names(it.on.iter().flat_map(|(a, b)| [a, b]))),
                LogicalPlan::Window(it) => {
                    all.extend(it.window_expr.iter().filter_map(|it| match it.clone().unalias() {
                        Expr::WindowFunction(window) => Some(names(&window.params.partition_by)),
                        _ => None,
                    }))
                }
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(Self(all))
    }
}

/// The vertex that each file, or each row group, is dealt to.
enum Hands {
    OfFiles(BTreeMap<FileName, usize>),
    OfGroups(Vec<usize>),
}

pub struct Dealing {
    /// Where the key's columns are among those that are scanned.
    pub columns: Vec<usize>,
    vertices: usize,
    hands: Hands,
}

/// The vertex that each row of `keys` would be shuffled to.
fn shuffled(keys: &RecordBatch, vertices: usize) -> Result<Vec<usize>> {
    let (fields, width) = (keys.schema_ref().fields(), keys.num_columns());
    let by = fields.iter().enumerate().map(|(at, it)| Arc::new(Column::new(it.name(), at)) as _);
    let mut partitioner =
        BatchPartitioner::try_new(Partitioning::Hash(by.collect(), vertices), Time::new(), 0, 1)?;
    let fields = fields.iter().cloned().chain([Field::new("#", DataType::UInt32, false).into()]);
    let numbers = Arc::new(UInt32Array::from_iter_values(0..keys.num_rows() as u32));
    let columns = keys.columns().iter().cloned().chain([numbers as _]).collect();
    let (numbered, mut hands) = (
        RecordBatch::try_new(Schema::new(Vec::from_iter(fields)).into(), columns)?,
        vec![0; keys.num_rows()],
    );
    for dealt in partitioner.partition_iter(numbered)? {
        let (vertex, rows) = dealt?;
        rows.column(width)
            .as_primitive::<UInt32Type>()
            .values()
            .iter()
            .for_each(|row| hands[*row as usize] = vertex);
    }
    Ok(hands)
}

impl FileTable {
    /// For each file, what its path gives of those columns.
    pub(super) fn label_values(&self, columns: &[usize]) -> Option<RecordBatch> {
        let (schema, strictly) = (
            Arc::new(self.schema.project(columns).ok()?),
            CastOptions { safe: false, ..Default::default() },
        );
        let column = |field: &FieldRef| {
            let texts: StringArray =
                self.members.iter().map(|it| it.label(field.name())?.as_deref()).collect();
            cast_with_options(&texts, field.data_type(), &strictly).ok()
        };
        RecordBatch::try_new(
            schema.clone(),
            schema.fields().iter().map(column).collect::<Option<_>>()?,
        )
        .ok()
    }

    fn key_columns(&self) -> Option<Vec<usize>> {
        let names = self.schema.fields().iter().map(|it| it.name().as_str());
        let key = self.reading.partition_key.iter().map(|name| position_of(name, names.clone()));
        key.collect::<Option<Vec<_>>>().filter(|key| !key.is_empty())
    }

    /// For each row group of a partitioned dataframe, its key.
    pub(super) fn group_values(&self) -> Option<RecordBatch> {
        let file =
            self.sole_parquet().filter(|_| matches!(self.members[0].found.site, Site::Table))?;
        let values = ipc::decode(hex::decode(file.value(PARTITION_VALUES)?).ok()?.into()).ok()?;
        let schema = self.schema.project(&self.key_columns()?).ok()?;
        let columns = values
            .columns()
            .iter()
            .zip(schema.fields())
            .map(|(it, field)| cast(it, field.data_type()).ok());
        RecordBatch::try_new(schema.clone().into(), columns.collect::<Option<_>>()?).ok()
    }

    /// `None` unless the query has a use for it.
    pub(super) fn dealing(&self, session: &dyn Session, projection: &[usize]) -> Option<Dealing> {
        let (key, vertices) = (self.key_columns()?, session.config().target_partitions());
        let columns = key
            .iter()
            .map(|column| projection.iter().position(|it| it == column))
            .collect::<Option<_>>()?;
        let has_the_key = |names: &BTreeSet<_>| {
            self.reading.partition_key.iter().all(|it| names.contains(&it.to_lowercase()))
        };
        session
            .config()
            .get_extension::<KeysInUse>()
            .filter(|it| vertices > 1 && it.0.iter().any(has_the_key))?;
        let hands = match key.iter().all(|column| self.labels.contains(column)) {
            true => {
                let hands = shuffled(&self.label_values(&key)?, vertices).ok()?;
                Hands::OfFiles(
                    self.members.iter().map(|it| it.found.path.clone()).zip(hands).collect(),
                )
            }
            false => Hands::OfGroups(shuffled(&self.group_values()?, vertices).ok()?),
        };
        Some(Dealing { columns, vertices, hands })
    }
}

impl Dealing {
    pub fn of_group(&self, group: usize) -> Option<usize> {
        if let Hands::OfGroups(hands) = &self.hands { hands.get(group).copied() } else { None }
    }

    fn of_part(&self, part: &Part) -> usize {
        match (&self.hands, &part.stretch) {
            (Hands::OfFiles(hands), _) => hands[&part.path],
            (Hands::OfGroups(hands), Stretch::Parquet(groups)) => hands[groups.numbers[0]],
            (Hands::OfGroups(_), _) => 0,
        }
    }

    pub fn is_even_enough(&self, portions: &[Portion<Part>], ring: &Ring) -> bool {
        const MAX_PARTS: usize = 2000;
        let mut loads = vec![(0, 0); self.vertices];
        for Portion { bytes, work, .. } in portions {
            let (all_bytes, parts) = &mut loads[self.of_part(work)];
            (*all_bytes, *parts) = (*all_bytes + bytes, *parts + 1);
        }
        let even =
            portions.iter().map(|it| it.bytes).sum::<u64>() / ring.members.len().max(1) as u64;
        let most = even.max(UNEVEN_FROM_EXTENTS * u64::from(ring.settings.extent_bytes));
        loads.iter().all(|(bytes, parts)| *bytes <= most && *parts <= MAX_PARTS)
    }

    /// One for each vertex, to be run where most of it lies.
    pub fn shares(&self, portions: Vec<Portion<Part>>) -> Vec<Share> {
        let mut hands = vec![(BTreeMap::<NodeId, u64>::new(), Vec::new()); self.vertices];
        for Portion { holders, bytes, work } in portions {
            let (held, parts) = &mut hands[self.of_part(&work)];
            holders.into_iter().for_each(|node| *held.entry(node).or_default() += bytes);
            parts.push(work);
        }
        let share = |(held, parts): (BTreeMap<_, _>, Vec<_>)| {
            let most = held.values().max().copied();
            let holders =
                held.into_iter().filter(|(_, bytes)| Some(*bytes) == most).map(|(node, _)| node);
            Share { holders: holders.collect(), work: codec::encode(&parts) }
        };
        hands.into_iter().map(share).collect()
    }
}
