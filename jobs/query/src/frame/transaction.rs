//! One attempt at a transaction on one dataframe.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_placement::{Cut, Error as Cause, Upload};

use super::{
    Base, Change, Key, Position, RightOfWay, Shape,
    log::{Commit, CommitId},
    protocol::{ClaimId, Lookup, Moment, Propose, Subject},
    recent::{Proposal, Reads, Refusal},
    rewrite::Rewrite,
};
use crate::{
    Error,
    catalog::{Catalog, Table},
};

/// Of the changes and keys that go to a keeper, in one frame.
const MAX_PROPOSAL_BYTES: usize = 3 << 20;
/// Of changes that come in no order, and so are all held in memory.
const MAX_HELD_BYTES: usize = 128 << 20;
/// What an entry takes in a frame beside its bytes.
const OVERHEAD_BYTES: usize = 7;
const KEYS_IN_A_LOOKUP: usize = 2048;
const CHANGES_IN_A_RECORD: usize = 32;

/// How new a transaction's first read must be.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Freshness {
    #[default]
    Current,
    /// It is going to write, and the commit will show whether the read was current.
    Hopeful,
}

/// A transaction that is too large for a keeper writes the new base and its part of the log itself.
struct Bulk {
    rewrite: Rewrite,
    log: Upload,
    log_bytes: u64,
}

pub struct Transaction {
    catalog: Arc<Catalog>,
    pub table: Arc<Table>,
    pub shape: Shape,
    id: CommitId,
    freshness: Freshness,
    claim: Option<ClaimId>,
    /// The position that it reads at, once it has read.
    pub basis: Option<Position>,
    reads: Reads,
    read_bytes: usize,
    changes: BTreeMap<Key, Option<Bytes>>,
    changed_bytes: usize,
    bulk: Option<Box<Bulk>>,
    /// Whether anything that it has heard has shown its table's definition to be current.
    pub is_confirmed: bool,
}

impl Transaction {
    pub fn new(
        catalog: &Arc<Catalog>,
        table: Arc<Table>,
        freshness: Freshness,
        claim: RightOfWay,
    ) -> Result<Self, Error> {
        // Refuses any other kind of table.
        table.base()?;
        Ok(Self {
            catalog: catalog.clone(),
            shape: table.shape()?,
            id: CommitId(catalog.store.rpc().env.random()),
            freshness,
            claim: claim.on(table.id),
            basis: None,
            reads: Reads::Keys(Default::default()),
            read_bytes: 0,
            changes: BTreeMap::new(),
            changed_bytes: 0,
            bulk: None,
            is_confirmed: false,
            table,
        })
    }

    fn refused(&self, refusal: Refusal) -> Error {
        if refusal != Refusal::Conflict {
            self.catalog.forget(&self.table);
        }
        self.table.conflict()
    }

    /// The rows of `keys`, with its own changes.
    pub async fn get(&mut self, keys: &[Key]) -> Result<Vec<Option<Bytes>>, Error> {
        let unknown = keys.iter().filter(|key| !self.changes.contains_key(*key));
        let (unknown, mut found) = (Vec::from_iter(unknown.cloned()), Vec::new());
        while found.len() < unknown.len() {
            let asked = &unknown[found.len()..unknown.len().min(found.len() + KEYS_IN_A_LOOKUP)];
            let moment = match (self.basis, self.freshness) {
                (Some(basis), _) => Moment::At(basis),
                (None, Freshness::Current) => Moment::Now,
                (None, Freshness::Hopeful) => Moment::Lately,
            };
            let table = &self.table;
            let lookup = |epoch| Lookup(epoch, Subject::of(table), moment, asked.to_vec());
            let answer =
                self.catalog.store.files().ask(self.table.file.path.as_str(), lookup).await?;
            let (basis, rows) = answer.map_err(|refusal| self.refused(refusal))?;
            self.is_confirmed |= matches!(moment, Moment::Now);
            self.basis = Some(basis);
            found.extend(rows);
        }
        self.read_bytes += unknown.iter().map(|key| key.len() + OVERHEAD_BYTES).sum::<usize>();
        match &mut self.reads {
            Reads::Keys(read) if self.read_bytes <= MAX_PROPOSAL_BYTES => read.extend(unknown),
            reads => *reads = Reads::Everything,
        }
        let mut found = found.into_iter();
        let row = |key| self.changes.get(key).cloned().unwrap_or_else(|| found.next().flatten());
        Ok(keys.iter().map(row).collect())
    }

    /// For a scan of `current`, which is its table as just read: where to read, and what to lay over that.
    pub fn scan(&mut self, current: &Table) -> Result<(Position, Vec<Change>), Error> {
        let basis = *self.basis.get_or_insert(current.end());
        if current.id != self.table.id || basis < current.base()?.position {
            return Err(self.refused(Refusal::OutOfSight));
        } else if self.changed_bytes > MAX_PROPOSAL_BYTES / 2 {
            let name = &self.table.name;
            return Err(format!("a transaction that has changed over 1.5 MiB of `{name}` reads it by key only: commit first").into());
        }
        self.reads = Reads::Everything;
        Ok((basis, self.changes.clone().into_iter().collect()))
    }

    pub fn set(&mut self, key: Key, row: Option<Bytes>) -> Result<(), Error> {
        let bytes =
            |row: &Option<Bytes>| key.len() + row.as_ref().map_or(0, Bytes::len) + OVERHEAD_BYTES;
        self.changed_bytes += bytes(&row);
        self.changed_bytes -= self.changes.insert(key.clone(), row).map_or(0, |old| bytes(&old));
        match self.changed_bytes {
            ..=MAX_HELD_BYTES => Ok(()),
            _ => Err(Error::Failed("a transaction changes at most 128 MiB, unless it is one statement that leaves keys as they are".into())),
        }
    }

    /// Frees memory, if that is due. From here on it may touch no key before the last that it has changed.
    pub async fn spill(&mut self) -> Result<(), Error> {
        if self.changed_bytes > MAX_PROPOSAL_BYTES
            && let Some((key, row)) = self.changes.pop_last()
        {
            self.write_in_bulk(true).await?;
            self.set(key, row)?;
        }
        Ok(())
    }

    async fn current(&mut self) -> Result<Arc<Table>, Error> {
        let current = self.catalog.read(&self.table.file.path).await?;
        let is_same = |it: &Arc<Table>| it.is_like(&self.table);
        let current = current.filter(is_same).ok_or_else(|| self.refused(Refusal::Altered))?;
        match self.basis {
            Some(basis) if basis != current.end() => Err(self.table.conflict()),
            _ => Ok(current),
        }
    }

    async fn write_in_bulk(&mut self, goes_on: bool) -> Result<&mut Bulk, Error> {
        let (changes, store) =
            (Vec::from_iter(std::mem::take(&mut self.changes)), &self.catalog.store.clone());
        let bulk = match self.bulk.take() {
            Some(bulk) => bulk,
            None => {
                let current = self.current().await?;
                let (log, end) =
                    (store.files().upload(&current.file.path, Cut::Anywhere), current.end());
                self.basis = Some(end);
                let rewrite = Rewrite::new(store, current, Position(end.0 + 1)).await?;
                Box::new(Bulk { rewrite, log, log_bytes: 0 })
            }
        };
        (self.changed_bytes, self.reads) = (0, Reads::Everything);
        let bulk = self.bulk.insert(bulk);
        let mut records = changes.chunks(CHANGES_IN_A_RECORD).peekable();
        while let Some(changes) = records.next() {
            let goes_on = goes_on || records.peek().is_some();
            let record = codec::encode(&Commit { id: self.id, changes: changes.to_vec(), goes_on });
            bulk.log.write(&record).await?;
            bulk.log_bytes += record.len() as u64;
        }
        bulk.rewrite.push(changes).await?;
        Ok(bulk)
    }

    /// It lands only if nothing has been committed since its basis.
    async fn commit_in_bulk(&mut self) -> Result<(), Error> {
        let segments = self.write_in_bulk(false).await?.rewrite.finish().await?;
        let current = self.current().await?;
        let Some(Bulk { mut rewrite, log, log_bytes }) = self.bulk.take().map(|it| *it) else {
            return Ok(());
        };
        // A compaction may have come between, and removed segments that this has kept.
        let is_there = |path| {
            current
                .base()
                .into_iter()
                .flat_map(|it| &it.segments)
                .chain(&rewrite.written)
                .any(|it| it.pin.path() == path)
        };
        if segments.iter().all(|it| is_there(it.pin.path())) {
            let position = Position(current.end().0 + log_bytes);
            let label = current.label_with(Base::at(
                position,
                segments.clone(),
                self.catalog.store.rpc().env.now(),
            ));
            let (payload, file) = (log.finish().await?.labelled(label, None)?, &current.file);
            match self
                .catalog
                .store
                .files()
                .append_after(&file.path, payload, file.summary.version)
                .await
            {
                Err(Cause::WrongVersion { .. }) => {}
                outcome => {
                    self.catalog.forget(&self.table);
                    return Ok(outcome.map(drop)?);
                }
            }
        }
        rewrite.discard().await;
        Err(self.table.conflict())
    }

    async fn propose(&mut self, changes: Vec<Change>) -> Result<(), Error> {
        let (is_a_write, table, claim) = (!changes.is_empty(), &self.table, self.claim);
        let proposal = Arc::new(Proposal {
            basis: self.basis.unwrap_or_else(|| table.last_heard()),
            reads: std::mem::replace(&mut self.reads, Reads::Everything),
            commit: Commit { id: self.id, changes, goes_on: false },
        });
        let propose = |epoch| Propose(epoch, Subject::of(table), claim, proposal.clone());
        match self.catalog.store.files().delegate(&table.file.path, propose).await {
            Ok((Ok(end), _)) => table.hear_of(end),
            Ok((Err(Refusal::OutOfSight), true)) if is_a_write => {
                let cause =
                    format!("`{}` no longer remembers commits from that long ago", table.name);
                self.catalog.forget(table);
                return Err(Cause::Unknown(cause).into());
            }
            Ok((Err(refusal), _)) => return Err(self.refused(refusal)),
            Err(Cause::Unknown(cause)) if !is_a_write => {
                return Err(Cause::Unavailable(cause).into());
            }
            Err(cause) => return Err(cause.into()),
        }
        self.is_confirmed = true;
        Ok(())
    }

    /// After [`Error::Conflict`] it has changed nothing, and never will.
    pub async fn commit(&mut self) -> Result<(), Error> {
        if self.bulk.is_some() || self.table.is_loading() || self.changed_bytes > MAX_PROPOSAL_BYTES
        {
            let outcome = self.commit_in_bulk().await;
            self.discard().await;
            return outcome;
        } else if self.changes.is_empty() {
            return self.abandon().await;
        } else if self.changed_bytes + self.read_bytes > MAX_PROPOSAL_BYTES * 5 / 4 {
            self.reads = Reads::Everything;
        }
        let changes = std::mem::take(&mut self.changes);
        self.propose(changes.into_iter().collect()).await
    }

    /// Ends it with no change. It fails if its reads were hopeful and turn out stale, since then so
    /// is whatever was concluded from them.
    pub async fn abandon(&mut self) -> Result<(), Error> {
        self.discard().await;
        if self.freshness == Freshness::Hopeful && self.basis.is_some() {
            return self.propose(Vec::new()).await;
        } else if self.claim.is_some() {
            self.propose(Vec::new()).await.ok();
        }
        Ok(())
    }

    pub async fn discard(&mut self) {
        if let Some(mut bulk) = self.bulk.take() {
            bulk.rewrite.discard().await;
        }
    }
}
