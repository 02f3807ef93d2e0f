//! The steps that keep no state: filters, projections and lists made rows.
//!
//! A row on which an expression fails is left out and counted. It fails again when it is taken back,
//! and the count goes down. If it stopped the query, the correction behind it would never be read.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array},
    compute::{concat_batches, take, take_arrays},
    datatypes::{DataType, Schema},
};
use datafusion::physical_expr::PhysicalExpr;
use dunlin_query::stream::{Evaluator, batch_of};

use super::{Deltas, Tag, filters::Filters};
use crate::{
    Result,
    book::Faults,
    plan::{self, Padding},
    row::schema_of,
};

pub const SLICE_ROWS: usize = 4096;

enum Step {
    Filters(Filters),
    Project(Vec<Arc<dyn PhysicalExpr>>),
    Unnest { column: usize, padding: Padding },
}

pub struct Steps {
    steps: Vec<Step>,
    evaluator: Arc<Evaluator>,
    /// How many rows it should be given at once, by how it has lately multiplied them.
    slice_rows: usize,
}

impl Deltas {
    pub(super) fn pick(&self, rows: Vec<u32>) -> Result<Self> {
        let tags: Vec<_> = rows.iter().map(|it| self.tags[*it as usize].clone()).collect();
        Ok(Self {
            rows: batch_of(
                take_arrays(self.rows.columns(), &UInt32Array::from(rows), None)?,
                tags.len(),
            )?,
            tags,
        })
    }

    fn slice(&self, rows: std::ops::Range<usize>) -> Self {
        Self { rows: self.rows.slice(rows.start, rows.len()), tags: self.tags[rows].to_vec() }
    }
}

pub fn evaluate(expr: &Arc<dyn PhysicalExpr>, rows: &RecordBatch) -> Result<ArrayRef> {
    Ok(expr.evaluate(rows)?.into_array(rows.num_rows())?)
}

fn unnest(deltas: &Deltas, column: usize, padding: Padding) -> Result<Deltas> {
    let lists = deltas.rows.column(column).as_list::<i32>();
    let (mut rows, mut items, mut places) = (Vec::new(), Vec::new(), Vec::new());
    for (row, ends) in lists.offsets().windows(2).enumerate() {
        let own = (ends[0] as u32..ends[1] as u32).filter(|_| lists.is_valid(row)).map(Some);
        let is_padded = if lists.is_null(row) {
            padding.of_null
        } else {
            padding.of_empty && ends[0] == ends[1]
        };
        for (place, item) in own.chain(is_padded.then_some(None)).enumerate() {
            rows.push(row as u32);
            items.push(item);
            places.push(place as u32);
        }
    }
    let mut columns = deltas.rows.columns().to_vec();
    columns.remove(column);
    let mut columns = take_arrays(&columns, &UInt32Array::from(rows.clone()), None)?;
    columns.insert(column, take(lists.values(), &UInt32Array::from(items), None)?);
    let tag = |(row, place): (&u32, u32)| {
        let Tag { id, is_added } = &deltas.tags[*row as usize];
        Tag { id: [id, &place.to_be_bytes()[..]].concat().into(), is_added: *is_added }
    };
    Ok(Deltas {
        rows: batch_of(columns, rows.len())?,
        tags: rows.iter().zip(places).map(tag).collect(),
    })
}

impl Steps {
    pub fn new(steps: &[plan::Step], columns: &Schema, evaluator: &Arc<Evaluator>) -> Result<Self> {
        let (mut types, mut all) = (crate::row::types_of(columns), Vec::new());
        for step in steps {
            let input = schema_of(types.clone());
            match step {
                plan::Step::Filter(filter) => {
                    let mut filters = match all.pop_if(|it| matches!(it, Step::Filters(_))) {
                        Some(Step::Filters(before)) => before,
                        _ => Filters::default(),
                    };
                    filters.push(evaluator.decode(&filter.expr, &input)?, filter.text.clone());
                    all.push(Step::Filters(filters));
                }
                plan::Step::Project(exprs) => {
                    let exprs = exprs.iter().map(|it| evaluator.decode(it, &input));
                    let exprs = exprs.collect::<Result<Vec<_>>>()?;
                    types =
                        exprs.iter().map(|it| it.data_type(&input)).collect::<Result<_, _>>()?;
                    all.push(Step::Project(exprs));
                }
                &plan::Step::Unnest { column, padding } => {
                    if let DataType::List(item) = types[column].clone() {
                        types[column] = item.data_type().clone();
                    }
                    all.push(Step::Unnest { column, padding });
                }
            }
        }
        Ok(Self {
            steps: all,
            evaluator: evaluator.clone(),
            slice_rows: if steps.iter().any(|it| matches!(it, plan::Step::Unnest { .. })) {
                1
            } else {
                SLICE_ROWS
            },
        })
    }

    /// `None` if no row is left.
    fn try_all(&mut self, mut deltas: Deltas) -> Result<Option<Deltas>> {
        let mut fan = 1_usize;
        for step in &mut self.steps {
            deltas = match step {
                Step::Unnest { column, padding } => {
                    let items = unnest(&deltas, *column, *padding)?;
                    fan = fan.saturating_mul(items.tags.len().div_ceil(deltas.tags.len()).max(1));
                    self.slice_rows = (SLICE_ROWS / fan).clamp(1, 2 * self.slice_rows);
                    items
                }
                Step::Project(exprs) => {
                    let columns =
                        exprs.iter().map(|it| evaluate(it, &deltas.rows)).collect::<Result<_>>()?;
                    Deltas { rows: batch_of(columns, deltas.tags.len())?, ..deltas }
                }
                Step::Filters(filters) => filters.apply(deltas)?,
            };
            if deltas.tags.is_empty() {
                return Ok(None);
            }
        }
        Ok(Some(deltas))
    }

    /// DataFusion does not say which row has failed, so they are halved until it shows.
    fn sift(&mut self, deltas: &Deltas, good: &mut Vec<Deltas>, faults: &mut Faults) -> Result<()> {
        match (self.try_all(deltas.clone()), &deltas.tags[..]) {
            (Ok(passed), _) => good.extend(passed),
            (Err(error), _) if self.evaluator.is_spent() => return Err(error),
            (Err(error), [only]) => faults.note(only.is_added, error),
            (Err(_), tags) => {
                self.sift(&deltas.slice(0..tags.len() / 2), good, faults)?;
                self.sift(&deltas.slice(tags.len() / 2..tags.len()), good, faults)?;
            }
        }
        Ok(())
    }

    /// What it has decided, if anything.
    pub fn review(&mut self) -> Option<String> {
        self.steps.iter_mut().find_map(|it| match it {
            Step::Filters(filters) => filters.review(),
            _ => None,
        })
    }

    pub fn slice_rows(&self) -> usize {
        self.slice_rows
    }

    pub fn apply(&mut self, deltas: &Deltas, faults: &mut Faults) -> Result<Option<Deltas>> {
        let mut good = Vec::new();
        if !deltas.tags.is_empty() {
            self.sift(deltas, &mut good, faults)?;
        }
        let [first, _, ..] = &good[..] else { return Ok(good.pop()) };
        let rows = concat_batches(first.rows.schema_ref(), good.iter().map(|it| &it.rows))?;
        Ok(Some(Deltas { rows, tags: good.into_iter().flat_map(|it| it.tags).collect() }))
    }
}
