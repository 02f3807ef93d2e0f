//! Dividing a vertex's memory among its operators beforehand.
//!
//! In a shared pool a sort that has begun to merge takes all that is free, and keeps it while the
//! join above it waits for a second sort, which then cannot even start.

use std::{
    fmt,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use datafusion::{
    common::{
        resources_err,
        tree_node::{TreeNode, TreeNodeRecursion},
    },
    error::Result,
    execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation},
    physical_plan::{aggregates::AggregateExec, joins::HashJoinExec, sorts::sort::SortExec},
};

use super::Sink;
use crate::plan::{Plan, partitions};

/// A pool in which every reservation may have the same, whatever the others have. It does not add
/// up those of one operator: a full sorter splits its own, and then grows the parts a little.
#[derive(Debug)]
pub struct Rations {
    each_bytes: usize,
    all_bytes: usize,
    reserved: AtomicUsize,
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
        Ok(Self {
            each_bytes: bytes / hungry.max(1),
            all_bytes: bytes,
            reserved: AtomicUsize::new(0),
        })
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

    fn grow(&self, _: &MemoryReservation, bytes: usize) {
        self.reserved.fetch_add(bytes, Relaxed);
    }

    fn shrink(&self, _: &MemoryReservation, bytes: usize) {
        self.reserved.fetch_sub(bytes, Relaxed);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        // A batch is charged for every buffer that it points into, so one alone may seem huge. It is
        // in memory already, and spilling cannot begin without it.
        let is_first_batch = reservation.size() == 0 && reservation.consumer().can_spill();
        let limit = if is_first_batch { self.all_bytes } else { self.each_bytes };
        if reservation.size().saturating_add(bytes) > limit {
            let (name, held) = (reservation.consumer().name(), reservation.size());
            return resources_err!("{name} has {held} bytes and needs {bytes} more, of {self}");
        }
        self.grow(reservation, bytes);
        Ok(())
    }

    fn reserved(&self) -> usize {
        self.reserved.load(Relaxed)
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.each_bytes)
    }
}
