//! Keeping the node log small and sound, and its index working.

use std::{sync::atomic::Ordering, time::Duration};

use tokio::time::Instant;

use super::{Chore, Node, TURN_EVERY};
use crate::{
    Error, ExtentId, Result,
    log::{Position, Space},
};

/// Turns without a write after which the log counts as quiet.
const QUIET_TURNS: u32 = 2;
/// A search for rot reads the whole log.
const SEARCH_AT_MOST_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Janitor {
    last_end: Position,
    quiet_turns: u32,
    searched_at: Option<Instant>,
    /// This segment has rot in it, so it and all before it must go.
    clean_through: u32,
}

impl Chore for Janitor {
    const NAME: &'static str = "janitor";

    async fn turn(&mut self, node: &Node) -> Result<()> {
        let log = &node.log;
        if !log.mend_index(node.born_at).await? {
            let cause = "its log has lost records; started again, it joins as a new member";
            node.board.end(Error::Damaged(cause.into()));
            return Ok(());
        }
        self.quiet_turns = if log.end() == self.last_end { self.quiet_turns + 1 } else { 0 };
        let outcome = self.clean(node).await;
        self.last_end = log.end();
        outcome
    }
}

impl Janitor {
    async fn clean(&mut self, node: &Node) -> Result<()> {
        let (log, began, is_quiet) = (&node.log, Instant::now(), self.quiet_turns >= QUIET_TURNS);
        if self.searched_at.is_none_or(|time| time.elapsed() > SEARCH_AT_MOST_EVERY)
            && node.board.log_is_suspect.swap(false, Ordering::Relaxed)
        {
            for segment in log.segments() {
                if !node.board.pace.behind_users(log.is_sound(segment)).await? {
                    self.clean_through = segment;
                }
            }
            self.searched_at = Some(Instant::now());
        }
        while (log.segments().first() <= Some(&self.clean_through)
            || log.is_worth_cleaning(is_quiet))
            && began.elapsed() < TURN_EVERY
        {
            for key in node.board.pace.behind_users(log.clean_oldest()).await? {
                if let Some(id) = Space::Extent.name_in(&key).and_then(|id| id[..].try_into().ok())
                {
                    node.shelf.verify(ExtentId(id)).await;
                } else if let Some(name) = Space::Accepted.name_in(&key) {
                    node.board.head_changed_here(&name);
                } else if Space::Node.name_in(&key).is_some() {
                    node.files.view.store_again().await?;
                }
            }
        }
        log.tidy(is_quiet).await?;
        Ok(node.catalog.tidy(is_quiet).await?)
    }
}
