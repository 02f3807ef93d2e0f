//! The memory of a process that has nothing to do.

use std::time::Duration;

use anyhow::Result;

use super::{
    Plan,
    client::Bucket,
    figures::{Comparison, Unit},
    machine::{MIB, memory_bytes},
    rivals::{etcd, object_stores},
};

/// Each of a system's processes counts as one round.
pub async fn measure(plan: &Plan, seconds: u64) -> Result<Comparison> {
    let (swarm, mut rivals) = (plan.swarm()?, Vec::new());
    if plan.has_rivals() {
        rivals.extend(object_stores(&Bucket::random()).await?);
        rivals.extend(etcd::start().await?);
    }
    tokio::time::sleep(Duration::from_secs(seconds)).await;
    let resident = |(name, processes): (String, Vec<u64>)| {
        let each = processes.into_iter().map(|id| Ok(memory_bytes(id, "VmRSS")? as f64 / MIB));
        Ok((name, each.collect::<Result<_>>()?))
    };
    let others = rivals.iter().map(|rival| (rival.name.clone(), rival.process_ids()));
    let all = [("Dunlin".into(), swarm.process_ids()?)].into_iter().chain(others).map(resident);
    let all: Vec<_> = all.collect::<Result<_>>()?;
    Ok(Comparison::new("Memory of an idle process", Unit::Mebibytes, None, all))
}
