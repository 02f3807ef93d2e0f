use std::fs;

use crate::harness::{Swarm, dunlin, example, run};

#[test]
fn every_example_of_the_manual_gives_the_answer_beneath_it() {
    let (folder, docs) =
        (tempfile::tempdir().unwrap(), format!("{}/../docs", env!("CARGO_MANIFEST_DIR")));
    let mut copy = std::process::Command::new("cp");
    assert!(
        copy.args(["-r", &format!("{docs}/examples/."), &example("search.log")])
            .arg(folder.path())
            .status()
            .unwrap()
            .success()
    );
    let page = |name| fs::read_to_string(format!("{docs}/{name}.md")).unwrap();
    let (manual, mut answers) = (page("language") + &page("tables"), 0);
    for block in manual.split("```sql\n").skip(1) {
        let (script, after) = block.split_once("```\n").unwrap();
        let printed = run(
            dunlin(folder.path(), &["run", "-", "--format", "csv", "--allow-programs"]),
            script.as_bytes(),
        )
        .ok();
        if let Some(answer) = after.strip_prefix("```csv\n") {
            assert_eq!(printed, answer.split_once("```").unwrap().0, "{script}");
            answers += 1;
        }
    }
    assert_eq!(answers, manual.matches("```csv").count());
}

#[test]
fn a_parameter_is_a_value_of_its_declared_type_and_never_script() {
    let swarm = Swarm::up(1, &[]);
    let script = "DECLARE s = 'x'; DECLARE n = -1; DECLARE day date = '2026-01-31'; SELECT @s, 1-@n, @day + INTERVAL '1 day'";
    let with = |param: &str| swarm.run(&["sql", script, "--format", "csv", "--param", param]);
    assert!(with("n=-5").ok().ends_with("\nx,6,2026-02-01\n"));
    assert!(
        with("s='; OUTPUT TO 'x'; -- @n #LUA")
            .ok()
            .ends_with("\n'; OUTPUT TO 'x'; -- @n #LUA,2,2026-02-01\n")
    );
    let again =
        ["sql", "DECLARE n = 1; DECLARE n = @n + 1; SELECT @n AS n", "--json", "--param", "n=10"];
    assert_eq!(swarm.run(&again).json()["n"], 11);
    with("n=1 OR 1").fails(1, "`1 OR 1` is no long");
    with("dya=2026-01-01").fails(1, "did you mean `day`?");
    assert_eq!(swarm.run(&["ls"]).ok(), "");
}

#[test]
fn columns_match_in_any_letter_case_unless_that_is_ambiguous() {
    let swarm = Swarm::up(1, &[]);
    swarm.put("a.csv", "ID,Count,First Name\n1,5,x\n");
    swarm.put("b.json", r#"{"id":1,"Tags":{"Main":"t"},"k":1,"K":2}"#);
    let script = r#"SELECT id AS Id, count(count) AS N, "first name", tags.main AS m, K FROM 'a.csv' JOIN 'b.json' USING (iD) GROUP BY ALL ORDER BY n"#;
    assert_eq!(swarm.sql(script).ok(), "Id,N,First Name,m,K\n1,1,x,t,2\n");
    assert_eq!(swarm.sql(r#"SELECT SUM(count) AS "count" FROM 'a.csv'"#).ok(), "count\n5\n");
    assert_eq!(
        swarm.sql(r#"SELECT Count, -1 AS "count" FROM 'a.csv'"#).ok(),
        "Count,count\n5,-1\n"
    );
    swarm.put("d.json", r#"{"Name":"x","user":{"name":"y"}}"#);
    assert_eq!(swarm.rows("SELECT name, user.name FROM 'd.json'"), "x,y");
    swarm.put("c.csv", "ab,AB\n1,2\n");
    swarm.sql("SELECT Ab FROM 'c.csv'").fails(1, "`Ab` is ambiguous");
}

#[test]
fn each_mistake_names_its_cause_and_its_place() {
    let swarm = Swarm::up(1, &[]);
    swarm.put("a.csv", "client,n\nx,1\n");
    swarm.put("self.scope", "IMPORT 'self.scope'; EXPORT;");
    swarm.put("bad.scope", "\nSELECT m FROM 'a.csv'; EXPORT;");
    let tower = (0..300).fold("r = SELECT 1;".to_owned(), |script, _| script + "r = FROM r;");
    for (script, cause) in [
        ("  ", "line 1, column 1: expected a statement"),
        (
            "SELECT clinet FROM 'a.csv'",
            "column 8: there is no column `clinet`; did you mean `client`?",
        ),
        ("EXTRACT clinet:string FROM 'a.csv'", "did you mean `client`?"),
        ("FROM 'b.csv'", "column 6: no such file: /b.csv; did you mean `a.csv`?"),
        ("FROM '*.json'", "no file matches /*.json"),
        (
            "SELECT * FROM search.log",
            "column 15: there is no table `search.log`; a path goes in quotes",
        ),
        (
            "FROM \"a.csv\" USING LogExtracter",
            "column 20: there is no extractor `LogExtracter`; did you mean",
        ),
        ("FROM \"a.csv\" USING LogExtractor(x = 'y')", "column 33: there is no option `x`"),
        ("SELECT 1; FROM '/'; SELECT 2", "column 16: the path is empty"),
        ("CREATE VIEW a AS SELECT 1; DROP VIEW A; FROM a", "column 46: there is no table `a`"),
        ("CREATE VIEW a AS SELECT 1; CREATE VIEW a AS SELECT 2", "column 28: there is a view `a`"),
        ("OUTPUT TO \"a\"", "column 1: OUTPUT must follow a SELECT"),
        ("SELECT 1; OUTPUT TO 'a'; OUTPUT TO '/a'", "column 36: the script already writes /a"),
        ("SELECT 1; OUTPUT TO '/.dunlin/x'", "column 21: paths under /.dunlin/"),
        ("SELECT 1<@x", "there is no variable `x`"),
        ("DECLARE f = \"a.csv\"", "text goes in single quotes"),
        ("SELECT @x", "column 8: there is no variable `x`"),
        ("IMPORT 'bad.scope'", "bad.scope, line 2, column 8: there is no column `m`"),
        ("IMPORT 'self.scope'", "does a script import itself?"),
        (&tower, "rowsets are nested too deeply"),
        ("SELECT 1;\n#LUA\nfunction f(\n#ENDLUA", "line 4, column 1: in Lua"),
        ("PROCESS 'a.csv' USING PROGRAM('cat')", "no node allows programs"),
    ] {
        swarm.sql(script).fails(1, cause);
    }
}

#[test]
fn a_rowset_that_feeds_two_outputs_is_computed_once() {
    let swarm = Swarm::up(3, &["extent_size=16KiB"]);
    swarm.run(&["put", &example("search.log"), "a.log"]).ok();
    let script = "hits = SELECT client, status, random() AS r FROM 'a.log';
        SELECT MAX(r) FROM hits; OUTPUT TO 'one';
        FROM (SELECT r FROM hits WHERE status = 200 UNION ALL SELECT r FROM hits WHERE status <> 200) ORDER BY r DESC LIMIT 1; OUTPUT TO 'two';
        SELECT COUNT(*) FROM hits a JOIN hits b USING (r)";
    assert_eq!(
        swarm.bytes_read(script, "3000"),
        fs::metadata(example("search.log")).unwrap().len()
    );
    let last_line = |path| swarm.run(&["cat", path]).ok().lines().last().unwrap().to_owned();
    assert_eq!(last_line("one"), last_line("two"));
}

#[test]
fn partitioned_output_keeps_its_order_and_its_folders_prune_what_is_read() {
    let swarm = Swarm::up(3, &["extent_size=4KiB"]);
    let rows = "SELECT n, nullif(n % 3, 2) AS k, 'a/b' AS \"odd=\" FROM generate_series(1, 3000) t(n) ORDER BY -n";
    swarm.sql(&format!("{rows}; OUTPUT TO 't' PARTITION BY (K, \"odd=\")")).ok();
    let paths = ["0", "1", "__HIVE_DEFAULT_PARTITION__"]
        .map(|k| format!("/t/k={k}/odd%3D=a%2Fb/part-0.csv"));
    assert_eq!(swarm.run(&["ls", "-r"]).ok(), paths.join("\n") + "\n");
    let file = swarm.run(&["cat", &paths[0]]).ok();
    assert!(file.lines().skip(1).eq((1..=1000).rev().map(|n| (3 * n).to_string())));
    assert_eq!(
        swarm.rows("SELECT k, MAX(\"odd=\"), COUNT(n) FROM 't' GROUP BY k ORDER BY k"),
        "0,a/b,1000;1,a/b,1000;,a/b,1000"
    );
    swarm.put("t/k=7/broken.parquet", "junk");
    assert!(
        swarm.bytes_read("SELECT SUM(n) FROM 't/{k}/**' WHERE k = 0", "1501500")
            < 2 * file.len() as u64
    );
    swarm.sql("SELECT SUM(n) FROM 't'").fails(1, "broken.parquet");
}

#[test]
fn a_query_for_one_hour_skips_the_rest_of_a_log_even_as_that_grows() {
    let swarm = Swarm::up(3, &["extent_size=4KiB"]);
    let line = |hour: usize| {
        format!(
            "192.0.2.1 - - [{:02}/Jan/2026:{:02}:00:00 +0000] \"GET / HTTP/1.1\" 200 1",
            1 + hour / 24,
            hour % 24
        )
    };
    let log: String = (0..30 * 24).map(|hour| (line(hour) + "\n").repeat(5)).collect();
    let last = line(12 * 24 + 7);
    let (begun, rest) = last.split_at(20);
    swarm.put("a.log", log.clone() + begun);
    let hour = "SELECT COUNT(*) FROM 'a.log' WHERE time >= '2026-01-13 07:00' AND time < '2026-01-13 08:00'";
    assert!(swarm.bytes_read("SELECT SUM(bytes) FROM 'a.log'", "3600") >= log.len() as u64);
    assert!(swarm.bytes_read(hour, "5") < log.len() as u64 / 10);
    swarm.feed(&["append", "a.log"], format!("{rest}\n{last}\n")).ok();
    assert_eq!(swarm.rows(hour), "7");
    assert!(swarm.bytes_read(hour, "7") < log.len() as u64 / 10);
    swarm.put("a.log", (last + "\n").repeat(500));
    assert_eq!(swarm.rows(hour), "500");
}

#[test]
fn all_of_a_parquet_file_is_fetched_as_it_is_stored_and_part_of_it_is_picked_by_its_holders() {
    let swarm = Swarm::up(3, &["extent_size=4KiB"]);
    let rows = swarm.sql("SELECT n, -n AS m FROM generate_series(1, 5000) t(n) ORDER BY n; OUTPUT TO 'a.parquet'").ok();
    let (report, fetched) = swarm.report("all_rows = FROM 'a.parquet'; SELECT n, m FROM all_rows");
    assert!(fetched == rows && report["stages"] == serde_json::json!([]), "{report}");
    assert!(swarm.bytes_read("SELECT m FROM 'a.parquet' WHERE n = 7", "-7") > 0);
}
