//! Files as people have them.

use std::{fs, io::Write};

use flate2::{Compression, write::GzEncoder};
use serde_json::Value;

use crate::harness::{Swarm, real_data};

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn objects(swarm: &Swarm, script: &str) -> Vec<Value> {
    swarm
        .run(&["sql", script, "--json"])
        .ok()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn real_files_give_their_known_answers_with_no_options_whole_and_in_small_extents() {
    let Some(data) = real_data("") else { return };
    let mut answers = Vec::new();
    for settings in [&[][..], &["extent_size=64KiB"]] {
        let swarm = Swarm::up(3, settings);
        for folder in ["csv", "json", "logs"] {
            swarm.run(&["put", "-r", &format!("{data}{folder}"), folder]).ok();
        }
        let mut all = Vec::new();
        for (path, count) in [
            ("csv/btw21_kerg2.csv", 18_818),
            ("csv/Wahlkreise_BTW17.csv", 11_167),
            ("csv/castle-solutions-3.csv", 1321),
            ("json/nginx_plus_status.jsonl", 500),
            ("logs/apache_combined.log", 10_000),
        ] {
            let mut rows: Vec<_> = swarm
                .run(&["sql", &format!("FROM '{path}'"), "--json"])
                .ok()
                .lines()
                .map(String::from)
                .collect();
            rows.sort();
            assert_eq!(rows.len(), count, "{path}");
            all.push(rows);
        }
        answers.push(all);
        let totals =
            "SELECT SUM(bytes), COUNT(bytes), COUNT(DISTINCT client), MIN(time) FROM 'logs/*.log'";
        assert_eq!(swarm.rows(totals), "2747282740,9331,1753,2015-05-17T10:05:00Z");
        assert_eq!(swarm.rows("SELECT DISTINCT wahltag FROM 'csv/btw21_kerg2.csv'"), "2021-09-26");

        for entry in fs::read_dir(format!("{data}csv/csv-spectrum/json"))
            .unwrap()
            .map(|it| it.unwrap().path())
        {
            let mut rows = objects(
                &swarm,
                &format!(
                    "FROM 'csv/csv-spectrum/csvs/{}.csv'",
                    entry.file_stem().unwrap().display()
                ),
            );
            // Its answers are all text, and an empty cell among numbers is NULL here.
            for value in rows.iter_mut().flat_map(|row| row.as_object_mut().unwrap().values_mut()) {
                match value {
                    Value::Number(number) => *value = number.to_string().into(),
                    Value::Null => *value = "".into(),
                    _ => {}
                }
            }
            assert_eq!(
                rows,
                serde_json::from_slice::<Vec<Value>>(&fs::read(&entry).unwrap()).unwrap(),
                "{entry:?}"
            );
        }
    }
    assert!(answers[0] == answers[1], "the rows depend on the size of extents");
}

#[test]
fn a_table_saved_in_any_ordinary_way_gives_the_same_rows() {
    let swarm = Swarm::up(1, &[]);
    let clean = "name,day,amount\nMüller Söhne,2026-01-31,1234.5\nZoë,2026-02-01,\n";
    let german = "Name;Day;Amount\r\nMüller Söhne;31.01.2026;1.234,5\r\n;;\r\nZoë;01.02.2026;\r\n";
    let json = r#"[{"name":"Müller Söhne","day":"2026-01-31","amount":1234.5},
        {"day":"2026-02-01","name":"Zoë"}]"#;
    for (path, bytes) in [
        ("a.csv", clean.into()),
        ("a.csv", format!("\u{feff}Sales, January\n\n{clean}\n\n").into_bytes()),
        ("a.csv", format!("sep=|\r{}", clean.replace(',', "|").replace('\n', "\r")).into()),
        (
            "a.txt",
            format!("\u{feff}{}", clean.replace(',', "\t"))
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect(),
        ),
        ("a.CSV", german.chars().map(|c| c as u8).collect()),
        (
            "a.csv",
            "NAME , DAY , AMOUNT\nMüller Söhne , 1/31/2026 , \"1,234.5\"\nZoë , 2/1/2026 , NA"
                .into(),
        ),
        ("a.csv.gz", gzip(clean)),
        ("export", json.into()),
        (
            "a.log",
            "name=\"Müller Söhne\" day=2026-01-31 amount=1234.5\nname=Zoë day=2026-02-01\n".into(),
        ),
    ] {
        swarm.put(path, &bytes);
        let rows =
            swarm.rows(&format!("SELECT name, day + INTERVAL '1 day', amount * 2 FROM '{path}'"));
        assert_eq!(
            rows,
            "Müller Söhne,2026-02-01,2469.0;Zoë,2026-02-02,",
            "{}",
            bytes.escape_ascii()
        );
    }
    swarm.put("a.csv", "day,n\n01/02/2026,1\n");
    swarm.sql("FROM 'a.csv'").fails(1, "(dates = 'dmy')");
    assert_eq!(swarm.rows("FROM 'a.csv' USING CsvExtractor(dates = 'mdy')"), "2026-01-02,1");
}

#[test]
fn many_files_make_one_table_and_no_header_becomes_a_row() {
    let swarm = Swarm::up(1, &[]);
    let (first, second) = ("a,b\n1,x\n", "a,b\n2,y\n");
    for (path, bytes) in [
        ("two/1.csv", first.into()),
        ("two/2.csv", second.into()),
        ("joined.csv", [first, second].concat().into_bytes()),
        ("swapped/1.csv", first.into()),
        ("swapped/2.csv", "B,A\ny,2\n".into()),
        ("typed/0.csv.gz", gzip("a,b\n")),
        ("typed/1.csv", "a,b\n1,x\n2,y\n".into()),
        ("members.csv.gz", [gzip(first), gzip("2,y\n")].concat()),
    ] {
        swarm.put(path, bytes);
    }
    for path in ["two/*", "joined.csv", "swapped", "typed/*", "members.csv.gz"] {
        assert_eq!(
            swarm.rows(&format!("SELECT a + 1, b FROM '{path}' ORDER BY a")),
            "2,x;3,y",
            "{path}"
        );
    }
    swarm.put("cut.csv.gz", [gzip(first), gzip("2,y\n")[..15].into()].concat());
    swarm.sql("FROM 'cut.csv.gz'").fails(1, "/cut.csv.gz: it is cut short");
    swarm.put("wide.csv", "a,b\n1,2,3\n4,5,6\n");
    swarm.sql("FROM 'wide.csv'").fails(1, "/wide.csv, line 2: it has 3 cells");
    swarm.put("narrow.csv", "name\nBob\nSmith, J\n");
    swarm.sql("FROM 'narrow.csv'").fails(1, "/narrow.csv, line 3: it has 2 cells");
}

#[test]
fn syslog_lines_on_either_side_of_new_year_are_two_seconds_apart() {
    let folder = tempfile::tempdir().unwrap();
    let mut file = fs::File::create(folder.path().join("messages")).unwrap();
    file.write_all(b"Dec 31 23:59:59 host app[1]: old\nJan  1 00:00:01 host app[1]: new\n")
        .unwrap();
    file.set_modified(humantime::parse_rfc3339("2026-01-01T00:05:00Z").unwrap()).unwrap();
    let command = crate::harness::dunlin(
        folder.path(),
        &["sql", "SELECT time FROM 'messages'", "--format", "csv"],
    );
    assert_eq!(
        crate::harness::run(command, b"").ok(),
        "time\n2025-12-31T23:59:59Z\n2026-01-01T00:00:01Z\n"
    );
}

#[test]
fn a_late_value_or_key_is_kept_or_named_by_its_line() {
    let swarm = Swarm::up(3, &["extent_size=64KiB"]);
    let late = "{\"a\":\"007\",\"b\":2}\n";
    swarm.put("near.json", "{\"a\":1}\n".repeat(30_000) + late);
    assert_eq!(swarm.rows("FROM 'near.json' WHERE b = 2"), "007,2");
    swarm.put("far.json", format!("{{\"a\":1{}}}\n", " ".repeat(1000)).repeat(5000) + late);
    swarm.sql("SELECT SUM(a) FROM 'far.json'").fails(1, "/far.json, line 5001: ");
    swarm.sql("FROM 'far.json'").fails(1, "/far.json, line 5001: ");
    assert_eq!(
        swarm.rows("t = EXTRACT a:string, b:long FROM 'far.json'; FROM t WHERE b = 2"),
        "007,2"
    );
}

#[test]
fn every_outputter_writes_what_its_extractor_reads_back() {
    let swarm = Swarm::up(3, &["extent_size=4KiB"]);
    let rows = "SELECT n, 'a,\"' || chr(10) || n AS text, DATE '2026-01-31' AS day FROM generate_series(1, 3000) t(n) ORDER BY n";
    let names = ["csv", "tsv", "json", "parquet", "arrow"].map(|it| format!("out.{it}"));
    swarm
        .sql(
            &names
                .iter()
                .fold(rows.to_owned(), |script, name| format!("{script}; OUTPUT TO '{name}'")),
        )
        .ok();
    let expected = swarm.sql(rows).ok();
    for name in names {
        assert!(swarm.sql(&format!("FROM '{name}' ORDER BY n")).ok() == expected, "{name}");
    }
    swarm.put("stream", swarm.run(&["sql", rows, "--format", "arrow"]).bytes());
    assert!(swarm.sql("FROM 'stream' ORDER BY n").ok() == expected);

    let risky = "SELECT '=1+1' AS \"@a\", -1 AS n, [1, 2] AS list; OUTPUT TO 'safe' USING CsvOutputter(escape_formulas = true)";
    swarm.sql(risky).ok();
    assert_eq!(swarm.run(&["cat", "safe"]).ok(), "'@a,n,list\n'=1+1,-1,\"[1,2]\"\n");
}

#[test]
fn csv_tells_empty_text_from_null_and_passes_for_no_other_format() {
    let swarm = Swarm::up(1, &[]);
    let rows = "VALUES (1, ''), (2, NULL), (3, 'NA'); OUTPUT TO 'a.csv'";
    swarm.sql(&format!("{rows}; OUTPUT TO 'b.csv' USING CsvOutputter(null = 'NA')")).ok();
    assert_eq!(swarm.run(&["cat", "a.csv"]).ok(), "column1,column2\n1,\"\"\n2,\n3,NA\n");
    for file in ["'a.csv'", "'b.csv' USING CsvExtractor(null = 'NA')"] {
        assert_eq!(swarm.rows(&format!("SELECT column1 FROM {file} WHERE column2 IS NULL")), "2");
    }
    for name in ["a.avro", "a.XLSX", "a.csv.bz2"] {
        swarm.sql(&format!("SELECT 1; OUTPUT TO '{name}'")).fails(1, "cannot be `.");
    }
}

#[test]
fn an_arrow_batch_that_would_inflate_past_the_limit_is_refused() {
    use dunlin::arrow::{
        array::{ArrayRef, Int64Array, RecordBatch},
        ipc::{
            CompressionType,
            writer::{FileWriter, IpcWriteOptions, StreamWriter},
        },
    };
    let zeros: ArrayRef = std::sync::Arc::new(Int64Array::from(vec![0; 12345]));
    let batch = RecordBatch::try_from_iter([("n", zeros)]).unwrap();
    let (schema, options) = (batch.schema(), IpcWriteOptions::default());
    let options = options.try_with_compression(Some(CompressionType::ZSTD)).unwrap();
    let mut file = FileWriter::try_new_with_options(Vec::new(), &schema, options.clone()).unwrap();
    let mut stream = StreamWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
    file.write(&batch).unwrap();
    stream.write(&batch).unwrap();

    let (swarm, sum) = (Swarm::up(1, &[]), "SELECT sum(n + 1) FROM 'a.arrow'");
    for mut bytes in [file.into_inner().unwrap(), stream.into_inner().unwrap()] {
        swarm.put("a.arrow", &bytes);
        assert_eq!(swarm.rows(sum), "12345");
        let length = bytes.windows(8).rposition(|it| it == (8 * 12345_u64).to_le_bytes()).unwrap();
        bytes[length..length + 8].copy_from_slice(&(1_u64 << 40).to_le_bytes());
        swarm.put("a.arrow", &bytes);
        swarm.sql(sum).fails(1, "larger than 1 GiB");
    }
}

#[test]
fn a_line_without_end_or_a_bomb_fails_its_job_and_no_other() {
    let swarm = Swarm::up(1, &[]);
    swarm.put("long.txt", ["a\n", &"x".repeat(3 << 20)].concat());
    swarm.sql("FROM 'long.txt' USING LineExtractor").fails(1, "line 2: it is longer than 1 MiB");
    swarm.put("bomb.gz", gzip(format!("{}\n", "x".repeat(9999)).repeat(100)).repeat(2000));
    swarm
        .sql("SELECT COUNT(*) FROM 'bomb.gz' USING LineExtractor")
        .fails(1, "inflates more than 250 times");
    assert_eq!(
        swarm.rows("SELECT COUNT(*) FROM 'long.txt' USING LineExtractor(on_error = 'skip')"),
        "1"
    );
}

#[test]
fn a_column_that_one_value_has_made_text_says_so() {
    let swarm = Swarm::up(1, &[]);
    swarm.put("a.csv", "zip,amount,weight\n01067,9,1 kg\n20095,#DIV/0!,2 kg\n80331,10,3 kg\n");
    swarm
        .sql("SELECT SUM(amount) FROM 'a.csv'")
        .fails(1, "`amount` of /a.csv is read as text, since it has `#DIV/0!`");
    swarm.sql("t = FROM 'a.csv'; SELECT 2 * weight FROM t").fails(1, "since it has `1 kg`");
    assert!(
        swarm
            .sql("SELECT MAX(amount) FROM 'a.csv'")
            .stderr
            .contains("warning: `amount` of /a.csv is read as text")
    );
    assert!(!swarm.sql("SELECT zip, weight FROM 'a.csv'").stderr.contains("warning"));
    let typed = "t = EXTRACT amount:long FROM 'a.csv' USING CsvExtractor(null = '#DIV/0!'); SELECT SUM(amount) FROM t";
    assert_eq!(swarm.rows(typed), "19");
    swarm.put("empty.csv", "");
    swarm.sql("SELECT a FROM 'empty.csv'").fails(1, "the file is empty");
}

#[test]
fn no_row_or_value_is_lost_for_being_sparse_odd_or_of_a_name_that_another_has() {
    let swarm = Swarm::up(1, &[]);
    swarm.put("sparse.csv", "1,x,,\n2,y,,\n3,z,5,6\n4,w,7,8\n");
    swarm.put("r[1].csv", "a\n1\n");
    swarm.put("r1.csv", "a\n2\n");
    swarm.put("s.json", r#"{"s":{"n":1,"other":2}}"#);
    let outputs = "VALUES (1), (NULL), (3); OUTPUT TO 'one.csv';
        VALUES (1.0), ('NaN'::DOUBLE), (2.0); OUTPUT TO 'nan.parquet';
        FROM 'r1.csv' l JOIN 'r1.csv' r ON l.a = r.a; OUTPUT TO 'twice.parquet';
        SELECT 9007199254740993 AS x; OUTPUT TO 'mixed/1.parquet'; SELECT 1.5 AS x; OUTPUT TO 'mixed/2.parquet'";
    swarm.sql(outputs).ok();
    for (script, expected) in [
        ("SELECT COUNT(*) FROM 'sparse.csv'", "4"),
        ("SELECT COUNT(*) FROM 'sparse.csv' USING CsvExtractor(header = false)", "4"),
        ("SELECT COUNT(*) FROM 'one.csv'", "3"),
        ("SELECT COUNT(*) FROM 'nan.parquet' WHERE column1 > 5", "1"),
        ("SELECT MAX(column1) FROM 'nan.parquet'", "NaN"),
        ("FROM 'twice.parquet'", "2,2"),
        ("FROM 'r[1].csv'", "1"),
        ("t = EXTRACT s:{n:int} FROM 's.json'; SELECT s.n FROM t", "1"),
    ] {
        assert_eq!(swarm.rows(script), expected, "{script}");
    }
    swarm.sql("FROM 'mixed'").fails(1, "a double would round");
    swarm.sql("EXTRACT s:{N:int} FROM 's.json'").fails(1, "`N` is spelled `n` here");
}
