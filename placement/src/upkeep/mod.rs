//! What a node does when nobody asks: the swarm looks after itself.
//!
//! Each chore is an actor that takes a turn every second, behind users' work:
//!
//! | Chore | Looks after |
//! |---|---|
//! | `repair` | each extent being on the nodes that it belongs on, and on no others |
//! | `scrub` | rot, in extents and in the log |
//! | `collect` | extents that no head needs |
//! | `groom` | heads: missed rounds, expiry, tombstones |
//! | `merge` | files of many small pieces |
//! | `courier` | deferred appends |
//! | `janitor` | the space of the log and of the indexes |
//!
//! None has a leader, and only the courier has a queue on disk. The others are told what has
//! changed, on the [`Board`], and look at everything that the node holds once after a start.

mod agenda;
mod board;
mod census;
mod collect;
mod courier;
mod groom;
mod janitor;
mod merge;
mod pace;
mod purge;
mod repair;
mod scrub;
mod setbacks;

use std::{io, sync::Arc, time::Duration};

use dunlin_gossip::{Catalog, NodeId, Supervisor};
use futures::future::join_all;
use ractor::{Actor, ActorProcessingErr, ActorRef};

pub use self::{
    board::{Backlog, Board},
    repair::Urge,
};
use crate::{
    Error, FilePath, Files, Result,
    extent::Shelf,
    log::{Log, Position},
    register::Home,
};

const TURN_EVERY: Duration = Duration::from_secs(1);
/// How long a path waits whose chore has failed.
const RETRY_AFTER: Duration = Duration::from_secs(10);
const WRITES_AT_ONCE: usize = 256;

/// The parts of a node that chores work on.
#[derive(Clone)]
pub struct Node {
    pub id: NodeId,
    pub files: Files,
    pub shelf: Shelf,
    pub home: Home,
    pub log: Log,
    /// Where the log stood when this identity began.
    pub born_at: Position,
    pub catalog: Catalog,
    pub board: Arc<Board>,
}

/// It starts from its default, also after a crash.
trait Chore: Default + Send + Sync + 'static {
    const NAME: &'static str;

    fn turn(&mut self, node: &Node) -> impl Future<Output = Result<()>> + Send;
}

struct Turns<C>(Node, std::marker::PhantomData<fn(C)>);

impl<C> Clone for Turns<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), self.1)
    }
}

impl<C: Chore> Actor for Turns<C> {
    type Msg = ();
    type State = C;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<()>, (): ()) -> Result<C, ActorProcessingErr> {
        myself.send_after(TURN_EVERY.mul_f32(self.0.files.rpc.env.random()), || ());
        Ok(C::default())
    }

    async fn handle(
        &self,
        myself: ActorRef<()>,
        (): (),
        chore: &mut C,
    ) -> Result<(), ActorProcessingErr> {
        myself.send_after(TURN_EVERY, || ());
        if let Err(error) = chore.turn(&self.0).await {
            self.0.board.setbacks.note(C::NAME, None, &error);
        }
        Ok(())
    }
}

impl Node {
    pub async fn start_chores(&self, supervisor: &Supervisor) -> Result<()> {
        courier::count_spool(self).await?;
        repair::serve(self);
        courier::serve(self);
        self.start::<repair::Repair>(supervisor).await?;
        self.start::<scrub::Scrub>(supervisor).await?;
        self.start::<collect::Collect>(supervisor).await?;
        self.start::<groom::Groom>(supervisor).await?;
        self.start::<merge::Merger>(supervisor).await?;
        self.start::<courier::Courier>(supervisor).await?;
        self.start::<janitor::Janitor>(supervisor).await
    }

    /// Notes that a chore has failed on `path`, and puts that on `agenda` again.
    fn retry<C: Chore>(&self, agenda: &agenda::Agenda, path: FilePath, error: &Error) {
        self.board.setbacks.note(C::NAME, Some(&path), error);
        agenda.note(path, RETRY_AFTER);
    }

    async fn start<C: Chore>(&self, supervisor: &Supervisor) -> Result<()> {
        supervisor.keep(C::NAME, Turns::<C>(self.clone(), Default::default())).await?;
        Ok(())
    }
}

/// Stops after a batch in which one fails, and never within one. A write that was dropped would
/// still reach the log, without its lock, and without the change in memory that follows it.
async fn write_in_batches(
    writes: impl IntoIterator<Item = impl Future<Output = io::Result<()>>>,
) -> io::Result<()> {
    let mut writes = writes.into_iter().peekable();
    while writes.peek().is_some() {
        let batch = Vec::from_iter(writes.by_ref().take(WRITES_AT_ONCE));
        join_all(batch).await.into_iter().collect::<io::Result<()>>()?;
    }
    Ok(())
}
