//! When a book's owner flushes its entries and merges its runs. `tiers` does the writing.

use std::sync::Arc;

use dunlin_placement::FilePath;
use tokio::time::Instant;

use super::{
    Book,
    layers::Layers,
    run::Run,
    tiers::{self, Job},
};
use crate::Result;

const MIN_RECENT_BYTES: usize = 128 << 10;
const MAX_RECENT_BYTES: usize = 24 << 20;
/// What an entry takes in memory beside its bytes.
const ENTRY_BYTES: usize = 144;
/// With so many, the owner waits for a merge.
const MAX_RUNS: usize = 40;
/// Less of the log is never flushed for the sake of a quiet book.
pub(super) const WORTH_A_RUN_BYTES: u64 = MIN_RECENT_BYTES as u64 / 4;

impl Book {
    fn is_full(&mut self) -> bool {
        self.share.take_if(|_| self.layers.recent.is_empty() && self.flush.is_none());
        if self.share.is_none() && !self.layers.recent.is_empty() {
            self.share = Some(self.library.share());
        }
        let room = self.library.bytes_per_share();
        self.unflushed_bytes() as usize + self.layers.recent.len() * ENTRY_BYTES
            > room.clamp(MIN_RECENT_BYTES, MAX_RECENT_BYTES)
    }

    fn unflushed_bytes(&self) -> u64 {
        self.end - self.flush.as_ref().map_or(self.flushed, |(_, offset)| *offset)
    }

    /// Takes in the runs that are ready, and waits for those that must be. If there are any, it
    /// returns the runs that they replace.
    pub(super) async fn shelve(&mut self) -> Result<Option<Vec<FilePath>>> {
        let (is_full, mut replaced) = (self.is_full(), None::<Vec<_>>);
        if let Some((job, offset)) = self.flush.take_if(|(job, _)| is_full || job.has_ended()) {
            self.layers.runs.splice(..0, job.finish().await?);
            (self.layers.frozen, self.flushed, replaced) = (None, offset, Some(Vec::new()));
        }
        let must_wait = self.layers.runs.len() >= MAX_RUNS;
        for job in Vec::from_iter(self.merges.extract_if(.., |it| must_wait || it.has_ended())) {
            let first = self
                .layers
                .runs
                .iter()
                .position(|it| job.replaces.contains(&it.listing.id))
                .unwrap_or(0);
            let old =
                self.layers.runs.splice(first..first + job.replaces.len(), job.finish().await?);
            replaced.get_or_insert_default().extend(old.map(|it| it.listing.pin.path().clone()));
        }
        Ok(replaced)
    }

    fn begin(&mut self, layers: Layers, is_bottom: bool) -> Result<Job> {
        self.runs_begun += 1;
        let path = tiers::run_path(&self.path, self.term, self.runs_begun)?;
        Ok(Job::start(&self.library, path, layers, is_bottom))
    }

    pub(super) fn begin_jobs(&mut self) -> Result<()> {
        let is_worth_it = self.is_quiet() && self.unflushed_bytes() > WORTH_A_RUN_BYTES;
        if self.flush.is_none() && (self.is_full() || is_worth_it) {
            let frozen = Some(Arc::new(std::mem::take(&mut self.layers.recent)));
            self.layers.frozen.clone_from(&frozen);
            let job =
                self.begin(Layers { frozen, ..Layers::default() }, self.layers.runs.is_empty())?;
            self.flush = Some((job, self.end));
        }
        let is_free =
            |run: &Run| self.merges.iter().all(|it| !it.replaces.contains(&run.listing.id));
        let sizes: Vec<_> =
            self.layers.runs.iter().map(|it| is_free(it).then(|| it.bytes())).collect();
        if let Some(range) = tiers::worth_merging(&sizes) {
            let layers =
                Layers { runs: self.layers.runs[range.clone()].to_vec(), ..Layers::default() };
            let job = self.begin(layers, range.end == sizes.len())?;
            self.merges.push(job);
        } else if self.is_at_rest()
            && self.runs_begun > 0
            && self.swept.elapsed() > self.store().ring().settings.lease()
        {
            self.sweep();
        }
        Ok(())
    }

    /// Removes the runs that earlier jobs and owners have left behind. No job may be under way.
    pub(super) fn sweep(&mut self) {
        let linked = self.layers.runs.iter().map(|it| it.listing.pin.path().clone()).collect();
        tiers::sweep(&self.library, &self.path, (self.term, self.runs_begun + 1), linked);
        self.swept = Instant::now();
    }

    fn is_at_rest(&self) -> bool {
        self.flush.is_none() && self.merges.is_empty()
    }
}
