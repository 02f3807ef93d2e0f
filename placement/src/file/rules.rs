//! What each operation does to a head.

use std::time::Duration;

use dunlin_gossip::Revision;

use super::{
    Attributes, Condition, Written,
    head::{File, Head},
    ledger::{Receipt, ReceiptId},
    operation::{Change, Merge, Name, Operation, Outcome, Parcel, Refused, Stored, Touch, Upkeep},
    pages::Pages,
};
use crate::{
    Result, Settings,
    extent::{Owner, WriteId},
    rare,
    register::Clocks,
};

/// The most append ids that one file remembers.
pub const MAX_NAMES: u32 = 250_000;
/// Further long writes to the path are safe for `gc_after`, and ask again meanwhile.
pub const MAX_OPEN_WRITES: usize = 48;

/// What one round of changes to a head happens in.
pub struct Setting<'a> {
    pub pages: &'a Pages,
    /// Of the pages that the round stores.
    pub owner: &'a Owner,
    pub clocks: Clocks,
    pub settings: &'a Settings,
}

fn concluded_by(change: &Change) -> Option<WriteId> {
    change.payload()?.concludes
}

/// Of the receipt that says that a write has ended.
fn end_of(write: WriteId) -> ReceiptId {
    ReceiptId::of_name(&format!("end of write {}", write.0))
}

impl Head {
    /// Why `change` cannot be made to this head, if it cannot.
    pub fn check(&self, change: &Change) -> Result<(), Refused> {
        match (change, &self.file) {
            _ if concluded_by(change).is_some_and(|write| !self.is_open(write)) => {
                Err(Refused::Closed)
            }
            (Change::Put { condition, .. }, _) => self.meets(*condition),
            (Change::Append { .. }, Some(file)) if file.sealed => Err(Refused::Sealed),
            (Change::Append { condition, .. }, _) => self.meets(*condition),
            (
                Change::Seal | Change::Remove(_) | Change::Relabel(..) | Change::Trim { .. },
                None,
            ) => Err(Refused::NotFound),
            (Change::Remove(condition) | Change::Relabel(_, condition, _), _) => {
                self.meets(*condition)
            }
            (Change::Trim { before, .. }, Some(file)) if *before > file.size() => {
                Err(Refused::PastTheEnd { size: file.size() })
            }
            (Change::Trim { condition, .. }, _) => self.meets(*condition),
            _ => Ok(()),
        }
    }

    pub fn meets(&self, condition: Condition) -> Result<(), Refused> {
        match (condition, self.file.as_ref().map(|_| self.version)) {
            (Condition::IfAbsent, Some(_)) => Err(Refused::Exists),
            (Condition::IfVersion(wanted), found) if found != Some(wanted) => {
                Err(Refused::WrongVersion { wanted, found })
            }
            (Condition::IfGeneration(wanted), found)
                if found.is_none() || self.generation != wanted =>
            {
                Err(Refused::NotFound)
            }
            (Condition::IfLabelled(wanted), found)
                if self.file.as_ref().is_none_or(|file| file.labelled != wanted) =>
            {
                Err(Refused::WrongVersion { wanted, found })
            }
            _ => Ok(()),
        }
    }

    /// Applies `operation` unless it has been applied already. `content` is its payload, stored.
    /// The revision must have been raised for this round.
    pub async fn apply(
        &mut self,
        operation: &Operation,
        content: Stored,
        setting: &Setting<'_>,
    ) -> Result<Outcome> {
        let Operation { id, seen, change } = operation;
        if let Change::Upkeep(upkeep) = change {
            return Ok(self.keep_up(upkeep, content, setting).await?.map(|()| Written::default()));
        } else if let Some(receipt) = self.calls.find(*id, *seen, setting.pages).await? {
            rare::RETRY_MET_RECEIPT.note();
            return Ok(receipt.outcome);
        } else if self.calls.has_forgotten_since(*seen) {
            rare::RETRY_TOO_OLD.note();
            return Ok(Err(Refused::TooOld));
        }
        let write = content.write;
        let outcome = match change {
            Change::Append { parcel: Some(parcel), .. } => {
                self.deliver(*parcel, change, content, setting).await?
            }
            _ => self.make_once(change, content, setting).await?,
        };
        let write = concluded_by(change).unwrap_or(write);
        if outcome.is_ok() && self.is_open(write) {
            self.end_write(write, setting);
        } else if concluded_by(change).is_none() {
            self.open.retain(|(open, _)| *open != write);
        }
        self.calls.record(self.receipt(*id, outcome, setting.settings.retry_window(), setting));
        Ok(outcome)
    }

    /// Closes a write, and remembers that for as long as a call is retried: a hold may be under way.
    fn end_write(&mut self, write: WriteId, setting: &Setting) {
        self.open.retain(|(open, _)| *open != write);
        let kept = setting.settings.retry_window();
        self.calls.record(self.receipt(end_of(write), Err(Refused::Closed), kept, setting));
    }

    fn receipt(
        &self,
        id: ReceiptId,
        outcome: Outcome,
        kept: Duration,
        setting: &Setting,
    ) -> Receipt {
        let expires = setting.clocks.latest.plus(kept);
        Receipt { id, sequence: 0, revision: self.revision, expires, outcome }
    }

    async fn deliver(
        &mut self,
        Parcel { id, deferral }: Parcel,
        change: &Change,
        content: Stored,
        setting: &Setting<'_>,
    ) -> Result<Outcome> {
        if let Some(receipt) = self.parcels.find(id, Revision::default(), setting.pages).await? {
            rare::DEFERRED_TWICE.note();
            return Ok(receipt.outcome);
        }
        let (kept, now) =
            (setting.settings.id_retention, self.summary().map(|file| file.generation));
        let outcome = match deferral {
            None if self.parcels.count() >= MAX_NAMES => return Ok(Err(Refused::TooManyNames)),
            // It may have landed, and its receipt have expired. Its sender's clock is not believed
            // alone, and neither is the floor that a new head inherits.
            Some(deferral)
                if deferral.time.plus(kept) < setting.clocks.latest
                    && self.parcels.has_forgotten_since(deferral.seen) =>
            {
                Err(Refused::Overdue)
            }
            Some(deferral) if deferral.meant_for.is_some_and(|meant| Some(meant) != now) => {
                Err(Refused::NotFound)
            }
            _ => self.make_once(change, content, setting).await?,
        };
        if !matches!(outcome, Err(Refused::Fenced | Refused::FewerCopies)) {
            self.parcels.record(self.receipt(id, outcome, kept, setting));
        }
        Ok(outcome)
    }

    /// Makes the change, unless it is an append whose name has landed.
    async fn make_once(
        &mut self,
        change: &Change,
        content: Stored,
        setting: &Setting<'_>,
    ) -> Result<Outcome> {
        let &Change::Append { name: Some(Name { id, sequence }), .. } = change else {
            return self.make(change, content, setting).await;
        };
        if let Some(File { names, .. }) = &self.file {
            let earlier = names.find(id, Revision::default(), setting.pages).await?;
            match earlier.filter(|earlier| earlier.expires >= setting.clocks.earliest) {
                Some(earlier) if earlier.sequence >= sequence => return Ok(earlier.outcome),
                None if names.count() >= MAX_NAMES => return Ok(Err(Refused::TooManyNames)),
                _ => {}
            }
        }
        let outcome = self.make(change, content, setting).await?;
        let receipt = self.receipt(id, outcome, setting.settings.id_retention, setting);
        if let (Some(file), Ok(_)) = (&mut self.file, outcome) {
            file.names.record(Receipt { sequence, ..receipt });
        }
        Ok(outcome)
    }

    /// G7: a collector deletes only extents below the fence whose write is not open.
    fn check_link(&self, content: &Stored, file: &File) -> Result<(), Refused> {
        if content.manifest.length() == 0 {
            Ok(())
        } else if content.stamp < self.fence && !self.is_open(content.write) {
            rare::WRITE_FENCED.note();
            Err(Refused::Fenced)
        } else if content.kept_at < file.copies {
            Err(Refused::FewerCopies)
        } else {
            Ok(())
        }
    }

    async fn make(
        &mut self,
        change: &Change,
        content: Stored,
        setting: &Setting<'_>,
    ) -> Result<Outcome> {
        let now = setting.clocks.latest;
        let kept = self.file.as_ref().filter(|_| !matches!(change, Change::Put { .. }));
        let Attributes { copies, ttl } = change.payload().map(|p| p.attributes).unwrap_or_default();
        let expires = ttl.map(|ttl| now.plus(ttl));
        let new = File { copies, ttl, expires, merged_at: self.version, ..File::default() };
        if let Err(refused) =
            self.check(change).and(self.check_link(&content, kept.unwrap_or(&new)))
        {
            return Ok(Err(refused));
        }
        let is_new = kept.is_none();
        if is_new {
            self.generation.0 += 1;
            self.file = None;
        }
        let file = self.file.get_or_insert(new);
        let (offset, length) = (file.size(), content.manifest.length());
        let bytes_before = file.start..offset;
        let is_a_write = match *change {
            Change::Relabel(..) => true,
            Change::Seal => !std::mem::replace(&mut file.sealed, true),
            Change::Trim { before, .. } if before <= file.start => false,
            Change::Trim { before, .. } => {
                file.manifest = file.manifest.cut(before - file.start, setting.pages).await?.1;
                file.start = before;
                true
            }
            _ => {
                file.manifest.extend(content.manifest);
                true
            }
        };
        if is_new || bytes_before != (file.start..file.size()) {
            file.fingerprint = change.payload().filter(|_| is_new).and_then(|it| it.fingerprint);
        }
        self.version.0 += u64::from(is_a_write);
        let label = match change {
            Change::Relabel(label, ..) => Some(label),
            _ => change.payload().and_then(|payload| payload.label.as_ref()),
        };
        if is_new || label.is_some() {
            (file.label, file.labelled) = (label.cloned().unwrap_or_default(), self.version);
        }
        if is_a_write && !matches!(change, Change::Relabel(.., Touch::KeepTime)) {
            file.modified = now;
        }
        self.file.take_if(|_| matches!(change, Change::Remove(_)));
        let (generation, version, copies) = (self.generation, self.version, content.copies);
        Ok(Ok(Written { generation, version, offset, length, copies }))
    }

    async fn keep_up(
        &mut self,
        upkeep: &Upkeep,
        content: Stored,
        setting: &Setting<'_>,
    ) -> Result<Result<(), Refused>> {
        let earliest = setting.clocks.earliest;
        match *upkeep {
            Upkeep::Tidy { revision, fence } => {
                self.fence = self.fence.max(fence);
                self.revision = self.revision.max(revision).max(fence);
                self.open.retain(|(_, until)| *until >= earliest);
                self.parcels.drop_expired_recent(earliest);
                let has_expired =
                    |file: &mut File| file.expires.is_some_and(|time| time < earliest);
                self.version.0 += u64::from(self.file.take_if(has_expired).is_some());
            }
            Upkeep::Hold { write, span: Duration::ZERO, .. } => self.end_write(write, setting),
            Upkeep::Hold { write, stamp, span } => {
                if !self.is_open(write) && stamp < self.fence {
                    return Ok(Err(Refused::Fenced));
                } else if !self.is_open(write)
                    && self.calls.find(end_of(write), stamp, setting.pages).await?.is_some()
                {
                    // No error, since a job renews all its outputs together, landed or not.
                    return Ok(Ok(()));
                } else if !self.is_open(write) && self.open.len() >= MAX_OPEN_WRITES {
                    return Ok(Err(Refused::TooManyOpen));
                }
                self.open.retain(|(open, _)| *open != write);
                // By the earlier clock: a lease that ends too soon is renewed, and one that ends a year
                // late holds on to garbage.
                self.open.push((write, earliest.plus(span)));
            }
            Upkeep::Merge(ref merge) => return self.merge(merge, content, setting.pages).await,
        }
        Ok(Ok(()))
    }

    async fn merge(
        &mut self,
        merge: &Merge,
        content: Stored,
        pages: &Pages,
    ) -> Result<Result<(), Refused>> {
        let linkable = self.file.as_ref().map(|file| self.check_link(&content, file));
        self.open.retain(|(open, _)| *open != content.write);
        let Some(file) = self.file.as_mut().filter(|_| self.generation == merge.generation) else {
            return Ok(Err(Refused::NotFound));
        };
        if let Some(Err(refused)) = linkable {
            return Ok(Err(refused));
        } else if let Some((offset, _)) = merge.merged {
            // A trim, or a rival's merge, has come between. The next look will find what is left.
            let Some(from) = offset.checked_sub(file.start) else { return Ok(Ok(())) };
            if !file.manifest.has_seam_at(from, pages).await? {
                rare::MERGE_OVERTAKEN.note();
                return Ok(Ok(()));
            }
            let (mut manifest, replaced) = file.manifest.cut(from, pages).await?;
            let (_, after) = replaced.cut(content.manifest.length(), pages).await?;
            manifest.extend(content.manifest);
            manifest.extend(after);
            file.manifest = manifest;
        }
        file.merged_to = file.merged_to.max(merge.done_to);
        file.merged_at = file.merged_at.max(merge.done_at.unwrap_or_default());
        Ok(Ok(()))
    }

    /// Moves whatever has outgrown the head into pages.
    pub async fn shrink(&mut self, setting: &Setting<'_>) -> Result<()> {
        let Setting { pages, owner, clocks, .. } = setting;
        let calls = async {
            self.calls.shrink(clocks.earliest, pages, owner).await?;
            self.calls.forget_beyond_limit();
            Ok(())
        };
        let file = async {
            let Some(File { manifest, names, label, .. }) = &mut self.file else { return Ok(()) };
            let names = names.shrink(clocks.earliest, pages, owner);
            futures::try_join!(manifest.shrink(pages, owner), label.shrink(pages, owner), names)
                .map(drop)
        };
        futures::try_join!(calls, file, self.parcels.shrink(clocks.earliest, pages, owner))?;
        self.correct_dates(setting);
        Ok(())
    }

    /// Of two clocks that disagree the later one dates, so that nothing ends early. If that one is
    /// a year fast, the next round with better clocks takes the year back.
    fn correct_dates(&mut self, Setting { clocks, settings, .. }: &Setting) {
        let now = clocks.latest;
        // Only then: a swarm whose clocks all jump back must not shorten its files' lives.
        if self.check_dates_at.is_some() {
            rare::DATES_CORRECTED.note();
            self.calls.end_by(now.plus(settings.retry_window()));
            self.parcels.end_by(now.plus(settings.id_retention));
            if let Some(file) = &mut self.file {
                file.names.end_by(now.plus(settings.id_retention));
                file.expires = file.expires.min(file.ttl.map(|ttl| now.plus(ttl)));
            }
        }
        self.check_dates_at =
            (!clocks.agree()).then(|| clocks.earliest.plus(settings.retry_window()));
    }
}

#[cfg(test)]
#[path = "rules_tests.rs"]
mod tests;
