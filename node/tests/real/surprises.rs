//! What an analyst may do that is valid, and would give a wrong answer unawares.

use std::fs;

use crate::harness::{Ran, Swarm, dunlin, run};

#[track_caller]
fn warns(ran: Ran, warning: &str) {
    ran.fails(0, warning);
}

#[test]
fn a_column_that_is_text_against_all_appearances_is_named() {
    let swarm = Swarm::up(1, &[]);
    for (number, (files, warning)) in [
        (&["$9.00\n$100.00"][..], "since it has `$9.00`"),
        (&["9%\n100%"], "rtrim"),
        (&["9.5\n100.5", "none"], "since it has `none`"),
        (&["2026-01-05", "46057"], "it is a date in"),
        (&["01/05/2026\n02/25/2026\n46057"], "since it has `46057`"),
    ]
    .into_iter()
    .enumerate()
    {
        for (name, values) in files.iter().enumerate() {
            swarm.put(&format!("{number}/{name}.csv"), format!("v\n{values}\n"));
        }
        warns(
            swarm
                .sql(&format!("SELECT max(v) FROM '{number}/*' USING CsvExtractor(header = true)")),
            warning,
        );
    }
    swarm.put("codes.csv", "zip,town\n01234,a\n54321,b\n");
    assert!(!swarm.sql("FROM 'codes.csv'").stderr.contains("warning"));
}

#[test]
fn money_is_read_once_its_type_is_named() {
    let swarm = Swarm::up(1, &[]);
    swarm.put("a.csv", "n;cost\n1;$1,200.50\n2;($0.25)\n3;-$0.25\n4;1.000,00 €\n5;2.00-\n");
    let script = "t = EXTRACT cost:decimal(10, 2) FROM 'a.csv'; SELECT sum(cost), count(*) FROM t";
    assert_eq!(swarm.rows(script), "2198.00,5");
    swarm.put("a.csv", "n\tcost\n1\t1.234,50 €\n2\t1.200 €\n");
    assert_eq!(swarm.rows(script), "2434.50,2");
    swarm.put("a.csv", "n,cost\n1,12€50\n");
    swarm.sql(script).fails(1, "12€50");
    swarm.run(&["sql", "DECLARE n long; SELECT @n", "--param", "n=5-"]).fails(1, "is no long");
}

#[test]
fn habits_from_elsewhere_get_a_warning_or_advice() {
    let swarm = Swarm::up(1, &[]);
    swarm.put("t/a.csv", "day,method\n2026-01-31,GET\n2026-02-02,PUT\n");
    swarm.put("t/notes.txt", "Ask me first\n");
    for (script, warning) in [
        ("SELECT 2^3", "power(a, b)"),
        ("FROM 't/a.csv' WHERE day > 2026-02-01", "the date is '2026-02-01'"),
        ("SELECT to_char(day, 'YYYY-MM') FROM 't/a.csv'", "'%Y-%m-%d"),
        ("SELECT count(*) FROM 't/*'", "/t/notes.txt has none of the columns of /t/a.csv"),
        ("SELECT 1; OUTPUT TO 'out/'", "one file of that name"),
        ("SELECT 1; OUTPUT TO 'mine.csv'", "wrote /mine.csv in the swarm"),
    ] {
        warns(swarm.sql(script), warning);
    }
    for (script, advice) in [
        ("FROM read_csv('t/a.csv')", "FROM 'a.csv'"),
        ("SELECT year(day) FROM 't/a.csv'", "date_part"),
        ("SELECT TOP 3 * FROM 't/a.csv'", "LIMIT"),
        ("SELECT * FROM t/a.csv", "a path goes in quotes"),
        (r#"FROM 't/a.csv' WHERE method = "GET""#, "text goes in single quotes"),
        ("FROM 'local.csv'", "--here"),
        ("PROCESS 't/a.csv' USING f;\n#LUA\nfunction f(row) return row end\n#ENDLUA", "emit(row)"),
    ] {
        swarm.sql(script).fails(1, advice);
    }
    assert_eq!(swarm.sql("SELECT max(method) FROM 't/a.csv'").ok(), "max(method)\nPUT\n");
    warns(swarm.feed(&["put", "-", "/in/"], "a"), "write /in/NAME");
    warns(swarm.run(&["ls", "t/*"]), "only scripts take globs");
    swarm.run(&["get", "t", "copy"]).fails(1, "get -r");
}

#[test]
fn the_current_folder_can_be_queried_after_a_swarm_has_been_tried() {
    let folder = tempfile::tempdir().unwrap();
    let command = |args: &[&str]| run(dunlin(folder.path(), args), b"");
    fs::write(folder.path().join("a.csv"), "n\n7\n").unwrap();
    let started = command(&["swarm", "up", "--nodes", "1"]);
    command(&["swarm", "down"]).ok();
    started.ok();
    let script = "FROM './a.csv'; OUTPUT TO './b.csv'";
    command(&["sql", script]).fails(4, "`dunlin swarm up` starts");
    command(&["sql", script, "--here"]).ok();
    assert_eq!(fs::read_to_string(folder.path().join("b.csv")).unwrap(), "n\n7\n");
}
