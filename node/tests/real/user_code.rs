use dunlin::{Peer, Row, Script, Value, arrow::util::pretty::pretty_format_batches};

use crate::harness::{Swarm, eventually};

/// 2,000 rows over many extents: `n`, and `k` as its last digit, which for 0 is NULL.
fn numbers(settings: &[&str]) -> Swarm {
    let swarm = Swarm::up(3, &[&["extent_size=4KiB"], settings].concat());
    swarm.sql("SELECT n, nullif(n % 10, 0) AS k FROM generate_series(1, 2000) t(n); OUTPUT TO 'n.csv'").ok();
    swarm
}

#[test]
fn lua_of_every_kind_gives_what_sql_gives() {
    let swarm = numbers(&[]);
    let lua = "#LUA
        function parse(line, emit) for word in line:gmatch('%d+') do emit({word}) end end
        function double(row, emit) row.N = 2 * row.N; emit(row) end
        function top(key, rows, emit) emit({k = key.k, n = rows().n}) end
        function sides(key, left, right, emit)
            local counts = {0, 0}
            for _ in right do counts[2] += 1 end
            for _ in left do counts[1] += 1 end
            emit({k = key.k, l = counts[1], r = counts[2]})
        end
        function show(row) if row.k then return row.k .. ':' .. row.n end end
        function digits(n) local all = {} for d in tostring(n):gmatch('.') do table.insert(all, d) end return all end
        #ENDLUA";
    let rows = |script: &str| swarm.rows(&format!("t = FROM 'n.csv'; {script}; {lua}"));
    assert_eq!(
        rows("e = EXTRACT x:long FROM 'n.csv' USING parse; SELECT SUM(x) FROM e"),
        rows("SELECT SUM(n) + SUM(k) FROM t")
    );
    assert_eq!(rows("p = PROCESS t USING double; SELECT SUM(n), COUNT(k) FROM p"), "4002000,1800");
    assert_eq!(
        rows("r = REDUCE t PRESORT n DESC ON k USING top; SELECT k, n FROM r ORDER BY k"),
        rows("SELECT k, MAX(n) FROM t GROUP BY k ORDER BY k")
    );
    assert_eq!(rows("REDUCE t ALL PRESORT n DESC USING top PRODUCE k:int, n:int"), ",2000");
    let combine = "u = VALUES (1), (1), (77), (NULL); c = COMBINE t WITH u ON u.column1 = t.k USING sides PRODUCE k:long, l:long, r:long";
    assert_eq!(
        rows(&format!("{combine}; FROM c WHERE k IS NULL OR k NOT BETWEEN 3 AND 9 ORDER BY k, l")),
        "1,200,2;2,200,0;77,0,1;,0,1;,200,0"
    );
    assert_eq!(
        rows(
            "CREATE FUNCTION digits(long) RETURNS int[] USING LUA; SELECT COUNT(*) FROM t WHERE digits(n)[1] = 9"
        ),
        "111"
    );
    assert_eq!(rows(r#"PROCESS (SELECT 1 AS N, NULL::INT AS "a", 5 AS "A") USING double"#), "2,,5");
    rows("FROM t WHERE n BETWEEN 9 AND 11 ORDER BY n; OUTPUT TO 'shown' USING show");
    assert_eq!(swarm.run(&["cat", "shown"]).ok(), "9:9\n1:11\n");
}

#[test]
fn lua_that_goes_wrong_fails_its_job_with_its_line_and_row_and_leaves_the_nodes_well() {
    let swarm = numbers(&[]);
    for (body, cause) in [
        ("error('no')", "line 4: no\n  on the row {n = 1234, k = 4}"),
        ("while true do pcall(function() while true do end end) end", "ran for more than 200ms"),
        ("string.rep('a', 99):match(string.rep('a*', 40) .. 'b')", "ran for more than 200ms"),
        ("local all = {} for i = 1, 1e9 do all[i] = string.rep('x', 1e6) .. i end", "of memory"),
        ("local function f() return 1 + f() end f()", "stack overflow"),
        ("local t = {} t.n = t emit(t)", "holds itself"),
        ("pcall(emit, {m = 1})", "there is no column `m`"),
        ("emit({n = 1.5})", "line 4: in column `n`, `1.5e0` is no long"),
        ("error(tostring(io or os or require or loadstring or getfenv or debug))", "line 4: nil"),
    ] {
        // The others must not meet the clock first, however busy the machine is.
        let timeout = if cause.contains("200ms") { "200ms" } else { "1m" };
        let script = format!(
            "PROCESS 'n.csv' USING f(timeout = '{timeout}', memory = '8MiB');\n#LUA\nfunction f(row, emit) if row.n == 1234 then\n{body} end end #ENDLUA"
        );
        swarm.sql(&script).fails(1, cause);
    }
    let parse = "#LUA function f(line, emit) emit({1}) assert(line ~= '1234,4', 'no') end #ENDLUA";
    swarm
        .sql(&format!("EXTRACT x:int FROM 'n.csv' USING f; {parse}"))
        .fails(1, "/n.csv, line 1235: the extractor `f` of line 1 failed");
    assert_eq!(swarm.rows(&format!("e = EXTRACT x:int FROM 'n.csv' USING f(on_error = 'skip'); SELECT SUM(x) FROM e; {parse}")), "2000");
    assert_eq!(swarm.run(&["status", "--json"]).json()["healthy"], true);
}

#[test]
fn a_program_is_a_vertex_and_one_that_crashes_or_hangs_fails_its_job_and_is_ended() {
    let swarm = numbers(&["allow_programs=true"]);
    swarm.put("code/only.sh", "grep \"$1\" || true\n");
    let totals = |using: &str| {
        swarm.sql(&format!("p = PROCESS 'n.csv' USING PROGRAM({using}) PRODUCE n:long; SELECT COUNT(*), SUM(n) FROM p"))
    };
    assert!(
        totals("'sh only.sh null', resource = 'code/only.sh'").ok().ends_with("\n200,201000\n")
    );
    assert!(totals("'cat', format = 'arrow'").ok().ends_with("\n2000,2001000\n"));
    totals("'echo {; echo oops >&2; exit 3'").fails(1, "exit code 3\n  oops");
    totals("'kill -SEGV $$'").fails(1, "signal 11");
    totals("'echo hello'").fails(1, "no row: it is not a JSON object: hello");
    for value in ["X'00ff'", "'NaN'::DOUBLE", "['inf'::DOUBLE]"] {
        swarm
            .sql(&format!("a = SELECT {value} AS x; PROCESS a USING PROGRAM('cat')"))
            .fails(1, "JSON cannot carry");
    }
    swarm
        .sql("PROCESS 'n.csv' USING PROGRAM('cat', format = 'arrow') PRODUCE n:timestamp")
        .fails(1, "`n` is a number");
    let pids = swarm.path("pids");
    eventually("it has had a child before its time ran out", || {
        totals(&format!("'sleep 600 & echo $! >> {}; wait', timeout = '500ms'", pids.display()))
            .fails(1, "neither read nor written");
        pids.exists()
    });
    let is_alive = |pid: &str| {
        std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.starts_with(b"sleep"))
    };
    eventually("its children have ended", || {
        !std::fs::read_to_string(&pids).unwrap().lines().any(is_alive)
    });
    assert_eq!(swarm.rows("SELECT COUNT(*) FROM 'n.csv'"), "2000");
}

#[tokio::test(flavor = "multi_thread")]
async fn rust_code_of_every_kind_runs_on_the_nodes_that_have_it() {
    let folder = tempfile::tempdir().unwrap();
    let plain = Peer::builder()
        .dir(folder.path().join("a"))
        .init()
        .set("extent_size", "4KiB")
        .start()
        .await
        .unwrap();
    let builder = Peer::builder()
        .extractor("words", |line, emit| {
            line.split(' ').for_each(|word| emit(Row::default().with("word", word)));
            Ok(())
        })
        .processor("picky", |row, emit| {
            assert!(row["word"].as_str() != Some("bad"), "not that word");
            emit(row.clone());
            Ok(())
        })
        .reducer("count", |key, rows, emit| {
            emit(key.clone().with("n", rows.count() as i64));
            Ok(())
        })
        .combiner("pair", |key, left, right, emit| {
            let total = left.chain(right).filter_map(|row| row["n"].as_i64()).sum::<i64>();
            emit(key.clone().with("n", total));
            Ok(())
        })
        .outputter("show", |row| Ok(format!("{}={}", row["word"], row["n"])))
        .function("shout", |values| Ok(Value::from(values[0].as_str().map(str::to_uppercase))));
    let _able = builder
        .dir(folder.path().join("b"))
        .join(plain.address())
        .secret(plain.secret())
        .start()
        .await
        .unwrap();
    plain.status().await.unwrap();
    plain.files().put("text", "to be or not to be\n".repeat(1000)).await.unwrap();

    let script = "EXTRACT word:string FROM 'text' USING Words; OUTPUT TO 'words';
        kept = PROCESS USING picky;
        counts = REDUCE kept ON word USING count PRODUCE word:string, n:long;
        twice = COMBINE counts WITH counts AS again ON word USING pair PRODUCE word:string, n:long;
        CREATE FUNCTION shout(string) RETURNS string USING RUST;
        SELECT shout(word) AS word, n FROM twice WHERE n > @least ORDER BY 1; OUTPUT TO 'out' USING show;";
    let batches = plain
        .run(Script::new(format!("DECLARE least long; {script}")).param("least", 2000))
        .await
        .unwrap()
        .collect()
        .await
        .unwrap();
    assert_eq!(
        plain.files().read("out").await.unwrap(),
        "BE=4000\nTO=4000\n",
        "{}",
        pretty_format_batches(&batches).unwrap()
    );

    let script = Script::new("PROCESS t USING picky").after(["t = SELECT 'bad' AS word"]);
    let error = plain.run(script).await.unwrap().collect().await.unwrap_err().to_string();
    assert!(error.ends_with("it panicked: not that word\n  on the row {word = bad}"), "{error}");
}
