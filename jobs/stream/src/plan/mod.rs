//! A continuous query as stages. Each has one operator that keeps state, and before it, for each
//! book that it reads, the steps that keep none.

mod band;
mod calls;
mod compile;
mod prepare;
mod score;
mod stages;

use std::fmt;

use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_query::stream::{Edition, Kind, ObjectId, Query};
use serde::{Deserialize, Serialize};

pub use self::{compile::compile, score::compile_score};
use crate::{Result, book::Cursor};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FragmentId {
    pub edition: Edition,
    pub stage: usize,
    pub part: usize,
}

impl fmt::Display for FragmentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.stage, self.part)
    }
}

/// Each stage reads only those before it. The last is the sink, and writes the query's own book.
#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    pub stages: Vec<Stage>,
}

#[derive(Serialize, Deserialize)]
pub struct Stage {
    pub branches: Vec<Branch>,
    pub operator: Operator,
    pub parts: usize,
}

/// The way from a table or a stage to an operator.
#[derive(Clone, Serialize, Deserialize)]
pub struct Branch {
    pub origin: Origin,
    /// The schema of the columns that it reads.
    pub columns: Bytes,
    pub steps: Vec<Step>,
    /// Of a join.
    pub is_right: bool,
    /// The steps that compute columns of a table's single rows, each with the schema that names those.
    pub named: Vec<(usize, Bytes)>,
    pub score: Option<Score>,
}

/// Ranks the rows of a table.
#[derive(Clone, Serialize, Deserialize)]
pub struct Score {
    pub expr: Bytes,
    /// What that reads, and its schema.
    pub metrics: Vec<Metric>,
    pub schema: Bytes,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Metric {
    Age,
    /// The table's column of its name.
    Stored,
    Computed {
        step: usize,
        column: usize,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Origin {
    /// Without a `start` it is read from the beginning of its history.
    Table {
        name: String,
        id: ObjectId,
        is_stream: bool,
        start: Option<Cursor>,
    },
    Stage(usize),
}

/// Expressions are DataFusion's, as `dunlin-query` encodes them.
#[derive(Clone, Serialize, Deserialize)]
pub enum Step {
    Filter(Filter),
    Project(Vec<Bytes>),
    /// Of the list in that column.
    Unnest {
        column: usize,
        padding: Padding,
    },
}

/// One of the conditions between `AND`s.
#[derive(Clone, Serialize, Deserialize)]
pub struct Filter {
    pub expr: Bytes,
    /// For people.
    pub text: String,
    pub has_user_code: bool,
}

/// Which lists with no items make one row of NULL.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Padding {
    pub of_null: bool,
    pub of_empty: bool,
}

/// A stage's parts divide its rows by their first `keys` columns, or else by their ids.
#[derive(Clone, Serialize, Deserialize)]
pub enum Operator {
    /// Spreads costly steps over several parts.
    Pass,
    /// Its rows are the keys and then a value for each call.
    Aggregate {
        keys: usize,
        calls: Vec<Call>,
    },
    /// After the keys comes a time. Its rows are the columns after that, and the session's number.
    Session {
        keys: usize,
        gap: i64,
    },
    Join(Join),
    Sink,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Call {
    pub function: Function,
    /// Columns. Only the rows count whose `gate` is true.
    pub value: usize,
    pub gate: Option<usize>,
    pub is_distinct: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Function {
    Count,
    /// With whether its result is signed.
    SumOfWholes(bool),
    SumOfDecimals,
    /// With the digits that the result has more after the point.
    MeanOfDecimals(u32),
    SumOfFloats,
    MeanOfFloats,
    Variance {
        is_of_sample: bool,
        is_rooted: bool,
    },
    /// The value of the first row in an order. `MIN` is that by the value itself.
    First {
        order: Vec<Order>,
        skips_nulls: bool,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Order {
    pub column: usize,
    pub descends: bool,
    pub has_nulls_first: bool,
}

/// Each side's columns are its keys, its time if there is a band, and then its row.
#[derive(Clone, Serialize, Deserialize)]
pub struct Join {
    pub keys: usize,
    pub matches_nulls: bool,
    /// The least and the most by which the right time may be after the left.
    pub band: Option<(i64, i64)>,
    /// Of the two rows, side by side.
    pub filter: Option<Filter>,
    /// The schemas of those.
    pub rows: [Bytes; 2],
    pub yields_pairs: bool,
    /// For each side, whether it yields the rows that have a match (`true`), or that have none.
    pub yields_alone: [Option<bool>; 2],
}

impl Plan {
    pub fn of(query: &Query) -> Result<Self> {
        Ok(codec::decode(&query.plan)?)
    }

    pub fn fragments(&self, edition: Edition) -> impl Iterator<Item = FragmentId> {
        let parts = move |(stage, it): (usize, &Stage)| {
            (0..it.parts).map(move |part| FragmentId { edition, stage, part })
        };
        self.stages.iter().enumerate().flat_map(parts)
    }

    /// The books that each part of `stage` reads, in the order of its bookmarks: each with its
    /// branch's number, and its own if it is a stage's.
    pub fn inputs(&self, stage: usize) -> impl Iterator<Item = (usize, &Origin, usize)> {
        self.stages[stage].branches.iter().enumerate().flat_map(
            |(number, Branch { origin, .. })| {
                let parts =
                    if let Origin::Stage(stage) = origin { self.stages[*stage].parts } else { 1 };
                (0..parts).map(move |part| (number, origin, part))
            },
        )
    }

    pub fn is_sink(&self, fragment: FragmentId) -> bool {
        fragment.stage + 1 == self.stages.len()
    }
}

impl Branch {
    fn new(origin: Origin, columns: Bytes) -> Self {
        let (steps, named, score) = Default::default();
        Self { origin, columns, steps, is_right: false, named, score }
    }
}

impl Operator {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Pass => "compute",
            Self::Aggregate { .. } => "aggregate",
            Self::Session { .. } => "sessions",
            Self::Join(_) => "join",
            Self::Sink => "result",
        }
    }
}

/// Whether a table of this kind changes as events do, and so is never done growing.
pub fn is_endless(kind: Kind) -> bool {
    matches!(kind, Kind::Stream | Kind::Query)
}

fn refusal(cause: impl fmt::Display) -> dunlin_query::Error {
    format!("this query cannot run continuously: {cause}").into()
}
