//! What binding hands over to be computed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::{
    array::RecordBatch,
    datatypes::{DataType, SchemaRef},
};
use dunlin_gossip::NodeId;

use super::{NewDataframe, Target};
use crate::plan::rowset::Rowset;

/// A rowset that is wanted, and what for.
pub struct Delivery {
    pub rowset: Arc<Rowset>,
    pub purpose: Purpose,
}

pub enum Purpose {
    /// To those files, or with none to the submitter alone.
    Rows(Vec<Target>),
    Explain {
        analyze: bool,
    },
    Describe,
    /// Its submitter has worked its rows out.
    Known(SchemaRef, Vec<RecordBatch>),
    Dataframe(Box<NewDataframe>),
}

impl Delivery {
    pub fn is_only_shown(&self) -> bool {
        matches!(&self.purpose, Purpose::Rows(targets) if targets.is_empty())
    }

    pub fn targets(&self) -> &[Target] {
        if let Purpose::Rows(targets) = &self.purpose { targets } else { &[] }
    }
}

/// All that one job is to compute.
pub struct Bound {
    pub deliveries: Vec<Delivery>,
    /// The nodes that can run its Rust code and its programs, unless all can.
    pub able: Option<BTreeSet<NodeId>>,
    /// Of the placeholders that were kept, where they can be told.
    pub types: BTreeMap<String, DataType>,
}
