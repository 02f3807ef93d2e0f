//! Sharing a node's slots fairly between jobs.
//!
//! A free slot goes to the job that has the fewest, and among those to the one that has had the
//! least time. A job that has hardly begun may also take a spare slot, so that a small one never
//! waits for a long vertex of a large one to end.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use crate::{JobId, Resources};

/// The slot time up to which a job has hardly begun.
const YOUNG_UNTIL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Slots {
    pub count: usize,
    claims: Arc<Mutex<Claims>>,
}

#[derive(Default)]
struct Claims {
    taken: usize,
    jobs: BTreeMap<JobId, Claim>,
}

#[derive(Default)]
struct Claim {
    taken: usize,
    served: Duration,
    waiting: VecDeque<oneshot::Sender<Slot>>,
}

/// Dropping it frees the slot.
pub struct Slot {
    slots: Slots,
    job: JobId,
    since: Instant,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { count, claims: Arc::default() }
    }

    /// The place in the queue is taken at once. It fails if the job is forgotten meanwhile.
    pub fn take(&self, job: JobId) -> oneshot::Receiver<Slot> {
        let (grant, granted) = oneshot::channel();
        self.claims.lock().jobs.entry(job).or_default().waiting.push_back(grant);
        self.deal();
        granted
    }

    pub fn forget(&self, job: JobId) {
        self.claims.lock().jobs.remove(&job);
    }

    /// Vertices that run or wait.
    pub fn demand(&self) -> usize {
        let claims = self.claims.lock();
        claims.taken + claims.jobs.values().map(|claim| claim.waiting.len()).sum::<usize>()
    }

    fn deal(&self) {
        while let Some((job, grant)) = self.next_in_turn() {
            // Outside the lock, since a slot that nobody waits for any more is dropped here.
            grant.send(Slot { slots: self.clone(), job, since: Instant::now() }).ok();
        }
    }

    fn next_in_turn(&self) -> Option<(JobId, oneshot::Sender<Slot>)> {
        let Claims { taken, jobs } = &mut *self.claims.lock();
        jobs.values_mut().for_each(|claim| claim.waiting.retain(|grant| !grant.is_closed()));
        let waiting = jobs.iter_mut().filter(|(_, claim)| !claim.waiting.is_empty());
        let (job, claim) = waiting.min_by_key(|(_, claim)| (claim.taken, claim.served))?;
        let is_young = claim.taken == 0 && claim.served < YOUNG_UNTIL;
        let limit = if is_young { Resources::most_vertices(self.count) } else { self.count };
        let grant = claim.waiting.pop_front_if(|_| *taken < limit)?;
        (*taken, claim.taken) = (*taken + 1, claim.taken + 1);
        Some((*job, grant))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut claims = self.slots.claims.lock();
        claims.taken -= 1;
        if let Some(claim) = claims.jobs.get_mut(&self.job) {
            claim.taken = claim.taken.saturating_sub(1);
            claim.served += self.since.elapsed();
        }
        drop(claims);
        self.slots.deal();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_small_job_starts_at_once_and_two_large_ones_share_the_slots() {
        let (slots, [large, second, small]) = (Slots::new(2), [1, 2, 3].map(JobId));
        let [mut a, mut b, mut c] = [(); 3].map(|()| slots.take(large));
        let (a, _b) = (a.try_recv().unwrap(), b.try_recv().unwrap());
        assert!(c.try_recv().is_err());
        assert!(slots.take(small).try_recv().is_ok());

        let spare = slots.take(second).await.unwrap();
        tokio::time::advance(2 * YOUNG_UNTIL).await;
        let mut next = slots.take(second);
        drop(spare);
        assert!(next.try_recv().is_err(), "it is no longer young");
        drop(a);
        let _next = next.try_recv().unwrap();
        assert!(c.try_recv().is_err());
    }
}
