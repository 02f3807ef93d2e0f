//! What a script says about how to read files. Whatever it leaves open is found out for each file.

use arrow::array::timezone::Tz;
use encoding_rs::Encoding;
use serde::Serialize;

use super::text::{CsvOptions, Pattern};
use crate::{
    cell::{Mark, Order, Spelling},
    options::{Options, ascii, choice, number},
    user::UserCode,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Kind {
    Log,
    Csv,
    Json,
    Parquet,
    Arrow,
    Syslog,
    Logfmt,
    Regex,
    Line,
    User,
}

const KINDS: [(&str, Kind); 9] = [
    ("LogExtractor", Kind::Log),
    ("CsvExtractor", Kind::Csv),
    ("JsonExtractor", Kind::Json),
    ("ParquetExtractor", Kind::Parquet),
    ("ArrowExtractor", Kind::Arrow),
    ("SyslogExtractor", Kind::Syslog),
    ("LogfmtExtractor", Kind::Logfmt),
    ("RegexExtractor", Kind::Regex),
    ("LineExtractor", Kind::Line),
];

#[derive(Debug, Clone, Default, Serialize)]
pub struct Extractor {
    pub kind: Option<Kind>,
    pub skips_bad_lines: Option<bool>,
    pub encoding: Option<&'static str>,
    pub max_inflation: Option<u64>,
    pub spelling: Spelling,
    pub csv: CsvOptions,
    pub pattern: Option<Pattern>,
    pub year: Option<i32>,
    pub timezone: Option<String>,
    pub code: Option<UserCode>,
}

impl Kind {
    /// By a name such as `a.csv`, `a.CSV.gz` or `a.jsonl.1`.
    pub fn of_path(path: &str) -> Option<Self> {
        match extension(path)?.as_str() {
            "csv" | "tsv" | "psv" | "tab" => Some(Self::Csv),
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            "parquet" => Some(Self::Parquet),
            "arrow" | "arrows" | "feather" => Some(Self::Arrow),
            _ => None,
        }
    }

    pub fn skips_by_default(self) -> bool {
        matches!(self, Self::Log | Self::Syslog | Self::Logfmt)
    }
}

/// In lower case, and past what compression and rotation have added.
pub fn extension(path: &str) -> Option<String> {
    let name = path.rsplit('/').next()?.to_ascii_lowercase();
    let is_added = |it: &str| matches!(it, "gz" | "zst" | "zstd") || it.parse::<u64>().is_ok();
    name.split_once('.')?.1.rsplit('.').find(|it| !is_added(it)).map(String::from)
}

impl Extractor {
    pub fn names() -> impl Iterator<Item = &'static str> {
        KINDS.into_iter().map(|(name, _)| name)
    }

    /// `None` if none of that name is built in.
    pub fn built_in(name: &str, options: &mut Options) -> Option<Self> {
        let (_, kind) = KINDS.into_iter().find(|(it, _)| it.eq_ignore_ascii_case(name))?;
        Some(Self::of_kind(kind, options))
    }

    pub fn parquet() -> Self {
        Self { kind: Some(Kind::Parquet), ..Self::default() }
    }

    pub fn of_code(code: UserCode, options: &mut Options) -> Self {
        Self { code: Some(code), ..Self::of_kind(Kind::User, options) }
    }

    fn of_kind(kind: Kind, options: &mut Options) -> Self {
        let mut it = Self { kind: Some(kind), ..Self::default() };
        if kind == Kind::Regex {
            it.pattern = options.require("pattern", Pattern::new);
        }
        if kind == Kind::Csv {
            it.csv = CsvOptions {
                delimiter: options.take("delimiter", ascii),
                quote: options.take("quote", |it| (!it.is_empty()).then(|| ascii(it)).transpose()),
                header: options.flag("header"),
                skip: options.take("skip", number),
                null: options.take("null", |it| Ok(it.to_owned())),
                trim: options.flag("trim"),
            };
        }
        if matches!(kind, Kind::Csv | Kind::Regex | Kind::Logfmt) {
            it.spelling.mark =
                options.take("decimal", choice([(".", Mark::Point), (",", Mark::Comma)]));
        }
        if matches!(kind, Kind::Csv | Kind::Regex | Kind::Logfmt | Kind::Json) {
            let orders = [("dmy", Order::Day), ("mdy", Order::Month), ("ymd", Order::Year)];
            it.spelling.order = options.take("dates", choice(orders));
            it.spelling.has_short_years = it.spelling.order.is_some();
        }
        if kind == Kind::Syslog {
            it.year = options.take("year", number::<u16>).map(i32::from);
            it.timezone = options.take("timezone", |name| {
                name.parse::<Tz>()
                    .map(|_| name.into())
                    .map_err(|_| "like 'Europe/Berlin' or '+01:00'".into())
            });
        }
        if !matches!(kind, Kind::Parquet | Kind::Arrow) {
            it.skips_bad_lines =
                options.take("on_error", choice([("skip", true), ("fail", false)]));
            it.encoding = options.take("encoding", |label| {
                let encoding = Encoding::for_label_no_replacement(label.as_bytes());
                encoding
                    .map(Encoding::name)
                    .ok_or("like 'utf-8', 'utf-16le' or 'windows-1252'".into())
            });
            it.max_inflation = options.take("max_inflation", number);
        }
        it
    }
}
