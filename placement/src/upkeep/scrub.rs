//! Reading everything again, once in `scrub_every`. Repair and the janitor mend what is found.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{Chore, Node};
use crate::{ExtentId, Result};

/// A hand that goes round all ids and segments. It starts where the wall clock says, so that a
/// node that is often restarted does not read the same part each time.
///
/// It holds where the hand stands, and since when.
#[derive(Default)]
pub struct Scrub(Option<(u64, Instant)>);

/// How far the hand moves in `span`.
fn stride(span: Duration, period: Duration) -> u64 {
    let period = period.as_millis().max(1);
    (span.as_millis().min(period) * u128::from(u64::MAX) / period) as u64
}

impl Chore for Scrub {
    const NAME: &'static str = "scrub";

    async fn turn(&mut self, node: &Node) -> Result<()> {
        let (period, now) = (node.files.view.ring().settings.scrub_every, Instant::now());
        let by_the_clock = u128::from(node.files.rpc.env.now().0) % period.as_millis().max(1);
        let start =
            stride(Duration::from_millis(by_the_clock as u64), period).wrapping_add(node.id.0);
        let (from, since) = self.0.unwrap_or((start, now));
        let stride = stride(now - since, period);
        self.0 = Some((from.wrapping_add(stride), now));
        let is_passed = |place: u64| place.wrapping_sub(from) < stride;

        let first = ExtentId((u128::from(from) << 64).to_be_bytes());
        let passed_in = |ids: &BTreeSet<ExtentId>| {
            let in_turn = ids.range(first..).chain(ids.range(..first)).copied();
            Vec::from_iter(
                in_turn.take_while(|id| is_passed((u128::from_be_bytes(id.0) >> 64) as u64)),
            )
        };
        let passed = {
            let stock = node.shelf.stock();
            // The damaged too: one that was only misread may have no other copy to be mended from.
            [passed_in(&stock.good), passed_in(&stock.damaged)].concat()
        };
        for id in passed {
            node.board.pace.behind_users(node.shelf.verify(id)).await;
        }
        for segment in node.log.segments() {
            if is_passed(u64::from(segment).reverse_bits())
                && !node.board.pace.behind_users(node.log.is_sound(segment)).await?
            {
                node.board.suspect_the_log();
            }
        }
        Ok(())
    }
}
