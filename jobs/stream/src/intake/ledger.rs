//! What a keeper does to a stream's book: it takes pushes, expires events and forgets pushers.

use std::ops::Range;

use arrow::datatypes::{DataType, TimeUnit};
use bytes::Bytes;
use dunlin_gossip::{codec, seam::Timestamp};
use dunlin_query::{
    Table,
    stream::{EventKind, Stream},
};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{
    events::{kind_of, numbered_id, stream_of},
    protocol::{Push, Receipt, Refusal, Verdict},
    proxy::Gap,
    sources::Sources,
};
use crate::{
    Result,
    book::{Book, Event, Header, Marks, RECORD_BYTES, Standing, garbled, number_in, sortable},
    row,
};

/// By pusher, its last push.
const PUSHER: u8 = b'i';
/// The pushers by when they may be forgotten, each with where the log then ended.
const TO_FORGET: u8 = b'j';
/// The ids by their events' times, if those expire.
const TO_EXPIRE: u8 = b'x';
pub const MAX_NAMED_REFUSALS: usize = 10;
const AT_ONCE: usize = 8192;
const MAX_PREFETCHED: usize = 1024;
const PREFETCHERS: usize = 8;

#[derive(Serialize, Deserialize)]
struct LastPush {
    span: Range<u64>,
    receipt: Receipt,
    until: Timestamp,
}

impl LastPush {
    fn end(&self) -> u64 {
        self.span.end - self.receipt.left as u64
    }
}

/// What a stream's proxies have left out, and what they have last been told.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Edge {
    pub filtered: u64,
    pub sampled: u64,
    pub decision: Option<String>,
}

/// What a stream's header has of its own.
#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    pub sources: Sources,
    pub edge: Edge,
    /// Events before this time have expired, or are about to.
    horizon: Option<i64>,
    /// Where the last walks ended, since the deleted keys before would have to be passed again.
    expired_to: Bytes,
    forgotten_to: Bytes,
}

fn expiry_key(time: i64, id: &[u8]) -> Vec<u8> {
    [&[TO_EXPIRE][..], &sortable(time), id].concat()
}

fn time_of(table: &Table, stream: &Stream, row: &[u8]) -> Result<i64> {
    let types = &row::types_of(&table.schema)[..=stream.time];
    let time =
        row::decode(types, &[], [row::content(row).0].into_iter())?.pop().ok_or_else(garbled)?;
    Ok(row::converted(&time, &DataType::Int64)?.to_data().buffer::<i64>(0)[0])
}

/// Reads the blocks that revisions will need, several at once.
async fn prefetch(book: &Book, events: &[u8]) -> Result<()> {
    let revisions =
        Event::all(events).filter(|it| kind_of(it).is_some_and(|kind| kind != EventKind::Insert));
    let mut ids = Vec::from_iter(revisions.map(|it| it.id).take(MAX_PREFETCHED));
    ids.sort_unstable();
    let mut readers = Vec::new();
    // Neighbours go to one reader, which then finds their block in the cache.
    for ids in ids.chunks(ids.len().div_ceil(PREFETCHERS).max(2)).filter(|it| it.len() > 1) {
        readers.push(async move {
            for id in ids {
                book.get(id).await?;
            }
            Result::<()>::Ok(())
        });
    }
    try_join_all(readers).await.map(drop)
}

impl Ledger {
    pub fn of(header: &Header) -> Result<Self> {
        header.decode_own()
    }

    pub fn store(&self, header: &mut Header) {
        (header.own, header.has_caught_up) = (codec::encode(self), true);
        header.standing =
            if self.sources.awaited.is_empty() { Standing::Settled } else { Standing::Awaiting };
    }

    pub async fn take(&mut self, book: &mut Book, table: &Table, push: &Push) -> Result<Verdict> {
        let (stream, now) = (stream_of(table)?, book.store().rpc().env.now());
        let (key, mut times) = ([&[PUSHER][..], &push.pusher.0].concat(), Vec::new());
        let last: Option<LastPush> =
            book.get(&key).await?.map(|it| codec::decode(&it)).transpose()?;
        let verdict = match last {
            Some(last) if last.span == push.span => return Ok(Verdict::Landed(last.receipt)),
            Some(last) if last.end() > push.span.start => Verdict::Covered(last.end()),
            _ if push.span.is_empty() => Verdict::Landed(Receipt::default()),
            _ => {
                let receipt = self.revise(book, table, &push.events, &mut times).await?;
                let until = now.plus(push.remembered_for);
                book.put(
                    &key,
                    &codec::encode(&LastPush {
                        span: push.span.clone(),
                        receipt: receipt.clone(),
                        until,
                    }),
                );
                if until.0 < u64::MAX {
                    book.put(
                        &[&[TO_FORGET][..], &until.0.to_be_bytes(), &key].concat(),
                        &sortable(book.end as i64),
                    );
                }
                book.header.pushed = now;
                Verdict::Landed(receipt)
            }
        };
        // A late copy of an old push says nothing of what its source has now.
        if let Verdict::Landed(Receipt { left, .. }) = verdict {
            self.sources.note(
                stream,
                push.source.as_deref(),
                &times,
                push.has_more || left > 0,
                now,
            );
        } else if push.span.is_empty() {
            self.sources.note(stream, push.source.as_deref(), &[], push.has_more, now);
        }
        Ok(verdict)
    }

    async fn revise(
        &mut self,
        book: &mut Book,
        table: &Table,
        events: &[u8],
        times: &mut Vec<i64>,
    ) -> Result<Receipt> {
        let (stream, mut receipt) = (stream_of(table)?, Receipt::default());
        prefetch(book, events).await?;
        let (weight, mut next) = (|it: &Event| Gap::of(it).map_or(1, Gap::events), 0);
        for event in Event::all(events) {
            let (time, number) = (number_in(event.old)?, next);
            next += weight(&event);
            if let Some(Gap { filtered, sampled }) = Gap::of(&event) {
                receipt.filtered += u64::from(filtered);
                receipt.sampled += u64::from(sampled);
                times.push(time);
                continue;
            }
            let mut kind = kind_of(&event).ok_or_else(garbled)?;
            // A revision is small, and the old row that its event carries may not be.
            if kind != EventKind::Insert && number > 0 && book.pending_bytes() > 4 * RECORD_BYTES {
                receipt.left = Event::all(events).map(|it| weight(&it)).sum::<usize>() - number;
                break;
            }
            let numbered =
                event.id.is_empty().then(|| numbered_id(book.header.position.0 as i64 + 1));
            let id = numbered.as_deref().unwrap_or(event.id);
            let old = if numbered.is_some() { None } else { book.get(id).await? };
            // Its insert may have been left out.
            let has_gaps =
                self.edge.filtered + self.edge.sampled + receipt.filtered + receipt.sampled > 0;
            if has_gaps && old.is_none() && !stream.key.is_empty() {
                if kind == EventKind::Delete {
                    receipt.filtered += 1;
                    continue;
                }
                kind = EventKind::Insert;
            }
            let refusal = match (kind, &old) {
                (EventKind::Insert, Some(old)) if row::content(old).0 == event.new => {
                    receipt.repeats += 1;
                    continue;
                }
                (EventKind::Insert, Some(_)) => Some(Refusal::Taken),
                (EventKind::Replace | EventKind::Delete, None) => Some(Refusal::Unknown),
                (EventKind::Delete, _) => None,
                _ => (Some(time) < self.horizon).then_some(Refusal::Expired),
            };
            if let Some(refusal) = refusal {
                receipt.refused += 1;
                receipt.first_refused.extend(
                    (receipt.refused <= MAX_NAMED_REFUSALS as u64).then_some((number, refusal)),
                );
                continue;
            }
            let new = (kind != EventKind::Delete).then_some((event.new, 0));
            if stream.retention.is_some() {
                if let Some(old) = &old {
                    book.delete(&expiry_key(time_of(table, stream, old)?, id));
                }
                new.inspect(|_| book.put(&expiry_key(time, id), &[1]));
            }
            book.revise(Marks::NONE, id, old.as_deref(), new);
            times.extend((kind == EventKind::Insert).then_some(time));
            receipt.stored += 1;
        }
        self.edge.filtered += receipt.filtered;
        self.edge.sampled += receipt.sampled;
        Ok(Receipt { position: book.header.position, ..receipt })
    }

    /// Deletes a record's worth of the events that retention no longer covers. Returns whether more are left.
    pub async fn expire(&mut self, book: &mut Book, table: &Table) -> Result<bool> {
        let stream = stream_of(table)?;
        let Some((retention, mut progress)) = stream.retention.zip(self.sources.slowest(stream))
        else {
            return Ok(false);
        };
        // A source whose clock is ahead must not take the present with it.
        if let DataType::Timestamp(unit, _) = table.schema.field(stream.time).data_type() {
            let millis = book.store().rpc().env.now().0 as i64;
            progress = progress.min(match unit {
                TimeUnit::Second => millis / 1000,
                TimeUnit::Millisecond => millis,
                TimeUnit::Microsecond => millis.saturating_mul(1000),
                TimeUnit::Nanosecond => millis.saturating_mul(1_000_000),
            });
        }
        let horizon = progress.saturating_sub(retention).max(self.horizon.unwrap_or(i64::MIN));
        let from = self.expired_to.clone().max(Bytes::from_static(&[TO_EXPIRE]));
        let (due, next) = book.leaf(&from, &expiry_key(horizon, &[]), AT_ONCE).await?;
        self.horizon = Some(horizon);
        for (key, _) in &due {
            if book.pending_bytes() > 4 * RECORD_BYTES {
                return Ok(true);
            }
            let id = &key[1 + size_of::<i64>()..];
            let old = book.get(id).await?.ok_or_else(garbled)?;
            book.revise(Marks::EXPIRED, id, Some(&old), None);
            book.delete(key);
            (self.expired_to, book.header.pushed) =
                (Bytes::copy_from_slice(key), book.store().rpc().env.now());
        }
        Ok(next.is_some())
    }

    /// Forgets the pushers whose time was up `then`, when the log ended at `end`. A clock that has
    /// jumped so cannot take away the receipt of a push that is still being retried.
    pub async fn forget(&mut self, book: &mut Book, (then, end): (Timestamp, u64)) -> Result<()> {
        let (from, to) = (
            self.forgotten_to.clone().max(Bytes::from_static(&[TO_FORGET])),
            [&[TO_FORGET][..], &then.0.to_be_bytes()].concat(),
        );
        for (key, written) in book.page(&from, &to, 8 * AT_ONCE).await? {
            let pusher = &key[1 + size_of::<u64>()..];
            if number_in(&written)? as u64 >= end {
                break;
            } else if let Some(last) = book.get(pusher).await?
                && codec::decode::<LastPush>(&last)?.until.0.to_be_bytes()
                    == key[1..][..size_of::<u64>()]
            {
                book.delete(pusher);
            }
            book.delete(&key);
            self.forgotten_to = Bytes::copy_from_slice(&key);
        }
        Ok(())
    }
}
