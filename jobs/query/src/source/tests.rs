//! The text extractors on files of this machine, cut into pieces at will.

use std::{fmt::Write, sync::Arc};

use arrow::{
    array::RecordBatch,
    datatypes::{Field, Schema},
    util::display::{ArrayFormatter, FormatOptions},
};
use dunlin_gossip::seam::Timestamp;
use dunlin_placement::{Piece, Placed};
use futures::TryStreamExt;
use proptest::{collection::vec, prelude::*, sample::select};

use super::{columns::settled, division::TextFile};
use crate::{
    Error, Facilities,
    extract::{
        Content, Examined, Extractor, File, FileName, Own, Part, Reader, Scan, Supply, TableId,
        text::Passage,
    },
    host::Host,
    ipc,
    options::{Given, Options},
    script::Location,
};

/// An extractor's name, and its options.
type Using = (&'static str, &'static [(&'static str, &'static str)]);

const SKIP: (&str, &str) = ("on_error", "skip");
const LOG: &str =
    "192.0.2.1 - - [31/Jan/2026:23:30:00 +0100] \"GET /a?b HTTP/1.1\" 200 1 \"-\" \"x \\\" y\"";

/// Each with what a file begins with, and what it is then made of.
const FORMATS: [(Using, &str, &[&str]); 9] = [
    (
        ("CsvExtractor", &[SKIP]),
        "a,b\n",
        &[
            "1,x\n",
            "2,\"x\ny\"\r\n",
            "3,\"\"\"\n,\"\n",
            "\n",
            "4,5\"\n",
            "5,\"\n6,x\n\"\n",
            "\"",
            "é",
        ],
    ),
    (
        ("CsvExtractor", &[SKIP]),
        "\u{feff}Title\r\rd;n\r",
        &["31.01.2026;1.234,5\r", "01.02.2026; \"2\"\r", ";\r", "d;n\r", "x"],
    ),
    (
        ("JsonExtractor", &[SKIP]),
        "{\"a\":0}\n",
        &["{\"a\":1}\n", "{\"a\":2,\"b\":\"\\n}\"}\r\n", "\n", "{\"a\":", "{\"c\":[{\"d\":1}]}\n"],
    ),
    (
        ("JsonExtractor", &[SKIP]),
        "[{\"a\":0}",
        &[",{\"a\":1}", ",\n {\"b\":\"],\\\"\\\\\",\n\"c\":[1,\n2]}", " ", "\n", "]"],
    ),
    (("LogExtractor", &[]), "", &[LOG, "\n", "\r\n", "junk\n"]),
    (
        ("SyslogExtractor", &[]),
        "",
        &[
            "Jan  1 00:00:01 h a[1]: m",
            "<34>1 2026-01-31T23:30:00Z h a - - [i k=\"]\"] m",
            "\n",
            "é",
        ],
    ),
    (("LogfmtExtractor", &[]), "a=0 b=x\n", &["a=1 ", "b=\"x \\\" y\" ", "c ", "\n", "\""]),
    (
        ("RegexExtractor", &[SKIP, ("pattern", "^(?<n>\\d+) (?<w>.*)")]),
        "",
        &["12 ", "é", "\n", "\r\n"],
    ),
    (("LineExtractor", &[]), "", &["a", "é", "\n", "\r\n"]),
];

fn shown(batches: &[RecordBatch]) -> String {
    let (mut text, options) = (String::new(), FormatOptions::new().with_null("∅"));
    for batch in batches {
        let columns: Vec<_> = batch
            .columns()
            .iter()
            .map(|it| ArrayFormatter::try_new(it, &options).unwrap())
            .collect();
        for row in 0..batch.num_rows() {
            writeln!(
                text,
                "{}",
                columns.iter().map(|it| it.value(row).to_string()).collect::<Vec<_>>().join("|")
            )
            .unwrap();
        }
    }
    text
}

/// The rows of `bytes`, read as a split for each of `lengths` in turn, and then the warnings.
async fn rows(bytes: &[u8], (name, options): Using, lengths: &[usize]) -> Result<String, Error> {
    let local = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&local, bytes).unwrap();
    let (path, mut pieces) = (FileName::from(local.path().to_str().unwrap()), Vec::<Placed>::new());
    for length in lengths.iter().cycle() {
        let offset = pieces.last().map_or(0, |it| it.range().end);
        let own = &bytes[offset as usize..bytes.len().min(offset as usize + length)];
        let Some(&last_byte) = own.last() else { break };
        pieces.push(Placed {
            offset,
            piece: Piece::outside(b"", own.len() as u32, last_byte),
            holders: Vec::new(),
        });
    }
    let (reader, at) = (Reader::Disk(path.clone(), None, None), Location::empty());
    let file = Arc::new(File {
        path: path.clone(),
        site: Default::default(),
        reader: reader.clone(),
        pieces,
        modified: Timestamp(1 << 40),
        snapshot: None,
    });
    let given = options.iter().rev().map(|(name, value)| Given {
        at,
        name: Some((*name).into()),
        value: (*value).into(),
    });
    let extractor = Extractor::built_in(name, &mut Options::new(at, given.collect())).unwrap();
    let Examined { content, attributes, .. } =
        Examined::of(file.clone(), &extractor, &[], 1 << 20).await?;
    let Content::Text(text) = content else { return Ok(String::new()) };

    let schema =
        Schema::new(attributes.iter().map(|it| settled(&it.field)).collect::<Vec<Field>>());
    let own = attributes.iter().enumerate().map(|(position, it)| Own {
        name: it.field.name().clone(),
        position,
        spelling: it.spelling,
    });
    let supplies: Vec<_> = own.map(Supply::Own).collect();
    let (mut divided, mut state) =
        (TextFile::new(0, &file, &text, &supplies, &schema)?, Default::default());
    for range in file.pieces.iter().map(Placed::range) {
        let mut passage = Passage::default();
        passage.extend(text.framer(), &bytes[range.start as usize..range.end as usize]);
        state = passage.applied_to(state);
        divided.notes.states.insert(range.end, state);
    }
    let splits = divided.splits(text.is_splittable().then_some(0), None).into_iter();
    let parts = splits
        .map(|(_, it)| Part {
            path: path.clone(),
            site: Default::default(),
            supplies: supplies.clone(),
            stretch: it.work,
        })
        .collect();
    let (decoded, picks) = (ipc::encode_schema(&schema)?, (0..supplies.len()).collect());
    let scan = Scan {
        table: TableId(0),
        name: String::new(),
        decoded,
        picks,
        zoned: Vec::new(),
        wants_all: true,
    };
    let host = Host::new(Arc::new(Facilities::default()), reader);
    let batches: Vec<_> = scan.batches(parts, 1024, host.clone())?.try_collect().await?;
    let warnings = host.findings.lock().warnings().join("\n");
    Ok(shown(&batches) + &warnings.replace(path.as_str(), "it"))
}

fn read(bytes: &[u8], using: Using, lengths: &[usize]) -> Result<String, String> {
    static RUNTIME: std::sync::LazyLock<tokio::runtime::Runtime> =
        std::sync::LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    RUNTIME.block_on(rows(bytes, using, lengths)).map_err(|error| error.to_string())
}

#[test]
fn a_quoted_line_break_is_one_value_wherever_its_file_is_cut() {
    let text = b"a,b\r\n1,\"x\r\n2,\"\"y\"\"\n\"\r\n3,z\r\n";
    for length in 1..=text.len() {
        assert_eq!(
            read(text, ("CsvExtractor", &[]), &[length]).unwrap(),
            "1|x\r\n2,\"y\"\n\n3|z\n",
            "{length}"
        );
    }
}

proptest! {
    #[test]
    fn where_a_file_is_cut_never_changes_its_rows_or_which_lines_are_bad(
        (using, front, parts) in select(&FORMATS[..]),
        picks in vec(0..100_usize, 0..25),
        lengths in vec(1..40_usize, 1..5),
    ) {
        let text = picks.iter().fold(front.to_owned(), |text, pick| text + parts[pick % parts.len()]);
        let whole = read(text.as_bytes(), using, &[usize::MAX / 2]).ok();
        prop_assert_eq!(read(text.as_bytes(), using, &lengths).ok(), whole, "{:?}", text);
    }

    #[test]
    fn a_mangled_file_gives_rows_or_an_error_and_the_same_in_pieces(
        (using, front, parts) in select(&FORMATS[..]),
        picks in vec(0..100_usize, 1..12),
        edits in vec((0..1000_usize, 0..4_usize, prop_oneof![
            vec(any::<u8>(), 0..3),
            vec(select(&b"\"\\,;:=[]{}<>-+.e0919/ \t\r\n#"[..]), 1..4),
        ]), 1..6),
        length in 1..60_usize,
    ) {
        let mut bytes = picks.iter().fold(front.to_owned(), |text, pick| text + parts[pick % parts.len()]).into_bytes();
        for (at, removed, added) in edits {
            let at = at % (bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + removed), added);
        }
        let whole = read(&bytes, using, &[usize::MAX / 2]);
        prop_assert!(!whole.as_ref().is_err_and(|error| error.contains("panic")), "{whole:?}");
        prop_assert_eq!(read(&bytes, using, &[length]).ok(), whole.ok(), "{}", bytes.escape_ascii());
    }
}
