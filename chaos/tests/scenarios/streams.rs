//! Streams and continuous queries, on real peers in this process.

use anyhow::Result;
use dunlin::{ErrorKind, EventKind, Peer, PushOptions, Pushed, Since, Watch, WatchOptions};
use dunlin_chaos::{Replica, sql::Peers};
use serde_json::{Value, json};

use crate::{
    dataframes::{eventually, files_in, refusal},
    sql::rows,
};

const TICKS: &str = "CREATE STREAM ticks (time TIMESTAMP, id BIGINT, symbol VARCHAR NOT NULL, price DOUBLE) TIME time KEY id;";
const COUNTS: &str = "CREATE STREAM counts (n BIGINT, v BIGINT) TIME n KEY n";

/// Waits until every query has all of its input, and nothing tentative.
pub async fn settled(peer: &Peer) -> Result<()> {
    let script = "SELECT name, state, backlog, tentative, error, position FROM catalog.queries";
    let last = std::cell::RefCell::new(String::new());
    // Twice the same, since a query may read another that is looked at after it.
    let is_settled = async || {
        let now = rows(peer, script).await?;
        Ok(last.replace(now.clone()) == now
            && now.split(';').all(|it| it.contains(",running,0,false,")))
    };
    eventually("the queries settled", is_settled).await.map_err(|error| error.context(last.take()))
}

pub async fn result(peer: &Peer, query: &str) -> Result<String> {
    settled(peer).await?;
    let found = rows(peer, &format!("SELECT * FROM {query}")).await?;
    let mut found: Vec<_> = found.split(';').collect();
    found.sort_unstable();
    Ok(found.join(";"))
}

async fn push(
    peer: &Peer,
    stream: &str,
    options: PushOptions,
    lines: &str,
) -> dunlin::Result<Pushed> {
    let mut pusher = peer.stream(stream).pusher(options).await?;
    pusher.push(&pusher.parse(lines, 1)?).await
}

async fn counts_from(peer: &Peer, source: &str, events: &[(i64, i64)]) -> Result<()> {
    let lines = events.iter().map(|(n, v)| format!("{}\n", json!({ "n": n, "v": v })));
    Ok(push(peer, "counts", PushOptions::default().source(source), &String::from_iter(lines))
        .await
        .map(drop)?)
}

/// Fails where a watch would wait for ever.
pub async fn in_time<T>(wait: impl Future<Output = T>) -> Result<T> {
    Ok(tokio::time::timeout(120 * crate::SECOND, wait).await?)
}

/// The next events, each as its kind and its values, with `?` if it is tentative.
async fn next(watch: &mut Watch, count: usize) -> Result<String> {
    let mut shown = Vec::new();
    for _ in 0..count {
        let event = in_time(watch.next()).await??;
        let row: std::collections::BTreeMap<String, Value> = event.row()?;
        let values =
            row.iter().filter(|(name, _)| !name.starts_with('_')).map(|(_, it)| format!(" {it}"));
        shown.push(format!(
            "{:?}{}{}",
            event.kind,
            String::from_iter(values),
            if event.is_tentative { "?" } else { "" }
        ));
    }
    Ok(shown.join(", "))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_window_counts_a_source_that_is_far_behind_another() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let (peer, sums) = (
        &swarm.nodes[0],
        "SELECT window_start, window_end, SUM(v) AS s FROM TUMBLE(counts, 10) GROUP BY ALL",
    );
    rows(
        peer,
        &format!(
            "{COUNTS} SOURCES ('a', 'b'); CREATE QUERY sums WITH (max_delay = '50ms') AS {sums}"
        ),
    )
    .await?;
    counts_from(peer, "a", &[(100, 1)]).await?;
    next(&mut peer.stream("sums").watch(WatchOptions::default()).await?, 1).await?;
    counts_from(peer, "b", &[(5, 7)]).await?;
    assert_eq!(result(peer, "sums").await?, "0,10,7;100,110,1");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn windows_have_the_bounds_that_the_manual_gives() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    let bounds = |window| {
        format!("SELECT window_start, window_end, COUNT(*) AS n FROM {window} GROUP BY ALL")
    };
    let months = bounds("TUMBLE(ticks, INTERVAL '1 month')");
    rows(peer, &format!("{TICKS} {COUNTS}; CREATE QUERY months AS {months}; INSERT INTO ticks VALUES ('2021-01-01 10:00:00', 1, 'A', 1)")).await?;
    assert_eq!(result(peer, "months").await?, "2021-01-01T00:00:00,2021-02-01T00:00:00,1");

    rows(peer, "INSERT INTO counts (n) VALUES (-1), (0), (3), (7)").await?;
    for (window, expected) in [
        ("TUMBLE(counts, 5)", "-5,0,1;0,5,2;5,10,1"),
        ("HOP(counts, 5, 3)", "-3,2,2;0,5,2;3,8,2;6,11,1"),
        ("SESSION(counts, 3)", "-1,6,3;7,10,1"),
        (
            "HOP(ticks, INTERVAL '2 months', INTERVAL '1 month')",
            "2020-12-01T00:00:00,2021-02-01T00:00:00,1;2021-01-01T00:00:00,2021-03-01T00:00:00,1",
        ),
    ] {
        assert_eq!(
            rows(peer, &format!("{} ORDER BY 1", bounds(window))).await?,
            expected,
            "{window}"
        );
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_silent_source_leaves_tentative_is_put_right_in_either_way() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let (peer, sums) = (
        &swarm.nodes[0],
        "SELECT n / 10 AS at, SUM(v) AS s FROM counts GROUP BY 1 HAVING SUM(v) > 0",
    );
    let queries = format!(
        "CREATE QUERY sums WITH (max_delay = '1h') AS {sums}; CREATE QUERY total AS SELECT SUM(s) AS s FROM sums"
    );
    rows(peer, &format!("{COUNTS} SOURCES ('a', 'b'); {queries}")).await?;
    let mut by_row = peer.stream("sums").watch(WatchOptions::default()).await?;
    let mut undoing = peer.stream("sums").watch(WatchOptions::default().undo()).await?;
    counts_from(peer, "a", &[(1, 1)]).await?;
    counts_from(peer, "b", &[(2, 2)]).await?;
    assert_eq!(result(peer, "sums").await?, "0,3");

    counts_from(peer, "a", &[(11, 1), (21, 1)]).await?;
    assert_eq!(rows(peer, "SELECT source FROM catalog.streams WHERE awaited").await?, "b");
    rows(peer, "ALTER QUERY sums SET (max_delay = '50ms')").await?;
    let is_passed_on = async || {
        Ok(rows(peer, "SELECT s, tentative FROM total, catalog.queries WHERE name = 'total'")
            .await?
            == "5,true")
    };
    eventually("the next query was tentative too", is_passed_on).await?;
    counts_from(peer, "b", &[(12, 5), (22, -1)]).await?;
    assert_eq!(result(peer, "total").await?, "9");

    let mut told = next(&mut by_row, 1).await?;
    // The first row may have come in two steps.
    if told == "Insert 0 1" {
        told = next(&mut by_row, 1).await?.replace("Replace", "Insert");
    }
    let stable = by_row.position();
    next(&mut undoing, stable as usize).await?;
    let tentative = "Insert 1 1?, Insert 2 1?, Replace 1 6?, Delete 2 1?";
    assert_eq!(
        told + ", " + &next(&mut by_row, 5).await?,
        format!("Insert 0 3, {tentative}, Replace 1 6")
    );
    assert_eq!(next(&mut undoing, 6).await?, format!("{tentative}, Undo({stable}), Insert 1 6"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_input_is_named_and_changes_nothing() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    rows(peer, &format!("{TICKS} CREATE QUERY dear AS SELECT id FROM ticks WHERE price > 1; CREATE QUERY next AS SELECT id FROM dear; SELECT 1 AS n; OUTPUT TO 'a.csv'")).await?;
    let good = r#"{"time": "2026-01-01 10:00:00", "id": 1, "symbol": "A", "price": 2}"#;
    for (line, cause) in [
        (&good[..30], "line 3: it is not one whole JSON object"),
        ("[1]", "line 3: it is not a JSON object"),
        (&good.replace("2}", "\"dear\"}"), "line 3: in column `price`, `dear` is no double"),
        (&good.replace("01-01", "13-41"), "line 3: in column `time`"),
        (
            &good.replace("price", "prize"),
            "line 3: there is no column `prize`; did you mean `price`?",
        ),
        (&good.replace("price", "ID"), "line 3: `ID` is given twice"),
        (&good.replace("\"A\"", "null"), "line 3: it has no value for `symbol`"),
        (r#"{"_kind": "delete"}"#, "line 3: it has no value for `id`"),
        (r#"{"_kind": "upsert", "id": 1}"#, "line 3: `_kind` is"),
    ] {
        let error = push(peer, "ticks", PushOptions::default(), &format!("{good}\n\n{line}\n{{"))
            .await
            .unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(cause), "{error}");
    }
    let create = |sql: &str| format!("CREATE QUERY q AS {sql}");
    for (script, cause) in [
        (create("SELECT * FROM ticks ORDER BY id"), "no ORDER BY"),
        (create("SELECT * FROM ticks LIMIT 3"), "no LIMIT"),
        (create("SELECT id FROM ticks WHERE time > now()"), "now() gives another value"),
        (create("SELECT random() AS r FROM ticks"), "random() gives another value"),
        (create("SELECT rank() OVER (ORDER BY price) AS r FROM ticks"), "OVER"),
        (
            create("SELECT median(price) AS m FROM ticks"),
            "MEDIAN would have to go over its whole group",
        ),
        (create("SELECT id FROM ticks WHERE price > (SELECT AVG(price) FROM ticks)"), "subquery"),
        (create("SELECT a.id FROM ticks a JOIN ticks b ON a.time < b.time"), "within an interval"),
        (create("SELECT id FROM ticks WHERE price NOT IN (SELECT id FROM dear)"), "NOT EXISTS"),
        (create("SELECT * FROM 'a.csv'"), "do not tell of their changes"),
        (create("SELECT * FROM SESSION(ticks, INTERVAL '1 minute')"), "SESSION needs GROUP BY"),
        (create("SELECT * FROM TUMBLE(ticks, 10)"), "a count needs a sequence number"),
        (create("SELECT * FROM TUMBLE(ticks, INTERVAL '0 seconds')"), "longer than nothing"),
        (
            create("SELECT * FROM HOP(ticks, INTERVAL '1 day', INTERVAL '1 second')"),
            "86400 windows",
        ),
        (create("SELECT id AS _kind FROM ticks"), "every event has a `_kind`"),
        (
            "CREATE QUERY q WITH (max_dely = '1s') AS SELECT id FROM ticks".into(),
            "did you mean `max_delay`?",
        ),
        ("CREATE STREAM s (t VARCHAR) TIME t".into(), "TIME is a timestamp or a sequence number"),
        ("CREATE STREAM s (t BIGINT) TIME t WITH (retention = '1h')".into(), "a count"),
        ("CREATE STREAM s (t BIGINT)".into(), "expected TIME"),
        ("DROP STREAM ticks".into(), "the query `dear` reads `ticks`"),
        ("DROP STREAM dear".into(), "DROP QUERY drops it"),
        ("ALTER QUERY dear AS SELECT id FROM next".into(), "would read its own result"),
        (
            "ALTER QUERY dear AS SELECT price FROM ticks".into(),
            "`id` must keep its name and its type",
        ),
        ("INSERT INTO dear VALUES (1)".into(), "a continuous query"),
        (
            "BEGIN; INSERT INTO ticks VALUES (now(), 1, 'A', 1); COMMIT".into(),
            "outside transactions",
        ),
    ] {
        let error = refusal(peer, &script).await;
        assert!(error.contains(cause), "{script}: {error}");
    }
    assert_eq!(
        rows(
            peer,
            "SELECT position, (SELECT COUNT(*) FROM information_schema.tables) FROM catalog.streams"
        )
        .await?,
        "0,3"
    );

    let lines =
        [good, good, &good.replace("2}", "3}"), r#"{"_kind": "DELETE", "Id": 7}"#].join("\r\n");
    let Pushed { stored, repeats, warnings, .. } =
        push(peer, "ticks", PushOptions::default(), &lines).await?;
    assert_eq!((stored, repeats), (1, 1));
    assert!(
        warnings[0].starts_with("line 3 was not stored: another event has id = 1"),
        "{warnings:?}"
    );
    assert_eq!(warnings[1], "line 4 was not stored: there is no event with id = 7 to delete");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_push_that_is_repeated_with_its_id_lands_once_however_it_is_cut() -> Result<()> {
    let mut swarm = Peers::start(1, &[]).await?;
    rows(&swarm.nodes[0], "CREATE STREAM hits (n BIGINT) TIME n").await?;
    let lines = |count| String::from_iter((1..=count).map(|n| format!("{{\"n\": {n}}}\n")));
    for (count, id, landed) in
        [(2, "x", (2, 0)), (5, "x", (3, 2)), (4, "x", (0, 4)), (1, "y", (1, 0))]
    {
        let pushed =
            push(&swarm.nodes[0], "hits", PushOptions::default().id(id), &lines(count)).await?;
        assert_eq!((pushed.stored, pushed.repeats), landed);
        swarm.restart(&[0]).await?;
    }
    swarm.nodes[0].stream("hits").delete([json!({ "_id": 2 })]).await?;
    assert_eq!(rows(&swarm.nodes[0], "SELECT n FROM hits ORDER BY n").await?, "1;1;3;4;5");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn events_expire_and_their_space_comes_back_but_not_for_one_wrong_date() -> Result<()> {
    let swarm = Peers::start(1, &[("memory", "16MiB")]).await?;
    let (peer, count) = (&swarm.nodes[0], "SELECT COUNT(*) AS n, MIN(n) AS least FROM counts");
    let queries = format!(
        "CREATE QUERY kept AS {count}; CREATE QUERY ever WITH (keep_expired = true) AS {count}"
    );
    rows(peer, &format!("{COUNTS} WITH (retention = 100, history = '1ms'); {queries}")).await?;
    counts_from(peer, "a", &[(1, 0), (2, 0), (9_000_000, 0), (3, 0)]).await?;
    assert_eq!(result(peer, "kept").await?, "4,1");

    rows(peer, "PAUSE QUERY ever").await?;
    counts_from(peer, "a", &Vec::from_iter((4..=9000).map(|n| (n, 0)))).await?;
    let late = peer
        .stream("counts")
        .push([json!({ "n": 0 }), json!({ "_kind": "replace", "n": 5 })])
        .await?;
    assert!(
        late.warnings.len() == 2 && late.warnings.iter().all(|it| it.contains("expired")),
        "{late:?}"
    );
    let from = async |position| {
        peer.stream("counts").watch(WatchOptions::default().since(Since::Position(position))).await
    };
    eventually("old events were let go", async || {
        Ok(from(1).await.is_err_and(|it| it.to_string().contains("no longer kept")))
    })
    .await?;
    rows(peer, &format!("RESUME QUERY ever; CREATE QUERY new AS {count}")).await?;
    for (query, expected) in [("kept", "103,8899"), ("new", "103,8899"), ("ever", "9001,1")] {
        assert_eq!(result(peer, query).await?, expected, "{query}");
    }
    let (mut watch, mut replica) =
        (peer.stream("counts").watch(WatchOptions::default()).await?, Replica::default());
    while replica.rows().len() < 103 {
        replica.apply(&in_time(watch.next()).await??.row()?)?;
    }
    let log = format!(
        "/.dunlin/streams/counts/{}/log",
        rows(peer, "SELECT table_id FROM information_schema.tables WHERE table_name = 'counts'")
            .await?
    );
    eventually("the log was trimmed", async || {
        Ok(peer.files().stat(&log).await?.is_some_and(|it| it.start > it.size / 2))
    })
    .await?;
    rows(peer, "DROP QUERY kept; DROP QUERY ever; DROP QUERY new; DROP STREAM counts").await?;
    assert_eq!(in_time(watch.next()).await?.map(drop).unwrap_err().kind(), ErrorKind::NotFound);
    eventually("their files were gone", async || Ok(files_in(peer, "/.dunlin/streams").await? == 0))
        .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_plan_revises_only_the_rows_that_differ() -> Result<()> {
    let swarm = Peers::start(2, &[]).await?;
    let (peer, sums) = (&swarm.nodes[0], |filter| {
        format!("SELECT n % 4 AS k, SUM(v) AS s FROM counts WHERE {filter} GROUP BY 1")
    });
    let events = "INSERT INTO counts SELECT value, 1 FROM range(8)";
    rows(peer, &format!("{COUNTS}; {events}; CREATE QUERY sums AS {}; CREATE QUERY recent WITH (start = 'now') AS SELECT n FROM counts", sums("n % 4 < 3"))).await?;
    assert_eq!(result(peer, "sums").await?, "0,2;1,2;2,2");
    let mut watch = peer.stream("sums").watch(WatchOptions::default().since(Since::Now)).await?;
    rows(peer, &format!("ALTER QUERY sums AS {}", sums("n % 4 > 0 AND n <> 2"))).await?;
    assert_eq!(next(&mut watch, 3).await?, "Delete 0 2, Replace 2 1, Insert 3 2");

    rows(
        peer,
        "ALTER QUERY sums PAUSE; INSERT INTO counts VALUES (9, 1); DELETE FROM counts WHERE n = 0",
    )
    .await?;
    eventually("the other query went on", async || {
        Ok(rows(peer, "SELECT * FROM recent").await? == "9")
    })
    .await?;
    assert_eq!(
        rows(peer, "SELECT state, backlog > 0, position FROM catalog.queries WHERE name = 'sums'")
            .await?,
        format!("paused,true,{}", watch.position())
    );
    rows(peer, "RESUME QUERY sums; UPDATE counts SET v = 0 WHERE n = 0").await?;
    assert_eq!(next(&mut watch, 1).await?, "Replace 1 3");
    rows(
        peer,
        "CREATE OR REPLACE QUERY sums AS SELECT 'all' AS k, 100 / SUM(v) AS share FROM counts",
    )
    .await?;
    assert_eq!(result(peer, "sums").await?, "all,12");
    assert!(next(&mut watch, 4).await?.ends_with("Insert \"all\" 12"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_on_which_an_expression_fails_is_left_out_until_it_is_corrected() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let (peer, health) =
        (&swarm.nodes[0], "SELECT skipped, error LIKE '%zero%' FROM catalog.queries");
    rows(peer, &format!("{COUNTS}; CREATE QUERY shares AS SELECT SUM(12 / v) AS s FROM counts; INSERT INTO counts VALUES (1, 4), (2, 0), (3, 6)")).await?;
    assert_eq!([result(peer, "shares").await?, rows(peer, health).await?], ["5", "1,true"]);
    rows(peer, "UPDATE counts SET v = 1 WHERE n = 2").await?;
    assert_eq!([result(peer, "shares").await?, rows(peer, health).await?], ["17", "0,NULL"]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dataframe_is_followed_through_changes_that_leave_no_log() -> Result<()> {
    let mut swarm = Peers::start(1, &[("extent_size", "64KiB"), ("memory", "64MiB")]).await?;
    let peer = swarm.nodes[0].clone();
    let rates = "CREATE TABLE rates (v BIGINT PRIMARY KEY, rate BIGINT) AS SELECT value, 1 FROM range(9000)";
    let joined = "SELECT COUNT(*) AS n, SUM(rate) AS s FROM counts JOIN rates USING (v)";
    rows(&peer, &format!("{rates}; {COUNTS}; INSERT INTO counts SELECT value, 7 FROM range(12000); CREATE QUERY priced AS {joined}")).await?;
    let mut watch = peer.stream("rates").watch(WatchOptions::default().since(Since::Now)).await?;
    rows(&peer, "UPDATE rates SET rate = 2 WHERE v = 7; DELETE FROM rates WHERE v = 8; INSERT INTO rates VALUES (-1, 0)").await?;
    assert_eq!(next(&mut watch, 3).await?, "Replace 2 7, Delete 1 8, Insert 0 -1");
    assert_eq!(result(&peer, "priced").await?, "12000,24000");

    let position = watch.position();
    drop((watch, peer));
    rows(&swarm.nodes[0], "DELETE FROM rates WHERE v > 8990; COMPACT rates").await?;
    swarm.restart(&[0]).await?;
    let mut watch = swarm.nodes[0]
        .stream("rates")
        .watch(WatchOptions::default().since(Since::Position(position)))
        .await?;
    assert_eq!(in_time(watch.next()).await??.kind, EventKind::Delete);
    assert!(next(&mut watch, 8).await?.ends_with("Delete 1 8999"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_growing_file_feeds_a_stream_each_whole_line_once() -> Result<()> {
    let mut swarm = Peers::start(1, &[]).await?;
    let line = |second: usize, status| {
        format!(
            "10.0.0.1 - - [01/Jan/2026:10:00:{second:02} +0000] \"GET / HTTP/1.1\" {status} 5\n"
        )
    };
    let stream = "CREATE STREAM hits (time TIMESTAMPTZ, status INT) TIME time FROM '/access.log' USING LogExtractor";
    rows(&swarm.nodes[0], &format!("{stream}; CREATE QUERY statuses AS SELECT status, COUNT(*) AS n FROM hits GROUP BY status")).await?;
    let third = line(3, 404);
    for (text, replaces, expected) in [
        (line(1, 200) + "no request\n" + &line(2, 200) + &third[..20], false, "200,2"),
        (third[20..].into(), false, "200,2;404,1"),
        (line(4, 500), true, "200,2;404,1;500,1"),
    ] {
        let (peer, files) = (&swarm.nodes[0], swarm.nodes[0].files());
        if replaces {
            files.put("/access.log", text).await?
        } else {
            files.append("/access.log", text).await?
        };
        eventually(expected, async || Ok(result(peer, "statuses").await? == expected)).await?;
        drop(files);
        swarm.restart(&[0]).await?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_line_that_is_too_long_for_an_event_does_not_stop_its_file() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let (peer, line) = (&swarm.nodes[0], |n, bytes| json!({ "n": n, "text": "x".repeat(bytes) }));
    let lines = [line(1, 1), line(2, 1100 << 10), line(3, 1), line(4, 2 << 20), line(5, 1)];
    rows(peer, "CREATE STREAM notes (n BIGINT, text VARCHAR) TIME n FROM '/notes.jsonl'").await?;
    peer.files().put("/notes.jsonl", String::from_iter(lines.map(|it| format!("{it}\n")))).await?;
    eventually("the short lines were events", async || {
        Ok(rows(peer, "SELECT n FROM notes ORDER BY n").await? == "1;3;5")
    })
    .await
}

/// The keys that a stream has of a file, once it has that of the last line, which is 9.
async fn keys_followed_in(text: String) -> Result<String> {
    let swarm = Peers::start(1, &[]).await?;
    let (peer, keys) = (&swarm.nodes[0], "SELECT n FROM notes ORDER BY n");
    rows(peer, "CREATE STREAM notes (n BIGINT, text VARCHAR) TIME n KEY n FROM '/notes.jsonl'")
        .await?;
    peer.files().put("/notes.jsonl", text + "{\"n\":9}\n").await?;
    eventually("the file was read", async || Ok(rows(peer, keys).await?.ends_with('9'))).await?;
    rows(peer, keys).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_line_is_kept_though_many_short_ones_follow_it() -> Result<()> {
    let long = json!({ "n": 2, "text": "x".repeat(700 << 10) });
    let text = format!("{{\"n\":1}}\n{long}\n{}", "{\"n\":3}\n".repeat(80_000));
    assert_eq!(keys_followed_in(text).await?, "1;2;3;9");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_end_of_a_line_that_is_too_long_is_no_event() -> Result<()> {
    let text = format!("{{\"n\":1}}\n{}{{\"n\":2}}\n", " ".repeat(1400 << 10));
    assert_eq!(keys_followed_in(text).await?, "1;9");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn small_deletes_may_take_away_more_than_one_record_holds() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    rows(peer, "CREATE STREAM notes (n BIGINT, text VARCHAR) TIME n KEY n; INSERT INTO notes SELECT value, repeat('x', 900000) FROM range(12)").await?;
    let pushed = peer.stream("notes").delete((1..12).map(|n| json!({ "n": n }))).await?;
    assert_eq!((pushed.stored, rows(peer, "SELECT n FROM notes").await?.as_str()), (11, "0"));
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn an_id_that_has_expired_is_a_new_row_for_a_query_that_keeps_the_old() -> Result<()> {
    let swarm = Peers::start(1, &[]).await?;
    let peer = &swarm.nodes[0];
    let stream = "CREATE STREAM s (n BIGINT, id BIGINT) TIME n KEY id WITH (retention = 10)";
    rows(peer, &format!("{stream}; CREATE QUERY ever WITH (keep_expired = true) AS SELECT n, id FROM s; INSERT INTO s VALUES (1, 1), (50, 2), (51, 3)")).await?;
    eventually("it expired", async || Ok(rows(peer, "SELECT COUNT(*) FROM s").await? == "2"))
        .await?;
    rows(peer, "INSERT INTO s VALUES (52, 1); UPDATE s SET n = 53 WHERE id = 1").await?;
    assert_eq!(result(peer, "ever").await?, "1,1;50,2;51,3;53,1");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_from_now_leaves_out_old_rows_that_are_written_again() -> Result<()> {
    let swarm = Peers::start(1, &[("memory", "16MiB")]).await?;
    let peer = &swarm.nodes[0];
    let names =
        "CREATE DATAFRAME names AS SELECT 1 AS v, 'one' AS name; named = SELECT * FROM names";
    let query = "CREATE QUERY recent WITH (start = 'now') AS SELECT name, COUNT(*) AS n FROM counts JOIN named USING (v) GROUP BY name";
    rows(
        peer,
        &format!(
            "{COUNTS} WITH (history = '1ms'); INSERT INTO counts VALUES (-1, 1); {names}; {query}"
        ),
    )
    .await?;
    counts_from(peer, "a", &Vec::from_iter((0..9000).map(|n| (n, 1)))).await?;
    rows(peer, "DELETE FROM counts WHERE n > 0").await?;
    let from_first = || WatchOptions::default().since(Since::Position(1));
    eventually("old events were let go", async || {
        Ok(peer.stream("counts").watch(from_first()).await.is_err())
    })
    .await?;
    assert_eq!(result(peer, "recent").await?, "one,1");
    Ok(())
}
