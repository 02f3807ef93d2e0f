//! What other peers may ask of a node's shelf.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Call, Contact, Rpc, seam::Lane};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use super::{
    Depth, ExtentId, Group, MAX_EXTENT_BYTES, SMALL_EXTENT_BYTES, Shelf, ShelfError,
    format::MAX_HEADER_BYTES,
};
use crate::{Epoch, ring::View};

/// Repair moves and fsyncs this much at a time, so that a user's fsync never waits behind more.
const SLICE_BYTES: usize = 512 << 10;
const SLICE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a pull waits for the one before it.
const QUEUE_PATIENCE: Duration = Duration::from_secs(20);

fn lane_for(bytes: usize) -> Lane {
    if bytes <= SMALL_EXTENT_BYTES { Lane::Direct } else { Lane::Bulk }
}

/// The stored extent follows as bulk. It is answered once the copy is fsynced.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Keep {
    pub id: ExtentId,
    pub stored_bytes: usize,
    pub is_page: bool,
}

impl Call for Keep {
    const METHOD: &'static str = "extent.keep";
    type Reply = Result<(), ShelfError>;

    fn lane(&self) -> Lane {
        lane_for(self.stored_bytes)
    }
}

/// Answered with the header and the blocks that `range` touches, as bulk. The reader verifies them.
#[derive(Serialize, Deserialize)]
pub struct Read {
    pub id: ExtentId,
    pub range: Range<u32>,
}

impl Call for Read {
    const METHOD: &'static str = "extent.read";
    type Reply = Result<(), ShelfError>;

    fn lane(&self) -> Lane {
        lane_for(self.range.len())
    }
}

/// Answered for each extent, with the epoch that the node was in before it looked.
#[derive(Serialize, Deserialize)]
pub struct Holds(pub Vec<ExtentId>, pub Depth);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Holding {
    Good,
    Damaged,
    Absent,
}

impl Call for Holds {
    const METHOD: &'static str = "extent.holds";
    type Reply = (Epoch, Vec<Holding>);
}

/// Answered with whether the node's own digest of each group is the same.
#[derive(Serialize, Deserialize)]
pub struct Compare(pub Vec<(Group, u64)>);

impl Call for Compare {
    const METHOD: &'static str = "extent.compare";
    type Reply = Vec<bool>;
}

/// Has the node fetch a copy, at its own pace. Several holders may ask, and it is fetched once.
#[derive(Serialize, Deserialize)]
pub struct Pull {
    pub id: ExtentId,
    pub stored_bytes: usize,
    pub from: Contact,
}

impl Call for Pull {
    const METHOD: &'static str = "extent.pull";
    type Reply = Result<(), ShelfError>;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}

/// Answered with a slice of the stored copy as bulk, and whether users are at work on that node.
#[derive(Serialize, Deserialize)]
struct Slice(ExtentId, usize);

impl Call for Slice {
    const METHOD: &'static str = "extent.slice";
    type Reply = Result<bool, ShelfError>;

    fn lane(&self) -> Lane {
        Lane::Bulk
    }
}

#[derive(Clone)]
struct Service {
    rpc: Rpc,
    view: View,
    shelf: Shelf,
    one_large_pull: Arc<Mutex<()>>,
}

fn with_bulk<T>(outcome: Result<(T, Bytes), ShelfError>) -> (Result<T, ShelfError>, Bytes) {
    outcome.map_or_else(|error| (Err(error), Bytes::new()), |(reply, bulk)| (Ok(reply), bulk))
}

pub fn serve(rpc: &Rpc, view: &View, shelf: &Shelf) {
    let (view, shelf, router) = (view.clone(), shelf.clone(), &rpc.router);
    let service = Service { rpc: rpc.clone(), view, shelf, one_large_pull: Arc::default() };
    router.on_transfer(&service, async |service: Service, keep: Keep, stored| {
        (service.keep(keep, stored).await, Bytes::new())
    });
    router.on_transfer(&service, async |service: Service, Read { id, range }, _| {
        with_bulk(service.read(id, range).await.map(|excerpt| ((), excerpt)))
    });
    router.on(&service, async |Service { view, shelf, .. }, Holds(ids, depth)| {
        let (epoch, mut held) = (view.ring().epoch, Vec::new());
        for id in ids {
            held.push(match depth {
                Depth::Listed => shelf.holding(id),
                Depth::Verified => shelf.board.pace.behind_users(shelf.verify(id)).await,
            });
        }
        (epoch, held)
    });
    router.on(&service, async |Service { shelf, .. }, Compare(groups)| {
        let stock = shelf.stock();
        groups.into_iter().map(|(group, digest)| stock.digest(group) == digest).collect()
    });
    router.on(&service, async |service: Service, pull: Pull| service.pull(pull).await);
    router.on_transfer(&service, async |Service { shelf, .. }, Slice(id, offset), _| {
        let slice = shelf.stored(id, offset, SLICE_BYTES).await;
        with_bulk(slice.map(|slice| (shelf.board.pace.has_users(), slice)))
    });
}

impl Service {
    fn check_standing(&self) -> Result<(), ShelfError> {
        let ring = self.view.ring();
        match ring.everyone().any(|node| self.rpc.is_me(node.id()) && node.takes_extents()) {
            true => Ok(()),
            false => Err(ShelfError::Failed("it is leaving the swarm".into())),
        }
    }

    async fn keep(&self, Keep { id, is_page, .. }: Keep, stored: Bytes) -> Result<(), ShelfError> {
        self.shelf.board.pace.note_user();
        self.check_standing()?;
        if !is_page {
            self.shelf.check_room(stored.len()).await?;
        }
        self.shelf.keep(id, stored, None).await?;
        // Again, since a node that has been found empty must not have taken anything after that.
        self.check_standing()
    }

    async fn read(&self, id: ExtentId, range: Range<u32>) -> Result<Bytes, ShelfError> {
        self.shelf.board.pace.note_user();
        let excerpt = self.shelf.excerpt(id, range).await;
        if matches!(excerpt, Err(ShelfError::Failed(_))) && self.shelf.holding(id) == Holding::Good
        {
            let shelf = self.shelf.clone();
            self.rpc.env.spawn(async move { shelf.verify(id).await });
        }
        excerpt
    }

    async fn pull(&self, Pull { id, stored_bytes, from }: Pull) -> Result<(), ShelfError> {
        let (shelf, is_large) = (&self.shelf, stored_bytes > SMALL_EXTENT_BYTES);
        let failed = |cause: &dyn std::fmt::Display| ShelfError::Failed(cause.to_string());
        let _turn = match is_large {
            true => Some(
                timeout(QUEUE_PATIENCE, self.one_large_pull.lock())
                    .await
                    .map_err(|_| failed(&"it is busy"))?,
            ),
            false => None,
        };
        match shelf.holding(id) {
            Holding::Good => return Ok(()),
            Holding::Damaged => {}
            Holding::Absent => self.check_standing().and(shelf.check_room(stored_bytes).await)?,
        }
        let incoming = if is_large { Some(shelf.incoming().await?) } else { None };
        let mut stored =
            Vec::with_capacity(stored_bytes.min(MAX_EXTENT_BYTES as usize + MAX_HEADER_BYTES));
        while stored.len() < stored_bytes.min(stored.capacity()) {
            let (began, next) = (Instant::now(), Slice(id, stored.len()));
            let reply = self.rpc.transfer(&from, &next, Bytes::new(), SLICE_TIMEOUT).await;
            let (has_users, slice) = reply.map_err(|error| failed(&error))?;
            if has_users? {
                shelf.board.pace.note_user();
            }
            if slice.is_empty() {
                break;
            } else if let Some(incoming) = &incoming {
                incoming.file.write(stored.len() as u64, slice.clone()).await?;
                if shelf.board.pace.has_users() {
                    incoming.file.sync().await?;
                }
            }
            stored.extend_from_slice(&slice);
            shelf.board.pace.rest_after(began).await;
        }
        let kept = shelf.keep(id, stored.into(), incoming).await;
        if matches!(kept, Err(ShelfError::Failed(_))) {
            self.rpc.notify(from, Holds(vec![id], Depth::Verified), SLICE_TIMEOUT);
        }
        kept
    }
}
