//! Dividing a vertex's memory among its operators beforehand.
//!
//! In a shared pool a sort that has begun to merge takes all that is free, and keeps it while the
//! join above it waits for a second sort, which then cannot even start.

use std::{collections::BTreeMap, fmt};

use datafusion::{
    common::{
        resources_err,
        tree_node::{TreeNode, TreeNodeRecursion},
    },
    error::Result,
    execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation},
    physical_plan::{aggregates::AggregateExec, joins::HashJoinExec, sorts::sort::SortExec},
};
use parking_lot::Mutex;

use super::Sink;
use crate::plan::{Plan, partitions};

/// A pool in which every consumer may have the same, whatever the others have.
#[derive(Debug)]
pub struct Rations {
    each_bytes: usize,
    by_consumer: Mutex<BTreeMap<usize, usize>>,
}

impl Rations {
    /// Shares `bytes` among the operators of `plan` that take as much as they are given.
    pub fn of(bytes: usize, plan: &Plan, sink: Sink) -> Result<Self> {
        let mut hungry = 0;
        plan.apply(|operator| {
            let groups = operator.downcast_ref::<AggregateExec>().map(AggregateExec::group_expr);
            if operator.is::<SortExec>()
                || operator.is::<HashJoinExec>()
                || groups.is_some_and(|groups| !groups.is_empty())
            {
                hungry += if sink == Sink::EveryPartition { partitions(operator) } else { 1 };
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(Self { each_bytes: bytes / hungry.max(1), by_consumer: Mutex::default() })
    }
}

impl fmt::Display for Rations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for each operator", bytesize::ByteSize(self.each_bytes as u64))
    }
}

impl MemoryPool for Rations {
    fn name(&self) -> &str {
        "rations"
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.by_consumer.lock().remove(&consumer.id());
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        *self.by_consumer.lock().entry(reservation.consumer().id()).or_default() += bytes;
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        if let Some(held) = self.by_consumer.lock().get_mut(&reservation.consumer().id()) {
            *held = held.saturating_sub(bytes);
        }
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let (mut by_consumer, consumer) = (self.by_consumer.lock(), reservation.consumer());
        let held = by_consumer.entry(consumer.id()).or_default();
        if held.saturating_add(bytes) > self.each_bytes {
            return resources_err!("{} does not fit in {self}", consumer.name());
        }
        *held += bytes;
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.by_consumer.lock().values().sum()
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.each_bytes)
    }
}
