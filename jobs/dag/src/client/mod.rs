//! Jobs as their submitters and onlookers see them.

mod job;
mod seeker;

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use dunlin_gossip::seam::Timestamp;
use dunlin_placement::{Error, Grant, Listed, Result, Store};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};

pub use self::job::Job;
use self::seeker::Seeker;
use crate::{
    JobId, Report, journal,
    manager::protocol::{Led, Request},
};

const LIST_TIMEOUT: Duration = Duration::from_secs(1);
const INSPECTED_AT_ONCE: usize = 16;
/// Among so many jobs a key that sees only its own looks for them.
const MAX_SEARCHED: usize = 1000;

/// `NotFound` if there is no such job, or its record has expired.
pub async fn inspect(store: &Store, job: JobId) -> Result<Report> {
    Ok(Seeker::new(store, job).ask(Request::Inspect).await?.ok_or(Error::NotFound)?.report)
}

/// Returns once the job has ended: cancelled, unless it had ended or committed already.
pub async fn cancel(store: &Store, job: JobId) -> Result<Report> {
    let seeker = Seeker::new(store, job);
    loop {
        let report = seeker.ask(Request::Cancel).await?.ok_or(Error::NotFound)?.report;
        if report.state.has_ended() {
            return Ok(report);
        }
    }
}

/// One job that cannot be inspected must not hide the others.
async fn listed(store: &Store, job: JobId, grant: &Grant) -> Option<Report> {
    match inspect(store, job).await {
        Ok(report) => grant.oversees(report.owner.as_deref()).then_some(report),
        Err(Error::NotFound) => None,
        Err(error) => {
            tracing::warn!(%job, %error, "a job is left out of the list");
            None
        }
    }
}

/// The jobs that have not ended and those that ended last, up to `wanted` in all, newest first.
pub async fn list(store: &Store, wanted: usize, grant: &Grant) -> Result<Vec<Report>> {
    let limit = if grant.oversees(None) { wanted } else { wanted.max(MAX_SEARCHED) };
    let (ring, unended) = (store.ring(), Timestamp(u64::MAX));
    let led = join_all(
        ring.members.iter().map(|node| store.rpc().call(&node.contact, &Led, LIST_TIMEOUT)),
    )
    .await;
    let mut jobs: BTreeMap<_, _> =
        led.into_iter().flatten().flatten().map(|job| (job, unended)).collect();
    let newest = |jobs: BTreeMap<JobId, Timestamp>| {
        let mut jobs: Vec<_> = jobs.into_iter().collect();
        jobs.sort_by_key(|(_, time)| Reverse(*time));
        jobs.into_iter().take(limit)
    };
    let mut listing = store.files().list(journal::FOLDER, true);
    while let Some(Listed::File(path, file)) = listing.try_next().await? {
        let time = if journal::is_open(&file) { unended } else { file.modified };
        jobs.extend(JobId::of_path(&path).map(|job| (job, time)));
        if jobs.len() / 2 > limit {
            jobs = newest(jobs).collect();
        }
    }
    let inspecting = stream::iter(newest(jobs)).map(|(job, _)| listed(store, job, grant));
    let found = inspecting.buffered(INSPECTED_AT_ONCE).filter_map(std::future::ready);
    let mut reports: Vec<_> = found.take(wanted).collect().await;
    reports.sort_by_key(|report| Reverse((report.submitted, report.id)));
    Ok(reports)
}
