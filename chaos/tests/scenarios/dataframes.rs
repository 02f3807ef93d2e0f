//! Dataframes and the catalog, on real peers in this process.

use std::time::Duration;

use anyhow::{Result, bail};
use dunlin::{ErrorKind, Peer};
use dunlin_chaos::sql::Peers;
use futures::{TryStreamExt, future::try_join_all};
use serde::{Deserialize, Serialize};

use crate::sql::{report, rows};

const ACCOUNTS: &str = "CREATE MUTABLE DATAFRAME accounts (id BIGINT PRIMARY KEY, balance BIGINT NOT NULL DEFAULT 0, tags VARCHAR[])";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Account {
    id: i64,
    balance: i64,
    tags: Option<Vec<String>>,
}

pub async fn refusal(peer: &Peer, script: &str) -> String {
    rows(peer, script).await.expect_err(script).to_string()
}

pub async fn files_in(peer: &Peer, folder: &str) -> Result<usize> {
    Ok(peer.files().walk(folder).try_collect::<Vec<_>>().await?.len())
}

pub async fn eventually(what: &str, holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
    for _ in 0..1200 {
        if holds().await? {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    bail!("it never happened that {what}")
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_input_is_named_and_changes_nothing() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    let others = "CREATE TABLE other (id INT PRIMARY KEY, s {a INT}); CREATE DATAFRAME frozen AS SELECT 1 AS n";
    rows(peer, &format!("{ACCOUNTS}; INSERT INTO accounts (id) VALUES (1), (2); {others}")).await?;
    let state = "SELECT * FROM accounts, frozen, (SELECT count(*) FROM other), (SELECT count(*) AS t FROM catalog.triples) ORDER BY id";
    let before = rows(peer, state).await?;
    for (script, cause) in [
        (
            "INSERT INTO accounts (id) VALUES (3), (2)",
            "duplicate key in `accounts`: it has a row with id = 2",
        ),
        ("UPSERT INTO accounts (id) VALUES (3), (3)", "several rows with id = 3"),
        ("UPDATE accounts SET id = 2 WHERE id = 1", "duplicate key"),
        ("INSERT INTO accounts (id) VALUES (3), (NULL)", "the key `id` cannot be NULL"),
        ("INSERT INTO accounts (balance) VALUES (3)", "the key `id` cannot be NULL"),
        ("UPDATE accounts SET balance = nullif(id, 2)", "`balance` cannot be NULL"),
        ("INSERT INTO accounts (id) VALUES ('3'), ('x')", "`id` is of type long, which `x` is not"),
        ("UPDATE accounts SET balance = 1.5", "which `1.5` is not"),
        ("INSERT INTO other (id) VALUES (3000000000)", "which `3000000000` is not"),
        (
            "UPDATE accounts SET tags = 'a' WHERE id = 1",
            "`tags` is of type string[], and takes no string",
        ),
        ("INSERT INTO other VALUES (1, {a: 1, b: 2})", "takes no {a:long, b:long}"),
        ("INSERT INTO accounts VALUES (3, 4)", "each row has 2 values, for the 3 columns"),
        ("INSERT INTO accounts (id, balanse) VALUES (3, 4)", "did you mean `balance`?"),
        ("DELETE FROM acounts", "did you mean `accounts`?"),
        (
            "UPDATE accounts SET balance = v FROM (VALUES (1), (2)) t(v)",
            "several new rows for id = 1",
        ),
        ("CREATE DATAFRAME ACCOUNTS AS SELECT 1", "there is a table `ACCOUNTS` already"),
        ("CREATE MUTABLE DATAFRAME m (a INT)", "needs a PRIMARY KEY"),
        ("CREATE MUTABLE DATAFRAME m (a DOUBLE PRIMARY KEY)", "cannot be a key"),
        ("CREATE MUTABLE DATAFRAME m (a INT PRIMARY KEY, A INT)", "named twice"),
        (
            "CREATE MUTABLE DATAFRAME m PRIMARY KEY (a) AS SELECT value % 9 AS a FROM range(10)",
            "duplicate key",
        ),
        ("CREATE DATAFRAME d AS SELECT 1 / value FROM range(2)", "by zero"),
        ("ALTER TABLE accounts ADD COLUMN Balance INT", "already"),
        ("ALTER TABLE accounts ADD COLUMN n INT NOT NULL", "needs a DEFAULT"),
        ("ALTER TABLE accounts ADD COLUMN t TIMESTAMP DEFAULT now()", "a DEFAULT is a constant"),
        ("INSERT INTO frozen VALUES (2)", "`frozen` is an immutable dataframe"),
        ("UPDATE frozen SET n = 2", "immutable"),
        ("DELETE FROM frozen", "immutable"),
        ("ALTER DATAFRAME frozen ADD COLUMN m INT", "immutable"),
        ("DROP DATASET frozen", "DROP DATAFRAME drops it"),
        (
            "BEGIN; DELETE FROM accounts; INSERT INTO other (id) VALUES (1); COMMIT",
            "changes one dataframe only",
        ),
        ("BEGIN; DELETE FROM accounts; SELECT 1 / 0; COMMIT", "by zero"),
        ("DELETE FROM accounts; BEGIN; DELETE FROM other", "has no COMMIT"),
        ("DELETE FROM accounts; COMMIT", "no transaction has begun"),
        ("BEGIN; DELETE FROM accounts; DROP TABLE other; COMMIT", "only reads and changes rows"),
        ("DELETE FROM accounts; SELEC 1", "expected a statement"),
        ("DELETE FROM accounts WHER id = 1", "expected WHERE"),
        ("DELETE FROM catalog.triples", "that Dunlin keeps itself"),
        (
            "INSERT INTO catalog.triples VALUES ('a', 'b', 'c'), ('nameof', 'x', 'y')",
            "that Dunlin keeps itself",
        ),
        ("INSERT INTO catalog.triples VALUES ('a', 'b', NULL)", "`object2` cannot be NULL"),
    ] {
        let error = refusal(peer, script).await;
        assert!(error.contains(cause), "{script}: {error}");
    }
    let misspelled =
        dunlin::Script::new("DECLARE least = 0; DELETE FROM accounts WHERE id > @least")
            .param("laest", 9);
    assert!(peer.run(misspelled).await.is_err());
    assert_eq!(rows(peer, state).await?, before);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_by_key_take_no_job_and_are_never_stale() -> Result<()> {
    let swarm = Peers::start(3, &[]).await?;
    let [one, other] = [&swarm.nodes[0], &swarm.nodes[1]];
    let (accounts, mut account) =
        (other.dataframe("Accounts"), Account { id: 7, balance: 1, tags: Some(vec!["a".into()]) });
    assert_eq!(accounts.put(&account).await.unwrap_err().kind(), ErrorKind::NotFound);
    rows(one, ACCOUNTS).await?;
    accounts.put(&account).await?;
    assert_eq!(rows(one, "UPDATE accounts SET balance = balance + 1 WHERE id = 7; INSERT INTO accounts (id) VALUES (8)").await?, "2");
    account.balance += 1;
    assert_eq!(accounts.get(7).await?.as_ref(), Some(&account));
    accounts.delete(8).await?;
    assert_eq!(
        rows(one, "SELECT sum(balance), count(*) FROM public.accounts WHERE id IN (7, 8, 7)")
            .await?,
        "2,1"
    );
    assert_eq!(
        accounts.put(&serde_json::json!({ "id": 1, "blance": 2 })).await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
    assert_eq!(accounts.get::<Account>("x").await.unwrap_err().kind(), ErrorKind::Invalid);

    // Each remembers a definition that the other has outdated.
    rows(one, "ALTER DATAFRAME accounts ADD COLUMN owner VARCHAR DEFAULT 'ops'").await?;
    assert_eq!(rows(other, "SELECT owner FROM accounts WHERE id = 7").await?, "ops");
    rows(one, "DROP DATAFRAME accounts; CREATE TABLE accounts (id VARCHAR, n INT, day DATE, PRIMARY KEY (id, n))").await?;
    accounts.put(&serde_json::json!({ "id": "x", "n": 1, "day": "2026-01-31" })).await?;
    assert_eq!(rows(one, "FROM accounts WHERE id = 'x' AND n = 1").await?, "x,1,2026-01-31");
    tokio::spawn(async move { accounts.delete(("x", 1)).await }).await??;
    assert_eq!(rows(one, "DELETE FROM accounts WHERE id = 'x' AND n = 1").await?, "0");
    assert!(one.jobs().list(9).await?.is_empty());
    rows(one, "DROP TABLE accounts").await?;
    assert!(refusal(other, "DESCRIBE accounts").await.contains("there is no table"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn rivals_lose_no_update_and_make_no_write_skew() -> Result<()> {
    let swarm = Peers::start(3, &[]).await?;
    let peer = &swarm.nodes[0];
    rows(peer, &format!("{ACCOUNTS}; INSERT INTO accounts (id) VALUES (0)")).await?;
    let count_up = async |peer: &Peer| {
        for _ in 0..20 {
            rows(peer, "UPDATE accounts SET balance = balance + 1 WHERE id = 0").await?;
        }
        // Each sees all rows before its own, or it would take a key that another has.
        rows(peer, "UPSERT INTO accounts (id) SELECT max(id) + 1 FROM accounts").await
    };
    try_join_all(swarm.nodes.iter().chain(&swarm.nodes).map(count_up)).await?;
    assert_eq!(rows(peer, "SELECT sum(balance), max(id) FROM accounts").await?, "120,6");

    // One that always loses gives up, and has changed nothing.
    let lose = async |seconds: u64| -> dunlin::Result<()> {
        let hasty = Peer::builder()
            .join(peer.address())
            .secret(peer.secret())
            .timeout(Duration::from_secs(seconds))
            .start()
            .await?;
        let overtaken = |mut own: dunlin::Transaction| async move {
            own.get::<Account>(0).await?;
            peer.dataframe("accounts").put(&Account { id: 0, balance: 5, tags: None }).await?;
            own.delete(1)
        };
        hasty.dataframe("accounts").transact(overtaken).await
    };
    // The timeout bounds each call too, and on a busy machine one of those may run out first.
    let mut error = lose(2).await.unwrap_err();
    for seconds in [8, 32] {
        if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Unknown) {
            error = lose(seconds).await.unwrap_err();
        }
    }
    assert_eq!(error.kind(), ErrorKind::ConditionFailed, "{error}");
    assert_eq!(rows(peer, "SELECT count(*) FROM accounts").await?, "7");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn statements_larger_than_a_keeper_takes_land_whole_and_their_space_comes_back() -> Result<()>
{
    let swarm = Peers::start(3, &[("extent_size", "256KiB"), ("gc_after", "5s")]).await?;
    let (peer, state) = (&swarm.nodes[0], "SELECT count(*), sum(n), min(id) FROM t");
    let wide = |range| {
        format!(
            "SELECT value AS id, 1 AS n, repeat(md5(value::VARCHAR), 12) AS pad FROM range({range})"
        )
    };
    rows(peer, &format!("CREATE MUTABLE DATAFRAME t PRIMARY KEY (id) AS {}", wide("0, 40000, 2")))
        .await?;
    rows(peer, "UPDATE t SET n = 5 WHERE id = 39998; DELETE FROM t WHERE id = 0").await?;
    assert!(
        refusal(
            peer,
            &format!("INSERT INTO t {} UNION ALL {}", wide("1, 40000, 2"), wide("39998, 39999"))
        )
        .await
        .contains("id = 39998")
    );
    assert_eq!(rows(peer, state).await?, "19999,20003,2");
    assert_eq!(
        rows(
            peer,
            &format!(
                "INSERT INTO t {}; UPDATE t SET n = n + 1 WHERE id > 19999",
                wide("1, 40000, 2")
            )
        )
        .await?,
        "40000"
    );
    assert_eq!(rows(&swarm.nodes[1], state).await?, "39999,60003,1");
    assert_eq!(
        rows(&swarm.nodes[2], "SELECT n FROM t WHERE id IN (0, 1, 39998) ORDER BY id").await?,
        "1;6"
    );

    rows(peer, "DELETE FROM t WHERE id > 1").await?;
    let (segments, log) = ("/.dunlin/segments", "/.dunlin/tables/t");
    let is_tidy = async || {
        Ok(files_in(peer, segments).await? == 1 && peer.files().read(log).await?.is_empty())
    };
    eventually("compaction left one segment and no log", is_tidy).await?;
    assert_eq!(rows(peer, &format!("{state}; DROP DATAFRAME t")).await?, "1,1,1");
    eventually("the segments went", async || Ok(files_in(peer, segments).await? == 0)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compaction_that_fails_leaves_no_segment() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    // The default leaves the label no room for a segment's first key.
    let script = format!(
        "CREATE TABLE t (k VARCHAR PRIMARY KEY, v VARCHAR DEFAULT '{}'); INSERT INTO t VALUES ('{}', 'v')",
        "v".repeat((768 << 10) - 1000),
        "k".repeat(1000)
    );
    rows(peer, &script).await?;
    let error = refusal(peer, "COMPACT t").await;
    assert!(error.contains("label is at most"), "{error}");
    assert_eq!(files_in(peer, "/.dunlin/segments").await?, 0);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_after_with_hides_a_table_only_once_it_is_defined() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    rows(peer, "CREATE TABLE t (n BIGINT PRIMARY KEY); INSERT INTO t VALUES (1)").await?;
    let own =
        "WITH t AS (SELECT n + 1 AS n FROM t), u AS (SELECT n * 10 AS n FROM t) SELECT n FROM u";
    assert_eq!(rows(peer, own).await?, "20");
    let later = "WITH u AS (SELECT n FROM t), t AS (SELECT 5 AS m) SELECT n, m FROM u, t";
    assert_eq!(rows(peer, later).await?, "1,5");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scripts_own_function_wins_over_one_that_is_built_in() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    peer.files().put("/a.txt", "abc\n").await?;
    let script = "#LUA
        function LineExtractor(line, emit) emit({line = line:upper()}) end
        function CsvOutputter(row) return row.line .. '!' end
        #ENDLUA
        CREATE DATASET loud (line VARCHAR) FROM '/a.txt' USING LineExtractor;
        FROM loud; OUTPUT TO '/b.txt' USING CsvOutputter";
    peer.run(script).await?.wait().await?;
    assert_eq!(peer.files().read("/b.txt").await?, "ABC!\n");
    assert_eq!(rows(peer, "FROM loud").await?, "ABC");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_with_a_prefix_is_replaced_by_the_statement_that_made_it() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    let create = |prefix: &str| {
        format!("CREATE OR REPLACE QUERY q WITH (prefix = '{prefix}') AS SELECT n FROM s")
    };
    rows(peer, &format!("CREATE STREAM s (n BIGINT) TIME n; {}", create("/a"))).await?;
    rows(peer, &create("/a")).await?;
    let error = refusal(peer, &create("/b")).await;
    assert!(error.contains("keeps its prefix"), "{error}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn statements_take_effect_in_their_order() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    let script = "INSERT INTO accounts (id) VALUES (1), (2); all = FROM accounts; OUTPUT all TO '/before.json';
        DELETE FROM accounts WHERE id = 1; CREATE DATASET old FROM '/before.json'; CREATE DATAFRAME kept AS FROM all;
        SELECT (SELECT count(*) FROM old), (SELECT count(*) FROM kept) AS k; DELETE FROM accounts";
    assert_eq!(rows(peer, &format!("{ACCOUNTS}; {script}")).await?, "2,1");
    let view = "x = FROM accounts; ALTER TABLE accounts ADD c INT; UPSERT INTO accounts (id) VALUES (1), (2);
        BEGIN; SELECT count(*) FROM x; UPDATE accounts SET c = 1 WHERE id = 1; COMMIT";
    assert_eq!(rows(peer, view).await?, "2");
    let any = "DELETE FROM accounts WHERE id IN (1, 2) AND id <= ANY (SELECT id FROM accounts WHERE id = 2)";
    assert_eq!(rows(peer, any).await?, "2");
    let copy = "SELECT 1 AS id; OUTPUT TO '/before.json'; COPY public.old INTO copied; SELECT count(*) FROM copied";
    assert_eq!(rows(peer, copy).await?, "1");
    // A shell's earlier scripts give names, and are not run again.
    let again = dunlin::Script::new("OUTPUT TO '/n.csv'")
        .after(["INSERT INTO accounts (id) VALUES (9); SELECT count(*) AS n FROM accounts"]);
    peer.run(again).await?.wait().await?;
    assert_eq!(peer.files().read("/n.csv").await?, "n\n0\n");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partitioned_dataframe_is_pruned_and_joined_in_place() -> Result<()> {
    let swarm = Peers::start(4, &[("extent_size", "16KiB")]).await?;
    let peer = &swarm.nodes[0];
    let source = "SELECT nullif('day ' || (value % 12), 'day 0') AS day, value AS id, [value, 1] AS l, {x: {y: value}} AS s, MAP {'k': value} AS m FROM range(6000)";
    let copies = "COPY a INTO b; CREATE DATAFRAME plain AS FROM a; SELECT day, id FROM a; OUTPUT TO '/h.csv' PARTITION BY (day)";
    rows(peer, &format!("CREATE DATAFRAME a PARTITION BY (day) AS {source}; {copies}; CREATE DATASET h FROM '/h.csv' PARTITION BY (day)")).await?;
    assert_eq!(
        rows(peer, "SELECT l[1], [s][1].X.y, m['k'], day FROM b WHERE id = 13").await?,
        "13,13,13,day 1"
    );
    let read = async |script| report(peer, script).await.map(|it| it.bytes_local + it.bytes_remote);
    assert!(
        5 * read("SELECT sum(id) FROM a WHERE upper(day) = 'DAY 3'").await?
            < read("SELECT sum(id), max(day) FROM a").await?
    );

    for (query, is_in_place) in [
        ("SELECT day, count(*), sum(id) FROM A GROUP BY day", true),
        ("SELECT day, id % 2, count(*) FROM A GROUP BY 1, 2", true),
        ("SELECT day, sum(id) FROM H GROUP BY day", true),
        (
            "SELECT x.day, count(*) FROM A x JOIN B y ON x.day = y.day WHERE x.id < 30 GROUP BY 1",
            true,
        ),
        ("SELECT x.id, y.l[1] FROM A x LEFT JOIN B y ON x.id = y.id AND x.day = y.day", true),
        (
            "SELECT x.id FROM A x JOIN B y USING (id, day) JOIN A z ON z.id = y.id AND z.day = y.day",
            true,
        ),
        ("SELECT id, rank() OVER (PARTITION BY day ORDER BY id) FROM A", true),
        (
            "SELECT x.id, p.id AS other FROM A x JOIN B y USING (id, day) FULL JOIN plain p ON p.id = x.id AND p.day = x.day",
            false,
        ),
        (
            "SELECT x.day, p.id FROM A x FULL JOIN plain p ON x.day = p.day AND x.id = p.id + 12",
            false,
        ),
        (
            "SELECT p.id, n FROM (SELECT day, count(*) n FROM A GROUP BY 1) x FULL JOIN plain p USING (day)",
            false,
        ),
        (
            "SELECT day, count(*) FROM (SELECT day FROM A UNION ALL SELECT day FROM plain) GROUP BY 1",
            false,
        ),
    ] {
        let sorted = async |query: String| {
            rows(peer, &query).await.map(|it| {
                std::collections::BinaryHeap::from_iter(it.split(';').map(String::from))
                    .into_sorted_vec()
            })
        };
        let unpartitioned = [" A", " B", " H"].iter().fold(query.to_owned(), |query, name| {
            query
                .replace(&format!("FROM{name}"), "FROM plain")
                .replace(&format!("JOIN{name}"), "JOIN plain")
        });
        assert_eq!(sorted(query.into()).await?, sorted(unpartitioned.clone()).await?, "{query}");
        let (own, other) = (report(peer, query).await?, report(peer, &unpartitioned).await?);
        assert!(
            !is_in_place
                || own.stages.len() == 1
                    && own.bytes_shuffled == 0
                    && own.stages[0].width > 1
                    && other.stages.len() > 1,
            "{query}: {own:?}"
        );
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recursive_query_finds_every_source_of_a_dataframe_made_in_three_steps() -> Result<()> {
    let swarm = Peers::start(3, &[("gc_after", "5s")]).await?;
    let peer = &swarm.nodes[0];
    for path in ["/in/a.csv", "/rates.csv", "/unused.csv"] {
        peer.files().put(path, "id\n1\n").await?;
    }
    for script in [
        "CREATE DATASET raw FROM '/in/*.csv'; CREATE TABLE notes (id BIGINT PRIMARY KEY); INSERT INTO notes FROM '/rates.csv'",
        "CREATE DATAFRAME first AS FROM raw; FROM '/unused.csv'; OUTPUT TO '/aside.csv'",
        "joined = SELECT id FROM first JOIN notes USING (id); OUTPUT joined TO '/second.parquet'",
        "CREATE DATAFRAME third AS FROM '/second.parquet'; DROP DATAFRAME first",
    ] {
        rows(peer, script).await?;
    }
    let sources = "WITH RECURSIVE sources(id) AS (
            SELECT object2 FROM catalog.triples WHERE relation = 'NameOf' AND object1 = 'third'
            UNION SELECT t.object2 FROM catalog.triples t JOIN sources s ON t.object1 = s.id
            WHERE t.relation IN ('DerivedFrom', 'Location') AND t.object2 NOT LIKE '/.dunlin/%')
        SELECT coalesce(n.object1, id) AS source FROM sources
        LEFT JOIN catalog.triples n ON n.object2 = id AND n.relation IN ('NameOf', 'FormerNameOf') ORDER BY 1";
    let all = "/in/*.csv;/rates.csv;/second.parquet;first;notes;raw;third";
    assert_eq!(rows(&swarm.nodes[1], sources).await?, all);

    peer.files().remove("/aside.csv").await?;
    peer.files().remove("/second.parquet").await?;
    let aside = "SELECT count(*) FROM catalog.triples WHERE object1 = '/aside.csv'";
    eventually("lineage that nothing needs went", async || Ok(rows(peer, aside).await? == "0"))
        .await?;
    assert_eq!(rows(peer, sources).await?, all);

    let own = "SELECT object2 FROM catalog.triples WHERE relation = 'Owner'";
    rows(peer, "INSERT INTO catalog.triples VALUES ('Owner', 'third', 'ops'), ('Owner', 'raw', 'web'), ('Owner', 'raw', 'web')").await?;
    assert_eq!(
        rows(&swarm.nodes[2], &format!("DELETE FROM catalog.triples WHERE object2 = 'ops'; {own}"))
            .await?,
        "web"
    );
    assert_eq!(
        rows(peer, "SELECT table_name, table_kind FROM information_schema.tables").await?,
        "notes,mutable dataframe;raw,dataset;third,dataframe"
    );
    Ok(())
}
