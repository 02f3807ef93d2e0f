//! What a fragment does to its rows.
//!
//! An operator is given [`Deltas`]: rows that are added, and rows that are taken back. It keeps its
//! state in its fragment's book, and writes its own revisions there. Each row that it yields has an id
//! that contains the key by which its stage is divided, so all revisions of one id come from one
//! part, in their order.

mod accumulator;
mod aggregate;
mod exact;
mod filters;
mod join;
mod session;
mod side;
mod sink;
mod steps;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use bytes::Bytes;
use dunlin_query::stream::{Edition, Evaluator};

pub use self::{
    sink::Sink,
    steps::{SLICE_ROWS, Steps, evaluate},
};
use crate::{Result, book::Book, plan, row::Columns};

/// Entries that an operator reads at a time.
const PAGE: usize = 1024;

#[derive(Clone)]
pub struct Tag {
    /// Tells the row from all others that the operator has now.
    pub id: Bytes,
    pub is_added: bool,
}

/// A replacement is two rows with one id, and the old one comes first.
#[derive(Clone)]
pub struct Deltas {
    pub rows: RecordBatch,
    pub tags: Vec<Tag>,
}

/// Which keys are one fragment's.
#[derive(Clone, Copy)]
pub struct Share {
    pub part: usize,
    pub parts: usize,
}

impl Share {
    /// Stored state depends on this hash, which is FNV-1a.
    pub fn has(self, key: &[u8]) -> bool {
        let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
        let hash = || key.iter().fold(0xcbf2_9ce4_8422_2325, step);
        self.parts == 1 || ((hash() ^ hash() >> 32) % self.parts as u64) as usize == self.part
    }
}

#[async_trait]
pub trait Operator: Send {
    /// Called only while it is not busy.
    async fn take(&mut self, book: &mut Book, deltas: Deltas, is_right: bool) -> Result<()>;

    /// If not, it may be given empty ones.
    fn needs_ids(&self) -> bool {
        true
    }

    /// Whether it has more to write of what it has taken.
    fn is_busy(&self) -> bool {
        false
    }

    /// Writes some of that.
    async fn work(&mut self, _book: &mut Book) -> Result<()> {
        Ok(())
    }

    /// What it has decided about its own way of working since it was last asked.
    fn decision(&mut self) -> Option<String> {
        None
    }

    /// About what it will add to the record in [`Operator::close`].
    fn held_bytes(&self) -> usize {
        0
    }

    /// Before each record, which must hold all that it needs to go on elsewhere. The book's header
    /// says how the inputs stand.
    async fn close(&mut self, _book: &mut Book) -> Result<()> {
        Ok(())
    }
}

struct Pass;

#[async_trait]
impl Operator for Pass {
    async fn take(
        &mut self,
        book: &mut Book,
        Deltas { rows, tags }: Deltas,
        _: bool,
    ) -> Result<()> {
        let columns = Columns::of(rows.columns())?;
        for (old, new) in revisions(&tags) {
            let [before, after] = [old, new].map(|row| row.map(|it| columns.cells(it)));
            if let Some(row) = old.or(new).filter(|_| before != after) {
                book.pass_on(&[&tags[row].id], before.as_deref(), after.as_deref());
            }
        }
        Ok(())
    }
}

/// The old row and the new of each revision.
fn revisions(tags: &[Tag]) -> impl Iterator<Item = (Option<usize>, Option<usize>)> {
    let mut rows = tags.iter().enumerate().peekable();
    std::iter::from_fn(move || match rows.next()? {
        (row, Tag { is_added: true, .. }) => Some((None, Some(row))),
        (row, old) => {
            Some((Some(row), rows.next_if(|(_, it)| it.is_added && it.id == old.id).map(|it| it.0)))
        }
    })
}

/// As the last record of `book` has left it.
pub fn resume(
    operator: &plan::Operator,
    book: &mut Book,
    share: Share,
    evaluator: &std::sync::Arc<Evaluator>,
    (edition, layout): (Edition, u8),
) -> Result<Box<dyn Operator>> {
    Ok(match operator.clone() {
        plan::Operator::Pass => Box::new(Pass),
        plan::Operator::Aggregate { keys, calls } => {
            Box::new(aggregate::Aggregate::new(keys, calls, share))
        }
        plan::Operator::Session { keys, gap } => {
            Box::new(session::Sessions::resume(keys, gap, share, book)?)
        }
        plan::Operator::Join(join) => {
            Box::new(join::Joining::resume(join, share, evaluator, book)?)
        }
        plan::Operator::Sink => Box::new(Sink::resume(book, edition, layout)?),
    })
}
