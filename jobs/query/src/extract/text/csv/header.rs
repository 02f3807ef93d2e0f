//! The top of a file: which delimiter it has, which lines are titles, and which is the header.
//!
//! A doubt is settled so that no row is lost: a line is a title only if a believable header
//! follows, and the first row is a header only if it does not look like the rows beneath.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, Field};

use super::{
    CsvOptions, Dialect,
    cells::{Cell, Punctuation},
};
use crate::{
    Error,
    cell::{Guess, Spelling},
    error::excerpt,
    extract::text::{Grammar, Sample, sample::Record},
};

/// Of two that fit equally well, the later one is less often part of a value.
const DELIMITERS: [u8; 4] = [b',', b'|', b';', b'\t'];
const TELLING_ROWS: usize = 200;
const MAX_COLUMNS: usize = 10_000;

pub struct Top {
    pub dialect: Dialect,
    pub names: Vec<String>,
    /// Whether all its rows have the same number of cells, and several.
    pub is_regular: bool,
    pub warning: Option<String>,
}

/// A record that is not empty.
struct Line {
    record: Record,
    /// Trimmed. There are none if its quotes are wrong.
    cells: Vec<String>,
    follows_a_gap: bool,
}

impl Line {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// How many cells it has, up to the last that is not empty.
    fn used_width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }

    fn is_comment(&self) -> bool {
        self.cells.first().is_some_and(|first| first.starts_with('#'))
    }
}

/// The first lines, as one delimiter divides them.
struct Attempt {
    punctuation: Punctuation,
    lines: Vec<Line>,
    /// The commonest number of cells, and how many lines have it.
    width: usize,
    agreeing: usize,
}

impl Attempt {
    fn new(sample: &Sample, punctuation: Punctuation, skip: usize) -> Self {
        let (mut lines, mut follows_a_gap, mut widths) =
            (Vec::new(), false, BTreeMap::<_, usize>::new());
        for record in sample.records(punctuation.grammar()).skip(skip) {
            let cells = punctuation.split(&record.text, 0).unwrap_or_default();
            if !cells.is_empty() && cells.iter().all(Cell::is_blank) {
                follows_a_gap = true;
                continue;
            }
            let cells: Vec<_> = cells.iter().map(|cell| cell.text.trim().to_owned()).collect();
            *widths.entry(cells.len()).or_default() += 1;
            lines.push(Line { record, cells, follows_a_gap: std::mem::take(&mut follows_a_gap) });
            if lines.len() == TELLING_ROWS {
                break;
            }
        }
        // Titles may outnumber the rows of a short table, which is what the file ends with.
        let last = lines.last().map(|line| line.cells.len());
        let is_likely = |(width, count): &(usize, usize)| {
            *width > 1 && (3 * count > lines.len() || *count > 1 && last == Some(*width))
        };
        let (width, agreeing) = widths
            .into_iter()
            .filter(is_likely)
            .max_by_key(|(width, count)| (last == Some(*width) && *count > 1, *count))
            .unwrap_or((1, 0));
        Self { punctuation, lines, width, agreeing }
    }

    /// The first line that is no title.
    fn first_full(&self) -> usize {
        let rows = self.lines.iter().filter(|line| line.cells.len() == self.width);
        let widest = rows.map(Line::used_width).max().unwrap_or(1);
        let is_title = |line: &Line| {
            line.is_comment() && line.used_width() < widest.max(2) && line.record.text.len() > 1
                || widest > 1
                    && (line.used_width() <= 1
                        || 2 * line.filled() <= widest && line.used_width() < widest)
        };
        let first = self.lines.iter().position(|line| !is_title(line)).unwrap_or(0);
        // Whatever is narrower than the table, and set off from it, is a title too.
        let narrow = self.lines.iter().take_while(|line| line.used_width() < widest).count();
        let after_gap =
            self.lines.get(narrow).filter(|line| line.follows_a_gap && line.filled() == widest);
        after_gap.map_or(first, |_| narrow.max(first))
    }

    /// Whether that line is of the types beneath it. `None` if those are all text.
    fn is_like_its_rows(&self, number: usize, given: Spelling) -> Option<bool> {
        let type_of = |lines: &[Line], position: usize| {
            let mut guess = Guess::new(given);
            let rows = lines
                .iter()
                .filter(|line| line.cells != self.lines[number].cells || lines.len() == 1);
            rows.filter_map(|line| line.cells.get(position)).for_each(|cell| guess.see(cell));
            guess.data_type(given)
        };
        let is_year = |line: &Line, position: usize| {
            line.cells
                .get(position)
                .and_then(|cell| cell.parse().ok())
                .is_some_and(|year| (1800..2200).contains(&year))
        };
        let (line, beneath) = (&self.lines[number..=number], &self.lines[number + 1..]);
        let verdict = |position| match (type_of(line, position), type_of(beneath, position)) {
            (DataType::Null, _) | (_, DataType::Null | DataType::Utf8) => None,
            _ if is_year(&line[0], position) && !beneath.iter().any(|it| is_year(it, position)) => {
                Some(false)
            }
            (own, others) => Some(own == others || own.is_numeric() && others.is_numeric()),
        };
        (0..line[0].cells.len()).filter_map(verdict).min()
    }
}

/// Excel's way to name the delimiter, on a line of its own.
fn announced(sample: &Sample) -> Option<u8> {
    let first = sample.records(Grammar::Lines).next()?.text.to_ascii_lowercase();
    let rest = first.trim_matches('"').strip_prefix("sep=")?.as_bytes();
    rest.first().copied().filter(|first| first.is_ascii() && rest.iter().all(|byte| byte == first))
}

/// Gives a nameless column its number, and a second of one name a suffix.
fn distinct(header: &[String], width: usize) -> Vec<String> {
    let mut names = Vec::<String>::new();
    for position in 0..width {
        let name = header
            .get(position)
            .filter(|it| !it.is_empty())
            .cloned()
            .unwrap_or(format!("column{}", position + 1));
        let mut choices = [name.clone()].into_iter().chain((2..).map(|n| format!("{name}_{n}")));
        names.extend(choices.find(|it| !names.contains(it)));
    }
    names
}

impl Top {
    pub fn of(
        sample: &Sample,
        options: &CsvOptions,
        declared: &[Field],
        given: Spelling,
    ) -> Result<Self, Error> {
        let announced = announced(sample);
        let skip = options.skip.unwrap_or(usize::from(announced.is_some()));
        let attempt = |delimiter| {
            Attempt::new(
                sample,
                Punctuation { delimiter, quote: options.quote.unwrap_or(Some(b'"')) },
                skip,
            )
        };
        let attempt = match options.delimiter.or(announced) {
            Some(delimiter) => attempt(delimiter),
            None => {
                let fitting = DELIMITERS.map(attempt).into_iter().filter(|it| it.width > 1);
                fitting
                    .max_by_key(|it| (it.agreeing, it.width > 2))
                    .unwrap_or_else(|| attempt(b','))
            }
        };
        let Attempt { punctuation, lines, .. } = &attempt;
        let mut dialect = Dialect {
            punctuation: *punctuation,
            body: 0,
            width: 0,
            header: Vec::new(),
            titles: Vec::new(),
            null: options.null.clone(),
            trims: false,
        };
        if lines.is_empty() {
            return Ok(Self { dialect, names: Vec::new(), is_regular: false, warning: None });
        }

        let mut first = if options.skip.is_some() { 0 } else { attempt.first_full() };
        // Above a row there is no title, but its header, or a row with little in it.
        while options.header == Some(false) || attempt.is_like_its_rows(first, given) == Some(true)
        {
            let is_full = |line: &Line| line.cells.len() == attempt.width;
            let may_belong =
                |line: &Line| is_full(line) || !line.is_comment() && options.header != Some(false);
            let Some(above) = lines[..first].iter().rposition(may_belong) else { break };
            first = above;
        }
        let (line, likeness) = (&lines[first], attempt.is_like_its_rows(first, given));
        let is_declared = |cell: &String| {
            declared.iter().any(|field| field.name().to_lowercase() == cell.to_lowercase())
        };
        let has_header = options.header.unwrap_or(match declared {
            [] => likeness != Some(true),
            _ => line.cells.iter().any(is_declared) || likeness == Some(false),
        });
        let cells = punctuation
            .split(&line.record.text, 0)
            .map_err(|cause| format!("in its first row {cause}"))?;
        if line.record.text.contains('\0') {
            return Err(Error::Failed(
                "it is not text, or it needs (encoding = 'utf-16le') or the like".into(),
            ));
        } else if cells.len() > MAX_COLUMNS {
            return Err(Error::Failed(format!(
                "it has {} columns, and the limit is {MAX_COLUMNS}",
                cells.len()
            )));
        }

        // A spreadsheet pads its rows with delimiters.
        let used = lines[first..].iter().map(Line::used_width).max().unwrap_or(0);
        dialect.width = cells.len().min(used);
        dialect.body = line.record.offset + u64::from(has_header);
        let is_padded =
            |cell: &Cell| cell.is_quoted || cell.text.starts_with(' ') || cell.text.ends_with(' ');
        let pads = cells.iter().skip(1).all(is_padded)
            && cells.iter().any(|cell| !cell.is_quoted && is_padded(cell))
            && cells.len() > 1;
        dialect.trims = options.trim.unwrap_or(pads);
        if has_header {
            dialect.header = line.cells[..dialect.width].to_vec();
            // As R writes: text in quotes, and NA without.
            dialect.null =
                dialect.null.or(cells.iter().all(|cell| cell.is_quoted).then(|| "NA".into()));
        }
        if options.skip.is_none() {
            let above =
                sample.records(dialect.grammar()).take_while(|it| it.offset < line.record.offset);
            dialect.titles =
                above.map(|it| it.text).filter(|it| !it.is_empty()).take(TELLING_ROWS).collect();
        }

        let is_set_off = first == 0 || line.follows_a_gap || lines[first - 1].is_comment();
        let warning = match (has_header, options.header) {
            (false, None) if declared.is_empty() => {
                Some("seems to have no header, so its columns are column1, column2 and so on; (header = true) would say otherwise".into())
            }
            _ if !is_set_off && likeness.is_none() => Some(format!(
                "is read from `{}` on, and what is above is taken for a title; (skip = 0) or a delimiter would say otherwise",
                excerpt(&line.record.text)
            )),
            _ => None,
        };
        let is_regular =
            attempt.width > 1 && attempt.agreeing == lines.len() - first && attempt.agreeing > 1;
        Ok(Self { names: distinct(&dialect.header, dialect.width), dialect, is_regular, warning })
    }
}
