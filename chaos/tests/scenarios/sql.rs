//! SQL on real peers in this process.

use anyhow::{Context, Result};
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use dunlin::{JobReport, Peer};
use dunlin_chaos::sql::{Peers, Rows, compare, tpch};

/// The last query's rows, as `a,b;c,d`.
pub async fn rows(peer: &Peer, script: &str) -> Result<String> {
    let Rows(rows) = Rows::query(peer, script).await?;
    Ok(rows.iter().map(|row| row.join(",")).collect::<Vec<_>>().join(";"))
}

pub async fn report(peer: &Peer, script: &str) -> Result<JobReport> {
    Ok(peer.run(script).await?.wait().await?.report().context("it ran no job")?.clone())
}

/// Writes `columns` of the numbers `n` from 1 to `count`.
async fn numbers(peer: &Peer, path: &str, columns: &str, count: usize) -> Result<JobReport> {
    report(
        peer,
        &format!(
            "SELECT {columns} FROM generate_series(1, {count}) t(n) ORDER BY n; OUTPUT TO '{path}'"
        ),
    )
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn made_up_queries_give_what_a_single_datafusion_gives() -> Result<()> {
    let tally = compare(0..140).await?;
    assert!(tally.differences.is_empty(), "{}", tally.differences.join("\n\n"));
    assert!(tally.same > 125 && tally.with_rows > 70, "{tally}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn tpch_gives_the_rows_and_the_order_of_a_single_datafusion() -> Result<()> {
    const SCALE: f64 = 0.02;
    let (swarm, tables) =
        (Peers::start(5, &[("extent_size", "1MiB")]).await?, tpch::tables(SCALE)?);
    let (peer, single) = (&swarm.nodes[0], tables.reference(None).await?);
    tables.load(peer).await?;
    for number in tpch::NUMBERS {
        let query = tpch::query(number, SCALE);
        let expected = single.run(&query).await?;
        assert!(!expected.0.is_empty(), "query {number} has no rows");
        tpch::check(number, &tables.run(peer, &query).await?, &expected)?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sieve_spares_the_shuffle_and_changes_no_kind_of_join() -> Result<()> {
    let swarm = Peers::start(3, &[("extent_size", "4KiB")]).await?;
    let peer = &swarm.nodes[0];
    for path in ["a.parquet", "b.parquet"] {
        numbers(peer, path, "nullif(n, 2000) k, n v", 6000).await?;
    }
    let (few, all) = ("(SELECT * FROM 'a.parquet' WHERE v % 1000 = 0)", "'b.parquet'");
    let (matched, unmatched) = ("5,5,5", "1,0,0");
    for (left, kind, right, expected, is_sieved) in [
        (few, "", all, matched, true),
        (all, "", few, matched, true),
        (few, "LEFT", all, "6,5,5", true),
        (all, "RIGHT", few, "6,5,5", true),
        (few, "LEFT ANTI", all, unmatched, true),
        (all, "LEFT SEMI", few, matched, true),
        (all, "LEFT", few, "6000,5999,5", false),
        (few, "FULL", all, "6001,5,5999", false),
    ] {
        let other = if kind.contains(' ') { "l" } else { "r" };
        let query = format!(
            "SELECT count(*), count(l.k), count({other}.k) n FROM {left} l {kind} JOIN {right} r ON l.k = r.k"
        );
        assert_eq!(rows(peer, &query).await?, expected, "{query}");
        let stages = report(peer, &query).await?.stages;
        let most_rows = stages.iter().map(|stage| stage.rows).max();
        assert_eq!(most_rows < Some(1000), is_sieved, "{query}: {most_rows:?} rows");
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_and_set_operations_are_right_when_their_sides_lie_on_several_nodes() -> Result<()> {
    let swarm = Peers::start(5, &[("extent_size", "4KiB"), ("slots", "1")]).await?;
    let peer = &swarm.nodes[0];
    let mut views = String::new();
    let twenty = (1..=20).map(|n| n.to_string()).collect::<Vec<_>>().join(" ");
    for (name, values) in [
        ("l", "5 20"),
        ("r", "10 1"),
        ("keys", &twenty),
        ("five", "1 2 3 4 5"),
        ("n", "1 -"),
        ("m", "-"),
    ] {
        for value in values.split(' ') {
            // An extent each, and large enough for a vertex each.
            peer.files().append(name, format!("{value:300}\n")).await?;
        }
        views += &format!(
            "CREATE VIEW {name} AS SELECT TRY_CAST(trim(line) AS INT) x FROM '{name}' USING LineExtractor;"
        );
    }
    let mut files = Vec::new();
    for number in 0..6 {
        peer.files().put(&format!("{number}.txt"), format!("{:50}\n", "row").repeat(7)).await?;
        files.push(format!("FROM '{number}.txt' USING LineExtractor"));
    }
    let union = format!("SELECT count(line) FROM ({})", files.join(" UNION ALL "));
    for (query, expected) in [
        (&union[..], "42"),
        ("SELECT l.x, r.x FROM l LEFT JOIN r ON l.x < r.x ORDER BY 1", "5,10;20,NULL"),
        ("SELECT count(*) FROM keys WHERE x NOT IN (FROM five)", "15"),
        ("SELECT count(*) FROM keys WHERE x NOT IN (FROM five UNION ALL FROM m)", "0"),
        ("FROM n INTERSECT FROM m", "NULL"),
    ] {
        let script = format!("{views}{query}");
        assert_eq!(rows(peer, &script).await?, expected, "{query}");
        assert!(report(peer, &script).await?.stages.iter().any(|stage| stage.width > 1), "{query}");
    }
    let several = rows(peer, &format!("{views}SELECT x FROM l WHERE x = (SELECT x FROM r)")).await;
    assert!(several.unwrap_err().to_string().contains("more than one row"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_that_do_not_fit_in_memory_spill() -> Result<()> {
    let swarm = Peers::start(1, &[("memory", "24MiB")]).await?;
    let peer = &swarm.nodes[0];
    numbers(
        peer,
        "a.parquet",
        "n, CASE WHEN n % 10 = 0 THEN n END k, repeat(CAST(n % 10 AS TEXT), 400) pad",
        60_000,
    )
    .await?;
    for (join, expected) in [
        ("JOIN 'a.parquet' b ON a.n = b.n", "60000,60000"),
        ("FULL JOIN 'a.parquet' b ON a.k = b.k", "114000,6000"),
    ] {
        let query = format!(
            "SELECT count(*), count(*) FILTER (WHERE a.pad = b.pad) FROM 'a.parquet' a {join}"
        );
        assert_eq!(rows(peer, &query).await?, expected);
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sorts_of_several_joins_in_one_vertex_do_not_starve_each_other() -> Result<()> {
    let swarm = Peers::start(1, &[("memory", "24MiB"), ("slots", "1")]).await?;
    let peer = &swarm.nodes[0];
    numbers(peer, "a.parquet", "n, repeat(CAST(n % 10 AS TEXT), 40) pad", 400_000).await?;
    let joins = ["b", "c", "d"].map(|name| format!("JOIN 'a.parquet' {name} ON a.n = {name}.n"));
    let query = format!(
        "SELECT count(*) FROM 'a.parquet' a {} WHERE a.pad || b.pad = c.pad || d.pad",
        joins.join(" ")
    );
    assert_eq!(rows(peer, &query).await?, "400000");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_output_is_written_in_parallel_and_in_order_and_a_query_skips_its_row_groups()
-> Result<()> {
    let swarm = Peers::start(5, &[("extent_size", "16KiB")]).await?;
    let (peer, count) = (&swarm.nodes[0], 200_000);
    assert!(numbers(peer, "a.parquet", "n, n % 7 AS m", count).await?.stages[1].width > 4);
    let file = ParquetRecordBatchReaderBuilder::try_new(peer.files().read("a.parquet").await?)?;
    assert_eq!(file.metadata().file_metadata().num_rows(), count as i64);
    let Rows(read) = Rows::of(&file.build()?.collect::<Result<Vec<_>, _>>()?)?;
    assert!(read.iter().map(|row| row[0].parse::<usize>().unwrap()).eq(1..=count));

    let whole = report(peer, "SELECT m, sum(n) FROM 'a.parquet' GROUP BY m").await?;
    let levels: Vec<_> = whole.stages.iter().map(|stage| stage.width).collect();
    assert!(
        matches!(levels[..], [(32..), 2..=5, 2..=3, _]),
        "by node, and then by zone: {levels:?}"
    );
    let sum = rows(peer, "SELECT sum(n), count(DISTINCT m) FROM 'a.parquet'").await?;
    assert_eq!(sum, format!("{},7", count * (count + 1) / 2));
    let narrow = report(peer, "SELECT m, sum(n) FROM 'a.parquet' WHERE n < 100 GROUP BY m").await?;
    assert!(
        20 * (narrow.bytes_local + narrow.bytes_remote) < whole.bytes_local + whole.bytes_remote
    );

    report(peer, "SELECT n FROM 'a.parquet' ORDER BY n DESC; OUTPUT TO 'a.csv'").await?;
    let expected: String = (1..=count).rev().map(|n| format!("{n}\n")).collect();
    assert!(peer.files().read("a.csv").await? == format!("n\n{expected}"));
    report(
        peer,
        "SELECT n FROM 'a.parquet' WHERE n % 1000 > 1000; OUTPUT TO 'b.csv'; OUTPUT TO 'b.parquet'",
    )
    .await?;
    assert_eq!(peer.files().read("b.csv").await?, "n\n");
    assert_eq!(rows(peer, "SELECT count(n) FROM 'b.parquet'").await?, "0");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_are_reordered_and_small_sides_broadcast_and_explain_shows_it() -> Result<()> {
    let swarm = Peers::start(3, &[("extent_size", "64KiB")]).await?;
    let peer = &swarm.nodes[0];
    numbers(peer, "big.parquet", "n, n % 10 AS k", 20_000).await?;
    numbers(peer, "tiny.parquet", "n", 3).await?;
    let query = "SELECT sum(a.n) FROM 'big.parquet' a JOIN 'big.parquet' b ON a.k = b.k JOIN 'tiny.parquet' c ON b.n = c.n";
    let planned = rows(peer, &format!("EXPLAIN {query}")).await?;
    assert!(planned.find("on=[(n@0, n@0)]").unwrap() < planned.rfind("(k@").unwrap(), "{planned}");
    assert!(planned.contains("whole") && !planned.contains("CPU"), "{planned}");
    let run = rows(peer, &format!("EXPLAIN ANALYZE {query}")).await?;
    assert!(
        run.contains("rows 3,") && run.contains("CPU") && run.contains("1 vertex on "),
        "{run}"
    );
    Ok(())
}
