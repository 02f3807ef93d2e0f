//! Reading one split of one text file, as batches.

use std::{borrow::Cow, ops::Range, sync::Arc};

use bytes::Bytes;
use dunlin_dag::text::{Line, Lines, Split, overrun_steps};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};

use super::{Decoded, Decoder, Framer, State, Syntax, Text};
use crate::{
    Error,
    error::excerpt,
    extract::{
        FileName, Reader, Scan, Wanted,
        findings::{BadLine, Fatal, Tally},
        reader::end_of,
    },
    host::Host,
};

/// A batch is made of about this much text.
const STEP_BYTES: usize = 1 << 20;

type Chunks = BoxStream<'static, Result<Bytes, Error>>;
type RecordDecoder = Box<dyn Fn(&[u8]) -> (Cow<'_, str>, bool) + Send>;

/// The part of a text file that one vertex reads in a row.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Span {
    pub split: Split,
    /// How things stand where it begins.
    pub state: State,
    pub is_front: bool,
    pub is_last: bool,
}

/// Cuts large chunks, and joins the small ones of a file that was appended to line by line.
fn in_steps(chunks: Chunks) -> Chunks {
    let steps = stream::try_unfold((chunks.fuse(), Bytes::new()), |(mut chunks, mut rest)| async {
        let mut joined = Vec::new();
        while joined.len() + rest.len() < STEP_BYTES / 4
            && let Some(next) = chunks.try_next().await?
        {
            joined.extend_from_slice(&std::mem::replace(&mut rest, next));
        }
        let mut step = rest.split_to(rest.len().min(STEP_BYTES));
        if !joined.is_empty() {
            joined.extend_from_slice(&step);
            step = joined.into();
        }
        Ok((!step.is_empty()).then_some((step, (chunks, rest))))
    });
    steps.boxed()
}

impl Text {
    pub fn batches(
        self,
        scan: &Scan,
        path: &FileName,
        reader: Reader,
        Span { split, state, is_front, is_last }: Span,
        wanted: &[Wanted],
        host: &Arc<Host>,
    ) -> Result<BoxStream<'static, Result<Decoded, Error>>, Error> {
        let stored = split.range();
        let chunks = reader.read(split.pieces, stored.clone());
        let (own, chunks) = match self.layout.is_streamed() {
            true => (0..u64::MAX, self.layout.stream(chunks)),
            false => (stored.clone(), in_steps(chunks)),
        };
        let overrun_end = split.overrun.last().map_or(0, end_of);
        let overrun = stream::iter(
            overrun_steps(stored.end).take_while(move |step| step.start < overrun_end),
        )
        .then(move |step| reader.read_whole(split.overrun.clone(), step));
        let tally = Tally {
            table: scan.table,
            path: path.clone(),
            is_front,
            covered: stored.start..stored.start,
            lines: 0,
            skipped: 0,
            first_skipped: Vec::new(),
        };
        let reading = SpanReader {
            decoder: self.decoder(wanted, scan.wants_all, host)?,
            decode: Box::new(self.layout.record_decoder()),
            lines: Lines::new(
                own.clone(),
                split.begins_mid_line,
                Framer { state, ..self.framer() },
            ),
            chunks: Some(chunks.chain(overrun).boxed()),
            offset: own.start,
            begun_after: 0,
            host: host.clone(),
            text: self,
            is_last,
            own,
            stored,
            tally,
        };
        let next = |mut reading: SpanReader| async {
            Ok(reading.next().await?.map(|batch| (batch, reading)))
        };
        Ok(stream::try_unfold(reading, next).boxed())
    }
}

struct SpanReader {
    text: Text,
    host: Arc<Host>,
    stored: Range<u64>,
    is_last: bool,
    /// Its records are those that begin here. In a file that is unpacked, offsets count the text.
    own: Range<u64>,
    /// Its own bytes and then those after, until it has ended.
    chunks: Option<Chunks>,
    /// Of the next chunk.
    offset: u64,
    lines: Lines<Framer>,
    /// How many lines end before the record that is under way.
    begun_after: u64,
    decode: RecordDecoder,
    decoder: Box<dyn Decoder>,
    tally: Tally,
}

/// Where a record lies: its offset, and the blank lines that it begins with.
type Place = (u64, usize);

impl SpanReader {
    async fn next(&mut self) -> Result<Option<Decoded>, Error> {
        let Some(chunks) = &mut self.chunks else { return Ok(None) };
        let is_done = self.offset >= self.own.end && !self.lines.is_mid_line();
        let chunk = if is_done { Ok(None) } else { chunks.try_next().await };
        let chunk =
            chunk.map_err(|error| error.about(format_args!("cannot read {}", self.tally.path)))?;
        let (mut decoded, taken, mut bad) = match self.text.syntax {
            // It may keep its thread for seconds.
            Syntax::User(_) => tokio::task::block_in_place(|| self.decode(chunk.as_deref()))?,
            _ => self.decode(chunk.as_deref())?,
        };
        bad.extend(decoded.refused.drain(..).map(|(number, cause)| (taken[number], cause)));
        bad.sort_by_key(|(place, _)| *place);
        self.account(chunk.as_deref().unwrap_or_default(), bad)?;
        if chunk.is_none() {
            (self.chunks, self.tally.covered.end) = (None, self.stored.end);
        }
        Ok(Some(decoded))
    }

    /// Also returns the records that the decoder took, and the others with their causes.
    #[expect(clippy::type_complexity, reason = "it is used once")]
    fn decode(
        &mut self,
        chunk: Option<&[u8]>,
    ) -> Result<(Decoded, Vec<Place>, Vec<(Place, String)>), Error> {
        let Text { syntax, skips_bad_lines, layout } = &self.text;
        let (mut taken, mut bad, mut is_mended) = (Vec::new(), Vec::new(), false);
        let (keeps_blanks, is_exact) = (
            matches!(syntax, Syntax::Line | Syntax::User(_)),
            matches!(syntax, Syntax::Csv(_) | Syntax::Json(_)),
        );
        let body = if let Syntax::Csv(dialect) = syntax { dialect.body } else { 0 };
        let each = |offset, line: Line| {
            if offset < body || !skips_bad_lines && !bad.is_empty() {
                return;
            }
            let Some(line) = line else {
                let doubt = if is_exact { ": is a quote not closed?" } else { "" };
                return bad.push(((offset, 0), format!("it is longer than 1 MiB{doubt}")));
            };
            let (text, is_garbled) = (self.decode)(line);
            let blank = text.bytes().take_while(u8::is_ascii_whitespace);
            let place = (offset, blank.filter(|byte| *byte == layout.line_end).count());
            is_mended |= is_garbled && !is_exact;
            if !keeps_blanks && text.trim_ascii_start().is_empty() {
                return;
            }
            let pushed = if is_garbled && is_exact {
                Err(format!(
                    "it is not {}; give the extractor the file's encoding, as in (encoding = 'windows-1252')",
                    layout.encoding
                ))
            } else {
                self.decoder.push(&text)
            };
            match pushed {
                Ok(()) => taken.push(place),
                Err(cause) => bad.push((place, format!("{cause}: {}", excerpt(text.trim())))),
            }
        };
        match chunk {
            Some(bytes) => self.lines.feed(bytes, each),
            None => self.lines.finish(each),
        }
        let is_end_of_file = chunk.is_none() && self.is_last;
        if is_end_of_file && self.lines.framing.has_open_brackets() {
            bad.push(((self.offset, 0), "the file ends before its brackets are closed".into()));
        }
        if is_mended {
            let (path, encoding) = (&self.tally.path, &layout.encoding);
            self.host.remark(format!("{path} has bytes that are not {encoding}, which are read as \u{fffd}; (encoding = '…') would name another"));
        }
        Ok((self.decoder.finish()?, taken, bad))
    }

    /// Counts the lines of `chunk`, and finds those of the bad records that it completed.
    fn account(&mut self, chunk: &[u8], bad: Vec<(Place, String)>) -> Result<(), Error> {
        let line_end = self.text.layout.line_end;
        let (start, before, begun_after) = (self.offset, self.tally.lines, self.begun_after);
        let lines_before = |offset: u64| match offset.checked_sub(start) {
            Some(within) => {
                before + memchr::memchr_iter(line_end, &chunk[..within as usize]).count() as u64
            }
            None => begun_after,
        };
        for ((offset, blank), cause) in bad {
            let line = || BadLine { offset, position: lines_before(offset) + blank as u64, cause };
            if self.text.skips_bad_lines {
                self.tally.skip(line);
                continue;
            }
            let after = (!self.tally.is_front).then_some((self.own.start, line_end));
            let fatal = Fatal { path: self.tally.path.clone(), line: line(), after };
            return Err(Error::Failed(
                self.host.findings.lock().fatal.insert(fatal).describe(None),
            ));
        }
        self.offset += chunk.len() as u64;
        if start < self.own.end {
            self.tally.lines = lines_before(self.offset);
            let after_begun = |at: u64| {
                memchr::memchr_iter(line_end, &chunk[(at - start) as usize..]).count() as u64
            };
            let begun_here = self.lines.begun_at().filter(|at| *at >= start);
            self.begun_after =
                begun_here.map_or(begun_after, |at| self.tally.lines - after_begun(at));
        }
        Ok(())
    }
}

/// A `LIMIT` drops it in mid-split. What it has skipped so far is still worth a warning.
impl Drop for SpanReader {
    fn drop(&mut self) {
        if self.tally.skipped > 0 || !(self.tally.is_front && self.is_last) {
            self.host.findings.lock().tallies.push(self.tally.clone());
        }
    }
}
