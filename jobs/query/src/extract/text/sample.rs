//! The front of a text file, from which its layout, format and types are told.

use std::io::Read;

use bytes::Bytes;
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use dunlin_dag::text::Lines;
use encoding_rs::{Encoding, UTF_8};

use super::{
    Framer, Grammar, access_log, csv, json,
    layout::{Layout, MAX_INFLATION, Packing, unreadable},
    logfmt, syslog,
};
use crate::{
    Error,
    extract::{
        Extractor, File,
        extractor::{Kind, extension},
    },
};

/// zstd unpacks nothing until it has a whole block, of up to 128 KiB.
const MIN_PACKED_BYTES: u64 = 160 << 10;
const MAX_UNPACKED_BYTES: u64 = 4 << 20;
/// An encoding is told from so much of the lines that are not ASCII, and a format from so many lines.
const TELLING_BYTES: usize = 32 << 10;
const TELLING_LINES: usize = 40;

pub struct Sample {
    pub layout: Layout,
    /// As a vertex would cut them into records.
    bytes: Bytes,
    /// The offset of the first.
    start: u64,
    pub is_whole: bool,
    pub warnings: Vec<String>,
}

pub struct Record {
    pub offset: u64,
    pub text: String,
}

fn likely_encoding(bytes: &[u8]) -> &'static Encoding {
    let telling = bytes.split_inclusive(|byte| *byte == b'\n').filter(|line| !line.is_ascii());
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&telling.flatten().copied().take(TELLING_BYTES).collect::<Vec<_>>(), false);
    detector.guess(None, Utf8Detection::Allow)
}

impl Sample {
    pub async fn of(file: &File, mut bytes: Bytes, extractor: &Extractor) -> Result<Self, Error> {
        let (packing, mut is_whole) = (Packing::of(&bytes), bytes.len() as u64 == file.bytes());
        if let Some(packing) = packing {
            let most = MAX_UNPACKED_BYTES.min(8 * bytes.len() as u64).max(MIN_PACKED_BYTES);
            if !is_whole && (bytes.len() as u64) < MIN_PACKED_BYTES {
                bytes = file.front(MIN_PACKED_BYTES).await?;
            }
            let most = if is_whole { MAX_UNPACKED_BYTES } else { most };
            let mut text = Vec::new();
            match packing.unpack(&bytes[..]).and_then(|it| it.take(most).read_to_end(&mut text)) {
                Err(error) if bytes.len() as u64 == file.bytes() || text.is_empty() => {
                    return Err(unreadable(error));
                }
                _ => is_whole = bytes.len() as u64 == file.bytes() && (text.len() as u64) < most,
            }
            bytes = text.into();
        }

        let told = extractor.encoding.and_then(|name| Encoding::for_label(name.as_bytes()));
        let told = Encoding::for_bom(&bytes).map(|(marked, _)| marked).or(told);
        let encoding = told.unwrap_or_else(|| likely_encoding(&bytes));
        let warning = (told.is_none() && encoding != UTF_8).then(|| {
            format!(
                "is not UTF-8, and is read as {}; (encoding = '…') would name another",
                encoding.name()
            )
        });
        let max_inflation = extractor.max_inflation.unwrap_or(MAX_INFLATION);
        let mut layout =
            Layout { packing, max_inflation, encoding: encoding.name().into(), line_end: b'\n' };
        if layout.is_transcoded() {
            bytes = encoding.decode_with_bom_removal(&bytes).0.into_owned().into();
        }
        let returns = memchr::memchr_iter(b'\r', &bytes)
            .filter(|at| bytes.get(at + 1).is_some_and(|it| *it != b'\n' && *it != b'\r'));
        if returns.count() > memchr::memchr_iter(b'\n', &bytes).count()
            || bytes.ends_with(b"\r") && !bytes.contains(&b'\n')
        {
            layout.line_end = b'\r';
        }
        let start = if layout.is_streamed() { 0 } else { file.range().start };
        Ok(Self { layout, bytes, start, is_whole, warnings: warning.into_iter().collect() })
    }

    /// Its whole records, but for those over the limit.
    pub fn records(&self, grammar: Grammar) -> impl Iterator<Item = Record> {
        const STEP_BYTES: usize = 8 << 10;
        let mut lines =
            Lines::new(self.start..u64::MAX, false, Framer::new(grammar, self.layout.line_end));
        let decode = self.layout.record_decoder();
        self.bytes.chunks(STEP_BYTES).map(Some).chain(self.is_whole.then_some(None)).flat_map(
            move |step| {
                let mut records = Vec::new();
                let each = |offset, line: Option<&[u8]>| {
                    records.extend(line.map(|it| Record { offset, text: decode(it).0.into() }))
                };
                match step {
                    Some(bytes) => lines.feed(bytes, each),
                    None => lines.finish(each),
                }
                records
            },
        )
    }

    /// Its lines that are not blank.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.records(Grammar::Lines)
            .map(|record| record.text)
            .filter(|line| !line.trim().is_empty())
    }

    /// Past a byte order mark and white space.
    pub fn beginning(&self) -> &[u8] {
        self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes).trim_ascii_start()
    }

    /// The format, by the content. The name decides only where that leaves a doubt.
    pub fn kind(&self, path: &str) -> Kind {
        let lines: Vec<_> = self.lines().take(TELLING_LINES).collect();
        // A stack trace may take more lines than the entries around it.
        let many = |is_it: fn(&str) -> bool| {
            4 * lines.iter().filter(|line| is_it(line)).count() > lines.len()
        };
        match extension(path).as_deref() {
            Some("log") if self.beginning().is_empty() => Kind::Log,
            _ if json::begins(self.beginning()) => Kind::Json,
            _ if many(access_log::is_hit) => Kind::Log,
            _ if many(syslog::is_entry) => Kind::Syslog,
            _ if many(logfmt::is_entry) => Kind::Logfmt,
            Some("log") => Kind::Line,
            Some("txt" | "text" | "md") if !csv::is_table(self) => Kind::Line,
            _ => Kind::Csv,
        }
    }
}
