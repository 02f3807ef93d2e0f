use std::{collections::BTreeMap, fs};

use crate::harness::{Swarm, dunlin, example, real_data, run};

const SAMPLE_ANSWER: &str = "query,count\nq=dunlin,1309\nq=tides,1088\n";

#[tokio::test(flavor = "multi_thread")]
async fn the_cosmos_script_reads_a_real_log_where_it_lies_with_any_two_nodes_dead() {
    let Some(log) = real_data("logs/apache_combined.log") else { return };
    let swarm = Swarm::up(5, &["extent_size=256KiB"]);
    for _ in 0..2 {
        swarm.run(&["append", "search.log", &log]).ok();
    }
    let script = fs::read_to_string(example("qcount.scope")).unwrap();
    let stored_bytes = 2 * fs::metadata(&log).unwrap().len();
    let pairs = (0..5).flat_map(|a| (a + 1..5).map(move |b| vec![a, b]));
    for dead in [vec![]].into_iter().chain(pairs) {
        swarm.kill(dead.clone());
        let job = swarm.client().await.run(&script).await.unwrap();
        let report = job.wait().await.unwrap().report().unwrap().clone();
        let result = swarm.run(&["cat", "qcount.result"]).ok();
        assert_eq!(result, "query,count\n,17482\nflav=rss20,1528\n", "without {dead:?}");
        assert_eq!(report.bytes_local + report.bytes_remote, stored_bytes);
        assert!(report.bytes_local * 100 >= stored_bytes * 95, "without {dead:?}: {report:?}");
        assert!(report.stages[0].vertices.len() > 1 && report.bytes_shuffled > 0);
        swarm.run(&["rm", "qcount.result"]).ok();
        swarm.restart();
    }

    let totals =
        r#"SELECT COUNT(*), SUM(bytes), COUNT(DISTINCT client), MAX(time) FROM "search.log""#;
    let totals = swarm.run(&["sql", totals, "--format", "csv"]).ok();
    assert!(totals.ends_with("\n20000,5494565480,1753,2015-05-20T21:05:59Z\n"), "{totals}");
}

#[test]
fn the_first_command_of_the_readme_prints_the_answer() {
    let (folder, script, log) =
        (tempfile::tempdir().unwrap(), example("qcount.scope"), example("search.log"));
    let args = ["run", &script, "--local", "5", "--put", &log, "--format", "csv"];
    let ran = run(dunlin(folder.path(), &args), b"");
    assert_eq!(ran.stderr.lines().count(), 2, "only the job and its output are named: {ran:?}");
    assert_eq!(ran.ok(), SAMPLE_ANSWER);
}

#[test]
fn with_no_swarm_a_script_runs_over_the_current_folder() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(example("search.log"), folder.path().join("search.log")).unwrap();
    let ran = run(dunlin(folder.path(), &["run", &example("qcount.scope")]), b"");
    assert!(ran.stderr.contains("this folder's files") && ran.stderr.contains("job "), "{ran:?}");
    assert_eq!(fs::read_to_string(folder.path().join("qcount.result")).unwrap(), SAMPLE_ANSWER);
}

#[test]
fn where_a_file_is_cut_and_stored_never_changes_an_answer() {
    let swarm = Swarm::up(4, &["extent_size=16KiB"]);
    let log = fs::read_to_string(example("search.log")).unwrap();
    for mid_line in log.as_bytes().chunks(50_001) {
        swarm.feed(&["append", "/a.log"], mid_line).ok();
    }
    let rows = |script: &str| {
        let csv = swarm.run(&["sql", script, "--format", "csv"]).ok();
        csv.lines().skip(1).map(String::from).collect::<Vec<_>>()
    };
    let mut hits = BTreeMap::<_, usize>::new();
    log.lines().for_each(|line| *hits.entry(line.split(' ').next().unwrap()).or_default() += 1);
    let mut sorted: Vec<_> = log.lines().map(|line| line.replace('"', "'")).collect();
    sorted.sort();

    let by_client: Vec<_> = hits.iter().map(|(client, n)| format!("{client},{n}")).collect();
    assert_eq!(rows(r#"SELECT client, COUNT(*) FROM "a.log" GROUP BY 1 ORDER BY 1"#), by_client);
    let lines = r#"SELECT replace(line, '"', '''') FROM "a.log" USING LineExtractor ORDER BY 1"#;
    assert_eq!(rows(lines), sorted);
    assert_eq!(rows(&format!("{lines} LIMIT 3 OFFSET 2")), sorted[2..5]);
    let (pairs, busiest) = (hits.values().map(|n| n * n).sum(), *hits.values().max().unwrap());
    for (expected, script) in [
        (pairs, r#"SELECT COUNT(*) FROM "a.log" a JOIN "a.log" b USING (client)"#),
        (hits.len(), r#"SELECT COUNT(DISTINCT client) FROM "a.log""#),
        (6000, r#"SELECT COUNT(time) FROM (FROM "a.log" UNION ALL FROM "a.log")"#),
        (
            busiest,
            r#"SELECT MAX(n) FROM (SELECT ROW_NUMBER() OVER (PARTITION BY client) n FROM "a.log")"#,
        ),
        (0, r#"SELECT COUNT(*) FROM "a.log" WHERE client NOT IN (SELECT client FROM "a.log")"#),
    ] {
        assert_eq!(rows(script), [expected.to_string()], "{script}");
    }
}

#[test]
fn a_bad_line_is_named_by_its_number_and_a_failed_job_writes_nothing() {
    let swarm = Swarm::up(3, &["extent_size=16KiB"]);
    swarm.run(&["append", "/a.log", &example("search.log")]).ok();
    swarm.feed(&["append", "/a.log"], "not a hit\n").ok();
    let skipping = swarm.run(&["sql", r#"SELECT COUNT(*) AS n FROM "a.log""#, "--json"]);
    assert!(skipping.stderr.contains("skipped 1 line of /a.log\n  line 3001:"), "{skipping:?}");
    assert_eq!(skipping.json()["n"], 3000);
    let failing = r#"SELECT * FROM "a.log" USING LogExtractor(on_error = 'fail'); OUTPUT TO "out""#;
    swarm.run(&["sql", failing]).fails(1, "/a.log, line 3001");
    assert_eq!(swarm.run(&["ls"]).ok(), "/a.log\n");
}
