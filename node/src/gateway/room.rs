//! Who may use memory now. A request that must wait is not read, so its client waits too.

use std::{sync::Arc, time::Duration};

use dunlin_placement::Error as Cause;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Files, limits::Limits};

/// A transfer of up to this much needs no more than its connection's own buffer.
pub const FREE_BYTES: usize = 64 << 10;
/// A transfer's buffer while there is plenty of room, and when there is not.
const AMPLE_BYTES: usize = 16 << 20;
const FRUGAL_BYTES: usize = 4 << 20;
const MAX_WAIT: Duration = Duration::from_secs(300);

pub struct Room {
    transfer_bytes: usize,
    transfers: Arc<Semaphore>,
    scripts: Arc<Semaphore>,
    pub waiting: Gauge,
}

/// A share of the room, which is given back when it is dropped. `None` for what needs none.
pub type Place = Option<OwnedSemaphorePermit>;

/// Ends its count in `waiting`, also when the request is dropped.
struct Waiter<'a>(&'a Gauge);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl Room {
    pub fn new(limits: &Limits) -> Self {
        let transfer_bytes = limits.transfer_bytes().max(2 * AMPLE_BYTES);
        Self {
            transfer_bytes,
            transfers: Semaphore::new(transfer_bytes).into(),
            scripts: Semaphore::new(limits.max_jobs).into(),
            waiting: Gauge::default(),
        }
    }

    /// Waits for room for a buffer, and returns `files` limited to a buffer of that size.
    pub async fn for_transfer(
        &self,
        files: &Files,
        length: Option<u64>,
    ) -> Result<(Files, Place), Cause> {
        self.for_transfer_and(files, length, |_| 0).await
    }

    /// `besides` says what else the transfer holds, given the size of that buffer.
    pub async fn for_transfer_and(
        &self,
        files: &Files,
        length: Option<u64>,
        besides: impl FnOnce(usize) -> usize,
    ) -> Result<(Files, Place), Cause> {
        let is_ample = self.transfers.available_permits() > self.transfer_bytes / 2 + AMPLE_BYTES;
        let most = if is_ample { AMPLE_BYTES } else { FRUGAL_BYTES };
        let place = match length.unwrap_or(u64::MAX).min(most as u64) as usize {
            ..=FREE_BYTES => None,
            buffer => {
                self.wait(&self.transfers, self.transfer_bytes.min(buffer + besides(buffer)))
                    .await?
            }
        };
        Ok((Files { inner: files.inner.buffering(most), ..files.clone() }, place))
    }

    /// For a push of so many bytes, which are held as text and then as events.
    pub async fn for_events(&self, bytes: u64) -> Result<Place, Cause> {
        self.wait(&self.transfers, self.transfer_bytes.min(3 * bytes as usize)).await
    }

    /// To plan a script, and to stream its rows.
    pub async fn for_script(&self) -> Result<Place, Cause> {
        self.wait(&self.scripts, 1).await
    }

    async fn wait(&self, room: &Arc<Semaphore>, permits: usize) -> Result<Place, Cause> {
        self.waiting.inc();
        let _waiter = Waiter(&self.waiting);
        let place =
            tokio::time::timeout(MAX_WAIT, room.clone().acquire_many_owned(permits as u32)).await;
        place.map(Result::ok).map_err(|_| Cause::Unavailable("this node is too busy".into()))
    }
}
