//! Sending events so that each lands once, however often it is sent.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_placement::{Error as Cause, Store};
use dunlin_query::{Error, Table, stream::EventKind};

use super::{
    Events,
    events::{kind_of, stream_of},
    ledger::MAX_NAMED_REFUSALS,
    protocol::{Push, PusherId, Receipt, Refusal, Submit, Verdict},
    proxy::Proxy,
    sieve::Sieve,
};
use crate::{
    Result,
    book::{Event, Position},
    folder,
};

/// Of the events in one call. One that is larger goes alone.
const PART_BYTES: usize = 1 << 20;
/// A file's lines go in one call, so that they land with the offset that they end at.
const MAX_WHOLE_BYTES: usize = 3 << 20;
const MAX_SOURCE_BYTES: usize = 128;
/// Of one part.
const MAX_SIFTINGS: usize = 20;
/// Of a pusher with no name, whose only retries are its own.
const BRIEFLY: Duration = Duration::from_secs(3600);

/// What has become of some events.
#[derive(Debug, Clone, Default)]
pub struct Pushed {
    pub stored: u64,
    /// They had been stored before.
    pub repeats: u64,
    pub refused: u64,
    /// That a proxy has left out: those that no query needs, and the others.
    pub filtered: u64,
    pub sampled: u64,
    /// Each with its line.
    pub first_refused: Vec<(u64, String)>,
    /// Where the stream ended after them.
    pub position: Position,
}

impl Pushed {
    pub fn add(&mut self, later: Self) {
        (self.stored, self.repeats) = (self.stored + later.stored, self.repeats + later.repeats);
        (self.refused, self.position) =
            (self.refused + later.refused, self.position.max(later.position));
        self.filtered += later.filtered;
        self.sampled += later.sampled;
        self.first_refused.extend(later.first_refused);
        self.first_refused.truncate(MAX_NAMED_REFUSALS);
    }

    pub fn warnings(&self, noun: &str) -> Vec<String> {
        let named = self
            .first_refused
            .iter()
            .map(|(line, cause)| format!("{noun} {line} was not stored: {cause}"));
        let others = self.refused - self.first_refused.len() as u64;
        named.chain((others > 0).then(|| format!("{others} more were not stored"))).collect()
    }
}

/// It is not `Clone`: two that numbered their events alike would be taken for retries of one.
pub struct Pusher {
    store: Store,
    pub table: Arc<Table>,
    source: Option<String>,
    id: PusherId,
    remembered_for: Duration,
    /// How many events it has been given, and how many the stream is known to have had of it.
    given: u64,
    covered: u64,
    /// The events from `given` on, of a push that has failed or was dropped.
    doubtful: Bytes,
    proxy: Option<Proxy>,
}

impl Pusher {
    /// Pushers of one `name` are taken to send the same events, of which each lands once.
    pub fn new(
        store: Store,
        table: Arc<Table>,
        source: Option<String>,
        name: Option<&str>,
    ) -> Result<Self> {
        let sources = &stream_of(&table)?.sources;
        match &source {
            Some(source) if !sources.is_empty() && !sources.contains(source) => {
                return Err(format!(
                    "`{}` has no source `{}`; it has {}",
                    table.name,
                    source.escape_debug(),
                    sources.join(", ")
                )
                .into());
            }
            Some(source) if !(1..=MAX_SOURCE_BYTES).contains(&source.len()) => {
                return Err(format!("a source's name is 1 to {MAX_SOURCE_BYTES} bytes").into());
            }
            _ => {}
        }
        let (mut id, mut remembered_for) = (store.rpc().env.random::<[u8; 16]>(), BRIEFLY);
        if let Some(name) = name {
            // Sources number their pushes without asking each other.
            let name = dunlin_gossip::codec::encode(&(&source, name));
            blake3::Hasher::new().update(&name).finalize_xof().fill(&mut id);
            remembered_for = store.ring().settings.id_retention;
        }
        Ok(Self {
            store,
            table,
            source,
            id: PusherId(id),
            remembered_for,
            given: 0,
            covered: 0,
            doubtful: Bytes::new(),
            proxy: None,
        })
    }

    pub async fn at_the_edge(mut self) -> Result<Self> {
        if !stream_of(&self.table)?.allows_edge {
            let cause = "it was not created WITH (edge = true), and so must get every event";
            return Err(cause.to_owned().into());
        }
        self.proxy = Some(Proxy::new(&self.store, &self.table, &Sieve::default())?);
        // It asks for the sieve with nothing, so as not to send its first events twice.
        let source = self.source.take();
        self.sift_and_send(0..0, Bytes::new(), true).await?;
        Ok(Self { source, ..self })
    }

    pub(crate) fn remembered_for_ever(self) -> Self {
        Self { remembered_for: Duration::MAX, ..self }
    }

    async fn send(&self, span: Range<u64>, events: Bytes, has_more: bool) -> Result<Verdict> {
        let push = Push {
            name: self.table.name.clone(),
            stream: self.table.id,
            pusher: self.id,
            span,
            remembered_for: self.remembered_for,
            source: self.source.clone(),
            has_more,
            events,
            sieve: self.proxy.as_ref().map(|it| (it.sieve, it.sampling)),
        };
        let (files, log) = (self.store.files(), folder::log(&self.table)?);
        match files.delegate(&log, |epoch| Submit(epoch, push.clone())).await?.0 {
            Verdict::Dropped => Err(Cause::NotFound.into()),
            verdict => Ok(verdict),
        }
    }

    async fn sift_and_send(
        &mut self,
        span: Range<u64>,
        events: Bytes,
        has_more: bool,
    ) -> Result<Verdict> {
        for _ in 0..MAX_SIFTINGS {
            let sifted = self.proxy.as_ref().map(|it| it.sift(&events, span.start)).transpose()?;
            let verdict =
                self.send(span.clone(), sifted.unwrap_or(events.clone()), has_more).await?;
            match (&verdict, &mut self.proxy) {
                (Verdict::SiftAgain(sieve), Some(proxy)) => {
                    *proxy = Proxy::new(&self.store, &self.table, sieve)?;
                    continue;
                }
                (Verdict::Landed(it), Some(proxy)) => proxy.sampling = it.sampling.unwrap_or(1.0),
                _ => {}
            }
            return Ok(verdict);
        }
        Err(Cause::Unknown("the stream's queries keep changing".into()).into())
    }

    fn cause(&self, events: &Events, number: usize, refusal: Refusal) -> Result<String> {
        let bytes = events.slice(number, number + 1);
        let event = Event::take(&mut &bytes[..]).ok_or_else(crate::book::garbled)?;
        let (shape, key) = (self.table.shape()?, event.id.get(1..).unwrap_or_default());
        let id = match dunlin_query::stream::cells::as_long(key).filter(|_| shape.key.is_empty()) {
            Some(position) => format!("_id = {position}"),
            None => shape.describe(key),
        };
        let may_have_expired =
            if stream_of(&self.table)?.retention.is_some() { ", or it has expired" } else { "" };
        Ok(match (refusal, kind_of(&event)) {
            (Refusal::Taken, _) => {
                format!("another event has {id}; \"_kind\": \"replace\" corrects it")
            }
            (Refusal::Unknown, Some(EventKind::Delete)) => {
                format!("there is no event with {id} to delete{may_have_expired}")
            }
            (Refusal::Unknown, _) => {
                format!("there is no event with {id} to replace{may_have_expired}")
            }
            (Refusal::Expired, _) => {
                "it is older than the stream's retention, and so has expired".into()
            }
        })
    }

    /// Other events than the doubtful ones must not get their numbers.
    fn make_room_for(&mut self, events: &Bytes) {
        if !events.starts_with(&self.doubtful) && !self.doubtful.starts_with(events) {
            self.given += Event::all(&std::mem::take(&mut self.doubtful)).count() as u64;
        }
        if events.len() > self.doubtful.len() {
            self.doubtful = events.clone();
        }
    }

    /// With no events it only says that its source is there. After an error it may be given the same
    /// events again.
    pub async fn push(&mut self, events: &Events, has_more: bool) -> Result<Pushed> {
        self.make_room_for(&events.bytes);
        let (mut pushed, mut first) = (Pushed::default(), 0);
        if events.is_empty() && self.source.is_some() && !has_more {
            self.sift_and_send(0..0, Bytes::new(), false).await?;
        }
        while first < events.len() {
            let known = (self.covered.saturating_sub(self.given) as usize).min(events.len());
            if known > first {
                (pushed.repeats, first) = (pushed.repeats + (known - first) as u64, known);
                continue;
            }
            let room = events.slice(0, first).len() + PART_BYTES;
            let end = events.ends.partition_point(|(end, _)| *end <= room).max(first + 1);
            let span = self.given + first as u64..self.given + end as u64;
            let verdict = self
                .sift_and_send(span, events.slice(first, end), has_more || end < events.len())
                .await;
            match verdict.map_err(|error| match error {
                Error::Swarm(Cause::Unavailable(cause)) if pushed.stored > 0 => {
                    Cause::Unknown(cause).into()
                }
                other => other,
            })? {
                Verdict::Landed(receipt) => {
                    let cause = |&(number, refusal): &(usize, _)| {
                        Ok((
                            events.ends[first + number].1,
                            self.cause(events, first + number, refusal)?,
                        ))
                    };
                    let first_refused =
                        receipt.first_refused.iter().map(cause).collect::<Result<_>>()?;
                    let Receipt { stored, repeats, refused, filtered, sampled, position, .. } =
                        receipt;
                    pushed.add(Pushed {
                        stored,
                        repeats,
                        refused,
                        filtered,
                        sampled,
                        first_refused,
                        position,
                    });
                    first = end - receipt.left;
                    self.covered = self.given + first as u64;
                }
                Verdict::Covered(covered) => self.covered = covered,
                Verdict::SiftAgain(_) | Verdict::Dropped => {}
            }
        }
        self.given += events.len() as u64;
        self.doubtful = self.doubtful.slice(events.bytes.len()..);
        Ok(pushed)
    }

    /// For events that stand for a `span` of a file. Returns where the next span begins, and how many
    /// were refused.
    pub(crate) async fn push_span(&self, span: Range<u64>, parts: &[Events]) -> Result<(u64, u64)> {
        let bytes = Vec::from_iter(parts.iter().map(|it| &it.bytes[..])).concat();
        Ok(match self.send(span.clone(), bytes.into(), false).await? {
            Verdict::Landed(receipt) => (span.end, receipt.refused),
            Verdict::Covered(end) => (end, 0),
            Verdict::SiftAgain(_) | Verdict::Dropped => (span.start, 0),
        })
    }

    pub(crate) fn fits_one_span(parts: &[Events]) -> bool {
        parts.iter().map(|it| it.bytes.len()).sum::<usize>() <= MAX_WHOLE_BYTES
    }
}
