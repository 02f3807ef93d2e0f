use std::fs;

use crate::harness::{Swarm, real_data};

/// The files are those of apache/parquet-testing, by many writers and in every codec.
#[test]
fn parquet_of_other_writers_is_read_and_survives_being_written_again() {
    let Some(folder) = real_data("parquet") else { return };
    let swarm = Swarm::up(3, &["extent_size=4KiB"]);
    swarm.run(&["put", "-r", &folder, "/"]).ok();
    let rows = |path: &str, format| {
        swarm.run(&["sql", &format!("SELECT * FROM '{path}'"), "--format", format]).ok()
    };
    let sorted = |text: String, header_lines| {
        let mut lines: Vec<_> = text.lines().skip(header_lines).map(String::from).collect();
        lines.sort();
        lines
    };
    let (mut read, mut known) = (0, 0);
    for entry in fs::read_dir(&folder).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let Some(stem) = name.strip_suffix(".parquet") else { continue };
        swarm.run(&["sql", &format!("SELECT * FROM '{name}'; OUTPUT TO 'copy.parquet'")]).ok();
        let original = rows(&name, "table");
        assert_eq!(sorted(rows("copy.parquet", "table"), 0), sorted(original, 0), "{name}");
        read += 1;
        if let Ok(expected) = fs::read_to_string(format!("{folder}/{stem}_expect.csv")) {
            let unquoted = |text: String| sorted(text.replace(['"', '\r'], ""), 1);
            assert_eq!(unquoted(rows(&name, "csv")), unquoted(expected), "{name}");
            known += 1;
        }
    }
    assert!(read >= 20 && known >= 4, "{read} files were read, {known} with known rows");

    let micros = "SELECT max(a::BIGINT) AS last FROM 'int96_from_spark.parquet'";
    assert_eq!(swarm.run(&["sql", micros, "--format", "csv"]).ok(), "last\n9089380393200000000\n");
}

#[test]
fn a_file_that_is_not_whole_parquet_is_refused_by_name() {
    let swarm = Swarm::up(1, &[]);
    swarm.run(&["sql", "SELECT * FROM generate_series(1, 1000); OUTPUT TO 'a.parquet'"]).ok();
    let whole = swarm.run(&["cat", "a.parquet"]).bytes();
    let garbled_footer = [&whole[..whole.len() - 60], &[0xff; 52], &whole[whole.len() - 8..]];
    let overlong_footer = [&whole[..whole.len() - 8], &[0xff; 4], b"PAR1"];
    for bytes in [
        Vec::new(),
        b"a,b\n1,2\n".into(),
        whole[..whole.len() / 2].into(),
        garbled_footer.concat(),
        overlong_footer.concat(),
    ] {
        swarm.feed(&["put", "-", "bad.parquet"], bytes).ok();
        swarm.run(&["sql", "SELECT * FROM 'bad.parquet'"]).fails(1, "bad.parquet");
    }
}

#[test]
fn a_row_group_that_lies_across_two_extents_is_read_where_both_are() {
    let swarm = Swarm::up(5, &["extent_size=64KiB"]);
    let numbers = "SELECT value, md5(value::VARCHAR) AS noise FROM range(2800)";
    let file = swarm.run(&["sql", numbers, "--format", "parquet"]).bytes();
    assert!((96 << 10..128 << 10).contains(&file.len()), "{} bytes", file.len());
    for name in (0..6).map(|number| format!("{number}.parquet")) {
        swarm.put(&name, &file);
        let (job, _) =
            swarm.report(&format!("SELECT MAX(noise), SUM(value) FROM '{name}' WHERE noise > '1'"));
        assert_eq!(job["bytes_remote"], 0, "{job}");
    }
}
