//! Continuous queries with more work than cores, and sources with little to spare.

use anyhow::Result;
use dunlin::{Peer, PushOptions, WatchOptions};
use dunlin_chaos::sql::{BURN, Peers};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use crate::{
    SECOND,
    dataframes::{eventually, refusal},
    sql::rows,
    streams::{in_time, result, settled},
};

const READINGS: &str = "CREATE STREAM readings (n BIGINT, v BIGINT, note VARCHAR) TIME n KEY n";

fn readings(numbers: std::ops::Range<i64>) -> impl Iterator<Item = Value> {
    numbers.map(|n| json!({ "n": n, "v": n * 37 % 100, "note": "fine" }))
}

async fn explanation(peer: &Peer, query: &str) -> Result<String> {
    rows(peer, &format!("EXPLAIN QUERY {query}")).await
}

async fn until_told(peer: &Peer, query: &str, words: &str) -> Result<()> {
    eventually(words, async || Ok(explanation(peer, query).await?.contains(words))).await
}

/// Pushes so many readings ten times a second, until `goal` is met.
async fn feeding<T>(peer: &Peer, each: i64, goal: impl Future<Output = Result<T>>) -> Result<T> {
    let first = rows(peer, "SELECT position FROM catalog.streams").await?.parse::<i64>()?;
    let (mut pusher, mut goal) =
        (peer.stream("readings").pusher(PushOptions::default()).await?, std::pin::pin!(goal));
    for next in (first..).step_by(each as usize) {
        pusher.push(&pusher.batch(readings(next..next + each))?).await?;
        if let Ok(outcome) = tokio::time::timeout(SECOND / 10, &mut goal).await {
            return outcome;
        }
    }
    goal.await
}

async fn assert_as_a_batch(peer: &Peer, query: &str, sql: &str) -> Result<()> {
    let batch = rows(peer, &format!("{BURN} {sql}")).await?;
    let mut batch = Vec::from_iter(batch.split(';'));
    batch.sort_unstable();
    assert_eq!(result(peer, query).await?, batch.join(";"), "{sql}");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_are_shed_and_then_revised_end_as_in_a_batch_across_a_restart() -> Result<()> {
    let mut swarm = Peers::start(1, &[]).await?;
    let queries = [
        "SELECT n, v FROM readings WHERE v > 10",
        "SELECT v % 3 AS third, SUM(v) AS s, MAX(n) AS last FROM readings GROUP BY 1",
        "SELECT a.n, b.n AS other FROM readings a LEFT JOIN readings b ON a.v = b.n",
        "SELECT COUNT(*) AS groups, SUM(s) AS s FROM q1",
    ];
    // Every event is late, and so shed at first.
    let create = |(number, sql)| {
        format!(
            "CREATE QUERY q{number} WITH (shed = true, max_delay = '1ms', fragments = 2) AS {sql};"
        )
    };
    let script = String::from_iter(queries.iter().enumerate().map(create));
    rows(&swarm.nodes[0], &format!("{READINGS}; {script}")).await?;
    settled(&swarm.nodes[0]).await?;
    let mut dice = StdRng::seed_from_u64(1);
    for step in 0..12 {
        let revision = |_| {
            let (kind, n) = (
                ["replace", "replace", "delete"][dice.random_range(0..3)],
                dice.random_range(0..300 * (step + 1)),
            );
            json!({ "_kind": kind, "n": n, "v": dice.random_range(0..100) })
        };
        let events = readings(300 * step..300 * (step + 1)).chain((0..200).map(revision));
        swarm.nodes[0].stream("readings").push(events).await?;
        if step == 6 {
            swarm.restart(&[0]).await?;
        }
    }
    for (number, sql) in queries.iter().enumerate() {
        until_told(&swarm.nodes[0], &format!("q{number}"), "all that it had shed").await?;
        assert_as_a_batch(&swarm.nodes[0], &format!("q{number}"), sql).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_narrow_link_sheds_the_lowest_scores_and_only_of_a_query_that_allows_it() -> Result<()> {
    let swarm = Peers::start(1, &[("stream_bandwidth", "100kB/s")]).await?;
    let (peer, sql) = (
        &swarm.nodes[0],
        "SELECT n, 100 - v AS confidence, repeat(note, 500) AS text FROM readings",
    );
    let strict = "CREATE QUERY strict AS SELECT COUNT(*) AS n FROM readings";
    rows(
        peer,
        &format!("{READINGS}; {strict}; CREATE QUERY wide WITH (max_delay = '1h') AS {sql}"),
    )
    .await?;
    rows(
        peer,
        "ALTER QUERY wide SET (priority = 2, shed = true, score = 'confidence - _age / 1e6 + 0 / (99 - v)')",
    )
    .await?;
    let has_shed = async || {
        Ok(rows(peer, "SELECT name FROM catalog.queries WHERE shed > 150 AND tentative").await?
            == "wide")
    };
    feeding(peer, 20, eventually("many were shed", has_shed)).await?;

    rows(peer, "PAUSE QUERY wide").await?;
    assert!(explanation(peer, "wide").await?.contains("of its stream_bandwidth"));
    let missing = "SELECT AVG(v) > 55 FROM readings WHERE n NOT IN (SELECT n FROM wide)";
    assert_eq!(rows(peer, missing).await?, "true");
    rows(peer, "RESUME QUERY wide").await?;
    assert_as_a_batch(peer, "wide", sql).await?;
    assert!(!explanation(peer, "strict").await?.contains("shed"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fragment_moves_to_where_there_is_room_and_each_event_comes_out_once() -> Result<()> {
    let swarm = Peers::with_cores(&[0.05, 1.0]).await?;
    let (peer, sql) = (&swarm.nodes[0], "SELECT burn(1000, n) AS n FROM readings");
    let options =
        format!("fragments = 1, shed = true, max_delay = '1h', nodes = '{}'", swarm.id(0));
    rows(peer, &format!("{BURN} {READINGS}; CREATE QUERY costly WITH ({options}) AS {sql}"))
        .await?;
    until_told(peer, "costly", &swarm.id(0)).await?;
    rows(peer, &format!("ALTER QUERY costly SET (nodes = '{}, {}')", swarm.id(0), swarm.id(1)))
        .await?;
    feeding(peer, 20, until_told(peer, "costly", &format!("readings,{},", swarm.id(1)))).await?;

    until_told(peer, "costly", &format!("moves from {} to {}, since", swarm.id(0), swarm.id(1)))
        .await?;
    assert_as_a_batch(peer, "costly", sql).await?;
    let counts = "SELECT q.position - s.position FROM catalog.queries q, catalog.streams s";
    assert_eq!(rows(peer, counts).await?, "0");
    let mut watch = peer.stream("costly").watch(WatchOptions::default()).await?;
    let first = in_time(watch.next()).await??;
    assert!(!first.is_tentative && !explanation(peer, "costly").await?.contains("shed"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn filters_and_joins_change_their_ways_and_not_their_results() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let (peer, picky, guarded, pairs) = (
        &swarm.nodes[0],
        "SELECT n FROM readings WHERE burn(100, v) >= 0 AND burn(0, v) = 7",
        "SELECT n FROM readings WHERE 100 / v > 20 AND burn(20, v) <> 0",
        "SELECT n, name FROM readings LEFT JOIN names USING (v)",
    );
    let script = format!(
        "{BURN} {READINGS}; CREATE MUTABLE DATAFRAME names (v BIGINT PRIMARY KEY, name VARCHAR);
         CREATE QUERY picky AS {picky}; CREATE QUERY guarded AS {guarded}; CREATE QUERY pairs AS {pairs};
         CREATE QUERY urgent WITH (priority = 7) AS SELECT n FROM picky; INSERT INTO names VALUES (1, 'one')"
    );
    rows(peer, &script).await?;
    peer.stream("readings").push(readings(0..7000)).await?;
    until_told(peer, "picky", "tests (burn(0").await?;
    until_told(peer, "picky", "runs at priority 7").await?;
    until_told(peer, "pairs", "left side by its index").await?;
    rows(peer, "INSERT INTO names VALUES (2, 'two'); DELETE FROM readings WHERE n >= 500").await?;
    until_told(peer, "pairs", "left side in memory").await?;
    rows(peer, "UPSERT INTO names VALUES (1, 'uno'), (3, 'three')").await?;
    assert_as_a_batch(peer, "picky", picky).await?;
    assert_as_a_batch(peer, "pairs", pairs).await?;
    assert_as_a_batch(peer, "guarded", "SELECT n FROM readings WHERE v BETWEEN 1 AND 4").await?;
    assert_eq!(rows(peer, "SELECT SUM(skipped) FROM catalog.queries").await?, "0");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_lets_a_side_go_that_its_last_rows_made_too_large() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    let script = format!(
        "{READINGS}; CREATE MUTABLE DATAFRAME names (v BIGINT PRIMARY KEY, name VARCHAR);
         CREATE QUERY pairs AS SELECT n, note, name FROM readings LEFT JOIN names USING (v)"
    );
    rows(peer, &script).await?;
    for n in 0..3 {
        let reading = json!({ "n": n, "v": n, "note": "x".repeat(400_000) });
        peer.stream("readings").push([reading]).await?;
        settled(peer).await?;
    }
    until_told(peer, "pairs", "left side by its index").await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_sends_what_the_queries_of_the_moment_need() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    rows(peer, &format!("{READINGS} WITH (edge = true); CREATE QUERY hot AS SELECT n, v FROM readings WHERE v >= 99")).await?;
    let options = PushOptions::default().edge().id("boiler");
    let mut proxy = peer.stream("readings").pusher(options.clone()).await?;
    let mut push = async |events: Vec<Value>| {
        let pushed = proxy.push(&proxy.batch(events)?).await?;
        anyhow::Ok((pushed.stored, pushed.filtered, pushed.refused))
    };
    assert_eq!(push(readings(0..200).collect()).await?, (2, 198, 0));
    assert_eq!(
        rows(peer, "SELECT n, note IS NULL FROM readings ORDER BY n").await?,
        "27,true;127,true"
    );
    let revisions = [("replace", 27, 5), ("replace", 1, 100), ("delete", 2, 0)];
    let revisions = revisions.map(|(kind, n, v)| json!({ "_kind": kind, "n": n, "v": v }));
    assert_eq!(push(revisions.into()).await?, (2, 1, 0));
    assert_eq!(result(peer, "hot").await?, "1,100;127,99");
    assert!(explanation(peer, "hot").await?.contains("leave out note"));

    rows(peer, "CREATE QUERY notes AS SELECT COUNT(note) AS n FROM readings").await?;
    assert_eq!(push(readings(200..300).collect()).await?, (100, 0, 0));
    assert_eq!(result(peer, "notes").await?, "100");
    rows(peer, "ALTER QUERY notes AS SELECT n FROM readings WHERE v < 2").await?;
    assert_eq!(push(readings(300..400).collect()).await?, (3, 97, 0));
    rows(peer, "DROP QUERY notes").await?;
    assert_eq!(push(readings(400..500).collect()).await?, (1, 99, 0));
    rows(peer, "CREATE TABLE other (n INT PRIMARY KEY); ALTER QUERY hot AS SELECT n FROM other")
        .await?;
    assert_eq!(push(readings(500..509).collect()).await?, (9, 0, 0));

    let mut again = peer.stream("readings").pusher(options).await?;
    assert_eq!(again.push(&again.batch(readings(0..200))?).await?.repeats, 200);
    assert_eq!(
        rows(peer, "SELECT filtered, sampled, progress FROM catalog.streams").await?,
        "395,0,508"
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_samples_while_its_reader_sheds_and_every_event_is_counted() -> Result<()> {
    let swarm = Peers::with_cores(&[0.2]).await?;
    let (peer, sql) = (&swarm.nodes[0], "SELECT burn(2000, n) AS n FROM readings");
    let query = format!("CREATE QUERY costly WITH (shed = true, max_delay = '300ms') AS {sql}");
    rows(peer, &format!("{BURN} {READINGS} WITH (edge = true, min_sample = 0.5); {query}")).await?;
    settled(peer).await?;
    let (mut proxy, mut count) =
        (peer.stream("readings").pusher(PushOptions::default().edge()).await?, 0);
    while proxy.push(&proxy.batch(readings(count..count + 50))?).await?.sampled == 0 {
        count += 50;
        assert!(count < 50_000, "nothing is sampled");
        tokio::time::sleep(SECOND / 10).await;
    }
    let counts =
        "SELECT \"rows\" + sampled, edge LIKE '%since every reader sheds' FROM catalog.streams";
    assert_eq!(rows(peer, counts).await?, format!("{},true", count + 50));
    rows(peer, "ALTER QUERY costly SET (shed = false)").await?;
    assert_eq!(proxy.push(&proxy.batch(readings(-100..0))?).await?.stored, 100);
    assert_as_a_batch(peer, "costly", "SELECT n FROM readings").await
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_settings_are_named() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    rows(peer, &format!("{READINGS}; CREATE QUERY q WITH (score = 'v') AS SELECT n FROM readings"))
        .await?;
    for (setting, cause) in [
        ("priority = 101", "from 0 to 100"),
        ("shed = 'often'", "true"),
        ("score = 'price'", "has _age, n, v, note"),
        ("score = 'note'", "it is no number"),
        ("score = 'SUM(v)'", "cannot be a score"),
        ("score = 'v +'", "cannot be a score"),
        ("score = 'v; DROP STREAM readings'", "cannot be a score"),
        ("nodes = '0123456789abcdef'", "ids of nodes"),
    ] {
        let error = refusal(peer, &format!("ALTER QUERY q SET ({setting})")).await;
        assert!(error.contains(cause), "{setting}: {error}");
    }
    let error = refusal(peer, "CREATE STREAM s (n BIGINT) TIME n WITH (min_sample = 0.5)").await;
    assert!(error.contains("edge = true"), "{error}");
    let error = peer.stream("readings").pusher(PushOptions::default().edge()).await.unwrap_err();
    assert!(error.to_string().contains("WITH (edge = true)"), "{error}");
    assert_eq!(
        rows(peer, "SELECT priority, may_shed, score FROM catalog.queries").await?,
        "1,false,v"
    );
    Ok(())
}
